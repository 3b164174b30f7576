"""Frames: one ZeroMQ message holds a msgpack array of messages, each a map with a type `t`."""

import math
import threading
from collections.abc import Sequence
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


def pack_frames(messages: Sequence[Message]) -> list[bytes]:
    """The messages in order, in one frame if the limits allow."""
    if len(messages) <= limits.FRAME_MESSAGES:
        frame = _local.packer.pack(messages)
        if len(frame) <= limits.FRAME_BYTES or len(messages) == 1:
            return [frame] if messages else []
    half = len(messages) // 2
    return pack_frames(messages[:half]) + pack_frames(messages[half:])


def unpack(data: bytes, what: str) -> Any:
    """Unlike msgspec, this refuses keys that are not text, which could be made to collide."""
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
