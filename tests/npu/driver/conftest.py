import asyncio
import contextlib
import subprocess
import time

import pytest

from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.observations import ChipsFound, Reading
from tests.support.fake_dcmi import FakeDcmi
from tests.support.waiting import PATIENCE_S, until


class Watch:
    """A monitor, and all that it has observed."""

    def __init__(self, config, **settings):
        self.seen = []
        self.monitor = ChipMonitor(config, self.seen.append, **settings)

    @property
    def chips(self):
        return self.all(ChipsFound)[-1].chips

    def all(self, kind, since=0, **fields):
        return [
            news
            for news in self.seen[since:]
            if isinstance(news, kind) and all(getattr(news, k) == v for k, v in fields.items())
        ]

    async def next(self, kind, since=None, **fields):
        """The first such observation from now on, or from the index `since`."""
        since = len(self.seen) if since is None else since
        return (await until(lambda: self.all(kind, since, **fields)))[0]

    async def polls(self, count, device=0):
        since = len(self.seen)
        await until(lambda: len(self.all(Reading, since, device=device)) >= count)

    def reset(self, device, within_s=PATIENCE_S, **options):
        return asyncio.create_task(self.monitor.reset(device, time.time() + within_s, **options))

    async def holders(self, device):
        """Who would stand in the way of a reset of its group."""
        return (await self.reset(device, veto=lambda: "only asking")).holders


@pytest.fixture
def fake(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(FakeDcmi(tmp_path / "dcmi", *a, **k))


@pytest.fixture
def dcmi(fake):
    return fake("910B")


@pytest.fixture
async def watch(forked_driver_workers):
    """Opens and runs a monitor, on a DriverConfig or a FakeDcmi."""
    monitors, tasks = [], []

    async def start(config, *, poll_s=0.03, call_timeout_s=PATIENCE_S, resetting=(), **more):
        if isinstance(config, FakeDcmi):
            config = RealChips(config.library)
        watching = Watch(config, poll_s=poll_s, call_timeout_s=call_timeout_s, **more)
        monitors.append(watching.monitor)
        await watching.monitor.open(resetting)
        tasks.append(asyncio.create_task(watching.monitor.run()))
        return watching

    yield start
    for task in tasks:
        task.cancel()
    endings = await asyncio.gather(*tasks, return_exceptions=True)
    for monitor in monitors:
        await monitor.close()
    for ending in endings:
        if not isinstance(ending, asyncio.CancelledError):
            raise ending


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()
