"""What the open conditions say about a node's reboot, power cycle or burn-in.

The controller, the scheduler, the agent and the console all read it here. docs/repairs.md gives
the rules as users see them.
"""

from typing import Any

from ftbus import Event, catalog
from ftbus.health import Problem
from ftbus.hostlist import ranges
from ftbus_agents.fleet.resets import manual_hold
from ftbus_agents.fleet.state import NodeState, OpenCondition

repairs = catalog.repairs

BOOTS: tuple[repairs.NodeRemedy, ...] = ("reboot", "power-cycle")  # the ladder above a reset
PARTICIPLES = {
    "reset": "reset",
    "reboot": "rebooted",
    "power-cycle": "power-cycled",
    "burn-in": "burnt in",
}


def target_of(problem: Problem) -> repairs.RepairTarget:
    return repairs.RepairTarget(
        code=problem.code, device=problem.device, component=problem.component
    )


def describe(target: repairs.RepairTarget) -> str:
    """Word a target, as in "80E18005 on chip 3"."""
    where = target.component or ("the node" if target.device is None else f"chip {target.device}")
    return f"{target.code} on {where}" if target.code else f"the isolation of {where}"


def open_targets(node: NodeState) -> set[repairs.RepairTarget]:
    return {target_of(each) for each in node.problems if each.kind != "probe"}


def boot_id_of(node: NodeState) -> str | None:
    return node.outline.boot_id if node.outline else None


def can_carry_out(node: NodeState, remedy: str) -> bool:
    """Whether the node's agent has said that it can. A released agent says nothing."""
    inventory = node.outline
    return bool(inventory and inventory.boot_id and remedy in (inventory.remedies or ()))


def why_unable(node: NodeState, remedy: str) -> str | None:
    if can_carry_out(node, remedy):
        return None
    if boot_id_of(node) and remedy in ("reboot", "burn-in"):
        key = remedy.replace("-", "_")
        return f"the node's health file has no {key} command under [remedies]"
    return "the node's agent is of an older release"


def why_not_possible(node: NodeState, ask: repairs.RepairAsk, user: str | None) -> str | None:
    """Say what about the node itself rules out an operator's request. Their own hold does not."""
    if node.lost or node.inventory is None:
        return "the node's agent is silent"
    if node.in_maintenance:
        return "the node is in maintenance"
    if why := why_unable(node, ask.remedy):
        return why
    if ask.remedy == "reboot" and ask.boot_id != boot_id_of(node):
        return "the node has booted since the request was made"
    if ask.remedy != "reset":
        return manual_hold(node, unless_by=user)
    chips = [chip for chip in node.inventory.chips if chip.device in ask.devices]
    if not chips or any({chip.device, *chip.reset_group} != set(ask.devices) for chip in chips):
        return f"chips {ranges(ask.devices)} are not one of the node's reset groups"
    if stuck := next((chip for chip in chips if chip.cannot_reset), None):
        return f"chip {stuck.device} cannot be reset: {stuck.cannot_reset}"
    return manual_hold(node, ask.devices, unless_by=user)


def asker(node: NodeState, asked: str | None) -> str | None:
    """Return the user who made the open request with this id."""
    asks = (each.event for each in node.all(repairs.REPAIR_ASKED))
    return next((each.user or "" for each in asks if each.id == asked), None)


def has_begun(node: NodeState, order: OpenCondition[repairs.RepairOrder]) -> bool:
    """Whether the remedy may be happening. A power cycle begins with the controller's call."""
    is_cycle = order.payload.remedy == "power-cycle"
    marks = node.all(repairs.POWER_CYCLE_STARTED if is_cycle else repairs.REPAIR_ACCEPTED)
    return any(each.payload.order == order.event.id for each in marks)


def reboot_under_way(node: NodeState) -> OpenCondition[repairs.RepairOrder] | None:
    """Return the reboot or power cycle that has begun, and that explains a silent agent."""
    orders = (each for each in node.all(repairs.REPAIR_ORDERED) if each.payload.remedy in BOOTS)
    return next((each for each in orders if has_begun(node, each)), None)


def history_of(node: NodeState) -> OpenCondition[repairs.RepairHistory] | None:
    return next(iter(node.all(repairs.REPAIR_RECORDED)), None)


def is_being_rebooted(node: NodeState) -> bool:
    """Whether a reboot or a power cycle has begun, and no new boot has been seen through yet."""
    record = history_of(node)
    unfinished = record.payload.unfinished if record else None
    return bool(reboot_under_way(node) or (unfinished and unfinished.boot_id == boot_id_of(node)))


def why_burn_in(node: NodeState) -> tuple[str, Event] | None:
    """Say why the node must pass a burn-in before it takes work, with the event that shows it.

    The end of a repair shows here with the very event that ends its problem. So the scheduler
    never sees the node free in between, however late the controller is.
    """
    if record := history_of(node):
        history = record.payload
        if history.burn_in_due:
            return history.burn_in_due, record.event
        still_open = open_targets(node) if history.awaited else set()
        if over := [each for each in history.awaited if each not in still_open]:
            return f"{describe(over[0])} is over"[: repairs.LONGEST_TEXT], record.event
    for inventory in node.all(catalog.npu.NPU_INVENTORY):
        if replaced := inventory.outline and inventory.outline.replaced:
            reason = f"a new card is at chip {ranges(replaced)}"
            return reason[: repairs.LONGEST_TEXT], inventory.event
    return None


def progress_of(node: NodeState, step: OpenCondition[Any]) -> str:
    """Word how far a plan or a request has come, for a reset too."""
    remedy, step_id = getattr(step.payload, "remedy", "reset"), step.event.id
    if hasattr(step.payload, "obstacle"):
        return f"the {remedy} waits: {step.payload.reason}"
    orders: tuple[OpenCondition[Any], ...]
    refusals: tuple[OpenCondition[Any], ...]
    orders = (*node.all(repairs.REPAIR_ORDERED), *node.all(catalog.resets.RESET_ORDERED))
    refusals = (*node.all(repairs.REPAIR_REFUSED), *node.all(catalog.resets.RESET_REFUSED))
    for order in (each for each in orders if each.payload.request == step_id):
        for refusal in (each for each in refusals if each.payload.order == order.event.id):
            return f"the node refuses the {remedy}, and is asked again: {refusal.payload.reason}"
        return f"the {remedy} is under way"
    if any(each.payload.request == step_id for each in node.all(catalog.scheduling.GROUP_DRAINED)):
        return f"it is drained, and the {remedy} is about to be ordered"
    return f"it is being drained for the {remedy}"


def what_was_tried(node: NodeState, target: repairs.RepairTarget) -> str:
    """Word the node's recent reboots for a fault, as in "a reboot and a power cycle"."""
    record = history_of(node)
    attempts = record.payload.attempts if record else ()
    tried = dict.fromkeys(each.remedy for each in attempts if target in each.faults)
    return " and ".join(f"a {remedy.replace('-', ' ')}" for remedy in tried)
