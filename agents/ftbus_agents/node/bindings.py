"""Which job is on which chip, as running ranks, rank tables and the scheduler each tell it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from ftbus.events.catalog.npu import Chip


def ids_of(chip: Chip) -> set[int]:
    """A rank in a container may know only its vNPU's id, which is never that of a chip."""
    return {chip.device, *(vnpu.id for vnpu in chip.vnpus)}


@dataclass(frozen=True, slots=True)
class Seat:
    device: int
    job: str
    attempt: str | None = None
    rank: int | None = None
    owner: str | None = None
    pid: int | None = None  # a process that uses the chip, where one is known


@dataclass(frozen=True, slots=True)
class Occupant:
    """One attempt of one job, on one chip."""

    job: str
    attempt: str | None
    ranks: tuple[int, ...]
    owner: str | None


class Bindings:
    def __init__(self) -> None:
        self.on_change: list[Callable[[], None]] = []
        self._sources: dict[Hashable, tuple[Seat, ...]] = {}

    def __iter__(self) -> Iterator[Seat]:
        return (seat for seats in self._sources.values() for seat in seats)

    def set(self, source: Hashable, seats: Iterable[Seat]) -> None:
        """Replace all that `source` says. With no seats, it is forgotten."""
        seats = tuple(seats)
        if seats == self._sources.pop(source, ()) and not seats:
            return
        if seats:
            self._sources[source] = seats
        for changed in self.on_change:
            changed()

    def on(self, *ids: int) -> list[Occupant]:
        attempts: dict[tuple[str, str | None], list[Seat]] = {}
        for seat in self:
            if seat.device in ids:
                attempts.setdefault((seat.job, seat.attempt), []).append(seat)
        # A rank table knows ranks but no attempt: it speaks of whichever attempt is running.
        for (job, attempt), seats in list(attempts.items()):
            if attempt is not None and not any(seat.rank is not None for seat in seats):
                seats += attempts.get((job, None), ())
        running = {job for job, attempt in attempts if attempt is not None}
        return [
            Occupant(
                job,
                attempt,
                tuple(sorted({seat.rank for seat in seats if seat.rank is not None})),
                next((seat.owner for seat in seats if seat.owner), None),
            )
            for (job, attempt), seats in attempts.items()
            if attempt is not None or job not in running
        ]
