"""Turns the kernel's messages into symptoms. It does no I/O.

The patterns of `rules.toml` find single lines. This file adds what they cannot say: which lines
belong to one incident, what a machine check's status means, and whom an OOM kill has hit.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ftbus_agents.host.kernel.kmsg import KernelRecord
from ftbus_agents.host.source import PatternMatch, Symptom, SymptomKind, Victim

Matcher = Callable[[Sequence[str]], list[PatternMatch | None]]

# One incident prints many lines of these codes, so those of a few seconds are counted once.
_BURSTS = ("disk/", "filesystem/", "gpu/", "kernel/", "nfs/", "npu/")
_BURST_S = 5.0
_LONGEST_BOOT_S = 30.0
_LONGEST_REPORT_S = 2.0
_MOST_REMEMBERED = 4096

# The bits of a machine check's status, from volume 3 of Intel's manual.
_UNCORRECTED = 1 << 61
_MEMORY_MASK, _MEMORY_CONTROLLER = 0xEF80, 0x0080
_POISON_CONSUMED = (0x0134, 0x0150)  # a load or a fetch has hit memory that was marked as bad

_SECTION = re.compile(r"\[Hardware Error\]: +(?:section[_ ]type: (.*)|device_id: ([0-9a-f:.]+))")
_FIRMWARE_CODES = {
    ("memory", "corrected"): "memory/corrected",
    ("memory", "recoverable"): "memory/uncorrected",
    ("processor", "corrected"): "cpu/corrected",
    ("processor", "recoverable"): "cpu/uncorrected",
    ("PCIe", "corrected"): "pcie/corrected",
    ("PCIe", "recoverable"): "pcie/non-fatal",
    ("PCIe", "fatal"): "pcie/fatal",
}
_OOM_CONTEXT = re.compile(
    r"oom-kill:constraint=(?P<constraint>\w+),.*?,task_memcg=(?P<cgroup>.*?),task=.*,"
    r"pid=(?P<pid>\d{1,9}),uid=(?P<uid>\d{1,10})$"
    r"|Task in (?P<old_cgroup>/.*?) killed as a result of limit of "
    r"|Memory cgroup out of memory: Kill process "
)


@dataclass
class _FirmwareReport:
    """A report whose severity has been read, and whose next lines may name the part."""

    severity: str
    time: float
    part: str = ""


class KernelMessages:
    """Holds what the earlier messages of one boot mean for the later ones."""

    def __init__(self, match: Matcher) -> None:
        self._match = match
        self._fragments: list[str] = []  # the pieces of the current line that have matched nothing
        self._in_fragment = False
        self._booted_at: float | None = None  # if the log has the start of the boot
        self._booting = False  # no program has run yet
        self._ports_up: set[str] = set()
        self._counted_at: dict[tuple[str, str], float] = {}
        self._report: _FirmwareReport | None = None
        self._oom: re.Match[str] | None = None

    @property
    def incomplete(self) -> bool:
        """Whether a symptom waits for further lines. Call `flush` if none come."""
        return self._report is not None

    def read(self, records: Sequence[KernelRecord]) -> list[Symptom]:
        records = [record for record in records if record.text]
        matches = self._match([record.text for record in records]) if records else []
        symptoms: list[Symptom] = []
        for record, match in zip(records, matches, strict=True):
            if self._report:
                symptoms += self._continue_report(self._report, record)
            record, match = self._join_fragments(record, match)
            if match is None:
                self._take_context(record)
            elif match.builtin:
                symptoms += filter(self._is_new_incident, self._interpret(record, match))
            else:
                symptoms.append(_symptom(record, match))
        return symptoms

    def flush(self, address: str = "unknown") -> list[Symptom]:
        """End the firmware's report that is being read, if there is one."""
        report, self._report = self._report, None
        if report is None:
            return []
        code = _FIRMWARE_CODES.get((report.part, report.severity), f"firmware/{report.severity}")
        if self._is_booting(report.time):
            code = "firmware/previous-boot"
        component = f"pci/{address}" if code.startswith("pcie/") else code.partition("/")[0]
        seen = f"the firmware reports a {report.severity} {report.part or 'hardware'} error"
        return [Symptom(code, component, SymptomKind.OCCURRED, seen, time=report.time)]

    def _join_fragments(
        self, record: KernelRecord, match: PatternMatch | None
    ) -> tuple[KernelRecord, PatternMatch | None]:
        """Try a piece of a line together with those before it, so that nothing has to wait.

        Kernels disagree on whether the flag marks a line's first piece or its later ones, so each
        of the pieces may be the start.
        """
        earlier = self._fragments[-7:] if record.fragment or self._in_fragment else []
        self._fragments, self._in_fragment = [*earlier, record.text], record.fragment
        if match is None and earlier:
            lines = ["".join(self._fragments[start:]) for start in range(len(earlier))]
            for line, match in zip(lines, self._match(lines), strict=True):
                if match:
                    record = record._replace(text=line)
                    break
        if match:
            self._fragments = []
        return record, match

    def _take_context(self, record: KernelRecord) -> None:
        if record.text.startswith("Linux version "):
            self._booted_at, self._booting = record.time, True
        elif record.text.startswith("Freeing unused kernel"):
            self._booting = False
        elif context := _OOM_CONTEXT.match(record.text):
            old_pair = self._oom and self._oom["old_cgroup"] and not context.lastgroup
            self._oom = self._oom if old_pair else context

    def _is_booting(self, time: float) -> bool:
        """A booting kernel prints the errors that were left in the hardware, also by the BIOS."""
        return self._booting and time - (self._booted_at or 0) < _LONGEST_BOOT_S

    def _continue_report(self, report: _FirmwareReport, record: KernelRecord) -> list[Symptom]:
        if record.time - report.time > _LONGEST_REPORT_S:
            return self.flush()
        if not (found := _SECTION.search(record.text)):
            return []
        section, address = found.groups()
        if address:
            return self.flush(address)
        report.part = next((part for part, _ in _FIRMWARE_CODES if part in section), "")
        return [] if report.part == "PCIe" else self.flush()

    def _interpret(self, record: KernelRecord, match: PatternMatch) -> list[Symptom]:
        """Return what a line means, by the named groups of the built-in pattern that it has."""
        symptom, groups = _symptom(record, match), match.groups
        if "severity" in groups:
            earlier = self.flush()
            self._report = _FirmwareReport(groups["severity"], record.time)
            return earlier
        if "status" in groups:
            booting = self._is_booting(record.time)
            code = "firmware/previous-boot" if booting else _machine_check(groups["status"])
            return [replace(symptom, code=code, component=code.partition("/")[0])]
        if "count" in groups:
            count = int(groups["count"])
            return [replace(symptom, count=count)] if count else []
        if "pid" in groups:
            return [self._oom_kill(symptom, match)]
        if match.code.startswith("pcie/"):
            named = record.device.removeprefix("+pci:") if "+pci:" in record.device else "unknown"
            return [replace(symptom, component=f"pci/{groups.get('address', named)}")]
        if "block" in groups:
            return _file_system(symptom, groups["block"])
        if "chip" in groups:
            return [replace(symptom, device=int(groups["chip"]))]
        if "server" in groups:
            return [replace(symptom, shared=symptom.component)]
        if "port" in groups and "ended" in groups:
            self._ports_up.add(groups["port"])
        elif "port" in groups and self._booted_at is not None:
            # Some drivers announce each uncabled port as down.
            return [symptom] if groups["port"] in self._ports_up else []
        return [symptom]

    def _oom_kill(self, symptom: Symptom, match: PatternMatch) -> Symptom:
        pid, uid = match.groups["pid"], match.groups.get("uid")
        context, self._oom = self._oom, None
        own_limit, cgroup = "limit" in match.groups, None
        if context and context["pid"] in (pid, None):
            own_limit = context["constraint"] in ("CONSTRAINT_MEMCG", None)
            cgroup, uid = context["cgroup"] or context["old_cgroup"], context["uid"] or uid
        why = "its cgroup reached its memory limit" if own_limit else "the node ran out of memory"
        return replace(
            symptom,
            description=f"the kernel killed process {pid} ({match.groups.get('name')}): {why}",
            victim=Victim(int(pid), None if uid is None else int(uid), cgroup),
        )

    def _is_new_incident(self, symptom: Symptom) -> bool:
        if symptom.victim or not symptom.code.startswith(_BURSTS):
            return True
        key, time = (symptom.code, symptom.component), symptom.time or 0.0
        if symptom.kind is SymptomKind.ENDED:
            self._counted_at.pop(key, None)
            return True
        if key in self._counted_at and 0 <= time - self._counted_at[key] < _BURST_S:
            return False
        if len(self._counted_at) >= _MOST_REMEMBERED:
            self._counted_at.clear()
        self._counted_at[key] = time
        return True


def _symptom(record: KernelRecord, match: PatternMatch) -> Symptom:
    kind = SymptomKind.ENDED if match.builtin and "ended" in match.groups else SymptomKind.OCCURRED
    return Symptom(match.code, match.component, kind, record.text, time=record.time)


def _machine_check(hexadecimal: str) -> str:
    status = int(hexadecimal, 16)
    in_memory = status & _MEMORY_MASK == _MEMORY_CONTROLLER
    if not status & _UNCORRECTED:
        return "memory/corrected" if in_memory else "cpu/corrected"
    in_memory = in_memory or status & 0xEFFF in _POISON_CONSUMED
    return "memory/uncorrected" if in_memory else "cpu/uncorrected"


def _file_system(symptom: Symptom, block: str) -> list[Symptom]:
    if block.startswith(("loop", "nbd", "rbd", "ram", "zram")):  # an image, or a pod's volume
        return []
    if symptom.code == "filesystem/error":
        return [symptom]
    # The error that has led to the remount is the same incident.
    return [replace(symptom, code="filesystem/error", kind=SymptomKind.ENDED), symptom]
