"""Reads the chips' HCCS ports in a worker of its own, which lives only for that reading.

A worker makes one call at a time, and one that hangs is killed together with its fault callbacks.
So these queries, which can wait, never share a worker with the chips' health, which cannot.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress

from ftbus_agents.npu.driver.config import DriverConfig
from ftbus_agents.npu.driver.interface import NOT_LISTED, Driver, DriverError, HccsPort
from ftbus_agents.npu.driver.messages import call_of
from ftbus_agents.npu.driver.supervisor import EXIT_WAIT_S, WorkerLost, WorkerSupervisor

HccsReadings = Mapping[int, list[HccsPort] | DriverError]  # by physical id


class HccsReader:
    """Makes one reading at a time. Its state is the workers, and the chips that have cost one."""

    def __init__(self, config: DriverConfig, call_timeout_s: float) -> None:
        self.supervisor = WorkerSupervisor(config, lambda event: None, lambda: None)
        self._timeout_s = call_timeout_s
        self._lock = asyncio.Lock()
        self._stops = 0
        self._lost_on: set[int] = set()

    async def read(self, devices: Collection[int]) -> HccsReadings:
        """Return each chip's ports, or why they cannot be read. After `stop`, return nothing."""
        stops = self._stops
        async with self._lock:
            await self.supervisor.wait_for_exits()
            try:
                readings = await self._read(devices) if stops == self._stops else {}
            except DriverError as error:
                readings = dict.fromkeys(devices, error)
        return readings if stops == self._stops else {}

    async def _read(self, devices: Collection[int]) -> HccsReadings:
        if stuck := self.supervisor.stuck():
            raise DriverError("hccs_ports", f"an earlier query is stuck (pid {stuck[0].pid})")
        worker = await self.supervisor.start(self._timeout_s)
        readings: dict[int, list[HccsPort] | DriverError] = {}
        try:
            addresses = {}
            for chip in worker.addresses:
                with suppress(DriverError):
                    call = call_of(Driver.physical_id, chip)
                    addresses[await worker.call(chip, self._timeout_s, call)] = chip
            # A chip that has cost a worker is asked last, so that it cannot hide the others.
            for device in sorted(devices, key=self._lost_on.__contains__):
                if (address := addresses.get(device)) is None:
                    readings[device] = DriverError("hccs_ports", NOT_LISTED)
                    continue
                try:
                    query = call_of(Driver.hccs_ports, address)
                    readings[device] = await worker.call(address, self._timeout_s, query)
                except DriverError as error:
                    readings[device] = error
                    if isinstance(error, WorkerLost):
                        self._lost_on.add(device)
                        break
        finally:
            worker.end()
        await self.supervisor.wait_for_exits()
        return readings

    async def stop(self, timeout_s: float = EXIT_WAIT_S) -> list[int]:
        """End a reading in progress. Return the pids of the workers that outlast the time-out."""
        self._stops += 1
        return await self.supervisor.end_all(timeout_s)
