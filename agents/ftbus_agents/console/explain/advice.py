"""Why automation did not act on an incident, and how to undo what it did. No I/O."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from ftbus import Event, catalog
from ftbus.health import RESET_LEVELS
from ftbus_agents.console.explain.incidents import Incident, name_of
from ftbus_agents.console.phrases import payload_of, phrase
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.npu.policy.explain import EFFECTS
from ftbus_agents.repair.nodeview import NodeView

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling

_OBSERVING = "observe mode: the {} has no --act, or its --only leaves this out. It would"
_RESET = ("RESET_PLANNED", "RESET_DEFERRED", "RESET_REQUESTED")
_ISOLATION = ("ISOLATION_PLANNED", "ISOLATION_DEFERRED", "DEVICE_ISOLATED")
# What each kind of event says, unless one of these comes later for the same node or job.
_REASONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "RESET_PLANNED": (_OBSERVING.format("reset controller"), _RESET),
    "ISOLATION_PLANNED": (_OBSERVING.format("reset controller"), _ISOLATION),
    "HOLD_PLANNED": (_OBSERVING.format("scheduler"), ("NODE_HELD",)),
    "MOVE_PLANNED": (_OBSERVING.format("scheduler"), ("JOB_MOVING", "JOB_EVACUATE")),
    "RESET_DEFERRED": ("the reset controller would", _RESET),
    "ISOLATION_DEFERRED": ("the reset controller would", _ISOLATION),
    "DEVICE_ISOLATED": ("no more resets:", ("DEVICE_RELEASED",)),
    "RESET_REQUESTED": (
        "no scheduler has drained the group, so the controller cannot",
        ("GROUP_DRAINED", "RESET_ORDERED", "RESET_CLOSED"),
    ),
    "RESET_REFUSED": (
        "the node refused to reset",
        ("RESET_REFUSED", "RESET_DONE", "RESET_FAILED"),
    ),
    "JOB_WAITING": ("the job waits:", ("JOB_WAITING", "JOB_STARTED", "CONTAINERS_GRANTED")),
}
_NEVER_HEALING = (npu.Level.FREE_RESTART_NPU, npu.Level.RESTART_NPU)


@dataclass(frozen=True, slots=True)
class Undo:
    command: str
    effect: str


def why_not(incident: Incident, fleet: Fleet) -> list[str]:
    """`fleet` has all that is open on its nodes, since another incident may be in its way."""
    return list(dict.fromkeys([*_stated_reasons(incident), *_unstated_reasons(incident, fleet)]))


def _stated_reasons(incident: Incident) -> Iterator[str]:
    last = {(name_of(each), each.node, each.job): each.seq for each in incident.events}
    for event in incident.events:
        lead, sequels = _REASONS.get(name_of(event), ("", ()))
        overtaken = any(last.get((name, event.node, event.job), 0) > event.seq for name in sequels)
        if lead and not overtaken:
            yield f"{event.node or f'job {event.job}'}: {lead} {phrase(event, payload_of(event))}"
        elif name_of(event) == "OPERATOR_NEEDED" and event.job and event in incident.open:
            yield f"job {event.job} needs an operator: {phrase(event, payload_of(event))}"
        elif (history := resets.RESET_RECORDED.read(event)) and history.stall:
            yield f"{event.node}: the reset was given up: {history.stall.reason}"


def _unstated_reasons(incident: Incident, fleet: Fleet) -> Iterator[str]:
    answered = {each.node for each in incident.events if each.space == resets.RESET_CLOSED.space}
    faults = {
        (event.node, fault.device, fault.code): (event, fault)
        for event in incident.events
        if (fault := npu.NPU_FAULT.read(event)) and event.node not in answered
    }
    for event, fault in faults.values():
        if fault.level in RESET_LEVELS and event.node and event in incident.open:
            yield f"{event.node}: {_why_unanswered(fault.device, fleet.nodes[event.node])}"
        elif fault.level in _NEVER_HEALING:
            yield f"{event.node}: {fault.code} was gone before any reset controller answered"
        else:
            job, scheduler, controller = EFFECTS[fault.level]
            yield (
                f"at {fault.level}, the job {job}; the scheduler {scheduler}; "
                f"the reset controller {controller}"
            )
    for event in incident.open:
        if name_of(event) in ("CLIENT_LOST", "NPU_PROBE_FAILED"):
            yield f"{event.node}: its health is unknown, which justifies no reset"


def _why_unanswered(device: int, node: NodeState) -> str:
    view = NodeView(node)
    for group in view.groups.values():
        if device not in group.devices:
            continue
        if not any(each.device == device for each in group.faults):
            return f"chip {device} is isolated, or has SeparateNPU, so it gets no reset"
        if other := group.request or group.plan:
            return f"its group's reset is part of another incident; see --event {other.event.seq}"
    return "no reset controller has answered; `ftbus status` says if one runs"


def undoing(incident: Incident, fleet: Fleet) -> list[Undo]:
    faulty = {
        (event.node, fault.device)
        for event in incident.open
        if (fault := npu.NPU_FAULT.read(event))
    }
    isolations = [
        each.event
        for each in fleet.all(resets.DEVICE_ISOLATED)
        if (each.event.node, each.payload.device) in faulty
    ]
    found = [undo for event in incident.open + isolations if (undo := _undo(event, fleet))]
    return list({undo.command: undo for undo in found}.values())


def _undo(event: Event, fleet: Fleet) -> Undo | None:
    node, name = shlex.quote(event.node or ""), name_of(event)
    obstacle = event.payload.get("obstacle") if name in _RESET + _ISOLATION else None
    if name == "DEVICE_ISOLATED":
        return Undo(f"ftbus node release {node}", "returns the chip, and renews its budget")
    is_held = event.condition == scheduling.OPERATOR_HOLD or obstacle in ("held", "maintenance")
    # No command of ours ends someone else's drain or cordon.
    if is_held and fleet.get(scheduling.NODE_HELD, event.node, scheduling.OPERATOR_HOLD):
        return Undo(f"ftbus node release {node}", "ends the operator's hold")
    if obstacle in ("budget", "repeats", "stalled"):
        return Undo(f"ftbus node release {node}", "renews budgets, so that a reset is tried")
    if obstacle in ("paused", "breaker") or name == "AUTOMATION_PAUSED":
        return Undo("ftbus automation resume", "ends the pause, and rearms the breaker")
    if name == "RESET_REQUESTED":
        return Undo(f"ftbus node hold {node}", "withdraws the reset, unless the node has begun it")
    if name == "CLIENT_LOST":
        return Undo(f"ftbus node forget {node}", "if it is gone for good; else start its agent")
    return None
