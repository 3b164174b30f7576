import asyncio
import shutil
import signal
from urllib.parse import unquote

import pytest

from ftbus_agents.gateways.mqtt.bridge import stay_connected
from ftbus_agents.gateways.mqtt.connection import MqttError
from tests.console.rig import node_fault, node_recovery
from tests.mqtt.mosquitto import DURABLE
from tests.support.waiting import until

pytestmark = pytest.mark.mqtt

SPACE = "site.disk.smart"


async def burst(bus, count):
    return await asyncio.gather(*(bus.publish(SPACE, "TICK") for _ in range(count)))


async def open_conditions(bus, *names):
    events = await asyncio.gather(*(bus.publish(SPACE, "BAD", condition=name) for name in names))
    return {event.condition: event.id for event in events}


async def test_a_filters_events_go_out_in_order_at_qos_1(bus, mosquitto, bridge_here):
    mosquitto.start()
    listener = mosquitto.listen("ftbus/events/#")
    async with bridge_here(bus.url, filter="space=site.disk.*") as bridge:
        await bus.publish("site.fan.ipmi", "UNWANTED")
        first = await bus.publish("Site.Disk.smart", "failing", "error", node="n1", ranks=[3])
        events = [first, *await burst(bus, 600)]
        messages = await listener.take(len(events))
        await until(lambda: bridge.state().events_out == len(events))
    assert [each.json for each in messages] == [each.model_dump(mode="json") for each in events]
    assert messages[0][:2] == ("1", "ftbus/events/site.disk.smart/FAILING/error/n1/-")
    assert not mosquitto.retained("ftbus/events/#")


async def test_names_stay_text_in_topics(bus, mosquitto, bridge_here):
    mosquitto.start()
    listener = mosquitto.listen("ftbus/events/+/+/+/+/+")
    names = ["a/b", "+", "#", "$SYS", "%2F", "-", "训练 7", "\ufdd0", "/" * 255, "\U0010ffff" * 255]
    async with bridge_here(bus.url):
        for name in names:
            await bus.publish(SPACE, "BAD", node=name, job=name, condition=name * 4)
        messages = await listener.take(len(names))
        await until(lambda: len(mosquitto.conditions()) == len(names))
    assert [[*map(unquote, each.topic.split("/")[-2:])] for each in messages] == [
        [name, name] for name in names
    ]
    retained = mosquitto.retained("ftbus/conditions/+/+/+")
    assert {unquote(topic.split("/")[-1]) for topic in retained} == {name * 4 for name in names}


async def test_a_condition_is_retained_until_it_closes(bus, mosquitto, bridge_here):
    mosquitto.start()
    async with bridge_here(bus.url, filter="severity>=error") as bridge:
        for name in ("FAILING", "FAILED"):
            event = await bus.publish(SPACE, name, "error", node="n1", condition="nvme0")
            await until(lambda id=event.id: mosquitto.conditions() == {"nvme0": id})
        assert [*mosquitto.retained("ftbus/conditions/#")] == [f"ftbus/conditions/{SPACE}/n1/nvme0"]
        await until(lambda: bridge.state().conditions_retained == 1)
        await bus.publish(SPACE, "MENDED", "info", node="n1", condition="nvme0", closes=True)
        await until(lambda: not mosquitto.conditions())


async def test_a_returning_bridge_changes_only_what_differs(bus, mosquitto, bridge_here):
    mosquitto.start()
    # More than Mosquitto's queue for one client holds.
    opened = await open_conditions(bus, *map(str, range(1500)))
    async with bridge_here(bus.url):
        await mosquitto.status_is("online")
    await mosquitto.status_is("offline")
    assert mosquitto.conditions() == opened

    closing = (bus.publish(SPACE, "OK", condition=str(n), closes=True) for n in range(2, 1500))
    await asyncio.gather(*closing)
    wanted = {"0": opened["0"]} | await open_conditions(bus, "1", "new")
    topic = f"ftbus/conditions/{SPACE}/-/0"
    untouched = mosquitto.listen(topic, "-R")
    async with bridge_here(bus.url):
        await mosquitto.status_is("online")
        assert mosquitto.conditions() == wanted
    mosquitto.publish(topic, b"the first live message")
    assert (await untouched.take())[0].text == "the first live message"


@pytest.mark.parametrize("store", ["lost", "older"])
async def test_a_server_with_a_wrong_store_is_put_right(bus, mosquitto, bridge_here, store):
    mosquitto.start("persistence true")
    backup = mosquitto.store.with_suffix(".old")
    kept = await open_conditions(bus, "kept")
    await open_conditions(bus, "closed")
    async with bridge_here(bus.url) as bridge:
        await mosquitto.status_is("online")
        mosquitto.process.send_signal(signal.SIGUSR1)
        await until(mosquitto.store.exists)
        shutil.move(mosquitto.store, backup)
        await bus.publish(SPACE, "OK", condition="closed", closes=True)
        await until(lambda: mosquitto.conditions() == kept)
        mosquitto.process.kill()
        await until(lambda: not bridge.state().out_connected)
        if store == "older":
            shutil.move(backup, mosquitto.store)
        mosquitto.start("persistence true")
        await until(lambda: mosquitto.conditions() == kept)
        await mosquitto.status_is("online")


async def test_what_a_killed_server_never_acknowledged_is_sent_again(bus, mosquitto, bridge_here):
    mosquitto.start(*DURABLE)
    listener = mosquitto.listen("ftbus/events/#")
    async with bridge_here(bus.url) as bridge:
        await mosquitto.status_is("online")
        mosquitto.process.send_signal(signal.SIGSTOP)
        events = await burst(bus, 50)
        await bus.publish(SPACE, "TICK")  # a round trip, in which the bridge fills its window
        assert bridge.state().events_out == 0
        mosquitto.process.kill()
        mosquitto.start(*DURABLE)
        listener.process.kill()
        listener.process.start()
        messages = await listener.take(len(events))
    assert [each.json["seq"] for each in messages[:50]] == [each.seq for each in events]


async def test_a_first_start_with_the_server_down_loses_nothing(
    bus, mosquitto, bridge_here, caplog
):
    async with bridge_here(bus.url, wait=False):
        await until(lambda: "Connection refused; trying again" in caplog.text)
        event = await bus.publish(SPACE, "EARLY")
    mosquitto.start()
    listener = mosquitto.listen("ftbus/events/#")
    async with bridge_here(bus.url):
        assert (await listener.take())[0].json["id"] == event.id


async def test_a_refused_event_waits_until_the_server_takes_it(bus, mosquitto, bridge_here, caplog):
    rules = mosquitto.cluster.folder / "acl"
    rules.write_text("topic ftbus/status\n")
    mosquitto.start(guards=["allow_anonymous true", f"acl_file {rules}"])
    listener = mosquitto.listen("ftbus/events/#")
    async with bridge_here(bus.url) as bridge:
        event = await bus.publish(SPACE, "FAILING")
        await until(lambda: "FAILING/info/-/-: Not authorized" in caplog.text)
        assert bridge.state().events_out == 0
        rules.write_text("topic ftbus/#\n")
        mosquitto.process.send_signal(signal.SIGHUP)
        assert (await listener.take())[0].json["id"] == event.id


async def test_an_event_over_the_servers_limit_goes_without_its_bulk(bus, mosquitto, bridge_here):
    mosquitto.start("max_packet_size 2000")
    listener = mosquitto.listen("ftbus/events/#")
    async with bridge_here(bus.url):
        event = await bus.publish(SPACE, "BIG", condition="c", payload={"log": "x" * 5000})
        await bus.publish(SPACE, "NEXT")
        big, following = (each.json for each in await listener.take(2))
        await until(lambda: mosquitto.conditions() == {"c": event.id})
    assert (big["id"], big["payload"], big["truncated"]) == (event.id, {}, True)
    assert "truncated" not in following


async def test_a_stop_at_the_moment_of_a_disconnection_is_obeyed():
    sessions = []

    async def session():
        sessions.append(asyncio.Event())
        try:
            await sessions[-1].wait()
        except asyncio.CancelledError:
            if len(sessions) == 1:
                raise MqttError("the connection ended") from None
            raise

    running = asyncio.create_task(stay_connected("out", session))
    await until(lambda: sessions)
    running.cancel()
    await until(lambda: running.done() or len(sessions) > 1)
    assert running.cancelled()


async def test_a_fault_of_a_node_is_retained_until_it_is_mended(bus, mosquitto, bridge_here):
    mosquitto.start()
    async with bridge_here(bus.url):
        fault = await bus.send(node_fault("n1", component="fan/#+"))
        await until(lambda: [*mosquitto.conditions().values()] == [fault.id])
        assert mosquitto.retained("ftbus/conditions/ftb.node.ftbus/n1/+")
        await bus.send(node_recovery(fault))
        await until(lambda: not mosquitto.conditions())
