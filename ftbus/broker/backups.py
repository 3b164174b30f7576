"""Makes checked copies of a store, for backups and for a cluster's snapshots."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ftbus.broker.presence import NO_BROKER
from ftbus.broker.state import Header, State
from ftbus.broker.store import FORMAT, save_state, verify_all
from ftbus.database import Damaged, inspect_database, transaction
from ftbus.errors import BusError


def back_up(source: Path, target: Path) -> Header:
    """Copy a store, live or not, and check the copy. A broker that opens it begins a new log."""
    return copy_store(source, target, detach)


def detach(state: State) -> None:
    """Make a copy's state forget which log and which cluster it came from."""
    state.header.log, state.header.position, state.header.checksum = "", 0, 0
    state.members.clear()
    for node in [node for node, location in state.agents.items() if location.broker == NO_BROKER]:
        del state.agents[node]  # a new log would expect these forgotten nodes again


def copy_store(source: Path, target: Path, amend: Callable[[State], None]) -> Header:
    """Copy a store, check the copy, and let `amend` change its state.

    The target appears whole or not at all.
    """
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
            state = verify_all(copy)
            amend(state)
            with transaction(copy):
                save_state(copy, state)
        partial.replace(target)
        _sync_folder(target.parent)
    except Damaged as error:
        raise BusError(f"the store {source} is damaged ({error}); no backup was made") from None
    except (OSError, sqlite3.Error) as error:
        raise BusError(f"cannot write {target}: {getattr(error, 'strerror', error)}") from None
    finally:
        if partial.exists():
            partial.unlink()
    return state.header


def _sync_folder(folder: Path) -> None:
    """Make a new name in the folder survive a power loss."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
