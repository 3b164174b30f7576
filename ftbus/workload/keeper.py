"""The process between `ftbus run` and its command, which sees to it that nothing is orphaned.

Wrapper and keeper are both subreapers, and whichever outlives the other ends the tree. The keeper
is forked before any thread exists, has a process group of its own, and takes no signal but SIGKILL.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ftbus.prctl import adopt_orphans, die_with_parent
from ftbus.workload import processes

# The wrapper sends single bytes: a signal to pass on, or END. The keeper answers in lines:
# `exited STATUS`, and later `gone` or `stuck`.
END = 0


@dataclass(frozen=True, slots=True)
class Kept:
    pid: int  # the keeper's
    line: socket.socket
    shares_terminal: bool  # so the terminal's signals reach the command by themselves
    mask: set[int | signal.Signals]  # to be restored once the wrapper has its handlers
    gate: int

    def release(self) -> None:
        """Let the command begin. Until now its process only waits, and takes signals."""
        with contextlib.suppress(OSError):
            os.write(self.gate, b"1")
        os.close(self.gate)


def start(
    command: Sequence[str], environment: Mapping[str, str], grace_s: float, folder: Path
) -> Kept:
    """Ready the command. Returns with all signals blocked. `folder` goes with the keeper."""
    adopt_orphans()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    group = os.getpgrp() if _in_foreground() else 0
    ours, theirs = socket.socketpair()
    held, gate = os.pipe()
    if pid := os.fork():
        theirs.close()
        os.close(held)
        return Kept(pid, ours, bool(group), mask, gate)
    try:
        ours.close()
        os.close(gate)
        os.setpgid(0, 0)
        adopt_orphans()
        signal.signal(signal.SIGCHLD, lambda *_: None)  # if it were ignored, no status would come
        keeper = os.getpid()
        child = os.fork() or _become(command, environment, keeper, group, mask, held)
        _Keeper(theirs, child).keep(grace_s, folder)
    finally:
        os._exit(0)


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _become(
    command: Sequence[str],
    environment: Mapping[str, str],
    keeper: int,
    group: int,
    mask: set[int | signal.Signals],
    held: int,
) -> NoReturn:
    status = 126
    try:
        # Apart from the wrapper, or a signal to that group would come twice; but only the
        # foreground group may read the terminal.
        os.setpgid(0, group)
        die_with_parent()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if os.getppid() == keeper and os.read(held, 1):
            os.execvpe(command[0], list(command), environment)
    except OSError as error:
        print(f"ftbus: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
        status = 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        os._exit(status)


class _Keeper:
    def __init__(self, line: socket.socket, child: int) -> None:
        self._line = line
        self._child: int | None = child
        self._woken, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def keep(self, grace_s: float, folder: Path) -> None:
        order = self._follow_orders()
        # A wrapper that was killed gets no grace for its ranks: its launcher thinks them gone.
        gone = processes.end_descendants(0 if order is None else grace_s, self._all_gone)
        # First, since a launcher may kill all that is left as soon as the wrapper has exited.
        shutil.rmtree(folder, ignore_errors=True)
        self._say("gone" if gone else "stuck")
        # The agent is about to walk the tree, and would miss a process that was changing parents.
        while not gone and self._order() is not None:
            pass

    def _follow_orders(self) -> int | None:
        """Until the command ends, or the wrapper says END, or dies (None)."""
        while self._reap() and self._child is not None:
            if self._line.fileno() in self._wait(None, self._line.fileno()):
                if (order := self._order()) in (END, None):
                    return order
                processes.send(self._child, order or 0)
        return END

    def _wait(self, timeout_s: float | None, *descriptors: int) -> list[int]:
        """Until a child ends, or one of these can be read. Not select: they may be above 1023."""
        poller = select.poll()
        for descriptor in (self._woken, *descriptors):
            poller.register(descriptor, select.POLLIN)
        return [ready for ready, _ in poller.poll(timeout_s and 1000 * timeout_s)]

    def _order(self) -> int | None:
        with contextlib.suppress(OSError):
            return next(iter(self._line.recv(1)), None)
        return None

    def _reap(self) -> bool:
        """Whether any child is left."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 65536)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._child = None
                    self._say(f"exited {os.waitstatus_to_exitcode(ended[1])}")
        except ChildProcessError:
            return False
        return True

    def _all_gone(self, patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s
        while self._reap():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._wait(left)
        return True

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._line.sendall(f"{text}\n".encode())
