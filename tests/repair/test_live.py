"""Real brokers, agents and controllers. The tests play the scheduler."""

import asyncio
import json
import signal
import subprocess

import pytest

from ftbus import catalog
from tests.repair.world import RESTART, RESTART_TOO
from tests.support.cluster import first, history
from tests.support.fake_dcmi import AFTER_RESET, FakeDcmi
from tests.support.waiting import until

scheduling = catalog.scheduling

ALONE = ("reset-controller", "--act", "--no-scheduler", "--retry", "0.2", "--lease-ttl", "2")
HANDSHAKE = "name=RESET_REQUESTED|RESET_ORDERED|RESET_DONE|RESET_FAILED|RESET_REFUSED"


@pytest.fixture
async def bus(cluster):
    cluster.broker()
    # One task enters and leaves the connection, which a fixture's two halves are not.
    connected, done = asyncio.Future(), asyncio.Event()

    async def hold():
        async with cluster.connect(role="controller") as bus:
            connected.set_result(bus)
            await done.wait()

    holding = asyncio.create_task(hold())
    yield await connected
    done.set()
    await holding


@pytest.fixture
def dcmi(tmp_path):
    with FakeDcmi(tmp_path / "dcmi") as fake:
        yield fake


async def simulated_node(cluster, boot_s=0.1):
    agent = cluster.agent("n1", "--poll", "0.2")
    await cluster.ready("n1")
    cluster.hardware("n1").set_boot_time(boot_s)
    return agent, cluster.hardware("n1")


async def driver_node(cluster, dcmi):
    agent = cluster.agent("n1", "--dcmi", dcmi.library, "--poll", "0.2", model=None)
    await cluster.ready("n1")
    return agent


async def drain(bus, request):
    answer = scheduling.Drained(devices=request.payload["devices"], request=request.id)
    about = {"node": request.node, "condition": "drained/0", "cause": request.id}
    return await bus.send(scheduling.GROUP_DRAINED.draft(answer, **about))


async def none_open(bus, filter):
    async with bus.watch(filter) as watch:
        await until(lambda: watch.current and not watch.open)


async def count_reaches(bus, filter, count):
    async def reached():
        return len(await history(bus, filter)) >= count

    await until(reached)


async def test_a_fault_is_planned_and_with_act_is_drained_reset_and_returned(cluster, bus):
    observer = cluster.start("reset-controller", "--flag-after", "0")
    _, hardware = await simulated_node(cluster)
    hardware.raise_fault(3, RESTART)
    await first(bus, "name=RESET_PLANNED")
    assert observer.stop() == 0
    assert [each.name for each in await history(bus, "client=reset-controller")] == [
        "RESET_PLANNED"
    ]

    cluster.start("reset-controller", "--act")
    request = await first(bus, "name=RESET_REQUESTED")
    drained = await drain(bus, request)
    done = await first(bus, "name=RESET_DONE")
    await none_open(bus, f"{HANDSHAKE}|RESET_PLANNED|NPU_FAULT")
    [order] = await history(bus, "name=RESET_ORDERED")
    fault = await first(bus, "name=NPU_FAULT")
    assert (request.cause, order.cause, done.cause) == (fault.id, drained.id, order.id)
    assert (await first(bus, "name=NPU_RECOVERED")).payload["reason"] == "reset"
    assert [hardware.chip(device).resets for device in range(8)] == [1] * 8


async def test_a_standby_takes_over_from_a_frozen_leader_which_then_does_nothing(cluster, bus):
    flags = ("reset-controller", "--act", "--lease-ttl", "2")
    leader = cluster.start(*flags)
    _, hardware = await simulated_node(cluster)
    leader.wait_for("holding the lease")
    standby = cluster.start(*flags)
    hardware.raise_fault(3, RESTART)
    request = await first(bus, "name=RESET_REQUESTED")
    leader.send_signal(signal.SIGSTOP)
    await drain(bus, request)
    await first(bus, "name=RESET_DONE")
    assert "RESET_ORDERED" in standby.output
    leader.send_signal(signal.SIGCONT)
    leader.wait_for("standing down")
    await none_open(bus, HANDSHAKE)
    names = [each.name for each in await history(bus, HANDSHAKE)]
    assert (names, hardware.chip(3).resets) == (
        ["RESET_REQUESTED", "RESET_ORDERED", "RESET_DONE"],
        1,
    )


async def test_an_agent_and_a_controller_killed_in_mid_reset_finish_it_once(cluster, bus):
    controller = cluster.start(*ALONE)
    agent, hardware = await simulated_node(cluster, boot_s=2)
    hardware.raise_fault(3, RESTART)
    hardware.raise_fault(5, RESTART_TOO)
    await until(lambda: hardware.chip(3).resets)
    for process in (agent, controller):
        process.kill()
        process.start()
    await first(bus, "name=RESET_DONE")
    await none_open(bus, f"{HANDSHAKE}|NPU_FAULT")
    assert (hardware.chip(3).resets, len(await history(bus, "name=RESET_ORDERED"))) == (1, 1)
    assert {each.payload["device"] for each in await history(bus, "name=NPU_FAULT")} <= {3, 5}


async def test_a_chip_that_never_heals_is_isolated_pages_once_and_can_be_replaced(cluster, bus):
    controller = cluster.start(*ALONE, "--cool-down", "0")
    agent, hardware = await simulated_node(cluster)
    hardware.raise_fault(3, RESTART, survives_reset=True)
    for failures in (1, 2):
        await count_reaches(bus, "name=RESET_FAILED", failures)
        for process in (agent, controller):
            process.stop()
            process.start()
    await first(bus, "name=OPERATOR_NEEDED")
    assert len(await history(bus, "name=RESET_FAILED")) == 2
    assert 1 <= hardware.chip(3).resets <= 2  # the agent may stop between its record and the call
    [node] = json.loads(cluster.run("node", "list", "--json").stdout)
    assert {each["kind"] for each in node["holds"]} >= {"isolation", "fault"}

    agent.stop()
    hardware.swap(3)
    agent.start()
    await none_open(bus, "name=OPERATOR_NEEDED|DEVICE_ISOLATED|NPU_FAULT")
    assert (await first(bus, "name=NPU_RECOVERED")).payload["reason"] == "replaced"
    assert len(await history(bus, "name=OPERATOR_NEEDED")) == 1


@pytest.mark.cc
@pytest.mark.parametrize(
    ("sabotage", "result", "reason"),
    [
        (lambda dcmi: dcmi.fail("dcmi_set_device_reset", -8005), "RESET_FAILED", "-8005"),
        (lambda dcmi: dcmi.hang("dcmi_set_device_reset"), "RESET_FAILED", "deadline"),
        (lambda dcmi: dcmi.crash(AFTER_RESET), "RESET_DONE", ""),
    ],
    ids=["fails", "hangs", "dies midway"],
)
async def test_a_reset_call_that_goes_wrong_is_made_once_and_reaches_a_final_state(
    cluster, bus, dcmi, sabotage, result, reason
):
    cluster.start(*ALONE, "--reset-timeout", "2" if reason == "deadline" else "50")
    await driver_node(cluster, dcmi)
    sabotage(dcmi)
    dcmi.raise_fault(3, RESTART)
    outcome = await first(bus, "name=RESET_DONE|RESET_FAILED")
    await none_open(bus, HANDSHAKE)
    assert (outcome.name, len(dcmi.calls("dcmi_set_device_reset"))) == (result, 1)
    assert reason in outcome.payload["reason"]


@pytest.mark.cc
async def test_holders_are_named_the_agent_too_and_the_wait_ends_in_a_page(cluster, bus, dcmi):
    cluster.start(*ALONE, "--drain-timeout", "0.5", "--cool-down", "0.2")
    agent = await driver_node(cluster, dcmi)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as daemon:
        dcmi.set_holders(6, daemon.pid, agent.pid)
        dcmi.raise_fault(3, RESTART)
        page = await first(bus, "name=OPERATOR_NEEDED")
    refused = await first(bus, "name=RESET_REFUSED")
    assert {each["pid"] for each in refused.payload["holders"]} == {daemon.pid, agent.pid}
    assert f"cat (pid {daemon.pid})" in page.payload["reason"]
    assert not dcmi.calls("dcmi_set_device_reset")
    dcmi.set_holders(6)
    await first(bus, "name=RESET_DONE")
    await none_open(bus, "name=OPERATOR_NEEDED")


@pytest.mark.cc
async def test_a_chip_silent_since_the_start_may_be_booting_but_one_that_drops_is_reset(
    cluster, bus, dcmi
):
    dcmi.chips[2].dropped = True
    cluster.start(*ALONE)
    await driver_node(cluster, dcmi)
    assert "may be booting" in (await first(bus, "name=RESET_REFUSED")).payload["reason"]
    dcmi.chips[2].dropped = False
    await none_open(bus, f"{HANDSHAKE}|NPU_FAULT")
    assert not dcmi.calls("dcmi_set_device_reset")
    dcmi.chips[2].dropped = True
    await first(bus, "name=RESET_DONE")


async def test_an_order_that_cannot_be_recorded_is_refused(cluster, bus):
    cluster.start(*ALONE)
    async with cluster.agent_here("n1") as node:
        await cluster.ready("n1")
        node.spool._database.execute("PRAGMA max_page_count = 1")  # the disk is full
        node.spool.remember("ballast", "x" * 1_000_000)
        cluster.hardware("n1").raise_fault(3, RESTART)
        assert "cannot record" in (await first(bus, "name=RESET_REFUSED")).payload["reason"]
        assert cluster.hardware("n1").chip(3).resets == 0


@pytest.mark.cc
async def test_maintenance_returns_once_the_driver_is_free_and_release_once_it_is_read(
    cluster, bus, dcmi
):
    await driver_node(cluster, dcmi)
    assert dcmi.loaded_by()
    held = cluster.run("node", "hold", "n1", "--maintenance", "--reason", "new driver")
    assert (held.returncode, dcmi.loaded_by()) == (0, set())
    dcmi.raise_fault(3, RESTART)
    released = cluster.run("node", "release", "n1")
    assert released.returncode == 0
    ended, *rest = released.stdout.splitlines()
    assert ended.startswith("n1: ended maintenance ") and ended.endswith(": new driver")
    assert rest == [
        "n1: released, but still held by",
        "  fault on 3: 80C98001 is RestartNPU",
    ]


async def test_a_release_starts_the_agents_counters_again_with_no_hold_to_end(cluster, bus):
    async with cluster.agent_here("n1") as node:
        await cluster.ready("n1")
        hardware, faults = cluster.hardware("n1"), node.chips.health.faults
        for _ in range(2):
            hardware.raise_fault(3, 0x80E18005)
            await until(lambda: faults)
            hardware.clear_fault(3, 0x80E18005)
            await until(lambda: not faults)
        hardware.raise_fault(3, 0x80E18005)
        await until(lambda: faults and faults[3, "80E18005"].isolate)
        await asyncio.to_thread(cluster.run, "node", "release", "n1")
        await until(lambda: not faults[3, "80E18005"].isolate)
