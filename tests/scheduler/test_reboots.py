"""The hold on a node that its cluster manager reboots."""

from dataclasses import replace

import pytest

from ftbus_agents.scheduler.core.cluster import Host
from tests.scheduler.test_core import Managed


@pytest.mark.parametrize(("silent", "wait_s"), [(False, 60), (True, 5)])
def test_a_rebooted_node_is_held_until_its_agent_can_have_reported(silent, wait_s):
    world = Managed()
    world.hosts["n1"] = Host(rebooting=True)
    world.hosts["no-agent"] = Host(rebooting=True)
    world.settle(600)
    lost = world.lose("n1") if silent else None
    world.hosts["n1"] = replace(world.hosts["n1"], rebooting=False)
    if lost:
        world.settle(600)
        world.close(lost)
    world.settle(wait_s - 1)
    assert "since the reboot" in world.hosts["n1"].held
    world.settle(2)
    assert world.hosts["n1"].held is world.hosts["no-agent"].held is None
    assert world.done.count("ReleaseNode") == 1


def test_an_observing_scheduler_holds_nothing_for_a_reboot():
    world = Managed(act=False)
    world.hosts["n1"] = Host(rebooting=True)
    world.settle(10)
    assert not world.said("NODE_HELD")
