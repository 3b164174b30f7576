"""The broker's side of subscriptions and watches, which together are called streams.

A stream may be sent only as many bytes as its reader has given credit for. Out of credit, a
subscription keeps just a position in the log, and a watch just the latest change of each
condition. So a stalled reader costs bounded memory, and delays nobody.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Generic, Literal, TypeVar

from msgspec import Struct, field

from ftbus.broker.session import ClientSession
from ftbus.broker.state import CursorHolder, StoredEvent
from ftbus.events.event import ConditionKey, Severity
from ftbus.events.filters import Filter
from ftbus.events.raw import RawEvent
from ftbus.wire.messages import ChangeBatch, EventBatch


class ServerStream(Struct, eq=False):
    """What a subscription and a watch share: a reader, a filter, and the events not yet sent."""

    session: ClientSession
    id: int
    filter: Filter
    credit: int  # in bytes; the last event that is sent may overdraw it
    batch: list[bytes] = field(default_factory=list)

    def shows(self, event: RawEvent) -> bool:
        return self.filter.matches(event) and self.session.principal.may_read(event)


class ServerSubscription(ServerStream, eq=False):
    """A subscription, with its position in the log.

    While it is `live`, it is offered each event as that is committed. When it starts in the past
    or runs out of credit, it is replayed from the store until it has caught up.
    """

    live: bool = False
    position: int = 0  # the last seq considered; not kept up while it is live
    reported: int = -1  # the position that its reader knows of
    last_sent: int = 0
    start: int = 0  # the seq after which its reader asked to start
    from_oldest: bool = False  # it asked for whatever is kept, and has yet to begin reading
    log_changed: bool = False  # its reader's position was in a log from before a restore
    # The rest is for a durable subscriber, which reads only while it holds its cursor.
    durable: str = ""
    claim: Literal["waiting", "asked", "held"] = "waiting"
    acked: int = 0

    @property
    def cursor_key(self) -> tuple[str, str]:
        return self.session.principal.scope, self.durable

    @property
    def holder(self) -> str:
        return str(CursorHolder(self.session.instance, self.id))

    def push(self, seq: int, data: bytes) -> None:
        self.batch.append(data)
        self.credit -= len(data)
        self.last_sent = seq

    def reached(self, head: int) -> int:
        """Return the seq up to which it has been given all that matches."""
        return head if self.live else self.position

    def flush(self, head: int) -> None:
        position = self.reached(head)
        if self.batch or position != self.reported:
            self.session.send(EventBatch(self.id, self.batch, position))
            self.batch, self.reported = [], position


class _UnsentChange(Struct, gc=False):
    stored: StoredEvent
    ended: bool
    known: bool  # whether the reader has been shown the condition


class ServerWatch(ServerStream, eq=False):
    """A watch, with the latest change of each condition that waits for credit."""

    waiting: OrderedDict[ConditionKey | None, _UnsentChange] = field(default_factory=OrderedDict)
    ended: list[int] = field(default_factory=list)  # the indexes in `batch` that end a condition

    def begin(self, snapshot: list[tuple[ConditionKey, StoredEvent]]) -> None:
        """Queue the open conditions that match the filter."""
        if not (principal := self.session.principal).reads_everything:
            snapshot = [each for each in snapshot if principal.may_read(each[1].event)]
        self.waiting.update((key, _UnsentChange(each, False, False)) for key, each in snapshot)

    def change(self, stored: StoredEvent, replaced: StoredEvent | None) -> None:
        """Queue what an event changes for this reader. `replaced` held the condition before.

        To the reader, a condition also ends when it no longer matches or may no longer be read.
        """
        event = stored.event
        was_shown = replaced is not None and self.shows(replaced.event)
        ended = event.closes or not self.shows(event)
        if ended and not was_shown:
            return
        if ended and replaced and not self.session.principal.may_read(event):
            stored = replaced
        superseded = self.waiting.pop(event.key, None)
        known = superseded.known if superseded else was_shown
        if known or not ended:
            self.waiting[event.key] = _UnsentChange(stored, ended, known)
        self._fill_batch()

    def _fill_batch(self) -> None:
        while self.waiting and self.credit > 0:
            _, change = self.waiting.popitem(last=False)
            if change.ended:
                self.ended.append(len(self.batch))
            self.batch.append(change.stored.data)
            self.credit -= len(change.stored.data)

    def flush(self, head: int) -> None:
        """Send the batch. It has a seq only if it makes the reader's view complete."""
        self._fill_batch()
        if self.batch or not self.waiting:
            seq = None if self.waiting else head
            self.session.send(ChangeBatch(self.id, self.batch, self.ended, seq))
            self.batch, self.ended = [], []


S = TypeVar("S", bound=ServerStream)


class FilterIndex(Generic[S]):
    """Finds the streams that an event matches, without trying those that name something else.

    A filter goes into one bucket for each value of its most selective field. Within a bucket,
    equal filters are tried once.
    """

    def __init__(self) -> None:
        # By field, then by value, then by filter. The innermost dict is an ordered set.
        self._buckets: dict[str, dict[object, dict[Filter, dict[S, None]]]] = {}

    def add(self, stream: S) -> None:
        key, values = _most_selective(stream.filter)
        for value in values:
            bucket = self._buckets.setdefault(key, {}).setdefault(value, {})
            bucket.setdefault(stream.filter, {})[stream] = None

    def remove(self, stream: S) -> None:
        key, values = _most_selective(stream.filter)
        for value in values:
            bucket = self._buckets[key][value]
            del bucket[stream.filter][stream]
            if not bucket[stream.filter]:
                del bucket[stream.filter]
            if not bucket:
                del self._buckets[key][value]
        if not self._buckets[key]:
            del self._buckets[key]

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def matching(self, event: RawEvent) -> Iterator[S]:
        for key, buckets in self._buckets.items():
            if key == "ranks":
                found = {}
                for rank in event.ranks:
                    found.update(buckets.get(rank, {}))
            else:
                value = getattr(event, key)
                found = buckets.get(value and value.lower(), {})
            for wanted, streams in found.items():
                if wanted.matches(event):
                    yield from streams


def _most_selective(wanted: Filter) -> tuple[str, Iterable[object]]:
    """Return the field by which to index a filter, and the values that the filter accepts there."""
    if wanted.texts:
        return wanted.texts[0]
    if wanted.ranks:
        return "ranks", wanted.ranks
    if wanted.spaces and not any(None in pattern for pattern in wanted.spaces):
        return "space", [".".join(map(str, pattern)) for pattern in wanted.spaces]
    return "severity", [each.value for each in wanted.severities or Severity]
