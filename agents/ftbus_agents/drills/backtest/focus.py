"""Shows the scheduler's core only the part of the fleet that has changed, to save time.

A live pass gets every node and job from the cluster manager. A year has ten thousand passes, nearly
all about one node. The core decides for each node and each job apart, so it decides the same for a
part that holds every job of its nodes and every node of its jobs.
"""

from collections.abc import Iterable

from ftbus import Event
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.state import Fleet, NodeState


class PartialFleet(Fleet):
    """The conditions of the nodes and jobs that have changed since the scheduler was last idle."""

    def __init__(self, whole: Fleet, workload: Workload) -> None:
        super().__init__()
        self._whole = whole
        self.jobs_shown: dict[str, None] = {}  # sets, in a repeatable order
        self.nodes_shown: dict[str, NodeState] = {}
        self._workload = workload
        self._nodeless = Fleet()

    def hear(self, event: Event) -> None:
        """Show the node or the job that the event is about, or everything if it names neither."""
        if event.node is not None:
            self.show(nodes=[event.node])
            return
        self._nodeless.apply(event)
        if event.job is not None:
            self.show(jobs=[event.job])
        else:
            self.show(self._whole.nodes, self._workload.jobs)

    def show(self, nodes: Iterable[str] = (), jobs: Iterable[str] = ()) -> None:
        """Show these nodes and jobs, and in turn all the jobs on them and their other nodes."""
        nodes, jobs = list(nodes), list(jobs)
        while nodes or jobs:
            if jobs:
                self.jobs_shown[job := jobs.pop()] = None
                attempt = self._workload.attempts.get(job)
                nodes += attempt.chips if attempt else ()
            elif (node := nodes.pop()) not in self.nodes_shown:
                self.nodes_shown[node] = self._whole.nodes[node]
                here = self._workload.on_node(node)
                jobs += (each.job for each in here if each.job not in self.jobs_shown)

    def clear(self) -> None:
        """Show nothing. Call it only after a pass that has left nothing to do, now or later."""
        self.jobs_shown, self.nodes_shown = {}, {}

    def refresh(self) -> None:
        """Make this fleet's conditions those of the nodes and jobs that are shown."""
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
            self.put(key, each)
