"""What one decision knows of the whole fleet, and what it has drafted so far."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.settings import ResetSettings


class Wait(NamedTuple):
    obstacle: catalog.resets.Obstacle
    reason: str
    until: float | None = None


@dataclass(slots=True)
class Turn:
    settings: ResetSettings
    now: float
    act: bool  # False also on a node outside --only
    pause: Wait | None = None
    drafts: list[Draft] = field(default_factory=list)
    wake_at: float = math.inf

    def reached(self, moment: float) -> bool:
        """Every question about the time goes through here, so that no wake-up is forgotten."""
        if self.now >= moment:
            return True
        self.wake_at = min(self.wake_at, moment)
        return False

    def put(
        self,
        kind: catalog.Kind[Any],
        payload: catalog.Payload,
        node: str | None,
        condition: str,
        *,
        cause: str | None,
        replacing: OpenCondition[Any] | None = None,
    ) -> None:
        """Open or replace a condition, unless it has changed since this turn saw it."""
        self.drafts.append(
            kind.draft(
                payload,
                node=node,
                condition=condition,
                cause=cause,
                expect=replacing.event if replacing else "absent",
            )
        )

    def close(
        self,
        opened: OpenCondition[Any],
        reason: str,
        kind: catalog.Kind[catalog.Note] = catalog.resets.RESET_CLOSED,
        cause: Event | None = None,
    ) -> None:
        note = catalog.Note(reason=reason)
        self.drafts.append(kind.closing(opened.event, note, cause=cause.id if cause else None))


def stored(opened: OpenCondition[Any]) -> float:
    return opened.event.stored.timestamp()
