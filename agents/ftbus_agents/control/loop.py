"""The loop of a controller: hold the lease, follow the open conditions, publish decisions."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

import ftbus
from ftbus_agents.fleet.state import Fleet

log = logging.getLogger(__name__)

_RETRY_S = 1.0


class Term:
    """One stretch of holding the lease. Nothing may be carried from one term into the next."""

    def __init__(self, bus: ftbus.Bus, lease: ftbus.Lease, watch: ftbus.Watch) -> None:
        self.bus = bus
        self.fleet = Fleet()
        self._lease = lease
        self._watch = watch

    async def changes(self, until: float | None = None) -> list[ftbus.Change]:
        """Wait for changes, or until that time on the bus, and bring `fleet` up to date.

        The first call gives all that is open. It never returns while the view may be stale.
        """
        changes: list[ftbus.Change] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if until is None else until - self.bus.now()):
                changes += await self._watch.changes()
        while not self._watch.current:
            changes += await self._watch.changes()
        for change in changes:
            self.fleet.apply(change.event, ended=change.ended)
        return changes

    async def publish(self, drafts: Sequence[ftbus.Draft]) -> list[ftbus.Event | None]:
        """Publish in order, under the lease. None stands for one that was not stored.

        Each draft stands alone, so one that needs another belongs in the next round. What was
        stored comes back through `changes`, as does whatever a draft conflicted with.
        """
        sending = (self.bus.send(draft, lease=self._lease, timeout=None) for draft in drafts)
        results = await asyncio.gather(*sending, return_exceptions=True)
        for draft, result in zip(drafts, results, strict=True):
            if isinstance(result, ftbus.InvalidInput | ftbus.NotPermitted):
                log.error("cannot publish %s: %s", draft.name, result)
            elif isinstance(result, BaseException) and not isinstance(result, ftbus.Conflict):
                raise result
        return [each if isinstance(each, ftbus.Event) else None for each in results]


async def lead(
    bus: ftbus.Bus, lease_name: str, work: Callable[[Term], Awaitable[None]], ttl: float = 10.0
) -> None:
    """Run `work` whenever this process holds the lease, afresh each time, until cancelled."""
    while True:
        log.info("waiting for the lease %s", lease_name)
        try:
            async with bus.lease(lease_name, ttl=ttl) as lease, bus.watch() as watch:
                log.info("holding the lease %s", lease_name)
                await work(Term(bus, lease, watch))
        except* (ftbus.LeaseLost, ftbus.StoreFull, ftbus.OutcomeUnknown) as errors:
            log.warning("standing down: %s", errors.exceptions[0])
        await asyncio.sleep(_RETRY_S)
