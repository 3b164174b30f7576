"""The process that makes every driver call, one at a time.

A call into libdcmi can block for ever or crash, and the library cannot be unloaded. So it lives
in a process that the daemon can throw away. This one imports only the standard library.
"""

import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ftbus.errors import BusError
from ftbus.prctl import die_with_parent
from ftbus_agents.npu.driver.interface import RESET_CALL_LIMIT_S, RESET_CALLS, Driver, DriverError
from ftbus_agents.npu.driver.outbox import LENGTH, Outbox, Reply
from ftbus_agents.npu.driver.sources import SimulatedChips, Source


class Server:
    def __init__(self, outbox: Outbox, parent: int, announce: Callable[[str], None]) -> None:
        self._outbox, self._parent, self._announce = outbox, parent, announce
        self._driver: Driver

    def answer(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._announce(method)
        try:
            value = self._perform(method, arguments)
        except DriverError as error:
            value = error
        except (BusError, OSError) as error:  # the simulator's folder is damaged
            value = DriverError(method, str(error))
        self._outbox.send(Reply(value))

    def _perform(self, method: str, arguments: tuple[Any, ...]) -> object:
        if method == "hello":  # lets the daemon time the driver apart from the interpreter's start
            return None
        if method == "open":
            self._driver = _load(arguments[0], self._announce)
            return self._driver.open()
        if method == "subscribe":
            return self._driver.subscribe(self._outbox.add)
        if method in RESET_CALLS:
            with _outliving(self._parent):
                return getattr(self._driver, method)(*arguments)
        return getattr(self._driver, method)(*arguments)


def _load(source: Source, announce: Callable[[str], None]) -> Driver:
    # Each worker pays only for the driver that it uses.
    if isinstance(source, SimulatedChips):
        from ftbus_agents.npu.driver.simulator import Simulator

        return Simulator(source.folder)
    from ftbus_agents.npu.driver.dcmi import Dcmi

    return Dcmi(source.library, announce)


def _die_with(parent: int) -> None:
    """The kernel sees to it, so it works in the middle of a hung call too."""
    die_with_parent()
    if os.getppid() != parent:
        os._exit(0)


@contextmanager
def _outliving(parent: int) -> Iterator[None]:
    """A reset takes chips off the bus and puts them back. Dying in between would strand them."""
    signal.alarm(RESET_CALL_LIMIT_S)  # its default action ends the process
    die_with_parent(0)
    try:
        yield
    finally:
        _die_with(parent)
        signal.alarm(0)


def main() -> None:
    parent, peer_fd, note_fd = map(int, sys.argv[1:])
    _die_with(parent)
    # A service manager signals the whole group. The daemon decides when its worker ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for fd in (peer_fd, note_fd):
        os.set_inheritable(fd, False)  # libdcmi starts shells

    def announce(call: str) -> None:
        os.pwrite(note_fd, call.encode() + b"\0", 0)

    peer = socket.socket(fileno=peer_fd)
    outbox = Outbox(peer)
    threading.Thread(target=outbox.forward_callbacks, daemon=True).start()
    server, requests = Server(outbox, parent, announce), peer.makefile("rb")
    with suppress(ConnectionError):
        while header := requests.read(LENGTH.size):
            server.answer(*pickle.loads(requests.read(*LENGTH.unpack(header))))
    os._exit(0)  # the driver's thread must not call into an interpreter that is shutting down


if __name__ == "__main__":
    main()
