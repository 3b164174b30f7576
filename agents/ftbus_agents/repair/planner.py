"""The repair controller's pass over the fleet: which nodes to look at, and in what order."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ftbus import Event, catalog
from ftbus.health import Remedy
from ftbus_agents.control.lapses import end_lapsed
from ftbus_agents.control.outages import detect_outages, end_outages
from ftbus_agents.control.reconcile import Decision
from ftbus_agents.control.shared_pages import SharedPages
from ftbus_agents.fleet.indexes import set_member
from ftbus_agents.fleet.names import FAULT_HOLDS, SHARED_PAGES
from ftbus_agents.fleet.state import AnyCondition, Fleet, names_of
from ftbus_agents.repair.breaker import Breaker, Storm, withholds_pages
from ftbus_agents.repair.isolation import Isolator, concerns_isolation
from ftbus_agents.repair.node_pages import reconcile_fault_pages, reconcile_outage_pages
from ftbus_agents.repair.node_repair import NodeRepair, concerns_repair
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.pages import reconcile_pages
from ftbus_agents.repair.reconcile import Deferral, RepairPass
from ftbus_agents.repair.repair_pages import reconcile_repair_pages
from ftbus_agents.repair.repeats import RepeatRule
from ftbus_agents.repair.reset import ResetHandshake
from ftbus_agents.repair.settings import ResetSettings
from ftbus_agents.repair.verdicts import Verdicts

resets, repairs = catalog.resets, catalog.repairs


_ORDERS: tuple[catalog.Kind[Any], ...] = (resets.RESET_ORDERED, repairs.REPAIR_ORDERED)
_ANSWERS: tuple[catalog.Kind[Any], ...] = (
    resets.RESET_DONE, resets.RESET_FAILED, resets.RESET_REFUSED, repairs.REPAIR_ACCEPTED,
    repairs.POWER_CYCLE_STARTED, repairs.REPAIR_DONE, repairs.REPAIR_FAILED, repairs.REPAIR_REFUSED,
)  # fmt: skip
_ANSWER_NAMES = names_of(*_ANSWERS)

Views = dict[str, NodeView]  # the nodes that one pass looks at


class RepairPlanner:
    """The repair controller's decisions, as a `Controller`.

    All that it decides by is on the bus. What it keeps in memory only lets it skip the nodes that
    have not changed, so a new planner on the same fleet decides the same.
    """

    def __init__(self, settings: ResetSettings) -> None:
        self._settings = settings
        self._verdicts = Verdicts()
        self._breaker = Breaker()
        self._repeats = RepeatRule()
        self._pages = SharedPages(SHARED_PAGES)
        self._pause: Deferral | None = None
        self._storm: Storm | None = None
        self._unpaged: set[str] = set()  # nodes whose pages are withheld
        self._known: set[str] = set()  # those that were not untroubled when last looked at
        self._changed: dict[str, None] = {}  # a set of nodes, in a repeatable order
        self._wake_at: dict[str, float] = {}
        # The same times as a heap, with outdated ones among them. A record of incidents gives its
        # node one for weeks, so they are too many to scan in each pass.
        self._alarms: list[tuple[float, str]] = []
        self._troubled: set[str] = set()  # nodes for which a pause matters
        self._resetting: set[str] = set()  # with any remedy under way
        # Nodes that wait only for --max-concurrent, each with the time of its oldest fault.
        self._queue: dict[str, float] = {}
        self._last_view: NodeView | None = None  # a repair takes many passes over one node

    def hear(self, event: Event) -> None:
        """Nothing but the fleet is needed, and that tells which nodes have changed."""

    def decide(self, fleet: Fleet, now: float) -> Decision:
        whole = RepairPass(
            fleet, now, self._settings, self._settings.act, self._verdicts.job_is_to_blame
        )
        if detect_outages(whole):
            return whole.decision
        end_outages(whole)
        reconcile_outage_pages(whole)
        changed, self._changed = self._changed, {}
        for change in fleet.changes(self):
            for each in change:
                # The scheduler's holds follow each fault, and change no repair.
                if each and (node := each.header.node) and not _is_schedulers_hold(each):
                    changed[node] = None
        views: Views = {}
        self._look_at(fleet, views, self._of_interest(fleet, changed))
        if self._alarms and self._alarms[0][0] <= now:
            self._look_at(fleet, views, self._due_by(now))
        self._judge_fleet(views, whole)
        end_lapsed(whole)

        room = self._settings.max_concurrent - len(self._resetting)
        if self._queue:
            first = heapq.nsmallest(room, self._queue, key=self._place_in_queue)
            self._look_at(fleet, views, first)
        in_order = list(views.values())
        if len(in_order) > 1:
            in_order.sort(key=_oldest_fault_first)
        for view in in_order:
            room -= self._plan_node(view, whole, has_room=room > 0)
        self._pages.reconcile(whole)
        while self._alarms and self._wake_at.get(self._alarms[0][1]) != self._alarms[0][0]:
            heapq.heappop(self._alarms)
        if self._alarms:
            whole.reached(self._alarms[0][0])
        return whole.decision

    def _of_interest(self, fleet: Fleet, names: Iterable[str]) -> Iterator[str]:
        """Pass over the untroubled nodes, except once, to forget the trouble that one has had."""
        for name in names:
            node = fleet.node(name)
            if not node.is_untroubled:
                self._known.add(name)
                yield name
            elif name in self._known:
                self._known.remove(name)
                yield name
            else:
                self._breaker.update_untroubled(node)

    def _due_by(self, now: float) -> Iterator[str]:
        while self._alarms and self._alarms[0][0] <= now:
            due, name = heapq.heappop(self._alarms)
            if self._wake_at.get(name) == due:
                del self._wake_at[name]
                yield name

    def _set_alarm(self, name: str, due: float | None) -> None:
        if due is None:
            self._wake_at.pop(name, None)
        elif self._wake_at.get(name) != due:
            self._wake_at[name] = due
            heapq.heappush(self._alarms, (due, name))

    def _place_in_queue(self, name: str) -> tuple[float, str]:
        return self._queue[name], name

    def _look_at(self, fleet: Fleet, views: Views, names: Iterable[str]) -> None:
        """Add these nodes to the pass."""
        for name in names:
            if name not in views:
                resets_are_off = "reset" not in self._settings.remedies
                node, last = fleet.node(name), self._last_view
                view = NodeView(node, earlier=last, resets_are_off=resets_are_off)
                views[name] = self._last_view = view
                self._verdicts.update(view)
                set_member(self._resetting, name, view.under_way)

    def _judge_fleet(self, views: Views, whole: RepairPass) -> None:
        """Blame jobs and run the breaker. Either may bring more nodes into the pass."""
        self._look_at(whole.fleet, views, self._verdicts.reconcile(whole))
        for view in views.values():
            self._breaker.update(view, whole)
        pause = self._breaker.reconcile(whole)
        if pause != self._pause:
            self._pause = pause
            self._look_at(whole.fleet, views, self._troubled)
        if (storm := self._breaker.storm(whole, pause)) != self._storm:
            self._storm = storm
            self._look_at(whole.fleet, views, sorted(self._unpaged))
        self._look_at(whole.fleet, views, self._repeats.begin_pass(whole.fleet, pause))

    def _plan_node(self, view: NodeView, whole: RepairPass, *, has_room: bool) -> bool:
        """Decide the node's next steps, and return whether one of them requests a remedy."""
        name, settings = view.name, self._settings
        acts = settings.act and settings.only.matches(name, view.state.labels)
        run = RepairPass(whole.fleet, whole.now, settings, acts, whole.job_is_to_blame, self._pause)
        run.withholds_pages = withholds_pages(self._storm, view.state, run)
        set_member(self._unpaged, name, run.withholds_pages)
        groups = [ResetHandshake(view, each, run) for each in view.groups.values()]
        over_budget = [fault for each in groups for fault in each.faults_over_budget()]
        repair = NodeRepair(view, run, over_budget) if concerns_repair(view, over_budget) else None
        is_climbing = repair.ladder.is_climbing if repair else _is_on_no_ladder
        to_isolate: set[int] = set()
        if over_budget or concerns_isolation(view, run):
            stranded = [each for each in over_budget if not is_climbing(each.repair_target)]
            to_isolate = Isolator(view, run).reconcile(stranded)
        # A node gets one remedy at a time. The driver takes no second reset, so the node's other
        # groups wait undrained. A reboot goes first, since it mends those too.
        has_room = has_room and name not in self._resetting
        requested = queued = False
        if repair:
            repair.advance(room=has_room)
            requested, queued = repair.requested, repair.queued
        for each in groups:
            each.advance(room=has_room and not requested, to_isolate=to_isolate)
            requested |= each.requested
            queued |= each.queued
        _close_old_results(view, run)
        reconcile_pages(view, run, is_climbing)
        reconcile_fault_pages(view, run, is_climbing)
        if repair:
            reconcile_repair_pages(view, run, repair)
        self._repeats.reconcile(view, run)

        self._pages.update(name, run.wanted_pages)
        self._set_alarm(name, run.decision.wake_at)
        self._queue.pop(name, None)
        if queued and name not in self._resetting:
            self._queue[name] = _oldest_fault_first(view)[0]
        set_member(self._troubled, name, view.faults or view.groups or (repair and repair.is_due))
        if run.decision.drafts:  # if the broker refuses them all, no change will tell of it
            self._changed[name] = None
        whole.decision.drafts += run.decision.drafts
        return requested


def _is_on_no_ladder(target: repairs.RepairTarget) -> bool:
    return False


def _is_schedulers_hold(condition: AnyCondition) -> bool:
    if condition.kind != catalog.scheduling.NODE_HELD.name:
        return condition.kind == catalog.scheduling.HOLD_PLANNED.name
    return FAULT_HOLDS.has(condition.event) and not condition.payload.maintenance


def _close_old_results(view: NodeView, run: RepairPass) -> None:
    if not view.state.has_any(_ANSWER_NAMES):
        return
    orders = {each.event.id for kind in _ORDERS for each in view.state.all(kind)}
    for result in (each for kind in _ANSWERS for each in view.state.all(kind)):
        if result.payload.order not in orders:
            run.end(result, "its order is over")


def _oldest_fault_first(view: NodeView) -> tuple[float, str]:
    onsets = [each.target.since for group in view.groups.values() for each in group.faults]
    onsets += [each.since for each in view.state.problems if each.remedy is Remedy.REBOOT]
    return min(onsets, default=math.inf), view.name
