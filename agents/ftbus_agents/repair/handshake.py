"""Takes one reset group through a reset.

    this controller        the scheduler      the node's agent
    RESET_REQUESTED   ──►  GROUP_DRAINED
    RESET_ORDERED     ───────────────────►    RESET_DONE, RESET_FAILED or RESET_REFUSED
    RESET_RECORDED, and then RESET_CLOSED

Until a reset may be requested, RESET_DEFERRED says why not. Without --act it is RESET_PLANNED.

Each step is one event, and follows from the conditions that the last one left. So a controller
can die between any two, and the next one carries on.
"""

from collections.abc import Collection
from typing import Any

from ftbus import catalog
from ftbus_agents.fleet import names
from ftbus_agents.fleet.resets import in_use, manual_hold
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.history import GroupHistory, budget_is_spent
from ftbus_agents.repair.nodeview import ChipFault, NodeView, ResetGroup
from ftbus_agents.repair.reconcile import Deferral, RepairPass

resets, Level = catalog.resets, catalog.npu.Level

# The node answers by the order's deadline. This is for the answer's way here.
ANSWER_GRACE_S = 5.0
_MOST_TARGETS = 32  # keeps an event far below its limit
_NO_ROOM = Deferral("capacity", "other resets are under way")


class ResetHandshake:
    """Decides the next step of one group's reset. It is made anew for each pass."""

    def __init__(self, view: NodeView, group: ResetGroup, run: RepairPass) -> None:
        self._view, self._group, self._run = view, group, run
        self._history = GroupHistory(view, group, run)
        self._idle_since = self._when_idle()
        self.requested = False
        self.queued = False  # only --max-concurrent, or another group, is in its way

    def advance(self, *, room: bool, to_isolate: set[int]) -> None:
        """Take the next step, if there is one.

        `room` says whether another reset may begin. The faults of the chips in `to_isolate`
        justify no reset.
        """
        group = self._group
        if self._history.newly_blamed:  # first, and alone: other steps write the same record
            self._history.record_blames()
            return
        if group.under_way:
            self._drop_plan("the reset was requested")
        if group.order:
            self._follow_order(group.order)
        elif group.request:
            self._follow_request(group.request)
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
        return Deferral("held", why) if (why := manual_hold(self._view.state)) else None

    def _busy(self, devices: Collection[int]) -> Deferral | None:
        return Deferral("busy", why) if (why := in_use(self._view.state, devices)) else None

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
        faults = self._group.faults
        if not faults:
            self._drop_plan("no fault calls for a reset any more")
            return
        waits = [self._why_fault_waits(each, to_isolate) for each in faults]
        due = [each for each, wait in zip(faults, waits, strict=True) if not wait]
        evacuate = self._may_evacuate(due or faults)
        wait = self._why_group_waits(evacuate) if due else waits[0]
        request = resets.ResetRequest(
            devices=self._group.devices, faults=_targets(due or faults), evacuate=evacuate
        )
        cause = (due or faults)[0].event.id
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
        kind = resets.RESET_DEFERRED if self._run.act else resets.RESET_PLANNED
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

    def _follow_request(self, request: OpenCondition[resets.ResetRequest]) -> None:
        """Order the reset once the group is drained, or give the request up."""
        if reason := self._why_withdraw(request):
            self._run.end(request, reason)
            return
        drained = self._drained(request)
        busy = self._busy(request.payload.devices)
        if (drained or not self._run.settings.scheduler) and not busy:
            self._order(request, drained or request)
        elif self._waited_enough(request):
            reason = f"the group is {busy.reason}" if busy else "no scheduler drained the group"
            self._history.stall(request, reason, request.event.id)

    def _why_withdraw(self, request: OpenCondition[resets.ResetRequest]) -> str | None:
        stall = self._history.current.stall
        if stall and stall.request == request.event.id:
            return f"given up: {stall.reason}"
        if not self._run.act:
            return "the controller does not act on this node"
        if not (faults := self._requested_faults(request)):
            return "no fault calls for a reset any more"
        if request.payload.devices != self._group.devices:
            return "the reset group has changed"
        out_of_reach = [self._why_out_of_reach(each) for each in faults]
        wait = (
            (out_of_reach[0] if all(out_of_reach) else None)
            or self._held()
            or self._run.pause
            or (None if request.payload.evacuate else self._busy(self._group.devices))
        )
        return wait.reason if wait else None

    def _requested_faults(self, request: OpenCondition[resets.ResetRequest]) -> list[ChipFault]:
        return [each for each in self._group.faults if each.is_among(request.payload.faults)]

    def _drained(
        self, request: OpenCondition[resets.ResetRequest]
    ) -> OpenCondition[catalog.scheduling.Drained] | None:
        answers = self._view.state.all(catalog.scheduling.GROUP_DRAINED)
        return next((each for each in answers if each.payload.request == request.event.id), None)

    def _waited_enough(self, request: OpenCondition[resets.ResetRequest]) -> bool:
        return self._run.reached(request.stored_at + self._run.settings.drain_timeout_s)

    def _order(
        self,
        request: OpenCondition[resets.ResetRequest],
        cause: OpenCondition[resets.ResetRequest] | OpenCondition[catalog.scheduling.Drained],
    ) -> None:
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
        )
        self._put(resets.RESET_ORDERED, order, f"order/{self._group.name}", cause.event.id)

    def _follow_order(self, order: OpenCondition[resets.ResetOrder]) -> None:
        """Record the order's result, and then close the request and the order.

        The node may be inside the driver's call, so only a result or the deadline ends an order.
        """
        results = (each for each in self._view.results if each.payload.order == order.event.id)
        result, request = next(results, None), self._group.request
        if result is None:
            self._time_out(order)
        elif resets.RESET_REFUSED.matches(result.event):
            self._follow_refusal(order, result)
        elif self._history.current.order != order.event.id:
            self._history.count(order, result)
        else:
            mended = resets.RESET_DONE.matches(result.event)
            reason = "the reset is done" if mended else "the reset failed"
            self._run.end(request or order, reason, cause=result.event)

    def _time_out(self, order: OpenCondition[resets.ResetOrder]) -> None:
        if self._run.reached(order.payload.deadline + ANSWER_GRACE_S):
            result = resets.ResetResult(
                order=order.event.id,
                devices=order.payload.devices,
                reason="the node did not answer by the deadline",
            )
            # Not the name of the node's own result, which may yet come.
            self._put(resets.RESET_FAILED, result, f"timeout/{order.event.id}", order.event.id)

    def _follow_refusal(
        self, order: OpenCondition[resets.ResetOrder], refusal: OpenCondition[resets.ResetResult]
    ) -> None:
        """Leave the refusal open, for all to see, until it is time to ask again or give up."""
        request = self._group.request
        if request is None:
            self._run.end(order, "the node refused", cause=refusal.event)
        elif reason := self._why_withdraw(request):
            self._run.end(request, reason, cause=refusal.event)
        elif self._history.current.stall or self._waited_enough(request):
            reason = f"the node refuses: {refusal.payload.reason}"
            self._history.stall(request, reason, refusal.event.id)
        else:
            pause_s = max(self._run.settings.retry_s, (refusal.stored_at - request.stored_at) / 4)
            if self._run.reached(refusal.stored_at + pause_s):
                self._run.end(order, "the node refused, and is asked again", cause=refusal.event)

    def _put(
        self,
        kind: catalog.Kind[Any],
        payload: catalog.Payload,
        condition: str,
        cause: str,
        replacing: OpenCondition[Any] | None = None,
    ) -> None:
        draft = kind.draft(payload, node=self._view.name, condition=condition, cause=cause)
        self._run.put(draft, replacing)


def _targets(faults: list[ChipFault]) -> tuple[resets.Target, ...]:
    return tuple(each.target for each in faults[:_MOST_TARGETS])


def _without_times(plan: resets.ResetPlan) -> object:
    """Leave out the times, which move a little with each report of a flood."""
    return plan.model_dump(exclude={"until": True, "faults": {"__all__": {"since"}}})
