"""Drafts the events that each of an operator's commands publishes. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ftbus import Draft, Event, catalog
from ftbus.events.catalog import bus, npu, resets, scheduling
from ftbus_agents.fleet.state import NodeState


def holding(node: NodeState, reason: str, *, maintenance: bool) -> list[Draft]:
    """Draft an operator's hold. A second hold changes the reason, but does not end maintenance."""
    current = node.get(scheduling.NODE_HELD, node.name, scheduling.OPERATOR_HOLD)
    maintenance |= current is not None and current.payload.maintenance
    hold = scheduling.Hold(reason=reason, maintenance=maintenance)
    return [scheduling.NODE_HELD.draft(hold, node=node.name, condition=scheduling.OPERATOR_HOLD)]


def releasing(node: NodeState, reason: str) -> list[Draft]:
    """Draft the release of a node from an operator's hold, isolations and spent budgets.

    The pardon comes first, so that the controller finds no ground to isolate a chip again.
    """
    note = catalog.Note(reason=reason)
    drafts = [resets.NODE_PARDONED.draft(note, node=node.name, condition="pardon")]
    undone: tuple[tuple[catalog.Kind[Any], catalog.Kind[catalog.Note]], ...] = (
        (resets.RESET_RECORDED, resets.RESET_CLOSED),
        (resets.ISOLATION_DEFERRED, resets.RESET_CLOSED),
        (resets.DEVICE_ISOLATED, resets.DEVICE_RELEASED),
    )
    for kind, closer in undone:
        drafts += [_closing(closer, each.event, reason) for each in node.all(kind)]
    if hold := node.get(scheduling.NODE_HELD, node.name, scheduling.OPERATOR_HOLD):
        drafts.append(_closing(scheduling.NODE_RELEASED, hold.event, reason))
    return drafts


def forgetting(conditions: Iterable[Event], reason: str) -> list[Draft]:
    """Draft the end of each condition, the inventory first so that the node never looks ready."""
    in_order = sorted(conditions, key=lambda event: not npu.NPU_INVENTORY.matches(event))
    return [
        replace(_closing(bus.NODE_FORGOTTEN, event, reason), space=event.space)
        for event in in_order
    ]


def pausing(reason: str) -> list[Draft]:
    return [bus.AUTOMATION_PAUSED.draft(bus.Pause(reason=reason), condition=bus.OPERATOR_PAUSE)]


def resuming(pauses: Sequence[Event], reason: str) -> list[Draft]:
    """Draft the end of pauses. The breaker is rearmed first, or the same faults would trip it."""
    note = catalog.Note(reason=reason)
    rearming = [
        bus.BREAKER_REARMED.draft(note, condition="breaker/rearmed", cause=each.id)
        for each in pauses
        if each.condition != bus.OPERATOR_PAUSE
    ]
    return rearming + [_closing(bus.AUTOMATION_RESUMED, each, reason) for each in pauses]


def _closing(kind: catalog.Kind[catalog.Note], opened: Event, reason: str) -> Draft:
    """Draft the end of a condition. It stands even if the condition is replaced meanwhile."""
    return replace(kind.closing(opened, catalog.Note(reason=reason)), expect=None)
