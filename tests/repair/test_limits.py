"""Budgets, isolation, blame, the breaker and pages, on a virtual clock."""

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.console.operator import actions
from tests.repair.world import (
    AI_CORE,
    BOOT_S,
    FREE,
    HARMLESS,
    PRE_SEPARATE,
    RESTART,
    RESTART_TOO,
    SEPARATE,
    World,
)

HOUR = 3600
EVERY_CHIP = tuple(range(8))


def fail(world, device=3, code=RESTART, times=1, node="n1"):
    for _ in range(times):
        world.nodes[node].raise_fault(device, code)
        world.settle(HOUR)


def report(world, node="n1", job=None, **fields):
    """A fault that the built-in policy would not give."""
    fault = catalog.npu.Fault(**{"device": 3, "code": "AA", "level": "RestartNPU", **fields})
    condition = f"fault/{fault.device}/{fault.code}"
    draft = catalog.npu.NPU_FAULT.draft(fault, node=node, job=job, condition=condition)
    return world.publish(draft, Role.OPERATOR)


def withdraw(world, event):
    recovery = catalog.npu.Recovery(device=event.payload["device"], code=event.payload["code"])
    world.operator([catalog.npu.NPU_RECOVERED.closing(event, recovery)])


def test_a_chip_that_never_heals_stops_at_its_budget_and_pages_once_across_restarts():
    world = World()
    world.n1.raise_fault(3, RESTART, lasting=True)
    for _ in range(10):
        world.settle(60)
        world.n1.restart()
        world.restart_controller()
    world.settle(100 * HOUR)
    [isolated], [page] = world.log("DEVICE_ISOLATED"), world.log("OPERATOR_NEEDED")
    assert (world.resets, len(world.log("RESET_FAILED"))) == (2, 2)
    assert (isolated.payload["device"], isolated.payload["rule"]) == (3, "budget")
    assert page.cause == isolated.id
    assert "ftbus node release n1" in page.payload["remedy"]


def test_a_page_has_the_die_the_code_the_job_and_what_was_tried():
    world = World()
    world.n1.jobs["llama"] = [3]
    world.n1.raise_fault(3, RESTART, lasting=True)
    world.n1.raise_fault(5, HARMLESS)
    world.settle(10 * HOUR)
    [page] = map(catalog.bus.OPERATOR_NEEDED.read, world.log("OPERATOR_NEEDED"))
    [fault] = page.faults
    assert (fault.device, fault.code, fault.die_id) == (3, "80C98001", world.n1.dies[3])
    assert (fault.meaning, page.jobs) == ("RestartNPU", ("llama",))
    assert [each.endswith("UTC did not mend it") for each in page.tried] == [True, True]


def test_the_third_fault_in_a_day_isolates_and_a_release_refills_the_budget():
    world = World()
    fail(world, times=3)
    assert (world.resets, len(world.open("DEVICE_ISOLATED"))) == (2, 1)
    world.release()
    world.settle(HOUR)
    assert (world.resets, len(world.log("DEVICE_ISOLATED"))) == (3, 1)
    assert not world.open("OPERATOR_NEEDED") + world.open("NODE_PARDONED")


def test_a_reset_stops_counting_after_the_window():
    world = World()
    fail(world, times=2)
    world.settle(22 * HOUR + BOOT_S)
    fail(world)
    assert (world.resets, world.log("DEVICE_ISOLATED")) == (3, [])


def test_a_neighbour_pays_nothing_and_is_still_reset_beside_an_isolated_chip():
    world = World()
    fail(world, times=3)
    fail(world, device=4, times=2)
    assert (world.resets, len(world.log("DEVICE_ISOLATED"))) == (4, 1)


def test_a_new_card_starts_clean_and_history_stays_with_the_old_one():
    world = World()
    fail(world, times=3)
    old = world.n1.dies[3]
    world.n1.swap(3)
    world.settle()
    assert world.log("NPU_RECOVERED")[-1].payload["reason"] == "replaced"
    assert not world.open("DEVICE_ISOLATED") + world.open("OPERATOR_NEEDED")
    fail(world)
    assert world.resets == 3
    world.n1.swap(5, die=old)
    fail(world, device=5)
    assert world.resets == 3
    assert world.open("DEVICE_ISOLATED")[0].payload["die_id"] == old


def test_a_repeating_code_isolates_instead_of_resetting_and_a_release_sticks():
    world = World(budget=9)
    fail(world, code=AI_CORE, times=3)
    assert (world.resets, world.open("DEVICE_ISOLATED")[0].payload["rule"]) == (2, "repeats")
    agent, world.n1.agent = world.n1.agent, None  # slow to hear of the release
    world.release()
    world.settle(90)
    world.n1.agent = agent
    world.settle(HOUR)
    assert (world.resets, len(world.log("DEVICE_ISOLATED"))) == (3, 1)


def test_manually_separate_as_a_level_isolates_beyond_its_fault():
    world = World()
    fault = report(world, level="ManuallySeparateNPU")
    world.settle()
    withdraw(world, fault)
    world.settle(100 * HOUR)
    assert [each.cause for each in world.open("DEVICE_ISOLATED")] == [fault.id]


def test_an_isolation_with_a_release_time_ends_by_itself():
    world = World()
    fault = report(world, level="NotHandleFault", isolate=True, isolate_for_s=HOUR)
    world.settle()
    withdraw(world, fault)
    world.settle(HOUR - 1)
    assert world.open("DEVICE_ISOLATED") and world.open("OPERATOR_NEEDED")
    world.settle(1)
    assert not world.open("DEVICE_ISOLATED") + world.open("OPERATOR_NEEDED")


def test_a_lone_chip_of_a_job_is_isolated_after_the_blame_window_though_its_fault_cleared():
    world = World()
    fault = report(world, job="job", isolate=True)
    world.settle(5)
    withdraw(world, fault)
    world.settle(24)
    assert world.obstacles("ISOLATION_DEFERRED") == ["blame"]
    world.restart_controller()
    world.settle(1)
    assert world.open("DEVICE_ISOLATED") and not world.log("RESET_REQUESTED")


def test_without_act_an_isolation_is_only_planned():
    world = World(act=False)
    report(world, isolate=True)
    world.settle(HOUR)
    assert world.obstacles("ISOLATION_PLANNED") == [None]
    assert world.obstacles("RESET_PLANNED") == ["repeats"]
    assert not world.log("DEVICE_ISOLATED") + world.log("OPERATOR_NEEDED")


@pytest.mark.parametrize("code", [RESTART, SEPARATE])
def test_keep_held_holds_a_healed_chip_with_no_gap_until_its_release(code):
    world = World(keep_held=True)
    fail(world, code=code)
    world.n1.clear_fault(3, code)
    world.settle(HOUR)
    [kept], [recovered] = world.open("DEVICE_ISOLATED"), world.log("NPU_RECOVERED")
    assert (kept.payload["rule"], world.resets) == ("kept", int(code == RESTART))
    assert kept.seq < recovered.seq
    assert len(world.log("OPERATOR_NEEDED")) == 1
    world.release()
    world.settle()
    assert not world.open("DEVICE_ISOLATED") + world.open("OPERATOR_NEEDED")


@pytest.mark.parametrize("spread_s", [0, 0.45])
def test_one_code_on_64_chips_of_a_job_three_times_isolates_none_and_trips_nothing(spread_s):
    world = World(8)
    world.jobs_leave = False
    for _ in range(3):
        world.start_job("buggy", dict.fromkeys(world.nodes, EVERY_CHIP))
        for device in EVERY_CHIP:
            for node in world.nodes.values():
                node.raise_fault(device, AI_CORE)
                if spread_s:
                    world.settle(spread_s)
        world.settle()
        world.restart_controller()
        world.end_job("buggy")
        world.settle(HOUR)
    assert any(each.payload["isolate"] for each in world.log("NPU_FAULT"))
    assert [each.job for each in world.log("JOB_BLAMED")] == ["buggy"] * 3
    assert not world.log("DEVICE_ISOLATED") + world.log("AUTOMATION_PAUSED")
    assert world.resets == 24
    assert {each.name for each in world.bus.open.values()} == {"NPU_INVENTORY", "RESET_RECORDED"}

    fail(world, code=AI_CORE, times=2)  # its own faults count from none
    assert (world.resets, world.log("DEVICE_ISOLATED")) == (26, [])
    fail(world, code=AI_CORE)
    assert len(world.log("DEVICE_ISOLATED")) == 1


@pytest.mark.parametrize("inferred", [None, True])
def test_a_job_is_not_blamed_by_a_name_that_was_only_inferred(inferred):
    world = World()
    for each in EVERY_CHIP:
        report(world, job="buggy", device=each, level="RestartBusiness", inferred=inferred)
    world.settle(1)
    assert len(world.log("JOB_BLAMED")) == (not inferred)


@pytest.mark.parametrize("level", ["RestartBusiness", "RestartNPU", "SeparateNPU"])
def test_a_blamed_jobs_faults_that_cleared_with_no_reset_isolate_no_chip_later(level):
    world = World()
    world.jobs_leave = False
    for _ in range(2):
        world.start_job("buggy", {"n1": EVERY_CHIP})
        faults = [report(world, job="buggy", device=each, level=level) for each in EVERY_CHIP]
        world.settle(1)
        for fault in faults:
            withdraw(world, fault)
        world.end_job("buggy")
        world.settle(HOUR)
    assert (world.resets, len(world.log("JOB_BLAMED"))) == (0, 2)
    world.restart_controller()
    for wait_s, isolations in ((0, 0), (24 * HOUR, 1)):
        world.settle(wait_s)
        third = report(world, level="RestartBusiness", repeats=3, isolate=True)
        world.settle(1)
        withdraw(world, third)
        assert len(world.log("DEVICE_ISOLATED")) == isolations


def test_the_page_for_a_chip_that_is_also_to_be_isolated_asks_for_its_release():
    world = World()
    report(world, job="job", level="SeparateNPU", isolate=True)
    world.settle(HOUR)
    [page] = world.log("OPERATOR_NEEDED")
    assert world.open("DEVICE_ISOLATED") and "ftbus node release n1" in page.payload["remedy"]


def test_a_reset_is_refunded_when_its_job_is_blamed_afterwards():
    world = World(3, budget=1)
    world.start_job("buggy", dict.fromkeys(world.nodes, (0,)))
    world.n1.raise_fault(0, RESTART)
    world.settle(BOOT_S + 1)
    assert world.open("RESET_RECORDED")[0].payload["charges"]
    world.start_job("buggy", {"n2": (0,), "n3": (0,)})
    world.nodes["n2"].raise_fault(0, RESTART)
    fail(world, device=0, node="n3")
    fail(world, device=0)
    assert (world.resets, world.log("DEVICE_ISOLATED")) == (4, [])


def test_a_blamed_jobs_chip_that_no_reset_mends_is_still_isolated():
    world = World()
    world.start_job("buggy", {"n1": EVERY_CHIP})
    for device in EVERY_CHIP:
        world.n1.raise_fault(device, RESTART, lasting=device == 6)
    while world.n1.agent.step():
        pass
    world.settle(HOUR)
    charges = world.open("RESET_RECORDED")[0].payload["charges"]
    assert [each["fault"]["device"] for each in charges if not each["spared"]] == [6, 6]
    assert world.log("JOB_BLAMED") and world.resets == 2
    assert [each.payload["device"] for each in world.open("DEVICE_ISOLATED")] == [6]


@pytest.mark.parametrize(
    ("fields", "apart_s"),
    [
        (lambda at: {"job": f"job{at}"}, 0),
        (lambda at: {"job": "job", "code": f"A{at}"}, 0),
        (lambda at: {"job": "job"}, 16),
        (lambda at: {"job": "job", "track": "network"}, 0),
        (lambda at: {"job": "job", "code": "40F84E00"}, 0),
    ],
    ids=["three jobs", "three codes", "too slow", "links", "dropped cards"],
)
def test_no_job_is_blamed_for(fields, apart_s):
    world = World(act=False)
    for device in range(3):
        report(world, device=device, **fields(device))
        world.settle(apart_s)
    assert not world.log("JOB_BLAMED")


def storm(world, count, apart_s=0, code=SEPARATE, first=1):
    for number in range(first, first + count):
        world.nodes[f"n{number}"].raise_fault(0, code)
        world.settle(apart_s)


@pytest.mark.parametrize(
    ("size", "apart_s", "trips_at"), [(4, 0, 3), (80, 10, 4), (80, 101, 8), (4, HOUR, 3)]
)
def test_the_breaker_trips_at_5_percent_in_5_minutes_or_10_percent_held(size, apart_s, trips_at):
    world = World(size, chips=1, group_size=1)
    storm(world, trips_at - 1, apart_s)
    assert not world.log("AUTOMATION_PAUSED")
    storm(world, 1, first=trips_at)
    [pause] = world.open("AUTOMATION_PAUSED")
    assert len(pause.payload["nodes"]) == trips_at
    assert [each.cause for each in world.open("OPERATOR_NEEDED", node=None)] == [pause.id]


def test_the_breaker_counts_a_node_once_and_remembers_those_already_reset():
    world = World(4, cool_down_s=0)
    for code in (RESTART, RESTART_TOO):
        storm(world, 2, BOOT_S, code)
    assert (world.resets, world.log("AUTOMATION_PAUSED")) == (4, [])
    world.restart_controller()
    storm(world, 1, BOOT_S, RESTART, first=3)
    assert (world.resets, world.obstacles()) == (4, ["breaker"])


def test_closing_the_breaker_after_1000_faults_and_recoveries_drains_once():
    world = World(4, chips=2, group_size=2)
    storm(world, 3)
    for _ in range(1000):
        world.n1.raise_fault(1, RESTART)
        world.n1.clear_fault(1, RESTART)
        world.settle(6)
    report(world, node="n2", device=1, isolate=True)
    world.settle()
    withdraw(world, world.open("NPU_FAULT", condition="fault/1/AA")[0])
    world.nodes["n4"].raise_fault(1, RESTART)
    world.restart_controller()
    world.settle(72 * HOUR)
    assert len(world.log("NPU_RECOVERED")) > 1000 and not world.log("RESET_REQUESTED")
    world.resume()
    world.settle(HOUR)
    assert [each.node for each in world.log("RESET_REQUESTED")] == ["n4"]
    assert len(world.log("AUTOMATION_PAUSED")) == 1  # three nodes are still held
    assert not world.log("DEVICE_ISOLATED") + world.open("OPERATOR_NEEDED", node=None)


def test_a_rearmed_breaker_trips_on_new_faults():
    world = World(6)
    storm(world, 3, 1)
    world.resume()
    world.settle(1)
    storm(world, 3, first=4)
    assert world.open("AUTOMATION_PAUSED")[0].payload["nodes"] == ["n4", "n5", "n6"]


def test_without_act_the_breaker_only_reports_and_its_report_lapses():
    world = World(40, chips=1, group_size=1, act=False)
    storm(world, 3, code=RESTART)
    assert world.open("PAUSE_PLANNED") and not world.log("AUTOMATION_PAUSED")
    assert world.obstacles("RESET_PLANNED") == ["breaker"] * 3
    world.settle(301)
    assert (world.open("PAUSE_PLANNED"), world.obstacles("RESET_PLANNED")) == ([], [None] * 3)


def test_a_node_in_maintenance_counts_for_nothing():
    world = World(3)
    world.hold(maintenance=True)
    storm(world, 3)
    report(world, isolate=True)
    world.settle(HOUR)
    assert not world.log("AUTOMATION_PAUSED") + world.log("DEVICE_ISOLATED")
    assert not world.log("OPERATOR_NEEDED", node="n1")


def test_separated_chips_page_once_and_the_page_closes_when_the_last_is_mended():
    world = World()
    for device in (2, 3):
        world.n1.raise_fault(device, SEPARATE)
    while world.n1.agent.step():
        pass
    world.settle(HOUR)
    world.n1.clear_fault(2, SEPARATE)
    world.restart_controller()
    world.settle(HOUR)
    assert [each.payload["devices"] for each in world.open("OPERATOR_NEEDED")] == [[2, 3]]
    world.n1.clear_fault(3, SEPARATE)
    world.settle()
    assert (len(world.log("OPERATOR_NEEDED")), len(world.log("INCIDENT_CLOSED"))) == (1, 1)


@pytest.mark.parametrize(
    ("begin", "end"),
    [
        (lambda n: n.raise_fault(3, PRE_SEPARATE), lambda n: n.clear_fault(3, PRE_SEPARATE)),
        (lambda n: (n.unreadable.add(3), n.poll()), lambda n: (n.unreadable.clear(), n.poll())),
        (lambda n: n.crash(noticed=True), lambda n: n.restart()),
    ],
    ids=["PreSeparateNPU", "failed probe", "silent agent"],
)
def test_what_may_pass_by_itself_pages_only_when_it_lasts(begin, end):
    world = World()
    begin(world.n1)
    world.settle(599)
    assert not world.log("OPERATOR_NEEDED")
    world.settle(HOUR)
    end(world.n1)
    world.settle()
    assert (len(world.log("OPERATOR_NEEDED")), len(world.log("INCIDENT_CLOSED"))) == (1, 1)


def test_a_lost_node_is_not_isolated_and_forgetting_it_leaves_nothing_open():
    world = World()
    world.start_job("job", {"n1": (0,)})
    world.n1.raise_fault(2, FREE)
    world.settle()
    world.n1.crash(noticed=True)
    report(world, isolate=True)
    world.settle(HOUR)
    assert world.obstacles("ISOLATION_DEFERRED") == ["unknown"]
    for draft in actions.forgetting(list(world.bus.open.values()), "scrapped"):
        world.operator([draft])
        world.settle()
    assert (world.bus.open, world.log("RESET_REQUESTED"), world.log("DEVICE_ISOLATED")) == (
        {},
        [],
        [],
    )
