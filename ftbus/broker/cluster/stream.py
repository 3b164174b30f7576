"""This module appends to the log in JetStream, and reads it in order with no gap.

It uses no JetStream consumer, which would need its own recovery. The stream's leader republishes
each message once it is committed, and a broker fetches by number those that it misses.
"""

import asyncio
import base64
import time
from collections.abc import Callable

from nats.aio.client import Client
from nats.aio.msg import Msg

from ftbus.broker.cluster import batches
from ftbus.broker.cluster.clock import ClusterClock
from ftbus.broker.cluster.connection import CALL_S, FatalError, NatsConnection, Unavailable
from ftbus.broker.cluster.jetstream import JetStreamError, api, ask, create_stream, stream_info
from ftbus.broker.cluster.replies import StreamInfo
from ftbus.broker.cluster.settings import JetStreamSettings
from ftbus.database import Damaged

_NO_MESSAGE = 10037
_LEAST_PAYLOAD = 256 * 1024
_MESSAGE_BYTES = 2**20
_FETCH_MESSAGES = 32  # at their largest, within what a server buffers for one client
_PAGE_BYTES = 2**20
_UNREAD_BYTES = 64 * 2**20
_RESEND_PAUSE_S = 0.05


class LogTrimmed(Exception):
    """The stream no longer has the next message, so the broker must load a snapshot."""

    def __init__(self, first: int) -> None:
        self.first = first


class ReplicatedLog:
    """This is one broker's view of the stream.

    It holds the number of the last message that was read, and a buffer of later messages that have
    arrived. After each reconnect it fetches that last message again and compares its checksum, so
    that a stream which was cut or replaced is never taken for the same one.
    """

    def __init__(self, settings: JetStreamSettings) -> None:
        self.connection = NatsConnection(settings, self._subscribe)
        self.name = settings.stream
        self.head = 0  # the last message that is known to be stored
        self.message_bytes = _MESSAGE_BYTES
        self.clock = ClusterClock()
        self.on_message: Callable[[], None] = lambda: None
        self._subject = f"ftbus.{self.name}.log"
        self._republish = {"src": self._subject, "dest": f"ftbus.{self.name}.stored"}
        self._unread: dict[int, bytes] = {}
        self._unread_bytes = 0
        self._last_read = 0
        # False until the last message that was read has been found unchanged in the stream.
        self._verified = False

    async def _subscribe(self, client: Client) -> None:
        async def republished(message: Msg) -> None:
            if (seq := (message.headers or {}).get("Nats-Sequence", "")).isdecimal():
                self._buffer(int(seq), message.data, self._unread_bytes < _UNREAD_BYTES)
                self.on_message()

        if client.max_payload < _LEAST_PAYLOAD:
            raise FatalError(
                f"NATS's max_payload is {client.max_payload:,}; it must be at least 256KB"
            )
        self.message_bytes = min(client.max_payload, _MESSAGE_BYTES)
        self._verified = False
        await client.subscribe(self._republish["dest"], cb=republished)

    def _buffer(self, seq: int, message: bytes, keep: bool = True) -> None:
        """Record that message `seq` is stored, and keep it for `read` unless `keep` is false."""
        self.head = max(self.head, seq)
        if seq <= self._last_read:
            self._verified = False  # a late copy, or the stream has gone back
        elif keep and seq not in self._unread:
            self._unread[seq] = message
            self._unread_bytes += len(message)

    async def info(
        self, connection: NatsConnection, timeout_s: float = CALL_S
    ) -> StreamInfo | None:
        """Ask about the stream, and compare clocks. Return None if it does not exist."""
        asked = time.monotonic()
        info = await stream_info(connection, self.name, timeout_s=timeout_s)
        if info and info.ts:
            self.clock.compare(info.ts.timestamp(), asked)
        return info

    async def create(self, first_seq: int = 0) -> None:
        config = {
            "description": "The log of an ftbus cluster. Only its brokers may write or trim it.",
            "subjects": [self._subject],
            "republish": self._republish,
            "first_seq": first_seq,
        }
        await create_stream(self.connection, self.name, self.connection.settings.replicas, config)

    def seek(self, info: StreamInfo, position: int) -> None:
        """Empty the buffer, and make `read` go on after the message `position`."""
        if info.config.republish.get("dest") != self._republish["dest"]:
            raise FatalError(f"the stream {self.name} is not an ftbus log; see --jetstream-stream")
        self.head = info.state.last_seq
        if self.head < position:
            raise self.broken(f"it ends at message {self.head}, and this broker has {position}")
        self._unread, self._unread_bytes, self._last_read, self._verified = {}, 0, position, False

    def broken(self, how: str) -> FatalError:
        """Make the error for a stream that has lost or changed messages."""
        return FatalError(
            f"the stream {self.name} was damaged, cut or made anew: {how}. To recover, "
            "`ftbus import` the store of the broker that is furthest ahead into a new stream"
        )

    async def append(self, message: bytes, attempt_s: float, attempts: int) -> int:
        """Store a message and return its number. A retry may store a second copy of it."""
        deadline = time.monotonic() + attempt_s * attempts
        while True:
            try:
                receipt = await self.connection.call(
                    lambda client: ask(client, self._subject, message), attempt_s
                )
                break
            except Unavailable:
                if time.monotonic() + _RESEND_PAUSE_S >= deadline:
                    raise
                await asyncio.sleep(_RESEND_PAUSE_S)
        seq: int = receipt["seq"]
        if seq <= self._last_read:
            raise self.broken(f"it has given the number {seq} twice")
        self._buffer(seq, message)
        return seq

    async def read(self, checksum: int) -> list[tuple[bytes, int]]:
        """Return the next messages, up to the head at most, each with its checksum.

        `checksum` is that of the last one read. The caller must apply them all, or `seek` again.
        """
        if not self._verified or self._last_read + 1 not in self._unread:
            await self._fetch(checksum)
        page, size = [], 0
        while (
            size < _PAGE_BYTES
            and (message := self._unread.pop(self._last_read + 1, None)) is not None
        ):
            self._last_read += 1
            size += len(message)
            self._unread_bytes -= len(message)
            page.append((message, self._checksum(self._last_read, message)))
        return page

    def _checksum(self, seq: int, message: bytes) -> int:
        try:
            return batches.checksum(message)
        except Damaged as error:
            raise self.broken(f"message {seq} {error}") from None

    async def _fetch(self, checksum: int) -> None:
        """Fetch the next messages that are not in the buffer, and verify the last one read."""
        last = self._last_read
        window = range(max(last, 1), min(self.head, last + _FETCH_MESSAGES) + 1)
        wanted = [seq for seq in window if seq not in self._unread]

        async def fetch(client: Client) -> list[bytes | None]:
            return await asyncio.gather(*(self._get(client, seq) for seq in wanted))

        found = dict(zip(wanted, await self.connection.call(fetch), strict=True))
        if missing := [seq for seq, message in found.items() if message is None]:
            await self._check_missing(missing)
        if (previous := found.pop(last, None)) and self._checksum(last, previous) != checksum:
            raise self.broken(f"message {last} is not the one that this broker applied")
        for seq, message in found.items():
            assert message is not None
            self._buffer(seq, message)
        self._verified = True

    async def _get(self, client: Client, seq: int) -> bytes | None:
        try:
            reply = await api(client, f"STREAM.MSG.GET.{self.name}", {"seq": seq})
        except JetStreamError as error:
            if error.code == _NO_MESSAGE:
                return None
            raise
        return base64.b64decode(reply["message"].get("data", ""))

    async def _check_missing(self, missing: list[int]) -> None:
        """Raise the error that explains why the stream lacks these messages.

        Only one case is harmless: the last message that was read has since been trimmed.
        """
        info = await self.info(self.connection)
        first = info.state.first_seq if info else 0
        if first > self._last_read + 1:
            raise LogTrimmed(first)
        if missing[-1] >= first:
            raise self.broken(f"message {next(seq for seq in missing if seq >= first)} is missing")
