"""Tells the agents who is on their chips. This is only a report, so it needs no --act."""

from ftbus import Draft, catalog
from ftbus.limits import RANKS
from ftbus_agents.fleet.indexes import AttemptIndex
from ftbus_agents.scheduler.core.cluster import Attempt, ManagedJob
from ftbus_agents.scheduler.core.history import AttemptHistory
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling


class AllocationReporter:
    """Keeps one CHIPS_ALLOCATED open for each node of each attempt that has chips."""

    def __init__(self, history: AttemptHistory) -> None:
        self._history = history
        self._index = AttemptIndex(scheduling.CHIPS_ALLOCATED)
        self._told: dict[Attempt, ManagedJob] = {}  # those whose conditions were found to be right

    def reconcile(self, run: SchedulerPass) -> None:
        changed = self._index.update(run.fleet)
        jobs = {job.key: job for job in run.cluster.jobs if job.has_chips}
        for key, nodes in self._index.attempts.items():
            for old in () if key in jobs else nodes.values():
                run.close(old.event, scheduling.CHIPS_FREED)
        told, self._told = self._told, {}
        for key, job in jobs.items():
            last = None if key in changed else told.get(key)
            unchanged = last and last.seats is job.seats and last.owner == job.owner
            if unchanged or self._tell(run, job):
                self._told[key] = job

    def _tell(self, run: SchedulerPass, job: ManagedJob) -> bool:
        """Correct the attempt's conditions, and return whether they were right already."""
        stale, whole = dict(self._index.attempts.get(job.key, ())), True
        cause = job.cause
        for node, seats in job.seats.items():
            if not seats:
                continue
            old = stale.pop(node, None)
            if not old or old.payload.seats != seats or job.owner not in (None, old.event.owner):
                whole = False
                if node in run.fleet.nodes:
                    cause = cause or self._history.move_before(job)
                    run.put(_draft(job, node, cause), replacing=old)
        for old in stale.values():
            run.close(old.event, scheduling.CHIPS_FREED)
        return whole and not stale


def _draft(job: ManagedJob, node: str, cause: str | None) -> Draft:
    seats = job.seats[node]
    return scheduling.CHIPS_ALLOCATED.draft(
        scheduling.Allocation(seats=seats),
        node=node,
        job=job.name,
        attempt=job.attempt,
        ranks=sorted(
            {seat.rank for seat in seats if seat.rank is not None and 0 <= seat.rank < RANKS}
        ),
        owner=job.owner,
        condition=f"chips/{job.name}/{job.attempt}",
        cause=cause,
    )
