"""Sums a node up for an operator: its state, its chips, its jobs, and what holds it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ftbus import Event
from ftbus.events.catalog import resets, scheduling
from ftbus_agents.fleet.availability import Availability, HoldReason, availability_of
from ftbus_agents.fleet.state import NodeState

CHIP_STATES = ("free", "used", "faulty", "held")


@dataclass(frozen=True, slots=True)
class ListedHold:
    """A `HoldReason` as `node list` and `top` word it. It is part of their JSON."""

    kind: str
    reason: str
    devices: tuple[int, ...] | None = None  # None: the whole node
    by: str | None = None


@dataclass(frozen=True, slots=True)
class NodeSummary:
    """One row of `node list`."""

    node: str
    state: str
    chips: dict[str, int]  # each chip counts once, under one of CHIP_STATES
    jobs: list[str]
    labels: dict[str, str]
    holds: list[ListedHold]


def summarize(node: NodeState) -> NodeSummary:
    availability, users = availability_of(node).as_enforced(), list(node.chip_users())
    used = {device for devices, _, _ in users for device in devices}
    chips = node.inventory.chips if node.inventory else ()
    counts = Counter(_chip_state(chip.device, used, availability) for chip in chips)
    return NodeSummary(
        node.name,
        _node_state(node, availability),
        {state: counts[state] for state in CHIP_STATES},
        sorted({job for _, job, _ in users if job}),
        dict(node.labels),
        list(_listed_holds(node, availability)),
    )


def _chip_state(device: int, used: set[int], availability: Availability) -> str:
    problems = (hold.problem for hold in availability.found if hold.kind != "probe")
    if any(problem and problem.device == device for problem in problems):
        return "faulty"
    return "used" if device in used else "free" if availability.takes_work(device) else "held"


def _node_state(node: NodeState, availability: Availability) -> str:
    if node.in_maintenance:
        return "maintenance"
    if node.lost:
        return "lost"
    if node.inventory is None:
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
    for hold in availability.recorded:
        by = hold.cause.user if hold.condition == scheduling.OPERATOR_HOLD else None
        yield ListedHold(hold.kind, hold.reason, hold.devices, by)
    faulty: dict[str, list[int]] = {}  # chips with the same fault share a line
    for hold in availability.found:
        problem = hold.problem
        if problem and problem.kind == "fault" and problem.device is not None:
            faulty.setdefault(f"{problem.code} is {problem.level}", []).append(problem.device)
        elif reason := _short_reason(node, hold, is_held=bool(availability.recorded)):
            yield ListedHold(hold.kind, reason, hold.devices)
    yield from (ListedHold("fault", why, tuple(sorted(chips))) for why, chips in faulty.items())


def _short_reason(node: NodeState, hold: HoldReason, *, is_held: bool) -> str:
    """Word the reason so that it can follow its kind and its chips, as in "agent: it is silent"."""
    if hold.kind == "reset":
        return _reset_progress(node, hold.cause)
    if hold.kind != "agent":
        return (hold.problem and hold.problem.reason) or hold.reason
    if node.lost:
        return "it is silent"
    if node.inventory and node.inventory.state == "verifying":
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
