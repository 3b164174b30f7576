"""Remembers, outside a SQLite file, how far its commits have got.

SQLite cannot tell a damaged write-ahead log from one that a crash cut short. It drops everything
from the first bad page on, and opens a sound but older database without a word. For a store, that
would lose acknowledged events and use their numbers again. Only a record that is kept elsewhere
can show the loss.

The watermark is written after each commit has been synced, so it is never ahead of a sound
database. It is not synced with each commit, which would double the cost. So after a power loss it
may be a little behind, and then it only proves less.
"""

import contextlib
import os
import struct
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

_RECORD = struct.Struct(">32sqd")
_CHECKSUM_BYTES = 4


class Progress(NamedTuple):
    """How far a database has got. Both numbers only rise while `identity` stays the same."""

    identity: str  # a restored or newly made database has another
    number: int
    clock: float = 0.0


class Watermark:
    """The file `NAME-watermark`, beside the database `NAME`. `last` is what it said when opened."""

    def __init__(self, database: Path) -> None:
        self._path = Path(f"{database}-watermark")
        self._descriptor: int | None = None  # opened by the first commit
        self._is_synced = True
        self.last: Progress | None = None
        saved = b""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            saved = file.read(_RECORD.size + _CHECKSUM_BYTES)
        if saved[_RECORD.size :] and saved == _with_checksum(record := saved[: _RECORD.size]):
            identity, number, clock = _RECORD.unpack(record)
            self.last = Progress(identity.rstrip(b"\0").decode(), number, clock)
            if not database.exists():  # someone has moved it away, in order to start afresh
                self._path.unlink()

    def is_ahead_of(self, found: Progress) -> bool:
        """Whether the database has lost commits that it had once made."""
        return self.last is not None and self.last.identity == found.identity and found < self.last

    def advance(self, reached: Progress) -> None:
        record = _RECORD.pack(reached.identity.encode(), reached.number, reached.clock)
        with contextlib.suppress(OSError):  # the commit stands, even if the disk is now full
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._descriptor, _with_checksum(record), 0)
            self._is_synced = False

    def sync(self) -> None:
        if self._descriptor is not None and not self._is_synced:
            with contextlib.suppress(OSError):
                os.fdatasync(self._descriptor)
                self._is_synced = True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _with_checksum(record: bytes) -> bytes:
    return record + crc32(record).to_bytes(_CHECKSUM_BYTES)
