"""Makes the MQTT server's retained messages match the open conditions on the bus.

Nothing is remembered between connections. Each begins by reading what the server retains, since the
server may have lost its store or gone back to an older one.
"""

import asyncio
import contextlib
from collections.abc import Iterable

from ftbus import ConditionKey, Watch
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.connection import MqttConnection, MqttError, confirm
from ftbus_agents.gateways.mqtt.messages import BridgeStatus
from ftbus_agents.gateways.mqtt.state import BridgeState
from ftbus_agents.gateways.mqtt.topics import Topics

_READ_TIMEOUT_S = 30
_BUS_CHECK_S = 0.25
_CLEARED = b""  # an empty retained message removes the one before it


class ConditionMirror:
    """Keeps the condition topics and the status topic up to date, for one connection.

    It holds a copy of what the server retains, by topic, and sends only what differs from that.
    """

    def __init__(
        self, connection: MqttConnection, topics: Topics, conditions: Watch, state: BridgeState
    ) -> None:
        self._connection = connection
        self._topics = topics
        self._conditions = conditions
        self._state = state
        self._retained: dict[str, bytes] = {}
        self._status = BridgeStatus.STALE

    async def run(self) -> None:
        await self._read_retained()
        all_cleared = dict.fromkeys(self._retained, _CLEARED)
        await self._retain(all_cleared | self._wanted(self._conditions.open))
        while True:
            # A watch does not wake its reader when the bus goes away.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUS_CHECK_S):
                    changes = await self._conditions.changes()
                await self._retain(self._wanted(change.key for change in changes))
            status = BridgeStatus.ONLINE if self._conditions.current else BridgeStatus.STALE
            if status != self._status:
                await self._announce(status)

    async def _read_retained(self) -> None:
        """Learn which conditions the server retains.

        MQTT does not mark the last retained message. So the bridge publishes its own status after
        subscribing, and reads until that status comes back.
        """
        patterns = [self._topics.all_conditions, self._topics.status]
        for pattern in patterns:
            await self._connection.subscribe(pattern)
        await self._announce(BridgeStatus.STALE)
        try:
            while await self._read_next():
                pass
        except TimeoutError:
            raise MqttError(f"the bridge must be allowed to read {self._topics.status}") from None
        await self._connection.unsubscribe(patterns)

    async def _read_next(self) -> bool:
        """Note one message, and return False if it is the status that marks the end."""
        async with asyncio.timeout(_READ_TIMEOUT_S):
            message = await self._connection.inbox.get()
        self._connection.acknowledge(message)
        if message.topic == self._topics.status:
            return message.retain or message.payload != BridgeStatus.STALE.encode()
        if message.retain:
            self._retained[message.topic] = bytes(message.payload)
        return True

    def _wanted(self, keys: Iterable[ConditionKey]) -> dict[str, bytes]:
        """Return what each of these conditions' topics should retain now."""
        wanted = {}
        for key in keys:
            topic, event = self._topics.condition(key), self._conditions.open.get(key)
            max_bytes = self._connection.max_body_bytes(topic)
            wanted[topic] = messages.event_body(event, max_bytes) if event else _CLEARED
        return wanted

    async def _retain(self, wanted: dict[str, bytes]) -> None:
        """Publish the bodies that differ from the server's, and wait until it has taken them."""
        pubacks = {
            topic: await self._connection.publish(topic, body, retain=True)
            for topic, body in wanted.items()
            if body != self._retained.get(topic, _CLEARED)
        }
        for topic, puback in pubacks.items():
            await confirm(topic, puback)
            if wanted[topic] == _CLEARED:
                del self._retained[topic]
            else:
                self._retained[topic] = wanted[topic]
        self._state.conditions_retained = len(self._retained)

    async def _announce(self, status: BridgeStatus) -> None:
        topic = self._topics.status
        await confirm(topic, await self._connection.publish(topic, status.encode(), retain=True))
        self._status = status
