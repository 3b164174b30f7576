"""Decides which of the driver's callbacks, poll results and failures become observations.

`ObservationReporter` leaves out repeats, and the noise that a reset by ftbus causes. `CrossCheck`
compares polls with callbacks. Neither does I/O or reads a clock.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ftbus.events.catalog.npu import Chip
from ftbus_agents.npu.driver.interface import DriverError, FaultEvent
from ftbus_agents.npu.driver.inventory import ChipTable
from ftbus_agents.npu.observations import (
    NO_LONGER_LISTED,
    Assertion,
    ChipAlarm,
    ChipsFound,
    DriverRestored,
    Dropped,
    Observation,
    ProbeFailed,
    Reading,
)

CALLBACK_GRACE_S = 1.0  # a poll can overtake a callback that is on its way
_ASSERTIONS = {assertion.value: assertion for assertion in Assertion}

# The parts of the driver that can fail without any one chip being to blame.
DriverPart = Literal["open", "inventory", "callbacks"]


class ObservationReporter:
    """Passes observations to `observe`, and remembers what it has reported.

    Alarms, readings and drops are passed on each time, and the inventory and failures only when
    they change. Nothing is reported about a chip before the inventory has it.
    """

    def __init__(self, table: ChipTable, observe: Callable[[Observation], None]) -> None:
        self.cross_check = CrossCheck()
        self.chips: dict[int, Chip] = {}  # the latest inventory, by physical id
        # Chips that ftbus is resetting are never reported as dropped or unreadable.
        self.resetting: set[int] = set()
        # Until they have booted they also lose their heartbeat, so their alarms are ignored too.
        self.booting: set[int] = set()
        self._table, self._observe = table, observe
        self._last_inventory: ChipsFound | None = None
        self._chip_failures: dict[int, ProbeFailed] = {}
        self._driver_failures: dict[DriverPart, ProbeFailed] = {}
        self._last_driver_state: ProbeFailed | DriverRestored | None = None

    def start_over(self) -> None:
        """Forget what has been reported, so that all of it is reported again."""
        self._last_inventory, self._last_driver_state = None, None
        self._chip_failures.clear()
        self._driver_failures.clear()

    def on_fault_event(self, event: FaultEvent) -> None:
        """Report a fault callback as a ChipAlarm, under the chip's physical id."""
        device = self._table.device_at(event.logic_id)
        assertion = _ASSERTIONS.get(event.assertion)
        if device is None or assertion is None:
            return  # if the event matters, the next poll finds its code
        alarm = ChipAlarm(
            device, event.code, assertion, event.severity,
            event.description, event.received, event.count,
        )  # fmt: skip
        self.cross_check.note_alarm(alarm)
        self.report_chip(alarm)

    def report_inventory(self) -> None:
        """Report the table's chips if they have changed, and any that have left it as dropped."""
        found = ChipsFound(self._table.chips(), self._table.unidentified_positions())
        if not found.chips or found == self._last_inventory:
            return
        listed = {chip.device: chip for chip in found.chips}
        for device, chip in self.chips.items():
            if device not in listed and not found.may_hide(chip):
                self.report_chip(Dropped(device, NO_LONGER_LISTED))
        self.chips = listed
        # A list that lacks a chip in mid-reset is held back, or the chip would count as missing.
        self._last_inventory = found if self.resetting <= listed.keys() else None
        if self._last_inventory:
            self._observe(found)

    def report_chip(self, observation: ChipAlarm | Reading | Dropped) -> None:
        if observation.device not in self.chips or observation.device in self.booting:
            return
        if isinstance(observation, Dropped) and observation.device in self.resetting:
            return
        if not isinstance(observation, ChipAlarm):
            self._chip_failures.pop(observation.device, None)
        self._observe(observation)

    def chip_failed(self, device: int, error: DriverError) -> None:
        """Report that a chip cannot be read, unless that is already known or is expected."""
        failure = ProbeFailed(device, error.call, error.reason)
        if device not in self.resetting and self._chip_failures.get(device) != failure:
            self._chip_failures[device] = failure
            self._observe(failure)

    def driver_failed(self, part: DriverPart, error: DriverError) -> None:
        """Report the driver as failed. It stays so until each failed part has recovered."""
        self._driver_failures.pop(part, None)
        self._driver_failures[part] = ProbeFailed(None, error.call, error.reason)
        self.report_driver_state()

    def driver_recovered(self, part: DriverPart) -> None:
        """Note that a part works again. The next `report_driver_state` reports it."""
        self._driver_failures.pop(part, None)

    def report_driver_state(self) -> None:
        """Report the newest failure, or DriverRestored, unless the last report still holds."""
        if self._last_driver_state in self._driver_failures.values():
            return
        state = next(reversed(self._driver_failures.values()), None) or DriverRestored()
        if state != self._last_driver_state:
            self._last_driver_state = state
            self._observe(state)


class _MissedCallback(NamedTuple):
    """A poll found that a chip's codes had changed, and no callback had said so."""

    noticed_at: float
    device: int


class CrossCheck:
    """Compares polls with callbacks, since each can be wrong in a way that the other shows.

    A poll takes several calls, so an alarm that comes meanwhile is newer, and corrects its result.
    The driver's callback thread can exit without a word, which shows when a poll finds a change
    that no callback announced.
    """

    def __init__(self) -> None:
        self._device_in_poll: int | None = None
        self._alarms_in_poll: dict[int, ChipAlarm] = {}
        # Each chip's codes at its last poll, kept only until an alarm comes for that chip.
        self._codes_without_alarm: dict[int, set[int]] = {}
        self._missed_callback: _MissedCallback | None = None

    def begin_poll(self, device: int) -> None:
        self._device_in_poll, self._alarms_in_poll = device, {}

    def note_alarm(self, alarm: ChipAlarm) -> None:
        # Any alarm shows that callbacks still work. A single one may have been lost, and some
        # listed codes never have a callback.
        self._missed_callback = None
        self._codes_without_alarm.pop(alarm.device, None)
        if alarm.device == self._device_in_poll and alarm.assertion is not Assertion.ONCE:
            self._alarms_in_poll[alarm.code] = alarm

    def end_poll(self, polled: Reading, now: float) -> Reading:
        """Return the reading, brought up to date with the alarms that came while it was taken."""
        health, codes = polled.health, dict(polled.codes)
        for code, alarm in self._alarms_in_poll.items():
            if alarm.assertion is Assertion.OCCUR:
                codes.setdefault(code, alarm.description)
                health = max(health, alarm.severity)
            elif codes.pop(code, None) is not None and not codes:
                health = 0
        self._device_in_poll, self._alarms_in_poll = None, {}
        if self._codes_without_alarm.get(polled.device, set(codes)) != set(codes):
            self._missed_callback = self._missed_callback or _MissedCallback(now, polled.device)
        self._codes_without_alarm[polled.device] = set(codes)
        return Reading(polled.device, health, codes, polled.bonded_ports_down)

    def forget(self, device: int) -> None:
        """Allow a chip's codes to change with no callback, as after a reset, a drop or a swap."""
        self._codes_without_alarm.pop(device, None)

    def restart(self) -> None:
        """Start again for a new subscription, which cannot be blamed for earlier changes."""
        self._codes_without_alarm.clear()
        self._missed_callback = None

    def device_with_missed_callback(self, now: float) -> int | None:
        """Return a chip whose codes changed unannounced, if no callback at all has come since."""
        if self._missed_callback and now - self._missed_callback.noticed_at >= CALLBACK_GRACE_S:
            return self._missed_callback.device
        return None
