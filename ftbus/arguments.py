"""Checks the arguments of public calls, so that a mistake is named at once and is never sent."""

import contextlib
import math
import os
import reprlib
from collections.abc import Hashable
from numbers import Real
from pathlib import Path
from typing import TypeVar

from ftbus.errors import InvalidInput

T = TypeVar("T")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def show(value: object) -> str:
    """Write any value briefly, for an error message."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python prints no whole number of thousands of digits
        return "a huge number"


def bad_argument(name: str, rule: str, value: object) -> InvalidInput:
    return InvalidInput(f"{name} must be {rule}, not {show(value)}")


def checked_type(value: object, kind: type[T], name: str, rule: str) -> T:
    if not isinstance(value, kind):
        raise bad_argument(name, rule, value)
    return value


def checked_path(value: object, name: str) -> Path:
    with contextlib.suppress(TypeError, ValueError):
        if b"\0" not in os.fsencode(path := Path(value)):  # type: ignore[arg-type]
            return path
    raise bad_argument(name, "a file's path", value)


def checked_flag(value: object, name: str) -> bool:
    """Refuse what only happens to be true or false, such as the text "no". None is false."""
    # By equality, so that 0, 1 and NumPy's booleans pass.
    if isinstance(value, Hashable) and value in (None, False, True):
        return bool(value)
    raise bad_argument(name, "True or False", value)


def checked_seconds(value: object, name: str) -> float:
    """Take any real number but NaN, NumPy's included."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if not math.isnan(value):
                return float(value)
    raise bad_argument(name, "a number of seconds", value)


def checked_timeout(value: object) -> float | None:
    """None waits for ever. A negative time-out has already run out, as in asyncio."""
    if value is None or (type(value) is float and value > 0):  # the usual ones, quickly
        return value
    return checked_seconds(value, "timeout")
