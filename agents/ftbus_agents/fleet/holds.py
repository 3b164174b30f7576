"""The holds that people make, and the ids by which a hold or a pause is ended alone.

Operators' holds stand side by side, each as a NODE_HELD condition of its own. An id follows from
what the hold says and who made it. So one command gives the same id on every node, and repeating
it finds the hold that is already there.
"""

import hashlib

from ftbus import Event, catalog
from ftbus_agents.fleet import names
from ftbus_agents.fleet.state import NodeState, OpenCondition

scheduling = catalog.scheduling

OpenHold = OpenCondition[scheduling.Hold]

_ID_CHARS = 6


def short_id(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_ID_CHARS]


def id_for_hold(user: str | None, hold: scheduling.Hold) -> str:
    """A hold that is renewed for another time keeps its id, but never replaces one with no end."""
    kind = hold.maintenance, bool(hold.drain), hold.lasts_s is None
    return short_id(user or "", hold.reason, hold.devices, *kind)


def id_for_pause(user: str | None, reason: object) -> str:
    return short_id(user or "", reason)


def hold_id(event: Event) -> str | None:
    """Return the id of a NODE_HELD, or None if it follows from something that must end first."""
    name = event.condition or ""
    if name == scheduling.OPERATOR_HOLD:  # the name holds no id, and a released command gave none
        hold = scheduling.NODE_HELD.read(event)
        return id_for_hold(event.user, hold) if hold else None
    if names.OPERATOR_HOLDS.has(event):
        return names.OPERATOR_HOLDS.suffix(event)
    automatic = (*names.SCHEDULER_HOLDS, names.REBOOT_HOLD)
    if name == scheduling.FOREIGN_HOLD or any(family.has(event) for family in automatic):
        return None
    return name.removeprefix("hold/")  # a site's own


def pause_id(event: Event) -> str | None:
    """Return the id of an operator's pause, or None for the breaker's."""
    if not names.OPERATOR_PAUSES.has(event):
        return None
    return id_for_pause(event.user, event.payload.get("reason", ""))


def operator_holds(node: NodeState) -> list[OpenHold]:
    return [each for each in node.all(scheduling.NODE_HELD) if names.OPERATOR_HOLDS.has(each.event)]


def ends_at(event: Event, lasts_s: float | None) -> float | None:
    """When a hold or a silence lapses, on the bus's clock."""
    return None if lasts_s is None else event.stored.timestamp() + lasts_s
