"""Finds the line of a TOML text on which a value is set, since `tomllib` keeps no positions."""

import bisect
import re
import tomllib
from collections.abc import Sequence
from typing import Any

Place = Sequence[str | int]  # the keys and indexes that lead to a value

# All that decides whether a line break ends a statement: strings, comments and brackets.
_TOKEN = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{3,5}|"(?:[^"\\]|\\.)*+"'
    r"|'''(?:[^']|'(?!''))*+'{3,5}|'[^']*+'|#[^\n]*+|[][{}\n]",
    re.DOTALL,
)


def line_of(text: str, place: Place) -> int:
    """Return the line of a value in valid TOML. For a missing value, return that of its table.

    It looks for the shortest run of whole statements that has the value, and so needs no parser.
    """
    ends, nesting = [0], 0
    for token in _TOKEN.finditer(text + "\n"):
        nesting += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and not nesting:
            ends.append(token.end())

    def depth_up_to(end: int) -> int:
        return _depth_reached(tomllib.loads(text[:end]), place)

    found = bisect.bisect_left(ends, depth_up_to(len(text)), key=depth_up_to)
    return text.count("\n", 0, ends[max(0, found - 1)]) + 1


def _depth_reached(value: Any, place: Place) -> int:
    for depth, step in enumerate(place):
        try:
            value = value[step]
        except (KeyError, IndexError, TypeError):
            return depth
    return len(place)
