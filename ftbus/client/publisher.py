"""Publishing for one client: events share frames, and are resent across reconnects."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ftbus import limits
from ftbus.client.backlog import BACKLOG_EVENTS, Backlog
from ftbus.client.connection import Connection
from ftbus.client.lease import Lease
from ftbus.client.outbox import Outbox, Parcel
from ftbus.errors import BusError, OutcomeUnknown, rejection
from ftbus.events.catalog.kind import RESERVED_SPACES
from ftbus.events.event import ConditionKey, Draft, Event, Expectation, draft_of, expected_seq
from ftbus.wire import events as wire
from ftbus.wire.frames import Message

log = logging.getLogger(__name__)

_RETRY_FULL_S = 1.0
# A busy loop turn sends this many ahead, so that the broker works while the rest are made.
_EARLY_BATCH = 128


@dataclass(slots=True)
class _Caller:
    receipt: asyncio.Future[Event]
    deadline: float


class Publisher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._ids = wire.EventIds()
        self._outbox = Outbox()
        self._backlog = Backlog()  # of events that nobody waits for
        self._backlog_lock = threading.Lock()
        self._handed: deque[Parcel] = deque()  # on their way into it
        self._woken = False
        self._pump_due = False
        self._alarm: asyncio.TimerHandle | None = None  # one for all deadlines: timers are costly
        self._alarm_at = math.inf
        self._settled = asyncio.Event()
        self._log: str | None = None
        self._opened: dict[ConditionKey, Event] = {}  # to open again on a new log
        connection.parties[self] = None
        connection.by_type["receipts"] = self._on_receipts

    def submit(
        self,
        fields: dict[str, Any],
        expect: Expectation,
        lease: Lease | None,
        timeout: float | None,
    ) -> asyncio.Future[Event]:
        self._connection.check()
        parcel = self._wrap(fields, expect)
        if lease is not None:
            parcel.terms = {**(parcel.terms or {}), "lease": lease.name, "fence": lease.fence}
        deadline = math.inf if timeout is None else self._loop.time() + timeout
        receipt: asyncio.Future[Event] = self._loop.create_future()
        parcel.tag = _Caller(receipt, deadline)
        if self._handed or self._backlog:
            self._take_backlog(BACKLOG_EVENTS)  # they were published first
        self._outbox.add(parcel)
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        if len(self._outbox.waiting) == _EARLY_BATCH:
            self._pump()
        elif not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)
        return receipt

    def submit_unwatched(self, draft: Draft) -> None:
        """Safe from any thread, and from a signal handler."""
        self._connection.check()
        parcel = self._wrap(wire.draft_fields(draft), draft.expect)
        self._handed.append(parcel)
        # Never wait for the lock: this may be a signal handler that has interrupted its holder.
        if self._backlog_lock.acquire(blocking=False):
            try:
                self._shelve_handed()
            finally:
                self._backlog_lock.release()
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._wake)

    def _shelve_handed(self) -> None:
        while self._handed:
            self._backlog.add(self._handed.popleft())

    def _wake(self) -> None:
        self._woken = False
        self._pump()

    @property
    def _unwatched_waiting(self) -> int:
        return len(self._handed) + len(self._backlog)

    def _wrap(self, fields: dict[str, Any], expect: Expectation = None) -> Parcel:
        event, body = wire.from_fields(fields, self._ids.next(), self._connection.name, time.time())
        terms = None if expect is None else {"expect": expected_seq(expect)}
        return Parcel(body, event.severity, terms, None, event)

    def _take_backlog(self, window: int) -> None:
        with self._backlog_lock:
            self._shelve_handed()
            if len(self._outbox) < window and (report := self._backlog.take_loss_report()):
                self._outbox.add(self._wrap(wire.draft_fields(report)))
            while self._backlog and len(self._outbox) < window:
                self._outbox.add(self._backlog.take())

    def _pump(self) -> None:
        self._pump_due = False
        if not self._connection.up:
            return
        if self._unwatched_waiting:
            self._take_backlog(limits.WINDOW_EVENTS)
        self._outbox.number_waiting()
        for message in self._outbox.batches():
            self._connection.send(message)
        self._connection.link.flush()

    def _on_receipts(self, message: Message) -> None:
        if message["producer"] != self._outbox.producer:
            return
        if "code" in message:
            self._on_disk_full(message)
            return
        welcome = self._connection.welcome
        run: Message = {}
        stamps: dict[str, object] = {}
        for parcel, receipt in self._outbox.settle(message):
            if "code" in receipt:
                _fail(parcel, rejection(receipt["code"], receipt["reason"]))
                continue
            event = parcel.event
            assert event is not None
            if event.condition is not None:
                self._note_condition(event, fenced="lease" in (parcel.terms or ()))
            if parcel.tag is not None and not parcel.tag.receipt.done():
                if receipt is not run:
                    run = receipt
                    stamps = {"stored": wire.moment(run["stored"]), "owner": run["owner"]}
                    stamps |= {"user": welcome["user"], "role": welcome["role"]}
                    if welcome.get("node"):
                        stamps["node"] = welcome["node"]
                stamps["seq"] = run["seq"] + parcel.number - run["n"]
                wire.stamp(event, stamps)
                parcel.tag.receipt.set_result(event)
        if self._outbox.waiting or self._unwatched_waiting:
            self._pump()
        elif not self._outbox:
            self._settled.set()

    def _note_condition(self, event: Event, *, fenced: bool) -> None:
        """Those in ftbus's own spaces, or under a lease, are for a controller to reconcile."""
        assert event.key is not None
        self._opened.pop(event.key, None)
        if not (event.closes or fenced or event.key.space in RESERVED_SPACES):
            self._opened[event.key] = event
            if len(self._opened) > limits.CONDITIONS_PER_USER:
                del self._opened[next(iter(self._opened))]

    def _reopen_conditions(self) -> None:
        """After a restore or a wipe. One that is about to change again is left to that event."""
        pending = (*self._outbox.flying, *self._outbox.waiting)
        changing = {parcel.event.key for parcel in pending if parcel.event}
        for key, event in self._opened.items():
            if key not in changing:
                self._outbox.add(self._wrap(wire.draft_fields(draft_of(event))))

    def _on_disk_full(self, message: Message) -> None:
        """Tell those who wait, and keep the rest for later, all under a new producer."""
        old, self._outbox = self._outbox, Outbox()
        for parcel in (*old.flying, *old.waiting):
            if parcel.sends > 1:
                # An earlier connection may have carried it, so it cannot take a new number.
                _fail(
                    parcel, OutcomeUnknown(f"an event was sent twice, and then {message['reason']}")
                )
            elif parcel.tag is None:
                parcel.sends = 0
                self._outbox.add(parcel)
            else:
                _fail(parcel, rejection(message["code"], message["reason"]))
        self._loop.call_later(_RETRY_FULL_S, self._pump)

    def _set_alarm(self, deadline: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = deadline
        self._alarm = self._loop.call_at(deadline, self._expire) if deadline < math.inf else None

    def _expire(self) -> None:
        now, earliest = max(self._loop.time(), self._alarm_at), math.inf
        for parcel in (*self._outbox.flying, *self._outbox.waiting):
            if parcel.tag is None:
                continue
            if parcel.tag.deadline <= now or parcel.tag.receipt.done():
                self._give_up(parcel, self._connection.link.unreachable())
            else:
                earliest = min(earliest, parcel.tag.deadline)
        self._set_alarm(max(earliest, now + 0.01))

    def _give_up(self, parcel: Parcel, unsent: BusError) -> None:
        if self._outbox.withdraw(parcel):
            _fail(parcel, unsent)
        else:
            _fail(parcel, OutcomeUnknown(f"{self._connection.link.url} sent no receipt in time"))

    def bus_back(self) -> None:
        # A caller that was cancelled while the bus was away no longer wants its event sent.
        for parcel in [
            each for each in self._outbox.waiting if each.tag and each.tag.receipt.done()
        ]:
            self._outbox.withdraw(parcel)
        if self._log != (log_id := self._connection.welcome["log"]):
            self._log = log_id
            self._reopen_conditions()
        self._outbox.rewind()
        self._pump()

    def bus_away(self) -> None:
        if failure := self._connection.failure:
            for parcel in (*self._outbox.flying, *self._outbox.waiting):
                if parcel.tag is not None:
                    self._give_up(parcel, failure)
            self._set_alarm(math.inf)
            self._settled.set()

    async def drain(self, timeout: float) -> None:
        """Before closing, give the events that nobody waits for their chance."""

        def unwatched() -> int:
            parcels = (*self._outbox.flying, *self._outbox.waiting)
            return self._unwatched_waiting + sum(parcel.tag is None for parcel in parcels)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while unwatched() and not self._connection.failure:
                    self._settled.clear()
                    await self._settled.wait()
        if left := unwatched():
            log.warning("closing with %d events that the bus has not acknowledged", left)


def _fail(parcel: Parcel, error: BusError) -> None:
    if parcel.tag is None:
        log.warning("an event was not published: %s", error)
    elif not parcel.tag.receipt.done():
        parcel.tag.receipt.set_exception(error)
