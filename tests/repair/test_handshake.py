"""One group's way through a reset, on a virtual clock."""

import itertools
from datetime import UTC, datetime

import pytest

from ftbus import catalog
from ftbus_agents.fleet.selector import parse_selector
from tests.repair.world import (
    BOOT_S,
    BUSINESS,
    FREE,
    HARMLESS,
    PRE_SEPARATE,
    REQUEST,
    RESTART,
    RESTART_TOO,
    SEPARATE,
    World,
)

HOUR = 3600


def test_a_group_is_evacuated_reset_and_returned_and_each_event_names_its_cause():
    world = World()
    world.start_job("neighbour", {"n1": (0, 1)})
    world.n1.raise_fault(3, RESTART)
    world.settle(BOOT_S)

    names = ("NPU_FAULT", "RESET_REQUESTED", "GROUP_DRAINED", "RESET_ORDERED", "RESET_DONE")
    chain = [event for name in names for event in world.log(name)]
    assert [event.cause for event in chain[1:]] == [event.id for event in chain[:-1]]
    [closing] = world.log("RESET_CLOSED", condition=chain[1].condition)
    assert closing.cause == chain[-1].id
    assert (world.resets, world.evacuated) == (1, ["neighbour"])
    world.assert_no_reset_is_open()
    world.settle(25 * HOUR)
    assert [event.name for event in world.bus.open.values()] == ["NPU_INVENTORY"]


def test_a_restart_at_any_step_resets_once_for_two_faults_and_spares_the_next_job():
    for crash_at in itertools.count():
        world = World()
        world.n1.raise_fault(3, RESTART)
        world.n1.raise_fault(5, RESTART_TOO)
        steps = 0
        for steps, _ in enumerate(world.steps(BOOT_S)):
            if steps == crash_at:
                world.restart_controller()
        world.start_job("next", {"n1": tuple(range(8))})
        world.restart_controller()
        world.settle(25 * HOUR)
        assert (world.resets, world.evacuated, len(world.log("RESET_DONE"))) == (1, [], 1)
        world.assert_no_reset_is_open()
        if crash_at > steps:
            break
    assert crash_at > 15


@pytest.mark.parametrize("code", [RESTART, RESTART_TOO])
def test_a_fault_between_a_reset_and_its_record_gets_a_second_reset(code):
    world = World()
    world.n1.raise_fault(3, RESTART)
    for _ in world.steps(BOOT_S):
        if any(draft.name == "RESET_DONE" for draft in world.n1.spool):
            break
    assert not world.log("RESET_RECORDED")
    world.n1.raise_fault(3, code)
    world.settle(1)
    assert world.obstacles() == ["cool-down"]
    world.settle(world.settings.cool_down_s + BOOT_S)
    assert (world.resets, world.open("NPU_FAULT")) == (2, [])


def test_without_act_only_a_plan_is_published_and_it_ends_with_its_fault():
    world = World(act=False)
    world.start_job("job", {"n1": (0,)})
    world.n1.raise_fault(3, RESTART)
    world.n1.raise_fault(4, SEPARATE)
    world.settle(HOUR)
    [plan] = [each for each in world.bus.events if each.role == "controller" and not each.job]
    assert (plan.name, plan.cause) == ("RESET_PLANNED", world.log("NPU_FAULT")[0].id)
    assert world.obstacles("RESET_PLANNED") == [None]
    assert (world.resets, world.evacuated) == (0, [])
    world.hold()
    world.settle()
    assert world.obstacles("RESET_PLANNED") == ["held"]
    world.n1.clear_fault(3, RESTART)
    world.settle()
    assert not world.open("RESET_PLANNED")


def test_switching_act_on_carries_out_the_plan():
    world = World(act=False)
    world.n1.raise_fault(3, RESTART)
    world.settle()
    world.restart_controller(act=True)
    world.settle(BOOT_S)
    assert (world.resets, world.open("RESET_PLANNED")) == (1, [])


def test_an_observer_ends_the_request_that_an_acting_controller_left():
    world = World()
    world.scheduler = None
    world.n1.raise_fault(3, RESTART)
    world.settle()
    assert world.open("RESET_REQUESTED")
    world.restart_controller(act=False)
    world.settle()
    world.assert_no_reset_is_open()
    assert world.open("RESET_PLANNED")


@pytest.mark.parametrize("only", ["n2", "name=n2"])
def test_nodes_outside_only_are_planned_and_left_alone(only):
    world = World(2, only=parse_selector(only))
    for node in world.nodes.values():
        node.raise_fault(0, RESTART)
    world.settle(BOOT_S)
    assert [each.node for each in world.log("RESET_DONE")] == ["n2"]
    assert [each.node for each in world.open("RESET_PLANNED")] == ["n1"]


@pytest.mark.parametrize("code", [HARMLESS, PRE_SEPARATE, SEPARATE])
def test_other_levels_are_never_reset(code):
    world = World()
    world.n1.raise_fault(3, code)
    world.settle(HOUR)
    assert not world.log("RESET_REQUESTED")


def test_a_chip_that_stays_separated_is_not_worth_an_evacuation():
    world = World()
    world.n1.raise_fault(3, SEPARATE)
    world.n1.raise_fault(3, RESTART)
    world.settle(HOUR)
    assert not world.log("RESET_REQUESTED")


def test_restart_request_is_reset_only_if_still_open_after_30_s():
    world = World()
    world.n1.raise_fault(2, REQUEST)
    world.settle(29)
    world.n1.clear_fault(2, REQUEST)
    world.n1.raise_fault(3, REQUEST)
    world.settle(29)
    assert (world.obstacles(), world.resets) == (["healing"], 0)
    world.restart_controller()
    world.settle(1)
    assert world.resets == 1


def test_a_flood_and_a_skewed_node_clock_do_not_move_the_wait():
    world = World()
    first = world.now - 5000
    for age_s in range(0, 30, 5):
        fault = catalog.npu.Fault(device=3, code="X", level="RestartRequest", first=first)
        moment = datetime.fromtimestamp(first + age_s, UTC)
        draft = catalog.npu.NPU_FAULT.draft(fault, node="n1", condition="fault/3/X", time=moment)
        world.operator([draft])
        assert not world.log("RESET_REQUESTED")
        world.settle(5)
    assert world.log("RESET_REQUESTED")[0].stored.timestamp() == world.now
    assert len(world.log("RESET_DEFERRED")) == 1


def test_restart_business_is_reset_15_s_after_its_processes_end_across_restarts():
    world = World()
    world.start_job("hit", {"n1": (3,)})
    world.n1.raise_fault(3, BUSINESS)
    world.settle(100)
    assert world.obstacles() == ["busy"]
    world.end_job("hit")
    world.settle(14)
    world.restart_controller()
    world.settle()
    assert (world.obstacles(), world.resets) == (["healing"], 0)
    world.settle(1)
    assert world.resets == 1


def test_free_restart_waits_for_the_group_to_be_idle_and_pages_nobody():
    world = World()
    world.start_job("long", {"n1": (0,)})
    world.n1.raise_fault(3, FREE)
    world.settle(100 * HOUR)
    assert "long" in world.open("RESET_DEFERRED")[0].payload["reason"]
    world.end_job("long")
    world.settle(BOOT_S)
    assert (world.resets, world.evacuated, world.log("OPERATOR_NEEDED")) == (1, [], [])


def test_a_fatal_fault_ends_the_patience_of_a_free_restart():
    world = World()
    world.start_job("long", {"n1": (0,)})
    world.n1.raise_fault(3, FREE)
    world.settle(HOUR)
    world.n1.raise_fault(4, RESTART)
    world.settle(BOOT_S)
    assert (world.resets, world.evacuated, world.open("NPU_FAULT")) == (1, ["long"], [])


def test_with_no_scheduler_a_group_is_reset_once_its_ranks_have_left():
    world = World(scheduler=False)
    world.start_job("mine", {"n1": (0,)})
    world.n1.raise_fault(3, RESTART)
    world.settle(HOUR)
    assert (world.obstacles(), world.log("RESET_ORDERED")) == (["busy"], [])
    world.end_job("mine")
    world.settle(BOOT_S)
    assert len(world.log("RESET_DONE")) == 1


def test_a_group_that_no_scheduler_drains_is_not_reset_and_pages_once():
    world = World()
    world.scheduler = None
    world.n1.raise_fault(3, RESTART)
    world.settle(5 * HOUR)
    [page] = world.log("OPERATOR_NEEDED")
    assert "no scheduler drained the group" in page.payload["reason"]
    assert not world.log("RESET_ORDERED")


def test_a_fault_that_clears_during_the_drain_is_not_reset():
    world = World()
    world.jobs_leave = False
    world.start_job("slow", {"n1": (0,)})
    world.n1.raise_fault(3, RESTART)
    world.settle(10)
    world.n1.clear_fault(3, RESTART)
    world.settle()
    world.assert_no_reset_is_open()
    assert world.log("RESET_REQUESTED") and not world.log("RESET_ORDERED")


def test_the_group_stays_requested_until_the_result_though_its_fault_has_cleared():
    world = World()
    world.n1.raise_fault(3, RESTART)
    world.settle(1)
    recovery = catalog.npu.Recovery(device=3, code="80C98001")
    world.operator([catalog.npu.NPU_RECOVERED.closing(world.open("NPU_FAULT")[0], recovery)])
    world.pause()
    world.settle(1)
    assert world.open("RESET_REQUESTED")
    world.settle(BOOT_S)
    world.assert_no_reset_is_open()


def test_a_holder_is_named_the_wait_ends_and_no_job_is_moved_for_it_twice():
    world = World()
    world.start_job("first", {"n1": (0,)})
    world.n1.holders[6] = "npu-exporter"
    world.n1.raise_fault(3, RESTART)
    world.settle(1)
    assert "npu-exporter" in world.open("RESET_REFUSED")[0].payload["reason"]
    world.settle(world.settings.drain_timeout_s)
    world.assert_no_reset_is_open()
    assert world.obstacles() == ["stalled"]
    assert len(world.log("RESET_ORDERED")) < 25
    world.start_job("second", {"n1": (0,)})
    world.settle(HOUR)
    world.end_job("second")
    world.settle(HOUR)
    [page] = world.log("OPERATOR_NEEDED")
    assert "npu-exporter" in page.payload["reason"]
    assert (world.resets, world.evacuated, world.log("DEVICE_ISOLATED")) == (0, ["first"], [])
    world.n1.holders.clear()
    world.settle(world.settings.cool_down_s + BOOT_S)
    assert (world.resets, world.open("OPERATOR_NEEDED")) == (1, [])


def test_an_order_to_a_dead_agent_fails_at_its_deadline_and_is_not_obeyed_later():
    world = World()
    world.n1.raise_fault(3, RESTART)
    for _ in world.steps():
        if world.log("GROUP_DRAINED"):
            world.n1.crash()
    world.settle(world.settings.reset_timeout_s)
    assert world.open("RESET_REQUESTED")
    world.settle(6)
    [failed] = world.log("RESET_FAILED")
    assert failed.cause == world.log("RESET_ORDERED")[0].id
    world.assert_no_reset_is_open()
    world.n1.restart()
    world.settle()
    assert world.resets == 0


@pytest.mark.parametrize(
    ("obstacle", "begin", "end"),
    [
        ("unknown", lambda w: w.n1.crash(noticed=True), lambda w: w.n1.restart()),
        (
            "unknown",
            lambda w: (w.n1.unreadable.add(3), w.n1.poll()),
            lambda w: (w.n1.unreadable.clear(), w.n1.poll()),
        ),
        ("held", World.hold, World.release),
        ("maintenance", lambda w: w.hold(maintenance=True), World.release),
        ("paused", World.pause, World.resume),
    ],
)
def test_an_obstacle_withdraws_the_request_is_named_and_only_delays(obstacle, begin, end):
    world = World()
    world.jobs_leave = False
    world.start_job("slow", {"n1": (0,)})
    world.n1.raise_fault(3, RESTART)
    world.settle(1)
    begin(world)
    world.settle()
    world.end_job("slow")
    world.settle(HOUR)
    world.assert_no_reset_is_open()
    assert (world.obstacles(), world.log("RESET_ORDERED")) == ([obstacle], [])
    end(world)
    world.settle(BOOT_S)
    assert (world.resets, world.open("OPERATOR_NEEDED")) == (1, [])


def test_someone_elses_drain_blocks_a_reset():
    world, scheduling = World(), catalog.scheduling
    hold = scheduling.Hold(reason="bad DIMM")
    world.publish(scheduling.NODE_HELD.draft(hold, node="n1", condition=scheduling.FOREIGN_HOLD))
    world.n1.raise_fault(3, RESTART)
    world.settle(HOUR)
    assert "bad DIMM" in world.open("RESET_DEFERRED")[0].payload["reason"]
    assert not world.log("RESET_REQUESTED")


def test_resets_are_capped_and_the_oldest_fault_goes_first():
    world = World(5, max_concurrent=2, breaker_min_nodes=99)
    for name in ("n5", "n3", "n4", "n1", "n2"):
        world.nodes[name].raise_fault(0, RESTART)
        world.settle(1)
    assert world.obstacles() == ["capacity"] * 3
    for _ in world.steps(3 * BOOT_S):
        assert len(world.open("RESET_REQUESTED")) <= 2
    assert [each.node for each in world.log("RESET_DONE")] == ["n5", "n3", "n4", "n1", "n2"]


def test_the_groups_of_one_node_are_reset_in_turn():
    world = World(group_size=4)
    world.n1.raise_fault(1, RESTART)
    world.n1.raise_fault(6, RESTART)
    for _ in world.steps(2 * BOOT_S):
        assert len(world.open("RESET_REQUESTED")) <= 1
    done = [each.payload["devices"] for each in world.log("RESET_DONE")]
    assert done == [[0, 1, 2, 3], [4, 5, 6, 7]]


def world_that_cannot_reset(*devices, **settings):
    world = World(**settings)
    world.n1.cannot_reset = dict.fromkeys(devices, "the agent is in a container")
    world.n1.restart()
    world.settle()
    return world


def test_no_job_is_moved_for_a_reset_that_the_node_cannot_make_and_a_person_is_called():
    world = world_that_cannot_reset(*range(8))
    world.start_job("neighbour", {"n1": (0, 1)})
    world.n1.raise_fault(3, RESTART)
    world.settle(1)
    [plan], [page] = world.open("RESET_DEFERRED"), world.open("OPERATOR_NEEDED")
    assert plan.payload["obstacle"] == "held"  # one that released readers know
    assert plan.payload["reason"] == "device 3 cannot be reset: the agent is in a container"
    assert "cannot be reset: the agent is in a container" in page.payload["reason"]
    world.settle(HOUR)
    assert (world.log("RESET_REQUESTED"), world.evacuated) == ([], [])
    world.n1.clear_fault(3, RESTART)
    world.settle(1)
    assert not world.open("RESET_DEFERRED") + world.open("OPERATOR_NEEDED")


def test_a_fault_that_may_heal_pages_only_if_it_lasts_on_a_chip_that_cannot_be_reset():
    world = world_that_cannot_reset(3)
    world.n1.raise_fault(3, REQUEST)
    world.settle(120)
    assert (world.obstacles(), world.open("OPERATOR_NEEDED")) == (["held"], [])
    world.settle(HOUR)
    assert len(world.open("OPERATOR_NEEDED")) == 1


def test_a_chip_that_cannot_be_reset_is_left_out_of_the_order_for_its_neighbour():
    world = world_that_cannot_reset(3)
    world.n1.raise_fault(3, RESTART)
    world.n1.raise_fault(4, RESTART_TOO)
    world.settle(BOOT_S)
    [order] = world.log("RESET_ORDERED")
    assert [each["device"] for each in order.payload["faults"]] == [4]
    assert world.resets == 1


def test_the_reset_goes_ahead_once_the_agent_is_run_so_that_it_can():
    world = world_that_cannot_reset(3)
    world.n1.raise_fault(3, RESTART)
    world.settle(60)
    world.n1.cannot_reset = {}
    world.n1.restart()
    world.settle(BOOT_S)
    assert (world.resets, world.open("OPERATOR_NEEDED")) == (1, [])
