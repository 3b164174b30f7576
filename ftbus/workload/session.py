"""A rank's connection to the bus: its binding, the events that it obeys, and what it publishes.

Nothing here raises because of the bus. While that is away, the rank hears nothing, and runs on.
"""

import asyncio
import contextlib
import logging
import time
from _blake2 import blake2b  # as hashlib would, which also loads OpenSSL into every wrapper
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ftbus.client.bus import Bus
from ftbus.client.connection import Connection
from ftbus.client.watch import Watch
from ftbus.errors import BusError, Rejected
from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.kind import P
from ftbus.events.catalog.scheduling import JOB_EVACUATE, JOB_RESCHEDULED
from ftbus.events.event import Draft, Event, Role
from ftbus.health import PROBLEM_KINDS, read_problem
from ftbus.launches import with_launches
from ftbus.wire import messages
from ftbus.wire.events import decode, event_ids, from_draft
from ftbus.workload import chips, rules
from ftbus.workload.identity import Identity
from ftbus.workload.launch import Options
from ftbus.workload.reader import JobReader

log = logging.getLogger(__name__)

_FOLLOWED = (
    *(*PROBLEM_KINDS, JOB_EVACUATE, JOB_RESCHEDULED),
    *(ranks.ROLL_CALLED, ranks.ROLL_DISMISSED, ranks.STEP_AGREED, ranks.EVACUATION_ANSWERED),
)
_CONNECT_S = 5.0
_POLL_S = 0.01
_FAULTS_KEPT = 256
# It is long, because an agent takes the exit of a rank that has not left for a crash.
_LEAVE_S = 5.0
_HURRY_S = 1.0  # how long a failing rank waits for its agent
# Up to this many ranks, each one's report is an event of its own, which never waits for another's.
_SMALL_JOB_RANKS = 32


class RankSession:
    """Keeps one rank bound across restarts of its agent, and owns the rank's background tasks.

    Each event that the rank obeys goes to the `listeners`. It comes from the broker, and if it
    arose on this node also straight from the agent, so a listener may get it twice.
    """

    connection: Connection  # set along with `_bus`, unless the URL or credentials are unusable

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
        self.reader = JobReader(self)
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
        return self._bus is not None and self.connection.up

    @property
    def node(self) -> str | None:
        welcome = self.connection.welcome if self._bus else None
        return welcome.node if welcome else None

    @property
    def instance(self) -> str:
        """What the agent knows this process by. Read it only once `open` has made a connection."""
        return self.connection.instance

    def now(self) -> float:
        return self.connection.now() if self._bus else time.time()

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
        self.connection, self._bus = connection, Bus(connection)
        connection.on_node_change = self._bind_again
        connection.by_type[messages.RankHit] = self._on_hit
        connection.by_type[messages.Unbound] = lambda message: self._on_refusal(message.reason)
        connection.listeners[self] = None
        await self._stack.enter_async_context(connection.running())
        self._following = self.spawn(self.reader.follow())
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
            if is_settled(self.connection):
                return
            await asyncio.sleep(_POLL_S)

    async def wait_connected(self) -> bool:
        """Wait for a broker, however long. Return False at once if there never can be one."""
        if self._bus:
            await self.connection.wait_up(None)
        return self._bus is not None

    async def _warn_unless_connected(self) -> None:
        await self.wait_bound()
        if self.connection.node:
            await self.connection.wait_up(_CONNECT_S)
        elif not self.connection.up:
            raise self.connection.failure or self.connection.link.unreachable()

    def _warn_once(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            self.note(f"{trouble}; the job runs on")

    def session_started(self) -> None:
        if self.connection.node is None:
            self._warn_once(f"{self.connection.link.url} is no node socket, so no chip is bound")

    def session_ended(self) -> None:
        self._warn_once("lost the bus")

    def _bind_again(self) -> None:
        """Bind whenever an agent greets us, since a restarted one does not know this client."""
        self._bound = False
        if self.connection.node is not None:
            self._agent_observes = self.connection.node.observe
            self._binding = self.spawn(self._bind(first=self._binding is None))

    def take_rank(self, rank: int) -> None:
        """Be this rank from now on. A standby's guard calls it, and its wrapper `bind_as`."""
        self.identity = msgspec.structs.replace(self.identity, rank=rank)

    def bind_as(self, rank: int | None, recovers: str) -> None:
        """Tell the agent of another rank or way to recover, if it is news."""
        if (rank, recovers) != (self.identity.rank, self.recovers):
            self.identity = msgspec.structs.replace(self.identity, rank=rank)
            self.recovers = recovers
            if self._bus and self.connection.node:
                self.spawn(self._bind(first=False))

    async def _bind(self, first: bool) -> None:
        identity = self.identity
        kind = messages.ListenRequest if identity.inherited else messages.BindRequest
        request = bind_request(kind, identity, self.options)
        request.recovers, request.signal = self.recovers, self.signal_request()
        try:
            reply = (await self.connection.ask_node(request, None)).read(messages.BindReply)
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

    def began_at(self) -> float:
        """Return the rank's start on the bus's clock, which is known only once connected."""
        return self.now() - (time.monotonic() - self._began)

    def is_past(self, event: Event) -> bool:
        """Whether the broker had stored the event before this process began."""
        return bool(event.seq) and event.stored.timestamp() < self.began_at()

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
        node, welcome = self.connection.node, self.connection.welcome
        return (node.user, Role.LOCAL) if node else welcome and (welcome.user, welcome.role)

    def obeys(self, event: Event) -> bool:
        if self._refused:  # it is not that job, whatever it may read under the job's name
            return False
        return rules.obeys(self.identity, event, self._known_as(), self.began_at())

    def _on_hit(self, hit: messages.RankHit) -> None:
        """Pass on an event that the agent sends directly, ahead of the broker."""
        if self.obeys(event := decode(hit.event)):
            if hit.own is True:
                self._own_faults.append(event.id)
            for listener in self.listeners:
                listener(event)

    async def try_lease(self, purpose: str, ttl_s: float) -> float:
        """Ask once for one of the launch's leases, and return how long another rank holds it.

        0 means that none does. In a large job, only one rank of each node asks the broker.
        """
        if wait_s := await self.try_node_lease(purpose, ttl_s):
            return wait_s
        with contextlib.suppress(BusError):
            request = messages.LeaseRequest(self._lease_name(purpose), self.instance, ttl_s)
            return (await self.connection.request(request)).read(messages.LeaseReply).free_in or 0
        return 0.0

    async def try_node_lease(self, purpose: str, ttl_s: float) -> float:
        """As `try_lease`, among the ranks of this node alone. In a small job, every rank has it."""
        if self.batches:
            with contextlib.suppress(BusError):
                request = messages.NodeLeaseRequest(self._lease_name(purpose), ttl_s)
                reply = await self.connection.ask_node(request)
                return reply.read(messages.LeaseReply).free_in or 0.0
        return 0.0

    def _lease_name(self, purpose: str) -> str:
        identity = self.identity
        launch = repr((identity.job, identity.attempt, identity.launch and identity.launch.name))
        return f"ranks/{blake2b(launch.encode(), digest_size=16).hexdigest()}/{purpose}"

    def watch(self, filter: str) -> Watch:
        """Watch open conditions. Call it only while `connected`."""
        return Watch(self.connection, filter)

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
                # If the agent refuses it or has gone, the report goes to the broker as it is.
                with contextlib.suppress(BusError):
                    _, body = from_draft(draft, next(self._event_ids), None, time.time())
                    await self.connection.ask_node(messages.AnswerRequest(body), None)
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
        elif self._bus and not self.connection.up and not self.connection.node:
            self._warn_once(str(self.connection.link.unreachable()))

    async def _ask(self, request: messages.BaseRequest, timeout: float) -> None:
        try:
            await self.connection.ask_node(request, timeout)
        except BusError as error:
            self._warn_once(str(error))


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
