"""An agent's outgoing events: kept on disk until the broker has them, through restarts too.

Memory is the queue and the file its mirror, so a node whose disk is full still reports faults.
Each run numbers its events as a new producer, after resending those that the last run had
numbered. So a mirror that fell behind can double an event, but never hide one.
"""

import asyncio
import itertools
import json
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ftbus.client.backlog import BACKLOG_EVENTS, Backlog
from ftbus.client.connection import Connection
from ftbus.client.outbox import Outbox, Parcel
from ftbus.database import Format, check_pages, checksum, intact, open_database, transaction
from ftbus.errors import BusError, Rejected, rejection
from ftbus.events.event import Draft, Event, Role, Severity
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

# Few enough that a new fault is never far behind the events already in flight.
_IN_FLIGHT = 256
_RETRY_FULL_S = 1.0
_LOSS_NOTE = "dropped"

Write = tuple[str, Sequence[object]]


class Spool:
    def __init__(
        self, path: Path, connection: Connection, node: str, capacity: int = BACKLOG_EVENTS
    ) -> None:
        self.on_refused: list[Callable[[Event, Rejected], None]] = []
        self.on_settled: list[Callable[[], None]] = []
        self._connection = connection
        self._node = node
        self._capacity = capacity
        self._loop = asyncio.get_running_loop()
        self._ids = wire.event_ids()
        self._database = open_database(path, FORMAT, _verify)
        # The agent's own queue is under None. Each user has another, and can overflow only that.
        self._backlogs: dict[str | None, Backlog] = {}
        self._writes: list[Write] = []
        self._after_sync: list[Callable[[], None]] = []
        self._pump_due: asyncio.Handle | None = None
        self._disk_failing = False
        self._notes: dict[str, str] = dict(self._database.execute("SELECT name, value FROM notes"))
        self._changed_notes: set[str] = set()
        self._outbox, last_row = self._recover()
        self._inherited = bool(self._outbox)
        self._rows = itertools.count(last_row + 1)
        connection.parties[self] = None
        connection.by_type[Receipts] = self._on_receipts

    def _recover(self) -> tuple[Outbox, int]:
        rows = self._database.execute(
            "SELECT id, producer, number, user, handed_over, severity, body FROM events ORDER BY id"
        ).fetchall()
        producer = next((row[1] for row in rows if row[1]), None)
        numbered = []
        for row_id, sender, number, user, handed_over, severity, body in rows:
            parcel = Parcel(body, Severity(severity), user=user, tag=row_id)
            if sender and sender == producer:
                parcel.number = number
                numbered.append(parcel)
            else:
                self._enqueue(user if handed_over else None, parcel)
        for lane, dropped in self.recall(_LOSS_NOTE) or ():
            self._backlog(lane).dropped += Counter(dropped)
        numbered.sort(key=lambda parcel: parcel.number)
        return Outbox(producer, numbered), rows[-1][0] if rows else 0

    def __len__(self) -> int:
        return len(self._outbox) + sum(map(len, self._backlogs.values()))

    def waiting_for(self, user: str | None) -> int:
        """How many of a user's events, or with None the agent's own, are not yet in flight."""
        return len(self._backlogs.get(user, ()))

    @property
    def own_events_stored(self) -> bool:
        return not self.waiting_for(None) and not self._outbox

    def publish(self, draft: Draft, *, user: str | None = None) -> Event:
        """Queue an event of the agent's, or one that it says for a local `user`.

        Returns the event as it will be stored, but with no seq. `draft.expect` is not used.
        """
        event, parcel = self._wrap(draft, user)
        self._store(None, parcel)
        role = Role.AGENT if user is None else Role.LOCAL
        owner = user or event.owner
        wire.stamp(event, {"node": self._node, "role": role.value, "user": user, "owner": owner})
        return event

    def _wrap(self, draft: Draft, user: str | None) -> tuple[Event, Parcel]:
        event, body = wire.from_draft(draft, next(self._ids), self._connection.name, time.time())
        return event, Parcel(body, event.severity, user=user)

    def hand_over(self, event: Event, user: str) -> None:
        """Take charge of a local program's checked event, unless it has grown too large since."""
        check_size(len(body := wire.encode(event)))
        self._store(user, Parcel(body, event.severity, user=user))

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

    def _store(self, lane: str | None, parcel: Parcel) -> None:
        self._mirror(parcel, handed_over=lane is not None)
        self._enqueue(lane, parcel)
        self._pump_soon()

    def _mirror(self, parcel: Parcel, *, handed_over: bool) -> None:
        parcel.tag = next(self._rows)
        row = [parcel.tag, parcel.user, handed_over, parcel.severity.value, checksum(parcel.body)]
        self._writes.append(
            ("INSERT INTO events VALUES (?, NULL, NULL, ?, ?, ?, ?, ?)", [*row, parcel.body])
        )

    def _backlog(self, lane: str | None) -> Backlog:
        if lane not in self._backlogs:
            self._backlogs[lane] = Backlog(self._capacity)
        return self._backlogs[lane]

    def _enqueue(self, lane: str | None, parcel: Parcel) -> None:
        for dropped in self._backlog(lane).add(parcel):
            self._erase(dropped)

    def _erase(self, parcel: Parcel) -> None:
        self._writes.append(("DELETE FROM events WHERE id = ?", [parcel.tag]))

    def _pump_soon(self) -> None:
        if self._pump_due is None:
            self._pump_due = self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        if self._inherited and not self._outbox:
            self._inherited, self._outbox = False, Outbox()
        if self._connection.up and not self._inherited:
            self._fill_outbox()
            for parcel in self._outbox.number_waiting():
                numbering = [self._outbox.producer, parcel.number, parcel.tag]
                self._writes.append(
                    ("UPDATE events SET producer = ?, number = ? WHERE id = ?", numbering)
                )
        self.sync()
        self._pump_due = None
        if self._connection.up:
            for message in self._outbox.batches():
                self._connection.send(message)
            self._connection.link.flush()
        callbacks, self._after_sync = self._after_sync, []
        for callback in callbacks:
            callback()

    def _fill_outbox(self) -> None:
        """The agent's own events first, and then the users' in equal shares."""
        users = [lane for lane, backlog in self._backlogs.items() if lane is not None and backlog]
        self._take_from(None, 2 * _IN_FLIGHT - len(self._outbox))
        room = _IN_FLIGHT - len(self._outbox)
        for lane in users if room > 0 else ():
            self._take_from(lane, max(1, room // len(users)))

    def _take_from(self, lane: str | None, most: int) -> None:
        backlog = self._backlog(lane)
        if most > 0 and (report := backlog.take_loss_report()):
            _, parcel = self._wrap(report, lane)
            self._mirror(parcel, handed_over=lane is not None)
            self._outbox.add(parcel)
        for _ in range(min(most, len(backlog))):
            self._outbox.add(backlog.take())

    def sync(self) -> bool:
        """Write now. False if the disk failed, and what is in memory will not survive a restart."""
        losses = [[lane, each.dropped] for lane, each in self._backlogs.items() if each.dropped]
        if losses or _LOSS_NOTE in self._notes:
            self.remember(_LOSS_NOTE, losses or None)
        if not self._writes and not self._changed_notes:
            return True
        try:
            with transaction(self._database):
                for statement, values in self._writes:
                    self._database.execute(statement, values)
                for name in self._changed_notes:
                    self._database.execute("DELETE FROM notes WHERE name = ?", [name])
                    if text := self._notes.get(name):
                        self._database.execute("INSERT INTO notes VALUES (?, ?)", [name, text])
        except BusError as error:
            if not self._disk_failing:
                log.error("the spool is in memory only: %s", error)
            self._disk_failing = True
            # Kept for when there is room again, but not without bound.
            del self._writes[10 * self._capacity :]
            return False
        self._writes, self._changed_notes, self._disk_failing = [], set(), False
        return True

    def _on_receipts(self, message: Receipts) -> None:
        if message.producer != self._outbox.producer:
            return
        if message.code:
            self._loop.call_later(_RETRY_FULL_S, self._resend_if_stuck, self._oldest())
            return
        for receipt, parcels in self._outbox.settle(message):
            for parcel in parcels:
                self._erase(parcel)
                if receipt.code:
                    self._report(parcel, rejection(receipt.code, receipt.reason))
        self._pump_soon()
        for settled in self.on_settled:
            settled()

    def _report(self, parcel: Parcel, refusal: Rejected) -> None:
        event = wire.decode(parcel.body)
        wire.stamp(event, {"user": parcel.user})
        log.warning("the broker refused %s: %s", event.name, refusal)
        for refused in self.on_refused:
            refused(event, refusal)

    def _oldest(self) -> tuple[Parcel, int] | None:
        return (
            (self._outbox.flying[0], self._outbox.flying[0].sends) if self._outbox.flying else None
        )

    def _resend_if_stuck(self, oldest: tuple[Parcel, int] | None) -> None:
        if self in self._connection.parties and oldest == self._oldest():
            self.bus_back()

    def bus_back(self) -> None:
        self._outbox.rewind()
        self._pump_soon()

    def bus_away(self) -> None:
        """Nothing to do: events wait."""

    def close(self) -> None:
        del self._connection.parties[self], self._connection.by_type[Receipts]
        self.sync()
        if self._pump_due:
            self._pump_due.cancel()
        self._database.close()


def _verify(database: sqlite3.Connection) -> None:
    check_pages(database)
    for crc, body in database.execute("SELECT crc, body FROM events"):
        intact(crc, body, "an event")
