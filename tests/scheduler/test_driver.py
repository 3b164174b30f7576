"""The driver between a real bus with a real agent, and a cluster manager that the test plays."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus_agents.control import election
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import Cluster, Host, ManagedJob
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.driver import run_backend
from tests.scheduler.rig import in_background
from tests.support.cluster import first, history
from tests.support.waiting import until

SEATS = {"n1": (catalog.scheduling.Seat(device=3, rank=0),)}


class PlayedManager:
    """Each kind of call fails the first time."""

    def __init__(self):
        self.host, self.job, self.calls = Host(), ManagedJob("train", "0", seats=SEATS), []

    def call(self, name):
        self.calls.append(name)
        if self.calls.count(name) == 1:
            raise BackendError(f"{name} timed out")

    async def follow(self, bus, changed):
        await asyncio.Event().wait()

    async def look(self):
        return Cluster({"n1": self.host}, [self.job])

    async def hold(self, order):
        self.call("hold")
        self.host = Host(held=order.reason)

    async def release(self, order):
        self.call("release")
        self.host = Host()

    async def move(self, order):
        self.call("move")
        self.job = ManagedJob("train", "1", "waiting")


class Site:
    def __init__(self, cluster, bus, node):
        self.cluster, self.bus, self.node = cluster, bus, node

    @contextlib.asynccontextmanager
    async def scheduling(self, manager, act=True):
        """From the moment when the agent knows of the manager's job."""
        async with (
            self.cluster.connect(role="controller") as bus,
            in_background(run_backend(bus, manager, SchedulerSettings(act=act))),
        ):
            await until(lambda: self.node.bindings.on(3) or manager.job.state != "running")
            yield

    async def inject(self, action):
        injection = catalog.npu.Injection(device=3, code="80E18005", action=action)
        await self.bus.send(catalog.npu.NPU_INJECT.draft(injection, node="n1"))


@pytest.fixture
async def site(cluster):
    cluster.broker()
    async with cluster.agent_here("n1") as node, cluster.connect() as bus:
        await cluster.ready("n1")
        yield Site(cluster, bus, node)


async def test_failed_calls_are_repeated_in_the_order_hold_move_release(site):
    async with site.scheduling(manager := PlayedManager()):
        await site.inject("raise")
        fault = await first(site.bus, "name=NPU_FAULT")
        await first(site.bus, "name=JOB_RESCHEDULED")
        await first(site.bus, "name=CHIPS_FREED")
        await site.inject("clear")
        await until(lambda: manager.host == Host())
    assert (fault.job, fault.attempt, fault.ranks) == ("train", "0", (0,))
    assert manager.calls == ["hold", "hold", "move", "move", "release", "release"]


async def test_a_job_aborted_by_a_fault_that_cleared_unseen_is_moved_once(site):
    async with site.scheduling(manager := PlayedManager()):
        pass
    await site.inject("raise")
    await first(site.bus, "name=NPU_FAULT")
    await site.inject("clear")
    await first(site.bus, "name=NPU_RECOVERED")
    manager.job = replace(manager.job, state="failed")
    async with site.scheduling(manager):
        await first(site.bus, "name=JOB_RESCHEDULED")
    assert len(await history(site.bus, "name=JOB_MOVING")) == 1
    assert manager.calls == ["move", "move"]


async def test_a_hold_waits_for_an_exclusive_foreign_one_to_end(site):
    manager = PlayedManager()
    manager.host = Host(foreign="fan", exclusive=True)
    async with site.scheduling(manager):
        await site.inject("raise")
        await first(site.bus, "name=JOB_RESCHEDULED")
    assert manager.calls == ["move", "move"]


async def test_a_cancelled_job_is_not_announced_as_rescheduled(site):
    class Cancelling(PlayedManager):
        async def look(self):
            return Cluster({"n1": self.host}, [self.job] if self.job else [])

        async def move(self, order):
            self.job = None

    manager = Cancelling()
    manager.job = replace(manager.job, immovable="it is interactive", cancel=True)
    async with site.scheduling(manager):
        await site.inject("raise")
        await first(site.bus, "name=CHIPS_FREED")
    assert manager.job is None
    assert not await history(site.bus, "name=JOB_RESCHEDULED")


async def test_an_acting_scheduler_takes_over_from_an_observing_one(site, monkeypatch):
    monkeypatch.setattr(election, "_PROBE_S", 0.5)  # tests/repair/test_copies.py has the real pace
    async with site.scheduling(manager := PlayedManager(), act=False):
        await site.inject("raise")
        await first(site.bus, "name=MOVE_PLANNED")
        assert not manager.calls
        async with site.scheduling(manager):
            await first(site.bus, "name=JOB_RESCHEDULED")
