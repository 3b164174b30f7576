"""Reads single values from sysfs, where any file may be absent, refuse a read, or say "N/A".

Paths are strings here, because a large server has thousands of these files to read.
"""

import os
import re
from typing import NamedTuple

_NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,9})?(?!\S)")


class ErrorCounter(NamedTuple):
    """Names a number that only rises, and the symptom that a rise is."""

    code: str
    component: str
    file: str


def text(path: str) -> str:
    """Return a file's content, or nothing if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def number(path: str) -> float | None:
    """Return the number that a file starts with, as in "8.0 GT/s PCIe". An unknown -1 is None."""
    found = _NUMBER.match(text(path))
    return float(found[0]) if found else None


def names(path: str) -> list[str]:
    """List a folder. Only its absence is passed over, or all its devices would seem to be gone."""
    try:
        return sorted(os.listdir(path))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def read_counters(folder: str, component: str, codes: dict[str, str]) -> dict[ErrorCounter, int]:
    """Return those of a folder's counters that can be read. `codes` has each file's symptom."""
    values = {file: number(f"{folder}/{file}") for file in codes}
    return {
        ErrorCounter(codes[file], component, file.rpartition("/")[2]): int(value)
        for file, value in values.items()
        if value is not None
    }
