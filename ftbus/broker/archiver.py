"""Brings the archive of incidents up to date, one step at a time.

A step is worked out by a child process of low priority, which only reads the store, and the
broker then saves it. Summarizing a storm takes seconds, and no fault may wait for that. A child
that fails costs the bus nothing but its reports.
"""

import asyncio
import contextlib
import logging
import os
import resource
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from ftbus import linux
from ftbus.broker import blocks
from ftbus.broker.archive import ArchiveStep, IncidentArchive, LogStretch, read_stretch, row_of
from ftbus.broker.replica import Replica
from ftbus.broker.state import Header
from ftbus.broker.store import load_state
from ftbus.errors import BusError
from ftbus.incidents.follower import IncidentFollower
from ftbus.incidents.summary import KEPT_S
from ftbus.wire.messages import CoverageReply, CoverageRequest

log = logging.getLogger(__name__)

_PERIOD_S, _RETRY_S, _LONGEST_PAUSE_S = 600.0, 60.0, 30.0
_BETWEEN_PARTS_S = 0.01
_URGENT_BACKLOG_BYTES = 4 * 2**20
# These bound the memory of a step, and how long it keeps the write-ahead log from being reused.
_STEP_EVENTS, _STEP_BYTES = 200_000, 128 * 2**20
_SHARE_OF_STORE = 4  # the summaries may take a quarter of --retain-size
_TIMEOUT_S = 1800.0
# Kubernetes kills a whole container that runs out of memory, so the child must fail before that.
_MOST_MEMORY_BYTES = 2 * 2**30
_TRIMMED = "retention removed the events before they were summarized"


class Archiver:
    """Runs steps when they are due: now and then, for a backlog, and when a client asks."""

    def __init__(self, replica: Replica, now: Callable[[], float]) -> None:
        self._replica, self._now = replica, now
        self._asked = asyncio.Event()
        self._failure: str | None = None  # of the last step

    def coverage(self, request: CoverageRequest) -> CoverageReply:
        """Say how far the archive reaches, and have it catch up if the asker wants more."""
        now, coverage = self._now(), self._replica.store.archive.position.coverage
        if self._is_current():
            coverage = msgspec.structs.replace(coverage, through=max(now, coverage.through))
        elif request.through is None or coverage.through < request.through:
            self._asked.set()
        return CoverageReply(now, msgspec.msgpack.encode(coverage), self._failure)

    def _is_current(self) -> bool:
        header, position = self._replica.state.header, self._replica.store.archive.position
        knows_of_restore = position.coverage.through >= (header.restored_at or 0)
        return position.seq >= header.head and knows_of_restore

    async def run(self) -> None:
        """Run until cancelled."""
        due = time.monotonic() + _PERIOD_S
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1.0):
                    await self._asked.wait()
            archive, began = self._replica.store.archive, time.monotonic()
            is_trimmed = archive.position.seq < self._replica.state.header.trimmed
            is_urgent = is_trimmed and archive.backlog_bytes() > _URGENT_BACKLOG_BYTES
            if not (self._asked.is_set() or is_urgent or began >= due):
                continue
            now, due = self._now(), began + _PERIOD_S
            try:
                while not self._is_current() and archive.position.coverage.through < now:
                    step = await _run_child(self._replica.store.path, now)
                    for _ in archive.save_in_parts(step):
                        await asyncio.sleep(_BETWEEN_PARTS_S)
                self._failure = None
            except Exception as error:  # whatever it is, the bus goes on and the asker is told
                self._failure = str(error) or "it took too long"
                log.error("cannot summarize incidents: %s", self._failure)
                await asyncio.sleep(_RETRY_S)
            self._asked.clear()
            # Pause for as long as it took, so that those who keep asking cannot take a whole core.
            await asyncio.sleep(min(time.monotonic() - began, _LONGEST_PAUSE_S))


async def _run_child(store: Path, now: float) -> ArchiveStep:
    command, pipe = [sys.executable, "-P", "-m", __name__, str(store), repr(now)], subprocess.PIPE
    # Not asyncio's own process, which a broker that is stopping would have to wait for.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, errors = await asyncio.to_thread(child.communicate)
    finally:
        child.kill()
    if child.returncode:
        said = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise BusError(said[:500] or f"its process ended with status {child.returncode}")
    try:
        return msgspec.msgpack.decode(output, type=ArchiveStep)
    except msgspec.DecodeError as error:  # as when ftbus was upgraded under a running broker
        raise BusError(f"its answer is unreadable ({error}); restart the broker") from None


def work_out_step(
    store: Path, now: float, after_reading: Callable[[], object] = int
) -> ArchiveStep:
    """Summarize the next part of a store's log, which has every event from before `now`."""
    address = f"{store.absolute().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True, isolation_level=None)) as database:
        database.execute("BEGIN")  # so that no trim comes between two reads
        header, archive = load_state(database, "header").header, IncidentArchive(database)
        position, checkpoint = archive.position, archive.checkpoint()
        stretches = list(_unread(database, archive, header))
        first = stretches[0].first if stretches else header.head + 1
        is_broken = first > position.seq + 1 or checkpoint is None
        conditions = load_state(database, "conditions").conditions.values() if is_broken else ()
        sizes = list(archive.sizes())
    after_reading()

    follower, after = IncidentFollower(position.coverage, checkpoint or b""), position.seq
    if is_broken:
        is_damage = checkpoint is None or first > header.trimmed + 1
        reason = "the store was damaged" if is_damage else _TRIMMED
        resumed = stretches[0].began if stretches else header.clock
        follower.skip(first - 1, resumed, reason, [each.stored.event for each in conditions])
    position.seq = first - 1
    for stretch in stretches:
        if stretch.first > header.began_after:
            _note_restore(follower, header)
        follower.advance(stretch.began)
        follower.add(stretch.events)
        follower.advance(stretch.ended)
        position.seq = stretch.last
    if position.seq == header.head:
        _note_restore(follower, header)
        follower.advance(now)
    rows = [row_of(each) for each in follower.summarize()]

    position.coverage.forget_before(now - KEPT_S, "summaries are kept for 400 days")
    room = header.retention_bytes // _SHARE_OF_STORE - sum(len(each.summary) for each in rows)
    for ended, size in sizes:
        if (room := room - size) < 0:
            reason = "older summaries gave way to --retain-size"
            position.coverage.forget_before(ended + 0.001, reason)
            break
    return ArchiveStep(after, position, follower.checkpoint(), rows)


def _note_restore(follower: IncidentFollower, header: Header) -> None:
    if header.restored_at and follower.coverage.through < header.restored_at:
        follower.note_gap(header.restored_at, "the store was restored from a backup")


def _unread(
    database: sqlite3.Connection, archive: IncidentArchive, header: Header
) -> Iterator[LogStretch]:
    """Yield the log after the archive's position, until a step is full or events are missing.

    Events that are missing at the very start are passed over.
    """
    start = seq = archive.position.seq + 1
    events = size = 0
    for stretch in archive.backlog():
        if seq != start and stretch.first != seq:
            return
        # A trim may have come while the last step was being worked out.
        stretch.events = [each for each in stretch.events if each.seq >= seq]
        stretch.first, seq = max(stretch.first, seq), stretch.last + 1
        yield stretch
    if seq <= header.trimmed and seq != start:
        return
    has_begun, seq = seq != start, max(seq, header.trimmed + 1)
    while seq <= header.head and events < _STEP_EVENTS and size < _STEP_BYTES:
        try:
            stretch, block_size = read_stretch(database, seq, header.head)
        except blocks.EventsUnreadable as damage:
            if has_begun:
                return
            seq = damage.last + 1
            continue
        yield stretch
        has_begun, seq = True, stretch.last + 1
        events, size = events + len(stretch.events), size + block_size + 256


def _give_way_to_the_broker() -> None:
    """Make this child the one to fail if memory runs out, and let it end with its broker."""
    linux.die_with_parent()
    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if not 0 <= limit < _MOST_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))
    with contextlib.suppress(OSError):  # a sandbox may not have the file
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    _give_way_to_the_broker()
    # Not before it has read: a reader that is kept waiting makes the write-ahead log grow.
    _step = work_out_step(Path(sys.argv[1]), float(sys.argv[2]), lambda: os.nice(5))
    sys.stdout.buffer.write(msgspec.msgpack.encode(_step))
