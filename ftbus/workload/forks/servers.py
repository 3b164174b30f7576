"""Starts a command's fork servers. This is part of the reaper, so it loads little.

The reaper leaves the wrapper's session once it has forked the command, so it could start no later
process where the launcher's signals and the terminal would reach it. The servers stay behind for
that. Every command has one that executes it afresh, and a Python program also has one in its own
interpreter, which has preloaded its modules.
"""

import contextlib
import json
import os
import re
import shutil
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple, NoReturn

from ftbus.linux import die_with_parent
from ftbus.workload.forks import forkserver

_PYTHON = re.compile(r"python[0-9.]*t?")
# A cluster of the interpreter's flags that take no value, and perhaps one after them that does.
_FLAGS = re.compile(r"-(?P<plain>[bBdEIOPqRsSuv]*)(?:(?P<valued>[cmWX])(?P<value>.*))?", re.DOTALL)

Execute = Callable[[Mapping[str, str]], NoReturn]


class PythonCommand(NamedTuple):
    """A command line of Python's, taken apart."""

    argv: list[str]  # the whole of it, as the interpreter gets it
    interpreter: list[str]  # with its flags
    kind: str  # "script", "-m" or "-c"
    target: str
    arguments: list[str]


def read_python_command(argv: Sequence[str], path: str | None) -> PythonCommand | None:
    """Return the parts of a command that a fork can stand in for, or None for any other."""
    whole = list(argv) if _is_python(argv[0]) else _through_shebang(argv, path)
    interpreter, words = whole[:1], whole[1:]
    while words and words[0].startswith("-"):
        flags = _FLAGS.fullmatch(word := words.pop(0))
        if flags is None or word == "-" or (flags["valued"] and not (flags["value"] or words)):
            return None
        interpreter += [f"-{flags['plain']}"] if flags["plain"] else []
        if flags["valued"]:
            flag, value = f"-{flags['valued']}", flags["value"] or words.pop(0)
            if flag in ("-c", "-m"):
                return PythonCommand(whole, interpreter, flag, value, words)
            interpreter += [flag, value]
    # A folder, an archive or a compiled file is left to the interpreter.
    if not words or b"\0" in (_first_bytes(words[0]) or b"\0"):
        return None
    return PythonCommand(whole, interpreter, "script", words[0], words[1:])


def _is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(PurePath(program).name))


def _first_bytes(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if Path(path).is_file():  # reading a pipe would take the program's own text away
            with Path(path).open("rb") as file:
                return file.read(256)
    return b""


def _through_shebang(argv: Sequence[str], path: str | None) -> list[str]:
    """Return what the kernel runs for a script whose #! line names Python, or else nothing."""
    script = shutil.which(argv[0], path=path) or ""
    line = os.fsdecode(_first_bytes(script).partition(b"\n")[0])
    words = line[2:].split() if line.startswith("#!") else []
    if words and PurePath(words[0]).name == "env":
        words = words[2:] if words[1:2] == ["-S"] else words[1:]
    return [*words, script, *argv[1:]] if words and _is_python(words[0]) else []


class ForkServers:
    """The sockets to a command's servers. The wrapper makes them, and the reaper forks the servers.

    `path` is the command's $PATH.
    """

    def __init__(self, argv: Sequence[str], path: str | None) -> None:
        self.python = read_python_command(argv, path)
        self.cold, self._cold_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.warm, self._warm_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def close_servers_ends(self) -> None:
        self._cold_end.close()
        self._warm_end.close()

    def fork(
        self, variables: Mapping[str, str], changing: Collection[str], execute: Execute
    ) -> set[int]:
        """Fork the servers, with all signals blocked, and return their pids.

        `changing` are the variables that may differ for a later process: no import may read them.
        """
        self._variables, self._changing = variables, sorted(changing)
        self.cold.close()
        self.warm.close()
        pids = {os.fork() or self._serve_warm(self.python)} if self.python else set()
        self._warm_end.close()
        pids.add(os.fork() or self._serve_cold(execute))
        self._cold_end.close()
        return pids

    def _serve_cold(self, execute: Execute) -> NoReturn:
        try:
            die_with_parent()
            request, _ = forkserver.serve(self._cold_end)
            execute({**self._variables, **request["variables"]})
        finally:
            os._exit(126)

    def _serve_warm(self, python: PythonCommand) -> NoReturn:
        try:
            die_with_parent()
            self._warm_end.set_inheritable(True)
            settings = {
                "control": self._warm_end.fileno(),
                "interpreter": python.interpreter,
                "kind": python.kind,
                "target": python.target,
                "changing": self._changing,
                "excluded": {},
            }
            server = ["-c", forkserver.BOOTSTRAP, forkserver.__file__, json.dumps(settings)]
            argv = [*python.interpreter, *server, *python.arguments]
            os.execvpe(argv[0], argv, self._variables)
        finally:
            os._exit(126)
