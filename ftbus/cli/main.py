"""The entry point: finds the command, loads only that, and turns errors into one line."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ftbus.cli import settings
from ftbus.cli.commands import COMMANDS, Command, all_commands
from ftbus.cli.text import inert
from ftbus.errors import BusError, InvalidInput, first_cause

# Plain help and errors: Rich's panels would read users' text as markup, and cost 100 ms.
_PLAIN: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False}


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(all_commands())

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = COMMANDS.get(cmd_name) or all_commands().get(cmd_name)
        if command is None:
            self.commands = dict.fromkeys(all_commands(), self)  # for "Did you mean"
            return None
        # What is imported lives for good. Walking it, now and at exit, costs a sixth of a start.
        gc.disable()
        try:
            return load(cmd_name, command)
        finally:
            gc.freeze()
            gc.enable()

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.summary) for name, each in all_commands().items()])


def load(name: str, command: Command) -> TyperCommand | TyperGroup:
    module, _, attribute = command.target.partition(":")
    target = getattr(import_module(module), attribute)
    holder = typer.Typer(add_completion=False, **_PLAIN)
    if isinstance(target, typer.Typer):
        holder.add_typer(target, name=name, help=command.summary, no_args_is_help=True)
        loaded: Any = typer.main.get_group(holder).commands[name]
    else:
        context = {"allow_interspersed_args": not command.passes_on}
        holder.command(name, context_settings=context)(target)
        loaded = typer.main.get_command(holder)
    for leaf in leaves(loaded):
        if not command.passes_on:  # a rank belongs on its node socket, whatever the file's url
            settings.attach(leaf, name if command.daemon else None)
        # A paragraph that starts with \b is not rewrapped, so an example can be pasted.
        leaf.help = (leaf.help or "").replace("\n\nExample", "\n\n\b\nExample")
    return loaded  # type: ignore[no-any-return]


def leaves(command: Any) -> Iterator[TyperCommand]:
    if isinstance(command, TyperGroup):
        for each in command.commands.values():
            yield from leaves(each)
    else:
        yield command


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ftbus {version('ftbus')}")
        raise typer.Exit


app = typer.Typer(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]}, **_PLAIN
)


@app.callback(no_args_is_help=True)
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", is_eager=True, callback=_print_version, help="Print the version."
        ),
    ] = False,
) -> None:
    """A fault-tolerance event bus for Ascend NPU clusters. Start with `ftbus demo`."""


def main() -> None:
    try:
        app(prog_name="ftbus")
    except BaseException as error:
        cause = first_cause(error)
        if isinstance(cause, BusError):
            print(f"ftbus: {inert(cause)}", file=sys.stderr)
            sys.exit(2 if isinstance(cause, InvalidInput) else 1)
        if isinstance(cause, BrokenPipeError) or isinstance(cause.__context__, BrokenPipeError):
            # The reader, such as `head`, has all that it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(0)
        if isinstance(cause, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)
        raise
