"""This module defines the form in which an event travels and is stored.

The broker handles only this form. Decoding it takes a tenth of the time that pydantic needs, and
leaves the payload as bytes. A client makes an `Event` from it only when a caller wants one.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict

from ftbus.events.event import ConditionKey, Event, Severity
from ftbus.events.models import filled

NO_PAYLOAD = Raw(b"\x80")  # an empty map, in msgpack
_read_payload = msgspec.msgpack.Decoder().decode
_from_timestamp = datetime.fromtimestamp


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

    def as_fields(self) -> dict[str, Any]:
        """Return the fields of its `Event`. Until the broker stores it, `stored` is its `time`."""
        fields: dict[str, Any] = asdict(self)
        time = fields["time"] = _from_timestamp(self.time, UTC)
        fields["stored"] = _from_timestamp(self.stored, UTC) if self.seq else time
        fields["payload"] = _read_payload(self.payload)
        return fields


def to_event(raw: RawEvent) -> Event:
    """Make an `Event` from a raw event that has already been checked."""
    return filled(Event, raw.as_fields())
