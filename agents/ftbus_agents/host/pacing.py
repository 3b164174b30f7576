"""Decides which changes of the faults are published now, so that a flood stays off the bus.

Bad news never waits: a new fault, or a worse impact. What is limited is the number of faults that
one source has open, and how often a fault may close or get milder, which bounds its flapping too.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ftbus.events.catalog.node import NodeFault
from ftbus_agents.host.engine import FaultKey, worst_first

OPEN_PER_SOURCE = 64
_CLOSINGS_AT_ONCE = 100
_SECONDS_PER_CLOSING = 5.0  # once those are used up
# A higher count or another description waits as long as the fault is old, within these bounds.
_NEWS_AFTER_S = 10.0, 3600.0


@dataclass(slots=True)
class PacedChanges:
    """What to publish now."""

    reported: list[NodeFault] = field(default_factory=list)
    closed: list[NodeFault] = field(default_factory=list)
    deferred: bool = False  # something is left for a later call


class FaultPacer:
    """Holds each fault as it was last published, and what is left of each source's allowance."""

    def __init__(self, published: Iterable[NodeFault], now: float) -> None:
        self.published = {(fault.code, fault.component): fault for fault in published}
        self._opened_at = dict.fromkeys(self.published, now)
        self._said_at = dict.fromkeys(self.published, now)
        self._refilled_at: dict[str, float] = {}  # when each source's allowance is whole again

    def plan(self, faults: Mapping[FaultKey, NodeFault], now: float) -> PacedChanges:
        """Compare the open faults with those published. `now` is on a monotonic clock."""
        changes = PacedChanges()
        for key, old in list(self.published.items()):  # oldest first, so a flapper starves none
            if (new := faults.get(key)) == old:
                continue
            if not self._is_due(key, old, new, now):
                changes.deferred = True
            elif new is None:
                self._close(key, changes)
            else:
                self._report(new, now, changes)
        taken = Counter(fault.source for fault in self.published.values())
        full: set[str] = set()  # these sources have no room, even for the worst that is left
        for new in worst_first(each for key, each in faults.items() if key not in self.published):
            if new.source in full:
                continue
            if taken[new.source] >= OPEN_PER_SOURCE:
                rivals = (each for each in self.published.values() if each.source == new.source)
                if (mildest := worst_first(rivals)[-1]).impact >= new.impact:
                    full.add(new.source)
                    continue
                self._close((mildest.code, mildest.component), changes)
            taken[new.source] += 1
            self._report(new, now, changes)
        return changes

    def _is_due(self, key: FaultKey, old: NodeFault, new: NodeFault | None, now: float) -> bool:
        if new is not None and new.impact > old.impact:
            return True
        news = {"count", "description", "first"}
        if new is not None and new.model_dump(exclude=news) == old.model_dump(exclude=news):
            least_s, most_s = _NEWS_AFTER_S
            age_s = self._said_at[key] - self._opened_at[key]
            return now - self._said_at[key] >= min(max(least_s, age_s), most_s)
        refilled_at = max(now, self._refilled_at.get(old.source, now)) + _SECONDS_PER_CLOSING
        if refilled_at - now > _CLOSINGS_AT_ONCE * _SECONDS_PER_CLOSING:
            return False
        self._refilled_at[old.source] = refilled_at
        return True

    def _report(self, fault: NodeFault, now: float, changes: PacedChanges) -> None:
        key = fault.code, fault.component
        self.published[key], self._said_at[key] = fault, now
        self._opened_at.setdefault(key, now)
        changes.reported.append(fault)

    def _close(self, key: FaultKey, changes: PacedChanges) -> None:
        changes.closed.append(fault := self.published.pop(key))
        changes.reported = [each for each in changes.reported if each is not fault]
        del self._opened_at[key], self._said_at[key]
