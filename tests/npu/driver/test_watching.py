import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ftbus.errors import BusError, InvalidInput
from ftbus_agents.npu.driver.reset import ResetRefused
from ftbus_agents.npu.driver.supervisor import MAX_STUCK
from ftbus_agents.npu.observations import (
    Assertion,
    ChipAlarm,
    ChipsFound,
    DriverRestored,
    ProbeFailed,
    Reading,
)
from tests.support.fake_dcmi import ONCE
from tests.support.waiting import until

pytestmark = pytest.mark.cc

CODE = 0x80E18005
HEALTH = "dcmi_get_device_health"
SUBSCRIBE = "dcmi_subscribe_fault_event"
SHORT_S = 0.3  # a busy machine may time out sound calls too, which these tests must bear


def resident_kib(pid):
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024
    )


@pytest.fixture
def unkillable(monkeypatch):
    """SIGKILL does nothing, as for a process that sleeps in the kernel."""
    monkeypatch.setattr(subprocess.Popen, "kill", lambda process: None)
    monkeypatch.setattr("ftbus_agents.npu.driver.supervisor.EXIT_WAIT_S", 0.02)


async def test_a_callback_needs_no_poll_and_overtakes_one_that_began_before_it(dcmi, watch):
    dcmi.hang("dcmi_get_device_errorcode_string", device=0)
    dcmi.raise_fault(0, 1)
    watching = await watch(dcmi)
    await until(lambda: dcmi.calls("dcmi_get_device_errorcode_string"))
    dcmi.raise_fault(0, CODE)
    dcmi.clear_fault(0, 1)
    await watching.next(ChipAlarm, assertion=Assertion.RECOVER)
    dcmi.mend()
    assert set((await watching.next(Reading, since=0, device=0)).codes) == {CODE}


async def test_a_flood_is_counted_in_flat_memory_and_hides_nothing(dcmi, watch):
    watching = await watch(dcmi, poll_s=0.2)
    (worker,) = dcmi.loaded_by()
    dcmi.call_back(1, CODE, count=800_000, distinct=29)
    await until(lambda: dcmi.state.delivered > 10_000)
    early_kib = resident_kib(worker)
    await watching.next(Reading, device=7)
    dcmi.call_back(2, CODE, ONCE)
    await until(lambda: watching.all(ChipAlarm, device=2), timeout=150)
    alarms = watching.all(ChipAlarm, device=1)
    assert sum(alarm.count for alarm in alarms) == 800_000
    assert len({alarm.code for alarm in alarms}) == 29
    assert len(alarms) < 80_000
    assert resident_kib(worker) - early_kib < 4096


@pytest.mark.parametrize("call", [HEALTH, "dcmi_get_device_chip_info_v2"])
async def test_a_hung_call_names_its_chip_and_the_others_stay_watched(dcmi, watch, call):
    dcmi.hang(call, device=3)
    watching = await watch(dcmi, call_timeout_s=SHORT_S)
    failure = await watching.next(ProbeFailed, since=0, device=3, call=call)
    assert failure.reason == "no answer in 0.3 s"
    dcmi.raise_fault(7, CODE)
    await watching.next(Reading, device=7, health=2)
    assert not watching.all(Reading, device=3)
    dcmi.mend()
    await watching.next(Reading, device=3)
    await until(lambda: len(dcmi.loaded_by()) == 1)


async def test_a_crash_names_its_chip_and_is_not_repeated_at_every_poll(dcmi, watch):
    dcmi.crash(HEALTH, device=3)
    watching = await watch(dcmi)
    failure = await watching.next(ProbeFailed, since=0)
    assert (failure.device, failure.call) == (3, HEALTH)
    assert failure.reason.startswith("the worker died")
    await watching.polls(3, device=7)
    dcmi.raise_fault(7, CODE)
    await watching.next(ChipAlarm, device=7)
    assert len(dcmi.calls(HEALTH, device=3)) == 1
    assert watching.all(ProbeFailed) == [failure]


async def test_a_chip_that_cannot_even_be_named_blocks_resets_but_not_watching(dcmi, watch):
    dcmi.crash("", device=3)
    watching = await watch(dcmi)
    assert "on card 4" in (await watching.next(ProbeFailed, since=0, device=None)).reason
    await watching.next(Reading, device=7)
    assert "reset group is not known" in (await watching.reset(0)).reason


async def test_a_failed_health_call_is_unknown_and_not_a_recovery(dcmi, watch):
    dcmi.fail(HEALTH, -8010, device=3)
    watching = await watch(dcmi)
    await watching.polls(3, device=7)
    assert watching.all((ProbeFailed, Reading), device=3) == [
        ProbeFailed(3, HEALTH, "returned -8010 (DCMI_ERR_CODE_SEND_MSG_FAIL)")
    ]


async def test_one_chip_costs_one_unkillable_worker(dcmi, watch, unkillable):
    dcmi.hang(HEALTH, device=3)
    watching = await watch(dcmi, call_timeout_s=SHORT_S)
    await watching.next(ProbeFailed, since=0, device=3, call=HEALTH)
    await watching.polls(20, device=7)  # longer than the first wait
    (stuck,) = dcmi.calls(HEALTH, device=3)
    with pytest.raises(BusError, match=rf"still loaded .*{stuck.pid}"):
        await watching.monitor.release()
    dcmi.mend()
    await until(lambda: not dcmi.loaded_by())


async def test_unkillable_workers_are_capped(dcmi, watch, unkillable):
    dcmi.hang(HEALTH)
    watching = await watch(dcmi, call_timeout_s=SHORT_S)
    await until(lambda: len(dcmi.calls(HEALTH)) == MAX_STUCK)
    assert "stuck in the driver" in (await watching.next(ProbeFailed, since=0, call="start")).reason
    assert len(dcmi.loaded_by()) == MAX_STUCK
    dcmi.mend()
    await watching.next(Reading, device=0)


async def test_a_worker_that_is_killed_is_replaced_without_waiting_for_a_poll(dcmi, watch):
    watching = await watch(dcmi, poll_s=3600)
    await until(lambda: dcmi.calls("dcmi_get_all_device_count"))
    await watching.holders(0)  # queues behind the end of the poll
    os.kill(*dcmi.loaded_by(), signal.SIGKILL)
    dcmi.raise_fault(2, CODE, callback=False)
    await watching.next(Reading, device=2, health=2)
    assert [type(news) for news in watching.all((ProbeFailed, DriverRestored))][-2:] == [
        ProbeFailed,
        DriverRestored,
    ]


async def test_a_source_that_ends_in_silence_is_reported_and_reopened(dcmi, watch):
    watching = await watch(dcmi)
    await watching.next(Reading, device=2)
    dcmi.end_callbacks()
    dcmi.raise_fault(2, CODE, callback=False)
    failure = await watching.next(ProbeFailed)
    assert (failure.device, failure.call) == (None, SUBSCRIBE)
    await watching.next(DriverRestored, since=watching.seen.index(failure))
    dcmi.clear_fault(2, CODE)
    await watching.next(Reading, device=2, codes={})
    assert [alarm.assertion for alarm in await until(lambda: watching.all(ChipAlarm))] == [
        Assertion.RECOVER
    ]
    assert len(watching.all(ChipsFound)) == 1


@pytest.mark.parametrize("hangs", [False, True])
async def test_polling_goes_on_while_subscribing_fails(dcmi, watch, hangs):
    dcmi.hang(SUBSCRIBE) if hangs else dcmi.fail(SUBSCRIBE, -8020)
    watching = await watch(dcmi, call_timeout_s=SHORT_S)
    await watching.next(ProbeFailed, since=0, device=None, call=SUBSCRIBE)
    await watching.polls(2)
    assert not watching.all(DriverRestored)
    dcmi.mend()
    await watching.next(DriverRestored)
    await until(lambda: dcmi.call_back(1, CODE, ONCE) and watching.all(ChipAlarm))


async def test_maintenance_lets_go_of_the_library_until_resumed(dcmi, watch):
    watching = await watch(dcmi)
    await watching.next(Reading, device=7)
    await watching.monitor.release()
    mark = len(watching.seen)
    refusal = await watching.reset(0)
    assert isinstance(refusal, ResetRefused) and "maintenance" in refusal.reason
    assert not dcmi.loaded_by()
    assert watching.seen[mark:] == []
    dcmi.raise_fault(2, CODE)
    await watching.monitor.resume()
    assert isinstance(watching.seen[mark], ChipsFound)
    assert {reading.device for reading in watching.all(Reading, mark)} == set(range(8))
    assert CODE in watching.all(Reading, mark, device=2)[0].codes


async def test_real_chips_take_no_injection(dcmi, watch):
    with pytest.raises(InvalidInput, match="only into simulated chips"):
        (await watch(dcmi)).monitor.inject(0, CODE)


def test_the_worker_imports_nothing_heavy():
    modules = ", ".join(f"ftbus_agents.npu.driver.{m}" for m in ("worker", "dcmi", "simulator"))
    script = f"import sys, {modules}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "ctypes" in imported
    assert not imported & {"pydantic", "zmq", "asyncio", "msgpack"}


async def test_a_lone_chip_that_crashes_the_driver_is_reported(dcmi, watch):
    for chip in dcmi.chips[1:]:
        chip.listed = False
    dcmi.crash("dcmi_get_device_chip_info_v2")
    watching = await watch(dcmi)
    assert [(news.device, news.call) for news in watching.seen] == [
        (None, "dcmi_get_device_chip_info_v2")
    ]
