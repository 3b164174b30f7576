"""Where a flag's value comes from when it is not given: FTBUS_* variables, then a TOML file.

A daemon's every flag is a setting, under the same name, so that neither list can fall behind.
"""

import difflib
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from ftbus.cli.commands import all_commands
from ftbus.errors import InvalidInput
from ftbus.textfile import read_text

SYSTEM_FILE = Path("/etc/ftbus/ftbus.toml")
_SHARED = ("url", "credentials")
# These take effect only under one daemon's own name, never from a shared variable.
_DANGEROUS = ("act", "insecure", "no-scheduler", "run-as")


def attach(command: TyperCommand, daemon: str | None) -> None:
    """Give the command's options their variables, and its `--config`."""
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
            ctx.default_map = _defaults(ctx, path, options, daemon)

    command.params.append(_config_option(load_defaults))


def _variable(*words: str) -> str:
    return "_".join(("ftbus", *words)).upper().replace("-", "_")


def _defaults(
    ctx: typer.Context, path: Path, options: dict[str, TyperOption], daemon: str | None
) -> dict[str, Any]:
    try:
        document = _normalized(tomllib.loads(read_text(path)), path)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path}: not valid TOML: {error}") from None
    daemons = [name for name, command in all_commands().items() if command.daemon]
    _check_keys(document, [*_SHARED, *daemons], str(path))
    section = document.get(daemon or "", {})
    if not isinstance(section, dict):
        raise InvalidInput(f"{path}: {daemon} must be a section, [{daemon}]")
    section = _normalized(section, path)
    where = f"{path}, [{daemon}]" if section else str(path)
    _check_keys(section, list(options), where)
    values = {flag: document[flag] for flag in _SHARED if flag in document and flag in options}
    return {
        str(options[flag].name): _as_typed(ctx, value, options[flag], f"{where}: {flag}")
        for flag, value in (values | section).items()
    }


def _normalized(table: dict[str, Any], path: Path) -> dict[str, Any]:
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


def _as_typed(ctx: typer.Context, value: object, option: TyperOption, where: str) -> object:
    """The value as it would have been typed after the flag, checked by the flag's own parser."""
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    items = [str(each) for each in value] if isinstance(value, list) else [str(value)]
    if len(items) != 1 and not option.multiple and option.name != "url":
        raise InvalidInput(f"{where} takes one value")
    if "" in items:
        raise InvalidInput(f"{where} is empty; give a value, or remove the line")
    typed = items if option.multiple else ",".join(items)
    try:
        option.process_value(ctx, typed)
    except typer.BadParameter as error:
        raise InvalidInput(f"{where}: {error.message}") from None
    return typed


def _config_option(callback: Callable[[typer.Context, Path | None], None]) -> Any:
    def carrier(config: Any = None) -> None:
        """Typer makes options only from a function's parameters."""

    help_text = f"A TOML file of settings. Default: {SYSTEM_FILE}"
    option = typer.Option(
        "--config", metavar="FILE", envvar="FTBUS_CONFIG", show_envvar=False, help=help_text,
        is_eager=True, expose_value=False, callback=callback,
    )  # fmt: skip
    carrier.__annotations__["config"] = Annotated[Path | None, option]
    holder = typer.Typer(add_completion=False)
    holder.command()(carrier)
    return typer.main.get_command(holder).params[0]
