import pytest

from tests.workload.rig import rig_of


@pytest.fixture
async def rig(cluster):
    async with rig_of(cluster, "n1", "n2") as made:
        yield made
