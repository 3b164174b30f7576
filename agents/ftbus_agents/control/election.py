"""Leader election: which of a controller's copies runs the loop.

Copies may be started with different flags. One with --act must win over one that only observes,
and two that would act differently must not take turns unnoticed. Three leases settle that:

| lease             | held by                                                          |
|-------------------|------------------------------------------------------------------|
| `NAME/act/DIGEST` | one of the acting copies with this scope; the others stand by    |
| `NAME/act`        | that copy too, unless a copy with another scope has it           |
| `NAME`            | the leader: that copy, or an observing one while no copy acts    |

The leader also holds `NAME/only/SELECTOR` if it acts on only some nodes, or `NAME/pages` if it
pages without acting. These decide nothing. They let `ftbus status` show the mode of the copy that
leads, and unlike a condition they end with it.
"""

import asyncio
import contextlib
import functools
import hashlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import ftbus
from ftbus.cli.text import escape_controls
from ftbus.hostlist import compress
from ftbus_agents.control.follower import FleetFollower, follow_fleet
from ftbus_agents.control.loop import ControlLoop
from ftbus_agents.fleet.garbage import collect_frozen
from ftbus_agents.fleet.selector import Selector

log = logging.getLogger(__name__)

ONLY_MARK, PAGES_MARK, CUT = "only/", "pages", "..."

_LONGEST_SCOPE = 200  # a lease's name has at most 255 characters
_RETRY_S = 1.0
_PROBE_S = 2.0
_AFTER_RESTORE_S = 5.0  # an agent reconnects within a second, and then corrects its conditions

Work = Callable[[ControlLoop], Awaitable[None]]
Leading = Callable[[], Coroutine[Any, Any, None]]


def acting_scope(only: Selector, manner: str) -> str:
    """Describe where a copy acts and how, alike however its nodes were written."""
    return repr((only.labels, sorted(only.hosts), manner))


def scope_mark(only: Selector) -> str | None:
    """Name the lease that shows where a copy acts. A very long selector is cut, and ends in CUT."""
    terms = [f"{key}={value}" for key, value in only.labels]
    text = escape_controls(",".join(terms + [compress(sorted(only.hosts))] * bool(only.hosts)))
    if len(text) > _LONGEST_SCOPE:
        text = text[:_LONGEST_SCOPE] + CUT
    return ONLY_MARK + text if text else None


async def run_when_leader(
    bus: ftbus.Bus,
    name: str,
    work: Work,
    scope: str | None,
    ttl: float = 10.0,
    mark: str | None = None,
) -> None:
    """Run `work` whenever this copy leads, until cancelled. With no scope, it only observes."""
    async with follow_fleet(bus) as follower:
        leading = functools.partial(_lead, bus, follower, name, work, ttl, mark)
        while True:
            try:
                if scope is None:
                    await _observe(bus, name, leading, ttl)
                else:
                    await _act(bus, name, leading, scope, ttl)
            except ftbus.LeaseLost as error:
                log.warning("standing down: %s", error)
            await _rest()


async def _lead(
    bus: ftbus.Bus, follower: FleetFollower, name: str, work: Work, ttl: float, mark: str | None
) -> None:
    """Run `work` afresh each time that this process gets the leader's lease."""
    while True:
        log.info("waiting for the lease %s", name)
        marked = bus.lease(f"{name}/{mark}", ttl=ttl) if mark else contextlib.nullcontext()
        try:
            async with bus.lease(name, ttl=ttl) as lease, marked, follower.leading():
                log.info("holding the lease %s", name)
                await _wait_out_restore(bus)
                await work(ControlLoop(bus, lease, follower))
        except* (ftbus.LeaseLost, ftbus.StoreFull, ftbus.OutcomeUnknown) as errors:
            log.warning("standing down: %s", errors.exceptions[0])
        await _rest()


async def _rest() -> None:
    """Pause between two turns at leading, and free what the last one has left."""
    await asyncio.sleep(_RETRY_S)
    collect_frozen()


async def _wait_out_restore(bus: ftbus.Bus) -> None:
    """Give the agents time to correct a restored store.

    It still has the faults that were open at the backup, and other jobs run on those chips now.
    """
    if bus.restored_at and (left_s := bus.restored_at + _AFTER_RESTORE_S - bus.now()) > 0:
        log.info("the store has been restored: waiting %.0f s for the agents' news", left_s)
        await asyncio.sleep(left_s)


async def _act(bus: ftbus.Bus, name: str, leading: Leading, scope: str, ttl: float) -> None:
    """Take both acting leases, and lead. Fails if a copy with another scope is acting."""
    digest = hashlib.sha256(scope.encode()).hexdigest()[:12]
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
    """Lead until an acting copy appears, and return once it has been gone for a while."""
    if not await _is_acted_on(bus, name):
        leader = asyncio.create_task(leading())
        try:
            while not (leader.done() or await _is_acted_on(bus, name)):
                await asyncio.wait([leader], timeout=_PROBE_S)
        finally:
            leader.cancel()
            await asyncio.wait([leader])
            if not leader.cancelled():
                leader.result()
    log.warning("standing by: another %s has --act", name)
    # An observer withdraws what is under way, so it leaves an acting copy the time to restart.
    free_for = 0.0
    while free_for <= ttl:
        await asyncio.sleep(_PROBE_S)
        free_for = 0.0 if await _is_acted_on(bus, name) else free_for + _PROBE_S


async def _is_acted_on(bus: ftbus.Bus, name: str) -> bool:
    """Find out whether a copy with --act is running, by trying to take its lease.

    A free lease is granted at once, but a slow bus looks the same as a taken lease. So a lease
    that nobody keeps is tried as well: getting that one proves that the bus answers.
    """
    while not await _is_free(bus, f"{name}/act"):
        if await _is_free(bus, f"{name}/observe"):
            return not await _is_free(bus, f"{name}/act")
    return False


async def _is_free(bus: ftbus.Bus, lease: str) -> bool:
    with contextlib.suppress(TimeoutError, ftbus.LeaseLost):
        async with asyncio.timeout(_PROBE_S), bus.lease(lease, ttl=2 * _PROBE_S):
            return True
    return False
