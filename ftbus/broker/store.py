"""The SQLite file that holds the events and the state. See docs/reference/storage.md."""

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec

from ftbus.broker import history
from ftbus.broker.archive import IncidentArchive
from ftbus.broker.state import Header, State, StoredCondition, StoredEvent
from ftbus.database import Damaged, Format, check_pages, checksum, intact, open_database
from ftbus.events.event import ConditionKey
from ftbus.watermark import Progress, Watermark
from ftbus.wire.events import read

FILE_NAME = "store.db"
FORMAT = Format(
    "store",
    application_id=0x46544231,
    version=1,
    schema=f"""
        {history.SCHEMA};
        CREATE TABLE state (
            kind TEXT NOT NULL, key BLOB NOT NULL, crc INTEGER NOT NULL, value BLOB NOT NULL,
            PRIMARY KEY (kind, key)) WITHOUT ROWID
    """,
    remedy="restore a backup, or move it away to start afresh",
)

# Reading every page of a larger store would make a restart as slow as its history is long.
_FULL_CHECK_BYTES = 64 * 2**20
_LOG_PAGES = 2000  # more than a second of lone commits writes, so only a flood gets this far
_CHECKPOINT_ROWS = 500  # a lone commit changes three
_CHECKPOINT_S = 60.0
# The types of each plain table's keys and rows, by the table's name.
_TABLE_TYPES = {name: args for name, of in get_type_hints(State).items() if (args := get_args(of))}
_TABLES = ("conditions", *_TABLE_TYPES)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.decode


class _SavedCondition(msgspec.Struct):
    """A condition as it is saved. It has its own copy of the event, which may be trimmed."""

    event: bytes
    opener: str


class Store:
    """The open file. Opening checks it, and refuses one that is damaged.

    The state is one table of checksummed msgpack rows, which is read whole at the start. The events
    are in the tables of `history`, and the summaries of past incidents in those of `archive`.

    A single broker's store is the only copy of its log, and so has a `watermark`. A cluster's
    needs none, since a broker reads again from the stream whatever its store has lost.
    """

    def __init__(self, path: Path, watermark: Watermark | None = None) -> None:
        thorough = path.exists() and path.stat().st_size <= _FULL_CHECK_BYTES

        def verify(database: sqlite3.Connection) -> None:
            state = verify_all(database) if thorough else _verify_ends(database)
            if watermark:
                _check_nothing_is_lost(state.header, watermark)

        self._watermark = watermark
        self._checkpoint_rows, self._checkpoint_at = 0, 0.0  # the next is due at either
        was_used = bool(watermark and watermark.last)
        self._database = open_database(path, FORMAT, verify, was_used=was_used)
        self._database.execute(f"PRAGMA wal_autocheckpoint={_LOG_PAGES}")
        header = load_state(self._database, "header").header
        self.path, self.archive = path, IncidentArchive(self._database)
        self.history = history.EventHistory(self._database, header, self.archive.before_trim)

    def close(self) -> None:
        self._database.close()
        if self._watermark:
            self._watermark.close()

    def load(self) -> State:
        return load_state(self._database)

    def commit(self, state: State, events: Sequence[StoredEvent]) -> None:
        """Save the events and what changed in the state, in one synced transaction."""
        with self.history.committing(events, state.header.trimmed):
            save_state(self._database, state)
        if self._watermark:
            self._watermark.advance(_progress(state.header))

    def maintain(self, uptime: float, *, is_full: bool) -> None:
        """Sync the watermark, and checkpoint if it is time to. Call this about once a second.

        The first commit after a checkpoint begins the write-ahead log anew, which takes a second
        sync. So a quiet store is seldom checkpointed, or nearly every fault would wait for both.
        """
        rows = self._database.total_changes
        if is_full or rows >= self._checkpoint_rows or uptime >= self._checkpoint_at:
            self._checkpoint_rows = rows + _CHECKPOINT_ROWS
            self._checkpoint_at = uptime + _CHECKPOINT_S
            self.checkpoint()
        elif self._watermark:
            self._watermark.sync()

    def checkpoint(self) -> None:
        """Copy the write-ahead log into the file, between commits.

        Otherwise SQLite does it inside a commit, and a fault waits. A failure loses nothing.
        """
        with contextlib.suppress(sqlite3.Error):
            self._database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        if self._watermark:
            self._watermark.sync()

    def used_bytes(self) -> int:
        """Return the space in use. The file may be larger, since SQLite keeps freed pages."""
        (used,) = self._database.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        return int(used)


def save_state(database: sqlite3.Connection, state: State) -> None:
    """Write the header and the changed rows, inside the caller's transaction."""
    rows = [_row("header", "", state.header)]
    for kind in _TABLES:
        if changed := (table := getattr(state, kind)).changed:
            rows += [_row(kind, key, table[key]) for key in changed if key in table]
            if gone := [(kind, _encode(key)) for key in changed if key not in table]:
                database.executemany("DELETE FROM state WHERE kind = ? AND key = ?", gone)
            changed.clear()
    database.executemany("INSERT OR REPLACE INTO state VALUES (?, ?, ?, ?)", rows)


def _row(kind: str, key: object, row: object) -> tuple[str, bytes, int, bytes]:
    if isinstance(row, StoredCondition):
        row = _SavedCondition(row.stored.data, row.opener)
    name, value = _encode(key), _encode(row)
    return kind, name, checksum(value, kind.encode() + name), value


def load_state(database: sqlite3.Connection, kinds: str = "*") -> State:
    state = State()
    query = "SELECT kind, key, crc, value FROM state WHERE kind GLOB ?"
    for kind, name, crc, value in database.execute(query, [kinds]):
        if not (isinstance(name, bytes) and isinstance(kind, str)):
            raise Damaged("its state is unreadable")
        intact(crc, value, "its state", kind.encode() + name)
        if kind == "header":
            state.header = _decode(value, type=Header)
        elif kind == "conditions":
            row = _decode(value, type=_SavedCondition)
            condition = StoredCondition(StoredEvent(read(row.event), row.event), row.opener)
            state.conditions[_decode(name, type=ConditionKey)] = condition
        elif kind in _TABLE_TYPES:
            key_type, row_type = _TABLE_TYPES[kind]
            getattr(state, kind)[_decode(name, type=key_type)] = _decode(value, type=row_type)
        else:
            raise Damaged(f"its state has a table named {kind!r}")
    for kind in _TABLES:
        getattr(state, kind).changed.clear()
    return state


def _progress(header: Header) -> Progress:
    # The clock also shows the commits that add no event, such as the revoking of a key.
    return Progress(header.log, header.head, header.clock)


def _check_nothing_is_lost(header: Header, watermark: Watermark) -> None:
    if (last := watermark.last) is None:
        return
    found = _progress(header)
    if not header.secret_key:  # it has lost even its first commit. A backup has a key, but no log
        found = found._replace(identity=last.identity)
    if watermark.is_ahead_of(found):
        events = f"events {header.head + 1} to {last.number}"
        raise Damaged(
            f"it has lost {events if header.head < last.number else 'its last changes'}, "
            "which the broker had acknowledged; `ftbus backup` can save what is left"
        )


def _verify_ends(database: sqlite3.Connection) -> State:
    state = load_state(database)
    history.verify(database, state.header, thorough=False)
    return state


def verify_all(database: sqlite3.Connection) -> State:
    """Read and check the whole file, and return its state. Raises Damaged."""
    check_pages(database)
    state = load_state(database)
    history.verify(database, state.header, thorough=True)
    return state
