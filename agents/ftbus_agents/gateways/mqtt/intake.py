"""Takes alarms from the MQTT server, and acknowledges each once the bus has stored it."""

import asyncio
import logging

from ftbus import Bus, Draft, NotPermitted, OutcomeUnknown, Rejected, StoreFull
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.alarms import read_alarm
from ftbus_agents.gateways.mqtt.connection import MqttConnection
from ftbus_agents.gateways.mqtt.settings import BridgeSettings
from ftbus_agents.gateways.mqtt.state import BridgeState

log = logging.getLogger(__name__)

_RETRY_S = 1.0


class AlarmIntake:
    """Publishes the alarms that come on one connection to the bus.

    It handles one alarm at a time, so that a retry never reorders a condition's opening and
    closing.
    """

    def __init__(
        self, connection: MqttConnection, settings: BridgeSettings, bus: Bus, state: BridgeState
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._bus = bus
        self._state = state

    async def run(self) -> None:
        while True:
            message = await self._connection.inbox.get()
            if body := bytes(message.payload):  # an empty one only clears a retained message
                try:
                    await self._take(message.topic, body)
                except Rejected as error:
                    await self._report_rejection(message.topic, body, str(error))
            self._connection.acknowledge(message)

    async def _take(self, topic: str, body: bytes) -> None:
        space = self._settings.topics.space_of_alarm(topic)
        if draft := read_alarm(space, body, self._settings.in_spaces):
            await self._store(draft)
            self._state.alarms_in += 1
        else:
            log.warning("ignored a bridge's own output on %s", messages.excerpt(topic))

    async def _store(self, draft: Draft) -> None:
        """Try until the bus stores the alarm. Raise Rejected only if the alarm is at fault."""
        while True:
            try:
                await self._bus.send(draft, timeout=None)
                return
            except (StoreFull, OutcomeUnknown, NotPermitted) as error:
                # If the bus is not connected, it refused the bridge's key and not this alarm.
                if isinstance(error, NotPermitted) and self._bus.connected:
                    raise
                log.warning("an alarm is waiting: %s", error)
            await asyncio.sleep(_RETRY_S)

    async def _report_rejection(self, topic: str, body: bytes, reason: str) -> None:
        log.warning("skipped a message on %s: %s", *map(messages.excerpt, (topic, reason)))
        self._state.alarms_rejected += 1
        report = messages.rejection_report(self._settings.name, topic, body, reason)
        # A report that the server will not take must not hold up the alarms behind it.
        if len(report) <= self._connection.max_body_bytes(self._settings.topics.rejected):
            await (await self._connection.publish(self._settings.topics.rejected, report))
