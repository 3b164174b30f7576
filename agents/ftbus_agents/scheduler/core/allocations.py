"""Tells the agents who is on their chips. This is only a report, so it needs no --act."""

from ftbus import Draft, Event, catalog
from ftbus_agents.scheduler.core.cluster import Job
from ftbus_agents.scheduler.core.round import Round

scheduling = catalog.scheduling


class Allocations:
    def __init__(self) -> None:
        # The very seats that each open event was found to tell, by its seq. Comparing a whole
        # fleet's seats afresh would take most of a round.
        self._agreed: dict[int, object] = {}

    def plan(self, round: Round) -> None:
        stale = {
            (each.event.node, each.event.job, each.event.attempt): each
            for each in round.fleet.all(scheduling.CHIPS_ALLOCATED)
        }
        agreed, self._agreed = self._agreed, {}
        opening = []
        for job in round.cluster.jobs:
            for node, seats in job.seats.items() if job.has_chips else ():
                if not seats or node not in round.fleet.nodes:
                    continue
                old = stale.pop((node, job.name, job.attempt), None)
                if (
                    old is not None
                    and (agreed.get(old.event.seq) is seats or old.payload.seats == seats)
                    and job.owner in (None, old.event.owner)
                ):
                    self._agreed[old.event.seq] = seats
                else:
                    opening.append(_draft(job, node, old.event if old else None))
        for old in stale.values():
            round.close(old.event, scheduling.CHIPS_FREED)
        round.decision.drafts += opening


def _draft(job: Job, node: str, old: Event | None) -> Draft:
    seats = job.seats[node]
    return scheduling.CHIPS_ALLOCATED.draft(
        scheduling.Allocation(seats=seats),
        node=node,
        job=job.name,
        attempt=job.attempt,
        ranks=sorted({seat.rank for seat in seats if seat.rank is not None}),
        owner=job.owner,
        condition=f"chips/{job.name}/{job.attempt}",
        expect=old or "absent",
    )
