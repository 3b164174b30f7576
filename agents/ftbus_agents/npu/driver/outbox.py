"""What the worker sends: replies, and callbacks in their true order among them."""

import pickle
import socket
import struct
import threading
import time
from dataclasses import dataclass

# Frames are pickles. The socket pair joins two processes of one program, and nothing else.
LENGTH = struct.Struct("!I")

_HOLD_REPEATS_S = 0.1
_GAP_BETWEEN_BATCHES_S = 0.001  # bounds what a flapping code can cost the daemon
_MAX_WAITING = 4096  # beyond this the oldest is lost, and the next poll makes up for it


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


@dataclass(slots=True)
class Callback:
    logic_id: int
    code: int
    assertion: int
    severity: int
    description: str
    received: float
    count: int = 1


@dataclass(slots=True)
class Reply:
    value: object  # an exception is raised in the caller


class Outbox:
    """News leaves at once. Repeats wait a moment, and leave as one callback with a count."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._sending = threading.Lock()
        self._lock = threading.Lock()  # never held while blocked, so the driver is never stalled
        self._changed = threading.Condition(self._lock)
        self._waiting: dict[tuple[int, int, int], Callback] = {}
        self._latest: dict[tuple[int, int], Callback] = {}
        self._has_news = False

    def add(self, logic_id: int, code: int, assertion: int, severity: int, text: str) -> None:
        callback = Callback(logic_id, code, assertion, severity, text, time.time())
        with self._lock:
            was_empty = not self._waiting
            # Moved to the end, so that a code's last word is always the last to be sent.
            if earlier := self._waiting.pop((logic_id, code, assertion), None):
                callback.count += earlier.count
            self._waiting[logic_id, code, assertion] = callback
            if len(self._waiting) > _MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
            is_news = self._is_news(callback)
            self._has_news |= is_news
            if is_news or was_empty:
                self._changed.notify()

    def _is_news(self, callback: Callback) -> bool:
        if len(self._latest) > _MAX_WAITING:
            self._latest.clear()
        before = self._latest.get((callback.logic_id, callback.code))
        self._latest[callback.logic_id, callback.code] = callback
        return (
            before is None
            or before.assertion != callback.assertion
            or callback.received - before.received > _HOLD_REPEATS_S
        )

    def send(self, reply: Reply | None = None) -> None:
        """Send every waiting callback, and then the reply."""
        with self._sending:
            with self._lock:
                messages: list[object] = list(self._waiting.values())
                self._waiting, self._has_news = {}, False
            if reply:
                messages.append(reply)
            if messages:
                self._peer.sendall(frame(messages))

    def forward_callbacks(self) -> None:
        """Runs on a thread of its own, so callbacks flow even while a call hangs."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                self._changed.wait_for(lambda: self._has_news, _HOLD_REPEATS_S)
            try:
                self.send()
            except ConnectionError:
                return
            time.sleep(_GAP_BETWEEN_BATCHES_S)
