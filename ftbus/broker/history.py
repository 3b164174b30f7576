"""The stored events, and an index of them. docs/operations.md has the format.

A commit only appends. Its events go into a few blocks, since a row for each would cost more than
all else that the broker does. An index in SQLite would change a page for each node in the commit,
so the newest events are indexed in memory, and that index is written once for each segment.
"""

import bisect
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

import msgpack

from ftbus.broker.state import Header, Stored
from ftbus.database import Damaged, intact
from ftbus.events.filters import Filter
from ftbus.events.raw import RawEvent
from ftbus.wire.events import read
from ftbus.wire.frames import pack

SCHEMA = """
    CREATE TABLE blocks (
        last INTEGER PRIMARY KEY, stored REAL NOT NULL, crc INTEGER NOT NULL, events BLOB NOT NULL);
    CREATE TABLE mentions (
        segment INTEGER NOT NULL, term TEXT NOT NULL, crc INTEGER NOT NULL, offsets BLOB NOT NULL,
        PRIMARY KEY (segment, term)) WITHOUT ROWID
"""
# Part of the format: segment k holds the events from k * SEGMENT_EVENTS + 1.
SEGMENT_EVENTS = 16_384

_INDEXED = ("job", "node", "name")
_BLOCK_BYTES = 32 * 1024
# These bound the work of one search, so that a replay delays nobody.
_SEARCH_EVENTS = 1024
_SEARCH_LOOKUPS = 256
_INDEXED_CHOICES = 16


class Unreadable(Damaged):
    """The events from `first` to `last` are lost."""

    def __init__(self, first: int, last: int, reason: str) -> None:
        super().__init__(reason)
        self.first, self.last = first, last


class _Block(NamedTuple):
    seqs: range
    events: list[bytes]


class History:
    """Its writes are part of the caller's transaction. If that fails, make another."""

    def __init__(self, database: sqlite3.Connection, header: Header) -> None:
        self._database = database
        self._trimmed = header.trimmed
        self._segment = header.head // SEGMENT_EVENTS
        self._newest: dict[str, defaultdict[str, list[int]]] = {
            field: defaultdict(list) for field in _INDEXED
        }
        self._index([read(data) for _, data in self.events(_unindexed(header))])

    def append(self, appended: Sequence[Stored]) -> None:
        self._database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", _rows(appended))
        events = [each.event for each in appended]
        while events and (end := (self._segment + 1) * SEGMENT_EVENTS) <= events[-1].seq:
            count = end - events[0].seq + 1
            self._index(events[:count])
            self._seal()
            events = events[count:]
        self._index(events)

    def _index(self, events: Sequence[RawEvent]) -> None:
        start = self._segment * SEGMENT_EVENTS
        jobs, nodes, names = self._newest.values()
        for event in events:
            offset = event.seq - start
            names[event.name.lower()].append(offset)
            if event.job is not None:
                jobs[event.job.lower()].append(offset)
            if event.node is not None:
                nodes[event.node.lower()].append(offset)

    def _seal(self) -> None:
        rows = (
            (self._segment, f"{field}={value}", crc32(data := pack(offsets)), data)
            for field, values in self._newest.items()
            for value, offsets in sorted(values.items())
        )
        self._database.executemany("INSERT INTO mentions VALUES (?, ?, ?, ?)", rows)
        for values in self._newest.values():
            values.clear()
        self._segment += 1

    def trim(self, seq: int) -> None:
        """A block or a segment goes with its last event."""
        if seq > self._trimmed:
            self._database.execute("DELETE FROM blocks WHERE last <= ?", [seq])
            self._database.execute(
                "DELETE FROM mentions WHERE segment < ?", [seq // SEGMENT_EVENTS]
            )
            self._trimmed = seq

    def search(self, wanted: Filter, after: int, head: int) -> tuple[Sequence[int], int]:
        """The next few seqs after `after` that may match, and the last seq that this covers."""
        for field, values in wanted.texts:
            if field in _INDEXED and len(values) <= _INDEXED_CHOICES:
                return self._look_up(field, values, after, head)
        end = min(head, after + _SEARCH_EVENTS)
        return range(after + 1, end + 1), end

    def _look_up(
        self, field: str, values: frozenset[str], after: int, head: int
    ) -> tuple[Sequence[int], int]:
        first = after // SEGMENT_EVENTS
        segments = range(first, self._segment + 1)[: _SEARCH_LOOKUPS // len(values)]
        found: list[int] = []
        for segment in segments:
            start = segment * SEGMENT_EVENTS
            for value in values:
                offsets = self._mentions(segment, field, value)
                skip = bisect.bisect_right(offsets, after - start)
                found += [start + offset for offset in offsets[skip : skip + _SEARCH_EVENTS]]
            if len(found) >= _SEARCH_EVENTS:
                found = sorted(set(found))[:_SEARCH_EVENTS]
                return found, found[-1]
        return sorted(set(found)), min(head, segments.stop * SEGMENT_EVENTS)

    def _mentions(self, segment: int, field: str, value: str) -> Sequence[int]:
        if segment == self._segment:
            return self._newest[field].get(value, ())
        try:
            row = self._database.execute(
                "SELECT crc, offsets FROM mentions WHERE segment = ? AND term = ?",
                [segment, f"{field}={value}"],
            ).fetchone()
            return list(msgpack.unpackb(intact(row[0], row[1], "its index"))) if row else ()
        except (Damaged, sqlite3.DatabaseError):
            return range(1, SEGMENT_EVENTS + 1)  # slower, but nothing is missed

    def events(self, seqs: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        """Raises Unreadable on reaching one that is."""
        return _events(self._database, seqs)

    def last_before(self, time: float, header: Header) -> int:
        """The last seq that was stored before `time`, or where the kept history begins."""

        def stored(seq: int) -> float:
            query = "SELECT stored FROM blocks WHERE last >= ? ORDER BY last LIMIT 1"
            return float(self._database.execute(query, [seq]).fetchone()[0])

        kept = range(header.trimmed + 1, header.head + 1)
        if not kept or stored(kept[0]) >= time:
            return header.trimmed
        return header.trimmed + bisect.bisect_left(kept, time, key=stored)


def verify_ends(database: sqlite3.Connection, header: Header) -> None:
    kept = range(header.trimmed + 1, header.head + 1)
    (last,) = database.execute("SELECT max(last) FROM blocks").fetchone()
    if last != (header.head if kept else None):
        raise Damaged(f"it should hold events {kept.start} to {header.head}")
    for _ in _events(database, [*kept[:1], *kept[-1:], *_unindexed(header)]):
        pass


def verify_all(database: sqlite3.Connection, header: Header) -> None:
    verify_ends(database, header)
    for _ in _events(database, range(header.trimmed + 1, header.head + 1)):
        pass
    for crc, offsets in database.execute("SELECT crc, offsets FROM mentions"):
        intact(crc, offsets, "its index")


def _unindexed(header: Header) -> range:
    """The kept events of the segment that is not yet full."""
    start = header.head // SEGMENT_EVENTS * SEGMENT_EVENTS
    return range(max(start, header.trimmed) + 1, header.head + 1)


def _rows(appended: Sequence[Stored]) -> Iterator[tuple[int, float, int, bytes]]:
    """A block's events were all stored at one time."""
    block: list[bytes] = []
    size = 0
    for each, following in zip(appended, [*appended[1:], None], strict=True):
        block.append(each.data)
        size += len(each.data)
        if not following or following.event.stored != each.event.stored or size >= _BLOCK_BYTES:
            yield each.event.seq, each.event.stored, crc32(data := pack(block)), data
            block, size = [], 0


def _events(database: sqlite3.Connection, seqs: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    block = _Block(range(0), [])
    for seq in seqs:
        if seq not in block.seqs:
            block = _block_of(database, seq)
        yield seq, block.events[seq - block.seqs.start]


def _block_of(database: sqlite3.Connection, seq: int) -> _Block:
    query = "SELECT last, crc, events FROM blocks WHERE last >= ? ORDER BY last LIMIT 1"
    last = seq
    try:
        if row := database.execute(query, [seq]).fetchone():
            last, crc, data = row
            events = msgpack.unpackb(intact(crc, data, f"the block with event {seq}"))
            seqs = range(last + 1 - len(events), last + 1)
            if seq in seqs:
                return _Block(seqs, events)
            last = seqs.start - 1
    except (Damaged, sqlite3.DatabaseError) as error:
        raise Unreadable(seq, last, str(error)) from None
    raise Unreadable(seq, last, f"event {seq} is missing")
