"""Renders a report as HTML with no scripts and no inline styles, alone or for `ftbus web`."""

import html
from collections.abc import Callable
from importlib.resources import files

from ftbus.cli.text import escape_controls
from ftbus_agents.console import charts
from ftbus_agents.console.phrases import counted
from ftbus_agents.console.report import layout
from ftbus_agents.console.report.figures import FleetReport
from ftbus_agents.console.report.layout import NumberCell, ReportColumn, ReportTable

STYLE = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
# Gives the address of the page of a node, if it has one.
Linker = Callable[[str], str | None]

_TERMS = (
    "An <b>incident</b> is one fault with all that followed from it. It is a <b>failure</b> if it "
    "came from the hardware or its host, and took chips out of service or stopped a job. "
    "<b>MTBF</b> is the time that has data, divided by the failures. A chip is <b>out of "
    "service</b> while it may take no work and has none. A <b>stopped job</b> loses its chips "
    "until it runs again; work since its last checkpoint is not counted."
)


def document(report: FleetReport) -> str:
    """Return a file that needs nothing else."""
    return f"""<!doctype html>
<html lang="en" class="report-file">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_escape(layout.title(report))} · ftbus</title>
<style>{STYLE}</style>
<main>
<header><h1>{_escape(layout.title(report))}</h1><p>{_escape(layout.subtitle(report))}</p></header>
{body(report)}
</main>
</html>
"""


def body(report: FleetReport, link: Linker = lambda node: None) -> str:
    parts = [f'<p class="caution">{_escape(each)}</p>' for each in layout.cautions(report)]
    if figures := report.figures:
        tiles = (
            f"<div><dt>{_escape(each.label)}</dt><dd><b>{_escape(each.value)}</b>"
            f"{_escape(each.note)}</dd></div>"
            for each in layout.key_figures(figures)
        )
        parts += [f'<dl id="key-figures">{"".join(tiles)}</dl>', _over_time(report)]
        parts += (_table(each, link) for each in layout.tables(figures))
        parts.append(f'<p class="terms">{_TERMS}</p>')
    else:
        parts.append(
            '<p id="no-data">There is no data for this period, so there are no figures.</p>'
        )
    return "\n".join(['<div id="report" class="report">', *parts, "</div>"])


def _over_time(report: FleetReport) -> str:
    title, columns = f"Incidents by {report.slice_unit}", []
    for each in report.slices:
        is_whole = each.covered_s >= each.until - each.since - 1
        if each.incidents is None or each.failures is None:
            said = "no data"
        else:
            said = f"{counted(each.failures, 'failure')} of {counted(each.incidents, 'incident')}"
            said += "" if is_whole else ", in the part that has data"
        values = (each.failures or 0, each.incidents or 0)
        columns.append(charts.StackedColumn(each.label, *values, not is_whole, said))
    keys = {"main": "failures", "rest": "other incidents"}
    keys |= {"unknown": "data missing"} if any(each.lacks_data for each in columns) else {}
    legend = "".join(f'<i class="key {style}"></i>{name}' for style, name in keys.items())
    chart = charts.stacked_columns(title, columns)
    if report.figures and not report.figures.incidents:
        chart += '<p class="calm-period">No incident began in the time that has data.</p>'
    return f'<section id="over-time"><h2>{title} <span>{legend}</span></h2>{chart}</section>'


def _table(table: ReportTable, link: Linker) -> str:
    head = "".join(
        f'<th scope="col" class="{each.holds}-cell">{_escape(each.title)}</th>'
        for each in table.columns
    )
    cells = [list(zip(row, table.columns, strict=True)) for row in table.rows]
    barred = (cell for row in cells for cell, column in row if column.holds == "bar")
    largest = max((each.size for each in barred if isinstance(each, NumberCell)), default=0)
    rows = "\n".join(
        f"<tr>{''.join(_cell(*each, largest, link) for each in row)}</tr>" for row in cells
    )
    return (
        f'<section id="{table.id}"><h2>{_escape(table.title)} <span>{_escape(table.note)}</span>'
        f'</h2><div class="scrolls" tabindex="0"><table><thead><tr>{head}</tr></thead>\n'
        f"<tbody>{rows}</tbody></table></div></section>"
    )


def _cell(cell: str | NumberCell, column: ReportColumn, largest: float, link: Linker) -> str:
    text = _escape(cell if isinstance(cell, str) else cell.text)
    if isinstance(cell, NumberCell) and column.holds == "bar":
        text = f"<div><span>{text}</span>{charts.cell_bar(cell.size / (largest or 1))}</div>"
    elif column.holds == "node" and (address := link(str(cell))):
        text = f'<a href="{html.escape(address)}">{text}</a>'
    return f'<td class="{column.holds}-cell">{text}</td>'


def _escape(text: str) -> str:
    return html.escape(escape_controls(text))
