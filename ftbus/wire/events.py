"""Events as bytes. An event is checked where it enters, and trusted from then on."""

import itertools
import re
import reprlib
import secrets
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta

from ftbus import limits
from ftbus.errors import InvalidInput
from ftbus.events.event import NAME_PATTERN, SPACE_PATTERN, WORD_PATTERN, Draft, Event
from ftbus.events.raw import RawEvent, to_event
from ftbus.wire import payloads
from ftbus.wire.frames import unpack

_NAMES = ("id", "node", "client", "job", "attempt", "owner", "condition", "cause")
_WORDS = f"letters, digits and _, {limits.WORD_CHARS} characters at most"
_ADVICE = {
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
_Word = Annotated[str, Meta(max_length=limits.WORD_CHARS)]
_Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]


class _Bounded(RawEvent, kw_only=True):
    """Only what enters is held to the limits, so that they can change under a stored event."""

    id: _Name
    time: Annotated[float, Meta(ge=0, lt=2e10)]
    space: _Word
    name: _Word
    node: _Name | None = None
    client: _Name | None = None
    job: _Name | None = None
    attempt: _Name | None = None
    ranks: tuple[Annotated[int, Meta(ge=0, lt=limits.RANKS)], ...] = ()
    owner: _Name | None = None
    condition: Annotated[str, Meta(min_length=1, max_length=limits.CONDITION_CHARS)] | None = None
    cause: _Name | None = None


def _plain(value: object) -> object:
    """What msgspec does not know, as something that it does. The check that follows decides."""
    if isinstance(value, str):
        return str.__str__(value)
    return list(value) if isinstance(value, Collection) else {}


write = msgspec.msgpack.Encoder(enc_hook=_plain).encode
read = msgspec.msgpack.Decoder(RawEvent).decode
_read_bounded = msgspec.msgpack.Decoder(_Bounded).decode


def event_ids() -> Iterator[str]:
    """Ids that are unique across publishers, and far cheaper than a UUID each."""
    return map(f"{secrets.token_hex(8)}-%x".__mod__, itertools.count(1))


def drafted(draft: Draft | Event, event_id: str, client: str | None, now: float) -> RawEvent:
    """Only its payload is checked yet: it is for `from_caller`."""
    if draft.time is not None and getattr(draft.time, "tzinfo", None) is None:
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


def from_caller(given: RawEvent) -> tuple[RawEvent, bytes]:
    """Check what a caller gave, just as the broker will, and return it with its bytes."""
    try:
        body = write(given)
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInput(f"bad event: it cannot be sent: {error}") from None
    return _checked(body, given), body


def from_draft(draft: Draft, event_id: str, client: str | None, now: float) -> tuple[Event, bytes]:
    """The event that a draft will become, and its bytes."""
    event, body = from_caller(drafted(draft, event_id, client, now))
    return to_event(event), body


def from_publisher(body: object) -> RawEvent:
    """Check what a publisher sent, and drop what it may not give, or this version does not know."""
    if type(body) is not bytes:
        raise InvalidInput("bad event: it must be sent as msgpack inside a bin")
    event = _checked(body)
    event.payload = payloads.admitted(event.payload)
    event.seq, event.stored, event.user, event.role = 0, 0.0, None, None
    return event


def _checked(body: bytes, given: RawEvent | None = None) -> RawEvent:
    payloads.check_size(len(body))
    try:
        event = _read_bounded(body)
    except (ValueError, RecursionError) as error:
        raise _unreadable(body, error, given) from None
    _check_kind(event.space, event.name)
    names = f"{event.id}{event.node or ''}{event.client or ''}{event.job or ''}"
    if event.attempt or event.owner or event.condition or event.cause:
        names += f"{event.attempt}{event.owner}{event.condition}{event.cause}"
    # Far quicker than the pattern, and stricter.
    if not names.isprintable():
        for field in _NAMES:
            if (value := getattr(event, field)) and not re.fullmatch(NAME_PATTERN, value):
                raise _bad(field, f"not {value!r:.80}")
    if event.closes and event.condition is None:
        raise InvalidInput("bad event: it closes a condition, but names none")
    return event


@lru_cache(maxsize=1024)
def _check_kind(space: str, name: str) -> None:
    if not re.fullmatch(SPACE_PATTERN, space):
        raise _bad("space", f"not {space!r}")
    if not re.fullmatch(WORD_PATTERN, name):
        raise _bad("name", f"not {name!r}")


def _bad(field: str, given: str) -> InvalidInput:
    return InvalidInput(f"bad event: {field} {_ADVICE[field]}, {given}")


def _unreadable(body: bytes, error: Exception, given: RawEvent | None) -> InvalidInput:
    found = _FIELD_IN_ERROR.search(str(error))
    if found is None or (field := found[1] or found[2]) not in _ADVICE:
        return InvalidInput(f"bad event: it must be a msgpack map of its fields: {error!s:.200}")
    if found[2]:
        return _bad(field, "and is missing")
    value = getattr(given, field) if given else unpack(body, "the event")[field]
    return _bad(field, f"not {reprlib.repr(value)}")


def stamp(event: Event, stamps: Mapping[str, object]) -> None:
    """Fill in the broker's fields of an event that nobody else has seen yet."""
    event.__dict__.update(stamps)


def moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)


def encode(event: Event) -> bytes:
    """An event that has been checked, but may not be stored yet."""
    raw = drafted(event, event.id, event.client, 0)
    raw.user, raw.role = event.user, event.role
    if event.seq:
        raw.seq, raw.stored = event.seq, event.stored.timestamp()
    return write(raw)


def decode(data: bytes) -> Event:
    """Read an event that a broker or an agent has checked."""
    return to_event(read(data))
