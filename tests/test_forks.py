"""A process from the fork server must look like one that was started by an exec."""

import json
import os
import signal
import subprocess
import sys

import pytest

FACTS = """
import json, os, signal, sys, tempfile
from pathlib import Path
print(json.dumps({
    "preloaded": "ftbus" in vars(sys)["modules"],
    "parent": os.getppid(),
    "leads": os.getsid(0) == os.getpid(),
    "places": [os.getcwd(), sys.path, tempfile.gettempdir()],
    "arguments": [__name__, sys.argv, sys.orig_argv],
    "environment": dict(os.environ),
    "proc": [Path("/proc/self", each).read_text().rstrip("\\0") for each in ("cmdline", "environ")],
    "files": sorted(os.listdir("/proc/self/fd")),
    "signals": [str(signal.getsignal(each)) for each in signal.Signals],
    "input": input(),
}))
"""
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def outcome(popen, *arguments, **options):
    variables = {**os.environ, "TMPDIR": "/var/tmp", "GREETING": "芯片 3"}
    command = [sys.executable, *arguments]
    with popen(command, env=variables, start_new_session=True, text=True, **PIPES, **options) as it:
        return *it.communicate("hello\n"), it.returncode


@pytest.mark.parametrize("form", [["-c", FACTS], ["-P", "-u", "-c", FACTS], ["-m", "facts"], []])
def test_a_fork_sees_what_an_exec_would(fork_server, tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "facts.py").write_text(FACTS)
    with script.open() as passed:
        forked, executed = (
            json.loads(outcome(each, *(form or [script]), "a b", pass_fds=[passed.fileno()])[0])
            for each in (fork_server.popen, subprocess.Popen)
        )
    assert (forked.pop("preloaded"), executed.pop("preloaded")) == (True, False)
    assert forked == executed


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("print('unflushed', end='')", 0),
        ("raise SystemExit(75)", 75),
        ("raise SystemExit('why')", 1),
        ("1 / 0", 1),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("import atexit; atexit.register(print, 'last')", 0),
        ("import threading; threading.Timer(0.05, print, ['late']).start()", 0),
    ],
)
def test_a_fork_ends_as_an_exec_would(fork_server, code, status):
    def end(popen):
        output, errors, status = outcome(popen, "-c", code)
        return output, errors.splitlines()[-1:], status

    assert end(fork_server.popen) == end(subprocess.Popen)
    assert end(fork_server.popen)[2] == status
