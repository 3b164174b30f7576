"""Seeded histories of failures, through the recovery's machines and planner. Time is simulated."""

import pytest

from ftbus.events.catalog.recovery import RecoveryStart
from ftbus.workload.restart import channel, effects, inputs, machine
from ftbus.workload.rules import Ending
from tests.restart.simulation import TIMEOUT_S, World

both_rungs = pytest.mark.parametrize("in_place", [False, True])
MISHAPS = {
    "crash": lambda victim: victim.crash(),
    "hang": lambda victim: victim.hang(),
    "fault that clears": lambda victim: victim.hit(clears_after_s=0.5),
    "fault": lambda victim: victim.hit(),
    "killed wrapper": lambda victim: victim.die(with_node=False),
    "dead node": lambda victim: victim.die(with_node=True),
}
NEED_A_STANDBY = ("fault", "killed wrapper", "dead node")


def is_running(world):
    """Whether each rank has one wrapper, and all are at work in one group."""
    members = world.members
    whole = sorted(each.machine.rank for each in members) == list(range(world.size))
    groups = {each.group for each in members}
    at_work = all(each.machine.state is machine.WORKING for each in members)
    return whole and at_work and len(groups) == 1 and None not in groups


def plans(world):
    return [entry[3] for entry in world.log if entry[0] == "planned"]


@both_rungs
@pytest.mark.parametrize("mishap", MISHAPS)
def test_one_failure_takes_one_generation_and_no_more_standbys_than_it_needs(in_place, mishap):
    for seed in range(30):
        world = World(seed, 5, 2, in_place)
        MISHAPS[mishap](world.random.choice(world.members))
        world.run(11 if mishap == "dead node" else 2)
        if mishap != "dead node":  # whose peers may not notice before the scheduler does
            assert is_running(world), seed
        world.run(2 * TIMEOUT_S)
        assert is_running(world), seed
        [plan] = plans(world)
        assert plan.mode == ("in-place" if in_place else "restart")
        assert len(plan.standbys) == (mishap in NEED_A_STANDBY)


@both_rungs
def test_in_place_no_plan_waits_for_the_process_on_a_failed_chip_to_go(in_place):
    """Before a restart it does, since that process has a grace, and may write a checkpoint."""
    wrapper, facts = machine.RecoveryMachine(1, 2, TIMEOUT_S, 3), inputs.RecoveryFacts(0)
    if in_place:
        wrapper.receive(channel.Ready(), facts)
    failure = inputs.JobFailure("fault", Ending(75, "a fault"), (1,))
    wrapper.receive(inputs.ChipHit("key", failure, may_clear=False), facts)
    start = RecoveryStart(generation=1, deadline=TIMEOUT_S, why="fault")
    done = wrapper.receive(inputs.Opened("id", start, (1,)), facts)
    usable = [each.report.usable for each in done if isinstance(each, effects.Report)]
    assert usable == ([False] if in_place else [])


def torment(world, mishaps, cuts):
    for _ in range(mishaps):
        if live := [each for each in world.wrappers if each.alive]:
            victim = world.random.choice(live)
            mishap = world.random.choice(list(MISHAPS))
            if not (victim.faulty or (mishap == "hang" and victim.machine.is_standby)):
                MISHAPS[mishap](victim)
            if cuts and world.random.random() < 0.5:
                world.random.choice(live).cut_off(world.random.choice([1, 8, 50, 500]))
        world.run(world.random.choice([0.01, 0.1, 1, 20]) * world.random.random())
    world.run(10 * TIMEOUT_S)


@both_rungs
def test_with_enough_standbys_it_survives_failures_during_its_recoveries(in_place):
    for seed in range(250):
        world = World(seed, 4, 8, in_place)
        torment(world, 6, cuts=False)
        assert is_running(world), seed


@both_rungs
def test_whatever_is_late_or_lost_the_job_runs_whole_or_has_ended(in_place):
    ended = 0
    for seed in range(200):
        world = World(seed, 4, seed % 4, in_place, slowness=[0.05, 1, 4][seed % 3], most_stalls=3)
        world.run(30)
        torment(world, 4, cuts=True)
        assert is_running(world) or not world.members, seed
        ended += not world.members
    assert 20 < ended < 180


@both_rungs
def test_a_bug_is_given_up_and_the_last_try_is_a_restart(in_place):
    world = World(1, 3, 1, in_place, slowness=0.001, most_stalls=3)
    world.buggy = True
    world.wrappers[0].crash(3)
    world.run(60)
    assert [each.mode for each in plans(world)] == ["in-place" if in_place else "restart"] * 2 + [
        "restart"
    ]
    assert [each.status for each in world.wrappers] == [3, 77, 77, 77]


def test_with_no_standby_left_one_survivor_saves_and_all_end_with_75():
    world = World(1, 3, 0, in_place=True)
    world.wrappers[0].hit()
    world.run(10)
    assert [each.saved for each in world.wrappers] == [False, True, False]
    assert {each.status for each in world.wrappers} <= {75, 77}
    assert world.wrappers[0].status == 75 or world.wrappers[1].status == 75


@pytest.mark.parametrize(("standbys", "moves"), [(1, {2: 4}), (0, {})])
def test_a_swap_moves_a_rank_if_it_can_and_else_changes_nothing(standbys, moves):
    world = World(1, 4, standbys, in_place=True)
    step = world.step
    world.store("failure", None, "swap", 2)
    world.run(10)
    [plan] = plans(world)
    assert (plan.mode, plan.step, plan.standbys, plan.stalls) == ("in-place", step, moves, 0)
    assert is_running(world)


@pytest.mark.parametrize("size", [40, 400])
def test_all_ranks_failing_at_once_cost_a_few_deliveries_each(size):
    world = World(1, size, 0, in_place=False)
    for each in world.wrappers:
        each.crash()
    world.run(10)
    assert is_running(world)
    assert world.deliveries == 5 * size


def test_a_swap_in_the_last_step_lets_the_job_finish():
    world = World(1, 3, 1, in_place=True)
    for each in world.members:
        each.deaf = True  # it is past its last chance to park
        world.later(1, each.from_program, channel.Finished())
    world.store("failure", None, "swap", 2)
    world.run(2 * TIMEOUT_S)
    assert world.count("opened") == 1
    assert is_running(world)
