"""One pass of a controller's decisions, with no I/O: the fleet and the time in, drafts out."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.state import Fleet, OpenCondition


@dataclass(slots=True)
class Decision:
    """The events that a pass wants published, in order, and when the next pass is due."""

    drafts: list[Draft] = field(default_factory=list)
    wake_at: float | None = None  # on the bus's clock; None: only when something changes


class Controller(Protocol):
    """A controller's decisions. The live loop, the simulations and the backtest all drive this."""

    def hear(self, event: Event) -> None:
        """Take note of an event, between two passes.

        It is called for each change to the fleet, though maybe not for one of the `ROUTINE_KINDS`.
        """

    def decide(self, fleet: Fleet, now: float) -> Decision:
        """Make one pass.

        Before the next, `fleet` must show the drafts that were stored. Those that were not are
        drafted again, if they still apply.
        """


@dataclass(slots=True)
class ReconcilePass:
    """What one pass looks at, and what it has decided so far.

    Every draft made here expects its condition to be as this pass saw it. So the broker refuses a
    decision that was made on an outdated view.
    """

    fleet: Fleet
    now: float
    decision: Decision = field(default_factory=Decision, kw_only=True)

    def reached(self, moment: float) -> bool:
        """Return whether that time has come. If not, there will be another pass when it does.

        Every question about the time goes through here, so that no wake-up is forgotten.
        """
        if moment > self.now:
            self.decision.wake_at = min(moment, self.decision.wake_at or moment)
        return moment <= self.now

    def publish(self, draft: Draft) -> None:
        if draft.expect == "absent" and (stray := self._stray_event(draft)):
            draft = replace(draft, expect=stray)
        self.decision.drafts.append(draft)

    def _stray_event(self, draft: Draft) -> Event | None:
        """Return a malformed event, or one of another kind, that has taken the draft's name.

        The draft would conflict with it in every pass, so it replaces it. A controller's own event
        is never stray: a newer release may have written it.
        """
        if (key := draft.key) is None:
            return None
        held = self.fleet.conditions.get(key)
        event = held.event if held and held.kind != draft.name else self.fleet.unreadable.get(key)
        return event if event and event.role != "controller" else None

    def put(self, draft: Draft, replacing: OpenCondition[Any] | None = None) -> None:
        """Open a condition that is not open, or replace one that is."""
        fields: dict[str, Any] = {
            **vars(draft),
            "expect": replacing.event if replacing else "absent",
        }
        self.publish(Draft(**fields))  # `replace` is much slower

    def close(
        self,
        opened: Event,
        kind: catalog.Kind[catalog.Note],
        reason: str = "",
        cause: Event | None = None,
    ) -> None:
        note = catalog.Note(reason=reason)
        self.publish(kind.closing(opened, note, cause=cause.id if cause else None))

    def keep_open(
        self,
        current: Iterable[OpenCondition[Any]],
        wanted: Iterable[Draft],
        closer: catalog.Kind[catalog.Note],
    ) -> None:
        """Open, replace and close conditions, so that `current` becomes `wanted`."""
        if not (current or wanted):  # as it mostly is
            return
        unwanted = {each.event.key: each for each in current}
        for draft in wanted:
            old = unwanted.pop(draft.key, None)
            if not old or (old.event.payload, old.event.attempt) != (draft.payload, draft.attempt):
                self.put(draft, replacing=old)
        for each in unwanted.values():
            self.close(each.event, closer)
