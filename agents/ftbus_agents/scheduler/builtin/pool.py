"""Hands out nodes during one pass, and reserves some for the gangs that have to wait."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.layout import NodeShare
from ftbus_agents.scheduler.builtin.nodes import SchedulerNode
from ftbus_agents.scheduler.builtin.placement import Need, place, room_on, room_once_empty, suitable

# Each reservation looks at every node. A gang further back gets its own as it moves up.
_RESERVATIONS = 4


class NodePool:
    """The nodes of one partition that run jobs as one Unix user, and which of them are reserved.

    Reservations keep a stream of small jobs from starving a large one. They last for one pass, and
    the next pass makes them again.
    """

    def __init__(self, nodes: Mapping[str, SchedulerNode]) -> None:
        self._nodes = nodes
        self._unreserved = list(nodes.values())
        self._reservations = 0
        self._set_candidates(self._unreserved)

    @cached_property
    def _chips(self) -> int:
        return sum(len(node.healthy) for node in self._nodes.values())

    def _set_candidates(self, nodes: Iterable[SchedulerNode]) -> None:
        """Keep those of the nodes that have free chips, and count the chips."""
        self._with_chips = [node for node in nodes if node.free]
        self._free_chips = sum(len(node.free) for node in self._with_chips)

    def take(
        self, need: Need, placed: Iterable[str], *, recovers: bool = False
    ) -> list[NodeShare] | None:
        """Place the ranks on unreserved nodes and mark their resources as taken, if all fit."""
        if need.count * need.each.chips > self._free_chips:
            return None
        candidates = self._with_chips if need.each.chips else self._unreserved
        shares = place(need, suitable(need, candidates, recovers=recovers), placed)
        if shares:
            self.occupy(shares, need)
        return shares

    def occupy(self, shares: Iterable[NodeShare], need: Need) -> None:
        for share in shares:
            chips = frozenset(device for devices in share.devices for device in devices)
            self._nodes[share.node].take(chips, len(share.devices), need.each)
        self._set_candidates(self._with_chips)

    def for_standbys(self, need: Need) -> list[SchedulerNode]:
        """List the unreserved nodes that have free chips, and may run a standby of these ranks."""
        return suitable(need, self._with_chips, recovers=True)

    def count_preferred(self, need: Need) -> tuple[int, int]:
        """Count the need's preferred hosts that are in this pool, and the nodes in its racks."""
        racks = set(need.racks)
        in_racks = sum(node.spec.rack in racks for node in self._nodes.values())
        return len(self._nodes.keys() & need.hosts), in_racks

    def could_hold(self, need: Need, *, recovers: bool = False) -> bool:
        """Whether the ranks would fit if nothing else ran."""
        return bool(_first_that_hold(need, suitable(need, self._nodes.values(), recovers=recovers)))

    def reserve(self, need: Need, *, recovers: bool = False) -> Amount | None:
        """Keep later gangs off the nodes that are nearest to having room for this one.

        Those nodes then only get emptier, so a later pass replaces one only with a node that is
        emptier still. Return what is free on them, or None if the gang could never fit.
        """
        if need.count * need.each.chips > self._chips:
            return None
        if self._reservations == _RESERVATIONS:
            return Amount()
        candidates = suitable(need, self._unreserved, recovers=recovers)
        candidates.sort(key=lambda each: (-room_on(each, need), -len(each.free)))
        chosen = _first_that_hold(need, candidates)
        if not chosen and not self.could_hold(need, recovers=recovers):
            return None
        # If it also needs nodes that are reserved for an earlier gang, it reserves all the others.
        kept = set(chosen or (each for each in candidates if room_once_empty(each, need)))
        self._reservations += 1
        self._unreserved = [each for each in self._unreserved if each not in kept]
        self._set_candidates(each for each in self._with_chips if each not in kept)
        return Amount.total(each.spare for each in kept)


def _first_that_hold(need: Need, nodes: Iterable[SchedulerNode]) -> list[SchedulerNode]:
    """Return the first nodes that, once empty, hold the gang, or none if all together do not."""
    chosen, missing = [], need.count
    for node in nodes:
        if room := room_once_empty(node, need):
            chosen.append(node)
            if (missing := missing - room) <= 0:
                return chosen
    return []
