"""What tests need from outside the project, and what happens when it is absent."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def absent(reason):
    """Skip the test; or fail it, in a run that promised to have everything installed."""
    if os.environ.get("FTBUS_TEST_STRICT") == "1":
        pytest.fail(f"{reason} (FTBUS_TEST_STRICT=1)", pytrace=False)
    pytest.skip(reason)


def program(name):
    """The path of a program: from .tools/, where .ci/install/ puts them, or from PATH."""
    folders = [*map(str, sorted(ROOT.glob(".tools/*/bin"))), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders)) or absent(f"{name} is not installed")


def outside_data(relative=""):
    """A public data file that belongs to others, and so is not part of the project."""
    path = Path(os.environ.get("FTBUS_TEST_DATA", ROOT.parent / "shared" / "data")) / relative
    return path if path.exists() else absent(f"{path} is absent; set FTBUS_TEST_DATA")
