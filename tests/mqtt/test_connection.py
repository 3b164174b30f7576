"""A connection ends promptly, and says why, when its server freezes or talks nonsense."""

import asyncio
import os
import signal

import pytest

from ftbus.errors import first_cause
from ftbus_agents.gateways.mqtt import connection as connections
from ftbus_agents.gateways.mqtt.connection import MqttConnection, MqttError, confirm
from ftbus_agents.gateways.mqtt.settings import ServerAddress, ServerSettings

pytestmark = pytest.mark.mqtt


def connection_to(url):
    return MqttConnection(ServerSettings(ServerAddress.parse(url)), "test", persistent=False)


async def test_a_frozen_server_is_noticed_by_its_missing_pings(mosquitto, monkeypatch):
    monkeypatch.setattr(connections, "_KEEPALIVE_S", 2)
    mosquitto.start()
    connection = connection_to(mosquitto.url)
    with pytest.raises(ExceptionGroup) as failure:
        async with connection.opened():
            mosquitto.process.send_signal(signal.SIGSTOP)
            while True:
                await confirm("a", await connection.publish("a", b"1"))
    mosquitto.process.kill()
    assert isinstance(cause := first_cause(failure.value), MqttError)
    assert "fell silent" in str(cause)


async def test_closing_frees_the_socket_though_a_frozen_server_takes_no_more(mosquitto):
    mosquitto.start()
    descriptors = set(os.listdir("/proc/self/fd"))  # noqa: PTH208
    connection = connection_to(mosquitto.url)
    async with connection.opened():
        mosquitto.process.send_signal(signal.SIGSTOP)
        await connection.publish("a", bytes(32 * 2**20))  # more than the kernel's buffers hold
    assert set(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208
    mosquitto.process.kill()
    mosquitto.start()
    async with connection_to(mosquitto.url).opened():  # the event loop takes that descriptor again
        pass


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n" * 9, b"\x20\x03\0\0\x7f"])
async def test_a_server_that_does_not_speak_mqtt_is_a_failure_to_try_again_after(answer):
    async def serve(reader, writer):
        await reader.read(1024)
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        with pytest.raises(ExceptionGroup) as failure:
            async with connection_to(
                f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            ).opened():
                await asyncio.Event().wait()
    assert isinstance(cause := first_cause(failure.value), MqttError)
    assert "did not answer" not in str(cause)
