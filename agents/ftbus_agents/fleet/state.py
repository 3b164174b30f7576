"""The open conditions of the fleet, sorted by node and by kind, with each payload parsed once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from ftbus import ConditionKey, Event, catalog
from ftbus.health import Problem, read_problem
from ftbus_agents.fleet.names import OUTAGES
from ftbus_agents.fleet.outages import explained_by
from ftbus_agents.fleet.silences import OpenSilence, as_silenced

P = TypeVar("P", bound=catalog.Payload | None)
K = TypeVar("K", bound=catalog.Payload)


@dataclass(frozen=True, slots=True)
class OpenCondition(Generic[P]):
    """The event that holds a condition open, with what has been read from it."""

    event: Event
    payload: P  # None only for a problem whose payload could be read in part
    problem: Problem | None = None

    @property
    def stored_at(self) -> float:
        """When the broker stored the event, on the bus's clock."""
        return self.event.stored.timestamp()


AnyCondition = OpenCondition[Any]


class ConditionSet:
    """A set of open built-in conditions, which can be listed by kind.

    A condition whose payload is malformed is left out, unless a problem can be read from it.
    """

    def __init__(self) -> None:
        self.conditions: dict[ConditionKey, AnyCondition] = {}
        self._by_kind: dict[str, dict[ConditionKey, AnyCondition]] = {}
        self._listed: dict[str, tuple[AnyCondition, ...]] = {}  # what `all` last returned
        self._problems: dict[ConditionKey, Problem] = {}

    def all(self, kind: catalog.Kind[K]) -> tuple[OpenCondition[K], ...]:
        """List the conditions of one kind, in the order in which they were opened or replaced.

        The very same tuple comes back until one of them changes, so two answers are cheap to
        compare.
        """
        if (name := kind.name) not in self._by_kind:
            return ()
        if name not in self._listed:
            self._listed[name] = tuple(self._by_kind[name].values())
        return self._listed[name]

    def get(
        self, kind: catalog.Kind[K], node: str | None, condition: str
    ) -> OpenCondition[K] | None:
        return self._by_kind.get(kind.name, {}).get(ConditionKey(kind.space, node, condition))

    @property
    def problems(self) -> list[Problem]:
        """The open problems from every source, in the order in which they were last reported."""
        return list(self._problems.values())

    def put(self, key: ConditionKey, condition: AnyCondition | None) -> None:
        """Open or replace a condition, or with None remove it."""
        if old := self.conditions.pop(key, None):
            self._problems.pop(key, None)
            if old.payload is not None:
                del self._by_kind[name := old.event.name.upper()][key]
                self._listed.pop(name, None)
                if not self._by_kind[name]:
                    del self._by_kind[name]
        if condition is None:
            return
        self.conditions[key] = condition
        if condition.problem:
            self._problems[key] = condition.problem
        if condition.payload is not None:
            self._by_kind.setdefault(name := condition.event.name.upper(), {})[key] = condition
            self._listed.pop(name, None)


class NodeState(ConditionSet):
    """The open conditions that name one node."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @property
    def silences(self) -> tuple[OpenSilence, ...]:
        return self.all(catalog.operators.FAULTS_SILENCED)

    @property
    def problems(self) -> list[Problem]:
        """The node's open problems, as its silences leave them."""
        problems, silences = super().problems, self.silences
        return [as_silenced(each, silences) for each in problems] if silences else problems

    @property
    def inventory(self) -> catalog.npu.Inventory | None:
        found = self.all(catalog.npu.NPU_INVENTORY)
        return found[-1].payload if found else None

    @property
    def labels(self) -> Mapping[str, str]:
        return self.inventory.labels if self.inventory else {}

    @property
    def lost(self) -> bool:
        """Whether the node's agent is silent, so that all else known of the node may be stale."""
        return catalog.bus.CLIENT_LOST.name in self._by_kind

    @property
    def in_maintenance(self) -> bool:
        """Maintenance lasts from the operator's hold until the agent has the driver again."""
        held = any(hold.payload.maintenance for hold in self.all(catalog.scheduling.NODE_HELD))
        return held or (self.inventory is not None and self.inventory.state == "maintenance")

    @property
    def ready(self) -> bool:
        """Whether the agent is there and has read its chips. They may have faults and holds."""
        reporting = self.inventory is not None and self.inventory.state == "ready"
        return reporting and not self.lost and not self.in_maintenance

    def chip_users(self) -> Iterator[tuple[Sequence[int], str | None, Sequence[int]]]:
        """Yield the chips, the job and the ranks of each allocated seat, and of each bound rank."""
        for allocation in self.all(catalog.scheduling.CHIPS_ALLOCATED):
            for seat in allocation.payload.seats:
                yield [seat.device], allocation.event.job, [] if seat.rank is None else [seat.rank]
        for bound in self.all(catalog.ranks.RANK_BOUND):
            yield bound.payload.devices, bound.event.job, bound.event.ranks

    def reset_group(self, device: int) -> tuple[int, ...]:
        """The chips that are reset together with this one, itself included."""
        chips = self.inventory.chips if self.inventory else ()
        return next((chip.reset_group for chip in chips if chip.device == device), (device,))


class Fleet(ConditionSet):
    """All open conditions, and in `nodes` the same conditions by node.

    Its owner follows a watch, and passes each change to `apply`.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        super().__init__()
        self.nodes: dict[str, NodeState] = {}  # those with any open condition
        # For each reader of `changes`: the conditions that have changed, as it last saw them.
        self._unread: WeakKeyDictionary[object, dict[ConditionKey, AnyCondition | None]]
        self._unread = WeakKeyDictionary()
        # By shared cause: the faults as their events give them, whatever an outage makes of them.
        self._shareable: dict[str, dict[ConditionKey, AnyCondition]] = {}
        for event in events:
            self.apply(event)

    @property
    def problems(self) -> list[Problem]:
        """The open problems of all nodes, as their silences leave them."""
        problems = super().problems
        if not self.all(catalog.operators.FAULTS_SILENCED):
            return problems
        return [as_silenced(each, self.node(each.event.node or "").silences) for each in problems]

    @property
    def paused(self) -> bool:
        """Whether an operator or the breaker has paused automation."""
        return catalog.bus.AUTOMATION_PAUSED.name in self._by_kind

    def node(self, name: str) -> NodeState:
        """The node's conditions, or an empty set for a node that the bus does not know."""
        return self.nodes.get(name) or NodeState(name)

    def apply(self, event: Event, *, ended: bool = False) -> None:
        """Take in an event of the log, or a watch's change. One with no condition is ignored."""
        if (key := event.key) is not None:
            self.put(key, None if ended or event.closes else _read(event))

    def put(self, key: ConditionKey, condition: AnyCondition | None) -> None:
        """Open, replace or remove a condition, and grade anew the faults that an outage covers."""
        old = self.conditions.get(key)
        if cause := _shared_cause(old):
            del self._shareable[cause][key]
            if not self._shareable[cause]:
                del self._shareable[cause]
        if condition and (cause := _shared_cause(condition)):
            self._shareable.setdefault(cause, {})[key] = condition
            condition = self._graded(condition)
        self._store(key, condition)
        for each in (old, condition):
            if each and isinstance(each.payload, catalog.outages.Outage):
                self._grade_anew(each.payload.cause)

    def outage(self, cause: str) -> OpenCondition[catalog.outages.Outage] | None:
        found = self.get(catalog.outages.OUTAGE_DETECTED, None, OUTAGES.name(cause))
        return found if found and found.payload.cause == cause else None

    def _graded(self, fault: AnyCondition) -> AnyCondition:
        outage = self.outage(_shared_cause(fault) or "")
        if outage is None or fault.problem is None:
            return fault
        return replace(fault, problem=explained_by(fault.problem, outage.payload))

    def _grade_anew(self, cause: str) -> None:
        for key, fault in self._shareable.get(cause, {}).items():
            if (graded := self._graded(fault)) != self.conditions[key]:
                self._store(key, graded)

    def _store(self, key: ConditionKey, condition: AnyCondition | None) -> None:
        old = self.conditions.get(key)
        if old is condition:
            return
        for unread in self._unread.values():
            if unread.setdefault(key, old) is condition:
                del unread[key]  # it came and went unseen
        super().put(key, condition)
        if key.node is not None:
            node = self.nodes[key.node] = self.node(key.node)
            node.put(key, condition)
            if not node.conditions:
                del self.nodes[key.node]

    def changes(self, reader: object) -> list[tuple[AnyCondition | None, AnyCondition | None]]:
        """Return each condition that has changed since `reader` last asked, as (old, new).

        A reader's first call gives every open condition as new. This is what lets an index do
        work in proportion to the changes, and not to the fleet.
        """
        unread = self._unread.get(reader)
        self._unread[reader] = {}
        if unread is None:
            return [(None, condition) for condition in self.conditions.values()]
        return [(old, self.conditions.get(key)) for key, old in unread.items()]


def _shared_cause(condition: AnyCondition | None) -> str | None:
    return condition.problem.shared_cause if condition and condition.problem else None


def _read(event: Event) -> AnyCondition | None:
    kind = catalog.KINDS.get(event.name.upper())
    payload, problem = kind.read(event) if kind else None, read_problem(event)
    return None if payload is None and problem is None else OpenCondition(event, payload, problem)
