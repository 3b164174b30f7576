"""Gives the node agent its one way to the chips.

Typical use:

    monitor = ChipMonitor(SimulatedChips("910B", folder, "node-1"), observe)
    await monitor.open()
    try:
        await monitor.run()  # meanwhile, other tasks may call reset, inject or release
    finally:
        await monitor.close()
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Literal

from ftbus.errors import BusError, InvalidInput
from ftbus_agents.npu.driver.config import DriverConfig, SimulatedChips
from ftbus_agents.npu.driver.environment import ProcessEnvironment
from ftbus_agents.npu.driver.hccs import HccsReader, HccsReadings
from ftbus_agents.npu.driver.interface import DriverError, FatalDriverError
from ftbus_agents.npu.driver.reset import ResetDone, ResetFailed, ResetOutcome, ResetProcedure, Veto
from ftbus_agents.npu.driver.session import DriverSession
from ftbus_agents.npu.driver.simulator import BootKind, SimulatedHardware
from ftbus_agents.npu.driver.supervisor import EXIT_WAIT_S
from ftbus_agents.npu.observations import Observation

_POLLS_BETWEEN_DESCRIPTIONS = 12  # addresses and vNPUs seldom change, and take many calls

# The host's pids of the processes that use each chip, by physical id. An empty set means that the
# driver lists none, and None that it could not be asked: the query failed, or the chip is away.
Holders = Mapping[int, frozenset[int] | None]


class ChipMonitor:
    """Watches a node's chips through a worker process, and resets them.

    `observe` is called on the event loop, in the order in which things happened, and must neither
    block nor raise. Each poll gives a Reading or a Dropped for each chip. ChipsFound, ProbeFailed
    and DriverRestored come at the start and on a change. Devices are physical ids, and deadlines
    are Unix times. `on_holders`, if given, gets the holders of every chip as each poll begins.
    """

    def __init__(
        self,
        config: DriverConfig,
        observe: Callable[[Observation], None],
        *,
        poll_s: float = 5.0,
        call_timeout_s: float = 10.0,
        on_holders: Callable[[Holders], None] | None = None,
    ) -> None:
        self._on_holders = on_holders
        self._poll_s, self._timeout_s = poll_s, call_timeout_s
        self._session = DriverSession(config, observe, poll_s, call_timeout_s)
        self._hccs = HccsReader(config, call_timeout_s)
        self._reset_lock = asyncio.Lock()  # the kernel refuses resets that overlap
        self._hardware: SimulatedHardware | None = None
        if isinstance(config, SimulatedChips):
            self._hardware = SimulatedHardware.create(config)
        # The real driver lists the host's pids, which in another pid namespace are other processes.
        self._can_name_holders = (
            self._hardware is not None or not ProcessEnvironment.read().own_pids
        )
        self._polls = 0

    async def open(self, resetting: Iterable[int] = ()) -> None:
        """Load the driver and report ChipsFound. Health is first read by `run`.

        Raises InvalidInput for a missing or wrong library, for chips that are not supported, and
        if opening them would take them from jobs. A driver that is not ready or lists no chips
        gives ProbeFailed(None), and `run` tries again.
        `resetting` names chips that an earlier agent left in mid-reset: they count as being
        reset until `verify` has been called for them.
        """
        session = self._session
        session.begin_reset(set(resetting))
        errors: list[DriverError | None]
        try:
            async with session.lock:
                await session.prepare()
            errors = [record.error for record in session.table.undescribed()]
        except DriverError as error:
            errors = [error]
        if fatal := next((error for error in errors if isinstance(error, FatalDriverError)), None):
            await self.close()
            raise InvalidInput(fatal.reason)

    async def run(self) -> None:
        """Poll until cancelled. No failure of the driver ends it."""
        while True:
            self._session.poll_now.clear()
            await self._poll()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_s):
                    await self._session.poll_now.wait()

    async def close(self) -> None:
        """End the worker. One that is inside a reset call is left to finish it."""
        await self._session.close("the agent is stopping", EXIT_WAIT_S)
        await self._hccs.stop()

    async def _poll(self) -> None:
        """Read every chip, then look for new chips and check that callbacks still come."""
        session = self._session
        self._polls += 1
        if self._polls % _POLLS_BETWEEN_DESCRIPTIONS == 0:
            for record in session.table.records.values():
                record.stale |= record.device not in session.reporter.resetting
        if self._on_holders:  # first, so that a fault which this poll finds names the right job
            listing = await self._list_holders(self._chips_not_in_reset())
            # A reset may have begun meanwhile. Its chips' silence does not mean a broken query.
            still_up = self._chips_not_in_reset()
            self._on_holders({each: pids for each, pids in listing.items() if each in still_up})
        with suppress(DriverError):  # the session has reported it
            await self._read_chips()
        for step in (session.look_for_new_chips, session.restore_callbacks):
            with suppress(DriverError):
                async with session.lock:
                    await step()

    async def _read_chips(self) -> None:
        session = self._session
        async with session.lock:
            await session.prepare()
        for address in list(session.table.records):
            async with session.lock:  # taken for each chip, so that a reset need not wait for all
                await session.prepare()
                await session.poll(session.table.records.get(address))

    async def release(self) -> None:
        """Let go of libdcmi, as a driver upgrade needs. Nothing is observed until `resume`.

        Waits for a reset in progress. Raises BusError if a worker is stuck in the driver.
        """
        reason = "the driver is released for maintenance"
        async with self._reset_lock, self._session.lock:
            stuck = await self._session.close(reason, self._timeout_s)
            stuck += await self._hccs.stop(self._timeout_s)
        if stuck:
            pids = ", ".join(map(str, stuck))
            raise BusError(f"libdcmi is still loaded by a worker stuck in the driver (pid {pids})")

    async def resume(self) -> None:
        """Load libdcmi again after `release`.

        On return, ChipsFound and each chip's state have been reported. If the driver does not open,
        ProbeFailed(None) has been reported instead, and `run` goes on trying.
        """
        async with self._session.lock:
            self._session.reopen()
        await self._poll()

    async def holders(self, devices: Iterable[int], timeout_s: float) -> Holders:
        """Ask the driver now which processes use these chips. This never raises.

        The query waits its turn behind the call in progress, which may hang or be a reset. After
        `timeout_s`, every chip is given as None.
        """
        asked = list(devices)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                # Cancelling a call would end its worker, so a late query is left to finish.
                return await asyncio.shield(self._list_holders(asked))
        return dict.fromkeys(asked)

    async def active_codes(self) -> Mapping[int, frozenset[int]]:
        """Return the codes that each chip had at its last poll. A chip that is away is left out."""
        return self._session.active_codes()

    async def hccs_ports(self, devices: Iterable[int]) -> HccsReadings:
        """Read these chips' HCCS ports. This neither raises, nor delays a poll or a reset.

        A chip that is away is left out, and so are all while a reset or a release is under way.
        """
        asked = sorted(self._session.active_codes().keys() & set(devices))
        if self._reset_lock.locked() or self._session.reporter.resetting or not asked:
            return {}
        return await self._hccs.read(asked)

    def _chips_not_in_reset(self) -> list[int]:
        reporter = self._session.reporter
        return [device for device in reporter.chips if device not in reporter.resetting]

    async def _list_holders(self, devices: list[int]) -> Holders:
        listed = {}
        if self._can_name_holders:
            with suppress(DriverError):
                async with self._session.lock:
                    ours = self._hccs.supervisor.pids()
                    listed = await self._session.list_holders(devices)
                    ours |= self._hccs.supervisor.pids()
                    listed = {device: pids - ours for device, pids in listed.items()}
        return {device: listed.get(device) for device in devices}

    def inject(
        self,
        device: int,
        code: int,
        *,
        clear: bool = False,
        survives: Literal["reset"] | BootKind | None = None,
    ) -> None:
        """Raise or clear a code. Raises InvalidInput for real chips, or a bad device or code."""
        if not self._hardware:
            raise InvalidInput("faults can be injected only into simulated chips; these are real")
        if clear:
            self._hardware.clear_fault(device, code)
        else:
            boots = None if survives == "reset" else survives
            self._hardware.raise_fault(device, code, survives_reset=bool(survives), survives=boots)
        if self._hardware.state.model == "310":  # a 310 has no callbacks, so only a poll finds it
            self._session.poll_now.set()

    async def reset(self, device: int, deadline: float, veto: Veto | None = None) -> ResetOutcome:
        """Reset the device's whole group, and wait until it is up or the deadline passes.

        Resets run one at a time. `veto` is asked just before the call, after a fresh poll of the
        group, and may return a reason to refuse. Each chip's Reading after the boot is observed
        before ResetDone is returned.
        """
        reset = ResetProcedure(self._session, deadline)
        if refusal := reset.refusal_if_late():
            return refusal
        try:
            async with asyncio.timeout(deadline - time.time()), self._reset_lock:
                try:
                    await self._hccs.stop()  # its worker would count as using the chips
                    return await reset.perform(device, veto)
                finally:
                    reset.finish()
        except TimeoutError:
            return reset.timeout_outcome()

    async def verify(self, devices: Iterable[int], deadline: float) -> ResetDone | ResetFailed:
        """Finish a reset that an earlier agent began: wait for the chips, and read them again."""
        reset = ResetProcedure(self._session, deadline)
        reset.begin(devices)
        try:
            async with asyncio.timeout(deadline - time.time()):
                return await reset.verify()
        except TimeoutError:
            return ResetFailed(reset.timeout_outcome().reason)
        finally:
            reset.finish()
