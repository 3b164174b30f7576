"""Periods, the CSV and the HTML file."""

import csv
import io
from datetime import UTC, datetime

import pytest

import ftbus
from ftbus.incidents.summary import FaultSummary
from ftbus_agents.console.report import page
from ftbus_agents.console.report.figures import make_report
from ftbus_agents.console.report.period import read_period, slices, zoned_period
from ftbus_agents.console.report.spreadsheet import as_csv
from tests.console.rig import allocation
from tests.report.rig import HOUR, START, History, followed, ten_days

NOW = datetime(2026, 12, 31, 20, tzinfo=UTC).timestamp()  # it is next year in China


@pytest.mark.parametrize(
    ("asked", "period"),
    [
        ((None, None, None), "2026-12-02 04:00 to 2027-01-01 04:00"),
        ((None, None, "last"), "2026-12-01 00:00 to 2027-01-01 00:00"),
        ((None, None, "this"), "2027-01-01 00:00 to 2027-01-01 04:00"),
        ((None, None, "2024-02"), "2024-02-01 00:00 to 2024-03-01 00:00"),
        (("2026-11-01", "2026-11-30", None), "2026-11-01 00:00 to 2026-12-01 00:00"),
        (("2026-07", "2026-09", None), "2026-07-01 00:00 to 2026-10-01 00:00"),
        (("2026-11-01T00:00Z", "12h", None), "2026-11-01 08:00 to 2026-12-31 16:00"),
        ((None, "2026-06-30 12:00", None), "2026-05-31 12:00 to 2026-06-30 12:00"),
    ],
)
def test_a_period_goes_by_the_local_calendar(zone, asked, period):
    zone("CST-8")
    assert zoned_period(*read_period(*asked, NOW)) == f"{period} UTC+08:00"


@pytest.mark.parametrize(
    "asked",
    [
        *((each, None, None) for each in ("2026", "", "2026-13", "2026-02-30", "9999999999d")),
        ("2030-01-01", None, None), ("0001-01-01", None, None), ("1d", "2d", None),
        ("2026-03-01+08:00", None, None), ("1d", None, "last"), (None, None, "March"),
        (None, "9999-12-31", None),
    ],
)  # fmt: skip
def test_a_senseless_period_is_refused(asked):
    with pytest.raises(ftbus.InvalidInput):
        read_period(*asked, NOW)


def test_a_change_of_the_clocks_shows_in_the_period_and_its_days(zone):
    zone("CET-1CEST,M3.5.0,M10.5.0/3")
    period = read_period(None, None, "2026-03", NOW)
    assert zoned_period(*period) == "2026-03-01 00:00 UTC+01:00 to 2026-04-01 00:00 UTC+02:00"
    unit, days = slices(*period)
    hours = {label: (end - start) / HOUR for label, (start, end) in days}
    assert (unit, len(hours), hours["03-28"], hours["03-29"]) == ("day", 31, 24, 23)


@pytest.mark.parametrize("hours", [0.001, 1.9, 30, 24 * 60, 24 * 100, 24 * 400, 24 * 9000])
def test_the_slices_of_any_period_are_few_and_leave_nothing_out(hours):
    _, parts = slices(start := NOW - hours * HOUR, NOW)
    edges = [each for _, period in parts for each in period]
    assert len(parts) <= 121 and [start, *edges[1::2]] == [*edges[::2], NOW]


def csv_rows(history, now):
    data = as_csv(history.incidents, now)
    assert data.startswith(b"\xef\xbb\xbf") and data.endswith(b"\r\n")
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def test_the_csv_has_a_row_for_each_incident(zone):
    zone("CST-8")
    rows = csv_rows(followed(ten_days().bus.events, now := START + 300 * HOUR), now)
    assert list(rows[0].values())[1:] == [
        "2026-03-02 14:00:00", "2026-03-02 16:00:00", "UTC+08:00", "chip", "yes", "dcmi",
        "0x80E18005", "RestartNPU", "n1", "r1", "3", "n1-3-old", "", "", "", "llama", "2.0",
        "7200.0", "3600.0", "4.0", "32.0", "reset", "no",
    ]  # fmt: skip
    assert (len(rows), rows[1]["description"]) == (7, "HBM 多比特错误")
    assert (rows[-1]["ended"], rows[-1]["chip_hours_out_of_service"]) == ("", "70.0")


def named(name):
    past = History()
    past.node(0, name, name)
    past.say(0, allocation(name, name, [0]))
    past.fault(0, name, description=name, job=name, attempt="1")
    return followed(past.bus.events, START + HOUR)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((each, each) for each in ("n1", '节点,"一"', "marvin-1b", "deck")),
        *((each, f"'{each}") for each in ("=1+1", "+1", "-1", "@SUM(1)", " =1", "＝1", "007")),  # noqa: RUF001
        *((each, f"'{each}") for each in ("12345678901234567890", "1E5", "3-4", "dec-1", "TRUE")),
        ("a;=1+1", "a;'=1+1"),
    ],
)
def test_a_spreadsheet_takes_every_name_as_text(name, cell):
    [row] = csv_rows(named(name), START + HOUR)
    assert {row[each] for each in ("node", "rack", "jobs", "description")} == {cell}


def test_a_die_id_can_be_copied_from_the_csv_as_it_is():
    dies = ["11E7D4F3-1834F3D8-4E5CEA93-FA2C705A-2BA88975", "-".join(["00000000"] * 5)]
    history = followed(ten_days().bus.events, now := START + 300 * HOUR)
    faults = history.incidents[0].faults
    faults[0].die_id = dies[0]
    faults.append(FaultSummary("80E01801", "dcmi", node="n3", rack="r2", device=0, die_id=dies[1]))
    row = csv_rows(history, now)[0]
    assert (row["die_id"], row["rack"]) == (dies[0], "(several)")
    assert row["other_faults"] == f"n3 chip 0 80E01801 die {dies[1]}"


def test_names_stay_text_in_a_page_that_needs_nothing_else():
    html = page.document(make_report(named("<img src=x>\u202e"), (START, START + HOUR)))
    assert "&lt;img src=x&gt;\\u202e" in html
    assert not any(
        each in html for each in ("<img", "<script", "<link", "http:", "https:", "\u202e")
    )
