"""The scheduler leaves a job under `ftbus run --recover` alone for as long as that can help."""

from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus_agents.scheduler.core.cluster import Host
from tests.scheduler.test_core import Managed

ranks, recovery = catalog.ranks, catalog.recovery


class Recovering(Managed):
    """A job with one rank on chip 0 of each of two nodes."""

    def __init__(self, attempt="0"):
        super().__init__()
        self.attempt = attempt
        self.run(on=("n1", "n2"))
        binding = ranks.Binding(devices=[0], recovers="restart")
        self.bound = [
            self.says(ranks.RANK_BOUND, binding, node, condition="rank") for node in self.hosts
        ]

    def says(self, kind, payload, node="n2", **fields):
        return self.rank_says(kind, node, "train", self.attempt, payload, **fields)

    def begin(self, within_s=300):
        self.settle(0.1)
        self.says(
            recovery.JOB_RECOVERING,
            recovery.RecoveryStart(generation=1, deadline=self.now + within_s),
        )

    def succeed(self):
        self.says(recovery.RECOVERY_PLANNED, recovery.RecoveryPlan(generation=1, mode="restart"))
        self.settle(1)
        self.says(recovery.JOB_RECOVERED, recovery.Resumption(generation=1))

    def fail(self):
        for binding in self.bound:
            self.close(binding, ranks.RANK_LEFT)
        self.jobs["train"] = replace(self.jobs["train"], state="failed")
        self.settle(10)

    def hit(self, code="AA"):
        return self.fault("n1", level="SeparateNPU", code=code, job="train", attempt="0")


@pytest.mark.parametrize("attempt", ["0", "0.1", None])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_fault_that_it_has_recovered_from_never_moves_it(attempt, restarted):
    world = Recovering(attempt)
    world.hit()
    world.settle(20)
    world.begin()
    world.settle(200)
    world.succeed()
    if restarted:
        world.restart()
    world.settle(1000)
    world.fail()
    assert world.hosts["n1"].held_devices == {0}
    assert not world.said("JOB_MOVING")


@pytest.mark.parametrize("attempt", ["0", None])
def test_the_next_fault_moves_it_at_once_if_that_recovery_fails(attempt):
    world = Recovering(attempt)
    world.hit()
    world.begin()
    world.succeed()
    world.settle(5)
    second = world.hit("BB")
    world.begin()
    world.fail()
    assert [each.cause for each in world.said("JOB_MOVING")] == [second.id]


@pytest.mark.parametrize(("deadline_s", "moved_after_s"), [(None, 30), (100, 105), (1e9, 3605)])
def test_it_is_moved_when_its_time_is_over(deadline_s, moved_after_s):
    world = Recovering()
    world.hit()
    if deadline_s:
        world.begin(deadline_s)
    world.settle(moved_after_s - 1)
    assert not world.said("JOB_MOVING")
    world.settle(2)
    assert world.said("JOB_MOVING")


def test_a_fault_of_a_chip_that_has_no_rank_is_no_reason():
    world = Recovering()
    world.hit()
    world.close(world.bound.pop(0), ranks.RANK_LEFT)
    world.settle(100)
    world.fail()
    assert not world.said("JOB_MOVING")


def test_its_ranks_are_told_once_of_a_dead_node():
    world = Recovering()
    world.lose("n1")
    world.hosts["n1"] = Host(down=True)
    world.begin()
    world.settle(20)
    world.succeed()
    world.settle(1000)
    assert [each.ranks for each in world.said("FTB_MPI_PROCS_UNREACHABLE")] == [(0,)]
    assert not world.said("JOB_MOVING")
