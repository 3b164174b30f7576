"""Says why automation did not act on an incident, and how to undo what it did. No I/O."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ftbus import Event, catalog
from ftbus.codes import is_card_drop
from ftbus.events.catalog import bus, outages, repairs, resets, scheduling
from ftbus.events.kinds import kind_of, payload_of
from ftbus.health import Impact, Remedy, Scope, read_problem
from ftbus.incidents.grouping import Incident, faults_in
from ftbus_agents.console.phrases import clock_time, describe
from ftbus_agents.fleet.closing import closing_command
from ftbus_agents.fleet.holds import hold_id, operator_holds, pause_id
from ftbus_agents.fleet.names import FAILED_REPAIR_PAGES, INCIDENT_RECORD, OPERATOR_HOLDS, SILENCES
from ftbus_agents.fleet.repairs import reboot_under_way
from ftbus_agents.fleet.repeats import describe_flag, flag_of, release_command
from ftbus_agents.fleet.silences import OpenSilence, silence_over
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.npu.policy.explain import EFFECTS
from ftbus_agents.repair.nodeview import NodeView

_Plan = resets.ResetPlan | resets.IsolationPlan | repairs.RepairPlan

_OBSERVING = "observe mode: the {} has no --act, or its --only leaves this out. It would"
_RESET_STEPS = (resets.RESET_PLANNED, resets.RESET_DEFERRED, resets.RESET_REQUESTED)
_REPAIR_STEPS = (repairs.REPAIR_PLANNED, repairs.REPAIR_DEFERRED, repairs.REPAIR_REQUESTED)
_REPAIR_RESULTS = (repairs.REPAIR_REFUSED, repairs.REPAIR_DONE, repairs.REPAIR_FAILED)
_ISOLATION_STEPS = (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED, resets.DEVICE_ISOLATED)
_ANSWERS = (scheduling.NODE_HELD, scheduling.HOLD_PLANNED, outages.OUTAGE_DETECTED)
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
    resets.RESET_DEFERRED: ("the reset controller would", (*_RESET_STEPS, repairs.REPAIR_ORDERED)),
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
    repairs.REPAIR_PLANNED: ("with --act and --remedies, the controller would", _REPAIR_STEPS),
    repairs.REPAIR_DEFERRED: ("the reset controller would", _REPAIR_STEPS),
    repairs.REPAIR_REQUESTED: (
        "no scheduler has drained the node, so the controller cannot",
        (scheduling.GROUP_DRAINED, repairs.REPAIR_ORDERED, resets.RESET_CLOSED),
    ),
    repairs.REPAIR_REFUSED: ("the node refused", _REPAIR_RESULTS),
    repairs.REPAIR_FAILED: ("its last repair failed:", _REPAIR_RESULTS),
    scheduling.JOB_WAITING: (
        "the job waits:",
        (scheduling.JOB_WAITING, scheduling.JOB_STARTED, scheduling.CONTAINERS_GRANTED),
    ),
}
# What follows from a node's fault that leaves its jobs in place.
_MILD_EFFECTS = {
    Impact.NOTE: "is only recorded",
    Impact.AVOID: "only makes the scheduler prefer other nodes",
    Impact.HOLD: "keeps new work away, and lets jobs run on",
}


@dataclass(frozen=True, slots=True)
class Undo:
    """A command for the operator, and what it would do."""

    command: str
    effect: str


def why_not(incident: Incident, fleet: Fleet) -> list[str]:
    """Return the reasons why automation has not acted, or has not done more.

    `fleet` has all that is open on the incident's nodes, since another incident may be in its way.
    """
    silenced = (
        f"{each.event.node}: silenced by {each.event.user} until"
        f" {clock_time(each.stored_at + each.payload.lasts_s)}: {describe(each.event)}"
        for each in _silences(incident, fleet)
    )
    reasons = [*silenced, *_stated_reasons(incident), *_inferred_reasons(incident, fleet)]
    reasons += (f"{node}: {describe_flag(flag)}" for node, flag in _flags(incident, fleet))
    return list(dict.fromkeys(reasons))


def _flags(incident: Incident, fleet: Fleet) -> Iterator[tuple[str, resets.IncidentRecord]]:
    """Yield those of the incident's nodes that keep failing, each with its record."""
    for node in dict.fromkeys(each.node for each in incident.events if each.node):
        if flag := flag_of(fleet.node(node)):
            yield node, flag


def _silences(incident: Incident, fleet: Fleet) -> list[OpenSilence]:
    """List the silences in force that cover any of the incident's open conditions."""
    found = (silence_over(each, fleet.node(each.node or "").silences) for each in incident.open)
    return list(filter(None, found))


def _stated_reasons(incident: Incident) -> Iterator[str]:
    """Yield the reasons that a controller or a node has published, and that still stand."""
    last = {(kind_of(each), each.node, each.job): each.seq for each in incident.events}
    for event in incident.events:
        lead, later = _REASONS.get(kind_of(event), ("", ()))
        outdated = any(last.get((kind, event.node, event.job), 0) > event.seq for kind in later)
        if lead and not outdated:
            yield f"{event.node or f'job {event.job}'}: {lead} {describe(event)}"
        elif (outage := outages.OUTAGE_DETECTED.read(event)) and outage.subsided is None:
            yield describe(event)
        elif catalog.stragglers.RANK_SLOW.matches(event) and event in incident.open:
            yield "a slow rank is only reported, unless its job has swap_slow=True and a standby"
        elif bus.OPERATOR_NEEDED.matches(event) and event.job and event in incident.open:
            yield f"job {event.job} needs an operator: {describe(event)}"
        elif (history := resets.RESET_RECORDED.read(event)) and history.stall:
            yield f"{event.node}: the reset was given up: {history.stall.reason}"
        elif (record := repairs.REPAIR_RECORDED.read(event)) and record.stall:
            yield f"{event.node}: the {record.stall.remedy} was given up: {record.stall.reason}"


def _inferred_reasons(incident: Incident, fleet: Fleet) -> Iterator[str]:
    """Yield the reasons for trouble that the repair controller has said nothing about."""
    steps = (each for each in incident.events if each.condition != INCIDENT_RECORD)
    answered = {each.node for each in steps if each.space == resets.RESET_CLOSED.space}
    is_answered = any(kind_of(each) in _ANSWERS for each in incident.events)
    faults = {(one.event.node, one.chip, one.code): one for one in faults_in(incident.events)}
    for fault in (each for each in faults.values() if each.event.node not in answered):
        node, wants_reset = fault.event.node, fault.remedy is Remedy.RESET
        silence = silence_over(fault.event, fleet.node(node or "").silences)
        if silence and silence.payload.actions and fault.event in incident.open:
            continue  # the silence is the reason, and is given already
        if wants_reset and node and fault.event in incident.open:
            yield f"{node}: {_why_unanswered(fault.device, fleet.nodes[node])}"
        elif wants_reset and fault.scope is Scope.GROUP:  # such a fault is reset without a wait
            yield f"{node}: {fault.code} was gone before any reset controller answered"
        elif fault.node_fault:
            if effect := _MILD_EFFECTS.get(fault.impact):
                yield f"{node}: {fault.summary} {effect}"
            elif fault.event in incident.open and not is_answered:
                yield f"{node}: no scheduler has answered; `ftbus status` says if one runs"
        elif fault.fault is None:
            left = ", and is left to a person" * (fault.remedy is Remedy.REPAIR)
            yield f"{node}: {fault.summary} gets no reset{left}"
        else:
            job, scheduler, controller = EFFECTS[fault.fault.level]
            yield (
                f"at the level {fault.level}, the job {job}; the scheduler {scheduler}; "
                f"the reset controller {controller}"
            )
    for event in incident.open:
        problem = read_problem(event)
        if bus.CLIENT_LOST.matches(event) and reboot_under_way(fleet.node(event.node or "")):
            yield f"{event.node}: it is being rebooted, so its silence is expected"
        elif bus.CLIENT_LOST.matches(event) or (problem and problem.kind == "probe"):
            yield f"{event.node}: its health is unknown, and only a known fault gets a reset"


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
    found = [undo for event in incident.open + in_the_way for undo in _undo(event, fleet)]
    in_outage = any(map(outages.OUTAGE_DETECTED.matches, incident.open))
    found += [
        Undo(command, f"ends {fault.code} on {fault.chip}, unless it comes back")
        for fault in faults_in(incident.open)
        if (command := closing_command(fault)) and not (in_outage and fault.shared_cause)
    ]
    found += [
        Undo(f"ftbus silence remove {SILENCES.suffix(each.event)}", "ends the silence")
        for each in _silences(incident, fleet)
    ]
    found += [
        Undo(release_command(node), "clears the node's count of incidents, and lets it take work")
        for node, flag in _flags(incident, fleet)
        if flag.status != "flagged"
    ]
    return list({undo.command: undo for undo in found}.values())


def _undo(event: Event, fleet: Fleet) -> Iterator[Undo]:
    """Yield the commands for one condition. None of them ends anything but what it is for."""
    state, plan = fleet.node(event.node or ""), payload_of(event)
    node, holds = shlex.quote(state.name), operator_holds(state)
    obstacle = plan.obstacle if isinstance(plan, _Plan) else None
    if resets.DEVICE_ISOLATED.matches(event):
        for device in _chips_of(event):
            yield Undo(_release_chip(state, device), "returns the chip, and renews its budget")
    # No command of ours ends someone else's drain or cordon.
    elif holds and (OPERATOR_HOLDS.has(event) or obstacle in ("held", "maintenance")):
        is_alone = len(holds) == 1 and not _has_more_to_release(state, None)
        for hold in [each for each in holds if each.event == event] or holds:
            narrow = f" --hold {hold_id(hold.event)}" * (not is_alone)
            yield Undo(f"ftbus node release {node}{narrow}", "ends the operator's hold")
    elif obstacle in ("budget", "repeats", "stalled"):
        for device in _chips_of(event):
            yield Undo(_release_chip(state, device), "renews budgets, so that a reset is tried")
    elif obstacle in ("paused", "breaker") or bus.AUTOMATION_PAUSED.matches(event):
        yield from _resumes(fleet)
    elif resets.RESET_REQUESTED.matches(event):
        yield Undo(f"ftbus node hold {node}", "withdraws the reset, unless the node has begun it")
    elif ask := repairs.REPAIR_ASKED.read(event):
        command = f"ftbus node {'test' if ask.remedy == 'burn-in' else ask.remedy} {node} --cancel"
        yield Undo(command, "withdraws the request")
    elif (request := repairs.REPAIR_REQUESTED.read(event)) and not request.asked:
        yield Undo(f"ftbus node hold {node}", "withdraws the repair, unless the node has begun it")
    elif event.condition == FAILED_REPAIR_PAGES.name("burn-in"):
        yield Undo(f"ftbus node test {node}", "returns the node to service if it passes")
    elif bus.OPERATOR_NEEDED.matches(event) and FAILED_REPAIR_PAGES.has(event):
        yield Undo(f"ftbus node release {node} --repair", "forgets the repair that failed")
    elif bus.CLIENT_LOST.matches(event) and not reboot_under_way(state):
        yield Undo(
            f"ftbus node forget {node}", "if the node is gone for good; if not, start its agent"
        )


def _chips_of(event: Event) -> list[int]:
    """Return the chips of an isolation, or those whose faults a planned reset is for."""
    payload = payload_of(event)
    if isinstance(payload, resets.ResetPlan):
        return [each.device for each in payload.faults]
    return [payload.device] if isinstance(payload, resets.Isolation) else []


def _release_chip(node: NodeState, device: int) -> str:
    """Narrow the release to the chip if a plain one would end something else as well."""
    others = [each for each in node.problems if each.device != device]
    is_alone = not (others or operator_holds(node) or _has_more_to_release(node, device))
    return f"ftbus node release {shlex.quote(node.name)}" + f" --chip {device}" * (not is_alone)


def _has_more_to_release(node: NodeState, device: int | None) -> bool:
    """Whether a plain release would forget anything against the node, other than of this chip."""
    records = [each.payload for each in node.all(resets.RESET_RECORDED)]
    chips = [each.payload.device for each in node.all(resets.DEVICE_ISOLATED)]
    for record in records:
        chips += [each.fault.device for each in record.charges]
        chips += [each.device for each in record.stall.faults] if record.stall else []
    return (
        any(each != device for each in chips)
        or any(each.node for each in records)
        or any(each.node_fault or is_card_drop(each.code) for each in node.problems)
        or bool(node.all(repairs.REPAIR_RECORDED))
    )


def _resumes(fleet: Fleet) -> Iterator[Undo]:
    pauses = fleet.all(bus.AUTOMATION_PAUSED)
    if len(pauses) < 2:
        yield Undo("ftbus automation resume", "ends every pause, and rearms the breaker")
        return
    for each in pauses:
        if id := pause_id(each.event):
            yield Undo(f"ftbus automation resume --pause {id}", f"ends {each.event.user}'s pause")
        else:
            yield Undo("ftbus automation resume --breaker", "rearms the breaker")
