"""Simulates the site's operators, who do by hand whatever ftbus has left undone."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from ftbus import Event
from ftbus.events.catalog import bus, npu, repairs, resets, scheduling
from ftbus.events.event import Role
from ftbus_agents.console.operator import actions
from ftbus_agents.drills.backtest.accounting import Accounting
from ftbus_agents.drills.backtest.machine import WatchedNode
from ftbus_agents.drills.backtest.schedulers import ReplayScheduler
from ftbus_agents.drills.backtest.simulation import Simulation
from ftbus_agents.drills.backtest.workload import SimulatedAttempt, Workload
from ftbus_agents.fleet.repairs import history_of


class SimulatedOperators:
    """Reacts to each piece of trouble after the response time, if it is still there by then.

    The operators drain a node that kills jobs, restart a stopped job, resume after a breaker trip,
    release a repaired chip, and ask for a new burn-in once a failed node is mended. Each
    such step counts as an intervention. They leave a node that is held for its incidents alone,
    since the history does not say what would mend it.
    """

    def __init__(
        self,
        sim: Simulation,
        nodes: Mapping[str, WatchedNode],
        workload: Workload,
        scheduler: ReplayScheduler,
        accounts: Accounting,
    ) -> None:
        self._sim, self._nodes, self._workload = sim, nodes, workload
        self._scheduler, self._accounts = scheduler, accounts
        self._response_time_s = workload.assumed.response_time_s
        self._fatal_since: dict[str, float] = {}  # by node: since when no job survives there
        workload.on_fatal_chips.append(self._on_node_change)
        workload.on_stop.append(lambda attempt: self._later(partial(self._restart, attempt)))
        sim.on(scheduling.JOB_FINISHED, lambda event: self._later(partial(self._resubmit, event)))
        sim.on(bus.AUTOMATION_PAUSED, lambda event: self._later(partial(self._resume, event)))
        sim.on(resets.DEVICE_ISOLATED, lambda event: self._later(partial(self._release, event)))
        sim.on(npu.NPU_RECOVERED, lambda event: sim.after(0, partial(self._release, event)))
        sim.on(repairs.REPAIR_FAILED, lambda event: self._later(partial(self._retest, event)))

    def _later(self, action: Callable[[], None]) -> None:
        self._sim.after(self._response_time_s, action)

    def _on_node_change(self, node: str) -> None:
        if self._workload.fatal_chips[node]:
            self._fatal_since.setdefault(node, self._sim.now)
            self._later(partial(self._drain, node))
        else:
            del self._fatal_since[node]
            self._sim.after(0, partial(self._undrain, node))

    def _drain(self, node: str) -> None:
        """Drain a node that still kills jobs, unless ftbus already holds the bad chips."""
        due = self._fatal_since.get(node, math.inf) + self._response_time_s
        if self._sim.now < due or node in self._accounts.drained:
            return
        unheld = set(self._workload.fatal_chips[node])
        for hold in self._sim.fleet.nodes[node].all(scheduling.NODE_HELD):
            unheld -= set(hold.payload.devices or unheld)
        if unheld:
            self._accounts.counts.interventions += 1
            self._set_drained(node, True)

    def _undrain(self, node: str) -> None:
        if node in self._accounts.drained and node not in self._fatal_since:
            self._set_drained(node, False)

    def _set_drained(self, node: str, drained: bool) -> None:
        self._scheduler.set_drained(node, drained)
        self._accounts.set_drained(node, drained)

    def _restart(self, attempt: SimulatedAttempt) -> None:
        if not self._workload.is_current(attempt):
            return
        if not (attempt.dead or attempt.saved):  # it is still saving
            self._later(partial(self._restart, attempt))
            return
        for node in attempt.chips:
            self._drain(node)
        self._accounts.counts.interventions += 1
        self._scheduler.restart(attempt.job)

    def _resubmit(self, finished: Event) -> None:
        assert finished.job is not None
        self._accounts.counts.interventions += 1
        self._scheduler.restart(finished.job)

    def _resume(self, pause: Event) -> None:
        self._accounts.counts.interventions += 1
        self._sim.publish(actions.resuming([pause], "a person has looked"), Role.OPERATOR)

    def _retest(self, failure: Event) -> None:
        """Test a node again whose burn-in has failed, once a new one would pass."""
        assert failure.node is not None
        state = self._sim.fleet.nodes[failure.node]
        record = history_of(state)
        if not (record and record.payload.burn_in_failed) or state.all(repairs.REPAIR_ASKED):
            return
        if self._nodes[failure.node].fails_burn_in:
            self._later(partial(self._retest, failure))
            return
        self._accounts.counts.interventions += 1
        ask = repairs.RepairAsk(remedy="burn-in", reason="it is repaired")
        draft = repairs.REPAIR_ASKED.draft(ask, node=failure.node, condition="asked/node")
        self._sim.publish([draft], Role.OPERATOR)

    def _release(self, about: Event) -> None:
        """Release a node once its isolated chips are sound, and a person has had time to see it."""
        assert about.node is not None
        state, now = self._sim.fleet.nodes[about.node], self._sim.now
        isolated = [each for each in state.all(resets.DEVICE_ISOLATED) if not each.payload.lasts_s]
        faulty = {each.device for each in self._nodes[about.node].faults if each.code}
        # An event's time is rounded to the microsecond.
        seen_by = now - self._response_time_s + 1e-5
        if isolated and all(
            each.payload.device not in faulty and each.event.stored.timestamp() <= seen_by
            for each in isolated
        ):
            self._accounts.counts.interventions += 1
            # As a page advises, they release only the chips. So the node keeps its incidents.
            devices = sorted(each.payload.device for each in isolated)
            drafts = actions.releasing_chips(state, devices, "it is repaired")
            self._sim.publish(drafts, Role.OPERATOR)
