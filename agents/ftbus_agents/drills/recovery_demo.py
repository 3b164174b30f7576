"""The demo behind `ftbus demo --recover`: a chip fails under PyTorch, and the job trains on."""

import asyncio
import importlib.util
import json
import shlex
import sys
from collections.abc import Callable

import ftbus
from ftbus.events.catalog import recovery, resets, scheduling
from ftbus.workload.rendezvous import reserve_port
from ftbus_agents.drills.cluster import DemoCluster
from ftbus_agents.drills.demo import HBM_ERROR, break_chip_of, check_no_job_ended
from ftbus_agents.drills.narrator import Narrator
from ftbus_agents.scheduler.submissions import submit

_TRAINING = (sys.executable, "-m", "ftbus_agents.drills.training")
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
_JOB, _RANKS, _VICTIM = "train", 2, 1


def check_pytorch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ftbus.InvalidInput(
            "--recover trains with PyTorch, which is not installed; get it with "
            f"`{shlex.quote(sys.executable)} -m pip install torch`. It needs no accelerator"
        )


class RecoveryDemo:
    """A standby takes the rank whose chip fails. The other rank moves too, to allow the reset."""

    nodes = ("n1", "n2")
    reset_flags = ()

    def __init__(self, cluster: DemoCluster, narrator: Narrator) -> None:
        self._cluster, self._narrator = cluster, narrator
        self._folder = cluster.folder / _JOB

    def introduce(self) -> None:
        tell = self._narrator.tell
        tell("Starting a broker, both controllers, and two agents with 8 simulated chips each.")
        tell(f"A PyTorch job of {_RANKS} ranks will train with no checkpoint, and with standbys.")
        tell(f"Once all have loaded PyTorch, the chip of rank {_VICTIM} will raise {HBM_ERROR}.")
        tell("Times count from the driver's callback until the event is on the broker's disk.")

    async def play(self, bus: ftbus.Bus) -> None:
        narrator, seen, folder = self._narrator, self._narrator.seen, self._folder
        need = scheduling.Need(count=_RANKS, each=scheduling.Resources(chips=1))
        command = (*_TRAINING, "--dir", str(folder))
        launch = scheduling.Launch(command=command, environment=_ON_LOOPBACK, recover=True)
        await submit(bus, _JOB, scheduling.Submission(need=need, launch=launch, spares=1))
        await self._train_until((folder / "started").exists)
        # One spare has a standby for each rank, since a reset would take the chips of both.
        await self._train_until(lambda: len(list(folder.glob("ready/*"))) >= 2 * _RANKS)
        node = await break_chip_of(bus, narrator, _VICTIM)
        await self._train_until(lambda: seen(resets.RESET_DONE))
        (folder / "finish").touch()
        await narrator.until(lambda: seen(scheduling.JOB_FINISHED))
        self._check_in_place()
        steps = await self._check_result()
        narrator.tell()
        narrator.tell(
            f"The job never restarted, and {node} is back in service. After {steps} steps, its "
            "weights equal those of an undisturbed run, to the bit.",
            "bold green",
        )

    async def _train_until(self, happened: Callable[[], object]) -> None:
        while not happened():
            self._check_in_place()
            check_no_job_ended(self._narrator)
            await asyncio.sleep(0.05)

    def _check_in_place(self) -> None:
        for event in self._narrator.events:
            plan = recovery.RECOVERY_PLANNED.read(event)
            if scheduling.JOB_RESCHEDULED.matches(event) or (plan and plan.mode != "in-place"):
                raise ftbus.BusError(f"the job did not recover in place: see {event.name}")

    async def _check_result(self) -> int:
        """Require the weights of a run with no bus and no fault, and return the count of steps."""
        cluster, result = self._cluster, self._folder / "result.json"
        if not result.exists():
            raise ftbus.BusError("the job has ended with no result")
        steps: int = json.loads(result.read_text())["steps"]
        expected = cluster.folder / "undisturbed" / "result.json"
        with reserve_port() as free:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        place |= {"WORLD_SIZE": str(_RANKS), **_ON_LOOPBACK}
        command = (*_TRAINING, "--dir", expected.parent, "--steps", steps)
        await cluster.run_undisturbed(command, _RANKS, "RANK", **place)
        if not expected.exists():
            last = (cluster.folder / "undisturbed-0.log").read_text(errors="replace").splitlines()
            raise ftbus.BusError(f"the undisturbed run has failed: {''.join(last[-1:])}")
        if expected.read_text() != result.read_text():
            raise ftbus.BusError("the job did not reach the weights of an undisturbed run")
        return steps
