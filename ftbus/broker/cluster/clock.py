"""This module gives the time that a cluster's broker puts in the log.

The log's clock never runs back, so one fast clock would expire every lease and then hold time still
for all brokers. A host whose clock is wrong uses that of the stream's leader instead.
"""

import time

TOLERANCE_S = 1.0


class ClusterClock:
    """This clock is the host's, unless that is too far from NATS's.

    Its state is NATS's time, kept as an offset from the monotonic clock.
    """

    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()

    def compare(self, theirs: float, asked: float) -> None:
        """Take in a reading of NATS's clock, which was requested at the monotonic time `asked`.

        NATS made the reading at some moment between then and now, which gives a range for its time.
        The estimate is the point of that range which is nearest to the host's own clock.
        """
        steady = time.monotonic()
        self._offset_s = min(max(time.time() - steady, theirs - steady), theirs - asked)

    @property
    def error_s(self) -> float:
        """How far ahead this host's clock is, or 0 if that is within the tolerance."""
        error_s = time.time() - time.monotonic() - self._offset_s
        return error_s if abs(error_s) > TOLERANCE_S else 0.0

    def now(self) -> float:
        return time.time() - self.error_s
