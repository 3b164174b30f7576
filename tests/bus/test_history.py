import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

import ftbus
from ftbus.broker import history, records
from ftbus.broker.access import Principal
from ftbus.broker.ledger import Ledger
from ftbus.broker.store import Store
from ftbus.events.event import Role
from ftbus.events.filters import parse_filter
from ftbus.events.raw import RawEvent
from ftbus.wire import events as wire
from tests.support.cluster import history as replay

SEGMENT = 16
FILTERS = ["", "job=J1", "node=n2|N3", "name=y", "job=j0,node=n1", "job=none", "severity=fatal"]


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_EVENTS", SEGMENT)
    monkeypatch.setattr(history, "_SEARCH_EVENTS", 5)
    monkeypatch.setattr(history, "_SEARCH_LOOKUPS", 4)
    monkeypatch.setattr(history, "_BLOCK_BYTES", 600)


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


def found(ledger, wanted, after):
    head, past = ledger.state.header.head, ledger.store.history
    while after < head:
        seqs, after = past.search(wanted, after, head)
        events = (wire.read(data) for _, data in past.events(seqs))
        yield from filter(wanted.matches, events)


@pytest.mark.parametrize("seed", range(8))
def test_a_search_finds_what_a_scan_would_through_trims_and_restarts(tmp_path, seed):
    chance, log = random.Random(seed), []
    ledger = Ledger(Store(tmp_path / "store.db"), "b")
    for now in range(1, 40):
        entries = []
        for at in (now, now + 0.5):
            offers = [records.Offer(any_event(chance)) for _ in range(chance.choice([0, 1, 7, 40]))]
            batch = records.Publish(str(at), Principal(Role.OPERATOR, "u"), 1, 1, offers)
            entries.append(records.Entry(batch, at, "b"))
            log += [offer.event for offer in offers]
        if chance.random() < 0.2:
            entries.append(records.Entry(records.Trim(chance.randint(0, len(log))), now, "b"))
        ledger.commit(entries)
        if chance.random() < 0.2:
            ledger.store.close()
            ledger = Ledger(Store(tmp_path / "store.db"), "b")

        header = ledger.state.header
        wanted, after = (
            parse_filter(chance.choice(FILTERS)),
            chance.randint(header.trimmed, len(log)),
        )
        assert list(found(ledger, wanted, after)) == list(filter(wanted.matches, log[after:]))
        time = chance.randint(0, 2 * now + 2) / 2
        earlier = sum(event.stored < time for event in log)
        assert ledger.store.history.last_before(time, header) == max(earlier, header.trimmed)

    ledger.commit([records.Entry(records.Trim(len(log)), 99, "b")])
    assert sql(tmp_path / "store.db", "SELECT * FROM blocks UNION SELECT * FROM mentions") == []


async def test_a_damaged_index_hides_no_event_and_is_refused_at_the_next_start(broker, bus):
    sent = [await bus.publish("a.b.c", "X", node=f"n{n % 3}") for n in range(2 * SEGMENT + 1)]
    sql(broker.data / "store.db", "UPDATE mentions SET offsets = x'90' WHERE term = 'node=n1'")
    assert await replay(bus, "node=n1|n2") == [each for each in sent if each.node != "n0"]
    await broker.stop()
    with pytest.raises(ftbus.BusError, match="its index fails its checksum"):
        await broker.start()


async def test_a_damaged_block_is_one_gap_that_names_its_events(broker, bus):
    first = await bus.publish("a.b.c", "X")
    await asyncio.gather(*(bus.publish("a.b.c", "X") for _ in range(3)))
    last = await bus.publish("a.b.c", "X")
    sql(broker.data / "store.db", "UPDATE blocks SET crc = 0 WHERE last = 4")
    async with bus.subscribe("name=X", start="first") as events:
        assert await anext(events) == first
        with pytest.raises(ftbus.EventsMissed, match="events 2 to 4"):
            await anext(events)
        assert await anext(events) == last
