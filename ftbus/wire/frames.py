"""Frames: one ZeroMQ message holds a msgpack array of messages, each a map with a type `t`."""

import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgpack

from ftbus import limits
from ftbus.errors import InvalidInput, Rejected

PROTOCOL = 1

Message = dict[str, Any]
T = TypeVar("T")


class _Local(threading.local):
    """A packer is costly to make, and not safe to share."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer()


_local = _Local()


def pack(value: object) -> bytes:
    data: bytes = _local.packer.pack(value)
    return data


def pack_frames(messages: Iterable[Message]) -> Iterator[bytes]:
    """The messages in order, in as few frames as the limits allow."""
    packer = _local.packer
    parts: list[bytes] = []
    size = 0
    for message in messages:
        part = packer.pack(message)
        if parts and (
            size + len(part) > limits.FRAME_BYTES - 8 or len(parts) == limits.FRAME_MESSAGES
        ):
            yield packer.pack_array_header(len(parts)) + b"".join(parts)
            parts, size = [], 0
        parts.append(part)
        size += len(part)
    if parts:
        yield packer.pack_array_header(len(parts)) + b"".join(parts)


def unpack(data: bytes, what: str) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise InvalidInput(
            f"{what} is not valid msgpack: {error or type(error).__name__}"
        ) from None


def unpack_frame(frame: bytes) -> list[Message]:
    messages = unpack(frame, "the frame")
    if type(messages) is not list or len(messages) > limits.FRAME_MESSAGES:
        raise InvalidInput(f"a frame is an array of at most {limits.FRAME_MESSAGES} messages")
    for message in messages:
        if type(message) is not dict or type(message.get("t")) is not str:
            raise InvalidInput("a message is a map with a type, 't'")
    return messages


def optional(message: Message, key: str, kind: type[T]) -> T | None:
    """A field of a message from a peer that is not trusted."""
    value = message.get(key)
    if value is None:
        return None
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind:
        raise InvalidInput(f"the field {key!r} must be of type {kind.__name__}")
    if isinstance(value, int | float) and not (math.isfinite(value) and 0 <= value < 2**62):
        raise InvalidInput(f"the field {key!r} is out of range")
    return value


def required(message: Message, key: str, kind: type[T]) -> T:
    value = optional(message, key, kind)
    if value is None:
        raise InvalidInput(f"the field {key!r} is missing")
    return value


def checked_name(text: str, what: str) -> str:
    if (
        not isinstance(text, str)
        or not 0 < len(text) <= limits.NAME_CHARS
        or not text.isprintable()
    ):
        raise InvalidInput(f"{what} must be 1 to {limits.NAME_CHARS} printable characters")
    return text


def check_protocol(hello: Message) -> None:
    if required(hello, "protocol", int) != PROTOCOL:
        raise Rejected(
            f"the client speaks protocol {hello['protocol']} and this side speaks {PROTOCOL}; "
            "upgrade the older one"
        )


def error_message(kind: str, error: Rejected, **fields: Any) -> Message:
    return {"t": kind, "code": error.code, "reason": str(error)[:1000], **fields}
