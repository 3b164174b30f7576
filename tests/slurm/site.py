"""A broker, agents and a scheduler beside a real Slurm."""

import shlex

from tests.slurm.rig import NODES
from tests.support.cluster import FTBUS, first, history
from tests.support.waiting import until

RESTART_NPU = 0x80E18005
IDLE = "exec sleep 600"


class Site:
    def __init__(self, cluster, slurm, clients, bus, agents):
        self.cluster, self.slurm, self.clients = cluster, slurm, clients
        self.bus, self.agents = bus, agents

    def scheduler(self, *flags):
        common = ("--backend", "slurm", "--slurm-poll", "200ms")
        return self.cluster.start("scheduler", *common, *flags, env={"PATH": self.clients.path})

    def wrapped(self, program=IDLE, *flags):
        """A batch script whose tasks run under `ftbus run`, each on its own node's socket."""
        url = self.cluster.node_url("$SLURMD_NODENAME")
        command = shlex.join([*flags, "--", "sh", "-c", program])
        return "srun sh -c " + shlex.quote(f"exec {shlex.join(FTBUS)} run --url {url} {command}")

    async def submit(self, script, node, *options, ranks=0, user="root"):
        """On one chip. Returns once the agent knows of the job, and its ranks are bound."""
        others = ",".join(each for each in NODES if each not in node.split(","))
        # A job that names its node could never run anywhere else.
        options = ("--gres=npu:1", f"--exclude={others}", *options)
        job = await self.slurm.submit(script, *options, user=user)
        await until(lambda: self.device(job, node.split(",")[0]) is not None)
        for rank in range(ranks):
            await first(self.bus, f"name=RANK_BOUND,job={job},rank={rank}")
        return job

    def device(self, job, node):
        return next((seat.device for seat in self.agents[node].bindings if seat.job == job), None)

    async def hit(self, job, node):
        device = self.device(job, node)
        self.cluster.hardware(node).raise_fault(device, RESTART_NPU)
        await first(self.bus, f"name=NPU_FAULT,job={job}")
        return device

    def mend(self, node, device):
        self.cluster.hardware(node).clear_fault(device, RESTART_NPU)

    async def names(self, filter):
        return [event.name for event in await history(self.bus, filter)]

    async def requeued_once(self, job):
        moved = await first(self.bus, f"name=JOB_RESCHEDULED,job={job}")
        await self.clients.polls()
        assert moved.attempt == "0"
        assert await self.slurm.restarts(job) == 1
        assert await self.names(f"name=JOB_RESCHEDULED,job={job}") == ["JOB_RESCHEDULED"]
        return moved
