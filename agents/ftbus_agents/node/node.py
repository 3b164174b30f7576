"""What the parts of an agent share."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ftbus.client.connection import Connection
from ftbus.client.spool import Spool
from ftbus.client.subscription import Subscription
from ftbus.client.watch import Change, Watch
from ftbus.errors import EventsMissed
from ftbus.events.catalog.kind import Kind, Payload
from ftbus.events.event import Event
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.chips import Chips
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.relay import Relay
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.node.socket import NodeSocket

P = TypeVar("P", bound=Payload)


class Part(Protocol):
    """Made from the Node before the driver is opened, and run until the agent stops."""

    async def run(self) -> None: ...


@dataclass(slots=True)
class Node:
    settings: AgentSettings
    connection: Connection
    spool: Spool
    socket: NodeSocket
    relay: Relay
    bindings: Bindings
    conditions: OwnConditions
    chips: Chips
    on_bus: Watch  # this node's open conditions; trust it only while it is `current`
    # Called when `on_bus` has changed, or is current again.
    on_bus_change: list[Callable[[list[Change]], None]] = field(default_factory=list)
    # Awaited when the agent is told to stop, while all parts still run.
    before_stop: list[Callable[[], Awaitable[None]]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.settings.node

    def open(self, kind: Kind[P]) -> list[tuple[Event, P]]:
        """This node's open conditions of one kind, with their payloads."""
        events = (event for event in self.on_bus.open.values() if event.node == self.name)
        return [(event, payload) for event in events if (payload := kind.read(event)) is not None]

    async def follow(self, filter: str, hear: Callable[[Event], None], *, within_s: float) -> None:
        """Pass on events from now on, but for those that an outage has made older than that."""
        async with Subscription(self.connection, filter, "now", None, True) as events:
            while True:
                with contextlib.suppress(EventsMissed):
                    event = await anext(events)
                    if self.connection.now() - event.stored.timestamp() <= within_s:
                        hear(event)
