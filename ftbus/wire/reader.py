"""Drives a plain non-blocking ZeroMQ socket from asyncio, which is faster than zmq.asyncio."""

import asyncio
import os
from collections.abc import Callable

import zmq

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that take them.
NOBLOCK = int(zmq.NOBLOCK)
SNDMORE = int(zmq.SNDMORE)
_POLLIN = int(zmq.POLLIN)


class Reader:
    """Calls `read` whenever the socket has a message.

    ZeroMQ's descriptor is edge-triggered, and any call on the socket can swallow the edge. So
    `read` need not drain the socket, but whoever sends outside `read` must call `check_soon`.
    """

    def __init__(self, socket: zmq.Socket[bytes], read: Callable[[], None]) -> None:
        self._socket = socket
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._descriptor = socket.fileno()
        self._due: asyncio.Handle | None = None
        self._open = True
        self._loop.add_reader(self._descriptor, self.check)
        self.check_soon()

    def readable(self) -> bool:
        events: int = self._socket.get(zmq.EVENTS)  # type: ignore[assignment]
        return bool(events & _POLLIN)

    def check(self) -> None:
        if self._open and self.readable():
            try:
                self._read()
            finally:
                if self._open and self.readable():
                    self.check_soon()

    def check_soon(self) -> None:
        if self._due is None and self._open:
            self._due = self._loop.call_soon(self._check_when_due)

    def _check_when_due(self) -> None:
        self._due = None
        self.check()

    def close(self) -> None:
        """Stop reading, and close the socket."""
        # A forked child shares its parent's epoll set, and must leave it alone.
        if self._open and os.getpid() == self._pid:
            self._open = False
            self._loop.remove_reader(self._descriptor)
            self._socket.close()
