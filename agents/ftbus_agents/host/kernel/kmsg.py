"""Parses the records of /dev/kmsg, and reads them from that device.

The format is given in Linux's Documentation/ABI/testing/dev-kmsg.
"""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from ftbus_agents.host.source import CannotRead

# The kernel's own messages have facility 0, which it never grants to user space.
FIRST_USER_PRIORITY = 8

_HEADER = re.compile(r"(\d{1,4}),(\d{1,20}),(\d{1,20}),([^;,]*)[^;]*;")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_KMSG = os.makedev(1, 11)
_READ_BYTES = 8192  # a record that does not fit into the buffer is lost


class KernelRecord(NamedTuple):
    """One message of the kernel."""

    text: str  # empty if user space wrote it: then only its time and its number count
    time: float  # seconds since the boot, until its reader puts it on the clock of its symptoms
    sequence: int = 0
    fragment: bool = False  # it is only a part of a line
    device: str = ""  # such as +pci:0000:01:00.0


def parse_kmsg(line: str) -> KernelRecord | None:
    """Return the record that starts with this line, or None if the line starts none."""
    if not (header := _HEADER.match(line)):
        return None
    priority, sequence, microseconds, flag = header.groups()
    text = line[header.end() :] if int(priority) < FIRST_USER_PRIORITY else ""
    if "\\x" in text:
        raw = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text.encode())
        text = raw.decode(errors="replace")
    return KernelRecord(text, int(microseconds) / 1e6, int(sequence), flag in ("c", "+"))


def with_property(record: KernelRecord, line: str) -> KernelRecord:
    """Return the record with what one of the indented lines after it says."""
    if line.startswith(" DEVICE="):
        return record._replace(device=line.removeprefix(" DEVICE="))
    return record


class KmsgReader:
    """Holds /dev/kmsg open, and so a position in the log. It starts at the oldest record.

    A named pipe with the same records will also do, since nothing may write to the real log.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unfinished = b""
        try:
            found = path.stat()
            # Some container runtimes put the console here, whose input must not be taken.
            is_pipe = stat.S_ISFIFO(found.st_mode)
            if found.st_rdev != _KMSG and not is_pipe:
                raise CannotRead(f"{path} is not the kernel's log device")
            # A pipe would be at its end whenever it had no writer.
            self.descriptor = os.open(path, os.O_NONBLOCK | (os.O_RDWR if is_pipe else os.O_RDONLY))
        except OSError as error:
            hint = "; the agent needs CAP_SYSLOG" if isinstance(error, PermissionError) else ""
            raise CannotRead(f"cannot open {path}: {error.strerror}{hint}") from None

    def read(self, most: int) -> list[KernelRecord]:
        """Return the records that wait. If there are fewer than `most`, that was all of them."""
        records: list[KernelRecord] = []
        while len(records) < most:
            try:
                data = os.read(self.descriptor, _READ_BYTES)
            except BlockingIOError:
                break
            except BrokenPipeError:  # an overrun, which the next record's number will show
                continue
            except OSError as error:
                raise CannotRead(f"cannot read {self._path}: {error.strerror}") from None
            if not data:
                break
            whole, _, rest = (self._unfinished + data).rpartition(b"\n")
            self._unfinished = rest[:_READ_BYTES]
            for line in whole.decode(errors="replace").split("\n"):
                if record := parse_kmsg(line):
                    records.append(record)
                elif records:
                    records[-1] = with_property(records[-1], line)
        return records

    def close(self) -> None:
        os.close(self.descriptor)
