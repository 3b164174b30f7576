"""A rank of another user than the agent's. Only root can start one."""

import os
import pwd
import sys
import tempfile
import time
from pathlib import Path

import pytest

from ftbus import catalog
from ftbus_agents.node.ranks.process import RankProcess, log_path
from tests.support.waiting import until_blocking

SCRIPT = 'echo "$(id -u) $(id -G) $HOME $FTBUS_CREDENTIALS." > /dev/stderr; exec sleep 600'


@pytest.fixture
def no_wrapper(monkeypatch):
    """The tests' Python may be in a folder that is closed to other users."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        stand_in = Path(folder, "python")
        stand_in.write_text('#!/bin/sh\nuntil [ "$1" = -- ]; do shift; done; shift; exec "$@"\n')
        for each in (stand_in, stand_in.parent):
            each.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(stand_in))
        yield


def test_a_rank_gets_its_users_identity_and_none_of_the_agents(tmp_path, monkeypatch, no_wrapper):
    monkeypatch.setenv("FTBUS_CREDENTIALS", "the agent's key")
    user, log = pwd.getpwnam("nobody"), log_path(tmp_path, 0)
    launch = catalog.scheduling.Launch(command=("sh", "-c", SCRIPT), folder="/")
    rank = RankProcess(tmp_path, 0)
    if os.getuid() != 0:
        with pytest.raises(OSError, match="not permitted"):
            rank.start(launch, {}, user.pw_name)
        assert (rank.poll(0), "cannot start" in log.read_text()) == (126, True)
        return
    rank.start(launch, {}, user.pw_name)
    try:
        said = until_blocking(log.read_text)
    finally:
        adopted = RankProcess(tmp_path, 0)  # as by the agent's next run
        adopted.stop(time.monotonic())
        status = until_blocking(lambda: adopted.poll(time.monotonic()))
    assert said == f"{user.pw_uid} {user.pw_gid} {user.pw_dir} .\n"
    assert (status, rank.poll(0)) == (143, 143)
