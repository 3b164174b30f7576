"""The two steps by which a record takes effect: it is proposed, and later it is committed."""

import itertools
import logging
from collections.abc import Callable, Sequence

from ftbus.broker.machine import Answer, Appended, StateMachine
from ftbus.broker.records import LogEntry, Record
from ftbus.broker.store import Store
from ftbus.errors import Rejected, StoreFull

log = logging.getLogger(__name__)

Outcome = Answer | Rejected
OnOutcome = Callable[[Outcome], None]

# Reloading the state after a failed commit is costly, so a full disk is tried only so often.
_FULL_PAUSE_S = 0.5


class Replica:
    """One broker's copy of the state, the store that saves it, and its uncommitted proposals.

    Between `take_proposals` and `commit`, the log puts the entries in order. For a single broker
    that is no work. In a cluster, `commit` also gets the entries of the other brokers.
    """

    def __init__(self, store: Store, broker: str) -> None:
        self.store = store
        self.broker = broker  # this broker's name in the log
        self.state = store.load()
        self.full: StoreFull | None = None  # set while the disk refuses commits
        self._full_until = 0.0
        self._proposed: list[tuple[Record, int | None]] = []  # with their tickets
        self._postponed: list[Record] = []  # refused by a full disk
        self._callbacks: dict[int, OnOutcome] = {}  # by ticket
        self._tickets = itertools.count()

    def propose(self, record: Record, then: OnOutcome | None = None) -> None:
        """Queue a record for the log, and later call `then` with its outcome.

        Without `then` nobody would hear that a full disk refused it, so it is tried again.
        """
        self._proposed.append((record, then and self._new_ticket(then)))

    def copy_ticket(self, ticket: int) -> int:
        """Issue a second ticket, for a record that is split in two and so is answered twice."""
        return self._new_ticket(self._callbacks[ticket])

    def _new_ticket(self, then: OnOutcome) -> int:
        self._callbacks[ticket := next(self._tickets)] = then
        return ticket

    def retry_postponed(self) -> None:
        self._proposed[:0] = [(record, None) for record in self._postponed]
        self._postponed = []

    @property
    def has_proposals(self) -> bool:
        return bool(self._proposed)

    def take_proposals(self, now: float) -> list[LogEntry]:
        """Return the entries that the log is to put in order, and then hand to `commit`."""
        proposed, self._proposed = self._proposed, []
        return [LogEntry(record, now, self.broker, ticket) for record, ticket in proposed]

    def commit(self, entries: Sequence[LogEntry]) -> tuple[list[Appended], list[Outcome]]:
        """Apply and sync the entries, and return the new events and each entry's outcome.

        If the disk is full, none of the entries has happened, and each outcome is StoreFull.
        """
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
        """Pass on the outcomes of the entries that this broker proposed."""
        for entry, outcome in zip(entries, outcomes, strict=True):
            if entry.broker != self.broker:
                continue
            if entry.ticket is not None:
                if then := self._callbacks.pop(entry.ticket, None):
                    then(outcome)
            elif isinstance(outcome, StoreFull):
                self._postponed.append(entry.record)
