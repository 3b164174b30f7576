"""Exponential back-off, for everything in ftbus that tries again after a failure."""

import math


class Backoff:
    """Keeps the wait before the next try, which doubles with each failure up to a limit.

    The wait starts over after a long time with no failure. The caller passes the time in, from
    any one clock, so that pure code can use this too.
    """

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, max(first_s, longest_s)
        self._wait_s = first_s
        self.due = -math.inf  # when the next try may be made

    def is_due(self, now: float) -> bool:
        return now >= self.due

    def failed(self, now: float, began: float | None = None) -> float:
        """Note a failure, and return how many seconds to wait.

        Give the time when the try `began` if it may have hung, which was no time of calm.
        """
        was_calm = (now if began is None else began) - self.due > 2 * self._longest_s
        self._wait_s = self._first_s if was_calm else min(2 * self._wait_s, self._longest_s)
        self.due = now + self._wait_s
        return self._wait_s

    def clear(self) -> None:
        """Allow a try at once, and start over with the first wait."""
        self.due = -math.inf
