"""Carries the pages on the bus to one destination, in order and at least once."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from ftbus import (
    Bus,
    BusError,
    ConditionKey,
    Event,
    EventsMissed,
    Subscription,
    Watch,
    catalog,
    quote,
)
from ftbus.backoff import Backoff
from ftbus_agents.fleet.reading import history
from ftbus_agents.gateways.notify.destination import DeliveryFailed, Destination, NoticeRefused
from ftbus_agents.gateways.notify.notice import Notice

log = logging.getLogger(__name__)

OPERATOR_NEEDED = catalog.bus.OPERATOR_NEEDED
PAGES = f"space={OPERATOR_NEEDED.space},name={OPERATOR_NEEDED.name}"
_SPACE = f"space={OPERATOR_NEEDED.space}"  # an operator may close a page under any event's name

_FIRST_RETRY_S = 0.5
_LONGEST_RETRY_S = 30.0
_REMIND_S = 30.0
_CLOCK_ERROR_S = 1.0
_MOST_WAITING = 10_000  # the rest wait on the bus


class Dispatcher:
    """Feeds one destination from a durable subscription, which is all the state that it needs.

    An event is acknowledged only once it is delivered. In memory are the notices that wait, the
    open pages, so that an end can say what has ended, and the counts for the metrics.
    """

    def __init__(self, destination: Destination, bus: Bus, open_pages: Watch) -> None:
        self.destination = destination
        self.delivered = self.refused = 0
        self.failure: str | None = None  # why the last try failed, if it did
        self.waiting: list[Notice] = []
        self._bus, self._open_pages = bus, open_pages
        self._pages: dict[ConditionKey | None, Event] = {}
        self._backoff = Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S)
        self._remind_at = 0.0

    async def run(self) -> None:
        """Run until cancelled. `open_pages` must have its first snapshot."""
        durable = f"notify/{self.destination.name}"
        start = datetime.fromtimestamp(self._bus.now() - _CLOCK_ERROR_S, UTC)
        self._pages = dict(self._open_pages.open.items())
        # A new destination first gets the pages that are open already. Its subscription begins
        # only afterwards, so that a restart in between sends them again.
        if durable not in await self._durable_names():
            self.waiting = [each for each in self._open_notices() if each.event.stored < start]
            while self.waiting:
                await self._deliver()
                await asyncio.sleep(self._backoff.due - time.monotonic())
        async with self._bus.subscribe(_SPACE, start=start, durable=durable) as events:
            log.info("%s: sending pages", self.destination.name)
            while True:
                await self._step(events)

    async def _durable_names(self) -> list[str]:
        while True:
            with contextlib.suppress(BusError):
                return await self._bus.durable_names()
            await asyncio.sleep(_FIRST_RETRY_S)

    async def _step(self, events: Subscription) -> None:
        """Wait for news or for the next retry, and then send what is due."""
        if not self.waiting:
            await self._read(events, self._remind_at - time.monotonic(), most=1)
        if self.waiting:
            wait_s = max(self.destination.gather_s(), self._backoff.due - time.monotonic())
            await self._read(events, wait_s, most=_MOST_WAITING - len(self.waiting))
            await asyncio.sleep(self._backoff.due - time.monotonic())
            for notice in await self._deliver():
                await events.ack(notice.event)
        if time.monotonic() >= self._remind_at:
            has_heard = await self._try(lambda: self.destination.remind(self._open_notices()))
            self._remind_at = time.monotonic() + _REMIND_S if has_heard else self._backoff.due

    async def _read(self, events: Subscription, seconds: float, most: int) -> None:
        """Add to the waiting notices, until that time has passed or that many events have come."""
        arrived: list[Event] = []
        missed = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                try:
                    while len(arrived) < most:
                        arrived.append(await anext(events))
                except EventsMissed as gap:
                    missed = gap
        for event in arrived:
            if notice := await self._notice_of(event):
                self.waiting.append(notice)
            else:
                await events.ack(event)
        if missed:
            log.warning("%s: %s; sending the open pages again", self.destination.name, missed)
            await self._start_over()

    async def _start_over(self) -> None:
        """After a gap in the log, end the pages that have gone, and repeat those that are open."""
        while not self._open_pages.current:
            await asyncio.sleep(_FIRST_RETRY_S)
        still_open = self._open_pages.open
        ending = {"closes": True, "payload": {"reason": "it is no longer open on the bus"}}
        gone = (page for key, page in self._pages.items() if key not in still_open)
        self.waiting += [Notice(page.model_copy(update=ending), page) for page in gone]
        self.waiting += self._open_notices()
        self._pages = dict(still_open.items())

    def _open_notices(self) -> list[Notice]:
        pages = sorted(self._open_pages.open.values(), key=lambda page: page.seq)
        return [Notice(page, page) for page in pages]

    async def _notice_of(self, event: Event) -> Notice | None:
        known = self._pages.get(event.key)
        known = known if known and known.seq < event.seq else None
        if event.closes:
            self._pages.pop(event.key, None)
            if known is None and catalog.bus.CLIENT_BACK.matches(event):
                return None  # spares a search for each of thousands of agents that return
            page = known or await self._find_page(event)
            is_page = page or catalog.bus.INCIDENT_CLOSED.matches(event)
            return Notice(event, page) if is_page else None
        if not OPERATOR_NEEDED.matches(event):
            return None
        if event.key:
            self._pages[event.key] = event
        return None if known and known.payload == event.payload else Notice(event, event)

    async def _find_page(self, end: Event) -> Event | None:
        """Search the log for a page that opened before this process began."""
        pages = await history(self._bus, PAGES + (f",node={quote(end.node)}" if end.node else ""))
        return next((p for p in reversed(pages) if p.key == end.key and p.seq < end.seq), None)

    async def _deliver(self) -> list[Notice]:
        """Try once to send some of the waiting notices, and return those that wait no longer."""
        done: list[Notice] = []

        async def send() -> None:
            try:
                count = await self.destination.send(self.waiting)
                self.delivered += count
            except NoticeRefused as refusal:  # trying again would hold up every later page
                log.error("%s: %s for %s", self.destination.name, refusal, self.waiting[0].key)
                count, self.refused = 1, self.refused + 1
            done[:], self.waiting = self.waiting[:count], self.waiting[count:]

        await self._try(send)
        return done

    async def _try(self, call: Callable[[], Awaitable[None]]) -> bool:
        """Make the call, and return whether it worked. A failure that repeats is logged once."""
        name, began = self.destination.name, time.monotonic()
        try:
            await call()
        except DeliveryFailed as failure:
            if str(failure) != self.failure:
                log.warning("%s: %s; trying again", name, failure)
            self.failure = str(failure)
            self._backoff.failed(time.monotonic(), began)
            return False
        if self.failure and not self.waiting:
            log.info("%s: it has caught up", name)
            self.failure = None
        return True
