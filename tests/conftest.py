import contextlib
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from ftbus.cli.output import console
from ftbus_agents.npu.driver import supervisor
from tests.support.cluster import Cluster
from tests.support.forks import ForkServer
from tests.support.leftovers import MARK, end_leftovers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning the modules and the tests, now and ever after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left_behind():
    """One that is left can spin for ever, and spoil whatever is measured on this machine next."""
    os.environ["TEST_RUN_MARK"] = MARK
    yield
    assert end_leftovers(MARK) == {}


@pytest.fixture(autouse=True)
def fresh_console():
    """It decides on colour when first used, which must not carry over from another test."""
    console.cache_clear()


@pytest.fixture(scope="session")
def fork_server(no_process_is_left_behind):
    server = ForkServer(sys.executable, "ftbus.*", "ftbus_agents.*", environment=os.environ)
    with contextlib.closing(server):
        yield server


@pytest.fixture
def forked_driver_workers(fork_server):
    """The agents inside the test's own process fork their driver workers too."""
    forking = SimpleNamespace(**vars(subprocess) | {"Popen": fork_server.popen})
    with mock.patch.object(supervisor, "subprocess", forking):
        yield


@pytest.fixture
def cluster(fork_server, forked_driver_workers):
    # Not tmp_path: a Unix socket's path must be short, and other users must be able to reach it.
    with tempfile.TemporaryDirectory(prefix=f"{MARK}-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        with contextlib.closing(Cluster(folder, fork_server.popen)) as cluster:
            yield cluster
