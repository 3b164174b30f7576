"""Takes one group through a reset: plan, request, order, result, record, close.

Each step is one event, and follows from the conditions that the last one left. So a controller
can die between any two, and the next one carries on.
"""

from typing import Any

from ftbus import catalog
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.blame import Blames
from ftbus_agents.repair.history import History, budget_is_spent
from ftbus_agents.repair.nodeview import Group, Level, NodeView, Symptom, persons_hold, use_of
from ftbus_agents.repair.turn import Turn, Wait, stored

resets = catalog.resets

# The node answers by the order's deadline. This is for the answer's way here.
ANSWER_GRACE_S = 5.0
_MOST_TARGETS = 32  # keeps an event far below its limit
_NO_ROOM = Wait("capacity", "other resets are under way")


class Handshake:
    def __init__(self, view: NodeView, group: Group, blames: Blames, turn: Turn) -> None:
        self._view, self._group, self._blames, self._turn = view, group, blames, turn
        self._history = History(view, group, blames, turn)
        self._idle_since = self._when_idle()
        self.requested = False
        self.queued = False  # it lacks nothing but room

    def advance(self, *, room: bool, suspects: set[int]) -> None:
        """`suspects` are chips that await isolation, whose faults justify no reset."""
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
            self._consider(room, suspects)

    def spent(self) -> list[Symptom]:
        """Faults that call for one more reset than their chips' budgets allow."""
        if self._group.under_way:
            return []
        due = (each for each in self._group.symptoms if not self._healing(each))
        return [each for each in due if budget_is_spent(self._view, each, self._blames, self._turn)]

    def _when_idle(self) -> float | None:
        symptoms, plan = self._group.symptoms, self._group.plan
        business = (each for each in symptoms if each.fault.level is Level.RESTART_BUSINESS)
        if all(use_of(self._view.state, [each.device]) for each in business):
            return None
        recorded = plan.payload.idle_since if plan else None
        return self._turn.now if recorded is None else recorded

    def _healing(self, symptom: Symptom) -> Wait | None:
        """The two lowest levels often clear by themselves, and are given the time."""
        settings, since = self._turn.settings, symptom.target.since
        if symptom.fault.level is Level.RESTART_REQUEST:
            until = since + settings.request_wait_s
        elif symptom.fault.level is Level.RESTART_BUSINESS:
            if in_use := use_of(self._view.state, [symptom.device]):
                return in_use
            until = max(since, self._idle_since or since) + settings.business_wait_s
        else:
            return None
        waiting = Wait("healing", "the fault may yet clear by itself", until)
        return None if self._turn.reached(until) else waiting

    def _consider(self, room: bool, suspects: set[int]) -> None:
        symptoms = self._group.symptoms
        if not symptoms:
            self._drop_plan("no fault calls for a reset any more")
            return
        waits = [self._wait_of(each, suspects) for each in symptoms]
        due = [each for each, wait in zip(symptoms, waits, strict=True) if not wait]
        evacuate = self._may_evacuate(due or symptoms)
        wait = self._wait_of_group(evacuate) if due else waits[0]
        request = resets.ResetRequest(
            devices=self._group.devices, faults=_targets(due or symptoms), evacuate=evacuate
        )
        cause = (due or symptoms)[0].event.id
        if self._turn.act and not wait and room:
            self.requested = True
            self._put(resets.RESET_REQUESTED, request, "request", cause)
            return
        self.queued = self._turn.act and not wait
        self._keep_plan(request, _NO_ROOM if self.queued else wait, cause)

    def _wait_of(self, symptom: Symptom, suspects: set[int]) -> Wait | None:
        if wait := self._view.doubt(symptom.device) or self._healing(symptom):
            return wait
        if budget_is_spent(self._view, symptom, self._blames, self._turn):
            return Wait("budget", f"device {symptom.device} has used up its resets")
        if symptom.device in suspects:
            return Wait("repeats", f"device {symptom.device} is to be isolated instead")
        return None

    def _may_evacuate(self, symptoms: list[Symptom]) -> bool:
        urgent = any(each.fault.level is not Level.FREE_RESTART_NPU for each in symptoms)
        # Jobs are moved once for a reset that does not happen, and never again.
        return urgent and self._turn.settings.scheduler and not self._history.current.stall

    def _wait_of_group(self, evacuate: bool) -> Wait | None:
        state = self._view.state
        return (
            persons_hold(state)
            or self._turn.pause
            or self._history.cool_down()
            or (None if evacuate else use_of(state, self._group.devices))
        )

    def _keep_plan(
        self, request: catalog.resets.ResetRequest, wait: Wait | None, cause: str
    ) -> None:
        kind = resets.RESET_DEFERRED if self._turn.act else resets.RESET_PLANNED
        why = wait._asdict() if wait else {}
        plan = resets.ResetPlan(**dict(request), **why, idle_since=self._idle_since)
        old = self._group.plan
        if not (old and kind.matches(old.event) and _gist(old.payload) == _gist(plan)):
            condition = f"plan/{self._group.name}"
            self._turn.put(kind, plan, self._view.name, condition, cause=cause, replacing=old)

    def _drop_plan(self, reason: str) -> None:
        if self._group.plan:
            self._turn.close(self._group.plan, reason)

    def _follow_request(self, request: OpenCondition[catalog.resets.ResetRequest]) -> None:
        if reason := self._why_withdraw(request):
            self._turn.close(request, reason)
            return
        drained = self._drained(request)
        in_use = use_of(self._view.state, request.payload.devices)
        if (drained or not self._turn.settings.scheduler) and not in_use:
            self._order(request, drained or request)
        elif self._waited_enough(request):
            reason = f"the group is {in_use.reason}" if in_use else "no scheduler drained the group"
            self._history.stall(request, reason, request.event.id)

    def _why_withdraw(self, request: OpenCondition[catalog.resets.ResetRequest]) -> str | None:
        stall, state = self._history.current.stall, self._view.state
        if stall and stall.request == request.event.id:
            return f"given up: {stall.reason}"
        if not self._turn.act:
            return "the controller does not act on this node"
        if not (symptoms := self._requested_symptoms(request)):
            return "no fault calls for a reset any more"
        if request.payload.devices != self._group.devices:
            return "the reset group has changed"
        doubts = [self._view.doubt(each.device) for each in symptoms]
        wait = (
            (doubts[0] if all(doubts) else None)
            or persons_hold(state)
            or self._turn.pause
            or (None if request.payload.evacuate else use_of(state, self._group.devices))
        )
        return wait.reason if wait else None

    def _requested_symptoms(
        self, request: OpenCondition[catalog.resets.ResetRequest]
    ) -> list[Symptom]:
        return [each for each in self._group.symptoms if each.is_among(request.payload.faults)]

    def _drained(
        self, request: OpenCondition[catalog.resets.ResetRequest]
    ) -> OpenCondition[catalog.scheduling.Drained] | None:
        answers = self._view.state.all(catalog.scheduling.GROUP_DRAINED)
        return next((each for each in answers if each.payload.request == request.event.id), None)

    def _waited_enough(self, request: OpenCondition[catalog.resets.ResetRequest]) -> bool:
        return self._turn.reached(stored(request) + self._turn.settings.drain_timeout_s)

    def _order(
        self,
        request: OpenCondition[catalog.resets.ResetRequest],
        cause: OpenCondition[catalog.resets.ResetRequest]
        | OpenCondition[catalog.scheduling.Drained],
    ) -> None:
        now, settings = self._turn.now, self._turn.settings
        # Faults that came during the drain are mended by the same reset, and so count too.
        symptoms = [
            each
            for each in self._group.symptoms
            if each.is_among(request.payload.faults) or not self._healing(each)
        ]
        order = resets.ResetOrder(
            devices=request.payload.devices,
            faults=_targets([each for each in symptoms if not self._view.doubt(each.device)]),
            start_by=now + min(settings.start_within_s, settings.reset_timeout_s),
            deadline=now + settings.reset_timeout_s,
            request=request.event.id,
        )
        self._put(resets.RESET_ORDERED, order, "order", cause.event.id)

    def _follow_order(self, order: OpenCondition[catalog.resets.ResetOrder]) -> None:
        """The node may be inside the call, so only a result or the deadline ends an order."""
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
            self._turn.close(request or order, reason, cause=result.event)

    def _time_out(self, order: OpenCondition[catalog.resets.ResetOrder]) -> None:
        if self._turn.reached(order.payload.deadline + ANSWER_GRACE_S):
            result = resets.ResetResult(
                order=order.event.id,
                devices=order.payload.devices,
                reason="the node did not answer by the deadline",
            )
            # Not the name of the node's own result, which may yet come.
            condition = f"timeout/{order.event.id}"
            self._turn.put(
                resets.RESET_FAILED, result, self._view.name, condition, cause=order.event.id
            )

    def _follow_refusal(
        self,
        order: OpenCondition[catalog.resets.ResetOrder],
        refusal: OpenCondition[catalog.resets.ResetResult],
    ) -> None:
        """The refusal stays open, for all to see, until it is time to ask again."""
        request = self._group.request
        if request is None:
            self._turn.close(order, "the node refused", cause=refusal.event)
        elif reason := self._why_withdraw(request):
            self._turn.close(request, reason, cause=refusal.event)
        elif self._history.current.stall or self._waited_enough(request):
            reason = f"the node refuses: {refusal.payload.reason}"
            self._history.stall(request, reason, refusal.event.id)
        else:
            pause_s = max(self._turn.settings.retry_s, (stored(refusal) - stored(request)) / 4)
            if self._turn.reached(stored(refusal) + pause_s):
                self._turn.close(order, "the node refused, and is asked again", cause=refusal.event)

    def _put(
        self, kind: catalog.Kind[Any], payload: catalog.Payload, what: str, cause: str
    ) -> None:
        self._turn.put(kind, payload, self._view.name, f"{what}/{self._group.name}", cause=cause)


def _targets(symptoms: list[Symptom]) -> tuple[catalog.resets.Target, ...]:
    return tuple(each.target for each in symptoms[:_MOST_TARGETS])


def _gist(plan: catalog.resets.ResetPlan) -> object:
    """Without the times that move a little with each report of a flood."""
    return plan.model_dump(exclude={"until": True, "faults": {"__all__": {"since"}}})
