"""The past events: appended, trimmed, and read back by filter."""

import bisect
import contextlib
import math
import sqlite3
from collections.abc import Iterator, Sequence

from ftbus.broker import blocks, index
from ftbus.broker.state import Header, StoredEvent
from ftbus.database import Damaged, transaction
from ftbus.events.filters import Filter
from ftbus.wire.events import read

SCHEMA = f"{blocks.SCHEMA}; {index.SCHEMA}"

# A page reads about this much, so that a replay delays nobody. Finding a block counts too.
_PAGE_BYTES = 512 * 1024
_FINDING_BYTES = 1024


class History:
    def __init__(self, database: sqlite3.Connection, header: Header) -> None:
        self._database = database
        self._trimmed = header.trimmed
        self._index = index.Index(database)
        seq = max(header.trimmed, self._index.written_through()) + 1
        while seq <= header.head:
            try:
                block = blocks.holding(database, seq, header.head)
                self._index.add([*map(read, block.events[seq - block.seqs.start :])])
                seq = block.seqs.stop
            except blocks.Unreadable as damage:
                self._index.spoil(damage.first, damage.last)
                seq = damage.last + 1

    @contextlib.contextmanager
    def committing(self, appended: Sequence[StoredEvent], trimmed: int) -> Iterator[None]:
        """A transaction, which the caller adds to. If it fails, memory is unchanged too."""
        with transaction(self._database):
            if appended:
                blocks.append(self._database, appended)
            written = self._index.write_full(self._trimmed)
            if trimmed > self._trimmed:
                self._database.execute("DELETE FROM blocks WHERE last <= ?", [trimmed])
                self._index.trim(self._trimmed, trimmed)
            yield
        self._trimmed = trimmed
        self._index.forget(written)
        self._index.add([each.event for each in appended])

    def page(self, wanted: Filter, after: int, head: int) -> Iterator[tuple[int, bytes | None]]:
        """The next few events that may match, by seq. None says that no more do up to that seq.

        Raises Unreadable on reaching one that is.
        """
        seqs, covered = self._index.search(wanted, after, head)
        block, size = None, 0
        for seq in seqs:
            if block is None or seq not in block.seqs:
                if size >= _PAGE_BYTES:
                    covered = seq - 1
                    break
                block = blocks.holding(self._database, seq, head)
                size += block.size + _FINDING_BYTES
            yield seq, block.events[seq - block.seqs.start]
        yield covered, None

    def last_before(self, time: float, header: Header) -> int:
        """The last seq that was stored before `time`, or where the kept history begins."""

        def stored(seq: int) -> float:
            """An event that is lost counts as stored with the next that is not."""
            while seq <= header.head:
                try:
                    return blocks.holding(self._database, seq, header.head).stored
                except blocks.Unreadable as damage:
                    seq = damage.last + 1
            return math.inf

        kept = range(header.trimmed + 1, header.head + 1)
        if not kept or stored(kept[0]) >= time:
            return header.trimmed
        return header.trimmed + bisect.bisect_left(kept, time, key=stored)

    def last_to_free(self, size: int, most: int) -> int:
        """The seq through which to trim, to free `size` bytes; but at most `most`."""
        query = "SELECT last, length(events) FROM blocks WHERE last < ? ORDER BY last"
        with (
            contextlib.suppress(sqlite3.DatabaseError),  # the trim will report it
            contextlib.closing(self._database.execute(query, [most])) as rows,
        ):
            for last, length in rows:
                if (size := size - length) <= 0:
                    return int(last)
        return most


def verify_ends(database: sqlite3.Connection, header: Header) -> None:
    kept = range(header.trimmed + 1, header.head + 1)
    (last,) = database.execute("SELECT max(last) FROM blocks").fetchone()
    if last != (header.head if kept else None):
        raise Damaged(f"it should hold events {kept.start} to {header.head}")
    index.Index(database).written_through()  # so that a bad page there refuses the store
    for end in (kept[:1], kept[-1:]):
        blocks.verify(database, end)


def verify_all(database: sqlite3.Connection, header: Header) -> None:
    verify_ends(database, header)
    blocks.verify(database, range(header.trimmed + 1, header.head + 1))
    index.verify(database)
