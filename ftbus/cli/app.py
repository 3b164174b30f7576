"""The Typer application, which finds the command and loads only that."""

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ftbus.cli import settings
from ftbus.cli.commands import COMMANDS, Command, all_commands
from ftbus.cli.imports import importing
from ftbus.cli.options import with_options

# Plain help and errors: Rich's panels would read users' text as markup, and cost 100 ms.
_PLAIN: dict[str, Any] = {"rich_markup_mode": None, "pretty_exceptions_enable": False}


class _LazyGroup(TyperGroup):
    """The top-level command group, which imports a command's module only when it is needed."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(all_commands())

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = COMMANDS.get(cmd_name) or all_commands().get(cmd_name)
        if command is None:
            self.commands = dict.fromkeys(all_commands(), self)  # for "Did you mean"
            return None
        with importing():
            return load(cmd_name, command)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.summary) for name, each in all_commands().items()])


def load(name: str, command: Command) -> TyperCommand | TyperGroup:
    """Import a command and build its parser, with its variables and `--config`."""
    target = resolve_name(command.target)
    parent = typer.Typer(add_completion=False, **_PLAIN)
    if isinstance(target, typer.Typer):
        parent.add_typer(target, name=name, help=command.summary, no_args_is_help=True)
        loaded: Any = typer.main.get_group(parent).commands[name]
    else:
        context = {"allow_interspersed_args": not command.wraps_program}
        function = with_options(target) if command.wraps_program else target
        parent.command(name, context_settings=context)(function)
        loaded = typer.main.get_command(parent)
    for leaf in leaves(loaded):
        # A rank must use its node socket, whatever `url` the settings file gives.
        if not command.wraps_program:
            settings.add_settings(leaf, name if command.daemon else None)
        # A paragraph that starts with \b is not rewrapped, so an example can be pasted.
        leaf.help = (leaf.help or "").replace("\n\nExample", "\n\n\b\nExample")
    return loaded  # type: ignore[no-any-return]


def leaves(command: Any) -> Iterator[TyperCommand]:
    """Yield the command itself or, for a group such as `keys`, each of its subcommands."""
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
