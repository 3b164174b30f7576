"""Encodes and decodes ZeroMQ's wire protocol, ZMTP 3.0 with the NULL mechanism, without any I/O.

Each side sends a greeting of 64 bytes and a READY command, and then frames. A frame is a byte of
flags, a size of one or eight bytes, and a body. A command is a frame with a flag of its own.
"""

import struct
from typing import NamedTuple

_MORE, _LONG, _COMMAND = 1, 2, 4  # the flags
_LONG_HEADER = struct.Struct(">BQ")
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MAJOR_VERSION, _MECHANISM = 10, slice(12, 32)  # places in the greeting

READY, ERROR, PING, PONG = b"READY", b"ERROR", b"PING", b"PONG"


class ProtocolError(Exception):
    """The peer's bytes are not ZMTP as ftbus speaks it. Nothing after them can be read."""


class MultipartError(ProtocolError):
    """The peer began a message of several frames."""

    def __init__(self) -> None:
        super().__init__("a message is one frame, and never multipart")


class ZmtpCommand(NamedTuple):
    """A frame that is for the other side's transport, and not for its application."""

    name: bytes
    data: bytes

    def encode(self) -> bytes:
        """Encode a command of up to 255 bytes, as all of ours are."""
        body = bytes([len(self.name)]) + self.name + self.data
        return bytes([_COMMAND, len(body)]) + body


def handshake(socket_type: bytes) -> bytes:
    """Return the greeting and the READY command of a DEALER or a ROUTER."""
    properties = b"\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type
    return _GREETING + ZmtpCommand(READY, properties).encode()


def encode_frame(body: bytes) -> bytes:
    return _LONG_HEADER.pack(_LONG, len(body)) + body


class ZmtpDecoder:
    """Holds the bytes that a peer has sent, and cuts them into frames and commands.

    It judges a frame by its header, so it never waits for a body that it would refuse.
    """

    def __init__(self, max_frame_bytes: int) -> None:
        self.greeted = False
        self.unread = bytearray()  # append what arrives
        self._ready = False
        self._max_frame_bytes = max_frame_bytes

    def take(self) -> bytes | ZmtpCommand | None:
        """Return the next frame or command, or None if it is not whole. Raises ProtocolError."""
        unread = self.unread
        if not (self.greeted or self._take_greeting()) or len(unread) < 2:
            return None
        flags, size, start = unread[0], unread[1], 2
        if flags & _MORE:
            raise MultipartError
        if flags & _LONG:
            if len(unread) < (start := _LONG_HEADER.size):
                return None
            _, size = _LONG_HEADER.unpack_from(unread)
        if size > self._max_frame_bytes:
            raise ProtocolError(f"a frame has at most {self._max_frame_bytes:,} bytes")
        if len(unread) < start + size:
            return None
        body = bytes(unread[start : start + size])
        del unread[: start + size]
        if flags & _COMMAND:
            return self._parse_command(body)
        if not self._ready:
            raise ProtocolError("a frame came before the READY command")
        return body

    def _take_greeting(self) -> bool:
        theirs = self.unread[: len(_GREETING)]
        if theirs and theirs[0] != _GREETING[0]:
            raise ProtocolError("it does not speak ZMTP")
        if len(theirs) < len(_GREETING):
            return False
        if theirs[_MAJOR_VERSION] < 3 or theirs[_MECHANISM] != _GREETING[_MECHANISM]:
            raise ProtocolError("it does not speak ZMTP 3 with the NULL mechanism")
        del self.unread[: len(_GREETING)]
        self.greeted = True
        return True

    def _parse_command(self, body: bytes) -> ZmtpCommand:
        if not body or len(body) <= body[0]:
            raise ProtocolError("a command is shorter than its name")
        command = ZmtpCommand(body[1 : 1 + body[0]], body[1 + body[0] :])
        self._ready |= command.name == READY
        return command
