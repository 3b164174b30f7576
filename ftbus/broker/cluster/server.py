"""This module runs a broker of a cluster, and imports a store into a new cluster.

The broker serves one term after another (see term.py). When NATS is unavailable it waits and begins
a new term, and when it is too far behind it first loads a snapshot.
"""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from ftbus.broker import records
from ftbus.broker.backups import copy_store, detach
from ftbus.broker.cluster.connection import FatalError, Unavailable
from ftbus.broker.cluster.housekeeping import Housekeeper
from ftbus.broker.cluster.replies import StreamInfo
from ftbus.broker.cluster.settings import JetStreamSettings
from ftbus.broker.cluster.snapshots import SnapshotStore
from ftbus.broker.cluster.stream import LogTrimmed, ReplicatedLog
from ftbus.broker.cluster.term import ServiceTerm
from ftbus.broker.core import CLIENT_TIMEOUT_S, Broker
from ftbus.broker.server import begin_record
from ftbus.broker.state import Header, Retention, State, StoredEvent
from ftbus.broker.store import FILE_NAME, Store
from ftbus.errors import BusError, InvalidInput, StoreFull
from ftbus.locks import data_folder
from ftbus.wire.addresses import checked_url

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 0.1
_REMINDER_S = 30.0
_FAR_BEHIND_MESSAGES = 1000
# A server that is cut off, or has just started, can make a sound stream look broken. So the
# broker gives up only after this many such failures, from a majority of the servers.
_FAILURES_TO_GIVE_UP = 6
_RECHECK_S = 0.3
_IMPORTED = 1  # the position of an imported store; the stream then begins after it


@dataclass(frozen=True, slots=True)
class ClusterTuning:
    """These are a broker's time-outs and intervals. No flag sets them; tests shorten them."""

    commit_timeout_s: float = 2.0  # for a batch to come back, before the term ends
    housekeeping_s: float = 30.0
    snapshot_bytes: int = 64 * 2**20  # between two snapshots; half the store, if that is more


class _ReplicaStore(Store):
    """This is a broker's own copy of the store. A full disk ends its term."""

    def commit(self, state: State, events: Sequence[StoredEvent]) -> None:
        try:
            super().commit(state, events)
        except StoreFull as error:
            # The entries are in the log, and have happened: this broker can only wait.
            raise Unavailable(str(error)) from None


class ClusterServer:
    """This keeps a broker serving, through one term after another.

    It owns what outlasts a term: the store, the connection to NATS and the housekeeping task.
    `broker` belongs to the latest term, so look it up afresh for each use.
    """

    def __init__(
        self,
        data: Path,
        urls: Sequence[str],
        settings: JetStreamSettings,
        retention: Retention,
        timeout_s: float,
        insecure: bool,
        tuning: ClusterTuning,
    ) -> None:
        self.urls = list(urls)
        self._path = data / FILE_NAME
        self._settings = settings
        self._retention: Retention | None = retention  # until it is in the log
        self._new_term = partial(ServiceTerm, timeout_s=timeout_s, insecure=insecure)
        self._tuning = tuning
        self._stream = ReplicatedLog(settings)
        self._store = _ReplicaStore(self._path)
        self._header = self._store.load().header
        self._term: ServiceTerm | None = None  # the latest that has served
        self._listening = asyncio.Event()
        self._logged_reasons: deque[str] = deque(maxlen=32)  # logged since the last reminder
        self._next_reminder = 0.0
        self._failures: Counter[str] = Counter()  # fatal errors in a row, by server
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def broker(self) -> Broker:
        assert self._term is not None
        return self._term.broker

    @property
    def serving(self) -> bool:
        """Whether it is listening, and has lately proved that it is current."""
        return self._term is not None and self._term.serving

    async def start(self) -> None:
        """Return once the first term is listening, however long NATS takes to be ready."""
        if self._header.secret_key and not self._header.position:
            raise InvalidInput(
                f"{self._path} is an embedded broker's store or a backup: give an empty --data "
                "folder, and to keep its contents, `ftbus import` it first"
            )
        terms = asyncio.create_task(self._serve_terms())
        self._tasks = [terms, asyncio.create_task(self._run_housekeeping())]
        terms.add_done_callback(lambda _: self._listening.set())
        await self._listening.wait()
        if terms.done():
            terms.result()

    async def run(self) -> None:
        """Serve until cancelled, or until the store or the stream is found broken."""
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stream.connection.aclose()
        self._store.close()

    async def _serve_terms(self) -> None:
        while True:
            url = self._stream.connection.url
            try:
                try:
                    await self._serve_term()
                except LogTrimmed as trimmed:
                    with _waiting("for a snapshot"):
                        await self._load_snapshot(trimmed.first)
            except Unavailable as error:
                del self._failures[url]
                await self._back_off(str(error), _RETRY_S)
            except FatalError as error:
                self._failures[url] += 1
                most_agree = 2 * len(self._failures) > len(set(self._settings.urls))
                if most_agree and self._failures.total() >= _FAILURES_TO_GIVE_UP:
                    raise
                await self._back_off(f"{error}; asking again", _RECHECK_S)

    async def _back_off(self, reason: str, seconds: float) -> None:
        """Log why the broker is not serving, unless it lately has, and try the next server."""
        if (now := time.monotonic()) >= self._next_reminder:
            self._next_reminder = now + _REMINDER_S
            self._logged_reasons.clear()
        if reason not in self._logged_reasons:
            log.warning("not serving: %s", reason)
            self._logged_reasons.append(reason)
        self._stream.connection.try_next_server()
        await asyncio.sleep(seconds)

    async def _serve_term(self) -> None:
        info = await self._find_stream()
        term = self._new_term(self._store, self._stream, self._tuning.commit_timeout_s)
        with contextlib.closing(term):
            header = self._header = term.broker.replica.state.header
            self._stream.seek(info, header.position)
            if (behind := self._stream.head - header.position) > _FAR_BEHIND_MESSAGES:
                log.info("catching up on %d messages", behind)
            with _waiting("to catch up"):
                await term.catch_up()
            with _waiting("to join the other brokers"):
                await term.join(self._first_records(term))
            term.listen(self.urls)
            self.urls, self._term, self._retention = term.urls, term, None
            self._next_reminder = 0.0
            self._failures.clear()
            if self._listening.is_set():
                log.info("serving again, as %s", term.name)
            self._listening.set()
            await term.serve()

    async def _find_stream(self) -> StreamInfo:
        """Ask about the stream, and make it first if this is a new bus."""
        stream = self._stream
        # This server may be the one that is cut off, so the next is soon asked.
        timeout_s = self._tuning.commit_timeout_s / 2
        with _waiting("for NATS to have a leader"):
            if info := await stream.info(stream.connection, timeout_s):
                return info
        with _waiting(f"to make the stream {stream.name}"):
            await self._create_stream()
            if info := await stream.info(stream.connection, timeout_s):
                return info
            raise Unavailable("JetStream does not have it yet")

    async def _create_stream(self) -> None:
        if self._header.position:
            raise self._stream.broken("it does not exist")
        if await SnapshotStore(self._stream.connection).positions():
            raise FatalError(
                f"there is no stream {self._settings.stream}, but the bucket "
                f"{self._settings.bucket} holds snapshots of one; to start afresh, delete it"
            )
        await self._stream.create()

    def _first_records(self, term: ServiceTerm) -> list[records.Record]:
        """List what a new term appends first.

        It begins a new bus's log, ends this broker's previous term, and sets a changed retention.
        """
        header = term.broker.replica.state.header
        first: list[records.Record] = [] if header.log else [begin_record()]
        if self._term:
            first.append(records.BrokerGone(self._term.name, term.name))
        configured = Retention(header.retention_age_s, header.retention_bytes)
        if self._retention and self._retention != configured:
            if header.log:
                log.warning("this broker's --retain-* flags differ, and now hold for all brokers")
            first.append(records.Configure(self._retention))
        return first

    async def _load_snapshot(self, first_message: int) -> None:
        """Replace the store with a snapshot from which the stream's `first_message` follows."""
        log.info("catching up from a snapshot")
        incoming = self._path.with_name("incoming.db")
        try:
            async with contextlib.aclosing(self._stream.connection.fork()) as connection:
                await SnapshotStore(connection).download(incoming, first_message)
            with contextlib.closing(Store(incoming)) as store:
                header = store.load().header
            if self._header.log not in ("", header.log):
                raise self._stream.broken("its snapshot is of another bus")
            self._store.close()
            # The store first: SQLite discards a write-ahead log that it finds without one.
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            incoming.replace(self._path)
        finally:
            incoming.unlink(missing_ok=True)
        self._store, self._header = _ReplicaStore(self._path), header
        log.info("loaded the snapshot at message %d", header.position)

    async def _run_housekeeping(self) -> None:
        housekeeper = Housekeeper(self._stream, self._path, self._tuning.snapshot_bytes)
        await self._listening.wait()
        while True:
            try:
                if self.serving:
                    await housekeeper.run_once(self.broker.replica)
            except BusError as error:
                log.warning("cannot look after the stream's snapshots for now: %s", error)
            await asyncio.sleep(self._tuning.housekeeping_s)


@contextlib.contextmanager
def _waiting(what_for: str) -> Iterator[None]:
    """Add what the broker is waiting for to the text of an Unavailable error."""
    try:
        yield
    except Unavailable as error:
        raise Unavailable(f"waiting {what_for}: {error}") from None


@contextlib.asynccontextmanager
async def cluster_server(
    data: Path,
    urls: Sequence[str],
    settings: JetStreamSettings,
    *,
    retention: Retention | None = None,
    timeout_s: float = CLIENT_TIMEOUT_S,
    insecure: bool = False,
    tuning: ClusterTuning | None = None,
) -> AsyncIterator[ClusterServer]:
    """Wait for a quorum and catch up. The server is listening on entry; await its `run`."""
    urls = [checked_url(url) for url in urls]
    with data_folder(data):
        server = ClusterServer(
            data,
            urls,
            settings,
            retention or Retention(),
            timeout_s,
            insecure,
            tuning or ClusterTuning(),
        )
        async with contextlib.aclosing(server):
            await server.start()
            yield server


async def import_store(source: Path, settings: JetStreamSettings) -> Header:
    """Make a new stream that begins with a copy of a store, as a restore would."""

    def as_first_snapshot(state: State) -> None:
        detach(state)
        state.header.position = _IMPORTED

    async def on_any_server(action: Callable[[], Awaitable[T]]) -> T:
        for _ in settings.urls[1:]:
            with contextlib.suppress(Unavailable):  # a failure moves on to the next server
                return await action()
        return await action()

    stream = ReplicatedLog(settings)
    snapshots = SnapshotStore(stream.connection)
    async with contextlib.aclosing(stream.connection):
        exists = await on_any_server(lambda: stream.info(stream.connection))
        # A snapshot at _IMPORTED alone is left by an import that failed, and is replaced.
        if exists or set(await snapshots.positions()) - {_IMPORTED}:
            raise InvalidInput(
                f"the stream {settings.stream} or the bucket {settings.bucket} exists, and an "
                "import replaces nothing; give another --jetstream-stream, or delete both"
            )
        with tempfile.TemporaryDirectory(prefix="ftbus-") as folder:
            header = copy_store(source, copy := Path(folder, FILE_NAME), as_first_snapshot)
            await snapshots.upload(copy, _IMPORTED, settings.replicas)
        # A try that only timed out may have made the stream, which would bar a second import.
        await on_any_server(lambda: stream.create(first_seq=_IMPORTED + 1))
    return header
