"""A producer's side of publishing exactly once: numbering, resending and matching receipts."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ftbus import limits
from ftbus.events.event import Severity
from ftbus.wire.messages import EventTerms, PublishBatch, Receipt, Receipts


class PendingEvent(Struct, eq=False, gc=False):
    """An event on its way to the broker, from when it is published until its receipt."""

    body: bytes
    severity: Severity = Severity.INFO  # it matters only in a backlog
    terms: EventTerms | None = None  # what it expects of its condition, and its lease
    user: str | None = None  # the local user for whom an agent sends it
    tag: Any = None  # for its sender's own use
    number: int = 0  # given when it is first sent
    sends: int = 0  # how often it has been sent


P = TypeVar("P", bound=PendingEvent)


class Outbox(Generic[P]):
    """The events that have no receipt yet: first `waiting`, and then numbered and in flight.

    An event gets its number only when it is sent, so one that is withdrawn earlier leaves no gap.
    The broker stores each number of a producer once, which makes resending safe.
    """

    def __init__(self, producer: str | None = None, numbered: Iterable[P] = ()) -> None:
        self.producer = producer or os.urandom(12).hex()
        self.waiting: dict[P, None] = {}  # an ordered set
        self.in_flight: deque[P] = deque(numbered)
        self._next_number = self.in_flight[-1].number + 1 if self.in_flight else 1
        self._sent = 0  # how many of those in flight the present connection has carried

    def __len__(self) -> int:
        return len(self.waiting) + len(self.in_flight)

    def __iter__(self) -> Iterator[P]:
        """Iterate over a copy, oldest first, so that the caller may withdraw as it goes."""
        return iter((*self.in_flight, *self.waiting))

    def add(self, pending: P) -> None:
        self.waiting[pending] = None

    def withdraw(self, pending: P) -> bool:
        """Take an event back, or return False if it is too late: the broker may have it."""
        return self.waiting.pop(pending, False) is None

    def rewind(self) -> None:
        """Have all that is in flight sent again, as a new session needs."""
        self._sent = 0

    def number_waiting(self) -> list[P]:
        """Number the waiting events that the window has room for, and return them."""
        room = limits.WINDOW_EVENTS - len(self.in_flight)
        numbered, waiting = [*islice(self.waiting, max(0, room))], self.waiting
        for number, pending in enumerate(numbered, self._next_number):
            pending.number = number
            del waiting[pending]
        self._next_number += len(numbered)
        self.in_flight.extend(numbered)
        return numbered

    def batches(self) -> list[PublishBatch]:
        """Return the batches of the events in flight that this session has not yet carried."""
        unsent = list(islice(self.in_flight, self._sent, None))
        self._sent = len(self.in_flight)
        batches: list[PublishBatch] = []
        items: list[object] = []
        room, end, user = 0, 0, None  # of the last batch: its free bytes, and its last number + 1
        for pending in unsent:
            if room <= 0 or pending.number >= end or pending.user != user:
                items, user, floor = [], pending.user, self.in_flight[0].number
                room, end = limits.BATCH_BYTES, pending.number + limits.BATCH_EVENTS
                batches.append(PublishBatch(self.producer, pending.number, floor, items, user))
            items.append(pending.terms or pending.body)
            room -= len(pending.body)
            pending.sends += 1
        return batches

    def settle(self, message: Receipts) -> Iterator[tuple[Receipt, list[P]]]:
        """Remove the events that have been answered, and yield them with their receipts."""
        in_flight = self.in_flight
        for receipt in message.receipts:
            answered, first, end = [], receipt.n, receipt.end
            while in_flight and first <= in_flight[0].number < end:
                answered.append(in_flight.popleft())
            if answered:
                self._sent = max(0, self._sent - len(answered))
                yield receipt, answered
