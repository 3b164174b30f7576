import asyncio
import contextlib
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.libftb.rig import NODE, SANITIZERS, Build, Shell
from tests.support.cluster import Cluster
from tests.support.needs import program

_spaces = itertools.count()


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    program("gcc")
    folders = [tmp_path_factory.mktemp(f"libftb-{name}") for name in SANITIZERS]
    with ThreadPoolExecutor() as pool:
        return dict(zip(SANITIZERS, pool.map(Build, SANITIZERS, folders), strict=True))


@pytest.fixture(params=SANITIZERS)
def build(request, builds):
    return builds[request.param]


@pytest.fixture(scope="session")
def shared():
    """One broker and one agent, for the tests that stop neither."""
    with (
        tempfile.TemporaryDirectory(prefix="ftbus-") as folder,
        contextlib.closing(Cluster(folder)) as cluster,
    ):
        cluster.agent(NODE)
        cluster.broker()
        with ThreadPoolExecutor() as pool:  # apart from any test's event loop
            pool.submit(asyncio.run, cluster.ready(NODE)).result()
        yield cluster


@pytest.fixture
def node_url(shared):
    return shared.node_url(NODE)


@pytest.fixture
def shell(build, node_url):
    with Shell(build, node_url) as shell:
        yield shell


@pytest.fixture
def space():
    return f"test.libftb.s{next(_spaces)}"
