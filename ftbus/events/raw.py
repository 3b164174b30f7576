"""This module defines the form in which an event travels and is stored.

The broker handles only this form. Decoding it takes a tenth of the time that pydantic needs, and
leaves the payload as bytes. A client makes an `Event` from it only when a caller wants one.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict
from pydantic import BaseModel

from ftbus.events.event import ConditionKey, Event, Severity

NO_PAYLOAD = Raw(b"\x80")  # an empty map, in msgpack


class RawEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A raw event has the fields of `Event` in the same order, with times in Unix seconds.

    Making one checks nothing.
    """

    seq: int = 0
    id: str
    time: float
    stored: float = 0.0
    space: str
    name: str
    severity: Severity
    node: str | None = None
    client: str | None = None
    user: str | None = None
    role: str | None = None
    job: str | None = None
    attempt: str | None = None
    ranks: tuple[int, ...] = ()
    owner: str | None = None
    condition: str | None = None
    closes: bool = False
    cause: str | None = None
    payload: Raw = NO_PAYLOAD

    @property
    def key(self) -> ConditionKey | None:
        if self.condition is None:
            return None
        return ConditionKey(self.space.lower(), self.node, self.condition)


_read_payload = msgspec.msgpack.Decoder().decode
_from_timestamp = datetime.fromtimestamp
_ALL_FIELDS = set(Event.model_fields)
_set_fields, _set_given, _set_extra, _set_private = (
    vars(BaseModel)[f"__{slot}__"].__set__
    for slot in ("dict", "pydantic_fields_set", "pydantic_extra", "pydantic_private")
)


def to_event(raw: RawEvent) -> Event:
    """Make an `Event` from a raw event that has already been checked.

    If the broker has not stored the event yet, `stored` is set to its `time`.
    """
    fields: dict[str, Any] = asdict(raw)
    time = fields["time"] = _from_timestamp(raw.time, UTC)
    fields["stored"] = _from_timestamp(raw.stored, UTC) if raw.seq else time
    fields["payload"] = _read_payload(raw.payload)
    # This is `model_construct` without its loop over the fields, which costs more than validating.
    event = object.__new__(Event)
    _set_fields(event, fields)
    _set_given(event, _ALL_FIELDS)
    _set_extra(event, None)
    _set_private(event, None)
    return event
