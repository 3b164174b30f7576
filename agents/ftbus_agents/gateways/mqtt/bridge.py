"""Runs the bridge's two directions, and connects each again whenever it fails."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from ftbus import Bus, InvalidInput, Watch
from ftbus.backoff import Backoff
from ftbus.errors import first_cause
from ftbus_agents.gateways.mqtt.connection import MqttConnection, MqttError
from ftbus_agents.gateways.mqtt.forwarder import EventForwarder
from ftbus_agents.gateways.mqtt.intake import AlarmIntake
from ftbus_agents.gateways.mqtt.messages import BridgeStatus
from ftbus_agents.gateways.mqtt.mirror import ConditionMirror
from ftbus_agents.gateways.mqtt.settings import BridgeSettings
from ftbus_agents.gateways.mqtt.state import BridgeState

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.1
_LONGEST_RETRY_S = 5.0


class Bridge:
    """Carries events and conditions out to an MQTT server, and alarms in from it.

    Each direction has its own MQTT connection, so that neither can stall the other. The bridge owns
    what outlives those connections: the durable subscription on the bus, and the counters.
    """

    def __init__(self, settings: BridgeSettings, bus: Bus) -> None:
        self._settings = settings
        self._bus = bus
        self._state = BridgeState(in_connected=False if settings.in_spaces.patterns else None)
        # A bad filter is refused here, before anything has started.
        self._events = bus.subscribe(settings.filter, durable=f"mqtt-bridge/{settings.name}")

    def state(self) -> BridgeState:
        """Return a snapshot, for metrics and the readiness probe."""
        return replace(self._state, bus_connected=self._bus.connected)

    async def run(self) -> None:
        address = self._settings.server.address
        async with asyncio.TaskGroup() as tasks:
            if self._settings.in_spaces.patterns:
                tasks.create_task(stay_connected(f"in from {address}", self._take_in))
            # Subscribe before trying MQTT, so that the bus keeps events while the server is down.
            async with self._events, self._bus.watch(self._settings.filter) as conditions:
                forwarder = EventForwarder(self._settings, self._events, self._state)
                session = partial(self._send_out, forwarder, conditions)
                await stay_connected(f"out to {address}", session)

    async def _send_out(self, forwarder: EventForwarder, conditions: Watch) -> None:
        settings = self._settings
        connection = MqttConnection(settings.server, f"{settings.name}-out", persistent=False)
        connection.set_will(settings.topics.status, BridgeStatus.OFFLINE.encode())
        try:
            async with connection.opened(), asyncio.TaskGroup() as tasks:
                log.info("out to %s: connected", settings.server.address)
                self._state.out_connected = True
                mirror = ConditionMirror(connection, settings.topics, conditions, self._state)
                tasks.create_task(mirror.run())
                tasks.create_task(forwarder.run(connection))
        finally:
            self._state.out_connected = False

    async def _take_in(self) -> None:
        settings = self._settings
        connection = MqttConnection(settings.server, f"{settings.name}-in", persistent=True)
        try:
            async with connection.opened():
                await connection.subscribe(settings.topics.all_alarms)
                log.info("in from %s: connected", settings.server.address)
                self._state.in_connected = True
                await AlarmIntake(connection, settings, self._bus, self._state).run()
        finally:
            self._state.in_connected = False


async def stay_connected(label: str, session: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    """Run `session`, which opens a connection, again each time that it fails.

    A failure that repeats is logged once.
    """
    backoff, last_reason = Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S), None
    while True:
        began = time.monotonic()
        try:
            await _run_in_own_task(session())
        except* (MqttError, InvalidInput) as failures:  # the latter: a secret's file is unreadable
            if time.monotonic() - began > _LONGEST_RETRY_S:
                backoff.clear()
                last_reason = None
            if (reason := str(first_cause(failures))) != last_reason:
                log.warning("%s: %s; trying again", label, reason)
            last_reason = reason
        await asyncio.sleep(backoff.failed(time.monotonic()))


async def _run_in_own_task(session: Coroutine[Any, Any, None]) -> None:
    """Await `session` in such a way that a cancellation always reaches the caller.

    A task group that fails just as it is cancelled raises only the failure. The bridge would then
    connect again, when it had been told to stop.
    """
    task = asyncio.create_task(session)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise
    task.result()
