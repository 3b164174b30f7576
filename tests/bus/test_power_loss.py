"""The power fails after each write of the store and of the spool. Nothing acknowledged is lost."""

import asyncio
import random
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import ftbus
from ftbus.broker.server import embedded_server
from ftbus.broker.store import Store, verify_all
from ftbus.client.connection import Connection
from ftbus.client.spool import Spool
from ftbus.watermark import Watermark
from tests.support.powerloss import acknowledge, lay_out, outcomes, record

pytestmark = pytest.mark.cc

COMMITS = 6


def payload(number):
    return {"n": number, "filler": "x" * 3000 * (number % 3)}  # up to two pages


def write_store(folder):
    """Two runs of a real broker, with checkpoints, so that its write-ahead log is used again."""

    async def run(url, numbers):
        async with embedded_server(folder, [url]) as server, asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(server.run())
            async with ftbus.connect(url) as bus:
                for number in numbers:
                    await bus.publish("a.b.c", "X", condition="latest", payload=payload(number))
                    acknowledge(number)
                    if number % 2 == 0:
                        server.broker.replica.store.checkpoint()
            serving.cancel()

    with tempfile.TemporaryDirectory() as sockets:
        asyncio.run(run(f"ipc://{sockets}/broker.sock", range(1, COMMITS)))
        asyncio.run(run(f"ipc://{sockets}/broker.sock", [COMMITS]))


async def read_store(folder):
    with closing(Store(folder / "store.db", Watermark(folder / "store.db"))) as store:
        state = verify_all(store._database)
    held = [each.stored.event.seq for each in state.conditions.values()]
    assert held == [state.header.head] * bool(state.header.head), "half of a commit was kept"
    return state.header.head


def open_spool(folder):
    connection = Connection("ipc:///nowhere", None, "agent", "agent", "n1")
    return closing(Spool(folder / "spool.db", connection, "n1", lambda: None, lambda *_: None))


def write_spool(folder):
    async def run(numbers):
        with open_spool(folder) as spool:
            for number in numbers:
                spool.publish(ftbus.Draft("a.b.c", "X", payload=payload(number)))
                spool.remember("latest", number)
                assert spool.sync()
                acknowledge(number)

    asyncio.run(run(range(1, COMMITS - 1)))
    asyncio.run(run([COMMITS - 1, COMMITS]))


async def read_spool(folder):
    with open_spool(folder) as spool:
        assert len(spool) == (spool.recall("latest") or 0), "half of a commit was kept"
        return len(spool)


async def losses(operations, read):
    """Yield each case in which fewer commits are found than were acknowledged."""
    seen = set()
    # In memory where possible: these files are opened, and so synced, a thousand times.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as disk:
        for acknowledged, files in outcomes(operations, random.Random(1)):
            if (case := hash((acknowledged, *map(bytes, files.values()), *files))) not in seen:
                seen.add(case)
                lay_out(files, Path(disk))
                if (found := await read(Path(disk))) < acknowledged:
                    yield acknowledged, found


@pytest.mark.parametrize(
    ("write", "read"),
    [(write_store, read_store), (write_spool, read_spool)],
    ids=["store", "spool"],
)
async def test_a_power_loss_at_any_write_loses_nothing_that_was_acknowledged(tmp_path, write, read):
    operations = record(tmp_path, write)
    assert [each.offset for each in operations if each.kind == "ack"] == [*range(1, COMMITS + 1)]
    assert [each async for each in losses(operations, read)] == []

    # The same check does fail for a disk that ignores the syncs of the write-ahead log.
    lying = [each for each in operations if (each.kind, each.name[-4:]) != ("sync", "-wal")]
    with pytest.raises((AssertionError, ftbus.BusError)):
        async for loss in losses(lying, read):
            raise AssertionError(loss)
