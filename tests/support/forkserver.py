"""Imports some modules once, and then forks a process for each command line that it is sent.

    python -P forkserver.py MODULE... < SOCKET

`PACKAGE.*` stands for all the modules of a package. forks.py is the tests' end of the socket. This
file runs in PyTorch's environment too, so it needs only the standard library.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import io
import itertools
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
FLAGS = ("-P", "-u")  # the interpreter's own, which a fork can imitate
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
    """Fork for each request. Only the new process returns, with the request and its descriptors.

    The new process is a grandchild whose parent has exited, so the tests' process adopts it.
    """
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, ROOM_BYTES, 16)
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
            return pickle.loads(request), descriptors
        os.waitpid(middle, 0)
        os.write(opener, b"1")
        control.send(os.read(pid_from, 32))
        for each in (*descriptors, pid_from, pid_to, gate, opener):
            os.close(each)


def show_in_proc(command, environment):
    """Overwrite the server's command line and environment, which forks.py has padded for this."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    variables = [f"{name}={value}" for name, value in environment.items()]
    for strings, at in (command, 45), (variables, 47):
        start, room = int(fields[at]), int(fields[at + 1]) - int(fields[at])
        ctypes.memmove(start, os.fsencode("\0".join(strings)).ljust(room, b"\0"), room)


def renumber(descriptors, numbers):
    """They are first moved out of the way, since one may have the number that another is to get."""
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)


def become(command, environment, folder):
    """Take on what an exec would have given this process."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    show_in_proc(command, environment)
    tempfile.tempdir = None
    time.tzset()
    sys.orig_argv = command


def run(*arguments):
    """Do what the interpreter does with `[-P] [-u] {-m MODULE | -c CODE | SCRIPT} ARGUMENT...`."""
    flags = [*itertools.takewhile(FLAGS.__contains__, arguments)]
    first, *rest = arguments[len(flags) :]
    if "-u" in flags:
        sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
    if "-P" not in flags:
        folders = {"-m": Path.cwd(), "-c": ""}
        sys.path.insert(0, str(folders.get(first, Path(first).resolve().parent)))
    if first == "-m":
        module, *sys.argv[1:] = rest
        if not hasattr(sys.modules.get(module), "__path__"):
            sys.modules.pop(module, None)  # or runpy warns that it has been imported
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    elif first == "-c":
        code, *sys.argv[1:] = rest
        sys.argv[0] = first
        exec(code, {"__name__": "__main__"})
    else:
        sys.argv[1:] = rest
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
    (command, environment, folder, numbers), descriptors = serve(control)
    control.detach()
    renumber(descriptors, numbers)
    become(command, environment, folder)
    try:
        run(*command[1:])
        sys.exit()
    except SystemExit as end:
        if isinstance(end.code, int | None):
            statuses.append(end.code or 0)
        raise


if __name__ == "__main__":
    main()
