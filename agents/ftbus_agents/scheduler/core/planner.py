"""One pass of the scheduler: holds, then moves, then allocations, drains and warnings."""

from ftbus import Event, catalog
from ftbus_agents.control.lapses import end_lapsed
from ftbus_agents.control.outages import detect_outages, end_outages
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.allocations import AllocationReporter
from ftbus_agents.scheduler.core.cluster import Attempt, Cluster, MoveJob
from ftbus_agents.scheduler.core.drains import DrainKeeper
from ftbus_agents.scheduler.core.history import AttemptHistory
from ftbus_agents.scheduler.core.holds import HoldKeeper
from ftbus_agents.scheduler.core.moves import JobMover, concerns_moves
from ftbus_agents.scheduler.core.reasons import MoveReasons, PartitionDetector, Threats
from ftbus_agents.scheduler.core.reboots import RebootHolds
from ftbus_agents.scheduler.core.reconcile import (
    SchedulerDecision,
    SchedulerPass,
    SchedulerSettings,
)
from ftbus_agents.scheduler.core.scope import PassScope
from ftbus_agents.scheduler.core.silence import report_unknown_states
from ftbus_agents.scheduler.core.swaps import ChipLender
from ftbus_agents.scheduler.core.warnings import NameWarnings, warn_unreadable

scheduling = catalog.scheduling


class SchedulerPlanner:
    """The scheduler's decisions for any cluster manager.

    Besides what is on the bus, it keeps the recent history of attempts, which it can read again
    from the log, and how the back end's last moves went. All else that it keeps only lets it
    skip what has not changed, so a new planner that has heard the same decides the same.
    """

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self.history = AttemptHistory()
        self._allocations = AllocationReporter(self.history)
        self._scope = PassScope()
        self._holds = HoldKeeper()
        self._drains = DrainKeeper()
        self._lender = ChipLender()
        self._threats = Threats()
        self._warnings = NameWarnings()
        self._partition = PartitionDetector()
        self._reboots = RebootHolds()
        self._outcomes: dict[Attempt, str | None] = {}

    def hear(self, event: Event) -> None:
        self.history.hear(event)

    def moved(self, attempt: Attempt, error: str | None = None) -> None:
        """Note that the back end has carried out a `MoveJob`, or why it has not."""
        self._outcomes[attempt] = error

    def host_changed(self, node: str) -> None:
        """Note that a host has been replaced in place, in the mapping that the last view had."""
        self._scope.look_again([node])

    def decide(self, fleet: Fleet, cluster: Cluster, now: float) -> SchedulerDecision:
        run = SchedulerPass(fleet, now, cluster, self._settings)
        if detect_outages(run):
            return run.decision
        end_outages(run)
        scope, drains, threats = self._scope, self._drains, self._threats
        scope.update(fleet, cluster)
        self._holds.reconcile(run, scope.nodes)
        self._reboots.reconcile(run, scope.nodes)
        drains.update(run, scope.nodes)
        self._lender.update(run, scope, drains.by_node)
        unheld = self._holds.unheld | drains.not_yet_held(run)
        threatened = threats.update(run, scope, drains.by_node)
        partitioned = self._partition.is_suspected(run, scope)
        if threatened or concerns_moves(run, scope, self.history):
            reasons = MoveReasons(run, threats, drains.by_node, partitioned=partitioned)
            mover = JobMover(run, reasons, self.history, self._outcomes, unheld)
            mover.reconcile(scope, threatened)
        self._allocations.reconcile(run, scope)
        drains.answer(run, scope)
        self._warnings.reconcile(run, scope)
        report_unknown_states(run, scope, threats.pressed)
        if drafts := run.decision.drafts:
            scope.look_again([each.node for each in drafts])
        if actions := run.decision.actions:
            scope.look_again([each.node for each in actions if not isinstance(each, MoveJob)])
        end_lapsed(run)
        self._forget(run)
        return run.decision

    def decide_without_view(self, fleet: Fleet, error: str, now: float) -> SchedulerDecision:
        """Decide nothing, but say why the cluster manager cannot be read."""
        run = SchedulerPass(fleet, now, Cluster({}), self._settings)
        warn_unreadable(run, error)
        end_lapsed(run)
        return run.decision

    def _forget(self, run: SchedulerPass) -> None:
        self.history.forget(run.now, run.cluster.jobs)
        if self._outcomes:
            moving = (each.event for each in run.fleet.all(scheduling.JOB_MOVING))
            known, jobs = {(event.job, event.attempt) for event in moving}, self._scope.jobs
            self._outcomes = {k: e for k, e in self._outcomes.items() if k in known or k in jobs}
