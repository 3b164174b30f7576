import asyncio
import json
import stat

import pytest
import zmq

import ftbus
from ftbus.access import Principal
from ftbus.client.bus import connection_of
from ftbus.client.connection import Connection
from ftbus.events.event import Role
from ftbus.wire import messages
from ftbus.wire.credentials import Credentials
from tests.support.raw import RawClient, body
from tests.support.waiting import PATIENCE_S, take, until

NPU, RESET, SCHEDULER, BUS = "ftb.npu.ascend", "ftb.reset.ftbus", "ftb.rm_js.ftbus", "ftb.bus.ftbus"


@pytest.fixture
def holder(broker, bus, cluster):
    """`async with await holder(role)`: a client over TCP, with a new key of that role."""

    async def connect(role, /, name="n1", **options):
        public, secret = (key.decode() for key in zmq.curve_keypair())
        spaces = ["site.disk.*"] if role == "publisher" else []
        key = messages.NewKey(name, public, role, spaces)
        await connection_of(bus).request(messages.AddKeysRequest([key]))
        path = cluster.folder / f"{name}.key"
        Credentials(name, broker.state.header.public_key, secret).write(path)
        return ftbus.connect(broker.tcp_url, credentials=path, timeout=PATIENCE_S, **options)

    return connect


# What each role may publish. Every other cell of this table must be refused.
EVENTS = {
    (NPU, "NPU_FAULT"): {"agent", "operator"},
    (NPU, "VENDOR_NOTE"): {"agent", "operator"},
    (NPU, "NPU_INJECT"): {"operator"},
    (RESET, "RESET_ORDERED"): {"controller"},
    ("FTB.Reset.ftbus", "reset_ordered"): {"controller"},
    (RESET, "RESET_DONE"): {"agent", "operator"},
    (SCHEDULER, "CHIPS_ALLOCATED"): {"controller"},
    (SCHEDULER, "NODE_HELD"): {"controller", "operator"},
    (SCHEDULER, "OTHER"): {"controller", "operator"},
    (BUS, "CLIENT_LOST"): set(),
    (BUS, "AUTOMATION_RESUMED"): {"controller", "operator"},
    ("site.disk.smart", "FAILING"): {"agent", "controller", "operator", "publisher"},
    ("site.disk.smart", "NPU_FAULT"): {"agent", "operator"},
    ("site.fan.ipmi", "FAILING"): {"agent", "controller", "operator"},
    ("ftb.mpi.ftbus", "FTB_MPI_PROCS_ABORTED"): {"agent", "controller", "operator"},
}


@pytest.mark.parametrize("role", ["agent", "controller", "operator", "publisher", "reader"])
async def test_each_role_publishes_what_is_its_own_and_nothing_else(holder, role):
    async with await holder(role) as client:
        results = await asyncio.gather(
            *(client.publish(*each) for each in EVENTS), return_exceptions=True
        )
    stored = [result for result in results if not isinstance(result, ftbus.NotPermitted)]
    assert [(each.space, each.name) for each in stored] == [
        each for each in EVENTS if role in EVENTS[each]
    ]
    assert all((event.user, event.role) == ("n1", role) for event in stored)


@pytest.mark.parametrize("role", ["agent", "controller", "publisher", "reader"])
@pytest.mark.parametrize(
    "message",
    [messages.KeysRequest(), messages.AddKeysRequest([]), messages.RevokeKeysRequest(["n1"])],
)
async def test_only_an_operator_manages_keys(holder, role, message):
    async with await holder(role) as client:
        with pytest.raises(ftbus.NotPermitted, match="for operators"):
            await connection_of(client).request(message)


def test_a_local_user_is_told_how_to_publish_as_an_operator():
    with pytest.raises(ftbus.NotPermitted, match="connect to the broker's URL"):
        Principal(Role.LOCAL, "ann", "n1").admit(body(space=BUS, name="OPERATOR_NEEDED"))


async def test_an_agent_speaks_for_its_own_node_only(holder, cluster, broker):
    async with await holder("agent") as agent:
        assert (await agent.publish(NPU, "NPU_FAULT")).node == "n1"
        with pytest.raises(ftbus.NotPermitted, match="n1 only, not for n2"):
            await agent.publish(NPU, "NPU_FAULT", node="n2")
    posing = Connection(broker.tcp_url, cluster.folder / "n1.key", role="agent", node="n2")
    with pytest.raises(ftbus.NotPermitted, match="for that node only"):
        async with posing.running():
            await posing.wait_up(PATIENCE_S)


async def test_a_command_with_an_agents_key_is_not_taken_for_the_agent(holder, broker):
    async with await holder("agent") as command:
        await command.publish("a.b.c", "X")
    assert not broker.state.agents


async def test_a_key_cannot_claim_another_role(holder):
    with pytest.raises(ftbus.NotPermitted, match="has the role reader"):
        async with await holder("reader", role="controller"):
            pass


async def test_only_an_agent_speaks_for_local_users(broker):
    with RawClient(broker.url) as client:
        await client.hello(role="controller")
        batch = {
            "t": "publish",
            "producer": "p",
            "n": 1,
            "floor": 1,
            "events": [body()],
            "as": "eve",
        }
        await client.send(batch)
        assert "only an agent" in (await client.expect("refused"))["reason"]


async def test_a_condition_is_changed_only_by_its_opener_or_an_operator(holder, bus):
    alarm = {"space": "site.disk.smart", "name": "FAILING", "condition": "nvme0"}
    async with await holder("publisher", "a") as opener, await holder("publisher", "b") as other:
        await opener.publish(**alarm)
        with pytest.raises(ftbus.NotPermitted, match="another opened it"):
            await other.publish(**alarm, closes=True)
        await bus.publish(**alarm)
        await opener.publish(**alarm, closes=True)


async def test_controllers_share_their_conditions_and_leases(holder):
    async with await holder("controller", "a") as one, await holder("controller", "b") as two:
        async with one.lease("leader") as lease:
            await one.publish(BUS, "OPERATOR_NEEDED", condition="c", lease=lease)
        await two.publish(BUS, "INCIDENT_CLOSED", condition="c", closes=True)
        async with two.lease("leader") as later:
            assert later.fence > lease.fence


async def test_a_lesser_role_cannot_take_a_controllers_lease_or_cursor(holder, bus):
    async with (
        await holder("controller", "c") as controller,
        await holder("publisher", "p") as lesser,
        lesser.lease("leader"),
        lesser.subscribe(durable="d"),
        controller.lease("leader"),
        controller.subscribe(durable="d") as events,
    ):
        sent = await bus.publish("a.b.c", "X")
        assert await take(events) == [sent]
    with pytest.raises(ftbus.NotPermitted, match="may not hold a lease"):
        async with await holder("reader") as reader, reader.lease("leader"):
            pass


async def test_revoking_a_key_ends_its_session_and_bars_the_next(holder, bus, broker, cluster):
    async with await holder("reader") as reader, reader.subscribe() as events:
        await connection_of(bus).request(messages.RevokeKeysRequest(["n1"]))
        await bus.publish("a.b.c", "SECRET")
        with pytest.raises(ftbus.NotPermitted, match="revoked"):
            await take(events)
    await broker.restart()
    with pytest.raises(ftbus.NotPermitted, match="revoked"):
        async with ftbus.connect(broker.tcp_url, credentials=cluster.folder / "n1.key", timeout=60):
            pass


async def test_revoking_a_durable_readers_key_under_load_skips_no_event(holder, bus):
    async with await holder("operator", "old") as old, old.subscribe(durable="d"):
        revoking = connection_of(bus).request(messages.RevokeKeysRequest(["old"]))
        *sent, _ = await asyncio.gather(*(bus.publish("a.b.c", "X") for _ in range(3)), revoking)
    async with bus.subscribe(durable="d") as events:
        assert await take(events, 3) == sent


async def test_a_publishers_open_conditions_are_bounded_in_size(holder):
    alarm = {"space": "site.disk.smart", "name": "X", "payload": {"x": "y" * 60_000}}
    async with await holder("publisher") as publisher:
        await asyncio.gather(*(publisher.publish(**alarm, condition=str(n)) for n in range(278)))
        with pytest.raises(ftbus.InvalidInput, match="16 MiB"):
            await publisher.publish(**alarm, condition="one more")
        await publisher.publish(**alarm, condition="0")


async def test_tcp_admits_no_client_without_a_key(broker):
    connection = Connection(broker.tcp_url)
    async with connection.running():
        await until(lambda: "needs credentials" in str(connection.link.unreachable()))
        assert not broker.server.broker.sessions


async def test_insecure_waives_keys_and_says_so(broker, caplog):
    await broker.restart(insecure=True)
    async with ftbus.connect(broker.tcp_url, timeout=PATIENCE_S) as bus:
        assert (await bus.publish("a.b.c", "X")).user == "anonymous"
    assert "--insecure" in caplog.text


async def test_the_brokers_socket_and_store_are_its_owners_alone(broker, cluster):
    for path in (cluster.folder / "broker.sock", broker.data, broker.data / "store.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_one_repeatable_command_makes_a_fleets_keys(cluster):
    server = cluster.broker("--listen", "tcp://127.0.0.1:0")
    tcp = server.wait_for(r"tcp://\S+\d")[0]
    folder = cluster.folder / "keys"
    create = ("keys", "create", "--role", "agent", "--out", folder, "n[001-500]")
    assert "500 added" in cluster.run(*create).stdout
    before = (folder / "n042.key").read_bytes()
    assert "0 added, 500 already there" in cluster.run(*create).stdout
    assert (folder / "n042.key").read_bytes() == before
    assert stat.S_IMODE((folder / "n042.key").stat().st_mode) == 0o600

    publish = (
        "publish",
        NPU,
        "NPU_FAULT",
        "--json",
        "--url",
        tcp,
        "--credentials",
        folder / "n042.key",
    )
    assert json.loads(cluster.run(*publish).stdout)["node"] == "n042"
    assert cluster.run("keys", "revoke", "n042").returncode == 0
    assert "revoked" in cluster.run(*publish).stderr
    assert "was revoked; delete that file" in cluster.run(*create).stderr
    assert len(json.loads(cluster.run("keys", "list", "--json").stdout)) == 499
