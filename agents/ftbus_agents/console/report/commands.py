"""The command `ftbus report`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import msgspec

import ftbus
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import print_json
from ftbus.cli.text import escape_controls
from ftbus.incidents.periods import Period
from ftbus_agents.console.phrases import counted
from ftbus_agents.console.report import layout, page
from ftbus_agents.console.report.fetch import IncidentHistory, fetch_history
from ftbus_agents.console.report.figures import incidents_in, make_report
from ftbus_agents.console.report.period import read_period
from ftbus_agents.console.report.spreadsheet import as_csv
from ftbus_agents.console.report.text import print_report
from ftbus_agents.fleet.garbage import keep_collections_short


def report(
    since: Annotated[
        str | None, option("TIME", "From 2027-03-01, 2027-03-01T08:00 or 7d ago. Default: 30d.")
    ] = None,
    until: Annotated[
        str | None, option("TIME", "To this time, or the end of this day. Default: now.")
    ] = None,
    month: Annotated[str | None, option("last|this|YYYY-MM", "One month of the calendar.")] = None,
    csv: Annotated[Path | None, option("FILE", "Write a row for each incident.")] = None,
    html: Annotated[Path | None, option("FILE", "Write one page, with charts.")] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Report on a period: failures, MTBF, times to repair, lost chip-hours and the worst nodes.

    Days and months are those of this host's time zone, or of TZ.

    Example: ftbus report --month last --html report.html
    """
    if as_json + (csv is not None) + (html is not None) > 1:
        raise ftbus.InvalidInput("give only one of --json, --csv and --html")

    async def main() -> tuple[IncidentHistory, Period, float]:
        async with ftbus.connect(url, credentials=credentials, name="report") as bus:
            period = read_period(since, until, month, now := bus.now())
            return await fetch_history(bus, period), period, now

    keep_collections_short()
    history, period, now = asyncio.run(main())
    made = make_report(history, period)
    if as_json:
        print_json(msgspec.to_builtins(made))
    elif path := csv or html:
        incidents = incidents_in(history, period)
        try:
            path.write_bytes(as_csv(incidents, now) if csv else page.document(made).encode())
        except OSError as error:
            raise ftbus.InvalidInput(f"cannot write {path}: {error.strerror}") from None
        found = counted(len(incidents), "incident") if made.figures else "no data"
        # On stderr, since the file may be /dev/stdout.
        for line in [*layout.cautions(made), f"Wrote {path}, with {found}."]:
            print(escape_controls(line), file=sys.stderr)
    else:
        print_report(made)
