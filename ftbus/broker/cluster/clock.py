"""The time that a cluster's broker puts in the log.

The log's clock never runs back, so one fast clock would expire every lease and then hold time
still for all brokers. A host whose clock strays goes by that of the stream's leader instead.
"""

import time

TOLERANCE_S = 1.0


class Clock:
    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()

    def compare(self, theirs: float, asked: float) -> None:
        """NATS read `theirs` at some moment since `asked`, which is on the steady clock."""
        steady = time.monotonic()
        self._offset_s = min(max(time.time() - steady, theirs - steady), theirs - asked)

    @property
    def error_s(self) -> float:
        """How far ahead this host's clock is, or 0 if that is within the tolerance."""
        error_s = time.time() - time.monotonic() - self._offset_s
        return error_s if abs(error_s) > TOLERANCE_S else 0.0

    def now(self) -> float:
        return time.time() - self.error_s
