"""A producer's side of publishing: numbering, resending and matching receipts. No I/O."""

import secrets
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from ftbus import limits
from ftbus.events.event import Severity
from ftbus.events.raw import RawEvent
from ftbus.wire.frames import Message


class Parcel(Struct, eq=False):
    """An event on its way to the broker."""

    body: bytes
    severity: Severity
    terms: dict[str, Any] | None = None  # what it expects of its condition, and its lease
    user: str | None = None  # the local user for whom an agent sends it
    event: RawEvent | None = None  # where its sender needs it after the receipt
    tag: Any = None  # its sender's own
    number: int = 0  # given when it is first sent
    sends: int = 0


class Outbox:
    """Numbers are given at sending, so a parcel withdrawn before then leaves no gap."""

    def __init__(self, producer: str | None = None, numbered: Iterable[Parcel] = ()) -> None:
        self.producer = producer or secrets.token_hex(12)
        self.waiting: OrderedDict[Parcel, None] = OrderedDict()
        self.flying: deque[Parcel] = deque(numbered)
        self._next = self.flying[-1].number + 1 if self.flying else 1
        self._sent = 0  # how many of those in flight the present connection has carried

    def __len__(self) -> int:
        return len(self.waiting) + len(self.flying)

    def add(self, parcel: Parcel) -> None:
        self.waiting[parcel] = None

    def withdraw(self, parcel: Parcel) -> bool:
        """False if it is too late: the broker may have it."""
        return self.waiting.pop(parcel, False) is None

    def rewind(self) -> None:
        self._sent = 0

    def number_waiting(self) -> list[Parcel]:
        """Move parcels into flight, as far as the window allows."""
        room = min(limits.WINDOW_EVENTS - len(self.flying), len(self.waiting))
        parcels = [self.waiting.popitem(last=False)[0] for _ in range(room)]
        for parcel in parcels:
            parcel.number = self._next
            self._next += 1
        self.flying.extend(parcels)
        return parcels

    def batches(self) -> Iterator[Message]:
        """The messages for the parcels in flight that this connection has not yet carried."""
        unsent = list(islice(self.flying, self._sent, None))
        self._sent = len(self.flying)
        items: list[object] = []
        size, user = 0, None
        message: Message = {}
        for parcel in unsent:
            full = len(items) == limits.BATCH_EVENTS or size >= limits.BATCH_BYTES
            if not message or full or parcel.user != user:
                if message:
                    yield message
                items, size, user = [], 0, parcel.user
                message = {"t": "publish", "producer": self.producer, "n": parcel.number}
                message |= {"floor": self.flying[0].number, "events": items}
                if user is not None:
                    message["as"] = user
            items.append({"event": parcel.body, **parcel.terms} if parcel.terms else parcel.body)
            size += len(parcel.body)
            parcel.sends += 1
        if message:
            yield message

    def settle(self, message: Message) -> Iterator[tuple[Message, list[Parcel]]]:
        """Each receipt that is news, with the parcels that it answers."""
        flying = self.flying
        for receipt in message["receipts"]:
            first, end = receipt["n"], receipt["n"] + receipt.get("count", 1)
            parcels = []
            while flying and first <= flying[0].number < end:
                parcels.append(flying.popleft())
            if parcels:
                self._sent = max(0, self._sent - len(parcels))
                yield receipt, parcels
