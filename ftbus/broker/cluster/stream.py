"""The log in JetStream: appending to it, and reading it with no gap.

There is no consumer, which would need its own recovery. The stream's leader republishes each
message once it is committed, and what a broker misses it fetches by number.
"""

import asyncio
import base64
import time
from collections.abc import Callable
from datetime import datetime

from nats.aio.client import Client
from nats.aio.msg import Msg

from ftbus.broker.cluster import batches
from ftbus.broker.cluster.clock import Clock
from ftbus.broker.cluster.connection import CALL_S, Broken, Connection, Interrupted
from ftbus.broker.cluster.jetstream import Json, Refused, api, ask, create_stream, stream_info
from ftbus.broker.cluster.settings import JetStreamSettings
from ftbus.database import Damaged

_NO_MESSAGE = 10037
_LEAST_PAYLOAD = 256 * 1024
_MESSAGE_BYTES = 2**20
_FETCH_MESSAGES = 32  # at their largest, within what a server buffers for one client
_PAGE_BYTES = 2**20
_UNREAD_BYTES = 64 * 2**20
_RESEND_PAUSE_S = 0.05


class Trimmed(Exception):
    """The next message is below the stream's first. A snapshot must take its place."""

    def __init__(self, first: int) -> None:
        self.first = first


class Stream:
    def __init__(self, settings: JetStreamSettings) -> None:
        self.connection = Connection(settings, self._subscribe)
        self.name = settings.stream
        self.head = 0  # the last message that is known to be stored
        self.message_bytes = _MESSAGE_BYTES
        self.clock = Clock()
        self.on_message: Callable[[], None] = lambda: None
        self._subject = f"ftbus.{self.name}.log"
        self._republish = {"src": self._subject, "dest": f"ftbus.{self.name}.stored"}
        self._unread: dict[int, bytes] = {}
        self._unread_bytes = 0
        self._taken = 0
        # Whether the last message applied has been found in the stream since the last doubt.
        self._anchored = False

    async def _subscribe(self, client: Client) -> None:
        async def republished(message: Msg) -> None:
            if (seq := (message.headers or {}).get("Nats-Sequence", "")).isdecimal():
                self._note(int(seq), message.data, self._unread_bytes < _UNREAD_BYTES)
                self.on_message()

        if client.max_payload < _LEAST_PAYLOAD:
            raise Broken(f"NATS's max_payload is {client.max_payload:,}; it must be at least 256KB")
        self.message_bytes = min(client.max_payload, _MESSAGE_BYTES)
        self._anchored = False
        await client.subscribe(self._republish["dest"], cb=republished)

    def _note(self, seq: int, message: bytes, keep: bool = True) -> None:
        self.head = max(self.head, seq)
        if seq <= self._taken:
            self._anchored = False  # a late copy, or the stream has gone back
        elif keep and seq not in self._unread:
            self._unread[seq] = message
            self._unread_bytes += len(message)

    async def info(self, connection: Connection, timeout_s: float = CALL_S) -> Json | None:
        asked = time.monotonic()
        info = await stream_info(connection, self.name, timeout_s=timeout_s)
        if info and "ts" in info:
            self.clock.compare(datetime.fromisoformat(info["ts"]).timestamp(), asked)
        return info

    async def create(self, first_seq: int = 0) -> None:
        config = {
            "description": "The log of an ftbus cluster. Only its brokers may write or trim it.",
            "subjects": [self._subject],
            "republish": self._republish,
            "first_seq": first_seq,
        }
        await create_stream(self.connection, self.name, self.connection.settings.replicas, config)

    def begin(self, info: Json, position: int) -> None:
        """Forget what was heard, to read on after `position`."""
        config = info["config"]
        if config.get("republish", {}).get("dest") != self._republish["dest"]:
            raise Broken(f"the stream {self.name} is not an ftbus log; see --jetstream-stream")
        self.head = info["state"]["last_seq"]
        if self.head < position:
            raise self.broken(f"it ends at message {self.head}, and this broker has {position}")
        self._unread, self._unread_bytes, self._taken, self._anchored = {}, 0, position, False

    def broken(self, how: str) -> Broken:
        return Broken(
            f"the stream {self.name} was damaged, cut or made anew: {how}. To recover, "
            "`ftbus import` the store of the broker that is furthest ahead into a new stream"
        )

    async def append(self, message: bytes, attempt_s: float, attempts: int) -> int:
        """Store the message, perhaps more than once, and return a place that it has."""
        deadline = time.monotonic() + attempt_s * attempts
        while True:
            try:
                receipt = await self.connection.call(
                    lambda client: ask(client, self._subject, message), attempt_s
                )
                break
            except Interrupted:
                if time.monotonic() + _RESEND_PAUSE_S >= deadline:
                    raise
                await asyncio.sleep(_RESEND_PAUSE_S)
        seq: int = receipt["seq"]
        if seq <= self._taken:
            raise self.broken(f"it has given the number {seq} twice")
        self._note(seq, message)
        return seq

    async def read(self, checksum: int) -> list[tuple[bytes, int]]:
        """The next messages up to the head at most, and their checksums.

        `checksum` is that of the last one read. The caller must apply them, or `begin` again.
        """
        if not self._anchored or self._taken + 1 not in self._unread:
            await self._fetch(checksum)
        page, size = [], 0
        while (
            size < _PAGE_BYTES and (message := self._unread.pop(self._taken + 1, None)) is not None
        ):
            self._taken += 1
            size += len(message)
            self._unread_bytes -= len(message)
            page.append((message, self._checksum(self._taken, message)))
        return page

    def _checksum(self, seq: int, message: bytes) -> int:
        try:
            return batches.checksum(message)
        except Damaged as error:
            raise self.broken(f"message {seq} {error}") from None

    async def _fetch(self, checksum: int) -> None:
        last = self._taken
        stretch = range(max(last, 1), min(self.head, last + _FETCH_MESSAGES) + 1)
        wanted = [seq for seq in stretch if seq not in self._unread]

        async def fetch(client: Client) -> list[bytes | None]:
            return await asyncio.gather(*(self._get(client, seq) for seq in wanted))

        found = dict(zip(wanted, await self.connection.call(fetch), strict=True))
        if missing := [seq for seq, message in found.items() if message is None]:
            await self._account_for(missing)
        if (anchor := found.pop(last, None)) and self._checksum(last, anchor) != checksum:
            raise self.broken(f"message {last} is not the one that this broker applied")
        for seq, message in found.items():
            assert message is not None
            self._note(seq, message)
        self._anchored = True

    async def _get(self, client: Client, seq: int) -> bytes | None:
        try:
            reply = await api(client, f"STREAM.MSG.GET.{self.name}", {"seq": seq})
        except Refused as error:
            if error.code == _NO_MESSAGE:
                return None
            raise
        return base64.b64decode(reply["message"].get("data", ""))

    async def _account_for(self, missing: list[int]) -> None:
        """Returns only if all that is missing is the last message applied, and it was trimmed."""
        info = await self.info(self.connection)
        first = info["state"]["first_seq"] if info else 0
        if first > self._taken + 1:
            raise Trimmed(first)
        if missing[-1] >= first:
            raise self.broken(f"message {next(seq for seq in missing if seq >= first)} is missing")
