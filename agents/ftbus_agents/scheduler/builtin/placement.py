"""Chooses nodes and chips for all of a gang's ranks, or for none."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from ftbus import catalog
from ftbus_agents.scheduler.builtin.layout import Share
from ftbus_agents.scheduler.builtin.machines import Machine
from ftbus_agents.scheduler.builtin.spread import Spread

Need = catalog.scheduling.Need
Room = dict[Machine, int]  # how many ranks each can take, or is to take
T = TypeVar("T", bound=Hashable)


def suitable(need: Need, machines: Iterable[Machine]) -> list[Machine]:
    """Those that the need allows, whether or not they have room."""
    found = list(machines)
    if need.labels:
        found = [
            each for each in found if need.labels.items() <= each.spec.inventory.labels.items()
        ]
    if avoid := set(need.avoid):
        found = [each for each in found if each.name not in avoid and each.spec.rack not in avoid]
    if need.strict:
        hosts, racks = set(need.hosts), set(need.racks)
        found = [each for each in found if each.name in hosts or each.spec.rack in racks]
    if need.spread is not None:
        values = ((each, each.spec.inventory.labels.get(need.spread)) for each in found)
        found = [each for each, at in values if at and (at in need.weights or not need.weights)]
    return found


def room_on(machine: Machine, need: Need, *, weak_too: bool = True) -> int:
    chips = machine.free if weak_too or not machine.weak else machine.free - machine.weak
    return _room(need, len(chips), machine.cores, machine.memory_mb)


def room_once_empty(machine: Machine, need: Need) -> int:
    return _room(need, len(machine.healthy), machine.spec.cores, machine.spec.memory_mb)


def _room(need: Need, chips: int, cores: int, memory_mb: int) -> int:
    each = need.each
    room = chips // each.chips if each.chips else need.count
    if each.cores:
        room = min(room, max(0, cores) // each.cores)
    if each.memory_mb:
        room = min(room, max(0, memory_mb) // each.memory_mb)
    return room


def place(
    need: Need, machines: Sequence[Machine], placed: Iterable[str] = ()
) -> list[Share] | None:
    """`placed` has the value of the spread label for each rank that the job already has."""
    for weak_too in (False, True):
        room = {each: n for each in machines if (n := room_on(each, need, weak_too=weak_too))}
        if sum(room.values()) >= need.count:
            break
    else:
        return None
    if need.spread is None:
        chosen = _near(need, room, need.count)
    else:
        chosen = _spread(need, need.spread, room, placed)
    return [
        Share(each.name, _chips(each, ranks, need.each.chips)) for each, ranks in chosen.items()
    ]


def _near(need: Need, room: Room, count: int) -> Room:
    """Fills the preferred hosts, then the preferred racks or those hosts' own, then any."""
    if not need.hosts and not need.racks:
        return _pack(room, count)
    hosts = set(need.hosts)
    racks = {*need.racks} or {each.spec.rack for each in room if each.name in hosts} - {None}
    tiers: tuple[Room, ...] = ({}, {}, {})
    for machine, ranks in room.items():
        tiers[0 if machine.name in hosts else 1 if machine.spec.rack in racks else 2][machine] = (
            ranks
        )
    chosen: Room = {}
    for tier in tiers:
        if wanted := min(count - sum(chosen.values()), sum(tier.values())):
            chosen |= _pack(tier, wanted)
    return chosen


def _spread(need: Need, label: str, room: Room, placed: Iterable[str]) -> Room:
    rooms: dict[str, Room] = {value: {} for value in need.weights}
    for machine in sorted(room, key=lambda each: each.spec.inventory.labels[label]):
        rooms.setdefault(machine.spec.inventory.labels[label], {})[machine] = room[machine]
    values = list(rooms)
    spread: Spread[Hashable] = Spread(
        ({label: value}, need.weights.get(value, 1)) for value in values
    )
    for rank, value in enumerate(placed):
        spread.add(("placed", rank), {label: value})
    left = {at: sum(rooms[value].values()) for at, value in enumerate(values) if rooms[value]}
    counts: Counter[int] = Counter()
    for rank in range(need.count):
        at = spread.next_add(left)[0]
        spread.add(rank, {label: values[at]})
        counts[at] += 1
        if counts[at] == left[at]:
            del left[at]
    chosen: Room = {}
    for at, count in counts.items():
        chosen |= _near(need, rooms[values[at]], count)
    return chosen


def _pack(room: Room, count: int) -> Room:
    """Few pods first, and then few nodes."""
    pods: dict[Hashable, Room] = {}
    for machine in sorted(room, key=lambda each: (len(each.name), each.name)):
        pods.setdefault(machine.spec.pod, {})[machine] = room[machine]
    sizes = {pod: sum(each.values()) for pod, each in pods.items()}
    if options := [
        (_fewest(pods[pod], count), size) for pod, size in sizes.items() if size >= count
    ]:
        return min(options, key=lambda each: (len(each[0]), _waste(each[0], room), each[1]))[0]
    chosen: Room = {}
    for pod, ranks in _fewest(sizes, count).items():
        chosen |= _fewest(pods[pod], ranks)
    return chosen


def _waste(chosen: Room, room: Room) -> int:
    return sum(room[machine] - ranks for machine, ranks in chosen.items())


def _fewest(sizes: Mapping[T, int], count: int) -> dict[T, int]:
    """The largest bins while they can be filled, and the tightest that fits for the rest."""
    ordered = sorted(sizes, key=lambda each: -sizes[each])
    chosen = {}
    for at, each in enumerate(ordered):
        if sizes[each] >= count:
            fitting = (other for other in ordered[at:] if sizes[other] >= count)
            chosen[min(fitting, key=sizes.__getitem__)] = count
            break
        chosen[each] = sizes[each]
        count -= sizes[each]
    return chosen


def _chips(machine: Machine, ranks: int, per_rank: int) -> tuple[tuple[int, ...], ...]:
    """In few reset groups, so that one reset disturbs few jobs."""
    wanted, sound = ranks * per_rank, machine.free - machine.weak
    usable = sound if len(sound) >= wanted else machine.free
    groups: dict[tuple[int, ...], list[int]] = {}
    for chip in sorted(
        machine.spec.inventory.chips, key=lambda c: (c.device in machine.weak, c.device)
    ):
        if chip.device in usable:
            groups.setdefault(chip.reset_group, []).append(chip.device)
    taken = _fewest({group: len(devices) for group, devices in groups.items()}, wanted)
    devices = sorted(device for group, count in taken.items() for device in groups[group][:count])
    return tuple(tuple(devices[rank * per_rank : (rank + 1) * per_rank]) for rank in range(ranks))
