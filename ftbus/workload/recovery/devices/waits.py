"""Makes blocking calls in other threads, so that the caller can be freed from any of them."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ftbus.workload.recovery.devices.device import Interrupted

T = TypeVar("T")

_Outcome = queue.SimpleQueue[tuple[Any, BaseException | None]]
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], _Outcome] | None]


class InterruptibleCalls:
    """The threads that block on behalf of others, and the callers that wait for them.

    An interrupted call is left to its thread, which ends when the call does: at the latest at the
    group's time-out.
    """

    def __init__(self) -> None:
        self._interrupted = False
        self._waiting: set[_Outcome] = set()
        self._idle: list[_Inbox] = []
        self._threads: list[tuple[threading.Thread, _Inbox]] = []

    def call(self, blocking: Callable[[], T]) -> T:
        self._waiting.add(outcome := _Outcome())
        try:
            if self._interrupted:
                raise Interrupted
            try:
                inbox = self._idle.pop()
            except IndexError:
                inbox = self._start_thread()
            inbox.put((blocking, outcome))
            result: T
            result, error = outcome.get()
        finally:
            self._waiting.discard(outcome)
        self._idle.append(inbox)
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or its traceback would hold this frame, and this frame would hold it

    def interrupt(self) -> None:
        self._interrupted = True
        for outcome in list(self._waiting):
            outcome.put((None, Interrupted()))

    def join(self) -> None:
        """End the threads, and wait for those whose calls still block."""
        for _, inbox in self._threads:
            inbox.put(None)
        for thread, _ in self._threads:
            thread.join()

    def _start_thread(self) -> _Inbox:
        inbox = _Inbox()
        thread = threading.Thread(target=_serve, args=(inbox,), name="ftbus-wait", daemon=True)
        self._threads.append((thread, inbox))
        thread.start()
        return inbox


def _serve(inbox: _Inbox) -> None:
    while request := inbox.get():
        try:
            request[1].put((request[0](), None))
        except Exception as error:
            request[1].put((None, error.with_traceback(None)))
        del request  # which holds a collective's tensors
