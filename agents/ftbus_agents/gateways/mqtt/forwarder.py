"""Sends each event of the bridge's durable subscription to the MQTT server."""

import asyncio
import logging
from collections import deque

from ftbus import Event, EventsMissed, Subscription
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.connection import MqttConnection, PendingReply, confirm
from ftbus_agents.gateways.mqtt.settings import BridgeSettings
from ftbus_agents.gateways.mqtt.state import BridgeState

log = logging.getLogger(__name__)

# This limits how many events can be sent twice when a connection is lost.
_MAX_UNCONFIRMED = 256

Item = Event | EventsMissed


class EventForwarder:
    """Publishes events in order, and acknowledges each to the bus once the server has taken it.

    It holds the events that were sent but not yet confirmed. It outlives connections, and sends
    those events again on the next one.
    """

    def __init__(self, settings: BridgeSettings, events: Subscription, state: BridgeState) -> None:
        self._settings = settings
        self._events = events
        self._state = state
        self._unconfirmed: deque[Item] = deque()

    async def run(self, connection: MqttConnection) -> None:
        # Resend one at a time. If the server keeps refusing the first event, the others are then
        # not sent again at every attempt.
        while self._unconfirmed:
            await self._confirm(*await self._send(connection, self._unconfirmed[0]))
        # Two more are outside the queue: one being sent, and one being confirmed.
        in_flight: asyncio.Queue[tuple[str, PendingReply]] = asyncio.Queue(_MAX_UNCONFIRMED - 2)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._confirm_in_order(in_flight))
            while True:
                self._unconfirmed.append(item := await self._next())
                await in_flight.put(await self._send(connection, item))

    async def _next(self) -> Item:
        try:
            return await anext(self._events)
        except EventsMissed as gap:
            log.warning("gap: %s", gap)
            self._state.gaps += 1
            return gap

    async def _send(self, connection: MqttConnection, item: Item) -> tuple[str, PendingReply]:
        if isinstance(item, Event):
            topic = self._settings.topics.event(item)
            body = messages.event_body(item, connection.max_body_bytes(topic))
        else:
            topic = self._settings.topics.gaps
            body = messages.gap_report(self._settings.name, str(item))
        return topic, await connection.publish(topic, body)

    async def _confirm_in_order(self, in_flight: asyncio.Queue[tuple[str, PendingReply]]) -> None:
        while True:
            await self._confirm(*await in_flight.get())

    async def _confirm(self, topic: str, puback: PendingReply) -> None:
        """Wait for the oldest unconfirmed item's PUBACK, and then acknowledge it to the bus."""
        await confirm(topic, puback)
        if isinstance(item := self._unconfirmed.popleft(), Event):
            self._state.events_out += 1
            await self._events.ack(item)
