"""The commands `ftbus status`, `ftbus top` and `ftbus explain`."""

import asyncio
import sys
from dataclasses import asdict
from typing import Annotated

import typer

import ftbus
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import console, print_json, say
from ftbus.wire.frames import checked_name
from ftbus_agents.console import overview
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.census import take_census
from ftbus_agents.console.summary import FleetSummary, summarize_fleet
from ftbus_agents.fleet.garbage import keep_collections_short, no_collections


def status(
    everything: Annotated[
        bool, typer.Option("--all", help="Show every row in full, even on a terminal.")
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the fleet on one screen, worst first, and what --act would do now.

    Example: ftbus status --all
    """

    async def main() -> FleetSummary:
        async with ftbus.connect(url, credentials=credentials, name="status") as bus:
            fleet, others = await take_census(bus)
            return summarize_fleet(fleet, await ask_broker(bus), bus.now(), others)

    with no_collections():
        summary = asyncio.run(main())
    if as_json:
        print_json(overview.as_json(summary))
        return
    if not console().is_terminal:
        console().file.write(overview.status_text(summary))
        return
    screen = overview.ScreenSize(console().width, console().height - 2)
    for line in overview.status_lines(summary, None if everything else screen):
        say(line)


def top(url: Url = None, credentials: CredentialsFile = None) -> None:
    """Watch the fleet live. Enter opens a node, a chip or an incident, and q quits.

    Example: ftbus top
    """
    if not all(each.isatty() for each in (sys.stdin, sys.stdout, sys.stderr)):
        raise ftbus.InvalidInput("top needs a terminal; in a pipe or a script, use `ftbus status`")
    from ftbus_agents.console.top.app import Top  # Textual takes a while to load

    async def main() -> None:
        async with ftbus.connect(url, credentials=credentials, name="top") as bus:
            app = Top(bus)
            if error := await app.run_async():
                raise error
            raise typer.Exit(app.return_code or 0)

    keep_collections_short()
    asyncio.run(main())


def explain(
    node: Annotated[
        str | None, option("NAME", "Explain this node's open incident, or else its latest.")
    ] = None,
    job: Annotated[
        str | None, option("NAME", "Explain this job's open incident, or else its latest.")
    ] = None,
    event: Annotated[
        str | None, option("SEQ|ID", "Explain this event's incident. A seq is quicker than an id.")
    ] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Tell one incident: what was done, by whom, at what cost, or why nothing was.

    Example: ftbus explain --node n017
    """
    # These load the controllers' modules, which `status` has no time for.
    from ftbus_agents.console.explain.report import IncidentReport, Subject
    from ftbus_agents.console.explain.search import fetch_report
    from ftbus_agents.console.explain.text import report_lines

    flags = {"--node": node, "--job": job, "--event": event}
    given = [checked_name(value, flag) for flag, value in flags.items() if value is not None]
    if len(given) != 1:
        raise ftbus.InvalidInput("give one of --node, --job and --event")

    async def main() -> tuple[IncidentReport | None, str | None]:
        async with ftbus.connect(url, credentials=credentials, name="explain") as bus:
            found = await fetch_report(bus, Subject(node=node, job=job, event=event))
            return found, (await ask_broker(bus)).blind_spot

    found, blind_spot = asyncio.run(main())
    if as_json:
        gaps = [blind_spot] if blind_spot else []
        print_json(asdict(found) if found else {"incident": None, "gaps": gaps})
    elif found is None:
        say(f"The log has no incident of {given[0]}.", *filter(None, [blind_spot]))
    else:
        for line in report_lines(found, console().width):
            say(line)
