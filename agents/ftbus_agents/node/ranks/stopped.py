"""Acts for the ranks whose processes are stopped, and so can neither answer nor end themselves.

The agent answers roll calls for such a rank, and kills it when its attempt aborts, since its
launcher would wait long for it.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from ftbus.events.catalog import ranks
from ftbus.events.catalog.kind import MPI_SPACE
from ftbus.events.event import Draft, Event, Role
from ftbus.events.filters import quote
from ftbus.workload import processes
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.ranks.exits import RECONNECT_S
from ftbus_agents.node.ranks.registry import BoundSession, SessionRegistry

log = logging.getLogger(__name__)

_HANGS = f"space={MPI_SPACE},name={ranks.ROLL_CALLED.name}|{ranks.RANKS_HUNG.name}"
_MOST_JOBS_FOLLOWED = 32  # each takes one of the agent's streams; beyond that, one follows all
_POLL_S = 0.25
_ROLL_ANSWER_S = 5.0  # the least time between two answers for one stopped rank


class StoppedRanks:
    """Follows the roll calls and hangs of this node's jobs, so that no other job's reach it."""

    def __init__(
        self,
        sessions: SessionRegistry,
        bus: BusView,
        observing: bool,
        publish_for: Callable[[BoundSession, Draft], None],
    ) -> None:
        self._sessions, self._bus = sessions, bus
        self._observing, self._publish_for = observing, publish_for

    async def run(self) -> None:
        following: dict[str, asyncio.Task[None]] = {}  # by filter
        async with asyncio.TaskGroup() as tasks:
            while True:
                jobs = {session.rank.job for session in self._sessions.values()}
                wanted = {f"job={quote(job)},{_HANGS}" for job in jobs}
                wanted = wanted if len(jobs) <= _MOST_JOBS_FOLLOWED else {_HANGS}
                for filter in following.keys() - wanted:
                    following.pop(filter).cancel()
                for filter in wanted - following.keys():
                    follow = self._bus.follow(filter, self._on_event, RECONNECT_S, 2 * _POLL_S)
                    following[filter] = tasks.create_task(follow)
                await asyncio.sleep(_POLL_S)

    def _on_event(self, event: Event) -> None:
        if event.role == Role.PUBLISHER:  # a mere publisher may not have a rank killed
            return
        if ranks.ROLL_CALLED.matches(event):
            self._answer_roll_call(event)
        else:
            self.mark_aborting(event, event.id)

    def _answer_roll_call(self, call: Event) -> None:
        for session in self._sessions.hit_by(call):
            process, now = session.rank.process(), time.monotonic()
            if process and process.stopped and now > session.answered_at + _ROLL_ANSWER_S:
                session.answered_at = now
                answer = session.rank.draft(ranks.ROLL_ANSWERED, ranks.Pulse(stopped=True), call.id)
                self._publish_for(session, answer)

    def mark_aborting(self, event: Event, cause: str) -> None:
        """Note that an event's attempt is aborting, and kill its stopped ranks."""
        for session in self._sessions.hit_by(event):
            rank = session.rank
            if not (rank.observe or self._observing):
                session.abort_cause = None if rank.recovers else cause
                if (process := rank.process()) and process.state == "T":  # "t" is a debugger's
                    log.info("killing the stopped process %d of %s", rank.pid, rank.job)
                    processes.send(rank.pid, signal.SIGKILL)
