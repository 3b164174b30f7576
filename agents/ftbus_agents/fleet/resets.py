"""The checks before a reset that the controller makes, and that the node then makes again."""

from collections.abc import Collection

from ftbus import catalog
from ftbus.hostlist import ranges
from ftbus_agents.fleet.holds import operator_holds
from ftbus_agents.fleet.state import NodeState

scheduling = catalog.scheduling

_JOBS_NAMED = 8


def manual_hold(
    node: NodeState, devices: Collection[int] | None = None, *, unless_by: str | None = None
) -> str | None:
    """Describe a person's hold on these chips, or with None on any part of the node.

    Someone may be working there, so nothing is reset. `unless_by` is an operator who has asked
    for the remedy, and whose own holds are therefore no reason against it.
    """
    for each in operator_holds(node):
        held = each.payload.devices
        if unless_by is not None and each.event.user == unless_by:
            continue
        if held is None:
            return f"an operator holds the node: {each.payload.reason}"
        if devices is None or any(device in devices for device in held):
            return f"an operator holds chip {ranges(held)}: {each.payload.reason}"
    if foreign := node.get(scheduling.NODE_HELD, node.name, scheduling.FOREIGN_HOLD):
        return f"someone else has drained or cordoned the node: {foreign.payload.reason}"
    return None


def in_use(node: NodeState, devices: Collection[int] | None) -> str | None:
    """Name the jobs that the bus shows on these chips, as in "in use by llama".

    None stands for the whole node, with its jobs that have no chip.
    """
    users = [
        job
        for chips, job, _ in node.chip_users()
        if devices is None or any(each in devices for each in chips)
    ]
    if devices is None:
        reports = node.all(scheduling.RANKS_REPORTED)
        users += [each.event.job for each in reports if None in each.payload.statuses.values()]
    jobs = sorted({job or "a job with no name" for job in users})
    return f"in use by {', '.join(jobs[:_JOBS_NAMED])}" if jobs else None


def same_chip(
    one: catalog.resets.Target | catalog.resets.Isolation,
    other: catalog.resets.Target | catalog.npu.Chip,
) -> bool:
    """Compare chips by die id, so that history stays with a card, or by slot if one has none."""
    if one.die_id and other.die_id:
        return one.die_id == other.die_id
    return one.device == other.device
