"""What has been heard about recent attempts.

Conditions are not enough here. A fault can abort a job and clear before the scheduler looks, and
a peer's error is only an event. A new planner is told the last `MEMORY_S` of these events again.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from ftbus import Event, catalog
from ftbus_agents.scheduler.core.cluster import Attempt, Job

MEMORY_S = 3600.0
_STRIKES = 3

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
    witness: Event | None = None  # the latest
    answered: float = 0.0  # when a rank last said how its checkpoint went
    moved: bool = False
    guilt: str = ""  # why the job must not run again


class Evidence:
    def __init__(self) -> None:
        self._heard: dict[Attempt, Heard] = {}
        self._blames: dict[tuple[str, catalog.resets.Blame], float] = {}  # by job, with the time

    def hear(self, event: Event) -> None:
        """Takes any event, and keeps what `FILTER` selects."""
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
            self._note(event).moved = True
        elif (fault := catalog.npu.NPU_FAULT.read(event)) and fault.level.aborts_job and event.node:
            self._note(event).faults.setdefault(event.node, event)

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

    def guilt(self, job: Job) -> str:
        """A job that keeps raising one code on many chips would otherwise be moved for ever."""
        heard = self._heard.get((job.name, managers_attempt(job.attempt)))
        if heard is None:
            return ""
        if blames := [blame for name, blame in self._blames if name == job.name]:
            attempts = [each for (name, _), each in self._heard.items() if name == job.name]
            for code in {fault.payload["code"] for fault in heard.faults.values()}:
                if sum(_is_blamed(each, code, blames) for each in attempts) >= _STRIKES:
                    heard.guilt = f"it has raised {code} on many chips in {_STRIKES} attempts"
        return heard.guilt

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
