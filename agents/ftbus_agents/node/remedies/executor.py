"""Carries out the orders of every remedy: one at a time, each at most once, and each answered.

An order is an open condition of the node. It is written to disk before its remedy acts, and its
result is written in one transaction with the record that it was answered. So an agent that dies
at any point never acts twice: its next run finds the order in the record, and only asks the
remedy what came of it.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from ftbus.client.spool import Spool
from ftbus.events.catalog import Payload
from ftbus.events.event import Draft
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.remedies.record import OrderKinds, OrderRecord, TakenOrder

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Payload)

_POLL_S = 0.02
_LAST_ANSWER_S = 2.0


class BeginOrder(Protocol):
    """Records an order on disk. It returns None if the remedy may act, and else why it may not."""

    def __call__(self, *, see_through: bool = True) -> str | None:
        """With `see_through`, an agent that is told to stop first waits for the result."""


class RemedyHandler(Protocol[P]):
    """Checks and performs one remedy, whose orders have the payload `P`."""

    name: str  # a noun for the log, such as "reset"
    note: str  # the spool note that holds its `OrderRecord`
    kinds: OrderKinds[P]

    async def carry_out(self, taken: TakenOrder[P], begin: BeginOrder) -> Draft | None:
        """Check the order, call `begin` just before acting, act, and return the result event.

        None means that the controller has ended the order meanwhile, and wants no result.
        """

    async def resume(self, taken: TakenOrder[P]) -> Draft | None:
        """Return the result of an order that the last run began. It must not act again."""


class OrderExecutor:
    """Runs the node's remedies, and owns the record of each one's orders."""

    def __init__(self, remedies: Sequence[RemedyHandler[Any]], bus: BusView, spool: Spool) -> None:
        self._bus = bus
        self._spool = spool
        self._records = {remedy: recall_record(remedy, spool) for remedy in remedies}
        self._bus_changed = asyncio.Event()
        self._acting: RemedyHandler[Any] | None = None  # from `begin` in this run, to its result
        self._stopping = False

    def bus_changed(self) -> None:
        self._bus_changed.set()

    async def run(self) -> None:
        for remedy, record in self._records.items():
            if taken := record.calling:
                log.warning("the last run ended during a %s: waiting for its outcome", remedy.name)
                self._answer(remedy, taken, await remedy.resume(taken))
        while True:
            await self._bus_changed.wait()
            self._bus_changed.clear()
            for remedy in self._records:
                while taken := self._next_order(remedy):
                    await self._carry_out(remedy, taken)

    def _next_order(self, remedy: RemedyHandler[P]) -> TakenOrder[P] | None:
        state = None if self._stopping else self._bus.state()
        return self._records[remedy].next_order(remedy.kinds, state) if state else None

    async def _carry_out(self, remedy: RemedyHandler[P], taken: TakenOrder[P]) -> None:
        def begin(*, see_through: bool = True) -> str | None:
            self._records[remedy].calling = taken
            self._save(remedy)
            if not self._spool.sync():
                return "the agent cannot record the order on its disk"
            self._acting = remedy if see_through else None
            return None

        try:
            self._answer(remedy, taken, await remedy.carry_out(taken, begin))
        finally:
            self._acting = None

    def _answer(self, remedy: RemedyHandler[P], taken: TakenOrder[P], result: Draft | None) -> None:
        # A result is not one of `OwnConditions`, which would reopen it when a controller closes it.
        if result:
            self._spool.publish(self._records[remedy].answer(taken, result))
        else:
            self._records[remedy].finish(taken)
        self._save(remedy)

    def _save(self, remedy: RemedyHandler[Any]) -> None:
        self._spool.remember(remedy.note, self._records[remedy].model_dump(mode="json"))

    async def finish(self) -> None:
        """Take no more orders, and wait until the one in progress has been answered.

        A container ends with its agent, and a reset that is cut short can leave the chips down.
        """
        self._stopping = True
        if not self._acting:
            return
        log.warning("stopping once the %s has ended", self._acting.name)
        while self._acting:
            await asyncio.sleep(_POLL_S)
        with contextlib.suppress(TimeoutError):  # the answer then waits for the next run
            async with asyncio.timeout(_LAST_ANSWER_S):
                while not self._spool.own_events_stored:
                    await asyncio.sleep(_POLL_S)


def recall_record(remedy: RemedyHandler[P], spool: Spool) -> OrderRecord[P]:
    """Return a remedy's record as it was last stored."""
    # Pydantic needs the payload's type at run time, where a type checker allows only a constant.
    typed: type[OrderRecord[P]] = OrderRecord[remedy.kinds.order.payload]  # type: ignore[name-defined]
    return typed.model_validate(spool.recall(remedy.note) or {})
