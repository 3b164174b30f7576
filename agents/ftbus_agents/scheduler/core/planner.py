"""One pass of the scheduler: holds, then moves, then allocations, drains and warnings."""

from ftbus import Event, catalog
from ftbus_agents.control.lapses import end_lapsed
from ftbus_agents.control.outages import detect_outages, end_outages
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.allocations import AllocationReporter
from ftbus_agents.scheduler.core.cluster import Attempt, Cluster
from ftbus_agents.scheduler.core.drains import find_drains, not_yet_held, reconcile_drains
from ftbus_agents.scheduler.core.history import AttemptHistory
from ftbus_agents.scheduler.core.holds import reconcile_holds
from ftbus_agents.scheduler.core.moves import JobMover
from ftbus_agents.scheduler.core.reasons import MoveReasons, PartitionDetector
from ftbus_agents.scheduler.core.reboots import RebootHolds
from ftbus_agents.scheduler.core.reconcile import (
    SchedulerDecision,
    SchedulerPass,
    SchedulerSettings,
)
from ftbus_agents.scheduler.core.silence import report_unknown_states
from ftbus_agents.scheduler.core.warnings import reconcile_warnings, warn_unreadable

scheduling = catalog.scheduling


class SchedulerPlanner:
    """The scheduler's decisions for any cluster manager.

    Besides what is on the bus, it keeps the recent history of attempts, which it can read again
    from the log, and how the back end's last moves went.
    """

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self.history = AttemptHistory()
        self._allocations = AllocationReporter(self.history)
        self._partition = PartitionDetector()
        self._reboots = RebootHolds()
        self._outcomes: dict[Attempt, str | None] = {}

    def hear(self, event: Event) -> None:
        self.history.hear(event)

    def moved(self, attempt: Attempt, error: str | None = None) -> None:
        """Note that the back end has carried out a `MoveJob`, or why it has not."""
        self._outcomes[attempt] = error

    def decide(self, fleet: Fleet, cluster: Cluster, now: float) -> SchedulerDecision:
        run = SchedulerPass(fleet, now, cluster, self._settings)
        if detect_outages(run):
            return run.decision
        end_outages(run)
        unheld = reconcile_holds(run)
        self._reboots.reconcile(run)
        drains = find_drains(run)
        unheld |= not_yet_held(run, drains)
        reasons = MoveReasons(run, drains, partitioned=self._partition.is_suspected(run))
        JobMover(run, reasons, self.history, self._outcomes, unheld).reconcile()
        self._allocations.reconcile(run)
        reconcile_drains(run, drains)
        reconcile_warnings(run)
        report_unknown_states(run)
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
            known = {(event.job, event.attempt) for event in moving}
            known |= {job.key for job in run.cluster.jobs}
            self._outcomes = {key: each for key, each in self._outcomes.items() if key in known}
