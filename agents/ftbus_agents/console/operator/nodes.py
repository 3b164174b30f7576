"""Sums a node up for an operator: its state, its chips, its jobs, and what holds it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ftbus import Event
from ftbus.events.catalog import operators, repairs, resets, scheduling
from ftbus.hostlist import ranges
from ftbus_agents.console.phrases import clock_time, silence_text
from ftbus_agents.fleet.availability import Availability, HoldReason, availability_of
from ftbus_agents.fleet.closing import next_steps
from ftbus_agents.fleet.holds import ends_at, hold_id
from ftbus_agents.fleet.names import SILENCES
from ftbus_agents.fleet.repairs import progress_of, reboot_under_way
from ftbus_agents.fleet.repeats import describe_flag, flag_of
from ftbus_agents.fleet.silences import OpenSilence, silence_over
from ftbus_agents.fleet.state import AnyCondition, NodeState

CHIP_STATES = ("free", "used", "faulty", "held")


@dataclass(frozen=True, slots=True)
class ListedHold:
    """A `HoldReason` as `node list` and `top` word it. It is part of their JSON."""

    kind: str
    reason: str
    devices: tuple[int, ...] | None = None  # None: the whole node
    by: str | None = None
    id: str | None = None  # for `node release --hold`, or of a silence
    until: float | None = None
    silenced: bool = False  # it follows from a fault that is silenced


@dataclass(frozen=True, slots=True)
class NodeSummary:
    """One row of `node list`."""

    node: str
    state: str
    chips: dict[str, int]  # each chip counts once, under one of CHIP_STATES
    jobs: list[str]
    labels: dict[str, str]
    holds: list[ListedHold]
    silences: list[ListedHold]
    policy: str | None  # its hash; these two are None for an agent of version 0.1.0
    version: str | None
    flagged: str | None  # why, if the node keeps failing


class NodeTally(NamedTuple):
    """What a node adds to the fleet's totals."""

    state: str
    chips: tuple[int, ...]  # how many are in each of CHIP_STATES
    jobs: tuple[str, ...]


def tally(node: NodeState) -> NodeTally:
    is_untroubled = node.is_untroubled
    if is_untroubled and len(node.conditions) == 1:
        return ready_tally(len(node.devices))
    users = list(node.chip_users())
    used = {device for devices, _, _ in users for device in devices}
    jobs = tuple(sorted({job for _, job, _ in users if job}))
    if is_untroubled:
        in_use = sum(map(used.__contains__, node.devices))
        return ready_tally(len(node.devices), in_use, jobs)
    availability = availability_of(node).as_enforced()
    problems = (hold.problem for hold in availability.found if hold.kind != "probe")
    faulty = {each.device for each in problems if each}
    held = {
        device
        for hold in availability.holds
        for device in (node.devices if hold.devices is None else hold.devices)
    }
    states = [
        "faulty" if at in faulty else "used" if at in used else "held" if at in held else "free"
        for at in node.devices
    ]
    return NodeTally(_node_state(node, availability), tuple(map(states.count, CHIP_STATES)), jobs)


@functools.lru_cache(maxsize=1024)  # most nodes are like many others
def ready_tally(chips: int, in_use: int = 0, jobs: tuple[str, ...] = ()) -> NodeTally:
    return NodeTally("ready", (chips - in_use, in_use, 0, 0), jobs)


def summarize(node: NodeState) -> NodeSummary:
    availability, (state, chips, jobs) = availability_of(node).as_enforced(), tally(node)
    return NodeSummary(
        node.name,
        state,
        dict(zip(CHIP_STATES, chips, strict=True)),
        list(jobs),
        dict(node.labels),
        list(_listed_holds(node, availability)),
        list(map(_listed_silence, node.silences)),
        node.outline.policy if node.outline else None,
        node.outline.version if node.outline else None,
        describe_flag(flag) if (flag := flag_of(node)) else None,
    )


def describe_hold(hold: ListedHold, now: float | None = None) -> str:
    """Word it as in "operator 3fa2c1 (ana) on 3 until 2027-01-05 12:00: fan swap"."""
    parts = [hold.kind, hold.id, hold.by and f"({hold.by})"]
    if hold.devices is not None:
        parts.append(f"on {ranges(hold.devices)}")
    if hold.until is not None:
        overdue = now is not None and hold.until < now
        parts.append(f"until {clock_time(hold.until)}")
        parts.append("(overdue: no controller has ended it)" * overdue)
    return f"{' '.join(filter(None, parts))}: {hold.reason}{' (silenced)' * hold.silenced}"


def listed_condition(node: NodeState, opened: AnyCondition) -> ListedHold | None:
    """List a hold that has an id, an isolation or a silence. For anything else it is None."""
    event, payload = opened.event, opened.payload
    if scheduling.NODE_HELD.matches(event) and hold_id(event):
        return next(_listed_record(e) for e in availability_of(node).recorded if e.cause is event)
    if isinstance(payload, operators.SilenceRule):
        return _listed_silence(opened)
    if isinstance(payload, resets.Isolation) and not resets.ISOLATION_PLANNED.matches(event):
        kind = "isolation" if resets.DEVICE_ISOLATED.matches(event) else "deferred isolation"
        return ListedHold(kind, payload.reason, (payload.device,))
    return None


def _listed_record(hold: HoldReason) -> ListedHold:
    event, id = hold.cause, hold_id(hold.cause)
    payload = scheduling.NODE_HELD.read(event) if id else None
    until = ends_at(event, payload.lasts_s) if payload else None
    return ListedHold(hold.kind, hold.reason, hold.devices, event.user if id else None, id, until)


def _listed_silence(silence: OpenSilence) -> ListedHold:
    event, rule = silence.event, silence.payload
    until = ends_at(event, rule.lasts_s)
    return ListedHold(
        "silence", silence_text(rule), None, event.user, SILENCES.suffix(event), until
    )


def _node_state(node: NodeState, availability: Availability) -> str:
    if node.in_maintenance:
        return "maintenance"
    if reboot_under_way(node):
        return "rebooting"
    if node.lost:
        return "lost"
    if node.outline is None:
        return "unknown"
    if not node.ready:
        return "verifying"
    if node.all(scheduling.SCHEDULER_WARNING):
        return "unmanaged"
    if node.all(resets.RESET_REQUESTED):
        return "resetting"
    if any(each.devices is None for each in availability.holds):
        return "held"
    return "degraded" if availability.holds else "ready"


def _listed_holds(node: NodeState, availability: Availability) -> Iterator[ListedHold]:
    # People's holds come first, and the latest of them first.
    yield from (_listed_record(e) for e in reversed(availability.recorded) if hold_id(e.cause))
    yield from (_listed_record(e) for e in availability.recorded if not hold_id(e.cause))
    faulty: dict[tuple[str, bool], list[int]] = {}  # chips with the same fault share a line
    for hold in availability.found:
        problem = hold.problem
        silenced = bool(problem and silence_over(problem.event, node.silences))
        if problem and problem.node_fault:
            reason = f"{problem.code} on {problem.chip} is {problem.impact}"
            yield ListedHold(
                "fault", f"{reason} ({next_steps(problem)})", hold.devices, silenced=silenced
            )
        elif problem and problem.kind == "fault" and problem.device is not None:
            faulty.setdefault((f"{problem.code} is {problem.level}", silenced), []).append(
                problem.device
            )
        elif reason := _short_reason(node, hold, is_held=bool(availability.recorded)):
            yield ListedHold(hold.kind, reason, hold.devices, silenced=silenced)
    for (why, silenced), chips in faulty.items():
        yield ListedHold("fault", why, tuple(sorted(chips)), silenced=silenced)


def _short_reason(node: NodeState, hold: HoldReason, *, is_held: bool) -> str:
    """Word the reason so that it can follow its kind and its chips, as in "agent: it is silent"."""
    if hold.kind == "reset":
        return _reset_progress(node, hold.cause)
    if request := next(
        (e for e in node.all(repairs.REPAIR_REQUESTED) if e.event is hold.cause), None
    ):
        return progress_of(node, request)
    if hold.kind != "agent":
        return (hold.problem and hold.problem.reason) or hold.reason
    if node.lost:
        return "" if reboot_under_way(node) else "it is silent"
    if node.outline and node.outline.state == "verifying":
        return "it has not read every chip yet"
    return "" if is_held else "it has not left maintenance yet"  # the hold itself says that


def _reset_progress(node: NodeState, request: Event) -> str:
    if any(each.payload.request == request.id for each in node.all(resets.RESET_ORDERED)):
        return "it is under way"
    if warnings := node.all(scheduling.SCHEDULER_WARNING):
        return warnings[0].payload.reason
    if any(each.payload.request == request.id for each in node.all(scheduling.GROUP_DRAINED)):
        return "the group is drained, and it waits for the reset controller"
    return "it waits for the group to be drained"
