"""Runs a scheduler in the controller loop, and feeds it the events that are not conditions."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime

import ftbus
from ftbus import catalog
from ftbus_agents.control.election import acting_scope, run_when_leader, scope_mark
from ftbus_agents.control.loop import ControlLoop
from ftbus_agents.control.reconcile import Controller, Decision
from ftbus_agents.fleet.names import SCHEDULER_LEASE
from ftbus_agents.fleet.reading import over_gaps
from ftbus_agents.scheduler.backend import Backend
from ftbus_agents.scheduler.builtin.accounting import ONE_QUEUE
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core import history
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.runner import BackendRunner

_LOGGED = (
    catalog.scheduling.NODE_HELD,
    catalog.scheduling.NODE_RELEASED,
    catalog.scheduling.HOLD_PLANNED,
    catalog.scheduling.MOVE_PLANNED,
    catalog.scheduling.JOB_EVACUATE,
    catalog.scheduling.JOB_RESCHEDULED,
    catalog.scheduling.SCHEDULER_WARNING,
    catalog.outages.OUTAGE_DETECTED,
    catalog.outages.OUTAGE_ENDED,
    catalog.bus.OPERATOR_NEEDED,
)


async def run_backend(bus: ftbus.Bus, backend: Backend, settings: SchedulerSettings) -> None:
    """Schedule through an external cluster manager, until cancelled."""

    async def work(loop: ControlLoop) -> None:
        async with asyncio.TaskGroup() as tasks:
            runner = BackendRunner(backend, _in_log(bus, settings), tasks, loop)
            tasks.create_task(runner.run(bus))
            await drive(loop, runner, runner.carry_out)

    scope = acting_scope(settings.only, type(backend).__name__) if settings.act else None
    mark = scope_mark(settings.only) if settings.act else None
    await run_when_leader(bus, SCHEDULER_LEASE, work, scope, mark=mark)


async def run_builtin(
    bus: ftbus.Bus,
    settings: SchedulerSettings,
    queues: Mapping[str, catalog.scheduling.Queue] = ONE_QUEUE,
) -> None:
    """Run the built-in scheduler, until cancelled."""

    async def work(loop: ControlLoop) -> None:
        await drive(loop, BuiltinScheduler(_in_log(bus, settings), queues))

    scope = acting_scope(settings.only, "builtin")
    await run_when_leader(bus, SCHEDULER_LEASE, work, scope, mark=scope_mark(settings.only))


def _in_log(bus: ftbus.Bus, settings: SchedulerSettings) -> SchedulerSettings:
    """Add the log to the settings. The loop stands down if it changes, so once is enough."""
    return replace(settings, log_id=bus.log_id, restored_at=bus.restored_at)


async def drive(
    loop: ControlLoop,
    scheduler: Controller,
    on_decided: Callable[[Decision, float], None] = lambda *_: None,
) -> None:
    """Tell the scheduler the recent history of jobs, and then run it while that history goes on."""
    start: datetime | int = datetime.fromtimestamp(loop.bus.now() - history.MEMORY_S, UTC)

    async def listen(*, follow: bool) -> None:
        nonlocal start
        async with loop.bus.subscribe(history.FILTER, start=start, follow=follow) as events:
            async for event in over_gaps(events):
                start = event.seq + 1
                if follow and event.job is not None:
                    loop.tell(event)
                elif not follow:
                    scheduler.hear(event)

    await listen(follow=False)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(listen(follow=True))
        await loop.run(scheduler, _is_logged, on_decided=on_decided)


def _is_logged(event: ftbus.Event) -> bool:
    return any(kind.matches(event) for kind in _LOGGED)
