"""Keeps a controller's view of the fleet for as long as its process runs.

The view outlasts a lease. So neither a standby that takes over, nor a leader that has lost its
lease on a busy host, has to read the whole fleet before it can act.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import ftbus
from ftbus_agents.fleet.state import Fleet

T = TypeVar("T")
Changes = Mapping[ftbus.ConditionKey, tuple[ftbus.PackedEvent, bool]]


class FleetFollower:
    """A watch of every condition, the `Fleet` that it feeds, and the one thread that may use that.

    A pass in a storm takes seconds, and must see one state from start to end. In a thread of its
    own it can, while the event loop goes on renewing leases and answering the broker.
    """

    def __init__(
        self, bus: ftbus.Bus, watch: ftbus.PackedWatch, worker: ThreadPoolExecutor
    ) -> None:
        self.watch = watch
        self.fleet = Fleet()
        self._bus = bus
        self._worker = worker
        self._standby = asyncio.create_task(self._stand_by())

    async def compute(self, work: Callable[[], T]) -> T:
        """Run `work` in the fleet's thread. It is finished even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._worker.submit(work)))

    async def apply(self, changes: Changes) -> None:
        if changes:
            await self.compute(lambda: self.fleet.apply_all(changes))

    @contextlib.asynccontextmanager
    async def leading(self) -> AsyncIterator[None]:
        """Leave the watch to the caller, who has just got the lease."""
        self._standby.cancel()
        try:
            # The broker has sent the last leader's events before it answers any later request.
            async with self._bus.watch("job=-"):
                pass
            yield
        finally:
            self._standby = asyncio.create_task(self._stand_by())

    async def _stand_by(self) -> None:
        with contextlib.suppress(ftbus.BusError):  # whoever leads next gets the same error
            while True:
                await self.apply(await self.watch.changes())


@contextlib.asynccontextmanager
async def follow_fleet(bus: ftbus.Bus) -> AsyncIterator[FleetFollower]:
    async with bus.watch_packed() as watch:
        worker = ThreadPoolExecutor(1, "fleet")
        follower = FleetFollower(bus, watch, worker)
        try:
            yield follower
        finally:
            follower._standby.cancel()
            worker.shutdown(wait=False, cancel_futures=True)
