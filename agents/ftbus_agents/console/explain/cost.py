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
_JUST_LEFT_S = 10.0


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


def unended_stops(incident: Incident) -> list[str]:
    """The jobs of which the log shows neither a next attempt, nor an end, nor that they wait."""
    stops = _stops(incident)
    return sorted({str(each.job) for each in stops if _end_of_stop(incident, each, 0.0) is None})


def _stops(incident: Incident) -> Iterable[Event]:
    """The first of each attempt."""
    stops: dict[tuple[str | None, str | None], Event] = {}
    for event in filter(stops_attempt, incident.events):
        stops.setdefault((event.job, event.attempt), event)
    return stops.values()


def _stopped_s(incident: Incident, log: Sequence[Event], now: float) -> float:
    """By chip, since ranks and their scheduler may have different names for one attempt."""
    seated: dict[tuple[str | None, str | None], list[tuple[Event, Period]]] = defaultdict(list)
    for event, period in periods(log, now):
        seated[event.job, event.attempt].append((event, period))
    stopped: dict[tuple[str | None, Chip], list[Period]] = defaultdict(list)
    for stop in _stops(incident):
        start, end = stop.stored.timestamp(), _end_of_stop(incident, stop, now)
        if end is None:
            ours = (each for each in incident.events if each.job == stop.job)
            end = max(each.stored for each in filter(stops_attempt, ours)).timestamp()
        for event, (_, left) in seated[stop.job, stop.attempt]:
            # With no attempt, only the time tells this run's ranks from those of earlier ones.
            if event.seq < stop.seq and (stop.attempt or left >= start - _JUST_LEFT_S):
                for chip in _seats(event):
                    stopped[stop.job, chip].append((start, end))
    return sum(map(_length, stopped.values()))


def _end_of_stop(incident: Incident, stop: Event, now: float) -> float | None:
    for event in incident.events:
        is_sequel = event.job == stop.job and event.seq >= stop.seq
        if is_sequel and (name_of(event) in STARTS or name_of(event) == "JOB_FINISHED"):
            return event.stored.timestamp()
    waits = (name_of(event) in _TO_RUN_AGAIN for event in incident.open if event.job == stop.job)
    return now if any(waits) else None
