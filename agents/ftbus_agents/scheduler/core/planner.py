"""The core's front door."""

from ftbus import Event, catalog
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.allocations import Allocations
from ftbus_agents.scheduler.core.cluster import Attempt, Cluster
from ftbus_agents.scheduler.core.evidence import Evidence
from ftbus_agents.scheduler.core.holds import plan_drains, plan_holds
from ftbus_agents.scheduler.core.moves import Moves
from ftbus_agents.scheduler.core.round import Decision, Round, Settings
from ftbus_agents.scheduler.core.troubles import Blackout, Troubles

scheduling = catalog.scheduling


class Planner:
    """Decide, publish the drafts, bring the fleet up to date, and decide again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.evidence = Evidence()
        self._allocations = Allocations(self.evidence)
        self._blackout = Blackout()
        self._outcomes: dict[Attempt, str | None] = {}

    def hear(self, event: Event) -> None:
        self.evidence.hear(event)

    def moved(self, attempt: Attempt, error: str | None = None) -> None:
        """The back end has carried out a `MoveJob`, or says why it has not."""
        self._outcomes[attempt] = error

    def decide(self, fleet: Fleet, cluster: Cluster, now: float) -> Decision:
        round = Round(fleet, cluster, self._settings, now)
        unheld = plan_holds(round)
        troubles = Troubles(round, blackout=self._blackout.lasts(round))
        Moves(round, troubles, self.evidence, self._outcomes, unheld).plan()
        self._allocations.plan(round)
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
