"""Keeps one line to a broker or a node socket: connects, greets, pings, and starts again."""

import asyncio
import contextlib
import logging
import math
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from ftbus.errors import BusError, InvalidInput, NotPermitted, Unreachable
from ftbus.wire import messages, plain
from ftbus.wire.addresses import socket_path
from ftbus.wire.credentials import Credentials
from ftbus.wire.frames import pack_frames, unpack_frame
from ftbus.wire.line import Hangup, Line
from ftbus.wire.messages import Envelope, Message

log = logging.getLogger(__name__)

_GREETING_S = 10.0
_FIRST_GREETING_S = 1.0  # where there is another broker to try; it doubles while none answers
_LOOKS = 4  # at a cluster's broker that owes an answer, within the time that it may take
_FIRST_RETRY_S = 0.02
_LAST_RETRY_S = 1.0
# Pings keep to this beat of the clock, so that a broker wakes once for many of them.
_BEAT_S = 0.01
_NOT_LISTENING = "nothing is listening"


class Listener(Protocol):
    def received(self, message: Message | Envelope) -> None: ...

    def link_ended(self) -> None: ...


class Link:
    def __init__(
        self,
        urls: Sequence[str],
        credentials: Credentials | None,
        hello: Message,
        listener: Listener,
    ) -> None:
        self.url = urls[0]
        self.troubles = dict.fromkeys(urls, "no answer")  # why each is not connected
        self._urls = urls
        self._credentials = credentials
        self._hello = hello
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._line: Line | None = None
        self._linger = False
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._queue: list[Message | Envelope] = []
        self._ping_s = 0.0  # 0 until greeted
        self._frames_heard = 0
        self._timer: asyncio.TimerHandle | None = None
        self._greeting_s = _FIRST_GREETING_S
        self._vigil: _Vigil | None = None

    async def run(self) -> None:
        """Ends only when cancelled, or with the Rejected of a broker that will not have us."""
        retry_s = _FIRST_RETRY_S
        complained = False
        while True:
            for url in self._urls:
                self.url, began = url, time.monotonic()
                self.troubles[url] = await self._attempt()
                if self._ping_s:
                    log.info("lost %s: %s", url, self.troubles[url])
                    complained, self._greeting_s = False, _FIRST_GREETING_S
                    if time.monotonic() - began > _LAST_RETRY_S:
                        retry_s = _FIRST_RETRY_S
            if retry_s == _LAST_RETRY_S and not complained:
                complained = True
                log.info("%s; still trying", self.unreachable())
            # Jitter, or a restarted broker would meet all its handshakes at once.
            await asyncio.sleep(retry_s * random.uniform(0.5, 1.5))
            retry_s = min(retry_s * 2, _LAST_RETRY_S)
            if not self._ping_s:
                self._greeting_s = min(self._greeting_s * 2, _GREETING_S)

    def unreachable(self) -> Unreachable:
        tried = "; ".join(f"{url} ({why})" for url, why in self.troubles.items())
        return Unreachable(f"no broker answers at {tried}")

    async def _attempt(self) -> str:
        self._ping_s = 0.0
        path = socket_path(self.url)
        if path and not path.name.startswith("@") and not os.access(path, os.W_OK):
            hidden = os.path.lexists(path.parent) and not os.access(path.parent, os.X_OK)
            return "permission denied" if hidden or os.path.lexists(path) else "no such socket"
        self._ended = self._loop.create_future()
        patience_s = _GREETING_S if path or len(self._urls) == 1 else self._greeting_s
        try:
            async with asyncio.timeout(patience_s):
                line = self._line = await self._dial()
        except TimeoutError:
            return "its name was not resolved in time"
        except ConnectionRefusedError:
            return _NOT_LISTENING
        except OSError as error:
            return str(error.strerror).lower()
        try:
            self.send(self._hello)
            self._wait(patience_s, self._judge, self._frames_heard)
            return await self._ended
        finally:
            if os.getpid() == self._pid:
                self._line = None
                self._queue = []
                if self._timer:
                    self._timer.cancel()
                if self._vigil:
                    self._vigil.close()
                    self._vigil = None
                line.close(self._linger)
                self._listener.link_ended()

    async def _dial(self) -> Line:
        if self._credentials and not socket_path(self.url):
            from ftbus.wire.curve import CurveLine  # most clients never need to load libzmq

            return CurveLine(self.url, self._credentials, self._read, self._on_hangup)
        return plain.PlainLine(await plain.resolve(self.url), self._read, self._on_hangup)

    def _on_hangup(self, how: Hangup) -> None:
        if how is Hangup.KEY_REFUSED and self._credentials:
            name = self._credentials.name
            self.end(NotPermitted(f"{self.url} does not know the key {name!r}, or it was revoked"))
        elif how is Hangup.NOT_LISTENING:
            self.end(_NOT_LISTENING)
        elif self._ping_s or socket_path(self.url):
            self.end("the connection closed")
        elif self._credentials:
            self.end(
                "the handshake failed: the credentials are for another bus, or it is --insecure"
            )
        else:
            self.end(
                "the handshake failed: over TCP a broker needs credentials (--credentials FILE)"
            )

    def end(self, why: str | BusError) -> None:
        """Give up this connection: to try again, or with an error for good."""
        if self._ended.done():
            return
        if isinstance(why, BusError):
            self._ended.set_exception(why)
        else:
            self._ended.set_result(why)

    def send(self, message: Message | Envelope) -> None:
        """Queue a message for the end of this loop turn. With no connection it is dropped."""
        if self._line is not None:
            if not self._queue:
                self._loop.call_soon(self.flush)
            self._queue.append(message)

    def flush(self, *, linger: bool = False) -> None:
        """With `linger`, closing the line leaves it a moment to send what it holds."""
        queue, self._queue = self._queue, []
        self._linger |= linger
        if self._line is not None and queue:
            if self._vigil:
                self._vigil.sent(queue)
            self._line.send(pack_frames(queue))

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
        """What is for a channel, a reply, and what this version does not know go on unread."""
        kind = envelope.kind if envelope.via is None else None
        message = envelope.read(kind) if kind else envelope
        if self._vigil:
            self._vigil.heard(message)
        if type(message) is messages.SessionRefused:
            self.end(message.error())
        elif type(message) is messages.Stranger:
            self.end("the broker has dropped this session")
        else:
            if not self._ping_s and isinstance(message, messages.Welcome | messages.AgentGreeting):
                log.info("connected to %s", self.url)
                self._ping_s = message.ping
                self._wait(self._ping_s * random.uniform(0.5, 1), self._ping)
                if self._line and isinstance(message, messages.Welcome) and message.failover:
                    self._vigil = _Vigil(self, self._line, message.failover)
            self._listener.received(message)

    def _wait(self, seconds: float, then: Callable[..., None], *arguments: int) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, then, *arguments)

    def _ping(self) -> None:
        self.send(messages.Ping())
        early_s = (time.time() + self._ping_s) % min(_BEAT_S, self._ping_s / 10)
        self._wait(self._ping_s - early_s, self._judge, self._frames_heard)

    def _judge(self, frames_before: int, second_chance: bool = True) -> None:
        assert self._line is not None
        # If our own loop was stuck, the answer is waiting unread.
        self._line.read_now()
        if self._frames_heard > frames_before and self._ping_s:
            self._ping()
        elif second_chance and self._ping_s:
            self.send(messages.Ping())
            self._wait(self._ping_s, self._judge, frames_before, False)
        else:
            self.end("no answer")


class _Vigil:
    """Gives up on a cluster's broker that falls silent while it owes an answer.

    It pings only where an answer is overdue, so an idle client pings no more than usual.
    """

    def __init__(self, link: Link, line: Line, failover_s: float) -> None:
        self._link = link
        self._line = line
        self._look_s = failover_s / _LOOKS
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered = False
        self._silent_looks = 0
        self._looks_since_publishing = 0
        # By channel and producer: the number after the last event that awaits its receipt.
        self._awaited: dict[tuple[object, object], int] = {}

    def sent(self, queue: Sequence[Message | Envelope]) -> None:
        for message in queue:
            if batch := _read_as(message, messages.PublishBatch):
                self._looks_since_publishing = 0
                channel = getattr(message, "via", None)
                self._awaited[channel, batch.producer] = batch.n + len(batch.events)
        self._unanswered = True
        if self._timer is None:
            self._look_later()

    def heard(self, message: Message | Envelope) -> None:
        self._unanswered, self._silent_looks = False, -1  # the next look ends a partial period
        if answer := _read_as(message, messages.Receipts):
            key = (getattr(message, "via", None), answer.producer)
            if answer.next is None or answer.next >= self._awaited.get(key, math.inf):
                self._awaited.pop(key, None)

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._look_s, self._look)

    def _look(self) -> None:
        self._line.read_now()  # if our own loop was stuck, the answer is waiting unread
        self._silent_looks += 1
        self._looks_since_publishing += 1
        if self._looks_since_publishing > 3 * _LOOKS:
            self._awaited.clear()  # the broker lives, so those channels have closed
        if not (self._unanswered or self._awaited):
            self._timer, self._silent_looks = None, 0
        elif self._silent_looks >= _LOOKS:
            self._link.end("no answer")
        else:
            if self._silent_looks == 1:
                self._link.send(messages.Ping())
            self._look_later()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()


def _read_as(message: Message | Envelope, kind: type[messages.S]) -> messages.S | None:
    """Return the message if it is a sound one of this type. What an agent relays is unchecked."""
    if isinstance(message, Envelope) and message.kind is kind:
        with contextlib.suppress(InvalidInput):
            return message.read(kind)
    return message if isinstance(message, kind) else None
