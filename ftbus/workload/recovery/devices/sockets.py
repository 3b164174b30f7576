"""Finds the connections that PyTorch has opened for a process group, and cuts them.

gloo's `abort` frees no thread, but a connection that is shut down fails its work at once. Neither
gloo nor the store tells its sockets, so they are known by when they were opened and by a mark of
their own. That spares the connections of a data loader or a logger, and gloo's listening socket,
whose shutdown aborts the process.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Iterator

_OpenSocket = tuple[int, int]  # a descriptor, and the inode that tells it from a later one
SocketMark = Callable[[socket.socket], bool]


def is_gloo_connection(candidate: socket.socket) -> bool:
    """gloo sets its time-out on each connection. Python's sockets time out in another way."""
    return any(candidate.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))


class GroupSockets:
    """The sockets that were opened while a store or a group was being made."""

    def __init__(self) -> None:
        self._openings: list[tuple[Callable[[], set[_OpenSocket]], SocketMark]] = []

    @contextlib.contextmanager
    def opened_in_block(self, mark: SocketMark) -> Iterator[None]:
        """Count as the group's each connection that appears in the block and has this mark."""
        before, after = _open_sockets(), None
        self._openings.append((lambda: (after or _open_sockets()) - before, mark))
        yield
        # After a failure the opening goes on in the thread that was left behind.
        after = _open_sockets()

    def cut(self) -> None:
        for opened, mark in list(self._openings):
            for descriptor, inode in opened():
                with contextlib.suppress(OSError), _duplicate(descriptor) as each:
                    same = os.fstat(each.fileno()).st_ino == inode
                    if same and isinstance(each.getpeername(), tuple) and mark(each):
                        each.shutdown(socket.SHUT_RDWR)


def _open_sockets() -> set[_OpenSocket]:
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _duplicate(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        # With this flag Python leaves the socket's mode alone, whatever the default time-out.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
    except OSError:
        os.close(copy)
        raise
