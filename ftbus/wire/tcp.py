"""Serves TCP with a libzmq ROUTER, which does the CURVE handshake and the encryption.

libzmq accepts and reads in a thread of its own. It limits neither the number of connections nor the
size of a multipart message, and has no call that ends one connection. So the listener learns each
connection's descriptor from a socket monitor, and ends a connection by shutting its socket down.
"""

import asyncio
import contextlib
import fcntl
import os
import resource
import socket
import struct
import termios
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

import zmq
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from ftbus import limits
from ftbus.wire.peers import ConnectionTable, Peer
from ftbus.wire.reader import NOBLOCK, SNDMORE, SocketReader

_KEY_PREFIX = "key:"
_SRCFD = int(zmq.SRCFD)
_QUEUED_FRAMES = 16  # libzmq stops reading a connection that has this many whole messages waiting
_FRAME_OVERHEAD = 42  # ZMTP's long header, and CURVE's name, nonce, tag and flags
_KEYS_PER_TURN = 256
_MEMORY_CHECK_S = 0.1
_CONNECTION_BYTES = 64 * 1024  # more than a client with a few streams costs a broker
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in Linux's struct tcp_info


class TcpListener:
    """Owns the ROUTER socket, and a record of each of its connections."""

    def __init__(self, table: ConnectionTable, on_readable: Callable[[], None]) -> None:
        self.table = table
        self.connections: dict[int, _TcpConnection] = {}  # by descriptor
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.linger = 0
        self._cleanup = contextlib.ExitStack()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.maxmsgsize = limits.FRAME_BYTES
        self._socket.rcvhwm = _QUEUED_FRAMES
        self._socket.sndhwm = 4096  # a stream's whole credit, in frames of one small event
        self._socket.backlog = 4096
        self._socket.tcp_keepalive = 1
        self._curve = False
        self.reader = SocketReader(self._socket, on_readable)
        self._socket.monitor("inproc://monitor", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._monitor = self._context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # libzmq's thread would block on a full queue
        self._monitor.connect("inproc://monitor")
        self._monitor_reader = SocketReader(self._monitor, self._read_monitor)
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._cleanup.callback(os.close, self._statm)
        self._memory_checks = asyncio.create_task(self._check_memory())

    def require_keys(self, secret_key: str, admits: Callable[[str], bool]) -> None:
        """Demand CURVE, with a key that `admits` knows, on the addresses bound from now on."""
        # libzmq asks this socket about each key, by the ZeroMQ Authentication Protocol.
        zap = self._context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")

        def answer() -> None:
            # One answer for each turn of a busy loop would keep a reconnecting fleet out.
            for _answered in range(_KEYS_PER_TURN):
                version, request, *_, public = zap.recv_multipart(NOBLOCK)  # until zmq.Again
                key = z85.encode(public).decode()
                status, user = b"200" if admits(key) else b"400", (_KEY_PREFIX + key).encode()
                zap.send_multipart([version, request, status, b"", user, b""])

        self._cleanup.callback(SocketReader(zap, answer).close)
        self._socket.curve_server = True
        self._socket.curve_secretkey = secret_key.encode()
        self._curve = True

    def bind(self, url: str) -> str:
        """Listen on `url`, and return it with any port 0 filled in. Raises OSError."""
        self._socket.ipv6 = "[" in url
        try:
            self._socket.bind(url.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
        self.reader.recheck()
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _read_monitor(self) -> None:
        """Bring the records up to date. libzmq reports an end before it frees the descriptor."""
        reports = []
        while self._monitor_reader.readable():
            reports.append(parse_monitor_message(self._monitor.recv_multipart(NOBLOCK)))
        # Only a descriptor's last report counts, and all ends go first. Otherwise making room
        # could shut down a descriptor that has since passed to another connection.
        latest = {int(report["value"]): report["event"] for report in reports}
        for descriptor in latest:
            if ended := self.connections.pop(descriptor, None):
                self.table.remove(ended)
        for descriptor, event in latest.items():
            if event == zmq.EVENT_ACCEPTED:
                connection = self.connections[descriptor] = _TcpConnection(self, descriptor)
                self.table.add(connection)

    def take_frame(self) -> tuple[Peer, bytes]:
        """Receive one message. Call it only if `reader.readable()`."""
        receive = self._socket.recv
        route = receive(NOBLOCK)
        frame = receive(NOBLOCK, copy=False)
        key = _property(frame, "User-Id").removeprefix(_KEY_PREFIX) if self._curve else None
        peer = Peer(route, _property(frame, "Peer-Address"), key)
        body, size, part = frame.bytes, len(frame) + _FRAME_OVERHEAD, frame
        while part.more:
            part = receive(NOBLOCK, copy=False)
            body, size = b"", size + len(part)  # multipart is not part of the protocol
        with contextlib.suppress(zmq.ZMQError):  # a connection that ended at once has none
            self._note_frame(int(frame.get(_SRCFD)), peer, size)
        return peer, body

    def _note_frame(self, descriptor: int, peer: Peer, size: int) -> None:
        connection = self.connections.get(descriptor)
        if connection is None or not connection.has_spoken:
            self._read_monitor()
            if connection := self.connections.get(descriptor):
                self.table.remove(connection)
                connection.owner, connection.has_spoken = peer.key or peer.address, True
                self.table.add(connection)
        if connection:
            connection.taken_bytes += size

    async def _check_memory(self) -> None:
        """Cut off whoever makes libzmq hold more than whole messages could explain.

        To ask the kernel about thousands of connections is costly, so it is done only when the
        process has grown by more than its new connections explain.
        """
        lowest, most_connections = self._resident_bytes(), 0
        while True:
            await asyncio.sleep(_MEMORY_CHECK_S)
            most_connections = max(most_connections, len(self.connections))
            resident = self._resident_bytes() - most_connections * _CONNECTION_BYTES
            lowest = min(lowest, resident)
            if resident - lowest > limits.TCP_UNREAD_BYTES // 2:
                lowest = resident
                self._read_monitor()
                for connection in list(self.connections.values()):
                    if connection.held_bytes() > limits.TCP_UNREAD_BYTES:
                        connection.cut_off("it sent a huge multipart message")

    def _resident_bytes(self) -> int:
        return int(os.pread(self._statm, 256, 0).split()[1]) * resource.getpagesize()

    def send(self, peer: Peer, frames: Iterable[bytes]) -> bool:
        assert isinstance(peer.route, bytes)
        try:
            for frame in frames:
                self._socket.send(peer.route, NOBLOCK | SNDMORE)
                self._socket.send(frame, NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        if self._context.closed:
            return
        self._memory_checks.cancel()
        self._socket.monitor(None, 0)
        self._monitor_reader.close()
        self.reader.close()
        self._cleanup.close()
        self._context.term()


@dataclass(eq=False, slots=True)
class _TcpConnection:
    """The listener's record of a socket that libzmq owns, and may close at any moment."""

    listener: TcpListener
    descriptor: int
    owner: Hashable = None
    has_spoken: bool = False
    taken_bytes: int = 0  # of the messages that the listener has received from libzmq

    def held_bytes(self) -> int:
        """Return how much libzmq has read from the kernel, and not yet handed on."""
        with contextlib.suppress(OSError, struct.error), self._borrow_socket() as borrowed:
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            [received] = _BYTES_RECEIVED.unpack(info)
            [in_kernel] = struct.unpack("i", fcntl.ioctl(borrowed, termios.FIONREAD, bytes(4)))
            return int(received - in_kernel - self.taken_bytes)
        return 0

    def cut_off(self, reason: str) -> None:
        del self.listener.connections[self.descriptor]
        self.listener.table.remove(self)
        with contextlib.suppress(OSError), self._borrow_socket() as borrowed:
            self.listener.table.warn_cut_off(borrowed.getpeername()[0], reason)
            borrowed.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _borrow_socket(self) -> Iterator[socket.socket]:
        """Wrap the descriptor itself, since there may be no file free for a duplicate."""
        borrowed = socket.socket(fileno=self.descriptor)
        try:
            if borrowed.family == socket.AF_UNIX:
                raise OSError("libzmq has closed the descriptor, and it is in other use")
            yield borrowed
        finally:
            borrowed.detach()


def _property(frame: zmq.Frame, name: str) -> str:
    try:
        return str(frame.get(name))
    except (zmq.ZMQError, UnicodeDecodeError):
        return ""
