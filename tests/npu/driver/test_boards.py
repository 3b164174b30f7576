"""What differs between boards: which interface they answer, what resets together, and who may."""

import os

import pytest

from ftbus_agents.npu.driver.reset import DeviceProcess, ResetDone, ResetFailed
from ftbus_agents.npu.observations import ChipAlarm, Dropped, ProbeFailed, Reading
from tests.support.fake_dcmi import CONTAINER, HOST, VIRTUAL_MACHINE
from tests.support.waiting import until

pytestmark = pytest.mark.cc

CODE, UBOE_PORT_DOWN = 0x80E18005, 0x81078607


@pytest.mark.parametrize("model", ["910B-300T", "910B-800I", "950", "310B"])
async def test_these_boards_reset_one_chip_while_their_neighbours_work(fake, watch, model, sleeper):
    dcmi = fake(model)
    dcmi.set_holders(0, sleeper.pid)
    dcmi.raise_fault(1, CODE, callback=False)
    watching = await watch(dcmi)
    assert {chip.family for chip in watching.chips} == {model.partition("-")[0]}
    assert await watching.reset(1) == ResetDone((1,), {})
    assert [device for device, chip in enumerate(dcmi.chips) if chip.resets] == [1]
    assert (await watching.reset(0)).holders == (DeviceProcess(0, sleeper.pid, "sleep"),)


async def test_an_hccs_link_overrules_a_board_that_should_have_none(fake, watch):
    dcmi = fake("910B")
    for chip in dcmi.chips:
        chip.board = 0x33
    assert {chip.reset_group for chip in (await watch(dcmi)).chips} == {tuple(range(8))}


@pytest.mark.skipif(os.getuid() != 0, reason="the reasons differ for a user who is not root")
@pytest.mark.parametrize(
    ("model", "place", "reason"),
    [
        ("910B-300T", HOST, None),
        ("910B-300T", CONTAINER, "no 910B card from a container"),
        ("910B-PCIe", VIRTUAL_MACHINE, "no 910B card from a container or a virtual machine"),
        ("910B-800I", CONTAINER, None),
        ("310B", CONTAINER, "no 310B card from a container"),
        ("910A3", CONTAINER, None),
        ("950", VIRTUAL_MACHINE, "no 950 from a virtual machine"),
    ],
)
async def test_the_inventory_foretells_whether_the_driver_will_reset(
    fake, watch, model, place, reason
):
    dcmi = fake(model)
    dcmi.state.runs_in = place
    watching = await watch(dcmi)
    [foretold] = {chip.cannot_reset for chip in watching.chips}
    outcome = await watching.reset(1)
    if reason:
        assert reason in foretold
        assert "-8002" in outcome.reason
    else:
        assert (foretold, type(outcome)) == (None, ResetDone)


async def test_a_950_is_watched_through_the_second_interface_alone(fake, watch):
    dcmi = fake("950")
    watching = await watch(dcmi)
    chip = watching.chips[2]
    assert (chip.logic_id, chip.model, chip.ip) == (3, "Ascend950PR", None)
    assert chip.die_id == "A0000002-00000001-00000002-00000003-00000ABC"
    dcmi.raise_fault(2, CODE)
    await watching.next(ChipAlarm, device=2, code=CODE)
    await watching.next(Reading, device=2, codes={CODE: "code 80E18005"})
    dcmi.chips[4].dropped = True
    assert "dcmiv2_get_device_health" in (await watching.next(Dropped, device=4)).reason
    assert not watching.all(ProbeFailed)
    assert {call.name for call in dcmi.calls() if "dcmiv2_" not in call.name} == {"dcmi_init"}


async def test_a_950_that_is_not_ready_is_waited_for(fake, watch):
    dcmi = fake("950")
    dcmi.fail("dcmiv2_init", -8005)
    watching = await watch(dcmi)
    assert watching.all(ProbeFailed, call="dcmiv2_init")
    dcmi.mend()
    await watching.next(Reading, device=7)


async def test_a_950_is_back_from_a_reset_when_the_ub_ports_that_it_had_are(fake, watch):
    dcmi = fake("950")
    dcmi.chips[2].ub_status = 2
    watching = await watch(dcmi, poll_s=3600)
    assert isinstance(await watching.reset(2), ResetDone)
    dcmi.chips[1].ub_status = 2
    reset = watching.reset(1)
    await until(lambda: dcmi.chips[1].resets)
    asked = len(dcmi.calls("dcmiv2_get_ub_port_link_status", 1))
    await until(lambda: len(dcmi.calls("dcmiv2_get_ub_port_link_status", 1)) > asked + 3)
    assert not reset.done()
    dcmi.chips[1].ub_status = 1
    assert isinstance(await reset, ResetDone)


async def test_a_950_whose_reset_fails_is_never_reset_out_of_band(fake, watch):
    dcmi = fake("950")
    dcmi.fail("dcmiv2_reset_device", -8015)
    assert isinstance(await (await watch(dcmi)).reset(1), ResetFailed)
    assert [call.argument for call in dcmi.calls("dcmiv2_reset_device")] == [1]


async def test_hccn_tool_counts_the_dead_bonded_ports_of_a_950(fake, watch, tmp_path, monkeypatch):
    dcmi, tool = fake("950"), tmp_path / "hccn_tool"
    tool.write_text("""#!/bin/sh
[ "$*" = "-g -dev_info -i 3" ] || exit 1
echo '+--------+--------+--------+----------+-------------+------------+
| UdieID | PortID | Speed  | PortType | Link Status | Media Type |
+--------+--------+--------+----------+-------------+------------+
| 0      | 4      | 200    | ETH      | DOWN        | Electrical |
| 0      | 5      | 200    | ETH      | DOWN        | Electrical |
| 1      | 8      | 200    | UB       | DOWN        | Optical    |'
""")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for device in (2, 5):
        dcmi.raise_fault(device, UBOE_PORT_DOWN, callback=False)
    watching = await watch(dcmi)
    counts = [(await watching.next(Reading, device=each)).bonded_ports_down for each in (2, 5)]
    assert counts == [2, None]
