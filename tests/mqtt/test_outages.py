"""The broker, the bridge and Mosquitto as processes, each of which dies."""

import asyncio
import re
import shutil
import signal

import pytest

from tests.mqtt.mosquitto import DURABLE
from tests.support.cluster import first, history
from tests.support.smalldisk import SmallDisk
from tests.support.waiting import until

pytestmark = pytest.mark.mqtt

TOPIC = "ftbus/in/site.bmc.fan"
IN = ("--in-space", "site.bmc.*")


def alarms(*numbers):
    return [{"name": "FAN", "payload": {"n": number}} for number in numbers]


async def numbers_stored(bus):
    return [event.payload["n"] for event in await history(bus, "name=FAN")]


async def test_kill_9_of_each_party_loses_nothing_either_way(cluster, mosquitto):
    broker = cluster.broker()
    mosquitto.start(*DURABLE)
    listener = mosquitto.listen("ftbus/events/site.disk.smart/#")
    bridge = cluster.start("mqtt-bridge", "--mqtt", mosquitto.url, *IN)
    bridge.wait_for("in from .* connected")
    await mosquitto.status_is("online")
    async with cluster.connect() as bus:

        async def ticks():
            sending = (bus.publish("site.disk.smart", "TICK", timeout=None) for _ in range(30))
            return [event.seq for event in await asyncio.gather(*sending)]

        # The bridge dies with events that Mosquitto has not acknowledged, and never will.
        mosquitto.process.send_signal(signal.SIGSTOP)
        sent = await ticks() + await ticks()
        bridge.kill()
        mosquitto.process.kill()
        mosquitto.start(*DURABLE)
        mosquitto.publish(TOPIC, *alarms(0, 1))
        bridge.start()
        await until(lambda: sent[-1] in [each.json["seq"] for each in listener.messages])
        await first(bus, "name=FAN")

        # It dies with alarms that the bus has not stored.
        broker.kill()
        await mosquitto.status_is("stale")
        mosquitto.publish(TOPIC, *alarms(2, 3))
        bridge.kill()
        await mosquitto.status_is("offline")
        bridge.start().wait_for("in from .* connected")
        broker.start()
        await mosquitto.status_is("online")

        # It outlives the broker, with traffic on its way.
        sent += await ticks()
        mosquitto.publish(TOPIC, *alarms(4))
        broker.kill()
        mosquitto.publish(TOPIC, *alarms(5))
        broker.start()
        sent += await ticks()

        async def all_arrived():
            received = [each.json["seq"] for each in listener.messages]
            return sent[-1] in received and 5 in await numbers_stored(bus) and received

        assert [*dict.fromkeys(await until(all_arrived))] == sent
        stored = await numbers_stored(bus)
    assert [*dict.fromkeys(stored)] == [0, 1, 2, 3, 4, 5]
    assert stored[-3:] == [3, 4, 5]  # the broker's death alone doubles nothing
    assert "Traceback" not in bridge.log.read_text()


async def test_a_wiped_bus_is_reported_as_a_gap(cluster, mosquitto, bridge_here):
    broker = cluster.broker()
    mosquitto.start()
    gaps = mosquitto.listen("ftbus/gaps")
    async with bridge_here(cluster.url) as bridge:
        async with cluster.connect() as bus:
            await bus.publish("site.disk.smart", "FAILING", condition="nvme0")
        await until(mosquitto.conditions)
        broker.kill()
        await until(lambda: not bridge.state().bus_connected)
        shutil.rmtree(cluster.folder / "broker")
        broker.start()
        assert "restored or wiped" in (await gaps.take())[0].json["reason"]
        await until(lambda: not mosquitto.conditions())
        assert bridge.state().gaps == 1


async def test_alarms_wait_in_order_while_the_brokers_disk_is_full(
    cluster, mosquitto, bridge_here, caplog
):
    data = cluster.folder / "broker"
    disk = SmallDisk(cluster, data, "serve", "--listen", cluster.url, "--data", data)
    disk.process.wait_for("listening on")
    mosquitto.start()
    bulky = [{"name": "FAN", "payload": {"n": n, "log": "x" * 60_000}} for n in range(20)]
    async with bridge_here(cluster.url, spaces=["site.bmc.*"]) as bridge, cluster.connect() as bus:
        disk.fill()
        for alarm in bulky:
            mosquitto.publish(TOPIC, alarm)
        await until(lambda: "an alarm is waiting" in caplog.text)
        disk.free()
        await until(lambda: bridge.state().alarms_in == len(bulky))
        assert await numbers_stored(bus) == [*range(20)]


async def test_a_reader_sends_out_a_publisher_takes_in_and_a_revoked_key_drops_nothing(
    cluster, mosquitto, bridge_here
):
    broker = cluster.broker("--listen", "tcp://127.0.0.1:0")
    url = re.search(r"tcp://[\d.]+:\d+", broker.output)[0]
    mosquitto.start()
    listener = mosquitto.listen("reader/events/site.bmc.fan/#")  # not the events of keys

    def start(role, name, rights=(), flags=()):
        created = cluster.run(
            "keys", "create", "--role", role, "--out", cluster.folder, name, *rights
        )
        assert created.returncode == 0, created.stderr
        key = ("--url", url, "--credentials", cluster.folder / f"{name}.key")
        return cluster.start("mqtt-bridge", "--mqtt", mosquitto.url, "--name", name, *key, *flags)

    start("reader", "reader")
    inbound = start("publisher", "ftbus", ("--space", "site.bmc.*"), IN)
    inbound.wait_for("in from .* connected")
    await mosquitto.status_is("online", "reader")
    mosquitto.publish(TOPIC, *alarms(0))
    event = (await listener.take())[0].json
    assert (event["name"], event["role"], event["client"]) == ("FAN", "publisher", "mqtt-bridge")

    assert cluster.run("keys", "revoke", "ftbus").returncode == 0
    mosquitto.publish(TOPIC, *alarms(1))
    await until(lambda: inbound.popen.poll() == 1)
    assert "revoked" in inbound.output and "Traceback" not in inbound.output
    async with bridge_here(cluster.url, spaces=["site.bmc.*"]):
        assert (await listener.take(2))[1].json["payload"] == {"n": 1}
