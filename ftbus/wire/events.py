"""Events as bytes. An event is checked where it enters, and its bytes are passed on unread."""

import itertools
import math
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgpack
from pydantic import ValidationError

from ftbus import limits
from ftbus.errors import InvalidInput
from ftbus.events.event import Draft, Event
from ftbus.wire.frames import pack, unpack

_validate = Event.__pydantic_validator__.validate_python
_PLAIN = frozenset({str, int, bool, type(None)})
_LATEST_TIME = 2e10  # pydantic would take a greater number for milliseconds
_ADVICE = {
    "space": "must be region.category.component: letters, digits and _, 63 characters at most",
    "name": "must be letters, digits and _, 63 characters at most",
    "severity": "must be info, warning, error or fatal",
    "ranks": "must be a list of whole numbers from 0",
    "payload": "must be a map with text keys",
    "closes": "must be true or false",
    "condition": f"must be 1 to {limits.CONDITION_CHARS} characters, with no control characters",
}
_NAME_ADVICE = f"must be text of 1 to {limits.NAME_CHARS} characters, with no control characters"


class EventIds:
    """Ids that are unique across publishers, and far cheaper than a UUID each."""

    def __init__(self) -> None:
        self._prefix = secrets.token_hex(8)
        self._counter = itertools.count(1)

    def next(self) -> str:
        return f"{self._prefix}-{next(self._counter):x}"


def from_draft(draft: Draft, event_id: str, client: str | None, now: float) -> tuple[Event, bytes]:
    """Check a draft, and give the event that it will become, with its bytes for the broker."""
    if draft.time is not None and getattr(draft.time, "tzinfo", None) is None:
        raise InvalidInput("bad event: time must be a datetime with a time zone")
    fields = {
        "id": event_id,
        "time": now if draft.time is None else draft.time.timestamp(),
        "space": draft.space,
        "name": draft.name,
        "severity": draft.severity,
        "node": draft.node,
        "client": client,
        "job": draft.job,
        "attempt": draft.attempt,
        "ranks": draft.ranks,
        "owner": draft.owner,
        "condition": draft.condition,
        "closes": draft.closes,
        "cause": draft.cause,
        "payload": draft.payload,
    }
    event = _checked(fields)
    try:
        body = encode(event)
    except (OverflowError, UnicodeEncodeError) as error:
        raise InvalidInput(f"bad event: the payload cannot be sent: {error}") from None
    _check_size(body)
    return event, body


def from_publisher(body: object) -> Event:
    """Read what a publisher sent. Fields that this version does not know are left out."""
    if type(body) is not bytes:
        raise InvalidInput("bad event: it must be sent as msgpack inside a bin")
    _check_size(body)
    fields = unpack(body, "the event")
    if type(fields) is not dict:
        raise InvalidInput("bad event: it must be a map")
    return _checked(fields)


def _check_size(body: bytes) -> None:
    if len(body) > limits.EVENT_BYTES:
        raise InvalidInput(
            f"bad event: it is {len(body):,} bytes; the limit is {limits.EVENT_BYTES:,}"
        )


def _checked(fields: dict[str, Any]) -> Event:
    time: Any = fields.get("time")
    if type(time) not in (float, int) or not 0 <= time < _LATEST_TIME:
        raise InvalidInput("bad event: time must be Unix seconds, from 1970 on")
    fields["stored"] = time
    fields["seq"] = 0
    try:
        event: Event = _validate(fields)
    except ValidationError as error:
        flaw = error.errors()[0]
        name = str(flaw["loc"][0]) if flaw["loc"] else "a field's name"
        given = "and is missing" if flaw["type"] == "missing" else f"not {_brief(flaw['input'])}"
        raise InvalidInput(
            f"bad event: {name} {_ADVICE.get(name, _NAME_ADVICE)}, {given}"
        ) from None
    if event.closes and event.condition is None:
        raise InvalidInput("bad event: it closes a condition, but names none")
    for value in event.payload.values():
        if type(value) not in _PLAIN:
            _check_json(value, 2)
    return event


def _brief(value: object) -> str:
    return repr(value)[:80] if isinstance(value, str | int | float) else type(value).__name__


def _check_json(value: object, depth: int) -> None:
    """Payloads hold what JSON holds, so that every export and bridge can carry them."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidInput(f"bad event: the payload holds {value}, which JSON cannot")
    elif isinstance(value, dict | list) or type(value) is tuple:
        if depth > limits.PAYLOAD_DEPTH:
            raise InvalidInput(f"bad event: the payload nests deeper than {limits.PAYLOAD_DEPTH}")
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise InvalidInput("bad event: the payload's keys must be text")
            value = value.values()
        for item in value:
            if type(item) not in _PLAIN:
                _check_json(item, depth + 1)
    elif not isinstance(value, str | int):
        raise InvalidInput(
            f"bad event: the payload holds a {type(value).__name__}, which JSON cannot"
        )


def stamp(event: Event, **stamps: object) -> None:
    """Fill in the broker's fields of an event that nobody else has seen yet.

    Copying the frozen model instead would cost as much as validating it again.
    """
    event.__dict__.update(stamps)


def moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def encode(event: Event) -> bytes:
    fields = {name: value for name, value in event.__dict__.items() if value}
    fields["time"] = event.time.timestamp()
    if event.seq:
        fields["stored"] = event.stored.timestamp()
    else:
        del fields["stored"]
    return pack(fields)


def decode(data: bytes) -> Event:
    """Read an event that a broker or an agent has checked."""
    fields = msgpack.unpackb(data)
    if "stored" not in fields:
        fields["stored"] = fields["time"]
    event: Event = _validate(fields)
    return event
