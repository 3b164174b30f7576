import asyncio
from typing import Annotated

import typer

import ftbus
from ftbus.cli.options import AsJson, CredentialsFile, Url
from ftbus.cli.output import console, print_json, say
from ftbus_agents.console import overview
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.summary import Board, Summary


def status(
    everything: Annotated[
        bool, typer.Option("--all", help="Show every row in full, as into a pipe.")
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the fleet on one screen, worst first, and what --act would do now.

    Example: ftbus status --all
    """

    async def main() -> Summary:
        async with (
            ftbus.connect(url, credentials=credentials, name="status") as bus,
            bus.watch() as watch,
        ):
            await watch.changes()
            return Board(watch.open.values()).summary(await ask_broker(bus), bus.now())

    summary = asyncio.run(main())
    if as_json:
        print_json(overview.as_json(summary))
        return
    one_screen = console().is_terminal and not everything
    for line in overview.status_lines(summary, console().height - 2 if one_screen else None):
        if one_screen and line.plain.startswith(" "):
            line.truncate(console().width, overflow="ellipsis")
        say(line)
