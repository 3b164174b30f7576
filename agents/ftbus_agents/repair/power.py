"""Calls a node's BMC for each power cycle that this copy of the controller has started.

The BMCs are named in a file on the controller's own host (--bmcs). So no password is on the bus,
and no agent can have a power cycle aimed at another node.

A call is made only for a POWER_CYCLE_STARTED that this very process has just stored, under its
lease. A copy that takes over finds that event already there, and waits for the node's new boot id.
So a crash can lose a power cycle, but can never repeat one.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import ftbus
from ftbus import catalog
from ftbus_agents.host.bmc.power import PowerOutcomeUnknown, PowerRefused, power_cycle
from ftbus_agents.host.bmc.settings import BmcSettings

log = logging.getLogger(__name__)

repairs = catalog.repairs


@dataclass(eq=False)
class PowerCycler:
    """Makes each call in a task of its own, so that a dead BMC holds up nothing else."""

    bus: ftbus.Bus
    bmcs: Mapping[str, BmcSettings]  # by node
    start_within_s: float
    # A call that has been started is finished, even if this copy stands down meanwhile.
    _calls: set[asyncio.Task[None]] = field(default_factory=set, init=False)

    def stored(self, event: ftbus.Event) -> None:
        """Take an event that this process has just published."""
        if (started := repairs.POWER_CYCLE_STARTED.read(event)) and event.node in self.bmcs:
            self._calls.add(call := asyncio.create_task(self._cycle(event, started.order)))
            call.add_done_callback(self._calls.discard)

    async def _cycle(self, event: ftbus.Event, order: str) -> None:
        node = event.node or ""
        try:
            # If this process has been frozen meanwhile, the node may be back in service.
            if self.bus.now() > event.stored.timestamp() + self.start_within_s:
                raise PowerRefused("the controller was too late to call it")
            log.warning("%s: %s", node, await asyncio.to_thread(power_cycle, self.bmcs[node]))
        except PowerOutcomeUnknown as error:
            log.warning(
                "%s: no clear answer from its BMC, so its boot id will tell: %s", node, error
            )
        except PowerRefused as error:
            log.error("%s: its BMC did nothing: %s", node, error)
            reason = f"its BMC did nothing: {error}"[: repairs.LONGEST_TEXT]
            result = repairs.RepairResult(order=order, remedy="power-cycle", reason=reason)
            failure = repairs.REPAIR_FAILED.draft(
                result, node=node, condition=f"bmc/{order}", cause=order
            )
            with contextlib.suppress(ftbus.BusError):  # the order's deadline then ends it
                await self.bus.send(failure)
