import asyncio
import contextlib

import pytest

import ftbus
from ftbus.broker.server import embedded_server
from tests.support.nats import lone_nats, open_broker  # noqa: F401
from tests.support.waiting import PATIENCE_S


class BrokerHere:
    """A real broker inside the test's loop, which the test can stop and start."""

    def __init__(self, folder):
        self.data = folder / "broker"
        self.url = f"ipc://{folder}/broker.sock"
        self._listen = [self.url, "tcp://127.0.0.1:0"]
        self._stack = contextlib.AsyncExitStack()

    def _server(self, urls, **options):
        return embedded_server(self.data, urls, **options)

    async def start(self, **options):
        self.server = await self._stack.enter_async_context(self._server(self._listen, **options))
        self._listen = self.server.urls
        self.tcp_url = self.server.urls[1]
        self._serving = asyncio.create_task(self.server.run())

    async def stop(self):
        self._serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._serving
        await self._stack.aclose()

    async def restart(self, **options):
        await self.stop()
        await self.start(**options)

    @contextlib.asynccontextmanager
    async def started_elsewhere(self):
        """While it is stopped: a bus on the same log, at an address that no other client knows."""
        async with self._server([url := f"{self.url}2"]) as server:
            serving = asyncio.create_task(server.run())
            async with ftbus.connect(url, timeout=PATIENCE_S) as bus:
                yield bus
            serving.cancel()

    @property
    def state(self):
        return self.server.broker.replica.state

    def connect(self, **options):
        return ftbus.connect(self.url, **{"timeout": PATIENCE_S, **options})


class ClusterBrokerHere(BrokerHere):
    def __init__(self, folder, settings):
        super().__init__(folder)
        self._settings = settings

    def _server(self, urls, **options):
        return open_broker(self.data, urls, self._settings, **options)


@pytest.fixture(params=["embedded", pytest.param("cluster", marks=pytest.mark.nats)])
async def broker(request, cluster):
    if request.param == "embedded":
        broker = BrokerHere(cluster.folder)
    else:
        broker = ClusterBrokerHere(cluster.folder, request.getfixturevalue("lone_nats").new_bus())
    await broker.start()
    yield broker
    await broker.stop()


@pytest.fixture
async def bus(broker):
    async with broker.connect() as bus:
        yield bus
