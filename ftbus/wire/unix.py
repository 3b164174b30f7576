"""Serves Unix sockets as a ZeroMQ ROUTER would, but without libzmq.

Every local user can open a node socket. libzmq aborts the process when it has no file left for a
connection, and holds a multipart message of any size in memory, so it cannot be trusted with one.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import stat
import struct
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from ftbus import limits
from ftbus.errors import BusError, InvalidInput
from ftbus.locks import exclusive_lock
from ftbus.wire import zmtp
from ftbus.wire.addresses import unix_address
from ftbus.wire.frames import pack_frames
from ftbus.wire.messages import SessionRefused
from ftbus.wire.peers import ConnectionTable, Peer, user_name
from ftbus.wire.writer import SocketWriter

_HANDSHAKE = zmtp.handshake(b"ROUTER")
_UCRED = struct.Struct("iII")  # a pid, a uid and a gid
_BACKLOG = 4096
_ACCEPTS_PER_TURN = 64
_ACCEPT_PAUSE_S = 0.1
_READ_BYTES = 256 * 1024
_BURST_BYTES = 8 * 1024
_PING_CONTEXT = slice(2, 18)  # what a PONG must repeat


class UnixListener:
    """Owns the listening Unix sockets, their connections, and the line of those with unread bytes.

    A connection is not read while it is in the line. So a flood waits in the kernel, which slows
    its sender alone, and the end of a connection is seen only after its last frame.
    """

    def __init__(self, table: ConnectionTable, on_readable: Callable[[], None]) -> None:
        self.table = table
        self.connections: dict[bytes | int, _UnixConnection] = {}  # by route
        self.line: deque[_UnixConnection] = deque()
        self.on_readable = on_readable
        self.loop = asyncio.get_running_loop()
        self.scratch = memoryview(bytearray(_READ_BYTES))  # every connection receives into it
        self.bursting: set[_UnixConnection] = set()  # they have just sent a large frame
        self._routes = itertools.count(1)
        self._cleanup = contextlib.ExitStack()

    def bind(self, path: Path, everyone: bool) -> None:
        with _umask(0o022 if everyone else 0o077):
            path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
            raise BusError(f"cannot listen on {path}: it exists, and is not a socket")
        self._cleanup.enter_context(exclusive_lock(Path(f"{path}.lock"), f"the socket {path}"))
        path.unlink(missing_ok=True)  # the lock proves that its daemon is dead
        listening = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listening.setblocking(False)
        with _umask(0o111 if everyone else 0o177):
            listening.bind(unix_address(path))
        self._cleanup.callback(path.unlink, missing_ok=True)
        listening.listen(_BACKLOG)
        self._start_accepting(listening)
        self._cleanup.callback(self.loop.remove_reader, listening)

    def _start_accepting(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:  # it may have been closed during a pause
            self.loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _ = listening.accept()
            except BlockingIOError:
                return
            except OSError:
                # No file or memory is free. The socket stays readable, so trying on would spin.
                self.loop.remove_reader(listening)
                self.loop.call_later(_ACCEPT_PAUSE_S, self._start_accepting, listening)
                return
            route = next(self._routes)
            connection = self.connections[route] = _UnixConnection(self, accepted, route)
            self.table.add(connection)

    def take_frame(self) -> tuple[Peer, bytes] | None:
        """Give the first connection in the line its turn, which may yield no frame."""
        connection = self.line.popleft()
        frame = connection.take_frame()
        if frame is not None and len(frame) >= _BURST_BYTES:
            self.bursting.add(connection)
        return None if frame is None else (connection.peer, frame)

    def read_bursts(self) -> None:
        """Read again from those that have sent a large frame, since more is likely to follow.

        What has arrived while their last frame was dealt with can then share its commit.
        """
        while self.bursting:
            self.bursting.pop().read()

    def send(self, peer: Peer, frames: Iterable[bytes]) -> bool:
        if connection := self.connections.get(peer.route):
            connection.write(b"".join(map(zmtp.encode_frame, frames)))
        return peer.route in self.connections

    def limit_unsent(self, owner: Hashable) -> None:
        """If too much waits for one user's programs to read it, cut off the furthest behind."""
        theirs = [each for each in self.connections.values() if each.owner == owner]
        if sum(len(each.writer.unsent) for each in theirs) > limits.UNSENT_BYTES_PER_USER:
            slowest = max(theirs, key=lambda each: len(each.writer.unsent))
            slowest.cut_off("it does not read what it is sent")

    def close(self) -> None:
        self._cleanup.close()
        for connection in list(self.connections.values()):
            connection.close()


class _UnixConnection:
    """One accepted socket, with its unread and unsent bytes."""

    def __init__(self, listener: UnixListener, accepted: socket.socket, route: int) -> None:
        accepted.setblocking(False)
        ucred = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
        pid, self._uid, _ = _UCRED.unpack(ucred)
        self.peer = Peer(route, f"process {pid}", uid=self._uid, pid=pid)
        self.owner: Hashable = self._uid
        self.has_spoken = False
        self.writer = SocketWriter(accepted)
        self._listener = listener
        self._socket = accepted
        self._decoder = zmtp.ZmtpDecoder(limits.FRAME_BYTES)
        self._in_line = False
        self._paused = False
        listener.loop.add_reader(accepted, self.read)
        self.writer.write(_HANDSHAKE)

    def read(self) -> None:
        listener = self._listener
        if self._in_line:
            self._paused = True
            listener.loop.remove_reader(self._socket)
            return
        try:
            size = self._socket.recv_into(listener.scratch)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            self.close()
            return
        self._decoder.unread += listener.scratch[:size]
        self._in_line = True
        listener.line.append(self)
        listener.on_readable()

    def take_frame(self) -> bytes | None:
        """Decode one frame or command. Then go to the back of the line, or back to reading."""
        self._in_line = False
        try:
            item = self._decoder.take()
        except zmtp.ProtocolError as error:
            if isinstance(error, zmtp.MultipartError):
                [refusal] = pack_frames([SessionRefused.of(InvalidInput(str(error)))])
                self.writer.write(zmtp.encode_frame(refusal))
            self.cut_off(str(error))
            return None
        if item is not None and self._decoder.unread:
            self._in_line = True
            self._listener.line.append(self)
        elif self._paused:
            self._paused = False
            self._listener.loop.add_reader(self._socket, self.read)
        if isinstance(item, zmtp.ZmtpCommand):
            if item.name == zmtp.PING:  # from a libzmq peer that has heartbeats on
                self.write(zmtp.ZmtpCommand(zmtp.PONG, item.data[_PING_CONTEXT]).encode())
            return None
        self.has_spoken |= item is not None
        return item

    def write(self, data: bytes) -> None:
        self.writer.write(data)
        if len(self.writer.unsent) > limits.FRAME_BYTES:
            self._listener.limit_unsent(self.owner)

    def cut_off(self, reason: str) -> None:
        """Close with ZMTP's ERROR command. Unlike `refused`, it lets a client try again."""
        self._listener.table.warn_cut_off(f"{user_name(self._uid)}'s {self.peer.address}", reason)
        text = reason.encode()
        self.writer.write(zmtp.ZmtpCommand(zmtp.ERROR, bytes([len(text)]) + text).encode())
        self.close()

    def close(self) -> None:
        listener = self._listener
        if self._in_line:
            listener.line.remove(self)
        listener.bursting.discard(self)
        del listener.connections[self.peer.route]
        listener.table.remove(self)
        listener.loop.remove_reader(self._socket)
        self.writer.stop()
        self._socket.close()


@contextlib.contextmanager
def _umask(mask: int) -> Iterator[None]:
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)
