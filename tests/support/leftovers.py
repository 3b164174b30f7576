"""Finds the processes that this run of the tests has started, however far they have strayed.

A process is known by the run's random mark. That is in its environment, or else in the name of a
test's folder, which even a rank with a fresh environment is told.
"""

import contextlib
import os
import secrets
import signal
from pathlib import Path

from tests.support.waiting import until_blocking

MARK = f"ftbus-{secrets.token_hex(4)}"
_TIME_TO_EXIT_S = 20


def marked_processes(mark):
    """Return the command line of each, by pid, with the test that started it if that is known."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command, variables = ((folder / name).read_bytes() for name in ("cmdline", "environ"))
            if mark.encode() in command + variables and int(folder.name) != os.getpid():
                test = [each for each in variables.split(b"\0") if b"PYTEST_CURRENT_TEST" in each]
                words = b" ".join([*command.split(b"\0"), *test])
                found[int(folder.name)] = words.decode(errors="replace")
    return found


def end_leftovers(mark, patience_s=_TIME_TO_EXIT_S):
    """Kill the marked processes that do not exit by themselves, and return what they were."""
    with contextlib.suppress(AssertionError):
        until_blocking(lambda: not marked_processes(mark), patience_s)
    left = marked_processes(mark)
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return left
