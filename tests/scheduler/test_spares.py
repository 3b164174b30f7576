"""The built-in scheduler's standbys, and the swaps that any back end asks for."""

import random
from collections import Counter

import pytest

from ftbus import catalog
from ftbus_agents.scheduler.builtin import reports
from tests.scheduler.wrappers import WithWrappers

scheduling = catalog.scheduling


def started(nodes=4, ranks=8, spares=1, group=4, **settings):
    world = WithWrappers(nodes, group)
    world.submit("train", ranks, recover=True, spares=spares, **settings)
    world.settle(1)
    return world


def groups(world, processes):
    return Counter((each.node, each.devices[0] // world.group) for each in processes)


def assert_undisturbed(world):
    world.settle(1000)
    assert len(world.said("JOB_STARTED", "train")) == 1
    assert not [name for name in ("JOB_MOVING", "JOB_EVACUATE") if world.said(name, "train")]
    assert sorted(world.holders()) == list(range(world.job("train").ranks))


def assert_succeeds(world):
    world.exit("train")
    world.settle(10)
    assert world.outcome("train").state == "succeeded"
    assert not world.open(scheduling.CHIPS_ALLOCATED)


@pytest.mark.parametrize(
    ("ranks", "chips", "group", "spares", "standbys"),
    [(8, 1, 4, 1, 4), (8, 1, 8, 2, 16), (2, 1, 8, 2, 4), (4, 2, 4, 1, 2), (2, 4, 4, 1, 1),
     (3, 1, 1, 2, 2)],
)  # fmt: skip
def test_a_spare_stands_in_for_a_whole_reset_group(ranks, chips, group, spares, standbys):
    world = started(4, ranks, spares, group, chips=chips)
    of_ranks, of_standbys = groups(world, world.holders().values()), groups(world, world.standbys())
    assert (len(world.standbys()), len(of_standbys)) == (standbys, spares)
    assert {node for node, _ in of_ranks}.isdisjoint(node for node, _ in of_standbys)
    assert (world.job("train").standbys, world.job("train").standbys_missing) == (standbys, 0)
    assert reports.queue_reports(world.fleet)[0].used.chips == (ranks + standbys) * chips
    assert_succeeds(world)


def test_a_group_is_left_reset_and_its_spare_refilled_while_the_job_runs_on():
    world = started()
    fault = world.hit("n1", 1)
    world.settle(1)
    request = world.request_reset("n1", range(4))
    world.settle(5)
    assert [each.ranks for each in world.said("SWAP_REQUESTED")] == [(0, 2, 3)]
    assert [each.payload["request"] for each in world.open(scheduling.GROUP_DRAINED)] == [
        request.id
    ]
    assert ("n1", 0) not in groups(world, world.running_processes())
    assert world.job("train").standbys_missing == 0
    assert (
        groups(world, world.standbys()).keys().isdisjoint(groups(world, world.holders().values()))
    )
    containers = reports.container_reports(world.fleet, "train")
    assert {c.rank: c.node for c in containers if c.rank < 8} == {
        rank: each.node for rank, each in world.holders().items()
    }
    world.close(fault)
    world.close(request)
    assert_undisturbed(world)
    assert_succeeds(world)


def test_the_job_never_waits_for_standbys_and_gets_them_in_its_turn():
    world = WithWrappers(2, 4)
    world.submit("before", 8)
    world.submit("train", 8, recover=True, spares=1)
    world.submit("later", 8)
    world.settle(1)
    assert world.running() == ["before", "train"]
    assert (world.job("train").standbys, world.job("train").standbys_missing) == (0, 4)
    world.submit("urgent", 8, priority=1)
    world.exit("before")
    world.settle(1)
    assert world.running() == ["train", "urgent"]
    world.exit("urgent")
    world.settle(1)
    assert (world.running(), len(world.standbys())) == (["train"], 4)


def test_a_later_job_does_not_take_the_chips_of_the_first_standbys():
    world = WithWrappers(2, 8)
    world.submit("train", 8, recover=True, spares=1)
    world.submit("later", 8)
    world.settle(1)
    assert (world.running(), len(world.standbys())) == (["train"], 8)


def test_standbys_stay_within_the_ceiling_of_the_queue():
    world = WithWrappers(4, 4)
    world.queues = {"default": scheduling.Queue(ceiling=10)}
    world.restart()
    world.submit("train", 8, recover=True, spares=1)
    world.settle(1)
    assert (world.job("train").standbys, world.job("train").standbys_missing) == (2, 2)


def test_an_agent_that_is_too_old_gets_no_rank_and_no_standby():
    world = WithWrappers(0)
    for name in ("n1", "n2"):
        world.node(name, runs_standbys=None)
    world.submit("train", 8, recover=True, spares=1)
    world.submit("plain", 8)
    world.settle(1)
    assert world.running() == ["plain"] and "too old" in world.job("train").reason
    world.node("n3")
    world.settle(1)
    assert {each.node for each in world.running_processes()} == {"n3"}


@pytest.mark.parametrize("how", ["fault", "kill", "drain", "lost", "forgotten"])
def test_the_loss_of_standbys_costs_the_job_nothing(how):
    world = started()
    before, standby = world.places(world.holders().values()), world.standbys()[0]
    if how == "fault":
        world.hit(standby.node, standby.devices[0], "SeparateNPU")
    elif how == "kill":
        world.end(standby, 137)
    elif how == "drain":
        world.request_reset(standby.node, range(8))
    else:
        world.silent.add(standby.node)
        world.lose(standby.node)
        world.rank_says(catalog.ranks.FTB_MPI_PROCS_COMM_ERROR, "n1", "train", standby.attempt)
    if how == "forgotten":
        forget(world, standby.node)
    assert_undisturbed(world)
    assert world.places(world.holders().values()) == before and len(world.standbys()) == 4
    assert bool(world.open(scheduling.GROUP_DRAINED)) == (how == "drain")
    assert not world.said("FTB_MPI_PROCS_UNREACHABLE")
    world.exit("train")
    world.settle(10)
    assert world.outcome("train").state == "succeeded"


def forget(world, node):
    world.silent.add(node)
    world.processes = {key: each for key, each in world.processes.items() if each.node != node}
    for event in [each for each in world.bus.open.values() if each.node == node]:
        world.close(event)


def test_standbys_that_keep_ending_are_started_ever_more_slowly():
    world = started(ranks=1)
    for _ in range(120):
        world.replace(world.standbys())
        world.settle(10)
    assert 8 <= len(world.processes) <= 12
    assert_undisturbed(world)


@pytest.mark.parametrize("why", ["too few", "warm restart", "ignored", "nobody would stay"])
def test_a_job_that_cannot_swap_is_evacuated(why):
    world = WithWrappers(4, 4)
    world.recovers, world.obeys = "restart" if why == "warm restart" else "in-place", False
    world.submit("train", 8, recover=True, spares=0 if why == "too few" else 2)
    world.settle(1)
    world.request_reset("n1", range(8 if why == "nobody would stay" else 4))
    world.settle(31 if why == "ignored" else 0.1)
    assert len(world.said("SWAP_REQUESTED")) == 3 * (why == "ignored")
    assert world.said("JOB_EVACUATE")


def test_with_no_standby_left_the_job_is_moved_and_gets_new_ones():
    world = started(nodes=3, ranks=16, group=8, spares=0)
    world.hit("n1", 0)
    world.settle(10)
    assert [each.payload["why"] for each in world.said("JOB_RESCHEDULED")] == ["fault"]
    assert_succeeds(world)


@pytest.mark.parametrize("why", ["fault", "swap"])
def test_a_recovery_that_fails_after_the_node_is_left_spends_no_retry(why):
    world = started(ranks=2, chips=8, group=8)
    if why == "fault":
        world.hit("n1", 0, succeeds=False)
    else:
        world.replace([world.holders()[0]], why, succeeds=False)
    world.settle(300)
    world.exit("train", 77)
    world.settle(10)
    assert [each.payload["why"] for each in world.said("JOB_RESCHEDULED")] == ["fault"]
    assert_succeeds(world)


def test_a_wrapper_that_is_killed_spends_no_retry_while_a_standby_may_take_its_rank():
    world = started()
    victim = world.holders()[3]
    world.end(victim, 137)
    world.begin(world.holders()[0])
    world.settle(100)
    world.replace([victim], "unreachable", 137)
    for opened in world.open(catalog.recovery.JOB_RECOVERING):
        world.close(opened)
    assert_undisturbed(world)
    assert_succeeds(world)


def test_a_rank_ends_as_the_standby_that_has_taken_it():
    world = started(ranks=1)
    world.hit("n1", 0, "SeparateNPU")
    assert_undisturbed(world)
    world.end(world.holders()[0], 3)
    world.settle(20)
    assert (world.outcome("train").status, world.outcome("train").rank) == (3, 0)


def test_a_rank_that_is_forgotten_with_its_standby_has_not_succeeded():
    world = started(ranks=1)
    world.hit("n1", 0, "SeparateNPU")
    world.settle(1)
    forget(world, world.holders()[0].node)
    world.settle(20)
    assert not world.said("JOB_FINISHED") and len(world.said("JOB_STARTED")) == 2


def test_the_ranks_of_a_dead_node_are_replaced_and_the_node_may_be_forgotten():
    world = started(ranks=16, group=8)
    dead = [each for each in world.holders().values() if each.node == "n1"]
    world.silent.add("n1")
    world.lose("n1")
    world.rank_says(catalog.ranks.FTB_MPI_PROCS_COMM_ERROR, "n2", "train", dead[0].attempt)
    world.settle(1)
    assert [each.ranks for each in world.said("FTB_MPI_PROCS_UNREACHABLE")] == [tuple(range(8))]
    world.replace(dead, "unreachable", None)
    assert_undisturbed(world)
    assert (world.job("train").state, world.job("train").reason) == ("running", "")
    assert not world.open(scheduling.JOB_STATE_UNKNOWN)
    forget(world, "n1")
    assert_undisturbed(world)
    assert_succeeds(world)


@pytest.mark.parametrize("backed_up", ["never", "before the job", "before the swap"])
def test_a_restore_keeps_the_standbys_and_the_ranks_that_they_took(backed_up):
    world = WithWrappers(4, 4)
    backups = {"never": None, "before the job": world.backup()}
    world.submit("train", 8, recover=True, spares=1)
    world.settle(1)
    backups["before the swap"] = world.backup()
    world.close(world.hit("n1", 0, "SeparateNPU"))
    world.settle(1)
    before = world.places(world.running_processes()), world.job("train")
    world.restore(backups[backed_up])
    world.settle(100)
    assert (world.places(world.running_processes()), world.job("train")) == before
    world.hit("n1", 1, "SeparateNPU")
    world.settle(100)
    assert world.job("train").standbys_missing == 0 and not world.said("JOB_MOVING")
    assert_succeeds(world)


@pytest.mark.parametrize("seed", range(1, 5))
def test_recovering_jobs_among_faults_drains_and_crashes_lose_nothing_and_share_no_chip(seed):
    chance, world, troubles = random.Random(seed), WithWrappers(5, 4), []
    for turn in range(150):
        what, node = chance.random(), f"n{chance.randint(1, 5)}"
        if what < 0.06:
            spares = chance.choice((None, 1, 1, 2))
            shape = chance.randint(1, 6), chance.choice((1, 2))
            world.submit(f"job{turn}", *shape, recover=bool(spares) or None, spares=spares)
        elif what < 0.14:
            troubles.append(world.hit(node, chance.randrange(8), code=str(turn)))
        elif what < 0.19:
            group = range(at := chance.choice((0, 4)), at + 4)
            if not world.fleet.get(catalog.resets.RESET_REQUESTED, node, f"request/{at}"):
                troubles.append(world.request_reset(node, group))
        elif what < 0.3 and troubles:
            world.close(troubles.pop(0))
        elif what < 0.33 and world.running():
            world.exit(chance.choice(world.running()))
        world.now += chance.random() * 2
        world.step(most=chance.randint(0, 6))
        if chance.random() < 0.3:
            world.restart()
            world.settle(chance.random())
        check_chips(world)
    for each in troubles:
        world.close(each)
    for _ in world.said("JOB_SUBMITTED"):
        world.settle(10)
        for name in world.running():
            world.exit(name)
    world.settle(10)
    ends = sorted((event.job, event.payload["state"]) for event in world.said("JOB_FINISHED"))
    assert ends == sorted((event.job, "succeeded") for event in world.said("JOB_SUBMITTED"))
    assert len(world.said("JOB_STARTED")) == len(ends) + len(world.said("JOB_RESCHEDULED"))
    assert not world.running_processes() and not world.open(scheduling.RANKS_ORDERED)


def check_chips(world):
    chips = [
        (order.event.node, device)
        for order in world.fleet.all(scheduling.RANKS_ORDERED)
        for number, devices in order.payload.devices.items()
        if world.ranks[order.event.job, order.event.attempt, order.event.node][number] is None
        for device in devices
    ]
    assert len(chips) == len(set(chips))
    asked = {each.id for each in world.open(catalog.resets.RESET_REQUESTED)}
    for drained in world.fleet.all(scheduling.GROUP_DRAINED):
        group = {(drained.event.node, device) for device in drained.payload.devices}
        assert drained.payload.request not in asked or group.isdisjoint(chips)
