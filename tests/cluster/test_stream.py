"""Damage to the stream, snapshots, and moving a store in and out of a cluster."""

import asyncio
import contextlib
import json
import socket
import sys
from dataclasses import replace

import pytest

import ftbus
from ftbus.broker.backups import back_up
from ftbus.broker.cluster.connection import NatsConnection
from ftbus.broker.cluster.server import ClusterTuning, import_store
from ftbus.broker.cluster.snapshots import SnapshotStore
from ftbus.broker.cluster.stream import ReplicatedLog
from ftbus.broker.records import BrokerGone
from ftbus.broker.server import embedded_server
from ftbus.client.bus import broker_status
from tests.support.cluster import FTBUS, history
from tests.support.nats import Network, ThreeNats
from tests.support.waiting import PATIENCE_S, take, until

pytestmark = pytest.mark.nats

EAGER = ClusterTuning(commit_timeout_s=PATIENCE_S, housekeeping_s=0.05, snapshot_bytes=1)
EAGER_FTBUS = (
    sys.executable,
    "-c",
    "import functools, runpy; from ftbus.broker.cluster import safety, server, housekeeping;"
    "eager = {'housekeeping_s': 0.2, 'snapshot_bytes': 1};"
    "server.ClusterTuning = functools.partial(server.ClusterTuning, **eager);"
    "housekeeping._OTHER_ANSWERS_S = 0; safety._SILENT_NS = 2e9;"
    "runpy.run_module('ftbus', run_name='__main__')",
)


async def publish_some(brokers, name, count=5):
    async with brokers.serving(name), brokers.connect(name) as bus:
        return [await bus.publish("a.b.c", "X") for _ in range(count)]


async def history_at(brokers, name):
    async with brokers.serving(name), brokers.connect(name) as bus:
        return await history(bus)


async def test_messages_that_are_stored_again_change_nothing(brokers):
    async with brokers.serving("a"), brokers.connect("a") as bus, brokers.jetstream() as jetstream:
        async with bus.lease("once", ttl=600):
            sent = await bus.publish("a.b.c", "X")
        last = (await jetstream.stream_info(brokers.settings.stream)).state.last_seq
        for seq in range(last, 0, -1):
            message = await jetstream.get_msg(brokers.settings.stream, seq)
            await jetstream.publish(brokers.log_subject, message.data)
        async with brokers.connect("a") as reader:
            assert await history(reader) == [sent]
            assert (await broker_status(reader))[0].leases == []


@pytest.mark.parametrize("flaw", ["fails its checksum", "was not written by an ftbus broker"])
async def test_a_damaged_message_stops_a_running_broker_and_bars_a_new_one(brokers, flaw):
    async with brokers.serving("a") as server, brokers.jetstream() as jetstream:
        sound = (await jetstream.get_msg(brokers.settings.stream, 1)).data
        await jetstream.publish(brokers.log_subject, sound + b"!" if "sum" in flaw else b"hello")
        with pytest.raises(ftbus.BusError, match=rf"message \d+ {flaw}"):
            await server.ended
        assert not server.serving
    assert flaw in await brokers.refusal("b")


async def test_a_gap_is_never_skipped(brokers):
    await publish_some(brokers, "a")
    async with brokers.jetstream() as jetstream:
        await jetstream.delete_msg(brokers.settings.stream, 3)
        assert "message 3 is missing" in await brokers.refusal("b")
        await jetstream.purge_stream(brokers.settings.stream, seq=5)
        assert "no sound snapshot" in await brokers.refusal("b")


async def test_a_gap_stops_a_broker_only_once_most_servers_say_so(brokers, monkeypatch):
    monkeypatch.setattr("ftbus.broker.cluster.server._RETRY_S", 0.01)
    await publish_some(brokers, "a")
    async with brokers.jetstream() as jetstream:
        await jetstream.delete_msg(brokers.settings.stream, 3)
    (up,) = brokers.settings.urls
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        down = [f"nats://{host}:{port}" for host in ("127.0.0.1", "localhost")]

        brokers.settings = replace(brokers.settings, urls=(up, *down))
        verdicts, broken = [], ReplicatedLog.broken
        monkeypatch.setattr(
            ReplicatedLog, "broken", lambda *how: verdicts.append(how) or broken(*how)
        )
        doubting = asyncio.create_task(brokers.refusal("b"))
        await until(lambda: doubting.done() or len(verdicts) > 8)
        assert doubting.cancel()
        await asyncio.wait([doubting])

        also_up = up.replace("127.0.0.1", "localhost")
        brokers.settings = replace(brokers.settings, urls=(up, also_up, down[0]))
        assert "message 3 is missing" in await asyncio.wait_for(brokers.refusal("b"), PATIENCE_S)


async def test_a_stream_that_was_made_anew_is_refused_however_long_it_is(brokers):
    await publish_some(brokers, "a", 10)
    async with brokers.jetstream() as jetstream:
        await jetstream.delete_stream(brokers.settings.stream)
    assert "does not exist" in await brokers.refusal("a")
    await publish_some(brokers, "b", 0)
    assert "ends at message" in await brokers.refusal("a")
    await publish_some(brokers, "b", 100)
    assert "not the one that this broker applied" in await brokers.refusal("a")


async def test_a_stream_that_is_made_anew_stops_a_running_broker(brokers):
    async with brokers.serving("a") as server, brokers.jetstream() as jetstream:
        config = (await jetstream.stream_info(brokers.settings.stream)).config
        await jetstream.delete_stream(config.name)
        await jetstream.add_stream(config)
        with pytest.raises(ftbus.BusError, match="made anew"):
            await server.ended


async def test_anothers_stream_is_left_alone(brokers):
    async with brokers.jetstream() as jetstream:
        await jetstream.add_stream(name=brokers.settings.stream)
    assert "not an ftbus log" in await brokers.refusal("a")


async def test_new_and_long_absent_brokers_catch_up_from_a_snapshot(brokers, caplog):
    sent = await publish_some(brokers, "absent", 1)
    stream, bucket = brokers.settings.stream, f"OBJ_{brokers.settings.bucket}"
    async with brokers.jetstream() as jetstream:
        absent_at = (await jetstream.stream_info(stream)).state.last_seq
        async with brokers.serving("a", tuning=EAGER) as server, brokers.connect("a") as bus:
            # The absent one would be the broker to store snapshots, until it is given up.
            state = server.broker.replica.state
            for name in set(state.members) - {server.broker.replica.broker}:
                server.broker.replica.propose(BrokerGone(name, name))

            async def trimmed_twice():
                sent.append(await bus.publish("a.b.c", "X", condition=str(len(sent))))
                firsts.add((await jetstream.stream_info(stream)).state.first_seq)
                return len(firsts) > 2 and max(firsts) > absent_at + 1

            firsts = set()
            await until(trimmed_twice)

        assert await history_at(brokers, "absent") == sent == await history_at(brokers, "new")

        objects = await (await jetstream.object_store(brokers.settings.bucket)).list()
        assert 2 <= len(objects) <= 3
        newest = max(objects, key=lambda each: int(each.name))
        chunks = f"$O.{brokers.settings.bucket}.C.{newest.nuid}"
        await jetstream.purge_stream(bucket, subject=chunks, keep=newest.chunks - 1 or None)
        await jetstream.publish(chunks, b"not what was stored")
        assert await history_at(brokers, "newer") == sent
        assert f"snapshot at message {newest.name} is damaged" in caplog.text

        await jetstream.delete_stream(stream)
        assert "holds snapshots of one" in await brokers.refusal("blank")


async def test_an_embedded_store_is_imported_and_a_backup_leaves_again(brokers, cluster):
    old = cluster.folder / "old"
    async with embedded_server(old, [brokers.url("old")]) as server:
        serving = asyncio.create_task(server.run())
        async with brokers.connect("old") as bus, bus.subscribe(durable="d"):
            kept = await bus.publish("a.b.c", "KEPT", condition="c")
        serving.cancel()
    bus_key = server.broker.replica.state.header.public_key
    assert "`ftbus import` it first" in await brokers.refusal("old")

    done = cluster.run("import", old / "store.db", *brokers.jetstream_flags, "--json")
    assert json.loads(done.stdout)["events"] == 1
    with pytest.raises(ftbus.InvalidInput, match="replaces nothing"):
        await import_store(old / "store.db", brokers.settings)
    async with (
        brokers.serving("a") as server,
        brokers.connect("a") as bus,
        bus.watch() as watch,
        bus.subscribe(durable="d") as events,
    ):
        assert server.broker.replica.state.header.public_key == bus_key
        assert list(watch.open.values()) == [kept]
        with pytest.raises(ftbus.EventsMissed, match="restored"):
            await take(events)
        later = await bus.publish("a.b.c", "LATER")
        assert await take(events, 2) == [kept, later]
    assert await history_at(brokers, "b") == [kept, later]

    with pytest.raises(ftbus.InvalidInput, match="a cluster's copy"):
        async with embedded_server(cluster.folder / "a", [cluster.url]):
            pass
    (restored := cluster.folder / "restored").mkdir()
    back_up(cluster.folder / "a" / "store.db", restored / "store.db")
    assert "`ftbus import` it first" in await brokers.refusal("restored")
    async with embedded_server(restored, [cluster.url]) as server:
        assert server.broker.replica.state.header.head == 2


async def test_trimming_keeps_two_snapshots_and_all_messages_from_the_older(brokers, cluster):
    await publish_some(brokers, "a")
    (file := cluster.folder / "snapshot").write_bytes(b"contents")
    async with (
        contextlib.aclosing(NatsConnection(brokers.settings)) as connection,
        brokers.jetstream() as jetstream,
    ):
        snapshots = SnapshotStore(connection)
        for position, kept in ((1, [1]), (3, [1, 3]), (5, [3, 5])):
            await snapshots.upload(file, position, replicas=1)
            await snapshots.trim()
            assert await snapshots.positions() == kept
            assert (await jetstream.stream_info(brokers.settings.stream)).state.first_seq == kept[0]


@pytest.mark.timeout(400)
async def test_an_import_and_its_snapshots_outlive_the_leader_of_three_servers(cluster):
    async with embedded_server(cluster.folder / "old", [cluster.url]) as server:
        serving = asyncio.create_task(server.run())
        async with cluster.connect() as bus:
            sent = [await bus.publish("a.b.c", "IMPORTED", condition="c")]
        serving.cancel()
    with Network() as network:
        nats, host = ThreeNats(cluster, network), network.host()

        def imported():
            """It fails until NATS has a leader."""
            store = cluster.folder / "old" / "store.db"
            importing = cluster.spawn(*host.enter, *FTBUS, "import", store, *nats.flags)
            return importing.popen.wait() == 0

        def broker(name):
            places = ("--listen", cluster.url, "--data", cluster.folder / name)
            return cluster.spawn(*host.enter, *EAGER_FTBUS, "serve", *places, *nats.flags)

        await until(imported, 2 * PATIENCE_S)
        eager = broker("a")
        async with cluster.connect() as bus:

            async def trimmed_past_the_import():
                sent.append(await bus.publish("a.b.c", "X"))
                return eager.output.count("stored a snapshot") >= 2

            await until(trimmed_past_the_import, 2 * PATIENCE_S)
        assert eager.stop() == 0
        _, leader = await until(nats.settled_leader)
        leader.kill()
        fresh = broker("b")
        assert int(fresh.wait_for(r"snapshot at message (\d+)\n", 2 * PATIENCE_S)[1]) > 1
        async with cluster.connect() as bus, bus.watch() as watch:
            assert await history(bus) == sent
            assert list(watch.open.values()) == sent[:1]
        fresh.wait_for(f"unsafe: nats{nats.processes.index(leader)} is not replicating")
