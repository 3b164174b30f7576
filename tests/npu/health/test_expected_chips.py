"""The chips that an agent with an empty data folder is told to expect."""

import pytest

from ftbus_agents.npu.health import NodeHealth
from ftbus_agents.npu.observations import ChipsFound
from ftbus_agents.npu.policy import load_policy
from tests.npu.health.rig import START, chip


@pytest.mark.parametrize("bus_answers_first", [True, False])
@pytest.mark.parametrize(("family", "missing"), [("910B", [2, 3]), ("950", [])])
def test_only_chips_of_the_drivers_family_are_missed(bus_answers_first, family, missing):
    health = NodeHealth(load_policy(None))
    listed = tuple(chip(device).model_copy(update={"family": family}) for device in range(2))
    steps = [(health.expect, map(chip, range(4))), (health.observe, ChipsFound(listed))]
    for step, argument in steps if bus_answers_first else reversed(steps):
        step(argument, START)
    assert [each.device for each in health.chips] == [0, 1, *missing]
    assert sorted(health.faults) == [(device, "40F84E00") for device in missing]
