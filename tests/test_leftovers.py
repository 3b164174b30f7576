"""The check with which conftest.py fails a run that leaves a process behind."""

import secrets
import subprocess

from tests.support.leftovers import end_leftovers, marked_processes
from tests.support.waiting import until_blocking


def test_an_orphan_in_a_session_of_its_own_is_found_and_ended():
    mark = secrets.token_hex(8)
    subprocess.run(["setsid", "--fork", "sleep", "600"], env={"FOLDER": mark}, check=True)
    until_blocking(lambda: "sleep 600 " in marked_processes(mark).values())
    assert [*end_leftovers(mark, patience_s=0).values()] == ["sleep 600 "]
    assert end_leftovers(mark) == {}
