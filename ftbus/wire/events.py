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
_DRAFTED = tuple(name for name in Draft.__slots__ if name not in ("time", "expect"))
# Fewer than 16, so that their map has a header of one byte.
_PUBLISHERS = frozenset(Event.model_fields) - {"seq", "stored", "user", "role", "owner"}
_SMALL_MAP = 0x80
_MAP_OF = [msgpack.Packer().pack_map_header(count) for count in range(len(Event.model_fields) + 1)]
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


def draft_fields(draft: Draft) -> dict[str, Any]:
    fields = {name: getattr(draft, name) for name in _DRAFTED}
    if draft.time is not None:
        if getattr(draft.time, "tzinfo", None) is None:
            raise InvalidInput("bad event: time must be a datetime with a time zone")
        fields["time"] = draft.time.timestamp()
    return fields


def from_draft(draft: Draft, event_id: str, client: str | None, now: float) -> tuple[Event, bytes]:
    return from_fields(draft_fields(draft), event_id, client, now)


def from_fields(
    given: dict[str, Any], event_id: str, client: str | None, now: float
) -> tuple[Event, bytes]:
    """Check what a caller gave, and return the event that it will become, with its bytes."""
    fields = {"id": event_id, "time": now, "client": client}
    for name, value in given.items():
        if value is not None:
            fields[name] = value
    event = _checked(fields)
    del fields["stored"]
    if "ranks" in fields:
        fields["ranks"] = event.ranks  # it may have been any sequence
    if "payload" in fields:
        fields["payload"] = event.payload
    try:
        body = pack(fields)
    except (OverflowError, TypeError, UnicodeEncodeError) as error:
        raise InvalidInput(f"bad event: it cannot be sent: {error}") from None
    if len(body) > limits.EVENT_BYTES:
        raise _too_large(body)
    return event, body


def from_publisher(body: object, node: str | None = None) -> tuple[Event, bytes]:
    """Check what a publisher sent. `node` is that of an event which names none.

    The bytes returned hold only fields that a publisher may give, and this version knows.
    """
    if type(body) is not bytes:
        raise InvalidInput("bad event: it must be sent as msgpack inside a bin")
    if len(body) > limits.EVENT_BYTES:
        raise _too_large(body)
    fields = unpack(body, "the event")
    if type(fields) is not dict:
        raise InvalidInput("bad event: it must be a map")
    plain = body[0] == _SMALL_MAP + len(fields) and fields.keys() <= _PUBLISHERS
    if node is not None and fields.get("node") is None:
        fields["node"], plain = node, False
    if plain:
        return _checked(fields), body
    known = {name: value for name, value in fields.items() if name in _PUBLISHERS}
    event = _checked({**known, "owner": fields.get("owner")})
    return event, pack(known)


def _too_large(body: bytes) -> InvalidInput:
    return InvalidInput(
        f"bad event: it is {len(body):,} bytes; the limit is {limits.EVENT_BYTES:,}"
    )


def _checked(fields: dict[str, Any]) -> Event:
    time: Any = fields.get("time")
    if type(time) not in (float, int) or not 0 <= time < _LATEST_TIME:
        raise InvalidInput("bad event: time must be Unix seconds, from 1970 on")
    fields["stored"] = time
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
        if type(value) not in _PLAIN and not (type(value) is float and math.isfinite(value)):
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


def stamp(event: Event, stamps: Mapping[str, object]) -> None:
    """Fill in the broker's fields of an event that nobody else has seen yet.

    Copying the frozen model instead would cost as much as validating it again.
    """
    event.__dict__.update(stamps)


def moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def encode(event: Event) -> bytes:
    """An event that is not stored yet, whole."""
    fields = {name: value for name, value in event.__dict__.items() if value and name != "stored"}
    return pack({**fields, "time": event.time.timestamp()})


class Stamper:
    """Adds the broker's fields to one author's events, and to their bytes without reading them."""

    def __init__(self, stored: float, user: str, role: str) -> None:
        role = str(role)
        self._fields: dict[str, object] = {"stored": moment(stored), "user": user, "role": role}
        self._packed = pack({"stored": stored, "user": user, "role": role})[1:] + pack("seq")

    def __call__(self, event: Event, body: bytes, seq: int, owner: str | None) -> bytes:
        """`body` is from `from_publisher`."""
        fields = event.__dict__
        fields.update(self._fields)
        fields["seq"], fields["owner"] = seq, owner
        if owner is None:
            return b"".join((_MAP_OF[body[0] - _SMALL_MAP + 4], body[1:], self._packed, pack(seq)))
        tail = pack(seq) + pack("owner") + pack(owner)
        return b"".join((_MAP_OF[body[0] - _SMALL_MAP + 5], body[1:], self._packed, tail))


def decode(data: bytes) -> Event:
    """Read an event that a broker or an agent has checked."""
    fields = msgpack.unpackb(data)
    if "stored" not in fields:
        fields["stored"] = fields["time"]
    event: Event = _validate(fields)
    return event
