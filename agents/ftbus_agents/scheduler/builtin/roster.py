"""Says which process of a recovering attempt has which rank, from its orders and reports.

Each process has a number. Those below the job's size begin as that rank, and the others as
standbys. When a standby takes a rank, its agent reports that, and from then on the rank ends as
that process does. The process that had the rank before is *replaced*.
"""

from collections.abc import Mapping

from ftbus import catalog
from ftbus_agents.scheduler.builtin.layout import Layout

scheduling = catalog.scheduling


class Roster:
    """The ranks that have passed to standbys, and the processes that have lost theirs."""

    def __init__(
        self,
        orders: Mapping[str, scheduling.RankOrder],
        reports: Mapping[str, scheduling.RankReport],
    ) -> None:
        self._orders = orders
        self._held: tuple[Layout, Layout] | None = None  # the last answer, with its grant
        self.size = size = next(iter(orders.values())).world_size
        takeovers = sorted(
            (each.time, number, each.rank)
            for node, report in reports.items()
            for number, each in (report.takeovers or {}).items()
            if 0 <= each.rank < size <= number and number in orders[node].devices
        )
        self.taken = {number: rank for _, number, rank in takeovers}  # the earliest first
        self._holders = {rank: number for number, rank in self.taken.items()}
        self.replaced = {number for order in orders.values() for number in order.replaced or ()}
        self.replaced |= {*self._holders, *self.taken} - set(self._holders.values())

    def known_as(self, number: int) -> int:
        """Return the rank that the process has or had, or its number if it has had none."""
        return self.taken.get(number, number)

    def rank_of(self, number: int) -> int | None:
        rank = self.known_as(number)
        return None if number in self.replaced or rank >= self.size else rank

    def is_standby(self, number: int) -> bool:
        return self.known_as(number) >= self.size and number not in self.replaced

    def statuses(self, exits: Mapping[int, int]) -> dict[int, int]:
        """Turn the processes' exit statuses into the ranks'.

        A rank whose last known process was replaced has gone with a node that was forgotten.
        """
        ranks = (rank for rank in map(self.known_as, self.replaced) if rank < self.size)
        lost = (rank for rank in ranks if self._holders.get(rank, rank) in self.replaced)
        ended = {rank: exits[at] for at in exits if (rank := self.rank_of(at)) is not None}
        return dict.fromkeys(lost, scheduling.LOST_STATUS) | ended

    def held(self, granted: Layout, exits: Mapping[int, int]) -> Layout:
        """Return the processes that have a rank, or that still have their chips."""
        if self._held is None or self._held[0] is not granted:
            ordered = {node: self._orders[node].devices for node in sorted(self._orders)}
            every = Layout(granted.without(self.replaced).nodes | ordered)
            self._held = granted, every.without(at for at in exits if self.rank_of(at) is None)
        return self._held[1]

    def seats(
        self, held: Layout, exits: Mapping[int, int]
    ) -> dict[str, tuple[scheduling.Seat, ...]]:
        """Return who is on each chip, but for the ranks that have succeeded.

        A process that was replaced has its chips until it ends, and no rank on them.
        """
        if not (self.taken or self.replaced or 0 in exits.values()):
            return held.seats
        return {
            node: tuple(
                scheduling.Seat(device=device, rank=self._seated_as(number))
                for number, devices in numbers.items()
                for device in devices
            )
            for node, numbers in held.without(at for at in exits if exits[at] == 0).nodes.items()
        }

    def _seated_as(self, number: int) -> int | None:
        return None if number in self.replaced else self.known_as(number)
