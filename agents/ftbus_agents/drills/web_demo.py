"""The demo behind `ftbus demo --web`: a small fleet whose faults come and go, until Ctrl-C."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Coroutine

import ftbus
from ftbus import catalog
from ftbus.events.catalog import resets, scheduling
from ftbus.health import Impact, Remedy
from ftbus_agents.drills.cluster import CHIPS, DemoCluster
from ftbus_agents.drills.demo import HBM_ERROR, inject
from ftbus_agents.drills.past import MadeUpPast, write_store
from ftbus_agents.drills.trace import DAY_S
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.submissions import submit

RACKS = {f"n{number + 1}": f"r{number // 4 + 1}" for number in range(8)}  # by node
# The default limits suit real time and whole fleets. Here a node fails every few seconds.
RESET_FLAGS = (
    "--cool-down=1s", "--budget-window=1m", "--flag-window=1m", "--page-after=1s",
    f"--breaker-min-nodes={len(RACKS) + 1}",
)  # fmt: skip

PAST_DAYS = 75
_JOBS = {"pretrain": (3, CHIPS), "finetune": (4, 1), "eval": (2, 2)}  # ranks, and chips for each
_STEPS, _STEP_S = 100_000, 0.5
_MILD_CODE = "80E18405"  # the policy grades it SubHealthFault
_BETWEEN_FAULTS_S, _FAULT_LASTS_S = 12.0, 35.0


def make_up_past(cluster: DemoCluster) -> int:
    """Give the broker, which has yet to start, a past of incidents. Return how many events."""
    past = MadeUpPast(RACKS, (now := time.time()) - PAST_DAYS * DAY_S)
    past.play(150, now)
    write_store(past.bus, cluster.folder / "broker")
    return len(past.bus.events)


class WebDemo:
    """Keeps a few jobs running, and raises one kind of fault after another."""

    def __init__(self, cluster: DemoCluster, bus: ftbus.Bus) -> None:
        self._cluster, self._bus = cluster, bus
        self._random = random.Random(0)

    async def play(self) -> None:
        """Play until cancelled."""
        faults: list[Callable[[Fleet], Coroutine[None, None, None]]] = [
            self._failing_disk, self._chip_under_a_job, self._mild_code, self._flapping_link,
        ]  # fmt: skip
        async with self._bus.watch() as watch, asyncio.TaskGroup() as tasks:
            for turn, fault in enumerate(itertools.cycle(faults)):
                fleet = Fleet(watch.open.values())
                await self._submit_missing_jobs(fleet, turn)
                tasks.create_task(fault(fleet))
                await asyncio.sleep(_BETWEEN_FAULTS_S)

    async def _submit_missing_jobs(self, fleet: Fleet, turn: int) -> None:
        """A job that faults have moved too often fails for good, and gets a successor."""
        present = {each.event.job or "" for each in fleet.all(scheduling.JOB_SUBMITTED)}
        for kind, (ranks, chips) in _JOBS.items():
            if not any(each.startswith(kind) for each in present):
                job = f"{kind}-{turn + 1}"
                command = self._cluster.allreduce(job, _STEPS, _STEP_S)
                need = scheduling.Need(count=ranks, each=scheduling.Resources(chips=chips))
                launch = scheduling.Launch(command=command)
                await submit(self._bus, job, scheduling.Submission(need=need, launch=launch))

    async def _chip_under_a_job(self, fleet: Fleet) -> None:
        """The job aborts and moves, and the reset controller mends the chip."""
        if (bound := fleet.all(catalog.ranks.RANK_BOUND)) and not fleet.all(resets.RESET_REQUESTED):
            victim = self._random.choice(bound)
            await inject(self._bus, victim.event.node or "", victim.payload.devices[0], HBM_ERROR)

    async def _mild_code(self, fleet: Fleet) -> None:
        chip = (self._random.choice(list(RACKS)), self._random.randrange(CHIPS), _MILD_CODE)
        await inject(self._bus, *chip)
        await asyncio.sleep(_FAULT_LASTS_S)
        await inject(self._bus, *chip, clear=True)

    async def _failing_disk(self, fleet: Fleet) -> None:
        """Only a person can mend it, so it opens a page."""
        await self._node_fault("disk/nvme0", "disk/io-error", Impact.DRAIN, Remedy.REPAIR)

    async def _flapping_link(self, fleet: Fleet) -> None:
        chip = self._random.randrange(CHIPS)
        await self._node_fault("nic/eth2", "nic/flapping", Impact.AVOID, Remedy.NONE, chip)

    async def _node_fault(
        self, component: str, code: str, impact: Impact, remedy: Remedy, chip: int | None = None
    ) -> None:
        node = self._random.choice(list(RACKS))
        fault = catalog.node.NodeInjection(
            component=component, code=code, impact=impact, remedy=remedy, device=chip
        )
        await self._bus.send(catalog.node.NODE_INJECT.draft(fault, node=node))
        await asyncio.sleep(_FAULT_LASTS_S)
        cleared = fault.model_copy(update={"action": "clear"})
        await self._bus.send(catalog.node.NODE_INJECT.draft(cleared, node=node))
