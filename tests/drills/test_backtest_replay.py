"""Small histories, whose figures are worked out by hand beside each test.

Unless a test says otherwise: ten hours, nodes of 8 chips, one job of 8 chips that starts on n1,
a checkpoint each 30 min, 10 min to restart, 2 min to reset, and a person after 30 min.
"""

import dataclasses
import json
import math
import random
import sys
from collections import Counter

import pytest

from ftbus import InvalidInput
from ftbus.broker.memory import MemoryBus
from ftbus_agents.drills.backtest import focus, room, schedulers
from ftbus_agents.drills.backtest.accounting import Counts, LossCause
from ftbus_agents.drills.backtest.configuration import check_fit, configurations
from ftbus_agents.drills.backtest.history import FaultHistory, RecordedFault
from ftbus_agents.drills.backtest.replay import Replay
from ftbus_agents.drills.backtest.scenario import Assumptions, build_scenario
from ftbus_agents.drills.backtest.simulation import Simulation
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.repair import planner as repair_planner
from ftbus_agents.scheduler.core import planner as scheduler_planner

SEPARATE, RESTART, FREE, LINK = "80E18402", "80E18005", "41AE4E01", "81078603"
BUSINESS, REQUEST, SWITCH = "81B38002", "80BB8003", "[0x00f103b0,155907,na,na]"

OBSERVING = "[scheduler]\nbackend = 'slurm'\n"
BUILTIN = "[reset-controller]\nact = true\n"
SLURM = OBSERVING + "act = true\n" + BUILTIN
acting = pytest.mark.parametrize("settings", [SLURM, BUILTIN], ids=["slurm", "builtin"])


def fault(code, start_min=80, end_min=300, node="n1", device=0, **more):
    return RecordedFault(node, device, code, 60 * start_min, 60 * end_min, **more)


def scenario_of(faults, **assumed):
    history = FaultHistory("ftbus", sorted(faults, key=lambda each: each.start_s), 0, 36_000)
    return build_scenario(history, Assumptions(**{"jobs": 1, "job_chips": 8, **assumed}))


@pytest.fixture
def configure(tmp_path):
    def configure(settings):
        (tmp_path / "ftbus.toml").write_text(settings)
        return configurations([tmp_path / "ftbus.toml"], None)[1]

    return configure


@pytest.fixture
def replay(configure):
    return lambda settings, *faults, **assumed: Replay(
        scenario_of(faults, **assumed), configure(settings)
    ).run()


def minutes(chips=8, **lost):
    return pytest.approx({each: chips * lost.get(each.value, 0) / 60 for each in LossCause})


@acting
def test_a_moved_job_loses_its_unsaved_work_and_a_restart(replay, settings):
    result = replay(settings, fault(SEPARATE), nodes=2)
    # It last saved at minute 60. That is 30 min of 8 chips, out of 80 chip-hours.
    assert result.chip_hours_lost_by == minutes(redone=20, restarting=10)
    assert (result.chip_hours_lost, result.goodput) == pytest.approx((4, 0.95))
    assert result.node_hours_out == pytest.approx(220 / 60)
    assert result.counts == Counts(faults=1, holds=1, job_restarts=1, pages=1)


def test_when_ftbus_only_observes_the_job_lies_dead_until_a_person_comes(replay):
    result = replay(OBSERVING, fault(RESTART), nodes=2, reset_mends_percent=100)
    assert result.chip_hours_lost_by == minutes(redone=20, stopped=30, restarting=10)
    assert result.goodput == pytest.approx(0.9)
    assert result.node_hours_out == pytest.approx(190 / 60)
    assert result.counts == Counts(faults=1, job_restarts=1, interventions=2)


@acting
def test_with_no_spare_node_a_job_waits_for_the_reset(replay, settings):
    result = replay(settings, fault(RESTART), reset_mends_percent=100)
    assert result.chip_hours_lost_by == minutes(redone=20, waiting=2, restarting=10)
    assert result.counts == Counts(faults=1, holds=1, resets=1, job_restarts=1)


@acting
@pytest.mark.parametrize("budget", [1, 3])
def test_a_fault_that_no_reset_mends_uses_up_the_budget_and_waits_for_its_repair(
    replay, settings, budget
):
    result = replay(f"{settings}budget = {budget}", fault(RESTART), reset_mends_percent=0)
    assert result.chip_hours_lost_by == minutes(redone=20, waiting=220, restarting=10)
    assert result.counts == Counts(
        faults=1, holds=1, resets=budget, failed_resets=budget, isolations=1, job_restarts=1,
        pages=1, interventions=1,
    )  # fmt: skip


@acting
def test_an_evacuated_neighbour_saves_and_so_does_nothing_twice(replay, settings):
    result = replay(settings, fault(RESTART), jobs=2, job_chips=4, reset_mends_percent=100)
    # The hit job waits for the save and the reset, and its neighbour for the reset.
    assert result.chip_hours_lost_by == minutes(4, redone=20, stopped=1, waiting=5, restarting=20)
    assert (result.counts.evacuations, result.counts.job_restarts) == (1, 2)


@pytest.mark.parametrize(
    ("agent", "stopped"), [("", 0.5), ("[agent]\nobserve = true\n", 0)], ids=["slow", "unguarded"]
)
def test_a_neighbour_that_has_not_saved_by_the_deadline_loses_its_work(replay, agent, stopped):
    settings = f"{agent}{BUILTIN}[scheduler]\nevacuation-timeout = '30s'"
    result = replay(settings, fault(RESTART), jobs=2, job_chips=4, reset_mends_percent=100)
    assert result.chip_hours_lost_by == minutes(
        4, redone=40.5 - stopped, stopped=stopped, waiting=4.5, restarting=20
    )


def test_a_fault_during_a_restart_costs_no_work(replay):
    result = replay(SLURM, fault(SEPARATE), fault(SEPARATE, 84, node="n2"), nodes=3)
    assert result.chip_hours_lost_by == minutes(redone=20, restarting=14)


def test_checkpoints_count_from_the_last_restart(replay):
    result = replay(SLURM, fault(SEPARATE, 70), fault(SEPARATE, 115, node="n2"), nodes=3)
    # At work again at minute 80, it saves at 110.
    assert result.chip_hours_lost_by == minutes(redone=10 + 5, restarting=20)


@acting
def test_a_fault_with_no_end_costs_the_rest_of_the_history(replay, settings):
    result = replay(settings, fault(SEPARATE, end_min=math.inf))
    assert result.goodput == pytest.approx(0.1)
    assert result.node_hours_out == pytest.approx(520 / 60)


@acting
def test_a_fault_that_lasts_no_time_still_ends_its_job(replay, settings):
    result = replay(settings, fault(RESTART, 80, 80))
    assert result.chip_hours_lost_by == minutes(redone=20, restarting=10)
    assert result.counts == Counts(faults=1, job_restarts=1)


def test_a_code_stays_until_the_last_of_its_overlapping_faults_ends(replay):
    result = replay(SLURM, fault(SEPARATE, 80, 100), fault(SEPARATE, 90, 200))
    assert result.chip_hours_lost_by == minutes(redone=20, waiting=120, restarting=10)
    assert result.counts.faults == 2


def test_a_link_that_stays_down_holds_its_chip_and_stops_no_job(replay):
    result = replay(SLURM, fault(LINK, 80, 140))
    assert (result.goodput, result.counts.holds) == (1, 1)
    # The policy raises it after 20 s, and lets go 60 s after it has cleared.
    assert result.node_hours_out == pytest.approx((3600 - 20 + 60) / 3600)


def test_a_switch_fault_hits_the_whole_node(replay):
    result = replay(BUILTIN, fault(SWITCH, device=None), jobs=2, job_chips=4, nodes=2)
    assert result.chip_hours_lost_by == minutes(redone=20, restarting=10)
    assert result.counts.faults == 1


@acting
def test_the_breaker_stops_resets_until_a_person_resumes(replay, settings):
    faults = [fault(RESTART, node=node) for node in ("n2", "n3", "n4")]
    result = replay(settings, *faults, nodes=4, jobs=4, reset_mends_percent=100)
    assert (result.counts.breaker_trips, result.counts.resets) == (1, 3)
    assert result.chip_hours_lost_by == minutes(24, redone=20, waiting=32, restarting=10)


def test_with_no_scheduler_the_chips_are_mended_by_the_time_a_person_comes(replay):
    settings = f"{OBSERVING}{BUILTIN}no-scheduler = true"
    result = replay(settings, fault(RESTART), reset_mends_percent=100)
    assert result.chip_hours_lost_by == minutes(redone=20, stopped=30, restarting=10)
    assert result.counts == Counts(faults=1, resets=1, job_restarts=1, interventions=1)


@acting
def test_a_kept_chip_waits_for_its_release(replay, settings):
    result = replay(settings + "keep-held = true", fault(RESTART), reset_mends_percent=100)
    assert result.chip_hours_lost_by == minutes(redone=20, waiting=30, restarting=10)


def test_a_reset_that_outlasts_the_controllers_patience_counts_once(replay):
    result = replay(SLURM, fault(RESTART), reset_mends_percent=100, reset_time_s=400)
    assert result.counts.resets == 1


@acting
def test_a_job_that_is_blamed_for_its_faults_is_started_again_by_a_person(replay, settings):
    faults = [
        fault(BUSINESS, at, at + 0.1, device=chip) for at in (80, 95, 110) for chip in range(3)
    ]
    result = replay(settings, *faults)
    assert (result.counts.job_restarts, result.counts.interventions) == (3, 1)
    # It works from minute 90 to 95, from 105 to 110, and from 150.
    assert result.chip_hours_lost == pytest.approx(8 * (150 - 60) / 60)


@acting
def test_a_policy_that_ignores_a_fault_does_not_undo_it(replay, settings, tmp_path):
    (tmp_path / "faultCode.json").write_text(json.dumps({"NotHandleFaultCodes": [SEPARATE]}))
    settings += f"[agent]\npolicy = '{tmp_path}'"
    result = replay(settings, fault(SEPARATE), nodes=2)
    assert result.chip_hours_lost_by == minutes(redone=20, stopped=30, restarting=10)
    assert result.counts.holds == 0
    assert replay(settings, fault(SEPARATE), harmless={SEPARATE}).goodput == 1


def test_a_policy_that_aborts_for_a_harmless_fault_pays_for_it(replay):
    assert replay(SLURM, fault(SEPARATE), nodes=2, harmless={SEPARATE}).chip_hours_lost == 4


def test_a_fault_that_a_recorded_reset_ended_would_have_waited_for_a_person(replay):
    mended = fault(RESTART, 80, 81, mended_by_reset=True)
    assert replay(OBSERVING, mended).chip_hours_lost_by == minutes(
        redone=20, stopped=30, waiting=2, restarting=10
    )
    assert replay(SLURM, mended, reset_mends_percent=0).counts.failed_resets == 0


def storm(seed, nodes, count):
    chance = random.Random(seed)
    codes = [RESTART, RESTART, SEPARATE, FREE, LINK, BUSINESS, REQUEST]
    for _ in range(count):
        start, length = chance.randrange(600), chance.choice([0, 1, 10, 100])
        node, device = f"n{chance.randrange(nodes) + 1:02}", chance.randrange(2) * 7
        yield fault(chance.choice(codes), start, start + length, node, device)


@pytest.mark.parametrize("seed", range(3))
def test_the_builtin_scheduler_and_a_cluster_manager_agree_on_jobs_of_whole_nodes(replay, seed):
    faults = list(storm(seed, 8, 25))
    slurm, builtin = (
        replay(each, *faults, nodes=20, jobs=4, job_chips=16) for each in (SLURM, BUILTIN)
    )
    assert slurm.counts.resets and slurm.counts.job_restarts
    assert slurm.counts == builtin.counts
    assert slurm.chip_hours_lost_by == pytest.approx(builtin.chip_hours_lost_by)


@pytest.mark.parametrize("settings", [SLURM, OBSERVING], ids=["acting", "observing"])
@pytest.mark.parametrize("seed", range(4))
def test_the_short_cuts_change_no_figure(configure, monkeypatch, settings, seed):
    scenario = scenario_of(storm(seed, 10, 30), nodes=12, jobs=14, job_chips=6)
    quick = Replay(scenario, configure(settings)).run()
    assert sum(quick.chip_hours_lost_in) == pytest.approx(quick.chip_hours_lost)
    assert 0 < quick.goodput < 1

    monkeypatch.setattr(focus.JobsOfNote, "prune", lambda self: None)
    monkeypatch.setattr(schedulers, "_concerns_schedulers", lambda *_: True)
    monkeypatch.setattr(focus, "_CALM", ())
    monkeypatch.setattr(focus.JobsOfNote, "ended", lambda *_: None)
    monkeypatch.setattr(repair_planner, "concerns_repair", lambda *_: True)
    monkeypatch.setattr(repair_planner, "concerns_isolation", lambda *_: True)
    monkeypatch.setattr(scheduler_planner, "concerns_moves", lambda *_: True)
    monkeypatch.setattr(
        focus.JobsOfNote, "placed", lambda self, job, _: self._names.setdefault(job)
    )
    monkeypatch.setattr(room.FreeChips, "_enough", lambda *_: None)
    broker = MemoryBus()
    monkeypatch.setattr(
        Simulation, "_store", lambda sim, draft, role: broker.publish(draft, sim.now, role)
    )
    thorough = Replay(scenario, configure(settings))
    thorough.sim.troubled.update(scenario.inventories)
    monkeypatch.setattr(thorough.sim, "_note_trouble", lambda node: None)
    result = thorough.run()
    assert result.counts == quick.counts
    assert result.chip_hours_lost_by == pytest.approx(quick.chip_hours_lost_by)


def calls_for_one_fault(settings, fault, nodes):
    """Count the calls of each function, from the fault's start, in a fleet that is 90% busy."""
    scenario = scenario_of([fault], nodes=nodes, jobs=nodes * 9 // 10, reset_mends_percent=100)
    calls, before = Counter(), sys.getprofile()

    def count(frame, event, argument):
        calls[frame.f_code.co_qualname] += event == "call"

    try:
        result = Replay(scenario, settings).run(lambda: sys.setprofile(count))
    finally:
        sys.setprofile(before)
    assert result.counts.job_restarts == 1
    return calls


@pytest.mark.parametrize(
    ("settings", "code", "of_scheduler", "of_repairs"),
    [(OBSERVING, RESTART, 5, 6), (SLURM, SEPARATE, 6, 4), (SLURM, RESTART, 12, 8),
     (BUILTIN, RESTART, 13, 8)],
    ids=["observed", "separated", "reset", "builtin"],
)  # fmt: skip
def test_a_fault_takes_few_passes(configure, settings, code, of_scheduler, of_repairs):
    calls = calls_for_one_fault(configure(settings), fault(code, node="a"), 4)
    assert 0 < calls["SchedulerPlanner.decide"] <= of_scheduler
    assert 0 < calls["RepairPlanner.decide"] <= of_repairs
    # The fault never gets past a reset.
    assert calls["NodeRepair.__init__"] == calls["Isolator.__init__"] == 0
    assert calls["check_attempt"] <= 1  # while its new attempt has no orders yet


@pytest.mark.parametrize("settings", [SLURM, OBSERVING], ids=["acting", "observing"])
def test_a_fault_costs_no_more_in_a_larger_fleet(configure, monkeypatch, settings):
    monkeypatch.setattr(Workload, "finish", lambda self: None)  # it adds up every job, once
    _, small, large = (
        calls_for_one_fault(configure(settings), fault(RESTART, node="a"), nodes).total()
        for nodes in (100, 100, 300)  # the first fills the caches
    )
    assert large <= 1.02 * small


def test_a_settings_file_means_what_it_does_to_the_daemons(configure, monkeypatch):
    monkeypatch.setenv("FTBUS_RESET_CONTROLLER_BUDGET", "9")
    reset = configure("url = 'tcp://head:7420'\n[reset-controller]\ncool_down = '5m'").reset
    assert reset == dataclasses.replace(configurations([], None)[0].reset, cool_down_s=300)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("[reset-controller]\nbudgit = 1", "did you mean budget"),
        (BUILTIN + "only = 'rack=r7'", "selects no node"),
        (OBSERVING + BUILTIN, "where no scheduler does"),
        (BUILTIN + "[scheduler]\nonly = 'n1'", "acts on n2"),
    ],
)
def test_settings_that_cannot_work_are_refused(configure, settings, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        check_fit(configure(settings), scenario_of([fault(RESTART)], nodes=2).inventories)


@pytest.mark.parametrize(
    ("assumed", "complaint"),
    [({"nodes": 1}, "has 2 nodes"), ({"jobs": 3}, "3 x 8 chips"), ({"chips": 4}, "device 5")],
)
def test_assumptions_that_do_not_fit_the_history_are_refused(assumed, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        scenario_of([fault(RESTART), fault(RESTART, node="n2", device=5)], **assumed)
