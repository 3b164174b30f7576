"""An event as it travels and is stored: what the broker handles, and what an `Event` is made from.

Reading one takes a tenth of the time that pydantic needs, and leaves its payload unread.
"""

from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import asdict
from pydantic import BaseModel

from ftbus import limits
from ftbus.events.event import ConditionKey, Event, Severity

NO_PAYLOAD = Raw(b"\x80")

_Word = Annotated[str, Meta(max_length=limits.WORD_CHARS)]
_Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARS)]
_Time = Annotated[float, Meta(ge=0, lt=2e10)]


class RawEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The fields of `Event`, in its order. Types and lengths are checked only by decoding."""

    seq: int = 0
    id: _Name
    time: _Time
    stored: _Time = 0.0
    space: _Word
    name: _Word
    severity: Severity
    node: _Name | None = None
    client: _Name | None = None
    user: str | None = None
    role: str | None = None
    job: _Name | None = None
    attempt: _Name | None = None
    ranks: tuple[Annotated[int, Meta(ge=0, lt=limits.RANKS)], ...] = ()
    owner: _Name | None = None
    condition: Annotated[str, Meta(min_length=1, max_length=limits.CONDITION_CHARS)] | None = None
    closes: bool = False
    cause: _Name | None = None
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
    """For one that has been checked. Until it is stored, `stored` is its `time`."""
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
