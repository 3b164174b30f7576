"""The reaper: a process between `ftbus run` and its command, which leaves no process behind.

The wrapper and the reaper are both subreapers (see prctl(2)), and whichever outlives the other ends
the command's tree. The reaper is forked before any thread exists, has a process group of its own,
and takes no signal but SIGKILL.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NoReturn

from ftbus.linux import adopt_orphans, die_with_parent
from ftbus.workload import processes

# The wrapper sends single bytes: a signal to pass on, or _END. The reaper answers in lines:
# `exited STATUS`, and later `gone` or `stuck`.
_END = 0


class ReaperHandle:
    """Forks the reaper and the command's process, and is the wrapper's means to direct them.

    The constructor returns with all signals blocked, and the wrapper restores `mask` once it has
    its handlers. The reaper removes `folder` when it ends.
    """

    def __init__(
        self, argv: list[str], variables: dict[str, str], grace_s: float, folder: Path
    ) -> None:
        adopt_orphans()
        self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # Only the foreground group may read the terminal. Otherwise the command gets a group of
        # its own (0), or a signal to the wrapper's group would reach it twice.
        self._group = os.getpgrp() if _in_foreground() else 0
        self.shares_terminal = bool(self._group)  # whose signals then reach the command directly
        self.channel, theirs = socket.socketpair()
        held, self._gate = os.pipe()  # the command's process waits for a byte on this
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            os.close(held)
            return
        try:
            self.channel.close()
            os.close(self._gate)
            os.setpgid(0, 0)
            adopt_orphans()
            signal.signal(signal.SIGCHLD, lambda *_: None)  # if ignored, no status would come
            self.pid = os.getpid()
            child = os.fork() or self._execute(argv, variables, held)
            _ProcessReaper(theirs, child).run(grace_s, folder)
        finally:
            os._exit(0)

    def _execute(self, argv: list[str], variables: dict[str, str], held: int) -> NoReturn:
        """Restore the signals that the command would have without us, wait, and execute it."""
        status = 126
        try:
            os.setpgid(0, self._group)
            die_with_parent()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            if callable(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)
            if os.getppid() == self.pid and os.read(held, 1):
                os.execvpe(argv[0], argv, variables)
        except OSError as error:
            print(f"ftbus: cannot run {argv[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
            status = 127 if isinstance(error, FileNotFoundError) else 126
        finally:
            os._exit(status)

    def send(self, number: int) -> None:
        """Have the command sent a signal."""
        with contextlib.suppress(OSError):
            self.channel.send(bytes([number]))

    def end(self) -> None:
        """Have the command's whole tree ended: SIGTERM, the grace, and SIGKILL."""
        self.send(_END)

    def release(self) -> None:
        """Let the command begin. Until now its process only waits, and takes signals."""
        with contextlib.suppress(OSError):
            os.write(self._gate, b"1")
        os.close(self._gate)


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class _ProcessReaper:
    """The reaper's main loop. It keeps the command's pid until that process has been reaped."""

    def __init__(self, channel: socket.socket, child: int) -> None:
        self._channel = channel
        self._child: int | None = child
        self._woken, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def run(self, grace_s: float, folder: Path) -> None:
        order = self._follow_orders()
        # A wrapper that was killed gets no grace for its ranks: its launcher thinks them gone.
        gone = processes.end_descendants(0 if order is None else grace_s, self._all_gone)
        # First, since a launcher may kill all that is left as soon as the wrapper has exited.
        shutil.rmtree(folder, ignore_errors=True)
        self._reply("gone" if gone else "stuck")
        # The agent is about to walk the tree, and would miss a process that was changing parents.
        while not gone and self._read_order() is not None:
            pass

    def _follow_orders(self) -> int | None:
        """Pass signals on until the command ends or must end. None means that the wrapper died."""
        while self._reap() and self._child is not None:
            if self._channel.fileno() in self._wait(None, self._channel.fileno()):
                if (order := self._read_order()) in (_END, None):
                    return order
                processes.send(self._child, order or 0)
        return _END

    def _wait(self, timeout_s: float | None, *descriptors: int) -> list[int]:
        """Wait until a child ends, or one of the descriptors can be read."""
        poller = select.poll()  # select() cannot take descriptors above 1023
        for descriptor in (self._woken, *descriptors):
            poller.register(descriptor, select.POLLIN)
        return [ready for ready, _ in poller.poll(timeout_s and 1000 * timeout_s)]

    def _read_order(self) -> int | None:
        """Return the wrapper's next order, or None if it has died."""
        with contextlib.suppress(OSError):
            return next(iter(self._channel.recv(1)), None)
        return None

    def _reap(self) -> bool:
        """Reap the children that have ended, and return whether any is left."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 65536)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._child = None
                    self._reply(f"exited {os.waitstatus_to_exitcode(ended[1])}")
        except ChildProcessError:
            return False
        return True

    def _all_gone(self, wait_s: float) -> bool:
        deadline = time.monotonic() + wait_s
        while self._reap():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._wait(left)
        return True

    def _reply(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(f"{text}\n".encode())
