"""Writes the bodies that the bridge publishes, and recognizes them if they come back."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from ftbus import Event

_REPORT_MARK = "ftbus_bridge"
_EXCERPT_CHARS = 256


class BridgeStatus(StrEnum):
    """What the retained status topic says."""

    ONLINE = "online"
    STALE = "stale"  # the bridge runs, but the retained conditions may be out of date
    OFFLINE = "offline"


def event_body(event: Event, max_bytes: int) -> bytes:
    """Write an event as JSON.

    An event over the server's limit goes without its payload and ranks, since it would otherwise
    block all that follow it.
    """
    fields = event.model_dump(mode="json")
    whole = _json(fields)
    if len(whole) <= max_bytes:
        return whole
    return _json(fields | {"payload": {}, "ranks": [], "truncated": True})


def gap_report(bridge: str, reason: str) -> bytes:
    return _json({_REPORT_MARK: bridge, "reason": reason})


def rejection_report(bridge: str, topic: str, body: bytes, reason: str) -> bytes:
    texts = {"topic": topic, "reason": reason, "message": body.decode(errors="replace")}
    return _json({_REPORT_MARK: bridge} | {key: excerpt(text) for key, text in texts.items()})


def excerpt(text: str) -> str:
    return text[:_EXCERPT_CHARS]


def is_from_a_bridge(fields: Mapping[str, Any]) -> bool:
    """Tell a bridge's output by its body, since a relay may change topics and drop properties."""
    return _REPORT_MARK in fields or ("seq" in fields and "stored" in fields)


def _json(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()
