"""The node daemon's view of its chips.

monitor = ChipMonitor(SimulatedChips("910B", folder, "node-1"), observe)
await monitor.open()
try:
    await monitor.run()    # meanwhile, from other tasks: reset, inject, release...
finally:
    await monitor.close()
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ftbus.errors import BusError, InvalidInput
from ftbus_agents.npu.driver.interface import DriverError, Unusable
from ftbus_agents.npu.driver.outcomes import ResetDone, ResetFailed, ResetOutcome
from ftbus_agents.npu.driver.reset import Reset, Veto
from ftbus_agents.npu.driver.session import Session
from ftbus_agents.npu.driver.silicon import Silicon
from ftbus_agents.npu.driver.sources import SimulatedChips, Source
from ftbus_agents.npu.driver.workers import TIME_TO_DIE_S
from ftbus_agents.npu.observations import Observation

_POLLS_BETWEEN_DESCRIPTIONS = 12  # addresses and vNPUs seldom change, and take many calls


class ChipMonitor:
    """Watches a node's chips through a worker process, and resets them.

    `observe` is called on the event loop, in true order, and must neither block nor raise. Each
    poll gives a Reading or a Dropped for each chip. ChipsFound, ProbeFailed and DriverRestored
    come at the start and on a change. Devices are physical ids, and deadlines are Unix times.
    """

    def __init__(
        self,
        source: Source,
        observe: Callable[[Observation], None],
        *,
        poll_s: float = 5.0,
        call_timeout_s: float = 10.0,
    ) -> None:
        self._poll_s, self._timeout_s = poll_s, call_timeout_s
        self._session = Session(source, observe, poll_s, call_timeout_s)
        self._one_reset = asyncio.Lock()  # the kernel refuses resets that overlap
        self._silicon: Silicon | None = None
        if isinstance(source, SimulatedChips):
            self._silicon = Silicon.create(source.folder, source.model, source.node, source.boot_s)
        self._polls = 0

    async def open(self, resetting: Iterable[int] = ()) -> None:
        """Load the driver and report ChipsFound. Health is first read by `run`.

        Raises InvalidInput for a missing or wrong library, or chips that are not supported. A
        driver that is not ready or lists no chips gives ProbeFailed(None), and `run` tries again.
        `resetting` names chips that an earlier agent left in mid-reset: they count as being
        reset until `verify` has been called for them.
        """
        session = self._session
        session.begin_reset(set(resetting))
        errors: list[DriverError | None]
        try:
            async with session.turn:
                await session.prepare()
            errors = [seat.error for seat in session.roster.nameless()]
        except DriverError as error:
            errors = [error]
        if fatal := next((error for error in errors if isinstance(error, Unusable)), None):
            await self.close()
            raise InvalidInput(fatal.reason)

    async def run(self) -> None:
        """Poll until cancelled. No failure of the driver ends it."""
        while True:
            self._session.wake.clear()
            await self._poll()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_s):
                    await self._session.wake.wait()

    async def close(self) -> None:
        """End the worker. One that is inside a reset call is left to finish it."""
        await self._session.close("the agent is stopping", TIME_TO_DIE_S)

    async def _poll(self) -> None:
        session = self._session
        self._polls += 1
        if self._polls % _POLLS_BETWEEN_DESCRIPTIONS == 0:
            for seat in session.roster.seats.values():
                seat.stale |= seat.device not in session.report.resetting
        with suppress(DriverError):  # the session has reported it
            await self._read_chips()
        for chore in (session.look_for_new_chips, session.mend_callbacks):
            with suppress(DriverError):
                async with session.turn:
                    await chore()

    async def _read_chips(self) -> None:
        session = self._session
        async with session.turn:
            await session.prepare()
        for slot in list(session.roster.seats):
            async with session.turn:  # taken anew for each chip, so that a reset need not wait
                await session.prepare()
                await session.poll(session.roster.seats.get(slot))

    async def release(self) -> None:
        """Let go of libdcmi, as a driver upgrade needs. Nothing is observed until `resume`.

        Waits for a reset in progress. Raises BusError if a worker is stuck in the driver.
        """
        async with self._one_reset, self._session.turn:
            stuck = await self._session.close(
                "the driver is released for maintenance", self._timeout_s
            )
        if stuck:
            pids = ", ".join(map(str, stuck))
            raise BusError(f"libdcmi is still loaded by a worker stuck in the driver (pid {pids})")

    async def resume(self) -> None:
        """Load libdcmi again. On return, ChipsFound and each chip's state have been reported, or
        else ProbeFailed(None), and `run` goes on trying."""
        async with self._session.turn:
            self._session.reopen()
        await self._poll()

    def note_holder(self, pid: int, devices: Iterable[int]) -> None:
        """Tell simulated chips that a process uses them, until it ends. Real ones know."""
        if self._silicon:
            self._silicon.note_holder(pid, devices)

    def inject(self, device: int, code: int, *, clear: bool = False) -> None:
        """Raise or clear a code. Raises InvalidInput for real chips, or a bad device or code."""
        if not self._silicon:
            raise InvalidInput("faults can be injected only into simulated chips; these are real")
        if clear:
            self._silicon.clear_fault(device, code)
        else:
            self._silicon.raise_fault(device, code)
        if self._silicon.model == "310":  # it has no callbacks
            self._session.wake.set()

    async def reset(self, device: int, deadline: float, veto: Veto | None = None) -> ResetOutcome:
        """Reset the device's whole group, and wait until it is up. Returns by the deadline.

        Resets take turns. `veto` is asked last thing before the call, after a fresh poll of
        the group, and may return a reason to refuse. Each chip's Reading after the boot is
        observed before ResetDone is returned.
        """
        reset = Reset(self._session, deadline)
        if refusal := reset.overdue_refusal():
            return refusal
        try:
            async with asyncio.timeout(deadline - time.time()), self._one_reset:
                try:
                    return await reset.perform(device, veto)
                finally:
                    reset.finish()
        except TimeoutError:
            return reset.overdue()

    async def verify(self, devices: Iterable[int], deadline: float) -> ResetDone | ResetFailed:
        """The second half of `reset` alone: wait for these chips to be up, and read them again."""
        reset = Reset(self._session, deadline)
        reset.cover(devices)
        try:
            async with asyncio.timeout(deadline - time.time()):
                return await reset.verify()
        except TimeoutError:
            return ResetFailed(reset.overdue().reason)
        finally:
            reset.finish()
