"""Checks payloads. They may hold only what JSON can, so that every export can carry them.

Most payloads are flat maps of plain values, so those take a quicker path than nested ones.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from ftbus import limits
from ftbus.errors import InvalidInput
from ftbus.events.raw import NO_PAYLOAD
from ftbus.wire.frames import pack, unpack

_PLAIN = frozenset({str, int, bool, type(None)})
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
FlatPayload = dict[str, str | int | _Finite | bool | None]
_read_flat = msgspec.msgpack.Decoder(FlatPayload).decode
_encode = msgspec.msgpack.Encoder().encode


def packed(payload: object) -> Raw:
    """Check and encode the payload that a caller in this process gave."""
    if payload is None:
        return NO_PAYLOAD
    try:
        if type(payload) is dict and _is_flat(payload):
            return Raw(_encode(payload)) if payload else NO_PAYLOAD
        if not isinstance(payload, Mapping):
            raise InvalidInput(f"bad event: payload must be a map, not {type(payload).__name__}")
        _check(payload := dict(payload), 1)
        return Raw(pack(payload))
    except (OverflowError, UnicodeEncodeError) as error:
        raise InvalidInput(f"bad event: the payload cannot be sent: {error}") from None


def admitted(payload: Raw) -> Raw:
    """Check the encoded payload that a publisher sent, and return the bytes to store."""
    if payload is NO_PAYLOAD:
        return payload
    try:
        _read_flat(payload)
    except (ValueError, RecursionError):
        payload = packed(unpack(bytes(payload), "the payload"))
        check_size(len(payload))  # repacking widens 32-bit floats to 64 bits
        return payload
    return payload.copy()  # a view would keep all of the publisher's bytes in memory


def check_size(size: int) -> None:
    if size > limits.EVENT_BYTES:
        raise too_large(size)


def too_large(size: int) -> InvalidInput:
    return InvalidInput(f"bad event: it is {size:,} bytes; the limit is {limits.EVENT_BYTES:,}")


def _is_flat(payload: dict[object, object]) -> bool:
    for key, value in payload.items():
        if type(key) is not str or (
            type(value) not in _PLAIN and not (type(value) is float and math.isfinite(value))
        ):
            return False
    return True


def _check(value: object, depth: int) -> None:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidInput(f"bad event: the payload holds {value}, which JSON cannot")
    elif isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise InvalidInput("bad event: the payload's keys must be text")
        _check_items(value.values(), depth)
    elif isinstance(value, list) or type(value) is tuple:
        _check_items(value, depth)
    elif not isinstance(value, str | int):
        kind = type(value).__name__
        raise InvalidInput(f"bad event: the payload holds a {kind}, which JSON cannot")


def _check_items(items: Iterable[object], depth: int) -> None:
    if depth > limits.PAYLOAD_DEPTH:
        raise InvalidInput(f"bad event: the payload nests deeper than {limits.PAYLOAD_DEPTH}")
    for item in items:
        if type(item) not in _PLAIN:
            _check(item, depth + 1)
