"""Writes to an ordinary non-blocking socket from asyncio."""

import asyncio
import os
import socket
from collections.abc import Callable


class SocketWriter:
    """Sends at once what the kernel will take, and holds the rest in `unsent` until it has room.

    Bytes that can never be sent are dropped. The socket's reader will find the connection's end,
    and only after the peer's last frames, which asyncio's own transports would throw away.
    """

    def __init__(
        self, connection: socket.socket, on_error: Callable[[OSError], None] | None = None
    ) -> None:
        self.unsent = bytearray()
        self._socket = connection
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()  # a forked child shares the socket, and must leave it alone

    def write(self, data: bytes) -> None:
        if not self.unsent:
            if not (data := data[self._try_sending(data) :]):
                return
            self._loop.add_writer(self._socket, self._write_unsent)
        self.unsent += data

    def _write_unsent(self) -> None:
        del self.unsent[: self._try_sending(self.unsent)]
        if not self.unsent:
            self.stop()

    def _try_sending(self, data: bytes | bytearray) -> int:
        """Return how many bytes are dealt with."""
        if os.getpid() != self._pid:
            return len(data)
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            if self._on_error:
                self._on_error(error)
            return len(data)

    def stop(self) -> None:
        """Stop waiting for room. Call it before the socket is closed."""
        self._loop.remove_writer(self._socket)
