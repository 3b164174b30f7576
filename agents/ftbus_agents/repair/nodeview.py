"""One node's open conditions, in the terms in which resets are decided."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ftbus import Event, catalog
from ftbus.health import RESET_LEVELS
from ftbus_agents.control.faults import job_can_cause
from ftbus_agents.fleet.resets import in_use, manual_hold, same_chip
from ftbus_agents.fleet.state import NodeState, OpenCondition
from ftbus_agents.repair.turn import Wait, stored

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling
Level = npu.Level


@dataclass(frozen=True, slots=True)
class Symptom:
    """One code on one chip, however many jobs' conditions carry it."""

    event: Event
    fault: catalog.npu.Fault
    target: catalog.resets.Target

    @property
    def device(self) -> int:
        return self.fault.device

    def is_among(self, targets: Collection[catalog.resets.Target]) -> bool:
        return any(
            each.code == self.fault.code and same_chip(each, self.target) for each in targets
        )


@dataclass(slots=True)
class Group:
    """A reset group. Its conditions are named `<what>/<name>`."""

    name: str
    devices: tuple[int, ...] = ()  # none if the inventory no longer has such a group
    plan: OpenCondition[catalog.resets.ResetPlan] | None = None
    request: OpenCondition[catalog.resets.ResetRequest] | None = None
    order: OpenCondition[catalog.resets.ResetOrder] | None = None
    history: OpenCondition[catalog.resets.ResetHistory] | None = None
    symptoms: list[Symptom] = field(default_factory=list)  # those that a reset may mend

    @property
    def under_way(self) -> bool:
        return bool(self.request or self.order)


class NodeView:
    def __init__(self, state: NodeState) -> None:
        self.state = state
        self.name = state.name
        inventory = state.inventory
        self.chips = {chip.device: chip for chip in inventory.chips} if inventory else {}
        self.symptoms = _symptoms(state)
        self.isolations = {each.payload.device: each for each in state.all(resets.DEVICE_ISOLATED)}
        self.groups: dict[str, Group] = {}
        self._group_symptoms()
        self._group_conditions()

    def _group_symptoms(self) -> None:
        # A chip that stays out of service whatever happens is not worth its neighbours' jobs.
        out = {each.device for each in self.symptoms if each.fault.level is Level.SEPARATE_NPU}
        out |= {device for device, each in self.isolations.items() if each.payload.rule != "kept"}
        for symptom in self.symptoms:
            mendable = symptom.fault.level in RESET_LEVELS and symptom.device not in out
            if (group := self._group_of(symptom.device)) and mendable:
                group.symptoms.append(symptom)

    def _group_conditions(self) -> None:
        for kind in (resets.RESET_PLANNED, resets.RESET_DEFERRED):
            for plan in self.state.all(kind):
                self._group_named_by(plan).plan = plan
        for request in self.state.all(resets.RESET_REQUESTED):
            self._group_named_by(request).request = request
        for order in self.state.all(resets.RESET_ORDERED):
            self._group_named_by(order).order = order
        for history in self.state.all(resets.RESET_RECORDED):
            self._group_named_by(history).history = history

    def _group_named_by(self, opened: OpenCondition[Any]) -> Group:
        name = str(opened.event.condition).rpartition("/")[2]
        return self.groups.setdefault(name, Group(name))

    def _group_of(self, device: int) -> Group | None:
        if device not in self.chips:
            return None
        devices = tuple(sorted({device, *self.chips[device].reset_group}))
        return self.groups.setdefault(str(devices[0]), Group(str(devices[0]), devices))

    @property
    def results(self) -> list[OpenCondition[catalog.resets.ResetResult]]:
        kinds = (resets.RESET_DONE, resets.RESET_FAILED, resets.RESET_REFUSED)
        return [result for kind in kinds for result in self.state.all(kind)]

    @property
    def charges(self) -> Iterator[catalog.resets.Charge]:
        """From every group, since a card may have moved to another slot."""
        for history in self.state.all(resets.RESET_RECORDED):
            yield from history.payload.charges

    def doubt(self, device: int) -> Wait | None:
        """Why what is known of the chip justifies nothing."""
        if self.state.in_maintenance:
            return Wait("maintenance", "the node is in maintenance")
        if self.state.lost:
            return Wait("unknown", "the node's agent is silent")
        if not self.state.ready:
            return Wait("unknown", "the node has not read its chips yet")
        for probe in self.state.all(npu.NPU_PROBE_FAILED):
            if probe.payload.device in (None, device):
                return Wait("unknown", f"device {device} cannot be read")
        return None


def persons_hold(state: NodeState) -> Wait | None:
    return Wait("held", reason) if (reason := manual_hold(state)) else None


def use_of(state: NodeState, devices: Collection[int]) -> Wait | None:
    return Wait("busy", reason) if (reason := in_use(state, devices)) else None


def _symptoms(state: NodeState) -> list[Symptom]:
    carriers: dict[tuple[int, str], list[OpenCondition[catalog.npu.Fault]]] = {}
    for each in state.all(npu.NPU_FAULT):
        if each.payload.level > Level.SUB_HEALTH or each.payload.isolate:
            carriers.setdefault((each.payload.device, each.payload.code), []).append(each)
    return sorted(map(_symptom, carriers.values()), key=lambda each: each.target.since)


def _symptom(carriers: list[OpenCondition[catalog.npu.Fault]]) -> Symptom:
    first = next((each for each in carriers if each.event.job), carriers[0])
    fault = carriers[-1].payload
    target = resets.Target(
        device=fault.device,
        code=fault.code,
        die_id=fault.die_id,
        job=first.event.job if job_can_cause(fault) else None,
        since=min(map(_onset, carriers)),
    )
    return Symptom(first.event, fault, target)


def _onset(carrier: OpenCondition[catalog.npu.Fault]) -> float:
    """On the broker's clock. The node's gives only the fault's age, so its skew cancels out."""
    published = carrier.event.time.timestamp()
    first = published if carrier.payload.first is None else carrier.payload.first
    return stored(carrier) - max(0.0, published - first)
