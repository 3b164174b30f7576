"""Keeps the health of one node: its chips, their open faults, and what cannot be read."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ftbus.cli.text import escape_controls
from ftbus.codes import (
    SWITCH_CODE_CHARS,
    UB_PORT_DOWN,
    UBOE_PORT_DOWN,
    parse_switch_code,
)
from ftbus.errors import InvalidInput, first_field_error
from ftbus.events.catalog.npu import Chip, Fault, ProbeFailure, Recovery
from ftbus_agents.npu.health.changes import HealthChanges, ReportedHealth
from ftbus_agents.npu.health.chip import ChipHealth, EpisodeTimes, RecoveryReason, SavedChip
from ftbus_agents.npu.health.ports import PortFaults
from ftbus_agents.npu.observations import (
    NO_LONGER_LISTED,
    ChipAlarm,
    ChipsFound,
    DriverRestored,
    Dropped,
    Observation,
    ProbeFailed,
    Reading,
)
from ftbus_agents.npu.policy.rules import LONGEST_WINDOW_S, Policy

_MOST_SWITCH_CODES = 32
_UNIDENTIFIED = "the driver lists a chip in its place, but does not give that chip's id"


class SavedNode(BaseModel, defer_build=True):
    """Holds what of a `NodeHealth` outlives the agent.

    This is a stored format: an agent must be able to read what any released one has saved.
    """

    version: Literal[1]
    in_maintenance: bool
    chips: list[SavedChip]
    removed_dies: dict[str, EpisodeTimes]
    switch_alarms: dict[str, float]


class NodeHealth:
    """Grades what the driver says about one node. It has no clock and does no I/O.

    Every method that takes `now` (Unix seconds, on the clock of `ChipAlarm.received`) returns what
    it changed. The properties hold the sum of those changes. After any call, `next_tick` may
    have moved.

    With `saved`, a value from `save()`, the chips and faults are there from the start, and each
    fault stays open until a reading clears it. Raises InvalidInput if `saved` is not usable.
    """

    def __init__(self, policy: Policy, saved: Mapping[str, Any] | None = None) -> None:
        self._policy = policy
        self._reported = ReportedHealth()
        self._chips: dict[int, ChipHealth] = {}
        # The counters of chips that were swapped out, by die id, in case they come back.
        self._removed_dies: dict[str, EpisodeTimes] = {}
        self._switch_alarms: dict[str, float] = {}  # when each open switch code was first seen
        self._in_maintenance = False
        self._found: ChipsFound | None = None  # the driver's latest list, since the start
        self._ports = PortFaults()
        self._all_read = False
        if saved is not None:
            self._restore(saved)

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def chips(self) -> tuple[Chip, ...]:
        """Return the chips by physical id. A dropped or missing one stays, with fault 40F84E00."""
        lost = {at for at, each in self._chips.items() if each.missing and not each.resetting}
        unlisted = {"cannot_reset": NO_LONGER_LISTED}
        return tuple(
            each.chip.model_copy(update=unlisted) if device in lost else each.chip
            for device, each in sorted(self._chips.items())
            if each.chip
        )

    @property
    def faults(self) -> Mapping[tuple[int, str], Fault]:
        """Return a live view of the open faults by device and code, each as last reported."""
        return self._reported.faults

    @property
    def probe_failures(self) -> Mapping[int | None, ProbeFailure]:
        """Return a live view of what cannot be read, by device. None is the whole driver."""
        return self._reported.probe_failures

    @property
    def all_read(self) -> bool:
        """Say whether each chip was read or found dropped, since the start or maintenance."""
        return self._all_read

    @property
    def in_maintenance(self) -> bool:
        return self._in_maintenance

    @property
    def resetting(self) -> set[int]:
        """Return the chips that are between `begin_reset` and its end."""
        return {device for device, each in self._chips.items() if each.resetting}

    @property
    def next_tick(self) -> float | None:
        """Return when `tick` next has work, which may be past, or None if nothing waits on time."""
        devices = (each for each in self._chips.values() if each.episodes)
        deadlines = [due for each in devices for due in each.deadlines()]
        return min([*deadlines, *self._ports.settles_at.values()], default=None)

    def observe(self, observation: Observation, now: float) -> HealthChanges:
        """Take in what the driver said. Observations must come in the order they were made."""
        if self._in_maintenance:
            return HealthChanges()
        match observation:
            case ChipAlarm():
                self._chip_health(observation.device).alarm(observation, now)
                if observation.code in (UB_PORT_DOWN, UBOE_PORT_DOWN):
                    return self._take_changes(now)
                return self._reported.take()
            case Reading():
                self._chip_health(observation.device).reading(observation, now)
            case Dropped(device, reason):
                self._chip_health(device).dropped(reason, now)
            case ChipsFound():
                self._chips_found(observation, now)
            case ProbeFailed(None, call, reason):
                self._reported.probe_failed(ProbeFailure(call=call, reason=reason))
            case ProbeFailed(int(device), call, reason):
                failure = ProbeFailure(device=device, call=call, reason=reason)
                self._chip_health(device).probe_failed(failure)
            case DriverRestored():
                self._reported.probe_restored(None)
        return self._take_changes(now)

    def expect(self, chips: Iterable[Chip], now: float) -> HealthChanges:
        """Take in the chips that the node is known to have had, when no saved state tells of them.

        Each that the driver does not list counts as dropped, as a saved one would.
        """
        for chip in chips:
            device = self._chip_health(chip.device)
            device.chip = device.chip or chip
        self._reported.inventory_changed = True
        if self._found and not self._in_maintenance:
            self._chips_found(self._found, now)
        return self._take_changes(now)

    def tick(self, now: float) -> HealthChanges:
        """Apply time-outs, and report the counts of floods. An early or late call is harmless."""
        for device in self._chips.values():
            device.tick(now)
        return self._take_changes(now)

    def set_policy(self, policy: Policy, now: float) -> HealthChanges:
        """Grade the open faults again. The counts of past episodes are kept."""
        self._policy = policy
        for device in self._chips.values():
            device.set_policy(policy, now)
        self._report_switch_alarms()
        return self._take_changes(now)

    def set_switch_alarms(self, codes: Iterable[str], now: float) -> HealthChanges:
        """Replace the set of switch codes that are open on this node.

        Each is a fault of every chip. Text that is not a switch code counts as an unlisted one.
        Of a flood of codes, only the gravest are taken.
        """
        texts = dict.fromkeys(escape_controls(parse_switch_code(code) or code) for code in codes)
        names = [parse_switch_code(text) or f"[{text[: SWITCH_CODE_CHARS - 2]}]" for text in texts]
        if len(names) > _MOST_SWITCH_CODES:
            names.sort(key=lambda name: self._policy.grade_switch(name).level, reverse=True)
            del names[_MOST_SWITCH_CODES:]
        self._switch_alarms = {name: self._switch_alarms.get(name, now) for name in names}
        self._report_switch_alarms()
        return self._take_changes(now)

    def set_maintenance(self, on: bool, now: float) -> HealthChanges:
        """Begin or end maintenance, in which observations are ignored and faults stay as they are.

        End it before the driver is opened again. `all_read` is false until each chip is read.
        """
        if on == self._in_maintenance:
            return HealthChanges()
        self._in_maintenance = on
        self._reported.inventory_changed = True
        for failing in list(self._reported.probe_failures):
            self._reported.probe_restored(failing)
        for device in self._chips.values():
            device.mark_unconfirmed()
            device.read = device.missing and device.read
            for episode in device.episodes.values():
                episode.since = now  # time in maintenance counts towards no rule
        return self._take_changes(now)

    def begin_reset(self, devices: Iterable[int], now: float) -> HealthChanges:
        """Allow these chips to drop, lose their links and fail their probes until `end_reset`.

        Their faults clear only by a reading, then or later, and with the reason "reset". This is
        not saved, so an agent that restarts during a reset must call it again.
        """
        for device in devices:
            self._chip_health(device).begin_reset()
        return self.tick(now)

    def end_reset(self, devices: Iterable[int], now: float) -> HealthChanges:
        """End what `begin_reset` allowed, whether or not the reset worked.

        Pass on what was seen of the chips first. A chip that has left the driver's list is reported
        as dropped now, and one that has not booted at its next poll.
        """
        for device in map(self._chip_health, devices):
            device.end_reset()
            if device.missing:
                device.dropped(NO_LONGER_LISTED, now)
                self._reported.inventory_changed = True
        return self._take_changes(now)

    def forget(self, now: float, only: int | None = None) -> HealthChanges:
        """Forget the node's history, because an operator has released or forgotten the node.

        Counters start again, and chips that the driver no longer lists leave the inventory. Faults
        that only a rule kept open end as "forgotten". Active codes stay open. With `only`, all this
        applies to that one chip.
        """
        for device in [each for each in self._chips.values() if only in (None, each.device)]:
            if (device.missing or device.chip is None) and not device.resetting:
                device.close_all("forgotten")
                del self._chips[device.device]
            else:
                device.forget_counters(now)
        if only is None:
            self._removed_dies.clear()
        self._report_switch_alarms("forgotten")
        self._reported.inventory_changed = True
        return self._take_changes(now)

    def save(self) -> dict[str, Any]:
        """Return the chips, open faults and counters as a versioned value that JSON can hold."""
        # Whether a chip can be reset depends on how the agent is run, which the next may not share.
        unsaved = {"chips": {"__all__": {"chip": {"cannot_reset"}}}}
        return SavedNode(
            version=1,
            in_maintenance=self._in_maintenance,
            chips=[each.save() for each in self._chips.values()],
            removed_dies=self._removed_dies,
            switch_alarms=self._switch_alarms,
        ).model_dump(mode="json", exclude=unsaved)

    def _restore(self, value: Mapping[str, Any]) -> None:
        try:
            saved = SavedNode.model_validate(value)
        except ValidationError as error:
            problem = "the saved health is damaged, or from a newer ftbus"
            raise InvalidInput(f"{problem}: {first_field_error(error)}") from None
        self._in_maintenance = saved.in_maintenance
        self._removed_dies = saved.removed_dies
        self._switch_alarms = saved.switch_alarms
        for each in saved.chips:
            self._chip_health(each.device).restore(each)
        self._report_switch_alarms()
        self._reported.take()

    def _chip_health(self, device: int) -> ChipHealth:
        if device not in self._chips:
            self._chips[device] = ChipHealth(device, self._policy, self._reported)
        return self._chips[device]

    def _chips_found(self, found: ChipsFound, now: float) -> None:
        """Take in a new inventory, in which chips may be new, swapped or missing."""
        before, chips = self.chips, found.chips
        self._found = found
        # All removals come first, so that two cards that change places keep their histories.
        for chip in chips:
            self._remove_if_swapped(chip, now)
        for chip in chips:
            device = self._chip_health(chip.device)
            device.found(chip, now)
            if chip.die_id in self._removed_dies:
                device.counters.update(self._removed_dies.pop(chip.die_id))
        listed = {chip.device for chip in chips}
        families = {chip.family for chip in chips}
        for device in list(self._chips.values()):
            if device.chip is None or device.device in listed:
                continue
            if families and device.chip.family not in families and not device.resetting:
                device.close_all("replaced")  # another kind of machine has taken the node's name
                del self._chips[device.device]
            elif found.may_hide(device.chip):
                device.probe_failed(ProbeFailure(device=device.device, reason=_UNIDENTIFIED))
            else:
                device.missing = True
                device.dropped(NO_LONGER_LISTED, now)
        self._report_switch_alarms()
        self._reported.inventory_changed |= self.chips != before

    def _remove_if_swapped(self, chip: Chip, now: float) -> None:
        """If the device has another die id now, end the old chip's faults and keep its counters."""
        old = self._chip_health(chip.device)
        old_die = old.chip.die_id if old.chip else None
        if not old_die or not chip.die_id or old_die == chip.die_id:
            return
        old.close_all("replaced")
        del self._chips[chip.device]
        self._chip_health(chip.device).resetting = old.resetting
        self._removed_dies = {
            die: counters
            for die, counters in (self._removed_dies | {old_die: old.counters}).items()
            if any(now - times[-1] <= LONGEST_WINDOW_S for times in counters.values())
        }

    def _report_switch_alarms(self, reason: RecoveryReason = "cleared") -> None:
        """Report each open switch code as a fault of each chip, and end the other switch faults."""
        wanted = {
            (chip.device, code): opened
            for code, opened in self._switch_alarms.items()
            for chip in self.chips
        }
        for (device, code), fault in list(self._reported.faults.items()):
            if fault.track == "switch" and (device, code) not in wanted:
                self._reported.recovery(Recovery(device=device, code=code, reason=reason))
        for (device, code), opened in wanted.items():
            level, rule = self._policy.grade_switch(code)
            self._reported.fault(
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

    def _take_changes(self, now: float) -> HealthChanges:
        """Update the derived codes and `all_read`, and return the changes since the last call."""
        with_ub = [each for each in self._chips.values() if each.chip and each.chip.family == "950"]
        self._ports.update(with_ub, self.probe_failures, now)
        all_read = (
            self._found is not None
            and not self._in_maintenance
            and all(each.read for each in self._chips.values() if each.chip)
        )
        if all_read != self._all_read:
            self._all_read = all_read
            self._reported.inventory_changed = True
        return self._reported.take()
