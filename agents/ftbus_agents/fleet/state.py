"""The open conditions, sorted by node and kind, with their payloads read once. No I/O."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ftbus import ConditionKey, Event, catalog

P = TypeVar("P", bound=catalog.Payload)
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class OpenCondition(Generic[P]):
    event: Event
    payload: P


class ConditionSet:
    """Built-in conditions only. One whose payload is malformed is left out."""

    def __init__(self) -> None:
        self._by_kind: dict[str, dict[ConditionKey, OpenCondition[Any]]] = {}
        self._listed: dict[str, tuple[OpenCondition[Any], ...]] = {}

    def all(self, kind: catalog.Kind[P]) -> tuple[OpenCondition[P], ...]:
        """In the order in which they were opened or last replaced.

        It is the very same tuple until one changes, so comparing two answers costs little.
        """
        if (name := kind.name) not in self._by_kind:
            return ()
        if name not in self._listed:
            self._listed[name] = tuple(self._by_kind[name].values())
        return self._listed[name]

    def get(
        self, kind: catalog.Kind[P], node: str | None, condition: str
    ) -> OpenCondition[P] | None:
        return self._by_kind.get(kind.name, {}).get(ConditionKey(kind.space, node, condition))

    def _put(self, key: ConditionKey, opened: OpenCondition[Any] | None) -> None:
        for name, conditions in self._by_kind.items():
            if conditions.pop(key, None):
                self._listed.pop(name, None)
                if not conditions:
                    del self._by_kind[name]
                break
        if opened is not None:
            self._by_kind.setdefault(name := opened.event.name.upper(), {})[key] = opened
            self._listed.pop(name, None)


class NodeState(ConditionSet):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @property
    def inventory(self) -> catalog.npu.Inventory | None:
        found = self.all(catalog.npu.NPU_INVENTORY)
        return found[-1].payload if found else None

    @property
    def labels(self) -> Mapping[str, str]:
        return self.inventory.labels if self.inventory else {}

    @property
    def lost(self) -> bool:
        """Its agent is silent, so all else that is known of it may be stale."""
        return catalog.bus.CLIENT_LOST.name in self._by_kind

    @property
    def in_maintenance(self) -> bool:
        """From the operator's hold until the agent has let go of that state."""
        held = any(hold.payload.maintenance for hold in self.all(catalog.scheduling.NODE_HELD))
        return held or (self.inventory is not None and self.inventory.state == "maintenance")

    @property
    def ready(self) -> bool:
        """Its agent is there, and has read its chips. It may still have faults and holds."""
        reporting = self.inventory is not None and self.inventory.state == "ready"
        return reporting and not self.lost and not self.in_maintenance


class Fleet(ConditionSet):
    def __init__(self, events: Iterable[Event] = ()) -> None:
        super().__init__()
        self.nodes: dict[str, NodeState] = {}  # those with any open condition
        self._derived: dict[object, tuple[object, Any]] = {}  # by function: its inputs and result
        for event in events:
            self.apply(event)

    @property
    def paused(self) -> bool:
        """By an operator or by the breaker."""
        return catalog.bus.AUTOMATION_PAUSED.name in self._by_kind

    def apply(self, event: Event, *, ended: bool = False) -> None:
        """Take in an event of the log, or a watch's change. One with no condition is ignored."""
        if (key := event.key) is None:
            return
        kind = None if ended or event.closes else catalog.KINDS.get(event.name.upper())
        payload = kind.read(event) if kind else None
        opened = None if payload is None else OpenCondition(event, payload)
        self._put(key, opened)
        if key.node is not None and (opened or key.node in self.nodes):
            if (node := self.nodes.get(key.node)) is None:
                node = self.nodes[key.node] = NodeState(key.node)
            node._put(key, opened)
            if not node._by_kind:
                del self.nodes[key.node]


def derived_from(
    *kinds: catalog.Kind[Any],
) -> Callable[[Callable[[Fleet], T]], Callable[[Fleet], T]]:
    """For a function that reads only these kinds: it runs again only once one has changed.

    Its callers share the result, so they must not change it.
    """

    def decorate(derive: Callable[[Fleet], T]) -> Callable[[Fleet], T]:
        @functools.wraps(derive)
        def remembered(fleet: Fleet) -> T:
            inputs, last = [*map(fleet.all, kinds)], fleet._derived.get(derive)
            result: T = last[1] if last and last[0] == inputs else derive(fleet)
            fleet._derived[derive] = inputs, result
            return result

        return remembered

    return decorate
