"""Reads faultCustomization.json, with the ranges and defaults of MindCluster's device plugin."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.jsonvalues import show, whole_number
from ftbus_agents.npu.policy.codes import format_code
from ftbus_agents.npu.policy.document import Document, suggestion
from ftbus_agents.npu.policy.rules import (
    DEFAULT_BOOT_S,
    LONGEST_WINDOW_S,
    MOST_TIMES,
    Customization,
    DurationRule,
    FrequencyRule,
)

Rule = TypeVar("Rule", FrequencyRule, DurationRule)

SECTIONS = ("GraceTolerance", "FaultFrequency", "FaultDuration")
_GRACE = {  # the least, the most and the default
    "WaitProcessReadCMTime": (5, 90, 30),
    "WaitDeviceResetTime": (60, 180, DEFAULT_BOOT_S),
    "WaitFaultSelfHealingTime": (1, 30, 15),
}
_RETIRED_GRACE_KEY = "WaitFlushingCMTime"
_FREQUENCY_KEYS = ("EventId", "TimeWindow", "Times", "FaultHandling", "ReleaseTimeWindow")
_DURATION_KEYS = ("EventId", "FaultTimeout", "RecoverTimeout", "FaultHandling")


class _UnusableError(Exception):
    """A field is missing or out of range."""


def read_customization(document: Document, content: object) -> Customization:
    sections = document.fields(content, "top level", SECTIONS)
    return Customization(
        boot_s=_grace(document, sections.get("GraceTolerance", {}))["WaitDeviceResetTime"],
        frequency=_rules(document, sections, "FaultFrequency", _FREQUENCY_KEYS, _frequency_rule),
        duration=_rules(document, sections, "FaultDuration", _DURATION_KEYS, _duration_rule),
    )


def _grace(document: Document, content: object) -> dict[str, int]:
    given = document.fields(content, "GraceTolerance", [*_GRACE, _RETIRED_GRACE_KEY])
    if _RETIRED_GRACE_KEY in given:
        document.note("GraceTolerance", f"{_RETIRED_GRACE_KEY} is no longer used")
    values = {}
    for key, (low, high, default) in _GRACE.items():
        try:
            values[key] = _number(given, key, low, high, default)
        except _UnusableError as error:
            document.skip("GraceTolerance", f"{error}; the default, {default}, applies")
            values[key] = default
    return values


def _rules(
    document: Document,
    sections: dict[str, Any],
    section: str,
    keys: Sequence[str],
    build: Callable[[dict[str, Any]], Rule],
) -> dict[int, Rule]:
    """The first valid rule for each code."""
    rules: dict[int, Rule] = {}
    for place, entry in document.entries(sections.get(section, []), section):
        given = document.fields(entry, place, keys)
        if given.get("EventId") == []:
            document.note(place, "EventId is empty, so the rule applies to no code")
            continue
        try:
            codes = list(document.codes(_required(given, "EventId"), f"{place}.EventId"))
            rule = build(given)
        except _UnusableError as error:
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


def _frequency_rule(given: dict[str, Any]) -> FrequencyRule:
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


def _duration_rule(given: dict[str, Any]) -> DurationRule:
    level = _level(given)
    if level is Level.MANUALLY_SEPARATE_NPU:
        raise _UnusableError(f"a duration rule cannot ask for {level}")
    return DurationRule(
        fault_s=_number(given, "FaultTimeout", 0, 600, default=0),
        recover_s=_number(given, "RecoverTimeout", 0, 86_400, default=0),
        level=level,
    )


def _required(given: dict[str, Any], key: str) -> Any:
    if key not in given:
        raise _UnusableError(f"{key} is missing")
    return given[key]


def _number(
    given: dict[str, Any], key: str, low: int, high: int, default: int | None = None
) -> int:
    if key not in given and default is not None:
        return default
    number = whole_number(_required(given, key))
    if number is None or not low <= number <= high:
        raise _UnusableError(f"{key} is {show(given[key])}, not a whole number in {low}..{high}")
    return number


def _level(given: dict[str, Any]) -> Level:
    name = _required(given, "FaultHandling")
    try:
        return Level(str(name).strip())
    except ValueError:
        hint = suggestion(str(name), list(Level))
        raise _UnusableError(f"FaultHandling is {show(name)}, not a level{hint}") from None
