"""The two demos: one fault under one job, and the opening of a production trace."""

import asyncio
import json
import math
import time
from collections.abc import Sequence

import ftbus
from ftbus import catalog
from ftbus_agents.drills.narrator import Narrator
from ftbus_agents.drills.stage import ALLREDUCE, Stage
from ftbus_agents.drills.trace import DAY_S, TraceFault
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.submissions import submit

CHIPS = 8
_CODE = "80E18005"
_STEP_S = 0.05
_LOOP = ("NPU_FAULT", "FTB_MPI_PROCS_ABORTED", "JOB_RESCHEDULED", "RESET_DONE", "JOB_FINISHED")


class Show:
    """What both demos do: run jobs, raise faults, wait for calm, and compare results."""

    nodes: Sequence[str]
    limits: Sequence[object] = ()  # flags for the reset controller
    _jobs: Sequence[str]
    _ranks: int
    _steps: int

    def __init__(self, stage: Stage, narrator: Narrator) -> None:
        self._stage = stage
        self._narrator = narrator

    async def _start_jobs(self, bus: ftbus.Bus, chips: int, hosts: Sequence[str] = ()) -> None:
        """Returns once each has saved a checkpoint."""
        need = catalog.scheduling.Need(
            count=self._ranks, each=catalog.scheduling.Resources(chips=chips), hosts=tuple(hosts)
        )
        for job in self._jobs:
            launch = catalog.scheduling.Launch(command=self._command(job, _STEP_S))
            await submit(bus, job, catalog.scheduling.Submission(need=need, launch=launch))
        while not all(
            (self._stage.folder / job / "checkpoint.json").exists() for job in self._jobs
        ):
            for event in self._narrator.named("JOB_FINISHED"):
                raise ftbus.BusError(f"the demo's job ended too soon: {event.payload['reason']}")
            await asyncio.sleep(0.02)

    def _command(self, job: str, step_s: float) -> tuple[str, ...]:
        flags = ("--dir", self._stage.folder / job, "--steps", self._steps, "--step-time", step_s)
        return (*ALLREDUCE, *map(str, flags))

    async def _until_calm(self) -> None:
        def calm() -> bool:
            if self._narrator.counts["JOB_FINISHED"] < len(self._jobs):
                return False
            fleet = Fleet(self._narrator.events)
            handshake = (catalog.resets.RESET_REQUESTED, catalog.scheduling.GROUP_DRAINED)
            return not any(fleet.all(kind) for kind in handshake)

        await self._narrator.until(calm)

    async def _check_results(self) -> None:
        """Runs the same job on its own, with no bus and no fault."""
        command, nowhere = self._command("undisturbed", 0), f"ipc://{self._stage.folder}/none"
        place = {
            "FTBUS_URL": nowhere,
            "FTBUS_JOB": "undisturbed",
            "FTBUS_WORLD_SIZE": str(self._ranks),
        }
        ranks = [
            self._stage.spawn(f"undisturbed-{rank}", *command, FTBUS_RANK=str(rank), **place)
            for rank in range(self._ranks)
        ]
        while any(rank.poll() is None for rank in ranks):
            await asyncio.sleep(0.05)
        expected = self._result("undisturbed")
        for job in self._jobs:
            if expected is None or self._result(job) != expected:
                raise ftbus.BusError(f"job {job} did not reach the result of an undisturbed run")

    def _result(self, job: str) -> object:
        path = self._stage.folder / job / "result.json"
        return json.loads(path.read_text()) if path.exists() else None


async def _inject(
    bus: ftbus.Bus, node: str, device: int, code: str, *, clear: bool = False
) -> None:
    injection = catalog.npu.Injection(
        device=device, code=code, action="clear" if clear else "raise"
    )
    await bus.send(catalog.npu.NPU_INJECT.draft(injection, node=node))


class OneFault(Show):
    nodes = ("n1", "n2", "n3")
    _jobs = ("train",)
    _ranks = 4
    _steps = 90

    def introduce(self) -> None:
        self._narrator.tell(
            "Starting a broker, both controllers, and three agents with 8 simulated chips each."
        )
        self._narrator.tell(f"A 4-rank job will run, and the chip under rank 2 will raise {_CODE}.")
        self._narrator.tell(
            "Times count from the driver's callback until the event is on the broker's disk."
        )

    async def play(self, bus: ftbus.Bus) -> None:
        narrator = self._narrator
        await self._start_jobs(bus, chips=1)
        await narrator.until(lambda: narrator.counts["RANK_BOUND"] >= self._ranks)
        victim = next(event for event in narrator.named("RANK_BOUND") if event.ranks == (2,))
        await _inject(bus, victim.node or "", victim.payload["devices"][0], _CODE)
        await self._until_calm()
        if missing := [name for name in _LOOP if not narrator.counts[name]]:
            raise ftbus.BusError(f"the loop did not close: there was no {', no '.join(missing)}")
        await self._check_results()
        narrator.tell()
        narrator.tell(
            f"The loop closed: {victim.node} is back in service, and the job's result equals that "
            "of an undisturbed run.",
            "bold green",
        )


class TraceOpening(Show):
    _FAILING_NODES = 8
    _MOST_FAULTS = 40
    _PLAY_S = 15.0
    _ranks = 2
    _steps = int(_PLAY_S / _STEP_S)

    def __init__(self, stage: Stage, narrator: Narrator, trace: Sequence[TraceFault]) -> None:
        super().__init__(stage, narrator)
        self._names: dict[str, str] = {}
        self._faults: list[TraceFault] = []
        for fault in trace[: self._MOST_FAULTS]:
            if fault.node not in self._names and len(self._names) == self._FAILING_NODES:
                break
            self._names.setdefault(fault.node, f"n{len(self._names) + 1:02}")
            self._faults.append(fault)
        self._whole = len(trace)
        self._start_s = trace[0].start_s
        ends = [fault.end_s for fault in trace if fault.end_s < math.inf]
        later = trace[len(self._faults) :]
        self._end_s = later[0].start_s if later else max(trace[-1].start_s, *ends, 0)
        self._jobs = [f"train-{number + 1}" for number in range(math.ceil(len(self._names) / 2))]
        unmended = {fault.node for fault in self._faults if fault.end_s > self._end_s}
        count = 2 * len(self._jobs) + len(unmended) + 1
        self.nodes = [f"n{number + 1:02}" for number in range(count)]
        # The limits are for real time and whole fleets; here nearly every node fails in seconds.
        self.limits = (
            "--cool-down",
            "1s",
            "--breaker-min-nodes",
            count + 1,
            "--blame-window",
            "10ms",
        )

    def introduce(self) -> None:
        tell, days = self._narrator.tell, (self._end_s - self._start_s) / DAY_S
        tell(
            f"Playing the first {len(self._faults)} of the trace's {self._whole} faults: "
            f"{days:.1f} days in {self._PLAY_S:.0f} s, on {len(self.nodes)} simulated nodes "
            f"with {len(self._jobs)} jobs."
        )
        tell("The trace gives only nodes and times. The chips, the codes and the jobs are made up.")
        tell("The fleet breaker is off, since this fleet is little more than the nodes that fail.")

    async def play(self, bus: ftbus.Bus) -> None:
        await self._start_jobs(bus, CHIPS, hosts=list(self._names.values()))
        cues = [(fault.start_s, False, fault) for fault in self._faults]
        cues += [(fault.end_s, True, fault) for fault in self._faults if fault.end_s <= self._end_s]
        began, speed = time.monotonic(), max(1, (self._end_s - self._start_s) / self._PLAY_S)
        for at_s, ends, fault in sorted(cues, key=lambda cue: cue[:2]):
            await asyncio.sleep(began + (at_s - self._start_s) / speed - time.monotonic())
            node = self._names[fault.node]
            what = "the fault ends" if ends else fault.description
            self._narrator.tell(f"day {at_s / DAY_S:.2f}, {node}: {what}", "cyan")
            await _inject(bus, node, fault.invented_device(CHIPS), fault.invented_code, clear=ends)
        await self._until_calm()
        await self._check_results()
        self._sum_up()

    def _sum_up(self) -> None:
        narrator, counts = self._narrator, self._narrator.counts

        def episodes(events: list[ftbus.Event]) -> int:
            keys = ("device", "code", "first")
            return len({(event.node, *map(event.payload.get, keys)) for event in events})

        unmended = [each.event for each in Fleet(narrator.events).all(catalog.npu.NPU_FAULT)]
        narrator.tell()
        narrator.tell(
            f"From the log: {episodes(narrator.named('NPU_FAULT'))} faults "
            f"({episodes(unmended)} still open), {counts['JOB_RESCHEDULED']} job restarts, "
            f"{counts['RESET_DONE']} resets, {counts['OPERATOR_NEEDED']} calls for an operator, "
            f"{counts['JOB_FINISHED']} jobs finished."
        )
        narrator.tell("Each job's result equals that of an undisturbed run.", "bold green")
