"""The table of commands. A command's module is imported only when it runs."""

from importlib.metadata import entry_points
from typing import NamedTuple


class Command(NamedTuple):
    """Says where a command's code is, and what must be known before that code is imported."""

    target: str  # "module:name" of a function or a Typer group
    summary: str  # its line in `ftbus --help`
    daemon: bool = False  # its flags can also come from FTBUS_* variables and the settings file
    wraps_program: bool = False  # all from its first argument on is another program's command


COMMANDS = {
    "serve": Command("ftbus.cli.serve:serve", "Run the broker.", daemon=True),
    "publish": Command("ftbus.cli.publish:publish", "Publish an event, or a file of them."),
    "monitor": Command("ftbus.cli.monitor:monitor", "Show events as they happen, or past ones."),
    "run": Command(
        "ftbus.cli.run:run", "Run a rank, and end it when its job is hit.", wraps_program=True
    ),
    "keys": Command("ftbus.cli.keys:keys", "Create, list, rotate and revoke clients' keys."),
    "subscribers": Command(
        "ftbus.cli.subscribers:subscribers", "List or delete durable subscribers."
    ),
    "import": Command("ftbus.cli.serve:import_store", "Begin a cluster from a store or a backup."),
    "backup": Command("ftbus.cli.backup:backup", "Copy the broker's store, while it runs."),
    "libftb": Command("ftbus.cli.libftb:libftb", "Build the drop-in C library for FTB programs."),
}


def all_commands() -> dict[str, Command]:
    """Return the bus's own commands, and those that `ftbus_agents` adds by an entry point."""
    commands = dict(COMMANDS)
    for entry_point in entry_points(group="ftbus.commands"):
        commands |= entry_point.load()
    return commands
