"""The client's own ZMTP, against libzmq and against peers that behave badly."""

import asyncio
import contextlib
import socket
import sys

import pytest
import zmq
import zmq.asyncio

import ftbus
from ftbus.wire.plain import PlainTransport, resolve
from ftbus.wire.transport import CloseReason
from tests.support.cluster import first
from tests.support.waiting import PATIENCE_S, until

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")
READY = b"\x04\x06\x05READY"


@contextlib.asynccontextmanager
async def connected(url):
    heard = []
    transport = PlainTransport(await resolve(url), heard.append, heard.append)
    try:
        yield transport, heard
    finally:
        transport.close(linger=False)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(PATIENCE_S)
        yield listening, f"tcp://localhost:{listening.getsockname()[1]}"


@pytest.mark.parametrize("where", ["tcp://127.0.0.1:0", "ipc://{}/s", "ipc://@{}"])
async def test_frames_of_any_size_cross_to_libzmq_and_back_in_order(cluster, where):
    frames = [bytes([n]) * size for n, size in enumerate([0, 1, 255, 256, *[2**20] * 12, 3])]
    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        router.bind(where.format(cluster.folder))
        async with connected(router.last_endpoint.decode()) as (transport, heard):
            transport.send(frames)  # before the handshake, and more than the kernel will take
            for _ in frames:
                await router.send_multipart(await router.recv_multipart())
            await until(lambda: len(heard) == len(frames))
            assert heard == frames


async def test_frames_may_come_a_byte_at_a_time_and_the_last_precede_the_close(listener):
    listening, url = listener
    async with connected(url) as (transport, heard):
        peer, _ = listening.accept()
        with peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for byte in GREETING + READY + b"\x00\x02hi" + b"\x02" + (3).to_bytes(8) + b"bye":
                peer.send(bytes([byte]))
                transport.read_now()
        transport.send([b"into the void"] * 2)
        await until(lambda: CloseReason.CLOSED in heard)
        assert heard == [b"hi", b"bye", CloseReason.CLOSED]


@pytest.mark.parametrize(
    "words",
    [
        b"SSH-2.0\r\n",
        GREETING.replace(b"NULL\0", b"CURVE"),
        GREETING + READY + b"\x02" + b"\x7f" * 8,
    ],
    ids=["another protocol", "another mechanism", "an endless frame"],
)
async def test_it_hangs_up_on_a_peer_that_is_not_ftbus(listener, words):
    listening, url = listener
    async with connected(url) as (_, heard):
        with listening.accept()[0] as peer:
            peer.sendall(words)
            assert await until(lambda: heard) == [CloseReason.CLOSED]


async def test_one_reading_finishes_a_frame_and_outlives_a_handler_that_fails(cluster):
    heard, failures = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, told: failures.append(told))
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(path := f"{cluster.folder}/s")
        listening.listen()
        transport = PlainTransport(
            await resolve(f"ipc://{path}"), lambda frame: heard.append(frame[0]), print
        )
        with listening.accept()[0] as peer:
            peer.sendall(GREETING + READY + b"\x00\x00\x02" + (10**5).to_bytes(8) + b"x" * 10**5)
            transport.read_now()
            transport.close(linger=False)
    assert (heard, [type(each["exception"]) for each in failures]) == ([ord("x")], [IndexError])


def test_a_child_that_unwinds_after_a_fork_leaves_its_parent_s_subscription_alone(cluster):
    cluster.broker()
    program = """
import asyncio, os, sys, ftbus
async def main():
    async with ftbus.connect(timeout=60) as bus, bus.subscribe() as events:
        if not os.fork():
            sys.exit()
        os.wait()
        await bus.publish("a.b.c", "X")
        print("heard", (await anext(events)).name, flush=True)
asyncio.run(main())
"""
    cluster.spawn(sys.executable, "-c", program).wait_for("heard X")


async def test_a_host_s_name_is_resolved_even_as_the_program_exits(cluster):
    broker = cluster.broker("--insecure", "--listen", "tcp://127.0.0.1:0")
    port = broker.wait_for(r"listening on .*127.0.0.1:(\d+)")[1]
    program = f"""
import threading, ftbus
def late():
    threading.main_thread().join()
    bus.publish("a.b.c", "LATE")
bus = ftbus.connect_blocking(["ipc://{cluster.folder}/none", "tcp://localhost:{port}"], timeout=0)
threading.Thread(target=late).start()
"""
    cluster.spawn(sys.executable, "-c", program)
    async with cluster.connect() as bus:
        assert (await first(bus, "")).name == "LATE"


async def test_a_closed_port_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ftbus.Unreachable, match="nothing is listening"):
            async with ftbus.connect(url, timeout=0.5):
                await asyncio.Event().wait()
