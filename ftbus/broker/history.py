"""The log's past events in SQLite: how they are appended, trimmed, and read back by filter."""

import contextlib
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence

from ftbus.broker import blocks, index
from ftbus.broker.state import Header, StoredEvent
from ftbus.database import Damaged, transaction
from ftbus.events.filters import Filter
from ftbus.wire.events import read

SCHEMA = f"{blocks.SCHEMA}; {index.SCHEMA}"

# A page reads about this much, so that a replay delays nobody. Finding a block counts too.
_PAGE_BYTES = 512 * 1024
_FINDING_BYTES = 1024
_TIMES_KEPT = 4096


class EventHistory:
    """Keeps the blocks of events and their index in step.

    The newest part of the index is in memory only, so it is rebuilt from the blocks on opening.
    """

    def __init__(
        self, database: sqlite3.Connection, header: Header, before_trim: Callable[[range], None]
    ) -> None:
        self._database, self._before_trim = database, before_trim
        self._trimmed = header.trimmed
        self._index = index.EventIndex(database)
        self._unindexed: Sequence[StoredEvent] = ()  # the last commit's
        self._times: dict[int, float] = {}  # when some events were stored, by seq
        seq = max(header.trimmed, self._index.written_through()) + 1
        while seq <= header.head:
            try:
                block = blocks.read_block(database, seq, header.head)
                self._index.add([*map(read, block.events[seq - block.seqs.start :])])
                seq = block.seqs.stop
            except blocks.EventsUnreadable as damage:
                self._index.mark_damaged(damage.first, damage.last)
                seq = damage.last + 1

    @contextlib.contextmanager
    def committing(self, appended: Sequence[StoredEvent], trimmed: int) -> Iterator[None]:
        """Open a transaction that appends and trims, and to which the caller adds the state.

        If it fails, the index in memory is unchanged too.
        """
        self.index_last_commit()
        with transaction(self._database):
            if appended:
                blocks.append(self._database, appended)
            written = self._index.write_full_segments(self._trimmed)
            if trimmed > self._trimmed:
                self._before_trim(range(self._trimmed + 1, trimmed + 1))
                self._database.execute("DELETE FROM blocks WHERE last <= ?", [trimmed])
                self._index.trim(self._trimmed, trimmed)
            yield
        self._trimmed = trimmed
        self._index.forget(written)
        self._unindexed = appended

    def index_last_commit(self) -> None:
        """Bring the index up to date. A commit leaves this for later, so that no reader waits."""
        if self._unindexed:
            self._index.add([each.event for each in self._unindexed])
            self._unindexed = ()

    def page(self, wanted: Filter, after: int, head: int) -> Iterator[tuple[int, bytes | None]]:
        """Yield the seq and bytes of the next few events that may match.

        The last item has no bytes, and gives the seq up to which the search has looked. Raises
        EventsUnreadable on reaching a damaged event.
        """
        self.index_last_commit()
        seqs, covered = self._index.search(wanted, after, head)
        block, size = None, 0
        for seq in seqs:
            if block is None or seq not in block.seqs:
                if size >= _PAGE_BYTES:
                    covered = seq - 1
                    break
                block = blocks.read_block(self._database, seq, head)
                size += block.size + _FINDING_BYTES
            yield seq, block.events[seq - block.seqs.start]
        yield covered, None

    def last_before(self, time: float, header: Header) -> int:
        """Return the last seq that was stored before `time`, or where the kept history begins."""

        def stored(seq: int) -> float:
            """Return an event's time. A lost event takes that of the next readable one."""
            while seq <= header.head:
                try:
                    return self._stored_at(seq, header.head)
                except blocks.EventsUnreadable as damage:
                    seq = damage.last + 1
            return math.inf

        # A binary search, bit by bit. Unlike `bisect` it tries the same seqs while the log grows,
        # so the thousands of ranks that ask about one moment find them remembered.
        last = 0
        for bit in reversed(range(header.head.bit_length())):
            seq = last | 1 << bit
            if seq <= header.head and (seq <= header.trimmed or stored(seq) < time):
                last = seq
        return last

    def _stored_at(self, seq: int, head: int) -> float:
        if seq not in self._times:
            if len(self._times) >= _TIMES_KEPT:
                self._times.clear()
            self._times[seq] = blocks.read_block(self._database, seq, head).stored
        return self._times[seq]

    def last_to_free(self, size: int, most: int) -> int:
        """Return the seq through which to trim to free `size` bytes, but at most `most`."""
        query = "SELECT last, length(events) FROM blocks WHERE last < ? ORDER BY last"
        with (
            contextlib.suppress(sqlite3.DatabaseError),  # the trim will report it
            contextlib.closing(self._database.execute(query, [most])) as rows,
        ):
            for last, length in rows:
                if (size := size - length) <= 0:
                    return int(last)
        return most


def verify(database: sqlite3.Connection, header: Header, thorough: bool) -> None:
    """Check all events and the index, or only the oldest and newest events. Raises Damaged."""
    kept = range(header.trimmed + 1, header.head + 1)
    (last,) = database.execute("SELECT max(last) FROM blocks").fetchone()
    if last != (header.head if kept else None):
        raise Damaged(f"it should hold events {kept.start} to {header.head}")
    index.EventIndex(database).written_through()  # so that a bad page there refuses the store
    for seqs in [kept] if thorough else [kept[:1], kept[-1:]]:
        blocks.verify(database, seqs)
    if thorough:
        index.verify(database)
