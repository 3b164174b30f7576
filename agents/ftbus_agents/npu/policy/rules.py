"""Defines a policy as a value, and grades a code by it.

The frequency and duration rules depend on time, so health/chip.py applies them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ftbus.codes import NETWORK_CODES, UB_NODE_DEGRADED
from ftbus.events.catalog.npu import Level

# MindCluster's limits on a frequency rule. They also bound how much history is kept.
LONGEST_WINDOW_S = 864_000
MOST_TIMES = 100
DEFAULT_BOOT_S = 150


class Grade(NamedTuple):
    """Holds a fault's level, and why it has that level."""

    level: Level
    rule: str  # the reason for the level, in words for an operator


@dataclass(frozen=True, slots=True)
class FrequencyRule:
    """Asks for `level` once a chip has had `times` episodes of a code within `window_s`.

    `release_s` is how long the isolation lasts if the rule isolates. Otherwise it is how long the
    code must stay clear before the fault ends.
    """

    times: int
    window_s: int
    level: Level
    release_s: int | None = None

    @property
    def isolates(self) -> bool:
        return self.level is Level.MANUALLY_SEPARATE_NPU

    def __str__(self) -> str:
        text = f"{self.times} or more episodes in {_in_words(self.window_s)}"
        release = _in_words(self.release_s) if self.release_s else None
        if self.isolates:
            until = f"for {release}" if release else "until it is released"
            return f"{text} ask for {self.level}: the chip is isolated {until}"
        until = f"has been clear for over {release}" if release else "clears"
        return f"{text} make it {self.level}, until it {until}"


@dataclass(frozen=True, slots=True)
class DurationRule:
    """Gives `level` to a code that is active for over `fault_s`, until clear for `recover_s`."""

    fault_s: int
    recover_s: int
    level: Level

    def __str__(self) -> str:
        return (
            f"lasting over {_in_words(self.fault_s)} makes it {self.level}, "
            f"until it has been clear for over {_in_words(self.recover_s)}"
        )


Rule = TypeVar("Rule", FrequencyRule, DurationRule)

_UNLISTED_NETWORK = Grade(Level.PRE_SEPARATE_NPU, "a network code that the policy does not list")
_UNLISTED_SWITCH = Grade(Level.SUB_HEALTH, "a switch code that the policy does not list")
# A site's file may be older than this code, which no driver rates and which hits a whole node.
_UNLISTED_UB = Grade(Level.SUB_HEALTH, "a derived code that the policy does not list")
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
    """Holds the level of each listed code, and the rules that can raise a chip code's level."""

    codes: Mapping[int, Grade]
    switch_codes: Mapping[str, Grade]
    frequency: Mapping[int, FrequencyRule]
    duration: Mapping[int, DurationRule]
    # WaitDeviceResetTime: how long a chip may take to boot after a reset.
    boot_s: int = DEFAULT_BOOT_S

    def grade(self, code: int, severity: int | None = None) -> Grade:
        """Return a code's own level. The driver's `severity` decides for one that is not listed.

        Each code is graded alone, so a harmless one never hides another on the same chip.
        """
        if listed := self.codes.get(code):
            return listed
        if code in NETWORK_CODES:
            return _UNLISTED_NETWORK
        if code == UB_NODE_DEGRADED:
            return _UNLISTED_UB
        if severity is None:
            return _UNLISTED_UNRATED
        return _UNLISTED_BY_SEVERITY.get(severity, _UNLISTED_UNRATED)

    def grade_switch(self, code: str) -> Grade:
        """Return the level of a switch code, spelled as `parse_switch_code` spells it.

        An unlisted one has no severity to go by, and hits every chip of a node. So it gets a level
        that shows it and stops nothing.
        """
        return self.switch_codes.get(code, _UNLISTED_SWITCH)


def _in_words(seconds: int) -> str:
    return f"{seconds // 3600} h" if seconds and seconds % 3600 == 0 else f"{seconds} s"
