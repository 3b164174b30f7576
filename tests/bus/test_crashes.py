"""Real processes, killed, stopped and starved."""

import asyncio
import itertools
import json
import random
import shutil
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

import ftbus
from ftbus.broker.backups import back_up
from ftbus.broker.server import embedded_server
from ftbus.broker.store import Store
from ftbus.watermark import Watermark
from tests.support.cluster import first, history
from tests.support.smalldisk import SmallDisk
from tests.support.waiting import take, until


async def test_twenty_kills_under_load_lose_nothing_and_double_nothing(cluster):
    broker, chance = cluster.broker(), random.Random(1)
    acked, received, loading = [], [], True

    async def load(bus, numbers):
        while loading:
            acked.append(
                await bus.publish("a.b.c", "X", payload={"n": next(numbers)}, timeout=None)
            )

    async def read(events):
        async for event in events:
            received.append(event)
            await events.ack(event)

    async with (
        cluster.connect(name="one") as one,
        cluster.connect(name="two") as two,
        cluster.connect() as reader,
        reader.subscribe(durable="d") as events,
    ):
        reading = asyncio.create_task(read(events))
        sources = [(one, itertools.count()), (two, itertools.count())]
        loaders = asyncio.gather(*(load(*source) for source in sources for _ in range(16)))
        for _ in range(20):
            goal = len(acked) + chance.randrange(50, 400)
            await until(lambda goal=goal: len(acked) >= goal)
            broker.kill()
            broker.start()
        loading = False
        await loaders
        await until(lambda: len(received) >= len(acked))
        reading.cancel()
        stored = await history(reader)

    assert stored == sorted(acked, key=lambda event: event.seq) == received
    for client in ("one", "two"):
        numbers = [event.payload["n"] for event in stored if event.client == client]
        assert numbers == list(range(len(numbers)))


async def test_a_standby_takes_over_from_a_killed_durable_subscriber(cluster):
    cluster.broker("--client-timeout", "1h")
    script = (
        "import ftbus, signal\n"
        "with ftbus.connect_blocking(timeout=60).subscribe(durable='d', start='first') as events:\n"
        "    print('got', next(events).name, flush=True); signal.pause()"
    )
    async with cluster.connect() as bus:
        sent = await bus.publish("a.b.c", "UNACKED")
        active = cluster.spawn(sys.executable, "-c", script)
        active.wait_for("got UNACKED")
        async with bus.subscribe(durable="d") as standby:
            active.kill()
            assert await take(standby) == [sent]


async def test_an_unanswered_publish_has_an_unknown_outcome_and_is_stored_once(cluster):
    broker = cluster.broker()
    async with cluster.connect() as bus:
        broker.send_signal(signal.SIGSTOP)
        with pytest.raises(ftbus.OutcomeUnknown):
            await bus.publish("a.b.c", "MAYBE", timeout=0.2)
        broker.send_signal(signal.SIGCONT)
        await bus.publish("a.b.c", "NEXT")
        assert [event.name for event in await history(bus)] == ["MAYBE", "NEXT"]


async def test_a_full_disk_refuses_writes_serves_reads_and_recovers(cluster):
    data = cluster.folder / "small"
    disk = SmallDisk(cluster, data, "serve", "--listen", cluster.url, "--data", data)
    async with cluster.connect() as bus, bus.watch() as watch, bus.subscribe() as events:
        stored = []
        disk.fill()
        with pytest.raises(ftbus.StoreFull, match="disk is full"):
            for number in range(1000):
                stored.append(
                    await bus.publish(
                        "a.b.c", "X", condition=str(number), payload={"x": "y" * 9000}
                    )
                )
        assert await history(bus) == stored == list(watch.open.values())
        bus.publish_nowait("a.b.c", "PATIENT")
        disk.free()
        stored.append(await first(bus, "name=PATIENT"))
        stored.append(await bus.publish("a.b.c", "AFTER"))
        assert await take(events, len(stored)) == stored
        assert [event.seq for event in stored] == list(range(1, len(stored) + 1))


def _overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


DAMAGE = {
    "header": (lambda path: _overwrite(path, 0, b"not a database!!"), "damaged"),
    "page": (lambda path: _overwrite(path, 8192, b"\xff" * 8192), "damaged"),
    "one bit": (
        lambda path: _overwrite(path, path.read_bytes().rindex(b"needle"), b"o"),
        "checksum",
    ),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-8192]), "damaged"),
    "lost event": (
        lambda path: _sql(path, "DELETE FROM blocks WHERE last = 7"),
        "event 7 is missing",
    ),
    "newer": (lambda path: _sql(path, "PRAGMA user_version = 2"), "format 2.*upgrade ftbus"),
    "foreign": (lambda path: _sql(path, "PRAGMA application_id = 7"), "not an ftbus store"),
}


@pytest.mark.parametrize("kind", DAMAGE)
async def test_a_damaged_or_newer_store_is_refused_and_left_untouched(broker, bus, kind):
    for _ in range(20):
        await bus.publish("a.b.c", "X", payload={"x": "y" * 900 + "needle"})
    await broker.stop()
    damage, message = DAMAGE[kind]
    damage(broker.data / "store.db")
    before = {path.name: path.read_bytes() for path in broker.data.glob("store.db*")}
    with pytest.raises(ftbus.BusError, match=message):
        await broker.start()
    assert {path.name: path.read_bytes() for path in broker.data.glob("store.db*")} == before


async def test_damage_found_while_replaying_is_a_gap_and_not_an_outage(broker, bus):
    sent = [await bus.publish("a.b.c", "X") for _ in range(5)]
    _sql(broker.data / "store.db", "UPDATE blocks SET crc = 0 WHERE last = 3")
    async with bus.subscribe(start="first") as events:
        assert await take(events, 2) == sent[:2]
        with pytest.raises(ftbus.EventsMissed, match="damage"):
            await anext(events)
        assert await take(events, 2) == sent[3:]


async def test_a_backup_of_a_live_store_restores_as_a_new_log(cluster):
    broker = cluster.broker()
    data, copy = cluster.folder / "broker", cluster.folder / "copy.db"
    async with (
        cluster.connect(role="controller") as bus,
        bus.subscribe() as events,
        bus.watch() as watch,
    ):
        kept = await bus.publish("a.b.c", "KEPT", condition="kept")
        order = await bus.publish("ftb.reset.ftbus", "RESET_ORDERED", node="n1", condition="order")
        async with bus.subscribe(durable="offline"):
            pass
        behind = await bus.subscribe(durable="behind", start="first").__aenter__()
        await behind.ack((await take(behind, 2))[0])
        async with bus.lease("leader", ttl=600) as lease:
            assert (
                json.loads(cluster.run("backup", "--data", data, copy, "--json").stdout)["events"]
                == 2
            )
            lost = [await bus.publish("a.b.c", "LOST") for _ in range(3)]
            assert await take(events, 5) == [kept, order, *lost]
            alarm = await bus.publish("a.b.c", "ALARM", condition="since the backup")
            await take(events)
            old_log, backed_up = bus.log_id, bus.now()
            assert bus.restored_at is None

            broker.kill()
            shutil.rmtree(data)
            data.mkdir()
            shutil.copy(copy, data / "store.db")
            broker.start()

            with pytest.raises(ftbus.EventsMissed, match="restored"):
                await take(events)
            with pytest.raises(ftbus.LeaseLost):
                await bus.publish("a.b.c", "STALE", lease=lease)
        assert bus.log_id != old_log and backed_up < bus.restored_at <= bus.now()
        dropped, _, again = await take(events, 3)
        assert (dropped.key, dropped.closes, dropped.seq) == (order.key, True, 3)
        assert (again.key, again.time) == (alarm.key, alarm.time)
        await until(lambda: list(watch.open) == [kept.key, alarm.key])
        with pytest.raises(ftbus.EventsMissed, match="restored"):
            await take(behind)
        assert await take(behind) == [order]
        async with bus.subscribe(durable="offline") as offline:
            with pytest.raises(ftbus.EventsMissed, match="restored"):
                await take(offline)
    assert Store(copy).load().header.head == 2


def _zero_a_wal_page(data):
    wal = data / "store.db-wal"
    _overwrite(wal, wal.stat().st_size * 3 // 4, bytes(4096))


LOSSES = {
    "a page of the log zeroed": (_zero_a_wal_page, r"has lost events \d+ to 30"),
    "the log deleted": (lambda data: (data / "store.db-wal").unlink(), "has held data|has lost"),
    "the file emptied": (lambda data: (data / "store.db").write_bytes(b""), "log is not"),
    "both emptied": (
        lambda data: [(data / name).write_bytes(b"") for name in ("store.db", "store.db-wal")],
        "has held data",
    ),
}


async def killed_after_30_events(cluster):
    """Return a copy of a running broker's files, which is what kill -9 would leave."""
    data, copy = cluster.folder / "live", cluster.folder / "broker"
    async with embedded_server(data, [cluster.url]) as server, asyncio.TaskGroup() as tasks:
        server.broker.replica.store.checkpoint = lambda: None
        serving = tasks.create_task(server.run())
        async with cluster.connect() as bus:
            for _ in range(30):
                await bus.publish("a.b.c", "X")
            shutil.copytree(data, copy, ignore=shutil.ignore_patterns("*-shm"))
        serving.cancel()
    return copy


@pytest.mark.parametrize("kind", LOSSES)
async def test_a_store_that_has_lost_acknowledged_events_is_refused(cluster, kind):
    data, (damage, message) = await killed_after_30_events(cluster), LOSSES[kind]
    damage(data)
    before = {path: path.read_bytes() for path in data.glob("store.db*")}
    with pytest.raises(ftbus.BusError, match=f"is damaged.*({message})"):
        async with embedded_server(data, [cluster.url]):
            pass
    assert {path: path.read_bytes() for path in before} == before


async def test_what_is_left_of_such_a_store_goes_on_as_a_new_log(cluster, caplog):
    data = await killed_after_30_events(cluster)
    _zero_a_wal_page(data)
    old_log = Watermark(data / "store.db").last.identity
    kept = back_up(data / "store.db", cluster.folder / "rest.db").head
    for name in ("store.db-wal", "store.db-shm"):
        (data / name).unlink(missing_ok=True)
    shutil.copy(cluster.folder / "rest.db", data / "store.db")
    async with embedded_server(data, [cluster.url]) as server:
        header = server.broker.replica.state.header
    assert 0 < kept == header.head < 30 and header.log != old_log
    assert f"beginning the new log {header.log}" in caplog.text


async def test_an_old_copy_of_the_store_is_refused_though_it_lacks_no_event(cluster):
    data, old = cluster.folder / "broker", cluster.folder / "old.db"
    async with embedded_server(data, [cluster.url]):
        pass
    shutil.copy(data / "store.db", old)
    async with embedded_server(data, [cluster.url]):  # its start is a commit, as a revocation is
        pass
    shutil.copy(old, data / "store.db")
    with pytest.raises(ftbus.BusError, match="has lost its last changes"):
        async with embedded_server(data, [cluster.url]):
            pass
