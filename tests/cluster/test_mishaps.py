"""Three NATS servers, two brokers, an agent and a reset controller, each on a host of its own.

Every mishap strikes under load, in the middle of a reset.
"""

import asyncio
import contextlib
import itertools
import signal

import pytest

import ftbus
from tests.support.cluster import FTBUS, history
from tests.support.nats import PASSWORD, Network, ThreeNats
from tests.support.waiting import PATIENCE_S, until

pytestmark = [pytest.mark.nats, pytest.mark.timeout(400)]

RESTART_NPU = 0x80E18005
CONTROLLER = "reset-controller --act --no-scheduler --cool-down 0 --retry 0.2 --start-within 5m"


class Site:
    def __init__(self, cluster, network):
        self.cluster, self.nats = cluster, ThreeNats(cluster, network)
        self.hosts = [network.host(), network.host()]
        self.urls = [f"ipc://{cluster.folder}/{name}.sock" for name in "ab"]
        self.brokers = [
            cluster.spawn(
                *(*host.enter, *FTBUS, "serve", *self.nats.flags, "--data", cluster.folder / name),
                *("--listen", url, "--listen", f"tcp://{host.address}:7420"),
            )
            for name, host, url in zip("ab", self.hosts, self.urls, strict=True)
        ]
        for broker in self.brokers:
            broker.wait_for("listening on")
        cluster.url = cluster.environment["FTBUS_URL"] = ",".join(self.urls)
        node = ("--node", "n1", "--simulate", "910B", "--poll", "0.2")
        places = ("--data", cluster.folder / "n1", "--socket", cluster.socket("n1"))
        self._start_client(network.host(), "agent", "n1", "agent", *node, *places)
        self._start_client(network.host(), "controller", "resets", *CONTROLLER.split())

    def _start_client(self, host, role, name, *command):
        self.cluster.run("keys", "create", name, "--role", role, "--out", self.cluster.folder)
        url = ",".join(f"tcp://{each.address}:7420" for each in self.hosts)
        key = self.cluster.folder / f"{name}.key"
        self.cluster.spawn(*host.enter, *FTBUS, *command, "--url", url, "--credentials", key)

    async def whole_again(self):
        for url in self.urls:
            async with ftbus.connect(url, timeout=2 * PATIENCE_S):
                pass
        return await until(lambda: asyncio.to_thread(self.nats.settled_leader))


@contextlib.contextmanager
def killed(_, process):
    process.kill()
    yield
    process.start()


@contextlib.contextmanager
def stopped(_, process):
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def partitioned(host, _):
    host.cut_off()
    yield
    host.reconnect()


class Traffic:
    """Publishes and reads through one client, which prefers one of the brokers."""

    def __init__(self, bus, events):
        self.bus, self.acked, self.received, self.loading = bus, [], [], True
        self._numbers = itertools.count()
        self._reading = asyncio.create_task(self._read(events))
        self._loaders = asyncio.gather(*(self._load() for _ in range(8)))

    async def _load(self):
        while self.loading:
            payload = {"n": next(self._numbers)}
            self.acked.append(await self.bus.publish("a.b.c", "X", payload=payload, timeout=None))
            await asyncio.sleep(0.02)

    async def _read(self, events):
        async for event in events:
            self.received.append(event)
            await events.ack(event)

    async def flows(self):
        acked, received = len(self.acked) + 50, len(self.received) + 50
        await until(lambda: len(self.acked) > acked and len(self.received) > received, 120)

    async def stop_loading(self):
        self.loading = False
        await self._loaders

    async def stop_reading(self, count):
        await until(lambda: len(self.received) >= count)
        self._reading.cancel()


@pytest.fixture
def site(cluster):
    with Network() as network:
        yield Site(cluster, network)


@pytest.mark.parametrize("victim", ["broker", "stream leader"])
async def test_a_kill_a_stop_and_a_partition_lose_and_repeat_nothing(cluster, site, victim):
    mishaps = (killed, stopped, partitioned)
    await cluster.ready("n1")
    hardware = cluster.hardware("n1")
    hardware.set_boot_time(0.5)
    async with (
        ftbus.connect(site.urls, name="one", timeout=None) as one,
        ftbus.connect(site.urls[::-1], name="two", timeout=None) as two,
        one.subscribe(start="first", durable="one") as durable,
        two.subscribe(start="first") as plain,
        one.watch("name=RESET_REQUESTED") as requests,
    ):
        traffic = [Traffic(one, durable), Traffic(two, plain)]

        def seen(name):
            return sum(event.name == name for event in traffic[1].received)

        for count, mishap in enumerate(mishaps, 1):
            target = await site.whole_again()
            if victim == "broker":
                busy = site.urls.index(one.url)
                target = site.hosts[busy], site.brokers[busy]
            hardware.raise_fault(count, RESTART_NPU)
            await until(lambda count=count: seen("RESET_ORDERED") >= count)
            with mishap(*target):
                for each in traffic:
                    await each.flows()
                await until(lambda count=count: seen("RESET_DONE") >= count)
            await until(lambda: requests.current and not requests.open)

        await site.whole_again()
        for each in traffic:
            await each.stop_loading()
        last = await one.publish("a.b.c", "LAST")
        for each in traffic:
            await each.stop_reading(last.seq)

    views = [each.received for each in traffic]
    for url in site.urls:
        async with ftbus.connect(url, timeout=PATIENCE_S) as bus:
            views.append(await history(bus))
    stored = views[0][: last.seq]
    assert [event.seq for event in stored] == list(range(1, last.seq + 1))
    assert all(view[: last.seq] == stored for view in views)
    for client, each in zip(("one", "two"), traffic, strict=True):
        own = [event for event in stored if (event.client, event.name) == (client, "X")]
        assert own == sorted(each.acked, key=lambda event: event.seq)
        assert [event.payload["n"] for event in own] == list(range(len(own)))
    hardware.refresh()
    assert seen("RESET_DONE") == hardware.chip(0).resets == len(mishaps)
    assert seen("CLIENT_LOST") == 0
    for broker in site.brokers:
        output = broker.log.read_text()
        assert PASSWORD not in output and "Traceback" not in output
        assert "sync_interval" not in output, "our configuration syncs, and lets brokers see so"
