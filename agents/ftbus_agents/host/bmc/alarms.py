"""Asks a Huawei BMC for its current alarms, and grades them as MindCluster's NodeD does.

The request, the reply's layout and the default grades are those of NodeD (Ascend/mind-cluster,
component/noded). Its offsets count the completion code, which ipmitool leaves out.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ftbus.errors import InvalidInput
from ftbus.events.catalog.node import Impact
from ftbus.textfile import read_json
from ftbus_agents.host.bmc.ipmi import CommandRejected, Ipmitool
from ftbus_agents.host.bmc.resources import dig
from ftbus_agents.host.bmc.symptoms import SectionReading, Subsystem, state
from ftbus_agents.host.source import CannotRead, Symptom, SymptomKind

_HUAWEI = bytes((0xDB, 0x07, 0x00))  # its IANA enterprise number
_GET_DEVICE_ID = (0x06, 0x01)
_INVALID_COMMAND = 0xC1
_HEADER, _RECORD = struct.Struct("<3sHBx"), struct.Struct("<I5xBB4x")
_MOST_PAGES = 32

# Mildest first, so that a code in two lists gets the worse grade.
_LEVELS = {
    "NotHandleFaultCodes": Impact.NOTE,
    "PreSeparateFaultCodes": Impact.HOLD,
    "SeparateFaultCodes": Impact.ABORT,
}
_PRE_SEPARATE = """
00000003 0000001D 0000001F 00000021 00000099 000000D3 01000017 01000057 01000059 02000007 02000009
0200000B 02000013 02000017 0200001F 02000027 02000029 0200002B 0200002D 0500000D 06000025 08000001
08000003 08000045 0800004B 0800005D 0800006F 08000095 080000C9 080000CF 080000D5 080000D7 080000DB
080000DF 080000E7 080000EB 080000ED 080000F3 0D000001 0D000003 0F000011 120000CD 24000007 2400000D
2400000F 24000011 2800001F 28000053 2C000081 62000006 6200000C
"""
DEFAULT_GRADES = dict.fromkeys(_PRE_SEPARATE.split(), Impact.HOLD) | {"2C000031": Impact.ABORT}

_PCIE_CARD, _NPU = 0x08, 0x56
_DEVICE_TYPES: dict[int, tuple[str, Subsystem]] = {
    0x00: ("CPU", "processor"),
    0x01: ("memory", "memory"),
    0x02: ("disk", "drive"),
    0x03: ("power supply", "power"),
    0x04: ("fan", "fan"),
    0x05: ("disk backplane", "drive"),
    0x06: ("RAID card", "drive"),
    _PCIE_CARD: ("PCIe card", "bus"),
    0x0D: ("NIC", "board"),
    0x0F: ("PCIe riser", "bus"),
    0x10: ("mainboard", "board"),
    0x12: ("chassis", "board"),
    0x24: ("CPU board", "board"),
    0x28: ("cable", "board"),
    0x29: ("port", "board"),
    0x2C: ("system", "board"),
    _NPU: ("NPU", "board"),
    0x59: ("fan module", "fan"),
}


class BmcAlarm(NamedTuple):
    """One current alarm. The BMC numbers devices in its own way, so an NPU's is no physical id."""

    code: str
    device_type: int
    number: int

    def symptom(self, grades: Mapping[str, Impact]) -> Symptom:
        other: tuple[str, Subsystem] = (f"device type {self.device_type:#04x}, number", "board")
        device, subsystem = _DEVICE_TYPES.get(self.device_type, other)
        description = f"Huawei alarm {self.code} on {device} {self.number}"
        if (grade := grades.get(self.code, Impact.NOTE)) is Impact.NOTE:
            return Symptom(f"bmc/alarm/{self.code}", subsystem, SymptomKind.HOLDS, description)
        return state("failed", subsystem, description, grade)


def read_grades(path: Path) -> dict[str, Impact]:
    """Read a NodeDConfiguration.json, or raise InvalidInput."""
    lists = dig(read_json(path), "FaultTypeCode")
    if not (isinstance(lists, dict) and lists):
        raise InvalidInput(f"{path} has no FaultTypeCode, so it is not a NodeDConfiguration.json")
    if unknown := lists.keys() - _LEVELS.keys():
        raise InvalidInput(f"{path}: {min(unknown)[:40]!r} is not one of {', '.join(_LEVELS)}")
    grades = {}
    for level, impact in _LEVELS.items():
        if not isinstance(codes := lists.get(level) or [], list):
            raise InvalidInput(f"{path}: {level} must be a list of codes")
        for code in codes:
            if not (isinstance(code, str) and re.fullmatch("[0-9A-Fa-f]{8}", code)):
                raise InvalidInput(
                    f"{path}: {code!r:.40} in {level} is not a string of 8 hex digits"
                )
            grades[code.upper()] = impact
    return grades


def parse_alarms(reply: bytes) -> tuple[int, list[BmcAlarm]]:
    """Return how many alarms there are in all, and those on this page."""
    if len(reply) >= _HEADER.size:
        vendor, total, count = _HEADER.unpack_from(reply)
        records = reply[_HEADER.size :]
        if vendor == _HUAWEI and len(records) == count * _RECORD.size:
            fields = _RECORD.iter_unpack(records)
            return total, [BmcAlarm(f"{code:08X}", kind, number) for code, kind, number in fields]
    raise CannotRead(f"the BMC's list of alarms has an unknown layout: {reply[:24].hex(' ')}")


class AlarmReader:
    """Reads the alarms. It remembers whether the BMC is Huawei's, and the alarms that it reported.

    Other vendors give the same command number other meanings. So it is sent only to a BMC that
    names Huawei as its maker, or if the site has given NodeD's file, as for a rebranded server.
    """

    def __init__(self, ipmitool: Ipmitool, grades_file: Path | None) -> None:
        self._ipmitool, self._grades_file = ipmitool, grades_file
        self._is_huawei: bool | None = True if grades_file else None
        self._reported: list[BmcAlarm] | None = None

    def read(self, chips_were_reset: bool) -> Iterator[SectionReading]:
        try:
            grades = read_grades(self._grades_file) if self._grades_file else DEFAULT_GRADES
        except InvalidInput as error:
            raise CannotRead(str(error)) from None
        alarms = self._current()
        if chips_were_reset and (before := self._reported) is not None:
            alarms = [a for a in alarms if a in before or a.device_type not in (_NPU, _PCIE_CARD)]
        self._reported = alarms
        yield SectionReading("current", [alarm.symptom(grades) for alarm in alarms])

    def _current(self) -> list[BmcAlarm]:
        if self._is_huawei is None:
            self._is_huawei = self._ipmitool.raw(*_GET_DEVICE_ID)[6:9] == _HUAWEI
        alarms: list[BmcAlarm] = []
        for _ in range(_MOST_PAGES if self._is_huawei else 0):
            first = len(alarms).to_bytes(2, "little")
            try:
                reply = self._ipmitool.raw(0x30, 0x94, *_HUAWEI, 0x40, 0x00, *first, 0x0E, 0xFF)
            except CommandRejected as error:
                # A BMC that has answered before may only be starting, and its alarms must stay.
                if error.completion_code != _INVALID_COMMAND or self._reported is not None:
                    raise
                self._is_huawei = False
                break
            total, page = parse_alarms(reply)
            alarms += page
            if len(alarms) >= total or not page:
                break
        return alarms
