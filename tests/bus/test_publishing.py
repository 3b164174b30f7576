import asyncio
from datetime import UTC, datetime

import pytest

import ftbus
import ftbus.testing
from ftbus import limits
from ftbus.client import backlog
from tests.support.cluster import history
from tests.support.raw import RawClient, body
from tests.support.waiting import take, until


async def test_local_bus_needs_no_set_up_and_takes_more_clients():
    async with ftbus.testing.local_bus() as bus, ftbus.connect(bus.url, timeout=60) as other:
        await bus.publish("ftb.npu.agent", "DEVICE_LOST", "error", job="train-42", ranks=[3])
        assert [(each.name, each.ranks) for each in await history(other)] == [("DEVICE_LOST", (3,))]


async def test_publish_returns_the_event_that_subscribers_get(bus):
    payload = {"disk": "nvme0", "nested": {"list": [1, 2.5, None, True]}, "": "é"}
    async with bus.subscribe() as events:
        sent = await bus.publish(
            "Site.disk.smart", "Failing", "ERROR", job="j", ranks=[0], payload=payload
        )
        assert await take(events) == [sent]
    assert (sent.seq, sent.space, sent.severity, sent.payload) == (
        1,
        "Site.disk.smart",
        "error",
        payload,
    )
    assert sent.role == "operator"
    assert abs((datetime.now(UTC) - sent.stored).total_seconds()) < 600


async def test_concurrent_publishes_keep_their_order_beyond_the_window(bus):
    count = 3 * limits.WINDOW_EVENTS
    sent = await asyncio.gather(
        *(bus.publish("a.b.c", "X", payload={"n": n}) for n in range(count))
    )
    assert [event.seq for event in sent] == list(range(1, count + 1))
    assert await history(bus) == sent


def nested(depth):
    return {"x": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"space": "a.b"}, "space must be region.category.component"),
        ({"name": "no-dash"}, "name must be letters"),
        ({"name": "X\n"}, "name must be letters"),
        ({"severity": "loud"}, "severity must be info"),
        ({"job": "a\x1b[2Jb"}, "job must be text"),
        ({"job": ""}, "job must be text"),
        ({"ranks": [-1]}, r"ranks must be .*, not \[-1\]"),
        ({"job": b"j"}, "job must be text .*, not b'j'"),
        ({"ranks": "12"}, "ranks must be"),
        ({"closes": True}, "names none"),
        ({"payload": [1]}, "payload must be a map"),
        ({"payload": {"x": float("nan")}}, "nan"),
        ({"payload": {"x": b"raw"}}, "bytes"),
        ({"payload": {"x": {1: 2}}}, "keys must be text"),
        ({"payload": {"x": 2**70}}, "cannot be sent"),
        ({"payload": {"x": "\ud800"}}, "cannot be sent"),
        ({"payload": nested(17)}, "deeper than 16"),
        ({"payload": {"x": "y" * 70_000}}, "the limit is 65,536"),
        ({"expect": "absent"}, "names none"),
    ],
)
async def test_a_bad_event_is_refused_with_its_cause_and_spoils_no_other(bus, fields, cause):
    with pytest.raises(ftbus.InvalidInput, match=cause):
        await bus.publish(**{"space": "a.b.c", "name": "X", **fields})
    assert (await bus.publish("a.b.c", "X", payload=nested(16))).seq == 1


async def test_a_resend_is_stored_once_and_a_gap_is_never_skipped(broker, bus):
    with RawClient(broker.url) as client:
        await client.hello()
        first = await client.publish(1, body(name="A"), body(name="bad name"))
        assert await client.publish(5, body(name="E")) == {**first, "receipts": []}
        await broker.restart()
    with RawClient(broker.url) as client:
        await client.hello()
        again = await client.publish(1, body(name="A"), body(name="bad name"), body(name="C"))
    assert again["receipts"][:2] == first["receipts"]
    assert again["receipts"][1]["code"] == "invalid"
    assert [event.name for event in await history(bus)] == ["A", "C"]


async def test_a_publisher_cannot_forge_what_the_broker_vouches_for(broker, bus):
    with RawClient(broker.url) as client:
        welcome = await client.hello()
        await client.publish(1, body(seq=99, user="ceo", role="agent", stored=1.0, from_v2=[1]))
    [event] = await history(bus)
    assert (event.seq, event.user, event.role) == (1, welcome["user"], "operator")
    assert event.stored.year > 1970


async def test_publishing_waits_out_a_restart(broker, bus):
    await broker.stop()
    await until(lambda: not bus.connected)
    sending = asyncio.gather(*(bus.publish("a.b.c", "X") for _ in range(5)))
    await broker.start()
    assert [event.seq for event in await sending] == [1, 2, 3, 4, 5]


async def test_an_event_that_timed_out_unsent_is_never_stored(broker, bus):
    await broker.stop()
    await until(lambda: not bus.connected)
    with pytest.raises(ftbus.Unreachable, match=r"broker\.sock"):
        await bus.publish("a.b.c", "LATE", timeout=0.05)
    await broker.start()
    await bus.publish("a.b.c", "NEXT")
    assert [event.name for event in await history(bus)] == ["NEXT"]


async def test_fire_and_forget_never_raises_and_keeps_its_place_in_the_order(broker, bus, caplog):
    async with broker.connect() as sender:
        assert not sender.publish_nowait("not a space", "X")
        assert not sender.publish_nowait("a.b.c", "X", colour="red")
        assert sender.publish_nowait("a.b.c", "A")
        await sender.publish("a.b.c", "B")
        assert sender.publish_nowait("a.b.c", "C")
    assert not sender.publish_nowait("a.b.c", "AFTER_CLOSING")
    assert [event.name for event in await history(bus)] == ["A", "B", "C"]
    assert "space must be" in caplog.text


async def test_a_full_queue_drops_info_before_fatal_and_reports_it(broker, bus):
    await broker.stop()
    await until(lambda: not bus.connected)
    bus.publish_nowait("a.b.c", "FIRE", "fatal")
    for _ in range(backlog.BACKLOG_EVENTS + 4):
        bus.publish_nowait("a.b.c", "CHATTER")
    await broker.start()
    async with bus.subscribe("severity>=warning", start="first") as events:
        loss, fire = await take(events, 2)
    assert (loss.name, loss.payload, fire.name) == (
        "EVENTS_DROPPED",
        {"dropped": {"info": 5}},
        "FIRE",
    )


async def test_an_absent_broker_is_named(cluster):
    with pytest.raises(ftbus.Unreachable, match="no such socket"):
        async with ftbus.connect(cluster.url, timeout=0.1):
            pass


async def test_a_client_moves_on_to_an_address_that_answers(broker, cluster):
    async with ftbus.connect([f"ipc://{cluster.folder}/none", broker.url], timeout=60) as bus:
        assert bus.url == broker.url
