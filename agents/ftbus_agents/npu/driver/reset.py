"""The node's reset procedure: check, call once, wait for the boot, read again."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ftbus.backoff import Backoff
from ftbus_agents.npu.driver.abi import Code
from ftbus_agents.npu.driver.interface import BOOTED, DriverError
from ftbus_agents.npu.driver.outcomes import (
    Holder,
    ResetDone,
    ResetFailed,
    ResetOutcome,
    ResetRefused,
)
from ftbus_agents.npu.driver.session import Session
from ftbus_agents.npu.driver.workers import WorkerLost
from ftbus_agents.npu.observations import Dropped, Reading

Veto = Callable[[], str | None]

_IN_BAND_PATIENCE_S = 150  # as long as Huawei's device plugin waits for a ring to boot
# The driver said no. Going round it through the BMC could kill a job, or an upgrade.
_DECLINED = (
    Code.OPER_NOT_PERMITTED,
    Code.NOT_SUPPORT_IN_CONTAINER,  # also "device busy"
    Code.TIME_OUT,  # how EBUSY may surface
    Code.IS_UPGRADING,
    Code.RESOURCE_OCCUPIED,
)


async def _find_holders(session: Session, devices: Iterable[int]) -> tuple[Holder, ...]:
    """The caller holds the session's turn."""
    holders = []
    await session.workers.settle()  # one of ours that is on its way out is no holder
    for device in devices:
        try:
            pids = await session.holding_pids(device)
            holders += [Holder(device, pid, _command_of(pid)) for pid in pids]
        except DriverError as error:
            holders.append(Holder(device, None, str(error)))
    return tuple(holders)


def _command_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return "an unknown command"


class Reset:
    """One run of the procedure. It can be cancelled at any step; `finish` must follow."""

    def __init__(self, session: Session, deadline: float) -> None:
        self._session, self._deadline = session, deadline
        self._group: tuple[int, ...] = ()
        self._step = "waiting for the driver or another reset"
        self._had_address: set[int] = set()
        self._mishaps: list[str] = []
        self._out_of_band = False
        self._seen_down = False
        self._rescan = Backoff(1, 5)

    def overdue(self) -> ResetRefused | ResetFailed:
        reason = "; ".join([*self._mishaps, f"the deadline passed while {self._step}"])
        return ResetFailed(reason) if self._group else ResetRefused(reason)

    def cover(self, group: Iterable[int]) -> None:
        self._group = tuple(sorted(set(group)))
        chips = self._session.report.chips
        self._had_address |= {device for device, chip in chips.items() if chip.ip}
        self._session.begin_reset(self._group)

    def finish(self) -> None:
        if self._group:
            self._session.end_reset(self._group)

    async def perform(self, device: int, veto: Veto | None) -> ResetOutcome:
        session = self._session
        async with session.turn:  # nothing of ours, not even a poll, between the check and the call
            try:
                if refusal := await self._check(device, veto):
                    return refusal
                chip = session.report.chips[device]
                codes_before = self._codes(chip.reset_group)
                failure = await self._call("reset", self._addressee(device), chip.reset_group)
            except DriverError as error:
                return ResetRefused(f"device {device}: {error}")
        if isinstance(failure, WorkerLost):
            return await self._judge_lost_call(codes_before)
        if chip.family == "910A3" and not (failure and failure.code in _DECLINED):
            # An A3 returns 0 whatever became of its steps, so only a boot shows success.
            patience_s = min(_IN_BAND_PATIENCE_S, (self._deadline - time.time()) / 2)
            has_booted = not failure and await self._boots_within(patience_s)
            if not has_booted and await self._use_bmc(device):
                failure = None
        return ResetFailed("; ".join(self._mishaps)) if failure else await self.verify()

    async def _check(self, device: int, veto: Veto | None) -> ResetRefused | None:
        session = self._session
        self._step = "checking the chips"
        await session.find(device)
        if chip := session.report.chips.get(device):
            for member in chip.reset_group:  # so that the veto judges the chips as they are now
                await session.poll(session.roster.seat_of(member))
        if session.workers.stuck_on("reset"):
            return ResetRefused("an earlier reset call has not returned")
        if session.roster.nameless() or device not in session.report.chips:
            return ResetRefused("a chip cannot be identified, so the reset group is not known")
        group = session.report.chips[device].reset_group
        if session.report.resetting.intersection(group):
            return ResetRefused("the group is still booting from an earlier reset")
        if holders := await _find_holders(session, group):
            return ResetRefused("; ".join(map(str, holders)), holders)
        if veto and (reason := veto()):
            return ResetRefused(reason)
        return self.overdue_refusal()

    def overdue_refusal(self) -> ResetRefused | None:
        is_late = time.time() >= self._deadline
        return ResetRefused("the deadline passed before the reset began") if is_late else None

    def _addressee(self, device: int) -> int:
        """An Atlas 300I Duo takes the call only on its first chip."""
        chips = self._session.report.chips
        if chips[device].family != "310P":
            return device
        return min(chips[device].reset_group, key=lambda member: chips[member].index_in_card)

    def _codes(self, group: Iterable[int]) -> set[tuple[int, int]]:
        seats = {device: self._session.roster.seat_of(device) for device in group}
        return {(device, code) for device, seat in seats.items() if seat for code in seat.codes}

    async def _call(self, method: str, device: int, group: Iterable[int]) -> DriverError | None:
        """Returns the call's failure. Raises DriverError if the call was never made."""
        worker, seat = await self._session.find(device)
        self.cover(group)
        self._step = "waiting for the reset call to return"
        try:
            await self._session.send_reset(worker, method, seat.slot)
        except DriverError as error:
            self._mishaps.append(str(error))
            return error
        return None

    async def _use_bmc(self, device: int) -> bool:
        """The A3's fallback. True if it may have reset the chips."""
        async with self._session.turn:
            for holder in await _find_holders(self._session, self._group):
                # A chip that the first try took down cannot answer, and was idle just before it.
                if holder.pid is not None or await self._is_up(holder.device):
                    self._mishaps.append(f"no out-of-band reset, since {holder}")
                    return False
            try:
                failure = await self._call("reset_out_of_band", device, self._group)
            except DriverError as error:
                self._mishaps.append(f"no out-of-band reset: {error}")
                return False
        self._out_of_band = failure is None or isinstance(failure, WorkerLost)
        return self._out_of_band

    async def _is_up(self, device: int) -> bool:
        with suppress(DriverError):
            return bool(await self._session.ask("boot_status", device) == BOOTED)
        return False

    async def _judge_lost_call(self, codes_before: set[tuple[int, int]]) -> ResetOutcome:
        """The call may have gone through, so it is never made again. The chips must tell."""
        done = await self.verify()
        if self._seen_down or codes_before - self._codes(self._group):
            return done
        return ResetFailed(f"{self._mishaps[0]}; nothing shows that the chips were reset")

    async def verify(self) -> ResetDone:
        """Ends only in success, or by cancellation at the deadline."""
        await self._boots_within(None)
        began = time.monotonic()
        for device in self._group:
            while not await self._network_is_up(device):
                await _pause(began)
        # It is not known that a subscription, or a logic id, survives every kind of reset.
        self._step = "opening the driver again"
        async with self._session.turn:
            with suppress(DriverError):
                await self._session.renew()
        self._session.report.booting.difference_update(self._group)
        remaining = {}
        for device in self._group:
            while (reading := await self._reread(device)) is None:
                await _pause(began)
            if reading.codes:
                remaining[device] = tuple(sorted(reading.codes))
        return ResetDone(self._group, remaining, self._out_of_band)

    async def _boots_within(self, patience_s: float | None) -> bool:
        began = time.monotonic()
        for device in self._group:
            while not await self._has_booted(device):
                self._seen_down = True
                if patience_s is not None and time.monotonic() - began > patience_s:
                    self._mishaps.append(f"device {device} did not boot after the in-band reset")
                    return False
                await _pause(began)
        return True

    async def _has_booted(self, device: int) -> bool:
        async with self._session.turn:
            try:
                status = await self._session.ask("boot_status", device)
            except DriverError as error:  # to be expected, while the chip is off the bus
                self._step = f"waiting for device {device} to boot ({error})"
                await self._look_for_returning_chips()
                return False
        self._step = f"waiting for device {device} to boot (status {status}, not {BOOTED})"
        return bool(status == BOOTED)

    async def _look_for_returning_chips(self) -> None:
        if self._rescan.is_due(time.monotonic()):
            self._rescan.failed(time.monotonic())
            with suppress(DriverError):
                await self._session.look_for_returning_chips()

    async def _network_is_up(self, device: int) -> bool:
        had_address = device in self._had_address
        async with self._session.turn:
            try:
                trouble = await self._session.ask("network_trouble", device, had_address)
            except DriverError as error:
                trouble = str(error)
        if trouble:
            self._step = f"waiting for the network of device {device} ({trouble})"
        return not trouble

    async def _reread(self, device: int) -> Reading | None:
        async with self._session.turn:
            try:
                _, seat = await self._session.find(device)
                news = await self._session.read(seat)
            except DriverError as error:
                news = Dropped(device, str(error))
                await self._look_for_returning_chips()
        if isinstance(news, Reading):
            return news
        self._step = f"reading device {device} again ({news.reason if news else 'not identified'})"
        return None


async def _pause(began: float) -> None:
    """Once a second, but sooner at first, so that a quick boot is seen quickly."""
    await asyncio.sleep(min(1, max(0.02, (time.monotonic() - began) / 10)))
