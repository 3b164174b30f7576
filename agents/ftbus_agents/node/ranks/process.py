"""One rank of the built-in scheduler, as a process that can outlive the agent that started it.

Only a parent learns an exit status. So a small shell stays between the agent and `ftbus run`, and
writes its own pid and then the status into a file. It holds a lock on that file, which tells any
later agent whether it is alive, whatever has become of its pid.

A disk that fills up must not lose the status, or finished work would run again. So the file gets
its space before the rank starts, and where even overwriting needs space, the shell keeps trying.
"""

import contextlib
import fcntl
import logging
import os
import pwd
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from ftbus.events.catalog.scheduling import LOST_STATUS, Launch
from ftbus.workload import processes

log = logging.getLogger(__name__)

_STATUS_SHELL = (
    'trap : TERM; echo $$ >&0 || exit; cd -- "$1" && shift && "$@" </dev/null; '
    'set -- $?; until echo "$1" >&0; do command -p sleep 1; done'
)
_STATUS_BYTES = 64
_CANNOT_START = 126
_STOP_GRACE_S = 15.0


def log_path(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.log"


class _StatusFile(NamedTuple):
    """What the shell's file says so far."""

    shell_alive: bool
    shell_pid: int | None = None
    exit_status: int | None = None


class RankProcess:
    """Starts, stops and polls one rank, also one that an earlier run of the agent started."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._log = log_path(folder, rank)
        self._file = folder / f"{rank}.status"
        self._child: subprocess.Popen[bytes] | None = None
        self._status: int | None = None
        self._group: int | None = None  # its process group, once it has been seen alive
        self._kill_at: float | None = None
        self._signalled: int | None = None  # the last signal that was sent
        self.maybe_signalled = False  # by an earlier run of the agent
        # Its file is made before it starts, so it is never started twice.
        self.started = self._file.exists()

    @property
    def finished(self) -> bool:
        """Whether it has exited with 0 by itself. Many programs also do so on SIGTERM."""
        return self._status == 0 and not (self._signalled or self.maybe_signalled)

    def start(self, launch: Launch, variables: Mapping[str, str], user: str) -> None:
        """Start the rank as that Unix user, or say in its log why that failed.

        It raises OSError, and leaves the rank as lost, if the rank's files cannot be written.
        """
        self.decline()
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("xb", buffering=0) as status, self._log.open("ab") as output:
            os.pwrite(status.fileno(), b" " * _STATUS_BYTES, 0)
            try:
                self._child = _spawn(launch, variables, user, status, output)
                self._status = None
            except (OSError, KeyError, ValueError) as error:
                self._status = _CANNOT_START
                log.error("cannot start the rank of %s: %s", self._log, error)
                output.write(f"ftbus: cannot start the rank: {error}\n".encode(errors="replace"))

    def decline(self) -> None:
        """Never start the rank, and report it as lost, so that its job runs again at no cost."""
        self.started, self._status = True, LOST_STATUS

    def stop(self, now: float) -> None:
        """Have `poll` send SIGTERM, and later SIGKILL. A rank that has not started never will."""
        if not self.started:
            self.started, self._status = True, 128 + signal.SIGTERM
        elif self._kill_at is None:
            self._kill_at = now + _STOP_GRACE_S

    def poll(self, now: float) -> int | None:
        """Send any signal that is due, and return the exit status, or None while the rank runs."""
        if self._status is not None:
            return self._status
        file = self._read()
        if file.shell_alive:
            if self._group is None and file.shell_pid and self._belongs_to_user(file.shell_pid):
                self._group = file.shell_pid
            if self._kill_at is not None:
                self._signal(signal.SIGKILL if now >= self._kill_at else signal.SIGTERM)
            return None
        self.started = True
        if file.exit_status is not None:
            self._status = file.exit_status
        else:
            self._status = 128 + self._signalled if self._signalled else LOST_STATUS
            self._signal(signal.SIGKILL)  # the shell alone may have been killed
        if self._child is not None:
            self._child.wait()
        return self._status

    def _belongs_to_user(self, pid: int) -> bool:
        """Check a pid from the file. The user could write any, and the agent may be root."""
        try:
            return processes.user_of(pid) == self._log.stat().st_uid
        except OSError:
            return False

    def _read(self) -> _StatusFile:
        try:
            with self._file.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    alive = False
                except BlockingIOError:
                    alive = True
                numbers = [int(word) for word in file.read(_STATUS_BYTES).split() if word.isdigit()]
                return _StatusFile(alive, *numbers[:2])
        except FileNotFoundError:
            return _StatusFile(self._child is not None and self._child.poll() is None)

    def _signal(self, number: int) -> None:
        if self._group and self._signalled != number:
            self._signalled = number
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, number)
                os.killpg(self._group, signal.SIGCONT)


def _spawn(
    launch: Launch, variables: Mapping[str, str], user: str, status: IO[bytes], output: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Start the shell, which inherits the lock on the `status` file as its standard input."""
    account = pwd.getpwnam(user)
    fcntl.flock(status, fcntl.LOCK_EX)
    # The agent's own settings name its key and the broker, so the rank must not inherit them.
    inherited = {key: each for key, each in os.environ.items() if not key.startswith("FTBUS_")}
    identity = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    switch: dict[str, Any] = {}
    if account.pw_uid != os.getuid():
        os.fchown(output.fileno(), account.pw_uid, account.pw_gid)  # for /dev/stderr
        groups = os.getgrouplist(account.pw_name, account.pw_gid)
        switch = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
    # -P keeps the job's folder from shadowing the wrapper's own modules.
    flags = ("--end-leftovers", "--recover") if launch.recover else ("--end-leftovers",)
    wrapper = (sys.executable, "-P", "-m", "ftbus", "run", *flags, "--")
    return subprocess.Popen(
        ["/bin/sh", "-c", _STATUS_SHELL, "ftbus-rank", launch.folder, *wrapper, *launch.command],
        env={**inherited, **identity, **launch.environment, **variables},
        cwd="/",
        stdin=status,
        stdout=output,
        stderr=output,
        start_new_session=True,
        **switch,
    )
