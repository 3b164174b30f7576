"""Runs the worker process, which makes every driver call, one at a time.

A call into libdcmi can block for ever or crash, and the library cannot be unloaded. So the library
lives in a process that the agent can kill and replace. That process imports nothing heavy, so that
it starts quickly and stays small. supervisor.py is the agent's end of it.
"""

import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import cast

from ftbus.errors import BusError
from ftbus.linux import die_with_parent
from ftbus_agents.npu.driver import messages
from ftbus_agents.npu.driver.config import DriverConfig, SimulatedChips
from ftbus_agents.npu.driver.interface import Driver, DriverError, FaultEvent
from ftbus_agents.npu.driver.messages import LENGTH, CallResult, DriverCall

_HOLD_REPEATS_S = 0.1
_GAP_BETWEEN_BATCHES_S = 0.001  # bounds what a flapping code can cost the agent
_MAX_WAITING = 4096  # beyond this the oldest event is lost, and the next poll makes up for it


class EventSender:
    """Sends fault events and call results to the agent, in the order in which they happened.

    A faulty chip can repeat one code in a flood. So an event that says something new is sent at
    once, while repeats wait for a moment and leave as one event with a count. The driver's thread
    calls `add`, the main thread calls `send`, and a third thread runs `forward_events`.
    """

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._sending = threading.Lock()  # keeps the frames of the two threads whole and in order
        # This lock is never held during a send, so a slow agent cannot stall the driver's thread.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: dict[tuple[int, int, int], FaultEvent] = {}  # by chip, code and assertion
        self._latest: dict[tuple[int, int], FaultEvent] = {}  # by chip and code
        self._has_urgent = False

    def add(self, event: FaultEvent) -> None:
        key = event.logic_id, event.code, event.assertion
        with self._lock:
            was_empty = not self._waiting
            # A repeat moves to the end, so that a code's latest state is always sent last.
            if earlier := self._waiting.pop(key, None):
                event.count += earlier.count
            self._waiting[key] = event
            if len(self._waiting) > _MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
            is_urgent = self._is_urgent(event)
            self._has_urgent |= is_urgent
            if is_urgent or was_empty:
                self._changed.notify()

    def _is_urgent(self, event: FaultEvent) -> bool:
        """Remember the event, and say whether it is new rather than a quick repeat."""
        if len(self._latest) > _MAX_WAITING:
            self._latest.clear()
        before = self._latest.get((event.logic_id, event.code))
        self._latest[event.logic_id, event.code] = event
        return (
            before is None
            or before.assertion != event.assertion
            or event.received - before.received > _HOLD_REPEATS_S
        )

    def send(self, result: CallResult | None = None) -> None:
        """Send every waiting event, and then the result."""
        with self._sending:
            with self._lock:
                batch: list[FaultEvent | CallResult] = list(self._waiting.values())
                self._waiting, self._has_urgent = {}, False
            if result:
                batch.append(result)
            if batch:
                self._peer.sendall(messages.frame(batch))

    def forward_events(self) -> None:
        """Send events as they come. On its own thread, this goes on while a driver call hangs."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                self._changed.wait_for(lambda: self._has_urgent, _HOLD_REPEATS_S)
            try:
                self.send()
            except ConnectionError:
                return
            time.sleep(_GAP_BETWEEN_BATCHES_S)


class CallHandler:
    """Makes the calls that the agent asks for, on the driver that the "open" call loaded."""

    def __init__(self, sender: EventSender, parent: int, announce: Callable[[str], None]) -> None:
        self._sender, self._parent, self._announce = sender, parent, announce
        self._driver: Driver

    def answer(self, call: DriverCall[object]) -> None:
        self._announce(call.method)
        try:
            value = self._perform(call)
        except DriverError as error:
            value = error
        except (BusError, OSError) as error:  # the simulator's folder is damaged
            value = DriverError(call.method, str(error))
        self._sender.send(CallResult(value))

    def _perform(self, call: DriverCall[object]) -> object:
        if call == messages.HELLO:
            return None
        if call == messages.SUBSCRIBE:
            return self._driver.subscribe(self._sender.add)
        if call.method == "open":
            self._driver = _load_driver(cast(DriverConfig, call.arguments[0]), self._announce)
            return self._driver.open()
        is_reset = call.method in messages.RESET_CALLS
        with _surviving_parent(self._parent) if is_reset else nullcontext():
            return getattr(self._driver, call.method)(*call.arguments)


def _load_driver(config: DriverConfig, announce: Callable[[str], None]) -> Driver:
    # The imports are here so that each worker loads only the driver that it uses.
    if isinstance(config, SimulatedChips):
        from ftbus_agents.npu.driver.simulator import SimulatedDriver

        return SimulatedDriver(config.folder)
    from ftbus_agents.npu.driver.dcmi import DcmiDriver

    return DcmiDriver(config, announce)


def _die_with(parent: int) -> None:
    """Have the kernel kill this process when the agent dies, even during a hung call."""
    die_with_parent()
    if os.getppid() != parent:  # the agent died before the request was made
        os._exit(0)


@contextmanager
def _surviving_parent(parent: int) -> Iterator[None]:
    """Let this process outlive the agent for the length of a reset call, within a time limit.

    A reset takes chips off the bus and puts them back. Dying in between would leave them off.
    """
    signal.alarm(messages.RESET_CALL_LIMIT_S)  # its default action ends the process
    die_with_parent(0)  # signal 0 cancels the request
    try:
        yield
    finally:
        _die_with(parent)
        signal.alarm(0)


def main() -> None:
    parent, peer_fd, call_name_fd = map(int, sys.argv[1:])
    _die_with(parent)
    # A service manager signals the whole group. The agent decides when its worker ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for fd in (peer_fd, call_name_fd):
        os.set_inheritable(fd, False)  # libdcmi starts shells, which must not keep these open

    def announce(call: str) -> None:
        # The agent reads this shared memory to name the call in which a worker hung or crashed.
        os.pwrite(call_name_fd, call.encode() + b"\0", 0)

    peer = socket.socket(fileno=peer_fd)
    sender = EventSender(peer)
    threading.Thread(target=sender.forward_events, daemon=True).start()
    handler, requests = CallHandler(sender, parent, announce), peer.makefile("rb")
    with suppress(ConnectionError):
        while header := requests.read(LENGTH.size):
            handler.answer(pickle.loads(requests.read(*LENGTH.unpack(header))))
    os._exit(0)  # the driver's thread must not call into an interpreter that is shutting down


if __name__ == "__main__":
    main()
