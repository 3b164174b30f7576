"""Drives a plain non-blocking ZeroMQ socket from asyncio, which is faster than zmq.asyncio."""

import asyncio
import os
from collections.abc import Callable

import zmq

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that take them.
NOBLOCK = int(zmq.NOBLOCK)
SNDMORE = int(zmq.SNDMORE)
_POLLIN = int(zmq.POLLIN)


class SocketReader:
    """Calls `read` whenever the socket may have a message. It may raise zmq.Again.

    ZeroMQ's descriptor is edge-triggered, and any call on the socket can swallow the edge. So
    `read` need not drain the socket, but whoever sends outside `read` must call `recheck`.

    While a `gate` says no, the socket is not readable. Whoever opens it must call `recheck` too.
    """

    def __init__(self, socket: zmq.Socket[bytes], read: Callable[[], None]) -> None:
        self._socket = socket
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._descriptor = socket.fileno()
        self._due: asyncio.Handle | None = None
        self._open = True
        self.gate: Callable[[], bool] | None = None
        self._loop.add_reader(self._descriptor, self.read_now)
        self.recheck()

    def readable(self) -> bool:
        events: int = self._socket.get(zmq.EVENTS)  # type: ignore[assignment]
        return bool(events & _POLLIN) and (self.gate is None or self.gate())

    def read_now(self) -> None:
        # Asking first whether there is a message would cost as much as receiving it.
        try:
            if self._open:
                self._read()
        except zmq.Again:
            pass
        finally:
            self.recheck()

    def recheck(self) -> None:
        """Schedule another read if a message is waiting, whose edge may have been swallowed."""
        if self._open and self._due is None and self.readable():
            self._due = self._loop.call_soon(self._read_when_due)

    def _read_when_due(self) -> None:
        self._due = None
        self.read_now()

    def close(self) -> None:
        """Stop reading, and close the socket."""
        # A forked child shares its parent's epoll set, and must leave it alone.
        if self._open and os.getpid() == self._pid:
            self._open = False
            self._loop.remove_reader(self._descriptor)
            self._socket.close()
