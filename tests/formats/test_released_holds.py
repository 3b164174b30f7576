"""Today's holds with a released agent, and the holds of a released command with today's."""

import json

import pytest

from tests.formats.released import Released
from tests.formats.test_mixed_versions import start_agent, succeed
from tests.support.cluster import history

pytestmark = pytest.mark.released


async def test_a_released_agent_and_command_work_beside_todays_holds(cluster, tmp_path):
    released = Released(tmp_path)
    cluster.broker()
    agent = start_agent(cluster, released.ftbus, "n1")
    await cluster.ready("n1")

    def node(*arguments):
        return json.loads(succeed(cluster, "node", *arguments, "--json"))[0]

    async with cluster.connect() as bus:
        old = cluster.spawn(*released.ftbus, "node", "hold", "n1", "--reason", "DIMM errors")
        assert old.popen.wait() == 0

        # The command returns only once the agent has let go of the driver.
        assert node("hold", "n1", "--maintenance")["state"] == "maintenance"
        after = node("release", "n1", "--maintenance")
        [dimm] = [each for each in after["holds"] if each["id"]]
        assert (after["state"], dimm["reason"]) == ("held", "DIMM errors")
        # This agent would take either of these for the release of the whole node.
        ended = await history(bus, "name=NODE_RELEASED|NODE_PARDONED")
        assert not {"hold/operator", "pardon"} & {each.condition for each in ended}

        drained = node("drain", "n1", "--wait", "--no-scheduler")
        assert drained["empty"] and "first release" in drained["notes"][0]
        assert node("release", "n1", "--hold", dimm["id"])["ended"] == [dimm]
    assert released.ran_in(agent.pid) and released.ran_in(old.pid)
