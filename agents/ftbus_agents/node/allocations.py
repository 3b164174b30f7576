"""Tells the bindings which jobs the scheduler has put on this node's chips, for any back end."""

from ftbus.client.watch import Change
from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED
from ftbus_agents.node.bindings import Seat
from ftbus_agents.node.node import Node


class Allocations:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._seats: list[Seat] = []
        node.on_bus_change.append(self._follow)

    async def run(self) -> None:
        """All its work is done as the bus changes."""

    def _follow(self, _: list[Change]) -> None:
        seats = [
            Seat(seat.device, event.job, event.attempt, seat.rank, event.owner)
            for event, allocation in self._node.open(CHIPS_ALLOCATED)
            if event.job is not None
            for seat in allocation.seats
        ]
        if seats != self._seats:
            self._seats = seats
            self._node.bindings.set(CHIPS_ALLOCATED.name, seats)
