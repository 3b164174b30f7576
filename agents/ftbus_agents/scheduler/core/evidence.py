"""What has been heard about recent attempts.

Conditions are not enough here. A fault can abort a job and clear before the scheduler looks, and
a peer's error is only an event. A new planner is told the last `MEMORY_S` of these events again.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from ftbus import Event, catalog
from ftbus_agents.control.faults import job_can_cause
from ftbus_agents.scheduler.core.cluster import Attempt, Job

MEMORY_S = 3600.0
_STRIKES = 3
# Too few for the reset controller to blame. Real faults come in bursts, so a much larger job does
# meet one code on three nodes within the hour by bad luck alone.
_SMALL_CHIPS = 2
_FRESH_S = 30.0  # a fault that is older when it names a job was there before the job

_ABORTED = catalog.ranks.FTB_MPI_PROCS_ABORTED.name
_WITNESSES = (
    _ABORTED,
    catalog.ranks.FTB_MPI_PROCS_DEAD.name,
    catalog.ranks.FTB_MPI_PROCS_COMM_ERROR.name,
    catalog.ranks.FTB_MPI_PROCS_UNREACHABLE.name,
    catalog.ranks.RANKS_HUNG.name,
)
_ANSWERS = (catalog.ranks.FTB_MPI_PROCS_CKPTED.name, catalog.ranks.FTB_MPI_PROCS_CKPT_FAIL.name)
FILTER = "name=" + "|".join(("NPU_FAULT", "JOB_RESCHEDULED", "JOB_BLAMED", *_WITNESSES, *_ANSWERS))


@dataclass(slots=True)
class Heard:
    last: float = 0.0
    faults: dict[str, Event] = field(default_factory=dict)  # the first aborting one of each node
    suspect: Event | None = None  # the first of all, if the job may have caused it
    chips: int = 0  # the most that it has been seen on since it was hit; 0: not known
    witness: Event | None = None  # the latest
    answered: float = 0.0  # when a rank last said how its checkpoint went
    move: Event | None = None  # its JOB_MOVING, and then its JOB_RESCHEDULED
    moved: bool = False
    heir: str | None = None  # the attempt that followed the move
    guilt: str = ""  # why the job must not run again

    @property
    def is_small(self) -> bool:
        return 0 < self.chips <= _SMALL_CHIPS


class Evidence:
    def __init__(self) -> None:
        self._heard: dict[Attempt, Heard] = {}
        self._blames: dict[tuple[str, catalog.resets.Blame], float] = {}  # by job, with the time

    def hear(self, event: Event) -> None:
        """Takes any event, and keeps what `FILTER` selects, and JOB_MOVING."""
        name = event.name.upper()
        if event.job is None or event.role == "publisher":
            return
        if name == _ABORTED and event.cause is not None:
            return  # a guard that obeyed another event has seen nothing itself
        if name in _WITNESSES:
            self._note(event).witness = event
        elif name in _ANSWERS:
            self._note(event).answered = event.stored.timestamp()
        elif blame := catalog.resets.JOB_BLAMED.read(event):
            self._blames[event.job, blame] = event.stored.timestamp()
        elif event.attempt is None:
            return
        elif catalog.scheduling.JOB_RESCHEDULED.matches(event):
            heard = self._note(event)
            heard.move, heard.moved = event, True
        elif catalog.scheduling.JOB_MOVING.matches(event):
            heard = self._note(event)
            heard.move = heard.move or event
        elif (fault := catalog.npu.NPU_FAULT.read(event)) and fault.level.aborts_job and event.node:
            heard = self._note(event)
            age_s = 0.0 if fault.first is None else event.time.timestamp() - fault.first
            if not heard.faults and age_s <= _FRESH_S and job_can_cause(fault):
                heard.suspect = event
            heard.faults.setdefault(event.node, event)

    def _note(self, event: Event) -> Heard:
        assert event.job is not None
        heard = self._heard.setdefault((event.job, managers_attempt(event.attempt or "")), Heard())
        heard.last = event.stored.timestamp()
        return heard

    def of(self, job: Job) -> Heard:
        heard = self._heard.get((job.name, managers_attempt(job.attempt))) or Heard()
        # Ranks in pods may know no attempt. Witnesses and answers count only if they are recent.
        if unnamed := self._heard.get((job.name, "")):
            witnesses = filter(None, (heard.witness, unnamed.witness))
            latest = max(witnesses, key=lambda event: event.seq, default=None)
            return replace(heard, witness=latest, answered=max(heard.answered, unnamed.answered))
        return heard

    def hit_jobs(self) -> set[str]:
        return {name for (name, _), heard in self._heard.items() if heard.faults}

    def move_before(self, job: Job) -> str | None:
        """The id of the move that this attempt follows, if it is the first to come after one."""
        moves = {each.move.seq: each for each in self._attempts(job.name) if each.move}
        last = moves[max(moves)] if moves else None
        if last is None or last.move is None or last.move.attempt == job.attempt:
            return None
        last.heir = last.heir or job.attempt
        return last.move.id if last.heir == job.attempt else None

    def guilt(self, job: Job) -> str:
        """A job that keeps raising one code would otherwise be moved for ever."""
        heard = self._heard.get((job.name, managers_attempt(job.attempt)))
        if heard is None or not heard.faults:
            return ""
        if all(job.seats.values()):
            heard.chips = max(heard.chips, sum(map(len, job.seats.values())))
        heard.guilt = heard.guilt or self._bursts(job.name, heard) or self._trail(job.name, heard)
        return heard.guilt

    def _bursts(self, job: str, heard: Heard) -> str:
        """The reset controller has blamed it, again and again, for one code on many chips."""
        blames = [blame for name, blame in self._blames if name == job]
        for code in sorted({fault.payload["code"] for fault in heard.faults.values()}):
            if sum(_is_blamed(each, code, blames) for each in self._attempts(job)) >= _STRIKES:
                return f"it has raised {code} on many chips in {_STRIKES} attempts"
        return ""

    def _trail(self, job: str, heard: Heard) -> str:
        """One code follows a small job from node to node, and spares other jobs."""
        if heard.suspect is None or not heard.is_small:
            return ""
        code = heard.suspect.payload["code"]
        alike = [
            each.suspect
            for each in self._heard.values()
            if each.suspect and each.suspect.payload["code"] == code
        ]
        ours = {each.node for each in alike if each.job == job}
        theirs = {each.node for each in alike if each.job != job}
        if len(ours) < _STRIKES or len(theirs) >= _STRIKES:
            return ""
        return f"it has raised {code} on {len(ours)} nodes, one attempt after another"

    def suspect_nodes(self, job: str) -> list[str]:
        """Where a small job may have caused a fault. Only another node can tell if it did."""
        small = (each for each in self._attempts(job) if each.is_small)
        return [each.suspect.node for each in small if each.suspect and each.suspect.node]

    def _attempts(self, job: str) -> Iterator[Heard]:
        return (each for (name, _), each in self._heard.items() if name == job)

    def forget(self, now: float, jobs: Collection[Job]) -> None:
        """Drops what is old, unless the cluster manager still has the attempt."""
        self._blames = {key: at for key, at in self._blames.items() if at >= now - MEMORY_S}
        if old := set(self._older_than(now - MEMORY_S)):
            for key in old - {(job.name, managers_attempt(job.attempt)) for job in jobs}:
                del self._heard[key]

    def _older_than(self, moment: float) -> Iterator[Attempt]:
        return (key for key, heard in self._heard.items() if heard.last < moment)


def _is_blamed(heard: Heard, code: str, blames: list[catalog.resets.Blame]) -> bool:
    return any(
        fault.payload["code"] == code == blame.code
        and blame.since <= fault.stored.timestamp() <= blame.until
        for fault in heard.faults.values()
        for blame in blames
    )


def managers_attempt(attempt: str) -> str:
    """Under a nested launcher, a rank's attempt is the manager's, a dot, and the launcher's."""
    return attempt.partition(".")[0]
