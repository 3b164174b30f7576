"""Starts ranks as a scheduler would, and reads what became of them."""

import asyncio
import contextlib
import json
import sys
import time

from ftbus.broker.server import embedded_server
from ftbus.events.catalog.scheduling import JOB_EVACUATE, Evacuation
from ftbus.workload import processes
from tests.support.cluster import FTBUS, history
from tests.support.needs import ROOT, absent
from tests.support.waiting import until

FATAL = 0x80E18005
RUN = (*FTBUS, "run")
ALLREDUCE = (sys.executable, "-m", "ftbus_agents.drills.allreduce")


class Rig:
    def __init__(self, cluster, bus, nodes):
        self.cluster, self.bus, self.nodes = cluster, bus, nodes
        self.folder = cluster.folder

    def rank(self, *command, rank=0, size=1, node="n1", job="train", attempt="1", **more):
        variables = {
            "FTBUS_URL": self.cluster.node_url(node),
            "FTBUS_JOB": job,
            "FTBUS_ATTEMPT": attempt,
            "FTBUS_RANK": str(rank),
            "FTBUS_WORLD_SIZE": str(size),
            "FTBUS_DEVICES": str(rank),
            "TMPDIR": str(self.folder),
        }
        return self.cluster.spawn(*command, env=variables | more)

    async def events(self, filter, count=1):
        async def enough():
            found = await history(self.bus, filter)
            return found if len(found) >= count else None

        return await until(enough)

    async def bound(self, count, filter="job=train"):
        async with self.bus.watch(f"name=RANK_BOUND,{filter}") as bindings:
            await until(lambda: len(bindings.open) == count)
            return sorted(bindings.open.values(), key=lambda event: event.ranks)

    async def evacuate(self, job="train", attempt="1", within_s=120, **more):
        order = Evacuation(reason="a reset", deadline=time.time() + within_s)
        return await self.bus.send(JOB_EVACUATE.draft(order, job=job, attempt=attempt, **more))

    def fault(self, device, code=FATAL, node="n1"):
        self.cluster.hardware(node).raise_fault(device, code)


@contextlib.asynccontextmanager
async def broker_here(cluster, **options):
    """Inside the test's own loop, which starts sooner than a process."""
    async with embedded_server(cluster.folder / "broker", [cluster.url], **options) as server:
        serving = asyncio.create_task(server.run())
        try:
            yield server.broker
        finally:
            serving.cancel()
            await asyncio.wait([serving])


@contextlib.asynccontextmanager
async def rig_of(cluster, *names, broker=None, **settings):
    async with contextlib.AsyncExitStack() as stack:
        if broker is None:
            await stack.enter_async_context(broker_here(cluster))
        nodes = {
            name: await stack.enter_async_context(cluster.agent_here(name, **settings))
            for name in names
        }
        await cluster.ready(*names)
        yield Rig(cluster, await stack.enter_async_context(cluster.connect()), nodes)


async def statuses(*ranks):
    await until(lambda: all(rank.popen.poll() is not None for rank in ranks))
    return [rank.popen.returncode for rank in ranks]


async def says(process, text):
    await until(lambda: text in process.output or process.popen.poll() is not None)
    assert text in process.output


def alive(pids):
    return [pid for pid in pids if processes.look_up(pid)]


def saved_steps(folder):
    checkpoint = folder / "checkpoint.json"
    return json.loads(checkpoint.read_text())["steps"] if checkpoint.exists() else 0


def environment(name):
    """The programs of an environment that .ci/install/ has made."""
    folder = ROOT / ".tools" / "environments" / name
    return folder / "bin" if (folder / "installed").exists() else absent(f"{name} is not installed")
