"""The listening socket, which limits the connections that have shown no token."""

import contextlib
import socket
from typing import Any

import ftbus
from ftbus.cli.options import ListenAddress

_MOST_STRANGERS = 512
# The event loop accepts this many connections at a time, and reads from them a few turns later.
BACKLOG = 128

Address = tuple[str, int]


class Listener(socket.socket):
    """Holds the connections that have shown no token, and cuts off the oldest for a newcomer.

    Otherwise any user of the host could take all the server's files and memory. It is done here,
    because the HTTP server never hears of a connection that does not finish its TLS handshake.
    """

    def __init__(self, address: ListenAddress) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__(fileno=socket.create_server(address, family=family).detach())
        except (OSError, UnicodeError) as error:
            raise ftbus.BusError(f"cannot listen on {address}: {error}") from None
        # Connections inherit this. Without it, each body waits 40 ms for its header's ACK.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._strangers: dict[tuple[Address, Address], socket.socket] = {}  # by both their ends

    def accept(self) -> tuple[socket.socket, Any]:
        connection, client = super().accept()
        ends = client[:2], connection.getsockname()[:2]
        self._strangers.pop(ends, None)  # one that has been closed, whose place it must not take
        self._strangers[ends] = connection
        if len(self._strangers) > _MOST_STRANGERS:
            with contextlib.suppress(OSError):  # it may be closed already
                self._strangers.pop(next(iter(self._strangers))).shutdown(socket.SHUT_RDWR)
        return connection, client

    def trust(self, client: Address, server: Address) -> None:
        """Never cut off the connection between these two ends."""
        self._strangers.pop((client, server), None)
