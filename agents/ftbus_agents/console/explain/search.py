"""Reads from the bus the events that one incident needs, without scanning the whole log.

It starts from the subject, and then follows the nodes and jobs that the incident touches through
the store's node and job indexes.
"""

import math
from datetime import UTC, datetime

import ftbus
from ftbus import Event, InvalidInput, catalog, quote
from ftbus.events.catalog import outages, scheduling
from ftbus.events.event import Role
from ftbus.events.kinds import kind_of, payload_of
from ftbus.health import PROBLEM_KINDS
from ftbus.incidents.cost import open_periods
from ftbus.incidents.grouping import CHATTER, STARTS, Incident, faults_in
from ftbus.incidents.shared_pages import COVERS_S, is_about_shared_page, onset_of_trouble
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.explain.report import (
    IncidentReport,
    Subject,
    explain,
    incidents_of,
    missing_causes,
)
from ftbus_agents.fleet.reading import over_gaps

_SOURCE_SPACES = {kind.space for kind in PROBLEM_KINDS if Role.AGENT in kind.roles}
# The broker drops the rest by a column, so a job's own flood of events is never decoded.
_BUILT_IN = "name=" + "|".join(name for name, kind in catalog.KINDS.items() if kind not in CHATTER)
_PAGES = f"name={catalog.bus.OPERATOR_NEEDED.name}|{catalog.bus.INCIDENT_CLOSED.name}"
_MOST_READS = 64
_IDS_PER_SCAN = 6  # of up to 255 characters, in a filter of 2,048


async def fetch_report(bus: ftbus.Bus, subject: Subject) -> IncidentReport | None:
    """Report on the subject's incident, or return None if it has had none.

    It raises InvalidInput if the log has nothing at all on the subject.
    """
    broker = await ask_broker(bus)
    excerpt = _LogExcerpt(bus, broker.first)
    if subject.event is not None:
        await excerpt.read_event(subject, broker.head)
    elif subject.job is not None:
        await excerpt.read_index(f"job={quote(subject.job)}")
    else:
        await excerpt.read_index(f"node={quote(subject.node or '')}")
    if not excerpt.events:
        raise InvalidInput(" ".join(filter(None, [_not_found(subject), broker.blind_spot])))
    while (found := incidents_of(subject, excerpt.log())) and await excerpt.read_related(found[0]):
        pass  # each read may link more events to the incident, which name more nodes and jobs
    if found:
        await excerpt.read_shared_pages(found[0])
    if found and found[0].first.seq < broker.first:
        excerpt.gaps.append(
            f"events before {broker.first} are gone from the log, except those still open"
        )
    gaps = [*excerpt.gaps, *filter(None, [broker.blind_spot])]
    return explain(subject, excerpt.log(), bus.now(), list(dict.fromkeys(gaps)))


def _not_found(subject: Subject) -> str:
    if subject.event is not None:
        return f"the log has no event {subject.event!r}; see `ftbus monitor --no-follow`."
    if subject.job is not None:
        return f"the log has nothing on a job named {subject.job!r}; see `ftbus status --all`."
    return f"the log has nothing on a node named {subject.node!r}; see `ftbus node list`."


class _LogExcerpt:
    """The events read so far, by seq, with the queries already made and the gaps that they met."""

    def __init__(self, bus: ftbus.Bus, first_kept: int) -> None:
        self.events: dict[int, Event] = {}
        self.gaps: list[str] = []
        self._bus, self._first_kept = bus, first_kept
        self._asked: set[str] = set()  # filter terms, such as node="n1"

    def log(self) -> list[Event]:
        return [self.events[seq] for seq in sorted(self.events)]

    async def read_event(self, subject: Subject, head: int) -> None:
        """Read the one event that the subject names. An open condition outlives retention."""
        wanted = str(subject.event)
        if not (wanted.isascii() and wanted.isdigit() and len(wanted) < 19):
            await self._read(f"id={quote(wanted)}", only_first=True)
        elif self._first_kept <= int(wanted) <= head:
            await self._read("", int(wanted), only_first=True)
        self.events = {seq: each for seq, each in self.events.items() if subject.concerns(each)}
        if not self.events and self._first_kept > 1:
            self.events = {
                each.seq: each for each in await self._open_conditions("") if subject.concerns(each)
            }

    async def read_index(self, term: str) -> None:
        """Read the built-in events of one node or job, or the events of some names."""
        self._asked.add(term)
        await self._read(filter := term if term.startswith("name=") else f"{term},{_BUILT_IN}")
        if self._first_kept > 1:
            self.events |= {each.seq: each for each in await self._open_conditions(filter)}

    async def read_related(self, incident: Incident) -> bool:
        """Read more of what the incident touches, and return False once there is no more."""
        terms = [term for term in _index_terms(incident, self.log()) if term not in self._asked]
        scans = [] if terms else _scans(incident, self.log(), self._asked)
        if len(self._asked) >= _MOST_READS and (terms or scans):
            self.gaps.append(f"only {_MOST_READS} of the incident's nodes and jobs were read")
            return False
        for term in terms[: _MOST_READS - len(self._asked)]:
            await self.read_index(term)
        for key, ids, start in scans:
            self._asked |= {f"{key}={each}" for each in ids}
            await self._read(f"{key}={'|'.join(map(quote, ids))}", start)
        return bool(terms or scans)

    async def read_shared_pages(self, incident: Incident) -> None:
        """Read the pages for many nodes that may cover the incident.

        No index leads to them, so it scans the log, but only from just before the incident until
        the first page after it.
        """
        if not (troubles := [each for each in incident.events if each.node and each.key]):
            return
        since = max(0.0, min(map(onset_of_trouble, troubles)) - COVERS_S)
        still_open = await self._open_conditions(_PAGES) if self._first_kept > 1 else []
        self.events |= {each.seq: each for each in filter(is_about_shared_page, still_open)}
        start, ids = datetime.fromtimestamp(since, UTC), {each.id for each in incident.events}
        last = math.inf if incident.open else incident.events[-1].seq
        async with self._bus.subscribe(_PAGES, start=start, follow=False) as events:
            async for event in over_gaps(events):
                if event.seq > last:
                    break
                if is_about_shared_page(event):
                    self.events[event.seq] = event
                    if event.cause in ids:  # so the incident lasts until this page is closed
                        last = math.inf

    async def _read(self, filter: str, start: int | None = None, only_first: bool = False) -> None:
        async with self._bus.subscribe(filter, start=start or "first", follow=False) as events:
            while True:
                try:
                    async for event in events:
                        self.events[event.seq] = event
                        if only_first:
                            break
                    return
                except ftbus.EventsMissed as gap:
                    self.gaps.append(str(gap))

    async def _open_conditions(self, filter: str) -> list[Event]:
        """Return the open conditions, which retention keeps when it removes their events."""
        async with self._bus.watch(filter) as watch:
            await watch.changes()
            return list(watch.open.values())


def _index_terms(incident: Incident, log: list[Event]) -> list[str]:
    """Return a filter term for each job and node that the incident touches.

    The nodes of ranks are left out, because their job's index has what they said.
    """
    nodes: list[str | None] = []
    for event in incident.events:
        if event.job is None or event.space in _SOURCE_SPACES:
            nodes.append(event.node)
        if isinstance(payload := payload_of(event), scheduling.Move | catalog.bus.Pause):
            nodes += payload.nodes
    jobs = [event.job for event in incident.events]
    # An evacuation names no node, so it is found through the jobs that were there.
    began, ended = (incident.events[at].stored.timestamp() for at in (0, -1))
    for event, (start, end) in open_periods(log, ended):
        if kind_of(event) in STARTS and event.node in nodes and start <= ended and end >= began:
            jobs.append(event.job)
    terms = [f"job={quote(job)}" for job in jobs if job]
    if any(each.shared_cause for each in faults_in(incident.events)):  # an outage has no node
        terms.append(f"name={outages.OUTAGE_DETECTED.name}|{outages.OUTAGE_ENDED.name}")
    return list(dict.fromkeys(terms + [f"node={quote(node)}" for node in nodes if node]))


def _scans(
    incident: Incident, log: list[Event], asked: set[str]
) -> list[tuple[str, list[str], int | None]]:
    """Return the scans for what no index finds, each as a filter key, its values and a start.

    They look for missing causes, and for answers to a site's own events or to those with no node
    and no job.
    """
    causes = [each for each in missing_causes(incident, log) if f"id={each}" not in asked]
    unplaced = [
        each
        for each in incident.events
        if not (kind_of(each) and (each.node or each.job)) and f"cause={each.id}" not in asked
    ][:_IDS_PER_SCAN]
    scans: list[tuple[str, list[str], int | None]] = []
    if causes:
        scans.append(("id", causes[:_IDS_PER_SCAN], None))
    if unplaced:
        scans.append(("cause", [each.id for each in unplaced], unplaced[0].seq))
    return scans
