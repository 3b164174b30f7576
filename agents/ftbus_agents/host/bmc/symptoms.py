"""Gives Redfish, the event log and Huawei's alarms one vocabulary, and merges what they see.

The three name a part differently, as in "PSU 2", "#0x52" and device 2, and nothing maps one name to
another. So a fault's component is a subsystem, such as the fans, and its description lists the
parts. A dead fan is then one fault and one page, however many of the three report it.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from ftbus.events.catalog.node import Impact
from ftbus_agents.host.rules import read_builtin_rules
from ftbus_agents.host.source import Symptom, SymptomKind

RULES_FILE = Path(__file__).with_name("rules.toml")
SUMMARY = "bmc/summary"

Subsystem = Literal[
    "power", "fan", "temperature", "voltage", "memory", "processor", "drive", "bus", "board"
]
# "insufficient" is a lost function: too few parts of a redundant group are left.
Trouble = Literal["warning", "failed", "redundancy-lost", "insufficient", "corrected"]


class SectionReading(NamedTuple):
    """What has just been read in one section of the BMC, such as Redfish's drives."""

    section: str
    symptoms: list[Symptom]
    error: str | None = None  # why some of it could not be read


def state(
    trouble: Trouble, subsystem: Subsystem, description: str, impact: Impact | None = None
) -> Symptom:
    code = f"bmc/{trouble}/{subsystem}"
    return Symptom(code, subsystem, SymptomKind.HOLDS, description, impact=impact)


def merge(symptoms: Iterable[Symptom]) -> list[Symptom]:
    """Join the states that have one code and component. Occurrences pass through."""
    merged: list[Symptom] = []
    states: dict[tuple[str, str], list[Symptom]] = {}
    for symptom in symptoms:
        if symptom.kind is SymptomKind.HOLDS:
            states.setdefault((symptom.code, symptom.component), []).append(symptom)
        else:
            merged.append(symptom)
    if any(code.startswith(("bmc/failed/", "bmc/insufficient/")) for code, _ in states):
        states.pop((SUMMARY, "system"), None)  # a part explains it
    for alike in states.values():
        description = "; ".join(dict.fromkeys(each.description for each in alike))
        count = max(each.count for each in alike)
        joined = replace(alike[0], description=description, count=count, impact=_worst(alike))
        merged.append(replace(joined, latched=any(each.latched for each in alike)))
    return merged


def _worst(alike: list[Symptom]) -> Impact | None:
    """Return the grade of Huawei's worst alarm, unless it would soften what others have seen."""
    grades = [each.impact for each in alike if each.impact is not None]
    if not grades:
        return None
    if len(grades) < len(alike):
        rules = read_builtin_rules(RULES_FILE)
        if any(rule.code == alike[0].code and rule.grade > max(grades) for rule in rules):
            return None
    return max(grades)
