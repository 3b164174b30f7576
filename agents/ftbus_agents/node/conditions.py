"""The conditions that this agent holds open, and keeping the bus in agreement with them.

Comparing the two mends whatever can go wrong between them: an event that the spool dropped, a
restored or wiped store, a wiped spool, a condition closed by hand while its cause remains.
"""

import asyncio
import hashlib
import json
from collections.abc import Callable
from typing import Any

from ftbus.client.spool import Spool
from ftbus.client.watch import Watch
from ftbus.errors import Rejected
from ftbus.events.catalog import Kind
from ftbus.events.event import ConditionKey, Draft, Event, Role, draft_of

_NOTE = "condition/"
_SETTLE_S = 0.2
_LONGEST_NAMES = 800

# Gives the event that closes a condition which the agent does not hold, or None to leave it.
Closer = Callable[[Event], Draft | None]


def condition_name(prefix: str, *names: str) -> str:
    """Joins users' names so that different ones never give the same condition."""
    escaped = "/".join(name.replace("%", "%25").replace("/", "%2F") for name in names)
    if len(escaped) > _LONGEST_NAMES:
        escaped = hashlib.sha256(escaped.encode()).hexdigest()
    return f"{prefix}/{escaped}"


class OwnConditions:
    def __init__(self, node: str, spool: Spool, on_bus: Watch) -> None:
        self._node = node
        self._spool = spool
        self._on_bus = on_bus
        self._closers: dict[str, Closer] = {}
        self._restaters: dict[str, Callable[[Event], None]] = {}
        self._held: dict[ConditionKey, Event] = {}
        self._refused: set[str] = set()
        self._due: asyncio.TimerHandle | None = None
        for saved in spool.recall_all(_NOTE):
            event = Event.model_validate(saved)
            self._held[self._key(event)] = event
        spool.on_settled.append(self.reconcile_soon)
        spool.on_refused.append(self._on_refused)

    def of(self, kind: Kind[Any]) -> list[Event]:
        """The open conditions of one kind, those from before a restart too."""
        return [event for event in self._held.values() if kind.matches(event)]

    def close_strays(self, kind: Kind[Any], closer: Closer) -> None:
        self._closers[kind.name] = closer

    def restate_with(self, kind: Kind[Any], restate: Callable[[Event], None]) -> None:
        """For a kind whose condition, if the bus has lost it, must not be said just as it was."""
        self._restaters[kind.name] = restate

    def _restate(self, held: Event) -> None:
        self.publish(draft_of(held), user=held.user if held.role == Role.LOCAL else None)

    def publish(self, draft: Draft, *, user: str | None = None) -> Event:
        """Open, replace or close a condition; see `Spool.publish`."""
        event = self._spool.publish(draft, user=user)
        key = self._key(event)
        note = _NOTE + json.dumps([key.space, key.condition])
        if event.closes:
            self._held.pop(key, None)
            self._spool.remember(note, None)
        else:
            self._held[key] = event
            self._spool.remember(note, event.model_dump(mode="json"))
        return event

    def _key(self, event: Event) -> ConditionKey:
        assert event.condition is not None
        return ConditionKey(event.space.lower(), self._node, event.condition)

    def _on_refused(self, event: Event, _: Rejected) -> None:
        held = {each.id for each in self._held.values()}
        self._refused = (self._refused | {event.id}) & held

    def reconcile_soon(self) -> None:
        if self._due is None:
            self._due = asyncio.get_running_loop().call_later(_SETTLE_S, self._reconcile)

    def _reconcile(self) -> None:
        self._due = None
        if not (self._on_bus.current and self._spool.own_events_stored):
            return
        for key, held in list(self._held.items()):
            seen = self._on_bus.open.get(key)
            lacking = seen is None or seen.id != held.id
            if lacking and held.id not in self._refused and self._held.get(key) is held:
                self._restaters.get(held.name, self._restate)(held)
        for key, event in list(self._on_bus.open.items()):
            closer = self._closers.get(event.name) if key.node == self._node else None
            if closer and key not in self._held and (closing := closer(event)):
                self._spool.publish(closing)

    def close(self) -> None:
        if self._due is not None:
            self._due.cancel()
