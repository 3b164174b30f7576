"""The bus and the virtual clock that all parts of a replay share."""

import contextlib
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ftbus import Conflict, Draft, Event, catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.catalog import resets, scheduling
from ftbus.events.event import Role
from ftbus_agents.fleet.state import Fleet

START = 1e9  # the bus's time when the history begins

Listener = Callable[[Event], None]


class Simulation:
    """A discrete-event simulation: the time, the timers, and a bus with its open conditions.

    An event reaches its listeners at once, from within `publish`. So a listener must not publish,
    and sets a timer with `after(0, ...)` to do so.
    """

    def __init__(self) -> None:
        self.now = START
        self.fleet = Fleet()
        self.troubled: set[str] = set()  # nodes with an open fault, or a request for a reset
        self.on_any: list[Listener] = []  # these hear every event
        self._bus = MemoryBus()
        self._listeners: defaultdict[str, list[Listener]] = defaultdict(list)
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def on(self, kind: catalog.Kind[Any], listener: Listener) -> None:
        self._listeners[kind.name].append(listener)

    def publish(self, drafts: Iterable[Draft], role: Role = Role.CONTROLLER) -> None:
        for draft in drafts:
            # As on a live bus, a controller drafts again what still applies.
            with contextlib.suppress(Conflict):
                event = self._bus.publish(draft, self.now, role)
                self.fleet.apply(event)
                if event.node and event.space != scheduling.NODE_HELD.space:
                    self._note_trouble(event.node)
                for listener in (*self.on_any, *self._listeners[event.name]):
                    listener(event)
        self._bus.events.clear()

    def _note_trouble(self, node: str) -> None:
        state = self.fleet.nodes[node]
        troubled = any(each.code for each in state.problems) or state.all(resets.RESET_REQUESTED)
        (self.troubled.add if troubled else self.troubled.discard)(node)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (moment, next(self._order), action))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self.at(self.now + seconds, action)

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def run_timers(self) -> None:
        """Run every timer that is due, including those that they set for now."""
        while self.next_timer <= self.now:
            heapq.heappop(self._timers)[2]()
