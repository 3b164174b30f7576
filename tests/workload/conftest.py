import pytest

from tests.workload.rig import rig_of


def pytest_collection_modifyitems(items):
    """The longest test of all goes first, or the other cores would end by waiting for it."""
    items.sort(key=lambda item: item.get_closest_marker("torch") is None)


@pytest.fixture
async def rig(cluster):
    async with rig_of(cluster, "n1") as made:
        yield made
