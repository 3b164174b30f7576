import json

import pytest

from ftbus_agents.host.bmc.source import BmcSource
from tests.host.watcher import NO_PAUSE, Watcher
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


@pytest.fixture
def watch(tmp_path):
    """Makes the source `bmc` from a [bmc] table."""
    made = []

    def make(table):
        made.append(Watcher(tmp_path, BmcSource, table=NO_PAUSE | dict(table), round_s=120))
        return made[-1]

    yield make
    for each in made:
        each.close()
