"""Reads and changes Slurm through sinfo, squeue, scontrol and scancel.

Slurm has no conditional update, so each action reads its node or job just before it writes.
"""

import asyncio
import logging
import os
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import ftbus
from ftbus import catalog
from ftbus_agents.fleet.conditions import read_condition
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import Cluster, HoldNode, MoveJob, ReleaseNode
from ftbus_agents.scheduler.slurm import gres, jobs, nodes
from ftbus_agents.scheduler.slurm.config import SlurmConfig, read_config
from ftbus_agents.scheduler.slurm.output import OutputFormat
from ftbus_agents.scheduler.slurm.programs import run
from ftbus_agents.scheduler.slurm.snapshot import SlurmSnapshot

log = logging.getLogger(__name__)

# In a storm of faults `look` is called again and again, and each call loads slurmctld.
_BETWEEN_READS_S = 0.5
_WHOLE_CLUSTER = ("--all", "--local")  # hidden partitions too, and no federated cluster
# With --json the format is not used, but without %C in it, Slurm 23.02.0 to 23.02.2 leave out the
# jobs' details, and so their GRES.
_JSON_WITH_DETAILS = ("--json", "--format=%C")
_CONFIG_KEPT_S = 60.0
_NODES_NAMED = 8
_SHORTEST_POLL_S = 0.1


@dataclass(frozen=True, slots=True)
class SlurmSettings:
    """The values of the scheduler's --slurm-* options."""

    gres: str = "npu"
    poll_s: float = 5.0
    cancel: bool = False  # whether to cancel a job that must move, but cannot be requeued

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.gres):
            raise ftbus.InvalidInput(f"--slurm-gres takes a name such as npu, not {self.gres!r}")
        if self.poll_s < _SHORTEST_POLL_S:
            raise ftbus.InvalidInput("--slurm-poll must be at least 100ms")


class SlurmBackend:
    """Implements `Backend` by polling Slurm.

    Between polls it keeps each node's chip ids, which come from the agents, and each running job's
    GRES indexes, which Slurm forgets as soon as the job begins to end. It also keeps the site's
    settings, for a minute at a time.
    """

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings
        delimiter = f"|{secrets.token_hex(6)}|"
        self._sinfo_format = OutputFormat(nodes.FIELDS, delimiter)
        self._squeue_format = OutputFormat(jobs.FIELDS, delimiter)
        self._allocations: dict[gres.JobRun, gres.Indexes] = {}
        self._chips: dict[str, tuple[int, ...]] = {}
        self._chips_known = asyncio.Event()
        self._mismatched: set[str] = set()
        self._not_responding = nodes.NotRespondingTimer()
        self._next_read_at = 0.0
        self._config: SlurmConfig | None = None
        self._config_read_at = 0.0

    async def follow(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        self._chips = {}
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_inventories(bus, changed))
                while True:
                    await asyncio.sleep(self._settings.poll_s)
                    changed()
        finally:
            self._chips_known.clear()

    async def _follow_inventories(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        """Keep each node's chip ids up to date from its agent's inventory."""
        kind = catalog.npu.NPU_INVENTORY
        async with bus.watch_packed(f"space={kind.space},name={kind.name}") as inventories:
            while True:
                for key, (event, ended) in (await inventories.changes()).items():
                    node = key.node or ""
                    self._chips.pop(node, None)
                    if not ended and (inventory := read_condition(event)) and inventory.outline:
                        self._chips[node] = inventory.outline.chips.devices
                if not inventories.current:
                    continue
                self._chips_known.set()
                changed()

    async def look(self) -> Cluster:
        await self._chips_known.wait()
        await asyncio.sleep(self._next_read_at - time.monotonic())
        try:
            snapshot = await self._read_snapshot()
        finally:
            self._next_read_at = time.monotonic() + min(_BETWEEN_READS_S, self._settings.poll_s)
        # Each of these steps walks the whole cluster, which must not hold up the event loop.
        await asyncio.to_thread(self._warn_of_mismatches, snapshot)
        return await asyncio.to_thread(snapshot.cluster, self._settings.cancel)

    async def _read_snapshot(self) -> SlurmSnapshot:
        found = self._not_responding.apply(await self._read_nodes(), time.monotonic())
        if not found:
            raise BackendError("sinfo shows no nodes")
        listed = await self._read_jobs()
        snapshot = SlurmSnapshot(found, listed, self._allocations, dict(self._chips))
        await self._refuse_hidden_jobs(snapshot)
        known = self._allocations
        if snapshot.lacks_allocations():  # --json is costly, and a running job keeps its indexes
            states = "--states=RUNNING,SUSPENDED,CONFIGURING,STOPPED"
            output = await run("squeue", *_WHOLE_CLUSTER, states, *_JSON_WITH_DETAILS)
            known = known | await asyncio.to_thread(
                gres.read_allocations, output, self._settings.gres
            )
        self._allocations = {job.run: known[job.run] for job in snapshot.jobs if job.run in known}
        return replace(snapshot, allocations=self._allocations)

    async def _refuse_hidden_jobs(self, snapshot: SlurmSnapshot) -> None:
        """Raise if PrivateData hides jobs, which squeue does without a word.

        Slurm's operators see every job, and only its accounting database knows who they are. So
        this goes by a node that is allocated both before and after the jobs were listed.
        """
        if not (await self._read_config()).may_hide_jobs_from(os.geteuid()):
            return
        if suspects := snapshot.busy_without_jobs():
            again = await self._read_nodes()
            if any(name in again and again[name].busy for name in suspects):
                raise BackendError(
                    "Slurm has PrivateData=jobs, and hides other users' jobs from this one;"
                    " run the scheduler as root or SlurmUser"
                )

    def _warn_of_mismatches(self, snapshot: SlurmSnapshot) -> None:
        """Warn once about each node whose GRES indexes cannot be mapped to chips."""
        mismatched = set(snapshot.mismatched_nodes())
        if new := sorted(mismatched - self._mismatched):
            log.warning(
                "cannot tell which job has which chip on %s%s: the count of the GRES %s is not"
                " the agent's count of chips",
                ", ".join(new[:_NODES_NAMED]),
                f" and {len(new) - _NODES_NAMED} more" if len(new) > _NODES_NAMED else "",
                self._settings.gres,
            )
        self._mismatched = mismatched

    async def hold(self, order: HoldNode) -> None:
        has_epilog = (await self._read_config()).has_epilog
        node, next_state = await self._read_node(order.node), None
        if node.rebooting:
            next_state = nodes.read_next_state(await run("scontrol", "show", "node", order.node))
        update = node.hold_update(order.reason, has_epilog=has_epilog, next_state=next_state)
        await self._update_node(order.node, update)

    async def release(self, order: ReleaseNode) -> None:
        await self._update_node(order.node, (await self._read_node(order.node)).release_update())

    async def _update_node(self, name: str, update: nodes.Update) -> None:
        if update:
            await run("scontrol", "update", f"NodeName={name}", *update)

    async def move(self, order: MoveJob) -> None:
        """Requeue the attempt, or cancel it if it cannot be requeued and the site allows that."""
        name, attempt = order.attempt
        components = jobs.group_components(await self._read_jobs(f"--jobs={name}")).get(name)
        if not components:
            raise BackendError(f"Slurm no longer has job {name}")
        leader = components[0]
        if leader.phase == "held" and leader.restarts == int(attempt) + 1:
            await self._release_job(leader)
        if leader.restarts > int(attempt):
            return
        if leader.restarts < int(attempt) or leader.phase in ("waiting", "held", "over"):
            raise BackendError(f"attempt {attempt} of job {name} is neither running nor failed")
        if leader.phase in ("ending", "requeued"):
            # A requeue would also bring back a job that its owner has just cancelled.
            raise BackendError(f"job {name} is still completing")
        if not leader.immovable:
            await run("scontrol", "requeue", leader.target)
        elif order.job.cancel and leader.phase == "running":
            await run("scancel", leader.target)
        else:
            raise BackendError(leader.immovable)

    async def _release_job(self, job: jobs.SlurmJob) -> None:
        """Release a job that Slurm holds only because it did not know that a node was at fault.

        With --requeue=expedite, Slurm holds a failed job unless an Epilog has failed too. Any other
        hold, such as that of RequeueExitHold, is the site's own wish.
        """
        if job.state != "REQUEUE_HOLD" or not jobs.is_expedited(
            await run("squeue", *_WHOLE_CLUSTER, f"--jobs={job.target}", "--json"), job.id
        ):
            raise BackendError(
                f"Slurm holds it as {job.state}, until: scontrol release {job.target}"
            )
        await run("scontrol", "release", job.target)

    async def _read_config(self) -> SlurmConfig:
        if self._config is None or time.monotonic() > self._config_read_at + _CONFIG_KEPT_S:
            self._config = read_config(await run("scontrol", "show", "config"))
            self._config_read_at = time.monotonic()
        return self._config

    async def _read_nodes(self, *filters: str) -> dict[str, nodes.SlurmNode]:
        options = ("--noheader", "--Node", self._sinfo_format.option, *filters)
        output = await run("sinfo", *_WHOLE_CLUSTER, *options)
        rows, name = self._sinfo_format.rows, self._settings.gres
        return await asyncio.to_thread(lambda: nodes.read_nodes(rows(output), name))

    async def _read_node(self, name: str) -> nodes.SlurmNode:
        node = (await self._read_nodes(f"--nodes={name}")).get(name)
        if node is None or node.power_saving:
            raise BackendError(f"Slurm has no node {name}, or has powered it down")
        return node

    async def _read_jobs(self, *filters: str) -> list[jobs.SlurmJob]:
        # Without --array, a requeued task would be folded into its array's pending ones.
        options = ("--noheader", "--array", "--states=all", self._squeue_format.option, *filters)
        output = await run("squeue", *_WHOLE_CLUSTER, *options)
        return await asyncio.to_thread(lambda: jobs.read_jobs(self._squeue_format.rows(output)))
