"""One unbroken spell of service: catch up, join, listen, and serve until in any doubt.

A term has one batch on its way at a time, and the entries that arrive meanwhile form the next.
Having applied its own batch, it knows all that was stored before it sent that batch. That is its
only proof of being current, so an idle broker sends empty ones.

A term that ends takes its sockets, sessions and unanswered proposals with it. Clients resend.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import time
from collections.abc import Sequence

from ftbus.broker import records
from ftbus.broker.cluster import batches, members
from ftbus.broker.cluster.batches import Batch, Batcher
from ftbus.broker.cluster.connection import Interrupted
from ftbus.broker.cluster.stream import Stream
from ftbus.broker.replica import Replica
from ftbus.broker.server import BrokerServer
from ftbus.broker.state import ClusterMember
from ftbus.broker.store import Store
from ftbus.database import Damaged
from ftbus.errors import InvalidInput

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
_ATTEMPTS = 3  # to store a batch, within a term's patience
# Beyond this, clients' frames wait in ZeroMQ, which slows each of them apart.
_WAITING_BYTES = 256 * 1024


class Term(BrokerServer):
    def __init__(
        self, store: Store, stream: Stream, timeout_s: float, insecure: bool, patience_s: float
    ) -> None:
        self.name = f"{socket.gethostname()[:64]}/{secrets.token_hex(6)}"
        self._replica = Replica(store, self.name)
        super().__init__(self._replica, timeout_s, insecure)
        self._stream = stream
        self._patience_s = patience_s
        self._batcher = Batcher(self.name, stream.message_bytes, self._replica.copy_ticket)
        self._liveness = members.Liveness()
        self._own: tuple[Batch, bytes] | None = None
        self._known_until = -math.inf  # on the steady clock
        self._wake = asyncio.Event()
        self._wall_clock = stream.clock.now
        self._router.reader.gate = self._takes_frames
        self.append = self._enqueue
        self.broker.failover_s = patience_s * 0.75
        stream.on_message = self._wake.set

    def _takes_frames(self) -> bool:
        return self._batcher.waiting_bytes < _WAITING_BYTES and self._is_current()

    def _is_current(self) -> bool:
        return time.monotonic() - self._known_until < HEARTBEAT_S + self._patience_s

    @property
    def serving(self) -> bool:
        return super().serving and self._is_current()

    def turn(self) -> None:
        # A process that was stopped wakes up here, with frames to answer from a stale state.
        if self.serving:
            super().turn()

    def _enqueue(self, entries: Sequence[records.LogEntry]) -> None:
        for entry in entries:
            if not self._batcher.add(entry):
                too_large = InvalidInput("the request is larger than a NATS message; split it")
                self._replica.answer([entry], [too_large])
        self._wake.set()

    async def catch_up(self) -> None:
        await self._follow(self._stream.head)

    async def join(self, first_records: Sequence[records.Record]) -> None:
        for record in first_records:
            self._replica.propose(record)
        self._enqueue(self._replica.take_proposals(self._wall_clock()))
        while not self._is_current():
            await self._round()

    async def serve(self) -> None:
        """Raises Interrupted to end the term."""
        ticking = asyncio.create_task(self.run())
        try:
            while not ticking.done():
                await self._wait_for_work()
                await self._step()
                self.turn_soon()
            ticking.result()
        finally:
            ticking.cancel()

    async def _wait_for_work(self) -> None:
        if not self._batcher.waiting_bytes and self._stream.head <= self._position:
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._known_until + HEARTBEAT_S - time.monotonic()):
                    await self._wake.wait()

    async def _step(self) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_s):
                if self._batcher.waiting_bytes or began >= self._known_until + HEARTBEAT_S:
                    await self._round()
                    self._bury_the_silent()
                else:
                    await self.catch_up()
        except TimeoutError:
            raise Interrupted("the stream has no quorum, or this broker is far behind") from None
        if time.monotonic() - began > self.broker.timeout_s / 4:
            self.broker.presence.count_afresh()  # agents' frames may have waited at the gate

    @property
    def _position(self) -> int:
        return self._replica.state.header.position

    async def _round(self) -> None:
        sent = time.monotonic()
        batch, message = self._own = self._batcher.take()
        await self._follow(
            await self._stream.append(message, self._patience_s / _ATTEMPTS, _ATTEMPTS)
        )
        if self._replica.state.members.get(self.name) != ClusterMember(batch.number + 1):
            raise Interrupted("the other brokers took this one for dead")
        self._known_until = sent

    def _bury_the_silent(self) -> None:
        for name in self._liveness.silent(self._replica.state, self._known_until, time.monotonic()):
            log.info("the broker %s has gone; listening for its agents", name)
            gone = records.BrokerGone(name, self.name)
            self._enqueue([records.LogEntry(gone, self._wall_clock(), self.name)])

    async def _follow(self, goal: int) -> None:
        while self._position < goal:
            self._apply(await self._stream.read(self._replica.state.header.checksum))
            if self._position < goal:
                await asyncio.sleep(0)

    def _apply(self, page: Sequence[tuple[bytes, int]]) -> None:
        """The position is part of the state, so one commit holds it and all that it stands for."""
        state, entries = self._replica.state, []
        for message, checksum in page:
            state.header.position += 1
            state.header.checksum = checksum
            if members.admit(state, batch := self._decode(message)):
                entries += batch.entries
        if not entries:
            self._replica.store.commit(state, [])
            return
        self.broker.commit(entries)
        for entry in entries:
            if isinstance(entry.record, records.BrokerGone):
                self.broker.presence.count_afresh()
            elif entry.broker != self.name:
                self.broker.notice(entry.record)

    def _decode(self, message: bytes) -> Batch:
        if self._own and self._own[1] == message:
            return self._own[0]
        try:
            return batches.decode(message)
        except Damaged as error:
            raise self._stream.broken(f"message {self._position} {error}") from None
