"""The bus and the virtual clock that all parts of a replay share."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from ftbus import Conflict, Draft, Event, catalog
from ftbus.events.catalog import npu, repairs, resets, scheduling
from ftbus.events.event import Role, expected_seq
from ftbus.events.models import filled
from ftbus_agents.fleet.state import Fleet, OpenCondition

START = 1e9  # the bus's time when the history begins

_REMEDY_STEPS = {
    resets.RESET_REQUESTED.name, repairs.REPAIR_REQUESTED.name, repairs.REPAIR_DEFERRED.name,
}  # fmt: skip

Listener = Callable[[Event], None]


class Simulation:
    """A discrete-event simulation: the time, the timers, and a bus with its open conditions.

    An event reaches its listeners at once, from within `publish`. So a listener must not publish,
    and sets a timer with `after(0, ...)` to do so.
    """

    def __init__(self) -> None:
        self.now = START
        self.fleet = Fleet()
        self.troubled: set[str] = set()  # nodes with an open fault, or a remedy that is due
        self.on_any: list[Listener] = []  # these hear every event
        self._seqs = itertools.count(1)
        self._listeners: defaultdict[str, list[Listener]] = defaultdict(list)
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def on(self, kind: catalog.Kind[Any], listener: Listener) -> None:
        self._listeners[kind.name].append(listener)

    def publish(self, drafts: Iterable[Draft], role: Role = Role.CONTROLLER) -> None:
        for draft in drafts:
            try:
                event = self._store(draft, role)
            except Conflict:
                continue  # as on a live bus, a controller drafts again what still applies
            self.fleet.apply(event)
            if draft.node and draft.space != scheduling.NODE_HELD.space:
                self._note_trouble(draft.node)
            for listener in (*self.on_any, *self._listeners[draft.name]):
                listener(event)

    def install(
        self,
        inventories: Mapping[str, npu.Inventory],
        prepare: Callable[[npu.Inventory], npu.Inventory],
    ) -> None:
        """Publish each node's inventory. Nodes that share one also share its parsed form."""
        prepared: dict[int, tuple[Draft, npu.Inventory]] = {}
        for name, given in inventories.items():
            if id(given) not in prepared:
                inventory = prepare(given)
                draft = npu.NPU_INVENTORY.draft(inventory, condition="inventory")
                prepared[id(given)] = draft, inventory
            draft, inventory = prepared[id(given)]
            own = Draft(
                draft.space, draft.name, draft.severity, name, condition=draft.condition,
                payload=draft.payload,
            )  # fmt: skip
            event = self._store(own, Role.AGENT)
            key = event.key
            assert key is not None
            self.fleet.put(key, OpenCondition(event, inventory))

    def _store(self, draft: Draft, role: Role) -> Event:
        """Make the event that a broker would, or raise Conflict as it would.

        Encoding and checking each event, as the broker's own code does, took a sixth of a replay's
        time. A test runs both, and compares the figures.
        """
        if draft.expect is not None:
            opened = self.fleet.conditions.get(key) if (key := draft.key) else None
            if expected_seq(draft.expect) != (opened.event.seq if opened else 0):
                raise Conflict(f"the condition {draft.condition!r} has changed")
        seq, time = next(self._seqs), datetime.fromtimestamp(self.now, UTC)
        fields = {
            "seq": seq, "id": f"event-{seq}", "time": time, "stored": time, "space": draft.space,
            "name": draft.name, "severity": draft.severity, "node": draft.node, "client": None,
            "user": (sender := str(role)), "role": sender, "job": draft.job,
            "attempt": draft.attempt, "ranks": tuple(draft.ranks), "owner": draft.owner,
            "condition": draft.condition, "closes": draft.closes, "cause": draft.cause,
            "payload": draft.payload,
        }  # fmt: skip
        return filled(Event, fields)

    def _note_trouble(self, node: str) -> None:
        for each in self.fleet.nodes[node].conditions.values():
            if each.kind in _REMEDY_STEPS or (each.problem and each.problem.code):
                self.troubled.add(node)
                return
        self.troubled.discard(node)

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (moment, next(self._order), action))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self.at(self.now + seconds, action)

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def run_timers(self) -> None:
        """Run every timer that is due, including those that they set for now."""
        while self._timers and self._timers[0][0] <= self.now:
            heapq.heappop(self._timers)[2]()
