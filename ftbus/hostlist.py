"""Host lists as Slurm and pdsh write them: `n[001-500],login`."""

import itertools
import math
import re
from collections.abc import Sequence

from ftbus.errors import InvalidInput

_MOST_HOSTS = 100_000
_ITEM = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(text: str) -> list[str]:
    """Every name once, in order. A range keeps the zeros with which its start is written."""
    items = _ITEM.findall(text)
    if not items or ",".join(items) != text:
        raise InvalidInput(f"bad host list {text!r}: write it like n[001-500],login")
    names: dict[str, None] = {}
    for item in items:
        pieces = re.split(r"\[([^\]]*)\]", item.strip())
        choices: list[Sequence[str]] = [
            _numbers(piece, text) if index % 2 else [piece] for index, piece in enumerate(pieces)
        ]
        _check_count(len(names) + math.prod(map(len, choices)), text)
        names |= dict.fromkeys(map("".join, itertools.product(*choices)))
    return list(names)


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        match = _RANGE.fullmatch(each.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InvalidInput(f"bad host list {text!r}: {each!r} is not a rising range, like 1-8")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_count(len(numbers) + len(span), text)
        numbers += [str(number).zfill(len(match[1])) for number in span]
    return numbers


def _check_count(count: int, text: str) -> None:
    if count > _MOST_HOSTS:
        raise InvalidInput(f"the host list {text!r} has more than {_MOST_HOSTS:,} names")
