"""The listening side of the protocol, which brokers and agents share."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ftbus.errors import BusError
from ftbus.wire.addresses import socket_path
from ftbus.wire.frames import pack_frames
from ftbus.wire.messages import Envelope, Message
from ftbus.wire.peers import ConnectionTable, Peer
from ftbus.wire.unix import UnixListener

if TYPE_CHECKING:
    from ftbus.wire.tcp import TcpListener

# A turn that finds a command, or only part of a frame, is unseen by a caller that counts frames.
_EMPTY_TURNS_PER_READ = 64


class Router:
    """Listens on any number of addresses, and tells who sent each frame.

    It calls `read` when frames may be waiting, and `read` takes as many as it likes from `frames`.
    While `gate` says no, frames wait. Whoever opens the gate, or sends outside `read`, must then
    call `recheck`.
    """

    def __init__(self, read: Callable[[], None], table: ConnectionTable) -> None:
        self.gate: Callable[[], bool] = lambda: True
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._due: asyncio.Handle | None = None
        self._table = table
        self._unix = UnixListener(self._table, self._read_soon)
        self._tcp: TcpListener | None = None

    def _ensure_tcp(self) -> "TcpListener":
        if self._tcp is None:
            from ftbus.wire.tcp import TcpListener  # without TCP, libzmq is never loaded

            self._tcp = TcpListener(self._table, self._read)
            self._tcp.reader.gate = lambda: self.gate()
        return self._tcp

    def require_keys(self, secret_key: str, admits: Callable[[str], bool]) -> None:
        """Demand CURVE, with a key that `admits` knows, on the TCP addresses bound from now on."""
        self._ensure_tcp().require_keys(secret_key, admits)

    def bind(self, url: str, *, everyone: bool = False) -> str:
        """Listen on `url`, and return it with any port 0 filled in.

        A Unix socket is for its owner alone, unless it is for `everyone`.
        """
        try:
            if path := socket_path(url):
                self._unix.bind(path, everyone)
                return f"ipc://{path}"
            return self._ensure_tcp().bind(url)
        except OSError as error:
            raise BusError(f"cannot listen on {url}: {error.strerror}") from None

    def _read_soon(self) -> None:
        """Read at the loop's next turn, by when all Unix sockets that are ready have been read."""
        if self._due is None and self._unix.line and self.gate():
            self._due = self._loop.call_soon(self._read_when_due)

    def _read_when_due(self) -> None:
        self._due = None
        try:
            self._read()
        finally:
            self.recheck()

    def recheck(self) -> None:
        """Schedule a read if frames are waiting."""
        self._read_soon()
        if self._tcp:
            self._tcp.reader.recheck()

    def frames(self) -> Iterator[tuple[Peer, bytes]]:
        """Yield the frames that are waiting, from the peers in turn. A flood has no last one."""
        unix, tcp, empty_turns = self._unix, self._tcp, 0
        while empty_turns < _EMPTY_TURNS_PER_READ:
            if tcp and tcp.reader.readable():
                yield tcp.take_frame()
            else:
                tcp = None  # to ask libzmq again for each Unix frame would be costly
            if not unix.line:
                unix.read_bursts()
            if unix.line and self.gate():
                if taken := unix.take_frame():
                    yield taken
                else:
                    empty_turns += 1
            elif tcp is None:
                return

    def send(self, peer: Peer, messages: Sequence[Message | Envelope]) -> bool:
        """Return False if the peer has gone, or its queue is full because it does not read."""
        listener = self._ensure_tcp() if peer.uid is None else self._unix
        return listener.send(peer, pack_frames(messages))

    def close(self) -> None:
        """Close every socket. It may be called again, and from within `read`."""
        self.gate = lambda: False
        if self._due:
            self._due.cancel()
        # A forked child shares its parent's sockets and epoll set, and must leave them alone.
        if os.getpid() == self._pid:
            self._unix.close()
            if self._tcp:
                self._tcp.close()
