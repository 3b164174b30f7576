"""Copies snapshots from rank to rank, over TCP connections of their own.

They stay out of the process group, because HCCL cannot send host memory, and because a copy must
travel beside the program's collectives without disturbing their order. A connection begins with
the generation's secret, which the ranks share through their store. Each snapshot is then its
slot's index, its header and its bytes, and a whole snapshot is answered with one byte.
"""

import contextlib
import hmac
import ipaddress
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ftbus.errors import InvalidInput
from ftbus.workload.recovery.handover import Address, SnapshotLabel
from ftbus.workload.recovery.snapshots import HEADER, Slot, SnapshotSlots

_GREETING_S = 10.0
_BATCH_BYTES = 64 * 1024


class BuddyLinks:
    """One rank's listener and connections in one generation, with the threads that serve them."""

    def __init__(self, snapshots: SnapshotSlots, rank: int, store_host: str, secret: bytes) -> None:
        self._listener, host = _listen_toward(store_host)
        self._listener.settimeout(None)
        self.address: Address = (host, self._listener.getsockname()[1])
        self.refusal: str | None = None  # why a snapshot could not be taken in
        self._snapshots, self._rank, self._secret = snapshots, rank, secret
        self._sockets = {self._listener}
        self._receivers: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._interrupted = False
        self._buddy: socket.socket | None = None
        self._sending: Future[None] | None = None
        self._accepting = _start(self._accept)

    def connect_to_buddy(self, address: Address) -> None:
        self._buddy = self._connect(address)

    def copy_to_buddy(self, slot: Slot) -> None:
        """Send a small snapshot now, or a whole one in the background. Call `flush` in between."""
        if not (buddy := self._buddy):
            return
        if not (slot.label and slot.label.whole):
            _send(buddy, slot)
            return
        sent = self._sending = Future()

        def send() -> None:
            try:
                _send(buddy, slot)
                sent.set_result(None)
            except OSError as error:
                sent.set_exception(ConnectionError(f"a snapshot did not reach its buddy: {error}"))

        _start(send)

    def flush(self) -> None:
        """Wait until the buddy has the last whole snapshot."""
        sending, self._sending = self._sending, None
        if sending:
            sending.result()

    def send_back(self, slot: Slot, address: Address) -> None:
        """Send a copy to the rank whose state it is."""
        with self._connect(address) as connection:
            _send(connection, slot)

    def wait_for(self, label: SnapshotLabel) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._snapshots.find(label) or self._interrupted or self.refusal
            )
        self.check_refusal()
        if self._interrupted:
            raise ConnectionError("interrupted while waiting for a snapshot")

    def check_refusal(self) -> None:
        if self.refusal:
            raise InvalidInput(self.refusal)

    def interrupt(self) -> None:
        """End every wait, from any thread. What has already reached this node is still read."""
        with self._changed:
            self._interrupted = True
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            self._changed.notify_all()

    def close(self) -> None:
        """Return once no thread touches a slot any more."""
        self.interrupt()
        self._accepting.join()
        for receiver in self._receivers:
            receiver.join()
        with contextlib.suppress(OSError):
            self.flush()
        for each in self._sockets:
            each.close()

    def _track(self, connection: socket.socket) -> None:
        with self._changed:
            self._sockets.add(connection)
            if self._interrupted:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _connect(self, address: Address) -> socket.socket:
        connection = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        connection.settimeout(_GREETING_S)
        self._track(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.connect(address)
        connection.settimeout(None)
        self._track(connection)  # again, since a socket cannot be shut down before it connects
        connection.sendall(self._secret)
        return connection

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._track(connection)
                self._receivers.append(_start(self._receive, connection))

    def _receive(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_GREETING_S)
            _fill(connection, memoryview(greeting := bytearray(len(self._secret))))
            connection.settimeout(None)
            while hmac.compare_digest(greeting, self._secret) and not self.refusal:
                try:
                    self._receive_snapshot(connection)
                except InvalidInput as error:
                    self.refusal = str(error)
                with self._changed:
                    self._changed.notify_all()

    def _receive_snapshot(self, connection: socket.socket) -> None:
        _fill(connection, memoryview(head := bytearray(1 + HEADER.size)))
        size, *fields = HEADER.unpack_from(head, 1)
        label = SnapshotLabel(*fields)
        own = label.rank == self._rank
        if label.whole:
            self._snapshots.reserve(size, own=own)
        slot = self._snapshots.slot(head[0], own=own)
        _fill(connection, slot.begin(size))
        slot.finish(label)
        if label.whole:
            connection.sendall(b"\1")
        elif not own:
            # Nobody waits for these, so the thread need not wake for each. `interrupt` wakes it.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _BATCH_BYTES)


def _listen_toward(store_host: str) -> tuple[socket.socket, str]:
    """Listen on the network of the group's store, and return the host that peers must dial."""
    family, _, _, _, target = socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # which sends nothing
        own = probe.getsockname()[0]
    # Debian gives a node's own name a loopback address, which its peers could not use.
    if ipaddress.ip_address(own).is_loopback and store_host not in ("localhost", target[0]):
        return socket.create_server(("", 0)), store_host
    return socket.create_server((own, 0), family=family), own


def _send(connection: socket.socket, slot: Slot) -> None:
    head = bytes([slot.index]) + slot.header
    if not (slot.label and slot.label.whole):
        connection.sendall(head + slot.content)
        return
    connection.sendall(head)
    # The kernel reads the slot's own pages until the buddy has them, which the answer tells.
    sent = 0
    while sent < slot.size:
        offset, left = HEADER.size + sent, slot.size - sent
        sent += os.sendfile(connection.fileno(), slot.descriptor, offset, left)
    _fill(connection, memoryview(bytearray(1)))


def _fill(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the connection was closed")
        buffer = buffer[count:]


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="ftbus-buddy", daemon=True)
    thread.start()
    return thread
