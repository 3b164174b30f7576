"""Knows which job is on which chip, from running ranks, rank tables and the scheduler together."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ftbus.events.catalog.npu import Chip
from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED
from ftbus_agents.node.busview import BusView

# Returns the node's chips as they are now known. There may be none before the driver has opened.
ListChips = Callable[[], Sequence[Chip]]


def ids_of(chip: Chip) -> set[int]:
    """Return the ids by which a rank may name this chip: its own, and those of its vNPUs.

    A rank in a container may know only its vNPU's id, which is never that of a chip.
    """
    return {chip.device, *(vnpu.id for vnpu in chip.vnpus)}


@dataclass(frozen=True, slots=True)
class ChipBinding:
    """A statement that a job uses a chip or a vNPU, with as much detail as its origin knows."""

    device: int
    job: str
    attempt: str | None = None
    rank: int | None = None
    owner: str | None = None
    pid: int | None = None  # a process that uses the chip, where one is known


@dataclass(frozen=True, slots=True)
class BoundAttempt:
    """One attempt of a job, with those of its ranks that are on the chips in question."""

    job: str
    attempt: str | None
    ranks: tuple[int, ...]
    owner: str | None


@dataclass(eq=False)
class Bindings:
    """All the node's bindings, by their origin: a running rank, a rank table or the scheduler."""

    list_chips: ListChips
    on_change: Callable[[], None]
    _by_origin: dict[Hashable, tuple[ChipBinding, ...]] = field(default_factory=dict, init=False)

    def __iter__(self) -> Iterator[ChipBinding]:
        return (binding for bindings in self._by_origin.values() for binding in bindings)

    def set(self, origin: Hashable, bindings: Iterable[ChipBinding]) -> None:
        """Replace all the bindings from one origin."""
        old = self._by_origin.pop(origin, ())
        if new := tuple(bindings):
            self._by_origin[origin] = new
        if old or new:
            self.on_change()

    def follow_allocations(self, bus: BusView) -> None:
        """Take over what the scheduler, with any back end, has allocated on this node."""
        allocated = tuple(
            ChipBinding(seat.device, event.job, event.attempt, seat.rank, event.owner)
            for event, allocation in bus.open(CHIPS_ALLOCATED)
            if event.job is not None
            for seat in allocation.seats
        )
        if allocated != self._by_origin.get(CHIPS_ALLOCATED.name, ()):
            self.set(CHIPS_ALLOCATED.name, allocated)

    def on(self, *devices: int) -> list[BoundAttempt]:
        """Return the attempts that are on these chips, or on their vNPUs."""
        chips = (chip for chip in self.list_chips() if chip.device in devices)
        ids = set(devices).union(*map(ids_of, chips))
        attempts: dict[tuple[str, str | None], list[ChipBinding]] = {}
        for binding in self:
            if binding.device in ids:
                attempts.setdefault((binding.job, binding.attempt), []).append(binding)
        # A rank table knows ranks but no attempt: it speaks of whichever attempt is running.
        for (job, attempt), bindings in list(attempts.items()):
            if attempt is not None and not any(each.rank is not None for each in bindings):
                bindings += attempts.get((job, None), ())
        running = {job for job, attempt in attempts if attempt is not None}
        return [
            BoundAttempt(
                job,
                attempt,
                tuple(sorted({each.rank for each in bindings if each.rank is not None})),
                next((each.owner for each in bindings if each.owner), None),
            )
            for (job, attempt), bindings in attempts.items()
            if attempt is not None or job not in running
        ]
