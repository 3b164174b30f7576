"""Publishes a client's events: it batches them, resends them, and hands out their receipts."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ftbus import limits
from ftbus.arguments import bad_argument, checked_timeout
from ftbus.client.backlog import BACKLOG_EVENTS, Backlog
from ftbus.client.connection import Connection
from ftbus.client.lease import Lease
from ftbus.client.outbox import Outbox, PendingEvent
from ftbus.errors import BatchFailed, BusError, InvalidInput, OutcomeUnknown, Unreachable, rejection
from ftbus.events.catalog.kind import RESERVED_SPACES
from ftbus.events.event import ConditionKey, Draft, Event, Expectation, expected_seq
from ftbus.events.models import deferred
from ftbus.events.raw import RawEvent
from ftbus.wire import events as wire
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import NUMBER_LIMIT, EventTerms, Receipt, Receipts, Welcome

log = logging.getLogger(__name__)

_RETRY_FULL_S = 1.0
# A busy loop turn sends this many ahead, so that the broker works while the rest are made.
_EARLY_BATCH = 128
# A long batch lets the loop run after this many, so that its receipts make room in the window.
_EVENTS_PER_TURN = limits.WINDOW_EVENTS // 2


class _Outgoing(PendingEvent, eq=False, gc=False):
    """A publisher's event. Once it has its receipt, it is the source of the caller's `Event`."""

    conditional: RawEvent | None = None  # the event, decoded, if it names a condition
    receipt: Receipt | None = None
    welcome: Welcome | None = None  # of the session that brought the receipt

    def as_fields(self) -> dict[str, Any]:
        """Rebuild the event as it was stored, so that the broker need not send it back."""
        event, receipt, welcome = wire.read(self.body), self.receipt, self.welcome
        assert receipt is not None and welcome is not None
        event.seq, event.stored = receipt.seq + self.number - receipt.n, receipt.stored
        event.user, event.role, event.owner = welcome.user, welcome.role, receipt.owner or None
        event.node = welcome.node or event.node
        return event.as_fields()


class _ReceiptWaiter(Struct, gc=False):
    """The caller of `publish` that waits for an event's receipt, and until when."""

    outcome: asyncio.Future[Any]
    deadline: float

    def stored(self, pending: _Outgoing) -> None:
        pending.tag = None  # or the result would refer to its own future, unseen by the collector
        self.outcome.set_result(deferred(Event, pending))

    def failed(self, pending: _Outgoing, error: BusError) -> None:
        self.outcome.set_exception(error)


class _BatchWaiter(_ReceiptWaiter, gc=False):
    """The caller of `send_batch`, who waits until each event of the batch has an outcome."""

    errors: dict[_Outgoing, BusError]  # of the whole batch
    unanswered: int = 0

    def stored(self, pending: _Outgoing) -> None:
        self.unanswered -= 1
        if not self.unanswered:
            self.outcome.set_result(None)

    def failed(self, pending: _Outgoing, error: BusError) -> None:
        self.errors[pending] = error
        self.stored(pending)


class Publisher:
    """Holds a client's events until the broker has answered each.

    An event of `submit` or `submit_batch` goes straight into the outbox, with a `_ReceiptWaiter` as
    its tag. One of `submit_nowait` has no tag, and waits in the bounded backlog until the outbox
    has room.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._ids = wire.event_ids()
        self._outbox: Outbox[_Outgoing] = Outbox()
        self._backlog: Backlog[_Outgoing] = Backlog()  # of events that nobody waits for
        self._backlog_lock = threading.Lock()
        self._incoming: deque[_Outgoing] = deque()  # on their way into it
        self._woken = False  # the loop has been asked, maybe from another thread, to send
        self._send_due = False
        self._timer: asyncio.TimerHandle | None = None  # one for all deadlines: timers are costly
        self._timer_at = math.inf
        self._drained = asyncio.Event()
        self._log: str | None = None  # the id of the log that the last session had
        self._opened = OrderedDict[ConditionKey, bytes]()  # to open again on a new log
        connection.listeners[self] = None
        connection.by_type[Receipts] = self._on_receipts

    def submit(
        self, draft: Draft, lease: Lease | None, timeout: float | None
    ) -> asyncio.Future[Event]:
        """Check and queue an event. The future gives it as stored, or says why it was not."""
        pending = self._prepare_plain(vars(draft), lease) or self._prepare(draft, lease)
        return self._queue_one(pending, timeout)

    def submit_fields(
        self, fields: dict[str, Any], lease: Lease | None, timeout: float | None
    ) -> asyncio.Future[Event]:
        """`submit` for the fields of a draft, since most events need no `Draft` to be made."""
        pending = self._prepare_plain(fields, lease) or self._prepare(Draft(**fields), lease)
        return self._queue_one(pending, timeout)

    def _prepare_plain(self, fields: dict[str, Any], lease: Lease | None) -> _Outgoing | None:
        if lease is not None or fields.get("condition") is not None:
            return None
        body = wire.plain_body(fields, next(self._ids), self._connection.name, time.time())
        return _Outgoing(body) if body else None

    def _prepare(self, draft: Draft, lease: Lease | None = None) -> _Outgoing:
        event, body = wire.from_caller(draft, next(self._ids), self._connection.name, time.time())
        pending = _Outgoing(body, event.severity)
        if event.condition is not None:
            pending.conditional = event
        if draft.expect is not None or lease is not None:
            pending.terms = _terms(body, draft.expect, lease)
        return pending

    def _queue_one(self, pending: _Outgoing, timeout: float | None) -> asyncio.Future[Event]:
        self._connection.check()
        outcome: asyncio.Future[Event] = self._loop.create_future()
        deadline = self._deadline(timeout)
        pending.tag = _ReceiptWaiter(outcome, deadline)
        self._prepare_to_send(deadline)
        waiting = self._outbox.waiting
        waiting[pending] = None
        if len(waiting) == _EARLY_BATCH:
            self._send()
        return outcome

    async def submit_batch(
        self, drafts: Sequence[Draft], lease: Lease | None, timeout: float | None
    ) -> list[Event]:
        """Publish the drafts in order, and return them as stored, or raise BatchFailed."""
        self._connection.check()
        if lease is not None:
            _check_lease(lease)
        deadline = self._deadline(timeout)
        queued: list[_Outgoing] = []
        errors: dict[_Outgoing, BusError] = {}
        waiters: list[_BatchWaiter] = []
        try:
            for start in range(0, len(drafts), _EVENTS_PER_TURN):
                if start and (stop := await self._pause_batch(deadline)):
                    queued += [_never_sent(stop, errors)] * (len(drafts) - start)
                    break
                part = drafts[start : start + _EVENTS_PER_TURN]
                waiters.append(_BatchWaiter(self._loop.create_future(), deadline, errors))
                queued += self._queue_part(part, lease, waiters[-1])
            self._send()
            events = [deferred(Event, each) for each in queued]  # while the broker works
            for waiter in waiters:
                if waiter.unanswered:
                    await waiter.outcome
            if errors:
                raise _batch_failure([*map(errors.get, queued, events)])
            return events
        finally:
            for waiter in waiters:
                waiter.outcome.cancel()
            errors.clear()  # their tracebacks lead back here, in a cycle that gc cannot see

    async def _pause_batch(self, deadline: float) -> BusError | None:
        """Let the loop run, so that receipts come in. Return any reason to stop the batch."""
        await asyncio.sleep(0)
        if self._loop.time() >= deadline:
            return self._unsent_in_time()
        return self._connection.failure

    def _queue_part(
        self, drafts: Sequence[Draft], lease: Lease | None, waiter: _BatchWaiter
    ) -> list[_Outgoing]:
        """Check and queue a part of a batch, and return each of its events, even a bad one."""
        self._prepare_to_send(waiter.deadline)
        waiting = self._outbox.waiting
        queued: list[_Outgoing] = []
        for draft in drafts:
            try:
                pending = self._prepare_plain(vars(draft), lease) or self._prepare(draft, lease)
            except InvalidInput as error:
                queued.append(_never_sent(error, waiter.errors))
                continue
            pending.tag = waiter
            waiter.unanswered += 1
            queued.append(pending)
            waiting[pending] = None
            if len(waiting) == _EARLY_BATCH:
                self._send()
        return queued

    def _deadline(self, timeout: float | None) -> float:
        timeout = checked_timeout(timeout)
        return math.inf if timeout is None else self._loop.time() + timeout

    def _prepare_to_send(self, deadline: float) -> None:
        """Arrange to send at the end of this loop turn, and to give up at the deadline."""
        if deadline < self._timer_at:
            self._set_timer(deadline)
        if not self._send_due:
            self._send_due = True
            self._loop.call_soon(self._send_when_due)
        if self._incoming or self._backlog.queued:
            self._take_backlog(BACKLOG_EVENTS)  # they were published first

    def _send_when_due(self) -> None:
        self._send_due = False
        self._send()

    def submit_nowait(self, draft: Draft) -> None:
        """Queue an event that nobody waits for. It is safe in any thread or signal handler."""
        self._connection.check()
        pending = self._prepare(draft)
        self._incoming.append(pending)
        # Never wait for the lock: this may be a signal handler that has interrupted its holder.
        if self._backlog_lock.acquire(blocking=False):
            try:
                self._queue_incoming()
            finally:
                self._backlog_lock.release()
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._wake)

    def _queue_incoming(self) -> None:
        while self._incoming:
            self._backlog.add(self._incoming.popleft())

    def _wake(self) -> None:
        self._woken = False
        self._send()

    @property
    def _backlog_size(self) -> int:
        return len(self._incoming) + len(self._backlog)

    def _take_backlog(self, window: int) -> None:
        """Move events from the backlog to the outbox, until that holds `window` of them."""
        with self._backlog_lock:
            self._queue_incoming()
            if len(self._outbox) < window and (report := self._backlog.take_loss_report()):
                self._outbox.add(self._prepare(report))
            while self._backlog and len(self._outbox) < window:
                self._outbox.add(self._backlog.take())

    def _send(self) -> None:
        if not self._connection.up:
            return
        if self._backlog_size:
            self._take_backlog(limits.WINDOW_EVENTS)
        self._outbox.number_waiting()
        self._connection.link.flush(self._outbox.batches())

    def _on_receipts(self, message: Receipts) -> None:
        if message.producer != self._outbox.producer:
            return
        if message.code:
            self._on_disk_full(message.code, message.reason)
            return
        for receipt, answered in self._outbox.settle(message):
            if receipt.code:  # a refusal is always of one event
                _fail(answered[0], rejection(receipt.code, receipt.reason))
            else:
                self._confirm(answered, receipt)
        if self._outbox.waiting or self._backlog_size:
            self._send()
        elif not self._outbox:
            self._drained.set()

    def _confirm(self, answered: list[_Outgoing], receipt: Receipt) -> None:
        welcome = self._connection.welcome
        for pending in answered:
            if pending.conditional is not None:
                self._note_condition(pending.conditional, pending)
            if (waiter := pending.tag) is not None and not waiter.outcome.done():
                pending.receipt, pending.welcome = receipt, welcome
                waiter.stored(pending)

    def _note_condition(self, event: RawEvent, pending: _Outgoing) -> None:
        """Remember which conditions this client holds open, for `_reopen_conditions`.

        Those in ftbus's own spaces or under a lease are left out: a controller reconciles them.
        """
        key, fenced = event.key, pending.terms and pending.terms.lease is not None
        assert key is not None
        self._opened.pop(key, None)
        if not (event.closes or fenced or key.space in RESERVED_SPACES):
            self._opened[key] = pending.body
            if len(self._opened) > limits.CONDITIONS_PER_USER:
                self._opened.popitem(last=False)

    def _reopen_conditions(self) -> None:
        """Publish this client's open conditions again, since a restore or a wipe lost them.

        A condition that a queued event is about to change is left to that event.
        """
        changing = {each.conditional.key for each in self._outbox if each.conditional}
        for key, body in self._opened.items():
            if key not in changing:
                event = wire.read(body)
                event.id = next(self._ids)
                # Unchecked: should the longer id make it too large, the broker refuses it alone.
                self._outbox.add(_Outgoing(wire.write(event), conditional=event))

    def _on_disk_full(self, code: str, reason: str) -> None:
        """Fail the events that have a waiting caller, and retry the rest as a new producer."""
        old, self._outbox = self._outbox, Outbox()
        for pending in old:
            if pending.sends > 1:
                # An earlier connection may have carried it, so it cannot take a new number.
                _fail(pending, OutcomeUnknown(f"an event was sent twice, and then {reason}"))
            elif pending.tag is None:
                pending.sends = 0
                self._outbox.add(pending)
            else:
                _fail(pending, rejection(code, reason))
        self._loop.call_later(_RETRY_FULL_S, self._send)

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = deadline
        self._timer = self._loop.call_at(deadline, self._expire) if deadline < math.inf else None

    def _expire(self) -> None:
        """Fail the events whose deadline has passed, and set the timer for the next."""
        now, earliest = max(self._loop.time(), self._timer_at), math.inf
        unsent = self._unsent_in_time()
        for pending in self._outbox:
            if pending.tag is None:
                continue
            if pending.tag.deadline <= now or pending.tag.outcome.done():
                self._give_up(pending, unsent)
            else:
                earliest = min(earliest, pending.tag.deadline)
        self._set_timer(max(earliest, now + 0.01))

    def _unsent_in_time(self) -> Unreachable:
        if self._connection.up:
            return Unreachable(f"{self._connection.link.url} was too slow, and this was not sent")
        return self._connection.link.unreachable()

    def _give_up(self, pending: _Outgoing, unsent: BusError) -> None:
        """Fail an event: with `unsent` if it never left, and otherwise as OutcomeUnknown."""
        if self._outbox.withdraw(pending):
            _fail(pending, unsent)
        else:
            _fail(pending, OutcomeUnknown(f"{self._connection.link.url} sent no receipt in time"))

    def session_started(self) -> None:
        # A caller that was cancelled while the bus was away no longer wants its event sent.
        for pending in self._outbox:
            if pending.tag and pending.tag.outcome.done():
                self._outbox.withdraw(pending)
        if (welcome := self._connection.welcome) and welcome.log != self._log:
            self._log = welcome.log
            self._reopen_conditions()
        self._outbox.rewind()
        self._send()

    def session_ended(self) -> None:
        if failure := self._connection.failure:
            for pending in self._outbox:
                if pending.tag is not None:
                    self._give_up(pending, failure)
            self._set_timer(math.inf)
            self._drained.set()

    async def drain(self, timeout: float) -> None:
        """Wait a while for the receipts of the events that no caller waits for, before closing."""

        def unconfirmed() -> int:
            return self._backlog_size + sum(pending.tag is None for pending in self._outbox)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while unconfirmed() and not self._connection.failure:
                    self._drained.clear()
                    await self._drained.wait()
        if left := unconfirmed():
            log.warning("closing with %d events that the bus has not acknowledged", left)


def _never_sent(error: BusError, errors: dict[_Outgoing, BusError]) -> _Outgoing:
    """Return a stand-in for an event of a batch that failed before it was queued."""
    errors[stand_in := _Outgoing(b"")] = error
    return stand_in


def _terms(body: bytes, expect: Expectation, lease: Lease | None) -> EventTerms:
    """Check the terms here, since the broker ends a session that sends malformed ones."""
    seq = expected_seq(expect)
    if not (seq is None or _is_number(seq)):
        raise bad_argument("expect", "an event from the bus", expect)
    if lease is None:
        return EventTerms(body, seq)
    _check_lease(lease)
    return EventTerms(body, seq, lease.name, lease.fence)


def _check_lease(lease: object) -> None:
    if not (isinstance(lease, Lease) and _is_number(lease.fence)):
        raise bad_argument("lease", "what `async with bus.lease(...)` gives", lease)
    checked_name(lease.name, "a lease's name")


def _is_number(value: object) -> bool:
    return type(value) is int and 0 <= value < NUMBER_LIMIT


def _fail(pending: _Outgoing, error: BusError) -> None:
    if pending.tag is None:
        log.warning("an event was not published: %s", error)
    elif not pending.tag.outcome.done():
        pending.tag.failed(pending, error)


def _batch_failure(outcomes: list[Event | BusError]) -> BatchFailed:
    failed = [index for index, each in enumerate(outcomes) if isinstance(each, BusError)]
    first = f"drafts[{failed[0]}]: {outcomes[failed[0]]}"
    return BatchFailed(f"{len(failed):,} of {len(outcomes):,} events failed; {first}", outcomes)
