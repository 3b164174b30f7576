"""Drafts the events that each of an operator's commands publishes. No I/O.

An action undoes only its own. Holds and pauses stand side by side, and each narrow release closes
just what it names. Only `releasing` and `forgetting` end everyone's reasons.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ftbus import Draft, Event, catalog
from ftbus.events.catalog import bus, operators, resets, scheduling
from ftbus.health import Problem
from ftbus_agents.fleet import names, repeats
from ftbus_agents.fleet.holds import (
    hold_id,
    id_for_hold,
    id_for_pause,
    operator_holds,
    pause_id,
    short_id,
)
from ftbus_agents.fleet.state import NodeState, OpenCondition


def holding(
    node: NodeState, reason: str, *, maintenance: bool, user: str | None = None
) -> list[Draft]:
    """Draft a hold of the whole node that lasts until it is released."""
    return adding_hold(node, scheduling.Hold(reason=reason, maintenance=maintenance), user)


def adding_hold(node: NodeState, hold: scheduling.Hold, user: str | None) -> list[Draft]:
    """Draft a hold beside the others. The same hold again only renews its time, if it has one."""
    id, standing = id_for_hold(user, hold), operator_holds(node)
    same = next((each for each in standing if hold_id(each.event) == id), None)
    if same and same.payload == hold and hold.lasts_s is None:
        return []
    # Released agents and controllers keep resets away only for the released name, so a plain hold
    # takes it if it is free. But those agents take its end for a release of the whole node, so no
    # other kind does. They know maintenance by its flag, under any name.
    is_plain = not (hold.maintenance or hold.drain) and hold.devices is None
    is_taken = any(each.event.condition == scheduling.OPERATOR_HOLD for each in standing)
    name = scheduling.OPERATOR_HOLD if is_plain and not is_taken else names.OPERATOR_HOLDS.name(id)
    draft = scheduling.NODE_HELD.draft(hold, node=node.name, condition=name, expect="absent")
    return [replace(draft, condition=same.event.condition, expect=same.event) if same else draft]


def holding_before_drain(node: NodeState, drain: scheduling.Hold, user: str | None) -> list[Draft]:
    """Draft a drain's hold without its call to leave, which `adding_hold` then adds.

    So every node of a rack is held before a job leaves one of them for another.
    """
    name = names.OPERATOR_HOLDS.name(id_for_hold(user, drain))
    if node.get(scheduling.NODE_HELD, node.name, name):
        return []
    hold = drain.model_copy(update={"drain": None})
    return [scheduling.NODE_HELD.draft(hold, node=node.name, condition=name, expect="absent")]


def ending_holds(holds: Iterable[OpenCondition[scheduling.Hold]], reason: str) -> list[Draft]:
    return [_closing(scheduling.NODE_RELEASED, each.event, reason) for each in holds]


def releasing(node: NodeState, reason: str) -> list[Draft]:
    """Draft the release of a node from every operator's hold, its isolations and spent budgets.

    The pardon comes first, so that the controller finds no ground to isolate a chip again.
    """
    note = catalog.Note(reason=reason)
    drafts = [resets.NODE_PARDONED.draft(note, node=node.name, condition="pardon")]
    for each in node.all(resets.RESET_RECORDED):
        drafts.append(_closing(resets.RESET_CLOSED, each.event, reason))
    drafts += _ending_isolations(node, None, reason)
    return drafts + ending_holds(operator_holds(node), reason)


def releasing_chips(node: NodeState, devices: Sequence[int], reason: str) -> list[Draft]:
    """Draft the same for some chips. A hold that covers any other chip too is left alone."""
    drafts = [
        operators.FAULT_PARDONED.draft(
            operators.Pardon(reason=reason, device=device),
            node=node.name,
            condition=names.PARDONS.name("chip", device),
        )
        for device in devices
    ]
    for each in node.all(resets.RESET_RECORDED):
        if (left := _history_without(each.payload, devices)) != each.payload:
            record = resets.RESET_RECORDED.draft(left, node=node.name, cause=each.event.id)
            drafts.append(replace(record, condition=each.event.condition, expect=each.event))
    drafts += _ending_isolations(node, devices, reason)
    of_chips = (each for each in operator_holds(node) if each.payload.devices)
    holds = (each for each in of_chips if set(each.payload.devices or ()) <= set(devices))
    return drafts + ending_holds(holds, reason)


def _history_without(history: resets.ResetHistory, devices: Sequence[int]) -> resets.ResetHistory:
    stall = history.stall
    if stall and any(each.device in devices for each in stall.faults):
        others = tuple(each for each in stall.faults if each.device not in devices)
        stall = stall.model_copy(update={"faults": others}) if others else None
    charges = tuple(each for each in history.charges if each.fault.device not in devices)
    return history.model_copy(update={"charges": charges, "stall": stall})


def _ending_isolations(node: NodeState, devices: Sequence[int] | None, reason: str) -> list[Draft]:
    undone: tuple[tuple[catalog.Kind[Any], catalog.Kind[catalog.Note]], ...] = (
        (resets.ISOLATION_DEFERRED, resets.RESET_CLOSED),
        (resets.DEVICE_ISOLATED, resets.DEVICE_RELEASED),
    )
    return [
        _closing(closer, each.event, reason)
        for kind, closer in undone
        for each in node.all(kind)
        if devices is None or each.payload.device in devices
    ]


def pardoning(faults: Iterable[Problem], reason: str) -> list[Draft]:
    """Draft a person's word that these faults of a node are mended. Its agent then closes them."""
    drafts = {}
    for each in faults:  # a fault is reported once for each job that it hits
        name = names.PARDONS.name("fault", each.component, each.code)
        pardon = operators.Pardon(reason=reason, code=each.code, component=each.component)
        drafts[name] = operators.FAULT_PARDONED.draft(
            pardon, node=each.event.node, condition=name, cause=each.event.id
        )
    return list(drafts.values())


def pardoning_repair(node: NodeState, reason: str) -> list[Draft]:
    """Draft the end of a reboot that failed or was given up, and of the budget that it spent."""
    pardon, name = operators.Pardon(reason=reason, repair=True), names.PARDONS.name("repair")
    return [operators.FAULT_PARDONED.draft(pardon, node=node.name, condition=name)]


def releasing_repeats(node: NodeState, reason: str) -> list[Draft]:
    """Draft an empty record of incidents, which ends the node's flag and any hold for them."""
    if not (record := repeats.record_of(node)):
        return []
    return [repeats.drafting(node.name, resets.IncidentRecord(released=reason), record.event.id)]


def forgetting(conditions: Iterable[Event], reason: str) -> list[Draft]:
    """Draft the end of each condition, the inventory first so that the node never looks ready."""
    in_order = sorted(conditions, key=lambda event: not catalog.npu.NPU_INVENTORY.matches(event))
    return [
        replace(_closing(bus.NODE_FORGOTTEN, event, reason), space=event.space)
        for event in in_order
    ]


def pausing(reason: str, standing: Sequence[Event] = (), user: str | None = None) -> list[Draft]:
    """Draft a pause beside those that are `standing`, unless the same one is among them."""
    id = id_for_pause(user, reason)
    if id in map(pause_id, standing):
        return []
    is_taken = any(each.condition == bus.OPERATOR_PAUSE for each in standing)
    name = names.OPERATOR_PAUSES.name(id) if is_taken else bus.OPERATOR_PAUSE
    return [bus.AUTOMATION_PAUSED.draft(bus.Pause(reason=reason), condition=name, expect="absent")]


def resuming(pauses: Sequence[Event], reason: str) -> list[Draft]:
    """Draft the end of pauses. The breaker is rearmed first, or the same faults would trip it."""
    note = catalog.Note(reason=reason)
    rearming = [
        bus.BREAKER_REARMED.draft(note, condition="breaker/rearmed", cause=each.id)
        for each in pauses
        if not names.OPERATOR_PAUSES.has(each)
    ]
    return rearming + [_closing(bus.AUTOMATION_RESUMED, each, reason) for each in pauses]


def id_for_silence(user: str | None, rule: operators.SilenceRule) -> str:
    """The same silence again has the same id, and so only renews its time."""
    return short_id(user or "", rule.reason, rule.code, rule.source, rule.actions)


def silencing(nodes: Iterable[str], rule: operators.SilenceRule, user: str | None) -> list[Draft]:
    name = names.SILENCES.name(id_for_silence(user, rule))
    return [operators.FAULTS_SILENCED.draft(rule, node=node, condition=name) for node in nodes]


def ending_silences(silences: Iterable[Event], reason: str) -> list[Draft]:
    return [_closing(operators.SILENCE_ENDED, each, reason) for each in silences]


def _closing(kind: catalog.Kind[catalog.Note], opened: Event, reason: str) -> Draft:
    """Draft the end of a condition. It stands even if the condition is replaced meanwhile."""
    return replace(kind.closing(opened, catalog.Note(reason=reason)), expect=None)
