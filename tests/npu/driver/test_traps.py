"""One test for each trap in docs/reference/dcmi.md, in its order, against the C library."""

import asyncio
import ctypes
import time

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.npu.driver.dcmi import DcmiDriver
from ftbus_agents.npu.driver.library import DcmiLibrary
from ftbus_agents.npu.driver.reset import ResetDone, ResetRefused
from ftbus_agents.npu.observations import (
    Assertion,
    ChipAlarm,
    ChipsFound,
    Dropped,
    ProbeFailed,
    Reading,
)
from tests.support.fake_dcmi import AFTER_RESET, ONCE, STRANDS
from tests.support.waiting import until

pytestmark = pytest.mark.cc

CODE = 0x80E18005
RESET = "dcmi_set_device_reset"


async def test_the_filter_goes_by_value_and_events_are_copied_from_one_buffer(dcmi, watch):
    watching = await watch(dcmi)
    dcmi.call_back(2, CODE, ONCE, severity=3, count=3, distinct=3)
    await until(lambda: len(watching.all(ChipAlarm)) == 3)
    assert [
        (a.device, a.code, a.assertion, a.severity, a.description) for a in watching.all(ChipAlarm)
    ] == [(2, code, Assertion.ONCE, 3, f"event {code:08X}") for code in range(CODE, CODE + 3)]


async def test_a_boot_is_complete_at_16_and_not_at_3(dcmi, watch):
    dcmi.state.boot_ms = 3_600_000
    reset = (await watch(dcmi)).reset(0)
    await until(lambda: len(dcmi.calls("dcmi_get_device_boot_status", device=0)) >= 3)
    assert not dcmi.calls("dcmi_get_device_network_health")
    for chip in dcmi.chips:
        chip.boots_at_ms = 0
    assert isinstance(await reset, ResetDone)


async def test_the_process_list_has_room_for_64(dcmi, watch):
    pids = range(5_000_000, 5_000_064)
    dcmi.set_holders(1, *pids)
    holders = await (await watch(dcmi)).holders(1)
    assert [holder.pid for holder in holders] == list(pids)


async def test_ecc_counts_are_read_from_a_driver_that_writes_36_bytes(dcmi, watch):
    dcmi.chips[1].multi_bit_errors = 5
    dcmi.raise_fault(1, 0x80E01801)
    reading = await (await watch(dcmi)).next(Reading, device=1)
    assert reading.codes == {
        0x80E01801: "code 80E01801 (HBM: 5 multi-bit errors in all, 2 pages isolated)"
    }


def test_the_ecc_buffer_is_long_enough_and_zeroed(dcmi, monkeypatch):
    # An overrun of 8 bytes would go unnoticed above, so look at the buffer itself.
    buffers, call = [], DcmiLibrary.call

    def spy(library, name, *arguments):
        if name == "dcmi_get_device_ecc_info":
            buffers.append(ctypes.string_at(arguments[-1], ctypes.sizeof(arguments[-1]._obj)))
        call(library, name, *arguments)

    monkeypatch.setattr(DcmiLibrary, "call", spy)
    dcmi.raise_fault(0, 0x80E01801)
    driver = DcmiDriver(RealChips(dcmi.library), announce=lambda call: None)
    driver.read(driver.open()[0])
    assert [buffer[:36] for buffer in buffers] == [bytes(36)]


async def test_an_alarm_has_our_time_and_not_the_drivers(dcmi, watch):
    watching = await watch(dcmi)
    dcmi.raise_fault(0, CODE)
    await watching.next(ChipAlarm)
    before = time.time()
    dcmi.clear_fault(0, CODE)
    recovery = await watching.next(ChipAlarm, assertion=Assertion.RECOVER)
    assert before <= recovery.received <= time.time()


async def test_there_is_one_caller_at_a_time(dcmi, watch):
    watching = await watch(dcmi)
    dcmi.hang("dcmi_get_device_resource_info", device=0)
    queries = asyncio.gather(*(watching.holders(device) for device in range(2)))
    await until(lambda: dcmi.calls("dcmi_get_device_resource_info"))
    dcmi.raise_fault(1, CODE)
    await watching.next(ChipAlarm)
    assert dcmi.calls()[-1][1:3] == ("dcmi_get_device_resource_info", 0)
    dcmi.mend()
    assert await queries == [(), ()]
    assert dcmi.state.overlaps == 0


async def test_a_910b_is_reset_only_when_the_whole_machine_is_idle(dcmi, watch, sleeper):
    watching = await watch(dcmi)
    dcmi.set_holders(7, sleeper.pid)
    refusal = await watching.reset(0)
    assert isinstance(refusal, ResetRefused)
    assert refusal.reason == f"device 7 is held by sleep (pid {sleeper.pid})"
    dcmi.set_holders(7)
    assert await watching.reset(0) == ResetDone(tuple(range(8)), {})
    assert [call.argument for call in dcmi.calls(RESET)] == [1]
    assert [chip.resets for chip in dcmi.chips] == [1] * 8


async def test_an_a3_that_returns_0_but_never_boots_is_reset_out_of_band(fake, watch, monkeypatch):
    monkeypatch.setattr("ftbus_agents.npu.driver.reset._IN_BAND_BOOT_S", 0.1)
    dcmi = fake("910A3")
    dcmi.state.in_band = STRANDS
    dcmi.raise_fault(3, CODE)
    watching = await watch(dcmi)
    assert await watching.reset(3) == ResetDone((2, 3, 10, 11), {}, out_of_band=True)
    steps = [c for c in dcmi.calls() if c.name in (RESET, "dcmi_pre_reset_soc", "dcmi_rescan_soc")]
    assert [(step.name, step.argument) for step in steps] == [
        (RESET, 1),
        ("dcmi_pre_reset_soc", 0),
        (RESET, 0),
        ("dcmi_rescan_soc", 0),
    ]
    assert len({step.pid for step in steps[1:]}) == 1
    assert not watching.all((Dropped, ProbeFailed))


async def test_not_ready_is_a_drop_except_during_our_own_reset(fake, watch):
    dcmi = fake("910")
    dcmi.state.boot_ms = 3_600_000
    watching = await watch(dcmi)
    reset = watching.reset(0)
    await until(lambda: dcmi.calls(AFTER_RESET))
    dcmi.call_back(1, 0x40F84E00)
    dcmi.chips[5].dropped = True
    assert "-8012" in (await watching.next(Dropped, device=5)).reason
    await watching.polls(2, device=4)
    for chip in dcmi.chips:
        chip.boots_at_ms = 0
    assert await reset == ResetDone((0, 1, 2, 3), {})
    assert {news.device for news in watching.all((Dropped, ProbeFailed, ChipAlarm))} == {5}


async def test_a_health_of_all_ones_is_a_drop(dcmi, watch):
    dcmi.chips[4].absent = True
    watching = await watch(dcmi)
    await watching.next(Dropped, device=4)
    assert not watching.all(Reading, device=4)


async def test_health_is_asked_why_the_code_list_failed(dcmi, watch):
    dcmi.hang("dcmi_get_device_errorcode_v2", device=4)
    dcmi.fail("dcmi_get_device_errorcode_v2", -8005, device=6)
    watching = await watch(dcmi)
    await until(lambda: dcmi.calls("dcmi_get_device_errorcode_v2", device=4))
    dcmi.chips[4].dropped = True
    dcmi.mend(device=4)
    await watching.next(Dropped, device=4)
    await watching.polls(2)
    assert watching.all(ProbeFailed) == [
        ProbeFailed(6, "dcmi_get_device_errorcode_v2", "returned -8005 (DCMI_ERR_CODE_INNER_ERR)")
    ]


@pytest.mark.parametrize("in_container", [False, True])
async def test_drops_and_arrivals_are_found_though_the_list_is_fixed(dcmi, watch, in_container):
    if in_container:
        dcmi.fail("dcmi_get_all_device_count", -8002)
    dcmi.chips[7].listed = False
    watching = await watch(dcmi)
    dcmi.chips[2].listed = False
    await watching.next(Dropped, device=2)
    dcmi.chips[2].listed = dcmi.chips[7].listed = True
    await watching.next(Reading, device=7)
    assert [len(found.chips) for found in watching.all(ChipsFound)] == [7, 8]


async def test_chips_that_neither_interface_serves_are_plainly_not_supported(dcmi, watch):
    dcmi.fail("dcmi_init", -8255)
    with pytest.raises(InvalidInput, match=r"neither interface .*dcmi_init.*dcmiv2_init"):
        await watch(dcmi)
    assert not dcmi.loaded_by()


async def test_a_chip_needs_no_product_type(dcmi, watch):
    watching = await watch(dcmi)
    assert dcmi.calls("dcmi_get_product_type")
    assert [chip.product for chip in watching.chips] == [None] * 8
    assert not watching.all(ProbeFailed)
