"""Reads the query parameters that a page and the API have in common.

Names are always parameters, and never part of a path, where a browser would rewrite "..".
"""

from collections.abc import Mapping

import ftbus
from ftbus.wire.frames import checked_name
from ftbus_agents.console.explain.report import Subject

Query = Mapping[str, str]


def subject_of(query: Query) -> Subject:
    given = {key: checked_name(query[key], key) for key in ("node", "job", "event") if key in query}
    if len(given) != 1:
        raise ftbus.InvalidInput("give one of node, job and event")
    chip = whole_number(query, "chip") if "node" in given else None
    return Subject(given.get("node"), chip, given.get("job"), given.get("event"))


def period_of(query: Query) -> dict[str, str]:
    """Return the parameters that name a report's period, which are those of `ftbus report`."""
    return {key: query[key] for key in ("since", "until", "month") if query.get(key)}


def whole_number(query: Query, key: str) -> int | None:
    if (text := query.get(key)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ftbus.InvalidInput(f"{key} must be a whole number, not {text[:40]!r}")
    return int(text)
