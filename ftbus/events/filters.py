"""This module parses filters, which are FTB's subscription strings with a few additions.

A filter such as `severity>=error,node=n1|n2` has terms between commas, which must all match. A term
has choices between bars, of which one must match.

FTB's own keys (`event_space`, `jobid`...) keep FTB's limits and quirks, so that old programs get
the answers that they always got. The short keys take any name, in double quotes where it must.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ftbus import limits
from ftbus.arguments import bad_argument
from ftbus.errors import InvalidInput
from ftbus.events.event import Event, Severity
from ftbus.events.raw import RawEvent


class FtbCode(IntEnum):
    """These are the error numbers that FTB's C interface returns for a bad filter."""

    SPACE = -2
    SYNTAX = -14
    KEY = -15
    VALUE = -16


class BadFilter(InvalidInput):
    """The filter cannot be parsed. `ftb_code` is the error that libftb gives for the same text."""

    def __init__(self, ftb_code: FtbCode, reason: str) -> None:
        super().__init__(f"bad filter: {reason}")
        self.ftb_code = ftb_code


# FTB's key -> the short key, and the longest value that FTB takes.
_FTB_KEYS = {
    "event_space": ("space", 63),
    "event_name": ("name", 31),
    "jobid": ("job", 15),
    "host_name": ("node", 63),
    "client_name": ("client", 15),
}
# Most selective first: the broker indexes a filter under the first of these that it has.
TEXT_KEYS = ("id", "cause", "job", "node", "client", "name", "attempt")
_KEYS = ("space", "severity", "rank", *TEXT_KEYS)

_BLANKS = " \t"
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(rf'(?:{_QUOTED}|[^,"])*')
_CHOICE = re.compile(rf'(?:{_QUOTED}|[^|"])*')
_PAIR = re.compile(r"([^=<>!]*)(>=|=)(.*)", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE_PART = re.compile(r"[a-z0-9_]+|\*")

SpacePattern = tuple[str | None, ...]  # a region, a category and a component; None matches any


@dataclass(frozen=True, slots=True)
class Filter:
    """A parsed filter holds the values that each key may have. An empty set allows any.

    Equal filters match the same events, so the broker tests an event once for all who share one.
    """

    texts: tuple[tuple[str, frozenset[str]], ...] = ()  # a key and its values, in lower case
    spaces: frozenset[SpacePattern] = frozenset()
    severities: frozenset[Severity] = frozenset()
    ranks: frozenset[int] = frozenset()
    source: str = field(default="", compare=False)  # the text that it was parsed from

    def matches(self, event: Event | RawEvent) -> bool:
        if self.severities and event.severity not in self.severities:
            return False
        for key, wanted in self.texts:
            value = getattr(event, key)
            if value is None or value.lower() not in wanted:
                return False
        if self.ranks and self.ranks.isdisjoint(event.ranks):
            return False
        return not self.spaces or space_matches(self.spaces, event.space)


def quote(text: str) -> str:
    """Write a job's, node's or client's name so that a filter takes it literally."""
    if not isinstance(text, str | int):
        raise bad_argument("a name", "text", text)
    return json.dumps(text, ensure_ascii=False)


def space_matches(patterns: Iterable[SpacePattern], space: str) -> bool:
    region, category, component = space.lower().split(".")
    return any(
        first in (None, region) and second in (None, category) and third in (None, component)
        for first, second, third in patterns
    )


def parse_space_pattern(text: str) -> SpacePattern:
    parts = text.lower().split(".")
    if len(parts) != 3 or not all(_SPACE_PART.fullmatch(part) for part in parts):
        raise BadFilter(
            FtbCode.SPACE,
            f"the space {text!r} must be region.category.component, such as ftb.npu.*",
        )
    return tuple(None if part in ("all", "*") else part for part in parts)


def parse_filter(text: str) -> Filter:
    """Parse a filter, or raise BadFilter. The empty text matches every event."""
    if len(text) > limits.FILTER_CHARS:
        raise BadFilter(FtbCode.SYNTAX, f"it is longer than {limits.FILTER_CHARS} characters")
    if _SURROGATE.search(text):  # as from bytes that were not UTF-8, on a command line
        raise BadFilter(FtbCode.VALUE, "it is not valid Unicode")
    if not text:
        return Filter()
    terms = list(_split(text, _TERM))
    if len(terms) > limits.FILTER_TERMS:
        raise BadFilter(FtbCode.SYNTAX, f"it has more than {limits.FILTER_TERMS} terms")
    wanted: dict[str, frozenset[Any]] = {}
    for term in terms:
        key, values = _parse_term(term)
        if key in wanted:
            raise BadFilter(FtbCode.SYNTAX, f"{key} is given twice; write {key}=a|b for either")
        wanted[key] = values
    return Filter(
        texts=tuple((key, wanted[key]) for key in TEXT_KEYS if wanted.get(key)),
        spaces=wanted.get("space", frozenset()),
        severities=wanted.get("severity", frozenset()),
        ranks=wanted.get("rank", frozenset()),
        source=text,
    )


def _split(text: str, piece: re.Pattern[str]) -> Iterator[str]:
    """Cut the text into matches of `piece`, so that a separator inside quotes does not count."""
    start = 0
    while start <= len(text):
        match = piece.match(text, start)
        end = match.end() if match else start
        if text[end : end + 1] == '"':
            raise BadFilter(FtbCode.SYNTAX, f"the quote in {text[start:]!r} is never closed")
        yield text[start:end].strip(_BLANKS)
        start = end + 1


def _parse_term(term: str) -> tuple[str, frozenset[Any]]:
    """Return the term's short key and the values that it allows. An empty set allows any."""
    pair = _PAIR.fullmatch(term)
    if not pair or not pair[1] or not pair[3]:
        raise BadFilter(FtbCode.SYNTAX, f"expected key=value or severity>=LEVEL, found {term!r}")
    key, value = pair[1].strip(_BLANKS).lower(), pair[3].strip(_BLANKS)
    if key not in _KEYS and key not in _FTB_KEYS:
        raise BadFilter(
            FtbCode.KEY, f"unknown key {key!r}; the keys are {', '.join(sorted(_KEYS))}"
        )
    if pair[2] == ">=":
        if key != "severity":
            raise BadFilter(FtbCode.SYNTAX, f"only severity takes >=, not {key}")
        lowest = _severity(value)
        return key, frozenset(each for each in Severity if each >= lowest)
    if key in _FTB_KEYS:
        key, value = _translate_ftb_term(key, value)
    choices = [_parse_choice(key, choice) for choice in _split(value, _CHOICE)]
    return key, frozenset() if None in choices else frozenset(choices)


def _translate_ftb_term(key: str, value: str) -> tuple[str, str]:
    """Rewrite a term with one of FTB's keys under the short key, after FTB's own checks."""
    short, longest = _FTB_KEYS[key]
    value = value.partition("=")[0].strip(_BLANKS)
    if key == "event_space" and "*" in value:
        raise BadFilter(FtbCode.SPACE, f"event_space takes 'all' as in FTB; write space={value}")
    if any(len(choice) > longest for choice in value.split("|")):
        code = FtbCode.SPACE if key == "event_space" else FtbCode.VALUE
        raise BadFilter(code, f"{key} takes at most {longest} characters; {short}= takes more")
    return short, value


def _parse_choice(key: str, choice: str) -> object:
    """Parse one alternative of a term's value. A wildcard gives None."""
    if not choice:
        raise BadFilter(FtbCode.SYNTAX, f"{key} has an empty value")
    if choice == "*" or choice.lower() == "all":
        return None
    if key == "space":
        return parse_space_pattern(choice)
    if key == "severity":
        return _severity(choice)
    if key == "rank":
        if not (choice.isascii() and choice.isdigit()):
            raise BadFilter(FtbCode.VALUE, f"a rank is a whole number, not {choice!r}")
        return int(choice)
    if '"' in choice:
        try:
            return str(json.loads(choice if choice[0] == '"' else "")).encode().decode().lower()
        except ValueError:
            raise BadFilter(FtbCode.VALUE, f"{choice!r} is not one quoted name") from None
    if any(blank in choice for blank in _BLANKS):
        raise BadFilter(
            FtbCode.VALUE, f"{choice!r} holds a blank; quote it, or part terms with commas"
        )
    return choice.lower()


def _severity(text: str) -> Severity:
    try:
        return Severity(text)
    except ValueError:
        raise BadFilter(
            FtbCode.VALUE, f"unknown severity {text!r}; use {', '.join(Severity)}"
        ) from None
