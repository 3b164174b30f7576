"""Selects nodes by name and by label, for a controller's `--only` and an operator's commands."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ftbus import InvalidInput
from ftbus.hostlist import expand

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_NAMED = 5

Labels = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Selector:
    """Selects the nodes that have every label, and are among the hosts if any are named."""

    text: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    hosts: frozenset[str] = frozenset()

    def matches(self, node: str, labels: Labels) -> bool:
        named = not self.hosts or node in self.hosts
        return named and all(labels.get(key) == value for key, value in self.labels)


def parse_selector(text: str | None, what: str = "--only") -> Selector:
    """Parse `rack=r7`, `n[001-016]` or both, with commas. None selects every node."""
    if text is None:
        return Selector()
    labels: dict[str, str] = {}
    hosts: set[str] = set()
    for term in _COMMA_OUTSIDE_BRACKETS.split(text):
        key, is_label, value = (part.strip() for part in term.partition("="))
        if not key or (is_label and not value):
            raise InvalidInput(f"bad {what} {text!r}: write it like rack=r7 or n[001-016]")
        if not is_label:
            hosts.update(expand(key))
        elif labels.setdefault(key, value) != value:
            raise InvalidInput(f"bad {what} {text!r}: no node has two values for {key}")
    return Selector(text.strip(), tuple(sorted(labels.items())), frozenset(hosts))


def select_nodes(arguments: Iterable[str], known: Mapping[str, Labels]) -> list[str]:
    """Return the nodes that any argument selects, each once. `known` has every node's labels.

    An argument is a host list or a selector. One that names an unknown node, or selects no node,
    is refused, since it is most likely mistyped.
    """
    selected = [name for each in arguments for name in _selected_by(each, known)]
    _check_known(selected, known)
    return list(dict.fromkeys(selected))


def first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _selected_by(argument: str, known: Mapping[str, Labels]) -> list[str]:
    hosts = expand(argument)
    if "=" not in argument or known.keys() >= set(hosts):  # a node's name may have a "=" too
        return hosts
    selector = parse_selector(argument, "selector")
    _check_known(sorted(selector.hosts), known)
    if found := sorted(name for name, labels in known.items() if selector.matches(name, labels)):
        return found
    raise InvalidInput(f"no node matches {argument}: {_why_none(selector, known)}")


def _check_known(names: Iterable[str], known: Mapping[str, Labels]) -> None:
    if unknown := [name for name in dict.fromkeys(names) if name not in known]:
        raise InvalidInput(f"there is no node named {first_few(unknown)}; see `ftbus node list`")


def _why_none(selector: Selector, known: Mapping[str, Labels]) -> str:
    keys = sorted({key for labels in known.values() for key in labels})
    if not keys:
        return "no node has a label. An agent takes them as in --label rack=r7"
    for key, value in selector.labels:
        if key not in keys:
            return f"no node has a label {key}, only {first_few(keys)}"
        values = sorted({labels[key] for labels in known.values() if key in labels})
        if value not in values:
            return f"the values of {key} are {first_few(values)}"
    return "terms that commas join must all hold. To add nodes up, give several arguments"
