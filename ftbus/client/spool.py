"""An agent's outgoing events: kept on disk until the broker has them, through restarts too.

An event first waits in a *lane*: the agent's own, or that of the local user who handed it over. It
then moves to the outbox, gets its number, is written to disk, and is sent. The broker's receipt
erases it. The same file holds the agent's *notes*, which are named JSON values. A note and an event
from one turn of the event loop are written in one transaction.

The queues are in memory and the file is their copy, so a node whose disk is full still reports
faults. Each run numbers its events as a new producer, after resending those that the last run had
numbered. So a copy that fell behind can double an event, but never hide one.
"""

import asyncio
import itertools
import json
import logging
import secrets
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from ftbus.client.backlog import BACKLOG_EVENTS, Backlog
from ftbus.client.connection import Connection
from ftbus.client.outbox import Outbox, PendingEvent
from ftbus.database import (
    Damaged,
    Format,
    check_pages,
    checksum,
    intact,
    open_database,
    transaction,
)
from ftbus.errors import BusError, Rejected, rejection
from ftbus.events.event import Draft, Event, Role, Severity
from ftbus.events.models import deferred
from ftbus.events.raw import RawEvent, to_event
from ftbus.watermark import Progress, Watermark
from ftbus.wire import events as wire
from ftbus.wire.messages import Receipts
from ftbus.wire.payloads import check_size

log = logging.getLogger(__name__)

FORMAT = Format(
    "spool",
    application_id=0x46544253,
    version=1,
    schema="""
        CREATE TABLE events (
            id INTEGER PRIMARY KEY, producer TEXT, number INTEGER, user TEXT,
            handed_over INTEGER NOT NULL, severity TEXT NOT NULL, crc INTEGER NOT NULL,
            body BLOB NOT NULL);
        CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID
    """,
    remedy="move it away to start afresh: the agent reads its chips again",
)

# The first release knows neither this table nor this note, and can still use a spool that has them.
# It deletes a note before it rewrites it, so the trigger keeps it from leaving a stale checksum.
_ADD_CHECKSUMS = (
    "CREATE TABLE IF NOT EXISTS note_checksums (name TEXT PRIMARY KEY, crc INTEGER) WITHOUT ROWID",
    """CREATE TRIGGER IF NOT EXISTS note_deleted AFTER DELETE ON notes
       BEGIN DELETE FROM note_checksums WHERE name = old.name; END""",
)
_PROGRESS_NOTE = "commits"  # this file's random id, and how many commits it has had

# Few enough that a new fault is never far behind the events already in flight.
_IN_FLIGHT = 256
_RETRY_FULL_S = 1.0
_LOSS_NOTE = "dropped"
_Losses = list[tuple[str | None, dict[str, int]]]  # each lane's dropped events, by severity

Write = tuple[str, Sequence[object]]


@dataclass(eq=False)
class Spool:
    """Owns the spool's file, the events that no broker has stored yet, and the notes."""

    path: Path
    connection: Connection
    node: str
    on_settled: Callable[[], None]  # the broker has answered for some events
    on_refused: Callable[[Event, Rejected], None]
    capacity: int = BACKLOG_EVENTS  # of each lane

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ids = wire.event_ids()
        self._watermark = mark = Watermark(self.path)
        self._database = open_database(
            self.path, FORMAT, lambda database: _verify(database, mark), was_used=bool(mark.last)
        )
        # The agent's own queue is under None. Each user has another, and can overflow only that.
        self._backlogs: dict[str | None, Backlog[PendingEvent]] = defaultdict(
            lambda: Backlog(self.capacity)
        )
        self._writes: list[Write] = [(statement, ()) for statement in _ADD_CHECKSUMS]
        self._after_sync: list[Callable[[], None]] = []
        self._pump_due: asyncio.Handle | None = None
        self._disk_failing = False
        self._notes: dict[str, str] = dict(self._database.execute("SELECT name, value FROM notes"))
        self._changed_notes = set(self._notes)  # written again, so that each has a checksum
        self._progress = Progress(*self.recall(_PROGRESS_NOTE) or (secrets.token_hex(8), 0))
        self._outbox = self._recover()
        self._resending = bool(self._outbox)  # the outbox is still the last run's
        [(last_row,)] = self._database.execute("SELECT coalesce(max(id), 0) FROM events")
        self._rows = itertools.count(last_row + 1)
        self.connection.listeners[self] = None
        self.connection.by_type[Receipts] = self._on_receipts

    def _recover(self) -> Outbox[PendingEvent]:
        """Fill the lanes from the file, and return the events that the last run had numbered."""
        rows = self._database.execute(
            "SELECT id, producer, number, user, handed_over, severity, body FROM events ORDER BY id"
        )
        producer, numbered = None, []
        for row_id, sender, number, user, handed_over, severity, body in rows:
            pending = PendingEvent(body, Severity(severity), user=user, tag=row_id)
            producer = producer or sender
            if sender and sender == producer:
                pending.number = number
                numbered.append(pending)
            else:
                self._enqueue(user if handed_over else None, pending)
        for lane, dropped in msgspec.convert(self.recall(_LOSS_NOTE) or [], _Losses):
            self._backlogs[lane].dropped += Counter(dropped)
        numbered.sort(key=lambda pending: pending.number)
        return Outbox(producer, numbered)

    def __len__(self) -> int:
        return len(self._outbox) + sum(map(len, self._backlogs.values()))

    def waiting_for(self, user: str | None) -> int:
        """Count the events in a user's lane, or with None in the agent's own."""
        return len(self._backlogs.get(user, ()))

    @property
    def own_events_stored(self) -> bool:
        """Whether the broker has answered for all of the agent's own events."""
        return not self.waiting_for(None) and not self._outbox

    def publish(self, draft: Draft, *, user: str | None = None) -> Event:
        return self.publish_batch([draft], user=user)[0]

    def publish_batch(self, drafts: Iterable[Draft], *, user: str | None = None) -> list[Event]:
        """Queue events of the agent's, or of a local `user`'s. If one is bad, none is queued.

        This is the agent's `send_batch`: they share one transaction here, and travel in batches.
        Returns them as they will be stored, but with no seq. `draft.expect` is not used.
        """
        role, events = (Role.AGENT if user is None else Role.LOCAL).value, []
        for event, pending in [self._wrap(draft, user) for draft in drafts]:
            self._store(None, pending)
            event.role, event.node, event.user = role, self.node, user
            event.owner = user or event.owner
            events.append(deferred(Event, event))
        return events

    def _wrap(self, draft: Draft, user: str | None) -> tuple[RawEvent, PendingEvent]:
        event, body = wire.from_caller(draft, next(self._ids), self.connection.name, time.time())
        return event, PendingEvent(body, event.severity, user=user)

    def hand_over(self, event: Event, user: str) -> None:
        """Take charge of a local program's checked event, unless it has grown too large since."""
        check_size(len(body := wire.encode(event)))
        self._store(user, PendingEvent(body, event.severity, user=user))

    def after_sync(self, callback: Callable[[], None]) -> None:
        """Call back once all that has been queued or noted so far is on disk."""
        self._after_sync.append(callback)
        self._pump_soon()

    def remember(self, name: str, value: object) -> None:
        """Keep a JSON value beside the events, and in the same transaction. None forgets it."""
        text = None if value is None else json.dumps(value)
        if text != self._notes.pop(name, None):
            self._changed_notes.add(name)
            self._pump_soon()
        if text is not None:
            self._notes[name] = text

    def recall(self, name: str) -> Any:
        return json.loads(self._notes.get(name, "null"))

    def recall_all(self, prefix: str) -> list[Any]:
        return [json.loads(text) for name, text in self._notes.items() if name.startswith(prefix)]

    def _store(self, lane: str | None, pending: PendingEvent) -> None:
        self._insert_row(pending, handed_over=lane is not None)
        self._enqueue(lane, pending)
        self._pump_soon()

    def _insert_row(self, pending: PendingEvent, *, handed_over: bool) -> None:
        pending.tag = next(self._rows)
        severity, crc = pending.severity.value, checksum(pending.body)
        row = [pending.tag, pending.user, handed_over, severity, crc, pending.body]
        self._writes.append(("INSERT INTO events VALUES (?, NULL, NULL, ?, ?, ?, ?, ?)", row))

    def _enqueue(self, lane: str | None, pending: PendingEvent) -> None:
        for dropped in self._backlogs[lane].add(pending):
            self._delete_row(dropped)

    def _delete_row(self, pending: PendingEvent) -> None:
        self._writes.append(("DELETE FROM events WHERE id = ?", [pending.tag]))

    def _pump_soon(self) -> None:
        if self._pump_due is None:
            self._pump_due = self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Number the next events, write everything to disk, and only then send them."""
        if self._resending and not self._outbox:
            self._resending, self._outbox = False, Outbox()
        if self.connection.up and not self._resending:
            self._fill_outbox()
            for pending in self._outbox.number_waiting():
                numbering = [self._outbox.producer, pending.number, pending.tag]
                self._writes.append(
                    ("UPDATE events SET producer = ?, number = ? WHERE id = ?", numbering)
                )
        self.sync()
        self._pump_due = None
        if self.connection.up:
            self.connection.link.flush(self._outbox.batches())
        callbacks, self._after_sync = self._after_sync, []
        for callback in callbacks:
            callback()

    def _fill_outbox(self) -> None:
        """Take the agent's own events first, and then the users' in equal shares."""
        users = [lane for lane, backlog in self._backlogs.items() if lane is not None and backlog]
        self._take_from(None, 2 * _IN_FLIGHT - len(self._outbox))
        room = _IN_FLIGHT - len(self._outbox)
        for lane in users if room > 0 else ():
            self._take_from(lane, max(1, room // len(users)))

    def _take_from(self, lane: str | None, most: int) -> None:
        backlog = self._backlogs[lane]
        if most > 0 and (report := backlog.take_loss_report()):
            _, pending = self._wrap(report, lane)
            self._insert_row(pending, handed_over=lane is not None)
            self._outbox.add(pending)
        for _ in range(min(most, len(backlog))):
            self._outbox.add(backlog.take())

    def sync(self) -> bool:
        """Write to disk now. Return False if that failed, so that a restart would lose things."""
        losses = [[lane, each.dropped] for lane, each in self._backlogs.items() if each.dropped]
        if losses or _LOSS_NOTE in self._notes:
            self.remember(_LOSS_NOTE, losses or None)
        if not self._writes and not self._changed_notes:
            return True
        progress = self._progress._replace(number=self._progress.number + 1)
        self._notes[_PROGRESS_NOTE] = json.dumps(progress)
        self._changed_notes.add(_PROGRESS_NOTE)
        try:
            with transaction(self._database):
                for statement, run in itertools.groupby(self._writes, itemgetter(0)):
                    if statement in _ADD_CHECKSUMS:
                        self._database.execute(statement)
                    else:
                        self._database.executemany(statement, map(itemgetter(1), run))
                for name in self._changed_notes:
                    self._database.execute("DELETE FROM notes WHERE name = ?", [name])
                    if text := self._notes.get(name):
                        self._database.execute("INSERT INTO notes VALUES (?, ?)", [name, text])
                        row = name, checksum(text.encode(), name.encode())
                        self._database.execute("INSERT INTO note_checksums VALUES (?, ?)", row)
        except BusError as error:
            if not self._disk_failing:
                log.error("the spool is in memory only: %s", error)
            self._disk_failing = True
            # Kept for when there is room again, but not without bound.
            del self._writes[10 * self.capacity :]
            return False
        self._writes, self._changed_notes, self._disk_failing = [], set(), False
        self._progress = progress
        self._watermark.advance(progress)
        return True

    def _on_receipts(self, message: Receipts) -> None:
        if message.producer != self._outbox.producer:
            return
        if message.code:  # the broker took none of the batch, as when its disk is full
            self._loop.call_later(_RETRY_FULL_S, self._resend_if_stuck, self._oldest())
            return
        for receipt, answered in self._outbox.settle(message):
            for pending in answered:
                self._delete_row(pending)
                if receipt.code:
                    self._report_refusal(pending, rejection(receipt.code, receipt.reason))
        self._pump_soon()
        self.on_settled()

    def _report_refusal(self, pending: PendingEvent, refusal: Rejected) -> None:
        event = wire.read(pending.body)
        event.user = pending.user
        log.warning("the broker refused %s: %s", event.name, refusal)
        self.on_refused(to_event(event), refusal)

    def _oldest(self) -> tuple[PendingEvent, int] | None:
        """Return the oldest event in flight and how often it was sent, as a mark of progress."""
        return next(((pending, pending.sends) for pending in self._outbox.in_flight), None)

    def _resend_if_stuck(self, oldest: tuple[PendingEvent, int] | None) -> None:
        if self in self.connection.listeners and oldest == self._oldest():
            self.session_started()

    def session_started(self) -> None:
        self._outbox.rewind()
        self._pump_soon()

    def session_ended(self) -> None:
        """Do nothing: events wait until the bus is back."""

    def close(self) -> None:
        del self.connection.listeners[self], self.connection.by_type[Receipts]
        self.sync()
        if self._pump_due:
            self._pump_due.cancel()
        self._database.close()
        self._watermark.close()


def _verify(database: sqlite3.Connection, watermark: Watermark) -> None:
    check_pages(database)
    for severity, crc, body in database.execute("SELECT severity, crc, body FROM events"):
        intact(crc, body, "an event")
        if severity not in set(Severity):
            raise Damaged("an event has no severity")
    notes = dict(database.execute("SELECT name, value FROM notes"))
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'note_checksums'").fetchone():
        for name, crc in database.execute("SELECT name, crc FROM note_checksums"):
            intact(crc, str(notes.get(name)).encode(), f"the note {name!r}", str(name).encode())
    for name, text in notes.items():  # those that the first release wrote have no checksum
        try:
            json.loads(text)
        except (TypeError, ValueError):
            raise Damaged(f"the note {name!r} is not JSON") from None
    saved = notes.get(_PROGRESS_NOTE)
    if saved and watermark.is_ahead_of(Progress(*json.loads(saved))):
        raise Damaged("it has lost its last changes")
