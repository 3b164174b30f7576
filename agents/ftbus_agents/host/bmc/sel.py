"""Parses the IPMI system event log (SEL), and pairs each assertion with its end. It does no I/O.

The words are ipmitool's, and the offsets those of the IPMI specification's tables 42-2 and 42-3.
An event that is not listed here, such as "Presence detected", is no fault.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from ftbus_agents.host.bmc.symptoms import Subsystem, Trouble, state
from ftbus_agents.host.source import Symptom, SymptomKind

# By the sensor's type, which begins its name.
_SUBSYSTEMS: dict[str, Subsystem] = {
    "Temperature": "temperature",
    "Voltage": "voltage",
    "Fan": "fan",
    "Cooling Device": "fan",
    "Power Supply": "power",
    "Power Unit": "power",
    "Processor": "processor",
    "Memory": "memory",
    "Drive Slot": "drive",
    "Critical Interrupt": "bus",
}
_MOST_ASSERTIONS = 256
_ENTRY = re.compile(r"([0-9a-fA-F]{1,4}) ?\|(.*)")
_DATES = ("%m/%d/%Y %H:%M:%S", "%m/%d/%y %H:%M:%S", "%Y-%m-%d %H:%M:%S")


class Meaning(NamedTuple):
    """What an event says about its sensor's part."""

    trouble: Trouble | None
    # The bit of the sensor's reading that is set while this lasts. None: it is a one-off, such as
    # a machine check, after which the sensor tells nothing.
    bit: int | None = None
    # A sensor is in just one state of such a set, so each of them ends the one before.
    one_of: str | None = None


def _one_of(name: str, states: dict[str, Trouble | None]) -> dict[str, Meaning]:
    return {event: Meaning(states[event], bit, name) for bit, event in enumerate(states)}


_GENERIC = {
    **_one_of(
        "prediction",
        {"predictive failure deasserted": None, "predictive failure asserted": "warning"},
    ),
    **_one_of(
        "severity",
        {
            "transition to ok": None,
            "transition to non-critical from ok": "warning",
            "transition to critical from less severe": "failed",
            "transition to non-recoverable from less severe": "failed",
            "transition to non-critical from more severe": "warning",
            "transition to critical from non-recoverable": "failed",
            "transition to non-recoverable": "failed",
        },
    ),
    **_one_of(
        "redundancy",
        {
            "fully redundant": None,
            "redundancy lost": "redundancy-lost",
            "redundancy degraded": "warning",
            "non-redundant: sufficient from redundant": "redundancy-lost",
            "non-redundant: sufficient from insufficient": "redundancy-lost",
            "non-redundant: insufficient resources": "insufficient",
            "redundancy degraded from fully redundant": "warning",
            "redundancy degraded from non-redundant": "warning",
        },
    ),
}
_SPECIFIC: dict[str, dict[str, Meaning]] = {
    "Power Supply": {
        "failure detected": Meaning("failed", 1),
        "predictive failure": Meaning("warning", 2),
        "power supply ac lost": Meaning("failed", 3),
        "ac lost or out-of-range": Meaning("failed", 4),
        "ac out-of-range, but present": Meaning("warning", 5),
    },
    # Its "AC lost" is left out: that tells of an outage which is over, or the host would not run.
    "Power Unit": {
        "failure detected": Meaning("failed", 6),
        "predictive failure": Meaning("warning", 7),
    },
    "Processor": {
        "ierr": Meaning("failed"),
        "thermal trip": Meaning("failed"),
        "frb1/bist failure": Meaning("failed"),
        "sm bios uncorrectable cpu-complex error": Meaning("failed"),
        "uncorrectable machine check exception": Meaning("failed"),
        "correctable machine check error": Meaning("corrected"),
    },
    "Memory": {
        "correctable ecc": Meaning("corrected"),
        "uncorrectable ecc": Meaning("failed"),
        "parity": Meaning("failed"),
        "memory scrub failed": Meaning("failed"),
        "memory device disabled": Meaning("warning"),
        "correctable ecc logging limit reached": Meaning("warning"),
    },
    "Drive Slot": {
        "drive fault": Meaning("failed", 1),
        "predictive failure": Meaning("warning", 2),
        "in critical array": Meaning("redundancy-lost", 5),
        "in failed array": Meaning("insufficient", 6),
    },
    "Critical Interrupt": {
        "pci perr": Meaning("warning"),
        "pci serr": Meaning("warning"),
        "bus correctable error": Meaning("corrected"),
        "bus uncorrectable error": Meaning("warning"),
        "bus fatal error": Meaning("failed"),
    },
}
# In the order of their bits.
_THRESHOLDS = [
    f"{side} {level}"
    for side in ("lower", "upper")
    for level in ("non-critical", "critical", "non-recoverable")
]
# A slow fan or a hot part is a danger. A fast fan or a cold part is not.
_DANGEROUS_SIDES = {"fan": ("lower",), "temperature": ("upper",), "voltage": ("lower", "upper")}


class SelEntry(NamedTuple):
    """One line of `ipmitool sel list`. An OEM record has no sensor, and means nothing here."""

    id: int
    when: str  # the date and time as printed, which may be "Pre-Init" and a count of seconds
    sensor: str = ""  # such as "Power Supply #0x51"
    event: str = ""
    asserted: bool = True

    @property
    def sensor_type(self) -> str:
        return next((each for each in _SUBSYSTEMS if self.sensor.startswith(each)), "")

    @property
    def time(self) -> float | None:
        date_and_time = " ".join(self.when.split()[:2])
        for form in _DATES:
            with suppress(ValueError):
                return datetime.strptime(date_and_time, form).replace(tzinfo=UTC).timestamp()
        return None


def parse_sel(lines: Iterable[str]) -> Iterator[SelEntry]:
    """Yield the entries that `sel list` or `sel elist` has printed, and pass over other lines."""
    for line in lines:
        if found := _ENTRY.match(" ".join(line.split())):  # a pasted log has other spaces
            number, cells = int(found[1], 16), [cell.strip()[:120] for cell in found[2].split("|")]
            if len(cells) >= 5 and cells[4] in ("Asserted", "Deasserted"):
                date, time, sensor, event, direction = cells[:5]
                yield SelEntry(number, f"{date} {time}", sensor, event, direction == "Asserted")
            else:
                yield SelEntry(number, " ".join(cells[:2]))


class SelAssertion(msgspec.Struct):
    """An event that tells of trouble, and that nothing has ended yet."""

    sensor: str
    subject: str  # what must be deasserted to end it
    event: str
    subsystem: Subsystem
    trouble: Trouble
    bit: int | None
    confirmed: bool = False  # the sensor showed it when it was last read

    @property
    def sensor_number(self) -> int | None:
        found = re.search(r"#0x([0-9a-f]{2})$", self.sensor)
        return int(found[1], 16) if found else None

    def symptom(self) -> Symptom:
        symptom = state(self.trouble, self.subsystem, f"{self.sensor}: {self.event}")
        return replace(symptom, latched=self.bit is None)


def pair(assertions: list[SelAssertion], entries: Iterable[SelEntry]) -> list[Symptom]:
    """Open and end `assertions` in place. Return the corrected errors, which are only counted."""
    corrected = []
    for entry in entries:
        if not (understood := _understand(entry)):
            continue
        subject, meaning, asserted = understood
        subsystem = _SUBSYSTEMS[entry.sensor_type]
        if meaning.trouble == "corrected":
            if asserted:
                code, description = f"bmc/corrected/{subsystem}", f"{entry.sensor}: {entry.event}"
                corrected.append(Symptom(code, subsystem, SymptomKind.OCCURRED, description))
            continue
        for earlier in [a for a in assertions if (a.sensor, a.subject) == (entry.sensor, subject)]:
            # Of a set of states, the one left may be deasserted after the next has been asserted.
            if asserted or earlier.bit == meaning.bit:
                assertions.remove(earlier)
        if asserted and meaning.trouble:
            assertions.append(
                SelAssertion(
                    entry.sensor, subject, entry.event, subsystem, meaning.trouble, meaning.bit
                )
            )
            del assertions[:-_MOST_ASSERTIONS]
    return corrected


def _understand(entry: SelEntry) -> tuple[str, Meaning, bool] | None:
    """Return what an entry is about, what that means, and whether it begins rather than ends."""
    if not (sensor_type := entry.sensor_type):
        return None
    subsystem = _SUBSYSTEMS[sensor_type]
    event = entry.event.lower().partition(" (")[0]  # ipmitool adds a vendor's details in brackets
    threshold, _, direction = event.partition(" going ")
    if threshold in _THRESHOLDS:
        side, level = threshold.split()
        is_return = direction == ("high" if side == "lower" else "low")
        if is_return and not entry.asserted:
            return None
        is_danger = level != "non-critical" and side in _DANGEROUS_SIDES.get(subsystem, ())
        meaning = Meaning("failed" if is_danger else "warning", _THRESHOLDS.index(threshold))
        return threshold, meaning, entry.asserted and not is_return
    if known := _SPECIFIC.get(sensor_type, {}).get(event) or _GENERIC.get(event):
        return known.one_of or event, known, entry.asserted
    return None
