"""Encodes, checks and decodes events. An event is checked where it enters, and then trusted.

An event has three forms. A program gives a `Draft` and gets an `Event`. Between them it is a
`RawEvent`, which `write` and `read` turn into bytes and back.
"""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ftbus import limits
from ftbus.arguments import show
from ftbus.errors import InvalidInput
from ftbus.events.event import NAME_PATTERN, SPACE_PATTERN, WORD_PATTERN, Draft, Event, Severity
from ftbus.events.raw import RawEvent, to_event
from ftbus.wire import payloads
from ftbus.wire.frames import unpack

_NAMES = ("id", "node", "client", "job", "attempt", "owner", "condition", "cause")
_WORDS = f"letters, digits and _, {limits.WORD_CHARS} characters at most"
_RULE_FOR_FIELD = {
    "time": "must be Unix seconds, from 1970 on",
    "space": f"must be region.category.component: {_WORDS}",
    "name": f"must be {_WORDS}",
    "severity": "must be info, warning, error or fatal",
    "ranks": f"must be a list of whole numbers from 0 to {limits.RANKS - 1:,}",
    "closes": "must be true or false",
} | {
    name: f"must be text of 1 to {most} characters, with no control characters"
    for name in _NAMES
    for most in [limits.CONDITION_CHARS if name == "condition" else limits.NAME_CHARS]
}
_FIELD_IN_ERROR = re.compile(r" - at `\$\.(\w+)[^`]*`$|^Object missing required field `(\w+)`$")
_UNWRITABLE = (OverflowError, RecursionError, TypeError, ValueError)
_Word = Annotated[str, Meta(max_length=limits.WORD_CHARS)]
_Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
_Ranks = tuple[Annotated[int, Meta(ge=0, lt=limits.RANKS)], ...]


class _IncomingEvent(RawEvent, kw_only=True):
    """An event with the limits on its fields.

    Only what enters is held to them, so a stored event stays readable if a limit is lowered.
    """

    id: _Name
    time: Annotated[float, Meta(ge=0, lt=2e10)]
    space: _Word
    name: _Word
    node: _Name | None = None
    client: _Name | None = None
    job: _Name | None = None
    attempt: _Name | None = None
    ranks: _Ranks = ()
    owner: _Name | None = None
    condition: Annotated[str, Meta(min_length=1, max_length=limits.CONDITION_CHARS)] | None = None
    cause: _Name | None = None


class _PlainDraft(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The commonest kind of draft: it has a flat payload, and no condition or time of its own.

    Once it is given an id, a time and a client, it encodes as its event does.
    """

    id: Any = None
    time: None = None
    space: _Word
    name: _Word
    severity: Severity
    node: _Name | None = None
    client: Any = None
    job: _Name | None = None
    attempt: _Name | None = None
    ranks: _Ranks = ()
    owner: _Name | None = None
    condition: None = None
    closes: bool = False
    cause: _Name | None = None
    payload: payloads.FlatPayload | None = None
    expect: None = None


def _to_encodable(value: object) -> object:
    """Replace a type that msgspec cannot encode, so that the check after it names the field."""
    if isinstance(value, str):
        return str.__str__(value)
    return list(value) if isinstance(value, Collection) else {}


write = msgspec.msgpack.Encoder(enc_hook=_to_encodable).encode
read = msgspec.msgpack.Decoder(RawEvent).decode
_read_incoming = msgspec.msgpack.Decoder(_IncomingEvent).decode


def event_ids() -> Iterator[str]:
    """Return a source of ids that are unique across publishers, and cheaper than UUIDs."""
    return map(f"{os.urandom(8).hex()}-%x".__mod__, itertools.count(1))


def _to_raw(draft: Draft | Event, event_id: str, client: str | None, now: float) -> RawEvent:
    """Complete a draft. Only its time and payload are checked: `from_caller` does the rest."""
    if draft.time is not None and not (isinstance(draft.time, datetime) and draft.time.tzinfo):
        raise InvalidInput("bad event: time must be a datetime with a time zone")
    return RawEvent(
        id=event_id,
        time=now if draft.time is None else draft.time.timestamp(),
        space=draft.space,
        name=draft.name,
        severity=draft.severity,  # type: ignore[arg-type]
        node=draft.node,
        client=client,
        job=draft.job,
        attempt=draft.attempt,
        ranks=() if draft.ranks is None else draft.ranks,  # type: ignore[arg-type]
        owner=draft.owner,
        condition=draft.condition,
        closes=draft.closes or False,
        cause=draft.cause,
        payload=payloads.packed(draft.payload),
    )


def from_caller(
    draft: Draft, event_id: str, client: str | None, now: float
) -> tuple[RawEvent, bytes]:
    """Check a draft, just as the broker will, and return its event with the event's bytes."""
    given = _to_raw(draft, event_id, client, now)
    try:
        body = write(given)
    except _UNWRITABLE as error:
        for field in _RULE_FOR_FIELD:
            if not _can_write(value := getattr(given, field)):
                raise _bad_field(field, f"not {show(value)}") from None
        raise InvalidInput(f"bad event: it cannot be sent: {error}") from None
    return _checked((body,), given)[0], body


def plain_body(fields: dict[str, Any], event_id: str, client: str, now: float) -> bytes | None:
    """Check and encode a plain draft, given by its fields, with nearly all the work done in C.

    For any other draft it returns None. `from_caller`, which is slower, must then take it or say
    what is wrong with it.
    """
    try:
        event = msgspec.convert(fields, _PlainDraft)
        _check_space_and_name(event.space, event.name)
        event.id, event.time, event.client = event_id, now, client  # type: ignore[assignment]
        # msgspec reads a subclass of dict behind its methods, and rounds a Decimal to a float.
        if (payload := fields["payload"]) is not None:
            if type(payload) is not dict or Decimal in map(type, payload.values()):
                return None
            event.payload = event.payload or None
        body = write(event)
    except (InvalidInput, *_UNWRITABLE):
        return None
    names = f"{event.node or ''}{event.job or ''}"
    if event.attempt or event.owner or event.cause:
        names += f"{event.attempt}{event.owner}{event.cause}"
    is_good = names.isprintable() and not event.closes and len(body) <= limits.EVENT_BYTES
    return body if is_good else None


def _can_write(value: object) -> bool:
    try:
        write(value)
    except _UNWRITABLE:
        return False
    return True


def from_draft(draft: Draft, event_id: str, client: str | None, now: float) -> tuple[Event, bytes]:
    """As `from_caller`, for those who want an `Event`."""
    event, body = from_caller(draft, event_id, client, now)
    return to_event(event), body


def from_publisher(bodies: Iterable[object]) -> list[RawEvent]:
    """Check what a publisher sent. Drop the broker's own fields, and any unknown ones."""
    events, admitted = _checked(bodies), payloads.admitted
    for event in events:
        event.payload = admitted(event.payload)
        event.seq, event.stored, event.user, event.role = 0, 0.0, None, None
    return events


def _checked(bodies: Iterable[object], given: RawEvent | None = None) -> list[RawEvent]:
    """Decode and check events. `given` is what a lone one was encoded from, for error messages.

    It is one loop, since a call for each step would cost more than the steps.
    """
    events: list[RawEvent] = []
    space = name = None
    for body in bodies:
        if type(body) is not bytes:
            raise InvalidInput("bad event: it must be sent as msgpack inside a bin")
        if len(body) > limits.EVENT_BYTES:
            raise payloads.too_large(len(body))
        try:
            event = _read_incoming(body)
        except (ValueError, RecursionError) as error:
            raise _explain_failure(body, error, given) from None
        if event.name != name or event.space != space:
            _check_space_and_name(space := event.space, name := event.name)
        names = f"{event.id}{event.node or ''}{event.client or ''}{event.job or ''}"
        if event.attempt or event.owner or event.condition or event.cause:
            names += f"{event.attempt}{event.owner}{event.condition}{event.cause}"
        # This test is far quicker than the pattern, and stricter, so the pattern is rarely needed.
        if not names.isprintable():
            _check_names(event)
        if event.closes and event.condition is None:
            raise InvalidInput("bad event: it closes a condition, but names none")
        events.append(event)
    return events


def _check_names(event: RawEvent) -> None:
    for field in _NAMES:
        if (value := getattr(event, field)) and not re.fullmatch(NAME_PATTERN, value):
            raise _bad_field(field, f"not {value!r:.80}")


@lru_cache(maxsize=1024)
def _check_space_and_name(space: str, name: str) -> None:
    if not re.fullmatch(SPACE_PATTERN, space):
        raise _bad_field("space", f"not {space!r}")
    if not re.fullmatch(WORD_PATTERN, name):
        raise _bad_field("name", f"not {name!r}")


def _bad_field(field: str, given: str) -> InvalidInput:
    return InvalidInput(f"bad event: {field} {_RULE_FOR_FIELD[field]}, {given}")


def _explain_failure(body: bytes, error: Exception, given: RawEvent | None) -> InvalidInput:
    """Turn msgspec's error into one that names the field, its rule, and the value given."""
    found = _FIELD_IN_ERROR.search(str(error))
    if found is None or (field := found[1] or found[2]) not in _RULE_FOR_FIELD:
        return InvalidInput(f"bad event: it must be a msgpack map of its fields: {error!s:.200}")
    if found[2]:
        return _bad_field(field, "and is missing")
    value = getattr(given, field) if given else unpack(body, "the event")[field]
    return _bad_field(field, f"not {show(value)}")


def moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def encode(event: Event) -> bytes:
    """Encode an event that has been checked, whether or not it has been stored."""
    raw = _to_raw(event, event.id, event.client, 0)
    raw.user, raw.role = event.user, event.role
    if event.seq:
        raw.seq, raw.stored = event.seq, event.stored.timestamp()
    return write(raw)


def decode(data: bytes) -> Event:
    """Read an event that a broker or an agent has checked."""
    return to_event(read(data))
