"""Notices that a bound rank has gone without leaving, and whether that may be called a failure."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from ftbus.linux import pidfd_open
from ftbus_agents.node.ranks.registry import BoundSession, SessionRegistry

LEFT_UNSEEN = "it left while its agent was away"
RECONNECT_S = 15.0  # a rank that has lost its agent is back within this time
_POLL_S = 0.25
_LEAVE_DELAY_S = 0.02  # a rank's last requests may still be on their way when its process has gone
_STALL_S = 4.0  # if the agent pauses for longer, ranks may have given up on it
_MOST_PIDFDS = 256  # a session outlives its connection, so the socket's limits do not bound these


class ExitWatch:
    """Holds a pidfd for each rank, and polls those that have none.

    It calls `on_exit` for a rank that could have left and did not. If the rank may have ended well
    and been unable to say so, it calls `on_lost` instead, with the reason.
    """

    def __init__(
        self,
        sessions: SessionRegistry,
        on_exit: Callable[[BoundSession], None],
        on_lost: Callable[[BoundSession, str], None],
    ) -> None:
        self._sessions, self._on_exit, self._on_lost = sessions, on_exit, on_lost
        self._loop = asyncio.get_running_loop()
        self._pidfds: dict[BoundSession, int] = {}
        self._awake_at = time.monotonic()
        self._unsure_until = 0.0  # until then, a rank that ends unannounced may have ended well

    async def run(self) -> None:
        while True:
            self._detect_own_stall()
            for session in list(self._sessions.values()):
                self._check_alive(session)
            await asyncio.sleep(_POLL_S)

    def watch(self, session: BoundSession) -> None:
        """Hear of the process's end at once, if the kernel has pidfds."""
        if session not in self._pidfds and session.rank.pid and len(self._pidfds) < _MOST_PIDFDS:
            with contextlib.suppress(OSError):
                self._pidfds[session] = pidfd = pidfd_open(session.rank.pid)
                self._loop.add_reader(pidfd, self._process_ended, session)

    def forget(self, session: BoundSession) -> None:
        if (pidfd := self._pidfds.pop(session, None)) is not None:
            self._loop.remove_reader(pidfd)
            os.close(pidfd)

    def _detect_own_stall(self) -> None:
        now = time.monotonic()
        if now - self._awake_at > _STALL_S:
            # Ranks give up on an agent that is stopped, and then end without leaving.
            self._unsure_until = now + RECONNECT_S
        self._awake_at = now

    def _check_alive(self, session: BoundSession) -> None:
        """Poll a rank that has no pidfd: its process if that is visible, else its connection."""
        if session.rank.pid:
            if session not in self._pidfds and session.rank.process() is None:
                self._process_ended(session)
        elif session.client and session.client.open:
            session.connected_at = time.monotonic()
        elif time.monotonic() - session.connected_at > RECONNECT_S:
            self._on_lost(session, "its connection closed")

    def _process_ended(self, session: BoundSession) -> None:
        self.forget(session)
        self._loop.call_later(_LEAVE_DELAY_S, self._tell_unless_left, session)

    def _tell_unless_left(self, session: BoundSession) -> None:
        if not self._sessions.has(session):
            return
        self._detect_own_stall()
        if session.client is None or time.monotonic() < self._unsure_until:
            self._on_lost(session, LEFT_UNSEEN)
        else:
            self._on_exit(session)
