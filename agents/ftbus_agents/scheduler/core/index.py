"""Conditions of one kind by attempt and node, kept from round to round.

There is one for each node of each running job, and few change. Reading them all afresh would take
most of a round on a large fleet.
"""

from typing import Generic, TypeVar

from ftbus import catalog
from ftbus_agents.fleet.state import Fleet, OpenCondition
from ftbus_agents.scheduler.core.cluster import Attempt

P = TypeVar("P", bound=catalog.Payload)


class AttemptIndex(Generic[P]):
    def __init__(self, kind: catalog.Kind[P]) -> None:
        self.attempts: dict[Attempt, dict[str, OpenCondition[P]]] = {}
        self._kind = kind
        self._opened: tuple[OpenCondition[P], ...] = ()
        self._known: dict[int, OpenCondition[P]] = {}  # by identity

    def update(self, fleet: Fleet) -> set[Attempt]:
        """Returns the attempts that have changed."""
        if (opened := fleet.all(self._kind)) is self._opened:
            return set()
        self._opened = opened
        known, self._known = self._known, dict(zip(map(id, opened), opened, strict=True))
        changed = set()
        for gone in map(known.__getitem__, known.keys() - self._known.keys()):
            changed.add(key := _attempt(gone))
            nodes = self.attempts.get(key, {})
            if nodes.get(gone.event.node or "") is gone:
                del nodes[gone.event.node or ""]
                if not nodes:
                    del self.attempts[key]
        added = map(self._known.__getitem__, self._known.keys() - known.keys())
        for new in sorted(added, key=lambda each: each.event.seq):
            changed.add(key := _attempt(new))
            self.attempts.setdefault(key, {})[new.event.node or ""] = new
        return changed


def _attempt(opened: OpenCondition[P]) -> Attempt:
    return opened.event.job or "", opened.event.attempt or ""
