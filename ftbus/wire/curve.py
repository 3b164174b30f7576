"""A line with CURVE, which is libzmq's work: a DEALER socket, with its own reconnecting off."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from functools import cache

import zmq
from zmq.utils.monitor import parse_monitor_message

from ftbus.errors import InvalidInput
from ftbus.wire.credentials import Credentials
from ftbus.wire.line import LINGER_S, Hangup, OnFrame, OnHangup
from ftbus.wire.reader import NOBLOCK, Reader

_HANGUPS: dict[int, Hangup] = {
    zmq.EVENT_CLOSED: Hangup.NOT_LISTENING,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: Hangup.KEY_REFUSED,
    zmq.EVENT_DISCONNECTED: Hangup.CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: Hangup.CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: Hangup.CLOSED,
}
_monitor_numbers = itertools.count()


@cache
def _context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """One for each process, since a context does not survive a fork."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65535)
    return context


class CurveLine:
    def __init__(
        self, url: str, credentials: Credentials, on_frame: OnFrame, on_hangup: OnHangup
    ) -> None:
        self._on_hangup = on_hangup
        socket = self._socket = _context(os.getpid()).socket(zmq.DEALER)
        socket.linger = 0
        socket.reconnect_ivl = -1
        socket.ipv6 = "[" in url
        socket.sndhwm = 0  # windows and credit bound what is queued
        socket.curve_serverkey = credentials.bus_key.encode()
        socket.curve_secretkey = credentials.secret_key.encode()
        socket.curve_publickey = credentials.public_key.encode()
        monitor = socket.get_monitor_socket(
            sum(_HANGUPS), f"inproc://line-{next(_monitor_numbers)}"
        )
        self._watcher = Reader(monitor, lambda: self._hang_up(monitor.recv_multipart(NOBLOCK)))
        self._reader = Reader(socket, lambda: on_frame(socket.recv(NOBLOCK)))
        try:
            socket.connect(url)
        except zmq.ZMQError as error:
            self.close(linger=False)
            raise InvalidInput(f"bad URL {url!r}: {zmq.strerror(error.errno or 0)}") from None

    def _hang_up(self, report: list[bytes]) -> None:
        while self._reader.readable():
            self._reader.read_now()  # last words, such as the reason for a refusal
        self._on_hangup(_HANGUPS[parse_monitor_message(report)["event"]])

    def send(self, frames: Iterable[bytes]) -> None:
        with contextlib.suppress(zmq.Again):
            for frame in frames:
                self._socket.send(frame, NOBLOCK)
            self._reader.recheck()

    def read_now(self) -> None:
        self._reader.read_now()

    def close(self, linger: bool) -> None:
        if linger:
            self._socket.linger = int(1000 * LINGER_S)
        self._socket.disable_monitor()
        self._watcher.close()
        self._reader.close()
