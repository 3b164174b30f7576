import asyncio

import pytest

from ftbus_agents.npu.driver.interface import HccsPort
from ftbus_agents.npu.driver.reset import ResetDone
from ftbus_agents.npu.observations import ChipAlarm, Dropped, ProbeFailed
from tests.support.fake_dcmi import NO_LANES, TWO_LANES
from tests.support.waiting import until

pytestmark = pytest.mark.cc

QUERY, HCCS, CODE = "dcmi_get_device_info", 16, 0x80E18005


async def hung_reading(dcmi, watching):
    """Start a reading that hangs on chip 0. Return its task, and the pid of its worker."""
    await watching.polls(1, device=7)
    dcmi.hang(QUERY, device=0, argument=HCCS)
    before = len(dcmi.calls(QUERY))
    task = asyncio.create_task(watching.monitor.hccs_ports([0, 1]))
    calls = await until(lambda: [c for c in dcmi.calls(QUERY)[before:] if c.argument == HCCS])
    return task, calls[0].pid


async def test_lanes_and_errors_go_to_their_ports(dcmi, watch):
    chip = dcmi.chips[2]
    chip.hccs_ports, chip.hccs_errors[5] = 0b1110100, 77
    chip.hccs_lanes[4:7] = (TWO_LANES, NO_LANES, 0)
    dcmi.chips[3].hccs_ports, dcmi.chips[4].dropped = 0, True
    dcmi.raise_fault(2, CODE)
    watching = await watch(dcmi)
    await watching.next(Dropped, since=0)
    ports = [HccsPort(2, 4, 0), HccsPort(4, 2, 0), HccsPort(5, 0, 77), HccsPort(6, None, 0)]
    assert await watching.monitor.hccs_ports([2, 3, 4]) == {2: ports, 3: []}
    codes = await watching.monitor.active_codes()
    assert codes[2] == {CODE} and 4 not in codes


async def test_a_hung_query_delays_no_fault_poll_or_reset(dcmi, watch):
    watching = await watch(dcmi)
    reading, pid = await hung_reading(dcmi, watching)
    since = len(watching.seen)
    dcmi.raise_fault(0, CODE)
    await watching.next(ChipAlarm, since, device=0)
    await watching.polls(2)
    dcmi.set_holders(0, pid)
    assert await watching.monitor.holders([0], 60) == {0: frozenset()}
    dcmi.set_holders(0)
    assert not reading.done()
    assert isinstance(await watching.reset(0), ResetDone)
    assert await reading == {}
    assert pid not in dcmi.loaded_by() and not watching.all(ProbeFailed)


async def test_a_release_for_maintenance_ends_the_reading_too(dcmi, watch):
    watching = await watch(dcmi)
    reading, _ = await hung_reading(dcmi, watching)
    await watching.monitor.release()
    assert await reading == await watching.monitor.hccs_ports([0]) == {}
    assert not dcmi.loaded_by()


async def test_a_chip_whose_query_crashes_hides_no_other(dcmi, watch):
    watching = await watch(dcmi)
    dcmi.crash(QUERY, device=0, argument=HCCS)
    await watching.monitor.hccs_ports([0, 1])
    readings = await watching.monitor.hccs_ports([0, 1])
    assert "the worker died" in str(readings[0]) and len(readings[1]) == 7
    assert not watching.all(ProbeFailed)
