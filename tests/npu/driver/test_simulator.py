import subprocess
import time

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.reset import DeviceProcess, ResetDone
from ftbus_agents.npu.driver.simulator import SimulatedDriver, SimulatedHardware
from ftbus_agents.npu.observations import (
    Assertion,
    ChipAlarm,
    ChipsFound,
    Dropped,
    ProbeFailed,
    Reading,
)
from tests.support.waiting import PATIENCE_S, until

CODE = 0x80E18005


@pytest.fixture
def config(tmp_path):
    return SimulatedChips("910B", tmp_path / "chips", "node-1", boot_s=0.05)


@pytest.mark.parametrize(
    ("model", "group"),
    [
        ("910", (4, 5, 6, 7)),
        ("910B", tuple(range(8))),
        ("910A3", (4, 5, 12, 13)),
        ("950", (5,)),
        ("310", (5,)),
        ("310B", (5,)),
        ("310P", (4, 5)),
    ],
)
async def test_each_model_resets_its_real_group(tmp_path, watch, model, group):
    watching = await watch(SimulatedChips(model, tmp_path, "node-1", boot_s=0.05), poll_s=3600)
    await watching.next(Reading, device=7)
    watching.monitor.inject(5, CODE)
    await watching.next(Reading if model == "310" else ChipAlarm, device=5)
    SimulatedHardware(tmp_path).raise_fault(5, CODE + 1, survives_reset=True)
    assert watching.chips[5].reset_group == group
    assert await watching.reset(5) == ResetDone(group, {5: (CODE + 1,)})
    assert (
        tuple(d for d, chip in enumerate(SimulatedHardware(tmp_path).state.chips) if chip.resets)
        == group
    )
    assert not watching.all((Dropped, ProbeFailed))


async def test_clearing_a_fault_calls_back_too(config, watch):
    watching = await watch(config, poll_s=3600)
    watching.monitor.inject(1, CODE)
    watching.monitor.inject(1, CODE, clear=True)
    await watching.next(ChipAlarm, assertion=Assertion.RECOVER)
    assert [alarm.assertion for alarm in watching.all(ChipAlarm)] == [
        Assertion.OCCUR,
        Assertion.RECOVER,
    ]


async def test_faults_and_boots_outlive_the_agent(config, watch):
    first = await watch(config)
    hardware = SimulatedHardware(config.folder)
    hardware.set_boot_time(0.5)
    hardware.raise_fault(2, CODE, survives_reset=True)
    reset = first.reset(2)
    await until(lambda: hardware.chip(2).resets)
    reset.cancel()
    await first.monitor.close()
    second = await watch(config, resetting=range(8))
    done = await second.monitor.verify(range(8), time.time() + PATIENCE_S)
    assert done.remaining == {2: (CODE,)}
    assert time.time() >= hardware.chip(2).boot_ends
    assert hardware.chip(2).resets == 1
    assert not second.all(Dropped)


def test_a_boot_passes_through_the_real_states(tmp_path, monkeypatch):
    hardware = SimulatedHardware.create(SimulatedChips("910B", tmp_path, "node-1"))
    simulator = SimulatedDriver(tmp_path)
    hardware.reset(0)
    began, states = hardware.chip(0).boot_began, []
    for elapsed_s in (0.1, 0.9, 1.1):
        monkeypatch.setattr(time, "time", lambda now=began + elapsed_s: now)
        states.append(simulator.boot_status(hardware.address(7)))
    assert states == [0, 3, 16]


async def test_a_process_holds_a_chip_only_while_it_lives(config, watch):
    watching = await watch(config)

    async def is_idle():
        return not await watching.holders(0)

    with SimulatedHardware(config.folder).device_file(3).open() as chip:
        sleeper = subprocess.Popen(["sleep", "600"], stdin=chip)
    with sleeper:
        holders = await watching.holders(0)
        sleeper.kill()  # and not reaped: a zombie holds nothing
        assert holders == (DeviceProcess(3, sleeper.pid, "sleep"),)
        await until(is_idle)


async def test_a_chip_can_be_swapped(config, watch):
    watching = await watch(config)
    before, hardware = await watching.next(ChipsFound, since=0), SimulatedHardware(config.folder)
    hardware.swap(6)
    after = await watching.next(ChipsFound)
    assert [old.device for old in before.chips if old not in after.chips] == [6]


def test_identities_follow_from_the_node_name(tmp_path):
    def identities(folder, node):
        hardware = SimulatedHardware.create(SimulatedChips("910A3", tmp_path / folder, node))
        return {hardware.info(d)[key] for d in range(16) for key in ("die_id", "ip")}

    assert identities("a", "node-1") == identities("b", "node-1")
    assert len(identities("a", "node-1") | identities("c", "node-2")) == 64


def test_bad_input_is_named(tmp_path):
    hardware = SimulatedHardware.create(SimulatedChips("910B", tmp_path, "node-1"))
    with pytest.raises(InvalidInput, match="choose one of 910, 910B"):
        SimulatedHardware.create(SimulatedChips("610", tmp_path, "node-1"))
    with pytest.raises(InvalidInput, match="holds simulated 910B chips, not 310"):
        SimulatedHardware.create(SimulatedChips("310", tmp_path, "node-1"))
    with pytest.raises(InvalidInput, match="no device -1: its devices are 0 to 7"):
        hardware.raise_fault(-1, CODE)
    with pytest.raises(InvalidInput, match="8 hex digits"):
        hardware.raise_fault(0, 0x200001002)
    (tmp_path / "chips.json").write_text("{")
    with pytest.raises(InvalidInput, match=r"cannot read .*chips\.json"):
        SimulatedHardware.create(SimulatedChips("910B", tmp_path, "node-1"))
