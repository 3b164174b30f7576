"""Makes a simulated node go through a reboot: its processes die, and its agent is silent a while.

The machine's state is in the simulator's folder (npu/driver/simulator.py), so a reboot order,
`ftbus inject` and a test's stand-in for a BMC all reboot it in the same way.
"""

import asyncio
import logging
import os
import signal
import time
from dataclasses import dataclass

from ftbus import BusError, Event
from ftbus.events.catalog import npu
from ftbus.workload import processes
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.busview import BusView
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.simulator import SimulatedHardware

log = logging.getLogger(__name__)

_POLL_S = 0.25
_FRESH_INJECTION_S = 30.0


class MachineDown(Exception):
    """The simulated machine has gone down, and its agent with it."""


@dataclass(eq=False)
class SimulatedMachine:
    """Ends one run of a simulated node's agent at the next boot. It remembers the present one."""

    chips: SimulatedChips
    bus: BusView
    bindings: Bindings

    def __post_init__(self) -> None:
        self._hardware = SimulatedHardware.create(self.chips)
        self._boots = self._hardware.machine().boots

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.bus.serve(npu.MACHINE_INJECT, self._inject, _FRESH_INJECTION_S))
            while self._hardware.machine().boots == self._boots:
                await asyncio.sleep(_POLL_S)
            self._kill_processes()
            raise MachineDown

    def _kill_processes(self) -> None:
        """Kill what runs on this simulated node: its ranks, and whatever has its chips open."""
        spared = {each.pid for each in processes.lineage(os.getpid())}
        doomed = (
            {each.pid for each in self.bindings if each.pid} | self._hardware.openers()
        ) - spared
        for pid in doomed.union(*map(processes.descendants, doomed)):
            processes.send(pid, signal.SIGKILL)

    def _inject(self, _: Event, injection: npu.MachineInjection) -> None:
        try:
            if injection.next_reboot:
                self._hardware.set_next_reboot(injection.next_reboot)
            if injection.swap is not None:
                self._hardware.swap(injection.swap)
            if injection.reboot:
                self._hardware.reboot()
        except BusError as error:
            log.warning("not injecting: %s", error)

    async def wait_until_up(self) -> None:
        log.warning("the simulated machine is down")
        while (up_at := self._hardware.machine().up_at) is None or time.time() < up_at:
            await asyncio.sleep(_POLL_S)
        log.warning("the simulated machine has booted")
