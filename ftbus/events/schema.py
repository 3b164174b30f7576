"""This module holds the events that a program declares in advance, as FTB's programs do.

It also reads FTB's schema files. libftb/src/schema.c reads the same grammar.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ftbus.errors import InvalidInput
from ftbus.events.event import Severity

log = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9_]{1,31}")
_SPACE = re.compile(r"(?=.{,63}\Z)\w+\.\w+\.\w+", re.ASCII)
_TOKEN = re.compile(r"[^\s,]+", re.ASCII)


class _Token(NamedTuple):
    """A token is one word of a schema file, with its file and line for error messages."""

    text: str
    place: str


class Schema:
    """A schema holds the names that may be published in one space, and each one's severity."""

    def __init__(self, space: str) -> None:
        if not isinstance(space, str) or not _SPACE.fullmatch(space):
            raise InvalidInput(
                f"the space {space!r} must be region.category.component: letters, digits and _, "
                "63 characters at most"
            )
        self.space = space
        self._events: dict[str, tuple[str, Severity]] = {}  # by the name in lower case

    @property
    def events(self) -> Mapping[str, Severity]:
        return dict(self._events.values())

    def severity_of(self, name: str) -> Severity:
        if not isinstance(name, str) or name.lower() not in self._events:
            raise InvalidInput(f"the event {name!r} is not declared in {self.space}")
        return self._events[name.lower()][1]

    def add(self, name: str, severity: Severity | str) -> None:
        """Declare an event. If the name is already declared, its first severity stands."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidInput(f"the name {name!r} must be 1 to 31 letters, digits and _")
        try:
            level = Severity(severity)
        except ValueError:
            raise InvalidInput(
                f"{name} has the unknown severity {severity!r}; use {', '.join(Severity)}"
            ) from None
        known, fixed = self._events.setdefault(name.lower(), (name, level))
        if fixed is not level:
            log.warning("%s is declared twice; it stays %s", known, fixed)

    def add_file(self, text: str, source: str) -> None:
        """Declare the events of a schema file. `source` names the file in errors.

        Each block of the file has `start`, the space, pairs of a name and a severity, and `end`.
        """
        tokens = _tokens(text, source)
        found = warned = False
        for token in tokens:
            if token.text == "start":
                self._add_block(tokens, token)
                found, warned = True, False
            elif not warned:
                warned = True
                log.warning(
                    "%s: ignoring what is outside start and end, from %r", token.place, token.text
                )
        if not found:
            raise InvalidInput(f"{source} declares nothing: it has no `start`")

    def _add_block(self, tokens: Iterator[_Token], start: _Token) -> None:
        def take() -> _Token:
            if (token := next(tokens, None)) is None:
                raise InvalidInput(f"{start.place}: this `start` has no `end`")
            return token

        space = take()
        if not space.text.isascii() or space.text.lower() != self.space.lower():
            raise InvalidInput(
                f"{space.place}: expected the space {self.space}, not {space.text!r}"
            )
        while (name := take()).text != "end":
            severity = take()
            try:
                self.add(name.text, severity.text)
            except InvalidInput as error:
                raise InvalidInput(f"{name.place}: {error}") from None


def _tokens(text: str, source: str) -> Iterator[_Token]:
    for number, line in enumerate(text.split("\n"), 1):
        for word in _TOKEN.findall(line.partition("#")[0]):
            yield _Token(word, f"{source}, line {number}")
