"""This module runs one term: a broker's unbroken time of service, from joining until it fails.

A term has one batch in flight at a time, and the entries that arrive meanwhile form the next. Once
the broker has applied its own batch, it has also applied all that was stored before it sent that
batch. This is its only proof that its state is current, so an idle broker sends empty batches. A
broker that lacks a recent proof answers no client.

When a term ends, its sockets, sessions and unanswered proposals are dropped, and clients resend.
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
from ftbus.broker.cluster.connection import Unavailable
from ftbus.broker.cluster.stream import ReplicatedLog
from ftbus.broker.replica import Replica
from ftbus.broker.server import BrokerServer
from ftbus.broker.state import ClusterMember
from ftbus.broker.store import Store
from ftbus.database import Damaged
from ftbus.errors import InvalidInput

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
_ATTEMPTS = 3  # to store a batch, within the commit time-out
# Beyond this, clients' frames wait in their sockets, which slows each client separately.
_WAITING_BYTES = 256 * 1024


class ServiceTerm(BrokerServer):
    """This is a broker's server whose entries go through the stream before they are applied.

    It holds the broker's name for this term, the entries that wait to be appended, and the time as
    of which its state is known to be current. Call `catch_up`, `join`, `listen` and `serve`.
    """

    def __init__(
        self,
        store: Store,
        stream: ReplicatedLog,
        commit_timeout_s: float,
        timeout_s: float,
        insecure: bool,
    ) -> None:
        self.name = f"{socket.gethostname()[:64]}/{secrets.token_hex(6)}"
        self._replica = Replica(store, self.name)
        super().__init__(self._replica, timeout_s, insecure)
        self._stream = stream
        self._commit_timeout_s = commit_timeout_s
        self._batcher = Batcher(self.name, stream.message_bytes, self._replica.copy_ticket)
        self._failure_detector = members.FailureDetector()
        self._last_sent: tuple[Batch, bytes] | None = None
        self._current_as_of = -math.inf  # on the monotonic clock
        self._wake = asyncio.Event()
        self._wall_clock = stream.clock.now
        self._router.gate = self._can_read_frames
        self.append = self._enqueue
        self.broker.failover_s = commit_timeout_s * 0.75
        stream.on_message = self._wake.set

    def _can_read_frames(self) -> bool:
        return self._batcher.waiting_bytes < _WAITING_BYTES and self._is_current()

    def _is_current(self) -> bool:
        return time.monotonic() - self._current_as_of < HEARTBEAT_S + self._commit_timeout_s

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
        """Apply every message that is known to be stored."""
        await self._apply_up_to(self._stream.head)

    async def join(self, first_records: Sequence[records.Record]) -> None:
        """Append this term's first batch, which makes it a member, and wait until it is current."""
        for record in first_records:
            self._replica.propose(record)
        self._enqueue(self._replica.take_proposals(self._wall_clock()))
        while not self._is_current():
            await self._append_batch()

    async def serve(self) -> None:
        """Serve clients until the term ends, which raises Unavailable."""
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
        """Wait for an entry to append, a message to apply, or the time for a heartbeat."""
        if not self._batcher.waiting_bytes and self._stream.head <= self._position:
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._current_as_of + HEARTBEAT_S - time.monotonic()):
                    await self._wake.wait()

    async def _step(self) -> None:
        """Append a batch if one is due, and otherwise apply what other brokers have appended."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._commit_timeout_s):
                if self._batcher.waiting_bytes or began >= self._current_as_of + HEARTBEAT_S:
                    await self._append_batch()
                    self._remove_silent_brokers()
                else:
                    await self.catch_up()
        except TimeoutError:
            raise Unavailable("the stream has no quorum, or this broker is far behind") from None
        if time.monotonic() - began > self.broker.timeout_s / 4:
            self.broker.presence.restart_timers()  # agents' frames may have waited unread

    @property
    def _position(self) -> int:
        return self._replica.state.header.position

    async def _append_batch(self) -> None:
        """Append the next batch, and apply the stream up to and including it."""
        sent = time.monotonic()
        batch, message = self._last_sent = self._batcher.take()
        await self._apply_up_to(
            await self._stream.append(message, self._commit_timeout_s / _ATTEMPTS, _ATTEMPTS)
        )
        if self._replica.state.members.get(self.name) != ClusterMember(batch.number + 1):
            raise Unavailable("the other brokers took this one for dead")
        self._current_as_of = sent

    def _remove_silent_brokers(self) -> None:
        state, now = self._replica.state, time.monotonic()
        for name in self._failure_detector.silent(state, self._current_as_of, now):
            log.info("the broker %s has gone; listening for its agents", name)
            gone = records.BrokerGone(name, self.name)
            self._enqueue([records.LogEntry(gone, self._wall_clock(), self.name)])

    async def _apply_up_to(self, goal: int) -> None:
        while self._position < goal:
            self._apply(await self._stream.read(self._replica.state.header.checksum))
            if self._position < goal:
                await asyncio.sleep(0)

    def _apply(self, page: Sequence[tuple[bytes, int]]) -> None:
        """Apply messages in one commit, which also saves the position that they bring it to."""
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
                self.broker.presence.restart_timers()
            elif entry.broker != self.name:
                self.broker.on_remote_record(entry.record)

    def _decode(self, message: bytes) -> Batch:
        """Decode a message, unless it is the batch that this broker has just sent."""
        if self._last_sent and self._last_sent[1] == message:
            return self._last_sent[0]
        try:
            return batches.decode(message)
        except Damaged as error:
            raise self._stream.broken(f"message {self._position} {error}") from None
