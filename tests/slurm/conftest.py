import contextlib

import pytest

from ftbus_agents.scheduler.slurm.backend import SlurmBackend, SlurmSettings
from tests.scheduler.rig import in_background
from tests.slurm.rig import Clients, running_slurm
from tests.slurm.site import Site


@pytest.fixture(scope="session")
def slurm_daemons():
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(slurm_daemons, cluster):
    yield slurm_daemons
    for process in cluster.processes:
        process.kill_group()  # or a scheduler would drain again what is being resumed
    slurm_daemons.clear()


@pytest.fixture
def clients(slurm, cluster):
    return Clients(slurm, cluster.folder / "bin")


@pytest.fixture
async def open_site(cluster, slurm, clients):
    async with contextlib.AsyncExitStack() as stack:

        async def open_with(*nodes, **settings):
            cluster.broker()
            agents = {
                node: await stack.enter_async_context(
                    cluster.agent_here(node, labels={"rack": f"r{node[1]}"}, **settings)
                )
                for node in nodes
            }
            await cluster.ready(*nodes)
            bus = await stack.enter_async_context(cluster.connect())
            return Site(cluster, slurm, clients, bus, agents)

        yield open_with


@pytest.fixture
async def follow(cluster):
    """Starts a back end in the test's own loop, with a broker to follow."""
    async with contextlib.AsyncExitStack() as stack:

        async def start():
            cluster.broker()
            backend = SlurmBackend(SlurmSettings(poll_s=0.1))
            bus = await stack.enter_async_context(cluster.connect())
            await stack.enter_async_context(in_background(backend.follow(bus, lambda: None)))
            return backend

        yield start
