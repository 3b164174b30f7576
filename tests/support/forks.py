"""Starts Python programs by forking them from a server that has already imported their modules.

Importing ftbus takes half a second, and the tests start thousands of its processes. A fork is
still a real child of the tests' process, with its own pid, session, environment, folder, streams,
signals and exit status. It has more modules loaded, and does not tear them down at its exit. So a
test of imports or of start-up must have a true exec, which it gets by putting `env` first.
"""

import contextlib
import ctypes
import inspect
import os
import pickle
import socket
import subprocess
import threading
from pathlib import Path

from tests.support.forkserver import FLAGS, ROOM_BYTES

_SERVER = Path(__file__).with_name("forkserver.py")
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "OMP_")
_PR_SET_CHILD_SUBREAPER = 36
_one_at_a_time = threading.Lock()


def _read_at_start(environment):
    return {name: it for name, it in environment.items() if it and name.startswith(_READ_AT_START)}


@contextlib.contextmanager
def _adopting_orphans():
    """Only for a moment, since the processes that a test orphans must go to init as usual."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)


class ForkServer:
    """The tests' end of a forkserver.py, which is started when it is first needed."""

    def __init__(self, python, *modules, environment):
        self._python, self._modules, self._environment = str(python), modules, dict(environment)
        self._server = self._control = None

    def popen(self, command, *, env, start_new_session, pass_fds=(), **streams):
        """As `subprocess.Popen`, but it forks wherever that is as good as an exec."""
        command, env = [*map(str, command)], {name: os.fspath(it) for name, it in env.items()}
        request = pickle.dumps((command, env, Path.cwd(), [0, 1, 2, *pass_fds]))
        if start_new_session and len(request) < ROOM_BYTES and self._can_run(command, env):
            return _ForkedPopen(
                command, lambda *ends: self._fork(request, [*ends, *pass_fds]), **streams
            )
        return subprocess.Popen(
            command, env=env, start_new_session=start_new_session, pass_fds=pass_fds, **streams
        )

    def _can_run(self, command, environment):
        first = next((each for each in command[1:] if each not in FLAGS), "")
        return (
            command[0] == self._python
            and (first in ("-m", "-c") or first.endswith(".py"))
            # What the wrapper has imported decides how it runs: it has models of its own.
            and command[1:4] != ["-m", "ftbus", "run"]
            and not any("sys.modules" in each for each in command)
            and _read_at_start(environment) == _read_at_start(self._environment)
        )

    def _fork(self, request, descriptors):
        with _one_at_a_time:
            if self._server is None:
                self._start()
            with _adopting_orphans():
                socket.send_fds(self._control, [request], descriptors)
                return int(self._control.recv(32))

    def _start(self):
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        padding = " " * ROOM_BYTES
        with theirs:
            self._server = subprocess.Popen(
                [self._python, "-P", _SERVER, *self._modules, padding],
                env={**self._environment, "PADDING": padding},
                stdin=theirs,
                start_new_session=True,
            )
        assert self._control.recv(32) == b"ready"

    def close(self):
        if self._server:
            self._control.close()
            self._server.wait()


class _ForkedPopen(subprocess.Popen):
    """A Popen in all but the one step that creates the child."""

    def __init__(self, command, fork, *, stdin=None, stdout=None, stderr=None, text=None):
        self._fork = fork
        super().__init__(command, stdin=stdin, stdout=stdout, stderr=stderr, text=text)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        theirs = (given["p2cread"], given["c2pwrite"], given["errwrite"])
        self.pid = self._fork(*(own if end == -1 else end for own, end in enumerate(theirs)))
        self._child_created = True
        self._close_pipe_fds(*(given[each] for each in ends))
