"""One round of deciding: what it looks at, and what it has decided so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import Action, Cluster


@dataclass(frozen=True, slots=True)
class Settings:
    act: bool = False
    only: Selector = field(default_factory=Selector)
    evacuation_s: float = 300.0  # for a healthy job to checkpoint and leave
    abort_s: float = 5.0  # for the ranks of a hit attempt to report and leave
    stuck_s: float = 300.0  # a move that takes longer pages an operator


@dataclass(slots=True)
class Decision:
    drafts: list[Draft] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    wake_at: float | None = None  # decide again by then, even if nothing changes


@dataclass(frozen=True, slots=True)
class Round:
    fleet: Fleet
    cluster: Cluster
    settings: Settings
    now: float
    decision: Decision = field(default_factory=Decision)

    def acts_on(self, node: str) -> bool:
        only = self.settings.only
        if not (self.settings.act and (only.labels or only.hosts)):
            return self.settings.act
        state = self.fleet.nodes.get(node)
        return only.matches(node, state.labels if state else {})

    def has_come(self, moment: float) -> bool:
        """If it has not, there will be another round when it does."""
        if moment > self.now:
            self.decision.wake_at = min(moment, self.decision.wake_at or moment)
        return moment <= self.now

    def publish(self, draft: Draft) -> None:
        self.decision.drafts.append(draft)

    def close(self, opened: Event, kind: catalog.Kind[catalog.Note], reason: str = "") -> None:
        self.publish(kind.closing(opened, catalog.Note(reason=reason)))

    def keep_open(
        self, current: Iterable[Event], wanted: Iterable[Draft], closer: catalog.Kind[Any]
    ) -> None:
        """Open, replace and close conditions, so that `current` becomes `wanted`."""
        stale = {event.key: event for event in current}
        for draft in wanted:
            event = stale.pop(draft.key, None)
            if event is None or (event.payload, event.attempt) != (draft.payload, draft.attempt):
                self.publish(replace(draft, expect=event or "absent"))
        for event in stale.values():
            self.close(event, closer)
