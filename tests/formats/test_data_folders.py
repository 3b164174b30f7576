"""Data folders and a credentials file that commit 6098323 wrote. Never write them anew.

folders-1.tar.xz holds the folders of a broker and of its agent n1, which ran with a scheduler and
a reset controller. In this order:

1. `ftbus keys create` wrote credentials-1.key, a throw-away key of this bus alone.
2. Chip 2 had a fault and was reset, and an operator released the node.
3. The job "train" started two ranks. Rank 0 exited with 0, and rank 1 was still running.
4. Chip 7 raised a fault, which stayed open.
5. The agent was made to page for a process that survives SIGKILL.
6. The broker stopped. A program posted three events, into a queue cut down to hold two.

The agent's folder was copied while it ran, so it is as a power cut would leave it.
"""

import getpass
import json
import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import ftbus
from tests.support.cluster import first, history
from tests.support.needs import absent
from tests.support.raw import RawClient, body
from tests.support.waiting import PATIENCE_S, until

HERE = Path(__file__).parent
FOR_EVER = ("--retain-age", "36500d")


@pytest.fixture(autouse=True)
def folders(cluster):
    subprocess.run(["tar", "-xf", HERE / "folders-1.tar.xz", "-C", cluster.folder], check=True)


def notes(cluster):
    with closing(sqlite3.connect(cluster.folder / "n1" / "spool.db")) as spool:
        return {name: json.loads(value) for name, value in spool.execute("SELECT * FROM notes")}


async def test_the_credentials_file_admits_its_holder_over_tcp(cluster):
    broker = cluster.broker("--listen", "tcp://127.0.0.1:0", *FOR_EVER)
    url = broker.wait_for(r"tcp://127\.0\.0\.1:[1-9]\d*")[0]
    key = HERE / "credentials-1.key"
    async with ftbus.connect(url, credentials=key, timeout=PATIENCE_S) as bus:
        assert (await first(bus, "name=RESET_DONE")).node == "n1"
        with pytest.raises(ftbus.NotPermitted, match="reader"):
            await bus.publish("site.rack.fan", "FAN")


async def test_an_agent_carries_on_from_every_kind_of_note(cluster):
    before = notes(cluster)
    kinds = {"health", "condition", "resets", "rank", "pardon", "posters", "unkillable", "dropped"}
    assert {name.partition("/")[0] for name in before} == kinds
    cluster.broker(*FOR_EVER)
    async with cluster.connect() as bus:
        old = await history(bus)
        agent = cluster.agent("n1", "--poll", "0.2", "--run-as", getpass.getuser())

        async def new(filter):
            async def found():
                return [each for each in await history(bus, filter) if each.seq > old[-1].seq]

            return await until(found)

        [left] = await new("name=RANK_LEFT")
        assert (left.job, left.ranks) == ("train", (1,))
        assert left.payload["reason"] == "it left while its agent was away"
        [report] = await new("name=RANKS_REPORTED")
        assert report.payload["statuses"] == {"0": 0, "1": ftbus.catalog.scheduling.LOST_STATUS}
        assert cluster.run("job", "logs", "train").stdout == "rank 0\n"
        [closed] = await new("name=INCIDENT_CLOSED")
        assert closed.condition in before["unkillable"]
        [loss] = await new("name=EVENTS_DROPPED")
        assert loss.payload == {"dropped": {"info": 1}}
        await first(bus, "id=posted-3")
        assert [each.id for each in await history(bus, "name=POSTED")] == ["posted-2", "posted-3"]

        # An order that was answered is passed over, and one that is new gets its answer.
        order = await first(bus, "name=RESET_ORDERED")
        fields = order.model_dump(include={"space", "name", "node", "payload"})
        with RawClient(cluster.url) as controller:
            await controller.hello(role="controller")
            orders = [body(id=id, condition=f"order/{id}", **fields) for id in (order.id, "new")]
            await controller.publish(1, *orders)
        assert [each.cause for each in await new("name=RESET_REFUSED")] == ["new"]

        # The fault is the episode that was open, so it is not announced again, and it can end.
        assert cluster.run("inject", "n1", 7, "80E18005", "--clear").returncode == 0
        [recovered] = await new("name=NPU_RECOVERED")
        fault = (await history(bus, "name=NPU_FAULT"))[-1]
        assert fault in old and recovered.key == fault.key
    assert agent.stop() == 0
    after = notes(cluster)
    assert (after["pardon"], after["posters"]) == (before["pardon"], before["posters"])
    assert after["resets"]["answered"] == [order.id, "new"]


async def test_a_post_that_is_sent_again_after_the_upgrade_is_taken_once(cluster):
    if os.getuid() != 0:
        absent("the note is about a program of root's, and this test does not run as root")
    cluster.broker(*FOR_EVER)
    cluster.agent("n1").wait_for("connected to")
    with RawClient(cluster.node_url("n1")) as program:
        await program.hello()
        events = [body(id=f"posted-{n}", name="POSTED") for n in (3, 4)]
        await program.send({"t": "post", "id": 1, "producer": "c", "n": 3, "events": events})
        await program.expect("reply")
    async with cluster.connect() as bus:
        await first(bus, "id=posted-4")
        posted = [each.id for each in await history(bus, "name=POSTED")]
    assert posted == ["posted-2", "posted-3", "posted-4"]
