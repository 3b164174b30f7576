import asyncio
import contextlib

import pytest
from nats import connect

import ftbus
from tests.support.nats import lone_nats, open_broker  # noqa: F401
from tests.support.waiting import PATIENCE_S


class Brokers:
    """Brokers of one bus, inside the test's loop. Each has a name, for its folder and socket."""

    def __init__(self, folder, settings):
        self.folder, self.settings = folder, settings
        self.log_subject = f"ftbus.{settings.stream}.log"

    def url(self, name):
        return f"ipc://{self.folder}/{name}.sock"

    def connect(self, *names, **options):
        return ftbus.connect([*map(self.url, names)], **{"timeout": PATIENCE_S, **options})

    @contextlib.asynccontextmanager
    async def serving(self, name, **options):
        """Gives the server, whose `ended` is its `run`."""
        async with open_broker(
            self.folder / name, [self.url(name)], self.settings, **options
        ) as server:
            server.ended = asyncio.create_task(server.run())
            yield server
            if server.ended.done():
                server.ended.exception()
            server.ended.cancel()

    async def refusal(self, name):
        with pytest.raises(ftbus.BusError) as caught:
            async with self.serving(name):
                pass
        return str(caught.value)

    @contextlib.asynccontextmanager
    async def jetstream(self):
        async with await connect(self.settings.urls[0]) as client:
            yield client.jetstream(timeout=PATIENCE_S)

    def flags(self, name):
        """For `ftbus`, to run one as a process."""
        return (
            *("serve", "--listen", self.url(name), "--data", self.folder / name),
            *self.jetstream_flags,
        )

    @property
    def jetstream_flags(self):
        stream = ("--jetstream-stream", self.settings.stream, "--jetstream-replicas", 1)
        return ("--jetstream", self.settings.urls[0], *stream)


@pytest.fixture
def brokers(cluster, lone_nats):  # noqa: F811
    return Brokers(cluster.folder, lone_nats.new_bus())


@pytest.fixture
def brokers_on(cluster):
    """For a test that needs a NATS server to itself."""
    return lambda nats: Brokers(cluster.folder, nats.new_bus())


@pytest.fixture(autouse=True)
def quick_rechecks(monkeypatch):
    monkeypatch.setattr("ftbus.broker.cluster.server._RECHECK_S", 0.01)
