"""Keeps a client connected to a broker or a node socket, and notices when the peer is dead."""

import asyncio
import contextlib
import logging
import math
import os
import random
import time
from collections.abc import Callable, Sequence

from ftbus.backoff import Backoff
from ftbus.errors import BusError, InvalidInput, NotPermitted, Unreachable
from ftbus.wire import messages, plain
from ftbus.wire.addresses import socket_path
from ftbus.wire.credentials import Credentials
from ftbus.wire.frames import pack_frames, unpack_frame
from ftbus.wire.messages import Envelope, Message
from ftbus.wire.transport import TOO_MANY, CloseReason, Transport

log = logging.getLogger(__name__)

_HANDSHAKE_S = 10.0
_FIRST_HANDSHAKE_S = 1.0  # where there is another broker to try; it doubles while none answers
_CHECKS = 4  # how often a cluster's broker that owes an answer is checked within its failover time
_FIRST_RETRY_S = 0.02
_LONGEST_RETRY_S = 1.0
# Pings are aligned to multiples of this, so that a broker wakes once for many of them.
_PING_GRID_S = 0.01
_NOT_LISTENING = "nothing is listening"
# Not the global generator: a client's thread must not shift the numbers that a program draws.
_jitter = random.SystemRandom()


class Link:
    """Owns the one open transport, and the messages that are queued for it.

    It tries its addresses in turn for ever. On each connection it says hello, and then pings at
    the interval that the peer asks for. It resends nothing: after `on_end`, its owner must.
    """

    def __init__(
        self,
        urls: Sequence[str],
        credentials: Credentials | None,
        hello: Message,
        on_message: Callable[[Message | Envelope], None],
        on_end: Callable[[], None],
    ) -> None:
        self.url = urls[0]
        self.failures = dict.fromkeys(urls, "no answer")  # why each address is not connected
        self._urls = urls
        self._credentials = credentials
        self._hello = hello
        self._on_message, self._on_end = on_message, on_end
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._transport: Transport | None = None
        self._linger = False
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._queue: list[Message | Envelope] = []
        self._ping_s = 0.0  # 0 until the peer has answered the hello
        self._frames_heard = 0
        self._timer: asyncio.TimerHandle | None = None
        self._handshake_s = _FIRST_HANDSHAKE_S
        self._failover: _FailoverTimer | None = None

    async def run(self) -> None:
        """Connect again and again, until cancelled or until a broker raises Rejected."""
        backoff, logged = Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S), False
        while True:
            for url in self._urls:
                self.url, began = url, time.monotonic()
                self.failures[url] = await self._run_connection()
                if self._ping_s:
                    log.info("lost %s: %s", url, self.failures[url])
                    logged, self._handshake_s = False, _FIRST_HANDSHAKE_S
                    if time.monotonic() - began > _LONGEST_RETRY_S:
                        backoff.clear()
            # The time is held still, or a slow failure would pass for a time without failures.
            if (wait_s := backoff.failed(now=0)) == _LONGEST_RETRY_S and not logged:
                logged = True
                log.info("%s; still trying", self.unreachable())
            # Without jitter, a restarted broker would get all its handshakes at once.
            await asyncio.sleep(wait_s * _jitter.uniform(0.5, 1.5))
            if not self._ping_s:
                self._handshake_s = min(self._handshake_s * 2, _HANDSHAKE_S)

    def unreachable(self) -> Unreachable:
        tried = "; ".join(f"{url} ({why})" for url, why in self.failures.items())
        return Unreachable(f"no broker answers at {tried}")

    async def _run_connection(self) -> str:
        """Connect to `url`, and return the reason once that has failed or ended."""
        self._ping_s = 0.0
        path = socket_path(self.url)
        if path and not path.name.startswith("@") and not os.access(path, os.W_OK):
            hidden = os.path.lexists(path.parent) and not os.access(path.parent, os.X_OK)
            return "permission denied" if hidden or os.path.lexists(path) else "no such socket"
        self._ended = self._loop.create_future()
        timeout_s = _HANDSHAKE_S if path or len(self._urls) == 1 else self._handshake_s
        # A crowd queues at a broker in order. With equal patience, each would give up just as its
        # turn came, and the broker would spend itself on handshakes that nobody finishes.
        timeout_s *= _jitter.uniform(1, 1.5)
        try:
            async with asyncio.timeout(timeout_s):
                transport = self._transport = await self._connect()
        except TimeoutError:
            return "its name was not resolved in time"
        except ConnectionRefusedError:
            return _NOT_LISTENING
        except OSError as error:
            return str(error.strerror).lower()
        try:
            self.send(self._hello)
            self._set_timer(timeout_s, self._check_alive, self._frames_heard)
            return await self._ended
        finally:
            if os.getpid() == self._pid:
                self._transport = None
                self._queue = []
                if self._timer:
                    self._timer.cancel()
                if self._failover:
                    self._failover.close()
                    self._failover = None
                transport.close(self._linger)
                self._on_end()

    async def _connect(self) -> Transport:
        if self._credentials and not socket_path(self.url):
            from ftbus.wire.curve import CurveTransport  # most clients never need to load libzmq

            return CurveTransport(self.url, self._credentials, self._read, self._on_close)
        return plain.PlainTransport(await plain.resolve(self.url), self._read, self._on_close)

    def _on_close(self, how: CloseReason) -> None:
        if how is CloseReason.KEY_REFUSED and self._credentials:
            name = self._credentials.name
            self.end(NotPermitted(f"{self.url} does not know the key {name!r}, or it was revoked"))
        elif how is CloseReason.NOT_LISTENING:
            self.end(_NOT_LISTENING)
        elif how is CloseReason.NO_ROOM:
            self.end(f"it has {TOO_MANY}")
        elif self._ping_s or socket_path(self.url):
            self.end("the connection closed")
        else:
            cause = "over TCP a broker needs credentials (--credentials FILE)"
            if self._credentials:
                cause = "the credentials are for another bus, or it is --insecure"
            self.end(f"the handshake failed: {cause}")

    def end(self, why: str | BusError) -> None:
        """End this connection. After a reason the link tries again, and after an error it stops."""
        if self._ended.done():
            return
        if isinstance(why, BusError):
            self._ended.set_exception(why)
        else:
            self._ended.set_result(why)

    def send(self, message: Message | Envelope) -> None:
        """Queue a message for the end of this loop turn. With no connection it is dropped."""
        if self._transport is not None:
            if not self._queue:
                self._loop.call_soon(self.flush)
            self._queue.append(message)

    def flush(self, more: Sequence[Message] = (), *, linger: bool = False) -> None:
        """Send the queue and `more` now. With `linger`, closing leaves them a moment to get out."""
        queue, self._queue = self._queue, []
        queue += more
        self._linger |= linger
        if self._transport is not None and queue:
            if self._failover:
                self._failover.sent(queue)
            self._transport.send(pack_frames(queue))

    def _read(self, frame: bytes) -> None:
        self._frames_heard += 1
        try:
            for message in unpack_frame(frame):
                if not self._ended.done():
                    self._handle(message)
        except (ValueError, KeyError, TypeError) as error:
            log.exception("cannot read what %s sent", self.url)
            self.end(f"it sent something unreadable: {error}")

    def _handle(self, envelope: Envelope) -> None:
        """Act on one message. Replies, relayed messages and unknown types are passed on unread."""
        kind = envelope.kind if envelope.via is None else None
        message = envelope.read(kind) if kind else envelope
        if self._failover:
            self._failover.heard(message)
        if type(message) is messages.SessionRefused:
            self.end(message.error())
        elif type(message) is messages.Stranger:
            self.end("the broker has dropped this session")
        else:
            if not self._ping_s and isinstance(message, messages.Welcome | messages.AgentGreeting):
                log.info("connected to %s", self.url)
                self._ping_s = message.ping
                self._set_timer(self._ping_s * _jitter.uniform(0.5, 1), self._ping)
                if self._transport and isinstance(message, messages.Welcome) and message.failover:
                    self._failover = _FailoverTimer(self, self._transport, message.failover)
            self._on_message(message)

    def _set_timer(self, seconds: float, then: Callable[..., None], *arguments: int) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, then, *arguments)

    def _ping(self) -> None:
        self.send(messages.Ping())
        early_s = (time.time() + self._ping_s) % min(_PING_GRID_S, self._ping_s / 10)
        self._set_timer(self._ping_s - early_s, self._check_alive, self._frames_heard)

    def _check_alive(self, frames_before: int, second_chance: bool = True) -> None:
        """Ping again if a frame has come. End after no welcome, or two unanswered pings."""
        assert self._transport is not None
        # If our own loop was stuck, the answer is waiting unread.
        self._transport.read_now()
        if self._frames_heard > frames_before and self._ping_s:
            self._ping()
        elif second_chance and self._ping_s:
            self.send(messages.Ping())
            self._set_timer(self._ping_s, self._check_alive, frames_before, False)
        else:
            self.end("no answer")


class _FailoverTimer:
    """Ends the connection to a cluster's broker that falls silent while it owes an answer.

    That moves the client to another broker long before its pings would. It pings only when an
    answer is overdue, so an idle client pings no more than usual.
    """

    def __init__(self, link: Link, transport: Transport, failover_s: float) -> None:
        self._link = link
        self._transport = transport
        self._period_s = failover_s / _CHECKS
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered = False  # something was sent since the last message came
        self._silent_checks = 0
        self._checks_since_publishing = 0
        # By channel and producer: the number after the last event that awaits its receipt.
        self._awaited: dict[tuple[object, object], int] = {}

    def sent(self, queue: Sequence[Message | Envelope]) -> None:
        for message in queue:
            if batch := _read_as(message, messages.PublishBatch):
                self._checks_since_publishing = 0
                channel = getattr(message, "via", None)
                self._awaited[channel, batch.producer] = batch.n + len(batch.events)
        self._unanswered = True
        if self._timer is None:
            self._schedule()

    def heard(self, message: Message | Envelope) -> None:
        self._unanswered = False
        self._silent_checks = -1  # the next check ends only part of a period
        if answer := _read_as(message, messages.Receipts):
            key = (getattr(message, "via", None), answer.producer)
            if answer.next is None or answer.next >= self._awaited.get(key, math.inf):
                self._awaited.pop(key, None)

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._period_s, self._check)

    def _check(self) -> None:
        self._transport.read_now()  # if our own loop was stuck, the answer is waiting unread
        self._silent_checks += 1
        self._checks_since_publishing += 1
        if self._checks_since_publishing > 3 * _CHECKS:
            self._awaited.clear()  # the broker lives, so those channels have closed
        if not (self._unanswered or self._awaited):
            self._timer, self._silent_checks = None, 0
        elif self._silent_checks >= _CHECKS:
            self._link.end("no answer")
        else:
            if self._silent_checks == 1:
                self._link.send(messages.Ping())
            self._schedule()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()


def _read_as(message: Message | Envelope, kind: type[messages.S]) -> messages.S | None:
    """Return the message if it is a sound one of this type. What an agent relays is unchecked."""
    if isinstance(message, Envelope) and message.kind is kind:
        with contextlib.suppress(InvalidInput):
            return message.read(kind)
    return message if isinstance(message, kind) else None
