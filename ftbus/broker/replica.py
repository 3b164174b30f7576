"""The machine, its store, and the records that wait for their place in the log."""

import itertools
import logging
from collections.abc import Callable, Sequence

from ftbus.broker.machine import Answer, Appended, StateMachine
from ftbus.broker.records import LogEntry, Record
from ftbus.broker.state import State
from ftbus.broker.store import Store
from ftbus.errors import Rejected, StoreFull

log = logging.getLogger(__name__)

Outcome = Answer | Rejected
Continuation = Callable[[Outcome], None]

# Reloading the state after a failed commit is costly, so a full disk is tried only so often.
_FULL_PAUSE_S = 0.5


class Replica:
    def __init__(self, store: Store, broker: str) -> None:
        self.store = store
        self.broker = broker
        self.state: State = store.load()
        self.full: StoreFull | None = None
        self._full_until = 0.0
        self._proposed: list[tuple[Record, int | None]] = []
        self._postponed: list[Record] = []
        self._continuations: dict[int, Continuation] = {}
        self._tickets = itertools.count()

    def propose(self, record: Record, then: Continuation | None = None) -> None:
        """`then` gets the outcome. Without it, a record that a full disk refuses is tried again."""
        ticket = None
        if then is not None:
            ticket = next(self._tickets)
            self._continuations[ticket] = then
        self._proposed.append((record, ticket))

    def copy_ticket(self, ticket: int) -> int:
        """For a record that enters the log in two parts, each of which is answered."""
        self._continuations[copy := next(self._tickets)] = self._continuations[ticket]
        return copy

    def retry_postponed(self) -> None:
        self._proposed[:0] = [(record, None) for record in self._postponed]
        self._postponed = []

    @property
    def has_proposals(self) -> bool:
        return bool(self._proposed)

    def take_proposals(self, now: float) -> list[LogEntry]:
        """The entries for the log to put in order, and hand back to `commit`."""
        entries = [LogEntry(record, now, self.broker, ticket) for record, ticket in self._proposed]
        self._proposed = []
        return entries

    def commit(self, entries: Sequence[LogEntry]) -> tuple[list[Appended], list[Outcome]]:
        """Apply and sync the entries. If the disk is full, none of them has happened."""
        now = entries[-1].at
        if self.full and self._full_until - _FULL_PAUSE_S <= now < self._full_until:
            return [], [self.full] * len(entries)
        machine = StateMachine(self.state)
        outcomes: list[Outcome] = []
        for entry in entries:
            try:
                outcomes.append(machine.apply(entry))
            except Rejected as error:
                outcomes.append(error)
        try:
            self.store.commit(self.state, [stored for stored, _ in machine.appended])
        except StoreFull as error:
            if not self.full:
                log.error("refusing writes: %s", error)
            self.full = StoreFull(f"the broker stored nothing: {error}")
            self._full_until = now + _FULL_PAUSE_S
            self.state = self.store.load()
            return [], [self.full] * len(entries)
        if self.full:
            log.info("the disk has room again")
            self.full = None
        return machine.appended, outcomes

    def answer(self, entries: Sequence[LogEntry], outcomes: Sequence[Outcome]) -> None:
        for entry, outcome in zip(entries, outcomes, strict=True):
            if entry.broker != self.broker:
                continue
            if entry.ticket is not None:
                if then := self._continuations.pop(entry.ticket, None):
                    then(outcome)
            elif isinstance(outcome, StoreFull):
                self._postponed.append(entry.record)
