"""The scheduler's metrics."""

from typing import TYPE_CHECKING, Any

from ftbus import Event, catalog
from ftbus.health import PROBLEM_KINDS, Impact, read_problem
from ftbus_agents.control.metrics import FaultTimes, reaction_time

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_ABORTED = catalog.ranks.FTB_MPI_PROCS_ABORTED
_MOVING = catalog.scheduling.JOB_MOVING
_RESCHEDULED = catalog.scheduling.JOB_RESCHEDULED


class JobMetrics:
    """Times how soon a job that a fault has hit is ended, and sent back to its queue."""

    KINDS: tuple[catalog.Kind[Any], ...] = (*PROBLEM_KINDS, _ABORTED, _MOVING, _RESCHEDULED)

    def __init__(self, registry: "CollectorRegistry") -> None:
        self._onsets = FaultTimes()
        self._abort = reaction_time(registry, "abort", "From a fault to each rank's abort.")
        self._reschedule = reaction_time(registry, "reschedule", "From a fault to its job's move.")

    def hear(self, event: Event) -> None:
        now = event.stored.timestamp()
        problem = read_problem(event)
        if problem and problem.impact is Impact.DRAIN:
            return  # it leads to an evacuation, which takes as long as the job's checkpoint
        onset = now if problem else self._onsets.behind(event)
        if onset is None:
            return
        self._onsets.note(event, onset)  # a rank on another node answers an abort, not the fault
        if _ABORTED.matches(event):
            for _ in event.ranks or (0,):  # a large job's ranks report in batches
                self._abort.observe(now - onset)
        elif _RESCHEDULED.matches(event):
            self._reschedule.observe(now - onset)
