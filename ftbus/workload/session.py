"""A rank's standing on the bus: its binding, the events that it obeys, and what it says.

Nothing here raises because of the bus. While that is away, the rank hears nothing, and runs on.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from ftbus.client.bus import Bus
from ftbus.client.connection import Connection
from ftbus.client.subscription import Subscription
from ftbus.client.watch import Watch
from ftbus.errors import BusError, EventsMissed, Rejected
from ftbus.events.catalog import Kind, Note, Payload, ranks
from ftbus.events.catalog.npu import NPU_FAULT
from ftbus.events.catalog.scheduling import JOB_EVACUATE, JOB_RESCHEDULED
from ftbus.events.event import Event, Role
from ftbus.events.filters import quote
from ftbus.wire import messages
from ftbus.wire.events import decode, moment
from ftbus.workload import processes
from ftbus.workload.identity import Identity
from ftbus.workload.launch import Options
from ftbus.workload.rules import FAILURES, Audience

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Payload)

_FOLLOWED = (
    NPU_FAULT,
    JOB_EVACUATE,
    JOB_RESCHEDULED,
    ranks.FTB_MPI_PROCS_COMM_ERROR,
    ranks.ROLL_CALLED,
    ranks.STEP_AGREED,
    ranks.EVACUATION_ANSWERED,
)
_LATEST_START_S = 3600.0  # how long after its attempt's abort a rank may start, and still hear
_CONNECT_S = 5.0
_LOOK_S = 0.01
# An agent that has not had a rank's goodbye takes its exit for a crash.
_GOODBYE_S = 5.0
_LAST_WORDS_S = 1.0


class Session:
    def __init__(self, identity: Identity, options: Options) -> None:
        self.identity = identity
        self.listeners: list[Callable[[Event], None]] = []
        self.watched = False  # the agent can see this process, and so sees it end
        self.reported = False  # its last report has gone to the agent
        self._options = options
        self._agent_observes = False
        self._began = time.monotonic()
        self._replay_from = self._began - _lookback_s(identity)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._binding: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._bound = False
        self._refused = False
        self._warned = False
        self._stack = contextlib.AsyncExitStack()
        self._connection: Connection | None = None
        self._bus: Bus | None = None

    @property
    def observing(self) -> bool:
        return self._options.observe or self._agent_observes

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.up

    @property
    def node(self) -> str | None:
        welcome = self._connection.welcome if self._connection else None
        return welcome.node if welcome else None

    def now(self) -> float:
        return self._connection.now() if self._connection else time.time()

    def say(self, text: str) -> None:
        """The text may be a peer's, and must not steer the terminal."""
        who = "" if self.identity.rank is None else f"rank {self.identity.rank}: "
        log.warning("ftbus: %s%s", who, text if text.isprintable() else repr(text)[1:-1])

    def note(self, text: str) -> None:
        """Say what the wrapper above has not said already."""
        if not self.identity.inherited:
            self.say(text)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run until the session closes, at the longest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if isinstance(error, BusError):
                self._warn_once(str(error))
            else:
                log.error("ftbus: a part of the guard failed", exc_info=error)

    async def open(self) -> None:
        for doubt in self.identity.doubts:
            self.say(doubt)
        try:
            connection = Connection(self._options.url, self._options.credentials, "rank")
        except BusError as error:
            self._warn_once(str(error))
            return
        self._connection, self._bus = connection, Bus(connection)
        connection.on_node_change = self._bind_again
        connection.by_type[messages.RankHit] = lambda hit: self._hear(decode(hit.event))
        connection.by_type[messages.Unbound] = lambda message: self._on_refusal(message.reason)
        connection.parties[self] = None
        await self._stack.enter_async_context(connection.running())
        self._following = self.spawn(self._follow())
        self.spawn(self._warn_unless_connected())

    async def close(self) -> None:
        self._warned = True
        for task in list(self._tasks):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    async def settle(self) -> None:
        """Wait, but not for long, until the rank is bound or it is plain that it will not be."""
        connection = self._connection
        while connection and time.monotonic() < self._began + _CONNECT_S:
            if self._binding:
                await asyncio.wait([self._binding], timeout=_CONNECT_S)
                return
            tried_all = "no answer" not in connection.link.troubles.values()
            if connection.up or connection.failure or tried_all:
                return
            await asyncio.sleep(_LOOK_S)

    async def _warn_unless_connected(self) -> None:
        await self.settle()
        if self._connection and self._connection.node:
            await self._connection.wait_up(_CONNECT_S)
        elif self._connection and not self._connection.up:
            raise self._connection.failure or self._connection.link.unreachable()

    def _warn_once(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            self.note(f"{trouble}; the job runs on")

    def bus_back(self) -> None:
        if self._connection and self._connection.node is None:
            self._warn_once(f"{self._connection.link.url} is no node socket, so no chip is bound")

    def bus_away(self) -> None:
        self._warn_once("lost the bus")

    def _bind_again(self) -> None:
        assert self._connection is not None
        self._bound = False
        if self._connection.node is not None:
            self._agent_observes = self._connection.node.observe
            self._binding = self.spawn(self._bind(first=self._binding is None))

    async def _bind(self, first: bool) -> None:
        assert self._connection is not None
        identity = self.identity
        kind = messages.ListenRequest if identity.inherited else messages.BindRequest
        chips = identity.devices, identity.logic_ids
        request = kind(identity.job, identity.attempt, identity.rank, *chips, self._options.observe)
        try:
            reply = (await self._connection.ask_node(request, None)).read(messages.BindReply)
        except Rejected as error:
            self._on_refusal(str(error))
            return
        self._bound, self._refused = not identity.inherited, False
        self.watched = reply.watched
        if first and reply.doubt and not identity.doubts:
            self.say(reply.doubt)

    def _on_refusal(self, reason: str) -> None:
        if not self._refused:
            self.note(f"not bound: {reason}; the job runs on")
        self._bound, self._refused = False, True

    def _on_bus_clock(self, instant: float) -> float:
        return self.now() - (time.monotonic() - instant)

    def _obeys(self, event: Event) -> bool:
        assert self._connection is not None
        node, welcome = self._connection.node, self._connection.welcome
        user, role = (welcome.user, welcome.role) if welcome else (None, None)
        if node:
            user, role = node.user, Role.LOCAL
        audience = Audience(self.identity, user, role, self._on_bus_clock(self._began))
        # A rank that was refused the job's name is not that job, whatever it may read of it.
        return not self._refused and audience.obeys(event)

    def _hear(self, event: Event) -> None:
        if self._obeys(event):
            for listener in self.listeners:
                listener(event)

    async def _follow(self) -> None:
        reused: bool | None = None
        async for event in self.events([*FAILURES, *(kind.name for kind in _FOLLOWED)]):
            past = event.stored.timestamp() < self._on_bus_clock(self._began)
            if past and reused is None:
                reused = await self._has_run_before()
            for listener in () if past and reused else self.listeners:
                listener(event)

    async def _has_run_before(self) -> bool:
        """If this very rank has come and gone, it is not late: the attempt's name is reused."""
        assert self._connection is not None
        identity, began = self.identity, self._on_bus_clock(self._began)
        wanted = f"job={quote(identity.job)},name={ranks.RANK_LEFT.name}"
        if identity.rank is not None:
            wanted += f",rank={identity.rank}"
        since = moment(self._on_bus_clock(self._replay_from))
        with contextlib.suppress(EventsMissed):
            async with Subscription(self._connection, wanted, since, None, False) as events:
                async for left in events:
                    if left.attempt == identity.attempt and left.stored.timestamp() < began:
                        return True
        return False

    async def events(self, names: Sequence[str]) -> AsyncGenerator[Event, None]:
        """The attempt's events of these names, from its beginning."""
        if self._connection is None:
            return
        await self._connection.wait_up(None)
        wanted = f"job={quote(self.identity.job)},name={'|'.join(names)}"
        since = moment(self._on_bus_clock(self._replay_from))
        async with Subscription(self._connection, wanted, since, None, True) as events:
            while True:
                with contextlib.suppress(EventsMissed):
                    if self._obeys(event := await anext(events)):
                        yield event

    def watch(self, filter: str) -> Watch:
        """Only while `connected`."""
        assert self._connection is not None
        return Watch(self._connection, filter)

    def publish(
        self,
        kind: Kind[P],
        payload: P,
        *,
        cause: str | None = None,
        about: Sequence[int] | None = None,
        attempt: str | None = None,
    ) -> asyncio.Task[Event | None]:
        """About this rank, unless `about` names others. The task gives the event once stored."""
        identity = self.identity
        own = () if identity.rank is None else (identity.rank,)
        draft = kind.draft(
            payload,
            job=identity.job,
            attempt=attempt or identity.attempt,
            ranks=own if about is None else about,
            cause=cause,
        )

        async def send() -> Event | None:
            if self._bus is None or self._refused:
                return None
            return await self._bus.send(draft, timeout=None)

        return self.spawn(send())

    async def report(self, kind: Kind[Note], reason: str, cause: str | None = None) -> None:
        """The rank's one last report. Its agent takes charge of it, so no broker is waited for."""
        if self._following and kind.name in FAILURES:
            self._following.cancel()  # or each rank would be sent the report of every other
        await self.settle()
        if self._bound:
            await self._ask(messages.ReportRequest(kind.name, reason, cause), _LAST_WORDS_S)
            self.reported = True
        elif self.connected:
            stored = self.publish(kind, Note(reason=reason), cause=cause)
            await asyncio.wait([stored], timeout=_LAST_WORDS_S)

    async def leave(self, reason: str, *, in_haste: bool = False, stuck: bool = False) -> None:
        """End the binding. `stuck` says that processes below this one could not be killed."""
        await self.settle()
        if self._bound:
            goodbye = messages.LeaveRequest(reason, stuck)
            await self._ask(goodbye, _LAST_WORDS_S if in_haste else _GOODBYE_S)
        elif self._connection and not self._connection.up and not self._connection.node:
            self._warn_once(str(self._connection.link.unreachable()))

    async def _ask(self, request: messages.Request, timeout: float) -> None:
        assert self._connection is not None
        try:
            await self._connection.ask_node(request, timeout)
        except BusError as error:
            self._warn_once(str(error))


def _lookback_s(identity: Identity) -> float:
    """How far back the attempt's events may lie. What is older is another run's, of that name."""
    if identity.attempt is None:
        return 0.0
    if identity.attempt_is_unique:
        return _LATEST_START_S
    launch = processes.look_up(os.getppid() if identity.launcher_sign else os.getpid())
    return min(launch.age_s, _LATEST_START_S) if launch else 0.0
