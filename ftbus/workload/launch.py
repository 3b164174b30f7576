"""The start of `ftbus run`. It loads little, since the reaper is a fork of it."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from ftbus.errors import InvalidInput
from ftbus.workload import launchers, processes, rendezvous
from ftbus.workload.forks.servers import ForkServers
from ftbus.workload.identity import Identity, Overrides, identify, rank_variables
from ftbus.workload.reaper import ReaperHandle
from ftbus.workload.trainers import read_program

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
_LONGEST_TEMPORARY_PATH = 70  # a socket's path has at most 107 bytes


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


def identify_this_process(given: Overrides) -> Identity:
    process = launchers.facts_of_this_process()
    return identify(os.environ, given, f"{process.host}-{os.getpid()}", process)


def _new_folder() -> Path:
    """Make a private folder whose path is short enough for a socket in it."""
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"):
        if parent.startswith("/") and len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PATH:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="ftbus-run-", dir=parent))
    raise InvalidInput("cannot write to $TMPDIR, /tmp or /dev/shm; set TMPDIR to a short path")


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


def _given_environment() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python adds in the C locale (PEP 538)."""
    environment = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    if locale := read_program(os.getpid()).environment.get("LC_CTYPE"):
        environment["LC_CTYPE"] = locale
    return environment


class WrappedCommand:
    """A command that is forked and waits to begin, with all that its wrapper needs of it.

    Its private `folder` holds the progress file, and what the guards inside the command use: their
    socket, and a file that appears when the wrapper is told from outside to end.
    """

    def __init__(
        self, argv: list[str], given: Overrides, options: Options, settings: WrapperSettings
    ) -> None:
        self.identity, self.settings = identify_this_process(given), settings
        self.grace_s = ABORT_GRACE_S if settings.grace_s is None else settings.grace_s
        # The launcher, if its end is the job's. The parent will not do: it may be a script that
        # starts ranks in the background and exits.
        sign = self.identity.launcher_sign
        self.launcher = processes.setter_of(sign) if sign else None
        self.folder = _new_folder()
        self.progress = self.folder / "progress"
        path = str(self.folder / GUARDS_SOCKET)
        self.guards = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        environment = {
            **_given_environment(),
            **options.as_variables(),
            **self.identity.as_variables(),
            WRAPPER_FOLDER: str(self.folder),
            PROGRESS_FILE: str(self.progress),
        }
        for name in (CHECKPOINT_SIGNAL, RECOVER, SPARES):  # or a wrapper further in would act too
            environment.pop(name, None)
        if not self.identity.inherited:
            environment.pop(GENERATION, None)
        self.variables = environment
        self.servers: ForkServers | None = None
        self.recovery_socket: socket.socket | None = None
        if settings.recovery and not self.identity.inherited:
            self._prepare_recovery(argv, given.spares or 0)
        self.reaper = ReaperHandle(argv, environment, self.grace_s, self.folder, self.servers)

    def _prepare_recovery(self, argv: list[str], spares: int) -> None:
        identity, variables = self.identity, self.variables
        if spares and identity.size:
            launched = msgspec.structs.replace(identity, size=identity.size + spares)
            variables |= rank_variables(variables, launched, identity)
        variables[GENERATION] = "0"
        changing = {GENERATION, *rendezvous.VARIABLES}
        if identity.is_standby:
            as_first = rank_variables(
                variables, identity, msgspec.structs.replace(identity, rank=0)
            )
            changing |= {name for name, value in as_first.items() if value != variables[name]}
        self.servers = ForkServers(argv, variables, changing)
        self.recovery_socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.recovery_socket.bind(str(self.folder / RECOVERY_SOCKET))
        self.recovery_socket.listen()
