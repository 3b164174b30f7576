import asyncio
from collections.abc import Mapping

import ftbus
from ftbus_agents.control.copies import mandate, run_copy
from ftbus_agents.control.loop import Term
from ftbus_agents.scheduler.builtin.ledger import ONE_QUEUE
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.round import Settings
from ftbus_agents.scheduler.driver import LEASE, drive


async def run_builtin(
    bus: ftbus.Bus,
    settings: Settings,
    queues: Mapping[str, ftbus.catalog.scheduling.Queue] = ONE_QUEUE,
) -> None:
    """Run the built-in scheduler, until cancelled."""

    async def work(term: Term) -> None:
        await drive(term, BuiltinScheduler(settings, queues), asyncio.Event())

    await run_copy(bus, LEASE, work, mandate(settings.only, "builtin"))
