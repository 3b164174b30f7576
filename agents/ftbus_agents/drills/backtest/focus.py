"""Shows the scheduler's core only the jobs that it may have something to say about.

The core looks only at the nodes that have changed, but it finds the jobs that have by comparing
two whole lists. A live scheduler has just read that list from its cluster manager, which costs
more. A replay of thousands of jobs would do little else.
"""

from collections.abc import Callable, Iterable, Sequence

from ftbus import Event
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.names import INCIDENT_RECORD
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import ManagedJob

_CALM = ("inventory", INCIDENT_RECORD)  # conditions that are nothing to a node's jobs


class JobsOfNote:
    """The jobs that have a condition open, or are on a node that has one of consequence.

    `report` gives a job as its manager has it, and the very same object until that changes.
    """

    def __init__(
        self, fleet: Fleet, workload: Workload, report: Callable[[str], ManagedJob]
    ) -> None:
        self._fleet, self._workload, self._report = fleet, workload, report
        self._nodes: set[str] = set()  # those with a condition of consequence
        self._names: dict[str, None] = {}  # a set, in a repeatable order
        self._listed: list[ManagedJob] = []

    def hear(self, event: Event) -> None:
        if event.job is not None and not event.closes:
            self._names[event.job] = None
        if (node := event.node) is None:
            return
        if any(key.condition not in _CALM for key in self._fleet.nodes[node].conditions):
            self._nodes.add(node)
            for attempt in self._workload.on_node(node):
                self._names[attempt.job] = None
        else:
            self._nodes.discard(node)

    def ended(self, job: str) -> None:
        self._names.pop(job, None)

    def placed(self, job: str, nodes: Iterable[str]) -> None:
        if not self._nodes.isdisjoint(nodes):
            self._names[job] = None

    def listed(self) -> Sequence[ManagedJob]:
        """Return the jobs, in the very same list as last time if none has changed."""
        if (jobs := list(map(self._report, self._names))) != self._listed:
            self._listed = jobs
        return self._listed

    def prune(self) -> None:
        """Drop the other jobs. Call it only after a pass that left nothing to do, now or later."""
        if not self._names:
            return
        named = {each.event.job for each in self._fleet.nodeless.conditions.values()}
        self._names = {
            name: None
            for name in self._names
            if name in named or not self._nodes.isdisjoint(self._report(name).seats)
        }
