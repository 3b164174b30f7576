"""Who is connected to a daemon, and who has to go when it has too many connections."""

import logging
import math
import pwd
import resource
import time
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, Protocol

from ftbus import limits
from ftbus.wire.transport import TOO_MANY

log = logging.getLogger(__name__)

# The room, out of the reserved files, in which TCP peers can prove themselves to a full daemon.
_SPARE_HANDSHAKES = 32
_WARNING_INTERVAL_S = 10.0


class Peer(NamedTuple):
    """One connection. A TCP client can choose its route, so the other fields identify it too."""

    route: bytes | int  # ZeroMQ's routing id, or the number of a Unix socket's connection
    address: str  # for the log
    key: str | None = None  # its CURVE public key
    uid: int | None = None  # this and `pid` are the kernel's word, on a Unix socket
    pid: int | None = None


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Accepted(Protocol):
    """A connection that a listener has accepted."""

    owner: Hashable  # its Unix user, key or host; None until a TCP peer's first frame
    has_spoken: bool

    def cut_off(self, reason: str) -> None:
        """End the connection, and remove it from the table."""


class ConnectionTable:
    """Holds a daemon's connections by owner, oldest first, and keeps them within its file limit.

    Room is made at the cost of the owner who has the most, so nobody can keep another out. Those
    with no owner yet get only the room that is left, so a stranger never displaces a client.
    """

    def __init__(self, per_owner: float = math.inf, files_each: int = 1) -> None:
        self._per_owner = per_owner
        self._files_each = files_each
        self._owned: dict[Hashable, dict[Accepted, None]] = {}
        self._owned_count = 0
        self._unowned: dict[Accepted, None] = {}
        self._next_warning = 0.0

    def add(self, connection: Accepted) -> None:
        """Take in a connection. If that makes too many, cut one off, which may be this one."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        capacity = (files - min(limits.RESERVED_FILES, files // 2)) // self._files_each
        if connection.owner is None:
            self._unowned[connection] = None
        else:
            theirs = self._owned.setdefault(connection.owner, {})
            theirs[connection] = None
            self._owned_count += 1
            if len(theirs) > self._per_owner:
                _least_useful(theirs).cut_off(f"{TOO_MANY}: a user may have {self._per_owner}")
            elif self._owned_count > capacity:
                # On a tie the newcomer's owner gives way, as `max` takes the first.
                most = max(theirs, *self._owned.values(), key=len)
                _least_useful(most).cut_off(_no_room(files))
        if self._unowned and self._owned_count + len(self._unowned) > capacity + _SPARE_HANDSHAKES:
            next(iter(self._unowned)).cut_off(_no_room(files))

    def remove(self, connection: Accepted) -> None:
        if connection.owner is None:
            del self._unowned[connection]
            return
        theirs = self._owned[connection.owner]
        del theirs[connection]
        self._owned_count -= 1
        if not theirs:
            del self._owned[connection.owner]

    def warn_cut_off(self, who: str, reason: str) -> None:
        """Log that a connection was cut off, but seldom, so that a flood cannot fill the log."""
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL_S
            log.warning("cut off %s: %s", who, reason)


def _least_useful(connections: dict[Accepted, None]) -> Accepted:
    """Pick the oldest that has never spoken, or else the newest, which has the least to lose."""
    silent = (each for each in connections if not each.has_spoken)
    return next(silent, next(reversed(connections)))


def _no_room(files: int) -> str:
    return f"{TOO_MANY} for the limit of {files:,} open files"
