"""Lists the nodes that can take work, with what is healthy and what is free on each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import JobTable
from ftbus_agents.scheduler.builtin.layout import UNLISTABLE, Layout

npu, scheduling = catalog.npu, catalog.scheduling

_NONE: frozenset[int] = frozenset()


class NodeSpec(NamedTuple):
    """What placement needs of a node's inventory. It changes only when the inventory does."""

    inventory: npu.Inventory
    labels: Mapping[str, str]
    user: str  # the Unix user that its agent runs jobs as
    partition: str
    rack: str | None
    pod: int | str | None  # its super-pod, or failing that its rack: ranks within one talk faster
    chips: frozenset[int]
    cores: int
    memory_mb: int


@dataclass(slots=True, eq=False)
class SchedulerNode:
    """A node that can take work. What is free on it shrinks as the pass places gangs."""

    name: str
    spec: NodeSpec
    healthy: frozenset[int]  # the chips that nothing holds
    avoided: frozenset[int]  # usable, but with an open fault, or likely to be reset
    free: frozenset[int]  # the healthy chips that no job has
    cores: int  # free
    memory_mb: int  # free

    @property
    def capacity(self) -> Amount:
        return Amount(len(self.healthy), self.spec.cores, self.spec.memory_mb)

    @property
    def spare(self) -> Amount:
        return Amount(len(self.free), max(0, self.cores), max(0, self.memory_mb))

    def take(self, chips: frozenset[int], ranks: int, each: scheduling.Resources) -> None:
        self.free = self.free - chips or _NONE
        self.cores -= ranks * each.cores
        self.memory_mb -= ranks * each.memory_mb


class NodeTracker:
    """Builds the `SchedulerNode`s for a pass. It caches each node's `NodeSpec`, to save time."""

    def __init__(self, only: Selector) -> None:
        self._only = only
        self._specs = NodeIndex(self._spec, [npu.NPU_INVENTORY])

    def snapshot(self, fleet: Fleet, table: JobTable) -> dict[str, SchedulerNode]:
        """Return the nodes that are not held as a whole, less what the jobs use on them."""
        restricted, nodes = RESTRICTED_NODES.of(fleet), {}
        for name, spec in self._specs.of(fleet).items():
            healthy, avoided = spec.chips, _NONE
            if availability := restricted.get(name):
                if any(hold.devices is None for hold in availability.holds):
                    continue
                healthy = frozenset(filter(availability.takes_work, spec.chips))
                avoided = availability.avoided
            free = healthy, spec.cores, spec.memory_mb
            nodes[name] = SchedulerNode(name, spec, healthy, avoided, *free)
        for gang in table.live.values():
            _occupy(nodes, gang.held, gang.need.each)
        for ranks in table.ending.values():
            _occupy(nodes, ranks.outstanding, next(iter(ranks.orders.values())).payload.each)
        return nodes

    def _spec(self, node: NodeState) -> NodeSpec | None:
        """Return None for a node that runs no jobs, or that is outside `--only`."""
        if (inventory := node.inventory) is None:
            return None
        user, labels, chips = inventory.runs_jobs_as, inventory.labels, inventory.chips
        if not user or UNLISTABLE.search(node.name) or not self._only.matches(node.name, labels):
            return None
        rack = labels.get("rack")
        pod = rack if not chips or chips[0].super_pod is None else chips[0].super_pod
        partition = labels.get("partition", scheduling.DEFAULT)
        devices = frozenset(chip.device for chip in chips)
        cores, memory_mb = inventory.cores, inventory.memory_mb
        return NodeSpec(inventory, labels, user, partition, rack, pod, devices, cores, memory_mb)


def _occupy(nodes: Mapping[str, SchedulerNode], layout: Layout, each: scheduling.Resources) -> None:
    for name, ranks in layout.nodes.items():
        if node := nodes.get(name):
            node.take(layout.chips[name], len(ranks), each)


def capacities(nodes: Iterable[SchedulerNode]) -> dict[str, Amount]:
    """Add up the healthy capacity of each partition."""
    parts: dict[str, list[SchedulerNode]] = {}
    for node in nodes:
        parts.setdefault(node.spec.partition, []).append(node)
    return {
        name: Amount(
            sum(len(each.healthy) for each in part),
            sum(each.spec.cores for each in part),
            sum(each.spec.memory_mb for each in part),
        )
        for name, part in parts.items()
    }
