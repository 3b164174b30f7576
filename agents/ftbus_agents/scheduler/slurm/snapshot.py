"""Joins Slurm's nodes, jobs and GRES indexes with the agents' inventories."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ftbus import catalog
from ftbus_agents.scheduler.core.cluster import Cluster
from ftbus_agents.scheduler.slurm import gres
from ftbus_agents.scheduler.slurm.jobs import Seats, SlurmJob, attempts, group_components
from ftbus_agents.scheduler.slurm.nodes import SlurmNode


@dataclass(frozen=True, slots=True)
class SlurmSnapshot:
    """All that one poll has learnt about the cluster."""

    nodes: Mapping[str, SlurmNode]
    jobs: Sequence[SlurmJob]
    allocations: Mapping[gres.JobRun, gres.Indexes]
    chips: Mapping[str, Sequence[int]]  # each node's physical ids, from its agent

    def lacks_allocations(self) -> bool:
        """Whether a job runs on a node with chips, and its GRES indexes are not yet known."""
        return any(
            job.phase == "running"
            and job.run not in self.allocations
            and any(map(self._gres_count, job.nodes))
            for job in self.jobs
        )

    def mismatched_nodes(self) -> Iterable[str]:
        """Yield the nodes where Slurm's GRES count is not the agent's count of chips."""
        counted = ((node, self._gres_count(node)) for node in self.chips)
        return (node for node, count in counted if count and count != len(self.chips[node]))

    def busy_without_jobs(self) -> set[str]:
        """Return the nodes that Slurm calls allocated, though it shows no job on them."""
        busy = {name for name, node in self.nodes.items() if node.busy}
        return busy.difference(*(job.nodes for job in self.jobs))

    def cluster(self, cancel: bool) -> Cluster:
        hosts = {name: node.host for name, node in self.nodes.items() if not node.power_saving}
        jobs = group_components(self.jobs).values()
        return Cluster(
            hosts,
            [job for each in jobs for job in attempts(each, self._seats, cancel)],
            with_chips=frozenset(filter(self._gres_count, hosts)),
            switched_off=frozenset(self.nodes.keys() - hosts.keys()),
        )

    def _gres_count(self, node: str) -> int:
        return self.nodes[node].gres_count if node in self.nodes else 0

    def _seats(self, job: SlurmJob) -> Seats:
        """Return the job's chips by node. An empty tuple means that they are not known."""
        allocation = self.allocations.get(job.run, {})
        seats = {}
        for node in job.nodes:
            count = self._gres_count(node)
            held = allocation.get(node) if count else None
            if held == ():
                continue  # it asked for no chips here, so a reset does not concern it
            devices = held and gres.physical_ids(held, count, self.chips.get(node, ()))
            seats[node] = _seats_on(devices or ())
        return seats


@functools.lru_cache(maxsize=1024)  # called for each job and node, with few different arguments
def _seats_on(devices: tuple[int, ...]) -> tuple[catalog.scheduling.Seat, ...]:
    return tuple(catalog.scheduling.Seat(device=device) for device in devices)
