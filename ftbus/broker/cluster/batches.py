"""This module encodes a broker's entries as messages of the stream, and decodes them.

A message is a header, with a version and a checksum, and then a msgpack array of the broker's name,
the batch's number, and one row for each entry.
"""

import struct
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, get_args
from zlib import crc32

from msgspec import Raw, Struct, convert, msgpack
from msgspec.structs import replace

from ftbus.access import Principal
from ftbus.broker.records import (
    CheckedEvent,
    DeleteCursor,
    GrowQuotas,
    LogEntry,
    Publish,
    Record,
    RefusedEvent,
)
from ftbus.database import Damaged
from ftbus.errors import BusError
from ftbus.events.event import Role
from ftbus.wire import events as wire

# Raise it with any change to a record or to what applying one does, or brokers would disagree.
VERSION = 2
# A message has the oldest version that can hold its records, so brokers can be upgraded one by one.
_VERSION_OF: dict[type, int] = {DeleteCursor: 2, GrowQuotas: 2}

_MAGIC = b"FTB"
_HEADER = struct.Struct(">3sBI")
# Room for the header, the broker's name, and the headers that NATS adds.
_HEADROOM_BYTES = 4096
_RECORD_TYPES: dict[str, type[Record]] = {kind.__name__: kind for kind in get_args(Record)}


class Batch(NamedTuple):
    """A batch is the contents of one message: entries that one broker appends together."""

    broker: str
    number: int  # counts from 0 in each of a broker's terms
    entries: list[LogEntry]


class _EntryRow(Struct, array_like=True):
    """This is an entry as the stream stores it. The broker's name is given once for the batch."""

    at: float
    ticket: int | None
    record_type: str
    record: object  # a map of the record's fields, or a _PublishRow


class _PublishRow(Struct, array_like=True):
    """This is a Publish as the stream stores it. It is the commonest record, so it has no keys."""

    producer: str
    author: tuple[Role, str, str | None, tuple[str, ...]]  # the fields of a Principal
    number: int
    floor: int
    items: list[list[Any]]  # a CheckedEvent's three fields, or a RefusedEvent's two


class Batcher:
    """A batcher queues a broker's entries, and cuts them into messages that NATS will accept.

    An entry's ticket says which client waits for its outcome. When an entry is split in two,
    `copy_ticket` makes a second ticket, so that the client is answered for both halves.
    """

    def __init__(self, broker: str, message_bytes: int, copy_ticket: Callable[[int], int]) -> None:
        self._broker = broker
        self._room = message_bytes - _HEADROOM_BYTES
        self._copy_ticket = copy_ticket
        self._waiting: deque[tuple[LogEntry, bytes]] = deque()
        self._number = 0
        self.waiting_bytes = 0

    def add(self, entry: LogEntry) -> bool:
        """Queue an entry. Return False if it is too large for a message and cannot be split."""
        record = entry.record
        row = _EntryRow(entry.at, entry.ticket, type(record).__name__, _to_row(record))
        data = msgpack.encode(row)
        if len(data) <= self._room:
            self._waiting.append((entry, data))
            self.waiting_bytes += len(data)
            return True
        if not isinstance(record, Publish) or len(record.items) < 2 or entry.ticket is None:
            return False
        half = len(record.items) // 2
        first = replace(record, items=record.items[:half])
        second = replace(record, items=record.items[half:], number=record.number + half)
        return self.add(
            replace(entry, record=first, ticket=self._copy_ticket(entry.ticket))
        ) and self.add(replace(entry, record=second))

    def take(self) -> tuple[Batch, bytes]:
        """Take the next batch and its message. A batch with no entries serves as a heartbeat."""
        batch, room = Batch(self._broker, self._number, []), self._room
        rows = []
        while self._waiting and len(self._waiting[0][1]) <= room:
            entry, data = self._waiting.popleft()
            batch.entries.append(entry)
            rows.append(Raw(data))
            room -= len(data)
        self.waiting_bytes -= self._room - room
        self._number += 1
        body = msgpack.encode([batch.broker, batch.number, *rows])
        version = max((_VERSION_OF.get(type(each.record), 1) for each in batch.entries), default=1)
        return batch, _HEADER.pack(_MAGIC, version, crc32(body, version)) + body


def checksum(message: bytes) -> int:
    """Return the message's checksum, or raise Damaged if it is not as a broker wrote it."""
    if len(message) < _HEADER.size or not message.startswith(_MAGIC):
        raise Damaged("was not written by an ftbus broker")
    _, version, crc = _HEADER.unpack_from(message)
    if crc32(memoryview(message)[_HEADER.size :], version) != crc:
        raise Damaged("fails its checksum")
    if not 1 <= version <= VERSION:
        raise BusError(
            f"the stream holds format {version}, and this ftbus reads {VERSION}; upgrade ftbus"
        )
    return int(crc)


def decode(message: bytes) -> Batch:
    """Decode a message that `checksum` has accepted."""
    try:
        broker, number, *rows = msgpack.decode(memoryview(message)[_HEADER.size :])
        entries = [
            LogEntry(_to_record(row), row.at, broker, row.ticket)
            for row in convert(rows, list[_EntryRow])
        ]
    except (ValueError, KeyError, TypeError) as error:
        # Not the error's text, which may quote a key.
        raise Damaged(f"cannot be read ({type(error).__name__})") from None
    return Batch(broker, number, entries)


def _to_row(record: Record) -> object:
    if not isinstance(record, Publish):
        return record
    author = record.author
    principal = author.role, author.user, author.node, author.spaces
    items: list[Any] = [
        (wire.write(item.event), item.expect, item.lease)
        if isinstance(item, CheckedEvent)
        else (item.code, item.reason)
        for item in record.items
    ]
    return _PublishRow(record.producer, principal, record.number, record.floor, items)


def _to_record(entry: _EntryRow) -> Record:
    if entry.record_type != Publish.__name__:
        return convert(entry.record, _RECORD_TYPES[entry.record_type], strict=False)
    row = convert(entry.record, _PublishRow)
    items = [
        RefusedEvent(*item) if len(item) == 2 else _to_checked_event(*item) for item in row.items
    ]
    return Publish(row.producer, Principal(*row.author), row.number, row.floor, items)


def _to_checked_event(body: bytes, expect: int | None, lease: list[Any] | None) -> CheckedEvent:
    return CheckedEvent(wire.read(body), expect, (lease[0], lease[1]) if lease else None)
