"""The health of one node: its chips, their open faults, and what cannot be read."""

from collections.abc import Iterable, Mapping
from typing import Any

from ftbus.events.catalog.npu import Chip, Fault, ProbeFailure, Recovery
from ftbus_agents.npu.health.chip import ChipHealth, Counters, Reason
from ftbus_agents.npu.health.report import Changes, Report
from ftbus_agents.npu.health.saved import SavedChip, SavedNode, read_saved
from ftbus_agents.npu.observations import (
    Alarm,
    ChipsFound,
    DriverRestored,
    Dropped,
    Observation,
    ProbeFailed,
    Reading,
)
from ftbus_agents.npu.policy.codes import SWITCH_CODE_CHARS, parse_switch_code
from ftbus_agents.npu.policy.rules import LONGEST_WINDOW_S, Policy

_MISSING = "the driver no longer lists the chip"
_UNIDENTIFIED = "the driver lists a chip in its place, but does not give that chip's id"


class NodeHealth:
    """Grades what the driver says about one node. It has no clock and does no I/O.

    Every method that takes `now` (Unix seconds, on the clock of `Alarm.received`) returns what
    it changed. The properties hold the sum of those changes. After any call, `next_tick` may
    have moved.

    With `saved`, a value from `save()`, the chips and faults are there from the start, and each
    fault stays open until a reading clears it. Raises InvalidInput if `saved` is not usable.
    """

    def __init__(self, policy: Policy, saved: Mapping[str, Any] | None = None) -> None:
        self._policy = policy
        self._report = Report()
        self._devices: dict[int, ChipHealth] = {}
        self._removed_dies: dict[str, Counters] = {}
        self._switch_alarms: dict[str, float] = {}  # when each opened
        self._in_maintenance = False
        self._listed = False
        self._all_read = False
        if saved is not None:
            self._restore(read_saved(saved))

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def chips(self) -> tuple[Chip, ...]:
        """By physical id. One that has dropped or gone missing stays, with fault 40F84E00."""
        return tuple(each.chip for _, each in sorted(self._devices.items()) if each.chip)

    @property
    def faults(self) -> Mapping[tuple[int, str], Fault]:
        """The open faults by device and code, each as it was last reported. A live view."""
        return self._report.faults

    @property
    def probe_failures(self) -> Mapping[int | None, ProbeFailure]:
        """What cannot be read, by device; None is the driver as a whole. A live view."""
        return self._report.probe_failures

    @property
    def all_read(self) -> bool:
        """Whether each chip was read, or found dropped, since the start or since maintenance."""
        return self._all_read

    @property
    def in_maintenance(self) -> bool:
        return self._in_maintenance

    @property
    def next_tick(self) -> float | None:
        """When `tick` next has something to do; it may be past. None if nothing waits on time."""
        devices = (each for each in self._devices.values() if each.episodes)
        return min((due for each in devices for due in each.deadlines()), default=None)

    def observe(self, observation: Observation, now: float) -> Changes:
        """Take in what the driver said. Observations must come in the order they were made."""
        if self._in_maintenance:
            return Changes()
        match observation:
            case Alarm():
                self._device(observation.device).alarm(observation, now)
                return self._report.take()
            case Reading():
                self._device(observation.device).reading(observation, now)
            case Dropped(device, reason):
                self._device(device).dropped(reason, now)
            case ChipsFound():
                self._chips_found(observation, now)
            case ProbeFailed(None, call, reason):
                self._report.probe_failed(ProbeFailure(call=call, reason=reason))
            case ProbeFailed(int(device), call, reason):
                failure = ProbeFailure(device=device, call=call, reason=reason)
                self._device(device).probe_failed(failure)
            case DriverRestored():
                self._report.probe_restored(None)
        return self._changes()

    def tick(self, now: float) -> Changes:
        """Apply time-outs, and report the counts of floods. Harmless if early or late."""
        for device in self._devices.values():
            device.tick(now)
        return self._changes()

    def set_policy(self, policy: Policy, now: float) -> Changes:
        """Grade the open faults again. Counters are kept."""
        self._policy = policy
        for device in self._devices.values():
            device.set_policy(policy, now)
        self._report_switch_alarms()
        return self._changes()

    def set_switch_alarms(self, codes: Iterable[str], now: float) -> Changes:
        """Say which switch codes are open on this node: all of them, so any other closes.

        Each is a fault of every chip. Text that is no switch code counts as an unlisted one.
        """
        names = [parse_switch_code(code) or f"[{code[: SWITCH_CODE_CHARS - 2]}]" for code in codes]
        self._switch_alarms = {name: self._switch_alarms.get(name, now) for name in names}
        self._report_switch_alarms()
        return self._changes()

    def set_maintenance(self, on: bool, now: float) -> Changes:
        """In maintenance, observations are ignored and the chips' faults stay as they are.

        End it before the driver is opened again. `all_read` is false until each chip is read.
        """
        if on == self._in_maintenance:
            return Changes()
        self._in_maintenance = on
        self._report.inventory_changed = True
        for failing in list(self._report.probe_failures):
            self._report.probe_restored(failing)
        for device in self._devices.values():
            device.doubt()
            device.read = device.missing and device.read
            for episode in device.episodes.values():
                episode.since = now  # time in maintenance counts towards no rule
        return self._changes()

    def begin_reset(self, devices: Iterable[int], now: float) -> Changes:
        """Until `end_reset`, these chips may drop, lose their links and fail their probes.

        Their faults clear only by a reading, then or later, and with the reason "reset".
        This is not saved: an agent that restarts during a reset says so again.
        """
        for device in devices:
            self._device(device).begin_reset()
        return self.tick(now)

    def end_reset(self, devices: Iterable[int], now: float) -> Changes:
        """Call this whether or not the reset worked, after passing on what was seen of the chips.

        One that has left the driver's list drops now; one that has not booted, at its next poll.
        """
        for device in map(self._device, devices):
            device.end_reset()
            if device.missing:
                device.dropped(_MISSING, now)
        return self._changes()

    def forget(self, now: float) -> Changes:
        """An operator has released or forgotten the node.

        Counters start again, and chips that the driver no longer lists leave the inventory.
        Faults that only a rule kept open end as "forgotten". Active codes stay open.
        """
        for device in list(self._devices.values()):
            if (device.missing or device.chip is None) and not device.resetting:
                device.close_all("forgotten")
                del self._devices[device.device]
            else:
                device.forget_counters(now)
        self._removed_dies.clear()
        self._report_switch_alarms("forgotten")
        self._report.inventory_changed = True
        return self._changes()

    def save(self) -> dict[str, Any]:
        """The known chips, open faults and counters, as a versioned value that JSON can hold."""
        return SavedNode(
            version=1,
            in_maintenance=self._in_maintenance,
            chips=[
                SavedChip(
                    device=each.device,
                    chip=each.chip,
                    missing=each.missing,
                    episodes=list(each.episodes.values()),
                    counters=each.counters,
                )
                for each in self._devices.values()
            ],
            removed_dies=self._removed_dies,
            switch_alarms=self._switch_alarms,
        ).model_dump(mode="json")

    def _restore(self, saved: SavedNode) -> None:
        self._in_maintenance = saved.in_maintenance
        self._removed_dies = saved.removed_dies
        self._switch_alarms = saved.switch_alarms
        for each in saved.chips:
            device = self._device(each.device)
            device.chip, device.missing = each.chip, each.missing
            device.restore(each.episodes, each.counters)
        self._report_switch_alarms()
        self._report.take()

    def _device(self, device: int) -> ChipHealth:
        if device not in self._devices:
            self._devices[device] = ChipHealth(device, self._policy, self._report)
        return self._devices[device]

    def _chips_found(self, found: ChipsFound, now: float) -> None:
        before, chips = self.chips, found.chips
        self._listed = True
        # All removals come first, so that two cards that change places keep their histories.
        for chip in chips:
            self._remove_if_swapped(chip, now)
        for chip in chips:
            device = self._device(chip.device)
            device.found(chip, now)
            if chip.die_id in self._removed_dies:
                device.counters.update(self._removed_dies.pop(chip.die_id))
        listed = {chip.device for chip in chips}
        for device in self._devices.values():
            if device.chip is None or device.device in listed:
                continue
            if found.may_hide(device.chip):
                device.probe_failed(ProbeFailure(device=device.device, reason=_UNIDENTIFIED))
            else:
                device.missing = True
                device.dropped(_MISSING, now)
        self._report_switch_alarms()
        self._report.inventory_changed |= self.chips != before

    def _remove_if_swapped(self, chip: Chip, now: float) -> None:
        old = self._device(chip.device)
        old_die = old.chip.die_id if old.chip else None
        if not old_die or not chip.die_id or old_die == chip.die_id:
            return
        old.close_all("replaced")
        del self._devices[chip.device]
        self._device(chip.device).resetting = old.resetting
        self._removed_dies = {
            die: counters
            for die, counters in (self._removed_dies | {old_die: old.counters}).items()
            if any(now - times[-1] <= LONGEST_WINDOW_S for times in counters.values())
        }

    def _report_switch_alarms(self, reason: Reason = "cleared") -> None:
        wanted = {
            (chip.device, code): opened
            for code, opened in self._switch_alarms.items()
            for chip in self.chips
        }
        for (device, code), fault in list(self._report.faults.items()):
            if fault.track == "switch" and (device, code) not in wanted:
                self._report.recovery(Recovery(device=device, code=code, reason=reason))
        for (device, code), opened in wanted.items():
            level, rule = self._policy.grade_switch(code)
            self._report.fault(
                Fault(
                    device=device,
                    code=code,
                    level=level,
                    rule=rule,
                    track="switch",
                    first=opened,
                    last=opened,
                )
            )

    def _changes(self) -> Changes:
        all_read = (
            self._listed
            and not self._in_maintenance
            and all(each.read for each in self._devices.values() if each.chip)
        )
        if all_read != self._all_read:
            self._all_read = all_read
            self._report.inventory_changed = True
        return self._report.take()
