"""Starting and measuring the processes of a benchmark."""

import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
FTBUS = (sys.executable, "-m", "ftbus")


def scratch():
    """Beside the checkout's disk rather than in /tmp, which is often memory and syncs for free."""
    return tempfile.TemporaryDirectory(prefix="ftbus-", dir="/var/tmp")


def find_program(name):
    folders = [*map(str, ROOT.glob(".tools/*/bin")), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(*command, port=None):
    """A server, ended afterwards. With `port`, it is listening on entry."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command)], **quiet) as process:
        try:
            while port and not _listening(port):
                assert process.poll() is None, f"{command} ended"
                time.sleep(0.005)
            yield process
        finally:
            process.terminate()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def child(function, *arguments):
    """Runs `function(pipe, *arguments)` in a fresh interpreter, and gives our end of the pipe."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def family(pid):
    children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(each for group in children for one in group for each in family(int(one)))]


def resident_mib(*pids):
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_seconds(*pids):
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def cpu_percent(seconds, *pids):
    before = cpu_seconds(*pids)
    time.sleep(seconds)
    return 100 * (cpu_seconds(*pids) - before) / seconds
