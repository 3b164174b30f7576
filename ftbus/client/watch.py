"""A watch: the open conditions that match a filter, kept true across reconnects."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from ftbus.client.connection import Connection
from ftbus.client.stream import ClientStream
from ftbus.events.event import ConditionKey, Event
from ftbus.wire.events import decode
from ftbus.wire.messages import ChangeBatch, Envelope, Message, OpenWatch

_UNREAD_CHANGES = 10_000


@dataclass(frozen=True, slots=True)
class Change:
    """A condition opened, was replaced, or ended.

    `event` made the change. For a condition that ended while the bus was away it is the last
    event seen. `previous` held the condition open before, if anything did.
    """

    key: ConditionKey
    event: Event
    previous: Event | None
    ended: bool


class Watch(ClientStream):
    """The open conditions that match a filter. Enter it with `async with`.

    `Bus.watch` makes one. Read `open`, or the changes with `async for`. After a reconnect it gets a
    new snapshot, and reports how that differs from the view that it had.
    """

    def __init__(self, connection: Connection, filter: str) -> None:
        super().__init__(connection, filter)
        self._open: dict[ConditionKey, Event] = {}
        self._changes: deque[Change] = deque()
        self._arriving: list[tuple[Event, bool]] = []  # held back until the view is whole
        self._synced_id = 0  # the id of the stream whose snapshot `open` is built on
        self._unreported = False  # a snapshot has come since `changes` last returned

    @property
    def open(self) -> Mapping[ConditionKey, Event]:
        """The event that holds each condition open. A live view, ahead of the iteration."""
        return MappingProxyType(self._open)

    @property
    def current(self) -> bool:
        """False while the bus is away or the watch is catching up: `open` may then be stale."""
        return 0 != self._id == self._synced_id and not self._arriving

    async def changes(self) -> list[Change]:
        """Wait for changes, and take all that are unread.

        It also returns, maybe with none, when the watch becomes `current` again.
        """
        await self._until(lambda: self._changes or self._unreported)
        changes, self._changes, self._unreported = list(self._changes), deque(), False
        return changes

    async def __anext__(self) -> Change:
        await self._until(lambda: self._changes)
        return self._changes.popleft()

    def _opening_message(self) -> Message:
        self._arriving = []
        return OpenWatch(self._id, self._filter)

    def _receive(self, message: Message | Envelope) -> None:
        if type(message) is not ChangeBatch:
            return
        ended = set(message.ended)
        self._arriving += [(decode(data), at in ended) for at, data in enumerate(message.events)]
        self._return_credit(sum(map(len, message.events)))
        if message.seq is None:
            return
        arrived, self._arriving = self._arriving, []
        if self._synced_id != self._id:
            arrived = self._difference(arrived)
            self._synced_id, self._confirmed, self._unreported = self._id, True, True
        for event, has_ended in arrived:
            self._apply(event, has_ended)
        if len(self._changes) > _UNREAD_CHANGES + 2 * len(self._open):
            self._merge_unread()

    def _difference(self, snapshot: list[tuple[Event, bool]]) -> list[tuple[Event, bool]]:
        """Return the changes that turn the view from before a reconnect into the snapshot."""
        latest = {event.key: (event, ended) for event, ended in snapshot}
        gone = [(event, True) for key, event in self._open.items() if key not in latest]
        return gone + [
            (event, ended)
            for key, (event, ended) in latest.items()
            if key is not None and (ended or self._open.get(key) != event)
        ]

    def _apply(self, event: Event, ended: bool) -> None:
        key = event.key
        assert key is not None
        previous = self._open.pop(key, None)
        if not ended:
            self._open[key] = event
        if previous is not None or not ended:
            self._changes.append(Change(key, event, previous, ended))

    def _merge_unread(self) -> None:
        """Keep one change for each condition, for a reader that is far behind or reads `open`."""
        merged: dict[ConditionKey, Change] = {}
        for change in self._changes:
            first = merged.pop(change.key, change)
            if first.previous is not None or not change.ended:
                merged[change.key] = Change(change.key, change.event, first.previous, change.ended)
        self._changes = deque(merged.values())
