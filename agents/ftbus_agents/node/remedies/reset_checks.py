"""The node's own checks before a reset, and its verdict afterwards. This module does no I/O.

The controller has made most of these checks already. The node makes them again because the order
may have waited, and because it knows things that have not yet reached the bus.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ftbus import Draft
from ftbus.events.catalog import Kind, npu, resets
from ftbus.health import RESET_LEVELS
from ftbus.hostlist import ranges
from ftbus_agents.fleet.repairs import asker
from ftbus_agents.fleet.resets import in_use, manual_hold, same_chip
from ftbus_agents.fleet.state import NodeState
from ftbus_agents.node.remedies.record import OrderKinds, TakenOrder

TakenReset = TakenOrder[resets.ResetOrder]

RESET_KINDS = OrderKinds(
    resets.RESET_ORDERED, (resets.RESET_DONE, resets.RESET_FAILED, resets.RESET_REFUSED)
)
_MOST_DEVICES = 256


@dataclass(frozen=True, slots=True)
class ResetFacts:
    """What the node knows at this moment."""

    now: float  # on the bus's clock
    bus: NodeState | None  # None while the view may be stale
    chips: Sequence[npu.Chip]
    faults: Collection[npu.Fault]
    unreadable: Collection[int | None] = ()  # None is the driver
    maybe_booting: Collection[int] = ()
    jobs: Collection[tuple[int, str]] = ()  # devices, and the jobs whose processes are on them
    in_maintenance: bool = False


def refusal(taken: TakenReset, facts: ResetFacts) -> str | None:
    """Return why the order must not be carried out now, or None if it may be."""
    if facts.bus is None:
        return "the agent is cut off from the bus"
    stale = why_stale(taken, facts.bus, facts.now, resets.RESET_ORDERED, resets.RESET_REQUESTED)
    return stale or _unsafe(taken.order, facts, facts.bus) or _needless(taken.order, facts)


def why_stale(
    taken: TakenOrder[Any], bus: NodeState, now: float, orders: Kind[Any], requests: Kind[Any]
) -> str | None:
    """Say why an order, of any remedy, no longer stands."""
    if now > taken.order.start_by:
        return "the order is too old"
    if not any(each.event.id == taken.order_id for each in bus.all(orders)):
        return "the order is no longer open"
    if not any(each.event.id == taken.order.request for each in bus.all(requests)):
        return "the order's request is no longer open, so the group may not be held"
    if taken.order.asked and asker(bus, taken.order.asked) is None:
        return "the operator has withdrawn the request"
    return None


def _unsafe(order: resets.ResetOrder, facts: ResetFacts, bus: NodeState) -> str | None:
    """Say who or what a reset could harm."""
    if facts.in_maintenance or bus.in_maintenance:
        return "the node is in maintenance"
    if hold := manual_hold(bus, order.devices, unless_by=asker(bus, order.asked)):
        return hold
    if jobs := sorted({job for device, job in facts.jobs if device in order.devices}):
        return f"the group is in use by {', '.join(jobs[:8])}"
    if use := in_use(bus, order.devices):
        return f"the group is {use}"
    if silent := [device for device in order.devices if device in facts.maybe_booting]:
        return f"device {silent[0]} has not answered since the agent started, and may be booting"
    return None


def _needless(order: resets.ResetOrder, facts: ResetFacts) -> str | None:
    """Say why the reset would not mend what it was ordered for."""
    chips = {chip.device: chip for chip in facts.chips}
    # An operator's reset needs no fault, but its chips must be a group that can be reset.
    asked_for = [resets.Target(device=each, code="") for each in order.devices if order.asked]
    for target in (*order.faults, *asked_for):
        chip = chips.get(target.device)
        if chip is None or not same_chip(target, chip):
            return f"device {target.device} is not the chip that had the fault"
        if chip.cannot_reset:
            return f"device {target.device} cannot be reset: {chip.cannot_reset}"
        if {chip.device, *chip.reset_group} != set(order.devices):
            return f"device {target.device} resets with devices {ranges(chip.reset_group)}"
    still_open = {(each.device, each.code) for each in facts.faults if each.level in RESET_LEVELS}
    devices = [each.device for each in order.faults if (each.device, each.code) in still_open]
    if not (devices := devices or [each.device for each in asked_for]):
        return "the fault is no longer open"
    if None in facts.unreadable or all(device in facts.unreadable for device in devices):
        return f"device {devices[0]} cannot be read"
    return None


def result(taken: TakenReset, kind: Kind[resets.ResetResult], node: str, **details: Any) -> Draft:
    """Return the event that answers an order. `details` are fields of its payload."""
    devices = taken.order.devices[:_MOST_DEVICES]  # so that even an absurd order can be refused
    payload = resets.ResetResult(order=taken.order_id, devices=devices, **details)
    return kind.draft(payload, node=node)


def unmended(order: resets.ResetOrder, active: Mapping[int, Collection[str]]) -> str | None:
    """Name the order's faults that outlived the reset. Any other active code is a new fault."""
    left = [each for each in order.faults if each.code in active.get(each.device, ())]
    return "; ".join(f"device {each.device} still has code {each.code}" for each in left) or None
