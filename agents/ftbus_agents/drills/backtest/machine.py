"""Simulates a whole node: the faults that are no chip's, its reboots and its burn-ins."""

from functools import partial
from typing import Any

from ftbus import catalog
from ftbus.events.catalog import node, npu, repairs
from ftbus.health import Impact, Remedy
from ftbus_agents.drills.backtest import kinds
from ftbus_agents.drills.backtest.configuration import Configuration
from ftbus_agents.drills.backtest.node import SimulatedNode
from ftbus_agents.drills.backtest.scenario import Scenario, SimulatedFault
from ftbus_agents.drills.backtest.simulation import Simulation
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.names import FINDINGS
from ftbus_agents.host.checks import CheckSettings
from ftbus_agents.host.file import HealthFile
from ftbus_agents.node.remedies import repair_checks
from ftbus_agents.node.remedies.record import OrderRecord
from ftbus_agents.node.remedies.repair_checks import RepairFacts, TakenRepair


def as_installed(inventory: npu.Inventory, health: HealthFile | None) -> npu.Inventory:
    """Return the inventory with the remedies that an agent with this health file offers."""
    remedies, burn_in_s = ["reset", "power-cycle"], None
    if health and health.remedies.reboot:
        remedies.append("reboot")
    if health and health.remedies.burn_in:
        remedies.append("burn-in")
        burn_in_s = health.remedies.burn_in_timeout
    fields = {"boot_id": "0", "remedies": tuple(remedies), "burn_in_s": burn_in_s}
    return inventory.model_copy(update={**fields, "replaced": None})


def as_seen(finding: node.NodeFault | None, health: HealthFile | None) -> node.NodeFault | None:
    """Return the report of an agent with this health file, or None if it would make none."""
    if finding is None or health is None:
        return None
    if finding.code == "check":  # the trace does not say which; the first stands for any
        checks = (e.settings for e in health.plans if isinstance(e.settings, CheckSettings))
        if (check := next(checks, None)) is None:
            return None
        failure = finding.model_copy(update={"code": check.code})
        return kinds.graded(failure, health.rules.grading(check.code)[0])
    if finding.source in health.settings and all(e.name != finding.source for e in health.plans):
        return None
    if health.rules.is_regraded(finding.code):
        return kinds.graded(finding, health.rules.grading(finding.code)[0])
    if (at_most := health.rules.at_most) is not None and finding.impact > at_most:
        return finding.model_copy(update={"impact": at_most, "remedy": Remedy.NONE})
    return finding


class WatchedNode(SimulatedNode):
    """Adds to a node's chips what `--health` does: it reports NODE_FAULT, and obeys repairs."""

    def __init__(
        self,
        name: str,
        sim: Simulation,
        scenario: Scenario,
        configuration: Configuration,
        workload: Workload,
    ) -> None:
        super().__init__(name, sim, scenario, configuration, workload)
        self._file, self._assumed = configuration.health, scenario.assumptions
        self._reported: dict[str, node.NodeFault] = {}  # by condition
        self._repairs = OrderRecord[repairs.RepairOrder]()
        self._is_booting = False

    def _poll(self, fault: SimulatedFault) -> None:
        seen = filter(None, (as_seen(each.finding, self._file) for each in self.faults))
        found = {FINDINGS.name(each.component, each.code): each for each in seen}
        before, self._reported = self._reported, found
        if fault.code:
            super()._poll(fault)
        else:
            self._tell_jobs()
        for name, new in found.items():
            if name not in before:
                report = new.model_copy(update={"first": self._sim.now})
                job, attempt = self._hit(new.device) if new.impact is Impact.ABORT else (None, None)
                draft = node.NODE_FAULT.draft(
                    report, severity=new.impact.severity, node=self.name, job=job,
                    attempt=attempt, condition=name,
                )  # fmt: skip
                self._publish(draft)
        for name, old in before.items():
            if name not in found:
                gone = node.NodeRecovery(source=old.source, component=old.component, code=old.code)
                kind = node.NODE_RECOVERED
                self._publish(kind.draft(gone, node=self.name, condition=name, closes=True))

    def _aborted_devices(self) -> set[int | None]:
        aborts = (each for each in self._reported.values() if each.impact is Impact.ABORT)
        return super()._aborted_devices() | {each.device for each in aborts}

    def follow_repairs(self) -> None:
        """Take up the repair that is ordered, or refuse it as the agent would."""
        state = self._sim.fleet.nodes[self.name]
        taken = self._repairs.next_order(repair_checks.REPAIR_KINDS, state)
        if self._repairs.calling or not taken:
            return
        inventory = self._inventory
        users = [each.job for each in self._workload.on_node(self.name) if not each.dead]
        facts = RepairFacts(
            self._sim.now, state, inventory.boot_id or "", inventory.remedies or (),
            self._open_faults(), users,
        )  # fmt: skip
        if reason := repair_checks.refusal(taken, facts):
            self._conclude(taken, repairs.REPAIR_REFUSED, reason)
            return
        self._repairs.calling = taken
        self._publish(repair_checks.acceptance(taken, self.name))
        if taken.order.remedy == "burn-in":
            self._sim.after(self._assumed.burn_in_time_s, partial(self._finish_burn_in, taken))
        elif taken.order.remedy == "reboot":
            self.boot()
        else:
            self._sim.at(taken.order.start_by, partial(self._drop_if_not_begun, taken))

    def boot(self) -> None:
        """Begin the reboot or the power cycle that has been taken up."""
        if taken := self._repairs.calling:
            self._is_booting = True
            mended = [each for each in self.faults if each.mended_by_reboot]
            self._sim.after(self._assumed.reboot_time_s, partial(self._finish_boot, taken, mended))

    def _drop_if_not_begun(self, taken: TakenRepair) -> None:
        if self._repairs.calling is taken and not self._is_booting:
            self._repairs.calling = None
            self.follow_repairs()

    def _finish_boot(self, taken: TakenRepair, mended: list[SimulatedFault]) -> None:
        self._is_booting = False
        booted = self._inventory.model_copy(update={"boot_id": taken.order_id})
        self._publish(npu.NPU_INVENTORY.draft(booted, node=self.name, condition="inventory"))
        for fault in mended:
            self.end(fault)
        left = repair_checks.unmended(taken.order, self._open_faults())
        self._conclude(taken, repairs.REPAIR_FAILED if left else repairs.REPAIR_DONE, left or "")

    def _finish_burn_in(self, taken: TakenRepair) -> None:
        kind = repairs.REPAIR_FAILED if self.fails_burn_in else repairs.REPAIR_DONE
        self._conclude(taken, kind, "a fault is still there" * self.fails_burn_in)

    @property
    def fails_burn_in(self) -> bool:
        return any(each.stops_jobs or kinds.BURN_IN in each.sources for each in self.faults)

    def _conclude(self, taken: TakenRepair, kind: catalog.Kind[Any], reason: str) -> None:
        boot_id = self._inventory.boot_id
        result = repair_checks.result(taken, kind, self.name, reason, boot_id=boot_id)
        self._publish(self._repairs.answer(taken, result))
        self.follow_repairs()

    @property
    def _inventory(self) -> npu.Inventory:
        inventory = self._sim.fleet.nodes[self.name].inventory
        assert inventory is not None
        return inventory

    def _open_faults(self) -> set[repairs.RepairTarget]:
        of_chips = (repairs.RepairTarget(code=code, device=at) for at, code in self._health.faults)
        others = (
            repairs.RepairTarget(code=each.code, device=each.device, component=each.component)
            for each in self._reported.values()
        )
        return {*of_chips, *others}
