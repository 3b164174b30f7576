"""What subscriptions and watches share: opening, resuming, flow control and closing."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

from ftbus import limits
from ftbus.arguments import show
from ftbus.client.connection import Connection
from ftbus.errors import BusError, InvalidInput
from ftbus.events.filters import parse_filter
from ftbus.wire.messages import CancelStream, Credit, Envelope, ErrorReply, Message


class ClientStream(ABC):
    """A stream that is opened again in each new session, for as long as it is entered.

    A subclass says how to open it, and stores what arrives. Its reader waits until that is there.
    """

    _credit_bytes = limits.CREDIT_BYTES  # how far ahead of the reader the broker may send

    def __init__(self, connection: Connection, filter: str) -> None:
        if not isinstance(filter, str):
            raise InvalidInput(f"a filter is text, such as 'severity>=error', not {show(filter)}")
        parse_filter(filter)
        self._connection = connection
        self._filter = filter
        self._id = 0  # new with each session, so that nothing of an old one is mistaken for it
        self._entered = False
        self._confirmed = False
        self._error: BusError | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._owed_bytes = 0  # taken by the reader, and not yet returned as credit
        self._callbacks = _SessionCallbacks(self._resume, self._suspend)

    @abstractmethod
    def _opening_message(self) -> Message:
        """Return the message that opens the stream under `_id`, from where it has got to."""

    @abstractmethod
    def _receive(self, message: Message | Envelope) -> None:
        """Store what a message brings, and set `_confirmed` once the stream is usable."""

    async def __aenter__(self) -> Self:
        if self._entered:
            raise BusError("a subscription or watch can be entered only once")
        self._connection.check()
        self._entered = True
        self._connection.listeners[self._callbacks] = None
        if self._connection.up:
            self._resume()
        try:
            await self._until(lambda: self._confirmed)
        except BaseException:
            self._leave()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._leave()

    def __aiter__(self) -> Self:
        return self

    def _leave(self) -> None:
        if self._id:
            self._connection.send(CancelStream(self._id))
        self._connection.listeners.pop(self._callbacks, None)
        self._error = self._error or BusError("this subscription or watch is closed")
        self._suspend()

    def _resume(self) -> None:
        self._id, self._owed_bytes = next(self._connection.ids), 0
        self._connection.by_id[self._id] = self._on_message
        self._connection.send(self._opening_message())

    def _suspend(self) -> None:
        self._connection.by_id.pop(self._id, None)
        self._id = 0
        self._wake()

    def _on_message(self, message: Message | Envelope) -> None:
        if type(message) is ErrorReply:
            self._error = message.error()
        else:
            self._receive(message)
        self._wake()

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    def _return_credit(self, size: int, *, at_once: bool = False) -> None:
        """Give the broker credit for what the reader has taken."""
        self._owed_bytes += size
        if self._id and self._owed_bytes >= (1 if at_once else self._credit_bytes // 4):
            self._connection.send(Credit(self._id, self._owed_bytes))
            self._owed_bytes = 0

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            await self._next_wakeup()

    def _next_wakeup(self) -> asyncio.Future[None]:
        """Return a future that is done at the next message, or when a session starts or ends."""
        if not self._entered:
            raise BusError("enter a subscription or watch with `async with` before reading it")
        self._connection.check()
        if self._error is not None:
            raise self._error
        if self._waiters:  # a reader that keeps timing out must not pile them up
            self._waiters = [each for each in self._waiters if not each.done()]
        self._waiters.append(waiter := self._connection.loop.create_future())
        return waiter


class _SessionCallbacks(NamedTuple):
    """A `SessionListener` for a stream, so that the public classes need no such methods."""

    session_started: Callable[[], None]
    session_ended: Callable[[], None]
