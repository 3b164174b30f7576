"""Says why automation did not act on an incident, and how to undo what it did. No I/O."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ftbus import Event, catalog
from ftbus.events.catalog import bus, resets, scheduling
from ftbus.health import Remedy, Scope, read_problem
from ftbus_agents.console.explain.incidents import Incident, faults_in
from ftbus_agents.console.phrases import describe, kind_of, payload_of
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.npu.policy.explain import EFFECTS
from ftbus_agents.repair.nodeview import NodeView

_OBSERVING = "observe mode: the {} has no --act, or its --only leaves this out. It would"
_RESET_STEPS = (resets.RESET_PLANNED, resets.RESET_DEFERRED, resets.RESET_REQUESTED)
_ISOLATION_STEPS = (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED, resets.DEVICE_ISOLATED)
# The events that say why automation stopped. Each has the words that lead into its description, and
# the kinds that make it out of date if one comes later for the same node and job.
_REASONS: dict[catalog.Kind[Any] | None, tuple[str, Iterable[catalog.Kind[Any]]]] = {
    resets.RESET_PLANNED: (_OBSERVING.format("reset controller"), _RESET_STEPS),
    resets.ISOLATION_PLANNED: (_OBSERVING.format("reset controller"), _ISOLATION_STEPS),
    scheduling.HOLD_PLANNED: (_OBSERVING.format("scheduler"), [scheduling.NODE_HELD]),
    scheduling.MOVE_PLANNED: (
        _OBSERVING.format("scheduler"),
        (scheduling.JOB_MOVING, scheduling.JOB_EVACUATE),
    ),
    resets.RESET_DEFERRED: ("the reset controller would", _RESET_STEPS),
    resets.ISOLATION_DEFERRED: ("the reset controller would", _ISOLATION_STEPS),
    resets.DEVICE_ISOLATED: ("no more resets:", [resets.DEVICE_RELEASED]),
    resets.RESET_REQUESTED: (
        "no scheduler has drained the group, so the controller cannot",
        (scheduling.GROUP_DRAINED, resets.RESET_ORDERED, resets.RESET_CLOSED),
    ),
    resets.RESET_REFUSED: (
        "the node refused to reset",
        (resets.RESET_REFUSED, resets.RESET_DONE, resets.RESET_FAILED),
    ),
    scheduling.JOB_WAITING: (
        "the job waits:",
        (scheduling.JOB_WAITING, scheduling.JOB_STARTED, scheduling.CONTAINERS_GRANTED),
    ),
}


@dataclass(frozen=True, slots=True)
class Undo:
    """A command for the operator, and what it would do."""

    command: str
    effect: str


def why_not(incident: Incident, fleet: Fleet) -> list[str]:
    """Return the reasons why automation did nothing, or no more.

    `fleet` has all that is open on the incident's nodes, since another incident may be in its way.
    """
    return list(dict.fromkeys([*_stated_reasons(incident), *_inferred_reasons(incident, fleet)]))


def _stated_reasons(incident: Incident) -> Iterator[str]:
    """Yield the reasons that a controller or a node has published, and that still stand."""
    last = {(kind_of(each), each.node, each.job): each.seq for each in incident.events}
    for event in incident.events:
        lead, later = _REASONS.get(kind_of(event), ("", ()))
        outdated = any(last.get((kind, event.node, event.job), 0) > event.seq for kind in later)
        if lead and not outdated:
            yield f"{event.node or f'job {event.job}'}: {lead} {describe(event)}"
        elif bus.OPERATOR_NEEDED.matches(event) and event.job and event in incident.open:
            yield f"job {event.job} needs an operator: {describe(event)}"
        elif (history := resets.RESET_RECORDED.read(event)) and history.stall:
            yield f"{event.node}: the reset was given up: {history.stall.reason}"


def _inferred_reasons(incident: Incident, fleet: Fleet) -> Iterator[str]:
    """Yield the reasons for trouble that the repair controller has said nothing about."""
    answered = {each.node for each in incident.events if each.space == resets.RESET_CLOSED.space}
    faults = {(one.event.node, one.device, one.code): one for one in faults_in(incident.events)}
    for fault in (each for each in faults.values() if each.event.node not in answered):
        node, wants_reset = fault.event.node, fault.remedy is Remedy.RESET
        if wants_reset and node and fault.event in incident.open:
            yield f"{node}: {_why_unanswered(fault.device, fleet.nodes[node])}"
        elif wants_reset and fault.scope is Scope.GROUP:  # such a fault is reset without a wait
            yield f"{node}: {fault.code} was gone before any reset controller answered"
        elif fault.fault is None:
            left = ", and is left to a person" * (fault.remedy is Remedy.REPAIR)
            yield f"{node}: {fault.summary} gets no reset{left}"
        else:
            job, scheduler, controller = EFFECTS[fault.fault.level]
            yield (
                f"at {fault.level}, the job {job}; the scheduler {scheduler}; "
                f"the reset controller {controller}"
            )
    for event in incident.open:
        problem = read_problem(event)
        if bus.CLIENT_LOST.matches(event) or (problem and problem.kind == "probe"):
            yield f"{event.node}: its health is unknown, which justifies no reset"


def _why_unanswered(device: int | None, node: NodeState) -> str:
    """Say why a fault that calls for a reset has had no answer from the controller."""
    view = NodeView(node)
    for group in view.groups.values():
        if device not in group.devices:
            continue
        if not any(each.device == device for each in group.faults):
            return f"chip {device} is isolated, or has SeparateNPU, so it gets no reset"
        if other := group.request or group.plan:
            return f"its group's reset is part of another incident; see --event {other.event.seq}"
    return "no reset controller has answered; `ftbus status` says if one runs"


def undo_commands(incident: Incident, fleet: Fleet) -> list[Undo]:
    """Return the commands that undo what is still open, or that lift what stands in its way."""
    faulty = {(each.event.node, each.device) for each in faults_in(incident.open)}
    # An earlier incident may have isolated the chip.
    isolations = (each for each in fleet.problems if each.kind == "isolation")
    in_the_way = [each.event for each in isolations if (each.event.node, each.device) in faulty]
    found = [undo for event in incident.open + in_the_way if (undo := _undo(event, fleet))]
    return list({undo.command: undo for undo in found}.values())


def _undo(event: Event, fleet: Fleet) -> Undo | None:
    node, plan = shlex.quote(event.node or ""), payload_of(event)
    obstacle = plan.obstacle if isinstance(plan, resets.ResetPlan | resets.IsolationPlan) else None
    if resets.DEVICE_ISOLATED.matches(event):
        return Undo(f"ftbus node release {node}", "returns the chip, and renews its budget")
    is_held = event.condition == scheduling.OPERATOR_HOLD or obstacle in ("held", "maintenance")
    # No command of ours ends someone else's drain or cordon.
    if is_held and fleet.get(scheduling.NODE_HELD, event.node, scheduling.OPERATOR_HOLD):
        return Undo(f"ftbus node release {node}", "ends the operator's hold")
    if obstacle in ("budget", "repeats", "stalled"):
        return Undo(f"ftbus node release {node}", "renews budgets, so that a reset is tried")
    if obstacle in ("paused", "breaker") or bus.AUTOMATION_PAUSED.matches(event):
        return Undo("ftbus automation resume", "ends the pause, and rearms the breaker")
    if resets.RESET_REQUESTED.matches(event):
        return Undo(f"ftbus node hold {node}", "withdraws the reset, unless the node has begun it")
    if bus.CLIENT_LOST.matches(event):
        return Undo(f"ftbus node forget {node}", "if it is gone for good; else start its agent")
    return None
