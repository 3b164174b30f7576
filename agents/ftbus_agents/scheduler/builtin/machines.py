"""The nodes that can take work, with what is healthy and what is free on each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ftbus import catalog
from ftbus_agents.control.fleet import Fleet
from ftbus_agents.control.selector import Selector
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import Books
from ftbus_agents.scheduler.builtin.layout import UNLISTABLE, Layout
from ftbus_agents.scheduler.core.holds import bars, holds_of_others

npu, scheduling = catalog.npu, catalog.scheduling

_NONE: frozenset[int] = frozenset()


@dataclass(slots=True, eq=False)
class Machine:
    name: str
    inventory: npu.Inventory
    healthy: frozenset[int]
    weak: frozenset[int]  # usable, but with a fault that is open
    free: frozenset[int]
    cores: int  # free
    memory_mb: int

    @property
    def partition(self) -> str:
        return self.inventory.labels.get("partition", scheduling.DEFAULT)

    @property
    def rack(self) -> str | None:
        return self.inventory.labels.get("rack")

    @property
    def pod(self) -> int | str | None:
        """Its super-pod, or failing that its rack: ranks within one talk faster."""
        chips = self.inventory.chips
        return self.rack if not chips or chips[0].super_pod is None else chips[0].super_pod

    @property
    def capacity(self) -> Amount:
        return Amount(len(self.healthy), self.inventory.cores, self.inventory.memory_mb)

    @property
    def spare(self) -> Amount:
        return Amount(len(self.free), max(0, self.cores), max(0, self.memory_mb))

    def take(self, chips: Iterable[int], ranks: int, each: scheduling.Resources) -> None:
        self.free = self.free.difference(chips)
        self.cores -= ranks * each.cores
        self.memory_mb -= ranks * each.memory_mb

    def emptied(self) -> "Machine":
        _, cores, memory_mb = self.capacity
        return Machine(
            self.name, self.inventory, self.healthy, self.weak, self.healthy, cores, memory_mb
        )


def survey(fleet: Fleet, books: Books, only: Selector) -> dict[str, Machine]:
    barred, closed = _barred(fleet)
    weak: dict[str | None, frozenset[int]] = {}
    for fault in fleet.all(npu.NPU_FAULT):
        if fault.payload.level > npu.Level.NOT_HANDLE:
            weak[fault.event.node] = weak.get(fault.event.node, _NONE) | {fault.payload.device}
    machines = {}
    for opened in fleet.all(npu.NPU_INVENTORY):
        name, inventory = opened.event.node, opened.payload
        if not name or name in closed or inventory.runs_jobs_as is None or UNLISTABLE.search(name):
            continue
        if only.text and not only.matches(name, inventory.labels):
            continue
        chips = frozenset([chip.device for chip in inventory.chips]) - barred.get(name, _NONE)
        machines[name] = Machine(
            name,
            inventory,
            chips,
            weak.get(name, _NONE),
            chips,
            inventory.cores,
            inventory.memory_mb,
        )
    for gang in books.live.values():
        _occupy(machines, gang.held, gang.need.each)
    for running in books.bygone.values():
        _occupy(machines, running.unended(), next(iter(running.orders.values())).payload.each)
    return machines


def _barred(fleet: Fleet) -> tuple[dict[str, frozenset[int]], set[str]]:
    """The barred chips of each node, and the nodes that are barred as a whole."""
    chips: dict[str, frozenset[int]] = {}
    nodes = set()
    for bar in (*bars(fleet), *holds_of_others(fleet)):
        if bar.devices is None:
            nodes.add(bar.node)
        else:
            chips[bar.node] = chips.get(bar.node, _NONE).union(bar.devices)
    return chips, nodes


def _occupy(machines: Mapping[str, Machine], layout: Layout, each: scheduling.Resources) -> None:
    for node, ranks in layout.nodes.items():
        if machine := machines.get(node):
            machine.take(layout.chips[node], len(ranks), each)


def capacities(machines: Iterable[Machine]) -> dict[str, Amount]:
    """Healthy capacity, by partition."""
    parts: dict[str, list[Amount]] = {}
    for machine in machines:
        parts.setdefault(machine.partition, []).append(machine.capacity)
    return {name: Amount.total(each) for name, each in parts.items()}
