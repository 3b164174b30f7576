"""What two brokers must agree on, and how clients move between them."""

import asyncio
import signal
import time
from types import SimpleNamespace

import pytest

from ftbus.broker.cluster.members import living
from ftbus.broker.cluster.server import ClusterTuning
from ftbus.broker.cluster.term import HEARTBEAT_S
from ftbus.broker.state import Retention
from ftbus.client.bus import broker_status
from ftbus.client.connection import Connection
from ftbus.wire.messages import StatusRequest
from tests.support.cluster import first, history
from tests.support.nats import LoneNats
from tests.support.raw import RawClient, body
from tests.support.smalldisk import SmallDisk
from tests.support.waiting import PATIENCE_S, take, until

pytestmark = pytest.mark.nats


async def test_brokers_that_start_together_make_one_bus(brokers):
    names, both = "ab", asyncio.Barrier(2)

    async def serve_and_publish(name):
        async with brokers.serving(name) as server, brokers.connect(name) as bus:
            await asyncio.gather(*(bus.publish("a.b.c", "X", job="j") for _ in range(300)))
            await both.wait()
            async with brokers.connect(name) as reader:
                return server.broker.replica.state.header.public_key, await history(reader)

    one, other = await asyncio.gather(*map(serve_and_publish, names))
    assert one == other and len(one[1]) == 600


async def test_a_client_leaves_a_stopped_broker_with_its_cursor_watch_and_lease(brokers, cluster):
    stopped = cluster.start(*brokers.flags("a"))
    stopped.wait_for("listening on")
    async with (
        brokers.serving("b"),
        brokers.connect("a", "b") as bus,
        bus.subscribe(durable="d") as events,
        bus.watch() as watch,
        bus.lease("leader", ttl=600) as lease,
    ):
        before = await bus.publish("a.b.c", "X", condition="before")
        await events.ack((await take(events))[0])
        stopped.send_signal(signal.SIGSTOP)
        after = await bus.publish("a.b.c", "X", condition="after", lease=lease)
        assert bus.url == brokers.url("b")
        assert await take(events) == [after]
        await until(lambda: watch.current and list(watch.open.values()) == [before, after])
        stopped.send_signal(signal.SIGCONT)
        async with brokers.connect("a") as again:
            assert await history(again) == [before, after]


async def test_an_idle_client_sends_nothing_between_its_usual_pings(brokers):
    async with brokers.serving("a", timeout_s=3600) as server:
        server.broker.failover_s = 1
        async with brokers.connect("a") as bus:
            await bus.publish("a.b.c", "X")
            link, header = bus._connection.link, server.broker.replica.state.header
            await until(lambda: link._failover and not link._failover._timer)
            [session] = server.broker.sessions.values()
            heard, two_heartbeats_on = session.last_heard, header.position + 2
            await until(lambda: header.position >= two_heartbeats_on)
            assert session.last_heard == heard


async def test_a_broker_that_wakes_from_a_long_stop_shows_no_stale_state(
    brokers, cluster, monkeypatch
):
    # As soon as the sleeper must doubt that it is current.
    monkeypatch.setattr(
        "ftbus.broker.cluster.members.SILENCE_S", HEARTBEAT_S + ClusterTuning().commit_timeout_s
    )
    sleeper = cluster.start(*brokers.flags("a"))
    sleeper.wait_for("listening on")
    with RawClient(brokers.url("a")) as client:
        async with brokers.serving("b") as server, brokers.connect("b") as bus:
            await client.hello()
            sleeper.send_signal(signal.SIGSTOP)
            await bus.publish("a.b.c", "X", condition="opened meanwhile")
            await client.send({"t": "watch", "id": 1})
            await until(lambda: len(living(server.broker.replica.state)) == 1)
            earlier = len(sleeper.output)
            sleeper.send_signal(signal.SIGCONT)
            await until(lambda: "serving again" in sleeper.output[earlier:])
        await client.send({"t": "hello", "protocol": 1, "instance": "i"}, {"t": "watch", "id": 2})
        changes = await client.expect("changes")
        assert (changes["id"], len(changes["events"])) == (2, 1)


async def test_a_dead_brokers_agents_and_cursors_pass_to_the_living(brokers, monkeypatch):
    monkeypatch.setattr("ftbus.broker.cluster.term.HEARTBEAT_S", 0.1)
    async with brokers.serving("b", timeout_s=1), brokers.connect("b") as bus:
        with RawClient(brokers.url("a")) as doomed:
            async with brokers.serving("a"):
                await doomed.hello(role="agent", node="gone")
                await doomed.send({"t": "subscribe", "id": 1, "durable": "d"})
                await doomed.expect("subscribed")
        monkeypatch.setattr("ftbus.broker.cluster.members.SILENCE_S", 0.5)
        assert (await first(bus, "name=CLIENT_LOST")).node == "gone"
        async with brokers.connect("b") as reader:
            status, _ = await broker_status(reader)
        assert [each.connected for each in status.subscribers] == [False]


async def test_a_node_has_one_agent_across_brokers(brokers):
    old, new = (Connection(brokers.url(name), role="agent", node="n1") for name in "ab")
    async with brokers.serving("a"), brokers.serving("b"), old.running():
        await old.wait_up(PATIENCE_S)
        async with brokers.connect("a"), new.running():
            assert "another agent has connected as n1" in str(await until(lambda: old.failure))
            await new.request(StatusRequest())


async def test_a_standby_on_another_broker_takes_over_from_a_dead_subscriber(brokers):
    async with (
        brokers.serving("a", timeout_s=3600),
        brokers.serving("b"),
        brokers.connect("b") as bus,
    ):
        with RawClient(brokers.url("a")) as active:
            await active.hello()
            await active.send({"t": "subscribe", "id": 1, "durable": "d"})
            await active.expect("subscribed")
            standby = await bus.subscribe(durable="d").__aenter__()
            sent = await bus.publish("a.b.c", "X")
        assert await take(standby) == [sent]


async def test_the_latest_broker_to_start_sets_retention_for_all(brokers, caplog):
    async with (
        brokers.serving("a", retention=Retention(age_s=5000)) as earlier,
        brokers.serving("b", retention=Retention(age_s=7000)),
    ):
        await until(lambda: earlier.broker.replica.state.header.retention_age_s == 7000)
    assert "flags differ" in caplog.text


async def test_a_fast_clock_does_not_enter_the_log(brokers, monkeypatch, caplog):
    fast = SimpleNamespace(time=lambda: time.time() + 86400, monotonic=time.monotonic)
    for module in ("server", "cluster.clock"):
        monkeypatch.setattr(f"ftbus.broker.{module}.time", fast)
    async with brokers.serving("a"), brokers.connect("a") as bus:
        assert (await bus.publish("a.b.c", "X")).stored.timestamp() < time.time() + 3600
        await until(lambda: "from NATS's" in caplog.text)


async def test_without_its_log_a_broker_stops_listening_and_then_serves_again(cluster, brokers_on):
    nats = LoneNats(cluster)
    brokers = brokers_on(nats)
    async with (
        brokers.serving("a", tuning=ClusterTuning(commit_timeout_s=1)) as server,
        brokers.connect("a") as bus,
        bus.watch() as watch,
    ):
        nats.freeze()
        publishing = asyncio.ensure_future(bus.publish("a.b.c", "X", condition="c"))
        await until(lambda: not (cluster.folder / "a.sock").exists() and not watch.current)
        assert not server.serving and not publishing.done()
        nats.process.send_signal(signal.SIGCONT)
        sent = await publishing
        assert await history(bus) == [sent]
        await until(lambda: server.serving and watch.current and watch.open)


async def test_a_flood_waits_outside_the_broker_and_fits_a_small_max_payload(cluster, brokers_on):
    nats = LoneNats(cluster, "max_payload: 256KB")
    brokers = brokers_on(nats)
    events = [body(payload={"x": "y" * 60_000})] * 15
    async with brokers.serving("a") as server:
        with RawClient(brokers.url("a")) as client:
            await client.hello()
            nats.freeze()
            for number in range(1, 150, 15):
                batch = {"producer": "p", "n": number, "floor": 1, "events": events}
                await client.send({"t": "publish", **batch})
            router, batcher = server._term._router, server._term._batcher
            await until(lambda: router._unix.line and not router.gate())
            assert 0 < batcher.waiting_bytes < 2 * 2**20
            nats.process.send_signal(signal.SIGCONT)
            receipts = []
            while sum(each["count"] for each in receipts) < 150:
                receipts += (await client.expect("receipts"))["receipts"]
    assert all(each["n"] == each["seq"] for each in receipts)


async def test_a_broker_with_a_full_disk_stands_aside_and_then_agrees(brokers, cluster):
    disk = SmallDisk(cluster, cluster.folder / "a", *brokers.flags("a"))
    disk.process.wait_for("listening on")
    async with brokers.serving("b"), brokers.connect("a", "b") as bus:
        disk.fill()
        sent = []
        for number in range(20):
            fields = {"job": "j", "condition": str(number), "payload": {"x": "y" * 50_000}}
            sent.append(await bus.publish("a.b.c", "X", **fields))
        await until(lambda: "not serving: the disk is full" in disk.process.output)
        assert bus.url == brokers.url("b")
        disk.free()
        async with brokers.connect("a") as again:
            assert await history(again) == sent == await history(bus)
