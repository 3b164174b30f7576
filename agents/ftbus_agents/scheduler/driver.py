"""Runs the core under the scheduler's lease: the bus on one side, a back end on the other."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Protocol

import ftbus
from ftbus import catalog
from ftbus_agents.control.copies import mandate, run_copy
from ftbus_agents.control.loop import Term
from ftbus_agents.fleet.reading import over_gaps
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.backend import Backend
from ftbus_agents.scheduler.core import evidence
from ftbus_agents.scheduler.core.round import Decision, Settings
from ftbus_agents.scheduler.manager import Manager

log = logging.getLogger(__name__)

LEASE = "scheduler"
_ECHO_S = 30.0
_REFUSED_S = 1.0
_LOGGED = (
    catalog.scheduling.NODE_HELD,
    catalog.scheduling.NODE_RELEASED,
    catalog.scheduling.HOLD_PLANNED,
    catalog.scheduling.MOVE_PLANNED,
    catalog.scheduling.JOB_EVACUATE,
    catalog.scheduling.JOB_RESCHEDULED,
    catalog.bus.OPERATOR_NEEDED,
)


class Decider(Protocol):
    def hear(self, event: ftbus.Event) -> None: ...

    def decide(self, fleet: Fleet, now: float) -> Decision: ...


async def run_backend(bus: ftbus.Bus, backend: Backend, settings: Settings) -> None:
    """Schedule through an external cluster manager, until cancelled."""

    async def work(term: Term) -> None:
        wake = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            manager = Manager(backend, settings, tasks, wake.set)
            tasks.create_task(manager.run(bus))
            await drive(term, manager, wake)

    acts_under = mandate(settings.only, type(backend).__name__) if settings.act else None
    await run_copy(bus, LEASE, work, acts_under)


async def drive(term: Term, decider: Decider, wake: asyncio.Event) -> None:
    """Decide whenever the bus changes, `wake` is set or a deadline comes."""
    since = datetime.fromtimestamp(term.bus.now() - evidence.MEMORY_S, UTC)
    last = 0

    def hear(event: ftbus.Event) -> None:
        nonlocal last
        last = event.seq
        decider.hear(event)
        wake.set()

    async def listen() -> None:
        async with term.bus.subscribe(evidence.FILTER, start=last + 1 if last else since) as events:
            async for event in over_gaps(events):
                hear(event)

    async with term.bus.subscribe(evidence.FILTER, start=since, follow=False) as past:
        async for event in over_gaps(past):
            hear(event)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(listen())
        await _Loop(term, decider, wake).run(tasks)


class _Loop:
    def __init__(self, term: Term, decider: Decider, wake: asyncio.Event) -> None:
        self._term = term
        self._decider = decider
        self._wake = wake
        self._seen = 0  # the newest event that the fleet shows

    async def _follow(self) -> None:
        while True:
            for change in await self._term.changes():
                self._seen = max(self._seen, change.event.seq)
                self._decider.hear(change.event)
            self._wake.set()

    async def run(self, following: asyncio.TaskGroup) -> None:
        for change in await self._term.changes():
            self._decider.hear(change.event)
        following.create_task(self._follow())
        while True:
            if not self._term.bus.connected:
                await asyncio.sleep(_REFUSED_S)
                continue
            self._wake.clear()
            decision = self._decider.decide(self._term.fleet, self._term.bus.now())
            if not decision.drafts:
                await self._wait(decision.wake_at)
            elif not await self._publish(decision.drafts):
                await self._wait(self._term.bus.now() + _REFUSED_S)

    async def _publish(self, drafts: Sequence[ftbus.Draft]) -> bool:
        """Returns once the fleet shows what was stored, so that nothing is decided twice."""
        stored = [event for event in await self._term.publish(drafts) if event and event.key]
        for event in stored:
            if any(kind.matches(event) for kind in _LOGGED):
                reason = event.payload.get("reason") or event.condition
                log.info("%s %s: %s", event.name, event.job or event.node, reason)
        limit = self._term.bus.now() + _ECHO_S
        while stored and self._seen < stored[-1].seq:
            if self._term.bus.now() >= limit:
                raise ftbus.OutcomeUnknown("the bus has not shown what this scheduler published")
            self._wake.clear()
            await self._wait(limit)
        return bool(stored)

    async def _wait(self, until: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if until is None else until - self._term.bus.now()):
                await self._wake.wait()
