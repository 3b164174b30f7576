"""When to try again."""

import math


class Backoff:
    """A wait that doubles with each failure, and starts over after a long calm."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, max(first_s, longest_s)
        self._wait_s = first_s
        self._due = -math.inf

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def failed(self, now: float) -> None:
        was_calm = now - self._due > 2 * self._longest_s
        self._wait_s = self._first_s if was_calm else min(2 * self._wait_s, self._longest_s)
        self._due = now + self._wait_s

    def clear(self) -> None:
        self._due = -math.inf
