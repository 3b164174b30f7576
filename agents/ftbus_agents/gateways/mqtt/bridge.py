"""The daemon. Each direction has its own MQTT connection, so that neither can stall the other."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from aiomqtt import Will

from ftbus import Bus, Watch
from ftbus_agents.gateways.mqtt.forwarder import Forwarder
from ftbus_agents.gateways.mqtt.intake import Intake
from ftbus_agents.gateways.mqtt.link import Link, stay_connected
from ftbus_agents.gateways.mqtt.messages import Status
from ftbus_agents.gateways.mqtt.mirror import Mirror
from ftbus_agents.gateways.mqtt.settings import BridgeSettings
from ftbus_agents.gateways.mqtt.state import BridgeState

log = logging.getLogger(__name__)


class Bridge:
    def __init__(self, settings: BridgeSettings, bus: Bus) -> None:
        self._settings = settings
        self._bus = bus
        self._state = BridgeState(in_connected=False if settings.in_spaces.patterns else None)
        # A bad filter is refused here, before anything has started.
        self._events = bus.subscribe(settings.filter, durable=f"mqtt-bridge/{settings.name}")

    def state(self) -> BridgeState:
        """A snapshot, for metrics and health checks."""
        return replace(self._state, bus_connected=self._bus.connected)

    async def run(self) -> None:
        address = self._settings.server.address
        async with asyncio.TaskGroup() as tasks:
            if self._settings.in_spaces.patterns:
                tasks.create_task(stay_connected(f"in from {address}", self._take_in))
            # Entered before MQTT is tried: the bridge has its place even if the server is down.
            async with self._events, self._bus.watch(self._settings.filter) as conditions:
                forwarder = Forwarder(self._settings, self._events, self._state)
                session = partial(self._send_out, forwarder, conditions)
                await stay_connected(f"out to {address}", session)

    async def _send_out(self, forwarder: Forwarder, conditions: Watch) -> None:
        settings = self._settings
        will = Will(settings.topics.status, Status.OFFLINE.encode(), qos=1, retain=True)
        link = Link(settings.server, f"{settings.name}-out", persistent=False, will=will)
        try:
            async with link.opened(), asyncio.TaskGroup() as tasks:
                log.info("out to %s: connected", settings.server.address)
                self._state.out_connected = True
                tasks.create_task(Mirror(link, settings.topics, conditions, self._state).run())
                tasks.create_task(forwarder.run(link))
        finally:
            self._state.out_connected = False

    async def _take_in(self) -> None:
        settings = self._settings
        link = Link(settings.server, f"{settings.name}-in", persistent=True)
        try:
            async with link.opened():
                await link.listen(settings.topics.all_alarms)
                log.info("in from %s: connected", settings.server.address)
                self._state.in_connected = True
                await Intake(link, settings, self._bus, self._state).run()
        finally:
            self._state.in_connected = False
