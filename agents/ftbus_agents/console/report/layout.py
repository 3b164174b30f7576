"""Puts a report into words and tables, which the terminal and the page both show. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ftbus.cli.text import span
from ftbus_agents.console.phrases import counted
from ftbus_agents.console.report.figures import (
    CodeTally,
    Durations,
    FleetReport,
    GroupTally,
    PeriodFigures,
)
from ftbus_agents.console.report.period import local, zoned_period

TITLE = "Reliability report"
UNKNOWN = "n/a"
_COSTS_NOTE = "costs in chip-hours"
_MOST_ROWS, _MOST_GAPS, _MOST_CODES = 10, 5, 3
_KINDS = {
    "chip": "Chip fault",
    "node": "Node fault",
    "outage": "Shared outage",
    "unreadable": "Unreadable chip",
    "lost-node": "Lost node",
    "job": "Job's own error",
    "slow-rank": "Slow rank",
}


class KeyFigure(NamedTuple):
    """One of the figures at the top, with a line that says what it rests on."""

    label: str
    value: str
    note: str


class NumberCell(NamedTuple):
    """A cell with a number, whose size a bar can show."""

    text: str
    size: float


class ReportColumn(NamedTuple):
    title: str
    holds: Literal["text", "node", "job", "code", "die", "number", "bar"] = "text"


@dataclass(frozen=True, slots=True)
class ReportTable:
    """A section of the report."""

    id: str
    title: str
    note: str
    columns: Sequence[ReportColumn]
    rows: Sequence[Sequence[str | NumberCell]]


def title(report: FleetReport) -> str:
    first, last = local(report.since), local(report.until)
    is_month = f"{first:%d %X}" == f"{last:%d %X}" == "01 00:00:00"
    name = f"{first:%Y-%m}" if is_month and (last - first).days <= 31 else None
    return f"{TITLE} for {name}" if name else TITLE


def subtitle(report: FleetReport) -> str:
    nodes = round(report.figures.mean_nodes) if report.figures else 0
    fleet = f", with {counted(nodes, 'node')} on average" if nodes else ""
    return zoned_period(report.since, report.until) + fleet


def cautions(report: FleetReport) -> list[str]:
    """Say which parts of the period have no data, and what else the figures may lack."""
    said = [
        f"No data from {zoned_period(each.start, each.end)}: {each.reason}."
        for each in report.no_data[:_MOST_GAPS]
    ]
    if (more := len(report.no_data) - _MOST_GAPS) > 0:
        said.append(f"--json lists {counted(more, 'more period')} with no data.")
    if report.no_data and report.figures:
        share = _percent(report.covered_s / (report.until - report.since))
        said[-1] += f" The figures cover {span(report.covered_s)}, or {share} of the period."
    return said + report.warnings


def key_figures(figures: PeriodFigures) -> list[KeyFigure]:
    share, over = figures.share_without_person, counted(figures.failures_over, "failure")
    still_open = f", {figures.still_open:,} still open" * bool(figures.still_open)
    incidents = f"of {counted(figures.incidents, 'incident')}{still_open}"
    per_node = f"or {_long_span(figures.node_mtbf_s)} for each node" * bool(figures.node_mtbf_s)
    alone = f"{figures.needed_no_person:,} of {over} that ended" if share is not None else ""
    stopped = f"and {hours(figures.jobs_stopped)} in stopped jobs"
    return [
        KeyFigure("Failures", f"{figures.failures:,}", incidents),
        KeyFigure(
            "MTBF", _long_span(figures.mtbf_s), per_node if figures.failures else "no failure"
        ),
        KeyFigure("Needed no person", _percent(share), alone or "no failure has ended"),
        KeyFigure("Chip-hours out of service", hours(figures.out_of_service), stopped),
    ]


def _percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _long_span(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds / 86400:,.0f} d" if seconds >= 100 * 86400 else span(seconds)


def hours(chip_hours: float) -> str:
    if 0 < chip_hours < 0.1:
        return "<0.1"
    return f"{chip_hours:,.{1 if 0 < chip_hours < 1000 else 0}f}"


def tables(figures: PeriodFigures) -> Iterator[ReportTable]:
    """Yield the sections that have something to show."""
    sections = (
        _times(figures),
        _causes(figures.by_kind),
        _by_code(figures.by_code),
        _breakdown("Source", figures.by_source),
        _breakdown("Rack", figures.by_rack),
        _jobs(figures),
        _nodes(figures),
        _chips(figures),
    )
    return (each for each in sections if each.rows)


def _times(figures: PeriodFigures) -> ReportTable:
    def row(name: str, meaning: str, times: Durations) -> list[str]:
        spans = map(_long_span, (times.median_s, times.mean_s, times.longest_s))
        return [name, *spans, f"{times.count:,}", meaning]

    rows = [
        row("Detect", "from the node's first sight until the bus knew", figures.time_to_detect),
        row("Recover", "from a job's stop until it ran again", figures.time_to_recover),
        row("Repair", "from chips leaving service until all were back", figures.time_to_repair),
    ]
    numbers = [ReportColumn(each, "number") for each in ("Median", "Mean", "Longest", "Cases")]
    columns = [ReportColumn("Time to"), *numbers, ReportColumn("Measured")]
    return ReportTable("times", "Response to failures", "", columns, rows * bool(figures.failures))


def _count(number: int) -> NumberCell:
    return NumberCell(f"{number:,}", number)


def _hours(chip_hours: float) -> NumberCell:
    return NumberCell(hours(chip_hours), chip_hours)


def _causes(kinds: list[GroupTally]) -> ReportTable:
    columns = [
        ReportColumn("Kind"),
        ReportColumn("Incidents", "number"),
        ReportColumn("Failures", "number"),
        ReportColumn("Out of service", "bar"),
        ReportColumn("In stopped jobs", "bar"),
    ]
    rows = [
        (_KINDS.get(e.name, e.name), _count(e.incidents), _count(e.failures), *_costs(e))
        for e in kinds
    ]
    note = "the two costs can overlap, so do not add them"
    return ReportTable("kinds", "Chip-hours lost, by cause", note, columns, rows)


def _costs(tally: GroupTally) -> tuple[NumberCell, NumberCell]:
    return _hours(tally.out_of_service), _hours(tally.jobs_stopped)


def _breakdown(
    what: str, tallies: Sequence[GroupTally], holds: Literal["text", "code"] = "text"
) -> ReportTable:
    if len(tallies) > _MOST_ROWS:
        tallies, rest = tallies[: _MOST_ROWS - 1], tallies[_MOST_ROWS - 1 :]
        others = GroupTally(f"({len(rest):,} others)", sum(each.incidents for each in rest))
        others.out_of_service = sum(each.out_of_service for each in rest)
        others.jobs_stopped = sum(each.jobs_stopped for each in rest)
        # With no bar, since it would dwarf those that it is to be compared with.
        last = [(others.name, NumberCell(f"{others.incidents:,}", 0), *_costs(others))]
    else:
        last = []
    columns = [
        ReportColumn(what, holds),
        ReportColumn("Incidents", "bar"),
        ReportColumn("Out of service", "number"),
        ReportColumn("In stopped jobs", "number"),
    ]
    rows = [(each.name, _count(each.incidents), *_costs(each)) for each in tallies] + last
    return ReportTable(f"{what.lower()}s", f"By {what.lower()}", _COSTS_NOTE, columns, rows)


def _by_code(codes: list[CodeTally]) -> ReportTable:
    table = _breakdown("Code", codes, "code")
    said = {e.name: ": ".join(filter(None, (e.level, e.description))) for e in codes}
    columns = [*table.columns, ReportColumn("Latest report")]
    rows = [(*row, said.get(str(row[0]), "")) for row in table.rows]
    return replace(table, columns=columns, rows=rows)


def _codes(codes: list[str]) -> str:
    more = len(codes) - _MOST_CODES
    return ", ".join(codes[:_MOST_CODES]) + f" +{more}" * (more > 0)


def _jobs(figures: PeriodFigures) -> ReportTable:
    columns = [
        ReportColumn("Job", "job"),
        ReportColumn("Times stopped", "bar"),
        ReportColumn("Chip-hours lost", "number"),
    ]
    jobs = figures.jobs_hit[:_MOST_ROWS]
    rows = [(each.name, _count(each.incidents), _hours(each.jobs_stopped)) for each in jobs]
    return ReportTable("jobs", "Jobs hit most", "", columns, rows)


def _nodes(figures: PeriodFigures) -> ReportTable:
    columns = [
        ReportColumn("Node", "node"),
        ReportColumn("Rack"),
        ReportColumn("Failures", "bar"),
        ReportColumn("Incidents", "number"),
        ReportColumn("Out of service", "number"),
        ReportColumn("Codes", "code"),
    ]
    rows = [
        (
            each.name, each.rack or "", _count(each.failures), _count(each.incidents),
            _hours(each.out_of_service), _codes(each.codes),
        )
        for each in figures.worst_nodes[:_MOST_ROWS]
    ]  # fmt: skip
    return ReportTable("nodes", "Worst nodes", _COSTS_NOTE, columns, rows)


def _chips(figures: PeriodFigures) -> ReportTable:
    columns = [
        ReportColumn("Node", "node"),
        ReportColumn("Chip", "number"),
        ReportColumn("Die id", "die"),
        ReportColumn("Failures", "number"),
        ReportColumn("Incidents", "number"),
        ReportColumn("Latest", "number"),
        ReportColumn("Codes", "code"),
    ]
    rows = [
        (
            each.node, str(each.device), each.die_id or "unknown", _count(each.failures),
            _count(each.incidents), f"{local(each.last):%Y-%m-%d}", _codes(each.codes),
        )
        for each in figures.worst_chips[:_MOST_ROWS]
    ]  # fmt: skip
    return ReportTable("chips", "Worst chips", "with the die that had the fault", columns, rows)
