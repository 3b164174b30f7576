"""Simulates a node's chips, under the agent's real fault grading and checks of a reset order."""

from functools import partial
from typing import Any

from ftbus import Draft, catalog
from ftbus.events.catalog import npu, operators, resets
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.configuration import Configuration
from ftbus_agents.drills.backtest.scenario import Scenario, SimulatedFault
from ftbus_agents.drills.backtest.simulation import Simulation
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.names import FINDINGS
from ftbus_agents.node.remedies import reset_checks
from ftbus_agents.node.remedies.record import OrderRecord
from ftbus_agents.node.remedies.reset_checks import ResetFacts, TakenReset, refusal, unmended
from ftbus_agents.npu.health import HealthChanges, NodeHealth
from ftbus_agents.npu.observations import ChipsFound, Reading


class SimulatedNode:
    """A node with the faults that are on its chips now, which publishes what its agent would."""

    def __init__(
        self,
        name: str,
        sim: Simulation,
        scenario: Scenario,
        configuration: Configuration,
        workload: Workload,
    ) -> None:
        self.name = name
        self.faults: list[SimulatedFault] = []  # those that are there now
        self._sim, self._workload = sim, workload
        self._reset_time_s = scenario.assumptions.reset_time_s
        self._guards_act = configuration.guards_act
        self._chips = scenario.inventories[name].chips
        self._health = NodeHealth(configuration.policy)
        self._health.observe(ChipsFound(self._chips), sim.now)
        self._orders = OrderRecord[resets.ResetOrder]()
        self._tick_at: float | None = None
        self._job_hit: dict[str, tuple[str | None, str | None]] = {}  # by condition

    def begin(self, fault: SimulatedFault) -> None:
        self.faults.append(fault)
        self._poll(fault)

    def end(self, fault: SimulatedFault) -> None:
        if fault in self.faults:
            self.faults.remove(fault)
            self._poll(fault)

    def pardon(self) -> None:
        """Forget the repeats of each chip that a person has released."""
        for each in self._sim.fleet.nodes[self.name].all(operators.FAULT_PARDONED):
            self._publish_changes(self._health.forget(self._sim.now, each.payload.device))

    def follow_orders(self) -> None:
        """Begin the next reset that is ordered, or refuse it as the agent would."""
        state, health = self._sim.fleet.nodes[self.name], self._health
        taken = self._orders.next_order(reset_checks.RESET_KINDS, state)
        if self._orders.calling or not taken:
            return
        attempts = (each for each in self._workload.on_node(self.name) if not each.dead)
        jobs = [(device, each.job) for each in attempts for device in each.chips[self.name]]
        facts = ResetFacts(self._sim.now, state, self._chips, health.faults.values(), jobs=jobs)
        if reason := refusal(taken, facts):
            self._answer(taken, resets.RESET_REFUSED, reason)
            return
        self._orders.calling, devices = taken, taken.order.devices
        self._publish_changes(health.begin_reset(devices, self._sim.now))
        mended = [each for each in self.faults if each.mendable and each.device in devices]
        self._sim.after(self._reset_time_s, partial(self._finish_reset, taken, mended))

    def _finish_reset(self, taken: TakenReset, mended: list[SimulatedFault]) -> None:
        devices = taken.order.devices
        self.faults = [each for each in self.faults if each not in mended]
        for device in sorted({device for device, _ in self._health.faults} & set(devices)):
            self._read_chip(device)
        self._publish_changes(self._health.end_reset(devices, self._sim.now))
        codes = {at: [each.code for each in self._faults_on(at)] for at in devices}
        left = unmended(taken.order, codes)
        kind = resets.RESET_FAILED if left else resets.RESET_DONE
        self._answer(taken, kind, left or "")
        self.follow_orders()

    def _answer(self, taken: TakenReset, kind: catalog.Kind[Any], reason: str) -> None:
        result = reset_checks.result(taken, kind, self.name, reason=reason)
        self._publish(self._orders.answer(taken, result))

    def _faults_on(self, device: int | None) -> list[SimulatedFault]:
        return [each for each in self.faults if each.code and each.device == device]

    def _poll(self, fault: SimulatedFault) -> None:
        """Let the agent find whatever it can of a fault that has just begun or ended."""
        if fault.code:
            self._read_chip(fault.device)

    def _read_chip(self, device: int | None) -> None:
        """Show the agent's health core what the driver would say of a chip, or of the switch."""
        faults, now = self._faults_on(device), self._sim.now
        if device is None:
            self._publish_changes(
                self._health.set_switch_alarms((each.code for each in faults), now)
            )
            return
        worst = max((each.severity for each in faults), default=0)
        codes = {int(each.code, 16): "" for each in faults}
        self._publish_changes(self._health.observe(Reading(device, worst, codes), now))

    def _tick(self) -> None:
        if self._tick_at is not None and self._tick_at <= self._sim.now:
            self._tick_at = None
            self._publish_changes(self._health.tick(self._sim.now))

    def _publish_changes(self, changes: HealthChanges) -> None:
        """Publish what the health core has found, tell the jobs, and set its next timer."""
        self._tell_jobs()  # first, since a job that recovers has left the node by then
        for change in changes.faults:
            self._publish(self._draft(change))
        if (due := self._health.next_tick) != self._tick_at:
            self._tick_at = due
            if due is not None:
                self._sim.at(due, self._tick)

    def _draft(self, change: npu.Fault | npu.Recovery) -> Draft:
        condition = FINDINGS.name(change.device, change.code)
        if isinstance(change, npu.Recovery):
            del self._job_hit[condition]
            return npu.NPU_RECOVERED.draft(change, node=self.name, condition=condition, closes=True)
        hit = self._hit(change.device)
        job, attempt = hit if hit[0] else self._job_hit.get(condition, hit)
        self._job_hit[condition] = job, attempt
        return npu.NPU_FAULT.draft(
            change,
            severity=change.level.severity,
            node=self.name,
            job=job,
            attempt=attempt,
            condition=condition,
        )

    def _hit(self, device: int | None) -> tuple[str | None, str | None]:
        """Return the job and the attempt on a chip, or with None the first on the node."""
        here = self._workload.on_node(self.name)
        hit = (each for each in here if device is None or device in each.chips[self.name])
        return next(((each.job, each.name) for each in hit), (None, None))

    def _tell_jobs(self) -> None:
        """Say which chips kill a job, by the fault itself or because its guard obeys."""
        aborted = self._aborted_devices() if self._guards_act else set()
        stopping = {each.device for each in self.faults if each.stops_jobs}
        self._workload.set_fatal_chips(
            self.name, self._chips_of(stopping | aborted), announced=self._chips_of(aborted)
        )

    def _aborted_devices(self) -> set[int | None]:
        return {each.device for each in self._health.faults.values() if each.level.aborts_job}

    def _chips_of(self, devices: set[int | None]) -> frozenset[int]:
        """None among the devices stands for all."""
        if not devices:
            return frozenset()
        return frozenset(each.device for each in self._chips if {each.device, None} & devices)

    def _publish(self, draft: Draft) -> None:
        self._sim.publish([draft], Role.AGENT)
