"""Files that format 1 wrote. Never write them anew: a later format adds its own, and a migration.

The store is that of a killed broker, with an agent n1, a key, a durable subscriber, a lease,
16,500 STEPs and an open FAN. The spool is n1's, with a fault that it could not send.
"""

import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import msgspec

from ftbus.broker.store import Store
from tests.support.cluster import first, history
from tests.support.waiting import take


def unpacked(name, target):
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(lzma.decompress(Path(__file__).with_name(f"{name}-1.db.xz").read_bytes()))
    return target


async def test_a_broker_serves_all_that_the_store_holds(cluster):
    unpacked("store", cluster.folder / "broker" / "store.db")
    cluster.broker("--retain-age", "36500d")
    async with cluster.connect() as bus, bus.watch("node=n7") as conditions:
        [fan] = conditions.open.values()
        assert (fan.name, fan.severity, fan.payload) == ("FAN", "error", {"rpm": [0, 0.5]})
        steps = await history(bus, "job=llama")
        assert len(steps) == 16_500
        for node in ("n0", "n163", "n164"):  # in the index on disk, across its end, and beyond
            assert await history(bus, f"node={node}") == [e for e in steps if e.node == node]
        assert await history(bus, "severity=error") == [fan]
        async with bus.subscribe("name=STEP", durable="pager") as events:
            assert await take(events) == steps[:1]
    assert "reader" in cluster.run("keys", "list").stdout


def test_no_field_of_the_state_is_dropped_in_reading_it(tmp_path):
    path = unpacked("store", tmp_path / "store.db")
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT kind, key, value FROM state WHERE kind != 'conditions'"
        rows = database.execute(query).fetchall()
    with closing(Store(path)) as store:
        state = store.load()
    assert {row[0] for row in rows} == {
        "agents",
        "cursors",
        "header",
        "keys",
        "leases",
        "producers",
    }
    for kind, *packed in rows:
        key, saved = (msgpack.unpackb(each, use_list=False) for each in packed)
        loaded = state.header if kind == "header" else getattr(state, kind)[key]
        again = msgpack.unpackb(msgspec.msgpack.encode(loaded), use_list=False)
        assert saved.items() <= again.items()


async def test_an_agent_sends_what_the_spool_holds_and_remembers_its_open_fault(cluster):
    unpacked("spool", cluster.folder / "n1" / "spool.db")
    cluster.broker()
    async with cluster.connect() as bus, cluster.agent_here("n1"):
        fault = await first(bus, "name=NPU_FAULT")
        assert (fault.payload["device"], fault.payload["code"]) == (3, "80E18005")
        assert (await first(bus, "name=NPU_RECOVERED")).key == fault.key  # these chips are new
