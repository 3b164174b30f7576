"""A whole agent and a broker: what reaches the bus when chips and their driver misbehave."""

import contextlib
import json
import shutil
import signal
from importlib.metadata import version

import pytest

from ftbus.events.catalog import Note
from ftbus.events.catalog.npu import NPU_INJECT, NPU_INVENTORY, Injection
from ftbus.events.catalog.resets import NODE_PARDONED
from ftbus.events.catalog.scheduling import NODE_HELD, NODE_RELEASED, OPERATOR_HOLD, Hold
from ftbus.health import read_problem
from ftbus_agents.node.bindings import ChipBinding
from ftbus_agents.node.sources.chips import finding_of
from ftbus_agents.npu.driver.config import RealChips
from tests.support.cluster import first, history
from tests.support.fake_dcmi import OCCUR, RECOVER, FakeDcmi
from tests.support.waiting import take, until

RESTART_NPU, SEPARATE, HARMLESS = 0x80E18005, 0x80E18402, 0x80E18401
HEALTH = "dcmi_get_device_health"


@pytest.fixture
def broker(cluster):
    return cluster.broker()


@pytest.fixture
async def bus(cluster, broker):
    async with cluster.connect() as bus:
        yield bus


@pytest.fixture
async def conditions(bus):
    async with bus.watch() as watch:
        yield watch


@pytest.fixture
def dcmi(cluster):
    with FakeDcmi(cluster.folder / "dcmi") as dcmi:
        yield dcmi


@contextlib.asynccontextmanager
async def agent_on(cluster, dcmi, **settings):
    async with cluster.agent_here("n1", chips=RealChips(dcmi.library), **settings) as node:
        yield node


def named(conditions, name):
    return [event for event in conditions.open.values() if event.name == name]


def faults(conditions):
    return {
        (each.payload["device"], int(each.payload["code"], 16))
        for each in named(conditions, "NPU_FAULT")
    }


def inventory(conditions):
    return next((event.payload for event in named(conditions, "NPU_INVENTORY")), {})


async def test_an_injected_fault_is_graded_published_and_recovered(cluster, bus):
    agent = cluster.agent("n1")
    await cluster.ready("n1")
    fault = json.loads(cluster.run("inject", "n1", "3", "0x80e18005", "--json").stdout)
    assert (fault["name"], fault["node"], fault["severity"], fault["job"]) == (
        "NPU_FAULT",
        "n1",
        "fatal",
        None,
    )
    assert (
        fault["payload"].items() >= {"device": 3, "code": "80E18005", "level": "RestartNPU"}.items()
    )
    assert cluster.run("inject", "n1", "3", "80E18005", "--clear").returncode == 0
    recovery = await first(bus, "name=NPU_RECOVERED")
    assert (recovery.condition, recovery.closes, recovery.cause) == (
        fault["condition"],
        True,
        fault["id"],
    )
    assert "has no device 9" in cluster.run("inject", "n1", "9", "80E18005").stderr
    assert agent.stop() == 0


@pytest.mark.cc
async def test_real_chips_take_no_injection(cluster, bus, dcmi):
    cluster.agent("n1", "--dcmi", dcmi.library, model=None)
    await cluster.ready("n1")
    refused = cluster.run("inject", "n1", "3", "80E18005")
    assert (refused.returncode, "real chips" in refused.stderr) == (2, True)
    assert await history(bus, "name=NPU_INJECT") == []


async def test_each_attempt_on_a_faulty_chip_gets_its_own_condition(cluster, bus, conditions):
    def hit():
        return {(each.job, each.attempt, each.ranks) for each in named(conditions, "NPU_FAULT")}

    async with cluster.agent_here("n1") as node:
        cluster.hardware("n1").raise_fault(2, SEPARATE)
        await until(lambda: hit() == {(None, None, ())})
        node.bindings.set(
            "a",
            [ChipBinding(2, "a/b", "1", 5), ChipBinding(2, "a/b", "1", 6), ChipBinding(3, "other")],
        )
        node.bindings.set("b", [ChipBinding(2, "a", "b/1", 0)])
        await until(lambda: hit() == {("a/b", "1", (5, 6)), ("a", "b/1", (0,))})
        node.bindings.set("a", [])
        node.bindings.set("b", [ChipBinding(2, "a", "2", 0)])
        await until(lambda: hit() == {("a", "2", (0,))})
        node.bindings.set("b", [])
        assert await history(bus, "name=NPU_RECOVERED") == []
        cluster.hardware("n1").clear_fault(2, SEPARATE)
        await until(lambda: not hit())
    assert [event.job for event in await history(bus, "name=NPU_RECOVERED")] == ["a"]


async def test_news_of_a_fault_never_names_a_job_that_has_left_the_chip(cluster, bus, conditions):
    async with cluster.agent_here("n1") as node:
        node.bindings.set("a", [ChipBinding(2, "job")])
        cluster.hardware("n1").raise_fault(2, HARMLESS)
        await until(lambda: faults(conditions))
        node.bindings.set("a", [])
        news = node.chips.health.faults[2, "80E18401"].model_copy(update={"count": 7})
        node.reporter.report(finding_of(news))
        await until(lambda: [each.job for each in named(conditions, "NPU_FAULT")] == [None])
    assert len(await history(bus, "name=NPU_FAULT,job=job")) == 1


async def test_a_fault_that_is_said_again_does_not_name_a_job_that_has_left(
    cluster, bus, conditions
):
    async with cluster.agent_here("n1") as node:
        node.bindings.set("a", [ChipBinding(2, "job")])
        cluster.hardware("n1").raise_fault(2, SEPARATE)
        [fault] = await until(lambda: named(conditions, "NPU_FAULT"))
        node.bindings.set("a", [])
        await bus.publish(fault.space, "BY_HAND", node="n1", condition=fault.condition, closes=True)
        await until(lambda: [each.job for each in named(conditions, "NPU_FAULT")] == [None])
    assert len(await history(bus, "name=NPU_FAULT,job=job")) == 1


async def test_a_rank_table_is_followed_and_names_the_ranks(cluster, bus, caplog, monkeypatch):
    monkeypatch.setattr("ftbus_agents.node.ranks.tables._POLL_S", 0.02)
    table = cluster.folder / "hccl.json"
    table.write_text('{"status": "initializing"}')
    devices = [{"device_id": "4", "rank_id": "0"}, {"device_id": "5", "rank_id": "1"}]
    elsewhere = {"server_id": "n2", "device": [{"device_id": "5", "rank_id": "2"}]}
    completed = {
        "version": "1.0",
        "status": "completed",
        "server_list": [elsewhere, {"server_id": "n1", "device": devices}],
    }
    async with cluster.agent_here("n1", rank_tables={"llama": table}) as node:
        table.write_text(json.dumps(completed))
        await until(lambda: node.bindings.on(5))
        cluster.hardware("n1").raise_fault(5, RESTART_NPU)
        fault = await first(bus, "name=NPU_FAULT")
        assert (fault.job, fault.attempt, fault.ranks) == ("llama", None, (1,))
        (loop := cluster.folder / "loop").symlink_to(table)
        loop.replace(table)
        await until(lambda: "keeping the old rank table" in caplog.text)
        assert node.bindings.on(5)
        table.unlink()
        await until(lambda: not node.bindings.on(5))


@pytest.mark.cc
async def test_a_fault_on_a_chip_hits_the_jobs_on_its_vnpus(cluster, bus, dcmi, conditions):
    dcmi.set_vnpus(3, "vir05_1c_16g", "vir05_1c_16g")
    async with agent_on(cluster, dcmi) as node:
        node.bindings.set("a", [ChipBinding(100, "a", rank=0), ChipBinding(101, "b", rank=4)])
        dcmi.raise_fault(3, RESTART_NPU)
        await until(
            lambda: (
                {(e.job, e.ranks) for e in named(conditions, "NPU_FAULT")}
                == {("a", (0,)), ("b", (4,))}
            )
        )
        assert [fault.ranks for fault in node.reporter.hitting("b")] == [(4,)]


@pytest.mark.cc
async def test_a_lost_or_reordered_callback_is_mended_by_the_next_poll(cluster, dcmi, conditions):
    async with agent_on(cluster, dcmi):
        dcmi.raise_fault(1, SEPARATE, callback=False)
        await until(lambda: faults(conditions) == {(1, SEPARATE)})
        dcmi.clear_fault(1, SEPARATE, callback=False)
        await until(lambda: not faults(conditions))
        await conditions.changes()
        await until(
            lambda: dcmi.call_back(2, SEPARATE, RECOVER) and dcmi.call_back(2, SEPARATE, OCCUR)
        )
        while (await take(conditions))[0].event.name != "NPU_FAULT":
            pass
        await until(lambda: not faults(conditions))


async def test_one_recovery_never_clears_another_fault(cluster, conditions):
    async with cluster.agent_here("n1"):
        hardware = cluster.hardware("n1")
        for device, code in ((0, RESTART_NPU), (0, SEPARATE), (1, SEPARATE)):
            hardware.raise_fault(device, code)
        await until(lambda: len(faults(conditions)) == 3)
        hardware.clear_fault(0, RESTART_NPU)
        hardware.clear_fault(1, SEPARATE)
        await until(lambda: faults(conditions) == {(0, SEPARATE)})


@pytest.mark.cc
async def test_a_flood_of_callbacks_is_one_fault_for_each_code(cluster, bus, dcmi, conditions):
    codes = range(0x8F180200, 0x8F180200 + 29)
    async with agent_on(cluster, dcmi), cluster.agent_here("n2"):
        for code in codes:
            dcmi.raise_fault(0, code, callback=False)
        await until(lambda: dcmi.call_back(0, codes[0], count=800_000, distinct=29))
        cluster.hardware("n2").raise_fault(7, RESTART_NPU)

        def counted():
            return sum(each.payload["count"] for each in named(conditions, "NPU_FAULT"))

        await until(lambda: counted() >= 800_000, timeout=150)
        assert faults(conditions) == {(7, RESTART_NPU), *((0, code) for code in codes)}
    assert all(
        each.payload["first"] < each.payload["last"]
        for each in named(conditions, "NPU_FAULT")
        if each.node == "n1"
    )
    assert len(await history(bus)) < 2000


@pytest.mark.cc
@pytest.mark.parametrize("mishap", ["hang", "crash"])
async def test_a_broken_driver_call_names_its_chip_and_blinds_no_other(
    cluster, dcmi, conditions, mishap
):
    def unreadable():
        return [each.payload.get("device") for each in named(conditions, "NPU_PROBE_FAILED")]

    async with agent_on(cluster, dcmi, probe_timeout_s=2):
        await until(lambda: inventory(conditions))
        getattr(dcmi, mishap)(HEALTH, device=2)
        await until(lambda: unreadable() == [2])
        dcmi.raise_fault(6, SEPARATE, callback=False)
        await until(lambda: faults(conditions) == {(6, SEPARATE)})
        assert inventory(conditions)["state"] == "ready"
        await until(lambda: len(dcmi.loaded_by()) <= 1)
        dcmi.mend()
        await until(lambda: not unreadable())


async def test_a_swapped_card_closes_its_faults_as_replaced(cluster, bus, conditions):
    async with cluster.agent_here("n1"):
        await until(lambda: inventory(conditions))
        cluster.hardware("n1").raise_fault(2, SEPARATE)
        fault = await first(bus, "name=NPU_FAULT")
        cluster.hardware("n1").swap(2)
        assert (await first(bus, "name=NPU_RECOVERED")).payload["reason"] == "replaced"
        await until(lambda: inventory(conditions)["chips"][2]["die_id"] != fault.payload["die_id"])


@pytest.mark.cc
async def test_chips_that_appear_late_become_usable_with_no_restart(
    cluster, bus, dcmi, conditions, monkeypatch
):
    monkeypatch.setattr("ftbus_agents.node.sources.chips._FIRST_READING_S", 0.1)
    for device in range(8):
        dcmi.chips[device].listed = False
    async with agent_on(cluster, dcmi):
        await until(lambda: inventory(conditions).get("state") == "verifying")
        assert named(conditions, "NPU_PROBE_FAILED")
        for device in range(8):
            dcmi.chips[device].listed = True
        await until(
            lambda: (
                inventory(conditions)["state"] == "ready"
                and len(inventory(conditions)["chips"]) == 8
            )
        )
        await until(lambda: not named(conditions, "NPU_PROBE_FAILED"))
    assert await history(bus, "name=NPU_FAULT") == []


@pytest.mark.cc
async def test_after_a_restart_a_missing_chip_has_dropped_but_one_with_no_id_is_only_unknown(
    cluster, bus, dcmi, conditions
):
    async with agent_on(cluster, dcmi):
        await until(lambda: inventory(conditions))
    dcmi.chips[5].listed = False
    dcmi.fail("dcmi_get_device_phyid_from_logicid", -8006, device=2)
    async with agent_on(cluster, dcmi):
        await until(lambda: "probe/2" in [key.condition for key in conditions.open])
        dcmi.mend()
        await until(lambda: not named(conditions, "NPU_PROBE_FAILED"))
        assert faults(conditions) == {(5, 0x40F84E00)}
    assert len(await history(bus, "name=NPU_FAULT")) == 1


@pytest.mark.cc
async def test_a_chip_that_only_the_bus_remembers_has_dropped_until_an_operator_accepts_it(
    cluster, bus, dcmi, conditions
):
    def diskless_agent():
        shutil.rmtree(cluster.folder / "n1", ignore_errors=True)
        return agent_on(cluster, dcmi)

    async def release():
        await bus.send(NODE_PARDONED.draft(Note(), node="n1", condition="pardon"))

    async with diskless_agent():
        await until(lambda: inventory(conditions))
    await release()  # long before the loss, so it accepts nothing
    dcmi.chips[5].listed = False
    for _ in range(2):
        async with diskless_agent() as node:
            await until(lambda: node.conditions.of(NPU_INVENTORY) and node.spool.own_events_stored)
            await until(lambda: faults(conditions) == {(5, 0x40F84E00)})
    said = await history(bus, "name=NPU_INVENTORY")
    assert {len(each.payload["chips"]) for each in said} == {8}
    assert said[-1].payload["chips"][5]["cannot_reset"] == "the driver no longer lists the chip"
    assert await history(bus, "name=NPU_RECOVERED") == []

    async with diskless_agent() as node:
        await until(lambda: node.chips.health.faults)
        await release()
        await until(lambda: len(inventory(conditions)["chips"]) == 7 and not faults(conditions))
    async with diskless_agent() as node:
        await until(lambda: node.conditions.of(NPU_INVENTORY))
        assert (len(node.chips.health.chips), node.chips.health.faults) == (7, {})


@pytest.mark.cc
@pytest.mark.parametrize("diskless", [True, False])
async def test_the_bus_hears_that_a_missing_chip_cannot_be_reset_before_it_hears_its_fault(
    cluster, bus, dcmi, conditions, diskless
):
    async with agent_on(cluster, dcmi):
        await until(lambda: inventory(conditions))
    if diskless:
        shutil.rmtree(cluster.folder / "n1")
    dcmi.chips[5].listed = False
    async with agent_on(cluster, dcmi):
        await until(lambda: faults(conditions) and inventory(conditions)["state"] == "ready")
    said = await history(bus, "name=NPU_INVENTORY|NPU_FAULT")
    before_fault = said[[each.name for each in said].index("NPU_FAULT") - 1]
    assert before_fault.payload["chips"][5].get("cannot_reset")


@pytest.mark.cc
async def test_what_the_bus_remembers_outlasts_a_boot_with_no_broker_and_no_driver(
    cluster, broker, bus, dcmi, conditions, monkeypatch
):
    monkeypatch.setattr("ftbus_agents.node.sources.chips._FIRST_READING_S", 0)
    async with agent_on(cluster, dcmi):
        await until(lambda: inventory(conditions).get("state") == "ready")
    shutil.rmtree(cluster.folder / "n1")
    broker.stop()
    dcmi.chips[5].listed = False
    dcmi.fail("dcmi_init", -8005)
    async with agent_on(cluster, dcmi) as node:
        await until(lambda: node.chips.health.probe_failures)
        broker.start()
        await until(lambda: inventory(conditions)["state"] == "verifying")
        assert (len(inventory(conditions)["chips"]), faults(conditions)) == (8, set())
        dcmi.mend()
        await until(lambda: faults(conditions) == {(5, 0x40F84E00)})


async def test_a_machine_of_another_kind_under_the_same_name_misses_no_chips(
    cluster, bus, conditions
):
    for model, count in (("910A3", 16), ("950", 8)):
        shutil.rmtree(cluster.folder / "n1", ignore_errors=True)
        async with cluster.agent_here("n1", model):
            await until(lambda count=count: len(inventory(conditions).get("chips", ())) == count)
    assert await history(bus, "name=NPU_FAULT") == []


async def test_a_dead_ub_port_of_a_950_is_fatal_although_its_own_code_is_harmless(
    cluster, conditions
):
    async with cluster.agent_here("n1", "950"):
        cluster.hardware("n1").raise_fault(3, 0x81B18603)
        await until(lambda: faults(conditions) == {(3, 0x81B18603), (3, 0x20001002)})
        levels = {each.payload["level"] for each in named(conditions, "NPU_FAULT")}
        assert levels == {"NotHandleFault", "SeparateNPU"}
        assert not any(read_problem(each).job_can_cause for each in named(conditions, "NPU_FAULT"))
        cluster.hardware("n1").clear_fault(3, 0x81B18603)
        await until(lambda: not faults(conditions))


async def test_simulated_chips_take_injections_after_a_restart_in_maintenance(cluster, bus):
    hold = Hold(reason="a new driver", maintenance=True)
    held = await bus.send(NODE_HELD.draft(hold, node="n1", condition=OPERATOR_HOLD))
    async with cluster.agent_here("n1") as node:
        await until(lambda: node.chips.health.in_maintenance)
    async with cluster.agent_here("n1") as node:
        await bus.send(NODE_RELEASED.closing(held, Note()))
        await until(lambda: node.chips.health.all_read)
        await bus.send(NPU_INJECT.draft(Injection(device=3, code="80E18402"), node="n1"))
        await first(bus, "name=NPU_FAULT")


@pytest.mark.cc
@pytest.mark.parametrize("wiped", [False, True], ids=["restarted", "wiped"])
async def test_a_restart_with_a_slow_first_probe_never_shows_a_sick_chip_healthy(
    cluster, bus, dcmi, conditions, wiped
):
    agent = cluster.agent("n1", "--dcmi", dcmi.library, "--probe-timeout", "5m", model=None)
    await cluster.ready("n1")
    dcmi.raise_fault(0, SEPARATE)
    dcmi.raise_fault(1, SEPARATE)
    await until(lambda: len(faults(conditions)) == 2)
    agent.kill()
    if wiped:
        shutil.rmtree(cluster.folder / "n1")
    dcmi.clear_fault(1, SEPARATE, callback=False)
    dcmi.hang("dcmi_get_device_errorcode_v2")
    agent.start()
    await until(lambda: inventory(conditions)["state"] == "verifying")
    assert len(faults(conditions)) == 2
    dcmi.mend()
    await until(lambda: faults(conditions) == {(0, SEPARATE)})
    assert [event.payload["device"] for event in await history(bus, "name=NPU_RECOVERED")] == [1]


@pytest.mark.cc
async def test_callbacks_that_end_in_silence_are_reported_and_reopened(cluster, bus, dcmi):
    async with agent_on(cluster, dcmi):
        await first(bus, "name=NPU_INVENTORY")
        dcmi.end_callbacks()
        dcmi.raise_fault(0, SEPARATE, callback=False)
        failure = await first(bus, "name=NPU_PROBE_FAILED")
        assert (await first(bus, "name=NPU_PROBE_RESTORED")).key == failure.key
        assert dcmi.call_back(0, HARMLESS, RECOVER)
    assert len(await history(bus, "name=NPU_FAULT")) == 1


async def test_a_switch_code_is_graded_as_a_fault_of_every_chip(cluster, bus, conditions):
    alarm = {"space": "ftb.switch.ascend", "node": "n1", "condition": "port-3"}
    async with cluster.agent_here("n1"):
        await bus.publish(
            name="SWITCH_FAULT", payload={"code": "[0x00f103b0,155907,na,na]"}, **alarm
        )
        await until(lambda: len(named(conditions, "NPU_FAULT")) == 8)
        assert {each.payload["level"] for each in named(conditions, "NPU_FAULT")} == {"SeparateNPU"}
        await bus.publish(name="SWITCH_MENDED", closes=True, **alarm)
        await until(lambda: not named(conditions, "NPU_FAULT"))


async def test_sighup_regrades_open_faults_and_a_bad_policy_changes_nothing(
    cluster, bus, conditions
):
    def levels():
        return [each.payload["level"] for each in named(conditions, "NPU_FAULT")]

    (folder := cluster.folder / "policy").mkdir()
    (folder / "faultCode.json").write_text('{"NotHandleFaultCodes": ["80E18005"]}')
    agent = cluster.agent("n1", "--policy", folder)
    await cluster.ready("n1")
    cluster.hardware("n1").raise_fault(0, RESTART_NPU)
    await until(lambda: levels() == ["NotHandleFault"])
    (folder / "faultCode.json").write_text('{"SeparateNPUCodes": ["80E18005"]}')
    agent.send_signal(signal.SIGHUP)
    await until(lambda: levels() == ["SeparateNPU"])
    (folder / "faultCode.json").write_text('{"NotHandleFaultCodes": [')
    agent.send_signal(signal.SIGHUP)
    agent.wait_for(r"keeping the old policy: .*faultCode.json, line 1")
    cluster.hardware("n1").raise_fault(1, RESTART_NPU)
    await until(lambda: levels() == ["SeparateNPU", "SeparateNPU"])
    assert "drops 801 of the 802" in agent.output
    assert "n1" in (status := cluster.run("status").stdout) and "keeps its old policy" in status

    (folder / "faultCode.json").write_text('{"SubHealthFaultCodes": ["80E18005"]}')
    agent.send_signal(signal.SIGHUP)
    await until(lambda: not any(each.name == "RELOAD_REFUSED" for each in conditions.open.values()))
    checked = json.loads(cluster.run("policy", "check", folder, "--json").stdout)
    [listed] = json.loads(cluster.run("node", "list", "--json").stdout)
    assert (listed["policy"], listed["version"]) == (checked["hash"], version("ftbus"))


async def test_repeat_counters_survive_a_restart(cluster, conditions):
    for repeats in (1, 2, 3):
        async with cluster.agent_here("n1"):
            cluster.hardware("n1").raise_fault(0, RESTART_NPU)
            [fault] = await until(lambda: named(conditions, "NPU_FAULT"))
            assert (fault.payload["repeats"], fault.payload["isolate"]) == (repeats, repeats == 3)
            cluster.hardware("n1").clear_fault(0, RESTART_NPU)
            await until(lambda: not faults(conditions))


async def test_an_agent_says_its_conditions_again_to_a_wiped_bus(cluster, broker, bus, conditions):
    async with cluster.agent_here("n1"):
        cluster.hardware("n1").raise_fault(0, SEPARATE)
        [before] = await until(lambda: named(conditions, "NPU_FAULT"))
        broker.kill()
        shutil.rmtree(cluster.folder / "broker")
        broker.start()
        [again] = await until(
            lambda: [e for e in named(conditions, "NPU_FAULT") if e.id != before.id]
        )
        assert (again.payload, again.time) == (before.payload, before.time)
        await until(lambda: inventory(conditions))


async def test_an_isolation_that_is_lost_with_the_store_pardons_nothing(
    cluster, broker, bus, conditions
):
    async with cluster.agent_here("n1") as node:
        cluster.hardware("n1").raise_fault(0, RESTART_NPU)
        await until(lambda: faults(conditions))
        cluster.hardware("n1").clear_fault(0, RESTART_NPU)
        isolation = await bus.publish(
            "ftb.reset.ftbus", "DEVICE_ISOLATED", node="n1", condition="isolated/0"
        )
        await until(lambda: isolation.key in node.bus.watch.open and not faults(conditions))
        broker.kill()
        shutil.rmtree(cluster.folder / "broker")
        broker.start()
        await until(lambda: isolation.key not in node.bus.watch.open)
        cluster.hardware("n1").raise_fault(0, RESTART_NPU)
        [fault] = await until(lambda: named(conditions, "NPU_FAULT"))
        assert fault.payload["repeats"] == 2


async def test_a_second_agent_for_a_node_stops_the_first(cluster, broker):
    older = cluster.agent("n1")
    await cluster.ready("n1")
    cluster.agent("n1", "--data", cluster.folder / "other", "--socket", cluster.socket("other"))
    older.wait_for("another agent has connected as n1")
    assert older.popen.wait(60) == 1
