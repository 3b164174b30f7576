"""Keeps two processes out of one folder or socket. The kernel frees a dead process's lock."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ftbus.errors import BusError


@contextmanager
def exclusive_lock(path: Path, what: str) -> Iterator[None]:
    """Hold a lock on the file, or fail at once with an error that names `what` and its holder."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 16).decode(errors="replace").strip()
            by = f"process {holder}" if holder.isdigit() else "another process"
            raise BusError(f"{what} is already in use by {by}") from None
        with suppress(OSError):  # the pid is a courtesy, and a full disk must not stop a daemon
            os.pwrite(descriptor, f"{os.getpid():<15}\n".encode(), 0)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def data_folder(path: Path) -> Iterator[None]:
    """Create a daemon's private folder if need be, and lock it against a second daemon."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (path / "lock").touch(0o600)
    except OSError as error:
        raise BusError(f"cannot use {path} as a data folder: {error.strerror}") from None
    with exclusive_lock(path / "lock", f"the data folder {path}"):
        yield
