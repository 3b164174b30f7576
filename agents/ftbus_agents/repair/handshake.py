"""The handshake that every remedy goes through, from its request to its result.

    this controller        the scheduler      the node's agent
    a request         ──►  GROUP_DRAINED
    an order          ───────────────────►    a result: done, failed or refused
    a record of it, and then RESET_CLOSED

`reset.py` applies it to one reset group, and `node_repair.py` to a whole node.

Each step is one event, and follows from the conditions that the last one left. So a controller
can die between any two, and the next one carries on.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Generic, TypeVar

from ftbus import Event, catalog
from ftbus_agents.fleet.availability import drained
from ftbus_agents.fleet.resets import in_use
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.asks import OpenAsk, answer
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.reconcile import Deferral, RepairPass

resets, repairs = catalog.resets, catalog.repairs

RequestT = TypeVar("RequestT", bound=resets.ResetRequest | repairs.RepairRequest)
OrderT = TypeVar("OrderT", bound=resets.ResetOrder | repairs.RepairOrder)
ResultT = TypeVar("ResultT", bound=resets.ResetResult | repairs.RepairResult)

# The node answers by the order's deadline. This is for the answer's way here.
ANSWER_GRACE_S = 5.0
NO_ANSWER = "the node did not answer by the deadline"


class Handshake(ABC, Generic[RequestT, OrderT, ResultT]):
    """Decides the next step of a remedy that has been requested. It is made anew for each pass."""

    subject: ClassVar[str]  # what is drained: "group" or "node"
    done: ClassVar[catalog.Kind[Any]]
    failed: ClassVar[catalog.Kind[Any]]
    refused: ClassVar[catalog.Kind[Any]]

    def __init__(self, view: NodeView, run: RepairPass, ask: OpenAsk | None) -> None:
        self._view, self._run, self._ask = view, run, ask
        self.requested = False  # in this pass
        self.queued = False  # only --max-concurrent, or another repair of the node, is in its way

    @abstractmethod
    def _why_withdraw(self, request: OpenCondition[RequestT]) -> str | None: ...

    @abstractmethod
    def _why_busy(self, request: OpenCondition[RequestT]) -> Deferral | None: ...

    @abstractmethod
    def _order(self, request: OpenCondition[RequestT], cause: Event) -> None: ...

    @abstractmethod
    def _await_result(self, order: OpenCondition[OrderT]) -> None:
        """Do what is due while an order has no result, which is at least `_time_out`."""

    @abstractmethod
    def _record(self, order: OpenCondition[OrderT], result: OpenCondition[ResultT]) -> bool:
        """Take the next step of recording a result. Return False if none was left."""

    @abstractmethod
    def _stall(self, request: OpenCondition[RequestT], reason: str, cause: str) -> None:
        """Record that a request is given up. The next pass withdraws it, and pages."""

    @abstractmethod
    def _has_stalled(self) -> bool:
        """Whether an earlier request was given up."""

    def _follow(
        self, request: OpenCondition[RequestT] | None, order: OpenCondition[OrderT] | None
    ) -> None:
        if order:
            self._follow_order(request, order)
        elif request:
            self._follow_request(request)

    def _follow_request(self, request: OpenCondition[RequestT]) -> None:
        """Give the order once the drain is over, or give the request up."""
        if reason := self._why_withdraw(request):
            self._run.end(request, reason)
            return
        drain, busy = drained(self._view.state, request.event), self._why_busy(request)
        if (drain or not self._run.settings.scheduler) and not busy:
            self._order(request, (drain or request).event)
        elif self._waited_enough(request):
            what = f"the {self.subject}"
            reason = f"{what} is {busy.reason}" if busy else f"no scheduler drained {what}"
            self._give_up(request, reason, request.event.id)

    def _follow_order(
        self, request: OpenCondition[RequestT] | None, order: OpenCondition[OrderT]
    ) -> None:
        """Record the order's result, and then close the request and the order.

        The node may be in the middle of the remedy, so only a result or the deadline ends an order.
        """
        kinds = (self.done, self.failed, self.refused)
        results = (each for kind in kinds for each in self._view.state.all(kind))
        result = next((each for each in results if each.payload.order == order.event.id), None)
        if result is None:
            self._await_result(order)
        elif self.refused.matches(result.event):
            self._follow_refusal(request, order, result)
        elif not self._record(order, result):
            remedy = getattr(order.payload, "remedy", "reset")
            outcome = "is done" if self.done.matches(result.event) else "failed"
            self._run.end(request or order, f"the {remedy} {outcome}", cause=result.event)

    def _time_out(self, order: OpenCondition[OrderT], failure: ResultT) -> None:
        if self._run.reached(order.payload.deadline + ANSWER_GRACE_S):
            # Not the name of the node's own result, which may yet come.
            self._put(self.failed, failure, f"timeout/{order.event.id}", order.event.id)

    def _follow_refusal(
        self,
        request: OpenCondition[RequestT] | None,
        order: OpenCondition[OrderT],
        refusal: OpenCondition[ResultT],
    ) -> None:
        """Leave the refusal open, for all to see, until it is time to ask again or give up."""
        if request is None:
            self._run.end(order, "the node refused", cause=refusal.event)
        elif reason := self._why_withdraw(request):
            self._run.end(request, reason, cause=refusal.event)
        elif (self._has_stalled() and not self._ask) or self._waited_enough(request):
            self._give_up(request, f"the node refuses: {refusal.payload.reason}", refusal.event.id)
        else:
            pause_s = max(self._run.settings.retry_s, (refusal.stored_at - request.stored_at) / 4)
            if self._run.reached(refusal.stored_at + pause_s):
                self._run.end(order, "the node refused, and is asked again", cause=refusal.event)

    def _give_up(self, request: OpenCondition[RequestT], reason: str, cause: str) -> None:
        """An operator who has asked is told, and nobody else need be paged."""
        if self._ask and self._ask.event.id == request.payload.asked:
            answer(self._run, self._ask, "failed", reason, cause=cause)
        else:
            self._stall(request, reason, cause)

    def _why_unasked(self, request: OpenCondition[RequestT]) -> str | None:
        """Say whether the request was made for an operator, who no longer asks for it."""
        is_over = request.payload.asked not in (None, self._ask_id)
        return "the operator's request is over" if is_over else None

    @property
    def _ask_id(self) -> str | None:
        return self._ask.event.id if self._ask else None

    def _waited_enough(self, request: OpenCondition[RequestT]) -> bool:
        return self._run.reached(request.stored_at + self._run.settings.drain_timeout_s)

    def _busy(self, devices: Collection[int] | None) -> Deferral | None:
        return Deferral("busy", why) if (why := in_use(self._view.state, devices)) else None

    def _put(
        self,
        kind: catalog.Kind[Any],
        payload: catalog.Payload,
        condition: str,
        cause: str | None,
        replacing: OpenCondition[Any] | None = None,
    ) -> None:
        draft = kind.draft(payload, node=self._view.name, condition=condition, cause=cause)
        self._run.put(draft, replacing)
