"""The witness: a process that tells to whom a signal for `ftbus run` was sent.

A signal may be sent to the wrapper alone, as by kill(1), to its process group, as by a terminal, or
to every process of the job, as by slurmd. The command must get it once in each case, and the signal
itself does not say which case it is. So the command has a sibling in the wrapper's process group,
which blocks all signals. If the same signal is waiting there, it was not for the wrapper alone.
"""

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

from ftbus.linux import die_with_parent

SWEEP_S = 0.1  # how long a sender may take to go through the job's processes
_ANSWER_S = 5.0
_TITLE = "witness"


class SignalWitness:
    """Forks the witness, and is the reaper's means to ask it. All signals must be blocked."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            self._socket.settimeout(_ANSWER_S)
            return
        try:
            self._socket.close()
            die_with_parent()
            _retitle(argv)
            while number := theirs.recv(1):
                theirs.send(bytes([has_arrived(number[0], SWEEP_S)]))
        finally:
            os._exit(0)

    def has_had(self, number: int) -> bool:
        """Whether the witness has had this signal too. False if it is dead or does not answer."""
        try:
            self._socket.send(bytes([number]))
            return self._socket.recv(1) == bytes([True])
        except OSError:
            self.dismiss()  # or its late answer would be taken for the next
            return False

    def dismiss(self) -> None:
        """Have the witness exit."""
        self._socket.close()


def has_arrived(number: int, wait_s: float) -> bool:
    """Take a signal that this process has blocked, and return whether there was one."""
    return signal.sigtimedwait([number], wait_s) is not None


def _retitle(argv: Sequence[str]) -> None:
    """Show the command's words in place of the wrapper's, so that pkill matches both or neither.

    Otherwise `pkill ftbus` would reach the witness and not the command, and the signal be lost.
    """
    with contextlib.suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        Path("/proc/self/comm").write_text(_TITLE)
        start, end = map(int, Path("/proc/self/stat").read_text().split()[47:49])
        title = os.fsencode("\0".join([_TITLE, *argv]))
        memory.seek(start)
        memory.write(title[: end - start - 1].ljust(end - start, b"\0"))
