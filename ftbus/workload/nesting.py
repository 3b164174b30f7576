"""How guards talk to the `ftbus run` above them: lines of JSON on a socket in its folder.

A guard says `attach` with whether it has a callback and whether it is the wrapper's own rank,
`spare` for an incident that its callback has dealt with, and `end` when it ends its rank.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftbus.workload import processes
from ftbus.workload.identity import Identity
from ftbus.workload.launch import GUARDS_SOCKET, WRAPPER_FOLDER
from ftbus.workload.rules import EVACUATED, Ending, report_of
from ftbus.workload.session import Session

CALLBACK_S = 10.0  # how long a guard's `on_fault` may take to decide
_LOOK_S = 0.005


class WrapperLine:
    """The guard's end, or an inner wrapper's. With no wrapper on this node it does nothing."""

    def __init__(self, identity: Identity) -> None:
        self._socket: socket.socket | None = None
        if folder := os.environ.get(WRAPPER_FOLDER):
            line = socket.socket(socket.AF_UNIX)
            try:
                line.connect(f"{folder}/{GUARDS_SOCKET}")
                self._socket = line
            except OSError:
                line.close()
        self.same_rank = identity.inherited and self._socket is not None

    async def report_ending(self, session: Session, ending: Ending, *, answered: bool) -> None:
        """A wrapper reports for its rank, except in an evacuation, which is conducted from here."""
        if not answered and (not self.same_rank or ending.status == EVACUATED):
            session.say(f"ending: {ending.reason}")
            await session.report(report_of(ending), ending.reason, ending.cause)
        self.tell("end", *ending)

    def tell(self, what: str, *details: object) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.sendall(json.dumps([what, *details]).encode() + b"\n")

    def close(self) -> None:
        if self._socket:
            # A forked data loader has a copy, so closing alone would not tell the wrapper.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()


@dataclass(eq=False, slots=True)
class _Attached:
    pid: int
    decides: bool = False
    same_rank: bool = False
    spared: set[str] = field(default_factory=set)
    ending: Ending | None = None
    gone: bool = False


class Guards:
    """The wrapper's end. `on_end` hears of the guards' own endings, once all have ended."""

    def __init__(self, on_end: Callable[[Ending, bool], None]) -> None:
        self._on_end = on_end
        self._attached: set[_Attached] = set()

    def __bool__(self) -> bool:
        return bool(self._attached)

    @property
    def runs_the_rank(self) -> bool:
        return any(guard.same_rank for guard in self._attached)

    async def serve(self, listener: socket.socket) -> None:
        await asyncio.start_unix_server(self._attend, sock=listener, backlog=socket.SOMAXCONN)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        guard = _Attached(struct.unpack("3i", peer)[0])
        self._attached.add(guard)
        try:
            with contextlib.suppress(OSError, ValueError, TypeError):
                async for line in reader:
                    self._hear(guard, json.loads(line))
        finally:
            guard.gone = True
            self._attached.discard(guard)
            writer.close()

    def _hear(self, guard: _Attached, message: Any) -> None:
        match message:
            case ["attach", decides, same_rank]:
                guard.decides, guard.same_rank = decides, same_rank
            case ["spare", incident]:
                guard.spared.add(incident)
            case ["end", status, reason, cause]:
                guard.ending = Ending(status, reason, cause)
                if guard.same_rank or all(each.ending for each in self._attached):
                    self._on_end(guard.ending, guard.same_rank)

    async def spare(self, incident: str) -> bool:
        """Whether the callbacks of all the guards chose to run on."""
        guards = list(self._attached)
        if not any(guard.decides for guard in guards):
            return False

        def deciding(guard: _Attached) -> bool:
            if guard.gone or guard.ending or incident in guard.spared:
                return False
            process = processes.look_up(guard.pid)
            return process is not None and not process.stopped

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CALLBACK_S):
                while any(map(deciding, guards)):
                    await asyncio.sleep(_LOOK_S)
        return all(incident in guard.spared for guard in guards)


def read_step(path: Path) -> int | None:
    """The number that a program may have written into its progress file."""
    try:
        with path.open("rb") as file:
            return int(file.read(18))
    except (OSError, ValueError):
        return None
