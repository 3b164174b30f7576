import asyncio
import contextlib

import pytest

import ftbus
from ftbus.testing import local_bus
from ftbus_agents.gateways.mqtt.alarms import AllowedSpaces
from ftbus_agents.gateways.mqtt.bridge import Bridge
from ftbus_agents.gateways.mqtt.settings import BridgeSettings, ServerAddress, ServerSettings
from ftbus_agents.gateways.mqtt.topics import Topics
from tests.mqtt.mosquitto import Mosquitto
from tests.support.waiting import until


@pytest.fixture
def mosquitto(cluster):
    """Not yet started."""
    with contextlib.closing(Mosquitto(cluster)) as mosquitto:
        yield mosquitto


@pytest.fixture
async def bus():
    async with local_bus() as bus:
        yield bus


@pytest.fixture
def bridge_here(mosquitto, caplog):
    """Runs a bridge inside the test's loop, with an operator's rights unless given a key."""

    @contextlib.asynccontextmanager
    async def run(url, *, name="ftbus", prefix=None, filter="", spaces=(), server=None, wait=True):
        server = server or ServerSettings(ServerAddress.parse(mosquitto.url))
        topics = Topics(prefix or name)
        settings = BridgeSettings(name, server, topics, filter, AllowedSpaces(spaces))
        async with ftbus.connect(url, timeout=None) as bus:
            bridge = Bridge(settings, bus)
            running = asyncio.create_task(bridge.run())
            try:
                if wait:
                    await until(lambda: running.done() or is_connected(bridge.state()))
                yield bridge
            finally:
                running.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await running
        assert not [each.getMessage() for each in caplog.records if each.name == "asyncio"]

    return run


def is_connected(state):
    return state.out_connected and state.in_connected is not False
