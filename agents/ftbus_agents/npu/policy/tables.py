"""Reads the lists of codes in faultCode.json and SwitchFaultCode.json."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from ftbus.codes import NETWORK_CODES, SWITCH_CODE_CHARS, format_code, parse_switch_code
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.jsonvalues import show
from ftbus_agents.npu.policy.document import PolicyFile
from ftbus_agents.npu.policy.rules import Grade

CodeT = TypeVar("CodeT", int, str)  # a chip's code is a number, and a switch's is text

_NETWORK_LEVELS = (Level.NOT_HANDLE, Level.SUB_HEALTH, Level.PRE_SEPARATE_NPU, Level.SEPARATE_NPU)
NETWORK_LISTS = {f"{level}NetworkCodes": level for level in _NETWORK_LEVELS}
CHIP_LISTS = {
    "NotHandleFaultCodes": Level.NOT_HANDLE,
    "SubHealthFaultCodes": Level.SUB_HEALTH,
    "RestartRequestCodes": Level.RESTART_REQUEST,
    "RestartBusinessCodes": Level.RESTART_BUSINESS,
    "FreeRestartNPUCodes": Level.FREE_RESTART_NPU,
    "RestartNPUCodes": Level.RESTART_NPU,
    "PreSeparateNPUCodes": Level.PRE_SEPARATE_NPU,
    "SeparateNPUCodes": Level.SEPARATE_NPU,
    **NETWORK_LISTS,
}
SWITCH_LISTS = {
    "NotHandleFaultCodes": Level.NOT_HANDLE,
    "SubHealthFaultCodes": Level.SUB_HEALTH,
    "RestartRequestFaultCodes": Level.RESTART_REQUEST,
    "PreSeparateFaultCodes": Level.PRE_SEPARATE_NPU,
    "ResetFaultCodes": Level.SEPARATE_NPU,
    "SeparateFaultCodes": Level.SEPARATE_NPU,
}


class _Listing(NamedTuple, Generic[CodeT]):
    """Says that a code appears at one place, in the list `key`, which gives it `level`."""

    place: str
    code: CodeT
    key: str
    level: Level


def read_chip_table(document: PolicyFile, content: object) -> dict[int, Grade]:
    return _highest_levels(document, _chip_entries(document, content))


def read_switch_table(document: PolicyFile, content: object) -> dict[str, Grade]:
    return _highest_levels(document, _switch_entries(document, content))


def _chip_entries(document: PolicyFile, content: object) -> Iterator[_Listing[int]]:
    for key, codes in document.fields(content, "top level", CHIP_LISTS).items():
        for place, code in document.codes(codes, key):
            level = CHIP_LISTS[key]
            if key in NETWORK_LISTS and code not in NETWORK_CODES:
                document.skip(place, f"{format_code(code)} is not a network code, and is skipped")
                continue
            if code in NETWORK_CODES and level not in _NETWORK_LEVELS:
                document.skip(
                    place,
                    f"the network code {format_code(code)} cannot be {level}, "
                    f"and counts as {Level.NOT_HANDLE}",
                )
                level = Level.NOT_HANDLE
            yield _Listing(place, code, key, level)


def _switch_entries(document: PolicyFile, content: object) -> Iterator[_Listing[str]]:
    for key, codes in document.fields(content, "top level", SWITCH_LISTS).items():
        for place, entry in document.entries(codes, key):
            code = parse_switch_code(entry) if isinstance(entry, str) else None
            if code is None:
                document.skip(
                    place,
                    f"{show(entry)} is not [alarmId,faultId,peer,port] in at most "
                    f"{SWITCH_CODE_CHARS} characters, and is skipped",
                )
                continue
            if code != entry:
                document.note_spelling(place, entry, show(code))
            yield _Listing(place, code, key, SWITCH_LISTS[key])


def _highest_levels(document: PolicyFile, entries: Iterator[_Listing[CodeT]]) -> dict[CodeT, Grade]:
    """Give each code the highest level under which it is listed."""
    grades: dict[CodeT, Grade] = {}
    last_list: dict[CodeT, str] = {}
    for place, code, key, level in entries:
        if code not in grades or level > grades[code].level:
            grades[code] = Grade(level, f"listed under {key} in {document.path.name}")
        if code in last_list:
            name = format_code(code) if isinstance(code, int) else code
            if last_list[code] == key:
                document.note(place, f"{name} is in this list twice")
            else:
                also = f"{name} is also under {last_list[code]}"
                document.note(place, f"{also}; the higher level, {grades[code].level}, applies")
        last_list[code] = key
    if not grades:
        document.note("top level", "the file lists no code, so every code counts as unlisted")
    return grades
