"""In: each alarm is acknowledged to the MQTT server once the bus has stored it."""

import asyncio
import logging

from ftbus import Bus, Draft, NotPermitted, OutcomeUnknown, Rejected, StoreFull
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.alarms import read_alarm
from ftbus_agents.gateways.mqtt.link import Link
from ftbus_agents.gateways.mqtt.settings import BridgeSettings
from ftbus_agents.gateways.mqtt.state import BridgeState

log = logging.getLogger(__name__)

_RETRY_S = 1.0


class Intake:
    """For one connection. One alarm at a time, so that a retry never reorders open and close."""

    def __init__(self, link: Link, settings: BridgeSettings, bus: Bus, state: BridgeState) -> None:
        self._link = link
        self._settings = settings
        self._bus = bus
        self._state = state

    async def run(self) -> None:
        while True:
            message = await self._link.inbox.get()
            if body := bytes(message.payload):  # an empty one only clears a retained message
                try:
                    await self._take(message.topic, body)
                except Rejected as error:
                    await self._report(message.topic, body, str(error))
            self._link.acknowledge(message)

    async def _take(self, topic: str, body: bytes) -> None:
        space = self._settings.topics.space_of_alarm(topic)
        if draft := read_alarm(space, body, self._settings.in_spaces):
            await self._store(draft)
            self._state.alarms_in += 1
        else:
            log.warning("ignored a bridge's own output on %s", messages.excerpt(topic))

    async def _store(self, draft: Draft) -> None:
        """Raises Rejected only where the alarm is at fault."""
        while True:
            try:
                await self._bus.send(draft, timeout=None)
                return
            except (StoreFull, OutcomeUnknown, NotPermitted) as error:
                # With no connection it is the key that was refused, and the alarm must stay queued.
                if isinstance(error, NotPermitted) and self._bus.connected:
                    raise
                log.warning("an alarm is waiting: %s", error)
            await asyncio.sleep(_RETRY_S)

    async def _report(self, topic: str, body: bytes, reason: str) -> None:
        log.warning("skipped a message on %s: %s", *map(messages.excerpt, (topic, reason)))
        self._state.alarms_rejected += 1
        report = messages.rejection_report(self._settings.name, topic, body, reason)
        # A report that the server will not take must not hold up the alarms behind it.
        if len(report) <= self._link.room_bytes(self._settings.topics.rejected):
            await (await self._link.send(self._settings.topics.rejected, report))
