"""How a recovering job leaves drained chips under a cluster manager that the test plays."""

from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus_agents.scheduler.core.cluster import EvictLeftovers, Host, ManagedJob
from ftbus_agents.scheduler.kubernetes.attempts import AttemptTracker, Disruption, is_leftover
from ftbus_agents.scheduler.kubernetes.pods import JobPod
from tests.scheduler.test_core import Managed

ranks, scheduling = catalog.ranks, catalog.scheduling
Seat = scheduling.Seat


class Allocated(Managed):
    """The job has chips 0 and 4 of n1 for its two ranks, and chip 0 of n2 for a standby."""

    def __init__(self, frees_chips="lend", act=True):
        super().__init__(act=act)
        self.evictions = set()
        seats = {"n1": (Seat(device=0), Seat(device=4)), "n2": (Seat(device=0),)}
        self.jobs["train"] = ManagedJob("train", "0", seats=seats, frees_chips=frees_chips)
        self.first = self.binds("n1", 0, 0, "in-place")
        self.second = self.binds("n1", 4, 1, "restart")
        self.standby = self.binds("n2", 0, 2, "standby")
        self.settle()

    def binds(self, node, device, rank, recovers):
        binding = ranks.Binding(devices=[device], recovers=recovers)
        fields = {"condition": f"rank/{device}", "ranks": [rank]}
        return self.rank_says(ranks.RANK_BOUND, node, "train", "0", binding, **fields)

    def swap(self):
        self.standby = self.binds("n2", 0, 0, "in-place")
        self.settle(1)
        assert not self.open(scheduling.GROUP_DRAINED)
        self.close(self.first, ranks.RANK_LEFT)
        self.settle(1)

    def _perform(self, action):
        if not isinstance(action, EvictLeftovers):
            return super()._perform(action)
        self.evictions.add((action.node, action.devices, action.in_use))
        job = self.jobs["train"]
        self.jobs["train"] = replace(job, seats={**job.seats, "n1": job.seats["n1"][1:]})
        return None


def test_chips_that_stay_allocated_are_reset_only_while_the_ranks_run_elsewhere():
    world = Allocated()
    world.request_reset("n1", range(4))
    world.settle(1)
    assert [each.ranks for each in world.said("SWAP_REQUESTED")] == [(0,)]
    world.swap()
    world.settle(1000)
    assert world.open(scheduling.GROUP_DRAINED) and not world.said("JOB_EVACUATE")
    for bound in (world.second, world.standby):
        world.close(bound, ranks.RANK_LEFT)
    world.settle(1)
    assert not world.open(scheduling.GROUP_DRAINED)


def test_a_whole_node_that_stays_allocated_waits_for_the_job_to_end():
    world = Allocated()
    hold = scheduling.Hold(reason="a new cable", drain=True)
    world.publish(scheduling.NODE_HELD.draft(hold, node="n2", condition=scheduling.OPERATOR_HOLD))
    world.settle(1)
    assert [each.ranks for each in world.said("SWAP_REQUESTED")] == [(2,)]
    world.close(world.standby, ranks.RANK_LEFT)
    world.settle(1000)
    assert not world.said("GROUP_DRAINED") and not world.said("JOB_EVACUATE")
    del world.jobs["train"]
    world.settle(1)
    assert world.open(scheduling.GROUP_DRAINED)


def test_what_lingers_on_the_chips_is_evicted_after_a_while():
    world = Allocated("evict")
    world.request_reset("n1", range(4))
    world.settle(1)
    world.swap()
    world.settle(20)
    assert not world.evictions
    world.settle(20)
    assert world.evictions == {("n1", frozenset(range(4)), frozenset({4}))}
    assert world.open(scheduling.GROUP_DRAINED) and not world.said("JOB_MOVING")


def test_a_process_that_does_not_recover_has_the_whole_job_evacuated():
    world = Allocated()
    world.binds("n1", 1, 7, None)
    world.request_reset("n1", range(4))
    world.settle(1)
    assert world.said("JOB_EVACUATE") and not world.said("SWAP_REQUESTED")


def test_a_dead_node_that_had_only_standbys_is_no_news_to_the_job():
    world = Allocated()
    world.lose("n2")
    world.hosts["n2"] = Host(down=True)
    world.settle(1000)
    assert not world.said("FTB_MPI_PROCS_UNREACHABLE") and not world.said("JOB_MOVING")


@pytest.mark.parametrize("frees_chips", ["lend", "evict"])
def test_without_act_nothing_is_asked_or_freed(frees_chips):
    world = Allocated(frees_chips, act=False)
    world.request_reset("n1", range(4))
    world.settle(1)
    world.swap()
    world.settle(1000)
    assert not (world.said("SWAP_REQUESTED") or world.said("GROUP_DRAINED") or world.evictions)
    assert (
        len(scheduling.CHIPS_ALLOCATED.read(world.open(scheduling.CHIPS_ALLOCATED)[0]).seats) == 2
    )


def pod(name, *devices, **fields):
    seats = tuple(Seat(device=each) for each in devices)
    return JobPod(name, "default", name, 0.0, "train", "1", node="n1", seats=seats, **fields)


@pytest.mark.parametrize(
    ("devices", "in_use", "evicted"),
    [
        ((0, 1), {4}, True),
        ((0, 4), {4}, False),
        ((5,), {4}, False),
        ((), {4}, False),
        ((), (), True),
    ],
)
def test_a_pod_that_may_still_have_a_rank_is_no_leftover(devices, in_use, evicted):
    order = EvictLeftovers(("train", "1"), "n1", frozenset(range(4)), frozenset(in_use), "")
    assert is_leftover(pod("a", *devices), order) == evicted


@pytest.mark.parametrize("ordered", [False, True])
def test_a_new_standby_joins_a_hit_attempt_unless_that_is_being_moved(ordered):
    tracker, (a, b, c) = AttemptTracker(), (pod(name, 0, recovers=True) for name in "abc")
    tracker.assign([a, b], {})
    found = tracker.assign([b, c], {("train", "1"): Disruption(5.0, ordered)})
    assert [each.pods for each in found] == ([(b,), (c,)] if ordered else [(b, c)])
    assert found[0].job.attempt == "1"
