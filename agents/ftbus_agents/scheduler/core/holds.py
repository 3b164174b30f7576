"""Keeps new work off the chips that are not available.

fleet/availability.py says which chips those are. A hold then takes two passes: the first records
it on the bus as NODE_HELD, and the second has the back end enforce what is on record.
"""

import functools
import re
from collections.abc import Iterable

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.availability import RESTRICTED_NODES, HoldReason
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.names import SCHEDULER_HOLDS
from ftbus_agents.fleet.state import ConditionSet, NodeState, names_of
from ftbus_agents.scheduler.core.cluster import HoldNode, Host, ReleaseNode
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_OUR_PREFIXES = tuple(family.prefix for family in SCHEDULER_HOLDS)
_RECORDS = names_of(scheduling.NODE_HELD, scheduling.HOLD_PLANNED)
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


class HoldKeeper:
    """Records, plans and enforces holds. `unheld` has the nodes whose hold is not yet in force."""

    def __init__(self) -> None:
        self.unheld: set[str] = set()

    def reconcile(self, run: SchedulerPass, nodes: Iterable[str]) -> None:
        restricted, recorded = RESTRICTED_NODES.of(run.fleet), RECORDED_HOLDS.of(run.fleet)
        if run.fleet.nodeless.has_any(_RECORDS):
            _keep_open(run, run.fleet.nodeless, [], [])
        for name in nodes:
            self.unheld.discard(name)
            node, host = run.fleet.node(name), run.cluster.hosts.get(name)
            is_free = host is None or (host.held is None and host.foreign is None)
            if is_free and (
                node.is_untroubled or not (name in restricted or node.has_any(_RECORDS))
            ):
                continue
            found = restricted[name].found if host and name in restricted else ()
            acts = run.acts_on(name)
            acting, planned = (found, ()) if acts else ((), found)
            drafts = [_draft(name, each, planned=False) for each in acting]
            plans = [_draft(name, each, planned=True) for each in planned]
            _keep_open(run, node, drafts + _foreign_hold(node, host), plans)
            if host and acts:
                if not all(host.bars(frozenset(e.devices) if e.devices else None) for e in acting):
                    self.unheld.add(name)
                _enforce(run, node, host, recorded.get(name), is_about_to_be_held=bool(acting))


def _draft(node: str, hold: HoldReason, *, planned: bool) -> Draft:
    return _drafted(node, hold.condition, hold.reason, hold.devices, hold.cause.id, planned)


@functools.lru_cache(maxsize=64)  # a node is looked at in several passes in a row
def _drafted(
    node: str,
    condition: str,
    reason: str,
    devices: tuple[int, ...] | None,
    cause: str,
    planned: bool,
) -> Draft:
    kind = scheduling.HOLD_PLANNED if planned else scheduling.NODE_HELD
    payload = scheduling.Hold(reason=reason, devices=devices)
    name = f"plan/{condition}" if planned else condition
    return kind.draft(payload, node=node, condition=name, cause=cause)


def _foreign_hold(node: NodeState, host: Host | None) -> list[Draft]:
    """Record someone else's drain even without --act: it is a report, and keeps resets away."""
    if host is None or host.foreign is None or not node.conditions:
        return []
    hold = scheduling.Hold(reason=host.foreign[:1000])
    return [scheduling.NODE_HELD.draft(hold, node=node.name, condition=scheduling.FOREIGN_HOLD)]


def _keep_open(
    run: SchedulerPass, current: ConditionSet, holds: list[Draft], plans: list[Draft]
) -> None:
    if (held := current.all(scheduling.NODE_HELD)) or holds:
        ours = [each for each in held if _may_end(run, each.event)]
        run.keep_open(ours, holds, scheduling.NODE_RELEASED)
    run.keep_open(current.all(scheduling.HOLD_PLANNED), plans, scheduling.SCHEDULING_CLOSED)


def _may_end(run: SchedulerPass, held: Event) -> bool:
    if held.node is None or not (held.condition or "").startswith(_OUR_PREFIXES):
        return held.condition == scheduling.FOREIGN_HOLD
    # A hold from an earlier run with --act stays on record for as long as it stays in force.
    host = run.cluster.hosts.get(held.node)
    return run.acts_on(held.node) or host is None or host.held is None


def _enforce(
    run: SchedulerPass,
    node: NodeState,
    host: Host,
    hold: HoldNode | None,
    *,
    is_about_to_be_held: bool,
) -> None:
    """Make the cluster manager agree with the holds that are on the bus."""
    if hold:
        if not host.exclusive and (host.held != hold.reason or not host.bars(hold.devices)):
            run.decision.actions.append(hold)
    # No conditions may also mean a wiped store, so only the agent's word releases a node.
    elif host.held is not None and not is_about_to_be_held and node.ready:
        run.decision.actions.append(ReleaseNode(node.name))
