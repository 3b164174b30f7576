"""Reads the JSON of one policy file forgivingly, and records what is odd in it."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ftbus.codes import format_code, parse_code
from ftbus.errors import InvalidInput
from ftbus_agents.npu.jsonvalues import fields_of, show

_COMMENT_KEYS = ("_", "#", "//", "$", "comment")


@dataclass(frozen=True, slots=True)
class PolicyFinding:
    """Describes one oddity in a policy file, for `ftbus policy check` to show."""

    file: str
    place: str
    message: str
    skipped: bool  # True if something in the file has no effect, and False if it is harmless


@dataclass(slots=True)
class PolicyFile:
    """Collects the findings about one file, while its readers take values from its JSON.

    A `place` is a path within the JSON, such as `FaultFrequency[2].EventId`.
    """

    path: Path
    findings: list[PolicyFinding] = field(default_factory=list)
    _spelling_noted: bool = False

    def note(self, place: str, message: str) -> None:
        """Record something that is odd but harmless."""
        self.findings.append(PolicyFinding(str(self.path), place, message, skipped=False))

    def skip(self, place: str, message: str) -> None:
        """Record that something in the file has no effect."""
        self.findings.append(PolicyFinding(str(self.path), place, message, skipped=True))

    def refuse(self, place: str, message: str) -> NoReturn:
        """Reject the whole file, because it is broken or could be read in two ways."""
        raise InvalidInput(f"{self.path}, {place}: {message}")

    def note_spelling(self, place: str, given: object, usual: str) -> None:
        """Record, once for each file, that ftbus accepts a spelling that MindCluster would not."""
        if not self._spelling_noted:
            self._spelling_noted = True
            self.note(place, f"{show(given)} is read as {usual}, the only form MindCluster takes")

    def fields(self, value: object, place: str, known: Collection[str]) -> dict[str, Any]:
        """Return an object's known keys in their usual spelling, and record the others."""
        usual = {key.lower(): key for key in known}
        given = fields_of(value, f"{self.path}, {place}")
        assert isinstance(value, dict)
        for key in value:
            if (folded := key.strip().lower()) in usual:
                continue
            if folded.startswith(_COMMENT_KEYS):
                self.note(place, f"{show(key)} is taken for a comment")
            else:
                self.skip(place, f"the unknown key {show(key)} is ignored{suggestion(key, known)}")
        return {name: given[key] for key, name in usual.items() if key in given}

    def entries(self, value: object, place: str) -> Iterator[tuple[str, Any]]:
        """Yield the place and value of each entry of a list."""
        if not isinstance(value, list):
            self.refuse(place, f"expected a list in [ ], not {show(value)}")
        return ((f"{place}[{index}]", entry) for index, entry in enumerate(value))

    def codes(self, value: object, place: str) -> Iterator[tuple[str, int]]:
        """Yield the place and value of each chip code in a list, skipping unreadable ones."""
        for where, entry in self.entries(value, place):
            self._refuse_ambiguous_number(entry, where)
            code = parse_code(str(entry)) if isinstance(entry, str | int) else None
            if code is None:
                self.skip(where, f"{show(entry)} is not a hex code, and is skipped")
                continue
            if not (isinstance(entry, str) and entry.isalnum() and "x" not in entry.lower()):
                self.note_spelling(where, entry, f'"{format_code(code)}"')
            yield where, code

    def _refuse_ambiguous_number(self, entry: object, place: str) -> None:
        if isinstance(entry, float):
            # Without its quotes, 80E18005 is valid JSON for 80 times ten to the 18005th.
            self.refuse(place, "a code without quotes reads as a floating-point number; quote it")
        if isinstance(entry, int) and 10**9 <= entry < 2**63:
            self.refuse(
                place, f'{entry} may be decimal or hex; write it in hex and in quotes: "{entry:X}"'
            )


def nearest(word: str, known: Collection[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of, if there is one."""
    usual = {each.lower(): each for each in known}
    near = difflib.get_close_matches(word.lower(), usual, n=1, cutoff=0.7)
    return usual[near[0]] if near else None


def suggestion(word: str, known: Collection[str]) -> str:
    """Return a "did you mean" to append to a message, or nothing if no known word is near."""
    near = nearest(word, known)
    return f" (did you mean {near}?)" if near else ""
