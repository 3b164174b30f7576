"""Runs one configuration through one scenario."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ftbus import Event, catalog
from ftbus_agents.drills.backtest.accounting import Accounting, ReplayResult
from ftbus_agents.drills.backtest.configuration import Configuration
from ftbus_agents.drills.backtest.machine import WatchedNode, as_installed
from ftbus_agents.drills.backtest.operators import SimulatedOperators
from ftbus_agents.drills.backtest.scenario import Scenario, SimulatedFault
from ftbus_agents.drills.backtest.schedulers import make_scheduler
from ftbus_agents.drills.backtest.simulation import START, Simulation
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.names import SCHEDULER_HOLDS
from ftbus_agents.repair.planner import RepairPlanner

_SCHEDULING = catalog.scheduling.NODE_HELD.space
_DERIVED = tuple(f"{plan}{each.prefix}" for each in SCHEDULER_HOLDS for plan in ("", "plan/"))


class Replay:
    """Wires the real controllers to the simulated nodes, jobs and operators, and runs the clock.

    For each controller it keeps whether anything has changed, and when it has asked to be woken.
    """

    def __init__(self, scenario: Scenario, configuration: Configuration) -> None:
        self._scenario = scenario
        self.sim = sim = Simulation()
        sim.install(scenario.inventories, partial(as_installed, health=configuration.health))
        self._accounts = accounts = Accounting(sim, scenario)
        guards_act = configuration.guards_act
        self._workload = jobs = Workload(sim, scenario, accounts, guards_act=guards_act)
        self._nodes = {
            name: WatchedNode(name, sim, scenario, configuration, jobs)
            for name in dict.fromkeys(each.node for each in scenario.faults)
        }
        self._scheduler = make_scheduler(sim, configuration, jobs)
        self._resets = RepairPlanner(
            replace(configuration.reset, nodes_with_bmc=frozenset(scenario.inventories))
        )
        self._resets_stale = True
        self._scheduler_due = self._resets_due = math.inf
        SimulatedOperators(sim, self._nodes, jobs, self._scheduler, accounts)
        sim.on_any.append(self._note_change)
        sim.on(catalog.resets.RESET_ORDERED, partial(self._tell_node, WatchedNode.follow_orders))
        sim.on(catalog.operators.FAULT_PARDONED, partial(self._tell_node, WatchedNode.pardon))
        repairs = catalog.repairs
        sim.on(repairs.REPAIR_ORDERED, partial(self._tell_node, WatchedNode.follow_repairs))
        sim.on(repairs.POWER_CYCLE_STARTED, partial(self._tell_node, WatchedNode.boot))

    def run(self, on_fault: Callable[[], None] = lambda: None) -> ReplayResult:
        """Play the history to its end. `on_fault` is called as each fault begins."""
        sim, end = self.sim, START + self._scenario.duration_s
        self._run_until_quiet()
        for fault in self._scenario.faults:
            sim.at(START + fault.start_s, partial(self._begin, fault, on_fault))
            sim.at(START + fault.end_s, partial(self._nodes[fault.node].end, fault))
        while (moment := min(sim.next_timer, self._scheduler_due, self._resets_due)) <= end:
            sim.now = max(sim.now, moment)
            self._run_until_quiet()
        sim.now = end
        self._workload.finish()
        return self._accounts.result()

    def _begin(self, fault: SimulatedFault, on_fault: Callable[[], None]) -> None:
        self._accounts.counts.faults += 1
        self._nodes[fault.node].begin(fault)
        on_fault()

    def _note_change(self, event: Event) -> None:
        # The repair planner is spared most of the scheduler's events: those about nodes with no
        # trouble, and the holds that only follow from the faults and from its own decisions.
        if event.space != _SCHEDULING or (
            event.node in self.sim.troubled and not (event.condition or "").startswith(_DERIVED)
        ):
            self._resets.hear(event)
            self._resets_stale = True

    def _tell_node(self, action: Callable[[WatchedNode], None], event: Event) -> None:
        self.sim.after(0, partial(action, self._nodes[event.node or ""]))

    def _run_until_quiet(self) -> None:
        """Run timers and controllers, with the clock stopped, until none has more to do."""
        faults = self._accounts.counts.faults
        self.sim.run_timers()
        if self._accounts.counts.faults > faults + 1:
            # Both see a burst at once, so that its job is blamed before it has been moved.
            self._schedule()
            self._plan_resets()
            self.sim.run_timers()
        while self._schedule() or self._plan_resets():
            self.sim.run_timers()

    def _schedule(self) -> bool:
        """Run a pass of the scheduler if one is due, and return whether one was."""
        if due := self._scheduler.stale or self._scheduler_due <= self.sim.now:
            self._scheduler_due = self._scheduler.decide() or math.inf
        return due

    def _plan_resets(self) -> bool:
        """Run a pass of the repair controller if one is due, and return whether one was."""
        if due := self._resets_stale or self._resets_due <= self.sim.now:
            self._resets_stale = False
            decision = self._resets.decide(self.sim.fleet, self.sim.now)
            self._resets_due = decision.wake_at or math.inf
            self.sim.publish(decision.drafts)
        return due
