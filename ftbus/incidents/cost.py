"""Works out how many chip-hours an incident cost. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ftbus.events.catalog import bus, npu, outages, ranks, recovery, repairs, resets, scheduling
from ftbus.events.event import ConditionKey, Event
from ftbus.events.kinds import kind_of
from ftbus.health import Impact, Remedy, read_problem
from ftbus.incidents.grouping import STARTS, Incident, devices_of, stops_attempt
from ftbus.incidents.periods import Period, merged, without

Chip = tuple[str | None, int]  # a node and a device
Standing = tuple[Event, Period]  # an event, and the period for which it held its condition open

_HOLDS = (scheduling.NODE_HELD, resets.RESET_REQUESTED, repairs.REPAIR_REQUESTED, bus.CLIENT_LOST)
_TO_RUN_AGAIN = (scheduling.JOB_MOVING, scheduling.JOB_WAITING, recovery.JOB_RECOVERING)
_ENDS_STOP = STARTS | {scheduling.JOB_FINISHED, recovery.JOB_RECOVERED}
JUST_LEFT_S = 10.0  # a rank that left this shortly before its job's stop was part of it


@dataclass(frozen=True, slots=True)
class Cost:
    """The chip-hours that an incident cost, counted in two ways.

    The two figures must not be added: they overlap where a job waits for the very chips that are
    out of service.
    """

    out_of_service: float  # chips that could take no work, and had none
    jobs_stopped: float  # a job's chips, from its stop until its recovery or its next attempt


def cost_of(incident: Incident, log: Sequence[Event], now: float) -> Cost:
    """Return the incident's cost until `now`.

    `log` is in order, and has the inventories, allocations and bindings around the incident.
    """
    around = list(open_periods(log, now))
    idle, stopped = idle_periods(incident, around, now), stopped_periods(incident, around, now)
    return Cost(_hours(idle.values()), _hours(stopped.values()))


def _hours(of_each_chip: Iterable[list[Period]]) -> float:
    return sum(end - start for periods in of_each_chip for start, end in periods) / 3600


def open_periods(events: Iterable[Event], now: float) -> Iterator[Standing]:
    """Yield each event that opened or replaced a condition, with the period for which it stood."""
    holding: dict[ConditionKey, Event] = {}
    for event in events:
        if key := event.key:
            if previous := holding.pop(key, None):
                yield previous, (previous.stored.timestamp(), event.stored.timestamp())
            if not event.closes:
                holding[key] = event
    yield from ((event, (event.stored.timestamp(), now)) for event in holding.values())


def _takes_out_of_service(event: Event, *, has_outage: bool) -> bool:
    """Whether the event's chips count as out of service for as long as its condition is open.

    A chip that awaits a reset counts. One that cannot be read counts only once it is held,
    and so does a node whose fault is part of an outage. A node that is merely avoided never does.
    """
    if (problem := read_problem(event)) is None:
        return kind_of(event) in _HOLDS
    if problem.node_fault:
        return problem.impact >= Impact.HOLD and not (has_outage and problem.shared_cause)
    is_serious = problem.impact >= Impact.HOLD or problem.remedy is not Remedy.NONE
    return is_serious and problem.kind != "probe"


def barring_periods(incident: Incident, now: float) -> list[Standing]:
    """Return the incident's conditions that kept chips from taking work."""
    has_outage = any(map(outages.OUTAGE_DETECTED.matches, incident.events))
    periods = open_periods(incident.events, now)
    return [each for each in periods if _takes_out_of_service(each[0], has_outage=has_outage)]


def idle_periods(
    incident: Incident, around: Sequence[Standing], now: float
) -> dict[Chip, list[Period]]:
    """Return when each chip was out of service with no job on it."""
    barring = barring_periods(incident, now)
    nodes = {event.node for event, _ in barring}
    around = sorted((each for each in around if each[0].node in nodes), key=lambda e: e[0].seq)
    inventories = {
        event.node: {chip.device for chip in inventory.chips}
        for event, _ in around
        if (inventory := npu.NPU_INVENTORY.read(event))
    }
    out: dict[Chip, list[Period]] = defaultdict(list)
    for event, period in barring:
        for device in devices_of(event) or inventories.get(event.node) or ():
            out[event.node, device].append(period)
    used: dict[Chip, list[Period]] = defaultdict(list)
    for event, period in around:
        for chip in chips_used(event):
            used[chip].append(period)
    return {chip: without(merged(some), merged(used[chip])) for chip, some in out.items()}


def chips_used(event: Event) -> list[Chip]:
    """Return the chips that an allocation or a rank's binding gives to a job."""
    if allocation := scheduling.CHIPS_ALLOCATED.read(event):
        return [(event.node, seat.device) for seat in allocation.seats]
    binding = ranks.RANK_BOUND.read(event)
    return [(event.node, device) for device in binding.devices] if binding else []


def jobs_not_seen_again(incident: Incident) -> list[str]:
    """Return the stopped jobs for which the log shows no next attempt, no end and no wait."""
    stops = first_stops(incident)
    return sorted({str(each.job) for each in stops if _end_of_stop(incident, each, 0.0) is None})


def first_stops(incident: Incident) -> Iterable[Event]:
    """Return, for each attempt that the incident stopped, the first event that shows it."""
    stops: dict[tuple[str | None, str | None], Event] = {}
    for event in filter(stops_attempt, incident.events):
        stops.setdefault((event.job, event.attempt), event)
    return stops.values()


def stopped_periods(
    incident: Incident, around: Sequence[Standing], now: float
) -> dict[tuple[str | None, Chip], list[Period]]:
    """Return when each chip of each job was lost to it, between a stop and its next attempt.

    It counts by chip, because ranks and their scheduler may have different names for one attempt.
    """
    by_attempt: dict[tuple[str | None, str | None], list[Standing]] = defaultdict(list)
    for event, period in around:
        by_attempt[event.job, event.attempt].append((event, period))
    stopped: dict[tuple[str | None, Chip], list[Period]] = defaultdict(list)
    for stop in first_stops(incident):
        start, end = stop.stored.timestamp(), _end_of_stop(incident, stop, now)
        if end is None:
            ours = incident.by_job[stop.job]
            end = max(each.stored for each in filter(stops_attempt, ours)).timestamp()
        for event, (_, left) in by_attempt[stop.job, stop.attempt]:
            # With no attempt, only the time tells this run's ranks from those of earlier ones.
            # The same goes for the chips that a rank has left in an earlier recovery.
            is_certain = stop.attempt and "recovers" not in event.payload
            if event.seq < stop.seq and (is_certain or left >= start - JUST_LEFT_S):
                is_idle = event.payload.get("recovers") == "standby"
                for chip in () if is_idle else chips_used(event):
                    stopped[stop.job, chip].append((start, end))
    return {key: merged(periods) for key, periods in stopped.items()}


def _end_of_stop(incident: Incident, stop: Event, now: float) -> float | None:
    """Return when the job ran again or finished, `now` if it still waits, or None if unknown."""
    if end := event_after_stop(incident, stop):
        return end.stored.timestamp()
    waits = (kind_of(event) in _TO_RUN_AGAIN for event in incident.open if event.job == stop.job)
    return now if any(waits) else None


def event_after_stop(incident: Incident, stop: Event) -> Event | None:
    """Return the event with which the stopped job ran again or finished, if it has."""
    later = (each for each in incident.by_job[stop.job] if each.seq >= stop.seq)
    return next((each for each in later if kind_of(each) in _ENDS_STOP), None)
