"""The default demo, with one fault under one job, and the one that plays a production trace."""

import asyncio
import json
import math
import time
from collections.abc import Iterable, Sequence

import ftbus
from ftbus.events.catalog import npu, ranks, resets, scheduling
from ftbus.events.catalog.bus import OPERATOR_NEEDED
from ftbus.health import Problem, read_problem
from ftbus_agents.drills.cluster import CHIPS, DemoCluster
from ftbus_agents.drills.narrator import Narrator
from ftbus_agents.drills.trace import DAY_S, TraceFault
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.submissions import submit

HBM_ERROR = "80E18005"  # an HBM parity error, which aborts the job and which a reset mends
_STEP_S = 0.05
# The loop has closed once the log has each of these.
_LOOP = (
    npu.NPU_FAULT, ranks.FTB_MPI_PROCS_ABORTED, scheduling.JOB_RESCHEDULED, resets.RESET_DONE,
    scheduling.JOB_FINISHED,
)  # fmt: skip


class Demo:
    """The steps that both demos share: start jobs, wait until all is over, and check the results.

    A subclass gives the nodes and the jobs, and has `introduce` and `play`.
    """

    nodes: Sequence[str]
    reset_flags: Sequence[str] = ()  # for the reset controller
    _jobs: Sequence[str]
    _ranks: int
    _steps: int

    def __init__(self, cluster: DemoCluster, narrator: Narrator) -> None:
        self._cluster = cluster
        self._narrator = narrator

    async def _start_jobs(self, bus: ftbus.Bus, chips: int, hosts: Sequence[str] = ()) -> None:
        """Submit the jobs, and return once each has saved a checkpoint."""
        per_rank = scheduling.Resources(chips=chips)
        need = scheduling.Need(count=self._ranks, each=per_rank, hosts=tuple(hosts))
        for job in self._jobs:
            launch = scheduling.Launch(command=self._cluster.allreduce(job, self._steps, _STEP_S))
            await submit(bus, job, scheduling.Submission(need=need, launch=launch))
        checkpoints = [self._cluster.folder / job / "checkpoint.json" for job in self._jobs]
        while not all(each.exists() for each in checkpoints):
            check_no_job_ended(self._narrator)
            await asyncio.sleep(0.02)

    async def _until_settled(self) -> None:
        """Wait until every job has finished and no reset is under way."""

        def is_settled() -> bool:
            if len(self._narrator.seen(scheduling.JOB_FINISHED)) < len(self._jobs):
                return False
            fleet = Fleet(self._narrator.events)
            handshake = (resets.RESET_REQUESTED, scheduling.GROUP_DRAINED)
            return not any(fleet.all(kind) for kind in handshake)

        await self._narrator.until(is_settled)

    async def _check_results(self) -> None:
        """Require each job's result to equal that of a run with no bus and no fault."""
        name = "undisturbed"
        command = self._cluster.allreduce(name, self._steps, 0)
        await self._cluster.run_undisturbed(
            command, self._ranks, "FTBUS_RANK", FTBUS_JOB=name, FTBUS_WORLD_SIZE=str(self._ranks)
        )
        expected = self._result(name)
        for job in self._jobs:
            if expected is None or self._result(job) != expected:
                raise ftbus.BusError(f"job {job} did not reach the result of an undisturbed run")

    def _result(self, job: str) -> object:
        path = self._cluster.folder / job / "result.json"
        return json.loads(path.read_text()) if path.exists() else None


async def inject(bus: ftbus.Bus, node: str, device: int, code: str, clear: bool = False) -> None:
    injection = npu.Injection(device=device, code=code, action="clear" if clear else "raise")
    await bus.send(npu.NPU_INJECT.draft(injection, node=node))


async def break_chip_of(bus: ftbus.Bus, narrator: Narrator, rank: int) -> str:
    """Raise HBM_ERROR on the chip of a rank of the only job, and return that chip's node."""
    bindings = Fleet(narrator.events).all(ranks.RANK_BOUND)
    victim = next(each for each in bindings if each.event.ranks == (rank,))
    node = victim.event.node or ""
    await inject(bus, node, victim.payload.devices[0], HBM_ERROR)
    return node


def check_no_job_ended(narrator: Narrator) -> None:
    for outcome in filter(None, map(scheduling.JOB_FINISHED.read, narrator.events)):
        raise ftbus.BusError(f"the demo's job ended too soon: {outcome.reason}")


class OneFaultDemo(Demo):
    """A chip fails under one rank of a job. The job moves, and the chip is reset and returns."""

    nodes = ("n1", "n2", "n3")
    _jobs = ("train",)
    _ranks = 4
    _steps = 90

    def introduce(self) -> None:
        tell = self._narrator.tell
        tell("Starting a broker, both controllers, and three agents with 8 simulated chips each.")
        tell(f"A 4-rank job will run, and the chip under rank 2 will raise {HBM_ERROR}.")
        tell("Times count from the driver's callback until the event is on the broker's disk.")

    async def play(self, bus: ftbus.Bus) -> None:
        narrator = self._narrator
        await self._start_jobs(bus, chips=1)
        await narrator.until(lambda: len(narrator.seen(ranks.RANK_BOUND)) >= self._ranks)
        node = await break_chip_of(bus, narrator, rank=2)
        await self._until_settled()
        if missing := [kind.name for kind in _LOOP if not narrator.seen(kind)]:
            raise ftbus.BusError(f"the loop did not close: there was no {', no '.join(missing)}")
        await self._check_results()
        narrator.tell()
        narrator.tell(
            f"The loop closed: {node} is back in service, and the job's result equals that "
            "of an undisturbed run.",
            "bold green",
        )


class TraceDemo(Demo):
    """Plays the first faults of a trace, sped up to a few seconds, under several jobs.

    It stops before the fault that would bring in one failing node too many.
    """

    _FAILING_NODES = 8
    _MOST_FAULTS = 40
    _PLAY_S = 15.0
    _ranks = 2
    _steps = int(_PLAY_S / _STEP_S)

    def __init__(self, cluster: DemoCluster, narrator: Narrator, trace: list[TraceFault]) -> None:
        super().__init__(cluster, narrator)
        self._names: dict[str, str] = {}  # the demo's node names, by the trace's
        self._faults: list[TraceFault] = []
        for fault in trace[: self._MOST_FAULTS]:
            if fault.node not in self._names and len(self._names) == self._FAILING_NODES:
                break
            self._names.setdefault(fault.node, f"n{len(self._names) + 1:02}")
            self._faults.append(fault)
        self._faults_in_trace = len(trace)
        self._start_s = trace[0].start_s
        ends = [fault.end_s for fault in trace if fault.end_s < math.inf]
        later = trace[len(self._faults) :]
        self._end_s = later[0].start_s if later else max([trace[-1].start_s, *ends])
        self._jobs = [f"train-{number + 1}" for number in range(math.ceil(len(self._names) / 2))]
        # Each job needs two sound nodes, even once those that stay faulty are out.
        unmended = {fault.node for fault in self._faults if fault.end_s > self._end_s}
        count = 2 * len(self._jobs) + len(unmended) + 1
        self.nodes = [f"n{number + 1:02}" for number in range(count)]
        # The default limits suit real time and whole fleets. Here most nodes fail within seconds.
        breaker_off = f"--breaker-min-nodes={count + 1}"
        self.reset_flags = ("--cool-down=1s", breaker_off, "--blame-window=10ms")

    def introduce(self) -> None:
        tell, days = self._narrator.tell, (self._end_s - self._start_s) / DAY_S
        tell(
            f"Playing the first {len(self._faults)} of the trace's {self._faults_in_trace} faults: "
            f"{days:.1f} days in {self._PLAY_S:.0f} s, on {len(self.nodes)} simulated nodes "
            f"with {len(self._jobs)} jobs."
        )
        tell("The trace gives only nodes and times. The chips, the codes and the jobs are made up.")
        tell("The fleet breaker is off, since this fleet is little more than the nodes that fail.")

    async def play(self, bus: ftbus.Bus) -> None:
        await self._start_jobs(bus, CHIPS, hosts=list(self._names.values()))
        schedule = [(each.start_s, False, each) for each in self._faults]
        schedule += [(each.end_s, True, each) for each in self._faults if each.end_s <= self._end_s]
        began, speed = time.monotonic(), max(1, (self._end_s - self._start_s) / self._PLAY_S)
        for at_s, ends, fault in sorted(schedule, key=lambda each: each[:2]):
            await asyncio.sleep(began + (at_s - self._start_s) / speed - time.monotonic())
            node = self._names[fault.node]
            what = "the fault ends" if ends else fault.description
            self._narrator.tell(f"day {at_s / DAY_S:.2f}, {node}: {what}", "cyan")
            await inject(bus, node, fault.invented_device(CHIPS), fault.invented_code, clear=ends)
        await self._until_settled()
        await self._check_results()
        self._print_totals()

    def _print_totals(self) -> None:
        narrator, seen = self._narrator, self._narrator.seen
        problems = filter(None, map(read_problem, narrator.events))
        narrator.tell()
        narrator.tell(
            f"From the log: {_count_faults(problems)} faults "
            f"({_count_faults(Fleet(narrator.events).problems)} still open), "
            f"{len(seen(scheduling.JOB_RESCHEDULED))} job restarts, "
            f"{len(seen(resets.RESET_DONE))} resets, "
            f"{len(seen(OPERATOR_NEEDED))} calls for an operator, "
            f"{len(seen(scheduling.JOB_FINISHED))} jobs finished."
        )
        narrator.tell("Each job's result equals that of an undisturbed run.", "bold green")


def _count_faults(problems: Iterable[Problem]) -> int:
    """Count each fault once, however often it was restated, even at another level."""
    faults = ((each.event.node, each.fault) for each in problems)
    return len({(node, each.device, each.code, each.first) for node, each in faults if each})
