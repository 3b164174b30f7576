"""Joins Slurm's nodes, jobs and GRES indexes with the agents' inventories."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ftbus import catalog
from ftbus_agents.scheduler.core.cluster import Cluster
from ftbus_agents.scheduler.slurm import gres
from ftbus_agents.scheduler.slurm.jobs import Record, Seats, attempts, by_job
from ftbus_agents.scheduler.slurm.nodes import Node


@dataclass(frozen=True, slots=True)
class Snapshot:
    nodes: Mapping[str, Node]
    records: Sequence[Record]
    allocations: Mapping[gres.Run, gres.Indexes]
    chips: Mapping[str, Sequence[int]]  # each node's physical ids, from its agent

    def lacks_allocations(self) -> bool:
        return any(
            record.phase == "running"
            and record.run not in self.allocations
            and any(map(self._gres_count, record.nodes))
            for record in self.records
        )

    def mismatched_nodes(self) -> Iterable[str]:
        """Their GRES indexes cannot be told as chips."""
        counted = ((node, self._gres_count(node)) for node in self.chips)
        return (node for node, count in counted if count and count != len(self.chips[node]))

    def cluster(self, cancel: bool) -> Cluster:
        hosts = {name: node.host for name, node in self.nodes.items() if not node.asleep}
        jobs = by_job(self.records).values()
        return Cluster(hosts, [job for each in jobs for job in attempts(each, self._seats, cancel)])

    def _gres_count(self, node: str) -> int:
        return self.nodes[node].gres_count if node in self.nodes else 0

    def _seats(self, record: Record) -> Seats:
        allocation = self.allocations.get(record.run, {})
        seats = {}
        for node in record.nodes:
            count = self._gres_count(node)
            held = allocation.get(node) if count else None
            if held == ():
                continue  # it asked for no chips here, so a reset does not concern it
            devices = held and gres.devices(held, count, self.chips.get(node, ()))
            seats[node] = _seats_on(devices or ())
        return seats


@functools.lru_cache(maxsize=1024)  # every look asks for each job's on each node, and few differ
def _seats_on(devices: tuple[int, ...]) -> tuple[catalog.scheduling.Seat, ...]:
    return tuple(catalog.scheduling.Seat(device=device) for device in devices)
