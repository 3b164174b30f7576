"""Chooses what is to be done next to a whole node.

A fault is on the *ladder* if a reset does not mend it, or if its rule calls for a reboot. It gets
each rung once while it lasts, or comes back within --budget-window: a reboot, and then a power
cycle. A rung that is off, that the node cannot do, or whose budget is spent is skipped. A fault
with no rung left is *stranded*: its chip is isolated, and a person is paged.

The node's next step is the first of these that applies:

1. an operator's request for a reboot;
2. a power cycle, to end a reboot that was begun and that no new boot has followed;
3. the lowest rung that any fault is due;
4. a burn-in.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ftbus import Event, catalog
from ftbus.health import Impact, Problem, Remedy
from ftbus_agents.fleet.outages import settles_at
from ftbus_agents.fleet.repairs import (
    BOOTS,
    boot_id_of,
    describe,
    open_targets,
    target_of,
    why_unable,
)
from ftbus_agents.fleet.resets import same_chip
from ftbus_agents.repair.asks import OpenAsk
from ftbus_agents.repair.node_history import NodeHistory
from ftbus_agents.repair.nodeview import ChipFault, NodeView
from ftbus_agents.repair.reconcile import Deferral, RepairPass

repairs, Level = catalog.repairs, catalog.npu.Level


class LadderFault(NamedTuple):
    """A fault that only a reboot or more can mend."""

    target: repairs.RepairTarget
    purpose: str
    event: Event
    impact: Impact
    since: float
    wait: Deferral | None = None  # why nothing may be done about it yet
    is_isolated: bool = False  # its chip is a person's matter now


class RepairStep(NamedTuple):
    """A remedy that the node is due, and what its own faults have to wait for."""

    request: repairs.RepairRequest
    cause: str | None
    wait: Deferral | None = None


IsClimbing = Callable[[repairs.RepairTarget], bool]  # as `Ladder.is_climbing`


class Ladder:
    """Sorts one node's faults by the rung that each is due. It is made anew for each pass."""

    def __init__(
        self, view: NodeView, run: RepairPass, history: NodeHistory, over_budget: list[ChipFault]
    ) -> None:
        self._view, self._run, self._history = view, run, history
        found = (*self._chip_faults(over_budget), *self._node_faults())
        self._faults = list({each.target: each for each in found}.values())
        self._rungs = {each.target: rung for each in self._faults if (rung := self._rung(each))}
        self._stranded = [each for each in self._faults if each.target not in self._rungs]

    def is_climbing(self, target: repairs.RepairTarget) -> bool:
        """Whether the fault is still to get a rung, so that it needs no isolation and no page."""
        return (self._run.act and target in self._rungs) or any(
            target in order.payload.faults for order in self._view.state.all(repairs.REPAIR_ORDERED)
        )

    def _chip_faults(self, over_budget: list[ChipFault]) -> Iterator[LadderFault]:
        view = self._view
        resettable = [fault for group in view.groups.values() for fault in group.faults]
        for fault in view.faults:
            if self._run.job_is_to_blame(fault.target) or fault.remedy is not Remedy.RESET:
                continue
            isolation = view.isolations.get(fault.device)
            is_isolated = isolation is not None and isolation.payload.rule == "budget"
            wait = view.why_unknown(fault.device)
            if (fault in over_budget or is_isolated) and self._outlived_its_reset(fault):
                why = "outlived its resets"
            elif fault in resettable and view.cannot_reset(fault.device):
                why, wait = "cannot be reset", wait or self._may_pass(fault)
            else:
                continue
            if fault.report.isolate and not is_isolated:
                continue  # the policy has it isolated for its repeats
            target = fault.repair_target
            purpose, since = f"{describe(target)} {why}", fault.target.since
            yield LadderFault(target, purpose, fault.event, fault.impact, since, wait, is_isolated)

    def _outlived_its_reset(self, fault: ChipFault) -> bool:
        """A fault that resets do mend, and that only keeps coming back, is not worth a reboot."""
        own = (each for each in self._view.charges if same_chip(each.fault, fault.target))
        last = max(own, key=lambda each: each.at, default=None)
        return last is not None and not last.mended

    def _may_pass(self, fault: ChipFault) -> Deferral | None:
        """With no reset to wait for, wait until the fault is known to last and to be no job's."""
        settings, since = self._run.settings, fault.target.since
        if fault.may_pass and not self._run.reached(until := since + settings.page_after_s):
            return Deferral("healing", "the fault may yet clear by itself", until)
        if fault.target.job and not self._run.reached(until := since + settings.blame_window_s):
            return Deferral("blame", f"the fault may be the doing of {fault.target.job}", until)
        return None

    def _node_faults(self) -> Iterator[LadderFault]:
        """A fault that is silenced, or is part of an outage, has lost its remedy by now."""
        for each in self._view.state.problems:
            if each.remedy is Remedy.REBOOT and each.impact > Impact.NOTE:
                target = target_of(each)
                purpose, wait = f"{describe(target)} calls for a reboot", self._may_spread(each)
                yield LadderFault(target, purpose, each.event, each.impact, each.since, wait)

    def _may_spread(self, problem: Problem) -> Deferral | None:
        if problem.shared_cause and not self._run.reached(until := settles_at(problem)):
            return Deferral("healing", "other nodes may yet report the same fault", until)
        return None

    def _rung(self, fault: LadderFault) -> repairs.NodeRemedy | None:
        rungs = () if fault.is_isolated else self._untried(fault)
        return next((each for each in rungs if not self._why_off(each)), None)

    def _untried(self, fault: LadderFault) -> list[repairs.NodeRemedy]:
        history = self._history
        return [
            each
            for each in BOOTS
            if not (history.has_tried(each, fault.target) or history.budget_is_spent(each))
        ]

    def _why_off(self, remedy: str) -> str | None:
        settings = self._run.settings
        if remedy not in settings.remedies:
            return f"--remedies does not name {remedy}"
        if remedy == "power-cycle" and self._view.name not in settings.nodes_with_bmc:
            return "the file of --bmcs does not name the node"
        return why_unable(self._view.state, remedy)

    def need_a_person(self) -> list[repairs.RepairTarget]:
        """List the problems whose end means that someone has repaired the node."""
        stranded = [each.target for each in self._stranded if each.impact >= Impact.HOLD]
        found = stranded + [target_of(e) for e in self._view.state.problems if self._is_repair(e)]
        # An isolated chip is repaired when its isolation ends, whatever becomes of its codes.
        isolated = {each.device for each in found if not each.code}
        return [each for each in found if not (each.code and each.device in isolated)]

    def _is_repair(self, problem: Problem) -> bool:
        if problem.remedy is not Remedy.REPAIR or problem.impact < Impact.HOLD:
            return False
        if problem.is_incomplete or (problem.fault and problem.fault.track == "switch"):
            return False
        # A link often comes back by itself, and nobody is called before this.
        patience_s = self._run.settings.page_after_s * (problem.level is Level.PRE_SEPARATE_NPU)
        return not patience_s or self._run.reached(problem.since + patience_s)

    def next_step(self, ask: OpenAsk | None, *, is_served: bool) -> RepairStep | None:
        """`is_served` says that the remedy which `ask` names has been carried out already."""
        wanted = ask.payload.remedy if ask and not is_served else None
        if ask and wanted == "reboot":
            return self._step("reboot", _asked_by(ask), self._faults, ask.event.id)
        if self._history.current.unfinished:
            return self.after_unfinished()
        for rung in BOOTS:
            if faults := [each for each in self._faults if self._rungs.get(each.target) == rung]:
                return self._climb(rung, faults)
        if ask and wanted == "burn-in":
            return self._step("burn-in", _asked_by(ask), [], ask.event.id)
        if (due := self._history.current.burn_in_due) and (record := self._history.record):
            return self._step("burn-in", due, [], record.event.id)._replace(wait=self._unmended())
        return None

    def after_unfinished(self) -> RepairStep | None:
        """Return the power cycle that ends a reboot which hangs, or did not happen."""
        history, settings = self._history, self._run.settings
        reboot = history.current.unfinished
        if not reboot or reboot.remedy != "reboot" or not history.record:
            return None
        if self._why_off("power-cycle") or history.budget_is_spent("power-cycle"):
            return None
        for lost in self._view.state.all(catalog.bus.CLIENT_LOST):
            # The node cannot say that it is idle. It said so before its reboot, fell silent during
            # it, and has been held ever since. That is believed only while it is recent, and if a
            # scheduler agrees.
            believed_until = reboot.at + settings.cool_down_s + settings.drain_timeout_s
            if not settings.scheduler or reboot.at < settings.restored_at:
                return None
            if lost.stored_at - lost.payload.silent_s > reboot.at or self._run.reached(
                believed_until
            ):
                return None
        still_open = open_targets(self._view.state)
        request = self._request("power-cycle", f"its reboot failed: {reboot.reason}").model_copy(
            update={"faults": tuple(e for e in reboot.faults if e in still_open), "evacuate": False}
        )
        return RepairStep(request, history.record.event.id)

    def _climb(self, rung: repairs.NodeRemedy, faults: list[LadderFault]) -> RepairStep:
        due = [each for each in faults if not each.wait]
        first = (due or faults)[0]
        step = self._step(rung, first.purpose, due or faults, first.event.id)
        # Jobs are moved only for a fault that ends or drains some anyway, or off a held node.
        urgent = self._history.current.burn_in_due or any(e.impact >= Impact.DRAIN for e in due)
        request = step.request.model_copy(update={"evacuate": bool(urgent)})
        return RepairStep(request, step.cause, first.wait or self._awaits_person())

    def _awaits_person(self) -> Deferral | None:
        """A reboot would not return such a node, and could wipe out the sign of a bad DIMM."""
        for each in self._view.state.problems:
            if each.device is None and self._is_repair(each):
                return Deferral("held", f"{each.summary} needs a person first")
        return None

    def _unmended(self) -> Deferral | None:
        """Say what is to be mended first. A burn-in would only fail on it, or be needed again."""
        view = self._view
        resettable = (each for group in view.groups.values() for each in group.faults)
        if fault := next((each for each in resettable if not view.cannot_reset(each.device)), None):
            return Deferral("healing", f"{describe(fault.repair_target)} is to be mended first")
        for each in view.state.problems:
            if each.device is None and each.impact >= Impact.HOLD:
                return Deferral("held", f"{each.summary} is to be mended first")
        return None

    def step_that_is_off(self) -> RepairStep | None:
        """Return the rung that a stranded fault would get next, if it were switched on."""
        for fault in self._stranded:
            if fault.wait and fault.wait.obstacle == "healing":
                continue  # it may yet pass, or turn out to be an outage, and then gets no rung
            for rung in self._untried(fault):
                if why := self._why_off(rung):
                    step = self._step(rung, fault.purpose, [fault], fault.event.id)
                    return step._replace(wait=Deferral("off", why))
        return None

    def _step(
        self, remedy: repairs.NodeRemedy, purpose: str, faults: list[LadderFault], cause: str
    ) -> RepairStep:
        targets = tuple(each.target for each in faults[: repairs.MOST_TARGETS])
        changes = {"faults": targets, "since": max((each.since for each in faults), default=None)}
        return RepairStep(self._request(remedy, purpose).model_copy(update=changes), cause)

    def _request(self, remedy: repairs.NodeRemedy, purpose: str) -> repairs.RepairRequest:
        return repairs.RepairRequest(
            remedy=remedy,
            purpose=purpose[: repairs.LONGEST_TEXT],
            boot_id=boot_id_of(self._view.state),
        )


def _asked_by(ask: OpenAsk) -> str:
    return f"{ask.event.user} asked for it: {ask.payload.reason}"
