"""The broker's own rules with no I/O, for simulations and backtests on a virtual clock."""

import itertools

from ftbus.access import Principal
from ftbus.broker import records
from ftbus.broker.machine import Answer, StateMachine
from ftbus.broker.state import State
from ftbus.errors import rejection
from ftbus.events.event import ConditionKey, Draft, Event, Role, expected_seq
from ftbus.events.raw import to_event
from ftbus.wire.events import from_caller
from ftbus.wire.messages import Receipts


class MemoryBus:
    """A state machine with no store, which keeps its `events` and `open` conditions in view."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.open: dict[ConditionKey, Event] = {}
        self.state = State()
        self._machine = StateMachine(self.state)
        self._numbers = itertools.count(1)
        self.apply(records.Begin("memory", "", ""), 0)

    def publish(self, draft: Draft, now: float, role: Role = Role.CONTROLLER) -> Event:
        """Store an event, or raise Rejected as a broker would. An agent speaks for `draft.node`."""
        number = next(self._numbers)
        node = draft.node if role in (Role.AGENT, Role.LOCAL) else None
        author = Principal(role, role.value, node)
        _, body = from_caller(draft, f"draft-{number}", role.value, now)
        item = records.CheckedEvent(author.admit(body), expected_seq(draft.expect))
        answer = self.apply(records.Publish("memory", author, number, number, [item]), now)
        assert isinstance(answer, Receipts)
        if code := answer.receipts[0].code:
            raise rejection(code, answer.receipts[0].reason)
        return self.events[-1]

    def apply(self, record: records.Record, now: float) -> Answer:
        answer = self._machine.apply(records.LogEntry(record, now, "memory"))
        for stored, _ in self._machine.appended:
            self.events.append(event := to_event(stored.event))
            if key := event.key:
                self.open.pop(key, None)
                if not event.closes:
                    self.open[key] = event
        self._machine.appended.clear()
        return answer
