"""Lists as Slurm and pdsh write them: of hosts, `n[001-500],login`, and of numbers, `0-3,7`."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from ftbus.errors import InvalidInput

_MOST_HOSTS = 100_000
_ITEM = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")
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


def expand_all(lists: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for each in lists for name in expand(each)))


def _numbers(spans: str, text: str) -> list[str]:
    numbers: list[str] = []
    for each in spans.split(","):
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


def compress(hosts: Iterable[str]) -> str:
    """The inverse of `expand`. The order is kept."""
    stems: list[tuple[str, list[str]]] = []  # each with its numbers
    for host in hosts:
        if not (match := _NUMBERED.fullmatch(host)):
            stems.append((host, []))
        elif stems and stems[-1][0] == match[1] and stems[-1][1]:
            stems[-1][1].append(match[2])
        else:
            stems.append((match[1], [match[2]]))
    return ",".join(
        f"{stem}[{_runs(numbers)}]" if len(numbers) > 1 else stem + _runs(numbers)
        for stem, numbers in stems
    )


def ranges(numbers: Iterable[int]) -> str:
    """Each number once, in rising order."""
    return _runs(map(str, sorted(set(numbers))))


def _runs(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []  # the first and the last of each
    for number in numbers:
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
