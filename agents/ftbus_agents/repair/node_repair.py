"""Takes a whole node through a reboot, a power cycle or a burn-in, as `ladder.py` chooses.

    this controller           the scheduler      the node's agent
    REPAIR_REQUESTED     ──►  GROUP_DRAINED
    REPAIR_ORDERED       ───────────────────►    REPAIR_ACCEPTED, or REPAIR_REFUSED
    POWER_CYCLE_STARTED, for a power cycle       REPAIR_DONE or REPAIR_FAILED
    REPAIR_RECORDED, and then RESET_CLOSED

Until a repair may be requested, REPAIR_DEFERRED says why not. Without --act, or while its rung is
off, it is REPAIR_PLANNED.

The agent runs a reboot and a burn-in itself. For a power cycle it only checks the order and
reports the outcome, and `power.py` calls the BMC. A node that hangs in our own reboot cannot
check anything, and is the only one that is power-cycled without its agent's word.
"""

from ftbus import Event, catalog
from ftbus.health import Remedy
from ftbus_agents.fleet import names
from ftbus_agents.fleet.availability import drained
from ftbus_agents.fleet.repairs import BOOTS, boot_id_of, can_carry_out, has_begun
from ftbus_agents.fleet.resets import manual_hold
from ftbus_agents.fleet.state import OpenCondition, names_of
from ftbus_agents.repair.asks import OpenAsk, answer, why_declined
from ftbus_agents.repair.handshake import NO_ANSWER, Handshake
from ftbus_agents.repair.ladder import Ladder, RepairStep
from ftbus_agents.repair.node_history import NodeHistory
from ftbus_agents.repair.nodeview import ChipFault, NodeView
from ftbus_agents.repair.reconcile import Deferral, RepairPass

repairs = catalog.repairs

OpenRequest = OpenCondition[repairs.RepairRequest]
OpenOrder = OpenCondition[repairs.RepairOrder]

_NO_ROOM = Deferral("capacity", "other repairs are under way")
_END_BURN_IN_S = 60.0  # for the agent to end its processes after the time-out, and read the chips
# With these, an operator who waits for the rest of a repair would wait for a person.
_LASTING_OBSTACLES = ("held", "maintenance", "unknown")
_OF_REPAIRS = names_of(
    repairs.REPAIR_ASKED, repairs.REPAIR_PLANNED, repairs.REPAIR_DEFERRED, repairs.REPAIR_REQUESTED,
    repairs.REPAIR_ORDERED, repairs.REPAIR_RECORDED, catalog.resets.DEVICE_ISOLATED,
)  # fmt: skip


def concerns_repair(view: NodeView, over_budget: list[ChipFault]) -> bool:
    """Whether a `NodeRepair` may have anything to do. Most faults never get past a reset."""
    node = view.state
    if over_budget or node.has_any(_OF_REPAIRS) or can_carry_out(node, "burn-in"):
        return True
    for problem in node.problems:
        if problem.remedy is Remedy.REBOOT:
            return True
    for fault in view.faults:
        if view.cannot_reset(fault.device):
            return True
    pages = node.all(catalog.bus.OPERATOR_NEEDED)
    return bool(pages) and any(names.FAILED_REPAIR_PAGES.has(each.event) for each in pages)


class NodeRepair(Handshake[repairs.RepairRequest, repairs.RepairOrder, repairs.RepairResult]):
    """Decides the next step of one node's repair. It is made anew for each pass."""

    subject = "node"
    done, failed, refused = repairs.REPAIR_DONE, repairs.REPAIR_FAILED, repairs.REPAIR_REFUSED

    def __init__(self, view: NodeView, run: RepairPass, over_budget: list[ChipFault]) -> None:
        node = view.state
        asks = (each for each in node.all(repairs.REPAIR_ASKED) if each.payload.remedy != "reset")
        super().__init__(view, run, next(asks, None))
        self._open_request = next(iter(node.all(repairs.REPAIR_REQUESTED)), None)
        self._open_order = next(iter(node.all(repairs.REPAIR_ORDERED)), None)
        self._plans = (*node.all(repairs.REPAIR_PLANNED), *node.all(repairs.REPAIR_DEFERRED))
        self.history = NodeHistory(node, run)
        self.ladder = Ladder(view, run, self.history, over_budget)
        if not self._open_order:  # what ends during a burn-in is not covered by it
            self.history.update_burn_in(self.ladder.need_a_person())
        self._step = self._next_step()
        self.is_due = self._step is not None

    def _next_step(self) -> RepairStep | None:
        step = self.ladder.next_step(self._ask, is_served=self._is_served())
        if step is None:
            return None
        # Jobs are moved once for a repair that does not happen, and never again.
        wanted = bool(self._ask) or (step.request.evacuate and not self._has_stalled())
        evacuate = wanted and self._run.settings.scheduler and not self._view.state.lost
        changes = {"evacuate": evacuate, "asked": self._ask_id}
        return step._replace(request=step.request.model_copy(update=changes))

    @property
    def will_power_cycle(self) -> bool:
        """Whether a reboot that has failed is about to get its power cycle, with nobody's help."""
        if self._open_order:
            return self._open_order.payload.remedy in BOOTS
        if not (self._run.act and self._step) or self._has_stalled():
            return False
        wait = self._why_waits(self._step)
        return wait is None or wait.obstacle == "cool-down"

    def _attempts_asked_for(self) -> list[repairs.RepairAttempt]:
        attempts = self.history.current.attempts if self._ask else ()
        return [each for each in attempts if each.asked == self._ask_id]

    def _is_served(self) -> bool:
        wanted = self._ask and self._ask.payload.remedy
        return any(each.remedy == wanted for each in self._attempts_asked_for())

    def advance(self, *, room: bool) -> None:
        """Take the next step, if there is one. `room` says whether another repair may begin."""
        request, order = self._open_request, self._open_order
        if request or order:
            self._drop_plans("the repair was requested")
        if not order:
            # Each of these changes what the next step follows from, and so takes a pass of its own.
            if self.history.tidy(is_needed=bool(self._step or request)):
                return
            if self._ask and self._answer_if_over(self._ask):
                return
        if request or order:
            self._follow(request, order)
        else:
            self._consider(room)

    def _answer_if_over(self, ask: OpenAsk) -> bool:
        """Close an operator's request, once it and all that it has led to are over."""
        if not self._is_served():
            if reason := why_declined(self._view.state, ask, self._run) or self._why_not_next():
                answer(self._run, ask, "declined", reason)
            return reason is not None
        wait = self._step and self._why_waits(self._step)
        if self._step and self._run.act and not (wait and wait.obstacle in _LASTING_OBSTACLES):
            return False
        attempts, burn_in = self._attempts_asked_for(), self.history.current.burn_in_failed
        # A later rung makes up for an earlier one, but a burn-in does not make up for either.
        latest = {each.remedy in BOOTS: each for each in attempts}.values()
        story = "; ".join(map(_outcome_of, attempts))
        output = burn_in.output if burn_in and burn_in.asked == ask.event.id else ""
        is_done = all(each.done for each in latest)
        answer(self._run, ask, "done" if is_done else "failed", story, output=output)
        return True

    def _why_not_next(self) -> str | None:
        """Say why the remedy that an operator has asked for is not going to get its turn."""
        if self._step is None:
            return "no new boot has followed the node's last reboot"
        request = self._step.request
        if hold := self._hold_against(request.remedy):
            return f"a {request.remedy} is due first ({request.purpose}), but {hold}"
        return None

    def _hold_against(self, remedy: str) -> str | None:
        """An operator's own holds yield to their request, but asking for a test allows no boot."""
        ask = self._ask
        if ask and (remedy not in BOOTS or ask.payload.remedy in BOOTS):
            return manual_hold(self._view.state, unless_by=ask.event.user)
        return manual_hold(self._view.state)

    def _consider(self, room: bool) -> None:
        """With no repair under way: request one, or publish why not."""
        if (step := self._step) is None:
            if off := self.ladder.step_that_is_off():
                self._keep_plan(repairs.REPAIR_PLANNED, off, off.wait)
            else:
                self._drop_plans("nothing calls for it any more")
            return
        wait = self._why_waits(step)
        if not self._ask:
            wait = wait or self.history.pause_after_stall()
        if self._run.act and not wait and room:
            self.requested = True
            self._put(
                repairs.REPAIR_REQUESTED, step.request, names.REPAIR_REQUEST.name(), step.cause
            )
            return
        self.queued = self._run.act and not wait
        kind = repairs.REPAIR_DEFERRED if self._run.act else repairs.REPAIR_PLANNED
        self._keep_plan(kind, step, _NO_ROOM if self.queued else wait)

    def _why_waits(self, step: RepairStep) -> Deferral | None:
        node, request = self._view.state, step.request
        if node.in_maintenance:
            return Deferral("maintenance", "the node is in maintenance")
        if node.lost and not (request.remedy == "power-cycle" and self.history.current.unfinished):
            return Deferral("unknown", "the node's agent is silent")
        if request.remedy == "burn-in" and not node.ready:
            return Deferral("unknown", "the node has not read its chips yet")
        if hold := self._hold_against(request.remedy):
            return Deferral("held", hold)
        return (
            step.wait
            or self._run.pause
            or self.history.cool_down(request.remedy)
            or (None if request.evacuate else self._busy(None))
        )

    def _keep_plan(
        self, kind: catalog.Kind[repairs.RepairPlan], step: RepairStep, wait: Deferral | None
    ) -> None:
        plan = repairs.RepairPlan(**dict(step.request), **(wait._asdict() if wait else {}))
        name = names.REPAIR_PLAN.name()
        old = next((each for each in self._plans if each.event.condition == name), None)
        if not (old and kind.matches(old.event) and _essentials(old.payload) == _essentials(plan)):
            self._put(kind, plan, name, step.cause, replacing=old)

    def _drop_plans(self, reason: str) -> None:
        for plan in self._plans:
            self._run.end(plan, reason)

    def _why_withdraw(self, request: OpenRequest) -> str | None:
        stall, step, old = self.history.current.stall, self._step, request.payload
        if stall and stall.request == request.event.id:
            return f"given up: {stall.reason}"
        if not self._run.act:
            return "the controller does not act on this node"
        if request.stored_at < self._run.settings.restored_at:
            return "the request is from a backup"
        if old.boot_id != boot_id_of(self._view.state):
            return "the node has booted since"
        if reason := self._why_unasked(request):
            return reason
        if step is None or step.request.remedy != old.remedy:
            return f"nothing calls for a {old.remedy} any more"
        if wait := self._why_waits(step):
            return wait.reason
        changed = step.request.evacuate != old.evacuate
        return "it has become more urgent, or less" if changed else None

    def _why_busy(self, request: OpenRequest) -> Deferral | None:
        return self._busy(None)

    def _has_stalled(self) -> bool:
        return self.history.current.stall is not None

    def _stall(self, request: OpenRequest, reason: str, cause: str) -> None:
        self.history.stall(request, reason, cause)

    def _order(self, request: OpenRequest, cause: Event) -> None:
        now, settings, inventory = self._run.now, self._run.settings, self._view.state.inventory
        assert self._step and inventory  # or the request would have been withdrawn
        wanted, lasts_s = self._step.request, settings.reboot_timeout_s
        if wanted.remedy == "burn-in":
            lasts_s = settings.start_within_s + (inventory.burn_in_s or 0) + _END_BURN_IN_S
        order = repairs.RepairOrder(
            remedy=wanted.remedy,
            boot_id=wanted.boot_id or "",
            faults=wanted.faults,  # with those that came during the drain
            start_by=now + min(settings.start_within_s, lasts_s),
            deadline=now + lasts_s,
            request=request.event.id,
            asked=wanted.asked,
            since=wanted.since,
        )
        self._put(repairs.REPAIR_ORDERED, order, "repair/order", cause.id)

    def _await_result(self, order: OpenOrder) -> None:
        node, remedy = self._view.state, order.payload.remedy
        begun = has_begun(node, order)
        if remedy == "power-cycle" and not begun:
            self._start_power_cycle(order)
            return
        reason = NO_ANSWER
        if begun and remedy in BOOTS and node.lost:
            reason = "the node has not come back by the deadline"
        self._time_out(order, _result(order, reason))

    def _start_power_cycle(self, order: OpenOrder) -> None:
        """Decide on the BMC's call, which nothing can take back, on all that is known by now."""
        node, request, order_id = self._view.state, self._open_request, order.event.id
        accepted = any(each.payload.order == order_id for each in node.all(repairs.REPAIR_ACCEPTED))
        if self._run.reached(order.payload.start_by):
            reason: str | None = "the order is too old"
        elif request is None or request.event.id != order.payload.request:
            reason = "the order's request is no longer open"
        elif self._run.settings.scheduler and not drained(node, request.event):
            reason = "the node is no longer drained"
        else:
            busy = self._busy(None)
            reason = self._why_withdraw(request) or (busy.reason if busy else None)
        if reason:
            self._put(self.refused, _result(order, reason), f"timeout/{order_id}", order_id)
        elif accepted or node.lost:  # a silent node gets this far only if it hangs in our reboot
            progress = repairs.RepairProgress(order=order_id, remedy="power-cycle")
            self._put(repairs.POWER_CYCLE_STARTED, progress, f"power/{order_id}", order_id)

    def _record(self, order: OpenOrder, result: OpenCondition[repairs.RepairResult]) -> bool:
        if is_new := self.history.current.order != order.event.id:
            self.history.count(order, result)
        return is_new


def _result(order: OpenOrder, reason: str) -> repairs.RepairResult:
    return repairs.RepairResult(
        order=order.event.id, remedy=order.payload.remedy, reason=reason[: repairs.LONGEST_TEXT]
    )


def _outcome_of(attempt: repairs.RepairAttempt) -> str:
    if not attempt.done:
        return f"the {attempt.remedy} failed: {attempt.reason}"
    return "the burn-in passed" if attempt.remedy == "burn-in" else f"the {attempt.remedy} is done"


def _essentials(plan: repairs.RepairPlan) -> object:
    """Leave out the times, which move a little with each report of a flood."""
    return plan.model_dump(exclude={"until", "since"})
