"""One incident, as a timeline with its cost and advice. No I/O."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from ftbus import Event, Severity, catalog
from ftbus.cli.text import span
from ftbus_agents.console.explain.advice import Undo, undoing, why_not
from ftbus_agents.console.explain.cost import Cost, cost_of, unended_stops
from ftbus_agents.console.explain.incidents import (
    STARTS,
    Incident,
    devices_of,
    find_incidents,
    is_trouble,
    name_of,
)
from ftbus_agents.console.phrases import payload_of, phrase
from ftbus_agents.fleet.state import Fleet

npu = catalog.npu

_BOOKKEEPING = ("RESET_RECORDED", "SCHEDULING_CLOSED", "NPU_FAULT_SUPERSEDED", "RESET_CLOSED")
_MOST_OTHERS = 5
_LATE_S = 10.0


@dataclass(frozen=True, slots=True)
class Subject:
    """An event, or else the incident that matters most on a node, one of its chips, or a job."""

    node: str | None = None
    device: int | None = None
    job: str | None = None
    event: str | None = None  # a seq or an id

    def concerns(self, event: Event) -> bool:
        if self.event is not None:
            return self.event in (event.id, str(event.seq))
        if self.job is not None:
            return (event.job or "").lower() == self.job.lower()
        if (event.node or "").lower() != (self.node or "").lower():
            return False
        return self.device is None or self.device in (devices_of(event) or [self.device])


@dataclass(frozen=True, slots=True)
class Step:
    seq: int
    id: str
    after_s: float  # since the incident's first event
    took_s: float | None  # since the event that it answers
    name: str
    severity: Severity
    node: str | None
    job: str | None
    ranks: tuple[int, ...]
    by: str
    text: str
    count: int = 1  # like events that it stands for


@dataclass(frozen=True, slots=True)
class Grading:
    node: str | None
    device: int
    code: str
    level: str
    rule: str
    job: str | None
    attempt: str | None
    ranks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Mention:
    seq: int
    began: float
    open: bool
    title: str


@dataclass(frozen=True, slots=True)
class Explanation:
    incident: Mention
    duration_s: float
    faults: list[Grading]
    timeline: list[Step]
    chip_hours: Cost
    why_not: list[str]
    undo: list[Undo]
    gaps: list[str]
    others: list[Mention]  # the subject's other incidents, the latest first


def incidents_of(subject: Subject, log: Iterable[Event]) -> list[Incident]:
    """The one to explain comes first: a serious one that is open, or else the latest."""

    def is_wanted(incident: Incident) -> bool:
        if subject.event is not None:
            return any(map(subject.concerns, incident.events))
        troubles = [] if incident.is_a_kill else filter(is_trouble, incident.events)
        return any(map(subject.concerns, troubles))

    def weight(incident: Incident) -> tuple[bool, bool, int]:
        pressing = any(each.severity >= Severity.ERROR for each in incident.open)
        return pressing, bool(incident.open) or incident.severity > "info", incident.first.seq

    return sorted(filter(is_wanted, find_incidents(log)), key=weight, reverse=True)


def explain(
    subject: Subject, log: Sequence[Event], now: float, gaps: Sequence[str] = ()
) -> Explanation | None:
    """`log` is in order. `gaps` are those that its reader met."""
    if not (found := incidents_of(subject, log)):
        return None
    incident, *others = found
    nodes = {event.node for event in incident.events}
    fleet = Fleet(event for event in log if event.node in nodes)
    began = incident.first.stored.timestamp()
    ended = max(
        (each.stored.timestamp() for each in incident.events if _is_news(each)), default=began
    )
    latest_first = sorted(others, key=lambda each: -each.first.seq)
    return Explanation(
        _mention(incident),
        (now if incident.open else ended) - began,
        _gradings(incident),
        _timeline(incident, subject),
        cost_of(incident, log, now),
        why_not(incident, fleet),
        undoing(incident, fleet),
        [*gaps, *_late_start(incident.first), *_broken_links(incident, log), *_unended(incident)],
        [_mention(each) for each in latest_first[:_MOST_OTHERS]],
    )


def _mention(incident: Incident) -> Mention:
    event = next(filter(is_trouble, incident.events), incident.first)
    said = [event.name, event.node or event.job, phrase(event, payload_of(event))]
    began = incident.first.stored.timestamp()
    return Mention(event.seq, began, bool(incident.open), " ".join(filter(None, said)))


def _gradings(incident: Incident) -> list[Grading]:
    found = (
        Grading(
            each.node, fault.device, fault.code, fault.level, fault.rule,
            each.job, each.attempt, each.ranks,
        )
        for each in incident.events
        if (fault := npu.NPU_FAULT.read(each))
    )  # fmt: skip
    return list(dict.fromkeys(found))


def _timeline(incident: Incident, subject: Subject) -> list[Step]:
    by_id = {event.id: event for event in incident.events}
    steps: dict[Hashable, Step] = {}
    starts: dict[str | None, Event] = {}  # by job
    for event in incident.events:
        if name_of(event) in STARTS:
            starts[event.job] = event
        asked_for = subject.event is not None and subject.concerns(event)
        if not (asked_for or event is incident.first or _is_news(event)):
            continue
        cause = by_id.get(event.cause or "")
        if name_of(event) == "FTB_MPI_PROCS_RESTARTED":  # a rank cannot know why it was started
            cause = cause or starts.get(event.job)
        step = _step(event, cause, incident.first)
        likeness = _likeness(event, step)
        if like := steps.get(likeness):
            step = replace(
                like,
                node=like.node if like.node == step.node else None,
                ranks=tuple(sorted({*like.ranks, *step.ranks})),
                count=like.count + 1,
            )
        steps[likeness] = step
    return list(steps.values())


def _is_news(event: Event) -> bool:
    topic = str(event.condition).partition("/")[0]
    if name_of(event) == "RESET_CLOSED" and topic in ("request", "plan"):
        return True
    return name_of(event) not in _BOOKKEEPING and not (event.closes and topic == "drained")


def _likeness(event: Event, step: Step) -> Hashable:
    """Thousands of ranks say the same, and so does a code that repeats."""
    if event.space == catalog.ranks.RANK_BOUND.space:
        return step.name, event.job, event.attempt
    if name_of(event) in ("NPU_FAULT", "NPU_RECOVERED", "JOB_WAITING"):
        return step.name, step.node, step.job, step.text
    return event.seq


def _step(event: Event, cause: Event | None, first: Event) -> Step:
    text = phrase(event, payload_of(event))
    if name_of(event) == "NODE_RELEASED" and cause:
        text = "; ".join(filter(None, [f'ends "{phrase(cause, payload_of(cause))}"', text]))
    elif name_of(event) in STARTS and not text:
        text = "the job runs again"
    is_person = event.role in ("operator", "local", "publisher")
    return Step(
        event.seq,
        event.id,
        (event.stored - first.stored).total_seconds(),
        (event.stored - cause.stored).total_seconds() if cause else None,
        event.name,
        event.severity,
        event.node,
        event.job,
        event.ranks,
        (f"{event.role} {event.user}" if is_person else event.client) or event.role or "unknown",
        text,
    )


def missing_causes(incident: Incident, log: Iterable[Event]) -> dict[str, Event]:
    known = {event.id for event in log}
    links = ((each.cause, each) for each in reversed(incident.events))
    return {cause: event for cause, event in links if cause and cause not in known}


def _late_start(first: Event) -> list[str]:
    """As when the fault waited in a spool, or its first report is no longer in the log."""
    fault, stored = npu.NPU_FAULT.read(first), first.stored.timestamp()
    if fault is None or (late_s := stored - (fault.first or stored)) < _LATE_S:
        return []
    return [f"by its node's clock the fault began {span(late_s)} earlier, which is not counted"]


def _unended(incident: Incident) -> list[str]:
    """As while a cluster manager has the job in its queue."""
    return [
        f"no next attempt of job {job} has been seen, so its wait for one is not counted"
        for job in unended_stops(incident)
    ]


def _broken_links(incident: Incident, log: Iterable[Event]) -> list[str]:
    return [
        f"{event.name} (event {event.seq}) answers {cause}, which was not found in the log"
        for cause, event in missing_causes(incident, log).items()
    ]
