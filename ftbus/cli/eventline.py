"""An event as one line for people."""

import json

from rich.text import Text

from ftbus.cli.output import SEVERITY_STYLES, plain
from ftbus.events.event import Event
from ftbus.hostlist import ranges

_LONGEST_VALUE = 120


def event_line(event: Event) -> Text:
    parts = [
        plain(f"{event.stored.astimezone():%m-%d %H:%M:%S.%f}"[:-3], "dim"),
        plain(f"{event.seq:>6}", "dim"),
        plain(f"{event.severity:<7}", SEVERITY_STYLES[event.severity]),
        plain(event.name, "bold"),
        plain(event.space, "dim"),
    ]
    whom = {
        "node": event.node,
        "job": event.job,
        "attempt": event.attempt,
        "ranks": ranges(event.ranks),
    }
    parts += [plain(f"{key}={value}", "cyan") for key, value in whom.items() if value]
    parts += [plain(f"{key}={_brief(value)}") for key, value in event.payload.items()]
    if event.condition is not None:
        parts.append(plain(f"({'closes' if event.closes else 'opens'} {event.condition})", "dim"))
    return Text(" ").join(parts)


def _brief(value: object) -> str:
    bare = isinstance(value, str) and value and " " not in value
    text = str(value) if bare else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
