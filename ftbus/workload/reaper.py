"""The reaper: a process between `ftbus run` and its command, which can end the command's tree.

The wrapper and the reaper are both subreapers (see prctl(2)), so if either is killed, the other
ends the tree. The reaper has a session of its own, and takes no signal but SIGKILL. It is forked
before any thread exists, and before the wrapper loads the bus, so it is small. Keep its imports so.

Under `--recover` it outlasts the command. It then ends the tree and follows a new process whenever
the wrapper says so, and it has the fork servers of forks/servers.py as children.
"""

import contextlib
import errno
import gc
import marshal
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ftbus.linux import adopt_orphans, die_with_parent
from ftbus.workload import processes
from ftbus.workload.launch import remove_folder
from ftbus.workload.trainers import WorkerFinder
from ftbus.workload.witness import SWEEP_S, SignalWitness, has_arrived

if TYPE_CHECKING:
    from ftbus.workload.forks.servers import ForkServers

# The wrapper sends single bytes: a signal to pass on, or one of these last orders. The reaper sends
# the witness's pid, and then lines: `staying` if it waits for workers, `exited STATUS`, and then
# `gone` or `stuck`.
_END, _END_SIGNALLED, _KILL, _LEAVE = _LAST_ORDERS = 0, 122, 126, 127
# With fork servers there are more orders. It answers the first two with `cleared` or `uncleared`.
# The third is followed by a pid, and answered with `following` or `unfollowed`.
_CLEAR, _CLEAR_AT_ONCE, _FOLLOW = 123, 124, 125
_PID_BYTES = 4
_EXEC_S = 0.5  # how long a worker that was forked just before its parent's exit may take to exec


class ReaperHandle:
    """Forks the reaper, and is the wrapper's means to direct it.

    The constructor returns with all signals blocked, and the wrapper restores `mask` once it has
    its handlers. `restarts` prepares the fork servers of `--recover`.
    """

    def __init__(self, argv: list[str], *, restarts: bool) -> None:
        self.servers: ForkServers | None = None
        if restarts:
            from ftbus.workload.forks import servers

            self.servers = servers.ForkServers(argv, os.environ.get("PATH"))
        adopt_orphans()
        self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.has_terminal = _has_terminal()
        self.left = False  # the reaper has been told to leave the command's processes running
        self.signalled = False  # the agent has sent the command's tree its SIGTERM
        leads_group = os.getpgrp() == os.getpid()
        # The command belongs in the wrapper's process group, where it would be without us. But it
        # would also lead that group, and scripts rely on that with `kill -- -$$`. So it gets a
        # group of its own, unless that would cost it the terminal.
        self.own_group = leads_group and not self.has_terminal
        self.channel, theirs = socket.socketpair()
        held, self._gate = os.pipe()  # the command's process waits for a byte on this
        awaited, self._plan = os.pipe()  # the reaper waits for `fork_command` on this
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            os.close(held)
            os.close(awaited)
            if self.servers:
                self.servers.close_servers_ends()
            return
        try:
            self.channel.close()
            os.close(self._gate)
            os.close(self._plan)
            with os.fdopen(awaited, "rb") as plan:
                variables, grace_s, folder, changing = marshal.load(plan)
            adopt_orphans()
            signal.signal(signal.SIGCHLD, lambda *_: None)  # if ignored, no status would come
            self.pid = os.getpid()
            helpers: set[int] = set()
            if self.servers and changing is not None:
                helpers = self.servers.fork(variables, changing, partial(self._execute, argv))
            child = os.fork() or self._execute(argv, variables, held)
            _close_inherited()
            witness = SignalWitness(argv)
            with contextlib.suppress(OSError):
                theirs.send(witness.pid.to_bytes(_PID_BYTES))
            reaper = _ProcessReaper(theirs, child, witness, variables, leads_group, helpers)
            os.setsid()
            gc.freeze()  # or a collection would copy the pages that it shares with the wrapper
            gc.enable()
            reaper.run(grace_s, Path(folder))
        finally:
            os._exit(0)

    def fork_command(
        self, variables: dict[str, str], grace_s: float, folder: Path, changing: set[str] | None
    ) -> None:
        """Have the reaper fork the command's process. It removes `folder` when it ends.

        With `changing`, the variables that may differ for a later process, it forks the servers.
        """
        if changing is None:
            self.servers = None
        with contextlib.suppress(OSError), os.fdopen(self._plan, "wb") as plan:
            marshal.dump((variables, grace_s, str(folder), changing), plan)

    def wait_forked(self) -> int:
        """Wait until `fork_command` is carried out, and return the witness's pid, or else 0."""
        with contextlib.suppress(OSError):
            return int.from_bytes(self.channel.recv(_PID_BYTES))
        return 0

    def _execute(
        self, argv: list[str], variables: Mapping[str, str], held: int | None = None
    ) -> NoReturn:
        """Restore the signals that the command would have without us, wait, and execute it."""
        status = 126
        try:
            if self.own_group:
                os.setpgid(0, 0)
            die_with_parent()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            if callable(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self.mask)
            if os.getppid() == self.pid and (held is None or os.read(held, 1)):
                _execute_as_a_shell_does(argv, variables)
        except OSError as error:
            print(f"ftbus: cannot run {argv[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
            status = 127 if isinstance(error, FileNotFoundError) else 126
        finally:
            os._exit(status)

    def pass_on(self, number: int) -> None:
        """Have the command sent a signal that the wrapper has had, unless it has had it too."""
        self._order(number)

    def end(self) -> None:
        """Have the command's whole tree ended: SIGTERM, the grace, and SIGKILL."""
        self._order(_END_SIGNALLED if self.signalled else _END)

    def kill(self) -> None:
        """Have the command's whole tree killed at once."""
        self._order(_KILL)

    def leave(self) -> None:
        """Have the reaper exit, and leave alone whatever the command has left running."""
        self.left = True
        self._order(_LEAVE)

    def clear(self, *, at_once: bool) -> None:
        """Have the command's whole tree ended, but not the reaper and its fork servers."""
        self._order(_CLEAR_AT_ONCE if at_once else _CLEAR)

    def follow(self, pid: int) -> None:
        """Have the reaper take this child, which a fork server has made, for the command."""
        self._order(_FOLLOW, pid.to_bytes(_PID_BYTES))

    def _order(self, order: int, detail: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            self.channel.send(bytes([order]) + detail)

    def release(self) -> None:
        """Let the command begin. Until now its process only waits, and takes signals."""
        with contextlib.suppress(OSError):
            os.write(self._gate, b"1")
        os.close(self._gate)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _close_inherited() -> None:
    """Close the launcher's descriptors, once the command has them. Our own are not inheritable.

    A launcher sees a rank end when they close, and this process outlives a wrapper that is killed.
    MPICH's mpiexec would use that time to reap the wrapper, and exit with 9 for the whole job.
    The fork servers of `--recover` must keep theirs, for the processes that they will make.
    """
    for descriptor in [int(each.name) for each in Path("/proc/self/fd").iterdir()]:
        with contextlib.suppress(OSError):  # one of them was the listing's own
            if os.get_inheritable(descriptor):
                os.close(descriptor)


def _execute_as_a_shell_does(argv: list[str], variables: Mapping[str, str]) -> NoReturn:
    """Execute a program, or have the shell run it if it is a script with no #! line."""
    try:
        os.execvpe(argv[0], argv, variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *argv], variables)


class _ProcessReaper:
    """The reaper's main loop.

    It follows the command until that exits. If it exits with 0 and leaves workers running, it then
    follows those in the command's place, and the first of them to fail gives the exit status.
    """

    def __init__(
        self,
        channel: socket.socket,
        command: int,
        witness: SignalWitness,
        variables: dict[str, str],
        leads_group: bool,
        servers: set[int],
    ) -> None:
        self._servers = servers  # those that are still alive
        self._restarts = bool(servers)
        self._variables = variables
        self._channel = channel
        self._command = command
        self._witness = witness
        self._followed = {command}
        self._status = 0
        self._reported = False
        self._session = os.getsid(0)
        self._finder = WorkerFinder(variables, self._session)
        self._wrappers_group, self._wrapper_leads = os.getpgrp(), leads_group
        self._woken, waker = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def run(self, grace_s: float, folder: Path) -> None:
        order = self._follow_orders(grace_s)
        self._witness.dismiss()
        self._end_servers()
        if order == _END_SIGNALLED:
            self._all_gone(grace_s)
        # A wrapper that was killed gets no grace for its ranks: its launcher thinks them gone.
        grace_s = grace_s if order == _END else 0
        gone = order == _LEAVE or processes.end_descendants(grace_s, self._all_gone)
        # First, since a launcher may kill all that is left as soon as the wrapper has exited.
        remove_folder(folder)
        if not self._followed:
            self._report_exit()
        self._reply("gone" if gone else "stuck")
        # The agent is about to walk the tree, and would miss a process that was changing parents.
        while not gone and self._read_order() is not None:
            pass

    def _follow_orders(self, grace_s: float) -> int | None:
        """Pass signals on until no process is left, or a last order comes, which is returned.

        None means that the wrapper has died.
        """
        while self._reap():
            if not self._followed and not self._reported:
                self._follow_workers()
            elif self._channel.fileno() in self._wait(None, self._channel.fileno()):
                if (order := self._read_order()) is None or order in _LAST_ORDERS:
                    return order
                if order == _FOLLOW:
                    self._follow(int.from_bytes(self._channel.recv(_PID_BYTES)))
                elif order in (_CLEAR, _CLEAR_AT_ONCE):
                    self._clear(grace_s if order == _CLEAR else 0)
                else:
                    self._pass_on(order)
        return _END

    def _helpers(self) -> set[int]:
        return {self._witness.pid, *self._servers}

    def _clear(self, grace_s: float) -> None:
        self._followed, self._reported = set(), True

        def all_gone(wait_s: float) -> bool:
            deadline = time.monotonic() + wait_s
            while self._reap() and set(processes.children(os.getpid())) - self._helpers():
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._wait(left)
            return True

        gone = processes.end_descendants(grace_s, all_gone, self._helpers())
        self._reply("cleared" if gone else "uncleared")

    def _follow(self, pid: int) -> None:
        if pid not in processes.children(os.getpid()):  # it was killed, and has been reaped
            self._reply("unfollowed")
            return
        self._command, self._followed, self._status, self._reported = pid, {pid}, 0, False
        self._finder = WorkerFinder(self._variables, self._session)
        self._reply("following")

    def _end_servers(self) -> None:
        for server in self._servers:
            for pid in (*processes.descendants(server), server):
                processes.send(pid, signal.SIGKILL)
        deadline = time.monotonic() + _EXEC_S
        while self._reap() and self._servers and (left := deadline - time.monotonic()) > 0:
            self._wait(left)

    def _follow_workers(self) -> None:
        """Follow the workers that are left, or else report the exit."""
        deadline = time.monotonic() + _EXEC_S
        while self._status == 0 and time.monotonic() < deadline:
            left = set(processes.children(os.getpid())) - self._helpers()
            self._followed = self._finder.find(left)
            if self._followed:
                self._reply("staying")
                return
            if not left:
                break
            self._wait(_EXEC_S / 10)
            self._reap()
        # After a failure its exit waits for the last order, since a fault may be on its way.
        if not (self._restarts or self._status):
            self._witness.dismiss()
        self._report_exit()

    def _pass_on(self, number: int) -> None:
        """Send a signal to those who would have had it without us, and have not had it."""
        witnessed = self._witness.has_had(number)
        groups: set[int] = set()
        # Workers are not in the wrapper's group, but Ctrl-C must still end the wait for them.
        if witnessed and (self._wrapper_leads or self._command not in self._followed):
            groups = set(map(os.getpgid, self._followed)) - {self._wrappers_group}
        # This process is in no group of the job's, so what comes here too was sent to everyone.
        if has_arrived(number, SWEEP_S if groups else 0):
            groups.clear()
        for group in groups:
            processes.send(-group, number)
        # SIGCONT is always sent, since it may have overtaken a SIGTSTP that was on its way here.
        if not witnessed or (number == signal.SIGCONT and not groups):
            for pid in self._followed:
                processes.send(pid, number)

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
                self._servers.discard(ended[0])
                if ended[0] in self._followed:
                    self._followed.remove(ended[0])
                    self._status = self._status or os.waitstatus_to_exitcode(ended[1])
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

    def _report_exit(self) -> None:
        if not self._reported:
            self._reported = True
            self._reply(f"exited {self._status}")

    def _reply(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(f"{text}\n".encode())
