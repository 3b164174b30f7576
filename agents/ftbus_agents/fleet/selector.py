"""`--only`: the nodes on which a controller may act."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ftbus import InvalidInput
from ftbus.hostlist import expand

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


@dataclass(frozen=True, slots=True)
class Selector:
    """Selects the nodes that have every label, and are among the hosts if any are named."""

    text: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    hosts: frozenset[str] = frozenset()

    def matches(self, node: str, labels: Mapping[str, str]) -> bool:
        named = not self.hosts or node in self.hosts
        return named and all(labels.get(key) == value for key, value in self.labels)


def parse_selector(text: str | None) -> Selector:
    """Parse `rack=r7`, `n[001-016]` or both, with commas. None selects every node."""
    if text is None:
        return Selector()
    labels: dict[str, str] = {}
    hosts: set[str] = set()
    for term in _COMMA_OUTSIDE_BRACKETS.split(text):
        key, is_label, value = (part.strip() for part in term.partition("="))
        if not key or (is_label and not value):
            raise InvalidInput(f"bad --only {text!r}: write it like rack=r7 or n[001-016]")
        if not is_label:
            hosts.update(expand(key))
        elif labels.setdefault(key, value) != value:
            raise InvalidInput(f"bad --only {text!r}: no node has two values for {key}")
    return Selector(text.strip(), tuple(sorted(labels.items())), frozenset(hosts))
