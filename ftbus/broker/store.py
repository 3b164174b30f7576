"""The SQLite file that holds the events and the state. docs/operations.md has the format."""

import bisect
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any
from zlib import crc32

import msgpack

from ftbus.broker.state import (
    Agent,
    Condition,
    Cursor,
    Header,
    Key,
    Lease,
    Member,
    Producer,
    State,
    Stored,
)
from ftbus.database import (
    Damaged,
    Format,
    check_pages,
    inspect_database,
    open_database,
    transaction,
)
from ftbus.errors import BusError
from ftbus.events.event import ConditionKey, Severity
from ftbus.events.filters import Filter
from ftbus.wire.events import decode
from ftbus.wire.frames import pack

FILE_NAME = "store.db"
FORMAT = Format(
    "store",
    application_id=0x46544231,
    version=1,
    schema="""
        CREATE TABLE events (
            seq INTEGER PRIMARY KEY, stored REAL NOT NULL, severity TEXT NOT NULL,
            name TEXT NOT NULL, job TEXT, node TEXT, crc INTEGER NOT NULL, data BLOB NOT NULL);
        CREATE INDEX events_by_job ON events (job) WHERE job IS NOT NULL;
        CREATE INDEX events_by_node ON events (node) WHERE node IS NOT NULL;
        CREATE TABLE state (
            kind TEXT NOT NULL, key BLOB NOT NULL, crc INTEGER NOT NULL, value BLOB NOT NULL,
            PRIMARY KEY (kind, key)) WITHOUT ROWID
    """,
    remedy="restore a backup, or move it away to start afresh",
)

# Reading every page of a larger store would make a restart as slow as its history is long.
_FULL_CHECK_BYTES = 64 * 2**20
_ROWS_PER_INSERT = (64, 8, 1)
# OR FAIL spares SQLite a statement journal; a failure rolls the whole transaction back anyway.
_INSERTS = {
    size: "INSERT OR FAIL INTO events VALUES " + ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * size)
    for size in _ROWS_PER_INSERT
}
_PAGE_EVENTS = 256
_SCAN_EVENTS = 4096
_ROW_TYPES: dict[str, Any] = {
    "producers": Producer,
    "cursors": Cursor,
    "leases": Lease,
    "agents": Agent,
    "keys": Key,
    "members": Member,
}
_SEVERITIES = {each: each.value for each in Severity}


class Store:
    def __init__(self, path: Path) -> None:
        thorough = path.exists() and path.stat().st_size <= _FULL_CHECK_BYTES
        self._database = open_database(path, FORMAT, _verify_all if thorough else _verify_ends)
        self._trimmed = 0

    def close(self) -> None:
        self._database.close()

    def load(self) -> State:
        state = _load_state(self._database)
        self._trimmed = state.header.trimmed
        return state

    def commit(self, state: State, events: Sequence[Stored]) -> None:
        """Save the events and what changed in the state, in one synced transaction."""
        with transaction(self._database):
            if state.header.trimmed > self._trimmed:
                self._database.execute("DELETE FROM events WHERE seq <= ?", [state.header.trimmed])
            self._insert(events)
            _save_state(self._database, state)
        self._trimmed = state.header.trimmed

    def _insert(self, events: Sequence[Stored]) -> None:
        """Many rows to a statement, which halves the cost of each, in few sizes of statement."""
        start = 0
        for size in _ROWS_PER_INSERT:
            while len(events) - start >= size:
                values: list[object] = []
                for stored in events[start : start + size]:
                    values += _event_row(stored)
                self._database.execute(_INSERTS[size], values)
                start += size

    def read(self, wanted: Filter, after: int, head: int) -> tuple[list[tuple[int, bytes]], int]:
        """A bounded stretch of the events after `after` that may match, and the seq that it covers.

        Raises Damaged if the first of them cannot be read; a later one ends the stretch.
        """
        columns = {key: values for key, values in wanted.texts if key in ("job", "node", "name")}
        index = next((key for key in ("job", "node") if len(columns.get(key, ())) == 1), None)
        source = f"INDEXED BY events_by_{index}" if index else "NOT INDEXED"
        if wanted.severities:
            columns["severity"] = frozenset(each.value for each in wanted.severities)
        tests = "".join(
            f" AND {key} IN ({', '.join('?' * len(values))})" for key, values in columns.items()
        )
        found: list[tuple[int, bytes]] = []
        try:
            end = min(head, self._end_of_stretch(after, index, columns) or head)
            for seq, crc, data in self._database.execute(
                f"SELECT seq, crc, data FROM events {source} WHERE seq > ? AND seq <= ?{tests} "
                f"ORDER BY seq LIMIT {_PAGE_EVENTS}",
                [after, end, *(value for values in columns.values() for value in values)],
            ):
                found.append((seq, _intact(crc, data, f"event {seq}")))
        except (Damaged, sqlite3.DatabaseError) as error:
            if not found:
                raise Damaged(str(error)) from None
            return found, found[-1][0]
        return found, found[-1][0] if len(found) == _PAGE_EVENTS else end

    def _end_of_stretch(
        self, after: int, index: str | None, columns: Mapping[str, frozenset[str]]
    ) -> int | None:
        """How far a query can go, and look at no more than so many rows."""
        if index is None:
            return after + _SCAN_EVENTS
        row = self._database.execute(
            f"SELECT seq FROM events WHERE {index} = ? AND seq > ? "
            f"ORDER BY seq LIMIT 1 OFFSET {_SCAN_EVENTS}",
            [*columns[index], after],
        ).fetchone()
        return int(row[0]) if row else None

    def last_before(self, time: float, header: Header) -> int:
        """The last seq that was stored before `time`, or where the kept history begins."""

        def stored(seq: int) -> float:
            row = self._database.execute(
                "SELECT stored FROM events WHERE seq = ?", [seq]
            ).fetchone()
            return float(row[0])

        kept = range(header.trimmed + 1, header.head + 1)
        if not kept or stored(kept[0]) >= time:
            return header.trimmed
        return header.trimmed + bisect.bisect_left(kept, time, key=stored)

    def used_bytes(self) -> int:
        """SQLite reuses freed pages, so the file stays about as large as this has ever been."""
        (used,) = self._database.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        return int(used)


def back_up(source: Path, target: Path) -> Header:
    """Copy a store, live or not, and check the copy. A broker that opens it begins a new log."""
    return copy_store(source, target, detach)


def detach(state: State) -> None:
    """Cut a copy loose from its log, and from its cluster."""
    state.header.log, state.header.position, state.header.checksum = "", 0, 0
    state.members.clear()


def copy_store(source: Path, target: Path, amend: Callable[[State], None]) -> Header:
    if not source.exists() or not inspect_database(source, FORMAT, lambda _: None):
        raise BusError(f"there is no store at {source}")
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600)  # it holds the bus's secret key
        with (
            closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as live,
            closing(sqlite3.connect(partial, isolation_level=None)) as copy,
        ):
            live.backup(copy)
            copy.execute("PRAGMA journal_mode=DELETE")
            state = _verify_all(copy)
            amend(state)
            with transaction(copy):
                _save_state(copy, state)
        partial.replace(target)
    except Damaged as error:
        raise BusError(f"the store {source} is damaged ({error}); no backup was made") from None
    except (OSError, sqlite3.Error) as error:
        raise BusError(f"cannot write {target}: {getattr(error, 'strerror', error)}") from None
    finally:
        if partial.exists():
            partial.unlink()
    return state.header


def _event_row(stored: Stored) -> tuple[object, ...]:
    event, data = stored
    job, node = event.job, event.node
    return (
        event.seq,
        event.stored.timestamp(),
        _SEVERITIES[event.severity],
        event.name.lower(),
        job and job.lower(),
        node and node.lower(),
        crc32(data),
        bytearray(data),  # sqlite3 binds this at once, but looks for an adapter for bytes
    )


def _intact(crc: int, data: object, what: str) -> bytes:
    if not isinstance(data, bytes) or crc32(data) != crc:
        raise Damaged(f"{what} fails its checksum")
    return data


def _save_state(database: sqlite3.Connection, state: State) -> None:
    def save(kind: str, key: object, row: Any) -> None:
        name = pack(key)
        if row is None:
            database.execute("DELETE FROM state WHERE kind = ? AND key = ?", [kind, name])
            return
        if isinstance(row, Condition):
            value = pack({"event": row.stored.data, "opener": row.opener})
        else:
            value = pack({slot: getattr(row, slot) for slot in row.__slots__})
        database.execute(
            "INSERT OR REPLACE INTO state VALUES (?, ?, ?, ?)",
            [kind, name, crc32(name + value), value],
        )

    save("header", "", state.header)
    for kind in ("conditions", *_ROW_TYPES):
        table = getattr(state, kind)
        for key in table.changed:
            save(kind, key, table.get(key))
        table.changed.clear()


def _load_state(database: sqlite3.Connection) -> State:
    state = State()
    for kind, name, crc, value in database.execute("SELECT kind, key, crc, value FROM state"):
        if not (isinstance(name, bytes) and isinstance(value, bytes)):
            raise Damaged("its state is unreadable")
        _intact(crc, name + value, "its state")
        key, row = msgpack.unpackb(name, use_list=False), msgpack.unpackb(value, use_list=False)
        if kind == "header":
            state.header = _build(Header, row)
        elif kind == "conditions":
            stored = Stored(decode(row["event"]), row["event"])
            state.conditions[ConditionKey(*key)] = Condition(stored, row["opener"])
        elif kind in _ROW_TYPES:
            getattr(state, kind)[key] = _build(_ROW_TYPES[kind], row)
        else:
            raise Damaged(f"its state has a table named {kind!r}")
    for kind in ("conditions", *_ROW_TYPES):
        getattr(state, kind).changed.clear()
    return state


def _build(row_type: Any, row: dict[str, Any]) -> Any:
    return row_type(**{each.name: row[each.name] for each in fields(row_type) if each.name in row})


def _verify_ends(database: sqlite3.Connection) -> State:
    state = _load_state(database)
    header = state.header
    ends = database.execute(
        "SELECT (SELECT min(seq) FROM events), (SELECT max(seq) FROM events)"
    ).fetchone()
    if ends != (
        (header.trimmed + 1, header.head) if header.head > header.trimmed else (None, None)
    ):
        raise Damaged(f"it should hold events {header.trimmed + 1} to {header.head}")
    return state


def _verify_all(database: sqlite3.Connection) -> State:
    check_pages(database)
    state = _verify_ends(database)
    rows = database.execute("SELECT seq, crc, data FROM events ORDER BY seq")
    for expected, (seq, crc, data) in enumerate(rows, state.header.trimmed + 1):
        if seq != expected:
            raise Damaged(f"event {expected} is missing")
        _intact(crc, data, f"event {seq}")
    return state
