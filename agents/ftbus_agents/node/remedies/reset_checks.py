"""The node's side of a reset, with no I/O: which orders are new, and its last checks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ftbus import Draft, catalog
from ftbus.health import RESET_LEVELS
from ftbus.hostlist import ranges
from ftbus_agents.fleet.resets import in_use, manual_hold, same_chip
from ftbus_agents.fleet.state import NodeState, OpenCondition

resets = catalog.resets

_ORDERS_KEPT = 64  # a node has one order open at a time


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """What the node knows at this moment."""

    now: float  # on the bus
    bus: NodeState | None  # None while the view may be stale
    chips: Sequence[catalog.npu.Chip]
    faults: Collection[catalog.npu.Fault]
    unreadable: Collection[int | None] = ()  # None is the driver
    maybe_booting: Collection[int] = ()
    jobs: Collection[tuple[int, str]] = ()  # devices, and the jobs whose processes are on them
    in_maintenance: bool = False


def refusal(order: OpenCondition[catalog.resets.ResetOrder], facts: NodeFacts) -> str | None:
    """Why the order must not be carried out now."""
    if facts.bus is None:
        return "the agent is cut off from the bus"
    return (
        _stale(order, facts.bus, facts.now)
        or _out_of_bounds(order.payload, facts, facts.bus)
        or _needless(order.payload, facts)
    )


def _stale(
    order: OpenCondition[catalog.resets.ResetOrder], bus: NodeState, now: float
) -> str | None:
    if now > order.payload.start_by:
        return "the order is too old"
    if not any(each.event.id == order.event.id for each in bus.all(resets.RESET_ORDERED)):
        return "the order is no longer open"
    if not any(each.event.id == order.payload.request for each in bus.all(resets.RESET_REQUESTED)):
        return "the order's request is no longer open, so the group may not be held"
    return None


def _out_of_bounds(
    order: catalog.resets.ResetOrder, facts: NodeFacts, bus: NodeState
) -> str | None:
    if facts.in_maintenance or bus.in_maintenance:
        return "the node is in maintenance"
    if hold := manual_hold(bus):
        return hold
    if jobs := sorted({job for device, job in facts.jobs if device in order.devices}):
        return f"the group is in use by {', '.join(jobs[:8])}"
    if use := in_use(bus, order.devices):
        return f"the group is {use}"
    if silent := [device for device in order.devices if device in facts.maybe_booting]:
        return f"device {silent[0]} has not answered since the agent started, and may be booting"
    return None


def _needless(order: catalog.resets.ResetOrder, facts: NodeFacts) -> str | None:
    chips = {chip.device: chip for chip in facts.chips}
    for target in order.faults:
        chip = chips.get(target.device)
        if chip is None or not same_chip(target, chip):
            return f"device {target.device} is not the chip that had the fault"
        if {chip.device, *chip.reset_group} != set(order.devices):
            return f"device {target.device} resets with devices {ranges(chip.reset_group)}"
    still_open = {(each.device, each.code) for each in facts.faults if each.level in RESET_LEVELS}
    devices = [each.device for each in order.faults if (each.device, each.code) in still_open]
    if not devices:
        return "the fault is no longer open"
    if None in facts.unreadable or all(device in facts.unreadable for device in devices):
        return f"device {devices[0]} cannot be read"
    return None


class Call(BaseModel):
    """An order for which the driver has been called, or may have been."""

    order_id: str
    order: catalog.resets.ResetOrder


class OrderBook(BaseModel):
    """The node's own record, which is what makes an order happen at most once.

    Store it after `begin` and before the call, and again together with each answer.
    """

    answered: list[str] = []
    calling: Call | None = None

    def next_order(self, bus: NodeState) -> OpenCondition[catalog.resets.ResetOrder] | None:
        # A result on the bus counts too: the record may have been wiped.
        kinds = (resets.RESET_DONE, resets.RESET_FAILED, resets.RESET_REFUSED)
        known = {*self.answered, *(each.payload.order for kind in kinds for each in bus.all(kind))}
        orders = bus.all(resets.RESET_ORDERED)
        return next((each for each in orders if each.event.id not in known), None)

    def begin(self, call: Call) -> None:
        self.calling = call

    def answer(self, call: Call, kind: catalog.Kind[Any], node: str, **details: Any) -> Draft:
        self.calling = None
        self.answered = [*self.answered, call.order_id][-_ORDERS_KEPT:]
        result = resets.ResetResult(order=call.order_id, devices=call.order.devices, **details)
        return kind.draft(
            result, node=node, condition=f"result/{call.order_id}", cause=call.order_id
        )


def unmended(order: catalog.resets.ResetOrder, active: Mapping[int, Collection[str]]) -> str | None:
    """Which of the order's faults outlived the reset. Any other code is a new fault."""
    left = [each for each in order.faults if each.code in active.get(each.device, ())]
    return "; ".join(f"device {each.device} still has code {each.code}" for each in left) or None
