"""A wrapper's consent that its agent send the command SIGTERM, without waiting for the wrapper.

The consent is a small file in the wrapper's memory, which the agent opens through /proc. It is
given, withdrawn or used, and only the holder of its lock changes that. So the command gets SIGTERM
from one of the two and never from both, and the wrapper can withdraw at any moment, without a word
to an agent that may be busy or stopped.

The agent uses the consent by writing the rank's `Ending` into it, before it sends any signal. So a
wrapper that sees its command die finds the reason there, even if the agent has died since.
"""

import contextlib
import fcntl
import os
import stat
import time

import msgspec

from ftbus import linux
from ftbus.workload.rules import Ending

_NAME = "ftbus-consent"
_BYTES = 4096
_GIVEN, _WITHDRAWN = b"given", b""
# The agent holds the lock for two system calls. One that is stopped there must not stop the rank.
_LOCK_TRIES, _LOCK_PAUSE_S = 200, 0.001


class SignalConsent:
    """The wrapper's end. It begins withdrawn, and its constructor may raise OSError."""

    def __init__(self) -> None:
        self.descriptor = linux.memfd_of_fixed_size(_NAME, _BYTES)
        self._given = False
        _write(self.descriptor, _WITHDRAWN)  # which takes its memory now

    def give(self) -> None:
        if not self._given:
            self._given = True
            self._exchange(_GIVEN)

    def withdraw(self) -> Ending | None:
        """Withdraw the consent, and return the ending for which the agent has used it, if any."""
        if not self._given:
            return None
        self._given = False
        found = self._exchange(_WITHDRAWN)
        return None if found == _GIVEN else msgspec.json.decode(found, type=Ending)

    def _exchange(self, content: bytes) -> bytes:
        for _ in range(_LOCK_TRIES):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_LOCK_PAUSE_S)
        found = _read(self.descriptor)
        _write(self.descriptor, content)
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return found


def use_consent(pid: int, descriptor: int, uid: int, ending: Ending) -> bool:
    """Use a wrapper's consent, and return whether it was given. It never waits for the wrapper."""
    content = msgspec.json.encode(ending)
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        # The caller may be root, and the descriptor anything, so it is opened only once known.
        found = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
        cleanup.callback(os.close, found)
        path = f"/proc/self/fd/{found}"
        if os.readlink(path) != f"/memfd:{_NAME} (deleted)":  # noqa: PTH115 - a fault is waiting
            return False
        file = os.fstat(found)
        if not (stat.S_ISREG(file.st_mode) and file.st_uid == uid and file.st_size == _BYTES):
            return False
        opened = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        cleanup.callback(os.close, opened)
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if linux.has_fixed_size(opened) and len(content) <= _BYTES and _read(opened) == _GIVEN:
            _write(opened, content)
            return True
    return False


def _read(descriptor: int) -> bytes:
    return os.pread(descriptor, _BYTES, 0).partition(b"\0")[0]


def _write(descriptor: int, content: bytes) -> None:
    os.pwrite(descriptor, content.ljust(_BYTES, b"\0"), 0)
