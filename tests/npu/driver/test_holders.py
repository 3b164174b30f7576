"""Which processes use each chip, as the monitor tells the agent."""

import contextlib
import subprocess

import pytest

from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.reset import DeviceProcess, ResetDone
from ftbus_agents.npu.driver.simulator import SimulatedHardware
from ftbus_agents.npu.observations import Dropped, ProbeFailed
from tests.support.waiting import PATIENCE_S, until

QUERY = "dcmi_get_device_resource_info"


@contextlib.contextmanager
def holding(path):
    with path.open() as file:
        process = subprocess.Popen(["sleep", "600"], stdin=file)
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.cc
async def test_each_poll_tells_busy_idle_and_unknown_chips_apart(dcmi, watch):
    dcmi.set_holders(1, 4001, 4002)
    dcmi.chips[1].lists_caller = dcmi.chips[2].lists_caller = True
    dcmi.fail(QUERY, -8005, device=3)
    dcmi.chips[4].dropped = True
    polls = []
    watching = await watch(dcmi, on_holders=polls.append)
    await until(lambda: len(polls) > 1)
    assert polls[1] == dict.fromkeys(range(8), frozenset()) | {1: {4001, 4002}, 3: None, 4: None}
    assert not watching.all(ProbeFailed)


@pytest.mark.cc
async def test_a_query_that_hangs_leaves_the_health_of_every_chip_known(dcmi, watch):
    polls = []
    watching = await watch(dcmi, on_holders=polls.append, call_timeout_s=1)
    dcmi.hang(QUERY, device=3)
    await until(lambda: polls and polls[-1] == dict.fromkeys(range(8)))
    await watching.polls(2, device=3)
    assert not watching.all(ProbeFailed)
    dcmi.mend()
    await until(lambda: polls[-1][3] == frozenset())


@pytest.mark.cc
async def test_a_query_that_is_given_up_does_not_cost_the_worker(dcmi, watch):
    watching = await watch(dcmi, poll_s=3600)
    dcmi.set_holders(5, 4005)
    assert await watching.monitor.holders([5, 99], PATIENCE_S) == {5: {4005}, 99: None}
    dcmi.hang(QUERY)
    assert await watching.monitor.holders([5], 0.05) == {5: None}
    dcmi.mend()
    assert await watching.monitor.holders([5], PATIENCE_S) == {5: {4005}}
    assert len({call.pid for call in dcmi.calls(QUERY)}) == 1


async def test_any_program_holds_a_simulated_chip_by_opening_its_file(tmp_path, watch):
    watching = await watch(SimulatedChips("910B", tmp_path / "n1", "n1", boot_s=0.05))
    other_node = SimulatedHardware.create(SimulatedChips("910B", tmp_path / "n2", "n2"))
    with holding(tmp_path / "n1/davinci3") as process, holding(other_node.device_file(3)):
        assert await watching.monitor.holders([2, 3], PATIENCE_S) == {2: set(), 3: {process.pid}}
        assert (await watching.reset(0)).holders == (DeviceProcess(3, process.pid, "sleep"),)
    assert isinstance(await watching.reset(0), ResetDone)
    assert not watching.all((Dropped, ProbeFailed))


async def test_a_poll_during_a_reset_does_not_take_the_query_for_broken(tmp_path, watch):
    polls = []
    chips = SimulatedChips("910B", tmp_path / "n1", "n1", boot_s=0.5)
    watching = await watch(chips, on_holders=polls.append)
    assert isinstance(await watching.reset(0), ResetDone)
    assert {} in polls
    assert dict.fromkeys(range(8)) not in polls


def test_a_dropped_simulated_chip_lists_nobody(tmp_path):
    hardware = SimulatedHardware.create(SimulatedChips("910B", tmp_path, "n1"))
    with holding(hardware.device_file(3)) as process:
        hardware.raise_fault(3, 0x80E18005)
        assert hardware.holders([3]) == [[process.pid]]
        hardware.raise_fault(3, 0x40F84E00)
        assert hardware.holders([3]) == [[]]
