"""Keeps track of the free chips of a simulated cluster manager."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from ftbus import catalog
from ftbus_agents.scheduler.builtin.layout import Layout, decode_placement, encode_placement
from ftbus_agents.scheduler.builtin.nodes import SchedulerNode
from ftbus_agents.scheduler.builtin.placement import place


class FreeChips:
    """The nodes, sorted by how many chips each has free, and then as the placement sorts them.

    Within one pod, the built-in placement takes the first nodes of each size. So it decides the
    same if it is shown only those, and a start costs no more in a large fleet than in a small one.
    """

    def __init__(self, nodes: Mapping[str, SchedulerNode]) -> None:
        self._nodes = nodes
        self._is_one_pod = len({each.spec.pod for each in nodes.values()}) == 1
        self._names = sorted(nodes, key=lambda name: (len(name), name))
        self._place_of = {name: at for at, name in enumerate(self._names)}
        self._by_room: defaultdict[int, list[int]] = defaultdict(list)  # places in `_names`
        for at, name in enumerate(self._names):
            self._by_room[len(nodes[name].free)].append(at)

    def take(self, count: int, is_usable: Callable[[str], bool]) -> Layout | None:
        """Place this many ranks of one chip each, or return None."""
        offered = [
            self._nodes[name]
            for room, places in self._by_room.items()
            if room
            for name in itertools.islice(
                filter(is_usable, map(self._names.__getitem__, places)), self._enough(count, room)
            )
        ]
        if not (shares := place(catalog.scheduling.Need(count=count), offered)):
            return None
        layout = decode_placement(encode_placement(shares))
        for name, chips in layout.chips.items():
            self._set_free(name, self._nodes[name].free - chips)
        return layout

    def give_back(self, name: str, chips: frozenset[int]) -> None:
        self._set_free(name, self._nodes[name].free | chips)

    def _enough(self, count: int, room: int) -> int | None:
        return math.ceil(count / room) if self._is_one_pod else None

    def _set_free(self, name: str, chips: frozenset[int]) -> None:
        node, at = self._nodes[name], self._place_of[name]
        before = self._by_room[len(node.free)]
        del before[bisect.bisect_left(before, at)]
        node.free = chips
        bisect.insort(self._by_room[len(chips)], at)
