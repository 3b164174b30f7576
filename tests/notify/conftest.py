import pytest

from tests.notify.receivers import HttpReceiver


@pytest.fixture
def receiver():
    with HttpReceiver() as running:
        yield running


@pytest.fixture
async def bus(cluster):
    cluster.broker()
    async with cluster.connect() as connected:
        yield connected
