"""A job of worker.py under `ftbus run --recover`, and what it leaves behind."""

import json
import os
import signal
import sys
from pathlib import Path

from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.rig import RUN, alive

BUSINESS = 0x81B38002  # a fault that ends a job, and may then clear
WORKER = Path(__file__).with_name("worker.py")


class RecoveringJob:
    """Even ranks run on n1 and odd ones on n2, each on the chip of its own number."""

    def __init__(
        self,
        rig,
        size,
        *flags,
        standbys=0,
        plain=(),
        program=None,
        nodes=2,
        started=True,
        **variables,
    ):
        self.rig, self.size, self.flags, self.variables = rig, size, flags, variables
        self.program = program or (sys.executable, WORKER)
        self.nodes = nodes
        self.folder = rig.folder / "job"
        self.folder.mkdir()
        self.wrappers = [
            self.start(rank, rank in plain) for rank in range(size + standbys) if started
        ]

    def start(self, rank, plain=False):
        flags = () if plain else ("--recover", *self.flags)
        command = (*RUN, *flags, "--", *self.program, self.folder)
        node = f"n{rank % self.nodes + 1}"
        return self.rig.rank(*command, rank=rank, size=self.size, node=node, **self.variables)

    async def running(self, generation):
        """Wait for all ranks to have started in that generation, and return what they wrote."""
        paths = [self.folder / f"started-{generation}-{rank}" for rank in range(self.size)]
        await until(lambda: all(path.exists() for path in paths))
        if generation:
            await until(lambda: self._has_recovered(generation))
        return [json.loads(path.read_text()) for path in paths]

    async def _has_recovered(self, generation):
        closed = await history(self.rig.bus, "name=JOB_RECOVERED")
        return any(each.payload["generation"] == generation for each in closed)

    async def kill(self, generation, rank, number=signal.SIGKILL):
        os.kill((await self.running(generation))[rank]["pid"], number)

    def touch(self, name, text=""):
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / name)

    async def names(self, filter="space=ftb.mpi.ftbus"):
        return [each.name for each in await history(self.rig.bus, filter)]

    async def assert_nothing_is_left(self):
        pids = [json.loads(path.read_text())["pid"] for path in self.folder.glob("started-*")]
        await until(lambda: not alive(pids))
        await until(lambda: not processes_in(self.rig.folder))
        assert not list(self.rig.folder.glob("ftbus-run-*"))
        async with self.rig.bus.watch("space=ftb.mpi.ftbus") as conditions:
            await until(lambda: not conditions.open)


def processes_in(folder):
    """The processes that the rig has started as ranks, and all that those have started."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/environ"):
        try:
            if f"\0TMPDIR={folder}\0".encode() in b"\0" + entry.read_bytes():
                found.append(int(entry.parent.name))
        except OSError:
            pass
    return alive(found)
