"""Options that many commands share, and the parsers of their values."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple

import typer

from ftbus.cli.flags import CREDENTIALS, NUMBER, URL, flags_of, seconds_in, spelling
from ftbus.errors import InvalidInput
from ftbus.wire.frames import checked_name

Url = Annotated[str | None, typer.Option("--url", metavar=URL.metavar, help=URL.help)]
CredentialsFile = Annotated[
    Path | None, typer.Option("--credentials", metavar=CREDENTIALS.metavar, help=CREDENTIALS.help)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def duration(text: str | float) -> float:
    """Parse `90`, `500ms`, `30s`, `5m`, `1h` or `7d` into seconds."""
    with suppress(ValueError):
        return seconds_in(str(text))
    raise typer.BadParameter(f"{text!r} is not a duration, such as 30s, 5m, 1h or 7d")


def size(text: str | int) -> int:
    """Parse `500M` or `10GiB` into bytes. Units are powers of 1,024."""
    match = re.fullmatch(NUMBER + "([kmgt]?)(?:i?b)?", str(text).strip().lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size, such as 500M or 10G")
    return int(float(match[1]) * _BYTES[match[2]])


def percentage(text: str | float) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(str(text).removesuffix("%"))) <= 100:
            return percent
    raise typer.BadParameter(f"{text!r} is not a percentage from 0 to 100")


def option(metavar: str, help: str, **more: Any) -> Any:
    """Declare a flag that takes a value, and is named after its parameter."""
    return typer.Option(metavar=metavar, help=help, **more)


def time_option(help: str) -> Any:
    return option("TIME", help, parser=duration)


def with_options(function: Callable[..., None]) -> Callable[..., None]:
    """Return a function whose flags are declared as in flags.py, in the form that Typer reads."""
    command = typer.Argument(metavar="-- COMMAND...", show_default=False)
    annotations: dict[str, Any] = {"command": Annotated[list[str], command]}
    for name, flag in flags_of(function).items():
        parser = duration if flag.metavar == "TIME" else None
        declared = typer.Option(spelling(name), parser=parser, **flag._asdict())
        annotations[name] = Annotated[function.__annotations__[name].__origin__, declared]
    copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    copy.__annotations__ = annotations
    return copy


class ListenAddress(NamedTuple):
    """The host and port on which a daemon serves HTTP."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen_address(text: str) -> ListenAddress:
    """Parse `HOST:PORT`. An IPv6 address may be in brackets."""
    match = re.fullmatch(r"\[?([A-Za-z0-9_.:%-]+)\]?:([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise typer.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7430")
    return ListenAddress(match[1], int(match[2]))


def pairs(given: list[str] | None, flag: str, form: str = "K=V") -> dict[str, str]:
    """Parse the values of a repeated `KEY=VALUE` flag. `flag` and `form` are shown in errors."""
    found: dict[str, str] = {}
    for each in given or ():
        key, equals, value = each.partition("=")
        if not key or not equals:
            raise InvalidInput(f"expected {flag} {form}, not {each!r}")
        if found.setdefault(checked_name(key, f"a name in {flag}"), value) != value:
            raise InvalidInput(f"{flag} gives {key!r} twice")
    return found
