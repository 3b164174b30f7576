"""How the broker's store and the agent's spool use SQLite: versioned, and synced on commit."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

from ftbus.errors import BusError, StoreFull

# A failed write, as under a quota, leaves the transaction undone. A failed sync leaves it unknown.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_LOG_BYTES = 16 * 2**20


class Damaged(Exception):
    """What was read is not what was written."""


@dataclass(frozen=True, slots=True)
class Format:
    what: str
    application_id: int
    version: int
    schema: str
    remedy: str


def open_database(
    path: Path, form: Format, verify: Callable[[sqlite3.Connection], object]
) -> sqlite3.Connection:
    """Open or create the file. One that is damaged or too new is refused, and left untouched."""
    exists = path.exists() and inspect_database(path, form, verify)
    try:
        if not exists:
            path.touch(0o600)
        database = sqlite3.connect(path, isolation_level=None)
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=FULL")
        # Some builds zero what they free, through the log: a trim would need room to make room.
        database.execute("PRAGMA secure_delete=FAST")
        database.execute(f"PRAGMA journal_size_limit={_LOG_BYTES}")
        if not exists:
            database.executescript(
                f"BEGIN; {form.schema}; PRAGMA application_id={form.application_id};"
                f"PRAGMA user_version={form.version}; COMMIT"
            )
    except (sqlite3.Error, OSError) as error:
        raise BusError(f"cannot open the {form.what} {path}: {error}") from None
    return database


def inspect_database(
    path: Path, form: Format, verify: Callable[[sqlite3.Connection], object]
) -> bool:
    """Check the file without writing to it. False if it is still blank."""
    # Without a write-ahead log to read, "immutable" spares SQLite from making one.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as database:
            (application_id,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                return False
            if application_id != form.application_id:
                raise BusError(f"{path} is not an ftbus {form.what}")
            if version > form.version:
                raise BusError(
                    f"the {form.what} {path} has format {version}, and this ftbus reads up to "
                    f"{form.version}; upgrade ftbus"
                )
            verify(database)
    except (sqlite3.Error, Damaged, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_CANTOPEN:
            raise BusError(f"cannot open the {form.what} {path}: {error}") from None
        raise BusError(f"the {form.what} {path} is damaged ({error}); {form.remedy}") from None
    return True


def checksum(data: bytes, key: bytes = b"") -> int:
    """Over a row's key too: damage to that would hide the row, or put it in another's place."""
    return crc32(data, crc32(key))


def intact(crc: int, data: object, what: str, key: bytes = b"") -> bytes:
    if not isinstance(data, bytes) or checksum(data, key) != crc:
        raise Damaged(f"{what} fails its checksum")
    return data


def check_pages(database: sqlite3.Connection) -> None:
    (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise Damaged(" ".join(verdict.split()))


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Commit and sync, or raise StoreFull with nothing written. Any other failure is fatal."""
    try:
        database.execute("BEGIN IMMEDIATE")
        yield
        database.execute("COMMIT")
    except sqlite3.Error as error:
        if database.in_transaction:
            database.execute("ROLLBACK")
        if error.sqlite_errorcode in _NO_ROOM:
            raise StoreFull(f"the disk is full ({error})") from None
        if error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT:
            raise BusError(f"the file is damaged ({error}); restore a backup") from None
        raise BusError(f"cannot write to disk: {error}") from None
