import json

import pytest

from tests.support.bmc import RedfishServer
from tests.support.needs import outside_data


@pytest.fixture
def server(tmp_path):
    with RedfishServer(tmp_path / "redfish") as running:
        yield running


@pytest.fixture
def sample():
    """Reads one of the public Redfish samples."""
    return lambda name: json.loads(outside_data(f"node-health/redfish/{name}.json").read_text())
