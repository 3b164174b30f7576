"""Too many connections and too large messages cost their sender alone, at real daemons."""

import asyncio
import contextlib
import getpass
import os
import re
import resource
import socket
from pathlib import Path

import msgpack
import pytest
import zmq

import ftbus
from ftbus import limits
from ftbus.wire import zmtp
from ftbus.wire.credentials import read_credentials
from ftbus.wire.frames import unpack_frame
from ftbus.wire.peers import ConnectionTable
from ftbus.wire.router import Router
from tests.deploy.probes import METRICS, get, port_of
from tests.support.cluster import FTBUS, first
from tests.support.needs import absent
from tests.support.raw import RawClient
from tests.support.waiting import PATIENCE_S, until

FILES, FLOOD = 1024, 1100
DEALER = zmtp.handshake(b"DEALER")
MIB = 2**20


@pytest.fixture(autouse=True)
def files_for_the_test_itself():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4 * FLOOD:
        absent("the hard limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def limited(cluster, *arguments):
    """Start a daemon with the usual limit on open files, which it cannot raise."""
    return cluster.spawn("sh", "-c", f'ulimit -n {FILES}; exec "$@"', "sh", *FTBUS, *arguments)


def start_broker(cluster):
    listen = ("--listen", cluster.url, "--listen", "tcp://127.0.0.1:0")
    broker = limited(cluster, "serve", *listen, "--data", cluster.folder / "broker", *METRICS)
    return broker, int(broker.wait_for(r"listening on .*127.0.0.1:(\d+)")[1])


async def start_agent(cluster):
    places = ("--data", cluster.folder / "n1", "--socket", cluster.socket("n1"))
    flags = ("--node", "n1", "--simulate", "910B", "--run-as", getpass.getuser(), *METRICS)
    agent = limited(cluster, "agent", *places, *flags)
    await cluster.ready("n1")
    return agent


def new_keys(cluster, *names):
    flags = ("--role", "operator", "--out", cluster.folder)
    assert cluster.run("keys", "create", *flags, *names).returncode == 0
    return [cluster.folder / f"{name}.key" for name in names]


def frame(*messages):
    return zmtp.encode_frame(msgpack.packb(messages))


def hello(instance):
    return {"t": "hello", "protocol": 1, "instance": instance}


def dial(address, words=b""):
    """Connect to a Unix socket's path or a loopback port, and say something."""
    if isinstance(address, int):
        connection = socket.create_connection(("127.0.0.1", address), PATIENCE_S)
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(address))
        connection.settimeout(PATIENCE_S)
    with contextlib.suppress(ConnectionError):
        connection.sendall(words)
    return connection


@contextlib.contextmanager
def flood(address, words=b"", count=FLOOD):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(dial(address, words)) for _ in range(count)]


def heard_until_closed(connection):
    heard = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(65536):
            heard += more
    return heard


def open_files(process):
    return len(list(Path(f"/proc/{process.pid}/fd").iterdir()))


def peak_bytes(process):
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    )


def still_well(process):
    return process.popen.poll() is None and not re.search("Traceback|Errno 24", process.output)


@contextlib.contextmanager
def as_uid(uid):
    """The kernel notes the effective user at the moment of connecting."""
    if os.getuid() != 0:
        absent("only root can play other users")
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


async def test_a_flooded_agent_serves_its_clients_reports_faults_and_starts_ranks(cluster):
    cluster.broker()
    cluster.start("scheduler")
    agent = await start_agent(cluster)
    url = cluster.node_url("n1")
    async with ftbus.connect(url, timeout=PATIENCE_S) as old, cluster.connect() as bus:
        session = old._connection.node
        with flood(cluster.socket("n1")) as idle, flood(port_of(agent)):
            assert b"too many connections: a user may have 320" in heard_until_closed(idle[0])
            assert get(agent, "/healthz") == (200, "alive\n")
            async with ftbus.connect(url, timeout=PATIENCE_S) as new:
                assert (await new.publish("a.b.c", "X")).node == "n1"
            done = cluster.run("job", "submit", "--name", "j", "--wait", "--", "true")
            assert done.returncode == 0, done.stderr
            assert cluster.run("inject", "n1", 7, "80E18005").returncode == 0
            assert (await first(bus, "name=NPU_FAULT")).payload["device"] == 7
            assert open_files(agent) < FILES // 2
        assert old._connection.node is session
    assert still_well(agent)
    assert 1 <= agent.output.count("too many connections") < 20


async def test_users_who_fill_the_node_socket_between_them_give_way_to_another(cluster):
    cluster.broker()
    agent = await start_agent(cluster)
    with contextlib.ExitStack() as stack:
        for uid in range(61001, 61005):
            with as_uid(uid):
                theirs = stack.enter_context(flood(cluster.socket("n1"), DEALER + frame(), 300))
            await until(lambda: b"READY" in theirs[-1].recv(1000, socket.MSG_PEEK))  # noqa: B023
        async with contextlib.AsyncExitStack() as clients:
            ours = [ftbus.connect(cluster.node_url("n1"), timeout=PATIENCE_S) for _ in range(16)]
            buses = [await clients.enter_async_context(each) for each in ours]
            assert len({(await bus.publish("a.b.c", "X")).seq for bus in buses}) == 16
        assert open_files(agent) < FILES // 2
    assert still_well(agent)


async def test_ranks_that_bind_and_hang_up_cannot_use_up_the_agents_files(cluster):
    cluster.broker()
    agent = await start_agent(cluster)
    with dial(cluster.socket("n1"), DEALER) as connection:
        for number in range(400):
            bind = {"t": "bind", "id": 1, "job": "j", "rank": number, "devices": []}
            connection.sendall(frame(hello(str(number)), bind))
        async with cluster.connect() as bus:
            await first(bus, "name=RANK_BOUND,rank=399")
    assert open_files(agent) < 320


async def test_a_flooded_broker_serves_old_and_new_clients_on_every_address(cluster):
    broker, port = start_broker(cluster)
    [key] = new_keys(cluster, "oncall")
    ways = [{"url": cluster.url}, {"url": f"tcp://127.0.0.1:{port}", "credentials": key}]
    async with contextlib.AsyncExitStack() as stack:
        old = [await stack.enter_async_context(ftbus.connect(**way, timeout=None)) for way in ways]
        sessions = [bus._connection.welcome for bus in old]
        for address in (port, cluster.folder / "broker.sock", port_of(broker)):
            heard_until_closed(stack.enter_context(flood(address))[0])
            for way in ways:
                async with ftbus.connect(**way, timeout=PATIENCE_S) as new:
                    await new.publish("a.b.c", "X")
            await until(lambda: open_files(broker) < FILES - 100)
        assert get(broker, "/healthz") == (200, "alive\n")
        # The key's creation and the six events above come first.
        assert [(await bus.publish("a.b.c", "X")).seq for bus in old] == [8, 9]
        assert all(bus._connection.welcome is was for bus, was in zip(old, sessions, strict=True))
    assert still_well(broker)
    assert "too many connections for the limit of 1,024 open files" in broker.output


async def test_a_full_broker_says_so_and_admits_the_client_once_there_is_room(cluster):
    start_broker(cluster)
    with contextlib.ExitStack() as stack:
        room = FILES - limits.RESERVED_FILES
        path = cluster.folder / "broker.sock"
        for each in stack.enter_context(flood(path, DEALER + frame({"t": "ping"}), room)):
            await until(lambda: b"stranger" in each.recv(1000, socket.MSG_PEEK))  # noqa: B023
        async with cluster.connect(timeout=0) as bus:
            await until(lambda: "it has too many" in str(bus._connection.link.unreachable()))
            stack.close()
            assert (await bus.publish("a.b.c", "X", timeout=PATIENCE_S)).seq == 1


@contextlib.contextmanager
def curve_dealers(port, key_file, count=1):
    key = read_credentials(key_file)
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 2 * FLOOD)
    try:
        dealers = [context.socket(zmq.DEALER) for _ in range(count)]
        for dealer in dealers:
            dealer.reconnect_ivl = -1
            dealer.curve_serverkey = key.bus_key.encode()
            dealer.curve_secretkey = key.secret_key.encode()
            dealer.curve_publickey = key.public_key.encode()
            dealer.connect(f"tcp://127.0.0.1:{port}")
            with contextlib.suppress(zmq.Again):
                dealer.send(b"\x90", zmq.NOBLOCK)
        yield dealers
    finally:
        context.destroy(linger=0)


async def test_one_key_cannot_take_all_of_a_brokers_connections(cluster):
    broker, port = start_broker(cluster)
    greedy, modest = new_keys(cluster, "greedy", "modest")
    with curve_dealers(port, greedy, FILES - limits.RESERVED_FILES + 20):
        broker.wait_for("too many connections")
        url = f"tcp://127.0.0.1:{port}"
        async with ftbus.connect(url, credentials=modest, timeout=PATIENCE_S) as bus:
            session = bus._connection.welcome
            assert (await bus.publish("a.b.c", "X")).user == "modest"
            assert bus._connection.welcome is session
    assert still_well(broker)


@pytest.fixture(params=["broker", "agent"])
async def unix_daemon(request, cluster):
    """A daemon's process, and its Unix socket."""
    broker = cluster.broker()
    if request.param == "broker":
        return broker, cluster.folder / "broker.sock"
    return await start_agent(cluster), cluster.socket("n1")


def send_until_cut_off(connection, data, total=600 * MIB):
    """Return how many bytes the daemon let through."""
    sent = 0
    with contextlib.suppress(ConnectionError):
        while sent < total:
            connection.sendall(data)
            sent += len(data)
    return sent


async def test_on_a_unix_socket_a_huge_message_ends_at_its_first_header(unix_daemon):
    daemon, path = unix_daemon
    before = peak_bytes(daemon)
    with dial(path, DEALER + frame(hello("parts"))) as connection:
        assert send_until_cut_off(connection, b"\x03" + MIB.to_bytes(8) + bytes(MIB)) < 16 * MIB
        decoder = zmtp.ZmtpDecoder(MIB)
        decoder.unread += heard_until_closed(connection)
    *_, refusal, _ = iter(decoder.take, None)
    assert "never multipart" in unpack_frame(refusal)[0].fields["reason"]
    for flags in (b"\x02", b"\x06"):  # a frame, and a command
        with dial(path, DEALER + flags + (600 * MIB).to_bytes(8)) as connection:
            assert send_until_cut_off(connection, bytes(MIB)) < 16 * MIB
            assert b"a frame has at most 1,048,576 bytes" in heard_until_closed(connection)
    assert peak_bytes(daemon) < before + 16 * MIB
    async with ftbus.connect(f"ipc://{path}", timeout=PATIENCE_S) as bus:
        await bus.publish("a.b.c", "X")


async def test_a_client_that_asks_and_never_reads_is_cut_off(cluster, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_BYTES_PER_USER", 2 * MIB)
    cluster.broker()
    async with cluster.agent_here("n1"), ftbus.connect(cluster.node_url("n1"), timeout=None) as bus:
        with dial(cluster.socket("n1"), DEALER + frame(hello("deaf"))) as connection:
            pings = frame(*[{"t": "ping"}] * 1024)
            assert await asyncio.to_thread(send_until_cut_off, connection, pings, 8 * MIB) < 4 * MIB
        await bus.publish("a.b.c", "X")


async def test_a_flood_of_commands_is_read_in_short_turns_of_the_event_loop(cluster):
    reads = []
    router = Router(lambda: reads.append(list(router.frames())), ConnectionTable())
    router.bind(f"ipc://{cluster.folder}/router.sock")
    pings = zmtp.ZmtpCommand(zmtp.PING, bytes(2)).encode() * 4000
    with contextlib.closing(router), socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{cluster.folder}/router.sock")
        client.sendall(zmtp.handshake(b"DEALER") + pings + zmtp.encode_frame(b"last"))
        await until(lambda: any(reads))
    assert [frame for _, frame in reads[-1]] == [b"last"] and len(reads) > 40


async def test_a_line_that_never_empties_keeps_nothing_of_the_frames_taken(cluster):
    router = Router(lambda: None, ConnectionTable())
    router.bind(f"ipc://{cluster.folder}/router.sock")
    unix, large = router._unix, zmtp.encode_frame(bytes(8192))
    with contextlib.closing(router), socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{cluster.folder}/router.sock")
        client.sendall(zmtp.handshake(b"DEALER") + large * 10)
        await until(lambda: unix.line)
        for _ in range(5):  # as turns do that end at their limit
            next(router.frames())
        [connection] = unix.bursting
        connection.close()
        assert not unix.bursting


async def test_over_tcp_a_huge_multipart_message_is_cut_off_long_before_its_end(cluster):
    broker, port = start_broker(cluster)
    [key] = new_keys(cluster, "oncall")
    before, part = peak_bytes(broker), bytes(MIB - 100)
    async with ftbus.connect(f"tcp://127.0.0.1:{port}", credentials=key, timeout=None) as bus:
        session = bus._connection.welcome
        with curve_dealers(port, key) as [dealer]:
            dealer.send_multipart([part] * 600, copy=False)
            await until(lambda: "a huge multipart message" in broker.output)
        assert peak_bytes(broker) < before + 300 * MIB
        # Whole messages never count, however many there are.
        large = {"x": "y" * 60_000}
        await asyncio.gather(*(bus.publish("a.b.c", "X", payload=large) for _ in range(700)))
        assert bus._connection.welcome is session


async def test_a_libzmq_client_may_use_heartbeats_and_its_own_routing_id(cluster):
    cluster.broker()
    with dial(cluster.folder / "broker.sock", DEALER) as connection:
        connection.sendall(zmtp.ZmtpCommand(zmtp.PING, b"\0\0context").encode())
        await until(lambda: connection.recv(1000, socket.MSG_PEEK).endswith(b"\x04PONGcontext"))
    with RawClient(
        cluster.url, routing_id=b"mine", heartbeat_ivl=1, heartbeat_timeout=60_000
    ) as client:
        await client.hello()
        for _ in range(50):
            await client.send({"t": "ping"})
            await client.expect("pong")
