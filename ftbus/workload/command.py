"""Prepares the command of `ftbus run`: its identity, its variables and its private folder."""

import contextlib
import os
import socket
from pathlib import Path

import msgspec

from ftbus.errors import InvalidInput
from ftbus.workload import processes, rendezvous
from ftbus.workload.identity import Overrides, rank_variables
from ftbus.workload.launch import (
    ABORT_GRACE_S,
    CHECKPOINT_SIGNAL,
    GENERATION,
    GUARDS_SOCKET,
    PROGRESS_FILE,
    RECOVER,
    RECOVERY_SOCKET,
    SPARES,
    WRAPPER_FOLDER,
    Options,
    WrapperSettings,
)
from ftbus.workload.launchers import identify_this_process
from ftbus.workload.reaper import ReaperHandle
from ftbus.workload.trainers import read_program

_LONGEST_TEMPORARY_PATH = 70  # a socket's path has at most 107 bytes


def _new_folder() -> Path:
    """Make a private folder whose path is short enough for a socket in it."""
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"):
        if parent.startswith("/") and len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PATH:
            with contextlib.suppress(OSError):
                folder = Path(parent, f"ftbus-run-{os.urandom(6).hex()}")
                folder.mkdir(0o700)
                return folder
    raise InvalidInput("cannot write to $TMPDIR, /tmp or /dev/shm; set TMPDIR to a short path")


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
        self, reaper: ReaperHandle, given: Overrides, options: Options, settings: WrapperSettings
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
        self.recovery_socket: socket.socket | None = None
        recovers = settings.recovery and not self.identity.inherited
        changing = self._prepare_recovery(given.spares or 0) if recovers else None
        reaper.fork_command(environment, self.grace_s, self.folder, changing)
        self.reaper, self.servers = reaper, reaper.servers

    def _prepare_recovery(self, spares: int) -> set[str]:
        """Return the names of the variables that may differ for a later process."""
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
        self.recovery_socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.recovery_socket.bind(str(self.folder / RECOVERY_SOCKET))
        self.recovery_socket.listen()
        return changing
