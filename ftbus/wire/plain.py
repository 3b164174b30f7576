"""The unencrypted transport: ZeroMQ's wire protocol (ZMTP 3.0) on an ordinary socket.

Every rank reaches its node's agent this way. libzmq would cost each rank a thread, and each frame
a hop through that thread and half a dozen system calls.
"""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterable
from typing import Any

from ftbus import limits
from ftbus.wire import zmtp
from ftbus.wire.addresses import socket_path, unix_address
from ftbus.wire.transport import LINGER_S, TOO_MANY, CloseReason, OnClose, OnFrame
from ftbus.wire.writer import SocketWriter

_HANDSHAKE = zmtp.handshake(b"DEALER")
_MAX_FRAME_BYTES = 16 * limits.FRAME_BYTES  # more than any that ftbus sends
_READ_BYTES = 64 * 1024
_READS_PER_FRAME = limits.FRAME_BYTES // _READ_BYTES + 1

SocketAddress = tuple[socket.AddressFamily, Any]


async def resolve(url: str) -> SocketAddress:
    """Turn a URL into a socket's address. Raises OSError if the host's name is unknown."""
    if path := socket_path(url):
        return socket.AF_UNIX, unix_address(path)
    host, _, port = url.removeprefix("tcp://").rpartition(":")
    family, host = socket.AF_INET6 if "[" in host else socket.AF_INET, host.strip("[]")
    with contextlib.suppress(OSError):
        socket.inet_pton(family, host)
        return family, (host, int(port))
    return family, await _look_up(host, port, family)


def _look_up(host: str, port: str, family: int) -> asyncio.Future[Any]:
    """Resolve a name in a thread of its own.

    The loop's executor will not do: closing the loop waits for it, and it takes no work at exit.
    """
    found: concurrent.futures.Future[Any] = concurrent.futures.Future()
    found.set_running_or_notify_cancel()

    def ask() -> None:
        try:
            found.set_result(socket.getaddrinfo(host.encode(), port, family)[0][4])
        except OSError as error:
            found.set_exception(error)

    try:
        threading.Thread(target=ask, name="ftbus-resolver", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        ask()
    return asyncio.wrap_future(found)


class PlainTransport:
    """A non-blocking socket that acts as a DEALER, with its unread and unsent bytes.

    Each side first sends a greeting and a READY command. Frames are held until the peer's READY.
    """

    def __init__(self, address: SocketAddress, on_frame: OnFrame, on_close: OnClose) -> None:
        """Start to connect. Raises OSError if that fails at once."""
        self._on_frame, self._on_close = on_frame, on_close
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()  # a forked child shares the socket, and must leave it alone
        self._socket = _start_connecting(*address)
        self._decoder = zmtp.ZmtpDecoder(_MAX_FRAME_BYTES)
        self._writer = SocketWriter(self._socket, self._on_send_error)
        self._held: list[bytes] | None = []  # a peer that got them too early would disconnect
        self._loop.add_reader(self._socket, self.read_now)
        self._writer.write(_HANDSHAKE)

    def send(self, frames: Iterable[bytes]) -> None:
        if self._held is not None:
            self._held += frames
            return
        for frame in frames:
            self._writer.write(zmtp.encode_frame(frame))

    def _on_send_error(self, error: OSError) -> None:
        if self._never_connected(error):  # the kernel reports that to one call only
            self._report_close(CloseReason.NOT_LISTENING)

    def read_now(self) -> None:
        """Read enough to finish a frame, since only a whole frame counts as a sign of life."""
        if os.getpid() == self._pid:
            for _ in range(_READS_PER_FRAME):
                if self._read_some() < _READ_BYTES:
                    break

    def _read_some(self) -> int:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._report_close(
                CloseReason.NOT_LISTENING if self._never_connected(error) else CloseReason.CLOSED
            )
            return 0
        self._decoder.unread += data
        if reason := self._take_frames() if data else CloseReason.CLOSED:
            self._report_close(reason)
            return 0
        return len(data)

    def _never_connected(self, error: OSError) -> bool:
        was_accepted = isinstance(error, ConnectionResetError | BrokenPipeError)
        return not (self._decoder.greeted or was_accepted)

    def _take_frames(self) -> CloseReason | None:
        """Deliver each whole frame. If the connection cannot go on, return the reason."""
        try:
            while (item := self._decoder.take()) is not None:
                if isinstance(item, bytes):
                    self._deliver(item)
                elif item.name == zmtp.READY and self._held is not None:
                    held, self._held = self._held, None
                    self.send(held)
                elif item.name == zmtp.ERROR and TOO_MANY.encode() in item.data:
                    return CloseReason.NO_ROOM
        except zmtp.ProtocolError:
            return CloseReason.CLOSED
        return None

    def _deliver(self, frame: bytes) -> None:
        try:
            self._on_frame(frame)
        except Exception as error:  # the frames behind it must not wait for more to arrive
            context = {"message": "a frame's handler failed", "exception": error}
            self._loop.call_exception_handler(context)

    def _report_close(self, how: CloseReason) -> None:
        self._loop.remove_reader(self._socket)
        self._on_close(how)

    def close(self, linger: bool) -> None:
        self._loop.remove_reader(self._socket)
        self._writer.stop()
        with self._socket, contextlib.suppress(OSError):
            if linger and self._writer.unsent:
                self._socket.settimeout(LINGER_S)
                self._socket.sendall(self._writer.unsent, socket.MSG_NOSIGNAL)


def _start_connecting(family: socket.AddressFamily, address: Any) -> socket.socket:
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    if family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if (failure := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
        connection.close()
        raise OSError(failure, os.strerror(failure))
    return connection
