"""Imports some modules once, and then forks a process for each command line that it is sent.

    python -P forkserver.py MODULE... < SOCKET

`PACKAGE.*` stands for all the modules of a package. forks.py is the tests' end of the socket. This
file runs in PyTorch's environment too, so it needs only the standard library.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

ROOM_BYTES = 2**16  # for a request, and for each of /proc/PID/cmdline and /proc/PID/environ
# These run a program when imported, read the environment then, or load PyTorch.
NOT_PRELOADED = ("__main__", "console.top", "drills.training", "workload.recovery")


def preload(pattern):
    module = importlib.import_module(pattern.removesuffix(".*"))
    if pattern.endswith(".*"):
        for each in pkgutil.iter_modules(module.__path__, f"{module.__name__}."):
            if not each.name.endswith(NOT_PRELOADED):
                with contextlib.suppress(ModuleNotFoundError):  # it needs an extra that is absent
                    preload(each.name + ".*" * each.ispkg)


def serve(control):
    """Fork for each request. Only the new process returns, with the request and its streams.

    The new process is a grandchild whose parent has exited, so the tests' process adopts it.
    """
    while True:
        request, streams, _, _ = socket.recv_fds(control, ROOM_BYTES, 3)
        if not request:
            os._exit(0)
        pid_from, pid_to = os.pipe()
        gate, opener = os.pipe()
        if (middle := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            os.setsid()
            os.write(pid_to, b"%d" % os.getpid())
            os.read(gate, 1)
            for each in (pid_from, pid_to, gate, opener):
                os.close(each)
            return pickle.loads(request), streams
        os.waitpid(middle, 0)
        os.write(opener, b"1")
        control.send(os.read(pid_from, 32))
        for each in (*streams, pid_from, pid_to, gate, opener):
            os.close(each)


def show_in_proc(command, environment):
    """Overwrite the server's command line and environment, which forks.py has padded for this."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    variables = [f"{name}={value}" for name, value in environment.items()]
    for strings, at in (command, 45), (variables, 47):
        start, room = int(fields[at]), int(fields[at + 1]) - int(fields[at])
        ctypes.memmove(start, os.fsencode("\0".join(strings)).ljust(room, b"\0"), room)


def become(command, environment, folder, streams):
    """Take on all that an exec would have given this process."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    show_in_proc(command, environment)
    tempfile.tempdir = None
    time.tzset()
    sys.orig_argv = command


def run(first, *rest):
    """Do what the interpreter does with `-m MODULE`, `-c CODE` or `SCRIPT`, and their arguments."""
    if first == "-m":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [str(Path.cwd())]
        if not hasattr(sys.modules.get(rest[0]), "__path__"):
            sys.modules.pop(rest[0], None)  # or runpy warns that it has been imported
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = [first, *rest], [str(Path(first).resolve().parent)]
        runpy.run_path(first, run_name="__main__")


def exit_at_once(statuses):
    """End the program after its threads and exit handlers, but before its modules are torn down.

    That would take a tenth of a second, which is more than most commands need for their work.
    """
    for status in statuses:
        with contextlib.suppress(OSError, ValueError):  # the interpreter reports a broken stream
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


def main():
    statuses = []
    atexit.register(exit_at_once, statuses)  # first, so that it runs last
    gc.disable()
    for pattern in sys.argv[1:-1]:  # the last argument is padding
        preload(pattern)
    gc.freeze()  # or the first collection in each fork would copy every page
    gc.enable()
    control = socket.socket(fileno=0)
    control.send(b"ready")
    (command, environment, folder), streams = serve(control)
    control.detach()
    become(command, environment, folder, streams)
    try:
        run(*command[1:])
        sys.exit()
    except SystemExit as end:
        if isinstance(end.code, int | None):
            statuses.append(end.code or 0)
        raise


if __name__ == "__main__":
    main()
