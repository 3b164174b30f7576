"""A producer's side of publishing exactly once: numbering, resending and matching receipts."""

import secrets
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from ftbus import limits
from ftbus.events.event import Severity
from ftbus.events.raw import RawEvent
from ftbus.wire.messages import EventTerms, PublishBatch, Receipt, Receipts


class Parcel(Struct, eq=False):
    """An event on its way to the broker, from when it is published until its receipt."""

    body: bytes
    severity: Severity
    terms: EventTerms | None = None  # what it expects of its condition, and its lease
    user: str | None = None  # the local user for whom an agent sends it
    event: RawEvent | None = None  # where its sender needs it after the receipt
    tag: Any = None  # for its sender's own use
    number: int = 0  # given when it is first sent
    sends: int = 0  # how often it has been sent


class Outbox:
    """The events that have no receipt yet: first `waiting`, and then numbered and in flight.

    An event gets its number only when it is sent, so one that is withdrawn earlier leaves no gap.
    The broker stores each number of a producer once, which makes resending safe.
    """

    def __init__(self, producer: str | None = None, numbered: Iterable[Parcel] = ()) -> None:
        self.producer = producer or secrets.token_hex(12)
        self.waiting: OrderedDict[Parcel, None] = OrderedDict()
        self.flying: deque[Parcel] = deque(numbered)
        self._next_number = self.flying[-1].number + 1 if self.flying else 1
        self._sent = 0  # how many of those in flight the present connection has carried

    def __len__(self) -> int:
        return len(self.waiting) + len(self.flying)

    def __iter__(self) -> Iterator[Parcel]:
        """Iterate over a copy, oldest first, so that the caller may withdraw as it goes."""
        return iter((*self.flying, *self.waiting))

    def add(self, parcel: Parcel) -> None:
        self.waiting[parcel] = None

    def withdraw(self, parcel: Parcel) -> bool:
        """Take an event back, or return False if it is too late: the broker may have it."""
        return self.waiting.pop(parcel, False) is None

    def rewind(self) -> None:
        """Have all that is in flight sent again, as a new session needs."""
        self._sent = 0

    def number_waiting(self) -> list[Parcel]:
        """Number the waiting events that the window has room for, and return them."""
        room = min(limits.WINDOW_EVENTS - len(self.flying), len(self.waiting))
        parcels = [self.waiting.popitem(last=False)[0] for _ in range(room)]
        for parcel in parcels:
            parcel.number = self._next_number
            self._next_number += 1
        self.flying.extend(parcels)
        return parcels

    def batches(self) -> Iterator[PublishBatch]:
        """Yield the batches of the events in flight that this session has not yet carried."""
        unsent = list(islice(self.flying, self._sent, None))
        self._sent = len(self.flying)
        batch, size = None, 0
        for parcel in unsent:
            full = batch and len(batch.events) == limits.BATCH_EVENTS
            if batch is None or full or size >= limits.BATCH_BYTES or parcel.user != batch.user:
                if batch:
                    yield batch
                floor, size = self.flying[0].number, 0
                batch = PublishBatch(self.producer, parcel.number, floor, [], parcel.user)
            batch.events.append(parcel.terms or parcel.body)
            size += len(parcel.body)
            parcel.sends += 1
        if batch:
            yield batch

    def settle(self, message: Receipts) -> Iterator[tuple[Receipt, list[Parcel]]]:
        """Remove the events that have been answered, and yield them with their receipts."""
        flying = self.flying
        for receipt in message.receipts:
            first, end = receipt.n, receipt.end
            parcels = []
            while flying and first <= flying[0].number < end:
                parcels.append(flying.popleft())
            if parcels:
                self._sent = max(0, self._sent - len(parcels))
                yield receipt, parcels
