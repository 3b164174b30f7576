"""What has been heard about recent attempts.

Conditions are not enough here. A fault can abort a job and clear before the scheduler looks, and
a peer's error is only an event. A new planner is told the last `MEMORY_S` of these events again.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from ftbus import Event, catalog
from ftbus_agents.scheduler.core.cluster import Attempt, Job

MEMORY_S = 3600.0

_WITNESSES = (
    "FTB_MPI_PROCS_DEAD",
    "FTB_MPI_PROCS_COMM_ERROR",
    "FTB_MPI_PROCS_UNREACHABLE",
    "JOB_HUNG",
)
_ANSWERS = ("FTB_MPI_PROCS_CKPTED", "FTB_MPI_PROCS_CKPT_FAIL")
FILTER = "name=" + "|".join(("NPU_FAULT", "JOB_RESCHEDULED", *_WITNESSES, *_ANSWERS))


@dataclass(slots=True)
class Heard:
    last: float = 0.0
    faults: dict[str, Event] = field(default_factory=dict)  # the first aborting one of each node
    witness: Event | None = None  # the latest
    answered: float = 0.0  # when a rank last said how its checkpoint went
    moved: bool = False


class Evidence:
    def __init__(self) -> None:
        self._heard: dict[Attempt, Heard] = {}

    def hear(self, event: Event) -> None:
        """Takes any event, and keeps what `FILTER` selects."""
        name = event.name.upper()
        if event.job is None or event.role == "publisher":
            return
        if name in _WITNESSES:
            self._note(event).witness = event
        elif name in _ANSWERS:
            self._note(event).answered = event.stored.timestamp()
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

    def forget(self, now: float, jobs: Collection[Job]) -> None:
        """Drops what is old, unless the cluster manager still has the attempt."""
        if old := set(self._older_than(now - MEMORY_S)):
            for key in old - {(job.name, managers_attempt(job.attempt)) for job in jobs}:
                del self._heard[key]

    def _older_than(self, moment: float) -> Iterator[Attempt]:
        return (key for key, heard in self._heard.items() if heard.last < moment)


def managers_attempt(attempt: str) -> str:
    """Under a nested launcher, a rank's attempt is the manager's, a dot, and the launcher's."""
    return attempt.partition(".")[0]
