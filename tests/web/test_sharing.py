"""What browsers cost the bus and each other. The server runs in the test's own loop."""

import asyncio
import contextlib
import random
import re
import socket
from collections import Counter

import httpx2
import pytest

import ftbus
from ftbus import catalog
from ftbus.cli.options import ListenAddress
from ftbus.cli.serving import Service
from ftbus.testing import local_bus
from ftbus_agents.web import listener, live, pages, racks
from ftbus_agents.web.history import SharedReads
from ftbus_agents.web.rendering import Renderer
from ftbus_agents.web.server import serve
from ftbus_agents.web.settings import WebSettings
from tests.console.rig import allocation, fault, inventory, send
from tests.support.odd import odd_draft
from tests.support.waiting import PATIENCE_S, until
from tests.web.rig import racked

STREAM_REQUEST = b"GET /api/events HTTP/1.1\r\nHost: [::1]\r\nAuthorization: Bearer token\r\n\r\n"


@pytest.fixture
async def bus():
    async with local_bus() as running:
        yield running


def counted(method, streams):
    def counting(*arguments, **options):
        streams[method.__name__.removesuffix("_packed")] += 1
        return method(*arguments, **options)

    return counting


@contextlib.asynccontextmanager
async def serving(bus, capsys):
    """Give a client of a server that has read the fleet, and the streams that the server opens."""
    settings = WebSettings(ListenAddress("127.0.0.1", 0), "token", prints_token=True)
    service, streams = Service("web", None), Counter()
    async with ftbus.connect(bus.url) as servers_bus:
        for method in ("watch", "watch_packed", "subscribe"):
            setattr(servers_bus, method, counted(getattr(servers_bus, method), streams))
        server = asyncio.create_task(service.run(lambda: serve(settings, servers_bus, service)))
        try:
            await until(lambda: service.why_not_ready() is None and streams["subscribe"])
            async with httpx2.AsyncClient(
                base_url=re.search(r"(http\S+)/login", capsys.readouterr().out)[1],
                headers={"Authorization": "Bearer token"},
                limits=httpx2.Limits(max_connections=5),
                timeout=PATIENCE_S,
                trust_env=False,
            ) as client:
                yield client, streams
        finally:
            server.cancel()
            await asyncio.wait([server])


async def test_a_hundred_browsers_cost_one_watch_and_share_a_read_of_the_log(bus, capsys):
    await send(bus, inventory("n1"), inventory("n2"), fault("n1"))
    async with serving(bus, capsys) as (client, streams), contextlib.AsyncExitStack() as open:
        for _ in range(100):
            reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
            open.callback(writer.close)
            writer.write(STREAM_REQUEST)
            await reader.readuntil(b"event: bus")
        paths = ["/", "/node?name=n1", "/pages", "/events?filter=node=n1", "/api/status"] * 20
        answers = await asyncio.gather(*map(client.get, paths))
        assert {each.status_code for each in answers} == {200}
        assert streams == {"watch": 1, "subscribe": 1}

        await asyncio.gather(*(client.get("/api/explain?node=n1") for _ in range(20)))
        # A read takes two: the node, and the shared pages. There is a second if 10 s have passed.
        assert streams["watch"] == 1 and streams["subscribe"] <= 1 + 2 * 2


async def test_a_reader_that_stalls_delays_nobody_and_is_told_of_its_gap(bus, capsys, monkeypatch):
    monkeypatch.setattr(live, "KEPT_EVENTS", 50)
    await bus.send(inventory("n1"))
    async with serving(bus, capsys) as (client, _):
        loop = asyncio.get_running_loop()
        with socket.socket() as stalled:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            stalled.connect(("127.0.0.1", client.base_url.port))
            stalled.sendall(STREAM_REQUEST)
            stalled.setblocking(False)
            await loop.sock_recv(stalled, 1)
            large = ftbus.Draft("site.a.b", "LARGE", payload={"text": "x" * 60_000})
            await send(bus, *[large] * 250, fault("n1", 5))
            async with asyncio.timeout(PATIENCE_S):
                while "chip 5: 80E18005" not in (await client.get("/events")).text:
                    await asyncio.sleep(0.02)
                received = b""
                while b"event: gap" not in received:
                    received = received[-20:] + await loop.sock_recv(stalled, 2**20)


async def test_connections_with_no_token_make_room_for_each_other(bus, capsys, monkeypatch):
    monkeypatch.setattr(listener, "_MOST_STRANGERS", 3)
    async with serving(bus, capsys) as (client, _), contextlib.AsyncExitStack() as open:

        async def connect(request):
            reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
            open.callback(writer.close)
            writer.write(request)
            return reader

        async with asyncio.timeout(PATIENCE_S):
            await (viewer := await connect(STREAM_REQUEST)).readuntil(b"event: bus")
            idle = [await connect(b"") for _ in range(10)]
            assert [await each.read() for each in idle[:7]] == [b""] * 7
            assert not idle[-1].at_eof() and (await client.get("/api/status")).status_code == 200
            await bus.send(fault("n1"))
            await viewer.readuntil(b"NPU_FAULT")


async def test_a_node_and_its_incident_show_the_page_that_it_shares(bus, capsys):
    dropped = [fault(node, 0, "SeparateNPU", "40F84E00") for node in ("n1", "n2")]
    await send(bus, *map(inventory, ("n1", "n2", "n3")), *dropped, fault("n3"))
    page = catalog.bus.Page(reason="the same trouble")
    await bus.send(
        catalog.bus.OPERATOR_NEEDED.draft(page, condition="many/chip/fault/40F84E00/page")
    )
    async with serving(bus, capsys) as (client, _):
        for path in ("/node?name=", "/api/explain?node="):
            shown = ["the same trouble" in (await client.get(path + n)).text for n in ("n2", "n3")]
            assert shown == [True, False], path


async def test_before_any_broker_has_answered_a_page_says_so(cluster):
    async with ftbus.connect(cluster.url, timeout=0) as nowhere:
        shown = await Renderer(live.LiveFleet(nowhere)).render(pages.fleet, {})
    assert shown.status == 503 and f"No broker answers at {cluster.url}" in shown.html.decode()


async def test_a_large_fleet_is_shown_by_rack_with_trouble_first(bus, capsys):
    await send(bus, *(racked(f"n{at}", f"r{at // 30}") for at in range(300)), fault("n299"))
    async with ftbus.connect(bus.url, role="controller") as controller:
        await send(controller, *(allocation(f"n{at}", "llama", [0]) for at in range(300)))
    async with serving(bus, capsys) as (client, _):
        fleet = await client.get("/")
        assert re.findall(r"<b>(r\d+)</b>", fleet.text) == [f"r{at}" for at in (9, *range(9))]
        assert (await client.get("/nodes?rack=r9")).text.count('class="node"') == 30
        assert (await client.get("/nodes?part=2")).text.count('class="node"') == 300 - 256
        job = (await client.get("/job?name=llama")).text
        assert re.findall(r'class="seats" data-key="(\w+)"', job)[:3] == ["n299", "n0", "n1"]
        assert "Part 1 of 3" in job and "chip 0: 80E18005 RestartNPU</a>" in job
        etag = (await client.get("/jobs")).headers["etag"]
        assert (await client.get("/jobs", headers={"If-None-Match": etag})).status_code == 304


async def test_odd_events_of_every_kind_break_no_page(bus, capsys):
    await send(bus, inventory("n1"), inventory("n2"))
    chance = random.Random(0)
    async with ftbus.connect(bus.url, role="controller") as controller:
        drafts = [odd_draft(chance, kind, bus.now()) for kind in [*catalog.KINDS.values()] * 2]
        sending = (each.send(draft) for draft in drafts for each in (bus, controller))
        stored = await asyncio.gather(*sending, return_exceptions=True)
    assert sum(isinstance(each, ftbus.Event) for each in stored) > len(catalog.KINDS)
    async with serving(bus, capsys) as (client, _):
        for path in ("/api/explain?node=n1", "/api/explain?job=train", "/api/status", "/api/nodes"):
            assert (await client.get(path)).status_code == 200, path
        for path in pages.PAGES:
            query = {"name": "train" if path == "/job" else "n1", "node": "n1"}
            answer = await client.get(path, params=query)
            assert answer.status_code == 200, path
            assert not re.search("[\x00\x1b\u202e]", answer.text), path


async def test_reads_of_the_log_are_few_at_a_time_and_few_may_wait():
    reads, running, may_end = SharedReads(lambda: 0), [], asyncio.Event()

    async def fetch():
        running.append(None)
        await may_end.wait()
        return len(running)

    for key in [*range(16)] * 2:
        assert await reads.read(key, fetch, lambda last: False, patience_s=0) is None
    with pytest.raises(ftbus.BusError, match="too many reads"):
        await reads.read("another", fetch, lambda last: False, patience_s=0)
    assert len(running) == 2
    may_end.set()
    assert (await reads.read(15, fetch, lambda last: False, None)).unwrap() == 16
    assert (await reads.read(15, fetch, lambda last: True, None)).unwrap() == 17


def test_names_sort_as_people_count():
    assert sorted(["n10", "n2", "n02", "m"], key=racks.natural_order) == ["m", "n02", "n2", "n10"]


@pytest.mark.parametrize(
    ("remedy", "command"),
    [
        ("mend it, then run: ftbus node test n1", "ftbus node test n1"),
        ("run: ftbus node test 'a: ftbus b; reboot'", "ftbus node test 'a: ftbus b; reboot'"),
        ("run: ftbus node test n1; reboot", None),
        ("run: ftbus node test $(reboot)", None),
        ("run: ftbus node test 'n1", None),
        ("run: ftbus node test 'n1\nreboot'", None),
        ("check the card", None),
    ],
)
def test_only_a_command_that_a_shell_takes_literally_is_offered(remedy, command):
    advice, offered = pages.split_command(remedy)
    assert offered == command and advice + (offered or "") == remedy
