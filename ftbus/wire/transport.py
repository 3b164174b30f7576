"""The interface of a client's end of one connection."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Protocol

LINGER_S = 0.2  # how long closing may wait for unsent frames
TOO_MANY = "too many connections"  # how a daemon's reason for `NO_ROOM` begins


class CloseReason(Enum):
    """Why a connection ended, as far as the socket can tell."""

    NOT_LISTENING = auto()
    KEY_REFUSED = auto()
    NO_ROOM = auto()
    CLOSED = auto()


OnFrame = Callable[[bytes], None]
OnClose = Callable[[CloseReason], None]  # comes after the last frame


class Transport(Protocol):
    """Carries frames over one connection. It never reconnects, so none is lost or reordered."""

    def send(self, frames: Iterable[bytes]) -> None:
        """Send or queue the frames. It never blocks or raises: `OnClose` reports any failure."""

    def read_now(self) -> None:
        """Deliver the frames that have arrived, without waiting for the event loop."""

    def close(self, linger: bool) -> None:
        """Close the socket. With `linger`, unsent frames have a moment to leave."""
