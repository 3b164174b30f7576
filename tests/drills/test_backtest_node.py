"""The backtest beyond the chips: a node's faults, the ladder, repeats, and recovery in place.

The figures are worked out by hand, under the assumptions of test_backtest_replay.py.
"""

import json
import math
from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus_agents.drills.backtest import kinds
from ftbus_agents.drills.backtest.history import RecordedFault
from ftbus_agents.drills.backtest.reading import read_history
from ftbus_agents.drills.backtest.scenario import Assumptions, build_scenario
from tests.drills.test_backtest_command import Export, T
from tests.drills.test_backtest_replay import (  # noqa: F401
    BUILTIN,
    RESTART,
    SEPARATE,
    SLURM,
    acting,
    configure,
    fault,
    minutes,
    replay,
)

# ruff: noqa: F811
KUBERNETES = SLURM.replace("slurm", "kubernetes")
REMEDIES = "[remedies]\nreboot = ['false']\nburn_in = [['false']]\n"


@pytest.fixture
def health(tmp_path):
    def health(text=""):
        (tmp_path / "health.toml").write_text(text)
        return f"[agent]\nhealth = '{tmp_path / 'health.toml'}'\n"

    return health


def described(words, start_min=80, end_min=300):
    kind = kinds.kind_of(words)
    finding = kinds.finding_of(kind, words, None)
    more = {"finding": finding, "sources": (kind.source,), "stops_jobs": kind.stops_jobs}
    return fault("", start_min, end_min, device=None, **more)


def trace_of(tmp_path, words, first_day=0):
    events = [
        {"node_id": "a", "event_time": first_day + at + days, "event_type": f"fault_{edge}",
         "fault_type": dict(zip(("Class", "Desc"), each.split(": "), strict=True))}
        for at, each in enumerate(words)
        for edge, days in (("start", 0), ("end", 0.5))
    ]  # fmt: skip
    (tmp_path / "trace.json").write_text(json.dumps(events))
    return read_history(tmp_path / "trace.json", 8)


def test_each_code_of_the_table_has_a_builtin_rule():
    codes = {each.code for each in kinds._KINDS.values()} - {""}
    assert codes and codes <= set(kinds.builtin_rules().codes())


@pytest.mark.parametrize("first_day", [0, 13_000, -40])
def test_a_trace_starts_at_its_first_event_and_its_faults_keep_their_kinds(tmp_path, first_day):
    words = ["Fan: Speed Critical", "GPU: GPU Lost", "Unknown Error: Unknown Error", "New: Thing"]
    scenario = build_scenario(trace_of(tmp_path, words, first_day), Assumptions())
    assert scenario.duration_s == pytest.approx(3.5 * 86400)
    assert scenario.seen_by == {"chips": 2, "bmc": 1, "none": 1}
    assert [each.code for each in scenario.faults] == ["", RESTART, "", RESTART]
    fan = scenario.faults[0].finding
    assert (fan.code, fan.impact, fan.remedy) == ("bmc/failed/fan", "avoid", "repair")


def test_an_export_gives_its_node_faults_and_no_time_before_its_first_event(tmp_path):
    export, node = Export(), catalog.node
    part = {"source": "kernel", "component": "disk/sda", "code": "disk/io-error"}
    export.fault(0, began=-T)
    for at, impact in ((10, "note"), (20, "drain")):
        found = node.NodeFault(impact=impact, first=T + 10, **part)
        export.say(at, node.NODE_FAULT, found, condition="disk")
    export.say(30, node.NODE_RECOVERED, node.NodeRecovery(**part), condition="disk", closes=True)
    # This node's clock was never set.
    unset = json.loads(export.lines[0]) | {"id": "x", "node": "n2", "time": "1970-01-01T00:01:00Z"}
    unset["stored"], unset["payload"]["first"] = json.loads(export.lines[2])["stored"], 55
    (tmp_path / "export").write_text("\n".join([*export.lines, json.dumps(unset)]))
    history = read_history(tmp_path / "export", 8)
    assert (history.start_s, history.end_s) == (T, T + 30)
    assert history.faults == [
        RecordedFault("n1", 3, RESTART, T, math.inf),
        RecordedFault("n1", None, "", T + 10, T + 30, finding=found, sources=("kernel",)),
        RecordedFault("n2", 3, RESTART, T + 15, math.inf),
    ]


CHECK = "[[check]]\nname = 'gid'\ncommand = ['false']\n"


@pytest.mark.parametrize(
    ("words", "text", "holds", "pages"),
    [
        ("CPU: Machine Check Exception", "at_most = 'drain'", 1, 1),
        ("CPU: Machine Check Exception", "at_most = 'avoid'", 0, 0),
        ("CPU: Machine Check Exception", "at_most = 'note'", 0, 0),
        ("Firmware: Wrong Version", CHECK, 1, 0),
        ("Firmware: Wrong Version", "at_most = 'note'\n" + CHECK, 0, 0),
        ("Firmware: Wrong Version", CHECK + "[[rule]]\ncode = 'check/gid'\nimpact = 'note'", 0, 0),
    ],
)
def test_a_health_file_lowers_a_grade_as_it_would_in_an_agent(
    replay, health, words, text, holds, pages
):
    counts = replay(health(text) + SLURM, described(words, end_min=85), nodes=2).counts
    assert (counts.holds, counts.pages) == (holds, pages)


@acting
def test_only_an_agent_with_the_source_sees_a_fault_of_the_node(replay, settings, health):
    machine_check = described("CPU: Machine Check Exception")
    for agent in ("", health("sources = ['bmc']")):
        unseen = replay(agent + settings, machine_check, nodes=2)
        assert unseen.chip_hours_lost_by == minutes(redone=20, stopped=30, restarting=10)
        assert (unseen.counts.holds, unseen.counts.pages) == (0, 0)
    seen = replay(health() + settings, machine_check, nodes=2)
    assert (seen.counts.holds, seen.counts.pages, seen.counts.interventions) == (1, 1, 0)
    assert seen.chip_hours_lost < unseen.chip_hours_lost
    regraded = health("[[rule]]\ncode = 'cpu/uncorrected'\nimpact = 'abort'")
    result = replay(regraded + settings, machine_check, nodes=2)
    assert result.chip_hours_lost_by == minutes(redone=20, restarting=10)


@acting
def test_a_reboot_and_its_burn_in_return_a_node_that_resets_do_not(replay, settings, health):
    ladder = f"{health(REMEDIES)}{settings}budget = 1\nremedies = 'reset,reboot'"
    result = replay(ladder, fault(RESTART), reset_mends_percent=0, reboot_mends_percent=100)
    assert result.chip_hours_lost_by == minutes(redone=20, waiting=2 + 10 + 15, restarting=10)
    counts = result.counts
    assert (counts.reboots, counts.burn_ins, counts.isolations, counts.pages) == (1, 1, 0, 0)


@acting
def test_a_fault_that_outlives_the_ladder_ends_with_its_repair(replay, settings, health):
    ladder = f"{health(REMEDIES)}{settings}budget = 1\nremedies = 'reset,reboot,power-cycle'"
    result = replay(ladder, fault(RESTART), reset_mends_percent=0, reboot_mends_percent=0)
    assert (result.counts.reboots, result.counts.isolations) == (2, 1)
    assert 220 + 15 <= 60 * result.node_hours_out <= 220 + 30 + 15


@acting
def test_a_node_that_is_held_for_its_incidents_stays_out(replay, settings):
    faults = [fault(SEPARATE, at, at + 5) for at in (80, 160, 240)]
    rule = f"{settings}flag-after = 1\nflagged = "
    reported, held = (replay(rule + each, *faults, nodes=4) for each in ("'report'", "'hold'"))
    assert (reported.counts.nodes_flagged, reported.counts.repeat_holds) == (1, 0)
    assert (held.counts.nodes_flagged, held.counts.repeat_holds) == (1, 1)
    assert (reported.node_hours_out, held.node_hours_out) == pytest.approx((15 / 60, 370 / 60))


@acting
@pytest.mark.parametrize(("nodes", "pages"), [(2, 2), (3, 1)])
def test_it_takes_as_many_nodes_to_make_an_outage_as_in_a_live_fleet(
    replay, settings, health, nodes, pages
):
    words = "Power Supply: Failure"
    faults = [replace(described(words), node=f"n{at + 1}") for at in range(nodes)]
    result = replay(health() + settings, *faults, fault(SEPARATE, 100, 101, "n4"), nodes=9)
    assert result.counts.pages == pages + 1


RECOVER = {"recover": True, "recover_time_s": 120, "step_time_s": 60, "nodes": 5, "job_chips": 16}


@pytest.mark.parametrize("settings", [BUILTIN, KUBERNETES], ids=["builtin", "kubernetes"])
def test_a_recovery_costs_its_time_and_a_step_and_its_spare_is_refilled(replay, settings):
    result = replay(settings, fault(SEPARATE), fault(SEPARATE, 90, node="n2"), **RECOVER)
    assert result.chip_hours_lost_by == minutes(16, recovering=6, spare=300)
    assert (result.counts.recoveries, result.counts.job_restarts) == (2, 0)
    assert result.chip_hours_wanted == 240


def test_with_no_spare_left_the_survivors_save_and_the_job_is_moved(replay):
    result = replay(SLURM, fault(SEPARATE), fault(SEPARATE, 90, node="n2"), **RECOVER)
    assert result.chip_hours_lost_by == minutes(
        16, recovering=3, spare=300, stopped=1, restarting=10
    )
    assert (result.counts.recoveries, result.counts.job_restarts) == (1, 1)


def test_a_fault_of_a_spare_costs_nothing_and_an_unseen_one_is_not_recovered_from(replay):
    result = replay(KUBERNETES, fault(SEPARATE, node="n3"), **RECOVER)
    assert result.chip_hours_lost_by == minutes(16, spare=300)
    result = replay(KUBERNETES, described("Unknown Error: Unknown Error"), **RECOVER)
    assert result.chip_hours_lost_by == minutes(16, spare=300, redone=20, stopped=30, restarting=10)


def test_an_evacuation_swaps_a_node_and_redoes_nothing(replay, health):
    result = replay(health() + KUBERNETES, described("CPU: Configuration Error"), **RECOVER)
    assert result.chip_hours_lost_by == minutes(16, recovering=2, spare=300)
    assert (result.counts.evacuations, result.counts.job_restarts) == (1, 0)
