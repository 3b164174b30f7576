"""One node's open conditions, sorted into the faults and reset groups that a repair is about."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ftbus import Event, catalog
from ftbus.codes import is_card_drop
from ftbus.health import Impact, Problem, Remedy
from ftbus_agents.fleet.availability import beyond_reset
from ftbus_agents.fleet.names import INCIDENT_RECORD
from ftbus_agents.fleet.resets import same_chip
from ftbus_agents.fleet.state import NodeState, OpenCondition, names_of
from ftbus_agents.repair.reconcile import Deferral

resets, repairs = catalog.resets, catalog.repairs

_UNDER_WAY = names_of(
    resets.RESET_REQUESTED, resets.RESET_ORDERED, repairs.REPAIR_REQUESTED, repairs.REPAIR_ORDERED
)


@dataclass(frozen=True, slots=True)
class ChipFault:
    """One code on one chip, however many jobs' conditions report it."""

    event: Event  # the first of those conditions that names a job, if any does
    impact: Impact
    remedy: Remedy
    report: catalog.npu.Fault  # the latest
    target: catalog.resets.Target  # the fault as requests, orders and records name it

    @property
    def device(self) -> int:
        return self.report.device

    @property
    def repair_target(self) -> catalog.repairs.RepairTarget:
        return repairs.RepairTarget(code=self.report.code, device=self.device)

    @property
    def may_pass(self) -> bool:
        """Milder faults often clear by themselves, and after a boot a chip may only be late."""
        is_mild = self.report.level < catalog.npu.Level.FREE_RESTART_NPU
        return is_mild or is_card_drop(self.report.code)

    def is_among(self, targets: Collection[catalog.resets.Target]) -> bool:
        return any(
            each.code == self.report.code and same_chip(each, self.target) for each in targets
        )


@dataclass(slots=True)
class ResetGroup:
    """The chips that are reset together, and the open conditions of their reset."""

    name: str  # its lowest device; its conditions are named like `request/<name>`
    devices: tuple[int, ...] = ()  # none if the inventory no longer has such a group
    plan: OpenCondition[catalog.resets.ResetPlan] | None = None
    request: OpenCondition[catalog.resets.ResetRequest] | None = None
    order: OpenCondition[catalog.resets.ResetOrder] | None = None
    history: OpenCondition[catalog.resets.ResetHistory] | None = None
    ask: OpenCondition[catalog.repairs.RepairAsk] | None = None  # an operator's
    faults: list[ChipFault] = field(default_factory=list)  # those that a reset may mend

    @property
    def under_way(self) -> bool:
        return bool(self.request or self.order)


class NodeView:
    """A node as the repair controller sees it.

    It is made for one pass, and takes over from any `earlier` view what has not changed since.
    """

    def __init__(
        self, state: NodeState, *, earlier: "NodeView | None" = None, resets_are_off: bool = False
    ) -> None:
        self._resets_are_off = resets_are_off
        self.state = state
        self.name = state.name
        self._inventory, self._problems = state.all(catalog.npu.NPU_INVENTORY), state.problems
        self.chips: dict[int, catalog.npu.Chip]
        self.faults: list[ChipFault]  # the oldest first
        if earlier and earlier._inventory is self._inventory:
            self.chips = earlier.chips
        else:
            inventory = state.peek_inventory()
            self.chips = {chip.device: chip for chip in inventory.chips} if inventory else {}
        is_same = earlier and earlier._problems is self._problems
        self.faults = earlier.faults if earlier and is_same else _chip_faults(state)
        self.isolations = {each.payload.device: each for each in state.all(resets.DEVICE_ISOLATED)}
        self.groups: dict[str, ResetGroup] = {}
        if self.faults:
            self._sort_faults_into_groups()
        self._sort_conditions_into_groups()

    def _sort_faults_into_groups(self) -> None:
        not_to_reset = beyond_reset(self.state)
        faults = [each for each in self.faults if each.device in self.chips]
        # A missing chip remembers a group that the driver no longer has, so others speak first.
        for fault in sorted(faults, key=lambda each: bool(self.chips[each.device].cannot_reset)):
            devices = tuple(sorted({fault.device, *self.chips[fault.device].reset_group}))
            group = self.groups.setdefault(str(devices[0]), ResetGroup(str(devices[0]), devices))
            if fault.remedy is Remedy.RESET and fault.device not in not_to_reset:
                group.faults.append(fault)

    def _sort_conditions_into_groups(self) -> None:
        for kind in (resets.RESET_PLANNED, resets.RESET_DEFERRED):
            for plan in self.state.all(kind):
                self._group_of(plan.payload.devices).plan = plan
        for request in self.state.all(resets.RESET_REQUESTED):
            self._group_of(request.payload.devices).request = request
        for order in self.state.all(resets.RESET_ORDERED):
            self._group_of(order.payload.devices).order = order
        for history in self.state.all(resets.RESET_RECORDED):
            if history.event.condition != INCIDENT_RECORD:
                self._group_of(history.payload.devices).history = history
        for ask in self.state.all(repairs.REPAIR_ASKED):
            if ask.payload.remedy == "reset":
                group = self._group_of(ask.payload.devices)
                group.ask, group.devices = ask, group.devices or ask.payload.devices

    def _group_of(self, devices: tuple[int, ...]) -> ResetGroup:
        name = str(min(devices, default="none"))
        return self.groups.setdefault(name, ResetGroup(name))

    @property
    def under_way(self) -> bool:
        """Whether any remedy of the node has been requested or ordered."""
        return self.state.has_any(_UNDER_WAY)

    @property
    def charges(self) -> Iterator[catalog.resets.Charge]:
        """The past resets of every group, since a card may have moved to another slot."""
        for history in self.state.all(resets.RESET_RECORDED):
            yield from history.payload.charges

    def cannot_reset(self, device: int) -> str | None:
        """Say why the chip cannot be reset at all, so that no job is moved to try."""
        if self._resets_are_off:
            return "--remedies does not name reset"
        return self.chips[device].cannot_reset if device in self.chips else None

    def why_no_reset(self, device: int) -> Deferral | None:
        if why := self.cannot_reset(device):
            # Released readers drop a plan whose obstacle they do not know. To them as well, "held"
            # means that the next step is a person's.
            return Deferral("held", f"device {device} cannot be reset: {why}")
        return None

    def why_unknown(self, device: int) -> Deferral | None:
        """Say why the chip's present health is not known, so that nothing may be done to it."""
        if not self.state.ready:
            if self.state.in_maintenance:
                return Deferral("maintenance", "the node is in maintenance")
            if self.state.lost:
                return Deferral("unknown", "the node's agent is silent")
            return Deferral("unknown", "the node has not read its chips yet")
        for problem in self.state.problems:
            if problem.kind == "probe" and problem.device in (None, device):
                return Deferral("unknown", f"device {device} cannot be read")
        return None


def _chip_faults(state: NodeState) -> list[ChipFault]:
    by_chip_and_code: dict[tuple[int | None, str], list[Problem]] = {}
    for each in state.problems:
        if each.fault and (each.remedy is not Remedy.NONE or each.fault.isolate):
            by_chip_and_code.setdefault((each.device, each.code), []).append(each)
    return sorted(map(_merge, by_chip_and_code.values()), key=lambda each: each.target.since)


def _merge(problems: list[Problem]) -> ChipFault:
    first, latest = next((each for each in problems if each.job), problems[0]), problems[-1]
    assert latest.fault is not None
    target = resets.Target(
        device=latest.fault.device,
        code=latest.code,
        die_id=latest.fault.die_id,
        job=first.job if latest.job_can_cause else None,
        since=min(each.since for each in problems),
    )
    return ChipFault(first.event, latest.impact, latest.remedy, latest.fault, target)
