"""Builds the report on one incident: its faults, timeline, cost and advice. No I/O."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ftbus import Event, Severity
from ftbus.cli.text import span
from ftbus.events.catalog import node, npu, outages, ranks, resets, scheduling
from ftbus.events.kinds import kind_of
from ftbus.health import Problem
from ftbus.incidents.cost import Cost, cost_of, jobs_not_seen_again, open_periods
from ftbus.incidents.grouping import (
    BOOKKEEPING,
    STARTS,
    Incident,
    devices_of,
    faults_in,
    find_incidents,
    is_trouble,
)
from ftbus.incidents.shared_pages import covering_pages, is_about_shared_page
from ftbus_agents.console.explain.advice import Undo, undo_commands, why_not
from ftbus_agents.console.explain.recoveries import RecoveryStory, recoveries_of
from ftbus_agents.console.phrases import began_at, describe
from ftbus_agents.fleet import names
from ftbus_agents.fleet.closing import advice_for, how_it_closes
from ftbus_agents.fleet.state import Fleet

_REPEATED = (
    npu.NPU_RECOVERED,
    node.NODE_RECOVERED,
    outages.OUTAGE_DETECTED,
    scheduling.JOB_WAITING,
)
_MOST_OTHERS = 5
_LATE_S = 10.0  # a problem that reached the log later than this after its start gets a note


@dataclass(frozen=True, slots=True)
class Subject:
    """What the user asks about: an event, a job, a node, or one chip of a node."""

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
class TimelineEntry:
    """One line of the timeline. It stands for an event, or for several that say the same."""

    seq: int
    id: str
    after_s: float  # since the incident's first event
    took_s: float | None  # since the event that it answers
    name: str
    severity: Severity
    node: str | None
    job: str | None
    ranks: tuple[int, ...]
    by: str  # who published it
    text: str
    count: int = 1  # how many similar events it stands for


@dataclass(frozen=True, slots=True)
class GradedFault:
    """A fault of the incident, with the level that the policy gave it and the job that it hit."""

    node: str | None
    device: int | None  # None: the whole node
    code: str
    level: str
    rule: str  # why it has that level
    job: str | None
    attempt: str | None
    ranks: tuple[int, ...]
    # These three are empty for a chip's code. For any other fault, `level` is its impact.
    component: str
    advice: str
    closes: str  # how, in words


@dataclass(frozen=True, slots=True)
class HungRanks:
    """Ranks that were at one place in their program when their job hung."""

    job: str | None
    ranks: tuple[int, ...]  # it may be only the lowest of them
    count: int
    blamed: bool  # the hang is traced to these ranks
    stack: tuple[str, ...]  # innermost frame first


@dataclass(frozen=True, slots=True)
class IncidentHeading:
    """An incident in one line. `--event SEQ` gives its whole report."""

    seq: int
    began: float
    open: bool
    title: str


@dataclass(frozen=True, slots=True)
class IncidentReport:
    """Everything that `ftbus explain` says. Its fields are the keys of the `--json` output."""

    incident: IncidentHeading
    duration_s: float
    faults: list[GradedFault]
    timeline: list[TimelineEntry]
    chip_hours: Cost
    why_not: list[str]  # why automation has not acted, or has not done more
    undo: list[Undo]
    gaps: list[str]  # what the report may lack, and why
    others: list[IncidentHeading]  # the subject's other incidents, the latest first
    stacks: list[HungRanks]  # of the incident's last hang
    note: str  # why this incident is shown, if it is over or began on another node
    recoveries: list[RecoveryStory]


def incidents_of(subject: Subject, log: Iterable[Event]) -> list[Incident]:
    """Return the subject's incidents, with the one to explain first.

    That is a serious incident that is still open, or else the latest.
    """

    def is_wanted(incident: Incident) -> bool:
        if subject.event is not None:
            return any(map(subject.concerns, incident.events))
        troubles = [] if incident.is_a_kill else filter(is_trouble, incident.events)
        return any(map(subject.concerns, troubles))

    def urgency(incident: Incident) -> tuple[bool, bool, int]:
        pressing = any(each.severity >= Severity.ERROR for each in incident.open)
        return pressing, bool(incident.open) or incident.severity > "info", incident.first.seq

    return sorted(filter(is_wanted, find_incidents(log)), key=urgency, reverse=True)


def explain(
    subject: Subject, log: Sequence[Event], now: float, gaps: Sequence[str] = ()
) -> IncidentReport | None:
    """Report on the subject's most urgent incident, or return None if it has had none.

    `log` is in order. `gaps` says what could not be read of it.
    """
    if not (found := incidents_of(subject, log)):
        return None
    incident, *others = found
    nodes = {event.node for event in incident.events}
    fleet = Fleet(event for event in log if event.node in nodes)
    began, ended = incident.first.stored.timestamp(), incident.last_step_at
    latest_first = sorted(others, key=lambda each: -each.first.seq)
    pages = covering_pages(incident, open_periods(filter(is_about_shared_page, log), now), now)
    paged = [f"one page stands for many nodes (event {e.seq}): {describe(e)}" for e in pages]
    steps = {e.seq: e for e in incident.events + pages if e.seq >= incident.first.seq}
    return IncidentReport(
        _heading(incident),
        (now if incident.open else ended) - began,
        list(dict.fromkeys(map(_graded, faults_in(incident.events)))),
        _timeline(Incident([steps[seq] for seq in sorted(steps)]), subject),
        cost_of(incident, log, now),
        why_not(incident, fleet) + paged,
        undo_commands(incident, fleet),
        [*gaps, *_gaps_in(incident, log)],
        [_heading(each) for each in latest_first[:_MOST_OTHERS]],
        _stacks(incident),
        _note(incident, subject, now - ended),
        recoveries_of(incident, log, now),
    )


def _stacks(incident: Incident) -> list[HungRanks]:
    for event in reversed(incident.events):
        if (hang := ranks.RANKS_HUNG.read(event)) and hang.stacks:
            blamed = set(event.ranks)
            return [
                HungRanks(event.job, each.ranks, each.count, set(each.ranks) <= blamed, each.stack)
                for each in hang.stacks
            ]
    return []


def _note(incident: Incident, subject: Subject, since_end_s: float) -> str:
    """Keep the reader from taking an old incident, or another node's, for what is wrong now."""
    said = []
    if subject.event is None and not incident.open:
        name = subject.job or subject.node
        said.append(f"{name} has no open incident. This one ended {span(since_end_s)} ago.")
    origin = next(filter(is_trouble, incident.events), incident.first)
    if subject.node and origin.node and origin.node.lower() != subject.node.lower():
        here = [each for each in incident.events if subject.concerns(each)]
        jobs = ", ".join(sorted({each.job for each in here if each.job}))
        through = f" only through job {jobs}" if jobs and not faults_in(here) else " later"
        said.append(f"It began on {origin.node}, and reached {subject.node}{through}.")
    return " ".join(said)


def _heading(incident: Incident) -> IncidentHeading:
    event = next(filter(is_trouble, incident.events), incident.first)
    said = [event.name, event.node or event.job, describe(event)]
    began = incident.first.stored.timestamp()
    return IncidentHeading(event.seq, began, bool(incident.open), " ".join(filter(None, said)))


def _graded(problem: Problem) -> GradedFault:
    event, rule = problem.event, problem.fault.rule if problem.fault else ""
    grade = (problem.code, problem.level or problem.impact, rule)
    hit = (event.job, event.attempt, event.ranks)
    of_node = (problem.component, advice_for(problem), how_it_closes(problem))
    return GradedFault(event.node, problem.device, *grade, *hit, *of_node)


def _timeline(incident: Incident, subject: Subject) -> list[TimelineEntry]:
    by_id = {event.id: event for event in incident.events}
    entries: dict[Hashable, TimelineEntry] = {}
    starts: dict[str | None, Event] = {}  # by job
    for event in incident.events:
        if kind_of(event) in STARTS:
            starts[event.job] = event
        asked_for = subject.event is not None and subject.concerns(event)
        if not (asked_for or event is incident.first or _is_worth_showing(event)):
            continue
        cause = by_id.get(event.cause or "")
        if ranks.FTB_MPI_PROCS_RESTARTED.matches(event):  # a rank cannot know why it was started
            cause = cause or starts.get(event.job)
        entry = _entry(event, cause, incident.first)
        key = _merge_key(event, entry)
        if similar := entries.get(key):
            entry = replace(
                similar,
                node=similar.node if similar.node == entry.node else None,
                ranks=tuple(sorted({*similar.ranks, *entry.ranks})),
                count=similar.count + 1,
            )
        entries[key] = entry
    return list(entries.values())


def _is_worth_showing(event: Event) -> bool:
    """Whether the event tells a person something, and is not just a controller's tidying up."""
    if resets.RESET_CLOSED.matches(event):
        shown = (names.RESET_REQUESTS, names.RESET_PLANS, names.REPAIR_REQUEST, names.REPAIR_PLAN)
        return any(each.has(event) for each in shown)
    ends_drain = event.closes and names.DRAINED_GROUPS.has(event)
    return kind_of(event) not in BOOKKEEPING and not ends_drain


def _merge_key(event: Event, entry: TimelineEntry) -> Hashable:
    """Return a key that is equal for events that share one line of the timeline.

    Thousands of ranks say the same thing, and so does a fault code that repeats.
    """
    if event.space == ranks.RANK_BOUND.space:
        return entry.name, event.job, event.attempt, repr(event.payload.get("generation"))
    if faults_in([event]) or kind_of(event) in _REPEATED:
        return entry.name, entry.node, entry.job, entry.text
    return event.seq


def _entry(event: Event, cause: Event | None, first: Event) -> TimelineEntry:
    text = describe(event)
    if scheduling.NODE_RELEASED.matches(event) and cause:
        text = "; ".join(filter(None, [f'ends "{describe(cause)}"', text]))
    elif kind_of(event) in STARTS and not text:
        text = "the job runs again"
    is_person = event.role in ("operator", "local", "publisher")
    return TimelineEntry(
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
    """Return the ids of causes that `log` lacks, each with the first event that names it."""
    known = {event.id for event in log}
    links = ((each.cause, each) for each in reversed(incident.events))
    return {cause: event for cause, event in links if cause and cause not in known}


def _gaps_in(incident: Incident, log: Iterable[Event]) -> Iterator[str]:
    """Say which parts of the incident the log does not show."""
    # The fault may have waited in a spool, or its first report may have left the log.
    if (late_s := incident.first.stored.timestamp() - began_at(incident.first)) >= _LATE_S:
        yield f"by its node's clock the fault began {span(late_s)} earlier, which is not counted"
    for cause, event in missing_causes(incident, log).items():
        yield f"{event.name} (event {event.seq}) answers {cause}, which was not found in the log"
    for job in jobs_not_seen_again(incident):  # a cluster manager may have it in its queue
        yield f"no next attempt of job {job} has been seen, so its wait for one is not counted"
