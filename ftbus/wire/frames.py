"""Packs and unpacks frames. A frame is one ZeroMQ message: a msgpack array of messages."""

import threading
from collections.abc import Sequence
from typing import Any

import msgpack
import msgspec

from ftbus import limits
from ftbus.arguments import show
from ftbus.errors import InvalidInput
from ftbus.wire.messages import Envelope, Message


class _ThreadPacker(threading.local):
    """Gives each thread a packer, since one is costly to make and not safe to share."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer()


_local = _ThreadPacker()


def pack(value: object) -> bytes:
    data: bytes = _local.packer.pack(value)
    return data


# msgspec refuses a subclass of str or float, such as NumPy's, which msgpack takes.
_encode = msgspec.msgpack.Encoder(enc_hook=lambda value: msgspec.Raw(pack(value))).encode


def pack_frames(messages: Sequence[Message | Envelope]) -> list[bytes]:
    """Pack the messages in order, in one frame if the limits allow."""
    if len(messages) <= limits.FRAME_MESSAGES:
        frame = _encode([_repack(each) if type(each) is Envelope else each for each in messages])
        if len(frame) <= limits.FRAME_BYTES or len(messages) == 1:
            return [frame] if messages else []
    half = len(messages) // 2
    return pack_frames(messages[:half]) + pack_frames(messages[half:])


def _repack(envelope: Envelope) -> msgspec.Raw:
    """Write with the library that read it, so that whatever it holds passes on unchanged."""
    fields = envelope.fields
    return msgspec.Raw(pack(fields if envelope.via is None else {**fields, "via": envelope.via}))


def unpack(data: bytes, what: str) -> Any:
    """Unpack untrusted bytes. Unlike msgspec, it refuses numbers as keys, which could collide."""
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        cause = error or type(error).__name__
        raise InvalidInput(f"{what} is not valid msgpack: {cause}") from None


def unpack_frame(frame: bytes) -> list[Envelope]:
    """Split a frame into its messages, whose fields are not yet checked. Raises InvalidInput."""
    messages = unpack(frame, "the frame")
    if type(messages) is not list or len(messages) > limits.FRAME_MESSAGES:
        raise InvalidInput(f"a frame is an array of at most {limits.FRAME_MESSAGES} messages")
    return [*map(Envelope.of, messages)]


def checked_name(text: str, what: str) -> str:
    """Return the text if it is fit to name something, and otherwise raise InvalidInput."""
    if isinstance(text, str) and 0 < len(text) <= limits.NAME_CHARS and text.isprintable():
        return text
    raise InvalidInput(
        f"{what} must be 1 to {limits.NAME_CHARS} printable characters, not {show(text)}"
    )
