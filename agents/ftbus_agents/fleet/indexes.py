"""Values that are derived from the open conditions, and kept up to date change by change."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from ftbus import catalog
from ftbus.health import PROBLEM_KINDS
from ftbus_agents.fleet.names import ConditionFamily
from ftbus_agents.fleet.state import Fleet, NodeState, OpenCondition

P = TypeVar("P", bound=catalog.Payload)
T = TypeVar("T")

Attempt = tuple[str, str]  # a job's name, and one of its attempts


class NodeIndex(Generic[T]):
    """Keeps the result of `derive` for each node, and derives it again when that node changes.

    `kinds` are the conditions that `derive` reads; by default, all. A node for which it returns
    None is left out, so an index of troubles is as small as the troubles are few.
    """

    def __init__(
        self,
        derive: Callable[[NodeState], T | None],
        kinds: Collection[catalog.Kind[Any]] = (),
    ) -> None:
        self._derive = derive
        self._names = {kind.name for kind in kinds}
        if any(kind in PROBLEM_KINDS for kind in kinds):  # a silence changes what they mean
            self._names.add(catalog.operators.FAULTS_SILENCED.name)
        self._results: WeakKeyDictionary[Fleet, dict[str, T]] = WeakKeyDictionary()

    def of(self, fleet: Fleet) -> Mapping[str, T]:
        """Return the results by node. Later calls update the same mapping."""
        if (results := self._results.get(fleet)) is None:
            results = self._results[fleet] = {}
        for name in fleet.changed_nodes(self, self._names):
            node = fleet.nodes.get(name)
            if node is None or (result := self._derive(node)) is None:
                results.pop(name, None)
            else:
                results[name] = result
        return results


class FamilyIndex(Generic[P]):
    """Keeps the conditions of one kind that are in some families, such as one party's pages."""

    def __init__(self, kind: catalog.Kind[P], *families: ConditionFamily) -> None:
        self._kind, self._families = kind.name, families
        self._results: WeakKeyDictionary[Fleet, dict[object, OpenCondition[P]]]
        self._results = WeakKeyDictionary()

    def of(self, fleet: Fleet) -> list[OpenCondition[P]]:
        if (results := self._results.get(fleet)) is None:
            results = self._results[fleet] = {}
        for old, new in fleet.changes(self, (self._kind,)):
            if old and old.kind == self._kind:
                results.pop(old.event.key, None)
            if new and new.kind == self._kind and any(e.has(new.event) for e in self._families):
                results[new.event.key] = new
        return list(results.values())


class AttemptIndex(Generic[P]):
    """Keeps the conditions of one kind by job attempt, and then by node.

    There is one such condition for each node of each running job, and few of them change. One
    that lacks a job, an attempt or a node is left out.
    """

    def __init__(self, kind: catalog.Kind[P]) -> None:
        self.attempts: dict[Attempt, dict[str, OpenCondition[P]]] = {}
        self._kind = kind

    def update(self, fleet: Fleet) -> set[Attempt]:
        """Bring `attempts` up to date, and return those that have changed."""
        if not (changes := fleet.changes(self, (self._kind.name,))):
            return set()
        changed, added = set(), []
        for old, new in changes:
            if old and old.kind == self._kind.name:
                changed.add(key := attempt_of(old))
                nodes = self.attempts.get(key, {})
                if nodes.get(old.header.node or "") is old:
                    del nodes[old.header.node or ""]
                    if not nodes:
                        del self.attempts[key]
            if new and new.kind == self._kind.name and new.header.node and all(attempt_of(new)):
                added.append(new)
        for new in sorted(added, key=lambda each: each.header.seq):
            changed.add(key := attempt_of(new))
            self.attempts.setdefault(key, {})[new.header.node or ""] = new
        return changed


def set_member(members: set[T], member: T, is_member: object) -> None:
    if is_member:
        members.add(member)
    else:
        members.discard(member)


def attempt_of(condition: OpenCondition[Any]) -> Attempt:
    return condition.header.job or "", condition.header.attempt or ""
