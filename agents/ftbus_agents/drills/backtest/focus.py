"""Shows the scheduler's core only the part of the fleet that has changed, to save time.

A live pass gets every node and job from the cluster manager. A year has ten thousand passes, nearly
all about one node. The core decides for each node and each job apart, so it decides the same for a
part that holds every job of its nodes, and every node of its jobs that has anything to say. Only an
outage takes more: the size of the fleet, and all the faults that may be shared.
"""

from collections.abc import Iterable

from ftbus import Event, catalog
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.state import Fleet, K, NodeState, OpenCondition


class PartialFleet(Fleet):
    """The conditions of the nodes and jobs that have changed since the scheduler was last idle."""

    def __init__(self, whole: Fleet, workload: Workload) -> None:
        super().__init__()
        self._whole = whole
        self.jobs_shown: dict[str, None] = {}  # sets, in a repeatable order
        self.nodes_shown: dict[str, NodeState] = {}
        self._workload = workload
        self._nodeless = Fleet()
        self._sharing: dict[str, None] = {}  # the nodes with a fault that others may have too

    def all(self, kind: catalog.Kind[K]) -> tuple[OpenCondition[K], ...]:
        """List all the fleet's inventories, since their number says how many make an outage."""
        is_counted = kind.name == catalog.npu.NPU_INVENTORY.name and self._sharing
        return self._whole.all(kind) if is_counted else super().all(kind)

    def hear(self, event: Event) -> None:
        """Show the node or the job that the event is about, or all of note if it names neither."""
        if event.node is not None:
            self.show(nodes=[event.node])
            if event.space == catalog.node.NODE_FAULT.space:
                self._sharing.pop(event.node, None)
                if any(each.shared_cause for each in self._whole.nodes[event.node].problems):
                    self._sharing[event.node] = None
            return
        self._nodeless.apply(event)
        if event.job is not None:
            self.show(jobs=[event.job])
        else:
            self.show(filter(self._is_of_note, self._whole.nodes))

    def _is_of_note(self, node: str) -> bool:
        """Whether the node has any condition besides its inventory."""
        return len(self._whole.nodes[node].conditions) > 1

    def show(self, nodes: Iterable[str] = (), jobs: Iterable[str] = ()) -> None:
        """Show these nodes and jobs, and in turn all the jobs on them and their other nodes."""
        nodes, jobs = list(nodes), list(jobs)
        while nodes or jobs:
            if jobs:
                self.jobs_shown[job := jobs.pop()] = None
                attempt = self._workload.attempts.get(job)
                nodes += filter(self._is_of_note, attempt.chips) if attempt else ()
            elif (node := nodes.pop()) not in self.nodes_shown:
                self.nodes_shown[node] = self._whole.nodes[node]
                here = self._workload.on_node(node)
                jobs += (each.job for each in here if each.job not in self.jobs_shown)

    def clear(self) -> None:
        """Show nothing. Call it only after a pass that has left nothing to do, now or later."""
        self.jobs_shown, self.nodes_shown = {}, {}

    def refresh(self) -> None:
        """Make this fleet's conditions those of the nodes and jobs that are shown."""
        if self._nodeless.all(catalog.outages.OUTAGE_DETECTED) or any(
            node in self._sharing for node in self.nodes_shown
        ):
            self.show(self._sharing)
        shown = {
            key: each
            for key, each in self._nodeless.conditions.items()
            if each.event.job is None or each.event.job in self.jobs_shown
        }
        for state in self.nodes_shown.values():
            shown.update(state.conditions)
        for key in [key for key in self.conditions if key not in shown]:
            self.put(key, None)
        for key, each in shown.items():
            if self.conditions.get(key) is not each:
                self.put(key, each)
