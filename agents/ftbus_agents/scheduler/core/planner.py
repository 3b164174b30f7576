"""The core's front door."""

from ftbus import Event, catalog
from ftbus_agents.control.fleet import Fleet
from ftbus_agents.scheduler.core.cluster import Attempt, Cluster
from ftbus_agents.scheduler.core.evidence import Evidence
from ftbus_agents.scheduler.core.holds import plan_drains, plan_holds
from ftbus_agents.scheduler.core.moves import Moves
from ftbus_agents.scheduler.core.round import Decision, Round, Settings

scheduling = catalog.scheduling


class Planner:
    """Decide, publish the drafts, bring the fleet up to date, and decide again."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.evidence = Evidence()
        self._outcomes: dict[Attempt, str | None] = {}

    def hear(self, event: Event) -> None:
        self.evidence.hear(event)

    def moved(self, attempt: Attempt, error: str | None = None) -> None:
        """The back end has carried out a `MoveJob`, or says why it has not."""
        self._outcomes[attempt] = error

    def decide(self, fleet: Fleet, cluster: Cluster, now: float) -> Decision:
        round = Round(fleet, cluster, self.settings, now)
        unheld = plan_holds(round)
        Moves(round, self.evidence, self._outcomes, unheld).plan()
        _plan_allocations(round)
        plan_drains(round)
        self._forget(round)
        return round.decision

    def _forget(self, round: Round) -> None:
        self.evidence.forget(round.now, round.cluster.jobs)
        if self._outcomes:
            moving = (each.event for each in round.fleet.all(scheduling.JOB_MOVING))
            known = {(event.job, event.attempt) for event in moving}
            known |= {job.key for job in round.cluster.jobs}
            self._outcomes = {key: each for key, each in self._outcomes.items() if key in known}


def _plan_allocations(round: Round) -> None:
    """Tells the agents who is on their chips. This is only a report, so it needs no --act."""
    stale = {
        (each.event.node, each.event.job): each
        for each in round.fleet.all(scheduling.CHIPS_ALLOCATED)
    }
    # While one attempt leaves a node that the next has reached, the next is the one to name.
    jobs = sorted(round.cluster.jobs, key=lambda job: job.state == "running")
    wanted = {
        (node, job.name): (job, seats)
        for job in jobs
        if job.has_chips
        for node, seats in job.seats.items()
        if seats and node in round.fleet.nodes
    }
    for (node, name), (job, seats) in wanted.items():
        old = stale.pop((node, name), None)
        same = old and (old.event.attempt, old.payload.seats) == (job.attempt, seats)
        if old and same and job.owner in (None, old.event.owner):
            continue
        round.publish(
            scheduling.CHIPS_ALLOCATED.draft(
                scheduling.Allocation(seats=seats),
                node=node,
                job=name,
                attempt=job.attempt,
                ranks=sorted({seat.rank for seat in seats if seat.rank is not None}),
                owner=job.owner,
                condition=f"chips/{name}",
                expect=old.event if old else "absent",
            )
        )
    for old in stale.values():
        round.close(old.event, scheduling.CHIPS_FREED)
