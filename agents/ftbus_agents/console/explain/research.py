"""Reads from the bus what one incident needs, by the store's node and job indexes."""

import ftbus
from ftbus import Event, InvalidInput, catalog, quote
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.explain.cost import periods
from ftbus_agents.console.explain.explanation import (
    Explanation,
    Subject,
    explain,
    incidents_of,
    missing_causes,
)
from ftbus_agents.console.explain.incidents import STARTS, Incident, name_of
from ftbus_agents.console.phrases import payload_of

_CHATTER = ("LOG_", "JOB_HEARTBEAT", "STEP_", "ROLL_ANSWERED", "EVACUATION_", "QUEUES_")
# The broker drops the rest by a column, so a job's own flood of events is never decoded.
_BUILT_IN = "name=" + "|".join(name for name in catalog.KINDS if not name.startswith(_CHATTER))
_MOST_READS = 64
_IDS_PER_SCAN = 6  # of up to 255 characters, in a filter of 2,048


async def research(bus: ftbus.Bus, subject: Subject) -> Explanation | None:
    """None if the subject has had no incident. Raises InvalidInput if the log lacks it."""
    broker = await ask_broker(bus)
    reader = _Reader(bus, broker.first)
    if subject.event is not None:
        await reader.read_event(subject, broker.head)
    elif subject.job is not None:
        await reader.read_index(f"job={quote(subject.job)}")
    else:
        await reader.read_index(f"node={quote(subject.node or '')}")
    if not reader.events:
        raise InvalidInput(" ".join(filter(None, [_unknown(subject), broker.blind_spot])))
    while (found := incidents_of(subject, reader.log())) and await reader.widen(found[0]):
        pass
    if found and found[0].first.seq < broker.first:
        reader.gaps.append(f"events before {broker.first} are gone, but for open conditions")
    gaps = [*reader.gaps, *filter(None, [broker.blind_spot])]
    return explain(subject, reader.log(), bus.now(), list(dict.fromkeys(gaps)))


def _unknown(subject: Subject) -> str:
    if subject.event is not None:
        return f"the log has no event {subject.event!r}; see `ftbus monitor --no-follow`."
    if subject.job is not None:
        return f"the log has nothing on a job named {subject.job!r}; see `ftbus status --all`."
    return f"the log has nothing on a node named {subject.node!r}; see `ftbus node list`."


class _Reader:
    def __init__(self, bus: ftbus.Bus, first_kept: int) -> None:
        self.events: dict[int, Event] = {}
        self.gaps: list[str] = []
        self._bus, self._first_kept = bus, first_kept
        self._asked: set[str] = set()

    def log(self) -> list[Event]:
        return [self.events[seq] for seq in sorted(self.events)]

    async def read_event(self, subject: Subject, head: int) -> None:
        wanted = str(subject.event)
        if not (wanted.isascii() and wanted.isdigit() and len(wanted) < 19):
            await self._read(f"id={quote(wanted)}", only_first=True)
        elif self._first_kept <= int(wanted) <= head:
            await self._read("", int(wanted), only_first=True)
        self.events = {seq: each for seq, each in self.events.items() if subject.concerns(each)}
        if not self.events and self._first_kept > 1:
            self.events = {
                each.seq: each for each in await self._open("") if subject.concerns(each)
            }

    async def read_index(self, term: str) -> None:
        self._asked.add(term)
        await self._read(f"{term},{_BUILT_IN}")
        if self._first_kept > 1:
            self.events |= {each.seq: each for each in await self._open(f"{term},{_BUILT_IN}")}

    async def widen(self, incident: Incident) -> bool:
        """Read more of what it touches. False once there is no more."""
        terms = [term for term in _index_terms(incident, self.log()) if term not in self._asked]
        scans = [] if terms else _scans(incident, self.log(), self._asked)
        if len(self._asked) >= _MOST_READS and (terms or scans):
            self.gaps.append(f"it is too wide: only {_MOST_READS} nodes and jobs were read")
            return False
        for term in terms[: _MOST_READS - len(self._asked)]:
            await self.read_index(term)
        for key, ids, start in scans:
            self._asked |= {f"{key}={each}" for each in ids}
            await self._read(f"{key}={'|'.join(map(quote, ids))}", start)
        return bool(terms or scans)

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

    async def _open(self, filter: str) -> list[Event]:
        async with self._bus.watch(filter) as watch:
            await watch.changes()
            return list(watch.open.values())


def _index_terms(incident: Incident, log: list[Event]) -> list[str]:
    """Not the node of every rank: its job's index has what the ranks said."""
    nodes: list[str | None] = []
    for event in incident.events:
        if event.job is None or event.space == catalog.npu.NPU_FAULT.space:
            nodes.append(event.node)
        if isinstance(payload := payload_of(event), catalog.scheduling.Move | catalog.bus.Pause):
            nodes += payload.nodes
    jobs = [event.job for event in incident.events]
    # An evacuation names no node, so it is found through the jobs that were there.
    began, ended = (incident.events[at].stored.timestamp() for at in (0, -1))
    for event, (start, end) in periods(log, ended):
        if name_of(event) in STARTS and event.node in nodes and start <= ended and end >= began:
            jobs.append(event.job)
    terms = [f"job={quote(job)}" for job in jobs if job]
    return list(dict.fromkeys(terms + [f"node={quote(node)}" for node in nodes if node]))


def _scans(
    incident: Incident, log: list[Event], asked: set[str]
) -> list[tuple[str, list[str], int | None]]:
    """What no index finds: a cause elsewhere, and answers to events of no node and no job."""
    causes = [each for each in missing_causes(incident, log) if f"id={each}" not in asked]
    unplaced = [
        each
        for each in incident.events
        if not (name_of(each) and (each.node or each.job)) and f"cause={each.id}" not in asked
    ][:_IDS_PER_SCAN]
    scans: list[tuple[str, list[str], int | None]] = []
    if causes:
        scans.append(("id", causes[:_IDS_PER_SCAN], None))
    if unplaced:
        scans.append(("cause", [each.id for each in unplaced], unplaced[0].seq))
    return scans
