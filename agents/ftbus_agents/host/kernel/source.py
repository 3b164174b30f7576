"""The source that follows /dev/kmsg, and scans saved logs."""

import itertools
import select
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftbus.errors import InvalidInput
from ftbus_agents.host.kernel.kmsg import KernelRecord, KmsgReader
from ftbus_agents.host.kernel.messages import KernelMessages
from ftbus_agents.host.kernel.saved import SavedLog
from ftbus_agents.host.mounts.table import watched_mounts
from ftbus_agents.host.source import (
    CannotRead,
    HostReport,
    HostSource,
    HostView,
    Symptom,
    SymptomKind,
)
from ftbus_agents.host.sysfs.devices import ChipSlots, is_attached_disk
from ftbus_agents.host.sysfs.ports import is_excused_port
from ftbus_agents.host.values import SettingsTable

_BATCH = 256
_NEXT_LINE_S = 0.04  # a serial console slows the lines of one report to about a hundred a second
_HEARTBEAT_S = 120.0  # by then the driver has long reported the chip itself, if it is still lost


class KernelSource(HostSource[SettingsTable]):
    """Holds the cursor, which is the number of the next record that has not been judged.

    After a restart it reads on from there, and after a reboot from the boot's first record. At its
    very first start it passes over all that is already in the log: an error of months ago, which
    someone may long have dealt with, must not drain a node on the day that ftbus is installed.
    """

    name = "kernel"
    rules_file = Path(__file__).with_name("rules.toml")
    scan_forms = ("kernel-log",)

    def __init__(
        self, host: HostView, settings: SettingsTable, note: Any = None, rebooted: bool = False
    ) -> None:
        super().__init__(host, settings)
        self._path = host.root / "dev/kmsg"
        self._reader: KmsgReader | None = None
        self._messages = KernelMessages(host.match)
        self._slots = ChipSlots(host)
        self._first_start = note is None
        kept = {} if rebooted or note is None else note
        self._cursor: int = kept.get("cursor", 0)
        self._lost_chips: dict[str, float] = dict(kept.get("lost_chips", {}))  # and since when
        self._in_backlog = True
        self._noted: Any = None
        self._note_due = 0.0

    def why_absent(self) -> str | None:
        return None if self._path.exists() else f"there is no {self._path}"

    def fileno(self) -> int | None:
        return self._reader.descriptor if self._reader else None

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader, self._in_backlog = None, True

    def read(self) -> HostReport:
        reader = self._reader = self._reader or KmsgReader(self._path)
        try:
            records = reader.read(_BATCH)
            symptoms = self._judge(records)
            while self._messages.incomplete and len(records) < _BATCH:
                if not select.select([reader.descriptor], [], [], _NEXT_LINE_S)[0]:
                    symptoms += self._messages.flush()
                following = reader.read(_BATCH)
                records += following
                symptoms += self._judge(following)
        except CannotRead:
            self.close()
            raise
        more = len(records) >= _BATCH
        if not more:
            self._first_start = self._in_backlog = False
        placed = [found for each in _merged(symptoms) if (found := self._place(each))]
        placed += self._hand_over_lost_chips()
        return HostReport(placed, note=self._note(urgent=bool(placed)), more=more)

    def _judge(self, records: Sequence[KernelRecord]) -> list[Symptom]:
        """Return the symptoms of the records that are new, and move the cursor past them."""
        now, uptime = time.time(), time.monotonic()
        new, lost = [], 0
        for record in records:
            if self._in_backlog and record.sequence < self._cursor:
                continue
            lost += max(0, record.sequence - self._cursor)
            self._cursor = record.sequence + 1
            # The log's clock drifts, so it dates only what was written while nobody was reading.
            age_s = max(0, uptime - record.time) if self._in_backlog else 0
            new.append(record._replace(time=now - age_s))
        if self._first_start:
            return []
        symptoms = self._messages.read(new)
        if lost:
            seen = f"{lost:,} records were overwritten before they could be read"
            symptoms.append(Symptom("kernel/overrun", "kernel", SymptomKind.OCCURRED, seen))
        return symptoms

    def _place(self, symptom: Symptom) -> Symptom | None:
        """Add what this host knows of the part that a symptom names, or drop a false alarm."""
        name, sys = symptom.component.partition("/")[2], str(self.host.root / "sys")
        if symptom.code.startswith("pcie/"):
            return self._slots.place(symptom, name)
        if symptom.code == "disk/io-error" and is_attached_disk(sys, name):
            return None
        if symptom.code == "nic/link-lost" and is_excused_port(sys, name):
            return replace(symptom, kind=SymptomKind.ENDED)
        if symptom.code == "filesystem/read-only" and self._is_unwatched(symptom.component):
            return replace(symptom, code="filesystem/error")
        if symptom.code == "npu/heartbeat-lost":
            self._lost_chips[symptom.component] = symptom.time or time.time()
        return symptom

    def _is_unwatched(self, component: str) -> bool:
        """Whether a file system is known not to be the node's own, as a pod's volume is not."""
        if not (self.host.root / "sys/class/block").is_dir():
            return False
        return all(mount.component != component for mount in watched_mounts(self.host.root))

    def _hand_over_lost_chips(self) -> list[Symptom]:
        """End the log's faults about lost chips. The chip's own code knows when it is back."""
        now = time.time()
        due = [chip for chip, since in self._lost_chips.items() if abs(now - since) > _HEARTBEAT_S]
        for chip in due:
            del self._lost_chips[chip]
        return [Symptom("npu/heartbeat-lost", chip, SymptomKind.ENDED) for chip in due]

    def _note(self, urgent: bool) -> Any:
        """Return the cursor if it is worth a write. Lines that meant nothing can be read twice."""
        note = {"cursor": self._cursor, "lost_chips": dict(self._lost_chips)}
        if self._first_start or note == self._noted:
            return None
        if not urgent and time.monotonic() < self._note_due:
            return None
        self._noted, self._note_due = note, time.monotonic() + self.every_s / 2
        return note

    def scan(self, form: str, path: Path) -> Iterable[HostReport]:
        log, messages = SavedLog(path), KernelMessages(self.host.match)
        batch: list[KernelRecord] = []
        recognised = False
        for record in log:
            if record:
                batch.append(record)
                recognised |= record.text.startswith("Linux version ")
            if record is None or len(batch) >= 8 * _BATCH:
                symptoms, batch = messages.read(batch), []
                recognised |= bool(symptoms)
                yield HostReport(symptoms)
            if record is None:
                yield HostReport(messages.flush())
                yield HostReport(new_boot=True, time=log.time)
                messages = KernelMessages(self.host.match)
        symptoms = messages.read(batch) + messages.flush()
        if log.lines and not (log.stamped or recognised or symptoms):
            raise InvalidInput(
                f"{path} has no line in a form of dmesg, journalctl, syslog or /dev/kmsg, "
                "and none that matches a rule; "
                "save the log with `dmesg -r` or `journalctl -k -o short-iso`"
            )
        # Quiet times run until the file's last line, whatever that says.
        yield HostReport(symptoms, time=log.time)


def _merged(symptoms: Iterable[Symptom]) -> Iterator[Symptom]:
    """Make one symptom of a run of like ones, so that a flood costs the agent's loop little."""
    for _, run in itertools.groupby(
        symptoms, lambda each: (each.code, each.component, each.kind, each.time, each.victim)
    ):
        first, *others = run
        yield replace(first, count=first.count + sum(each.count for each in others))
