"""Runs the released ftbus beside today's, from a copy of its commit.

The copy comes first on PYTHONPATH, so the workers and ranks that a released process starts are
released too. Both versions share the installed dependencies.
"""

import compileall
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.needs import ROOT, absent, program

COMMIT = "6098323"
_COPY = ROOT / "build" / f"released-{COMMIT}"  # kept, so that it is compiled only once

# Python imports `sitecustomize` as it starts. This one logs where each module of ours comes from.
_LOG_MODULES = """
import os, sys
from importlib.machinery import PathFinder

class Log:
    def find_spec(name, path, target=None):
        if name.startswith("ftbus") and (spec := PathFinder.find_spec(name, path)):
            with open(f"{os.path.dirname(__file__)}/modules/{os.getpid()}", "a") as file:
                print(spec.origin, file=file)
            return spec

sys.meta_path.insert(0, Log)
"""


def released_source():
    """Return the folder with the released commit's two packages, which are compiled already."""
    if not _COPY.exists():
        _make_copy()
    return _COPY


def python_for(*folders):
    """Return the command of an interpreter that looks in these, and then finds the release."""
    source = released_source()
    path = ":".join(map(str, (*folders, source, source / "agents")))
    # Without -P, the current folder would come first, and it may hold today's source.
    return "env", f"PYTHONPATH={path}", sys.executable, "-P"


def _make_copy():
    archive = [program("git"), "-C", ROOT, "archive", COMMIT, "ftbus", "agents"]
    done = subprocess.run(archive, capture_output=True)
    if done.returncode:
        absent(f"git cannot give the released commit {COMMIT}: {done.stderr.decode().strip()}")
    _COPY.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_COPY.parent) as folder:
        (new := Path(folder, "new")).mkdir()
        subprocess.run(["tar", "-x", "-C", new], input=done.stdout, check=True)
        compileall.compile_dir(new, quiet=1)
        with contextlib.suppress(OSError):  # another worker was quicker
            new.rename(_COPY)


class Released:
    """The commands that run the released source. `folder` gets the log of what they load."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "modules").mkdir()
        (folder / "sitecustomize.py").write_text(_LOG_MODULES)
        self.python = python_for(folder)
        self.ftbus = (*self.python, "-m", "ftbus")

    def ran_in(self, pid):
        """Whether that process has loaded modules of ftbus, and all of them from this copy."""
        log = self.folder / "modules" / str(pid)
        files = log.read_text().splitlines() if log.exists() else []
        packages = (f"{ROOT}/ftbus/", f"{ROOT}/agents/")
        return f"{_COPY}/ftbus/__init__.py" in files and not any(
            file.startswith(packages) for file in files
        )
