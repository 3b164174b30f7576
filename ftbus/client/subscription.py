"""A subscription: the events that match a filter, in the log's order, across reconnects."""

import contextlib
from collections import OrderedDict, deque
from datetime import datetime
from typing import Any, Literal

from ftbus.arguments import bad_argument, checked_flag, checked_type
from ftbus.client.connection import Connection
from ftbus.client.stream import ClientStream
from ftbus.errors import BusError, EventsMissed
from ftbus.events.event import Event
from ftbus.wire import messages
from ftbus.wire.events import decode
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import Envelope, Gap, Message, OpenSubscription

Start = Literal["now", "first"] | int | datetime

_SAVE_CURSOR_S = 5.0


class Subscription(ClientStream):
    """The events that match a filter. Enter it with `async with`, and read it with `async for`.

    `Bus.subscribe` makes one. It keeps its position in the log, and resumes there after a
    reconnect, so that no event is repeated or silently skipped.
    """

    def __init__(
        self, connection: Connection, filter: str, start: Start, durable: str | None, follow: bool
    ) -> None:
        super().__init__(connection, filter)
        if durable is not None:
            checked_name(durable, "a durable subscriber's name")
        self._start = _start_fields(start)
        self._durable = durable
        self._follow = checked_flag(follow, "follow")
        self._end: int | None = None  # without `follow`, the last seq to read
        self._log: str | None = None
        self._received: int | None = None  # the broker has sent all that matches up to here
        self._inbox: deque[bytes | Gap] = deque()
        self._inbox_bytes = 0
        self._taken = 0  # the reader has been handed all up to here
        self._unacked: OrderedDict[int, str] = OrderedDict()  # seq -> id
        self._ack_due = False

    def _opening_message(self) -> OpenSubscription:
        start = self._start
        if self._received is not None:
            start = {"log": self._log, "after": self._received, "acked": self._acked_through()}
        credit = max(0, self._credit_bytes - self._inbox_bytes)
        return OpenSubscription(
            id=self._id, filter=self._filter, durable=self._durable, credit=credit, **start
        )

    def _receive(self, message: Message | Envelope) -> None:
        if type(message) is messages.EventBatch:
            self._inbox.extend(message.events)
            self._inbox_bytes += sum(map(len, message.events))
            self._received = message.seq
        elif type(message) is Gap:
            self._inbox.append(message)
            self._received = message.seq
        elif type(message) is messages.Subscribed:
            self._on_subscribed(message)

    def _on_subscribed(self, message: messages.Subscribed) -> None:
        self._confirmed = True
        if not self._follow:
            self._end = message.head if self._end is None else min(self._end, message.head)
        if message.seq is None:
            return  # a standby: another copy holds the cursor
        if message.log != self._log:
            # Numbers of the old log mean nothing in the new one, so they must never be acked.
            self._inbox.clear()
            self._unacked.clear()
            self._return_credit(self._inbox_bytes, at_once=True)
            self._inbox_bytes, self._taken = 0, message.seq
        self._log, self._received = message.log, message.seq

    async def __anext__(self) -> Event:
        """Return the next event. Raises EventsMissed once for each gap; iterate again to go on."""
        while not self._inbox:
            if self._end is not None and self._received is not None and self._received >= self._end:
                raise StopAsyncIteration
            await self._next_wakeup()
        item = self._inbox.popleft()
        if not isinstance(item, bytes):
            self._taken = item.seq
            self._ack_soon()
            raise EventsMissed(item.reason)
        event = decode(item)
        if self._end is not None and event.seq > self._end:
            self._inbox.appendleft(item)
            raise StopAsyncIteration
        self._inbox_bytes -= len(item)
        self._return_credit(len(item))
        self._taken = event.seq
        if self._durable is not None:
            self._unacked[event.seq] = event.id
        return event

    async def ack(self, event: Event) -> None:
        """Say that the event has been dealt with, so that a durable subscriber moves past it.

        Events may be acknowledged in any order. The cursor is saved in the background, and
        for certain on leaving the `async with`.
        """
        checked_type(event, Event, "event", "an Event from this subscription")
        if self._unacked.get(event.seq) == event.id:
            del self._unacked[event.seq]
            self._ack_soon()

    def _acked_through(self) -> int:
        """Return the seq up to which the reader has dealt with every event."""
        if self._unacked:
            return next(iter(self._unacked)) - 1
        return self._taken if self._inbox else self._received or 0

    def _ack_soon(self) -> None:
        if self._durable is not None and not self._ack_due:
            self._ack_due = True
            self._connection.loop.call_soon(self._send_ack)

    def _send_ack(self) -> None:
        self._ack_due = False
        if self._id:
            self._connection.send(messages.Ack(self._id, self._acked_through()))

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._durable is not None and self._id:
                self._send_ack()
                with contextlib.suppress(BusError):  # at worst, some events come again
                    await self._connection.request(messages.CancelStream(self._id), _SAVE_CURSOR_S)
        finally:
            self._leave()


class SharedSubscription(Subscription):
    """A subscription that many ranks of a node have alike, so that their agent can share one.

    It lets the broker send only a few events ahead. When a job aborts, every node reports that, and
    a rank that ends at the first report must not have been sent all the others.
    """

    _credit_bytes = 4096

    def _opening_message(self) -> OpenSubscription:
        opening = super()._opening_message()
        opening.shared = self._follow or None
        return opening


def _start_fields(start: Start) -> dict[str, Any]:
    """Return the keyword arguments of `OpenSubscription` that say where to start."""
    if isinstance(start, datetime) and start.tzinfo is not None:
        return {"since": max(0.0, start.timestamp())}
    if type(start) is int and 0 <= start < 2**62:
        return {"after": max(0, start - 1)}
    if isinstance(start, str) and start in ("now", "first"):
        return {"first": start == "first"}
    raise bad_argument("start", '"now", "first", a seq or a time with its zone', start)
