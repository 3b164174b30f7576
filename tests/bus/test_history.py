import asyncio
import random
import sqlite3
from contextlib import closing
from datetime import timedelta
from functools import partial

import msgspec
import pytest
from msgspec.structs import replace

import ftbus
from ftbus.access import Principal
from ftbus.broker import blocks, history, index, records, searches
from ftbus.broker.core import Broker
from ftbus.broker.replica import Replica
from ftbus.broker.session import PeerIdentity
from ftbus.broker.store import Store
from ftbus.events.event import Role
from ftbus.events.filters import parse_filter
from ftbus.events.raw import RawEvent
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus.wire.frames import pack
from tests.support.cluster import history as replay
from tests.support.waiting import take

SEGMENT = 16
FILTERS = ["", "job=J1", "node=n2|N3", "name=y", "job=j0,node=n1", "job=none", "severity=fatal"]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(index, "SEGMENT_EVENTS", SEGMENT)
    monkeypatch.setattr(index, "_SEARCH_SEGMENTS", 3)
    monkeypatch.setattr(index, "_SEARCH_BYTES", 20)
    monkeypatch.setattr(history, "_PAGE_BYTES", 4000)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 600)


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def any_event(chance):
    return RawEvent(
        id="id",
        time=1.0,
        space="a.b.c",
        name=chance.choice("XxYy"),
        severity=chance.choice(list(ftbus.Severity)),
        job=chance.choice([None, "j0", "j1", "J1"]),
        node=chance.choice([None, "n1", "N2", "n3"]),
    )


def publishing(events, at):
    offers = [records.CheckedEvent(each) for each in events]
    batch = records.Publish(str(at), Principal(Role.OPERATOR, "u"), 1, 1, offers)
    return records.LogEntry(batch, at, "b")


def found(replica, wanted, after, page=None):
    head, page = replica.state.header.head, page or replica.store.history.page
    while after < head:
        for seq, data in page(wanted, after, head):
            after = seq
            if data and wanted.matches(event := wire.read(data)):
                yield event


@pytest.mark.parametrize("seed", range(8))
def test_a_search_finds_what_a_scan_would_through_trims_and_restarts(tmp_path, seed):
    chance, log = random.Random(seed), []
    replica = Replica(Store(tmp_path / "store.db"), "b")
    for now in range(1, 40):
        entries = []
        for at in (now, now + 0.5):
            events = [any_event(chance) for _ in range(chance.choice([0, 1, 7, 40]))]
            entries.append(publishing(events, at))
            log += events
        if chance.random() < 0.2:
            entries.append(records.LogEntry(records.Trim(chance.randint(0, len(log))), now, "b"))
        replica.commit(entries)
        if chance.random() < 0.2:
            replica.store.close()
            replica = Replica(Store(tmp_path / "store.db"), "b")

        header = replica.state.header
        wanted, after = (
            parse_filter(chance.choice(FILTERS)),
            chance.randint(header.trimmed, len(log)),
        )
        assert list(found(replica, wanted, after)) == list(filter(wanted.matches, log[after:]))
        time = chance.randint(0, 2 * now + 2) / 2
        earlier = sum(event.stored < time for event in log)
        assert replica.store.history.last_before(time, header) == max(earlier, header.trimmed)

    replica.commit([records.LogEntry(records.Trim(len(log)), 99, "b")])
    for table in ("blocks", "terms", "mentions"):
        assert sql(tmp_path / "store.db", f"SELECT * FROM {table}") == []


async def fill_two_segments(bus):
    return [await bus.publish("a.b.c", "X", node=f"n{n % 3}") for n in range(2 * SEGMENT + 2)]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE mentions SET offsets = x'90' WHERE term = 'n1'",
        "UPDATE mentions SET term = 'm1' WHERE term = 'n1'",
        "UPDATE terms SET terms = x'0a' WHERE field = 'node'",
        "UPDATE terms SET field = 'mode' WHERE field = 'node'",
    ],
)
async def test_a_damaged_index_hides_no_event_and_is_refused_at_the_next_start(broker, bus, damage):
    sent = await fill_two_segments(bus)
    sql(broker.data / "store.db", damage)
    assert await replay(bus, "node=n1|n2") == [each for each in sent if each.node != "n0"]
    await broker.stop()
    with pytest.raises(ftbus.BusError, match="its index fails its checksum"):
        await broker.start()


@pytest.mark.parametrize("damage", ["segment = 9", "field = 'mame'"])
async def test_a_large_store_rebuilds_its_newest_index_if_damaged(broker, bus, monkeypatch, damage):
    monkeypatch.setattr("ftbus.broker.store._FULL_CHECK_BYTES", 0)
    sent = await fill_two_segments(bus)
    await broker.stop()
    sql(broker.data / "store.db", f"UPDATE terms SET {damage} WHERE field = 'name' AND segment = 1")
    await broker.start()
    sent.append(await bus.publish("a.b.c", "X"))
    assert await replay(bus, "name=X") == sent


async def test_a_damaged_time_misleads_no_search_by_time(broker, bus):
    sent = await fill_two_segments(bus)
    sql(broker.data / "store.db", "UPDATE blocks SET stored = 1 WHERE last = 18")
    async with bus.subscribe(start=sent[3].stored - timedelta(microseconds=1)) as events:
        assert await take(events, 14) == sent[3:17]
        with pytest.raises(ftbus.EventsMissed, match="events 18 to 18"):
            await anext(events)


async def test_damage_among_the_newest_events_of_a_large_store_is_a_gap(broker, bus, monkeypatch):
    monkeypatch.setattr("ftbus.broker.store._FULL_CHECK_BYTES", 0)
    sent = [await bus.publish("a.b.c", "X", node="n1") for _ in range(3)]
    await broker.stop()
    sql(broker.data / "store.db", "UPDATE blocks SET crc = 0 WHERE last = 2")
    await broker.start()
    await fill_two_segments(bus)
    async with bus.subscribe("node=n1", start="first") as events:
        assert await anext(events) == sent[0]
        with pytest.raises(ftbus.EventsMissed, match="events 2 to 2"):
            await anext(events)


def test_a_failed_commit_leaves_the_index_as_it_was(tmp_path):
    chance = random.Random(0)
    replica = Replica(Store(tmp_path / "store.db"), "b")
    database, log = replica.store._database, []
    for at in range(1, 30):
        events = [any_event(chance) for _ in range(SEGMENT - 3)]
        events[0].payload = msgspec.Raw(pack({"needs": "new pages" * 2000}))
        database.execute(f"PRAGMA max_page_count = {1 if at % 2 else 10**6}")
        replica.commit([publishing(events, at)])
        log += [] if replica.full else events
        wanted = parse_filter("job=j1")
        assert list(found(replica, wanted, 0)) == list(filter(wanted.matches, log))
    assert len(log) == 14 * (SEGMENT - 3)


async def test_many_replays_are_begun_in_turn_and_not_at_once(broker, bus):
    await bus.publish("a.b.c", "X")
    core = Broker(broker.server.broker.replica, lambda _: PeerIdentity(trusted_user="reader"))
    subscribing = [{"t": "subscribe", "id": n, "first": True} for n in range(100)]
    core.receive("peer", pack([{"t": "hello", "protocol": 1, "instance": "i"}, *subscribing]))
    core.delivery.replay_some()
    assert 0 < sum(type(each) is messages.EventBatch for each in core.take_outgoing()["peer"]) < 10


def test_a_trim_before_its_first_page_is_no_gap_for_a_replay_of_whatever_is_kept(tmp_path):
    core = Broker(
        Replica(Store(tmp_path / "store.db"), "b"), lambda _: PeerIdentity(trusted_user="u")
    )
    core.commit([publishing([any_event(random.Random(0)) for _ in range(3)], 1)])
    starts = [{"t": "subscribe", "id": 1, "first": True}, {"t": "subscribe", "id": 2, "after": 0}]
    core.receive("peer", pack([{"t": "hello", "protocol": 1, "instance": "i"}, *starts]))
    core.commit([records.LogEntry(records.Trim(2), 2, "b")])
    core.delivery.replay_some()
    told = core.take_outgoing()["peer"]
    assert [each.id for each in told if type(each) is messages.Gap] == [2]
    assert [len(each.events) for each in told if getattr(each, "events", None)] == [1, 1]


async def test_damaged_blocks_side_by_side_are_one_gap_that_names_their_events(broker, bus):
    first = await bus.publish("a.b.c", "X")
    await asyncio.gather(*(bus.publish("a.b.c", "X") for _ in range(3)))
    await bus.publish("a.b.c", "X")
    last = await bus.publish("a.b.c", "X")
    sql(broker.data / "store.db", "UPDATE blocks SET crc = 0 WHERE last IN (4, 5)")
    async with bus.subscribe("name=X", start="first") as events:
        assert await anext(events) == first
        with pytest.raises(ftbus.EventsMissed, match="events 2 to 5"):
            await anext(events)
        assert await anext(events) == last


@pytest.mark.parametrize("seed", range(4))
def test_a_remembered_search_finds_what_a_scan_would(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(searches, "_MOST_FILTERS", 2)
    monkeypatch.setattr(searches, "_MOST_STRETCHES", 4)
    monkeypatch.setattr(searches, "_BYTES_PER_FILTER", 3000)
    monkeypatch.setattr(history, "_PAGE_BYTES", 3000)
    chance, log, cache = random.Random(seed), [], searches.SearchCache()
    replica = Replica(Store(tmp_path / "store.db"), "b")
    page = partial(cache.page, replica.store.history)
    for now in range(1, 30):
        log += (events := [any_event(chance) for _ in range(chance.choice([1, 7, 40]))])
        replica.commit([publishing(events, now)])
        for _ in range(5):
            wanted = parse_filter(chance.choice(["job=j1", "job=j1", "job=j0,name=x", "job=none"]))
            after = chance.randint(0, len(log))
            expected = list(filter(wanted.matches, log[after:]))
            assert list(found(replica, wanted, after, page)) == expected


def test_the_ranks_of_a_job_do_not_each_have_its_history_read(tmp_path, monkeypatch):
    chance, cache, read = random.Random(0), searches.SearchCache(), []
    monkeypatch.setattr(searches, "read", lambda data: read.append(data) or wire.read(data))
    replica = Replica(Store(tmp_path / "store.db"), "b")
    page = partial(cache.page, replica.store.history)
    for rank in range(100):
        replica.commit([publishing([replace(any_event(chance), job="j")], rank + 1)])
        assert not list(found(replica, parse_filter("job=j,name=FAULT"), rank // 2, page))
    assert len(read) == 100


def test_ranks_that_began_pages_apart_do_not_read_the_stretch_between_again(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_PAGE_BYTES", 5000)
    chance, cache, read = random.Random(0), searches.SearchCache(), []
    monkeypatch.setattr(searches, "read", lambda data: read.append(data) or wire.read(data))
    replica = Replica(Store(tmp_path / "store.db"), "b")
    for rank in range(100):
        replica.commit([publishing([replace(any_event(chance), job="j")], rank + 1)])
    page = partial(cache.page, replica.store.history)
    for began in (90, 0, 0, 45, 0):
        assert not list(found(replica, parse_filter("job=j,name=FAULT"), began, page))
    assert len(read) == 100


def test_a_reader_far_behind_does_not_take_the_newest_stretch_from_the_others(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(searches, "_BYTES_PER_FILTER", 1000)
    chance, cache, read = random.Random(0), searches.SearchCache(), []
    monkeypatch.setattr(searches, "read", lambda data: read.append(data) or wire.read(data))
    replica, wanted = Replica(Store(tmp_path / "store.db"), "b"), parse_filter("job=j")
    for rank in range(100):
        replica.commit([publishing([replace(any_event(chance), job="j")], rank + 1)])
    page = partial(cache.page, replica.store.history)
    assert [len(list(found(replica, wanted, after, page))) for after in (98, 0, 98)] == [2, 100, 2]
    assert len(read) == 100
