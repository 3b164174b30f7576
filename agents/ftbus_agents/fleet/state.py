"""The open conditions of the fleet, sorted by node and by kind, with each payload parsed once."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from ftbus import ConditionKey, Event, PackedEvent, catalog
from ftbus.health import Problem
from ftbus.health.outages import explained_by
from ftbus_agents.fleet.conditions import ROUTINE_NAMES, NodeOutline, read_condition
from ftbus_agents.fleet.conditions import AnyCondition as AnyCondition
from ftbus_agents.fleet.conditions import OpenCondition as OpenCondition
from ftbus_agents.fleet.names import OUTAGES
from ftbus_agents.fleet.silences import OpenSilence, as_silenced

K = TypeVar("K", bound=catalog.Payload)

_INVENTORY = catalog.npu.NPU_INVENTORY
_OUTAGE = catalog.outages.OUTAGE_DETECTED.name
_SILENCE = catalog.operators.FAULTS_SILENCED.name
_FEW = 32


def names_of(*kinds: catalog.Kind[Any]) -> frozenset[str]:
    return frozenset(kind.name for kind in kinds)


class ConditionSet:
    """A few open built-in conditions, such as one node's, which can be listed by kind.

    A condition whose payload is malformed is left out, unless a problem can be read from it.
    """

    __slots__ = ("_by_kind", "conditions")

    def __init__(self) -> None:
        self.conditions: dict[ConditionKey, AnyCondition] = {}
        # Made when it is first asked for, since most nodes are never looked into.
        self._by_kind: dict[str, tuple[AnyCondition, ...]] | None = None

    def all(self, kind: catalog.Kind[K]) -> tuple[OpenCondition[K], ...]:
        """List the conditions of one kind, in the order in which they were opened or replaced."""
        if (by_kind := self._by_kind) is None:
            by_kind = self._sort_by_kind()
        return by_kind.get(kind.name, ())

    def has_any(self, kinds: frozenset[str]) -> bool:
        """Whether any condition has one of these event names."""
        return not kinds.isdisjoint(self._by_kind or self._sort_by_kind())

    def _sort_by_kind(self) -> dict[str, tuple[AnyCondition, ...]]:
        lists: dict[str, list[AnyCondition]] = {}
        for each in self.conditions.values():
            lists.setdefault(each.kind, []).append(each)
        self._by_kind = {name: tuple(each) for name, each in lists.items()}
        return self._by_kind

    def get(
        self, kind: catalog.Kind[K], node: str | None, condition: str
    ) -> OpenCondition[K] | None:
        # A plain tuple finds the same key, and is made in a tenth of the time.
        found = self.conditions.get((kind.space, node, condition))  # type: ignore[call-overload]
        return found if found and found.kind == kind.name else None

    @property
    def problems(self) -> list[Problem]:
        """The open problems from every source, in the order in which they were last reported."""
        return [each.problem for each in self.conditions.values() if each.problem]

    def put(self, key: ConditionKey, condition: AnyCondition | None) -> None:
        """Open or replace a condition, or with None remove it."""
        self._replace(key, condition)

    def _replace(self, key: ConditionKey, new: AnyCondition | None) -> AnyCondition | None:
        """Do the work of `put`, and return the condition that was there."""
        old, by_kind = self.conditions.pop(key, None), self._by_kind
        if new is not None:
            self.conditions[key] = new
        if by_kind is not None:
            if len(self.conditions) > _FEW:  # a burst of changes would copy a long list for each
                self._by_kind = None
                return old
            if old is not None and len(alike := by_kind.pop(old.kind)) > 1:
                by_kind[old.kind] = tuple([each for each in alike if each is not old])
            if new is not None:
                by_kind[new.kind] = (*by_kind.get(new.kind, ()), new)
        return old


class NodeState(ConditionSet):
    """The open conditions that name one node, and the `outline` of its inventory."""

    __slots__ = ("_problems", "name", "outline")

    def __init__(self, name: str) -> None:
        self.conditions, self._by_kind = {}, None
        self.name = name
        self.outline: NodeOutline | None = None
        self._problems: list[Problem] | None = None  # kept until one of them or a silence changes

    def put(self, key: ConditionKey, condition: AnyCondition | None) -> None:
        old = self._replace(key, condition)
        if old and old.outline:
            outlines = (each.outline for each in reversed(self.conditions.values()))
            self.outline = next(filter(None, outlines), None)
        elif condition is not None:
            self.outline = condition.outline or self.outline
        for each in () if self._problems is None else (old, condition):
            if each and (each.problem or each.kind == _SILENCE):
                self._problems = None

    @property
    def is_untroubled(self) -> bool:
        """Whether the node is ready, and nothing is open on it but its inventory and its jobs.

        Most nodes are, and whoever walks the fleet can pass them over without reading any more.
        """
        for each in self.conditions.values():
            if each.kind not in ROUTINE_NAMES or (each.outline or self.outline) is not self.outline:
                return False
        outline = self.outline
        return outline is not None and outline.state == "ready" and not outline.replaced

    @property
    def silences(self) -> tuple[OpenSilence, ...]:
        return self.all(catalog.operators.FAULTS_SILENCED)

    @property
    def problems(self) -> list[Problem]:
        """The node's open problems, as its silences leave them. Do not change the list."""
        if (problems := self._problems) is None:
            problems = [each.problem for each in self.conditions.values() if each.problem]
            if problems and (silences := self.silences):
                problems = [as_silenced(each, silences) for each in problems]
            self._problems = problems
        return problems

    @property
    def inventory(self) -> catalog.npu.Inventory | None:
        """The whole inventory, which may have to be parsed. Use `outline` where it will do."""
        found = self.all(_INVENTORY)
        return found[-1].payload if found else None

    def peek_inventory(self) -> catalog.npu.Inventory | None:
        """Return the inventory's fields, as `OpenCondition.peek` does."""
        found = self.all(_INVENTORY)
        return found[-1].peek() if found else None

    @property
    def labels(self) -> Mapping[str, str]:
        return self.outline.labels if self.outline else {}

    @property
    def devices(self) -> tuple[int, ...]:
        return self.outline.chips.devices if self.outline else ()

    @property
    def lost(self) -> bool:
        """Whether the node's agent is silent, so that all else known of the node may be stale."""
        return bool(self.all(catalog.bus.CLIENT_LOST))

    @property
    def in_maintenance(self) -> bool:
        """Maintenance lasts from the operator's hold until the agent has the driver again."""
        for hold in self.all(catalog.scheduling.NODE_HELD):
            if hold.payload.maintenance:
                return True
        return self.outline is not None and self.outline.state == "maintenance"

    @property
    def ready(self) -> bool:
        """Whether the agent is there and has read its chips. They may have faults and holds."""
        reporting = self.outline is not None and self.outline.state == "ready"
        return reporting and not self.lost and not self.in_maintenance

    def chip_users(self) -> Iterator[tuple[Sequence[int], str | None, Sequence[int]]]:
        """Yield the chips, the job and the ranks of each allocated seat, and of each bound rank."""
        for allocation in self.all(catalog.scheduling.CHIPS_ALLOCATED):
            for seat in allocation.peek().seats:
                ranks = [] if seat.rank is None else [seat.rank]
                yield [seat.device], allocation.header.job, ranks
        for bound in self.all(catalog.ranks.RANK_BOUND):
            yield bound.peek().devices, bound.header.job, bound.header.ranks

    def reset_group(self, device: int) -> tuple[int, ...]:
        """The chips that are reset together with this one, itself included."""
        groups = self.outline.chips.reset_groups if self.outline else {}
        return groups.get(device, (device,))


_Unread = dict[ConditionKey, AnyCondition | None]


class _Reader(NamedTuple):
    """The conditions that have changed since a reader last asked, as it last saw them."""

    kinds: Collection[str]  # those that it follows; none: all
    unread: _Unread


class Fleet(ConditionSet):
    """All open conditions, and in `nodes` the same conditions by node.

    Its owner follows a watch, and passes each change to `apply`.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        super().__init__()
        self.nodes: dict[str, NodeState] = {}  # those with any open condition
        self.nodeless = ConditionSet()  # the conditions that name no node
        # Events that hold a name in a built-in space, but are malformed or of no built-in kind.
        self.unreadable: dict[ConditionKey, Event] = {}
        self._of_kind: dict[str, dict[ConditionKey, AnyCondition]] = {}
        self._listed: dict[str, tuple[AnyCondition, ...]] = {}  # what `all` last returned
        self._problems: dict[ConditionKey, Problem] = {}
        self._readers: WeakKeyDictionary[object, _Reader] = WeakKeyDictionary()  # of `changes`
        self._reader_count = 0  # as of the last change; it drops when a reader is collected
        self._unread_by_kind: dict[str, list[_Unread]] = {}  # of the readers that follow each kind
        # By shared cause: the faults as their events give them, whatever an outage makes of them.
        self._shareable: dict[str, dict[ConditionKey, AnyCondition]] = {}
        for event in events:
            self.apply(event)

    def all(self, kind: catalog.Kind[K]) -> tuple[OpenCondition[K], ...]:
        """List the conditions of one kind, in the order in which they were opened or replaced.

        The very same tuple comes back until one of them changes, so two answers are cheap to
        compare.
        """
        if (name := kind.name) not in self._listed:
            self._listed[name] = tuple(self._of_kind.get(name, {}).values())
        return self._listed[name]

    @property
    def problems(self) -> list[Problem]:
        """The open problems of all nodes, as their silences leave them."""
        problems = list(self._problems.values())
        if not self.all(catalog.operators.FAULTS_SILENCED):
            return problems
        return [as_silenced(each, self.node(each.event.node or "").silences) for each in problems]

    def has_any(self, kinds: frozenset[str]) -> bool:
        return any(map(self._of_kind.get, kinds))

    @property
    def paused(self) -> bool:
        """Whether an operator or the breaker has paused automation."""
        return bool(self.all(catalog.bus.AUTOMATION_PAUSED))

    def node(self, name: str) -> NodeState:
        """The node's conditions, or an empty set for a node that the bus does not know."""
        return self.nodes.get(name) or NodeState(name)

    def free_name(self, kind: catalog.Kind[K], usual: str) -> str:
        """Name a new condition of no node, with a number if something else has the usual name."""
        names = itertools.chain([usual], (f"{usual}#{number}" for number in itertools.count(2)))
        keys = (ConditionKey(kind.space, None, name) for name in names)
        free = (key for key in keys if key not in self.conditions and key not in self.unreadable)
        return next(free).condition

    def apply(self, event: Event, *, ended: bool = False) -> None:
        """Take in an event of the log, or a watch's change. One with no condition is ignored."""
        if (key := event.key) is not None:
            self.apply_all({key: (event, ended or event.closes)})

    def apply_all(self, changes: Mapping[ConditionKey, tuple[Event | PackedEvent, bool]]) -> None:
        """Take in each condition's latest event, and whether it has ended, as of a packed watch."""
        for key, (event, ended) in changes.items():
            condition = None if ended else read_condition(event)
            if self.unreadable:
                self.unreadable.pop(key, None)
            if condition is None and not ended and key.space in catalog.kind.RESERVED_SPACES:
                self.unreadable[key] = event if isinstance(event, Event) else event.unpack()
            self.put(key, condition)

    def put(self, key: ConditionKey, condition: AnyCondition | None) -> None:
        """Open, replace or remove a condition, and grade anew the faults that an outage covers."""
        old = self.conditions.get(key)
        if old and old.problem and (cause := old.problem.shared_cause):
            del self._shareable[cause][key]
            if not self._shareable[cause]:
                del self._shareable[cause]
        if condition and condition.problem and (cause := condition.problem.shared_cause):
            self._shareable.setdefault(cause, {})[key] = condition
            condition = self._graded(condition, cause)
        self._store(key, old, condition)
        for each in (old, condition):
            if each and each.kind == _OUTAGE:
                self._grade_anew(each.payload.cause)

    def outage(self, cause: str) -> OpenCondition[catalog.outages.Outage] | None:
        for each in self.all(catalog.outages.OUTAGE_DETECTED):
            name, node = each.event.condition or "", each.event.node
            if each.payload.cause == cause and not node and name.startswith(OUTAGES.name(cause)):
                return each
        return None

    def _graded(self, fault: AnyCondition, cause: str) -> AnyCondition:
        outage = self.outage(cause)
        if outage is None or fault.problem is None:
            return fault
        return OpenCondition(
            fault.event, fault.payload, explained_by(fault.problem, outage.payload)
        )

    def _grade_anew(self, cause: str) -> None:
        for key, fault in self._shareable.get(cause, {}).items():
            if (graded := self._graded(fault, cause)) != (old := self.conditions[key]):
                self._store(key, old, graded)

    def _store(self, key: ConditionKey, old: AnyCondition | None, new: AnyCondition | None) -> None:
        if old is new:
            return
        if self._reader_count:
            self._note_change(key, old, new)
        if old:
            del self.conditions[key], self._of_kind[old.kind][key]
            self._listed.pop(old.kind, None)
            self._problems.pop(key, None)
        if new:
            self.conditions[key] = self._of_kind.setdefault(new.kind, {})[key] = new
            self._listed.pop(new.kind, None)
            if new.problem:
                self._problems[key] = new.problem
        if (name := key.node) is None:
            self.nodeless.put(key, new)
            return
        if (node := self.nodes.get(name)) is None:
            node = self.nodes[name] = NodeState(name)
        node.put(key, new)
        if not node.conditions:
            del self.nodes[name]

    def _note_change(
        self, key: ConditionKey, old: AnyCondition | None, new: AnyCondition | None
    ) -> None:
        if (count := len(self._readers)) != self._reader_count:
            self._reader_count, self._unread_by_kind = count, {}
        was, becomes = _name_of(old) if old else "", _name_of(new) if new else ""
        for name in (was, becomes) if was and becomes and was != becomes else (was or becomes,):
            if (followers := self._unread_by_kind.get(name)) is None:
                readers = (e for e in self._readers.values() if not e.kinds or name in e.kinds)
                followers = self._unread_by_kind[name] = [each.unread for each in readers]
            for unread in followers:
                if unread.setdefault(key, old) is new:
                    del unread[key]  # it came and went unseen

    def changes(
        self, reader: object, kinds: Collection[str] = ()
    ) -> list[tuple[AnyCondition | None, AnyCondition | None]]:
        """Return each condition that has changed since `reader` last asked, as (old, new).

        A reader's first call gives every open condition as new. This is what lets an index do
        work in proportion to the changes, and not to the fleet.

        With `kinds`, which must be the same in each call, only a change from or to a condition
        with one of these event names counts.
        """
        if (known := self._readers.get(reader)) is None:
            return [(None, each) for each in self._add_reader(reader, kinds)]
        if not (unread := known.unread):
            return []
        changes = [(old, self.conditions.get(key)) for key, old in unread.items()]
        unread.clear()
        return changes

    def changed_nodes(self, reader: object, kinds: Collection[str] = ()) -> list[str]:
        """Name the nodes of those changes, or at first all nodes that have such a condition."""
        if (known := self._readers.get(reader)) is None:
            found = self._add_reader(reader, kinds)
            if not kinds:
                return list(self.nodes)
            # In the order of the nodes' first such conditions, as if each had come as a change.
            names = {each.header.node: None for each in found}
        elif unread := known.unread:
            names = {key.node: None for key in unread}
            unread.clear()
        else:
            return []
        return [name for name in names if name is not None]

    def _add_reader(self, reader: object, kinds: Collection[str]) -> Iterable[AnyCondition]:
        """Begin to note changes for the reader, and return the open conditions that it follows."""
        self._readers[reader] = _Reader(kinds, {})
        self._reader_count, self._unread_by_kind = len(self._readers), {}
        every = self.conditions.values()
        return (each for each in every if _name_of(each) in kinds) if kinds else every


def _name_of(condition: AnyCondition) -> str:
    return condition.kind or condition.header.name.upper()
