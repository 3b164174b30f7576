"""What a policy makes of one code, and what would follow."""

from dataclasses import dataclass
from typing import NamedTuple

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.jsonvalues import show
from ftbus_agents.npu.policy.codes import (
    NETWORK_CODES,
    NOT_FAULTS,
    format_code,
    parse_code,
    parse_switch_code,
)
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule, Grade, Policy


class Effects(NamedTuple):
    job: str
    scheduler: str = "does nothing"
    reset_controller: str = "does nothing"


EFFECTS = {
    Level.NOT_HANDLE: Effects("runs on"),
    Level.SUB_HEALTH: Effects("is told, and runs on", "prefers other chips"),
    Level.RESTART_REQUEST: Effects(
        "is told, and may redo its step",
        reset_controller="resets the group if the fault is still open after 30 s",
    ),
    Level.RESTART_BUSINESS: Effects(
        "aborts",
        "restarts the job on chips with no open fault",
        "resets the group if the fault is still open 15 s after the job's processes end",
    ),
    Level.FREE_RESTART_NPU: Effects(
        "runs on", "puts no new work on the reset group", "resets the group once it is idle"
    ),
    Level.RESTART_NPU: Effects(
        "aborts", "reschedules the job", "evacuates the group, resets, verifies and returns it"
    ),
    Level.PRE_SEPARATE_NPU: Effects(
        "runs on", "puts no new work on the chip", "calls an operator if it lasts"
    ),
    Level.SEPARATE_NPU: Effects(
        "aborts",
        "reschedules the job, and holds the chip until the code clears",
        "calls an operator",
    ),
    Level.MANUALLY_SEPARATE_NPU: Effects(
        "aborts",
        "reschedules the job, and holds the chip until `ftbus node release`",
        "isolates the chip, and calls an operator",
    ),
}


@dataclass(frozen=True, slots=True)
class Explanation:
    code: str
    track: str
    grade: Grade
    duration: DurationRule | None = None
    frequency: FrequencyRule | None = None


def explain_code(policy: Policy, text: str) -> Explanation:
    if switch_code := parse_switch_code(text):
        return Explanation(switch_code, "switch", policy.grade_switch(switch_code))
    code = parse_code(text)
    if code is None:
        raise InvalidInput(
            f"{show(text)} is not a fault code: give hex digits, such as 80E18005, "
            "or a switch code, such as '[0x00f103b0,155907,na,na]'"
        )
    if code in NOT_FAULTS:
        grade = Grade(Level.NOT_HANDLE, "not a fault under any policy, and never reported")
        return Explanation(format_code(code), "chip", grade)
    grade = policy.grade(code)
    if (mild := policy.grade(code, severity=0)) != grade:
        rule = f"not listed; if the driver rates it notice or minor, it is {mild.level} instead"
        grade = Grade(grade.level, rule)
    return Explanation(
        format_code(code),
        "network" if code in NETWORK_CODES else "chip",
        grade,
        policy.duration.get(code),
        policy.frequency.get(code),
    )
