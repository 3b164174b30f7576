"""Publishes the faults that the host's sources have found, and those sources' own failures."""

import hashlib
import logging
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ftbus.cli.text import escape_controls
from ftbus.events.catalog import Note, node
from ftbus.events.catalog.node import Impact, NodeFault
from ftbus.events.event import Draft, Event, Role
from ftbus_agents.host.engine import FaultChange, FaultKey
from ftbus_agents.host.pacing import FaultPacer
from ftbus_agents.node.conditions import OwnConditions, condition_name
from ftbus_agents.node.sources.reporter import FaultReporter, Finding

log = logging.getLogger(__name__)

_FAILURE = "source/"
_NEW_REASON_S = 300.0  # a failing source's reason is brought up to date at most this often
_LONGEST_REASON = 1000
_LONGEST_NAME = 150  # a condition must have room for the longest names of a job and its attempt


@dataclass(eq=False)
class NodeFaultPublisher:
    """Holds what has been published, and why each fault that is about to close has ended."""

    reporter: FaultReporter
    conditions: OwnConditions

    def __post_init__(self) -> None:
        faults = list(own_faults(self.conditions.held.values()).values())
        self._pacer = FaultPacer(faults, time.monotonic())
        self._reasons: dict[FaultKey, str] = {}
        self.has_deferred = False  # `publish` must be called again, even if nothing changes
        for fault in faults:
            self.reporter.adopt(_finding(fault))

    def publish(self, faults: Mapping[FaultKey, NodeFault], changes: Iterable[FaultChange]) -> bool:
        """Bring the bus up to date with the open faults. Return whether anything was published."""
        for change in changes:
            key = change.fault.code, change.fault.component
            if change.closed_because and key in self._pacer.published:
                self._reasons[key] = change.closed_because
        paced = self._pacer.plan(faults, time.monotonic())
        self.has_deferred = paced.deferred
        # New faults come first, so that the node never looks healthy between two of them.
        for fault in paced.reported:
            self.reporter.report(_finding(fault))
            log.info(
                "%s on %s: %s: %s", fault.code, fault.component, fault.impact, fault.description
            )
        for fault in paced.closed:
            key = fault.code, fault.component
            reason = self._reasons.pop(key, "it has ended")
            reason = "its source has too many worse faults" if key in faults else reason
            self.reporter.clear(_name(fault), node.NODE_RECOVERED, _recovery(fault, reason))
            log.info("%s on %s is closed: %s", fault.code, fault.component, reason)
        return bool(paced.reported or paced.closed)

    def say_failed(self, source: str, reason: str) -> None:
        payload = node.SourceFailure(
            source=source, reason=escape_controls(reason[:_LONGEST_REASON])
        )
        draft = node.SOURCE_FAILED.draft(payload, condition=_FAILURE + source)
        old = self._failures().get(source)
        is_stale = old and abs(time.time() - old.time.timestamp()) > _NEW_REASON_S
        if old is None or (is_stale and old.payload != draft.payload):
            log.warning("the source %s cannot read: %s", source, payload.reason)
            self.conditions.publish(draft)

    def say_restored(self, still_failing: Collection[str]) -> None:
        for source, event in self._failures().items():
            if source not in still_failing:
                log.info("the source %s no longer fails", source)
                self.conditions.publish(node.SOURCE_RESTORED.closing(event, Note()))

    def _failures(self) -> dict[str, Event]:
        held = self.conditions.of(node.SOURCE_FAILED)
        return {str(event.condition).removeprefix(_FAILURE): event for event in held}

    def close_stray(self, event: Event) -> Draft | None:
        if event.role == Role.AGENT and node.SOURCE_FAILED.matches(event):
            return node.SOURCE_RESTORED.closing(event, Note())
        for key, fault in own_faults([event]).items():
            if key not in self._pacer.published:
                reason = "its agent no longer finds it"
                return node.NODE_RECOVERED.closing(event, _recovery(fault, reason))
        return None


def own_faults(events: Iterable[Event]) -> dict[FaultKey, NodeFault]:
    """Return the faults that an agent's events report, each once, whatever jobs they name."""
    faults = (node.NODE_FAULT.read(event) for event in events if event.role == Role.AGENT)
    return {
        (fault.code, fault.component): fault.model_copy(update={"inferred": None})
        for fault in faults
        if fault
    }


def _name(fault: NodeFault) -> str:
    name = condition_name("node", fault.code, fault.component)
    if len(name) > _LONGEST_NAME:
        return f"node/{hashlib.sha256(name.encode()).hexdigest()}"
    return name


def _finding(fault: NodeFault) -> Finding:
    """Only an impact that makes jobs leave hits any: those of its chip, or else all on the node."""
    devices = None if fault.device is None else [fault.device]
    draft = node.NODE_FAULT.draft(fault, severity=fault.impact.severity)
    hit = devices if fault.impact >= Impact.DRAIN else []
    return Finding(_name(fault), draft, hit, node.NODE_FAULT_SUPERSEDED)


def _recovery(fault: NodeFault, reason: str) -> node.NodeRecovery:
    return node.NodeRecovery(
        source=fault.source, component=fault.component, code=fault.code, reason=reason
    )
