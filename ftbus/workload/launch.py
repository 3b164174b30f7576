"""The settings with which a rank is launched, and the variables and files that hand them down.

It imports nothing of ftbus, since `ftbus run` reads its flags before it forks the reaper.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

WRAPPER_FOLDER = "FTBUS_WRAPPER"
PROGRESS_FILE = "FTBUS_PROGRESS_FILE"
HANG_TIMEOUT = "FTBUS_HANG_TIMEOUT"
CHECKPOINT_SIGNAL = "FTBUS_CHECKPOINT_SIGNAL"
OBSERVE = "FTBUS_RANK_OBSERVE"
RECOVER = "FTBUS_RECOVER"
SPARES = "FTBUS_SPARES"
GENERATION = "FTBUS_GENERATION"  # under --recover, the one in which the process was started
RECOVERY_SOCKET = "recovery"
GUARDS_SOCKET = "guards"
TERMINATED_FILE = "terminated"
ABORT_GRACE_S = 2.0


class Options(NamedTuple):
    """The settings that the guard and `ftbus run` have in common."""

    url: str | None = None
    credentials: str | Path | None = None
    observe: bool = False
    hang_timeout: float | None = None

    def as_variables(self) -> dict[str, str]:
        """Return them as the environment variables that a guard inside the command reads."""
        values = {
            "FTBUS_URL": self.url,
            "FTBUS_CREDENTIALS": self.credentials and Path(self.credentials).absolute(),
            OBSERVE: int(self.observe),
            HANG_TIMEOUT: self.hang_timeout,
        }
        return {name: str(value) for name, value in values.items() if value}


class RecoverySettings(NamedTuple):
    """The settings of `ftbus run --recover`."""

    timeout_s: float = 300.0
    most_stalls: int = 3  # recoveries in a row without progress


class WrapperSettings(NamedTuple):
    """The settings that only `ftbus run` has."""

    grace_s: float | None  # None: ABORT_GRACE_S when ftbus ends the command, and else no limit
    checkpoint_signal: int | None
    end_leftovers: bool
    recovery: RecoverySettings | None = None


def remove_folder(folder: Path) -> None:
    """Remove a wrapper's folder, which is flat. shutil would bring three compression libraries."""
    with contextlib.suppress(OSError):
        for each in folder.iterdir():
            each.unlink(missing_ok=True)
        folder.rmdir()
