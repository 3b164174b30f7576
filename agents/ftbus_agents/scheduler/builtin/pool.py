"""The machines that gangs compete for in one pass, and what is kept for those that wait."""

from collections.abc import Iterable

from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.layout import Share
from ftbus_agents.scheduler.builtin.machines import Machine
from ftbus_agents.scheduler.builtin.placement import Need, place, room_on, room_once_empty, suitable

# Each reservation looks at every node. A gang further back gets its own as it moves up.
_RESERVATIONS = 4


class Pool:
    def __init__(self, machines: list[Machine]) -> None:
        self._machines = {machine.name: machine for machine in machines}
        self._chips = sum(len(machine.healthy) for machine in machines)
        self._unreserved = machines
        self._reservations = 0
        self._keep_with_chips(machines)

    def _keep_with_chips(self, machines: Iterable[Machine]) -> None:
        self._with_chips = [machine for machine in machines if machine.free]
        self._free_chips = sum(len(machine.free) for machine in self._with_chips)

    def take(self, need: Need, placed: Iterable[str]) -> list[Share] | None:
        if need.count * need.each.chips > self._free_chips:
            return None
        candidates = self._with_chips if need.each.chips else self._unreserved
        shares = place(need, suitable(need, candidates), placed)
        if shares:
            for share in shares:
                chips = frozenset(device for devices in share.devices for device in devices)
                self._machines[share.node].take(chips, len(share.devices), need.each)
            self._keep_with_chips(self._with_chips)
        return shares

    def could_hold(self, need: Need) -> bool:
        """If nothing else ran."""
        return bool(_enough(need, suitable(need, self._machines.values())))

    def reserve(self, need: Need) -> Amount | None:
        """Keeps later gangs off the nodes that are nearest to having room for this one.

        Those nodes then only get emptier, and the choice changes only to one that is emptier
        still. Returns what is free on them, or None if the gang could never fit.
        """
        if need.count * need.each.chips > self._chips:
            return None
        if self._reservations == _RESERVATIONS:
            return Amount()
        candidates = suitable(need, self._unreserved)
        candidates.sort(key=lambda each: (-room_on(each, need), -len(each.free)))
        chosen = _enough(need, candidates)
        if not chosen and not self.could_hold(need):
            return None
        # If it also needs nodes that an earlier gang waits for, it keeps all the others.
        kept = set(chosen or (each for each in candidates if room_once_empty(each, need)))
        self._reservations += 1
        self._unreserved = [each for each in self._unreserved if each not in kept]
        self._keep_with_chips(each for each in self._with_chips if each not in kept)
        return Amount.total(each.spare for each in kept)


def _enough(need: Need, machines: Iterable[Machine]) -> list[Machine]:
    """The first machines that, once empty, hold the gang. None of them, if all do not."""
    chosen, missing = [], need.count
    for machine in machines:
        if room := room_once_empty(machine, need):
            chosen.append(machine)
            if (missing := missing - room) <= 0:
                return chosen
    return []
