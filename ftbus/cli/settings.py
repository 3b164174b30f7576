"""Gives flags their defaults: from FTBUS_* variables first, and then from a TOML file.

Every flag of a daemon is also a setting of the same name. The settings are derived from the flags,
so that neither list can fall behind the other.
"""

import difflib
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from ftbus.cli.commands import all_commands
from ftbus.errors import InvalidInput
from ftbus.textfile import read_toml

SYSTEM_FILE = Path("/etc/ftbus/ftbus.toml")
# Every command that has one of these flags also reads it from the top of the file.
_SHARED = ("url", "credentials")
# These take effect only under one daemon's own name, never from a shared variable.
_DANGEROUS = ("act", "insecure", "no-scheduler", "run-as")


def add_settings(command: TyperCommand, daemon: str | None) -> None:
    """Let a command's options come from variables and the settings file, and add `--config`.

    `daemon` is the daemon's name, which is also its section in the file. For any other command it
    is None, and only the shared options are settings.
    """
    options = {
        param.opts[0].removeprefix("--"): param
        for param in command.params
        if isinstance(param, TyperOption)
        and (daemon or param.opts[0].removeprefix("--") in _SHARED)
    }
    if not options:
        return
    for flag, option in options.items():
        own = [_variable(daemon, flag)] if daemon else []
        option.envvar = own if flag in _DANGEROUS else [*own, _variable(flag)]
        option.show_envvar = False

    def load_defaults(ctx: typer.Context, given: Path | None) -> None:
        path = given or SYSTEM_FILE
        if given or os.access(path, os.R_OK):
            ctx.default_map = _read_defaults(ctx, path, options, daemon)

    config_option = typer.Option(
        "--config", metavar="FILE", envvar="FTBUS_CONFIG", show_envvar=False,
        help=f"A TOML file of settings. Default: {SYSTEM_FILE}",
        is_eager=True, expose_value=False, callback=load_defaults,
    )  # fmt: skip
    template = typer.Typer(add_completion=False)

    @template.command()
    def with_config(config: Annotated[Path | None, config_option] = None) -> None:
        """Typer builds options only from a signature, so this command exists to lend its one."""

    command.params += typer.main.get_command(template).params


def _variable(*words: str) -> str:
    return "_".join(("ftbus", *words)).upper().replace("-", "_")


def _read_defaults(
    ctx: typer.Context, path: Path, options: dict[str, TyperOption], daemon: str | None
) -> dict[str, Any]:
    """Read the settings file, and return the command's values by their parameter names."""
    document = _normalize_keys(read_toml(path), path)
    daemons = [name for name, command in all_commands().items() if command.daemon]
    _check_keys(document, [*_SHARED, *daemons], str(path))
    section = document.get(daemon or "", {})
    if not isinstance(section, dict):
        raise InvalidInput(f"{path}: {daemon} must be a section, [{daemon}]")
    section = _normalize_keys(section, path)
    where = f"{path}, [{daemon}]" if section else str(path)
    _check_keys(section, list(options), where)
    values = {flag: document[flag] for flag in _SHARED if flag in document and flag in options}
    return {
        str(options[flag].name): _as_flag_value(ctx, value, options[flag], f"{where}: {flag}")
        for flag, value in (values | section).items()
    }


def _normalize_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Spell each key as its flag is spelt, so that `Probe_Timeout` means `probe-timeout`."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        if result.setdefault(key.strip().lower().replace("_", "-"), value) != value:
            raise InvalidInput(f"{path}: {key} is given twice, in two spellings; keep one")
    return result


def _check_keys(table: dict[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
            raise InvalidInput(f"{where}: unknown setting {key!r}; {hint}")


def _as_flag_value(ctx: typer.Context, value: object, option: TyperOption, where: str) -> object:
    """Return the value as it would be typed after the flag, once the flag's parser accepts it.

    It is checked here so that an error names the file, and not a flag that nobody typed.
    """
    members = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    if any(isinstance(each, dict | list) for each in members):
        raise InvalidInput(f"{where} takes plain values, not lists or tables inside each other")
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    items = [str(each) for each in value] if isinstance(value, list) else [str(value)]
    if len(items) != 1 and not option.multiple and option.name != "url":
        raise InvalidInput(f"{where} takes one value")
    if "" in items:
        raise InvalidInput(f"{where} is empty; give a value, or remove the line")
    if any("\0" in each for each in items):
        raise InvalidInput(f"{where} holds a NUL character, which no flag can")
    typed = items if option.multiple else ",".join(items)
    try:
        option.process_value(ctx, typed)
    except typer.BadParameter as error:
        raise InvalidInput(f"{where}: {error.message}") from None
    return typed
