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
import struct
import threading
from collections.abc import Iterable
from typing import Any

from ftbus import limits
from ftbus.wire.addresses import socket_path
from ftbus.wire.transport import LINGER_S, CloseReason, OnClose, OnFrame

_LONG, _COMMAND = 2, 4  # flags in a frame's first byte
_LONG_HEADER = struct.Struct(">BQ")
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MECHANISM = slice(12, 32)
_READY = b"\x05READY"
_AS_DEALER = _READY + b"\x0bSocket-Type\0\0\0\x06DEALER"
_READ_BYTES = 64 * 1024
_READS_PER_FRAME = limits.FRAME_BYTES // _READ_BYTES + 1

SocketAddress = tuple[socket.AddressFamily, Any]


async def resolve(url: str) -> SocketAddress:
    """Turn a URL into a socket's address. Raises OSError if the host's name is unknown."""
    if path := socket_path(url):
        name = str(path)
        return socket.AF_UNIX, "\0" + name[1:] if name.startswith("@") else name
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
        self._unread = bytearray()
        self._unsent = bytearray()
        self._held: list[bytes] | None = []  # a peer that got them too early would disconnect
        self._greeted = False
        self._loop.add_reader(self._socket, self.read_now)
        self._write(_GREETING + bytes([_COMMAND, len(_AS_DEALER)]) + _AS_DEALER)

    def send(self, frames: Iterable[bytes]) -> None:
        if self._held is not None:
            self._held += frames
            return
        for frame in frames:
            self._write(_LONG_HEADER.pack(_LONG, len(frame)) + frame)

    def _write(self, data: bytes) -> None:
        if not self._unsent:
            if not (data := data[self._try_sending(data) :]):
                return
            self._loop.add_writer(self._socket, self._write_unsent)
        self._unsent += data

    def _write_unsent(self) -> None:
        del self._unsent[: self._try_sending(self._unsent)]
        if not self._unsent:
            self._loop.remove_writer(self._socket)

    def _try_sending(self, data: bytes | bytearray) -> int:
        """Return how many bytes are dealt with. Those that can never be sent count too."""
        if os.getpid() != self._pid:
            return len(data)
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            if self._never_connected(error):  # the kernel reports that to one call only
                self._report_close(CloseReason.NOT_LISTENING)
            return len(data)  # reading will find the end, after the peer's last frames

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
        self._unread += data
        if data and (self._greeted or self._take_greeting()) and self._take_frames():
            return len(data)
        self._report_close(CloseReason.CLOSED)
        return 0

    def _never_connected(self, error: OSError) -> bool:
        return not self._greeted and not isinstance(error, ConnectionResetError | BrokenPipeError)

    def _take_greeting(self) -> bool:
        """Consume the greeting if it is whole. Return False unless it is ZMTP without CURVE."""
        theirs = self._unread[: len(_GREETING)]
        if len(theirs) < len(_GREETING):
            return theirs[0] == _GREETING[0]
        del self._unread[: len(_GREETING)]
        self._greeted = True
        return theirs[0] == _GREETING[0] and theirs[_MECHANISM] == _GREETING[_MECHANISM]

    def _take_frames(self) -> bool:
        """Deliver each whole frame. Return False if one is larger than any that ftbus sends."""
        unread = self._unread
        while self._greeted and len(unread) >= 2:
            flags, size, start = unread[0], unread[1], 2
            if flags & _LONG:
                if len(unread) < (start := _LONG_HEADER.size):
                    break
                _, size = _LONG_HEADER.unpack_from(unread)
            if len(unread) < start + size:
                return size <= 16 * limits.FRAME_BYTES
            frame = bytes(unread[start : start + size])
            del unread[: start + size]
            if not flags & _COMMAND:
                self._deliver(frame)
            elif frame.startswith(_READY) and self._held is not None:
                held, self._held = self._held, None
                self.send(held)
        return True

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
        self._loop.remove_writer(self._socket)
        with self._socket, contextlib.suppress(OSError):
            if linger and self._unsent:
                self._socket.settimeout(LINGER_S)
                self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)


def _start_connecting(family: socket.AddressFamily, address: Any) -> socket.socket:
    connection = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    if family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if (failure := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
        connection.close()
        raise OSError(failure, os.strerror(failure))
    return connection
