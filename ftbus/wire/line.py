"""A client's end of one connection. It never reconnects, so nothing in it is lost or reordered."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Protocol

LINGER_S = 0.2


class Hangup(Enum):
    NOT_LISTENING = auto()
    KEY_REFUSED = auto()
    CLOSED = auto()


OnFrame = Callable[[bytes], None]
OnHangup = Callable[[Hangup], None]  # comes after the last frame


class Line(Protocol):
    def send(self, frames: Iterable[bytes]) -> None:
        """Never blocks or fails: if the connection has gone, a hangup is about to say so."""

    def read_now(self) -> None:
        """Take what is waiting, without a turn of the loop."""

    def close(self, linger: bool) -> None:
        """With `linger`, what is still unsent has a moment to leave."""
