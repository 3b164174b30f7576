"""Reads the policy that ships with ftbus."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, TypeVar

from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy.rules import DEFAULT_BOOT_S, DurationRule, FrequencyRule, Grade, Policy

Rule = TypeVar("Rule", FrequencyRule, DurationRule)


@cache
def builtin_policy() -> Policy:
    text = (resources.files(__package__) / "builtin.toml").read_text(encoding="utf-8")
    facts = tomllib.loads(text)
    grades = {level: Grade(level, f"listed as {level} in the built-in policy") for level in Level}
    return Policy(
        codes={
            code: grades[Level(level)]
            for level, codes in facts["levels"].items()
            for code in _expand(codes)
        },
        switch_codes={
            code: grades[Level(level)]
            for level, codes in facts["switch_levels"].items()
            for code in codes.split()
        },
        frequency=_rules(FrequencyRule, facts["frequency"]),
        duration=_rules(DurationRule, facts["duration"]),
        boot_s=DEFAULT_BOOT_S,
    )


def _rules(kind: type[Rule], tables: list[dict[str, Any]]) -> dict[int, Rule]:
    rules = {}
    for table in tables:
        codes, level = _expand(table.pop("codes")), Level(table.pop("level"))
        rules.update(dict.fromkeys(codes, kind(level=level, **table)))
    return rules


def _expand(codes: str) -> Iterator[int]:
    for span in codes.split():
        first, _, last = span.partition("-")
        yield from range(int(first, 16), int(last or first, 16) + 1)
