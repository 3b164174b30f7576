"""An inverted index, which finds the stored events that name a job, node, name or severity.

An ordinary SQLite index would change a page for each node in a commit. So the log is cut into
segments: the newest is indexed in memory, and its index is written once, when it is full. Where
the index of a segment is missing or damaged, all its events are read instead.

A term is one value of a field, such as a job's name. The table `terms` lists those that occur in
each segment, and `mentions` holds each term's postings: the offsets of its events in the segment.
"""

import bisect
import contextlib
import itertools
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import msgpack

from ftbus.database import Damaged, checksum, intact
from ftbus.events.event import Severity
from ftbus.events.filters import Filter
from ftbus.events.raw import RawEvent
from ftbus.wire.frames import pack

SCHEMA = """
    CREATE TABLE terms (
        field TEXT NOT NULL, segment INTEGER NOT NULL, crc INTEGER NOT NULL, terms BLOB NOT NULL,
        PRIMARY KEY (field, segment)) WITHOUT ROWID;
    CREATE TABLE mentions (
        segment INTEGER NOT NULL, field TEXT NOT NULL, term TEXT NOT NULL, crc INTEGER NOT NULL,
        offsets BLOB NOT NULL, PRIMARY KEY (segment, field, term)) WITHOUT ROWID
"""
# Part of the format: segment k holds the events from k * SEGMENT_EVENTS + 1.
SEGMENT_EVENTS = 16_384

_FIELDS = ("job", "node", "name", "severity")
_INFO = Severity.INFO
# These bound the work of one search.
_SEARCH_BYTES = 256 * 1024
_SEARCH_SEGMENTS = 512
_MOST_TERMS = 16

# By field and term, the offsets of events in their segment.
_Postings = dict[str, defaultdict[str, list[int]]]


class EventIndex:
    """Holds the postings of the segments that are not yet written, and searches all segments."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._unwritten: dict[int, _Postings] = {}
        self._damaged: set[int] = set()

    def written_through(self) -> int:
        """Return the last seq of the newest segment whose index is on disk and undamaged."""
        query = "SELECT segment, crc, terms FROM terms WHERE field = 'name' ORDER BY segment DESC"
        with contextlib.closing(self._database.execute(query)) as rows:
            for segment, crc, listed in rows:
                if isinstance(listed, bytes) and crc == checksum(listed, _key(segment, "name")):
                    return int(segment + 1) * SEGMENT_EVENTS
        return 0

    def add(self, events: Sequence[RawEvent]) -> None:
        """Index events that have been committed. Their seqs must be consecutive."""
        while events:
            segment, before = divmod(events[0].seq - 1, SEGMENT_EVENTS)
            if segment not in self._unwritten:
                self._unwritten[segment] = {field: defaultdict(list) for field in _FIELDS}
            jobs, nodes, names, severities = self._unwritten[segment].values()
            room = SEGMENT_EVENTS - before
            for offset, event in enumerate(events[:room], before + 1):
                names[event.name.lower()].append(offset)
                if event.job is not None:
                    jobs[event.job.lower()].append(offset)
                if event.node is not None:
                    nodes[event.node.lower()].append(offset)
                if event.severity is not _INFO:
                    severities[event.severity].append(offset)
            events = events[room:]

    def mark_damaged(self, first: int, last: int) -> None:
        """Stop indexing these events' segments, so that every search meets the gap and says so."""
        self._damaged.update(range((first - 1) // SEGMENT_EVENTS, (last - 1) // SEGMENT_EVENTS + 1))

    def write_full_segments(self, trimmed: int) -> list[int]:
        """Write all segments but the newest, and return them, to `forget` after the commit."""
        full = list(self._unwritten)[:-1]
        for segment in full:
            # The index of a segment that is partly gone could outweigh a small store's events.
            if segment not in self._damaged and segment * SEGMENT_EVENTS >= trimmed:
                for field, postings in self._unwritten[segment].items():
                    self._write(segment, field, postings)
        return full

    def _write(self, segment: int, field: str, postings: dict[str, list[int]]) -> None:
        terms = sorted(map(str, postings))
        # No name holds a line feed, so a term is found in these without unpacking them.
        listed = "\n".join(["", *terms, ""]).encode()
        row = (field, segment, checksum(listed, _key(segment, field)), listed)
        self._database.execute("INSERT OR REPLACE INTO terms VALUES (?, ?, ?, ?)", row)
        rows = (
            (segment, field, term, checksum(offsets, _key(segment, field, term)), offsets)
            for term in terms
            for offsets in [pack(postings[term])]
        )
        self._database.executemany("INSERT OR REPLACE INTO mentions VALUES (?, ?, ?, ?, ?)", rows)

    def forget(self, segments: Iterable[int]) -> None:
        for segment in segments:
            del self._unwritten[segment]

    def trim(self, before: int, now: int) -> None:
        """Delete the segments that are gone now that the log is trimmed from `before` to `now`."""
        if (kept := now // SEGMENT_EVENTS) > before // SEGMENT_EVENTS:
            self._database.execute("DELETE FROM terms WHERE segment < ?", [kept])
            self._database.execute("DELETE FROM mentions WHERE segment < ?", [kept])

    def search(self, wanted: Filter, after: int, head: int) -> tuple[Iterable[int], int]:
        """Return the seqs after `after` that may match, in order, and how far it looked."""
        field, terms = _terms_of(wanted)
        if not terms:
            return range(after + 1, head + 1), head
        first = after // SEGMENT_EVENTS
        last = min((head - 1) // SEGMENT_EVENTS, first + _SEARCH_SEGMENTS)
        present, last = self._terms_present(field, terms, first, last)
        found = (
            self._candidates(segment, field, present.get(segment), range(after + 1, head + 1))
            for segment in range(first, last + 1)
            if present.get(segment) != []
        )
        return itertools.chain.from_iterable(found), min(head, (last + 1) * SEGMENT_EVENTS)

    def _terms_present(
        self, field: str, terms: Collection[str], first: int, last: int
    ) -> tuple[dict[int, list[str]], int]:
        """Return which terms each segment has, where that is known, and the last one read."""
        present = {
            segment: [term for term in terms if term in postings[field]]
            for segment, postings in self._unwritten.items()
            if segment not in self._damaged
        }
        needles = [(f"\n{term}\n".encode(), term) for term in terms]
        query = (
            "SELECT segment, crc, terms FROM terms "
            "WHERE field = ? AND segment BETWEEN ? AND ? ORDER BY segment"
        )
        size = 0
        with (
            contextlib.suppress(sqlite3.DatabaseError, TypeError),
            contextlib.closing(self._database.execute(query, [field, first, last])) as rows,
        ):
            for segment, crc, listed in rows:
                if crc == checksum(listed, _key(segment, field)):
                    present[segment] = [term for needle, term in needles if needle in listed]
                    if (size := size + len(listed)) > _SEARCH_BYTES:
                        return present, segment
        return present, last

    def _candidates(
        self, segment: int, field: str, terms: list[str] | None, within: range
    ) -> Iterable[int]:
        """Return the seqs of a segment that have the terms, or all if its index is unusable."""
        start = segment * SEGMENT_EVENTS
        offsets: Sequence[int] = range(1, SEGMENT_EVENTS + 1)
        if terms is not None:
            with contextlib.suppress(Damaged, sqlite3.DatabaseError):
                offsets = sorted(
                    each for term in terms for each in self._offsets(segment, field, term)
                )
        low, high = (
            bisect.bisect_left(offsets, end - start) for end in (within.start, within.stop)
        )
        return map(start.__add__, offsets[low:high])

    def _offsets(self, segment: int, field: str, term: str) -> list[int]:
        if segment in self._unwritten:
            return self._unwritten[segment][field][term]
        query = "SELECT crc, offsets FROM mentions WHERE segment = ? AND field = ? AND term = ?"
        crc, offsets = self._database.execute(query, [segment, field, term]).fetchone() or (0, None)
        return list(msgpack.unpackb(intact(crc, offsets, "its index", _key(segment, field, term))))


def verify(database: sqlite3.Connection) -> None:
    for query in (
        "SELECT crc, terms, segment, field FROM terms",
        "SELECT crc, offsets, segment, field, term FROM mentions",
    ):
        for crc, data, *key in database.execute(query):
            intact(crc, data, "its index", _key(*key))


def _key(segment: int, field: str, term: str = "") -> bytes:
    """Return a row's key as bytes, for its checksum."""
    return f"{segment}\n{field}\n{term}\n".encode()


def _terms_of(wanted: Filter) -> tuple[str, Collection[str]]:
    """Return the filter's most selective indexed field, with its terms if it has any."""
    for field, terms in wanted.texts:
        if field in _FIELDS and len(terms) <= _MOST_TERMS:
            return field, terms
    return "severity", () if _INFO in wanted.severities else [*map(str, wanted.severities)]
