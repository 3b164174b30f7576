"""The nodes that can take work, with what is healthy and what is free on each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import Books
from ftbus_agents.scheduler.builtin.layout import UNLISTABLE, Layout

npu, scheduling = catalog.npu, catalog.scheduling

_NONE: frozenset[int] = frozenset()


class Spec(NamedTuple):
    """What placement needs of a node's inventory."""

    name: str
    inventory: npu.Inventory
    user: str
    partition: str
    rack: str | None
    pod: int | str | None  # its super-pod, or failing that its rack: ranks within one talk faster
    chips: frozenset[int]
    cores: int
    memory_mb: int


@dataclass(slots=True, eq=False)
class Machine:
    name: str
    spec: Spec
    healthy: frozenset[int]
    weak: frozenset[int]  # usable, but with an open fault, or likely to be reset
    free: frozenset[int]
    cores: int  # free
    memory_mb: int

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


class Surveyor:
    """It remembers what it has read of each inventory, only to save time."""

    def __init__(self, only: Selector) -> None:
        self._only = only
        self._specs = NodeIndex(self._spec, [npu.NPU_INVENTORY])

    def survey(self, fleet: Fleet, books: Books) -> dict[str, Machine]:
        restricted, machines = RESTRICTED_NODES.of(fleet), {}
        for name, spec in self._specs.of(fleet).items():
            healthy, weak = spec.chips, _NONE
            if availability := restricted.get(name):
                if any(hold.devices is None for hold in availability.holds):
                    continue
                healthy = frozenset(filter(availability.takes_work, spec.chips))
                weak = availability.avoided
            machines[name] = Machine(name, spec, healthy, weak, healthy, spec.cores, spec.memory_mb)
        for gang in books.live.values():
            _occupy(machines, gang.held, gang.need.each)
        for running in books.bygone.values():
            _occupy(machines, running.unended, next(iter(running.orders.values())).payload.each)
        return machines

    def _spec(self, node: NodeState) -> Spec | None:
        if (inventory := node.inventory) is None:
            return None
        name = node.name
        user, labels, chips = inventory.runs_jobs_as, inventory.labels, inventory.chips
        if not user or UNLISTABLE.search(name) or not self._only.matches(name, labels):
            return None
        rack = labels.get("rack")
        pod = rack if not chips or chips[0].super_pod is None else chips[0].super_pod
        partition = labels.get("partition", scheduling.DEFAULT)
        devices = frozenset(chip.device for chip in chips)
        return Spec(
            name,
            inventory,
            user,
            partition,
            rack,
            pod,
            devices,
            inventory.cores,
            inventory.memory_mb,
        )


def _occupy(machines: Mapping[str, Machine], layout: Layout, each: scheduling.Resources) -> None:
    for node, ranks in layout.nodes.items():
        if machine := machines.get(node):
            machine.take(layout.chips[node], len(ranks), each)


def capacities(machines: Iterable[Machine]) -> dict[str, Amount]:
    """Healthy capacity, by partition."""
    parts: dict[str, list[Machine]] = {}
    for machine in machines:
        parts.setdefault(machine.spec.partition, []).append(machine)
    return {
        name: Amount(
            sum(len(each.healthy) for each in part),
            sum(each.spec.cores for each in part),
            sum(each.spec.memory_mb for each in part),
        )
        for name, part in parts.items()
    }
