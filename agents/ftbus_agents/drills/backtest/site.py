"""The bus and the clock that all parts of a replay share."""

import contextlib
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ftbus import Conflict, Draft, Event, catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.fleet.state import Fleet

npu, resets = catalog.npu, catalog.resets

START = 1e9  # the bus's time when the history begins
_TROUBLE_NEWS = {
    kind.name
    for kind in (npu.NPU_FAULT, npu.NPU_RECOVERED, resets.RESET_REQUESTED, resets.RESET_CLOSED)
}

Listener = Callable[[Event], None]


class Site:
    """Events take no time to arrive. A listener does not publish: it leaves that for `after`."""

    def __init__(self) -> None:
        self.now = START
        self.fleet = Fleet()
        self.troubled: set[str] = set()  # nodes with an open fault, or a request for a reset
        self.on_any: list[Listener] = []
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
                if event.node and event.name in _TROUBLE_NEWS:
                    self._note_trouble(event.node)
                for listener in (*self.on_any, *self._listeners[event.name]):
                    listener(event)
        self._bus.events.clear()

    def _note_trouble(self, node: str) -> None:
        state = self.fleet.nodes[node]
        troubled = any((state.all(npu.NPU_FAULT), state.all(resets.RESET_REQUESTED)))
        (self.troubled.add if troubled else self.troubled.discard)(node)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (moment, next(self._order), action))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self.at(self.now + seconds, action)

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def run_timers(self) -> None:
        while self.next_timer <= self.now:
            heapq.heappop(self._timers)[2]()
