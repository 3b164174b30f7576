"""Explains what a policy makes of one code, and what would follow from that."""

from dataclasses import dataclass
from typing import NamedTuple

from ftbus import codes
from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.jsonvalues import show
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule, Grade, Policy


class LevelEffects(NamedTuple):
    """Says in words what each part of ftbus does about a fault of one level."""

    job: str
    scheduler: str = "does nothing"
    reset_controller: str = "does nothing"


EFFECTS = {
    Level.NOT_HANDLE: LevelEffects("runs on"),
    Level.SUB_HEALTH: LevelEffects("is told, and runs on", "prefers other chips"),
    Level.RESTART_REQUEST: LevelEffects(
        "is told, and may redo its step",
        reset_controller="resets the group if the fault is still open after 30 s",
    ),
    Level.RESTART_BUSINESS: LevelEffects(
        "aborts",
        "restarts the job on chips with no open fault",
        "resets the group if the fault is still open 15 s after the job's processes end",
    ),
    Level.FREE_RESTART_NPU: LevelEffects(
        "runs on", "puts no new work on the reset group", "resets the group once it is idle"
    ),
    Level.RESTART_NPU: LevelEffects(
        "aborts", "reschedules the job", "evacuates the group, resets, verifies and returns it"
    ),
    Level.PRE_SEPARATE_NPU: LevelEffects(
        "runs on", "puts no new work on the chip", "calls an operator if it lasts"
    ),
    Level.SEPARATE_NPU: LevelEffects(
        "aborts",
        "reschedules the job, and holds the chip until the code clears",
        "calls an operator",
    ),
    Level.MANUALLY_SEPARATE_NPU: LevelEffects(
        "aborts",
        "reschedules the job, and holds the chip until `ftbus node release --chip N`",
        "isolates the chip, and calls an operator",
    ),
}

_DERIVES = {
    codes.UB_PORT_DOWN: "20001002, or 20000002 if every chip has it",
    codes.UBOE_PORT_DOWN: "110000002, or 110001024 if both bonded ports are down",
}


@dataclass(frozen=True, slots=True)
class CodeExplanation:
    """Holds a code's own grade under a policy, and the rules that could raise it."""

    code: str
    track: str
    grade: Grade
    duration: DurationRule | None = None
    frequency: FrequencyRule | None = None


def explain_code(policy: Policy, text: str) -> CodeExplanation:
    """Explain a chip or switch code as a user typed it. Raises InvalidInput if it is neither."""
    if switch_code := codes.parse_switch_code(text):
        return CodeExplanation(switch_code, "switch", policy.grade_switch(switch_code))
    code = codes.parse_code(text)
    if code is None:
        raise InvalidInput(
            f"{show(text)} is not a fault code: give hex digits, such as 80E18005, "
            "or a switch code, such as '[0x00f103b0,155907,na,na]'"
        )
    if code in codes.NOT_FAULTS:
        grade = Grade(Level.NOT_HANDLE, "not a fault under any policy, and never reported")
        return CodeExplanation(codes.format_code(code), "chip", grade)
    grade = policy.grade(code)
    if (mild := policy.grade(code, severity=0)) != grade:
        rule = f"not listed; if the driver rates it notice or minor, it is {mild.level} instead"
        grade = Grade(grade.level, rule)
    if code in _DERIVES:
        grade = Grade(
            grade.level, f"{grade.rule}; on an Ascend 950 it also raises {_DERIVES[code]}"
        )
    duration, frequency = policy.duration.get(code), policy.frequency.get(code)
    return CodeExplanation(
        codes.format_code(code), codes.track_of(code), grade, duration, frequency
    )
