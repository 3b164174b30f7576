"""Turns the findings of every source into conditions that name the jobs and ranks that they hit.

A source says only what is wrong, and with which chips. A finding has one condition for each job
attempt on those chips, or a single one that names no job if the chips are idle:

    fault/3/80E18005              no job is hit
    fault/3/80E18005/llama/2      attempt 2 of the job llama is hit
    fault/3/80E18005/llama//ann   a process of ann's is hit, and its environment says llama

The last kind has `inferred` in its payload, and nothing in ftbus acts on its job's name. Apart
from standing in for the first kind, it leaves the others exactly as they would be without it.

The reporter keeps these up to date as jobs come and go. When a condition ends while its finding
goes on under another, it is closed as *superseded*, so that nobody takes the fault for mended.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Protocol, TypeVar

from ftbus.events.catalog import Kind, Note, Payload
from ftbus.events.event import Draft, Event, Role
from ftbus.health import INFERRED, is_inferred
from ftbus.launches import LAUNCHES, launches_of, with_launches
from ftbus_agents.fleet.names import FINDINGS
from ftbus_agents.node.bindings import Bindings, BoundAttempt
from ftbus_agents.node.conditions import OwnConditions, condition_name

P = TypeVar("P", bound=Payload)


class FaultSource(Protocol):
    """Watches some part of the node, and tells a `FaultReporter` what it finds."""

    async def run(self) -> None:
        """Keep watching until cancelled."""

    def close_stray(self, event: Event) -> Draft | None:
        """Return the event that closes `event`, if this source published it and its cause is gone.

        It is asked about each open condition of the node that the agent does not hold, such as
        those from before a restart. It must return None until it has looked at the hardware.
        """


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that a source has found wrong."""

    name: str  # unique among all sources on the node, and the same for as long as it lasts
    draft: Draft  # its event, without a job or condition; `time` is when it was seen, if known
    devices: Collection[int] | None  # the chips whose jobs it hits; None: all jobs on the node
    superseded: Kind[Note]  # closes one of its conditions while the finding lasts

    def condition(self, job: str | None = None, attempt: str | None = None) -> str:
        """Return the name of its condition for that attempt, or for no job."""
        idle = FINDINGS.name(self.name)
        return idle if job is None else condition_name(idle, job, attempt or "")

    def is_reported_by(self, event: Event) -> bool:
        ours = event.role == Role.AGENT and event.name == self.draft.name
        if is_inferred(event):  # the broker may have taken its job's name away
            return ours and str(event.condition).rsplit("/", 3)[0] == self.condition()
        return ours and event.condition == self.condition(event.job, event.attempt)


@dataclass(slots=True)
class _OpenFinding:
    """A finding as it was last reported, and the conditions that are open for it."""

    finding: Finding
    events: dict[str | None, Event] = field(default_factory=dict)  # by condition
    # Conditions whose job has left the chip. If that job comes back, it must be told again.
    vacated: set[str | None] = field(default_factory=set)


@dataclass(eq=False)
class FaultReporter:
    """Holds the open findings of all sources, by name, and publishes their conditions."""

    bindings: Bindings
    conditions: OwnConditions
    # Gets each event that hits a bound job before it is on any disk, so local ranks hear at once.
    on_hit: Callable[[Event], None]
    _open: dict[str, _OpenFinding] = field(default_factory=dict, init=False)

    def report(self, finding: Finding) -> None:
        """Open a finding, or update the one of the same name. A mere repeat publishes nothing."""
        opened = self._open.setdefault(finding.name, _OpenFinding(finding))
        opened.finding = finding
        # A new finding dates from when it was seen. News of an old one dates from now.
        self._publish(opened, None if opened.events else finding.draft.time)

    def clear(self, name: str, kind: Kind[P], payload: P) -> None:
        """End a finding, if it is open, and close each of its conditions with such an event."""
        if opened := self._open.pop(name, None):
            closings = [_closing(kind, event, payload) for event in opened.events.values()]
            self.conditions.publish_batch(closings)

    def adopt(self, finding: Finding) -> None:
        """Take over a finding that a source's constructor recalls from before a restart."""
        events = filter(finding.is_reported_by, self.conditions.held.values())
        self._open[finding.name] = _OpenFinding(finding, {each.condition: each for each in events})

    def forget_unadopted(self) -> None:
        """Make strays of the last run's other findings, which their sources can then close."""
        adopted = {condition for opened in self._open.values() for condition in opened.events}
        for event in list(self.conditions.held.values()):
            if FINDINGS.has(event) and event.condition not in adopted:
                self.conditions.forget(event)

    def bindings_changed(self) -> None:
        for opened in self._open.values():
            self._publish(opened, None)

    def hitting(self, job: str) -> list[Event]:
        """Return the open conditions that name an attempt of the job which is still on their chip.

        The condition of a run that has left stays open, and the next run may bear the same name.
        """
        return [
            event
            for opened in self._open.values()
            for hit in self._hit_by(opened.finding)
            for event in opened.events.values()
            if job == hit.job == event.job and hit.attempt == event.attempt
            if not (hit.inferred or is_inferred(event))
        ]

    def restate(self, lost: Event) -> bool:
        """Publish again what the bus has lost. Return False if `lost` reports no finding.

        It names those who are on the chip now: naming a job that has left could end its next run.
        """
        if opened := self._reported_by(lost):
            self._publish(opened, lost.time if lost.job is None else None, force=True)
        return opened is not None

    def close_stray(self, event: Event) -> Draft | None:
        """Supersede a stray whose finding is open under other conditions."""
        opened = self._reported_by(event)
        return _closing(opened.finding.superseded, event, Note()) if opened else None

    def _hit_by(self, finding: Finding) -> list[BoundAttempt]:
        if finding.devices is None:
            return self.bindings.on_node()
        return self.bindings.on(*finding.devices) if finding.devices else []

    def _reported_by(self, event: Event) -> _OpenFinding | None:
        return next((o for o in self._open.values() if o.finding.is_reported_by(event)), None)

    def _publish(self, opened: _OpenFinding, time: datetime | None, *, force: bool = False) -> None:
        """Publish what has changed of a finding's conditions, or with `force` all of them."""
        finding, events = opened.finding, opened.events
        idle = replace(finding.draft, condition=finding.condition(), time=time)
        hits = self._hit_by(finding)
        drafts = [_naming(_with_last_launches(hit, opened), finding, idle) for hit in hits]
        # The condition of an attempt that has ended carries the fault on, until there is news.
        carried = set()
        if not force and all(hit.inferred for hit in hits):
            if not hits and any(_restates(each, idle) for each in events.values()):
                opened.vacated |= events.keys() - {idle.condition}
                return
            bound = (each for each in events.values() if each.job and not is_inferred(each))
            carried = {each.condition for each in bound if _restates(each, idle)}
        wanted = {draft.condition: draft for draft in drafts or [idle]}
        for condition, draft in wanted.items():
            if force or condition in opened.vacated or _differs(events.get(condition), draft):
                event = events[condition] = self.conditions.publish(draft)
                if event.job is not None and not is_inferred(event):
                    self.on_hit(event)
        ended = [events.pop(each) for each in events.keys() - wanted.keys() - carried]
        self.conditions.publish_batch(_closing(finding.superseded, each, Note()) for each in ended)
        opened.vacated = carried


def _with_last_launches(hit: BoundAttempt, opened: _OpenFinding) -> BoundAttempt:
    """Keep naming the launches whose ranks have left, while a scheduler has their attempt here.

    An event that named none would concern all jobs of that name, such as a whole MindIE service.
    """
    last = opened.events.get(opened.finding.condition(hit.job, hit.attempt))
    return hit if hit.launches or not last else replace(hit, launches=tuple(launches_of(last)))


def _naming(hit: BoundAttempt, finding: Finding, draft: Draft) -> Draft:
    """Return the finding's event for one attempt that it hits."""
    named = replace(draft, job=hit.job, attempt=hit.attempt, ranks=hit.ranks, owner=hit.owner)
    if not hit.inferred:
        payload = with_launches(draft.payload, hit.launches)
        return replace(named, condition=finding.condition(hit.job, hit.attempt), payload=payload)
    condition = condition_name(finding.condition(hit.job), hit.owner or "")
    return _marked_inferred(replace(named, condition=condition))


def _closing(kind: Kind[P], event: Event, payload: P) -> Draft:
    draft = kind.closing(event, payload)
    return _marked_inferred(draft) if is_inferred(event) else draft


def _marked_inferred(draft: Draft) -> Draft:
    return replace(draft, payload={**(draft.payload or {}), INFERRED: True})


def _restates(event: Event, draft: Draft) -> bool:
    """Whether the two say the same of the finding, whomever they name."""
    said = {name: each for name, each in event.payload.items() if name not in (INFERRED, LAUNCHES)}
    return said == draft.payload


def _differs(old: Event | None, new: Draft) -> bool:
    return not old or (old.payload, old.ranks, old.owner) != (new.payload, new.ranks, new.owner)
