"""Subscriptions and watches, as the broker holds them.

Each may be sent only as many bytes as its reader has given credit for. Out of credit, a
subscription keeps just a position in the log, and a watch just the latest of each condition.
So a stalled reader costs bounded memory, and delays nobody.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Generic, Literal, NamedTuple, TypeVar

from ftbus import limits
from ftbus.broker.session import Session
from ftbus.broker.state import StoredEvent
from ftbus.events.event import ConditionKey, Severity
from ftbus.events.filters import Filter
from ftbus.events.raw import RawEvent
from ftbus.wire.messages import ChangeBatch, EventBatch


class Stream:
    def __init__(self, session: Session, stream_id: int, wanted: Filter, credit: int) -> None:
        self.session = session
        self.id = stream_id
        self.filter = wanted
        self.credit = min(credit, limits.CREDIT_BYTES)
        self.batch: list[bytes] = []

    def add_credit(self, size: int) -> None:
        self.credit = min(self.credit + size, limits.CREDIT_BYTES)

    def shows(self, event: RawEvent) -> bool:
        return self.filter.matches(event) and self.session.principal.may_read(event)


class Subscription(Stream):
    """It is live while it has been offered every event; else it is read from the store."""

    def __init__(self, session: Session, stream_id: int, wanted: Filter, credit: int) -> None:
        super().__init__(session, stream_id, wanted, credit)
        self.live = False
        self.position = 0  # the last seq considered; not kept up while it is live
        self.told = -1  # the position that its reader knows of
        self.last_sent = 0
        self.start = 0
        self.from_oldest = False  # it asked for whatever is kept, and has yet to begin reading
        # The rest is for a durable subscriber, which waits until it holds its cursor.
        self.durable: str | None = None
        self.claim: Literal["waiting", "asked", "held"] = "waiting"
        self.acked = 0
        self.log_changed = False

    def push(self, seq: int, data: bytes) -> None:
        self.batch.append(data)
        self.credit -= len(data)
        self.last_sent = seq

    def reached(self, head: int) -> int:
        return head if self.live else self.position

    def flush(self, head: int) -> None:
        position = self.reached(head)
        if self.batch or position != self.told:
            self.session.send(EventBatch(self.id, self.batch, position))
            self.batch, self.told = [], position


class _Change(NamedTuple):
    stored: StoredEvent
    ended: bool
    known: bool  # whether the reader has been shown the condition


class Watch(Stream):
    def __init__(self, session: Session, stream_id: int, wanted: Filter) -> None:
        super().__init__(session, stream_id, wanted, limits.CREDIT_BYTES)
        self._waiting: OrderedDict[ConditionKey | None, _Change] = OrderedDict()
        self._ended: list[int] = []

    def change(self, stored: StoredEvent, replaced: StoredEvent | None) -> None:
        event = stored.event
        was_shown = replaced is not None and self.shows(replaced.event)
        ended = event.closes or not self.shows(event)
        if ended and not was_shown:
            return
        if ended and replaced and not self.session.principal.may_read(event):
            stored = replaced
        overtaken = self._waiting.pop(event.key, None)
        known = overtaken.known if overtaken else was_shown
        if known or not ended:
            self._waiting[event.key] = _Change(stored, ended, known)
        self._fill_batch()

    def _fill_batch(self) -> None:
        while self._waiting and self.credit > 0:
            _, change = self._waiting.popitem(last=False)
            if change.ended:
                self._ended.append(len(self.batch))
            self.batch.append(change.stored.data)
            self.credit -= len(change.stored.data)

    def flush(self, head: int) -> None:
        """`seq` marks a point at which the reader's view is the whole truth."""
        self._fill_batch()
        if self.batch or not self._waiting:
            seq = None if self._waiting else head
            self.session.send(ChangeBatch(self.id, self.batch, self._ended, seq))
            self.batch, self._ended = [], []


S = TypeVar("S", bound=Stream)
_Shelf = dict[Filter, dict[S, None]]


class FilterIndex(Generic[S]):
    """Finds the streams that an event matches, without trying those that name something else.

    A filter is shelved under the values of its most selective key, and equal filters are
    tried once.
    """

    def __init__(self) -> None:
        self._shelves: dict[str, dict[object, _Shelf[S]]] = {}

    def add(self, stream: S) -> None:
        key, values = _shelving(stream.filter)
        for value in values:
            shelf = self._shelves.setdefault(key, {}).setdefault(value, {})
            shelf.setdefault(stream.filter, {})[stream] = None

    def remove(self, stream: S) -> None:
        key, values = _shelving(stream.filter)
        for value in values:
            shelf = self._shelves[key][value]
            del shelf[stream.filter][stream]
            if not shelf[stream.filter]:
                del shelf[stream.filter]
            if not shelf:
                del self._shelves[key][value]
        if not self._shelves[key]:
            del self._shelves[key]

    def __bool__(self) -> bool:
        return bool(self._shelves)

    def matching(self, event: RawEvent) -> Iterator[S]:
        for key, shelves in self._shelves.items():
            if key == "ranks":
                found = {}
                for rank in event.ranks:
                    found.update(shelves.get(rank, {}))
            else:
                value = getattr(event, key)
                found = shelves.get(value and value.lower(), {})
            for wanted, streams in found.items():
                if wanted.matches(event):
                    yield from streams


def _shelving(wanted: Filter) -> tuple[str, Iterable[object]]:
    if wanted.texts:
        return wanted.texts[0]
    if wanted.ranks:
        return "ranks", wanted.ranks
    if wanted.spaces and not any(None in pattern for pattern in wanted.spaces):
        return "space", [".".join(map(str, pattern)) for pattern in wanted.spaces]
    return "severity", [each.value for each in wanted.severities or Severity]
