"""A small cluster of real ftbus processes on simulated chips, in a throw-away folder."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import ftbus
from ftbus import catalog
from ftbus.linux import adopt_orphans, die_with_parent
from ftbus.wire.peers import user_name
from ftbus.workload.processes import end_orphans
from ftbus_agents.fleet.state import Fleet

_FTBUS = (sys.executable, "-m", "ftbus")
ALLREDUCE = (sys.executable, "-m", "ftbus_agents.drills.allreduce")
CHIPS = 8  # on each node


class DemoCluster:
    """The demo's daemons, with the folder that holds their sockets, data and logs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.url = f"ipc://{folder}/broker.sock"
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        # The user's own settings must not point these processes at a real cluster.
        inherited = {key: os.environ[key] for key in os.environ if not key.startswith("FTBUS_")}
        # Ranks are killed outright at the end, and cannot remove their own temporary files.
        own = {"FTBUS_CONFIG": str(folder / "ftbus.toml"), "TMPDIR": str(folder)}
        self._environment = inherited | own
        (folder / "ftbus.toml").write_text("# The demo uses no settings.\n")

    def _spawn(self, name: str, *command: object, **variables: str) -> subprocess.Popen[bytes]:
        """Start a process that uses this cluster's bus, and logs to NAME.log."""
        with (self.folder / f"{name}.log").open("wb") as log:
            return subprocess.Popen(
                [str(each) for each in command],
                env={**self._environment, "FTBUS_URL": self.url, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the demo, which then ends them
                preexec_fn=die_with_parent,
            )

    def allreduce(self, job: str, steps: int, step_s: float) -> tuple[str, ...]:
        """Return the command of a job's ranks, which keep their files in a folder of its name."""
        flags = ("--dir", self.folder / job, "--steps", steps, "--step-time", step_s)
        return (*ALLREDUCE, *map(str, flags))

    async def run_undisturbed(
        self, command: Sequence[object], ranks: int, rank_variable: str, **variables: str
    ) -> None:
        """Run a job to its end with no bus, and so with no fault. It logs to undisturbed-N.log."""
        variables["FTBUS_URL"] = f"ipc://{self.folder}/none"
        processes = [
            self._spawn(f"undisturbed-{rank}", *command, **variables, **{rank_variable: str(rank)})
            for rank in range(ranks)
        ]
        while any(each.poll() is None for each in processes):
            await asyncio.sleep(0.05)

    def start(
        self,
        nodes: Sequence[str],
        policy: Path | None,
        reset_flags: Sequence[str],
        racks: Mapping[str, str] | None = None,
    ) -> None:
        """Start the broker, an agent for each node, the scheduler and the reset controller."""
        self._start_daemon(
            "broker", "serve", "--listen", self.url, "--data", self.folder / "broker"
        )
        user = user_name(os.getuid())
        for node in nodes:
            self._start_daemon(
                node,
                *("agent", "--node", node, "--simulate", "910B", "--run-as", user),
                *("--data", self.folder / node, "--socket", self.folder / f"{node}.sock"),
                *(("--policy", policy) if policy else ()),
                *(("--label", f"rack={racks[node]}") if racks else ()),
            )
        self._start_daemon("scheduler", "scheduler")
        self._start_daemon("reset-controller", "reset-controller", "--act", *reset_flags)

    async def start_web(self) -> str:
        """Start the web view on a free port, and return the link that it prints."""
        self._start_daemon("web", "web", "--listen", "127.0.0.1:0")
        while not (link := re.search(r"(\S+#token=\S+)\n", (self.folder / "web.log").read_text())):
            await asyncio.sleep(0.05)
        return link[1]

    def _start_daemon(self, name: str, *arguments: object) -> None:
        self._daemons[name] = self._spawn(name, *_FTBUS, *arguments)

    async def supervise(self) -> None:
        """Raise BusError as soon as a daemon has ended, with the last line of its log."""
        while True:
            for name, process in self._daemons.items():
                if process.poll() is not None:
                    lines = (self.folder / f"{name}.log").read_text(errors="replace").splitlines()
                    last = lines[-1] if lines else f"status {process.returncode}"
                    raise ftbus.BusError(f"the demo's {name} ended: {last}")
            await asyncio.sleep(0.1)


async def until_ready(bus: ftbus.Bus, nodes: Sequence[str]) -> None:
    async with bus.watch(f"name={catalog.npu.NPU_INVENTORY.name}") as watch:
        while sum(each.ready for each in Fleet(watch.open.values()).nodes.values()) < len(nodes):
            await watch.changes()


@contextlib.asynccontextmanager
async def open_cluster() -> AsyncIterator[DemoCluster]:
    """Give an empty cluster, and on leaving end all its processes and remove its folder."""
    adopt_orphans()  # ranks outlive their agents by design, but must not outlive the demo
    # A socket's path is short, and TMPDIR may not be.
    parent = None if len(tempfile.gettempdir()) < 50 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ftbus-demo-", dir=parent) as folder:
        try:
            yield DemoCluster(Path(folder))
        finally:
            end_orphans()
