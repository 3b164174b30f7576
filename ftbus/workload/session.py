"""A rank's connection to the bus: its binding, the events that it obeys, and what it publishes.

Nothing here raises because of the bus. While that is away, the rank hears nothing, and runs on.
"""

import asyncio
import contextlib
import logging
import os
import time
from _blake2 import blake2b  # as hashlib would, which also loads OpenSSL into every wrapper
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ftbus.client.bus import Bus
from ftbus.client.connection import Connection
from ftbus.client.subscription import SharedSubscription, Subscription
from ftbus.client.watch import Watch
from ftbus.errors import BusError, EventsMissed, Rejected
from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.kind import P
from ftbus.events.catalog.recovery import RECOVERY_PLANNED
from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED, JOB_EVACUATE, JOB_RESCHEDULED
from ftbus.events.event import Draft, Event, Role
from ftbus.events.filters import quote
from ftbus.health import PROBLEM_KINDS, read_problem
from ftbus.launches import with_launches
from ftbus.wire import messages
from ftbus.wire.events import decode, event_ids, from_draft, moment
from ftbus.workload import chips, launchers, processes, rules
from ftbus.workload.identity import Identity
from ftbus.workload.launch import GENERATION, Options

log = logging.getLogger(__name__)

_FOLLOWED = (
    *(*PROBLEM_KINDS, JOB_EVACUATE, JOB_RESCHEDULED),
    *(ranks.ROLL_CALLED, ranks.ROLL_DISMISSED, ranks.STEP_AGREED, ranks.EVACUATION_ANSWERED),
)
_LATEST_START_S = 3600.0  # how long after its attempt's abort a rank may start, and still hear
_RESTART_S = 60.0  # an order to evacuate may have come while a recovery replaced the process
_CONNECT_S = 5.0
_POLL_S = 0.01
_FAULTS_KEPT = 256
# It is long, because an agent takes the exit of a rank that has not left for a crash.
_LEAVE_S = 5.0
_HURRY_S = 1.0  # how long a failing rank waits for its agent
# Up to this many ranks, each one's report is an event of its own, which never waits for another's.
_SMALL_JOB_RANKS = 32
_LAST_REPORTS = (ranks.FTB_MPI_PROCS_ABORTED.name, ranks.FTB_MPI_PROCS_DEAD.name)
_BETWEEN_LAST_REPORTS_S = 0.025


class RankSession:
    """Keeps one rank bound across restarts of its agent, and owns the rank's background tasks.

    Each event that the rank obeys goes to the `listeners`. It comes from the broker, and if it
    arose on this node also straight from the agent, so a listener may get it twice.
    """

    _connection: Connection  # set along with `_bus`, unless the URL or credentials are unusable

    def __init__(self, identity: Identity, options: Options) -> None:
        self.identity = identity
        self.listeners: list[Callable[[Event], None]] = []
        self.watched = False  # the agent can see this process, and so sees it end
        self.reported = False  # its last report has gone to the agent
        self.options = options
        self.recovers: str | None = None  # as in RANK_BOUND; the wrapper sets it before `open`
        self.signal_request: Callable[[], messages.SignalRequest | None] = lambda: None  # likewise
        self.agent_recovers = False  # the agent has taken note of that
        self.batches = False  # the job is large, and the agent merges its ranks' reports
        self.followed: list[Kind[Any]] = list(_FOLLOWED)
        self._own_faults: deque[str] = deque(maxlen=_FAULTS_KEPT)  # their ids
        self._event_ids = event_ids()
        self._agent_observes = False
        self._began = time.monotonic()
        self._lookback_s = _lookback_s(identity)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._binding: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._bound = False
        self._refused = False  # the job's name belongs to another user
        self._warned = False
        self._stack = contextlib.AsyncExitStack()
        self._bus: Bus | None = None

    @property
    def observing(self) -> bool:
        return self.options.observe or self._agent_observes

    @property
    def bound(self) -> bool:
        return self._bound

    @property
    def connected(self) -> bool:
        return self._bus is not None and self._connection.up

    @property
    def node(self) -> str | None:
        welcome = self._connection.welcome if self._bus else None
        return welcome.node if welcome else None

    @property
    def instance(self) -> str:
        """What the agent knows this process by. Read it only once `open` has made a connection."""
        return self._connection.instance

    def now(self) -> float:
        return self._connection.now() if self._bus else time.time()

    def say(self, text: str) -> None:
        """Print a line for the user. The text may be a peer's, so it must not steer a terminal."""
        who = "" if self.identity.rank is None else f"rank {self.identity.rank}: "
        log.warning("ftbus: %s%s", who, text if text.isprintable() else repr(text)[1:-1])

    def note(self, text: str) -> None:
        """Print a line, unless a wrapper above is this same rank, and prints it too."""
        if not self.identity.inherited:
            self.say(text)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that is cancelled when the session closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if isinstance(error, BusError):
                self._warn_once(str(error))
            else:
                log.error("ftbus: a part of the guard failed", exc_info=error)

    async def open(self) -> None:
        """Begin to connect, bind and follow the job, all in the background."""
        for kind in PROBLEM_KINDS:
            kind.payload.model_rebuild()  # or its validator is built while a fault waits
        for doubt in self.identity.doubts:
            self.say(doubt)
        try:
            connection = Connection(self.options.url, self.options.credentials, "rank")
        except BusError as error:
            self._warn_once(str(error))
            return
        self._connection, self._bus = connection, Bus(connection)
        connection.on_node_change = self._bind_again
        connection.by_type[messages.RankHit] = self._on_hit
        connection.by_type[messages.Unbound] = lambda message: self._on_refusal(message.reason)
        connection.listeners[self] = None
        await self._stack.enter_async_context(connection.running())
        self._following = self.spawn(self._follow())
        self.spawn(self._warn_unless_connected())

    async def close(self) -> None:
        self._warned = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    async def wait_bound(self, patience_s: float = _CONNECT_S) -> None:
        """Wait, but not for long, until the rank is bound or it is plain that it will not be."""
        while self._bus and time.monotonic() < self._began + patience_s:
            if self._binding:
                await asyncio.wait([self._binding], timeout=patience_s)
                return
            if is_settled(self._connection):
                return
            await asyncio.sleep(_POLL_S)

    async def _warn_unless_connected(self) -> None:
        await self.wait_bound()
        if self._connection.node:
            await self._connection.wait_up(_CONNECT_S)
        elif not self._connection.up:
            raise self._connection.failure or self._connection.link.unreachable()

    def _warn_once(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            self.note(f"{trouble}; the job runs on")

    def session_started(self) -> None:
        if self._connection.node is None:
            self._warn_once(f"{self._connection.link.url} is no node socket, so no chip is bound")

    def session_ended(self) -> None:
        self._warn_once("lost the bus")

    def _bind_again(self) -> None:
        """Bind whenever an agent greets us, since a restarted one does not know this client."""
        self._bound = False
        if self._connection.node is not None:
            self._agent_observes = self._connection.node.observe
            self._binding = self.spawn(self._bind(first=self._binding is None))

    def take_rank(self, rank: int) -> None:
        """Be this rank from now on. A standby's guard calls it, and its wrapper `bind_as`."""
        self.identity = msgspec.structs.replace(self.identity, rank=rank)

    def bind_as(self, rank: int | None, recovers: str) -> None:
        """Tell the agent of another rank or way to recover, if it is news."""
        if (rank, recovers) != (self.identity.rank, self.recovers):
            self.identity = msgspec.structs.replace(self.identity, rank=rank)
            self.recovers = recovers
            if self._bus and self._connection.node:
                self.spawn(self._bind(first=False))

    async def _bind(self, first: bool) -> None:
        identity = self.identity
        kind = messages.ListenRequest if identity.inherited else messages.BindRequest
        request = bind_request(kind, identity, self.options)
        request.recovers, request.signal = self.recovers, self.signal_request()
        try:
            reply = (await self._connection.ask_node(request, None)).read(messages.BindReply)
        except Rejected as error:
            self._on_refusal(str(error))
            return
        self._bound, self._refused = not identity.inherited, False
        self.watched, self.agent_recovers = reply.watched, reply.recovers is True
        self.batches = reply.batches is True
        if first and reply.doubt and not identity.doubts:
            self.say(reply.doubt)

    def _on_refusal(self, reason: str) -> None:
        if not self._refused:
            self.note(f"not bound: {reason}; the job runs on")
        self._bound, self._refused = False, True

    def _began_at(self) -> float:
        """Return the rank's start on the bus's clock, which is known only once connected."""
        return self.now() - (time.monotonic() - self._began)

    def is_past(self, event: Event) -> bool:
        """Whether the broker had stored the event before this process began."""
        return bool(event.seq) and event.stored.timestamp() < self._began_at()

    def is_from_peer(self, event: Event) -> bool:
        """Whether the event is from the same user as this rank, and in the same role."""
        return (event.user, event.role) == self._known_as()

    def is_own_fault(self, fault: Event) -> bool:
        """Whether a fault that hits the job is one of this rank's own chips. Its agent knows."""
        if fault.role == Role.AGENT or not fault.seq:
            return fault.id in self._own_faults
        named = self.identity.rank in fault.ranks
        return read_problem(fault) is not None and (named or not fault.ranks)

    def _known_as(self) -> object:
        node, welcome = self._connection.node, self._connection.welcome
        return (node.user, Role.LOCAL) if node else welcome and (welcome.user, welcome.role)

    def _obeys(self, event: Event) -> bool:
        known_as = self._known_as()
        # A rank that was refused the job's name is not that job, whatever it may read of it.
        return not self._refused and rules.obeys(self.identity, event, known_as, self._began_at())

    def _on_hit(self, hit: messages.RankHit) -> None:
        """Pass on an event that the agent sends directly, ahead of the broker."""
        if self._obeys(event := decode(hit.event)):
            if hit.own is True:
                self._own_faults.append(event.id)
            for listener in self.listeners:
                listener(event)

    async def _follow(self) -> None:
        """Pass on the attempt's events, with those that a rank which starts late has missed."""
        reused: bool | None = None
        names = [*rules.FAILURES, *(kind.name for kind in self.followed)]
        async for event in self.events(names, shared=True):
            past = event.stored.timestamp() < self._began_at()
            if past and reused is None:
                reused = await self._has_run_before()
            # A plan may have given this rank away, which is why it has left before.
            outdated = past and reused and not RECOVERY_PLANNED.matches(event)
            if not outdated and not await self._is_for_namesake(event):
                for listener in self.listeners:
                    listener(event)
                if self.batches and event.name.upper() in _LAST_REPORTS:
                    # Thousands may follow. A rank that its launcher is about to end needs few.
                    await asyncio.sleep(_BETWEEN_LAST_REPORTS_S)

    async def _is_for_namesake(self, event: Event) -> bool:
        """Whether the event is for a scheduler's job of the same name, which runs elsewhere."""
        if not (self.node and rules.may_be_for_namesake(event, self.identity.launch)):
            return False
        wanted = f"job={quote(self.identity.job)},name={CHIPS_ALLOCATED.name}"
        with contextlib.suppress(BusError):
            async with self.watch(wanted) as allocations:
                nodes = {e.node for e in allocations.open.values() if e.attempt == event.attempt}
                return bool(nodes) and self.node not in nodes
        return False

    async def _has_run_before(self) -> bool:
        """Whether this rank has already left this attempt, whose name is then being reused."""
        identity, began = self.identity, self._began_at()
        async with contextlib.aclosing(self._past([ranks.RANK_LEFT.name], began)) as past:
            async for left in past:
                is_this_rank = identity.rank is None or identity.rank in left.ranks
                if is_this_rank and (left.job, left.attempt) == (identity.job, identity.attempt):
                    return True
        return False

    async def events(
        self, names: Sequence[str], *terms: str, shared: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Yield the events of these names that the rank obeys, from the attempt's beginning.

        `shared` is for events that all ranks read, which the agent then gets once for the node.
        """
        if self._bus is None:
            return
        await self._connection.wait_up(None)
        began = self._began_at()
        async with contextlib.aclosing(self._past(names, began, *terms)) as past:
            async for event in past:
                if self._obeys(event):
                    yield event
        wanted = _filter(names, f"job={quote(self.identity.job)}", *terms)
        kind = SharedSubscription if shared else Subscription
        async with kind(self._connection, wanted, moment(began), None, True) as events:
            while True:
                if obeyed := await self._next_obeyed(events):
                    yield obeyed

    async def _past(
        self, names: Sequence[str], began: float, *terms: str
    ) -> AsyncGenerator[Event, None]:
        """Yield the attempt's events from before this rank began.

        The filter names the attempt, or each rank would read how every earlier one has ended.
        """
        identity = self.identity
        if identity.attempt is None or not self._lookback_s:
            return
        attempts = "|".join(map(quote, rules.covering(identity.attempt)))
        wanted = _filter(names, f"job={quote(identity.job)}", f"attempt={attempts}", *terms)
        since = moment(began - self._lookback_s)
        async with SharedSubscription(self._connection, wanted, since, None, False) as events:
            while True:
                with contextlib.suppress(EventsMissed):
                    event = await anext(events, None)
                    if event is None or event.stored >= moment(began):
                        return
                    yield event

    async def local_events(self, name: str) -> AsyncGenerator[Event, None]:
        """Yield the events of this name that the rank obeys, and that arise on its own node."""
        if self._bus is None:
            return
        await self._connection.wait_up(None)
        node = f"node={quote(self.node)}" if self.node else f"job={quote(self.identity.job)}"
        wanted, since = _filter([name], node), moment(self._began_at())
        async with SharedSubscription(self._connection, wanted, since, None, True) as events:
            while True:
                if (event := await self._next_obeyed(events)) and event.node == self.node:
                    yield event

    async def _next_obeyed(self, events: Subscription) -> Event | None:
        with contextlib.suppress(EventsMissed):
            if self._obeys(event := await anext(events)):
                return event
        return None

    async def answers(self, cause: Event, names: Sequence[str]) -> AsyncGenerator[Event, None]:
        """Yield the events of these names in which the rank's peers answer a stored event."""
        wanted = f"cause={quote(cause.id)},name={'|'.join(names)}"
        async with Subscription(self._connection, wanted, cause.seq, None, True) as events:
            while True:
                if (event := await self._next_obeyed(events)) and self.is_from_peer(event):
                    yield event

    async def try_lease(self, purpose: str, ttl_s: float) -> float:
        """Ask once for one of the launch's leases, and return how long another rank holds it.

        0 means that none does. In a large job, only one rank of each node asks the broker.
        """
        if wait_s := await self.try_node_lease(purpose, ttl_s):
            return wait_s
        with contextlib.suppress(BusError):
            request = messages.LeaseRequest(self._lease_name(purpose), self.instance, ttl_s)
            return (await self._connection.request(request)).read(messages.LeaseReply).free_in or 0
        return 0.0

    async def try_node_lease(self, purpose: str, ttl_s: float) -> float:
        """As `try_lease`, among the ranks of this node alone. In a small job, every rank has it."""
        if self.batches:
            with contextlib.suppress(BusError):
                request = messages.NodeLeaseRequest(self._lease_name(purpose), ttl_s)
                reply = await self._connection.ask_node(request)
                return reply.read(messages.LeaseReply).free_in or 0.0
        return 0.0

    def _lease_name(self, purpose: str) -> str:
        identity = self.identity
        launch = repr((identity.job, identity.attempt, identity.launch and identity.launch.name))
        return f"ranks/{blake2b(launch.encode(), digest_size=16).hexdigest()}/{purpose}"

    def watch(self, filter: str) -> Watch:
        """Watch open conditions. Call it only while `connected`."""
        return Watch(self._connection, filter)

    def publish(
        self,
        kind: Kind[P],
        payload: P,
        *,
        cause: str | None = None,
        about: Sequence[int] | None = None,
        attempt: str | None = None,
        condition: str | None = None,
        closes: bool = False,
    ) -> asyncio.Task[Event | None]:
        """Publish about this rank, or the ranks in `about`. The task gives the stored event."""
        draft = self._draft(kind, payload, cause, about)
        attempt = attempt or draft.attempt
        return self.spawn(
            self._send(replace(draft, attempt=attempt, condition=condition, closes=closes))
        )

    def publish_with_peers(
        self,
        kind: Kind[P],
        payload: P,
        *,
        cause: str | None = None,
        about: Sequence[int] | None = None,
    ) -> asyncio.Task[None]:
        """Publish what every rank may be saying now. The agent of a large job merges the like."""
        draft = self._draft(kind, payload, cause, about)

        async def send() -> None:
            if self.batches and not self._refused:
                with contextlib.suppress(
                    BusError
                ):  # the agent has gone, and the next may not merge
                    _, body = from_draft(draft, next(self._event_ids), None, time.time())
                    await self._connection.ask_node(messages.AnswerRequest(body), None)
                    return
            await self._send(draft)

        return self.spawn(send())

    def _draft(
        self, kind: Kind[P], payload: P, cause: str | None, about: Sequence[int] | None
    ) -> Draft:
        identity = self.identity
        if about is None:
            about = () if identity.rank is None else (identity.rank,)
        draft = kind.draft(
            payload, job=identity.job, attempt=identity.attempt, ranks=about, cause=cause
        )
        return replace(draft, payload=with_launches(draft.payload, [identity.launch]))

    async def _send(self, draft: Draft) -> Event | None:
        if self._bus is None or self._refused:
            return None
        return await self._bus.send(draft, timeout=None)

    async def report(self, kind: Kind[Note], reason: str, cause: str | None = None) -> None:
        """Make the rank's last report. Its agent takes charge of it, so no broker is awaited."""
        if self._following and kind.name in rules.FAILURES:
            self._following.cancel()  # or each rank would be sent the report of every other
        await self.wait_bound()
        if self._bound:
            await self._ask(messages.ReportRequest(kind.name, reason, cause), _HURRY_S)
            self.reported = True
        elif self.connected:
            stored = self.publish(kind, Note(reason=reason), cause=cause)
            await asyncio.wait([stored], timeout=_HURRY_S)

    async def leave(self, reason: str, *, hurry: bool = False, stuck: bool = False) -> None:
        """End the binding. `stuck` says that processes below this one could not be killed."""
        await self.wait_bound()
        if self._bound:
            await self._ask(messages.LeaveRequest(reason, stuck), _HURRY_S if hurry else _LEAVE_S)
        elif self._bus and not self._connection.up and not self._connection.node:
            self._warn_once(str(self._connection.link.unreachable()))

    async def _ask(self, request: messages.BaseRequest, timeout: float) -> None:
        try:
            await self._connection.ask_node(request, timeout)
        except BusError as error:
            self._warn_once(str(error))


def _filter(names: Sequence[str], *terms: str) -> str:
    return ",".join([*terms, f"name={'|'.join(names)}"])


def is_settled(connection: Connection) -> bool:
    """Whether a new connection is up, or every way to make it has failed."""
    tried_all = "no answer" not in connection.link.failures.values()
    return bool(connection.up or connection.failure or tried_all)


def bind_request(
    kind: type[messages.BindRequest], identity: Identity, options: Options
) -> messages.BindRequest:
    """Return a request of that kind, which tells the agent all that this process knows."""
    request = kind(identity.job, identity.attempt, identity.rank, observe=options.observe)
    request.devices, request.logic_ids = identity.devices, identity.logic_ids
    request.explicit = chips.is_explicit(identity.chip_sources)
    request.visible = chips.visible_devices()
    request.launch = identity.launch
    request.batches = (identity.size or 0) > _SMALL_JOB_RANKS or None
    return request


def _lookback_s(identity: Identity) -> float:
    """Return how far back the attempt's events may lie. Older ones are another run's."""
    if identity.attempt is None:
        return 0.0
    if identity.inherited and os.environ.get(GENERATION, "0") != "0":
        return _RESTART_S
    if identity.attempt_is_unique:
        return _LATEST_START_S
    launch = processes.look_up(os.getppid() if identity.launcher_sign else os.getpid())
    if identity.launch and identity.launch.started:
        launch = launchers.torchrun_worker()  # an earlier round may have had the same count
    return min(launch.age_s, _LATEST_START_S) if launch else 0.0
