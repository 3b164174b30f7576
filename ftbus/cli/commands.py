"""The table of commands. A command's module is imported only when it runs."""

from importlib.metadata import entry_points
from typing import NamedTuple


class Command(NamedTuple):
    target: str  # "module:name" of a function or a Typer group
    summary: str
    daemon: bool = False  # its flags can also come from FTBUS_* variables and the settings file
    passes_on: bool = False  # what follows its first argument is another program's


COMMANDS = {
    "serve": Command("ftbus.cli.serve:serve", "Run the broker.", daemon=True),
    "publish": Command("ftbus.cli.publish:publish", "Publish an event, or a file of them."),
    "monitor": Command("ftbus.cli.monitor:monitor", "Show events as they happen, or past ones."),
    "run": Command(
        "ftbus.cli.run:run", "Run a rank, and end it when its job is hit.", passes_on=True
    ),
    "keys": Command("ftbus.cli.keys:keys", "Create, list and revoke clients' keys."),
    "import": Command("ftbus.cli.serve:import_store", "Begin a cluster from a store or a backup."),
    "backup": Command("ftbus.cli.backup:backup", "Copy the broker's store, while it runs."),
    "libftb": Command("ftbus.cli.libftb:libftb", "Build the drop-in C library for FTB programs."),
}


def all_commands() -> dict[str, Command]:
    commands = dict(COMMANDS)
    for entry_point in entry_points(group="ftbus.commands"):
        commands |= entry_point.load()
    return commands
