"""Summarizes a whole log's incidents, one stretch of the log at a time.

Between two stretches it keeps only what a later event can still change: the events of the
incidents that are not settled, and the routine conditions that those or the next incidents need,
such as inventories and bindings. So an incident may last for longer than the log keeps its events.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ftbus.events import catalog
from ftbus.events.catalog import bus, node, npu, ranks, repairs, scheduling
from ftbus.events.event import Event
from ftbus.events.raw import NO_PAYLOAD, RawEvent, to_event
from ftbus.incidents import cost
from ftbus.incidents.grouping import (
    CHATTER,
    ROUTINE,
    Incident,
    devices_of,
    find_incidents,
    stops_attempt,
)
from ftbus.incidents.shared_pages import is_about_shared_page
from ftbus.incidents.summarize import summarize
from ftbus.incidents.summary import Coverage, DataGap, IncidentSummary

# An incident with nothing open is settled after this long without an event of its own.
_QUIET_S = 3600.0
_QUIET_FOR_JOB_S = 3 * 86400.0  # if a job that it stopped may be waiting in a manager's queue
_SIZE_STEP_S, _MOST_SIZES, _MOST_GAPS = 60.0, 10_000, 1000  # so that a coverage fits a frame
_LONG_INCIDENT_EVENTS = 1000
# Of the incidents with nothing open, only the latest wait. The broker writes each of them again at
# every step, and any user can report crashes.
_MOST_WAITING = 20_000

_WANTED = {name for name, kind in catalog.KINDS.items() if kind not in CHATTER}
_USES = (scheduling.CHIPS_ALLOCATED, ranks.RANK_BOUND)
_ABOUT_NODE = (npu.NPU_INVENTORY, scheduling.NODE_HELD, repairs.REPAIR_ORDERED)
_SUPERSEDED = (npu.NPU_FAULT_SUPERSEDED, node.NODE_FAULT_SUPERSEDED)


def matters(event: RawEvent) -> bool:
    """Whether an incident's summary can depend on the event."""
    return event.name.upper() in _WANTED and event.space.lower().startswith("ftb.")


@lru_cache(maxsize=1024)
def _kind(space: str, name: str) -> object:
    kind = catalog.KINDS.get(name.upper())
    return kind if kind and kind.space == space.lower() else None


class SummarizedIncident(NamedTuple):
    """A summary, with what the store must know of it."""

    summary: IncidentSummary
    is_settled: bool  # otherwise the next stretch gives a summary that replaces this one
    owners: frozenset[str]  # the users whose jobs it names


class _Background(msgspec.Struct, array_like=True, gc=False):
    """An event that tells what was going on around an incident, and until when that was so."""

    event: RawEvent
    until: float

    @property
    def kind(self) -> object:
        return _kind(self.event.space, self.event.name)


class IncidentFollower:
    """Holds the unsettled events and the background. `checkpoint` saves both for a later run.

    It keeps the `coverage` that it is given up to date.
    """

    def __init__(self, coverage: Coverage, checkpoint: bytes = b"") -> None:
        self.coverage = coverage
        self._events: list[RawEvent] = []
        self._background: list[_Background] = []
        self._cut_short: list[SummarizedIncident] = []
        if checkpoint:
            saved = tuple[list[RawEvent], list[_Background]]
            data = zlib.decompress(checkpoint)
            self._events, self._background = msgspec.msgpack.decode(data, type=saved)
        self._open = {each.event.key: each for each in self._background if each.until == math.inf}
        self._nodes = sum(each.kind is npu.NPU_INVENTORY for each in self._open.values())

    def checkpoint(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode((self._events, self._background)), 1)

    def add(self, events: Iterable[RawEvent]) -> None:
        """Take the log's next events. Those that do not matter may be left out."""
        for event in filter(matters, events):
            self.advance(event.stored)
            self._add(event)

    def advance(self, time: float) -> None:
        """Note that it has been given every event up to this time."""
        if self.coverage.began is None:
            self.coverage.began = time
        self.coverage.through = max(self.coverage.through, time)

    def _add(self, event: RawEvent) -> None:
        kind, key, nodes = _kind(event.space, event.name), event.key, self._nodes
        if key and (replaced := self._open.pop(key, None)):
            replaced.until = event.stored
            self._nodes -= replaced.kind is npu.NPU_INVENTORY
        if kind not in ROUTINE:
            self._events.append(event)
        elif kind not in _USES and kind not in _ABOUT_NODE:
            event = msgspec.structs.replace(event, payload=NO_PAYLOAD)
        if kind in ROUTINE or kind in _ABOUT_NODE or is_about_shared_page(event):
            self._background.append(background := _Background(event, event.stored))
            if key and not event.closes:
                background.until, self._open[key] = math.inf, background
                self._nodes += kind is npu.NPU_INVENTORY
        if self._nodes != nodes:
            self._note_fleet_size()

    def _note_fleet_size(self) -> None:
        sizes, time = self.coverage.fleet_sizes, self.coverage.through
        if sizes and time - sizes[-1][0] < _SIZE_STEP_S:
            time = sizes.pop()[0]
        sizes.append((time, self._nodes))
        if len(sizes) > _MOST_SIZES:
            del sizes[1:-1:2]

    def note_gap(self, until: float, reason: str) -> None:
        """Note that nothing is known from the latest time that it has seen, until this one."""
        coverage = self.coverage
        if coverage.began is None:
            coverage.began, coverage.why_not_earlier = until, reason
        elif coverage.through < until:
            coverage.gaps.append(DataGap(coverage.through, until, reason))
            if len(coverage.gaps) > _MOST_GAPS:
                coverage.forget_before(coverage.gaps[0].end, coverage.gaps[0].reason)
        self.advance(until)

    def skip(self, through_seq: int, until: float, reason: str, now_open: list[RawEvent]) -> None:
        """Go on after events that are lost, from the conditions that are open today.

        An incident that one of those belongs to begins anew with it. Any other ends here, since
        the event that ended it may be among the lost.
        """
        still_open = {each.seq for each in now_open}
        for incident, context in self._incidents():
            if not any(each.seq in still_open for each in incident.open):
                for found in _summarized(incident, context, self.coverage.through, is_settled=True):
                    found.summary.is_partial |= bool(incident.open)
                    self._cut_short.append(found)
        self._events, self._background, self._open, self._nodes = [], [], {}, 0
        self.note_gap(until, reason)
        for event in sorted(filter(matters, now_open), key=lambda each: each.seq):
            # A later inventory is the best that is left to tell a node's rack and size.
            if event.seq <= through_seq or npu.NPU_INVENTORY.matches(event):
                self._add(event)

    def summarize(self) -> list[SummarizedIncident]:
        """Summarize every incident that it holds, and forget those that are settled."""
        found, self._cut_short = self._cut_short, []
        now, unsettled, needed = self.coverage.through, set[int](), set[int]()
        causes: set[str | None] = set()
        incidents = list(self._incidents())
        ends = sorted(each.events[-1].seq for each, _ in incidents if not each.open)
        crowded_out = set(ends[:-_MOST_WAITING])
        for incident, context in incidents:
            quiet_s = _QUIET_FOR_JOB_S if cost.jobs_not_seen_again(incident) else _QUIET_S
            is_quiet = now - incident.events[-1].stored.timestamp() > quiet_s
            is_settled = (is_quiet and not incident.open) or incident.events[-1].seq in crowded_out
            found += _summarized(incident, context, math.inf, is_settled=is_settled)
            if not is_settled:
                seqs = {event.seq for event in incident.events} - _restatements(incident)
                unsettled |= seqs
                needed |= seqs | {event.seq for event, _ in context}
                causes |= {event.cause for event in incident.events}
        self._events = [each for each in self._events if each.seq in unsettled]
        recent = now - _QUIET_S
        # A rank that has left early still counts when its attempt is stopped.
        running = {(e.event.job, e.event.attempt) for e in self._background if e.until >= recent}
        self._background = [
            each
            for each in self._background
            for event in [each.event]
            if each.until >= recent
            or event.seq in needed
            or event.id in causes
            or (event.attempt and each.kind in _USES and (event.job, event.attempt) in running)
        ]
        return found

    def _incidents(self) -> Iterator[tuple[Incident, list[cost.Standing]]]:
        """Yield each group that is not mere routine, with the background that it needs."""
        index = _BackgroundIndex(self._background)
        seqs = {each.seq for each in self._events}
        jobs = {each.job for each in self._events} - {None}
        causes = {each.cause for each in self._events}
        keys = {each.key for each in self._events} - {None}
        # Most of a large fleet's background is about jobs that have no trouble, and stays packed.
        related = {
            event.seq: index.event(event)
            for each in self._background
            for event in [each.event]
            if each.kind in ROUTINE
            and (event.job in jobs or event.id in causes or event.key in keys)
        }
        for incident in find_incidents([*map(to_event, self._events), *related.values()]):
            if any(event.seq in seqs for event in incident.events):
                yield incident, index.around(incident)


def _summarized(
    incident: Incident, context: list[cost.Standing], now: float, *, is_settled: bool
) -> Iterator[SummarizedIncident]:
    if summary := summarize(incident, context, now):
        owners = frozenset(each.owner for each in incident.events if each.owner)
        yield SummarizedIncident(summary, is_settled, owners)


def _restatements(incident: Incident) -> set[int]:
    """Return the seqs of the events that only said again, for a past job, that a mild fault is on.

    A chip can work with such a fault for a year, and its incident must not grow with each job.
    """
    found: set[int] = set()
    if len(incident.events) > _LONG_INCIDENT_EVENTS:
        kept = {event.seq for event, _ in cost.barring_periods(incident, math.inf)}
        earlier: dict[object, list[Event]] = defaultdict(list)
        for event in incident.events:
            earlier[event.key].append(event)
            if event.closes:
                run = earlier.pop(event.key)
                is_mild = not any(each.seq in kept or stops_attempt(each) for each in run)
                is_superseded = _kind(event.space, event.name) in _SUPERSEDED
                if is_mild and is_superseded and run[0] is not incident.first:
                    found |= {each.seq for each in run}
    return found


class _BackgroundIndex:
    """Finds an incident's background by its nodes and attempts, and unpacks each event once."""

    def __init__(self, background: list[_Background]) -> None:
        self._about: dict[str | None, list[_Background]] = defaultdict(list)
        self._uses_on: dict[str | None, list[_Background]] = defaultdict(list)
        self._uses_by: dict[tuple[str | None, str | None], list[_Background]] = defaultdict(list)
        self._shared_pages: list[_Background] = []
        self._unpacked: dict[int, Event] = {}
        for each in background:
            if (kind := each.kind) in _USES:
                self._uses_on[each.event.node].append(each)
                self._uses_by[each.event.job, each.event.attempt].append(each)
            elif kind in _ABOUT_NODE:
                self._about[each.event.node].append(each)
            elif kind is bus.OPERATOR_NEEDED:
                self._shared_pages.append(each)

    def event(self, raw: RawEvent) -> Event:
        if raw.seq not in self._unpacked:
            self._unpacked[raw.seq] = to_event(raw)
        return self._unpacked[raw.seq]

    def around(self, incident: Incident) -> list[cost.Standing]:
        began = incident.first.stored.timestamp()
        ended = math.inf if incident.open else incident.last_step_at
        found: list[_Background] = []
        # A rank that only answers says nothing about its own node.
        for name in {e.node for e in incident.events if not ranks.FTB_MPI_PROCS_ABORTED.matches(e)}:
            later = [each for each in self._about[name] if each.until >= began]
            found += [each for each in later if each.event.stored <= ended]
            found += [each for each in later if each.kind is npu.NPU_INVENTORY][:1]
        for event, (start, end) in cost.barring_periods(incident, math.inf):
            devices = devices_of(event)
            for each in self._uses_on[event.node]:
                if each.event.stored <= end and each.until >= start:
                    used = {device for _, device in cost.chips_used(self.event(each.event))}
                    found += [each] * bool(devices is None or devices & used)
        for stop in cost.first_stops(incident):
            found += self._uses_by[stop.job, stop.attempt]
        found += [e for e in self._shared_pages if e.event.stored <= ended and e.until >= began]
        distinct = {each.event.seq: each for each in found}.values()
        return [(self.event(each.event), (each.event.stored, each.until)) for each in distinct]
