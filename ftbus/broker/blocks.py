"""Stores events in checksummed blocks, since a row for each would be most of a commit's cost."""

import sqlite3
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgpack

from ftbus.broker.state import StoredEvent
from ftbus.database import Damaged, checksum, intact
from ftbus.events.raw import RawEvent
from ftbus.wire.frames import pack

SCHEMA = """
    CREATE TABLE blocks (
        last INTEGER PRIMARY KEY, stored REAL NOT NULL, crc INTEGER NOT NULL, events BLOB NOT NULL)
"""

_BLOCK_BYTES = 8 * 1024
_KEY = struct.Struct(">qd")  # a block's last seq and its time, which the checksum covers too
_MOST_PROBES = 1024


class EventBlock(NamedTuple):
    """Consecutive events that were stored at the same moment, and share one row."""

    seqs: range
    stored: float
    events: list[bytes]
    size: int


class EventsUnreadable(Damaged):
    """The events from `first` to `last` are lost."""

    def __init__(self, first: int, last: int, reason: str) -> None:
        super().__init__(reason)
        self.first, self.last = first, last


def append(database: sqlite3.Connection, appended: Sequence[StoredEvent]) -> None:
    database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", _rows(appended))


def _rows(appended: Sequence[StoredEvent]) -> Iterator[tuple[int, float, int, bytes]]:
    block: list[bytes] = []
    room, last = _BLOCK_BYTES, appended[0].event
    for each in appended:
        if room <= 0 or each.event.stored != last.stored:
            yield _row(block, last)
            block, room = [], _BLOCK_BYTES
        block.append(each.data)
        room -= len(each.data)
        last = each.event
    yield _row(block, last)


def _row(block: list[bytes], last: RawEvent) -> tuple[int, float, int, bytes]:
    data = pack(block)
    return last.seq, last.stored, checksum(data, _KEY.pack(last.seq, last.stored)), data


def read_block(database: sqlite3.Connection, seq: int, head: int) -> EventBlock:
    """Return the block that holds the event `seq`.

    Raises EventsUnreadable if it is damaged. The blocks after it are then probed, so that one
    error covers the whole damaged stretch.
    """
    try:
        return _read_block(database, seq)
    except EventsUnreadable as damage:
        for _ in range(_MOST_PROBES):
            try:
                if damage.last < head:
                    _read_block(database, damage.last + 1)
                break
            except EventsUnreadable as more:
                damage.last = more.last
        damage.last = min(damage.last, head)
        raise


def _read_block(database: sqlite3.Connection, seq: int) -> EventBlock:
    query = "SELECT last, stored, crc, events FROM blocks WHERE last >= ? ORDER BY last LIMIT 1"
    last = seq
    try:
        if row := database.execute(query, [seq]).fetchone():
            last, stored, crc, data = row
            intact(crc, data, f"the block with event {seq}", _KEY.pack(last, stored))
            events = msgpack.unpackb(data)
            seqs = range(last + 1 - len(events), last + 1)
            if seq in seqs:
                return EventBlock(seqs, stored, events, len(data))
            last = seqs.start - 1
    except (Damaged, sqlite3.DatabaseError, struct.error) as error:
        raise EventsUnreadable(seq, max(seq, last), str(error)) from None
    raise EventsUnreadable(seq, max(seq, last), f"event {seq} is missing")


def verify(database: sqlite3.Connection, seqs: range) -> None:
    """Read every block that holds one of these events. Raises EventsUnreadable."""
    seq = seqs.start
    while seq in seqs:
        seq = _read_block(database, seq).seqs.stop
