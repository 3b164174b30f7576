"""What the agent reads from the bus: its node's open conditions, and new events."""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from ftbus import Event, EventsMissed, Subscription, Watch, quote
from ftbus.client.connection import Connection
from ftbus.client.subscription import Start
from ftbus.events.catalog import Kind, Payload
from ftbus.wire.events import moment
from ftbus_agents.fleet.state import Fleet, NodeState

P = TypeVar("P", bound=Payload)


class BusView:
    """The bus as one node's agent sees it.

    `watch` holds the node's open conditions, whoever published them. They may be out of date
    unless `watch.current` is true.
    """

    def __init__(self, connection: Connection, node: str) -> None:
        self.node = node
        self.connection = connection
        self.watch = Watch(connection, f"node={quote(node)}")

    @property
    def log_id(self) -> str | None:
        return self.connection.welcome.log if self.connection.welcome else None

    def open(self, kind: Kind[P]) -> list[tuple[Event, P]]:
        """Return this node's open conditions of one kind, with their payloads."""
        events = (event for event in self.watch.open.values() if event.node == self.node)
        return [(event, payload) for event in events if (payload := kind.read(event)) is not None]

    def state(self) -> NodeState | None:
        """Return the node as the controllers see it, or None if the view may be out of date."""
        return Fleet(self.watch.open.values()).node(self.node) if self.watch.current else None

    def local_time(self, event: Event) -> float:
        """Return when an event was stored, on this node's clock."""
        return time.time() - max(0.0, self.connection.now() - event.stored.timestamp())

    async def follow(
        self, filter: str, handle: Callable[[Event], None], max_age_s: float, lookback_s: float = 0
    ) -> None:
        """Call `handle` with each new event, unless an outage has delayed it past `max_age_s`."""
        start: Start = moment(self.connection.now() - lookback_s) if lookback_s else "now"
        async with Subscription(self.connection, filter, start, None, True) as events:
            while True:
                with contextlib.suppress(EventsMissed):
                    event = await anext(events)
                    if self.connection.now() - event.stored.timestamp() <= max_age_s:
                        handle(event)

    async def serve(
        self, kind: Kind[P], handle: Callable[[Event, P], None], max_age_s: float
    ) -> None:
        """Like `follow`, for the well-formed requests of one kind that are sent to this node."""

        def read(event: Event) -> None:
            if event.node == self.node and (request := kind.read(event)) is not None:
                handle(event, request)

        await self.follow(f"node={quote(self.node)},name={kind.name}", read, max_age_s)
