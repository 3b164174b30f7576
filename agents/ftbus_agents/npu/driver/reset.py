"""Resets a group of chips: checks that it is idle, calls once, waits for it, and reads it again.

Whether a reset is wanted is decided elsewhere. This file decides whether the driver's state makes
it safe now, when to fall back to the BMC, and whether it worked. The steps are listed in
docs/reference/dcmi.md.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftbus.backoff import Backoff
from ftbus_agents.npu.driver.abi import ReturnCode
from ftbus_agents.npu.driver.interface import BOOTED, ChipAddress, Driver, DriverError
from ftbus_agents.npu.driver.messages import RESET_CALL_LIMIT_S, call_of
from ftbus_agents.npu.driver.session import DriverSession
from ftbus_agents.npu.driver.supervisor import WorkerLost
from ftbus_agents.npu.observations import Dropped, Reading

# The caller's last check before the reset call. It returns a reason to refuse, or None.
Veto = Callable[[], str | None]

_IN_BAND_BOOT_S = 150  # as long as Huawei's device plugin waits for a ring to boot
# With these codes the driver declines to reset. Going round it through the BMC could then kill a
# job, or break an upgrade.
_DECLINED = (
    ReturnCode.OPER_NOT_PERMITTED,
    ReturnCode.NOT_SUPPORT_IN_CONTAINER,  # also "device busy"
    ReturnCode.TIME_OUT,  # how EBUSY may surface
    ReturnCode.IS_UPGRADING,
    ReturnCode.RESOURCE_OCCUPIED,
)


@dataclass(frozen=True, slots=True)
class DeviceProcess:
    """Names a process that holds a chip, and so stands in the way of a reset.

    If the driver would not list the chip's processes, `pid` is None and `command` is the error.
    """

    device: int
    pid: int | None
    command: str

    def __str__(self) -> str:
        if self.pid is None:
            return f"device {self.device} counts as busy ({self.command})"
        return f"device {self.device} is held by {self.command} (pid {self.pid})"


@dataclass(frozen=True, slots=True)
class ResetDone:
    """Every chip has booted and has been read again. The reset may not have cured its faults."""

    devices: tuple[int, ...]
    remaining: dict[int, tuple[int, ...]]  # the active codes of each chip that still has any
    out_of_band: bool = False


@dataclass(frozen=True, slots=True)
class ResetRefused:
    """The reset was not begun, so no chip was touched."""

    reason: str
    holders: tuple[DeviceProcess, ...] = ()


@dataclass(frozen=True, slots=True)
class ResetFailed:
    """The chips may have been reset, and are not known to be up."""

    reason: str


ResetOutcome = ResetDone | ResetRefused | ResetFailed


def _command_of(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return "an unknown command"


class ResetProcedure:
    """Carries out one reset, and remembers how far it has come.

    The caller enforces the deadline by cancelling it, which is safe at any step. `timeout_outcome`
    then says which step was cut short. However it ends, the caller must call `finish`.
    """

    def __init__(self, session: DriverSession, deadline: float) -> None:
        self._session, self._deadline = session, deadline
        self._group: tuple[int, ...] = ()  # empty for as long as no chip has been touched
        self._step = "waiting for the driver or another reset"
        self._connected: set[int] = set()  # chips whose network must be up again afterwards
        self._errors: list[str] = []
        self._out_of_band = False
        self._seen_down = False  # a chip was found booting, which proves that it was reset
        self._rescan_retry = Backoff(1, 5)

    def timeout_outcome(self) -> ResetRefused | ResetFailed:
        """Return the outcome at the deadline: failed if chips were touched, and else refused."""
        reason = "; ".join([*self._errors, f"the deadline passed while {self._step}"])
        return ResetFailed(reason) if self._group else ResetRefused(reason)

    def begin(self, group: Iterable[int]) -> None:
        """Mark these chips as being reset until `finish`, and note which have a network."""
        self._group = tuple(sorted(set(group)))
        for record in self._session.table.records.values():
            if record.device is not None and (
                record.info.get("ip") or record.info.get("ub_linked")
            ):
                self._connected.add(record.device)
        self._session.begin_reset(self._group)

    def finish(self) -> None:
        if self._group:
            self._session.end_reset(self._group)

    async def perform(self, device: int, veto: Veto | None) -> ResetOutcome:
        """Check the device's group, reset it, and verify that it has come back."""
        session = self._session
        # The lock is held throughout, so that not even a poll comes between the check and the call.
        async with session.lock:
            try:
                if refusal := await self._check(device, veto):
                    return refusal
                chip = session.reporter.chips[device]
                codes_before = self._codes(chip.reset_group)
                called = self._device_to_call(device)
                failure = await self._call(Driver.reset, called, chip.reset_group)
            except DriverError as error:
                return ResetRefused(f"device {device}: {error}")
        if isinstance(failure, WorkerLost):
            return await self._judge_lost_call(codes_before)
        if chip.family == "910A3" and not (failure and failure.code in _DECLINED):
            # An A3 returns 0 whatever became of its steps, so only a boot shows success.
            timeout_s = min(_IN_BAND_BOOT_S, (self._deadline - time.time()) / 2)
            has_booted = not failure and await self._boots_within(timeout_s)
            if not has_booted and await self._reset_out_of_band(device):
                failure = None
        return ResetFailed("; ".join(self._errors)) if failure else await self.verify()

    async def _check(self, device: int, veto: Veto | None) -> ResetRefused | None:
        """Return a refusal if the device's group must not be reset now."""
        session = self._session
        self._step = "checking the chips"
        await session.find(device)
        if chip := session.reporter.chips.get(device):
            for member in chip.reset_group:  # so that the veto judges the chips as they are now
                await session.poll(session.table.record_of(member))
        if session.supervisor.stuck_on("reset"):
            return ResetRefused("an earlier reset call has not returned")
        if session.table.undescribed() or device not in session.reporter.chips:
            return ResetRefused("a chip cannot be identified, so the reset group is not known")
        group = session.reporter.chips[device].reset_group
        if session.reporter.resetting.intersection(group):
            return ResetRefused("the group is still booting from an earlier reset")
        if holders := await self._find_holders(group):
            return ResetRefused("; ".join(map(str, holders)), holders)
        if veto and (reason := veto()):
            return ResetRefused(reason)
        return self.refusal_if_late()

    async def _find_holders(self, devices: Iterable[int]) -> tuple[DeviceProcess, ...]:
        """Return the processes that use these chips. The caller holds the session's lock."""
        holders = []
        await self._session.supervisor.wait_for_exits()  # an exiting worker is not a holder
        for device in devices:
            try:
                pids = await self._session.holding_pids(device)
                holders += [DeviceProcess(device, pid, _command_of(pid)) for pid in pids]
            except DriverError as error:
                holders.append(DeviceProcess(device, None, str(error)))
        return tuple(holders)

    def refusal_if_late(self) -> ResetRefused | None:
        is_late = time.time() >= self._deadline
        return ResetRefused("the deadline passed before the reset began") if is_late else None

    def _device_to_call(self, device: int) -> int:
        """Return the chip to name in the call. An Atlas 300I Duo accepts only its first chip."""
        chips = self._session.reporter.chips
        if chips[device].family != "310P":
            return device
        return min(chips[device].reset_group, key=lambda member: chips[member].index_in_card)

    def _codes(self, group: Iterable[int]) -> set[tuple[int, int]]:
        """Return each device and code that was active when these chips were last read."""
        records = {device: self._session.table.record_of(device) for device in group}
        return {(device, code) for device, r in records.items() if r for code in r.codes}

    async def _call(
        self, method: Callable[[Driver, ChipAddress], None], device: int, group: Iterable[int]
    ) -> DriverError | None:
        """Make a reset call, and return its error if any. Raise DriverError if it was not made."""
        worker, record = await self._session.find(device)
        self.begin(group)
        self._step = "waiting for the reset call to return"
        try:
            await worker.call("reset", RESET_CALL_LIMIT_S, call_of(method, record.address))
        except DriverError as error:
            self._errors.append(str(error))
            return error
        return None

    async def _reset_out_of_band(self, device: int) -> bool:
        """Reset an A3 through the BMC if it is still idle. Return whether that may have worked."""
        async with self._session.lock:
            for holder in await self._find_holders(self._group):
                # A chip that the first try took down cannot answer, and was idle just before it.
                if holder.pid is not None or await self._is_up(holder.device):
                    self._errors.append(f"no out-of-band reset, since {holder}")
                    return False
            try:
                failure = await self._call(Driver.reset_out_of_band, device, self._group)
            except DriverError as error:
                self._errors.append(f"no out-of-band reset: {error}")
                return False
        self._out_of_band = failure is None or isinstance(failure, WorkerLost)
        return self._out_of_band

    async def _is_up(self, device: int) -> bool:
        with suppress(DriverError):
            return await self._session.ask(Driver.boot_status, device) == BOOTED
        return False

    async def _judge_lost_call(self, codes_before: set[tuple[int, int]]) -> ResetOutcome:
        """Decide from the chips' state whether a call whose worker was lost did reset them.

        The call may have gone through, so it is never made again.
        """
        done = await self.verify()
        if self._seen_down or codes_before - self._codes(self._group):
            return done
        return ResetFailed(f"{self._errors[0]}; nothing shows that the chips were reset")

    async def verify(self) -> ResetDone:
        """Wait for the chips to boot and for their network, and then read their codes.

        This never gives up: it ends in success, or is cancelled at the deadline.
        """
        await self._boots_within(None)
        began = time.monotonic()
        for device in self._group:
            while not await self._network_is_up(device):
                await _pause(began)
        # It is not known that a subscription, or a logic id, survives every kind of reset.
        self._step = "opening the driver again"
        async with self._session.lock:
            with suppress(DriverError):
                await self._session.replace_worker()
        self._session.reporter.booting.difference_update(self._group)
        remaining = {}
        for device in self._group:
            while (reading := await self._reread(device)) is None:
                await _pause(began)
            if reading.codes:
                remaining[device] = tuple(sorted(reading.codes))
        return ResetDone(self._group, remaining, self._out_of_band)

    async def _boots_within(self, timeout_s: float | None) -> bool:
        """Wait for every chip to boot, and say whether all did. None waits without a limit."""
        began = time.monotonic()
        for device in self._group:
            while not await self._has_booted(device):
                self._seen_down = True
                if timeout_s is not None and time.monotonic() - began > timeout_s:
                    self._errors.append(f"device {device} did not boot after the in-band reset")
                    return False
                await _pause(began)
        return True

    async def _has_booted(self, device: int) -> bool:
        async with self._session.lock:
            try:
                status = await self._session.ask(Driver.boot_status, device)
            except DriverError as error:  # to be expected, while the chip is off the bus
                self._step = f"waiting for device {device} to boot ({error})"
                await self._look_for_returning_chips()
                return False
        self._step = f"waiting for device {device} to boot (status {status}, not {BOOTED})"
        return status == BOOTED

    async def _look_for_returning_chips(self) -> None:
        if self._rescan_retry.is_due(time.monotonic()):
            self._rescan_retry.failed(time.monotonic())
            with suppress(DriverError):
                await self._session.look_for_returning_chips()

    async def _network_is_up(self, device: int) -> bool:
        was_connected = device in self._connected
        async with self._session.lock:
            try:
                trouble = await self._session.ask(Driver.network_trouble, device, was_connected)
            except DriverError as error:
                trouble = str(error)
        if trouble:
            self._step = f"waiting for the network of device {device} ({trouble})"
        return not trouble

    async def _reread(self, device: int) -> Reading | None:
        """Return the chip's reading, or None if it cannot be read yet."""
        async with self._session.lock:
            try:
                _, record = await self._session.find(device)
                observation = await self._session.read(record)
            except DriverError as error:
                observation = Dropped(device, str(error))
                await self._look_for_returning_chips()
        if isinstance(observation, Reading):
            return observation
        reason = observation.reason if observation else "not identified"
        self._step = f"reading device {device} again ({reason})"
        return None


async def _pause(began: float) -> None:
    """Sleep between two checks: briefly at first, to see a quick boot, and up to a second."""
    await asyncio.sleep(min(1, max(0.02, (time.monotonic() - began) / 10)))
