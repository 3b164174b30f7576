"""The bounded queue for events that wait for the bus with no caller waiting for them."""

from collections import Counter, OrderedDict
from typing import Generic

from ftbus.client.outbox import P
from ftbus.events.catalog.bus import EVENTS_DROPPED, Loss
from ftbus.events.event import Draft, Severity

BACKLOG_EVENTS = 10_000
BACKLOG_BYTES = 16 * 2**20


class Backlog(Generic[P]):
    """A queue that, when it is full, drops the oldest event of the lowest severity.

    It counts the events in `dropped`, by severity, until they are reported as EVENTS_DROPPED.
    """

    def __init__(self, events: int = BACKLOG_EVENTS, size: int = BACKLOG_BYTES) -> None:
        self.dropped: Counter[str] = Counter()
        self._most_events = events
        self._room = size
        self.queued: OrderedDict[P, None] = OrderedDict()
        self._by_severity = {severity: OrderedDict[P, None]() for severity in Severity}

    def __len__(self) -> int:
        return len(self.queued)

    def add(self, pending: P) -> list[P]:
        """Queue an event, and return those that were dropped for room. It may be among them."""
        self.queued[pending] = self._by_severity[pending.severity][pending] = None
        self._room -= len(pending.body)
        dropped = []
        while len(self.queued) > self._most_events or self._room < 0:
            victim = next(iter(next(queue for queue in self._by_severity.values() if queue)))
            self.dropped[victim.severity.value] += 1
            dropped.append(self._remove(victim))
        return dropped

    def take(self) -> P:
        return self._remove(next(iter(self.queued)))

    def _remove(self, pending: P) -> P:
        del self.queued[pending], self._by_severity[pending.severity][pending]
        self._room += len(pending.body)
        return pending

    def take_loss_report(self) -> Draft | None:
        """Draft EVENTS_DROPPED for what was dropped since the last report, if anything was."""
        if not self.dropped:
            return None
        dropped, self.dropped = self.dropped, Counter()
        severity = max(Severity.WARNING, *map(Severity, dropped))
        return EVENTS_DROPPED.draft(Loss(dropped=dropped), severity=severity)
