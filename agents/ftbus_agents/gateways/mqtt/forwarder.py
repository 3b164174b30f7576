"""Out: each event of a durable subscription, acknowledged once the MQTT server has taken it."""

import asyncio
import logging
from collections import deque

from ftbus import Event, EventsMissed, Subscription
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.link import Link, Receipt, confirm
from ftbus_agents.gateways.mqtt.settings import BridgeSettings
from ftbus_agents.gateways.mqtt.state import BridgeState

log = logging.getLogger(__name__)

# Bounds what the loss of a connection can double.
_MOST_UNCONFIRMED = 256

Item = Event | EventsMissed


class Forwarder:
    """It outlives connections, and sends again what the last one left unconfirmed."""

    def __init__(self, settings: BridgeSettings, events: Subscription, state: BridgeState) -> None:
        self._settings = settings
        self._events = events
        self._state = state
        self._unconfirmed: deque[Item] = deque()

    async def run(self, link: Link) -> None:
        # One at a time: if the server refuses the first, the rest are not doubled at each attempt.
        while self._unconfirmed:
            await self._settle(*await self._send(link, self._unconfirmed[0]))
        # One more is being sent, and one more is being settled.
        flying: asyncio.Queue[tuple[str, Receipt]] = asyncio.Queue(_MOST_UNCONFIRMED - 2)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._settle_in_order(flying))
            while True:
                self._unconfirmed.append(item := await self._next())
                await flying.put(await self._send(link, item))

    async def _next(self) -> Item:
        try:
            return await anext(self._events)
        except EventsMissed as gap:
            log.warning("gap: %s", gap)
            self._state.gaps += 1
            return gap

    async def _send(self, link: Link, item: Item) -> tuple[str, Receipt]:
        if isinstance(item, Event):
            topic = self._settings.topics.event(item)
            body = messages.event_body(item, link.room_bytes(topic))
        else:
            topic = self._settings.topics.gaps
            body = messages.gap_report(self._settings.name, str(item))
        return topic, await link.send(topic, body)

    async def _settle_in_order(self, flying: asyncio.Queue[tuple[str, Receipt]]) -> None:
        while True:
            await self._settle(*await flying.get())

    async def _settle(self, topic: str, receipt: Receipt) -> None:
        await confirm(topic, receipt)
        if isinstance(item := self._unconfirmed.popleft(), Event):
            self._state.events_out += 1
            await self._events.ack(item)
