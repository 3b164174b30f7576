"""Finds what a pass must look at, so that its work grows with the changes and not the cluster."""

from collections.abc import Iterable, Sequence

from ftbus_agents.fleet.indexes import set_member
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import Attempt, Cluster, ManagedJob


class PassScope:
    """The nodes and attempts that have changed since the last pass, and an index of the jobs.

    A node has changed if its conditions, its host or its jobs have, or if the last pass left
    something to be done about it. In the first pass, all have. Dicts with None for values serve as
    sets in a repeatable order.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, None] = {}
        self.attempts: dict[Attempt, None] = {}  # those that are gone too
        self.jobs: dict[Attempt, ManagedJob] = {}
        self.agentless: set[str] = set()  # the hosts of which the bus knows nothing
        self._cluster = Cluster({})
        self._position: dict[Attempt, int] = {}
        self._named: dict[str, list[Attempt]] = {}
        self._on_node: dict[str, dict[Attempt, None]] = {}
        self._unsettled: dict[str, None] = {}

    def update(self, fleet: Fleet, cluster: Cluster) -> None:
        """Begin a pass. The parts of the view that are the very same objects are not compared."""
        last, self._cluster = self._cluster, cluster
        self.nodes, self._unsettled, self.attempts = self._unsettled, {}, {}
        self._add(fleet.changed_nodes(self))
        if (hosts := cluster.hosts) is not (old := last.hosts):
            self._add(n for n, host in hosts.items() if (e := old.get(n)) is not host and e != host)
            self._add(name for name in old if name not in hosts)
        if cluster.switched_off is not last.switched_off:
            self._add(sorted(cluster.switched_off ^ last.switched_off))
        if cluster.jobs is not last.jobs:
            self._read_jobs(cluster.jobs)
        if self.agentless or not self.nodes.keys() <= fleet.nodes.keys():
            for name in self.nodes:
                set_member(self.agentless, name, name not in fleet.nodes and name in hosts)

    def look_again(self, nodes: Iterable[str | None]) -> None:
        """Put these nodes into the next pass, since a draft or an action may come to nothing."""
        self._unsettled |= dict.fromkeys(filter(None, nodes))

    def substitute(self, job: ManagedJob) -> None:
        """Have the pass see an attempt like this, until its manager's view is next read."""
        self._replace(job.key, self.jobs[job.key], job)
        self.jobs[job.key] = job

    def attempts_on(self, node: str) -> Iterable[Attempt]:
        return self._on_node.get(node, ())

    def attempts_of(self, job: str) -> Iterable[Attempt]:
        return self._named.get(job, ())

    def in_order(self, attempts: Iterable[Attempt]) -> list[ManagedJob]:
        """Return those of the attempts that the cluster manager has, each once and in its order."""
        known = {key for key in attempts if key in self.jobs}
        return [self.jobs[key] for key in sorted(known, key=self._position.__getitem__)]

    def _add(self, nodes: Iterable[str]) -> None:
        self.nodes |= dict.fromkeys(nodes)

    def _read_jobs(self, jobs: Sequence[ManagedJob]) -> None:
        last, self.jobs, self._named = self.jobs, {}, {}
        for job in jobs:
            if (key := job.key) not in self.jobs:
                self._named.setdefault(job.name, []).append(key)
            elif job.state == "waiting":
                continue  # it is also leaving, and that says more
            self.jobs[key] = job
        self._position = {key: at for at, key in enumerate(self.jobs)}
        for key, job in self.jobs.items():
            if (old := last.pop(key, None)) is not job and old != job:
                self._replace(key, old, job)
        for key, old in last.items():
            self._replace(key, old, None)

    def _replace(self, key: Attempt, old: ManagedJob | None, new: ManagedJob | None) -> None:
        self.attempts[key] = None
        for node in sorted(old.nodes) if old else ():
            self.nodes[node] = None
            del self._on_node[node][key]
            if not self._on_node[node]:
                del self._on_node[node]
        for node in sorted(new.nodes) if new else ():
            self.nodes[node] = self._on_node.setdefault(node, {})[key] = None
