"""The chip-hours that an incident cost. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ftbus import ConditionKey, Event, catalog
from ftbus_agents.console.explain.incidents import (
    STARTS,
    Incident,
    devices_of,
    name_of,
    stops_attempt,
)

npu, scheduling = catalog.npu, catalog.scheduling

Chip = tuple[str | None, int]
Period = tuple[float, float]

_BARS = ("NODE_HELD", "RESET_REQUESTED", "DEVICE_ISOLATED", "CLIENT_LOST")
_TO_RUN_AGAIN = ("JOB_MOVING", "JOB_WAITING")


@dataclass(frozen=True, slots=True)
class Cost:
    """The two overlap where a job waits for the very chips that are out, so they have no sum."""

    out_of_service: float  # chips that were barred from work, and had none
    jobs_stopped: float  # a job's chips, from its stop until its next attempt


def cost_of(incident: Incident, log: Sequence[Event], now: float) -> Cost:
    """`log` is in order, and has the inventories, allocations and bindings around the incident."""
    return Cost(_barred_s(incident, log, now) / 3600, _stopped_s(incident, log, now) / 3600)


def periods(events: Iterable[Event], now: float) -> Iterator[tuple[Event, Period]]:
    """For how long each event held its condition open."""
    holding: dict[ConditionKey, Event] = {}
    for event in events:
        if key := event.key:
            if previous := holding.pop(key, None):
                yield previous, (previous.stored.timestamp(), event.stored.timestamp())
            if not event.closes:
                holding[key] = event
    yield from ((event, (event.stored.timestamp(), now)) for event in holding.values())


def _barred_s(incident: Incident, log: Sequence[Event], now: float) -> float:
    inventories = {
        event.node: {chip.device for chip in inventory.chips}
        for event in log
        if (inventory := npu.NPU_INVENTORY.read(event))
    }
    barred: dict[Chip, list[Period]] = defaultdict(list)
    for event, period in periods(incident.events, now):
        fault = npu.NPU_FAULT.read(event)
        if name_of(event) in _BARS or (fault and fault.level > npu.Level.SUB_HEALTH):
            for device in devices_of(event) or inventories.get(event.node) or ():
                barred[event.node, device].append(period)
    used: dict[Chip, list[Period]] = defaultdict(list)
    for event, period in periods(log, now):
        for chip in _seats(event):
            used[chip].append(period)
    return sum(_length(some + used[chip]) - _length(used[chip]) for chip, some in barred.items())


def _length(some: list[Period]) -> float:
    """Of their union."""
    total = reached = 0.0
    for start, end in sorted(some):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _seats(event: Event) -> list[Chip]:
    if allocation := scheduling.CHIPS_ALLOCATED.read(event):
        return [(event.node, seat.device) for seat in allocation.seats]
    binding = catalog.ranks.RANK_BOUND.read(event)
    return [(event.node, device) for device in binding.devices] if binding else []


def _stopped_s(incident: Incident, log: Sequence[Event], now: float) -> float:
    stops: dict[tuple[str | None, str | None], Event] = {}
    for event in filter(stops_attempt, incident.events):
        stops.setdefault((event.job, event.attempt), event)
    chips: dict[tuple[str | None, str | None], set[Chip]] = defaultdict(set)
    for event in log:
        if (stop := stops.get((event.job, event.attempt))) and event.seq < stop.seq:
            chips[event.job, event.attempt].update(_seats(event))
    return sum(
        len(chips[attempt]) * (_end_of_stop(incident, stop, now) - stop.stored.timestamp())
        for attempt, stop in stops.items()
    )


def _end_of_stop(incident: Incident, stop: Event, now: float) -> float:
    later = [each for each in incident.events if each.job == stop.job and each.seq >= stop.seq]
    for event in later:
        if name_of(event) in STARTS or name_of(event) == "JOB_FINISHED":
            return event.stored.timestamp()
    if any(name_of(event) in _TO_RUN_AGAIN for event in incident.open if event.job == stop.job):
        return now
    return max(event.stored for event in filter(stops_attempt, later)).timestamp()
