"""The start of `ftbus run`. It loads little, since the keeper is a fork of it."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ftbus.errors import InvalidInput
from ftbus.workload import keeper, processes
from ftbus.workload.identity import WRAPPED, Given, Identity, identify

WRAPPER_FOLDER = "FTBUS_WRAPPER"
PROGRESS_FILE = "FTBUS_PROGRESS_FILE"
HANG_TIMEOUT = "FTBUS_HANG_TIMEOUT"
CHECKPOINT_SIGNAL = "FTBUS_CHECKPOINT_SIGNAL"
OBSERVE = "FTBUS_RANK_OBSERVE"
GUARDS_SOCKET = "guards"
_LONGEST_TEMPORARY_PATH = 70  # a socket's path has at most 107 bytes


@dataclass(frozen=True, slots=True)
class Options:
    url: str | None = None
    credentials: str | Path | None = None
    observe: bool = False
    hang_timeout: float | None = None

    def as_variables(self) -> dict[str, str]:
        """How a guard inside the command learns them."""
        values = {
            "FTBUS_URL": self.url,
            "FTBUS_CREDENTIALS": self.credentials and Path(self.credentials).absolute(),
            OBSERVE: int(self.observe),
            HANG_TIMEOUT: self.hang_timeout,
        }
        return {name: str(value) for name, value in values.items() if value}


@dataclass(frozen=True, slots=True)
class Launch:
    identity: Identity
    kept: keeper.Kept
    launcher: processes.Process | None  # above it, if its end is the job's
    folder: Path
    guards: socket.socket
    progress: Path
    grace_s: float


def identify_this_process(given: Given) -> Identity:
    return identify(os.environ, given, fallback_job=f"{socket.gethostname()}-{os.getpid()}")


def _new_folder() -> Path:
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"):
        if parent.startswith("/") and len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PATH:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="ftbus-run-", dir=parent))
    raise InvalidInput("cannot write to $TMPDIR, /tmp or /dev/shm; set TMPDIR to a short path")


def launch(command: Sequence[str], given: Given, options: Options, grace_s: float) -> Launch:
    identity = identify_this_process(given)
    # Not the parent, which may be a script that starts ranks in the background and exits.
    launcher = processes.setter_of(identity.launcher_sign) if identity.launcher_sign else None
    folder = _new_folder()
    guards = socket.socket(socket.AF_UNIX)
    guards.bind(str(folder / GUARDS_SOCKET))
    guards.listen(socket.SOMAXCONN)
    environment = {
        # A wrapper further in must not send the signal a second time.
        **{name: value for name, value in os.environ.items() if name != CHECKPOINT_SIGNAL},
        **options.as_variables(),
        WRAPPED: identity.as_json(),
        WRAPPER_FOLDER: str(folder),
        PROGRESS_FILE: str(folder / "progress"),
    }
    kept = keeper.start(command, environment, grace_s, folder)
    return Launch(identity, kept, launcher, folder, guards, folder / "progress", grace_s)
