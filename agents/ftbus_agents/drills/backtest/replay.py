"""Runs one configuration through one scenario."""

import math
from collections.abc import Callable
from functools import partial

from ftbus import Event, catalog
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.configuration import BUILTIN, Configuration
from ftbus_agents.drills.backtest.node import Node
from ftbus_agents.drills.backtest.people import People
from ftbus_agents.drills.backtest.scenario import Fault, Scenario
from ftbus_agents.drills.backtest.schedulers import Builtin, Managed, Scheduler
from ftbus_agents.drills.backtest.site import START, Site
from ftbus_agents.drills.backtest.tally import Result, Tally
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.repair.planner import RepairPlanner

_SCHEDULING = catalog.scheduling.NODE_HELD.space


class Replay:
    def __init__(self, scenario: Scenario, configuration: Configuration) -> None:
        self._scenario = scenario
        self.site = site = Site()
        kind = catalog.npu.NPU_INVENTORY
        inventories = scenario.inventories.items()
        site.publish(
            (kind.draft(each, node=name, condition="inventory") for name, each in inventories),
            Role.AGENT,
        )
        self._tally = tally = Tally(site, scenario)
        self._workload = jobs = Workload(site, scenario, tally, guards_act=configuration.guards_act)
        self._nodes = {
            name: Node(name, site, scenario, configuration, jobs)
            for name in dict.fromkeys(each.node for each in scenario.faults)
        }
        backend = Builtin if configuration.backend == BUILTIN else Managed
        self._scheduler: Scheduler = backend(site, configuration.scheduler, jobs)
        self._resets = RepairPlanner(configuration.reset)
        self._resets_stale = True
        self._scheduler_due = self._resets_due = math.inf
        People(
            site, self._nodes, jobs, self._scheduler, tally, scenario.assumptions.response_time_s
        )
        site.on_any.append(self._note_change)
        site.on(catalog.resets.RESET_ORDERED, partial(self._tell_node, Node.follow_orders))
        site.on(catalog.resets.NODE_PARDONED, partial(self._tell_node, Node.pardon))

    def run(self, on_fault: Callable[[], None] = lambda: None) -> Result:
        site, end = self.site, START + self._scenario.duration_s
        self._settle()
        for fault in self._scenario.faults:
            site.at(START + fault.start_s, partial(self._begin, fault, on_fault))
            site.at(START + fault.end_s, partial(self._nodes[fault.node].end, fault))
        while (moment := min(site.next_timer, self._scheduler_due, self._resets_due)) <= end:
            site.now = max(site.now, moment)
            self._settle()
        site.now = end
        self._workload.finish()
        return self._tally.result()

    def _begin(self, fault: Fault, on_fault: Callable[[], None]) -> None:
        self._tally.counts.faults += 1
        self._nodes[fault.node].begin(fault)
        on_fault()

    def _note_change(self, event: Event) -> None:
        # Jobs come and go mostly on nodes where the reset planner has nothing to decide.
        if event.space != _SCHEDULING or event.node in self.site.troubled:
            self._resets.hear(event)
            self._resets_stale = True

    def _tell_node(self, action: Callable[[Node], None], event: Event) -> None:
        self.site.after(0, partial(action, self._nodes[event.node or ""]))

    def _settle(self) -> None:
        """Time stands still until nobody has anything more to say."""
        faults = self._tally.counts.faults
        self.site.run_timers()
        if self._tally.counts.faults > faults + 1:
            # Both see a burst at once, so that its job is blamed before it has been moved.
            self._schedule()
            self._plan_resets()
            self.site.run_timers()
        while self._schedule() or self._plan_resets():
            self.site.run_timers()

    def _schedule(self) -> bool:
        """False if no round was due."""
        if due := self._scheduler.stale or self._scheduler_due <= self.site.now:
            self._scheduler_due = self._scheduler.decide() or math.inf
        return due

    def _plan_resets(self) -> bool:
        if due := self._resets_stale or self._resets_due <= self.site.now:
            self._resets_stale = False
            decision = self._resets.decide(self.site.fleet, self.site.now)
            self._resets_due = decision.wake_at or math.inf
            self.site.publish(decision.drafts)
        return due
