"""Every figure, against the history in rig.py."""

import pytest
from msgspec.structs import astuple

from ftbus.incidents.summary import DataGap
from ftbus_agents.console.report import layout
from ftbus_agents.console.report.figures import Durations, make_report
from tests.report.rig import HOUR, START, followed, ten_days


def at(hour):
    return START + hour * HOUR


@pytest.fixture
def history(zone):
    zone("UTC")
    return followed(ten_days().bus.events, at(300))


@pytest.fixture
def figures(history):
    return make_report(history, (at(0), at(240))).figures


def rows(tallies):
    return [astuple(each) for each in tallies]


def test_counts_and_mtbf_go_by_the_time_that_has_data(history, figures):
    assert (figures.incidents, figures.failures, figures.still_open) == (7, 5, 1)
    assert make_report(history, (at(0), at(240))).covered_s == 216 * HOUR
    assert figures.mtbf_s == 216 * HOUR / 5
    assert (figures.mean_nodes, figures.node_mtbf_s) == (3.5, (3 * 216 + 108) * HOUR / 5)


def test_the_times_to_detect_recover_and_repair(figures):
    assert figures.time_to_detect == Durations(5, (2 + 4 + 6 + 20 + 8) / 5, 6, 20)
    assert figures.time_to_recover == Durations(1, 2 * HOUR, 2 * HOUR, 2 * HOUR)
    assert figures.time_to_repair == Durations(4, (1 + 10 + 4 + 4) * HOUR / 4, 4 * HOUR, 10 * HOUR)


def test_the_share_that_needed_no_person_leaves_out_what_is_open(history, figures):
    assert (figures.needed_no_person, figures.failures_over) == (2, 4)
    assert figures.share_without_person == 0.5
    over = [each.person for each in history.incidents[:-1] if each.is_failure]
    assert over == ["", "paged", "no automatic remedy", ""]


def test_each_breakdown_adds_up_and_counts_an_idle_chip_once(figures):
    assert (figures.out_of_service, figures.jobs_stopped) == (4 + 10 + 32 + 16 + 10, 32 + 4)
    # name, incidents, failures, chip-hours out of service, and in stopped jobs
    assert rows(figures.by_kind) == [
        ("chip", 4, 3, 24, 32), ("node", 1, 1, 32, 0), ("lost-node", 1, 1, 16, 0),
        ("job", 1, 0, 0, 4),
    ]  # fmt: skip
    assert rows(figures.by_source) == [
        ("dcmi", 4, 3, 24, 32), ("kernel", 1, 1, 32, 0), ("broker", 1, 1, 16, 0),
        ("ranks", 1, 0, 0, 4),
    ]  # fmt: skip
    assert rows(figures.by_rack) == [("r1", 4, 3, 24, 32), ("r2", 3, 2, 48, 4)]
    assert rows(figures.by_code)[3][5:] == ("SeparateNPU", "HBM 多比特错误")
    assert [each[:5] for each in rows(figures.by_code)] == [
        ("io-error", 1, 1, 32, 0), ("agent-lost", 1, 1, 16, 0), ("80CB8009", 1, 1, 10, 0),
        ("80E01801", 1, 1, 10, 0), ("80E18005", 1, 1, 4, 32), ("80E18405", 1, 0, 0, 0),
        ("crash", 1, 0, 0, 4),
    ]  # fmt: skip


def test_the_worst_nodes_chips_and_jobs_with_the_die_of_that_time(figures):
    assert rows(figures.worst_nodes) == [
        ("n1", 3, 2, 14, 32, "r1", ["80E18005", "80E01801", "80E18405"]),
        ("n3", 2, 2, 48, 0, "r2", ["io-error", "agent-lost"]),
        ("n2", 1, 1, 10, 0, "r1", ["80CB8009"]),
    ]
    assert rows(figures.worst_chips) == [
        ("n1", 3, "n1-3-old", at(30), at(50), 2, 2, ["80E18005", "80E01801"]),
        ("n2", 0, "n2-0-old", at(230), at(230), 1, 1, ["80CB8009"]),
        ("n1", 3, "n1-3-new", at(70), at(70), 1, 0, ["80E18405"]),
    ]
    assert rows(figures.jobs_hit) == [("llama", 1, 32), ("bert", 1, 4)]


def test_an_incident_counts_where_it_began_and_its_cost_where_that_fell(history):
    later = make_report(history, (at(240), at(300))).figures
    assert (later.incidents, later.mtbf_s, later.share_without_person) == (0, None, None)
    assert rows(later.by_kind) == [("chip", 0, 0, 60, 0)]
    halves = [make_report(history, each).figures for each in [(at(0), at(30)), (at(30), at(31))]]
    assert [(each.incidents, each.jobs_stopped) for each in halves] == [(0, 0), (1, 16)]


def test_days_with_no_data_are_not_days_with_no_incident(history):
    report = make_report(history, (at(0), at(240)))
    assert report.no_data == [DataGap(at(0), at(24), "before the bus's first event")]
    assert [each.incidents for each in report.slices] == [None, 1, 2, 0, 2, 0, 1, 0, 0, 1]
    assert layout.cautions(report) == [
        "No data from 2026-03-01 00:00 to 2026-03-02 00:00 UTC+00:00: before the bus's first "
        "event. The figures cover 9.0 d, or 90% of the period."
    ]
    before = make_report(history, (at(-240), at(0)))
    assert (before.figures, before.covered_s) == (None, 0)
    assert {each.incidents for each in before.slices} == {None}


def test_a_gap_in_the_middle_counts_for_neither_mtbf_nor_cost(history):
    history.coverage.gaps.append(DataGap(at(55), at(65), "restored"))
    figures = make_report(history, (at(0), at(240))).figures
    assert (figures.mtbf_s, figures.out_of_service) == (206 * HOUR / 5, 72 - 5)
