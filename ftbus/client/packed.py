"""A watch for readers of a whole fleet, which leaves each event's payload packed.

An `Event` of a node's inventory takes five times the memory of its bytes, and most readers need a
few of its fields. So this watch decodes only the fields outside the payload.
"""

from collections.abc import Mapping
from sys import intern
from types import MappingProxyType

import msgspec

from ftbus.client.connection import Connection
from ftbus.client.stream import ClientStream
from ftbus.events.event import ConditionKey, Event
from ftbus.events.raw import RawEvent, to_event
from ftbus.wire.messages import ChangeBatch, Envelope, Message, OpenWatch


class PackedEvent(RawEvent, kw_only=True):
    """An event with its `payload` in msgpack, and its times in Unix seconds."""

    def unpack(self) -> Event:
        return to_event(self)


_decode = msgspec.msgpack.Decoder(PackedEvent).decode
_NAMES = ("space", "name", "node", "client", "user", "role", "job", "attempt", "owner", "cause")


def _read(data: bytes) -> tuple[ConditionKey, PackedEvent]:
    """Decode a condition's event.

    A busy fleet has a job's condition for each rank. These share their names, which halves them.
    """
    event = _decode(data)
    assert event.condition is not None
    if event.job is None:
        return ConditionKey(event.space.lower(), event.node, event.condition), event
    for field in _NAMES:
        if (name := getattr(event, field)) is not None:
            setattr(event, field, intern(name))
    event.payload = event.payload.copy()  # or it would keep all of `data`
    return ConditionKey(intern(event.space.lower()), event.node, event.condition), event


class PackedWatch(ClientStream):
    """The changes to the open conditions that match a filter. Enter it with `async with`.

    `Bus.watch_packed` makes one. Unlike a `Watch`, it keeps only the latest unread change of each
    condition, and hands over a snapshot piece by piece. So its reader has a true view only if
    `current` is true when `changes` returns.
    """

    def __init__(self, connection: Connection, filter: str) -> None:
        super().__init__(connection, filter)
        self._open: dict[ConditionKey, PackedEvent] = {}
        # After a reconnect: what was open before, and is not in the new snapshot so far.
        self._unconfirmed: dict[ConditionKey, PackedEvent] = {}
        self._changes: dict[ConditionKey, tuple[PackedEvent, bool]] = {}
        self._synced_id = 0  # the id of the last stream whose snapshot has come in full
        self._is_whole = False  # whether the last batch completed the view
        self._unreported = False  # the view has become whole since `changes` last returned
        self._seq = 0

    @property
    def open(self) -> Mapping[ConditionKey, PackedEvent]:
        """The event that holds each condition open, as far as the watch has heard by now."""
        return MappingProxyType(self._unconfirmed | self._open if self._unconfirmed else self._open)

    @property
    def current(self) -> bool:
        """False while the bus is away or the watch is catching up."""
        return self.has_snapshot and self._is_whole

    @property
    def has_snapshot(self) -> bool:
        """Whether it has been `current` since it last connected. It may be a moment behind now."""
        return 0 != self._id == self._synced_id

    @property
    def unread(self) -> bool:
        """Whether `changes` would return at once."""
        return bool(self._changes) or self._unreported

    @property
    def seq(self) -> int:
        """The place in the log at which the watch was last known to be `current`."""
        return self._seq

    async def changes(self) -> dict[ConditionKey, tuple[PackedEvent, bool]]:
        """Wait for changes, and take each one's event, with whether its condition has ended.

        It also returns, maybe with none, when the watch becomes `current` again.
        """
        await self._until(lambda: self.unread)
        changes, self._changes, self._unreported = self._changes, {}, False
        return changes

    def _opening_message(self) -> Message:
        self._unconfirmed, self._open = self._unconfirmed | self._open, {}
        return OpenWatch(self._id, self._filter)

    def _receive(self, message: Message | Envelope) -> None:
        if type(message) is not ChangeBatch:
            return
        self._confirmed = True
        self._return_credit(sum(map(len, message.events)))
        ended, changes = set(message.ended), self._changes
        for at, (key, event) in enumerate(map(_read, message.events)):
            if at in ended:
                self._end(key, event)
            elif self._unconfirmed and self._is_known(key, event):
                continue
            else:
                self._open[key] = event
                changes.pop(key, None)
                changes[key] = event, False
        self._is_whole = message.seq is not None
        if message.seq is not None:
            for key, event in list(self._unconfirmed.items()):
                self._end(key, event)
            self._synced_id, self._seq, self._unreported = self._id, message.seq, True

    def _is_known(self, key: ConditionKey, event: PackedEvent) -> bool:
        """Confirm a condition from before a reconnect, and return whether it is unchanged."""
        old = self._unconfirmed.pop(key, None)
        if old is None or (old.seq, old.id) != (event.seq, event.id):
            return False
        self._open[key] = old
        return True

    def _end(self, key: ConditionKey, event: PackedEvent) -> None:
        self._open.pop(key, None)
        self._unconfirmed.pop(key, None)
        self._changes.pop(key, None)
        self._changes[key] = event, True
