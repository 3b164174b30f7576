"""Which chips of a node are taken out of service, and when they come back."""

from typing import Literal, NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.resets import same_chip
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.blame import Blames
from ftbus_agents.repair.nodeview import Level, NodeView, Symptom
from ftbus_agents.repair.turn import Turn, stored

resets = catalog.resets

_PARDON_S = 60.0  # so that no agent that is there can miss it


class Case(NamedTuple):
    """A reason to isolate a chip."""

    isolation: catalog.resets.Isolation
    cause: str | None
    fault_is_open: bool = True


class Isolator:
    def __init__(self, view: NodeView, blames: Blames, turn: Turn) -> None:
        self._view, self._blames, self._turn = view, blames, turn
        self._pardon = max(view.state.all(resets.NODE_PARDONED), key=stored, default=None)
        self._plans = {
            plan.payload.device: plan
            for kind in (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED)
            for plan in view.state.all(kind)
        }

    def decide(self, spent: list[Symptom]) -> set[int]:
        """`spent` are faults with no budget left. Returns the chips that are not to be reset."""
        cases = self._cases(spent)
        for isolated in self._view.isolations.values():
            if reason := self._why_release(isolated):
                self._turn.close(isolated, reason, resets.DEVICE_RELEASED)
        pending = {device for device, case in cases.items() if self._pursue(case)}
        for device, plan in self._plans.items():
            if device not in pending:
                done = device in self._view.isolations
                self._turn.close(plan, "it is isolated" if done else "it no longer applies")
        self._end_pardon()
        return {device for device in pending if cases[device].isolation.rule != "kept"}

    def _cases(self, spent: list[Symptom]) -> dict[int, Case]:
        """The weakest reasons come first, and a stronger one for the same chip replaces them."""
        cases = [_case(each, "kept", "--keep-held is set") for each in self._to_keep()]
        # A fault that clears while its job is being judged has repeated all the same.
        for plan in self._plans.values():
            judged = plan.payload.rule == "repeats" and plan.payload.obstacle == "blame"
            if judged and not self._is_excused(plan.payload):
                isolation = resets.Isolation.model_validate(plan.payload.model_dump())
                cases.append(Case(isolation, plan.event.cause, fault_is_open=False))
        for each in spent:
            cases.append(_case(each, "budget", "its budget of resets is used up"))
        for each in filter(self._repeats, self._view.symptoms):
            cases.append(_case(each, "repeats", each.fault.rule or each.fault.level))
        return {case.isolation.device: case for case in cases}

    def _to_keep(self) -> list[Symptom]:
        """Isolated from the start, so that no job slips in between the recovery and the hold."""
        if not self._turn.settings.keep_held:
            return []
        requests = self._view.state.all(resets.RESET_REQUESTED)
        requested = [target for each in requests for target in each.payload.faults]
        return [
            each
            for each in self._view.symptoms
            if (each.fault.level >= Level.FREE_RESTART_NPU or each.is_among(requested))
            and not self._blames.covers(each.target)
        ]

    def _repeats(self, symptom: Symptom) -> bool:
        # The agent's count includes a blamed job's faults. The budget still stops such a chip.
        inflated = symptom.is_among([each.fault for each in self._view.charges if each.spared])
        asked = symptom.fault.isolate and not inflated and not self._is_pardoned(symptom)
        graded = symptom.fault.level is Level.MANUALLY_SEPARATE_NPU
        return (asked or graded) and not self._blames.covers(symptom.target)

    def _is_pardoned(self, symptom: Symptom) -> bool:
        """The agent has yet to hear of the release, and to start its counters again."""
        return self._pardon is not None and symptom.target.since <= stored(self._pardon)

    def _end_pardon(self) -> None:
        awaited = any(
            each.fault.isolate and self._is_pardoned(each) for each in self._view.symptoms
        )
        if self._pardon is None or awaited or self._view.state.lost:
            return
        if self._turn.reached(stored(self._pardon) + _PARDON_S):
            self._turn.close(self._pardon, "the agent has heard of the release")

    def _is_excused(self, isolation: catalog.resets.Isolation) -> str | None:
        chip, fault = self._view.chips.get(isolation.device), isolation.fault
        if chip and not same_chip(isolation, chip):
            return "the card was replaced"
        if isolation.rule != "budget" and fault and self._blames.covers(fault):
            return "the job is to blame"
        return None

    def _why_release(self, isolated: OpenCondition[catalog.resets.Isolation]) -> str | None:
        isolation = isolated.payload
        if not self._turn.act or not self._view.state.ready:
            return None
        if reason := self._is_excused(isolation):
            return reason
        if isolation.lasts_s is None or not self._turn.reached(
            stored(isolated) + isolation.lasts_s
        ):
            return None
        ours = (each for each in self._view.symptoms if each.device == isolation.device)
        return None if any(map(self._repeats, ours)) else "its time is up"

    def _pursue(self, case: Case) -> bool:
        """Isolates the chip, or says why not. False if there is nothing to do."""
        isolation, view, turn = case.isolation, self._view, self._turn
        current = view.isolations.get(isolation.device)
        if current and (current.payload.rule != "kept" or isolation.rule == "kept"):
            return False
        obstacle = self._obstacle(isolation)
        if turn.act and obstacle is None:
            condition = f"isolated/{isolation.device}"
            turn.put(
                resets.DEVICE_ISOLATED,
                isolation,
                view.name,
                condition,
                cause=case.cause,
                replacing=current,
            )
        elif case.fault_is_open or obstacle == "blame":
            self._keep_plan(case, obstacle)
        else:
            return False  # what a pause has held back is not made up for afterwards
        return True

    def _obstacle(self, isolation: catalog.resets.Isolation) -> catalog.resets.Obstacle | None:
        if doubt := self._view.doubt(isolation.device):
            return doubt.obstacle
        if isolation.rule == "kept":  # holding a faulty chip goes on during a pause
            return None
        if self._turn.pause:
            return self._turn.pause.obstacle
        fault, window_s = isolation.fault, self._turn.settings.blame_window_s
        if fault and fault.job and not self._turn.reached(fault.since + window_s):
            return "blame"
        return None

    def _keep_plan(self, case: Case, obstacle: catalog.resets.Obstacle | None) -> None:
        kind = resets.ISOLATION_DEFERRED if self._turn.act else resets.ISOLATION_PLANNED
        plan = resets.IsolationPlan(**dict(case.isolation), obstacle=obstacle)
        old = self._plans.get(plan.device)
        if not (old and kind.matches(old.event) and _gist(old.payload) == _gist(plan)):
            condition = f"suspect/{plan.device}"
            self._turn.put(kind, plan, self._view.name, condition, cause=case.cause, replacing=old)


def _case(symptom: Symptom, rule: Literal["repeats", "budget", "kept"], why: str) -> Case:
    isolation = resets.Isolation(
        device=symptom.device,
        die_id=symptom.fault.die_id,
        reason=f"code {symptom.fault.code}: {why}",
        rule=rule,
        fault=symptom.target,
        lasts_s=symptom.fault.isolate_for_s if rule == "repeats" else None,
    )
    return Case(isolation, symptom.event.id)


def _gist(plan: catalog.resets.IsolationPlan) -> object:
    return plan.die_id, plan.rule, plan.obstacle
