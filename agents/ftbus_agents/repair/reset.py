"""Takes one reset group through a reset.

    this controller        the scheduler      the node's agent
    RESET_REQUESTED   ──►  GROUP_DRAINED
    RESET_ORDERED     ───────────────────►    RESET_DONE, RESET_FAILED or RESET_REFUSED
    RESET_RECORDED, and then RESET_CLOSED

Until a reset may be requested, RESET_DEFERRED says why not. Without --act it is RESET_PLANNED.
"""

from ftbus import Event, catalog
from ftbus_agents.fleet import names
from ftbus_agents.fleet.resets import manual_hold
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.asks import answer, why_declined
from ftbus_agents.repair.handshake import NO_ANSWER, Handshake
from ftbus_agents.repair.history import GroupHistory, budget_is_spent
from ftbus_agents.repair.nodeview import ChipFault, NodeView, ResetGroup
from ftbus_agents.repair.reconcile import Deferral, RepairPass

resets, Level = catalog.resets, catalog.npu.Level

_MOST_TARGETS = 32  # keeps an event far below its limit
_NO_ROOM = Deferral("capacity", "other resets are under way")


class ResetHandshake(Handshake[resets.ResetRequest, resets.ResetOrder, resets.ResetResult]):
    """Decides the next step of one group's reset. It is made anew for each pass."""

    subject = "group"
    done, failed, refused = resets.RESET_DONE, resets.RESET_FAILED, resets.RESET_REFUSED

    def __init__(self, view: NodeView, group: ResetGroup, run: RepairPass) -> None:
        super().__init__(view, run, group.ask)
        self._group = group
        self._history = GroupHistory(view, group, run)
        self._idle_since = self._when_idle()

    def advance(self, *, room: bool, to_isolate: set[int]) -> None:
        """Take the next step, if there is one.

        `room` says whether another reset may begin. The faults of the chips in `to_isolate`
        justify no reset.
        """
        group = self._group
        if self._history.newly_blamed:  # first, and alone: other steps write the same record
            self._history.record_blames()
            return
        ask = None if group.order else self._ask
        if ask and (reason := why_declined(self._view.state, ask, self._run)):
            answer(self._run, ask, "declined", reason)
        elif group.under_way:
            self._drop_plan("the reset was requested")
            self._follow(group.request, group.order)
        else:
            self._history.tidy()
            self._consider(room, to_isolate)

    def faults_over_budget(self) -> list[ChipFault]:
        """List the faults that call for one more reset than their chips' budgets allow."""
        if self._group.under_way:
            return []
        due = (each for each in self._group.faults if not self._may_heal(each))
        return [each for each in due if budget_is_spent(self._view, each, self._run)]

    def _held(self) -> Deferral | None:
        asker = self._ask.event.user if self._ask else None
        why = manual_hold(self._view.state, self._group.devices, unless_by=asker)
        return Deferral("held", why) if why else None

    def _when_idle(self) -> float | None:
        """When a chip with a RestartBusiness fault was first seen with no job on it."""
        faults, plan = self._group.faults, self._group.plan
        business = (each for each in faults if each.report.level is Level.RESTART_BUSINESS)
        if all(self._busy([each.device]) for each in business):
            return None
        recorded = plan.payload.idle_since if plan else None
        return self._run.now if recorded is None else recorded

    def _may_heal(self, fault: ChipFault) -> Deferral | None:
        """Wait for RestartRequest and RestartBusiness faults, which often clear by themselves."""
        settings, since = self._run.settings, fault.target.since
        if fault.report.level is Level.RESTART_REQUEST:
            until = since + settings.request_wait_s
        elif fault.report.level is Level.RESTART_BUSINESS:
            if busy := self._busy([fault.device]):
                return busy
            until = max(since, self._idle_since or since) + settings.business_wait_s
        else:
            return None
        waiting = Deferral("healing", "the fault may yet clear by itself", until)
        return None if self._run.reached(until) else waiting

    def _consider(self, room: bool, to_isolate: set[int]) -> None:
        """With no reset under way: request one, or publish why not."""
        faults, ask = self._group.faults, self._ask
        if not (faults or ask):
            self._drop_plan("no fault calls for a reset any more")
            return
        waits = [self._why_fault_waits(each, to_isolate) for each in faults]
        due = [each for each, wait in zip(faults, waits, strict=True) if not wait]
        if ask:
            faults, cause, evacuate = due, ask.event.id, self._run.settings.scheduler
            wait = self._why_chips_unknown() or self._why_group_waits(evacuate)
        else:
            faults = due or faults
            cause, evacuate = faults[0].event.id, self._may_evacuate(faults)
            wait = self._why_group_waits(evacuate) if due else waits[0]
        request = resets.ResetRequest(
            devices=self._group.devices,
            faults=_targets(faults),
            evacuate=evacuate,
            asked=self._ask_id,
        )
        if self._run.act and not wait and room:
            self.requested = True
            self._put(
                resets.RESET_REQUESTED, request, names.RESET_REQUESTS.name(self._group.name), cause
            )
            return
        self.queued = self._run.act and not wait
        self._keep_plan(request, _NO_ROOM if self.queued else wait, cause)

    def _why_fault_waits(self, fault: ChipFault, to_isolate: set[int]) -> Deferral | None:
        if wait := self._view.why_unknown(fault.device) or self._may_heal(fault):
            return wait
        if budget_is_spent(self._view, fault, self._run):
            return Deferral("budget", f"device {fault.device} has used up its resets")
        if fault.device in to_isolate:
            return Deferral("repeats", f"device {fault.device} is to be isolated instead")
        return self._view.why_no_reset(fault.device)

    def _why_chips_unknown(self) -> Deferral | None:
        return next(filter(None, map(self._view.why_unknown, self._group.devices)), None)

    def _why_out_of_reach(self, fault: ChipFault) -> Deferral | None:
        return self._view.why_unknown(fault.device) or self._view.why_no_reset(fault.device)

    def _may_evacuate(self, faults: list[ChipFault]) -> bool:
        urgent = any(each.report.level is not Level.FREE_RESTART_NPU for each in faults)
        # Jobs are moved once for a reset that does not happen, and never again.
        return urgent and self._run.settings.scheduler and not self._history.current.stall

    def _why_group_waits(self, evacuate: bool) -> Deferral | None:
        return (
            self._held()
            or self._run.pause
            or self._history.cool_down()
            or (None if evacuate else self._busy(self._group.devices))
        )

    def _keep_plan(self, request: resets.ResetRequest, wait: Deferral | None, cause: str) -> None:
        acts = self._run.act and "reset" in self._run.settings.remedies
        kind = resets.RESET_DEFERRED if acts else resets.RESET_PLANNED
        why = wait._asdict() if wait else {}
        plan = resets.ResetPlan(**dict(request), **why, idle_since=self._idle_since)
        old = self._group.plan
        if not (
            old and kind.matches(old.event) and _without_times(old.payload) == _without_times(plan)
        ):
            self._put(kind, plan, names.RESET_PLANS.name(self._group.name), cause, replacing=old)

    def _drop_plan(self, reason: str) -> None:
        if self._group.plan:
            self._run.end(self._group.plan, reason)

    def _why_withdraw(self, request: OpenCondition[resets.ResetRequest]) -> str | None:
        stall = self._history.current.stall
        if stall and stall.request == request.event.id:
            return f"given up: {stall.reason}"
        if not self._run.act:
            return "the controller does not act on this node"
        if reason := self._why_unasked(request):
            return reason
        faults = [] if request.payload.asked else self._requested_faults(request)
        if not (faults or request.payload.asked):
            return "no fault calls for a reset any more"
        if request.payload.devices != self._group.devices:
            return "the reset group has changed"
        out_of_reach = [self._why_out_of_reach(each) for each in faults]
        wait = (
            (out_of_reach[0] if faults and all(out_of_reach) else None)
            or self._held()
            or self._run.pause
            or (None if request.payload.evacuate else self._busy(self._group.devices))
        )
        return wait.reason if wait else None

    def _requested_faults(self, request: OpenCondition[resets.ResetRequest]) -> list[ChipFault]:
        return [each for each in self._group.faults if each.is_among(request.payload.faults)]

    def _why_busy(self, request: OpenCondition[resets.ResetRequest]) -> Deferral | None:
        return self._busy(request.payload.devices)

    def _has_stalled(self) -> bool:
        return self._history.current.stall is not None

    def _stall(self, request: OpenCondition[resets.ResetRequest], reason: str, cause: str) -> None:
        self._history.stall(request, reason, cause)

    def _order(self, request: OpenCondition[resets.ResetRequest], cause: Event) -> None:
        now, settings = self._run.now, self._run.settings
        # Faults that came during the drain are mended by the same reset, and so count too.
        faults = [
            each
            for each in self._group.faults
            if each.is_among(request.payload.faults) or not self._may_heal(each)
        ]
        order = resets.ResetOrder(
            devices=request.payload.devices,
            faults=_targets([each for each in faults if not self._why_out_of_reach(each)]),
            start_by=now + min(settings.start_within_s, settings.reset_timeout_s),
            deadline=now + settings.reset_timeout_s,
            request=request.event.id,
            asked=self._ask_id,
        )
        self._put(resets.RESET_ORDERED, order, f"order/{self._group.name}", cause.id)

    def _await_result(self, order: OpenCondition[resets.ResetOrder]) -> None:
        devices = order.payload.devices
        self._time_out(
            order, resets.ResetResult(order=order.event.id, devices=devices, reason=NO_ANSWER)
        )

    def _record(
        self, order: OpenCondition[resets.ResetOrder], result: OpenCondition[resets.ResetResult]
    ) -> bool:
        if self._history.current.order != order.event.id:
            self._history.count(order, result)
        elif not self._ask or self._ask_id != order.payload.asked:
            return False
        elif self.done.matches(result.event):
            answer(self._run, self._ask, "done", "the reset is done", cause=result.event.id)
        else:
            reason = f"the reset failed: {result.payload.reason}"
            answer(self._run, self._ask, "failed", reason, cause=result.event.id)
        return True


def _targets(faults: list[ChipFault]) -> tuple[resets.Target, ...]:
    return tuple(each.target for each in faults[:_MOST_TARGETS])


def _without_times(plan: resets.ResetPlan) -> object:
    """Leave out the times, which move a little with each report of a flood."""
    return plan.model_dump(exclude={"until": True, "faults": {"__all__": {"since"}}})
