import pytest

from tests.mqtt.mosquitto import DURABLE
from tests.support.cluster import first, history
from tests.support.waiting import until

pytestmark = pytest.mark.mqtt

TOPIC = "ftbus/in/site.bmc.fan"
BMC = ["site.bmc.*"]


async def names_up_to_a_last_alarm(bus, mosquitto):
    """Alarms keep their order, so all earlier messages have been dealt with by then."""
    mosquitto.publish(TOPIC, {"name": "LAST"})
    await first(bus, "name=LAST")
    return [event.name for event in await history(bus) if event.name != "LAST"]


async def test_inbound_is_off_by_default(bus, mosquitto, bridge_here):
    mosquitto.start()
    mosquitto.publish(TOPIC, {"name": "FAN_FAILED"}, retain=True)
    async with bridge_here(bus.url) as bridge:
        await mosquitto.status_is("online")
        assert bridge.state().in_connected is None
    assert "ftbus-out" in mosquitto.process.output and "ftbus-in" not in mosquitto.process.output
    assert not await history(bus)


async def test_an_alarm_opens_and_closes_a_condition(bus, mosquitto, bridge_here):
    mosquitto.start()
    alarm = {"name": "SWITCH_FAULT", "node": "n1", "condition": "port3", "payload": {"code": "7"}}
    async with bridge_here(bus.url, spaces=["ftb.switch.ascend"]):
        mosquitto.publish("ftbus/in/ftb.switch.ascend/n1/port3", alarm)
        event = await first(bus, "name=SWITCH_FAULT")
        assert event.model_dump(include=set(alarm)) == alarm
        await until(lambda: mosquitto.conditions() == {"port3": event.id})
        mosquitto.publish("ftbus/in/ftb.switch.ascend", alarm | {"closes": True})
        await until(lambda: not mosquitto.conditions())


async def test_a_rule_makes_a_node_fault_of_an_alarm(cluster, mosquitto, bridge_here):
    health = cluster.folder / "health.toml"
    health.write_text('sources = []\n[[rule]]\nevent = "name=FAN_FAILED"\nimpact = "hold"')
    alarm = {"name": "FAN_FAILED", "node": "n1", "condition": "fan3"}
    mosquitto.start()
    cluster.broker()
    async with (
        cluster.agent_here("n1", health=health),
        cluster.connect() as bus,
        bridge_here(cluster.url, spaces=BMC),
    ):
        mosquitto.publish(TOPIC, alarm)
        fault = (await first(bus, "name=NODE_FAULT")).payload
        assert (fault["impact"], fault["component"]) == ("hold", "fan3")
        mosquitto.publish(TOPIC, alarm | {"name": "FAN_OK", "closes": True})
        assert (await first(bus, "name=NODE_RECOVERED")).payload["component"] == "fan3"


async def test_a_bad_message_is_reported_and_skipped(bus, mosquitto, bridge_here, caplog):
    mosquitto.start()
    reports = mosquitto.listen("ftbus/rejected")
    bad = [
        (TOPIC, b"\xff\x1b[2J", "not UTF-8"),
        (TOPIC, {"name": "FAN", "severity": "loud"}, "severity must be"),
        (TOPIC, {"name": "FAN", "payload": {"log": "x" * 70_000}}, "the limit is"),
        (TOPIC, {"name": "AUTOMATION_RESUMED"}, "built-in"),
        ("ftbus/in", {"name": "FAN"}, "ftbus/in/SPACE"),
        ("ftbus/in/site.door.lock", {"name": "OPEN"}, "not allowed"),
        ("ftbus/in/ftb.rm_js.ftbus", {"name": "JOB_EVACUATE"}, "built in"),
    ]
    async with bridge_here(bus.url, spaces=BMC) as bridge:
        for topic, body, _ in bad:
            mosquitto.publish(topic, body)
        assert await names_up_to_a_last_alarm(bus, mosquitto) == []
        assert bridge.state().alarms_rejected == len(bad)
    for report, (topic, _, cause) in zip(await reports.take(len(bad)), bad, strict=True):
        assert report.json["topic"] == topic
        assert cause in report.json["reason"] and cause in caplog.text


async def test_a_retained_alarm_comes_in_once(bus, mosquitto, bridge_here):
    mosquitto.start(*DURABLE)
    mosquitto.publish(f"{TOPIC}/n1", {"name": "STANDING"}, retain=True)
    async with bridge_here(bus.url, spaces=BMC) as bridge:
        await until(lambda: bridge.state().alarms_in == 1)
    mosquitto.publish(f"{TOPIC}/n2", {"name": "WHILE_AWAY"}, retain=True)
    async with bridge_here(bus.url, spaces=BMC) as bridge:
        await until(lambda: bridge.state().alarms_in)
    await mosquitto.status_is("offline")  # so it has read the bridge's last acknowledgement
    mosquitto.process.stop()
    mosquitto.start(*DURABLE)
    async with bridge_here(bus.url, spaces=BMC) as bridge:
        mosquitto.publish(f"{TOPIC}/n1", b"", retain=True)
        assert await names_up_to_a_last_alarm(bus, mosquitto) == ["STANDING", "WHILE_AWAY"]
        assert bridge.state().alarms_rejected == 0


async def test_two_bridges_that_feed_each_other_make_no_loop(bus, mosquitto, bridge_here, caplog):
    def echoes():
        return caplog.text.count("ignored a bridge's own output")

    mosquitto.start()
    # All that the second says lands among the first one's alarms.
    async with (
        bridge_here(bus.url, spaces=BMC),
        bridge_here(bus.url, name="two", prefix=f"{TOPIC}/two", spaces=BMC),
    ):
        mosquitto.publish(TOPIC, {"name": "FAN_FAILED", "condition": "fan3"})
        await until(lambda: echoes() == 2)  # the event, and the condition
        # And a relay brings the first one's output to the second.
        (body,) = mosquitto.retained(f"{TOPIC}/two/conditions/#").values()
        mosquitto.publish(f"{TOPIC}/two/in/site.bmc.fan", body.encode())
        await until(lambda: echoes() == 4)  # that topic is among the alarms of both
        assert await names_up_to_a_last_alarm(bus, mosquitto) == ["FAN_FAILED"]
