"""Tells the agents who is on their chips. This is only a report, so it needs no --act."""

import operator
from collections.abc import Iterable

from ftbus import Draft, catalog
from ftbus.limits import RANKS
from ftbus_agents.fleet.indexes import AttemptIndex
from ftbus_agents.scheduler.core.cluster import Attempt, ManagedJob
from ftbus_agents.scheduler.core.history import AttemptHistory
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.scope import PassScope

scheduling = catalog.scheduling

_fields_of = operator.attrgetter(*scheduling.Seat.model_fields)


class AllocationReporter:
    """Keeps one CHIPS_ALLOCATED open for each node of each attempt that has chips."""

    def __init__(self, history: AttemptHistory) -> None:
        self._history = history
        self._index = AttemptIndex(scheduling.CHIPS_ALLOCATED)
        self._unsettled: set[Attempt] = set()  # those for which the last pass had drafts
        self._awaited: set[str] = set()  # nodes with jobs, which the bus does not know yet

    def reconcile(self, run: SchedulerPass, scope: PassScope) -> None:
        changed = self._index.update(run.fleet) | self._unsettled | scope.attempts.keys()
        for node in self._awaited.intersection(scope.nodes):
            self._awaited.remove(node)
            changed.update(scope.attempts_on(node))
        if not changed:
            return
        self._unsettled = set()
        jobs = {job.key: job for job in scope.in_order(changed) if job.has_chips}
        for key in sorted(changed - jobs.keys()):
            for old in self._index.attempts.get(key, {}).values():
                run.close(old.event, scheduling.CHIPS_FREED)
                self._unsettled.add(key)
        for key, job in jobs.items():
            before = len(run.decision.drafts)
            self._tell(run, job)
            if len(run.decision.drafts) > before:
                self._unsettled.add(key)

    def _tell(self, run: SchedulerPass, job: ManagedJob) -> None:
        """Correct the attempt's conditions."""
        stale, cause = dict(self._index.attempts.get(job.key, ())), job.cause
        for node, seats in job.seats.items():
            if not seats:
                continue
            old = stale.pop(node, None)
            if old and _are_same(old.peek().seats, seats) and job.owner in (None, old.header.owner):
                continue
            if node in run.fleet.nodes:
                cause = cause or self._history.move_before(job)
                run.put(_draft(job, node, cause), replacing=old)
            else:
                self._awaited.add(node)
        for old in stale.values():
            run.close(old.event, scheduling.CHIPS_FREED)


def _are_same(one: Iterable[scheduling.Seat], other: Iterable[scheduling.Seat]) -> bool:
    return list(map(_fields_of, one)) == list(map(_fields_of, other))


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
