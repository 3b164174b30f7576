"""Finds the chips and nodes that are to be emptied, and says when they are.

Any hold can ask for that, with a `Drain` (fleet/availability.py): a reset or a repair that has been
requested, a problem with the impact `drain`, or an operator. `moves.py` evacuates the jobs.
"""

from collections.abc import Iterable

from ftbus import Draft, catalog
from ftbus.hostlist import ranges
from ftbus_agents.fleet import names
from ftbus_agents.fleet.availability import RESTRICTED_NODES, HoldReason
from ftbus_agents.fleet.state import names_of
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.scope import PassScope

resets, scheduling = catalog.resets, catalog.scheduling

_HOLD_S = 60.0  # for the cluster manager to hold every node of a drain
_SETTLE_S = 2.0
_ANSWERS = names_of(scheduling.GROUP_DRAINED)

Drains = dict[str, list[HoldReason]]  # by node: the holds that have a `Drain`


class DrainKeeper:
    """Keeps each node's drains in `by_node`, and answers those that are done."""

    def __init__(self) -> None:
        self.by_node: Drains = {}
        self._late: set[str] = set()  # drained by an operator, and not yet held

    def update(self, run: SchedulerPass, nodes: Iterable[str]) -> None:
        restricted = RESTRICTED_NODES.of(run.fleet)
        for node in nodes:
            self._late.discard(node)
            self.by_node.pop(node, None)
            if node in restricted and (holds := [e for e in restricted[node].holds if e.drain]):
                self.by_node[node] = holds
                if any(_is_ours(run, node, e) and not _is_held(run, node, e) for e in holds):
                    self._late.add(node)

    def not_yet_held(self, run: SchedulerPass) -> set[str]:
        return _not_yet_held(run, self.by_node) if self._late else set()

    def answer(self, run: SchedulerPass, scope: PassScope) -> None:
        """Answer each request with GROUP_DRAINED, for as long as its chips are held and idle.

        A problem gets no answer, since nothing waits for one.
        """
        kind, closer = scheduling.GROUP_DRAINED, scheduling.NODE_RELEASED
        if not (self.by_node or run.fleet.has_any(_ANSWERS)):
            return
        run.keep_open(run.fleet.nodeless.all(kind), [], closer)
        for node in scope.nodes:
            if (state := run.fleet.nodes.get(node)) is None or state.is_untroubled:
                continue
            if not (node in self.by_node or state.all(kind)):
                continue
            jobs = [scope.jobs[key] for key in scope.attempts_on(node)]
            wanted = [
                _answer(run, node, hold)
                for hold in self.by_node.get(node, ())
                if not hold.problem and _is_held(run, node, hold)
                if not any(job.may_use(node, hold.devices) for job in jobs)
            ]
            run.keep_open(state.all(kind), wanted, closer)


def _is_ours(run: SchedulerPass, node: str, hold: HoldReason) -> bool:
    """Whether this is an operator's drain that this scheduler is to carry out."""
    return hold.kind == "drain" and node in run.cluster.hosts and run.acts_on(node)


def _not_yet_held(run: SchedulerPass, drains: Drains) -> set[str]:
    """Return the nodes that an operator drains, and whose jobs may not be queued again yet.

    A job that leaves one node of a rack must not start on the next, and have to move twice. So
    all the nodes of one drain wait for each other's holds, though not for ever.
    """
    by_id: dict[str, list[tuple[str, HoldReason]]] = {}
    for node, holds in drains.items():
        for hold in holds:
            if _is_ours(run, node, hold):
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
    every_chip = run.fleet.node(node).devices
    drained = scheduling.Drained(
        devices=every_chip if hold.devices is None else hold.devices,
        request=hold.cause.id,
        whole_node=hold.devices is None or None,
    )
    name = ranges(drained.devices) if hold.kind == "reset" else hold.condition
    return scheduling.GROUP_DRAINED.draft(
        drained, node=node, condition=names.DRAINED_GROUPS.name(name), cause=hold.cause.id
    )
