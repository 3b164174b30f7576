"""Runs the built-in scheduler on a real bus."""

from collections.abc import Mapping

import ftbus
from ftbus_agents.control.election import acting_scope, run_when_leader
from ftbus_agents.control.loop import ControlLoop
from ftbus_agents.scheduler.builtin.accounting import ONE_QUEUE
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.driver import LEASE, drive


async def run_builtin(
    bus: ftbus.Bus,
    settings: SchedulerSettings,
    queues: Mapping[str, ftbus.catalog.scheduling.Queue] = ONE_QUEUE,
) -> None:
    """Run the built-in scheduler, until cancelled."""

    async def work(loop: ControlLoop) -> None:
        await drive(loop, BuiltinScheduler(settings, queues))

    await run_when_leader(bus, LEASE, work, acting_scope(settings.only, "builtin"))
