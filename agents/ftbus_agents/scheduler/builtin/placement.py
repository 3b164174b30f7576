"""Chooses nodes and chips for all of a gang's ranks, or for none.

A *pod* here is a super-pod, or failing that a rack, and has nothing to do with Kubernetes.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ftbus import catalog
from ftbus_agents.scheduler.builtin.layout import NodeShare
from ftbus_agents.scheduler.builtin.nodes import SchedulerNode, by_name
from ftbus_agents.scheduler.builtin.spread import Spread

Need = catalog.scheduling.Need
Room = dict[SchedulerNode, int]  # how many ranks each node can take, or is to take
T = TypeVar("T", bound=Hashable)


def suitable(
    need: Need, nodes: Iterable[SchedulerNode], *, recovers: bool = False
) -> Iterator[SchedulerNode]:
    """Yield the nodes that the need's constraints allow, whether or not they have room.

    An older agent would run a job that `recovers` as a plain one, so its node does not suit that.
    """
    found = iter(nodes)
    if recovers:
        found = (each for each in found if each.spec.outline.runs_standbys)
    if need.labels:
        found = (each for each in found if need.labels.items() <= each.spec.labels.items())
    if avoid := set(need.avoid):
        found = (each for each in found if each.name not in avoid and each.spec.rack not in avoid)
    if need.strict:
        hosts, racks = set(need.hosts), set(need.racks)
        found = (each for each in found if each.name in hosts or each.spec.rack in racks)
    if need.spread is not None:
        values = ((each, each.spec.labels.get(need.spread)) for each in found)
        found = (each for each, at in values if at and (at in need.weights or not need.weights))
    return found


def room_on(node: SchedulerNode, need: Need, *, avoided_too: bool = True) -> int:
    """Return how many of the need's ranks fit on the node now."""
    chips = node.free if avoided_too or not node.avoided else node.free - node.avoided
    return _room(need, len(chips), node.cores, node.memory_mb)


def room_once_empty(node: SchedulerNode, need: Need) -> int:
    return _room(need, len(node.healthy), node.spec.cores, node.spec.memory_mb)


def _room(need: Need, chips: int, cores: int, memory_mb: int) -> int:
    each = need.each
    room = chips // each.chips if each.chips else need.count
    if each.cores:
        room = min(room, max(0, cores) // each.cores)
    if each.memory_mb:
        room = min(room, max(0, memory_mb) // each.memory_mb)
    return room


def place(
    need: Need, nodes: Sequence[SchedulerNode], placed: Iterable[str] = ()
) -> list[NodeShare] | None:
    """Place every rank, or return None. Avoided chips are used only if the others are too few.

    `placed` has the value of the spread label for each rank that the job already has.
    """
    for avoided_too in (False, True):
        room = {each: n for each in nodes if (n := room_on(each, need, avoided_too=avoided_too))}
        if sum(room.values()) >= need.count:
            break
    else:
        return None
    if need.spread is None:
        chosen = _by_locality(need, room, need.count)
    else:
        chosen = _spread(need, need.spread, room, placed)
    return [
        NodeShare(each.name, _chips(each, ranks, need.each.chips)) for each, ranks in chosen.items()
    ]


def _by_locality(need: Need, room: Room, count: int) -> Room:
    """Fill the preferred hosts, then the preferred racks or those hosts' own, then any node."""
    if not need.hosts and not need.racks:
        return _pack(room, count)
    hosts = set(need.hosts)
    racks = {*need.racks} or {each.spec.rack for each in room if each.name in hosts} - {None}
    tiers: tuple[Room, ...] = ({}, {}, {})
    for node, ranks in room.items():
        tiers[0 if node.name in hosts else 1 if node.spec.rack in racks else 2][node] = ranks
    chosen: Room = {}
    for tier in tiers:
        if wanted := min(count - sum(chosen.values()), sum(tier.values())):
            chosen |= _pack(tier, wanted)
    return chosen


def _spread(need: Need, label: str, room: Room, placed: Iterable[str]) -> Room:
    """Divide the ranks among the label's values by weight, and place each part by locality."""
    rooms: dict[str, Room] = {value: {} for value in need.weights}
    for node in sorted(room, key=lambda each: each.spec.labels[label]):
        rooms.setdefault(node.spec.labels[label], {})[node] = room[node]
    values = list(rooms)
    spread = Spread[Hashable](({label: value}, need.weights.get(value, 1)) for value in values)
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
        chosen |= _by_locality(need, rooms[values[at]], count)
    return chosen


def _pack(room: Room, count: int) -> Room:
    """Choose nodes in as few pods as possible, and then as few nodes as possible."""
    pods: dict[Hashable, Room] = {}
    for node in sorted(room, key=by_name):
        pods.setdefault(node.spec.pod, {})[node] = room[node]
    sizes = {pod: sum(each.values()) for pod, each in pods.items()}
    options = [(_fewest_bins(pods[pod], count), n) for pod, n in sizes.items() if n >= count]
    if options:
        return min(options, key=lambda each: (len(each[0]), _waste(each[0], room), each[1]))[0]
    chosen: Room = {}
    for pod, ranks in _fewest_bins(sizes, count).items():
        chosen |= _fewest_bins(pods[pod], ranks)
    return chosen


def _waste(chosen: Room, room: Room) -> int:
    return sum(room[node] - ranks for node, ranks in chosen.items())


def _fewest_bins(sizes: Mapping[T, int], count: int) -> dict[T, int]:
    """Fill the largest bins first, and put the rest into the smallest bin that holds it."""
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


def _chips(node: SchedulerNode, ranks: int, per_rank: int) -> tuple[tuple[int, ...], ...]:
    """Choose each rank's chips from few reset groups, so that one reset disturbs few jobs."""
    reset_groups = tuple(node.spec.outline.chips.reset_groups.items())
    return _choose_chips(reset_groups, node.free, node.avoided, ranks, per_rank)


@functools.lru_cache(maxsize=256)  # the nodes of a large job are mostly alike, and empty
def _choose_chips(
    reset_groups: tuple[tuple[int, tuple[int, ...]], ...],
    free: frozenset[int],
    avoided: frozenset[int],
    ranks: int,
    per_rank: int,
) -> tuple[tuple[int, ...], ...]:
    wanted, group_of = ranks * per_rank, dict(reset_groups)
    usable = free - avoided if len(free - avoided) >= wanted else free
    groups: dict[tuple[int, ...], list[int]] = {}
    for device in sorted(usable, key=lambda each: (each in avoided, each)):
        groups.setdefault(group_of[device], []).append(device)
    taken = _fewest_bins({group: len(devices) for group, devices in groups.items()}, wanted)
    devices = sorted(device for group, count in taken.items() for device in groups[group][:count])
    return tuple(tuple(devices[rank * per_rank : (rank + 1) * per_rank]) for rank in range(ranks))
