import asyncio
import contextlib
import sqlite3

import pytest

import ftbus
from ftbus.client.connection import Connection
from ftbus.client.spool import Spool
from ftbus.wire.messages import Receipts
from tests.support.cluster import first, history
from tests.support.raw import RawClient, body
from tests.support.smalldisk import SmallDisk
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def spool_of(cluster, capacity=10_000):
    connection = Connection(cluster.url, None, "agent", "agent", "n1")
    path = cluster.folder / "spool.db"
    spool = Spool(path, connection, "n1", lambda: None, lambda *_: None, capacity)
    with contextlib.closing(spool):
        async with connection.running():
            yield spool


def draft(name, severity="info"):
    return ftbus.Draft("a.b.c", name, severity)


async def test_a_fault_survives_a_killed_agent_while_the_bus_is_away(cluster):
    agent = cluster.agent("n1")
    agent.wait_for("has 8 chips")
    cluster.hardware("n1").raise_fault(0, 0x80E18402)
    agent.wait_for("80E18402: SeparateNPU")
    cluster.hardware("n1").clear_fault(0, 0x80E18402)
    agent.wait_for("80E18402: cleared")
    with RawClient(cluster.node_url("n1")) as local:
        await local.hello("node")
        post = {"t": "post", "id": 1, "producer": "p", "n": 1, "events": [body(name="POSTED")]}
        await local.send(post)
        await local.expect("reply")
    agent.kill()
    agent.start().wait_for("has 8 chips")
    with RawClient(cluster.node_url("n1")) as local:
        await local.hello("node")
        await local.send(post | {"events": [body(name="POSTED"), body(name="LAST")]})
        await local.expect("reply")
    cluster.broker()
    async with cluster.connect() as bus:
        assert (await first(bus, "name=LAST")).role == "local"
        names = [event.name for event in await history(bus, "name=NPU_FAULT|NPU_RECOVERED|POSTED")]
    assert names == ["NPU_FAULT", "NPU_RECOVERED", "POSTED"]


async def test_events_that_were_sent_but_not_acknowledged_are_stored_once(cluster):
    cluster.broker()
    async with cluster.connect() as bus:
        async with spool_of(cluster) as spool:
            spool.connection.by_type[Receipts] = lambda _: None  # as if it died first
            spool.publish(draft("A"))
            spool.publish(draft("B"))
            await first(bus, "name=B")
        async with spool_of(cluster) as spool:
            assert len(spool) == 2
            spool.publish(draft("C"))
            await until(lambda: not len(spool))
        assert [event.name for event in await history(bus)] == ["A", "B", "C"]


async def test_a_batch_takes_one_transaction_and_one_commit_of_the_brokers(cluster):
    cluster.broker()
    async with cluster.connect() as bus, spool_of(cluster) as spool:
        await spool.connection.wait_up(None)
        with pytest.raises(ftbus.InvalidInput, match="name must be"):
            spool.publish_batch([draft("GOOD"), draft("not good")])
        spool.sync()
        statements = []
        spool._database.set_trace_callback(statements.append)
        queued = spool.publish_batch(draft(f"E{number}") for number in range(200))
        await until(lambda: not len(spool))
        stored = await history(bus)
    assert [each.id for each in stored] == [each.id for each in queued]
    assert len({each.stored for each in stored}) == 1
    assert statements.count("COMMIT") == 2  # one to keep them, and one to erase them


async def test_a_full_spool_drops_info_first_and_reports_it_even_after_a_restart(cluster):
    async with spool_of(cluster, capacity=3) as spool:
        for name, severity in [
            ("F", "fatal"),
            ("I1", "info"),
            ("W", "warning"),
            ("I2", "info"),
            ("E", "error"),
        ]:
            spool.publish(draft(name, severity))
    cluster.broker()
    async with spool_of(cluster, capacity=3) as spool, cluster.connect() as bus:
        await until(lambda: not len(spool))
        events = await history(bus)
    assert [event.name for event in events] == ["EVENTS_DROPPED", "F", "W", "E"]
    assert (events[0].node, events[0].payload) == ("n1", {"dropped": {"info": 2}})


async def test_a_local_flood_cannot_push_out_or_hold_up_the_agents_own_events(cluster):
    async with spool_of(cluster, capacity=5) as spool, contextlib.AsyncExitStack() as stack:
        own = spool.publish(draft("OWN"))
        for _ in range(50):
            spool.hand_over(
                own.model_copy(update={"name": "NOISE", "severity": ftbus.Severity.FATAL}), "eve"
            )
        spool.publish(draft("LATER"))
        await asyncio.to_thread(cluster.broker)
        bus = await stack.enter_async_context(cluster.connect())
        await until(lambda: not len(spool))
        assert [event.name for event in await history(bus)] == [
            "OWN",
            "LATER",
            "EVENTS_DROPPED",
            *["NOISE"] * 5,
        ]


async def test_a_node_whose_disk_is_full_still_reports(cluster):
    cluster.broker()
    data = cluster.folder / "small"
    flags = ("--node", "n1", "--simulate", "910B", "--data", data, "--socket", cluster.socket("n1"))
    disk = SmallDisk(cluster, data, "agent", *flags)
    await cluster.ready("n1")
    disk.fill()
    async with cluster.connect() as bus:
        with RawClient(cluster.node_url("n1")) as local:
            await local.hello("node")
            large = [body(payload={"x": "y" * 60_000})] * 8
            await local.send(
                {
                    "t": "post",
                    "id": 1,
                    "producer": "p",
                    "n": 1,
                    "events": [*large, body(name="LAST")],
                }
            )
            await first(bus, "name=LAST")
    assert "the spool is in memory only" in disk.process.output


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 2", "has format 2"), ("UPDATE events SET crc = 0", "damaged")],
)
async def test_a_newer_or_damaged_spool_is_refused_and_left_untouched(cluster, statement, message):
    async with spool_of(cluster) as spool:
        spool.publish(draft("A"))
    path = cluster.folder / "spool.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(ftbus.BusError, match=message):
        async with spool_of(cluster):
            pass
    assert path.read_bytes() == before


@pytest.mark.parametrize("text", [b"needle", b"haystack", b"[1234"])
async def test_a_flipped_bit_in_a_note_is_refused(cluster, text):
    async with spool_of(cluster) as spool:
        spool.remember("haystack", [1234, "needle"])
    path = cluster.folder / "spool.db"
    data = bytearray(path.read_bytes())
    data[data.index(text) + 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ftbus.BusError, match=r"damaged \(the note"):
        async with spool_of(cluster):
            pass


async def test_a_note_that_the_first_release_rewrote_is_not_taken_for_damage(cluster):
    async with spool_of(cluster) as spool:
        spool.remember("a", 1)
    with contextlib.closing(sqlite3.connect(cluster.folder / "spool.db")) as database, database:
        database.execute("DELETE FROM notes WHERE name = 'a'")
        database.execute("INSERT INTO notes VALUES ('a', '2')")
    async with spool_of(cluster) as spool:
        assert spool.recall("a") == 2


async def test_a_spool_that_has_lost_commits_is_refused_until_it_is_moved_away(cluster):
    path = cluster.folder / "spool.db"
    async with spool_of(cluster) as spool:
        spool.remember("order", "new")
    older = path.read_bytes()
    async with spool_of(cluster) as spool:
        spool.remember("order", "carried out")
    path.write_bytes(older)
    with pytest.raises(ftbus.BusError, match=r"has lost its last changes.*move it away"):
        async with spool_of(cluster):
            pass
    path.unlink()
    async with spool_of(cluster) as spool:
        assert spool.recall("order") is None


@pytest.mark.parametrize("note", ["health", "resets", "condition/x", "rank/x", "dropped"])
async def test_a_note_of_the_wrong_form_is_an_error_and_no_traceback(cluster, note):
    """A note from the first release has no checksum, so damage can leave it valid JSON."""
    (cluster.folder / "n1").mkdir()
    connection = Connection(cluster.url, None, "agent", "agent", "n1")
    Spool(path := cluster.folder / "n1/spool.db", connection, "n1", id, id).close()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("INSERT INTO notes VALUES (?, ?)", [note, '{"answered": 7, "bogus": 1}'])
    with pytest.raises(ftbus.BusError, match=r"spool\.db is damaged|saved health is damaged"):
        async with cluster.agent_here("n1"):
            pass
