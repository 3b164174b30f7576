"""Reads the policy that ships with ftbus."""

from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

import msgspec

from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule, Grade, Policy, Rule


class _BuiltinFile(msgspec.Struct):
    """Mirrors builtin.toml. Each string is a list of codes, with spaces between them."""

    levels: dict[Level, str]
    switch_levels: dict[Level, str]
    frequency: list[dict[str, Any]]  # the fields of a rule, and its `codes`
    duration: list[dict[str, Any]]


@cache
def builtin_policy() -> Policy:
    text = (resources.files(__package__) / "builtin.toml").read_text(encoding="utf-8")
    file = msgspec.toml.decode(text, type=_BuiltinFile)
    grades = {level: Grade(level, f"listed as {level} in the built-in policy") for level in Level}
    return Policy(
        codes={
            code: grades[level] for level, codes in file.levels.items() for code in _expand(codes)
        },
        switch_codes={
            code: grades[level]
            for level, codes in file.switch_levels.items()
            for code in codes.split()
        },
        frequency=_rules(FrequencyRule, file.frequency),
        duration=_rules(DurationRule, file.duration),
    )


def _rules(kind: type[Rule], tables: list[dict[str, Any]]) -> dict[int, Rule]:
    return {code: msgspec.convert(rule, kind) for rule in tables for code in _expand(rule["codes"])}


def _expand(codes: str) -> Iterator[int]:
    """Yield each code of a list of hex codes, in which FIRST-LAST is an inclusive range."""
    for span in codes.split():
        first, _, last = span.partition("-")
        yield from range(int(first, 16), int(last or first, 16) + 1)
