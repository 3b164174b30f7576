"""Out: the server's retained messages are made to match the open conditions.

Nothing is remembered between connections. Each begins by reading what the server retains, since
it may have lost its store or gone back to an older one.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from aiomqtt import MqttError

from ftbus import ConditionKey, Watch
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.link import Link, confirm
from ftbus_agents.gateways.mqtt.messages import Status
from ftbus_agents.gateways.mqtt.state import BridgeState
from ftbus_agents.gateways.mqtt.topics import Topics

_SILENCE_S = 30
_BUS_CHECK_S = 0.25
_CLEARED = b""


class Mirror:
    """For one connection."""

    def __init__(self, link: Link, topics: Topics, conditions: Watch, state: BridgeState) -> None:
        self._link = link
        self._topics = topics
        self._conditions = conditions
        self._state = state
        self._retained: dict[str, bytes] = {}
        self._status = Status.STALE

    async def run(self) -> None:
        await self._survey()
        await self._retain(
            dict.fromkeys(self._retained, _CLEARED) | self._wanted(self._conditions.open)
        )
        while True:
            # A watch does not wake its reader when the bus goes away.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUS_CHECK_S):
                    changes = await self._conditions.changes()
                await self._retain(self._wanted(change.key for change in changes))
            status = Status.ONLINE if self._conditions.current else Status.STALE
            if status != self._status:
                await self._announce(status)

    async def _survey(self) -> None:
        """MQTT does not mark the last retained message, so our own status follows them in."""
        patterns = [self._topics.all_conditions, self._topics.status]
        for pattern in patterns:
            await self._link.listen(pattern)
        await self._announce(Status.STALE)
        try:
            while await self._note_retained():
                pass
        except TimeoutError:
            raise MqttError(f"the bridge must be allowed to read {self._topics.status}") from None
        await self._link.unsubscribe(patterns)

    async def _note_retained(self) -> bool:
        async with asyncio.timeout(_SILENCE_S):
            message = await self._link.inbox.get()
        self._link.acknowledge(message)
        if message.topic == self._topics.status:
            return message.retain or message.payload != Status.STALE.encode()
        if message.retain:
            self._retained[message.topic] = bytes(message.payload)
        return True

    def _wanted(self, keys: Iterable[ConditionKey]) -> dict[str, bytes]:
        wanted = {}
        for key in keys:
            topic, event = self._topics.condition(key), self._conditions.open.get(key)
            room_bytes = self._link.room_bytes(topic)
            wanted[topic] = messages.event_body(event, room_bytes) if event else _CLEARED
        return wanted

    async def _retain(self, wanted: dict[str, bytes]) -> None:
        receipts = {
            topic: await self._link.send(topic, body, retain=True)
            for topic, body in wanted.items()
            if body != self._retained.get(topic, _CLEARED)
        }
        for topic, receipt in receipts.items():
            await confirm(topic, receipt)
            if wanted[topic] == _CLEARED:
                del self._retained[topic]
            else:
                self._retained[topic] = wanted[topic]
        self._state.conditions_retained = len(self._retained)

    async def _announce(self, status: Status) -> None:
        await self._link.deliver(self._topics.status, status.encode(), retain=True)
        self._status = status
