"""Says how two policies differ, and gives a policy a short hash by which nodes can be compared."""

import hashlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ftbus.codes import format_code
from ftbus_agents.npu.policy.rules import Policy

Aspect = Literal["level", "frequency rule", "duration rule", "boot time"]


class Difference(NamedTuple):
    """One thing that two policies say differently, in words. None: that policy says nothing."""

    code: str
    aspect: Aspect
    old: str | None
    new: str | None


def differences(old: Policy, new: Policy) -> Iterator[Difference]:
    before, after = _statements(old), _statements(new)
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            yield Difference(*key, before.get(key), after.get(key))


def policy_hash(policy: Policy) -> str:
    """Hash what the policy does, so that the same policy in other files has the same hash.

    It does not depend on the words of `differences`, which a later version may change.
    """
    levels = [(code, grade.level.value) for code, grade in sorted(policy.codes.items())]
    switches = [(code, grade.level.value) for code, grade in sorted(policy.switch_codes.items())]
    frequency = [
        (code, rule.times, rule.window_s, rule.level.value, rule.release_s)
        for code, rule in sorted(policy.frequency.items())
    ]
    duration = [
        (code, rule.fault_s, rule.recover_s, rule.level.value)
        for code, rule in sorted(policy.duration.items())
    ]
    text = repr([levels, switches, frequency, duration, policy.boot_s])
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _statements(policy: Policy) -> dict[tuple[str, Aspect], str]:
    said: dict[tuple[str, Aspect], str] = {("", "boot time"): f"{policy.boot_s} s"}
    for switch_code, grade in policy.switch_codes.items():
        said[switch_code, "level"] = grade.level
    for code, grade in policy.codes.items():
        said[format_code(code), "level"] = grade.level
    for code, frequency in policy.frequency.items():
        said[format_code(code), "frequency rule"] = str(frequency)
    for code, duration in policy.duration.items():
        said[format_code(code), "duration rule"] = str(duration)
    return said
