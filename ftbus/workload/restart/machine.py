"""One wrapper's part in its job's recoveries, as a state machine with no I/O and no clock.

Theory of operation
-------------------

It stands in front of the rank's own machine (../machine.py), and takes the failures that would have
ended the rank. If a recovery cannot be had, it gives up, and hands the failure back as `EndRank`.

            a failure           JOB_RECOVERING         RECOVERY_PLANNED          a step
    WORKING ────────► CLAIMING ──────────────► PARKING ───────────────► RESUMING ─────► WORKING
       └─────────────────────────────────────────┘ │  ▲                    │
                       JOB_RECOVERING              │  └ the next generation┘
                                                   ├──► SAVING: no standby is left
                                                   └──► RETIRING: a standby has taken the rank

Only a wrapper that knows of a failure at first hand claims the next generation. All wrappers read
the log in one order, so all take the same JOB_RECOVERING for the one that counts, and its plan.
A failure before the plan only changes this wrapper's report, which is why the exception that a dead
rank causes in its peers is no second failure. A failure after the plan begins the next generation.

Every state but WORKING has a timer that leads out of it, so a recovery never hangs.

The command's process has a state of its own, `ProcessState`. After each input, `_advance` compares
the two states, and does whatever is due. So the order in which inputs arrive matters little.
"""

from collections.abc import Iterator
from enum import Enum, auto

from ftbus.events.catalog.recovery import ParkReport, RecoveryPlan, RecoveryStart
from ftbus.workload import rules
from ftbus.workload.machine import PrintLine, ProgramExited
from ftbus.workload.restart import channel
from ftbus.workload.restart.effects import (
    Claim,
    Coordinate,
    DropMemory,
    EndProcess,
    EndRank,
    RecoveryEffect,
    Report,
    ReportResumed,
    SetTimer,
    StartProcess,
    TakeRank,
)
from ftbus.workload.restart.inputs import (
    ChipCleared,
    ChipHit,
    Closed,
    Dismissed,
    JobFailure,
    JobRecoversInPlace,
    Opened,
    Planned,
    ProcessEnded,
    ProgramFinished,
    RankTaken,
    RecoveryFacts,
    RecoveryInput,
    Timeout,
    Wait,
)
from ftbus.workload.restart.planner import CLEAR_S, PARK_S, SILENT_S, STEP_END_S
from ftbus.workload.rules import Ending

_CLAIM_S = 5.0  # for the bus to store a JOB_RECOVERING
_PLAN_S = SILENT_S + 10.0  # after this, the coordinator counts as gone
_CAUSE_S = 0.25  # for the news of a peer's death to follow the exception that it has caused
_CRASH_REPORT_S = 10.0  # for a rank that has crashed to report it, once the recovery is given up


class RecoveryState(Enum):
    """Where a wrapper is in a recovery."""

    WORKING = "none concerns it: it runs its rank, or stands by"
    CLAIMING = "it knows of a failure, and waits for a recovery to open"
    PARKING = "it stops its program, reports, and waits for the plan"
    RESUMING = "it follows the plan, and waits for its program's first step"
    SAVING = "the job cannot go on, and one rank writes a checkpoint"
    RETIRING = "it has no rank any more, and leaves once its program is gone"
    OFF = "it has given up, and all further failures end the rank"


class ProcessState(Enum):
    """What the command's process does, as far as its wrapper knows."""

    GONE = auto()
    ENDING = auto()
    OPAQUE = auto()  # it is not in `job.recover`, so it can only be ended
    STARTING = auto()  # it is on its way to `job.recover`
    WAITING = auto()  # in there, for `Join`
    JOINED = auto()


_Effects = Iterator[RecoveryEffect]

WORKING, CLAIMING, PARKING, RESUMING, SAVING, RETIRING, OFF = RecoveryState
GONE, ENDING, OPAQUE, STARTING, WAITING, JOINED = ProcessState


class RecoveryMachine:
    """One wrapper's state, its process's, and what it knows of the latest recovery."""

    def __init__(self, rank: int, size: int, timeout_s: float, most_stalls: int) -> None:
        self.rank, self.size = rank, size
        self.state = WORKING
        self.process = GONE if self.is_standby else OPAQUE
        self.generation = 0
        self.opened: Opened | None = None  # the recovery of that generation, until it is closed
        self.last_plan: RecoveryPlan | None = None
        self.in_place = False  # the program is known to call `job.recover`
        self.stuck = False  # a process that cannot be killed may hold the chips
        # Until the job has recovered: the ranks that have not finished, though they may be unbound.
        self.dead: set[int] = set()
        self._timeout_s, self._most_stalls = timeout_s, most_stalls
        self._phase = 0  # counts the changes of state, so that old timers can be told
        self._faults: dict[str, ChipHit] = {}  # those that are open on its own chips
        self._awaits_clearing = False
        self._failure: JobFailure | None = None  # what the rank ends of, if the recovery fails
        self._heard_of: JobFailure | None = None  # the last fault of another wrapper's chips
        self._own_exit: ProgramExited | None = None
        self._parked: channel.Parked | None = None
        self._interrupted = False
        self._needs_restart = False
        self._may_start = True  # a process that fails before the plan is not started over and over
        self._reported: ParkReport | None = None
        self._join = None if self.is_standby else channel.Join(0, rank, size)  # yet to be sent

    @property
    def is_standby(self) -> bool:
        return self.rank >= self.size

    @property
    def has_program(self) -> bool:
        """Whether a program is at work as this rank, so that its exit will end the rank."""
        at_work = self.state in (WORKING, RESUMING, OFF) and not self.is_standby
        return at_work and self.process in (OPAQUE, JOINED)

    def receive(self, given: RecoveryInput, facts: RecoveryFacts) -> list[RecoveryEffect]:
        """Take an input, and return what the driver must do, in order."""
        self._facts = facts
        return [*self._take(given), *self._advance()]

    def _take(self, given: RecoveryInput) -> _Effects:
        match given:
            case Opened():
                yield from self._on_opened(given)
            case channel.Ready() if self.process in (OPAQUE, STARTING):
                self.process, self.in_place = WAITING, True
            case channel.Parked() if self.state is OFF:
                yield channel.GiveUp("the job does not recover")
            case Dismissed(ending):
                yield from () if self.has_program else [EndRank(ending)]
                self._enter(OFF)
            case _ if self.state is OFF:
                pass
            case Planned(id, plan) if self._is_open(id) and self.state in (PARKING, CLAIMING):
                yield from self._on_plan(plan)
            case Closed() if self._is_open(given.id):
                yield from self._on_closed(given)
            case JobFailure():
                yield from self._on_failure(given)
            case ChipHit(key) if key not in self._faults:
                yield from self._on_chip_hit(given)
            case ChipCleared(key):
                self._faults.pop(key, None)
            case Timeout(what, self._phase):
                yield from self._on_timeout(what)
            case RankTaken():
                yield from self._retire("a standby has taken the rank")
            case JobRecoversInPlace():
                self.in_place = True
            case ProcessEnded(stuck):
                self.process, self.stuck = GONE, stuck
            case _ if self.process not in (GONE, ENDING):
                yield from self._on_program(given)

    def _is_open(self, id: str | None) -> bool:
        return self.opened is not None and self.opened.id == id

    def _is_at_work(self) -> bool:
        return self.state in (WORKING, RESUMING) and not self.is_standby

    def _enter(self, state: RecoveryState) -> None:
        self.state = state
        self._phase += 1

    def _timer(self, delay_s: float, what: Wait) -> SetTimer:
        return SetTimer(delay_s, Timeout(what, self._phase))

    def _deadline(self) -> SetTimer:
        assert self.opened
        left_s = self.opened.recovery.deadline - self._facts.now
        return self._timer(min(left_s, 2 * self._timeout_s), "deadline")

    # Failures.

    def _on_program(self, given: RecoveryInput) -> _Effects:
        match given:
            case ProgramFinished(exited) if exited.status == 0 and not self._is_at_work():
                yield from self._on_program(exited)  # its peers still need the rank
            case ProgramFinished(exited):
                if self.state is RESUMING and exited.status == 0:
                    yield from self._resume(None)
                self._enter(OFF)
                yield EndRank(exited)
            case ProgramExited(status, reason):
                yield from self._end_process(at_once=True)
                if self.is_standby and self.state is WORKING:
                    yield from self._retire(f"its program has ended: {reason}")
                elif self.state in (WORKING, RESUMING):
                    self._own_exit = given
                    yield from self._claim(self._own_failure(reason))
                elif self.state is SAVING and status:
                    yield from self._report_saved(reason)
            case channel.Parked(error=error) if self.process is JOINED:
                yield from self._on_parked(given) if error or self._interrupted else ()
            case channel.RestartNeeded(reason):
                self._needs_restart = True
                yield from self._end_process(at_once=True)
                if self.state in (WORKING, RESUMING):
                    yield from self._claim(self._own_failure(reason))
            case channel.Resumed(step) if self.state is RESUMING:
                yield from self._resume(step)
            case channel.Saved(error):
                yield from self._report_saved(error or "")
            case channel.Finished():
                self.process, self._parked = OPAQUE, None

    def _on_parked(self, parked: channel.Parked) -> _Effects:
        self.process, self._parked = WAITING, parked
        if self.state in (WORKING, RESUMING):
            yield self._timer(_CAUSE_S if self.size > 1 else 0, "cause")

    def _own_failure(self, reason: str) -> JobFailure:
        return JobFailure(
            "death", Ending(rules.PEER_FAILED, f"rank {self.rank} died: {reason}"), (self.rank,)
        )

    def _on_chip_hit(self, hit: ChipHit) -> _Effects:
        self._faults[hit.key] = hit
        self._awaits_clearing = all(each.may_clear for each in self._faults.values())
        # What has been on a faulty chip is never given to another rank.
        yield from self._end_process(at_once=self.in_place)
        yield DropMemory()
        if not self.is_standby:
            self._failure = hit.failure
        if self._is_at_work():
            yield from self._claim(hit.failure)
        else:
            yield self._timer(CLEAR_S if self._awaits_clearing else 0, "clear")

    def _on_failure(self, failure: JobFailure) -> _Effects:
        at_work = self.state in (WORKING, RESUMING)
        if failure.why == "fault":  # of another wrapper's chips, so that one claims
            if self._facts.refusal and not self.is_standby:
                yield from self._claim(failure)  # which gives up
            elif at_work:
                self._heard_of = failure
                yield self._timer(2 * _CLAIM_S, "peers_claim")
            else:
                self._failure = failure
        elif failure.why == "swap" and self.is_standby:
            if self.rank in failure.ranks and self.state is WORKING:
                yield from self._retire(failure.ending.reason)
        elif failure.why == "swap":
            asked = self.rank in failure.ranks and self.process is JOINED
            if asked and self.state is WORKING and not self._facts.refusal:
                yield self._claim_of(failure)  # if nothing comes of it, the job just runs on
        elif failure.why == "unreachable":
            self.dead.update(failure.ranks)
            coordinator = self.opened and self.opened.recovery.coordinator
            if at_work or (self.state is PARKING and coordinator in failure.ranks):
                yield from self._claim(failure)
        elif at_work:
            yield from self._claim(failure)

    def _claim_of(self, failure: JobFailure) -> Claim:
        recovery = RecoveryStart(
            reason=failure.ending.reason,
            generation=self.generation + 1,
            deadline=self._facts.now + self._timeout_s,
            why=failure.why,
            job_can_cause=failure.job_can_cause,
            coordinator=self.rank,
        )
        return Claim(recovery, failure.ranks, failure.ending.cause)

    def _claim(self, failure: JobFailure) -> _Effects:
        """Ask for the next generation."""
        self._failure = _graver(self._failure, failure)
        unplanned = self.generation - (self.last_plan.generation if self.last_plan else 0)
        if self._facts.refusal or unplanned >= self._most_stalls:
            yield from self._give_up(self._facts.refusal or "no coordinator has made a plan")
        else:
            self._enter(CLAIMING)
            yield self._claim_of(failure)
            yield self._timer(_CLAIM_S, "claim")

    def _claim_again(self, reason: str) -> _Effects:
        """Begin the next generation, since this one has lost its coordinator."""
        ending = Ending(rules.PEER_FAILED, reason)
        yield from self._claim(JobFailure("unreachable", ending, (), job_can_cause=False))

    def _on_timeout(self, what: Wait) -> _Effects:
        if what == "claim":
            yield from self._give_up("the bus does not answer")
        elif what == "peers_claim" and self._heard_of and self._facts.refusal:
            yield from self._on_failure(self._heard_of)
        elif what == "cause" and self._parked:
            yield from self._claim(self._own_failure(self._parked.error or "it has parked alone"))
        elif what == "step_end" and self.opened and self.process is JOINED:
            yield channel.Interrupt(self.generation, self.opened.id)
            yield self._timer(PARK_S, "park")
        elif what == "park" and self.process is JOINED:
            yield PrintLine(f"its program has not parked within {PARK_S:.0f} s", always=True)
            yield from self._end_process(at_once=True)
        elif what == "clear":
            self._awaits_clearing = False
        elif what in ("plan", "deadline") and self.is_standby and self.state is not RETIRING:
            self._enter(WORKING)  # whether the job goes on is for its ranks to decide
        elif what == "plan":
            yield from self._claim_again("the recovery's coordinator is silent")
        elif what == "deadline" and self.state is RETIRING:
            self.opened = None
        elif what == "deadline":
            yield from self._give_up("its deadline has passed")

    # The recovery's events.

    def _on_opened(self, opened: Opened) -> _Effects:
        recovery = opened.recovery
        if recovery.generation <= self.generation or self.state is RETIRING:
            return
        settled = self.opened is None
        self.generation, self.opened = recovery.generation, opened
        if opened.mine:
            yield Coordinate(opened, self.last_plan, settled)
        if self.state is OFF or self._facts.refusal:
            refusal = self._facts.refusal or "it is ending"
            if not self.is_standby:
                yield Report(opened.id, ParkReport(generation=self.generation, refusal=refusal))
            if self.state is OFF or (recovery.why == "swap" and self.state is WORKING):
                return
        self._enter(PARKING)
        self._join, self._reported = None, None
        status = rules.HARDWARE_FAULT if recovery.why == "fault" else rules.PEER_FAILED
        failure = JobFailure(
            recovery.why, Ending(status, recovery.reason, opened.cause), opened.ranks
        )
        # A rank that has crashed a moment after the one that is named has most likely followed it.
        self._failure = _graver(failure, self._failure)
        if opened.mine:
            yield PrintLine(f"recovering: {recovery.reason}", always=True)
        planned = recovery.why == "swap"
        if recovery.why == "hang" and self.rank in opened.ranks:
            yield from self._end_process(at_once=True)
        if self.process is JOINED:
            self._interrupted = True
            yield channel.Interrupt(self.generation, opened.id, at_step_end=planned)
            yield self._timer(STEP_END_S, "step_end") if planned else self._timer(PARK_S, "park")
        if self._faults and self._awaits_clearing:
            yield self._timer(CLEAR_S, "clear")
        yield self._timer(_PLAN_S + planned * STEP_END_S, "plan")
        yield self._deadline()

    def _on_plan(self, plan: RecoveryPlan) -> _Effects:
        self.last_plan = plan
        self.dead.update(plan.standbys)  # a standby may die before it is bound as its rank
        if plan.mode == "checkpoint":
            self._enter(SAVING)
            yield self._deadline()
            if plan.saver == self.rank:
                parked = self.process is WAITING and self._parked
                yield from [channel.Save()] if parked else self._report_saved("it has failed too")
            return
        if self.rank in plan.standbys:
            yield from self._retire(f"standby {plan.standbys[self.rank]} has taken the rank")
            return
        taken = next((rank for rank, each in plan.standbys.items() if each == self.rank), None)
        if taken is not None:
            self.rank = taken
            yield TakeRank(taken)
        if self.state is CLAIMING:
            return  # the generation that it has asked for is still to come
        self._failure, self._own_exit, self._needs_restart = None, None, False
        self._may_start = True
        if self.is_standby:
            self._enter(WORKING)
            self._awaits_clearing = False
        elif self._faults or self.stuck:  # since its report
            hit = next(iter(self._faults.values()), None)
            yield from self._claim(hit.failure if hit else self._own_failure("it cannot be killed"))
        else:
            yield from self._follow_plan(plan)

    def _follow_plan(self, plan: RecoveryPlan) -> _Effects:
        self._enter(RESUMING)
        yield self._deadline()
        if plan.mode == "restart":
            self._join = channel.Join(self.generation, self.rank, self.size)
            yield from self._end_process(at_once=True)
            yield DropMemory()
        else:
            self._join = channel.Join(self.generation, self.rank, self.size, plan.host, plan.port)
            if self.process in (JOINED, OPAQUE):
                yield from self._end_process(at_once=True)

    def _resume(self, step: int | None) -> _Effects:
        self._enter(WORKING)
        if self.opened:
            yield ReportResumed(self.opened.id, self.generation, step)

    def _report_saved(self, error: str) -> _Effects:
        plan = self.last_plan
        if self.state is SAVING and self.opened and plan and plan.saver == self.rank:
            yield ReportResumed(
                self.opened.id, self.generation, None if error else plan.step, error
            )

    def _on_closed(self, closed: Closed) -> _Effects:
        if closed.outcome == "recovered":
            self.opened = None
            if self.state is WORKING:
                self.dead.clear()
        elif self._is_swapping() and self.state in (WORKING, PARKING):
            yield from self._call_off_swap()
            self.opened = None
        elif closed.outcome == "abandoned" and self.state is not RETIRING:
            yield from self._give_up(closed.reason)
        elif self.state is PARKING:
            yield from self._claim_again("the recovery's coordinator is gone")
        if self.state is RETIRING:
            self.opened = None

    def _is_swapping(self) -> bool:
        """Whether the open recovery is a swap, and nothing has failed here since."""
        planned = self.opened is not None and self.opened.recovery.why == "swap"
        well = self.is_standby or (self.process in (OPAQUE, JOINED) or self._parked is not None)
        return planned and well and not self._faults

    def _call_off_swap(self) -> _Effects:
        """Run on, as when the swap was asked for in the job's last step."""
        if self.state is PARKING:
            self._enter(WORKING)
            self._failure = None
            yield from self._on_parked(self._parked) if self._parked else ()

    # Leaving.

    def _retire(self, reason: str) -> _Effects:
        self._enter(RETIRING)
        yield PrintLine(f"leaving the job: {reason}", always=True)
        yield from [self._deadline()] if self.opened else ()
        yield from self._end_process(at_once=True)

    def _give_up(self, reason: str) -> _Effects:
        """End the rank as it would have ended without `--recover`."""
        failure = self._failure
        self._enter(OFF)
        own = failure is not None and failure.why == "death" and self.rank in failure.ranks
        if own or self.opened is None or self.opened.mine:
            yield PrintLine(f"not recovering: {reason}", always=True)
        if failure is None or failure.why == "swap":
            yield EndRank(Ending(rules.PEER_FAILED, f"the recovery has failed: {reason}"))
        elif own and self._own_exit:
            yield EndRank(self._own_exit)
        elif own and not (self.process is WAITING and self._parked and self._parked.error):
            yield EndRank(failure.ending)
        elif failure.why == "death":
            # The rank that crashed ends first, so that the launcher gets its status, and not ours.
            yield from [channel.GiveUp(reason)] if own else ()
            yield EndRank(failure.ending, _CRASH_REPORT_S)
        else:
            yield EndRank(failure.ending)

    # What is due, whichever input came.

    def _end_process(self, *, at_once: bool) -> _Effects:
        if self.process not in (GONE, ENDING):
            self.process, self._parked, self._interrupted = ENDING, None, False
            yield EndProcess(at_once)

    def _advance(self) -> _Effects:
        idle_standby = self.is_standby and self.state is WORKING
        if idle_standby and (self.stuck or (self._faults and not self._awaits_clearing)):
            yield from self._retire("its chip has failed")
        if self.opened and self.state is PARKING and self.process is OPAQUE and self._is_swapping():
            refusal = ParkReport(generation=self.generation, refusal="its program cannot park")
            yield Report(self.opened.id, refusal)
            yield from self._call_off_swap()
        if self.state is PARKING and self.process is OPAQUE:
            yield from self._end_process(at_once=False)
        if self.process is GONE and not (self._faults or self.stuck):
            yield from self._start_process()
        if self.state is PARKING:
            yield from self._report()
        elif self._join and self.process is WAITING:
            yield self._join
            self.process, self._join, self._parked, self._interrupted = JOINED, None, None, False
        coordinates = self.opened and self.opened.mine  # and so must see its recovery through
        if self.state is RETIRING and self.process is GONE and not coordinates:
            self._enter(OFF)
            yield EndRank(ProgramExited(0, "it has no rank"))

    def _start_process(self) -> _Effects:
        plan = self.last_plan
        if self.state is RESUMING and plan and plan.mode == "restart":
            self.process = OPAQUE
            yield StartProcess(self.generation, plan, watched=not self.in_place)
        elif self.state is RESUMING:
            self.process = STARTING
            yield StartProcess(self.generation)
        elif self.in_place and self._may_start and self.state in (WORKING, CLAIMING, PARKING):
            # The set-up of a replacement needs no plan, so it runs while the others park.
            self.process, self._may_start = STARTING, self.is_standby and self.state is WORKING
            yield StartProcess(self.generation + (self.state is CLAIMING))

    def _report(self) -> _Effects:
        undecided = self._faults and self._awaits_clearing
        # A killed process is slow to go, above all on a faulty chip, which no plan will use.
        awaits_end = self.process is ENDING and not (self._faults and self.in_place)
        if self.opened is None or self.process in (JOINED, OPAQUE) or awaits_end or undecided:
            return
        report = ParkReport(
            generation=self.generation,
            step=self._parked.step if self._parked else None,
            parked=self._parked is not None,
            can_save=bool(self._parked and self._parked.can_save),
            needs_restart=self._needs_restart,
            usable=not (self._faults or self.stuck),
        )
        if report != self._reported:
            self._reported = report
            yield Report(self.opened.id, report)


def _graver(first: JobFailure | None, second: JobFailure | None) -> JobFailure | None:
    """Return the first of two failures, unless the second is a fault, which ends a rank with 75."""
    if first is None or (second and second.why == "fault" and first.why != "fault"):
        return second
    return first
