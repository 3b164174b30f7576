"""How a guard, or an inner `ftbus run`, talks to the `ftbus run` above it.

It sends lines of JSON to a socket in the wrapper's folder: `GuardAttached` first, `IncidentHandled`
when its `on_fault` chooses to run on, and an `Ending` when it ends its rank. The two sides may be
of different releases, so each message stays an array of its tag and its fields, in this order.
"""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path

import msgspec

from ftbus.workload import processes
from ftbus.workload.identity import Identity
from ftbus.workload.launch import GUARDS_SOCKET, TERMINATED_FILE, WRAPPER_FOLDER
from ftbus.workload.rules import Ending

CALLBACK_S = 10.0  # how long a guard's `on_fault` may take to decide
_POLL_S = 0.005


class GuardAttached(msgspec.Struct, tag="attach", array_like=True):
    """A guard's first message."""

    decides: bool  # it has an `on_fault`, which the wrapper must wait for
    same_rank: bool  # it is the wrapper's own rank, and not one that a wrapped launcher started


class IncidentHandled(msgspec.Struct, tag="spare", array_like=True):
    """The guard's program runs on in spite of the alarms with this `Alarm.incident`."""

    incident: str


class IncidentPassedUp(msgspec.Struct, tag="recover", array_like=True):
    """The guard leaves the alarms with this `Alarm.incident` to its wrapper, which recovers."""

    incident: str


GuardMessage = GuardAttached | IncidentHandled | IncidentPassedUp | Ending


class WrapperChannel:
    """The sending end. With no wrapper above on this node, it does nothing."""

    def __init__(self, identity: Identity) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self.same_rank = False  # the wrapper above is this very rank
        with contextlib.suppress(KeyError, OSError):
            self._socket.connect(f"{os.environ[WRAPPER_FOLDER]}/{GUARDS_SOCKET}")
            self.same_rank = identity.inherited

    @property
    def terminated(self) -> bool:
        """Whether the wrapper above has been told from outside to end."""
        folder = os.environ.get(WRAPPER_FOLDER)
        return bool(folder and os.access(Path(folder, TERMINATED_FILE), os.F_OK))

    def send(self, message: GuardMessage) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(msgspec.json.encode(message) + b"\n")

    def close(self) -> None:
        # A forked data loader has a copy, so closing alone would not tell the wrapper.
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class ConnectedGuard(msgspec.Struct, eq=False):
    """What one guard has told the wrapper so far."""

    pid: int
    decides: bool = False
    same_rank: bool = False
    handled: set[str] = msgspec.field(default_factory=set)
    passed_up: set[str] = msgspec.field(default_factory=set)
    ended: bool = False


class GuardServer:
    """The wrapper's end, which keeps the guards that are connected to it.

    `on_end` is called with an ending and `same_rank` when the wrapper's own rank ends, or the last
    of the ranks under a wrapped launcher does. `on_change` is called when one comes or goes.
    """

    def __init__(
        self, on_end: Callable[[Ending, bool], None], on_change: Callable[[], None]
    ) -> None:
        self.attached: set[ConnectedGuard] = set()
        self.had_same_rank = False  # a guard of the wrapper's own rank has attached, at some time
        self._on_end, self._on_change = on_end, on_change

    async def serve(self, listener: socket.socket) -> None:
        await asyncio.start_unix_server(self._read, sock=listener, backlog=socket.SOMAXCONN)

    async def _read(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.attached.add(guard := ConnectedGuard(struct.unpack("3i", peer)[0]))
        self._on_change()
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            async for line in reader:
                with contextlib.suppress(msgspec.DecodeError):  # it may be of a later release
                    self._receive(guard, msgspec.json.decode(line, type=GuardMessage))
        self.attached.discard(guard)
        self._on_change()

    def _receive(self, guard: ConnectedGuard, message: GuardMessage) -> None:
        match message:
            case GuardAttached(decides, same_rank):
                guard.decides, guard.same_rank = decides, same_rank
                self.had_same_rank |= same_rank
            case IncidentHandled(incident):
                guard.handled.add(incident)
            case IncidentPassedUp(incident):
                guard.passed_up.add(incident)
            case Ending():
                guard.ended = True
                if guard.same_rank or all(each.ended for each in self.attached):
                    self._on_end(message, guard.same_rank)

    async def all_handle(self, incident: str) -> bool:
        """Wait for the guards' callbacks, and return whether all of them chose to run on."""
        guards = list(self.attached)
        if not any(guard.decides for guard in guards):
            return False

        def deciding(guard: ConnectedGuard) -> bool:
            answered = incident in guard.handled or incident in guard.passed_up
            done = guard not in self.attached or guard.ended or answered
            process = None if done else processes.look_up(guard.pid)
            return process is not None and not process.stopped

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CALLBACK_S):
                while any(map(deciding, guards)):
                    await asyncio.sleep(_POLL_S)
        return all(incident in guard.handled for guard in guards)
