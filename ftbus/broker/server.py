"""Drives a broker: its sockets, its clocks, and the group commit.

One turn reads what has arrived, commits it with one sync, and sends what follows from it. The
commit runs in the loop: nothing may be sent before it ends anyway, and the next batch
gathers in the sockets meanwhile.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from pathlib import Path

import zmq

from ftbus.broker import records
from ftbus.broker.core import CLIENT_TIMEOUT_S, Broker
from ftbus.broker.replica import Replica
from ftbus.broker.session import PeerIdentity
from ftbus.broker.state import Retention
from ftbus.broker.store import FILE_NAME, Store
from ftbus.errors import BusError, InvalidInput
from ftbus.locks import data_folder
from ftbus.watermark import Watermark
from ftbus.wire.addresses import checked_url, socket_path
from ftbus.wire.peers import ConnectionTable, Peer, user_name
from ftbus.wire.router import Router

log = logging.getLogger(__name__)

_EMBEDDED = "embedded"
# Peers are read in turn, so these bound how long a flood can keep another client waiting.
_TURN_FRAMES = 1024
_TURN_BYTES = 512 * 1024


class BrokerServer:
    """Owns the listening socket, and runs a `Broker` in turns.

    `append` puts entries in the log, which hands them to `broker.commit` in its own order. Here it
    is `broker.commit` itself, and a cluster replaces it.
    """

    def __init__(self, replica: Replica, timeout_s: float, insecure: bool) -> None:
        self.broker = Broker(replica, self._identify, timeout_s)
        self.append: Callable[[list[records.LogEntry]], None] = self.broker.commit
        self.urls: list[str] = []
        self._insecure = insecure
        self._loop = asyncio.get_running_loop()
        self._wall_clock = time.time
        self._router = Router(self.turn, ConnectionTable())
        self._next_turn: asyncio.Handle | None = None
        self._next_tick = 0.0
        self._failure: asyncio.Future[None] = self._loop.create_future()

    @property
    def serving(self) -> bool:
        return bool(self.urls) and not self._failure.done()

    def listen(self, urls: Sequence[str]) -> None:
        """Bind the addresses. Only TCP demands CURVE."""
        if remote := [url for url in urls if not socket_path(url)]:
            replica = self.broker.replica
            if self._insecure:
                log.warning("--insecure: whoever reaches %s has every right", ", ".join(remote))
            else:
                self._router.require_keys(
                    replica.state.header.secret_key, lambda key: bool(replica.state.valid_key(key))
                )
        bound = {url: self._router.bind(url) for url in dict.fromkeys(urls)}
        self.urls = [bound[url] for url in urls]

    def _identify(self, peer: Hashable) -> PeerIdentity:
        """Trust root and the broker's own user on a Unix socket, and over TCP only a key."""
        assert isinstance(peer, Peer)
        if peer.uid is None:
            return PeerIdentity(peer.key, "anonymous" if self._insecure else None)
        return PeerIdentity(None, user_name(peer.uid) if peer.uid in (0, os.getuid()) else None)

    async def run(self) -> None:
        """Serve until cancelled, or until the store fails."""
        archiving = asyncio.create_task(self.broker.archiver.run())
        try:
            while not self._failure.done():
                self.turn()
                self._router.recheck()
                await asyncio.wait([self._failure], timeout=self.broker.tick_s)
        finally:
            archiving.cancel()
        self._failure.result()

    def turn(self) -> None:
        """Run one turn. Any error in it stops the server for good."""
        try:
            if not self._failure.done():
                self._read_commit_send()
        except Exception as error:
            # The state in memory may be ahead of the disk now, so nothing more may be said.
            self._router.close()
            self._failure.set_exception(error)

    def _read_commit_send(self) -> None:
        broker = self.broker
        broker.set_time(self._wall_clock(), time.monotonic())
        size = 0
        for count, (peer, frame) in enumerate(self._router.frames(), 1):
            try:
                broker.receive(peer, frame)
            except Exception:
                log.exception("dropping the client at %s", peer.address)
                broker.disconnect(peer)
            size += len(frame)
            if count == _TURN_FRAMES or size >= _TURN_BYTES:
                break
        if ticking := broker.uptime >= self._next_tick:
            self._next_tick = broker.uptime + broker.tick_s * 0.9
            broker.tick()
        if entries := broker.replica.take_proposals(broker.wall):
            self.append(entries)
        broker.delivery.replay_some()
        for target, messages in broker.take_outgoing().items():
            assert isinstance(target, Peer)
            if not self._router.send(target, messages):
                broker.disconnect(target)
        broker.replica.store.history.index_last_commit()
        if ticking:
            broker.replica.store.maintain(broker.uptime, is_full=bool(broker.replica.full))
        if broker.replica.has_proposals or broker.delivery.has_replays:
            self.turn_soon()

    def turn_soon(self) -> None:
        if self._next_turn is None:
            self._next_turn = self._loop.call_soon(self._run_scheduled_turn)

    def _run_scheduled_turn(self) -> None:
        self._next_turn = None
        self.turn()
        self._router.recheck()

    def close(self) -> None:
        self._failure.cancel()
        self._router.close()


def begin_record() -> records.Begin:
    """Draw a new log's id and CURVE key. A log that has begun ignores the record."""
    public_key, secret_key = zmq.curve_keypair()
    return records.Begin(secrets.token_hex(8), public_key.decode(), secret_key.decode())


@contextlib.asynccontextmanager
async def embedded_server(
    data: Path,
    urls: Sequence[str],
    *,
    retention: Retention | None = None,
    timeout_s: float = CLIENT_TIMEOUT_S,
    insecure: bool = False,
) -> AsyncIterator[BrokerServer]:
    """Open a single broker, whose log is its own store. It listens on entry; await its `run`."""
    urls = [checked_url(url) for url in urls]
    path = data / FILE_NAME
    with data_folder(data), contextlib.closing(Store(path, mark := Watermark(path))) as store:
        replica = Replica(store, _EMBEDDED)
        if replica.state.header.position:
            raise InvalidInput(
                f"{data} holds a cluster's copy of the store: give --jetstream, "
                "or leave the cluster by restoring a backup in another folder"
            )
        with contextlib.closing(BrokerServer(replica, timeout_s, insecure)) as server:
            replica.propose(begin_record())
            replica.propose(records.Configure(retention or Retention()))
            replica.propose(records.BrokerGone(_EMBEDDED, _EMBEDDED))
            server.broker.commit(replica.take_proposals(time.time()))
            if not replica.state.header.log:
                raise BusError(f"cannot begin a log in {data}: the disk is full")
            if mark.last and mark.last.identity != (new := replica.state.header.log):
                log.warning(
                    "%s is not the store that was here: beginning the new log %s", path, new
                )
            server.listen(urls)
            yield server
