"""Reads a saved kernel log, in any of the forms of dmesg, journalctl, syslog and /dev/kmsg.

Each line is recognised by itself, so one file may hold several forms and several boots.
"""

import bz2
import calendar
import gzip
import json
import lzma
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from io import BufferedIOBase
from pathlib import Path

from ftbus.errors import InvalidInput
from ftbus_agents.host.kernel.kmsg import (
    FIRST_USER_PRIORITY,
    KernelRecord,
    parse_kmsg,
    with_property,
)

_LONGEST_LINE = 2**16
_UNPACKERS: dict[bytes, Callable[..., BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.LZMAFile,
    b"BZh": bz2.BZ2File,
}
_NOT_TEXT = {
    b"LPKSHHRH": "is a binary journal; save it with `journalctl --file FILE -o json`",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    b"PK\x03\x04": "is a zip archive; unpack it first",
    b"\xff\xfe": "is in UTF-16; convert it with `iconv -f UTF-16`",
}

_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"
_MONTH_NUMBERS = {name: n for n, name in enumerate(_MONTHS.split(), 1)}
_MONTH_NUMBERS |= {f"{n}月": n for n in range(1, 13)}  # as a Chinese locale writes them
_DAY_TIME = (
    rf"(?P<month>{'|'.join(_MONTH_NUMBERS)}) {{1,2}}(?P<day>\d\d?) "
    r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d(?:\.\d{1,9})?)"
)
_DATE, _ZONE = r"\d{4}-\d\d-\d\d", r"(?:Z|[+-]\d\d:?\d\d)?"

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_BOOT_MARK = re.compile(r"-- (?:Reboot|Boot [0-9a-f]{32}) --")
# `dmesg -r` and syslog's wire format give the priority as a number, and `dmesg -x` in words.
_PRIORITY = re.compile(
    r"<(?P<number>\d{1,3})>(?:1 )?"
    r"|(?P<facility>[a-z0-9]{2,8}) *:(?:emerg|alert|crit|err|warn|notice|info|debug) *: "
)
# `dmesg -d` adds the time since the last line, and some kernels add the caller.
_UPTIME = re.compile(r"\[ *(\d{1,10}\.\d{1,9})(?: <[ \d.-]{1,24}>)?\] ?(?:\[ *[TC]\d+\] ?)?")
# `dmesg -H` and `-e` give the minute when it changes, and otherwise the time since the last line.
_RELATIVE = re.compile(
    rf"\[(?:(?P<month>{'|'.join(_MONTH_NUMBERS)}) ?(?P<day>\d\d?) (?P<hour>\d\d):(?P<minute>\d\d)"
    r"| *(?P<delta>[+-]\d{1,10}\.\d{1,9}))\] "
)
_DMESG_DATES = (
    re.compile(rf"\[\S{{1,9}} {{1,2}}{_DAY_TIME} (?P<year>\d{{4}})\] "),
    re.compile(rf"(?P<iso>{_DATE}T\d\d:\d\d:\d\d,\d{{1,9}}{_ZONE}) "),
)
_SYSLOG_DATES = (
    re.compile(rf"{_DAY_TIME} "),
    re.compile(rf"(?P<iso>{_DATE}[T ]\d\d:\d\d:\d\d(?:\.\d{{1,9}})?{_ZONE})[ |]"),
    re.compile(rf"\w{{3}} (?P<iso>{_DATE} \d\d:\d\d:\d\d) \S+ "),  # journalctl's short-full
    re.compile(r"(?P<unix>\d{10}\.\d{6}) "),
)
_KERNEL_TAG = re.compile(
    r"(?:(?P<host>[\w.-]+) )?(?:kern\.\w+ )?kernel(?:: | - - - +)"
    r"|[a-z]+\|kernel\[-\]\|"  # EulerOS parts the time, the priority and the tag with bars
)


class SavedLog:
    """Iterates over a file's records, with None wherever the host has booted anew.

    It holds what the lines so far say about the next: the time, the boot and the host. Times never
    go back. They are Unix times if the file has dates, and else seconds from its first boot.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.time = 0.0  # of the latest line, whoever wrote it
        self.lines = 0
        self.stamped = False  # a line has had a form that is known
        self._saved_at = time.time()
        self._month: tuple[int, int] | None = None  # with its year, for dates that have none
        self._uptime: float | None = None
        self._booted_at = 0.0
        self._boot_id: object = None
        self._rebooted = False
        self._hosts: list[str] = []  # the names that the host has had, in order

    def __iter__(self) -> Iterator[KernelRecord | None]:
        held: KernelRecord | None = None  # until it is known whether a DEVICE= line follows
        for line in self._read_lines():
            if line.startswith(" "):
                held = held and with_property(held, line)
                continue
            if held and held.text:
                yield held
            try:
                held = self._parse(line)
            except InvalidInput:
                raise
            except (ValueError, OverflowError, RecursionError):  # a torn line, or no real date
                held = None
            if self._rebooted:
                self._rebooted = False
                yield None
        if held and held.text:
            yield held

    def _read_lines(self) -> Iterator[str]:
        try:
            status = self.path.stat()
            if stat.S_ISCHR(status.st_mode):
                raise InvalidInput(f"{self.path} is a device; save the log with `dmesg -r > FILE`")
            self._saved_at = status.st_mtime
            with self.path.open("rb") as raw:
                start = raw.peek(8)
                for magic, complaint in _NOT_TEXT.items():
                    if start.startswith(magic):
                        raise InvalidInput(f"{self.path} {complaint}")
                unpack = next((f for m, f in _UNPACKERS.items() if start.startswith(m)), None)
                file = unpack(raw) if unpack else raw
                continued = False
                while data := file.readline(_LONGEST_LINE):
                    # A crash leaves zeros in a file, right before the next boot's first line.
                    data = data.lstrip(b"\0")
                    line = data.decode(errors="replace").rstrip("\r\n").lstrip("\ufeff")
                    if line and not continued:
                        self.lines += 1
                        yield _COLOUR.sub("", line) if "\x1b" in line else line
                    continued = bool(data) and not data.endswith(b"\n")
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidInput(f"cannot read {self.path}: {reason}") from None

    def _parse(self, line: str) -> KernelRecord | None:
        if record := parse_kmsg(line):
            self._set_uptime(record.time)
            self._set_time(self._booted_at + record.time)
            return record._replace(time=self.time)
        if line.startswith(('{"', '{ "')):
            return self._parse_journal_entry(json.loads(line))
        if line.startswith("-- "):  # journalctl's own remarks
            self.stamped = True
            if _BOOT_MARK.match(line):
                self._start_boot()
            return None
        from_kernel = True
        if priority := _PRIORITY.match(line):
            line, number = line[priority.end() :], priority["number"]
            from_kernel = int(number) < FIRST_USER_PRIORITY if number else priority[2] == "kern"
        text = self._strip_stamp(line)
        if not from_kernel or text is None:
            return None
        if text.startswith("Linux version "):
            self._hosts = []  # early in a boot, a host may have its image's name again
            self._start_boot(self._uptime)
        return KernelRecord(text, self.time)

    def _strip_stamp(self, line: str) -> str | None:
        """Take the time from a line, and return the rest if the kernel may have written it."""
        if stamp := _UPTIME.match(line):
            self._set_uptime(float(stamp[1]))
            self._set_time(self._booted_at + float(stamp[1]))
            tag = _KERNEL_TAG.match(line, stamp.end())  # journalctl's short-monotonic
            return line[(tag or stamp).end() :]
        if stamp := _RELATIVE.match(line):
            delta = stamp["delta"]
            self._set_time(self.time + float(delta) if delta else self._unix_time(stamp))
            return line[stamp.end() :]
        for form in _DMESG_DATES:
            if stamp := form.match(line):
                self._set_time(self._unix_time(stamp))
                return line[stamp.end() :]
        for form in _SYSLOG_DATES:
            if stamp := form.match(line):
                self._set_time(self._unix_time(stamp))
                if not (tag := _KERNEL_TAG.match(line, stamp.end())):
                    return None
                self._set_host(tag["host"])
                if uptime := _UPTIME.match(line, tag.end()):
                    self._set_uptime(float(uptime[1]))
                return line[(uptime or tag).end() :]
        # `dmesg -t` stamps nothing. Among stamped lines, this is the rest of someone's message.
        return None if self.stamped else line

    def _parse_journal_entry(self, entry: dict[str, object]) -> KernelRecord | None:
        if "__REALTIME_TIMESTAMP" not in entry:
            return None
        self._set_time(int(str(entry["__REALTIME_TIMESTAMP"])) / 1e6)
        if (boot_id := entry.get("_BOOT_ID")) != self._boot_id:
            self._boot_id = boot_id
            self._start_boot()
        if entry.get("_TRANSPORT") != "kernel" or entry.get("SYSLOG_FACILITY", "0") != "0":
            return None
        self._set_host(str(entry.get("_HOSTNAME", "")))
        message = entry.get("MESSAGE")
        if isinstance(message, list) and all(isinstance(byte, int) for byte in message):
            message = bytes(message).decode(errors="replace")  # how it gives what is not UTF-8
        device = str(entry.get("_KERNEL_DEVICE", ""))
        return KernelRecord(message, self.time, device=device) if isinstance(message, str) else None

    def _unix_time(self, stamp: re.Match[str]) -> float:
        """Return the time of a stamp. One without a zone is read as UTC, as only spans matter."""
        fields = stamp.groupdict()
        if "unix" in fields:
            return float(fields["unix"])
        if "iso" in fields:
            moment = datetime.fromisoformat(fields["iso"])
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        month = _MONTH_NUMBERS[fields["month"]]
        year = int(fields["year"]) if "year" in fields else self._year_of(month)
        day, hour, minute = int(fields["day"]), int(fields["hour"]), int(fields["minute"])
        second = float(fields.get("second", 0))
        return calendar.timegm((year, month, day, hour, minute, 0)) + second

    def _year_of(self, month: int) -> int:
        """Guess the year that syslog leaves out, from the file's date and the turns of the year."""
        if self._month is None:
            saved = time.gmtime(self._saved_at + 86400)  # a day's room for the time zone
            self._month = saved.tm_year - (month > saved.tm_mon), month
        year, before = self._month
        year += (before - month > 6) - (before == 1 and month == 12)
        self._month = year, month
        return year

    def _set_time(self, moment: float) -> None:
        self.stamped = True
        self.time = max(self.time, moment)

    def _set_uptime(self, uptime: float) -> None:
        # The clocks of different CPUs disagree a little, so only a long step back is a boot.
        if self._uptime is not None and uptime < min(self._uptime / 2, self._uptime - 10):
            self._start_boot()
        self._uptime = uptime

    def _start_boot(self, uptime: float | None = None) -> None:
        self._rebooted, self._uptime = True, uptime
        self._booted_at = self.time - (uptime or 0)

    def _set_host(self, name: str | None) -> None:
        """Refuse a central syslog's file. A host may be renamed, but not back and forth."""
        if not name or name.startswith("localhost") or self._hosts[-1:] == [name]:
            return
        if name in self._hosts:
            raise InvalidInput(
                f"{self.path} mixes the kernel logs of several hosts, such as {name!r} and "
                f"{self._hosts[-1]!r}; pick one host's lines with grep"
            )
        self._hosts = [*self._hosts[-1000:], name]
