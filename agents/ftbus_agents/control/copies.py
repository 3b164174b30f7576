"""Which of a controller's copies leads, when they were not all started alike.

| lease             | held by                                                       |
|-------------------|---------------------------------------------------------------|
| `NAME/act/DIGEST` | one of the acting copies with this mandate; the rest stand by |
| `NAME/act`        | that copy too, unless one with another mandate has it         |
| `NAME`            | the leader: that copy, or with none an observing one          |
"""

import asyncio
import contextlib
import functools
import hashlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import ftbus
from ftbus_agents.control.loop import Term, lead
from ftbus_agents.fleet.selector import Selector

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_PROBE_S = 2.0

Leading = Callable[[], Coroutine[Any, Any, None]]


def mandate(only: Selector, manner: str) -> str:
    """Where a copy acts, and how. The same nodes may be written in another order."""
    return repr((only.labels, sorted(only.hosts), manner))


async def run_copy(
    bus: ftbus.Bus,
    name: str,
    work: Callable[[Term], Awaitable[None]],
    acts_under: str | None,
    ttl: float = 10.0,
) -> None:
    """Run `work` whenever this copy leads, until cancelled. With no mandate, it only observes."""
    leading = functools.partial(lead, bus, name, work, ttl)
    while True:
        try:
            if acts_under is None:
                await _observe(bus, name, leading, ttl)
            else:
                await _act(bus, name, leading, acts_under, ttl)
        except ftbus.LeaseLost as error:
            log.warning("standing down: %s", error)
        await asyncio.sleep(_RETRY_S)


async def _act(bus: ftbus.Bus, name: str, leading: Leading, acts_under: str, ttl: float) -> None:
    digest = hashlib.sha256(acts_under.encode()).hexdigest()[:12]
    log.info("waiting for the turn to act as %s", name)
    async with bus.lease(f"{name}/act/{digest}", ttl=ttl):
        # By then a dead copy's lease has run out, and so has a dead observer's probe.
        patience = asyncio.timeout(max(2 * ttl, 3 * _PROBE_S))
        try:
            async with patience, bus.lease(f"{name}/act", ttl=ttl):
                patience.reschedule(None)
                await leading()
        except TimeoutError:
            if not patience.expired():
                raise
            raise ftbus.InvalidInput(
                f"another {name} is acting with a different --only, --backend or --no-scheduler,"
                " so this one would do nothing. `ftbus status` names it: stop it first"
            ) from None


async def _observe(bus: ftbus.Bus, name: str, leading: Leading, ttl: float) -> None:
    if not await _is_acted_on(bus, name):
        term = asyncio.create_task(leading())
        try:
            while not (term.done() or await _is_acted_on(bus, name)):
                await asyncio.wait([term], timeout=_PROBE_S)
        finally:
            term.cancel()
            await asyncio.wait([term])
            if not term.cancelled():
                term.result()
    log.warning("standing by: another %s has --act", name)
    # An observer withdraws what is under way, so it leaves an acting copy the time to restart.
    free_for = 0.0
    while free_for <= ttl:
        await asyncio.sleep(_PROBE_S)
        free_for = 0.0 if await _is_acted_on(bus, name) else free_for + _PROBE_S


async def _is_acted_on(bus: ftbus.Bus, name: str) -> bool:
    """A lease that is free comes at once. One that is had at once proves that the bus answers."""
    while not await _is_free(bus, f"{name}/act"):
        if await _is_free(bus, f"{name}/observe"):
            return not await _is_free(bus, f"{name}/act")
    return False


async def _is_free(bus: ftbus.Bus, lease: str) -> bool:
    with contextlib.suppress(TimeoutError, ftbus.LeaseLost):
        async with asyncio.timeout(_PROBE_S), bus.lease(lease, ttl=2 * _PROBE_S):
            return True
    return False
