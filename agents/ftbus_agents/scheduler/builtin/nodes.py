"""Lists the nodes that can take work, with what is healthy and what is free on each."""

import bisect
import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

from ftbus import catalog
from ftbus_agents.fleet.availability import RESTRICTED_NODES, RESTRICTING_KINDS, Availability
from ftbus_agents.fleet.conditions import NodeOutline
from ftbus_agents.fleet.indexes import Attempt, NodeIndex
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import JobTable
from ftbus_agents.scheduler.builtin.layout import UNLISTABLE, Layout

npu, scheduling = catalog.npu, catalog.scheduling

Amounts = tuple[int, ...]  # chips, cores and memory: those that are free, and then the capacity

_NONE: frozenset[int] = frozenset()
_READ_KINDS = {kind.name for kind in RESTRICTING_KINDS}  # the inventory is among them


@dataclass(frozen=True, slots=True)
class NodeSpec:
    """What placement needs of a node's inventory. It changes only when the inventory does."""

    order: tuple[int, str]  # of names, in which n9 comes before n10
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
    def amounts(self) -> Amounts:
        """All that says how many ranks fit on the node, now and once it is empty."""
        spec, free = self.spec, len(self.free)
        return free, self.cores, self.memory_mb, len(self.healthy), spec.cores, spec.memory_mb

    @property
    def spare(self) -> Amount:
        return Amount(len(self.free), max(0, self.cores), max(0, self.memory_mb))

    def take(self, chips: frozenset[int], ranks: int, each: scheduling.Resources) -> None:
        self.taken.add(self.name)
        self.free = self.free - chips or _NONE
        self.cores -= ranks * each.cores
        self.memory_mb -= ranks * each.memory_mb


by_name = operator.attrgetter("spec.order")


class NodeGroups:
    """The nodes of one partition and Unix user, in groups that have the same amounts free.

    A large fleet has few such groups. So whether a gang fits, and which nodes are the emptiest, is
    found without a look at every node.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, SchedulerNode] = {}
        self.groups: dict[Amounts, list[SchedulerNode]] = {}  # each `by_name`, and never empty
        self._amounts: dict[str, Amounts] = {}  # of each node when it was added

    def add(self, node: SchedulerNode) -> None:
        amounts = node.amounts
        group = self.groups.setdefault(amounts, [])
        self.nodes[node.name] = node
        self._amounts[node.name] = self._amounts[group[0].name] if group else amounts  # shared
        bisect.insort(group, node, key=by_name)

    def remove(self, node: SchedulerNode) -> None:
        group = self.groups[amounts := self._amounts.pop(node.name)]
        del self.nodes[node.name], group[bisect.bisect_left(group, by_name(node), key=by_name)]
        if not group:
            del self.groups[amounts]

    @property
    def free_chips(self) -> int:
        return sum(amounts[0] * len(group) for amounts, group in self.groups.items())

    @property
    def capacity(self) -> Amount:
        sizes = ((amounts[3:], len(group)) for amounts, group in self.groups.items())
        return Amount.total(Amount(*(each * count for each in whole)) for whole, count in sizes)


_Use = tuple[Layout, scheduling.Resources]  # where an attempt's ranks are, and what each takes


class NodeTracker:
    """Keeps the `SchedulerNode`s, and builds anew only those that may have changed."""

    def __init__(self, only: Selector) -> None:
        self._only = only
        self._specs = NodeIndex(self._spec, [npu.NPU_INVENTORY])
        self._nodes: dict[str, SchedulerNode] = {}
        self._pools: dict[tuple[str, str], NodeGroups] = {}
        self._stale: set[str] = set()
        self._table: JobTable | None = None  # from which the next two were read
        self._uses: dict[Attempt, _Use] = {}
        self._users: dict[str, list[Attempt]] = {}  # by node

    @property
    def pools(self) -> dict[tuple[str, str], NodeGroups]:
        """The last snapshot's nodes by partition and Unix user, in the order of their names."""
        pools = [(key, pool) for key, pool in self._pools.items() if pool.nodes]
        pools.sort(key=lambda each: min(by_name(group[0]) for group in each[1].groups.values()))
        return dict(pools)

    @property
    def capacity(self) -> dict[str, Amount]:
        """The healthy capacity of each partition, as of the last snapshot."""
        totals: dict[str, Amount] = {}
        for (partition, _), pool in self.pools.items():
            totals[partition] = totals.get(partition, Amount()).plus(pool.capacity)
        return totals

    def snapshot(self, fleet: Fleet, table: JobTable) -> dict[str, SchedulerNode]:
        """Return the nodes that are not held as a whole, less what the jobs use on them."""
        restricted, specs = RESTRICTED_NODES.of(fleet), self._specs.of(fleet)
        if table is not self._table:
            self._read_uses(table)
        for name in dict.fromkeys([*fleet.changed_nodes(self, _READ_KINDS), *sorted(self._stale)]):
            if old := self._nodes.pop(name, None):
                self._pools[old.spec.partition, old.spec.user].remove(old)
            if name in specs and (new := self._node(name, specs[name], restricted.get(name))):
                self._nodes[name] = new
                if (key := (new.spec.partition, new.spec.user)) not in self._pools:
                    self._pools[key] = NodeGroups()
                self._pools[key].add(new)
        self._stale.clear()
        return self._nodes

    def _read_uses(self, table: JobTable) -> None:
        uses = {key: (gang.held, gang.need.each) for key, gang in table.live.items()}
        for key, ranks in table.ending.items():
            uses[key] = ranks.outstanding, next(iter(ranks.orders.values())).payload.each
        last, self._uses, self._table = self._uses, uses, table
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
        order = len(node.name), node.name
        return NodeSpec(
            order, inventory, labels, user, partition, rack, pod, devices, cores, memory_mb
        )


@functools.lru_cache(maxsize=64)  # nodes of one build share the set, which is larger than its node
def _as_set(devices: tuple[int, ...]) -> frozenset[int]:
    return frozenset(devices)
