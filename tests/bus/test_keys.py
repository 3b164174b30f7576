"""Rotating keys and deleting durable subscribers, through the commands and a real TCP broker."""

import json

import pytest

import ftbus
from ftbus.broker import records
from ftbus.broker.cluster import batches
from tests.support.cluster import history


async def test_a_rotation_has_no_gap_and_its_holder_stays_who_it_was(cluster):
    broker = cluster.broker("--listen", "tcp://127.0.0.1:0")
    url, folder = broker.wait_for(r"tcp://127.0.0.1:\d+")[0].rstrip(","), cluster.folder

    def keys(*arguments):
        return cluster.run("keys", *arguments)

    def holding(name):
        return ftbus.connect(url, credentials=folder / name / "smartd.key")

    rights = ("--role", "publisher", "--space", "site.disk.*", "smartd")
    assert keys("create", "--out", folder / "old", *rights).returncode == 0
    assert "is the key in use" in keys("rotate", "--out", folder / "old", "smartd").stderr
    async with holding("old") as old:
        opened = await old.publish("site.disk.smart", "FAILING", condition="sda")
        assert "1 added" in keys("rotate", "--out", folder / "new", "smartd").stdout
        assert "1 already there" in keys("rotate", "--out", folder / "new", "smartd").stdout
        assert (
            "still connected with the old key: smartd"
            in keys("rotate", "--finish", "smartd").stderr
        )
        await old.publish("site.disk.smart", "STILL_HERE")
    assert "1 old revoked" in keys("rotate", "--finish", "smartd").stdout
    async with holding("new") as new:
        closed = await new.publish(opened.space, "MENDED", condition="sda", closes=True)
    assert closed.user == "smartd"
    assert "1 already there" in keys("create", "--out", folder / "new", *rights).stdout

    assert keys("rotate", "--out", folder / "third", "smartd").returncode == 0
    assert keys("revoke", "smartd").returncode == 0
    for name in ("old", "new", "third"):
        with pytest.raises(ftbus.NotPermitted):
            async with holding(name):
                pass
    async with cluster.connect() as bus:
        told = await history(bus, "name=KEY_CREATED|KEY_REVOKED")
    assert [each.name[4] for each in told] == [*"CCRCRR"]
    assert {(each.payload["name"], each.role) for each in told} == {("smartd", "broker")}
    assert told[0].payload["public_key"] == told[2].payload["public_key"]


async def test_each_of_many_keys_is_an_event_about_its_node(cluster):
    cluster.broker()
    cluster.run("keys", "create", "--role", "agent", "--out", cluster.folder / "k", "n[1-300]")
    async with cluster.connect() as bus:
        told = await history(bus, "name=KEY_CREATED")
    assert [each.node for each in told] == [f"n{number}" for number in range(1, 301)]


async def test_a_durable_subscriber_is_listed_and_deleted_but_not_while_it_reads(cluster):
    broker = cluster.broker()
    async with cluster.connect() as bus, bus.subscribe("name=A", durable="pager"):
        assert "is reading now" in cluster.run("subscribers", "delete", "pager").stderr
    async with cluster.connect(role="controller") as bus, bus.subscribe(durable="pager"):
        pass
    assert "give --scope" in cluster.run("subscribers", "delete", "pager").stderr
    assert cluster.run("subscribers", "delete", "pager", "--scope", "operator").returncode == 0
    broker.stop()
    broker.start().wait_for("listening on")
    [left] = json.loads(cluster.run("subscribers", "list", "--json").stdout)
    assert (left["name"], left["scope"]) == ("pager", "controller")


@pytest.mark.parametrize(
    ("record", "version"),
    [
        (records.RevokeKeys(("n1/rotated-1",)), 1),
        (records.DeleteCursor("operator", "a", "root"), 2),
        (records.GrowQuotas(), 2),
    ],
)
def test_only_a_message_that_a_released_broker_cannot_apply_has_a_newer_version(record, version):
    batcher = batches.Batcher("b", 2**20, None)
    batcher.add(records.LogEntry(record, 1.0, "b"))
    _, message = batcher.take()
    batches.checksum(message)
    assert (message[3], batches.decode(message).entries[0].record) == (version, record)
