"""Renders a backtest as one HTML file, which has no scripts and fetches nothing."""

import html
from itertools import accumulate

from ftbus.cli.text import escape_controls, span
from ftbus_agents.console import charts
from ftbus_agents.drills.backtest.accounting import PERIODS
from ftbus_agents.drills.backtest.report import LOSSES, BacktestReport, settings_of
from ftbus_agents.drills.backtest.statements import statements

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 860px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word; }
h2 { font-size: 1.15em; margin: 1.8em 0 .4em; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .25em .6em; border-bottom: 1px solid #ddd; text-align: left;
         vertical-align: top; }
tbody th { font-weight: normal; white-space: nowrap; }
thead th { border-bottom: 2px solid #1a1a1a; overflow-wrap: anywhere; }
.figures :is(td, thead th) { text-align: right; font-variant-numeric: tabular-nums; }
.part th { padding-left: 2em; }
.part, .note { color: #555; }
.legend span { margin-right: 2em; }
"""


def render(report: BacktestReport) -> str:
    source = _escape(report.source)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ftbus backtest: {source}</title>
<style>{_STYLE}{charts.STYLE}</style>
{charts.DEFINITIONS}
<h1>ftbus backtest</h1>
<p>{_escape(report.headline)}
The figures are a model's: read them with its <a href="#assumptions">assumptions</a>.</p>
{_figures(report)}
<p class="note">Goodput is the share of the jobs' chip-hours that went into work that was kept.
The rest is lost. A node is out of service while ftbus holds any chip of it, or a person has
drained it.</p>
{_charts(report)}
<h2>Configurations</h2>
{_configurations(report)}
<h2 id="assumptions">Assumptions</h2>
{_assumptions(report)}
</html>
"""


def _figures(report: BacktestReport) -> str:
    rows = (_row(each.label, *each.cells, is_part=each.is_part) for each in report.rows())
    return _table(["", *report.names, "change"], list(rows), "figures")


def _configurations(report: BacktestReport) -> str:
    first, second = (settings_of(each.configuration) for each in report.runs)
    rows = [_row(each, first[each] or "defaults", second[each] or "defaults") for each in first]
    return _table(["daemon", *report.names], rows)


def _assumptions(report: BacktestReport) -> str:
    rows = [_row(each.flag or "", each.text) for each in statements(report.scenario)]
    return _table(["set by", "assumed"], rows)


def _charts(report: BacktestReport) -> str:
    results, duration_s = [each.result for each in report.runs], report.scenario.duration_s
    totals = (accumulate(each.chip_hours_lost_in, initial=0.0) for each in results)
    lost = [[(at / PERIODS, hours) for at, hours in enumerate(each)] for each in totals]
    out = [
        [((at + 0.5) / PERIODS, nodes) for at, nodes in enumerate(each.nodes_out_in)]
        for each in results
    ]
    causes = {
        LOSSES[loss]: [each.chip_hours_lost_by[loss] for each in results] for loss in report.losses
    }
    faults = [0] * PERIODS
    for fault in report.scenario.faults:
        faults[min(int(fault.start_s / duration_s * PERIODS), PERIODS - 1)] += 1
    period, for_lines = span(duration_s / PERIODS), _legend(report, for_bars=False)
    return "\n".join(
        (
            f"<h2>{(title := 'Chip-hours lost so far')}</h2>{for_lines}",
            charts.lines(title, lost, duration_s),
            f"<h2>{(title := 'Chip-hours lost, by cause')}</h2>{_legend(report, for_bars=True)}",
            charts.bars(title, causes),
            f"<h2>{(title := f'Nodes out of service, mean of each {period}')}</h2>{for_lines}",
            charts.lines(title, out, duration_s),
            f"<h2>{(title := f'Faults that began in each {period}')}</h2>",
            charts.columns(title, faults, duration_s),
        )
    )


def _legend(report: BacktestReport, *, for_bars: bool) -> str:
    keys = (
        f"<span>{charts.key(at, for_bars=for_bars)}{_escape(name)}</span>"
        for at, name in enumerate(report.names)
    )
    return f'<p class="legend">{" ".join(keys)}</p>'


def _table(columns: list[str], rows: list[str], style: str = "") -> str:
    head = "".join(f'<th scope="col">{_escape(each)}</th>' for each in columns)
    return "\n".join((f'<table class="{style}"><thead><tr>{head}</tr></thead>', *rows, "</table>"))


def _row(label: str, *cells: str, is_part: bool = False) -> str:
    data = "".join(f"<td>{_escape(each)}</td>" for each in cells)
    return f'<tr class="{"part" * is_part}"><th scope="row">{_escape(label)}</th>{data}</tr>'


def _escape(text: str) -> str:
    return html.escape(escape_controls(text))
