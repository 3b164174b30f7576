"""Who is named, how soon, and at what cost to the log, on made-up timings."""

import pytest

from ftbus.events.catalog.stragglers import Timings
from ftbus.workload.stragglers.detector import (
    BURST,
    REFERENCE_RANKS,
    REFILL_S,
    Sample,
    SlowRankDetector,
    reference_ranks,
)
from tests.stragglers.simulation import SimulatedJob


def slowed(ranks, factor):
    return lambda rank, step: factor if rank in ranks else 1


@pytest.mark.parametrize("healthy_steps", [0, 50])
@pytest.mark.parametrize("size", [2, 4, 9])
def test_a_rank_15_percent_slow_is_named_within_30_steps(size, healthy_steps):
    for seed in range(10):
        job, rank = SimulatedJob(size, seed).run(healthy_steps), seed % size
        assert job.run(30, slowed({rank}, 1.15)).steps_of("Slowness").keys() == {rank}, seed


@pytest.mark.parametrize(("size", "noise"), [(2, 0.03), (4, 0.05), (2, 0.25)])
def test_there_is_no_false_alarm_in_10_000_steps(size, noise):
    job = SimulatedJob(size, noise=noise).run(10_000)
    assert job.decisions == []
    assert size <= len(job.reports) <= size * (1 if noise < 0.05 else BURST + job.now / REFILL_S)


@pytest.mark.parametrize("healthy_steps", [0, 50])
@pytest.mark.parametrize("work_s", [0.03, 120])
def test_a_rank_13_times_slower_than_its_one_peer_is_named_soon(work_s, healthy_steps):
    job = SimulatedJob(2, work_s=work_s, wire_s=0.001).run(healthy_steps)
    assert job.run(16, slowed({0}, 13)).steps_of("Slowness").keys() == {0}


def test_steps_of_microseconds_are_judged_by_the_half_second():
    job = SimulatedJob(2, work_s=20e-6, wire_s=50e-6).run(15_000)
    assert job.run(500, slowed({1}, 13)).decisions == []  # a sixth of a second
    assert job.run(1_000, slowed({1}, 13)).steps_of("Slowness").keys() == {1}
    assert len(job.reports) <= 6


@pytest.mark.parametrize(
    "factor",
    [
        pytest.param(lambda rank, step: 20 if rank == 0 and step < 10 else 1, id="warm-up"),
        pytest.param(lambda rank, step: 3 if rank == 0 and step % 2 else 1, id="logs"),
        pytest.param(lambda rank, step: 500 if rank == 0 and step % 50 < 8 else 1, id="saves"),
        pytest.param(lambda rank, step: 1 + 3 * (step // 60 % 2), id="all-slow-down"),
        pytest.param(lambda rank, step: 1.01**step, id="all-drift"),
        pytest.param(lambda rank, step: 1 + step * 7 % 5, id="batches-vary"),
        pytest.param(lambda rank, step: 1.5 if rank == step % 4 else 1, id="in-turns"),
        pytest.param(slowed({2}, 0.2), id="one-is-fast"),
        pytest.param(slowed({2}, 1.05), id="one-is-a-little-slow"),
    ],
)
@pytest.mark.parametrize("work_s", [0.1, 0.004])
def test_what_healthy_jobs_do_names_nobody_and_does_not_fill_the_log(factor, work_s):
    job = SimulatedJob(4, work_s=work_s).run(300, factor)
    assert job.decisions == []
    assert 4 <= len(job.reports) <= 4 * (BURST + job.now / REFILL_S)


def test_a_delay_that_is_lost_in_the_collective_is_not_named():
    assert SimulatedJob(2, work_s=0.001, wire_s=0.1).run(100, slowed({1}, 2)).decisions == []


def test_stages_are_compared_only_with_themselves():
    job = SimulatedJob(6, groups=[range(3), range(3, 6)])
    assert job.run(60, slowed({3, 4, 5}, 2)).decisions == []
    job.run(30, lambda rank, step: {3: 2, 4: 2.4, 5: 2}.get(rank, 1))
    assert job.steps_of("Slowness").keys() == {4}


def test_a_slow_node_is_named_and_the_log_does_not_grow_with_the_job():
    node = set(range(8, 16))
    job = SimulatedJob(64, noise=0.01).run(30).run(30, slowed(node, 1.3))
    assert job.steps_of("Slowness").keys() == node
    assert len(job.reports) <= 3 * (REFERENCE_RANKS + 1)
    assert len(set(reference_ranks(range(65_536)))) == REFERENCE_RANKS


def test_a_reference_rank_that_times_nothing_is_done_without():
    job = SimulatedJob(4, silent={0}).run(60, slowed({2}, 1.5))
    assert job.steps_of("Slowness").keys() == {2}


@pytest.mark.parametrize("after", [slowed({}, 1), slowed({0, 1, 2}, 1.5)], ids=["it", "the others"])
def test_it_is_over_once_the_ranks_are_equal_again(after):
    job = SimulatedJob(3).run(40, slowed({1}, 1.5)).run(35, after)
    assert [each[:2] for each in job.decisions] == [("Slowness", 1), ("CaughtUp", 1)]


def test_a_recovery_forgets_the_timings_and_keeps_the_verdict():
    job = SimulatedJob(3).run(15, slowed({0}, 1.5))
    job.recover(1)
    assert job.run(15, slowed({0}, 1.5)).run(30).decisions == []
    job.run(30, slowed({1}, 1.5)).recover(2)
    job.run(30, slowed({1}, 1.5)).recover(3)
    job.run(30)
    verdicts = [each[:2] for each in job.decisions if each[0] != "SwapWanted"]
    assert verdicts == [("Slowness", 1), ("CaughtUp", 1)]


def test_a_swap_is_wanted_once_and_not_by_a_standby_that_inherits_slow_work():
    job = SimulatedJob(4).run(200, slowed({1}, 1.5))
    assert [each[:2] for each in job.decisions] == [("Slowness", 1), ("SwapWanted", 1)]
    job.detectors[1] = SlowRankDetector(1, range(4), inherited=True)
    job.recover(1)
    assert [each[0] for each in job.run(200, slowed({1}, 1.5)).decisions[2:]] == ["Slowness"]
    job.run(50).run(100, slowed({1}, 1.5))
    assert [each[0] for each in job.decisions[3:]] == ["CaughtUp", "Slowness", "SwapWanted"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"steps": (5, 6), "work_us": (1,)},
        {"steps": (30, 2, 9), "work_us": (0, -1, 0)},
        {"steps": tuple(range(30)), "work_us": (1,) * 30, "generation": 7},
    ],
)
def test_a_malformed_or_stale_report_names_nobody(fields):
    detector = SlowRankDetector(2, range(3))
    for step in range(30):
        detector.add(Sample(step, 0.1, 0.0))
    for rank in (0, 1):
        detector.hear(Timings(rank=rank, asks=True, **fields), 0.0)
    assert all(isinstance(each, Timings) for each in detector.decide(10.0))
