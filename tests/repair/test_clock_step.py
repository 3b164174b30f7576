"""The broker's clock steps forward by most of an hour. Clients learn of it at their next ping."""

import contextlib
import time

import pytest

from ftbus.broker.server import embedded_server
from ftbus_agents.control.election import run_when_leader
from ftbus_agents.control.reconcile import Decision
from ftbus_agents.repair.commands import run_controller
from ftbus_agents.repair.settings import ResetSettings
from tests.repair.world import RESTART
from tests.scheduler.rig import in_background
from tests.support.cluster import first, history
from tests.support.waiting import until

HOUR = 3600
STEP_S = HOUR - 100  # within the longest lease, so that losing the lease wakes nobody


@contextlib.asynccontextmanager
async def broker(cluster, timeout_s):
    """Gives the function that steps its clock."""
    async with (
        embedded_server(cluster.folder / "broker", [cluster.url], timeout_s=timeout_s) as server,
        in_background(server.run()),
    ):
        yield lambda: setattr(server, "_wall_clock", lambda: time.time() + STEP_S)


async def test_a_fault_that_comes_with_the_step_is_reset_by_its_first_order(cluster):
    settings = ResetSettings(act=True, scheduler=False)
    async with (
        broker(cluster, timeout_s=600) as step,  # so nobody pings during the test
        cluster.agent_here("n1"),
        cluster.connect(role="controller") as bus,
    ):
        await cluster.ready("n1")
        cluster.hardware("n1").set_boot_time(0.1)
        async with in_background(run_controller(bus, settings, lease_ttl_s=HOUR)):
            step()
            cluster.hardware("n1").raise_fault(3, RESTART)
            order = await first(bus, "name=RESET_ORDERED")
            assert order.payload["start_by"] == pytest.approx(order.stored.timestamp() + 30, abs=20)
            await first(bus, "name=RESET_DONE")
        assert not await history(bus, "name=RESET_REFUSED")


async def test_a_controller_that_waits_for_a_time_wakes_when_the_step_passes_it(cluster):
    passes = []

    class Waiting:
        def hear(self, event):
            raise AssertionError("nothing but the clock is to wake it")

        def decide(self, fleet, now):
            passes.append(now)
            return Decision(wake_at=now + HOUR / 2)

    async with broker(cluster, timeout_s=2) as step, cluster.connect(role="controller") as bus:
        leading = run_when_leader(bus, "waiting", lambda loop: loop.run(Waiting()), "", HOUR)
        async with in_background(leading):
            await until(lambda: passes)
            step()
            await until(lambda: passes[-1] > passes[0] + HOUR / 2)
