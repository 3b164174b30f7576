"""Reads and writes lists as Slurm and pdsh do: `n[001-500],login` and `0-3,7`."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from ftbus.errors import InvalidInput

_MAX_HOSTS = 100_000
_ITEM = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand(text: str) -> list[str]:
    """Return each name in a host list once, in order. A range keeps its start's leading zeros."""
    items = _ITEM.findall(text)
    if not items or ",".join(items) != text:
        raise InvalidInput(f"bad host list {text!r}: write it like n[001-500],login")
    names: dict[str, None] = {}
    for item in items:
        pieces = re.split(r"\[([^\]]*)\]", item.strip())
        choices: list[Sequence[str]] = [
            _expand_ranges(piece, text) if index % 2 else [piece]
            for index, piece in enumerate(pieces)
        ]
        _check_count(len(names) + math.prod(map(len, choices)), text)
        names |= dict.fromkeys(map("".join, itertools.product(*choices)))
    return list(names)


def expand_all(lists: Iterable[str]) -> list[str]:
    """Expand several host lists into one list, with each name once."""
    return list(dict.fromkeys(name for each in lists for name in expand(each)))


def _expand_ranges(spans: str, text: str) -> list[str]:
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
    if count > _MAX_HOSTS:
        raise InvalidInput(f"the host list {text!r} has more than {_MAX_HOSTS:,} names")


def compress(hosts: Iterable[str]) -> str:
    """Write names as a host list, in the same order. It is the inverse of `expand`."""
    groups: list[tuple[str, list[str]]] = []  # each prefix with its numbers
    for host in hosts:
        if not (match := _NUMBERED.fullmatch(host)):
            groups.append((host, []))
        elif groups and groups[-1][0] == match[1] and groups[-1][1]:
            groups[-1][1].append(match[2])
        else:
            groups.append((match[1], [match[2]]))
    return ",".join(
        f"{prefix}[{_join_ranges(numbers)}]" if len(numbers) > 1 else prefix + _join_ranges(numbers)
        for prefix, numbers in groups
    )


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as ranges such as `0-3,7`, each number once and in rising order."""
    return _join_ranges(map(str, sorted(set(numbers))))


def _join_ranges(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []  # the first and the last of each
    for number in numbers:
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
