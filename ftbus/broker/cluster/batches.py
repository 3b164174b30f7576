"""One message of the stream: a broker's batch of entries, with a version and a checksum."""

import struct
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, get_args
from zlib import crc32

import msgpack
import msgspec
from msgspec.structs import replace

from ftbus.access import Principal
from ftbus.broker.records import CheckedEvent, LogEntry, Publish, Record, RefusedEvent
from ftbus.database import Damaged
from ftbus.errors import BusError
from ftbus.events.event import Role
from ftbus.wire import events as wire
from ftbus.wire.frames import pack

# Raise it with any change to a record or to what applying one does, or brokers would disagree.
VERSION = 1

_MAGIC = b"FTB"
_HEADER = struct.Struct(">3sBI")
# For the header, the broker's name, and the headers that NATS adds.
_HEADROOM_BYTES = 4096
_KINDS: dict[str, type[Record]] = {kind.__name__: kind for kind in get_args(Record)}


class Batch(NamedTuple):
    broker: str
    number: int  # from 0 in each of a broker's terms
    entries: list[LogEntry]


class Batcher:
    """A broker's entries that wait for the log, cut into messages that NATS will take."""

    def __init__(self, broker: str, message_bytes: int, copy_ticket: Callable[[int], int]) -> None:
        self._broker = broker
        self._room = message_bytes - _HEADROOM_BYTES
        self._copy_ticket = copy_ticket
        self._waiting: deque[tuple[LogEntry, bytes]] = deque()
        self._number = 0
        self.waiting_bytes = 0

    def add(self, entry: LogEntry) -> bool:
        """False if it is too large for a message, and cannot be split."""
        data = pack([entry.at, entry.ticket, type(entry.record).__name__, _fields(entry.record)])
        if len(data) <= self._room:
            self._waiting.append((entry, data))
            self.waiting_bytes += len(data)
            return True
        record = entry.record
        if not isinstance(record, Publish) or len(record.items) < 2 or entry.ticket is None:
            return False
        half = len(record.items) // 2
        first = replace(record, items=record.items[:half])
        second = replace(record, items=record.items[half:], number=record.number + half)
        return self.add(
            replace(entry, record=first, ticket=self._copy_ticket(entry.ticket))
        ) and self.add(replace(entry, record=second))

    def take(self) -> tuple[Batch, bytes]:
        """The next batch and its message. With no entries it is a heartbeat."""
        batch, room = Batch(self._broker, self._number, []), self._room
        parts = [pack(batch.broker), pack(batch.number)]
        while self._waiting and len(self._waiting[0][1]) <= room:
            entry, data = self._waiting.popleft()
            batch.entries.append(entry)
            parts.append(data)
            room -= len(data)
        self.waiting_bytes -= self._room - room
        self._number += 1
        body = b"".join([msgpack.Packer().pack_array_header(len(parts)), *parts])
        return batch, _HEADER.pack(_MAGIC, VERSION, crc32(body, VERSION)) + body


def checksum(message: bytes) -> int:
    """Raises Damaged unless the message is as a broker wrote it."""
    if len(message) < _HEADER.size or not message.startswith(_MAGIC):
        raise Damaged("was not written by an ftbus broker")
    _, version, crc = _HEADER.unpack_from(message)
    if crc32(memoryview(message)[_HEADER.size :], version) != crc:
        raise Damaged("fails its checksum")
    if version != VERSION:
        raise BusError(
            f"the stream holds format {version}, and this ftbus reads {VERSION}; upgrade ftbus"
        )
    return int(crc)


def decode(message: bytes) -> Batch:
    """Read a message whose checksum holds."""
    try:
        broker, number, *rows = msgpack.unpackb(memoryview(message)[_HEADER.size :])
        entries = [
            LogEntry(_record(kind, fields), at, broker, ticket) for at, ticket, kind, fields in rows
        ]
    except (ValueError, KeyError, TypeError) as error:
        # Not the error's text, which may quote a key.
        raise Damaged(f"cannot be read ({type(error).__name__})") from None
    return Batch(broker, number, entries)


def _fields(record: Record) -> object:
    if not isinstance(record, Publish):
        return msgspec.to_builtins(record)
    author = record.author
    principal = [author.role.value, author.user, author.node, author.spaces]
    return [record.producer, principal, record.number, record.floor, _rows(record.items)]


def _rows(items: Iterable[CheckedEvent | RefusedEvent]) -> list[object]:
    return [
        (wire.write(item.event), item.expect, item.lease)
        if isinstance(item, CheckedEvent)
        else (item.code, item.reason)
        for item in items
    ]


def _record(kind: str, fields: Any) -> Record:
    if kind != Publish.__name__:
        return msgspec.convert(fields, _KINDS[kind])
    producer, (role, user, node, spaces), number, floor, rows = fields
    items = [RefusedEvent(*row) if len(row) == 2 else _offer(*row) for row in rows]
    return Publish(producer, Principal(Role(role), user, node, tuple(spaces)), number, floor, items)


def _offer(body: bytes, expect: int | None, lease: list[Any] | None) -> CheckedEvent:
    return CheckedEvent(wire.read(body), expect, (lease[0], lease[1]) if lease else None)
