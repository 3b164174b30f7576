import json

import pytest

from ftbus_agents.host.bmc.source import BmcSource
from tests.support.bmc import RedfishServer
from tests.support.needs import outside_data
from tests.support.watched import Watched


@pytest.fixture
def server(tmp_path):
    with RedfishServer(tmp_path / "redfish") as running:
        yield running


@pytest.fixture
def sample():
    """Reads one of the public Redfish samples."""
    return lambda name: json.loads(outside_data(f"node-health/redfish/{name}.json").read_text())


@pytest.fixture
def watch(tmp_path):
    """Makes the source `bmc` from a [bmc] table."""
    made = []

    def make(table):
        made.append(Watched(BmcSource, tmp_path, table))
        return made[-1]

    yield make
    for each in made:
        each.source.close()
