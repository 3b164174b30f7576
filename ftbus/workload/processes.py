"""Processes as /proc shows them, and ending a whole tree of them."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

UNKILLABLE_S = 10.0
_POLL_S = 0.02


class ProcessInfo(NamedTuple):
    """A process as /proc/PID/stat showed it at one moment."""

    pid: int
    parent: int
    state: str
    started: int  # in ticks since boot: with the pid, it names a process for good

    @property
    def stopped(self) -> bool:
        return self.state in "Tt"

    @property
    def age_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / os.sysconf("SC_CLK_TCK")


def read(path: str) -> bytes:
    """Read a file of /proc. A fault waits for this, and pathlib takes several times as long."""
    descriptor, parts = os.open(path, os.O_RDONLY), []
    try:
        while part := os.read(descriptor, 16384):
            parts.append(part)
    finally:
        os.close(descriptor)
    return b"".join(parts)


def look_up(pid: int, started: int | None = None) -> ProcessInfo | None:
    """Return a process, or None if it has ended, or its pid has gone to one started later."""
    try:
        fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        process = ProcessInfo(pid, int(fields[1]), fields[0].decode(), int(fields[19]))
    except (OSError, IndexError):
        return None
    # A process whose first thread has ended shows as a zombie, though the others still run.
    ended = process.state in "ZX" and int(fields[17]) <= 1
    return None if ended or started not in (None, process.started) else process


def user_of(pid: int) -> int | None:
    try:
        return Path(f"/proc/{pid}").stat().st_uid
    except OSError:
        return None


def lineage(pid: int) -> Iterator[ProcessInfo]:
    """Yield the process, its parent, and so on up."""
    while process := look_up(pid):
        yield process
        pid = process.parent


def setter_of(variable: str) -> ProcessInfo | None:
    """Return the ancestor that set a variable: the nearest one that did not inherit it."""
    for process in lineage(os.getppid()):
        try:
            environment = Path(f"/proc/{process.pid}/environ").read_bytes()
        except OSError:
            return process  # another user's, as Slurm's step daemon is
        if f"\0{variable}=".encode() not in b"\0" + environment:
            return process
    return None


def children(pid: int) -> list[int]:
    return _child_lister()(pid)


def descendants(pid: int, spared: Collection[int] = ()) -> list[int]:
    """List all below a process, but for its `spared` children and all below those."""
    children_of = _child_lister()
    found = [each for each in children_of(pid) if each not in spared]
    for each in found:
        found += children_of(each)
    return found


def _child_lister() -> Callable[[int], list[int]]:
    return _children if Path("/proc/thread-self/children").exists() else _scan()


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in threads_of(pid):
            with contextlib.suppress(OSError):
                found += children_of_thread(pid, thread)
    return found


def threads_of(pid: int) -> list[int]:
    return list(map(int, os.listdir(f"/proc/{pid}/task")))  # noqa: PTH208 - as in `read`


def children_of_thread(pid: int, thread: int) -> list[int]:
    """List the children that one thread has made, or raise OSError if the kernel does not say."""
    return list(map(int, read(f"/proc/{pid}/task/{thread}/children").split()))


def _scan() -> Callable[[int], list[int]]:
    """Read all of /proc, and return a stand-in for `_children` on kernels without its files."""
    families: dict[int, list[int]] = {}
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit() and (process := look_up(int(entry.name))):
            families.setdefault(process.parent, []).append(process.pid)
    return lambda pid: families.pop(pid, [])


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def end_descendants(
    grace_s: float, all_gone: Callable[[float], bool], spared: Collection[int] = ()
) -> bool:
    """End all below this process, which must be a subreaper. False if some cannot be killed.

    `all_gone` reaps, and waits up to that many seconds for there to be no child left.
    """
    if all_gone(0):
        return True
    if grace_s > 0:
        for pid in descendants(os.getpid(), spared):
            send(pid, signal.SIGTERM)
            send(pid, signal.SIGCONT)
        if all_gone(grace_s):
            return True
    deadline = time.monotonic() + UNKILLABLE_S
    while time.monotonic() < deadline:
        # Again and again, since a process may fork between being listed and being killed.
        for pid in descendants(os.getpid(), spared):
            send(pid, signal.SIGKILL)
        if all_gone(0.05):
            return True
    return False


def end_orphans(grace_s: float = 0) -> bool:
    """End and reap all below this process, for a subreaper that waits for none of them."""
    return end_descendants(grace_s, _reap_all)


def _reap_all(wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_S)
    return True
