"""Finds the processes that have given files open, which is how they hold simulated chips."""

import fcntl
import os
import signal
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path


def openers(paths: Collection[Path]) -> dict[Path, set[int]]:
    """Return the pids that have each file open. Only root sees other users' processes."""
    found: dict[Path, set[int]] = {path: set() for path in paths}
    wanted = {path.name: path for path in paths if _may_be_open(path)}
    for pid, link in _descriptors() if wanted else ():
        with suppress(OSError):  # the descriptor has been closed meanwhile
            # The name is compared first, since looking at every file could hang on a dead mount.
            path = wanted.get(os.readlink(link).rpartition("/")[2])  # noqa: PTH115
            if path and path.samefile(link):
                found[path].add(pid)
    return found


def _descriptors() -> Iterator[tuple[int, str]]:
    """Yield the pid and the link in /proc of every open file that this process may look at.

    The links are strings, since making a Path of each would double the cost of every poll.
    """
    for pid in [int(each.name) for each in os.scandir("/proc") if each.name.isdigit()]:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            yield from ((pid, link.path) for link in links)


def _may_be_open(path: Path) -> bool:
    """Return False if nobody has the file open, which spares an idle node the search of /proc.

    The kernel grants a write lease only to a file's sole opener. Closing the file ends the lease.
    """
    with path.open("rb") as file:
        try:
            # Whoever opens the file meanwhile makes the kernel signal us, and SIGIO would be fatal.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            return True
    return False
