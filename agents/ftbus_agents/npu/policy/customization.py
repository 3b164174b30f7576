"""Reads faultCustomization.json, with the ranges and defaults of MindCluster's device plugin."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ftbus.codes import format_code
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.jsonvalues import show, whole_number
from ftbus_agents.npu.policy.document import PolicyFile, suggestion
from ftbus_agents.npu.policy.rules import (
    DEFAULT_BOOT_S,
    LONGEST_WINDOW_S,
    MOST_TIMES,
    DurationRule,
    FrequencyRule,
    Policy,
    Rule,
)

SECTIONS = ("GraceTolerance", "FaultFrequency", "FaultDuration")
BOOT_KEY = "WaitDeviceResetTime"
# The least, the most and the default seconds of each key of GraceTolerance.
GRACE_TIMES = {
    "WaitProcessReadCMTime": (5, 90, 30),
    BOOT_KEY: (60, 180, DEFAULT_BOOT_S),
    "WaitFaultSelfHealingTime": (1, 30, 15),
}
_RETIRED_GRACE_KEY = "WaitFlushingCMTime"
FREQUENCY_KEYS = ("EventId", "TimeWindow", "Times", "FaultHandling", "ReleaseTimeWindow")
DURATION_KEYS = ("EventId", "FaultTimeout", "RecoverTimeout", "FaultHandling")


class BadFieldError(Exception):
    """A field is missing or out of range, so its rule is dropped or its default applies."""


def read_customization(document: PolicyFile, content: object, policy: Policy) -> Policy:
    """Return the policy with its frequency rules, duration rules and boot time replaced."""
    sections = document.fields(content, "top level", SECTIONS)
    return replace(
        policy,
        boot_s=_boot_time(document, sections.get("GraceTolerance", {})),
        frequency=_rules(document, sections, "FaultFrequency", FREQUENCY_KEYS, frequency_rule),
        duration=_rules(document, sections, "FaultDuration", DURATION_KEYS, duration_rule),
    )


def _boot_time(document: PolicyFile, content: object) -> int:
    """Check the GraceTolerance section, and return the one value in it that ftbus uses."""
    given = document.fields(content, "GraceTolerance", [*GRACE_TIMES, _RETIRED_GRACE_KEY])
    if _RETIRED_GRACE_KEY in given:
        document.note("GraceTolerance", f"{_RETIRED_GRACE_KEY} is no longer used")
    seconds = {}
    for key, (low, high, default) in GRACE_TIMES.items():
        try:
            seconds[key] = _number(given, key, low, high, default)
        except BadFieldError as error:
            document.skip("GraceTolerance", f"{error}; the default, {default}, applies")
            seconds[key] = default
    return seconds[BOOT_KEY]


def _rules(
    document: PolicyFile,
    sections: dict[str, Any],
    section: str,
    keys: Sequence[str],
    build: Callable[[dict[str, Any]], Rule],
) -> dict[int, Rule]:
    """Read one section of rules, and return the first valid rule for each code."""
    rules: dict[int, Rule] = {}
    for place, entry in document.entries(sections.get(section, []), section):
        given = document.fields(entry, place, keys)
        if given.get("EventId") == []:
            document.note(place, "EventId is empty, so the rule applies to no code")
            continue
        try:
            codes = list(document.codes(_required(given, "EventId"), f"{place}.EventId"))
            rule = build(given)
        except BadFieldError as error:
            document.skip(place, f"{error}; the rule is dropped")
            continue
        if isinstance(rule, FrequencyRule) and not (rule.isolates or rule.release_s):
            document.note(
                place,
                "with no ReleaseTimeWindow the level ends when the code clears; "
                "MindCluster's newest plugin drops such a rule",
            )
        for where, code in codes:
            if code not in rules:
                rules[code] = rule
            elif rules[code] == rule:
                document.note(where, f"{format_code(code)} is given this rule twice")
            else:
                document.skip(where, f"{format_code(code)} has an earlier rule, which wins")
    return rules


def frequency_rule(given: dict[str, Any]) -> FrequencyRule:
    level = _level(given)
    release = given.get("ReleaseTimeWindow")
    never = level is Level.MANUALLY_SEPARATE_NPU and whole_number(release) == 0
    return FrequencyRule(
        times=_number(given, "Times", 1, MOST_TIMES),
        window_s=_number(given, "TimeWindow", 60, LONGEST_WINDOW_S),
        level=level,
        release_s=(
            None if release is None or never else _number(given, "ReleaseTimeWindow", 60, 2**32)
        ),
    )


def duration_rule(given: dict[str, Any]) -> DurationRule:
    level = _level(given)
    if level is Level.MANUALLY_SEPARATE_NPU:
        raise BadFieldError(f"a duration rule cannot ask for {level}")
    return DurationRule(
        fault_s=_number(given, "FaultTimeout", 0, 600, default=0),
        recover_s=_number(given, "RecoverTimeout", 0, 86_400, default=0),
        level=level,
    )


def _required(given: dict[str, Any], key: str) -> Any:
    if key not in given:
        raise BadFieldError(f"{key} is missing")
    return given[key]


def _number(
    given: dict[str, Any], key: str, low: int, high: int, default: int | None = None
) -> int:
    """Return a field as a whole number from `low` to `high`. With no default it is required."""
    if key not in given and default is not None:
        return default
    number = whole_number(_required(given, key))
    if number is None or not low <= number <= high:
        raise BadFieldError(f"{key} is {show(given[key])}, not a whole number in {low}..{high}")
    return number


def _level(given: dict[str, Any]) -> Level:
    name = _required(given, "FaultHandling")
    try:
        return Level(str(name).strip())
    except ValueError:
        hint = suggestion(str(name), list(Level))
        raise BadFieldError(f"FaultHandling is {show(name)}, not a level{hint}") from None
