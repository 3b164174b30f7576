"""Follows the releases by which a person closes faults of the node.

A release is a condition on the bus. Each source is told of it and reads the host again, and only
then do its faults close, so that one whose cause remains never lets a job onto the node. A release
counts once, through restarts too.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from ftbus.events.catalog import operators, resets
from ftbus_agents.host.engine import INJECTED, FaultChange, Release, RuleEngine
from ftbus_agents.host.events import EVENTS
from ftbus_agents.host.source import HostReport
from ftbus_agents.host.thread import SourceThread
from ftbus_agents.node.busview import BusView


class ReleaseRecord(msgspec.Struct):
    """What must be remembered of releases."""

    done: list[str] = []  # the ids of those that are open on the bus, and are dealt with
    latest: float = 0.0  # when the whole node was last released


@dataclass(eq=False)
class ReleaseFollower:
    """Holds, for each release that is under way, the sources that have yet to read again."""

    bus: BusView
    engine: RuleEngine
    threads: Mapping[str, SourceThread]  # a live view
    record: ReleaseRecord  # the owner saves it together with the faults

    def __post_init__(self) -> None:
        self._waiting: dict[str, set[str]] = {}  # by the release's id

    def follow(self) -> list[FaultChange]:
        """Give each new release to every source, and close the faults of those that cannot read."""
        record, now, changes = self.record, time.time(), []
        record.latest = min(record.latest, now)  # the clock may have been set back
        if not self.bus.watch.current:
            return []
        releases = {release.id: release for release in self._open_releases()}
        record.done = [each for each in record.done if each in releases]
        self._waiting = {each: names for each, names in self._waiting.items() if each in releases}
        for release in releases.values():
            if release.id in record.done:
                continue
            if release.id not in self._waiting:
                self._begin(release)
            for name in list(self._waiting[release.id]):
                if (thread := self.threads.get(name)) is None:  # its states come from the bus
                    changes += self.source_has_read(release, name, HostReport())
                elif thread.why_hung():
                    changes += self.source_has_read(release, name, None)
        return changes

    def needs_time(self) -> bool:
        """Whether `follow` may have work although the bus has not changed: a source can hang."""
        return bool(self._waiting) or self.record.latest > time.time()

    def _open_releases(self) -> Iterator[Release]:
        for event, _ in self.bus.open(resets.NODE_PARDONED):
            yield Release(event.id, self.bus.local_time(event))
        for event, pardon in self.bus.open(operators.FAULT_PARDONED):
            if pardon.code is not None and pardon.component is not None:
                yield Release(event.id, self.bus.local_time(event), (pardon.code, pardon.component))
            elif pardon.device is not None:
                yield Release(event.id, self.bus.local_time(event), device=pardon.device)

    def _begin(self, release: Release) -> None:
        self._waiting[release.id] = {*self.threads, EVENTS, INJECTED}
        if release.only is None and release.device is None:
            self.record.latest = release.time
        for name, thread in self.threads.items():
            thread.pardon(release, self.engine.covered_by(release, name))

    def source_has_read(
        self, release: Release, source: str, report: HostReport | None
    ) -> list[FaultChange]:
        """Close one source's faults. With no report, it could read nothing."""
        if waiting := self._waiting.get(release.id):
            waiting.discard(source)
            if not waiting:
                del self._waiting[release.id]
                self.record.done.append(release.id)
        unreadable = report.unreadable if report else None
        return self.engine.pardon(release, source, time.time(), unreadable)

    def start_over(self) -> None:
        """A source has been replaced, so what is under way must be given to all of them again."""
        self._waiting.clear()
