"""Knows which job is on which chip, from running ranks, rank tables and the scheduler together.

A process that holds a chip and belongs to no running rank is kept apart from these. Its job's name
is *inferred* from its own environment, so that name may appear in an event, and counts for no more.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field, replace

from ftbus.events.catalog.npu import Chip
from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED
from ftbus.launches import LaunchId
from ftbus.limits import RANKS, RANKS_PER_NODE
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.holders import HoldingProcess

# Returns the node's chips as they are now known. There may be none before the driver has opened.
ListChips = Callable[[], Sequence[Chip]]
NO_CHIP = -1  # the device of a running rank that has none. Only a fault of the whole node hits it.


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
    holder: HoldingProcess | None = None  # if set, the statement ends with this process
    launch: LaunchId | None = None  # only a running rank knows it
    is_hint: bool = False  # a running rank's, which gives way once the rank is seen to hold a chip

    def stands(self) -> bool:
        """Whether it still holds. A process may have ended since the driver last listed it."""
        return self.holder is None or self.holder.is_alive()


@dataclass(frozen=True, slots=True)
class BoundAttempt:
    """One attempt of a job, with those of its ranks that are on the chips in question."""

    job: str
    attempt: str | None
    ranks: tuple[int, ...]
    owner: str | None
    inferred: bool = False
    launches: tuple[LaunchId | None, ...] = ()  # of its running ranks; None for an older one's


@dataclass(eq=False)
class Bindings:
    """All the node's bindings, by their origin: a running rank, a rank table or the scheduler."""

    list_chips: ListChips
    on_change: Callable[[], None]
    _by_origin: dict[Hashable, tuple[ChipBinding, ...]] = field(default_factory=dict, init=False)
    _unbound: list[ChipBinding] = field(default_factory=list, init=False)  # by inferred names

    def __iter__(self) -> Iterator[ChipBinding]:
        return (binding for binding in self._with_chipless() if binding.device != NO_CHIP)

    def _with_chipless(self) -> Iterator[ChipBinding]:
        return (binding for bindings in self._by_origin.values() for binding in bindings)

    def set(self, origin: Hashable, bindings: Iterable[ChipBinding]) -> None:
        """Replace all the bindings from one origin."""
        old = self._by_origin.pop(origin, ())
        if new := tuple(bindings):
            self._by_origin[origin] = new
        if old != new:
            self.on_change()

    def set_unbound(self, held: Iterable[tuple[int, HoldingProcess]]) -> None:
        """Replace the processes that hold chips and belong to no running rank."""
        old, self._unbound = (
            self._unbound,
            [
                ChipBinding(device, by.job or by.alias, rank=by.rank, owner=by.user, holder=by)
                for device, by in held
            ],
        )
        if old != self._unbound:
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
        ids = self._with_vnpus(*devices)
        return self._attempts(lambda each: each.device in ids)

    def on_node(self) -> list[BoundAttempt]:
        """Return all attempts that are on this node, with a chip or without."""
        return self._attempts(lambda _: True)

    def processes(self) -> Iterator[tuple[ChipBinding, bool]]:
        """Yield each statement that names a process, and whether its job's name is inferred."""
        bound = list(self._with_chipless())
        yield from ((each, False) for each in bound if each.pid)
        for each in self._unbound:
            own = (at for at in bound if at.job == each.job and at.owner in (None, each.owner))
            known = next(own, None)
            yield (replace(each, attempt=known.attempt), False) if known else (each, True)

    def _attempts(self, counts: Callable[[ChipBinding], bool]) -> list[BoundAttempt]:
        bound = _attempts_of(
            each for each in self._with_chipless() if counts(each) and each.stands()
        )
        unbound = [each for each in self._unbound if counts(each) and each.stands()]
        return [_with_ranks_of(unbound, each) for each in bound] + self._infer(unbound, bound)

    def has_known_ranks(self, device: int) -> bool:
        """Whether running ranks are on this chip, and none of them by a mere hint."""
        ids = self._with_vnpus(device)
        running = [each for each in self if each.device in ids and each.pid and each.stands()]
        return bool(running) and not any(each.is_hint for each in running)

    def _with_vnpus(self, *devices: int) -> AbstractSet[int]:
        chips = (chip for chip in self.list_chips() if chip.device in devices)
        return set(devices).union(*map(ids_of, chips))

    def _infer(self, unbound: list[ChipBinding], bound: list[BoundAttempt]) -> list[BoundAttempt]:
        """Return the jobs of those unbound processes that the bound attempts do not account for."""
        jobs: dict[tuple[str, str | None], list[ChipBinding]] = {}
        processes = {each.holder.key for each in unbound if each.holder}
        for each in unbound:
            holder = each.holder
            if holder is None or any(_belongs_to(each, attempt) for attempt in bound):
                continue
            if self._is_taken(each):
                each = replace(each, job=holder.alias, rank=None)
            # A process with no job's name is most likely a part of whatever else is named here.
            has_parent_here = not processes.isdisjoint(holder.lineage[1:])
            accounted = has_parent_here or any(at.owner in (None, each.owner) for at in bound)
            if not (each.job == holder.alias and accounted):
                jobs.setdefault((each.job, each.owner), []).append(each)
        return [
            BoundAttempt(job, None, _ranks_of(members), owner, inferred=True)
            for (job, owner), members in jobs.items()
        ]

    def _is_taken(self, unbound: ChipBinding) -> bool:
        """Whether its job's name is a running rank's, or another user's, on this node.

        The broker checks the same for all other nodes.
        """
        namesakes = (each for each in self if each.job == unbound.job)
        return any(each.pid or each.owner not in (None, unbound.owner) for each in namesakes)


def _attempts_of(bindings: Iterable[ChipBinding]) -> list[BoundAttempt]:
    attempts: dict[tuple[str, str | None], list[ChipBinding]] = {}
    for binding in bindings:
        attempts.setdefault((binding.job, binding.attempt), []).append(binding)
    # A rank table knows ranks but no attempt: it speaks of whichever attempt is running.
    for (job, attempt), members in list(attempts.items()):
        if attempt is not None and not _ranks_of(members):
            members += attempts.get((job, None), ())
    running = {job for job, attempt in attempts if attempt is not None}
    return [
        BoundAttempt(
            job,
            attempt,
            _ranks_of(members),
            next((each.owner for each in members if each.owner), None),
            launches=_launches_of([*members, *attempts.get((job, None), ())]),
        )
        for (job, attempt), members in attempts.items()
        if attempt is not None or job not in running
    ]


def _launches_of(bindings: Iterable[ChipBinding]) -> tuple[LaunchId | None, ...]:
    return tuple(each.launch for each in bindings if each.launch or each.pid)


def _ranks_of(bindings: Iterable[ChipBinding]) -> tuple[int, ...]:
    """Return the ranks that an event can name. A scheduler's senseless ones must cost no fault."""
    ranks = {each.rank for each in bindings if each.rank is not None and 0 <= each.rank < RANKS}
    return tuple(sorted(ranks)[:RANKS_PER_NODE])


def _belongs_to(unbound: ChipBinding, attempt: BoundAttempt) -> bool:
    return unbound.job == attempt.job and attempt.owner in (None, unbound.owner)


def _with_ranks_of(unbound: list[ChipBinding], attempt: BoundAttempt) -> BoundAttempt:
    """Add the ranks that the job's own processes name, where a scheduler has named only the job."""
    ranks = attempt.ranks or _ranks_of(each for each in unbound if _belongs_to(each, attempt))
    return replace(attempt, ranks=ranks)
