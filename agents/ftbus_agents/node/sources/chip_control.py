"""Applies to the chip source what operators and other programs publish about this node.

- A hold for maintenance makes the agent let go of the driver, until the hold ends.
- The inventory that the bus has tells an agent with an empty data folder which chips to expect.
- A release of the node (a *pardon*) starts the chips' counts of repeated faults again, and accepts
  that missing chips are gone. The release of one chip does so for that chip alone.
- A switch's alarm becomes a fault of every chip.
- `ftbus inject` raises or clears a code on a simulated chip.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from ftbus import BusError, Change
from ftbus.client.spool import Spool
from ftbus.codes import parse_code
from ftbus.events.catalog import bus, npu, operators, resets, scheduling
from ftbus.events.event import Event, Role
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.sources.chips import ChipSource

log = logging.getLogger(__name__)

_FRESH_INJECTION_S = 30.0
_PARDON_NOTE = "pardon"
_CHIP_PARDONS_NOTE = "chip-pardons"


@dataclass(eq=False)
class ChipControl:
    """Follows the bus for the chip source. Its only state is a note of the last pardons' ids."""

    chips: ChipSource
    bus: BusView
    spool: Spool
    _holds_changed: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_maintenance())
            await self.bus.serve(npu.NPU_INJECT, self._inject, _FRESH_INJECTION_S)

    def bus_changed(self, changes: list[Change]) -> None:
        health, now = self.chips.health, time.time()
        if self._take_pardon() or any(map(_forgets_node, changes)):
            self.chips.apply(health.forget(now))
        for device in self._take_chip_pardons() | _released_chips(changes):
            self.chips.apply(health.forget(now, only=device))
        # This comes after the pardon. To an empty data folder an old pardon looks new, and it must
        # not accept the loss of a chip that nobody has seen yet.
        if self.chips.awaits_known_chips and (node := self.bus.state()):
            self.chips.learn_known_chips(node.inventory)
        codes = [alarm.code for _, alarm in self.bus.open(npu.SWITCH_FAULT)]
        self.chips.apply(health.set_switch_alarms(codes, now))
        self._holds_changed.set()

    def _take_pardon(self) -> bool:
        """Return whether a new NODE_PARDONED is open. Each counts once, through restarts too."""
        for pardon, _ in self.bus.open(resets.NODE_PARDONED):
            if pardon.id != self.spool.recall(_PARDON_NOTE):
                self.spool.remember(_PARDON_NOTE, pardon.id)
                return True
        return False

    def _take_chip_pardons(self) -> set[int]:
        """Return the chips that have a new FAULT_PARDONED, which likewise counts once."""
        pardons = self.bus.open(operators.FAULT_PARDONED)
        devices = {event.id: each.device for event, each in pardons if each.device is not None}
        taken = (devices and self.spool.recall(_CHIP_PARDONS_NOTE)) or ()
        if new := {device for id, device in devices.items() if id not in taken}:
            self.spool.remember(_CHIP_PARDONS_NOTE, list(devices))
        return new

    def _maintenance_wanted(self) -> bool:
        return any(hold.maintenance for _, hold in self.bus.open(scheduling.NODE_HELD))

    async def _follow_maintenance(self) -> None:
        chips, health = self.chips, self.chips.health
        while True:
            await self._holds_changed.wait()
            self._holds_changed.clear()
            if self._maintenance_wanted() and not health.in_maintenance:
                # The inventory says "maintenance" only once the upgrade can go ahead.
                while not await self._release_driver() and self._maintenance_wanted():
                    await asyncio.sleep(chips.settings.poll_s)
                chips.apply(health.set_maintenance(True, time.time()))
                log.info("in maintenance: the driver is released")
            elif health.in_maintenance and not self._maintenance_wanted():
                chips.expect_boot()
                chips.apply(health.set_maintenance(False, time.time()))
                await chips.monitor.resume()
                log.info("maintenance is over")

    async def _release_driver(self) -> bool:
        try:
            await self.chips.monitor.release()
        except BusError as error:
            log.error("%s", error)
            return False
        return True

    def _inject(self, _: Event, injection: npu.Injection) -> None:
        try:
            code = parse_code(injection.code) or 0
            clear, survives = injection.action == "clear", injection.survives
            self.chips.monitor.inject(injection.device, code, clear=clear, survives=survives)
        except BusError as error:
            log.warning("not injecting %s: %s", injection.code, error)


def _ended_by_operator(change: Change) -> Event | None:
    """Return the event whose condition an operator has just closed."""
    # A condition that vanished while the bus was away may have been lost with the broker's store.
    # A real release in that time leaves its pardon open.
    is_seen = change.ended and change.previous != change.event
    return change.previous if is_seen and change.event.role == Role.OPERATOR else None


def _forgets_node(change: Change) -> bool:
    return _ended_by_operator(change) is not None and change.event.name == bus.NODE_FORGOTTEN.name


def _released_chips(changes: list[Change]) -> set[int]:
    """Return the chips whose isolation an operator has ended, by whatever command."""
    ended = filter(None, map(_ended_by_operator, changes))
    return {each.device for each in map(resets.DEVICE_ISOLATED.read, ended) if each}
