import pytest

from tests.slurm.rig import Clients, running_slurm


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
