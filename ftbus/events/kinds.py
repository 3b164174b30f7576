"""Tells which built-in event an event is, if any."""

from typing import Any

from ftbus.events import catalog
from ftbus.events.event import Event


def kind_of(event: Event) -> catalog.Kind[Any] | None:
    """Return a built-in event's kind, and None for any other, even one of the same name."""
    kind = catalog.KINDS.get(event.name.upper())
    return kind if kind and kind.matches(event) else None


def payload_of(event: Event) -> catalog.Payload | None:
    """Return a built-in event's typed payload, or None if it is malformed or not built in."""
    return kind.read(event) if (kind := kind_of(event)) else None
