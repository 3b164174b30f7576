"""A policy as a value. The rules that depend on time are applied by the health core."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy.codes import NETWORK_CODES

LONGEST_WINDOW_S = 864_000
MOST_TIMES = 100
DEFAULT_BOOT_S = 150


class Grade(NamedTuple):
    level: Level
    rule: str  # why, for people


@dataclass(frozen=True, slots=True)
class FrequencyRule:
    """`times` episodes of a code on one chip, within a sliding window, ask for `level`."""

    times: int
    window_s: int
    level: Level
    release_s: int | None = None

    @property
    def isolates(self) -> bool:
        return self.level is Level.MANUALLY_SEPARATE_NPU

    def __str__(self) -> str:
        text = f"{self.times} or more episodes in {_span(self.window_s)}"
        if self.isolates:
            until = f"for {_span(self.release_s)}" if self.release_s else "until it is released"
            return f"{text} ask for {self.level}: the chip is isolated {until}"
        until = f"has been clear for over {_span(self.release_s)}" if self.release_s else "clears"
        return f"{text} make it {self.level}, until it {until}"


@dataclass(frozen=True, slots=True)
class DurationRule:
    """A code that stays active for over `fault_s` has `level`, until clear for over `recover_s`."""

    fault_s: int
    recover_s: int
    level: Level

    def __str__(self) -> str:
        return (
            f"lasting over {_span(self.fault_s)} makes it {self.level}, "
            f"until it has been clear for over {_span(self.recover_s)}"
        )


@dataclass(frozen=True, slots=True)
class Customization:
    """What faultCustomization.json sets."""

    frequency: Mapping[int, FrequencyRule]
    duration: Mapping[int, DurationRule]
    boot_s: int


_UNLISTED_NETWORK = Grade(Level.PRE_SEPARATE_NPU, "a network code that the policy does not list")
_UNLISTED_SWITCH = Grade(Level.SUB_HEALTH, "a switch code that the policy does not list")
_UNLISTED_UNRATED = Grade(Level.SEPARATE_NPU, "not listed, and the driver gave no severity")
_UNLISTED_BY_SEVERITY = {
    severity: Grade(level, f"not listed, and the driver's severity is {name}")
    for severity, name, level in (
        (0, "notice", Level.NOT_HANDLE),
        (1, "minor", Level.NOT_HANDLE),
        (2, "major", Level.SEPARATE_NPU),
        (3, "critical", Level.SEPARATE_NPU),
    )
}


@dataclass(frozen=True, slots=True)
class Policy:
    codes: Mapping[int, Grade]
    switch_codes: Mapping[str, Grade]
    frequency: Mapping[int, FrequencyRule]
    duration: Mapping[int, DurationRule]
    boot_s: int  # WaitDeviceResetTime: how long a chip may take to boot after a reset

    def grade(self, code: int, severity: int | None = None) -> Grade:
        """A code's own level. Each is graded alone, so a harmless one never hides another."""
        if listed := self.codes.get(code):
            return listed
        if code in NETWORK_CODES:
            return _UNLISTED_NETWORK
        if severity is None:
            return _UNLISTED_UNRATED
        return _UNLISTED_BY_SEVERITY.get(severity, _UNLISTED_UNRATED)

    def grade_switch(self, code: str) -> Grade:
        """The level of a code as `parse_switch_code` spells it.

        An unlisted one has no severity to go by, and hits every chip of a node: it is shown,
        and stops nothing.
        """
        return self.switch_codes.get(code, _UNLISTED_SWITCH)


def _span(seconds: int) -> str:
    return f"{seconds // 3600} h" if seconds and seconds % 3600 == 0 else f"{seconds} s"
