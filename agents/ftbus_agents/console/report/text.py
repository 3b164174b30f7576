"""Prints a report in a terminal."""

from ftbus.cli.output import plain, print_table, say
from ftbus_agents.console.report import layout
from ftbus_agents.console.report.figures import FleetReport


def print_report(report: FleetReport) -> None:
    say(plain(layout.title(report), "bold"))
    say(layout.subtitle(report))
    for caution in layout.cautions(report):
        say(plain(caution, "yellow"))
    if (figures := report.figures) is None:
        return
    say()
    for each in layout.key_figures(figures):
        say(
            f"{each.label + ':':<26}", plain(each.value, "bold"), f"({each.note})" * bool(each.note)
        )
    for table in layout.tables(figures):
        say()
        say(plain(table.title, "bold"), *[plain(f"({table.note})", "dim")] * bool(table.note))
        rows = (
            [cell if isinstance(cell, str) else cell.text for cell in row] for row in table.rows
        )
        print_table([each.title for each in table.columns], rows)
