"""Declares and reads the flags of `ftbus run` without Typer, which every rank would pay for.

The command's signature is the one definition of its flags, with a `Flag` for each parameter.
`options.with_options` makes Typer's options of them. `read_arguments` takes only a command line
whose meaning is beyond doubt, and leaves all else to Typer: the help, every mistake, and every
unusual spelling. tests/cli/test_flags.py holds the two to the same result.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NOT_FLAGS = ("command", "return")
_TRUTHS = {"1": True, "true": True, "0": False, "false": False}


class Flag(NamedTuple):
    """Describes a flag that is named after its parameter. With no `metavar` it takes no value."""

    metavar: Literal["NAME", "SIGNAL", "URL", "N", "ID", "TIME", "FILE"] | None
    help: str
    envvar: str | None = None
    min: int | None = None


URL = Flag("URL", "The broker, or several with commas. Default: this host's.")
CREDENTIALS = Flag("FILE", "A file from `ftbus keys create`, for TCP.")


def seconds_in(text: str) -> float:
    """Parse `90`, `500ms`, `30s`, `5m`, `1h` or `7d`, or raise ValueError."""
    match = re.fullmatch(NUMBER + "([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError(text)
    return float(match[1]) * _SECONDS[match[2]]


def flags_of(function: Callable[..., None]) -> dict[str, Flag]:
    """Return the function's flags, by the names of their parameters."""
    annotations = function.__annotations__.items()
    return {name: each.__metadata__[0] for name, each in annotations if name not in _NOT_FLAGS}


def spelling(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def read_arguments(function: Callable[..., None], words: list[str]) -> dict[str, Any] | None:
    """Return the arguments for a function of a `command` and flags. None leaves it to Typer."""
    flags = flags_of(function)
    try:
        given, command = _split(flags, words)
        arguments: dict[str, Any] = {"command": command}
        for name, flag in flags.items():
            variable = os.environ.get(flag.envvar or "")
            if texts := given.get(name) or ([variable] if variable else []):
                values = [_value(flag, text) for text in texts]
                repeatable = function.__annotations__[name].__origin__ == list[int] | None
                arguments[name] = values if repeatable else values[-1]
    except (LookupError, ValueError):
        return None
    return arguments if command else None


def _split(flags: dict[str, Flag], words: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the texts that are given for each flag, and the command that follows the flags."""
    names = {spelling(name): name for name in flags}
    given: dict[str, list[str]] = {}
    rest = list(words)
    while rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        spelt, equals, text = word.partition("=")
        if flags[names[spelt]].metavar is None:
            name, text = names[word], "true"
        else:
            name, text = names[spelt], text if equals else rest.pop(0)
        given.setdefault(name, []).append(text)
    return given, rest


def _value(flag: Flag, text: str) -> object:
    if not text or text.startswith("-") or not text.isprintable():
        raise ValueError(text)
    match flag.metavar:
        case None:
            return _TRUTHS[text]
        case "N" | "ID":
            if not re.fullmatch("[0-9]{1,9}", text) or int(text) < (flag.min or 0):
                raise ValueError(text)
            return int(text)
        case "TIME":
            return seconds_in(text)
        case "FILE":
            if not os.access(text, os.R_OK):
                raise ValueError(text)
            return Path(text)
    return text
