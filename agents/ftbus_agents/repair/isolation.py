"""Decides which chips of a node are taken out of service, and when they come back.

A chip is isolated when one code repeats too often on it, when its budget of resets is used up, or
after any reset with --keep-held. `ftbus node release` ends that with a *pardon* (NODE_PARDONED),
which tells the agent to count repeats from zero again. With --chip it is a FAULT_PARDONED.
"""

from typing import Any, Literal, NamedTuple

from ftbus import catalog
from ftbus_agents.fleet import names
from ftbus_agents.fleet.repairs import what_was_tried
from ftbus_agents.fleet.resets import same_chip
from ftbus_agents.fleet.state import OpenCondition, names_of
from ftbus_agents.repair.nodeview import ChipFault, NodeView
from ftbus_agents.repair.reconcile import RepairPass

resets, Level = catalog.resets, catalog.npu.Level

_PARDON_S = 60.0  # so that no agent that is there can miss it


class IsolationCase(NamedTuple):
    """A reason to isolate a chip."""

    isolation: resets.Isolation
    cause: str | None
    fault_is_open: bool = True


_OF_ISOLATIONS = names_of(
    resets.DEVICE_ISOLATED, resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED,
    resets.NODE_PARDONED, catalog.operators.FAULT_PARDONED,
)  # fmt: skip


def concerns_isolation(view: NodeView, run: RepairPass) -> bool:
    """Whether an `Isolator` may have anything to do, while no chip is over its budget."""
    for fault in view.faults:
        if fault.report.isolate or fault.report.level is Level.MANUALLY_SEPARATE_NPU:
            return True
    return run.settings.keep_held or view.state.has_any(_OF_ISOLATIONS)


class Isolator:
    """Decides the isolations of one node. It is made anew for each pass."""

    def __init__(self, view: NodeView, run: RepairPass) -> None:
        self._view, self._run = view, run
        self._pardons: list[OpenCondition[Any]] = [
            *view.state.all(resets.NODE_PARDONED),
            *view.state.all(catalog.operators.FAULT_PARDONED),
        ]
        self._plans = {
            plan.payload.device: plan
            for kind in (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED)
            for plan in view.state.all(kind)
        }

    def reconcile(self, over_budget: list[ChipFault]) -> set[int]:
        """Isolate and release chips, and return those that await isolation, and so no reset."""
        cases = self._cases(over_budget)
        for isolated in self._view.isolations.values():
            if reason := self._why_release(isolated):
                self._run.close(isolated.event, resets.DEVICE_RELEASED, reason)
        pending = {device for device, case in cases.items() if self._isolate_or_defer(case)}
        for device, plan in self._plans.items():
            if device not in pending:
                done = device in self._view.isolations
                self._run.end(plan, "it is isolated" if done else "it no longer applies")
        self._end_pardons()
        return {device for device in pending if cases[device].isolation.rule != "kept"}

    def _cases(self, over_budget: list[ChipFault]) -> dict[int, IsolationCase]:
        """Find the strongest reason to isolate each chip. Later reasons replace earlier ones."""
        cases = [_case(each, "kept", "--keep-held is set") for each in self._to_keep()]
        # A fault that clears while its job is being judged has repeated all the same.
        for plan in self._plans.values():
            judged = plan.payload.rule == "repeats" and plan.payload.obstacle == "blame"
            if judged and not self._why_unfounded(plan.payload):
                isolation = resets.Isolation.model_validate(plan.payload.model_dump())
                cases.append(IsolationCase(isolation, plan.event.cause, fault_is_open=False))
        for each in over_budget:
            tried = what_was_tried(self._view.state, each.repair_target)
            why = "its budget of resets is used up" + f", and {tried} did not mend it" * bool(tried)
            cases.append(_case(each, "budget", why))
        for each in filter(self._repeats_too_often, self._view.faults):
            cases.append(_case(each, "repeats", each.report.rule or each.report.level))
        found = (case for case in cases if not self._is_replaced(case.isolation))
        return {case.isolation.device: case for case in found}

    def _to_keep(self) -> list[ChipFault]:
        """List the faults whose chips --keep-held applies to.

        They are isolated before their reset, so that no job starts there just after it.
        """
        if not self._run.settings.keep_held:
            return []
        requests = self._view.state.all(resets.RESET_REQUESTED)
        requested = [target for each in requests for target in each.payload.faults]
        return [
            each
            for each in self._view.faults
            if (each.report.level >= Level.FREE_RESTART_NPU or each.is_among(requested))
            and not self._run.job_is_to_blame(each.target)
        ]

    def _repeats_too_often(self, fault: ChipFault) -> bool:
        # The agent's count includes a blamed job's faults. The budget still stops such a chip.
        inflated = fault.is_among([each.fault for each in self._view.charges if each.spared])
        asked = fault.report.isolate and not inflated and not self._is_pardoned(fault)
        graded = fault.report.level is Level.MANUALLY_SEPARATE_NPU
        return (asked or graded) and not self._run.job_is_to_blame(fault.target)

    def _is_pardoned(self, fault: ChipFault) -> bool:
        """Whether the fault is older than a release, of which the agent has yet to hear."""
        return any(_pardons(each, fault) for each in self._pardons)

    def _end_pardons(self) -> None:
        for pardon in () if self._view.state.lost else self._pardons:
            awaited = any(
                each.report.isolate and _pardons(pardon, each) for each in self._view.faults
            )
            if not awaited and self._run.reached(pardon.stored_at + _PARDON_S):
                self._run.end(pardon, "the agent has heard of the release")

    def _is_replaced(self, isolation: resets.Isolation) -> bool:
        chip = self._view.chips.get(isolation.device)
        return chip is not None and not same_chip(isolation, chip)

    def _why_unfounded(self, isolation: resets.Isolation) -> str | None:
        fault = isolation.fault
        if self._is_replaced(isolation):
            return "the card was replaced"
        if isolation.rule != "budget" and fault and self._run.job_is_to_blame(fault):
            return "the job is to blame"
        return None

    def _why_release(self, isolated: OpenCondition[resets.Isolation]) -> str | None:
        isolation = isolated.payload
        if not self._run.act or not self._view.state.ready:
            return None
        if reason := self._why_unfounded(isolation):
            return reason
        if isolation.lasts_s is None or not self._run.reached(
            isolated.stored_at + isolation.lasts_s
        ):
            return None
        ours = (each for each in self._view.faults if each.device == isolation.device)
        return None if any(map(self._repeats_too_often, ours)) else "its time is up"

    def _isolate_or_defer(self, case: IsolationCase) -> bool:
        """Isolate the chip, or publish why not. Returns False if there is nothing to do."""
        isolation, view, run = case.isolation, self._view, self._run
        current = view.isolations.get(isolation.device)
        if current and (current.payload.rule != "kept" or isolation.rule == "kept"):
            return False
        obstacle = self._obstacle(isolation)
        if run.act and obstacle is None:
            kind, name = resets.DEVICE_ISOLATED, names.ISOLATIONS.name(isolation.device)
            draft = kind.draft(isolation, node=view.name, condition=name, cause=case.cause)
            run.put(draft, replacing=current)
        elif case.fault_is_open or obstacle == "blame":
            self._keep_plan(case, obstacle)
        else:
            return False  # what a pause has held back is not made up for afterwards
        return True

    def _obstacle(self, isolation: resets.Isolation) -> resets.Obstacle | None:
        if doubt := self._view.why_unknown(isolation.device):
            return doubt.obstacle
        if isolation.rule == "kept":  # holding a faulty chip goes on during a pause
            return None
        if self._run.pause:
            return self._run.pause.obstacle
        fault, window_s = isolation.fault, self._run.settings.blame_window_s
        if fault and fault.job and not self._run.reached(fault.since + window_s):
            return "blame"
        return None

    def _keep_plan(self, case: IsolationCase, obstacle: resets.Obstacle | None) -> None:
        kind = resets.ISOLATION_DEFERRED if self._run.act else resets.ISOLATION_PLANNED
        plan = resets.IsolationPlan(**dict(case.isolation), obstacle=obstacle)
        old = self._plans.get(plan.device)
        if not (old and kind.matches(old.event) and _essentials(old.payload) == _essentials(plan)):
            node, name = self._view.name, f"suspect/{plan.device}"
            self._run.put(kind.draft(plan, node=node, condition=name, cause=case.cause), old)


def _pardons(pardon: OpenCondition[Any], fault: ChipFault) -> bool:
    is_narrow = isinstance(pardon.payload, catalog.operators.Pardon)
    reaches = not is_narrow or pardon.payload.device == fault.device
    return reaches and fault.target.since <= pardon.stored_at


def _case(fault: ChipFault, rule: Literal["repeats", "budget", "kept"], why: str) -> IsolationCase:
    isolation = resets.Isolation(
        device=fault.device,
        die_id=fault.report.die_id,
        reason=f"code {fault.report.code}: {why}",
        rule=rule,
        fault=fault.target,
        lasts_s=fault.report.isolate_for_s if rule == "repeats" else None,
    )
    return IsolationCase(isolation, fault.event.id)


def _essentials(plan: resets.IsolationPlan) -> object:
    return plan.die_id, plan.rule, plan.obstacle
