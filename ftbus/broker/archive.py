"""The store's summaries of incidents, which outlive the events that they were made from.

Like the index, the archive is derived from the log, and is no part of the replicated state. Each
broker makes its own, and a backup or a snapshot carries it along with the log that it belongs to.
A step's summaries and the position that they reach are written in one transaction, so no restart
can lose or double an incident. docs/architecture.md says why no controller does this.

Its tables appear with the first write, and an older broker ignores them, so the format is still 1.
"""

import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from ftbus.access import Principal
from ftbus.broker import blocks
from ftbus.database import Damaged, checksum, intact, transaction
from ftbus.events.raw import RawEvent
from ftbus.incidents.follower import SummarizedIncident, matters
from ftbus.incidents.summary import Coverage
from ftbus.wire.events import read
from ftbus.wire.messages import IncidentsReply, IncidentsRequest

log = logging.getLogger(__name__)

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS archive (name TEXT PRIMARY KEY, crc INTEGER, value BLOB)",
    # `expires` is the incident's end once it is settled, and until then infinite.
    "CREATE TABLE IF NOT EXISTS incidents (seq INTEGER PRIMARY KEY, began REAL, expires REAL, "
    "owners TEXT, crc INTEGER, summary BLOB)",
    "CREATE INDEX IF NOT EXISTS incidents_by_expiry ON incidents (expires)",
    "CREATE TABLE IF NOT EXISTS backlog (last INTEGER PRIMARY KEY, crc INTEGER, stretch BLOB)",
)
_MOST_BACKLOG_BYTES = 64 * 2**20
_PART_BYTES = 512 * 1024  # of the checkpoint, in one transaction
_PAGE_BYTES, _PAGE_ROWS = 256 * 1024, 2000
# After a page, the next waits for a multiple of the time that it took, so that faults get through.
_PAUSE_PER_PAGE = 3
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode


class ArchivePosition(Struct):
    """How far the summaries reach: the last seq that they cover, and the same in time."""

    seq: int = 0
    coverage: Coverage = field(default_factory=Coverage)


class LogStretch(Struct):
    """Consecutive events of the log, of which only those that matter to incidents are listed."""

    first: int
    last: int
    began: float
    ended: float
    events: list[RawEvent]


class IncidentRow(NamedTuple):
    """A row of the table `incidents`."""

    seq: int
    began: float
    expires: float
    owners: str  # one on each line
    crc: int
    summary: bytes


class ArchiveStep(Struct):
    """What one run of the archiver adds to an archive that stood at the seq `after`."""

    after: int
    position: ArchivePosition
    checkpoint: bytes
    rows: list[IncidentRow]  # they replace all rows that are not settled


def row_of(incident: SummarizedIncident) -> IncidentRow:
    summary, owners = incident.summary, "\n".join(sorted(incident.owners))
    expires, data = summary.ended if incident.is_settled else math.inf, _encode(summary)
    crc = checksum(data, owners.encode())
    return IncidentRow(summary.seq, summary.began, expires, owners, crc, data)


def read_stretch(database: sqlite3.Connection, seq: int, last: int) -> tuple[LogStretch, int]:
    """Read the block with `seq`, as far as `last`. Return it with its size in the store."""
    block = blocks.read_block(database, seq, last)
    last = min(last, block.seqs[-1])
    bodies = block.events[seq - block.seqs.start : last + 1 - block.seqs.start]
    # A flood of a site's own events is never decoded.
    events = [*filter(matters, map(read, bodies))] if b"ftb." in b"".join(bodies).lower() else []
    return LogStretch(seq, last, block.stored, block.stored, events), block.size


class IncidentArchive:
    """Reads and writes the archive's tables, and holds its `position`.

    The *backlog* has the events that retention has trimmed before the archiver read them. So
    retention never waits for the archiver, however short it is and whichever broker enforces it.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.position = self._saved_position()
        self._last_trim = range(0)
        self._next_page_at = {True: 0.0, False: 0.0}  # by whether the reader may read everything

    def _saved_position(self) -> ArchivePosition:
        saved = self._value("position")
        return _decode(saved, type=ArchivePosition) if saved else ArchivePosition()

    def _select(self, query: str, *values: object) -> Iterator[sqlite3.Row]:
        """Run a query. The tables may not exist yet, and damage to them must not stop the bus."""
        try:
            with contextlib.closing(self._database.execute(query, values)) as rows:
                yield from rows
        except sqlite3.DatabaseError as error:
            if not str(error).startswith("no such table"):
                log.error("the summaries of incidents are damaged: %s", error)

    def _value(self, name: str) -> bytes | None:
        for crc, value in [*self._select("SELECT crc, value FROM archive WHERE name = ?", name)]:
            with contextlib.suppress(Damaged):
                return intact(crc, value, name)
        return None

    def checkpoint(self) -> bytes | None:
        """Return what the follower has saved, or None if that is damaged."""
        if self.position.coverage.began is None:
            return b""
        names = self._checkpoint_parts()
        parts = [part for name in names or () if (part := self._value(name)) is not None]
        return b"".join(parts) if names and len(parts) == len(names) else None

    def _checkpoint_parts(self) -> list[str] | None:
        """Return the names of the values that the checkpoint is cut into."""
        listed = self._value("checkpoint")
        return _decode(listed, type=list[str]) if listed else None

    def backlog(self) -> Iterator[LogStretch]:
        for crc, data in self._select("SELECT crc, stretch FROM backlog ORDER BY last"):
            with contextlib.suppress(Damaged):
                yield _decode(intact(crc, data, "the backlog"), type=LogStretch)

    def backlog_bytes(self) -> int:
        sizes = [*self._select("SELECT total(length(stretch)) FROM backlog")]
        return int(sizes[0][0]) if sizes else 0

    def sizes(self) -> Iterator[tuple[float, int]]:
        """Yield the end and the size of each settled summary, the latest first."""
        query = "SELECT expires, length(summary) FROM incidents WHERE expires < ? ORDER BY 1 DESC"
        return ((ended, size) for ended, size in self._select(query, math.inf))

    def before_trim(self, seqs: range) -> None:
        """Copy to the backlog what it needs of these events, inside the caller's transaction."""
        # A trim that is tried again has met a full disk, and must now need no room.
        is_retry, self._last_trim = seqs.start in self._last_trim, seqs
        first = seq = max(seqs.start, self.position.seq + 1)
        if first not in seqs or is_retry or self.backlog_bytes() > _MOST_BACKLOG_BYTES:
            return
        parts: list[LogStretch] = []
        with contextlib.suppress(blocks.EventsUnreadable):
            while seq in seqs:
                parts.append(read_stretch(self._database, seq, seqs[-1])[0])
                seq = parts[-1].last + 1
        if parts:
            events = [event for part in parts for event in part.events]
            data = _encode(LogStretch(first, seq - 1, parts[0].began, parts[-1].ended, events))
            self._create_tables()
            row = (seq - 1, checksum(data), data)
            self._database.execute("INSERT OR REPLACE INTO backlog VALUES (?, ?, ?)", row)

    def _create_tables(self) -> None:
        for statement in _SCHEMA:
            self._database.execute(statement)

    def save(self, step: ArchiveStep) -> None:
        """Write the step whole, or raise BusError and keep the archive as it was."""
        for _ in self.save_in_parts(step):
            pass

    def save_in_parts(self, step: ArchiveStep) -> Iterator[None]:
        """Do as `save`, and yield between transactions so that the broker can take events.

        A large fleet's checkpoint has tens of megabytes. All but its last part are written ahead,
        under new names, and count for nothing until the last transaction lists them.
        """
        # The child went by the file, which after damage or a failed sync may differ from memory.
        self.position = self._saved_position()
        if step.after != self.position.seq:
            return
        database, kept_from = self._database, step.position.coverage.began
        data, in_use = step.checkpoint, self._checkpoint_parts() or []
        # Two sets of names take turns, so a save that failed leaves nothing to pile up.
        prefix = "checkpoint/b" if "checkpoint/a0" in in_use else "checkpoint/a"
        starts = range(0, len(data) or 1, _PART_BYTES)
        names = [f"{prefix}{number}" for number in range(len(starts))]
        for name, start in zip(names[:-1], starts, strict=False):
            with transaction(database):
                self._put({name: data[start : start + _PART_BYTES]})
            yield
        values = {"position": _encode(step.position), "checkpoint": _encode(names)}
        with transaction(database):
            self._put(values | {names[-1]: data[starts[-1] :]})
            database.execute("DELETE FROM incidents WHERE expires = ?", [math.inf])
            database.executemany("REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?)", step.rows)
            database.execute("DELETE FROM incidents WHERE expires < ?", [kept_from])
            database.execute("DELETE FROM backlog WHERE last <= ?", [step.position.seq])
        self.position = step.position
        stored = {name for (name,) in self._select("SELECT name FROM archive")}
        for name in stored - {*values, *names}:
            with transaction(database):
                database.execute("DELETE FROM archive WHERE name = ?", [name])
            yield

    def _put(self, values: dict[str, bytes]) -> None:
        self._create_tables()
        rows = [(name, checksum(value), value) for name, value in values.items()]
        self._database.executemany("REPLACE INTO archive VALUES (?, ?, ?)", rows)

    def page(self, request: IncidentsRequest, reader: Principal) -> IncidentsReply:
        """Return the next summaries that the reader may see, and that may touch its period.

        One who asks too soon gets an empty page that leads back to the same place. Ordinary users
        wait apart from the rest, so that they cannot keep an operator from a report.
        """
        is_trusted = reader.reads_everything
        if time.monotonic() < self._next_page_at[is_trusted]:
            return IncidentsReply(self.position.seq, _encode([]), request.after, 0)
        began = time.thread_time()
        page = self._read_page(request, reader)
        pause_s = _PAUSE_PER_PAGE * (time.thread_time() - began)
        self._next_page_at[is_trusted] = time.monotonic() + pause_s
        return page

    def _read_page(self, request: IncidentsRequest, reader: Principal) -> IncidentsReply:
        found: list[msgspec.Raw] = []
        size = damaged = 0
        query = "SELECT * FROM incidents WHERE seq > ? ORDER BY seq LIMIT ?"
        last = None
        for row in map(IncidentRow._make, self._select(query, request.after, _PAGE_ROWS)):
            if size >= _PAGE_BYTES:
                break
            last = row.seq
            try:
                summary = intact(row.crc, row.summary, "a summary", row.owners.encode())
                is_wanted = row.expires >= request.since and row.began < request.until
            except (Damaged, AttributeError, TypeError):
                damaged += 1
                continue
            size += len(summary)
            if is_wanted and (reader.reads_everything or row.owners in ("", reader.user)):
                found.append(msgspec.Raw(summary))
        return IncidentsReply(self.position.seq, _encode(found), last, damaged)
