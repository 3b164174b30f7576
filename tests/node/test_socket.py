import asyncio
import json
import os
import signal
import sys
import textwrap

import msgpack
import pytest

import ftbus
from ftbus import limits
from ftbus.client.bus import broker_status
from tests.support.cluster import history
from tests.support.needs import absent
from tests.support.raw import RawClient, body
from tests.support.waiting import PATIENCE_S, take, until
from tests.workload.rig import broker_here

ALICE, BOB = 61001, 61002


@pytest.fixture
def broker(cluster):
    return cluster.broker()


@pytest.fixture
async def node(cluster):
    async with broker_here(cluster), cluster.agent_here("n1") as node:
        yield node


@pytest.fixture
async def local(cluster, node):
    async with ftbus.connect(cluster.node_url("n1"), timeout=PATIENCE_S) as bus:
        yield bus


async def as_user(cluster, uid, script):
    """Runs the script as that Unix user, with `bus` on the node socket, and gives its `result`."""
    if os.getuid() != 0:
        absent("only root can play other users")
    # Imports come first: the user may be unable to read this interpreter's files.
    program = (
        "import ftbus, ftbus.client.blocking, json, os\n"
        f"os.setuid({uid})\n"
        "bus = ftbus.connect_blocking(timeout=60)\n"
        f"{textwrap.dedent(script)}\n"
        "print(json.dumps(result))"
    )
    process = cluster.spawn(
        sys.executable, "-c", program, env={"FTBUS_URL": cluster.node_url("n1")}
    )
    await until(lambda: process.popen.poll() is not None)
    assert process.popen.returncode == 0, process.output
    return json.loads(process.output)


async def test_local_programs_use_the_whole_sdk_over_the_agents_one_connection(cluster, local):
    async with (
        local.subscribe("name=X", durable="d") as events,
        local.watch("name=X") as watch,
        local.lease("l") as lease,
    ):
        sent = await local.publish("site.app.main", "X", condition="c", lease=lease)
        assert await take(events) == [sent] == list(watch.open.values())
    assert (sent.node, sent.role) == ("n1", "local")
    async with cluster.connect() as bus:
        assert (await broker_status(bus))[0].clients == 2


@pytest.mark.parametrize(
    ("space", "name", "fields"),
    [
        ("ftb.npu.ascend", "NPU_FAULT", {}),
        ("FTB.NPU.Ascend", "ANYTHING", {}),
        ("site.app.main", "npu_recovered", {}),
        ("ftb.reset.ftbus", "RESET_DONE", {}),
        ("ftb.rm_js.ftbus", "JOB_SUBMITTED", {}),
        ("ftb.bus.ftbus", "OPERATOR_NEEDED", {}),
        ("ftb.bus.ftbus", "EVENTS_DROPPED", {"condition": "lost"}),
        ("ftb.switch.ascend", "ANYTHING", {}),
        ("site.app.main", "X", {"node": "n2"}),
    ],
)
async def test_local_programs_do_not_inherit_the_agents_rights(cluster, node, space, name, fields):
    with RawClient(cluster.node_url("n1")) as client:
        await client.hello(**{"as": "somebody"})
        forged = body(space=space, name=name, **fields)
        relayed = await client.publish(1, forged, via=None)
        await client.send({"t": "post", "id": 1, "producer": "q", "n": 1, "events": [forged]})
        posted = await client.expect("reply")
    assert relayed["receipts"][0]["code"] == posted["refused"][0]["code"] == "forbidden"


async def test_a_post_that_its_node_would_push_over_the_limit_is_refused_at_once(cluster, node):
    room = limits.EVENT_BYTES - len(body(payload={"x": "y" * 1000})) + 1000
    with RawClient(cluster.node_url("n1")) as client:
        await client.hello()
        full = body(payload={"x": "y" * room})
        await client.send({"t": "post", "id": 1, "producer": "q", "n": 1, "events": [full]})
        [refusal] = (await client.expect("reply"))["refused"]
    assert len(full) == limits.EVENT_BYTES
    assert "the limit is 65,536" in refusal["reason"]


async def test_the_node_socket_grants_no_role_and_no_other_name(cluster, local):
    with pytest.raises(ftbus.NotPermitted, match="grants no role"):
        async with ftbus.connect(cluster.node_url("n1"), role="controller", timeout=PATIENCE_S):
            pass
    with RawClient(cluster.node_url("n1")) as client:
        welcome = await client.hello()
        await client.publish(1, body(name="POSING"), **{"as": "somebody", "via": 1})
    [event] = await history(local, "name=POSING")
    assert (event.user, event.role) == (welcome["user"], "local")


async def test_another_user_can_neither_abort_a_job_nor_read_its_events(cluster, node):
    bind = "bus.publish('ftb.mpi.ftbus', 'RANK_BOUND', job='llama', condition='rank/0')"
    assert await as_user(cluster, ALICE, f"result = {bind}.user") == str(ALICE)
    async with cluster.connect() as bus:
        await bus.publish("a.b.c", "ABOUT_THE_JOB", job="llama", condition="note")
        await bus.publish("a.b.c", "FOR_ALL")
    look = """
        with bus.subscribe(start='first', follow=False) as events, bus.watch() as watch:
            names = {event.name for event in (*events, *watch.open.values())}
        result = sorted(names - {'NPU_INVENTORY'})
    """
    attack = """
        result = []
        for fields in ({'job': 'llama'}, {'condition': 'rank/0', 'closes': True}):
            try:
                bus.publish('ftb.mpi.ftbus', 'FTB_MPI_PROCS_ABORTED', 'fatal', **fields)
            except ftbus.NotPermitted as error:
                result.append(str(error))
    """
    alice_sees, bob_sees, refusals = await asyncio.gather(
        as_user(cluster, ALICE, look), as_user(cluster, BOB, look), as_user(cluster, BOB, attack)
    )
    assert alice_sees[:3] == ["ABOUT_THE_JOB", "FOR_ALL", "RANK_BOUND"]
    assert bob_sees == ["FOR_ALL"]
    assert ["belongs to another user" in refusals[0], "another opened it" in refusals[1]] == [
        True,
        True,
    ]


async def test_a_local_client_resumes_when_the_broker_or_the_agent_returns(cluster, broker):
    agent = cluster.agent("n1")
    async with (
        ftbus.connect(cluster.node_url("n1"), timeout=PATIENCE_S) as local,
        local.subscribe("name=X") as events,
    ):
        sent = []
        for victim in (broker, agent):
            sending = asyncio.gather(
                *(local.publish("a.b.c", "X", timeout=None) for _ in range(600))
            )
            await asyncio.sleep(0)
            victim.kill()
            await until(lambda: not local.connected)
            victim.start()
            sent += await sending
        assert await take(events, 1200) == sent == await history(local, "name=X")


async def test_the_agents_own_fault_overtakes_a_local_flood(cluster, broker):
    flood = {"t": "publish", "producer": "p", "floor": 1}
    flood["events"] = [body(payload={"x": "y" * 500})] * 256
    async with cluster.agent_here("n1") as node, cluster.connect() as bus:
        await cluster.ready("n1")
        with RawClient(cluster.node_url("n1")) as client:
            await client.hello()
            broker.send_signal(signal.SIGSTOP)  # or it might keep up with a slow sender
            for batch in range(40):
                await client.send(flood | {"n": 1 + 256 * batch})
            await until(lambda: any(len(it.waiting) > 30 for it in node.socket.clients.values()))
            node.spool.publish(ftbus.Draft("ftb.npu.ascend", "URGENT", "fatal"))
            broker.send_signal(signal.SIGCONT)
            async with bus.subscribe(start=40 * 256) as last:
                await take(last)
            [urgent] = await history(bus, "name=URGENT")
    assert urgent.seq < 20 * 256


async def test_a_hung_local_subscriber_gives_up_its_cursor_until_it_speaks(
    cluster, broker, monkeypatch
):
    monkeypatch.setattr("ftbus_agents.node.socket._PING_S", 0.5)
    async with cluster.connect() as bus, cluster.agent_here("n1"):

        async def cursors_in_use():
            status, _ = await broker_status(bus)
            return [each.connected for each in status.subscribers]

        async def is_free():
            return await cursors_in_use() == [False]

        with RawClient(cluster.node_url("n1")) as hung:
            await hung.hello()
            await hung.send({"t": "subscribe", "id": 1, "durable": "d"})
            await hung.expect("subscribed")
            await hung.expect("away")
            await until(is_free)
            await hung.send({"t": "ping"})
            await hung.expect("welcome")


FULL_FRAME = msgpack.packb([{"t": "x", "y": bytes(2**20 - 13)}])


@pytest.mark.parametrize(
    "frame",
    [b"\xc1", b"\x91\x81\xa1t\xa4post", b"\x91\x81\xa1t\xa7publish", FULL_FRAME],
    ids=["bytes", "post", "publish", "too large to relay"],
)
async def test_garbage_on_the_node_socket_costs_only_its_sender(cluster, local, node, frame):
    session = node.connection.welcome
    with RawClient(cluster.node_url("n1")) as client:
        await client.hello()
        await client.socket.send(frame)
        assert (await client.expect("refused"))["code"] == "invalid"
    await local.publish("a.b.c", "X")
    assert node.connection.welcome is session


async def test_a_second_agent_on_the_socket_is_told_which_flag_moves_it(cluster, node):
    places = "--data", cluster.folder / "n2", "--socket", cluster.socket("n1")
    done = await asyncio.to_thread(cluster.run, "agent", "--simulate", "910B", *places)
    assert done.returncode == 1
    assert f"in use by process {os.getpid()}; --socket names another place" in done.stderr
