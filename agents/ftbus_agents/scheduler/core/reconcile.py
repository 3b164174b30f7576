"""What the parts of the scheduler share during one pass."""

from dataclasses import dataclass, field

from ftbus_agents.control.reconcile import Decision, ReconcilePass
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.scheduler.core.cluster import Action, Cluster


@dataclass(frozen=True, slots=True)
class SchedulerSettings:
    """Where the scheduler may act, how long it waits, and which log it works in."""

    act: bool = False
    only: Selector = field(default_factory=Selector)
    evacuation_s: float = 300.0  # for a healthy job to checkpoint and leave
    abort_s: float = 5.0  # for the ranks of a hit attempt to report and leave
    stuck_s: float = 300.0  # a move that takes longer pages an operator
    backoff_s: float = 5.0  # the first wait of a job that keeps ending with no fault on record
    log_id: str | None = None  # these two are those of `Bus`; None in a simulation
    restored_at: float | None = None


@dataclass(slots=True)
class SchedulerDecision(Decision):
    """The events to publish, and also what the back end is to do."""

    actions: list[Action] = field(default_factory=list)


@dataclass(slots=True)
class SchedulerPass(ReconcilePass):
    """A pass that also has the cluster manager's view of its nodes and jobs."""

    cluster: Cluster
    settings: SchedulerSettings
    decision: SchedulerDecision = field(default_factory=SchedulerDecision, kw_only=True)

    def acts_on(self, node: str) -> bool:
        only = self.settings.only
        if not (self.settings.act and (only.labels or only.hosts)):
            return self.settings.act
        return only.matches(node, self.fleet.node(node).labels)
