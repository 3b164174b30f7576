"""Counts a program's steps, and stops it at the one that the ranks agree on."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

_HOLD_S = 10.0


class StepCounter:
    """A program's step count, and the step at which it must stop and call an action.

    The program's thread calls `progress`, and the guard's thread all else. Until the count reaches
    the limit, `progress` takes no lock, so a step costs almost nothing.
    """

    def __init__(self) -> None:
        self.count = 0
        self.suspensions = 0  # of the hang timer, by the program or by the guard; they may nest
        self.resumed_at = -math.inf  # when the last of them ended
        self._limit: float = math.inf
        self._action: Callable[[], None] | None = None
        self._changed = threading.Condition()

    def progress(self) -> None:
        self.count += 1
        if self.count >= self._limit:
            self._stop_at_limit()

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Suspend the hang timer for the length of a block, from any thread."""
        with self._changed:
            self.suspensions += 1
        try:
            yield
        finally:
            with self._changed:
                self.resumed_at = time.monotonic()
                self.suspensions -= 1

    def _stop_at_limit(self) -> None:
        with self.untimed():
            with self._changed:
                # With the bus away no agreement comes, and the job must run on.
                self._changed.wait_for(lambda: self._action or self.count < self._limit, _HOLD_S)
                if self.count < self._limit:
                    return
                action, self._action, self._limit = self._action, None, math.inf
            if action:
                action()

    def promise(self) -> int:
        """Return the earliest step that the program has not passed, and make it wait there."""
        with self._changed:
            self._limit = 0  # first, so that no step slips by while the count is read
            self._limit = earliest = self.count + 1
        return earliest

    def schedule(self, step: int, action: Callable[[], None]) -> bool:
        """Have the program call `action` at that step. False if it has given up and passed it."""
        with self._changed:
            promised, self._limit = self._limit < math.inf, 0
            in_time = self.count < step or (promised and self.count == step)
            self._limit, self._action = (step, action) if in_time else (math.inf, None)
            self._changed.notify()
        return in_time

    def release(self) -> None:
        """Withdraw a promise, and let the program run on."""
        with self._changed:
            self._limit, self._action = math.inf, None
            self._changed.notify()
