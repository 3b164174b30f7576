"""How the broker's store and the agent's spool use SQLite: versioned, and synced on commit."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

from ftbus.errors import BusError, StoreFull

# After these errors, as under a quota, the transaction is known to be undone. A failed sync is not
# among them, because it leaves the outcome unknown.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_MAX_WAL_BYTES = 16 * 2**20


class Damaged(Exception):
    """The data that was read from a file is not the data that was written."""


@dataclass(frozen=True, slots=True)
class Format:
    """Describes one kind of SQLite file: how to create it, recognize it and speak of it."""

    what: str  # the file's name in messages, such as "spool"
    application_id: int
    version: int
    schema: str
    remedy: str  # what to tell the user to do about a damaged file


def open_database(
    path: Path, form: Format, verify: Callable[[sqlite3.Connection], object], *, was_used: bool
) -> sqlite3.Connection:
    """Open or create the file. One that is damaged or too new is refused, and left untouched.

    `was_used` says that the file is known to have held data, so that it may not be blank.
    """
    if path.exists() and Path(f"{path}-journal").exists():
        # The power failed as a new or restored file was being switched to a write-ahead log. The
        # file may be torn until SQLite has rolled that back, which takes a writable connection.
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA schema_version")
    exists = path.exists() and inspect_database(path, form, verify)
    if was_used and path.exists() and not exists:
        raise damaged(path, form, "it is empty, but has held data")
    try:
        if not exists:
            path.touch(0o600)
        database = sqlite3.connect(path, isolation_level=None)
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=FULL")
        # Some builds of SQLite zero freed pages, by way of the write-ahead log. Deleting old events
        # would then need free space, just when the disk is full.
        database.execute("PRAGMA secure_delete=FAST")
        database.execute(f"PRAGMA journal_size_limit={_MAX_WAL_BYTES}")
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
    """Check the file without writing to it, and return False if it is still blank.

    `verify` makes the checks that are particular to this format, and raises Damaged.
    """
    wal = Path(f"{path}-wal")
    if wal.exists() and wal.stat().st_size and not path.stat().st_size:
        # SQLite would take the file for a new one, and delete the log.
        raise damaged(path, form, "it is empty, but its write-ahead log is not")
    # Without a write-ahead log to read, "immutable" spares SQLite from making one.
    mode = "mode=ro" if wal.exists() else "immutable=1"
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
        raise damaged(path, form, error) from None
    return True


def damaged(path: Path, form: Format, how: object) -> BusError:
    return BusError(f"the {form.what} {path} is damaged ({how}); {form.remedy}")


def checksum(data: bytes, key: bytes = b"") -> int:
    """Return the CRC of a row's data and key.

    The key is included because damage to it would hide the row, or put it in another's place.
    """
    return crc32(data, crc32(key))


def intact(crc: int, data: object, what: str, key: bytes = b"") -> bytes:
    """Return a row's data if it matches its checksum, and raise Damaged if not."""
    if not isinstance(data, bytes) or checksum(data, key) != crc:
        raise Damaged(f"{what} fails its checksum")
    return data


def check_pages(database: sqlite3.Connection) -> None:
    """Raise Damaged if SQLite finds a fault in the file's own structure."""
    (result,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if result != "ok":
        raise Damaged(" ".join(result.split()))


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
