"""The SDK's entry point: `connect`, and the `Bus` that it gives."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from ftbus.arguments import bad_argument, checked_timeout, checked_type
from ftbus.client import lease as leases
from ftbus.client.connection import Connection
from ftbus.client.declared import Declarations, DeclaredEvents
from ftbus.client.lease import Lease
from ftbus.client.packed import PackedWatch
from ftbus.client.publisher import Publisher
from ftbus.client.subscription import Start, Subscription
from ftbus.client.watch import Watch
from ftbus.events.event import Draft, Event, Expectation, Severity
from ftbus.wire.messages import StatusReply, StatusRequest, Welcome

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5.0
PUBLISH_TIMEOUT_S = 30.0
_DRAIN_S = 5.0


class Bus:
    """A connection to the bus, from `connect`. It reconnects and resumes by itself."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._publisher = Publisher(connection)

    @property
    def url(self) -> str:
        """The address in use, or the one last tried."""
        return self._connection.link.url

    @property
    def connected(self) -> bool:
        return self._connection.up

    @property
    def log_id(self) -> str | None:
        """The id of the log, as a broker last gave it. A restore or a wipe begins a new log."""
        return self._connection.welcome.log if self._connection.welcome else None

    @property
    def restored_at(self) -> float | None:
        """When that log began, on the broker's clock, if it began with a restore or an import."""
        return self._connection.welcome.restored if self._connection.welcome else None

    def now(self) -> float:
        """The broker's clock, in Unix seconds. Windows and deadlines on the bus use this one."""
        return self._connection.now()

    async def publish(
        self,
        space: str,
        name: str,
        severity: Severity | str = Severity.INFO,
        *,
        node: str | None = None,
        job: str | None = None,
        attempt: str | None = None,
        ranks: Sequence[int] = (),
        payload: Mapping[str, Any] | None = None,
        condition: str | None = None,
        closes: bool = False,
        cause: str | None = None,
        expect: Expectation = None,
        lease: Lease | None = None,
        timeout: float | None = PUBLISH_TIMEOUT_S,
    ) -> Event:
        """Publish an event, and return it once it is on the broker's disk.

        Raises Rejected or Unreachable if it was not stored, and OutcomeUnknown if it may be.
        Cancelling the call does not recall an event that has been sent.
        """
        return await self._publisher.submit_fields(
            {
                "space": space,
                "name": name,
                "severity": severity,
                "node": node,
                "job": job,
                "attempt": attempt,
                "ranks": ranks,
                "condition": condition,
                "closes": closes,
                "cause": cause,
                "payload": payload,
                "expect": expect,
            },
            lease,
            timeout,
        )

    async def send(
        self, draft: Draft, *, lease: Lease | None = None, timeout: float | None = PUBLISH_TIMEOUT_S
    ) -> Event:
        """`publish`, for an event that was drafted elsewhere."""
        checked_type(draft, Draft, "draft", "a Draft")
        return await self._publisher.submit(draft, lease, timeout)

    async def send_batch(
        self,
        drafts: Iterable[Draft],
        *,
        lease: Lease | None = None,
        timeout: float | None = PUBLISH_TIMEOUT_S,
    ) -> list[Event]:
        """Publish many events in their order, and return them once all are on the broker's disk.

        This is no transaction: each event is stored or fails alone, as with `send`. If any fails,
        BatchFailed gives every event's outcome. `timeout` is for the whole batch.

        Payloads are read during the call, so drafts must not share one that changes in between.
        """
        return await self._publisher.submit_batch(listed_drafts(drafts), lease, timeout)

    def publish_nowait(
        self, space: str, name: str, severity: Severity | str = Severity.INFO, **fields: Any
    ) -> bool:
        """Fire and forget: never blocks, never raises, and is safe from any thread.

        `fields` are those of a Draft. False means that the event was not taken, and the reason
        is logged. If the queue overflows, the least severe go first and EVENTS_DROPPED says so.
        """
        try:
            self._publisher.submit_nowait(Draft(space, name, severity, **fields))
        except Exception as error:
            log.warning("an event was not published: %s", error)
            return False
        return True

    def declare(
        self, space: str, events: Declarations
    ) -> DeclaredEvents[Coroutine[Any, Any, Event]]:
        """Fix a space's names and severities as in FTB, from a mapping or a schema file's path."""
        return DeclaredEvents(self.publish, space, events)

    def subscribe(
        self,
        filter: str = "",
        *,
        start: Start = "now",
        durable: str | None = None,
        follow: bool = True,
    ) -> Subscription:
        """The events that match, from "now", the "first" kept, a seq or a time.

        A `durable` name keeps the place on the broker: `start` then counts only the first time,
        and of several copies one reads while the others stand by. Without `follow`, the
        iteration ends at what was the last event on entering.
        """
        return Subscription(self._connection, filter, start, durable, follow)

    async def durable_names(self) -> list[str]:
        """The names for which the broker keeps a place already, if this client subscribes."""
        status, _ = await broker_status(self)
        return [each.name for each in status.subscribers if each.scope == status.scope]

    def watch(self, filter: str = "") -> Watch:
        """The open conditions that match, and then each change to them."""
        return Watch(self._connection, filter)

    def watch_packed(self, filter: str = "") -> PackedWatch:
        """`watch` for very many conditions: a payload is decoded only if the reader asks."""
        return PackedWatch(self._connection, filter)

    def lease(
        self, name: str, *, ttl: float = 10.0
    ) -> contextlib.AbstractAsyncContextManager[Lease]:
        """Wait for the lease, and keep it while the block runs.

        If it cannot be renewed within `ttl` seconds, the block is cancelled and LeaseLost raised.
        """
        return leases.hold(self._connection, name, ttl)


def listed_drafts(drafts: Iterable[Draft]) -> list[Draft]:
    """Take all the drafts first, so that a wrong type or a failing generator sends nothing."""
    listed = list(checked_type(drafts, Iterable, "drafts", "a list of Drafts"))  # type: ignore[type-abstract]
    for each in listed:
        if not isinstance(each, Draft):
            raise bad_argument("each of the drafts", "a Draft", each)
    return listed


@contextlib.asynccontextmanager
async def connect(
    url: str | Sequence[str] | None = None,
    *,
    credentials: str | os.PathLike[str] | None = None,
    name: str | None = None,
    role: str | None = None,
    timeout: float | None = CONNECT_TIMEOUT_S,
) -> AsyncIterator[Bus]:
    """Connect to `url`, or FTBUS_URL, or else the node socket or the user's own broker.

    `credentials` is a file from `ftbus keys create`, by default FTBUS_CREDENTIALS. `name` goes
    into each event as its `client`. `role="controller"` asks for a controller's rights.
    Raises Unreachable if no broker answers within `timeout`; None waits for ever, and 0 does
    not wait, but connects in the background.
    """
    timeout = checked_timeout(timeout)
    connection = Connection(url, credentials, name, role)
    bus = Bus(connection)
    async with connection.running():
        if timeout != 0:
            await connection.wait_up(timeout)
        try:
            yield bus
        finally:
            await bus._publisher.drain(_DRAIN_S)


async def broker_status(bus: Bus) -> tuple[StatusReply, Welcome]:
    """Ask the broker how it is. Its welcome says who it takes the asker to be."""
    reply = await bus._connection.request(StatusRequest())
    assert bus._connection.welcome is not None
    return reply.read(StatusReply), bus._connection.welcome


def connection_of(bus: Bus) -> Connection:
    """Return the connection, for ftbus's own commands that show whom they are connected to."""
    return bus._connection
