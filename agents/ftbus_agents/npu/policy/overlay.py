"""Reads an overlay: a small TOML file that changes single codes, and leaves all others alone.

Unlike Huawei's files it has no other reader to stay in step with, so any mistake in it is an error.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ftbus import codes
from ftbus.events.catalog.npu import Level
from ftbus.textfile import read_toml
from ftbus_agents.npu.jsonvalues import show
from ftbus_agents.npu.policy import customization, tables
from ftbus_agents.npu.policy.document import PolicyFile, suggestion
from ftbus_agents.npu.policy.rules import Grade, Policy, Rule

_SECTIONS = ("levels", "frequency", "duration")


def read_overlay(document: PolicyFile, policy: Policy) -> Policy:
    sections = document.fields(read_toml(document.path), "top level", _SECTIONS)
    chip_codes, switch_codes = dict(policy.codes), dict(policy.switch_codes)
    for place, code, value in _entries(document, sections, "levels"):
        if isinstance(code, str):
            switch_codes[code] = _grade(document, place, value, tables.SWITCH_LISTS.values())
        else:
            lists = tables.NETWORK_LISTS if code in codes.NETWORK_CODES else tables.CHIP_LISTS
            chip_codes[code] = _grade(document, place, value, lists.values())
    frequency = _with_rules(
        document, sections, "frequency", policy.frequency,
        customization.FREQUENCY_KEYS, customization.frequency_rule,
    )  # fmt: skip
    duration = _with_rules(
        document, sections, "duration", policy.duration,
        customization.DURATION_KEYS, customization.duration_rule,
    )  # fmt: skip
    for finding in document.findings:
        if finding.skipped:
            document.refuse(finding.place, finding.message.replace(" is ignored", ""))
    return replace(
        policy, codes=chip_codes, switch_codes=switch_codes, frequency=frequency, duration=duration
    )


def _entries(
    document: PolicyFile, sections: dict[str, Any], section: str
) -> Iterator[tuple[str, int | str, Any]]:
    """Yield the place, the code and the value of each line of a section."""
    table = sections.get(section, {})
    if not isinstance(table, dict):
        document.refuse("top level", f"{section} must be a section, [{section}]")
    seen: set[int | str] = set()
    for key, value in table.items():
        place = f"[{section}] {show(key)}"
        code = codes.parse_switch_code(key) or codes.parse_code(key)
        if code is None or code in codes.NOT_FAULTS:
            document.refuse(place, "this is not a fault code, such as 80E18005")
        if code in seen:
            document.refuse(place, "this code is given twice, in two spellings")
        seen.add(code)
        yield place, code, value


def _grade(document: PolicyFile, place: str, value: object, allowed: Collection[Level]) -> Grade:
    """Allow only what Huawei's files can say too, so that every policy can be exported."""
    levels = sorted(set(allowed))
    level = {each.lower(): each for each in levels}.get(str(value).strip().lower())
    if level is None:
        hint = suggestion(str(value), levels)
        document.refuse(place, f"{show(value)} is not one of {', '.join(levels)}{hint}")
    return Grade(level, f"set to {level} in {document.path.name}")


def _with_rules(
    document: PolicyFile,
    sections: dict[str, Any],
    section: str,
    before: Mapping[int, Rule],
    keys: Collection[str],
    build: Callable[[dict[str, Any]], Rule],
) -> dict[int, Rule]:
    rules = dict(before)
    for place, code, value in _entries(document, sections, section):
        if isinstance(code, str):
            document.refuse(place, "a switch code can have no rule")
        if value is False:
            rules.pop(code, None)
            continue
        try:
            rules[code] = build(document.fields(value, place, set(keys) - {"EventId"}))
        except customization.BadFieldError as error:
            document.refuse(place, str(error))
    return rules
