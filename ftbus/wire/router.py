"""The listening side of the protocol, which brokers and agents share."""

import contextlib
import os
import pwd
import stat
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from ftbus import limits
from ftbus.errors import BusError
from ftbus.locks import exclusive_lock
from ftbus.wire.addresses import socket_path
from ftbus.wire.frames import pack_frames
from ftbus.wire.messages import Envelope, Message
from ftbus.wire.reader import NOBLOCK, SNDMORE, SocketReader

_KEY_PREFIX = "key:"


class Peer(NamedTuple):
    """One connection. A client can choose its route, so the other fields identify it too."""

    route: bytes  # ZeroMQ's routing id
    address: str  # "localhost:uid:gid:pid" on a Unix socket
    key: str | None = None  # its CURVE public key

    @property
    def uid(self) -> int | None:
        return self._credential(1)

    @property
    def pid(self) -> int | None:
        return self._credential(3)

    def _credential(self, position: int) -> int | None:
        """Read one of the numbers that libzmq, from the kernel, puts in a Unix address."""
        parts = self.address.split(":")
        return int(parts[position]) if len(parts) == 4 and parts[0] == "localhost" else None


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Router:
    """One ROUTER socket on any number of addresses, which tells who sent each frame.

    It calls `read` when frames may be waiting, and `read` takes them from `frames`.
    """

    def __init__(self, read: Callable[[], None]) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.linger = 0
        self._cleanup = contextlib.ExitStack()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.maxmsgsize = limits.FRAME_BYTES
        self._socket.rcvhwm = 16
        self._socket.sndhwm = 4096  # a stream's whole credit, in frames of one small event
        self._socket.backlog = 4096
        self._socket.tcp_keepalive = 1
        self._curve = False
        self.reader = SocketReader(self._socket, read)

    def require_keys(self, secret_key: str, admits: Callable[[str], bool]) -> None:
        """Demand CURVE, with a key that `admits` knows, on the addresses bound from now on."""
        # libzmq asks this socket about each key, by the ZeroMQ Authentication Protocol.
        zap = self._context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")

        def answer() -> None:
            version, request, *_, public = zap.recv_multipart(NOBLOCK)
            key = z85.encode(public).decode()
            status = b"200" if admits(key) else b"400"
            zap.send_multipart([version, request, status, b"", (_KEY_PREFIX + key).encode(), b""])

        self._cleanup.callback(SocketReader(zap, answer).close)
        self._socket.curve_server = True
        self._socket.curve_secretkey = secret_key.encode()
        self._curve = True

    def bind(self, url: str, *, everyone: bool = False) -> str:
        """Listen on `url`, and return it with any port 0 filled in.

        A Unix socket is for its owner alone, unless it is for `everyone`.
        """
        try:
            if path := socket_path(url):
                self._bind_path(path, everyone)
            else:
                self._socket.ipv6 = "[" in url
                self._socket.bind(url.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise BusError(f"cannot listen on {url}: {zmq.strerror(error.errno or 0)}") from None
        except OSError as error:
            raise BusError(f"cannot listen on {url}: {error.strerror}") from None
        self.reader.recheck()
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _bind_path(self, path: Path, everyone: bool) -> None:
        with _umask(0o022 if everyone else 0o077):
            path.parent.mkdir(parents=True, exist_ok=True)
        # ZeroMQ removes whatever is at the path: another daemon's socket, or somebody's file.
        if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
            raise BusError(f"cannot listen on {path}: it exists, and is not a socket")
        self._cleanup.enter_context(exclusive_lock(Path(f"{path}.lock"), f"the socket {path}"))
        with _umask(0o111 if everyone else 0o177):
            self._socket.bind(f"ipc://{path}")
        self._cleanup.callback(path.unlink, missing_ok=True)

    def frames(self) -> Iterator[tuple[Peer, bytes]]:
        """Yield the frames that are waiting, from the peers in turn."""
        receive = self._socket.recv
        while self.reader.readable():
            route = receive(NOBLOCK)
            frame = receive(NOBLOCK, copy=False)
            if frame.more:
                while receive(NOBLOCK, copy=False).more:
                    pass
                yield self._peer(route, frame), b""  # multipart is not part of the protocol
            else:
                yield self._peer(route, frame), frame.bytes

    def _peer(self, route: bytes, frame: zmq.Frame) -> Peer:
        address = _property(frame, "Peer-Address")
        if not self._curve or address.startswith("localhost:"):
            return Peer(route, address)
        return Peer(route, address, _property(frame, "User-Id").removeprefix(_KEY_PREFIX))

    def send(self, peer: Peer, messages: Sequence[Message | Envelope]) -> bool:
        """Return False if the peer has gone, or its queue is full because it does not read."""
        try:
            for frame in pack_frames(messages):
                self._socket.send(peer.route, NOBLOCK | SNDMORE)
                self._socket.send(frame, NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self.reader.close()
        self._cleanup.close()
        self._context.term()


def _property(frame: zmq.Frame, name: str) -> str:
    try:
        return str(frame.get(name))
    except (zmq.ZMQError, UnicodeDecodeError):
        return ""


@contextlib.contextmanager
def _umask(mask: int) -> Iterator[None]:
    previous = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous)
