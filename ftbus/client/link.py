"""Keeps one socket to a broker or a node socket: connects, greets, pings, and starts again.

ZeroMQ's own reconnecting is off. Each attempt has a new socket, so that within one connection
nothing is lost or reordered, and each new one is known to be new.
"""

import asyncio
import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from ftbus.errors import BusError, InvalidInput, NotPermitted, Unreachable, rejection
from ftbus.wire.addresses import socket_path
from ftbus.wire.credentials import Credentials
from ftbus.wire.frames import Message, pack_frames, unpack_frame
from ftbus.wire.reader import NOBLOCK, Reader

log = logging.getLogger(__name__)

_GREETING_S = 10.0
_FIRST_RETRY_S = 0.02
_LAST_RETRY_S = 1.0
_LINGER_MS = 200
_FAILURES = (
    zmq.EVENT_CLOSED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_monitor_numbers = itertools.count()


class Listener(Protocol):
    def received(self, message: Message) -> None: ...

    def link_ended(self) -> None: ...


@cache
def _context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """One for each process, since a context does not survive a fork."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65535)
    return context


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
        self._socket: zmq.Socket[bytes] | None = None
        self._reader: Reader | None = None
        self._ended: asyncio.Future[str] = self._loop.create_future()
        self._queue: list[Message] = []
        self._ping_s = 0.0  # 0 until greeted
        self._frames_heard = 0
        self._timer: asyncio.TimerHandle | None = None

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
                    complained = False
                    if time.monotonic() - began > _LAST_RETRY_S:
                        retry_s = _FIRST_RETRY_S
            if retry_s == _LAST_RETRY_S and not complained:
                complained = True
                log.info("%s; still trying", self.unreachable())
            # Jitter, or a restarted broker would meet all its handshakes at once.
            await asyncio.sleep(retry_s * random.uniform(0.5, 1.5))
            retry_s = min(retry_s * 2, _LAST_RETRY_S)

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
        socket = self._socket = self._new_socket()
        monitor = socket.get_monitor_socket(_FAILURES, f"inproc://link-{next(_monitor_numbers)}")
        watcher = Reader(monitor, lambda: self._on_failure(monitor.recv_multipart(NOBLOCK)))
        reader = self._reader = Reader(socket, self._read)
        try:
            socket.connect(self.url)
            self.send(self._hello)
            self._wait(_GREETING_S, self._judge, self._frames_heard)
            return await self._ended
        except zmq.ZMQError as error:
            raise InvalidInput(f"bad URL {self.url!r}: {zmq.strerror(error.errno or 0)}") from None
        finally:
            if os.getpid() == self._pid:
                self._socket = None
                self._queue = []
                if self._timer:
                    self._timer.cancel()
                socket.disable_monitor()
                watcher.close()
                reader.close()
                self._listener.link_ended()

    def _new_socket(self) -> zmq.Socket[bytes]:
        socket = _context(self._pid).socket(zmq.DEALER)
        socket.linger = 0
        socket.reconnect_ivl = -1
        socket.ipv6 = "[" in self.url
        socket.sndhwm = 0  # windows and credit bound what is queued
        if self._credentials and not socket_path(self.url):
            socket.curve_serverkey = self._credentials.bus_key.encode()
            socket.curve_secretkey = self._credentials.secret_key.encode()
            socket.curve_publickey = self._credentials.public_key.encode()
        return socket

    def _on_failure(self, parts: list[bytes]) -> None:
        event = parse_monitor_message(parts)["event"]
        while self._reader and self._reader.readable():
            self._reader.read_now()  # last words, such as the reason for a refusal
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and self._credentials:
            name = self._credentials.name
            self.end(NotPermitted(f"{self.url} does not know the key {name!r}, or it was revoked"))
        elif event == zmq.EVENT_CLOSED:
            self.end("nothing is listening")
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

    def send(self, message: Message) -> None:
        """Queue a message for the end of this loop turn. With no connection it is dropped."""
        if self._socket is not None:
            if not self._queue:
                self._loop.call_soon(self.flush)
            self._queue.append(message)

    def flush(self, *, linger: bool = False) -> None:
        """With `linger`, closing the socket leaves ZeroMQ a moment to send what it holds."""
        queue, self._queue = self._queue, []
        if self._socket is None or self._reader is None or not queue:
            return
        if linger:
            self._socket.linger = _LINGER_MS
        try:
            for frame in pack_frames(queue):
                self._socket.send(frame, NOBLOCK)
        except zmq.Again:
            return  # the connection has gone, and the monitor is about to say why
        self._reader.recheck()

    def _read(self) -> None:
        assert self._socket is not None
        frame = self._socket.recv(NOBLOCK)
        self._frames_heard += 1
        try:
            for message in unpack_frame(frame):
                if not self._ended.done():
                    self._handle(message)
        except (ValueError, KeyError, TypeError) as error:
            log.exception("cannot read what %s sent", self.url)
            self.end(f"it sent something unreadable: {error}")

    def _handle(self, message: Message) -> None:
        kind = message["t"] if "via" not in message else None
        if kind == "refused":
            self.end(rejection(message["code"], message["reason"]))
        elif kind == "stranger":
            self.end("the broker has dropped this session")
        else:
            if kind in ("welcome", "node") and not self._ping_s:
                log.info("connected to %s", self.url)
                self._ping_s = message["ping"]
                self._wait(self._ping_s * random.uniform(0.5, 1), self._ping)
            self._listener.received(message)

    def _wait(self, seconds: float, then: Callable[..., None], *arguments: int) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, then, *arguments)

    def _ping(self) -> None:
        self.send({"t": "ping"})
        self._wait(self._ping_s, self._judge, self._frames_heard)

    def _judge(self, frames_before: int, second_chance: bool = True) -> None:
        assert self._reader is not None
        # If our own loop was stuck, the answer is waiting unread.
        self._reader.read_now()
        if self._frames_heard > frames_before and self._ping_s:
            self._ping()
        elif second_chance and self._ping_s:
            self.send({"t": "ping"})
            self._wait(self._ping_s, self._judge, frames_before, False)
        else:
            self.end("no answer")
