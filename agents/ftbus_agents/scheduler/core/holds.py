"""Keeps new work off the chips that are not available.

fleet/availability.py says which chips those are. A hold then takes two passes: the first records
it on the bus as NODE_HELD, and the second has the back end enforce what is on record.
"""

import functools
import re

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.names import SCHEDULER_HOLDS
from ftbus_agents.fleet.state import NodeState
from ftbus_agents.scheduler.core.cluster import HoldNode, ReleaseNode
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_REASON_CHARS = 200
_UNPRINTABLE = re.compile(r"[^ -~]")


def _merged_hold(node: NodeState) -> HoldNode | None:
    """Merge the node's recorded holds, an operator's too, since a cluster manager takes one."""
    recorded = node.all(scheduling.NODE_HELD)
    holds = [each.payload for each in recorded if each.event.condition != scheduling.FOREIGN_HOLD]
    if not holds:
        return None
    text = "; ".join(sorted(hold.reason for hold in holds))
    line = _UNPRINTABLE.sub("?", text)[:_REASON_CHARS].strip()
    whole = any(hold.devices is None for hold in holds)
    devices = frozenset(device for hold in holds for device in hold.devices or ())
    return HoldNode(node.name, line or "held", None if whole else devices)


RECORDED_HOLDS = NodeIndex(_merged_hold, [scheduling.NODE_HELD])


def reconcile_holds(run: SchedulerPass) -> set[str]:
    """Record, plan and enforce holds, and return the nodes whose hold is not yet in force."""
    acting, planned, unheld = [], [], set()
    for node, availability in RESTRICTED_NODES.of(run.fleet).items():
        host = run.cluster.hosts.get(node)
        for hold in availability.found if host else ():
            fields = node, hold.condition, hold.reason, hold.devices, hold.cause.id
            if not run.acts_on(node):
                planned.append(_draft(*fields, planned=True))
                continue
            acting.append(_draft(*fields, planned=False))
            if host and not host.bars(frozenset(hold.devices) if hold.devices else None):
                unheld.add(node)
    _record(run, acting)
    run.keep_open(run.fleet.all(scheduling.HOLD_PLANNED), planned, scheduling.SCHEDULING_CLOSED)
    _enforce(run, {draft.node for draft in acting})
    return unheld


@functools.lru_cache(maxsize=4096)  # each pass drafts every hold, and few are new
def _draft(
    node: str, name: str, reason: str, devices: tuple[int, ...] | None, cause: str, *, planned: bool
) -> Draft:
    kind = scheduling.HOLD_PLANNED if planned else scheduling.NODE_HELD
    hold = scheduling.Hold(reason=reason, devices=devices)
    return kind.draft(hold, node=node, condition=f"plan/{name}" if planned else name, cause=cause)


def _record(run: SchedulerPass, ours: list[Draft]) -> None:
    # Someone else's drain is recorded even without --act: it is a report, and keeps resets away.
    foreign = [
        scheduling.NODE_HELD.draft(
            scheduling.Hold(reason=host.foreign[:1000]),
            node=node,
            condition=scheduling.FOREIGN_HOLD,
        )
        for node, host in run.cluster.hosts.items()
        if host.foreign is not None and node in run.fleet.nodes
    ]
    current = (held for held in run.fleet.all(scheduling.NODE_HELD) if _may_end(run, held.event))
    run.keep_open(current, ours + foreign, scheduling.NODE_RELEASED)


def _may_end(run: SchedulerPass, held: Event) -> bool:
    if held.node is None or not any(family.has(held) for family in SCHEDULER_HOLDS):
        return held.condition == scheduling.FOREIGN_HOLD
    # A hold from an earlier run with --act stays on record for as long as it stays in force.
    host = run.cluster.hosts.get(held.node)
    return run.acts_on(held.node) or host is None or host.held is None


def _enforce(run: SchedulerPass, about_to_be_held: set[str | None]) -> None:
    """Make the cluster manager agree with the holds that are on the bus."""
    holds = RECORDED_HOLDS.of(run.fleet)
    for node, host in run.cluster.hosts.items():
        if (host.held is None and node not in holds) or not run.acts_on(node):
            continue
        if hold := holds.get(node):
            if not host.exclusive and (host.held != hold.reason or not host.bars(hold.devices)):
                run.decision.actions.append(hold)
        # No conditions may also mean a wiped store, so only the agent's word releases a node.
        elif node not in about_to_be_held and run.fleet.node(node).ready:
            run.decision.actions.append(ReleaseNode(node))
