"""Remembers what has happened to the recent attempts of each job.

The open conditions are not enough for that. A fault can abort a job and clear before the scheduler
looks, and a rank's report of a peer's failure is only an event. So a new scheduler first reads the
last `MEMORY_S` of the events that `FILTER` selects.
"""

import math
from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass, field, replace

from ftbus import Event, catalog
from ftbus.attempts import managers_attempt
from ftbus.health import PROBLEM_KINDS, Impact, Problem, read_problem
from ftbus.launches import is_unscheduled, launches_of
from ftbus_agents.fleet import blame
from ftbus_agents.fleet.indexes import set_member
from ftbus_agents.scheduler.core.cluster import Attempt, ManagedJob

ranks, recovery, scheduling = catalog.ranks, catalog.recovery, catalog.scheduling

MEMORY_S = 3600.0

# MPI libraries publish these in spaces of their own, so only the names are compared.
_ABORTED = ranks.FTB_MPI_PROCS_ABORTED.name
_FAILURES = (
    _ABORTED,
    ranks.FTB_MPI_PROCS_DEAD.name,
    ranks.FTB_MPI_PROCS_COMM_ERROR.name,
    ranks.FTB_MPI_PROCS_UNREACHABLE.name,
    ranks.RANKS_HUNG.name,
)
_CHECKPOINTS = (ranks.FTB_MPI_PROCS_CKPTED.name, ranks.FTB_MPI_PROCS_CKPT_FAIL.name)
_OTHERS = (*PROBLEM_KINDS, scheduling.JOB_RESCHEDULED, catalog.resets.JOB_BLAMED)
_RECOVERIES = (
    *(recovery.JOB_RECOVERING, recovery.RECOVERY_PLANNED),
    *(recovery.JOB_RECOVERED, recovery.RECOVERY_ABANDONED),
)
_LOGGED = (*(kind.name for kind in (*_OTHERS, *_RECOVERIES)), *_FAILURES, *_CHECKPOINTS)
_HEARD = {*_LOGGED, scheduling.JOB_MOVING.name}
FILTER = "name=" + "|".join(_LOGGED)
LONGEST_RECOVERY_S = 3600.0  # whatever deadline a job asks for: its faulty chip awaits a reset


@dataclass(slots=True)
class AttemptRecord:
    """What has been heard of one attempt."""

    last: float = 0.0  # when anything was last heard
    faults: dict[str, Problem] = field(default_factory=dict)  # the first to abort it, on each node
    suspect: Problem | None = None  # the first of all, if the job may have caused it
    chips: int = 0  # the most that it has been seen on since it was hit; 0: not known
    witness: Event | None = None  # a rank's latest report of a failure
    first_failure: Event | None = None  # the first report of one that ends ranks
    launcher_failure: Event | None = None  # likewise, in the last launch that its ranks started
    answered: float = 0.0  # when a rank last said how its checkpoint went
    move: Event | None = None  # its JOB_MOVING, and then its JOB_RESCHEDULED
    moved: bool = False
    successor: str | None = None  # the attempt that followed the move
    blamed_for: str = ""  # why the job must not run again
    recovery_ends: float | None = None  # the deadline of a recovery that has not succeeded
    swap: Event | None = None  # the JOB_RECOVERING of a swap that no success has followed
    planned_at: float = 0.0  # when the latest recovery's plan was made
    recovered_from: float = -math.inf  # the job has left behind the trouble that began before then
    told_of: dict[str, float] = field(default_factory=dict)  # when, by the id of a node's loss
    # When each wrapper was asked to leave its chips, by the id of its RANK_BOUND. Under the id of
    # a drain's cause: when the last of them had left.
    swaps: dict[str, list[float]] = field(default_factory=dict)

    @property
    def is_small(self) -> bool:
        return 0 < self.chips <= blame.SMALL_JOB_CHIPS

    def note_recovery(self, event: Event) -> None:
        at = event.stored.timestamp()
        if begun := recovery.JOB_RECOVERING.read(event):
            self.recovery_ends = min(at + LONGEST_RECOVERY_S, begun.deadline)
            self.swap = event if begun.why == "swap" else self.swap
        elif recovery.RECOVERY_PLANNED.matches(event):
            self.planned_at = at
        elif recovery.RECOVERY_ABANDONED.matches(event):
            self.recovery_ends = at
        elif recovery.JOB_RECOVERED.matches(event):
            self.recovery_ends, self.recovered_from = None, self.planned_at
            self.faults = {n: hit for n, hit in self.faults.items() if hit.since >= self.planned_at}
            self.suspect, self.swap = self.suspect if self.faults else None, None
            self.witness = self.first_failure = self.launcher_failure = None

    def forget_standbys_faults(self, job: ManagedJob) -> None:
        """A fault that has hit only standbys is no reason to move the job, or to suspect it."""
        self.faults = {n: f for n, f in self.faults.items() if not job.are_standbys(f.event.ranks)}
        if self.suspect and job.are_standbys(self.suspect.event.ranks):
            self.suspect = None

    def note_failure(self, report: Event) -> None:
        self.witness = report
        if report.name.upper() == ranks.FTB_MPI_PROCS_COMM_ERROR.name:
            return
        if _launch_of(report) is None:
            self.first_failure = self.first_failure or report
        elif not self.launcher_failure or _launch_of(self.launcher_failure) != _launch_of(report):
            self.launcher_failure = report


class AttemptHistory:
    """Holds a record of each recent attempt, and the recent verdicts against jobs."""

    def __init__(self) -> None:
        self._records: dict[Attempt, AttemptRecord] = {}
        self._of_job: dict[str, list[AttemptRecord]] = {}  # the same records
        self._hit: set[str] = set()  # the jobs of which any record has faults, or a swap
        # What `forget` last went by, so that it need not walk the records in each pass.
        self._earliest = math.inf
        self._kept_for: Collection[ManagedJob] | None = None
        self._verdicts: dict[blame.Verdict, float] = {}  # with the time when each was stored

    def hear(self, event: Event) -> None:
        """Take any event, and keep what `FILTER` selects, and JOB_MOVING."""
        name = event.name.upper()
        if name not in _HEARD or event.job is None or event.role == "publisher":
            return
        if name == _ABORTED and event.cause is not None:
            return  # a rank that only obeyed another event has seen nothing itself
        if name in _FAILURES:
            if not is_unscheduled(event):
                self._record(event).note_failure(event)
        elif any(kind.matches(event) for kind in _RECOVERIES):
            if not is_unscheduled(event):
                self._record(event).note_recovery(event)
                self._recount(event.job)
        elif name in _CHECKPOINTS:
            self._record(event).answered = event.stored.timestamp()
        elif verdict := catalog.resets.JOB_BLAMED.read(event):
            self._verdicts[blame.Verdict(event.job, verdict)] = event.stored.timestamp()
        elif event.attempt is None:
            return
        elif scheduling.JOB_RESCHEDULED.matches(event):
            record = self._record(event)
            record.move, record.moved = event, True
        elif scheduling.JOB_MOVING.matches(event):
            record = self._record(event)
            record.move = record.move or event
        elif (problem := read_problem(event)) and problem.impact is Impact.ABORT and event.node:
            record = self._record(event)
            if problem.since < record.recovered_from:
                return
            if not record.faults and blame.is_suspect(problem):
                record.suspect = problem
            record.faults.setdefault(event.node, problem)
            self._hit.add(event.job)

    def _record(self, event: Event) -> AttemptRecord:
        record = self._record_of(event.job or "", event.attempt or "")
        record.last = event.stored.timestamp()
        self._earliest = min(self._earliest, record.last)
        return record

    def _record_of(self, job: str, attempt: str) -> AttemptRecord:
        if (key := (job, managers_attempt(attempt))) not in self._records:
            self._records[key] = AttemptRecord()
            self._of_job.setdefault(job, []).append(self._records[key])
        return self._records[key]

    def _recount(self, job: str) -> None:
        set_member(self._hit, job, any(each.faults or each.swap for each in self._attempts(job)))

    def of(self, job: ManagedJob) -> AttemptRecord:
        record = self._records.get((job.name, managers_attempt(job.attempt))) or AttemptRecord()
        # Ranks in pods may not know their attempt. What they report is added to every attempt,
        # which is safe because the readers of these two fields check their times.
        if unnamed := self._records.get((job.name, "")):
            witnesses = filter(None, (record.witness, unnamed.witness))
            latest = max(witnesses, key=lambda event: event.seq, default=None)
            record = replace(
                record, witness=latest, answered=max(record.answered, unnamed.answered)
            )
            if unnamed.recovery_ends or unnamed.planned_at:
                record.recovery_ends, record.planned_at = unnamed.recovery_ends, unnamed.planned_at
                record.recovered_from = max(record.recovered_from, unnamed.recovered_from)
        return record

    def keep(self, job: ManagedJob, record: AttemptRecord) -> None:
        """Keep what a pass has noted in the record that `of` gave it, which may be a copy."""
        kept = self._record_of(job.name, job.attempt)
        self._earliest = min(self._earliest, kept.last)
        kept.recovered_from, kept.told_of = record.recovered_from, record.told_of
        kept.swaps = record.swaps

    def hit_jobs(self) -> Set[str]:
        return self._hit

    def move_before(self, job: ManagedJob) -> str | None:
        """Return the id of the job's last move, if this attempt is the first to follow it."""
        moves = {each.move.seq: each for each in self._attempts(job.name) if each.move}
        last = moves[max(moves)] if moves else None
        if last is None or last.move is None or last.move.attempt == job.attempt:
            return None
        last.successor = last.successor or job.attempt
        return last.move.id if last.successor == job.attempt else None

    def blamed_for(self, job: ManagedJob) -> str:
        """Say why the job must not run again, by the rules of fleet/blame.py, or return ""."""
        record = self._records.get((job.name, managers_attempt(job.attempt)))
        if record and job.size:
            record.forget_standbys_faults(job)
        if record is None or not record.faults:
            return ""
        if all(job.seats.values()):
            record.chips = max(record.chips, sum(map(len, job.seats.values())))
        record.blamed_for = record.blamed_for or next(filter(None, self._judge(job, record)), "")
        return record.blamed_for

    def _judge(self, job: ManagedJob, record: AttemptRecord) -> Iterator[str]:
        for code in sorted({fault.code for fault in record.faults.values()}):
            attempts = (each.faults.values() for each in self._attempts(job.name))
            yield blame.repeated_bursts(code, attempts, self._verdicts)
        if record.suspect and record.is_small and len(self._attempts(job.name)) >= blame.STRIKES:
            suspects = (each.suspect for each in self._records.values() if each.suspect)
            yield blame.code_follows_job(job.name, record.suspect.code, suspects)

    def suspect_nodes(self, job: str) -> list[str]:
        """List where a small job may have caused a fault. Only another node can tell if it did."""
        suspects = (each.suspect for each in self._attempts(job) if each.is_small)
        return [each.event.node for each in suspects if each and each.event.node]

    def _attempts(self, job: str) -> list[AttemptRecord]:
        return self._of_job.get(job, [])

    def forget(self, now: float, jobs: Collection[ManagedJob]) -> None:
        """Drop what is older than `MEMORY_S`, unless the cluster manager still has the attempt."""
        oldest = now - MEMORY_S
        if self._verdicts:
            self._verdicts = {key: at for key, at in self._verdicts.items() if at >= oldest}
        if self._earliest >= oldest and (self._kept_for is None or self._kept_for is jobs):
            return
        old = {key for key, record in self._records.items() if record.last < oldest}
        gone = old and old - {(job.name, managers_attempt(job.attempt)) for job in jobs}
        for name, attempt in gone:
            record = self._records.pop((name, attempt))
            if others := [each for each in self._of_job.pop(name) if each is not record]:
                self._of_job[name] = others
            self._recount(name)
        self._kept_for = jobs if old - gone else None
        times = (each.last for each in self._records.values() if each.last >= oldest)
        self._earliest = min(times, default=math.inf)


def _launch_of(report: Event) -> tuple[str | None, list[str]] | None:
    """Name the launch and round of a launcher's rank. It is None for the cluster manager's own."""
    names = [each.name for each in launches_of(report)]
    return (report.attempt, names) if names or "." in (report.attempt or "") else None
