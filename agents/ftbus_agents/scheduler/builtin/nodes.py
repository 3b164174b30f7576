"""Lists the nodes that can take work, with what is healthy and what is free on each."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ftbus import catalog
from ftbus_agents.fleet.availability import RESTRICTED_NODES, Availability
from ftbus_agents.fleet.conditions import NodeOutline
from ftbus_agents.fleet.indexes import Attempt, NodeIndex
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import JobTable
from ftbus_agents.scheduler.builtin.layout import UNLISTABLE, Layout

npu, scheduling = catalog.npu, catalog.scheduling

_NONE: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class NodeSpec:
    """What placement needs of a node's inventory. It changes only when the inventory does."""

    outline: NodeOutline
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
    # Where `take` notes the name, so that the next pass gets the node as the bus has it.
    taken: set[str] = field(default_factory=set, repr=False)

    @property
    def capacity(self) -> Amount:
        return Amount(len(self.healthy), self.spec.cores, self.spec.memory_mb)

    @property
    def spare(self) -> Amount:
        return Amount(len(self.free), max(0, self.cores), max(0, self.memory_mb))

    def take(self, chips: frozenset[int], ranks: int, each: scheduling.Resources) -> None:
        self.taken.add(self.name)
        self.free = self.free - chips or _NONE
        self.cores -= ranks * each.cores
        self.memory_mb -= ranks * each.memory_mb


_Use = tuple[Layout, scheduling.Resources]  # where an attempt's ranks are, and what each takes


class NodeTracker:
    """Keeps the `SchedulerNode`s, and builds anew only those that may have changed."""

    def __init__(self, only: Selector) -> None:
        self._only = only
        self._specs = NodeIndex(self._spec, [npu.NPU_INVENTORY])
        self._nodes: dict[str, SchedulerNode] = {}
        # As of the last snapshot: its nodes by partition and Unix user, and their `capacities`.
        self.pools: dict[tuple[str, str], dict[str, SchedulerNode]] = {}
        self.capacity: dict[str, Amount] = {}
        self._stale: set[str] = set()
        self._uses: dict[Attempt, _Use] = {}
        self._users: dict[str, list[Attempt]] = {}  # by node

    def snapshot(self, fleet: Fleet, table: JobTable) -> dict[str, SchedulerNode]:
        """Return the nodes that are not held as a whole, less what the jobs use on them."""
        restricted, specs = RESTRICTED_NODES.of(fleet), self._specs.of(fleet)
        self._read_uses(table)
        self._stale.update(fleet.changed_nodes(self))
        is_regrouped = False
        for name in list(self._stale):
            old = self._nodes.get(name)
            new = self._node(name, specs[name], restricted.get(name)) if name in specs else None
            if new:
                self._nodes[name] = new
            else:
                self._nodes.pop(name, None)
            if old and new and old.spec is new.spec:
                self._replace_in_pool(old, new)
            elif old or new:
                is_regrouped = True
        self._stale.clear()
        if is_regrouped:  # the order breaks ties, so it must not depend on which nodes were held
            self._nodes = {name: self._nodes[name] for name in specs if name in self._nodes}
            self.capacity, self.pools = capacities(self._nodes.values()), {}
            for name, node in self._nodes.items():
                self.pools.setdefault((node.spec.partition, node.spec.user), {})[name] = node
        return self._nodes

    def _replace_in_pool(self, old: SchedulerNode, new: SchedulerNode) -> None:
        partition = new.spec.partition
        self.pools[partition, new.spec.user][new.name] = new
        if gained := len(new.healthy) - len(old.healthy):
            self.capacity[partition] = self.capacity[partition].plus(Amount(chips=gained))

    def _read_uses(self, table: JobTable) -> None:
        uses = {key: (gang.held, gang.need.each) for key, gang in table.live.items()}
        for key, ranks in table.ending.items():
            uses[key] = ranks.outstanding, next(iter(ranks.orders.values())).payload.each
        last, self._uses = self._uses, uses
        for key, use in last.items():
            for name in () if uses.get(key) == use else use[0].nodes:
                self._users[name].remove(key)
                self._stale.add(name)
        for key, use in uses.items():
            for name in () if last.get(key) == use else use[0].nodes:
                self._users.setdefault(name, []).append(key)
                self._stale.add(name)

    def _node(
        self, name: str, spec: NodeSpec, availability: Availability | None
    ) -> SchedulerNode | None:
        healthy, avoided = spec.chips, _NONE
        if availability:
            if any(hold.devices is None for hold in availability.holds):
                return None
            healthy = frozenset(filter(availability.takes_work, spec.chips))
            avoided = availability.avoided
        free = healthy, spec.cores, spec.memory_mb
        node = SchedulerNode(name, spec, healthy, avoided, *free, self._stale)
        for key in self._users.get(name, ()):
            layout, each = self._uses[key]
            node.take(layout.chips[name], len(layout.nodes[name]), each)
        return node

    def _spec(self, node: NodeState) -> NodeSpec | None:
        """Return None for a node that runs no jobs, or that is outside `--only`."""
        if (inventory := node.outline) is None:
            return None
        user, labels, chips = inventory.runs_jobs_as, inventory.labels, inventory.chips
        if not user or UNLISTABLE.search(node.name) or not self._only.matches(node.name, labels):
            return None
        rack = labels.get("rack")
        pod = rack if chips.super_pod is None else chips.super_pod
        partition = labels.get("partition", scheduling.DEFAULT)
        devices = _as_set(chips.devices)
        cores, memory_mb = inventory.cores, inventory.memory_mb
        return NodeSpec(inventory, labels, user, partition, rack, pod, devices, cores, memory_mb)


@functools.lru_cache(maxsize=64)  # nodes of one build share the set, which is larger than its node
def _as_set(devices: tuple[int, ...]) -> frozenset[int]:
    return frozenset(devices)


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
