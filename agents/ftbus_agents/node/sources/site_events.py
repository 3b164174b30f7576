"""The source for a site's own events about this node. `host/events.py` says which of them count.

Open conditions come from the agent's watch of its node. One-off events come from a subscription
for each rule, which goes on from its place in the log after a restart.
"""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from ftbus import Change, Event, EventsMissed, Subscription
from ftbus_agents.host.engine import TRACKS_PER_SOURCE
from ftbus_agents.host.events import EventRules, may_grade, symptom_of
from ftbus_agents.host.rules import HealthRule
from ftbus_agents.host.source import HostReport, Symptom
from ftbus_agents.node.busview import BusView

_LOOK_BACK_S = 86400.0
_EVENTS_AT_ONCE = 100


class LogPlace(msgspec.Struct, frozen=True):
    """How far a subscription has read. The time serves if the bus has another log by then."""

    stored: float
    log: str | None = None
    seq: int = 0


@dataclass(eq=False)
class SiteEvents:
    """Holds the symptoms of the open conditions that match a rule, and each filter's place."""

    bus: BusView
    rules: EventRules
    places: dict[str, LogPlace]  # by filter. The owner saves them together with the faults.
    on_report: Callable[[HostReport], None]

    def __post_init__(self) -> None:
        self._holding: list[Symptom] | None = None  # None until the bus has been seen
        self._occurred: list[Symptom] = []

    async def run(self) -> None:
        """Follow the one-off events. The bus must have been reached, since it gives the time."""
        now, filters = self.bus.connection.now(), self.rules.subscriptions()
        for unused in self.places.keys() - filters.keys():
            del self.places[unused]
        async with asyncio.TaskGroup() as tasks:
            for filter, rule in filters.items():
                self.places.setdefault(filter, LogPlace(now))
                tasks.create_task(self._follow(filter, rule))

    async def _follow(self, filter: str, rule: HealthRule) -> None:
        connection, begun = self.bus.connection, self.places[filter]
        start = datetime.fromtimestamp(
            max(begun.stored - 1e-3, connection.now() - _LOOK_BACK_S), UTC
        )
        async with Subscription(connection, filter, start, None, True) as events:
            while True:
                with contextlib.suppress(EventsMissed):
                    event = await anext(events)
                    is_new = self.bus.log_id != begun.log or event.seq > begun.seq
                    if is_new and event.condition is None and self.rules.rule_for(event) is rule:
                        self._take(event, rule, filter)
                    if event.seq % _EVENTS_AT_ONCE == 0 or len(self._occurred) >= _EVENTS_AT_ONCE:
                        await asyncio.sleep(0)  # `anext` does not pause while events are waiting

    def _take(self, event: Event, rule: HealthRule, filter: str) -> None:
        if not self._occurred:
            asyncio.get_running_loop().call_soon(self.report)
        self._occurred.append(symptom_of(event, rule, self.bus.local_time(event)))
        self.places[filter] = LogPlace(event.stored.timestamp(), self.bus.log_id, event.seq)

    def bus_changed(self, changes: Sequence[Change]) -> None:
        touched = (event for each in changes for event in (each.event, each.previous) if event)
        if self.bus.watch.current and (self._holding is None or any(map(may_grade, touched))):
            events = self.bus.watch.open.values()
            graded = [(event, rule) for event in events if (rule := self.rules.rule_for(event))]
            graded.sort(key=lambda each: each[1].grade, reverse=True)
            self._holding = [
                symptom_of(event, rule, self.bus.local_time(event))
                for event, rule in graded[: TRACKS_PER_SOURCE // 2]
            ]
            self.report()
        elif not self.bus.watch.current:
            self._holding = None

    def report(self) -> None:
        """Report what has occurred, and what holds. While the bus is away, all stays as it was."""
        occurred, self._occurred = self._occurred, []
        if self.bus.watch.current and self._holding is not None:
            self.on_report(HostReport([*occurred, *self._holding]))
        elif occurred:
            self.on_report(HostReport(occurred, skipped=[""]))

    def close(self) -> None:
        """Report what has been read, and nothing more after that."""
        self.report()
        self._holding = None
