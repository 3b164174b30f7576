"""Formats an event as one line for people to read."""

import json

from rich.text import Text

from ftbus.cli.output import SEVERITY_STYLES, plain
from ftbus.events.event import Event
from ftbus.hostlist import ranges

_MAX_VALUE_CHARS = 120


def event_line(event: Event) -> Text:
    parts = [
        plain(f"{event.stored.astimezone():%m-%d %H:%M:%S.%f}"[:-3], "dim"),
        plain(f"{event.seq:>6}", "dim"),
        plain(f"{event.severity:<7}", SEVERITY_STYLES[event.severity]),
        plain(event.name, "bold"),
        plain(event.space, "dim"),
    ]
    affected = {
        "node": event.node,
        "job": event.job,
        "attempt": event.attempt,
        "ranks": ranges(event.ranks),
    }
    parts += [plain(f"{key}={value}", "cyan") for key, value in affected.items() if value]
    parts += [plain(f"{key}={_short_value(value)}") for key, value in event.payload.items()]
    if event.condition is not None:
        parts.append(plain(f"({'closes' if event.closes else 'opens'} {event.condition})", "dim"))
    return Text(" ").join(parts)


def _short_value(value: object) -> str:
    """Show a single word as it is and any other value as JSON, cut off if it is long."""
    bare = isinstance(value, str) and value and " " not in value
    text = str(value) if bare else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[: _MAX_VALUE_CHARS - 3]}..."
