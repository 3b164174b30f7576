"""Keeps the conditions that this agent holds open, and keeps the bus in agreement with them.

The two can drift apart: the spool drops an event, the broker's store is restored or wiped, the
spool is wiped, or someone closes a condition by hand while its cause remains. Comparing them
repairs all of these, since a difference is one of two kinds:

- A *lost* condition is held by the agent and missing on the bus. The agent restates it.
- A *stray* is open on the bus and not held by the agent. If it is one that the agent published
  earlier, the part that is responsible for its kind closes it.
"""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ftbus.client.spool import Spool
from ftbus.events.catalog import Kind
from ftbus.events.event import ConditionKey, Draft, Event, Role, draft_of
from ftbus_agents.node.busview import BusView

_NOTE = "condition/"
_SETTLE_S = 0.2
_LONGEST_NAMES = 800


def condition_name(prefix: str, *names: str) -> str:
    """Join names that users chose, in such a way that different names give different conditions."""
    escaped = "/".join(name.replace("%", "%25").replace("/", "%2F") for name in names)
    if len(escaped) > _LONGEST_NAMES:
        escaped = hashlib.sha256(escaped.encode()).hexdigest()
    return f"{prefix}/{escaped}"


@dataclass(eq=False)
class OwnConditions:
    """The conditions that the agent holds open. Each is a spool note, so it outlasts a restart."""

    spool: Spool
    bus: BusView
    # Brings a lost condition up to date and returns True, or returns False to have it repeated.
    restate: Callable[[Event], bool]
    # Returns the event that closes a stray, or None to leave it open.
    close_stray: Callable[[Event], Draft | None]

    def __post_init__(self) -> None:
        saved = map(Event.model_validate, self.spool.recall_all(_NOTE))
        self.held = {self._key(event): event for event in saved}
        self._refused: set[str] = set()  # ids of held events that the broker would not take
        self._timer: asyncio.TimerHandle | None = None

    def of(self, kind: Kind[Any]) -> list[Event]:
        """Return the held conditions of one kind, including those from before a restart."""
        return [event for event in self.held.values() if kind.matches(event)]

    def publish(self, draft: Draft, *, user: str | None = None) -> Event:
        return self.publish_batch([draft], user=user)[0]

    def publish_batch(self, drafts: Iterable[Draft], *, user: str | None = None) -> list[Event]:
        """Open, replace or close conditions; see `Spool.publish_batch`."""
        events = self.spool.publish_batch(drafts, user=user)
        for event in events:
            if event.closes:
                self.forget(event)
            else:
                self.held[key := self._key(event)] = event
                self.spool.remember(_note_name(key), event.model_dump(mode="json"))
        return events

    def forget(self, event: Event) -> None:
        """Stop holding a condition. If it is still open on the bus, it is now a stray."""
        self.held.pop(key := self._key(event), None)
        self.spool.remember(_note_name(key), None)

    def _key(self, event: Event) -> ConditionKey:
        assert event.condition is not None
        return ConditionKey(event.space.lower(), self.bus.node, event.condition)

    def event_refused(self, event: Event) -> None:
        """Never restate an event that the broker has refused, since it would refuse it again."""
        self._refused = (self._refused | {event.id}) & {each.id for each in self.held.values()}

    def reconcile_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SETTLE_S, self._reconcile)

    def _reconcile(self) -> None:
        self._timer = None
        if not (self.bus.watch.current and self.spool.own_events_stored):
            return  # a difference may be only an event that is still on its way
        on_bus = self.bus.watch.open
        for key, held in list(self.held.items()):
            lost = key not in on_bus or on_bus[key].id != held.id
            still_held = self.held.get(key) is held  # restating one can replace others
            if lost and still_held and held.id not in self._refused and not self.restate(held):
                self.publish(draft_of(held), user=held.user if held.role == Role.LOCAL else None)
        for key, event in list(on_bus.items()):
            stray = key.node == self.bus.node and key not in self.held
            if stray and (closing := self.close_stray(event)):
                self.spool.publish(closing)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


def _note_name(key: ConditionKey) -> str:
    return _NOTE + json.dumps([key.space, key.condition])
