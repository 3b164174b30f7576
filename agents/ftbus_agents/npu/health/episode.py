"""One open fault: what keeps it open, and which level it has.

A fault is open while any of these holds:

- its code is active in the driver;
- it is being shown for a moment, since it was a one-off alarm or is flapping;
- a duration or frequency rule has raised its level, and it has not been clear for long enough.
"""

from dataclasses import dataclass

from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule, Grade, Policy

_MILLISECOND = 0.001
_MENDED_BY_RESET = frozenset(
    {Level.RESTART_REQUEST, Level.RESTART_BUSINESS, Level.FREE_RESTART_NPU, Level.RESTART_NPU}
)


@dataclass(slots=True)
class Episode:
    """These fields are saved as they are: a change here is a change of the saved format."""

    code: int
    first: float
    last: float
    since: float  # when the code last became active, or clear
    active: bool = False
    description: str = ""
    alarms: int = 0
    severity: int | None = None  # the worst that an alarm gave
    health: int | None = None  # the chip's, at the last poll that listed the code
    shown_until: float | None = None
    one_off: bool = False
    lasted: bool = False  # the duration rule is on
    repeats: int = 1
    repeated: bool = False  # the frequency rule is on
    # The chip has not answered of late. Until it does, no time-out raises or ends this fault.
    unconfirmed: bool = False
    reset: bool = False  # the chip has been reset since the code was last seen

    def grade(self, policy: Policy) -> Grade:
        raised = [Grade(rule.level, str(rule)) for rule in self._raising(policy)]
        if raised and not self.active and self.shown_until is None:
            return max(raised)
        own = policy.grade(self.code, self.health if self.severity is None else self.severity)
        return max(own, *raised, key=lambda grade: grade.level) if raised else own

    def isolation(self, policy: Policy) -> FrequencyRule | None:
        """The rule that asks for the chip to be isolated, if one does."""
        rule = policy.frequency.get(self.code) if self.repeated else None
        return rule if rule and rule.isolates else None

    def has_just_lasted(self, policy: Policy, now: float) -> bool:
        rule = policy.duration.get(self.code)
        return bool(rule and self.active and not self.lasted and self._longer(rule.fault_s, now))

    def expire(self, policy: Policy, now: float) -> bool:
        """Let go of whatever has run out, and say whether the fault is over."""
        if self.shown_until is not None and now >= self.shown_until:
            self.shown_until, self.one_off = None, False
        if self.active:
            return False
        held = False
        for rule in self._raising(policy):
            mended = self.reset and rule.level in _MENDED_BY_RESET
            if (hold_s := _hold_s(rule)) is None:
                continue
            if not mended and not self._longer(hold_s, now):
                held = True
            elif isinstance(rule, DurationRule):
                self.lasted = False
            else:
                self.repeated = False
        return not held and self.shown_until is None

    def deadlines(self, policy: Policy) -> list[float]:
        if self.unconfirmed:
            return []
        if self.active:
            rule = None if self.lasted else policy.duration.get(self.code)
            waits: list[int | None] = [rule.fault_s] if rule else []
        else:
            waits = [_hold_s(rule) for rule in self._raising(policy)]
        due = [self.since + wait + _MILLISECOND for wait in waits if wait is not None]
        return due if self.shown_until is None else [*due, self.shown_until]

    def _raising(self, policy: Policy) -> list[DurationRule | FrequencyRule]:
        rules: list[DurationRule | FrequencyRule] = []
        if self.lasted and (duration := policy.duration.get(self.code)):
            rules.append(duration)
        frequency = policy.frequency.get(self.code) if self.repeated else None
        if frequency and not frequency.isolates:
            rules.append(frequency)
        return rules

    def _longer(self, seconds: int, now: float) -> bool:
        """Strictly longer, in whole milliseconds, as MindCluster compares."""
        return round((now - self.since) * 1000) > seconds * 1000


def _hold_s(rule: DurationRule | FrequencyRule) -> int | None:
    return rule.recover_s if isinstance(rule, DurationRule) else rule.release_s
