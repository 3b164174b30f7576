"""The bus is missing, dies, stalls or talks nonsense."""

import contextlib
import random
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from tests.libftb.rig import Shell
from tests.support.cluster import first, history
from tests.support.waiting import PATIENCE_S, until_blocking

pytestmark = [pytest.mark.cc, pytest.mark.xdist_group("libftb")]

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0") + b"\x04\x06\x05READY"


@pytest.fixture
def shells(builds, cluster):
    """Each is connected in a space of its own, and subscribed to it, before any bus is there."""
    with contextlib.ExitStack() as stack:
        shells = []
        for name, build in builds.items():
            shells.append(stack.enter_context(Shell(build, cluster.node_url("n1"))))
            shells[-1].connect(f"test.outage.{name}", NOTE="info", ALARM="fatal")
            shells[-1].subscribe(f"event_space=test.outage.{name}")
        yield shells


def publish(shells, text):
    for shell in shells:
        shell.publish("NOTE", text)


def expect(shells, *texts):
    for shell in shells:
        assert tuple(shell.next().payload for _ in texts) == texts


async def test_events_come_once_and_in_order_whatever_dies(shells, cluster):
    publish(shells, b"no bus")
    agent, broker = cluster.agent("n1"), cluster.broker()
    expect(shells, b"no bus")
    for shell in shells:
        shell.do("compare")  # although the publisher did not know its node's name

    agent.send_signal(signal.SIGSTOP)
    publish(shells, b"unanswered")
    agent.kill()
    async with cluster.connect() as bus:
        for name in ("plain", "address", "thread"):
            await bus.publish(f"test.outage.{name}", "NOTE", payload={"text": "no agent"})
    agent.start()
    expect(shells, b"no agent", b"unanswered")

    broker.kill()
    publish(shells, b"no broker")
    broker.start()
    expect(shells, b"no broker")
    for shell in shells:
        assert shell.code("poll") == -17
        [warning] = shell.warnings
        assert f"no bus at {cluster.node_url('n1')}" in warning

    broker.kill()
    shutil.rmtree(cluster.folder / "broker")
    broker.start()
    for shell in shells:
        until_blocking(lambda shell=shell: "has missed events" in shell.warnings[-1])
    publish(shells, b"new log")
    for shell in shells:  # the agent may repeat what the old store had yet to confirm
        until_blocking(lambda shell=shell: shell.next().payload == b"new log")


async def test_an_abort_with_no_broker_waits_on_the_agents_disk(builds, cluster):
    agent = cluster.agent("n1")
    agent.wait_for("its socket is")
    assert builds["plain"].run(cluster.node_url("n1"), "mvapich2", "kvs_1", 2) == ""
    agent.kill()
    agent.start()
    cluster.broker()
    async with cluster.connect() as bus:
        assert (await first(bus, "job=kvs_1")).ranks == (2,)


async def test_a_flood_with_no_bus_drops_info_before_fatal_and_says_so(builds, cluster):
    room, extra = 16384, 100
    with Shell(builds["address"], cluster.url) as shell:
        shell.connect("test.flood.main", NOTE="info", ALARM="fatal")
        shell.publish("ALARM")
        shell.publish("NOTE", count=room - 1 + extra)
        assert "dropping the least severe" in shell.warnings[-1]
        cluster.broker()
        async with cluster.connect() as bus:
            loss = await first(bus, "name=EVENTS_DROPPED")
            kept = await history(bus, "space=test.flood.main")
    assert loss.payload == {"dropped": {"info": extra}}
    assert [event.payload["ftb"]["seqnum"] for event in kept] == [
        1,
        *range(2 + extra, room + extra + 1),
    ]


def test_disconnect_gives_up_on_a_bus_that_is_absent_or_mute(builds, cluster):
    urls = [cluster.node_url("absent"), cluster.node_url("mute"), "tcp://127.0.0.1:0"]
    with listening(cluster.socket("mute")), ThreadPoolExecutor() as pool:
        absent, mute, tcp = pool.map(
            lambda url: builds["address"].run(url, "mvapich2", "kvs", 0), urls
        )
    assert all("not confirmed 1 event" in each for each in (absent, mute, tcp))
    assert "No such file or directory" in absent
    assert "must name the node socket" in tcp


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        server.settimeout(PATIENCE_S)
        yield server


def frame(body):
    return b"\x02" + len(body).to_bytes(8, "big") + body


def test_an_agent_that_falls_silent_is_dialled_again_and_sent_the_same_batch(builds, cluster):
    def first_post(server, ping_s):
        peer = stack.enter_context(server.accept()[0])
        peer.sendall(GREETING + frame(msgpack.packb([{"t": "node", "ping": ping_s}])))
        heard = stack.enter_context(peer.makefile("rb"))
        heard.read(64)
        while head := heard.read(1):
            body = heard.read(int.from_bytes(heard.read(8 if head == b"\x02" else 1)))
            if head == b"\x02" and (message := msgpack.unpackb(body)[0])["t"] == "post":
                return peer, message
        raise AssertionError("it hung up before it posted")

    with contextlib.ExitStack() as stack:
        shell = stack.enter_context(Shell(builds["thread"], cluster.node_url("n1")))
        shell.connect("a.b.c", NOTE="info")
        shell.publish("NOTE")
        server = stack.enter_context(listening(cluster.socket("n1")))
        _, unanswered = first_post(server, 0.05)
        peer, repeated = first_post(server, 60)
        assert {**repeated, "id": 0} == {**unanswered, "id": 0}
        peer.sendall(frame(msgpack.packb([{"t": "reply", "id": repeated["id"]}])))
        shell.do("disconnect")
        assert len(shell.warnings) == 1


def test_damaged_events_and_unknown_messages_do_no_harm(builds, cluster):
    sound = {"seq": 1, "id": "a-1", "stored": 2e10, "space": "a.b.c", "name": "N", "ranks": [1]}
    payloads = [
        {"k": [1.5, {"n": -200}], "text": "t"},
        {"text": "t", "ftb": {"pid": 1, "started": "x", "data": "QUJD" * 200}},
    ]
    chance, damaged = random.Random(0), []
    for _ in range(3000):
        body = bytearray(msgpack.packb({**sound, "payload": chance.choice(payloads)}))
        for _ in range(3):
            body[chance.randrange(min(len(body), 120))] = chance.randrange(256)
        damaged.append(bytes(body[: chance.choice([None, chance.randrange(100)])]))
    damaged.append(b"\x81\xa7payload\x81\xa1k" + b"\x91" * 1000 + b"\x00")
    last = msgpack.packb({**sound, "name": "LAST", "severity": "fatal", "novelty": 1})
    messages = [
        {"t": "node", "node": "n1", "ping": 5.0, "novelty": [1]},
        {"t": "novelty"},
        {"t": "welcome", "time": 0.0},
    ]
    with (
        listening(cluster.socket("n1")) as server,
        Shell(builds["address"], cluster.node_url("n1")) as shell,
        ThreadPoolExecutor() as pool,
    ):
        connecting = pool.submit(shell.connect, "a.b.c")
        with server.accept()[0] as stranger:
            stranger.sendall(b"HTTP/1.1 400 Bad Request\r\n".ljust(64))
            until_blocking(lambda: shell.warnings)
        with server.accept()[0] as peer:
            peer.sendall(GREETING + frame(msgpack.packb(messages)))
            connecting.result()
            subscribing = pool.submit(shell.subscribe, "event_name=LAST")
            heard = b""
            while b"subscribe" not in heard:
                heard += peer.recv(4096)
            messages = [
                {"t": "subscribed", "id": 1, "log": "log", "head": 0, "seq": 0},
                {"t": "novelty", "id": 1},
                {"t": "events", "id": 1, "events": [*damaged, last], "seq": 1},
            ]
            peer.sendall(frame(msgpack.packb(messages)))
            subscribing.result()
            assert shell.next().severity == "fatal"
        assert "is not ftbus" in shell.warnings[0]
