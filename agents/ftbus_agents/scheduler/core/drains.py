"""Finds the chips and nodes that are to be emptied, and says when they are.

Any hold can ask for that, with a `Drain` (fleet/availability.py): a reset or a repair that has been
requested, a problem with the impact `drain`, or an operator. `moves.py` evacuates the jobs.
"""

from ftbus import Draft, catalog
from ftbus.hostlist import ranges
from ftbus_agents.fleet import names
from ftbus_agents.fleet.availability import RESTRICTED_NODES, HoldReason
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

resets, scheduling = catalog.resets, catalog.scheduling

_HOLD_S = 60.0  # for the cluster manager to hold every node of a drain
_SETTLE_S = 2.0

Drains = dict[str, list[HoldReason]]  # by node: the holds that have a `Drain`


def find_drains(run: SchedulerPass) -> Drains:
    return {
        node: holds
        for node, availability in RESTRICTED_NODES.of(run.fleet).items()
        if (holds := [each for each in availability.holds if each.drain])
    }


def not_yet_held(run: SchedulerPass, drains: Drains) -> set[str]:
    """Return the nodes that an operator drains, and whose jobs may not be queued again yet.

    A job that leaves one node of a rack must not start on the next, and have to move twice. So
    all the nodes of one drain wait for each other's holds, though not for ever.
    """
    by_id: dict[str, list[tuple[str, HoldReason]]] = {}
    for node, holds in drains.items():
        for hold in holds:
            if hold.kind == "drain" and node in run.cluster.hosts and run.acts_on(node):
                by_id.setdefault(hold.condition, []).append((node, hold))
    waiting = set()
    for members in by_id.values():
        late = [(node, hold) for node, hold in members if not _is_held(run, node, hold)]
        fresh = any(not run.reached(hold.cause.stored.timestamp() + _HOLD_S) for _, hold in late)
        waiting |= {node for node, _ in (members if fresh else late)}
    return waiting


def evacuates(run: SchedulerPass, node: str, hold: HoldReason) -> bool:
    """Whether the jobs under this hold are to be asked to leave now."""
    if not (hold.drain and hold.drain.evacuate):
        return False
    if hold.drain.despite_pause:
        return True
    return not run.fleet.paused and _still_stands(run, node, hold) and _has_settled(run, node, hold)


def _has_settled(run: SchedulerPass, node: str, hold: HoldReason) -> bool:
    """Let a fault's hold stand for a moment before any job is disturbed.

    Faults that strike many nodes at one instant reach the bus one by one. Within this moment they
    become an outage, or trip the breaker, and then even the first nodes keep their jobs.
    """
    if hold.problem is None or not run.acts_on(node):
        return True
    held = run.fleet.get(scheduling.NODE_HELD, node, hold.condition)
    return held is not None and run.reached(held.stored_at + _SETTLE_S)


def _still_stands(run: SchedulerPass, name: str, hold: HoldReason) -> bool:
    """Rule out a request from a backup, unless the node's agent still has a fault for it."""
    if hold.cause.stored.timestamp() >= (run.settings.restored_at or 0.0):
        return True
    node = run.fleet.node(name)
    faults = {(each.device, each.code) for each in node.problems}
    if request := resets.RESET_REQUESTED.read(hold.cause):
        faults &= {(each.device, each.code) for each in request.faults}
    return bool(faults) and not node.lost


def reconcile_drains(run: SchedulerPass, drains: Drains) -> None:
    """Answer each request with GROUP_DRAINED, for as long as its chips are held and idle.

    A problem gets no answer, since nothing waits for one.
    """
    asked = [(node, hold) for node, holds in drains.items() for hold in holds if not hold.problem]
    jobs: dict[str, list[ManagedJob]] = {node: [] for node, _ in asked}
    for job in run.cluster.jobs if asked else ():
        for node in jobs.keys() & job.nodes:
            jobs[node].append(job)
    wanted = [
        _answer(run, node, hold)
        for node, hold in asked
        if _is_held(run, node, hold)
        and not any(job.may_use(node, hold.devices) for job in jobs[node])
    ]
    run.keep_open(run.fleet.all(scheduling.GROUP_DRAINED), wanted, scheduling.NODE_RELEASED)


def _is_held(run: SchedulerPass, node: str, hold: HoldReason) -> bool:
    """Whether the hold is both on record and in force."""
    host = run.cluster.hosts.get(node)
    return (
        host is not None
        and run.acts_on(node)
        and run.fleet.get(scheduling.NODE_HELD, node, hold.condition) is not None
        and host.bars(None if hold.devices is None else frozenset(hold.devices))
    )


def _answer(run: SchedulerPass, node: str, hold: HoldReason) -> Draft:
    inventory = run.fleet.node(node).inventory
    every_chip = tuple(chip.device for chip in inventory.chips) if inventory else ()
    drained = scheduling.Drained(
        devices=every_chip if hold.devices is None else hold.devices,
        request=hold.cause.id,
        whole_node=hold.devices is None or None,
    )
    name = ranges(drained.devices) if hold.kind == "reset" else hold.condition
    return scheduling.GROUP_DRAINED.draft(
        drained, node=node, condition=names.DRAINED_GROUPS.name(name), cause=hold.cause.id
    )
