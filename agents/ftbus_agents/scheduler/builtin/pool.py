"""Hands out nodes during one pass, and reserves some for the gangs that have to wait."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.layout import NodeShare
from ftbus_agents.scheduler.builtin.nodes import Amounts, NodeGroups, SchedulerNode, by_name
from ftbus_agents.scheduler.builtin.placement import Need, place, room_on, room_once_empty, suitable

# Each reservation looks at the nodes that it takes. A gang further back gets one as it moves up.
_RESERVATIONS = 4


class NodePool:
    """The nodes of one partition that run jobs as one Unix user, and which of them are reserved.

    Reservations keep a stream of small jobs from starving a large one. They last for one pass, and
    the next pass makes them again.
    """

    def __init__(self, nodes: NodeGroups) -> None:
        self._all = nodes
        self._reservations = 0
        self._reserved: set[SchedulerNode] = set()
        self._reserved_in: Counter[Amounts] = Counter()  # how many of each group
        self._chips = nodes.capacity.chips
        self._free_chips = nodes.free_chips  # on unreserved nodes
        self._occupied: list[SchedulerNode] = []  # and not yet moved to their new groups

    @property
    def _groups(self) -> dict[Amounts, list[SchedulerNode]]:
        """The groups as they are now. The last gang of a pass does not pay for moving its nodes."""
        while self._occupied:
            self._all.remove(node := self._occupied.pop())
            self._all.add(node)
        return self._all.groups

    def _unreserved(self, nodes: Iterable[SchedulerNode]) -> Iterator[SchedulerNode]:
        return itertools.filterfalse(self._reserved.__contains__, nodes)

    def take(
        self, need: Need, placed: Iterable[str], *, recovers: bool = False
    ) -> list[NodeShare] | None:
        """Place the ranks on unreserved nodes and mark their resources as taken, if all fit."""
        if need.count * need.each.chips > self._free_chips:
            return None
        with_room, total = [], 0
        for amounts, group in self._groups.items():
            if room := room_on(group[0], need) * (len(group) - self._reserved_in[amounts]):
                with_room.append(group)
                total += room
        if total < need.count:
            return None
        candidates = self._unreserved(itertools.chain(*with_room))
        shares = place(need, list(suitable(need, candidates, recovers=recovers)), placed)
        if shares:
            self.occupy(shares, need)
        return shares

    def occupy(self, shares: Iterable[NodeShare], need: Need) -> None:
        for share in shares:
            node = self._all.nodes[share.node]
            chips = frozenset(itertools.chain(*share.devices))
            node.take(chips, len(share.devices), need.each)
            self._free_chips -= len(chips)
            self._occupied.append(node)

    def for_standbys(self, need: Need) -> list[SchedulerNode]:
        """List the unreserved nodes that have free chips, and may run a standby of these ranks."""
        with_chips = itertools.chain(*(each for each in self._groups.values() if each[0].free))
        return sorted(suitable(need, self._unreserved(with_chips), recovers=True), key=by_name)

    def count_preferred(self, need: Need) -> tuple[int, int]:
        """Count the need's preferred hosts that are in this pool, and the nodes in its racks."""
        nodes, racks = self._all.nodes, set(need.racks)
        in_racks = sum(node.spec.rack in racks for node in nodes.values()) if racks else 0
        return len(nodes.keys() & need.hosts), in_racks

    def could_hold(self, need: Need, *, recovers: bool = False) -> bool:
        """Whether the ranks would fit if nothing else ran."""
        nodes = itertools.chain(*self._large_enough(need))
        return _first_that_hold(need, suitable(need, nodes, recovers=recovers))[1]

    def _large_enough(self, need: Need) -> list[list[SchedulerNode]]:
        return [group for group in self._groups.values() if room_once_empty(group[0], need)]

    def reserve(self, need: Need, *, recovers: bool = False) -> Amount | None:
        """Keep later gangs off the nodes that are nearest to having room for this one.

        Those nodes then only get emptier, so a later pass replaces one only with a node that is
        emptier still. Return what is free on them, or None if the gang could never fit.
        """
        if need.count * need.each.chips > self._chips:
            return None
        if self._reservations == _RESERVATIONS:
            return Amount()
        candidates = suitable(need, self._unreserved(self._emptiest_first(need)), recovers=recovers)
        # If it also needs nodes that are reserved for an earlier gang, it reserves all the others.
        kept, are_enough = _first_that_hold(need, candidates)
        if not are_enough and not self.could_hold(need, recovers=recovers):
            return None
        self._reservations += 1
        self._reserved.update(kept)
        self._reserved_in.update(each.amounts for each in kept)
        spare = Amount.total(each.spare for each in kept)
        self._free_chips -= spare.chips
        return spare

    def _emptiest_first(self, need: Need) -> Iterator[SchedulerNode]:
        def fullness(group: list[SchedulerNode]) -> tuple[int, int]:
            return -room_on(group[0], need), -len(group[0].free)

        for _, alike in itertools.groupby(sorted(self._large_enough(need), key=fullness), fullness):
            yield from heapq.merge(*alike, key=by_name)


def _first_that_hold(
    need: Need, nodes: Iterable[SchedulerNode]
) -> tuple[list[SchedulerNode], bool]:
    """Take nodes until, once empty, they hold the gang. Return them, and whether they do."""
    chosen, missing = [], need.count
    for node in nodes:
        chosen.append(node)
        if (missing := missing - room_once_empty(node, need)) <= 0:
            break
    return chosen, missing <= 0
