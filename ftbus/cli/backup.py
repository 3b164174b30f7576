"""`ftbus backup`, which copies the broker's store."""

from pathlib import Path
from typing import Annotated

import typer

from ftbus.broker.backups import back_up
from ftbus.broker.store import FILE_NAME
from ftbus.cli.daemon import default_data_folder
from ftbus.cli.options import AsJson, option
from ftbus.cli.output import print_json, say
from ftbus.errors import InvalidInput


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The copy. It must not exist.")],
    data: Annotated[
        Path | None, option("DIR", "The broker's --data folder.", envvar="FTBUS_SERVE_DATA")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy the broker's store, while it runs or not, and check the copy.

    To restore it, put it in an empty folder as store.db, and start a broker there.

    Example: ftbus backup --data /var/lib/ftbus /backups/ftbus-monday.db
    """
    if file.exists():
        raise InvalidInput(f"{file} exists; a backup never replaces a file")
    header = back_up((data or default_data_folder("broker")) / FILE_NAME, file)
    events = header.head - header.trimmed
    if as_json:
        print_json({"file": str(file), "events": events, "last": header.head})
    else:
        say(f"Copied {events:,} events, up to seq {header.head}, to {file}")
