"""Follows JOB_EVACUATE up to its deadline."""

import asyncio
import contextlib
from collections.abc import Callable

from ftbus.errors import BusError
from ftbus.events.catalog.bus import AUTOMATION_PAUSED
from ftbus.events.catalog.scheduling import JOB_EVACUATE
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.workload.rules import EVACUATED, Ending
from ftbus.workload.session import Session

_ASK_S = 5.0


class Evacuation:
    def __init__(
        self, session: Session, begin: Callable[[str], None], end: Callable[[Ending], None]
    ) -> None:
        self.order: str | None = None  # the id of the one in progress
        self.answered = False  # the rank has done its part, and only waits for its peers
        self._session = session
        self._begin = begin
        self._end = end
        session.listeners.append(self._hear)

    def _hear(self, event: Event) -> None:
        evacuation = JOB_EVACUATE.read(event)
        if evacuation is None or event.closes or self.order is not None:
            return
        if self._session.observing:
            self._session.note(f"only observing: asked to evacuate: {evacuation.reason}")
            return
        self.order = event.id
        self._session.spawn(self._enforce(event, evacuation.deadline))
        if evacuation.deadline > self._session.now():
            self._begin(event.id)

    async def _enforce(self, order: Event, deadline: float) -> None:
        await asyncio.sleep(deadline - self._session.now())
        if self.answered or await self._stands(order):
            self._end(Ending(EVACUATED, "no checkpoint by the evacuation's deadline", order.id))
        self.order = None

    async def _stands(self, order: Event) -> bool:
        """A healthy job loses work only for an order that the bus confirms."""
        if not self._session.connected:
            return False
        with contextlib.suppress(TimeoutError, BusError):
            async with (
                asyncio.timeout(_ASK_S),
                self._session.watch(f"job={quote(str(order.job))},id={quote(order.id)}") as orders,
                self._session.watch(f"name={AUTOMATION_PAUSED.name}") as pauses,
            ):
                return bool(orders.open or order.condition is None) and not pauses.open
        return False
