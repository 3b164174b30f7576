import asyncio
import os
import subprocess
import sys
import time

import pytest

from ftbus_agents.npu.driver.reset import DeviceProcess, ResetDone, ResetFailed, ResetRefused
from ftbus_agents.npu.observations import ChipsFound, Dropped, ProbeFailed, Reading
from tests.support.fake_dcmi import AFTER_RESET, DOES_NOTHING, STRANDS
from tests.support.waiting import PATIENCE_S, until, until_blocking

pytestmark = pytest.mark.cc

CODE = 0x80E18005
RESET = "dcmi_set_device_reset"
ALL = tuple(range(8))


@pytest.fixture
def pass_deadline(monkeypatch):
    """Makes the deadline of the reset in progress pass now, however slowly it got this far."""
    deadlines, timeout = [], asyncio.timeout

    def remembered(delay):
        scope = timeout(delay)
        if delay > PATIENCE_S / 2:
            deadlines.append(scope)
        return scope

    monkeypatch.setattr(asyncio, "timeout", remembered)
    return lambda: deadlines[-1].reschedule(0)


async def test_a_reset_tells_which_codes_remain_and_rereads_every_chip(dcmi, watch):
    dcmi.raise_fault(1, CODE)
    dcmi.raise_fault(6, 0x80E18402, survives_reset=True)
    watching = await watch(dcmi, poll_s=3600)
    assert await watching.reset(1) == ResetDone(ALL, {6: (0x80E18402,)})
    assert [watching.all(Reading, device=d)[-1].health for d in ALL] == [0, 0, 0, 0, 0, 0, 2, 0]


async def test_any_holder_but_our_own_worker_is_named(dcmi, watch):
    watching = await watch(dcmi)
    dcmi.chips[0].lists_caller = True
    dcmi.set_holders(4, os.getpid())
    (holder,) = (await watching.reset(0)).holders
    assert (holder.device, holder.pid) == (4, os.getpid())
    assert not dcmi.calls(RESET)
    dcmi.set_holders(4)
    assert isinstance(await watching.reset(0), ResetDone)


async def test_a_failed_process_query_counts_as_busy(dcmi, watch):
    dcmi.fail("dcmi_get_device_resource_info", -8005, device=5)
    refusal = await (await watch(dcmi)).reset(0)
    assert refusal.holders == (
        DeviceProcess(
            5, None, "dcmi_get_device_resource_info: returned -8005 (DCMI_ERR_CODE_INNER_ERR)"
        ),
    )
    assert not dcmi.calls(RESET)


async def test_a_late_vetoed_or_misaddressed_order_touches_nothing(dcmi, watch):
    watching = await watch(dcmi)
    assert "deadline" in (await watching.reset(0, within_s=-1)).reason
    assert await watching.reset(0, veto=lambda: "it healed") == ResetRefused("it healed")
    assert "does not list" in (await watching.reset(99)).reason
    assert not dcmi.calls(RESET)


async def test_the_veto_judges_the_whole_group_as_it_is_now(dcmi, watch):
    dcmi.raise_fault(5, CODE)
    watching = await watch(dcmi, poll_s=3600)
    await watching.next(Reading, since=0, device=7)
    dcmi.clear_fault(5, CODE, callback=False)
    dcmi.fail("dcmi_get_device_health", -8010, device=0)
    at_the_veto = []

    def veto():
        at_the_veto.append([each.device for each in watching.all(ProbeFailed)])
        at_the_veto.append(watching.all(Reading, device=5)[-1].codes)
        return "it healed"

    assert await watching.reset(0, veto=veto) == ResetRefused("it healed")
    assert at_the_veto == [[0], {}]


async def test_a_call_that_fails_is_made_once(dcmi, watch):
    dcmi.fail(RESET, -8015)
    watching = await watch(dcmi)
    assert await watching.reset(0) == ResetFailed(
        f"{RESET}: returned -8015 (DCMI_ERR_CODE_RESET_FAIL)"
    )
    assert len(dcmi.calls(RESET)) == 1
    await watching.next(Reading, device=0)


async def test_a_call_that_hangs_ends_at_the_deadline_and_blocks_the_next(
    dcmi, watch, pass_deadline
):
    dcmi.hang(RESET)
    watching = await watch(dcmi)
    reset = watching.reset(0)
    await until(lambda: dcmi.calls(RESET))
    pass_deadline()
    assert await reset == ResetFailed(
        "the deadline passed while waiting for the reset call to return"
    )
    await watching.next(Reading, device=0)
    assert await watching.reset(0) == ResetRefused("an earlier reset call has not returned")
    assert len(dcmi.calls(RESET)) == 1


async def test_a_chip_that_never_boots_fails_at_the_deadline_and_is_then_dropped(dcmi, watch):
    watching = await watch(dcmi)
    dcmi.chips[2].dropped = True
    outcome = await watching.monitor.verify([2], time.time() + 0.2)
    assert isinstance(outcome, ResetFailed)
    assert "the deadline passed" in outcome.reason
    await watching.next(Dropped, device=2)


async def test_the_network_is_waited_for(dcmi, watch, pass_deadline):
    dcmi.chips[0].network, dcmi.chips[1].network, dcmi.chips[2].network = 6, 2, 3
    dcmi.set_ips(1)
    reset = (await watch(dcmi)).reset(0)
    await until(lambda: len(dcmi.calls("dcmi_get_device_network_health", device=2)) > 1)
    pass_deadline()
    assert await reset == ResetFailed(
        "the deadline passed while waiting for the network of device 2 (unreachable)"
    )


async def test_an_address_that_the_reset_took_away_is_waited_for(dcmi, watch):
    dcmi.hang(AFTER_RESET)
    reset = (await watch(dcmi)).reset(0)
    await until(lambda: dcmi.calls(AFTER_RESET))
    dcmi.set_ips(2)
    asked = len(dcmi.calls("dcmi_get_device_ip", device=2))
    dcmi.mend()
    await until(lambda: reset.done() or len(dcmi.calls("dcmi_get_device_ip", device=2)) > asked + 6)
    assert not reset.done()
    dcmi.set_ips(2, "192.0.2.3")
    assert await reset == ResetDone(ALL, {})


@pytest.mark.parametrize(("when", "outcome"), [(RESET, ResetFailed), (AFTER_RESET, ResetDone)])
async def test_the_call_is_not_repeated_when_its_worker_dies(fake, watch, when, outcome):
    dcmi = fake("910A3")
    dcmi.raise_fault(0, CODE)
    dcmi.crash(when)
    watching = await watch(dcmi)
    assert isinstance(await watching.reset(0), outcome)
    assert len(dcmi.calls(RESET)) == 1
    assert not watching.all((Dropped, ProbeFailed))


async def test_an_a3_reset_that_does_nothing_leaves_its_code(fake, watch):
    dcmi = fake("910A3")
    dcmi.state.in_band = DOES_NOTHING
    dcmi.raise_fault(0, CODE)
    assert (await (await watch(dcmi)).reset(0)).remaining == {0: (CODE,)}


@pytest.mark.parametrize(
    ("code", "channel", "steps"),
    [
        (-8020, 1, [RESET]),
        (-8015, 0, [RESET]),
        (-8015, 1, [RESET, "dcmi_pre_reset_soc", RESET, "dcmi_rescan_soc"]),
    ],
    ids=["busy", "no channel", "a rescan even after a failure"],
)
async def test_the_out_of_band_fallback_is_careful(fake, watch, code, channel, steps):
    dcmi = fake("910A3")
    dcmi.state.channel_state = channel
    dcmi.fail(RESET, code)
    assert isinstance(await (await watch(dcmi)).reset(0), ResetFailed)
    assert [c.name for c in dcmi.calls() if c.name == RESET or c.name.endswith("_soc")] == steps
    assert not any(chip.stranded for chip in dcmi.chips)


async def test_two_groups_are_reset_in_turn(fake, watch):
    dcmi = fake("910")
    watching = await watch(dcmi)
    assert [
        done.devices for done in await asyncio.gather(watching.reset(0), watching.reset(4))
    ] == [
        ALL[:4],
        ALL[4:],
    ]
    calls = [(call.name, call.device) for call in dcmi.calls()]
    assert calls.index(("dcmi_get_device_network_health", 3)) < calls.index((RESET, 4))


async def test_an_agent_that_starts_in_mid_reset_verifies_chips_that_are_still_away(fake, watch):
    dcmi = fake("910")
    for chip in dcmi.chips[:4]:
        chip.stranded = True
    watching = await watch(dcmi, resetting=ALL[:4])
    verified = asyncio.create_task(watching.monitor.verify(ALL[:4], time.time() + PATIENCE_S))
    await watching.polls(2, device=4)
    for chip in dcmi.chips[:4]:
        chip.stranded = False
    assert await verified == ResetDone(ALL[:4], {})
    assert [len(found.chips) for found in watching.all(ChipsFound)] == [8]
    assert not watching.all((Dropped, ProbeFailed))
    assert not dcmi.calls(RESET)


DAEMON = """
import asyncio, pathlib, sys, time
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.driver.config import RealChips

async def main():
    monitor = ChipMonitor(RealChips(pathlib.Path(sys.argv[1])), id, call_timeout_s=600)
    await monitor.open()
    await monitor.reset(0, time.time() + 600)

asyncio.run(main())
"""


@pytest.mark.parametrize("call", ["dcmi_get_device_health", RESET])
def test_a_worker_dies_with_its_daemon_but_first_finishes_a_reset(dcmi, call):
    dcmi.hang(call)
    with subprocess.Popen([sys.executable, "-c", DAEMON, dcmi.library]) as daemon:
        try:
            until_blocking(lambda: dcmi.calls(call))
        finally:
            daemon.kill()
    if call == RESET:
        dcmi.mend()
    until_blocking(lambda: not dcmi.loaded_by())
    assert dcmi.chips[0].resets == (call == RESET)


async def test_chips_that_never_come_back_are_dropped_once_the_wait_ends(
    fake, watch, pass_deadline
):
    dcmi = fake("910")
    dcmi.state.in_band = STRANDS
    dcmi.crash(AFTER_RESET)  # so that a new worker lists the chips while they are away
    watching = await watch(dcmi)
    reset = watching.reset(0)
    await until(lambda: dcmi.calls(AFTER_RESET))
    await watching.polls(2, device=4)
    assert len(watching.all((ChipsFound, Dropped, ProbeFailed))) == 1
    pass_deadline()
    assert "waiting for device 0 to boot" in (await reset).reason
    await until(
        lambda: [chip.device for chip in watching.all(ChipsFound)[-1].chips] == [4, 5, 6, 7]
    )
    assert {dropped.device for dropped in watching.all(Dropped)} == {0, 1, 2, 3}


async def test_a_holder_that_appears_meanwhile_stops_the_fallback(fake, watch, sleeper):
    dcmi = fake("910A3")
    dcmi.hang(RESET, device=0)
    dcmi.fail(RESET, -8015)
    reset = (await watch(dcmi)).reset(0)
    await until(lambda: dcmi.calls(RESET))
    dcmi.set_holders(9, sleeper.pid)
    dcmi.mend(device=0)
    assert "no out-of-band reset, since device 9 is held by sleep" in (await reset).reason
    assert not dcmi.calls("dcmi_pre_reset_soc")


async def test_a_chip_that_is_up_and_will_not_list_its_holders_stops_the_fallback(fake, watch):
    dcmi = fake("910A3")
    dcmi.hang(RESET, device=0)
    dcmi.fail(RESET, -8015)
    reset = (await watch(dcmi)).reset(0)
    await until(lambda: dcmi.calls(RESET))
    dcmi.fail("dcmi_get_device_resource_info", -8005, device=9)
    dcmi.mend(device=0)
    assert "no out-of-band reset, since device 9 counts as busy" in (await reset).reason
    assert not dcmi.calls("dcmi_pre_reset_soc")
