"""The encrypted transport, for TCP. libzmq does the CURVE handshake and the encryption."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from functools import cache

import zmq
from zmq.utils.monitor import parse_monitor_message

from ftbus.errors import InvalidInput
from ftbus.wire.credentials import Credentials
from ftbus.wire.reader import NOBLOCK, SocketReader
from ftbus.wire.transport import LINGER_S, CloseReason, OnClose, OnFrame

_CLOSE_REASONS: dict[int, CloseReason] = {
    zmq.EVENT_CLOSED: CloseReason.NOT_LISTENING,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: CloseReason.KEY_REFUSED,
    zmq.EVENT_DISCONNECTED: CloseReason.CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: CloseReason.CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: CloseReason.CLOSED,
}
_monitor_numbers = itertools.count()


@cache
def _context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """Return this process's context. A context does not survive a fork."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65535)
    return context


class CurveTransport:
    """A DEALER socket with its own reconnecting off, and a monitor that reports its end."""

    def __init__(
        self, url: str, credentials: Credentials, on_frame: OnFrame, on_close: OnClose
    ) -> None:
        self._on_close = on_close
        socket = self._socket = _context(os.getpid()).socket(zmq.DEALER)
        socket.linger = 0
        socket.reconnect_ivl = -1
        socket.ipv6 = "[" in url
        socket.sndhwm = 0  # windows and credit bound what is queued
        socket.curve_serverkey = credentials.bus_key.encode()
        socket.curve_secretkey = credentials.secret_key.encode()
        socket.curve_publickey = credentials.public_key.encode()
        address = f"inproc://monitor-{next(_monitor_numbers)}"
        monitor = socket.get_monitor_socket(sum(_CLOSE_REASONS), address)
        self._monitor = SocketReader(monitor, lambda: self._report_close(monitor))
        self._reader = SocketReader(socket, lambda: on_frame(socket.recv(NOBLOCK)))
        try:
            socket.connect(url)
        except zmq.ZMQError as error:
            self.close(linger=False)
            raise InvalidInput(f"bad URL {url!r}: {zmq.strerror(error.errno or 0)}") from None

    def _report_close(self, monitor: zmq.Socket[bytes]) -> None:
        report = monitor.recv_multipart(NOBLOCK)
        while self._reader.readable():
            self._reader.read_now()  # the last frames may give the reason for a refusal
        self._on_close(_CLOSE_REASONS[parse_monitor_message(report)["event"]])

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
        self._monitor.close()
        self._reader.close()
