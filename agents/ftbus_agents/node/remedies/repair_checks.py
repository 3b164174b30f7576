"""The node's own checks before a reboot, a power cycle or a burn-in. This module does no I/O.

As with a reset, the controller has made most of them already. The node makes them again because
the order may have waited, and because it knows things that have not yet reached the bus.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ftbus import Draft
from ftbus.events.catalog import Kind, repairs, scheduling
from ftbus_agents.fleet.repairs import asker, describe
from ftbus_agents.fleet.resets import in_use, manual_hold
from ftbus_agents.fleet.state import NodeState
from ftbus_agents.node.remedies.record import OrderKinds, TakenOrder
from ftbus_agents.node.remedies.reset_checks import why_stale

TakenRepair = TakenOrder[repairs.RepairOrder]

REPAIR_KINDS = OrderKinds(
    repairs.REPAIR_ORDERED, (repairs.REPAIR_DONE, repairs.REPAIR_FAILED, repairs.REPAIR_REFUSED)
)
_USERS_NAMED = 8


@dataclass(frozen=True, slots=True)
class RepairFacts:
    """What the node knows at this moment."""

    now: float  # on the bus's clock
    bus: NodeState | None  # None while the view may be stale
    boot_id: str
    remedies: Collection[str]  # those that it can carry out
    faults: Collection[repairs.RepairTarget]
    users: Collection[str] = ()  # the jobs and processes that it sees on itself
    sees_holders: bool = True  # False: the driver does not say who has the chips open
    in_maintenance: bool = False
    restored_at: float | None = None  # when the broker's store was restored from a backup


def refusal(taken: TakenRepair, facts: RepairFacts) -> str | None:
    """Return why the order must not be carried out now, or None if it may be."""
    order, bus = taken.order, facts.bus
    if order.boot_id != facts.boot_id:
        return "the order is for another boot of the node"
    if bus is None:
        return "the agent is cut off from the bus"
    if order.remedy not in facts.remedies:
        return f"the node's health file has no command for a {order.remedy}"
    orders = (e for e in bus.all(repairs.REPAIR_ORDERED) if e.event.id == taken.order_id)
    if any(each.stored_at < (facts.restored_at or 0.0) for each in orders):
        return "the order is from a backup"
    stale = why_stale(taken, bus, facts.now, repairs.REPAIR_ORDERED, repairs.REPAIR_REQUESTED)
    if reason := stale or _unsafe(order, facts, bus):
        return reason
    is_mended = order.faults and not unmended(order, facts.faults)
    return "the fault is no longer open" if is_mended and not order.asked else None


def _unsafe(order: repairs.RepairOrder, facts: RepairFacts, bus: NodeState) -> str | None:
    """Say who or what the remedy could harm."""
    if facts.in_maintenance or bus.in_maintenance:
        return "the node is in maintenance"
    if hold := manual_hold(bus, unless_by=asker(bus, order.asked)):
        return hold
    if facts.users:
        return f"the node is in use by {', '.join(sorted({*facts.users})[:_USERS_NAMED])}"
    if use := in_use(bus, None):
        return f"the node is {use}"
    # A dead driver is a common reason to reboot. Then the scheduler's word has to do.
    drains = (each.payload.request for each in bus.all(scheduling.GROUP_DRAINED))
    if not facts.sees_holders and order.request not in drains:
        return (
            "the driver does not list the processes on the chips, and no scheduler has drained it"
        )
    return None


def is_open(taken: TakenRepair, bus: NodeState) -> bool:
    """Whether the order still waits for the node's answer."""
    orders = (each.event.id for each in bus.all(repairs.REPAIR_ORDERED))
    answered = (each.payload.order for kind in REPAIR_KINDS.results for each in bus.all(kind))
    return taken.order_id in orders and taken.order_id not in answered


def is_under_way(taken: TakenRepair, bus: NodeState) -> bool:
    """Whether the bus shows that the order was taken up, whatever the node's own record says."""
    marks = (*bus.all(repairs.REPAIR_ACCEPTED), *bus.all(repairs.POWER_CYCLE_STARTED))
    return any(each.payload.order == taken.order_id for each in marks)


def acceptance(taken: TakenRepair, node: str) -> Draft:
    progress = repairs.RepairProgress(order=taken.order_id, remedy=taken.order.remedy)
    condition = f"accepted/{taken.order_id}"
    return repairs.REPAIR_ACCEPTED.draft(
        progress, node=node, condition=condition, cause=taken.order_id
    )


def result(
    taken: TakenRepair, kind: Kind[repairs.RepairResult], node: str, reason: str, **details: Any
) -> Draft:
    """Return the event that answers an order. `details` are fields of its payload."""
    payload = repairs.RepairResult(
        order=taken.order_id,
        remedy=taken.order.remedy,
        reason=reason[: repairs.LONGEST_TEXT],
        **details,
    )
    return kind.draft(payload, node=node)


def unmended(order: repairs.RepairOrder, faults: Collection[repairs.RepairTarget]) -> str | None:
    """Name the order's faults that are open. Any other is a new fault."""
    return ", ".join(describe(each) for each in order.faults if each in faults) or None
