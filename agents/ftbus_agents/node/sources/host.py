"""The source for all of a node but its chips' codes. It drives the package `host/`.

Each source of the health file runs in a thread, and hands its reports to the event loop. There the
rule engine grades them, and `node_faults.py` publishes what has changed. The engine's tracks and
the sources' notes are saved as one spool note. So a cursor is never on disk without the faults that
it led to, and what is read twice after a crash is not counted twice.

The agent has this part even without a health file. It then only closes what an earlier run left
open, and serves `ftbus inject`.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ftbus import Change
from ftbus.client.spool import Spool
from ftbus.events.catalog import node
from ftbus.events.catalog.node import Impact, NodeFault, Remedy
from ftbus.events.event import Draft, Event
from ftbus_agents.host.checks import CheckSource
from ftbus_agents.host.engine import INJECTED, FaultChange, RuleEngine, key_of
from ftbus_agents.host.events import EVENTS, EventRules
from ftbus_agents.host.file import HealthFile, read_agents_file, read_health_file
from ftbus_agents.host.local import LocalHost
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.remedies import RemedySettings
from ftbus_agents.host.rules import RuleBook
from ftbus_agents.host.source import HostReport, Symptom, SymptomKind
from ftbus_agents.host.thread import SourceOutcome, SourceThread
from ftbus_agents.node.boot import read_boot_id
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.reloads import reloading
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.node.sources.chips import ChipSource
from ftbus_agents.node.sources.kills import KillReporter
from ftbus_agents.node.sources.node_faults import NodeFaultPublisher, own_faults
from ftbus_agents.node.sources.releases import ReleaseFollower, ReleaseRecord
from ftbus_agents.node.sources.reporter import FaultReporter
from ftbus_agents.node.sources.site_events import LogPlace, SiteEvents
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.simulator import SimulatedHardware

log = logging.getLogger(__name__)

_NOTE = "host"
_PATTERNS = "patterns"  # stands for a source in SOURCE_FAILED, while a site's pattern is too slow
_TICK_S = 1.0
_SAVE_S = 10.0  # the longest that a change waits for the disk, if it has led to no event
_STOP_S = 1.0
_FIRST_VIEW_S = 3.0
_FRESH_INJECTION_S = 30.0


class _SourceNote(msgspec.Struct):
    """A source's own note, and the boot in which it was made."""

    note: Any
    boot_id: str


class _HostNote(msgspec.Struct):
    """All that outlasts a restart."""

    boot_id: str
    # With an empty data folder, only the bus knows which faults await a person or a reboot.
    awaits_bus: bool = True
    tracks: Any = None  # the engine's
    sources: dict[str, _SourceNote] = {}
    places: dict[str, LogPlace] = {}  # those of `SiteEvents`
    site_codes: list[str] = []  # which only a site's pattern or event rule raises
    releases: ReleaseRecord = msgspec.field(default_factory=ReleaseRecord)
    stubborn: dict[str, Any] = {}  # the injections that are to survive a reboot, by their fault


@dataclass(eq=False, kw_only=True)
class _AgentHost(LocalHost):
    """The host as an agent's sources see it, which knows the chips that are being serviced."""

    source: ChipSource

    def resetting(self) -> Collection[int]:
        return self.source.lately_serviced()


@dataclass(eq=False)
class HostHealth:
    """Owns the health file in force, the rule engine, and a thread for each source."""

    settings: AgentSettings
    bus: BusView
    spool: Spool
    conditions: OwnConditions
    reporter: FaultReporter
    chips: ChipSource

    def __post_init__(self) -> None:
        self.file: HealthFile | None = None
        if path := self.settings.health:
            self.file = read_agents_file(path, simulated=self.settings.simulated)
        self._loop = asyncio.get_running_loop()
        saved, boot_id = self.spool.recall(_NOTE), read_boot_id(self.settings)
        self._note = msgspec.convert(saved, _HostNote) if saved else _HostNote(boot_id)
        self._engine = RuleEngine(self.file.rules if self.file else RuleBook([]), self._note.tracks)
        self._host = _AgentHost(
            PatternMatcher(RuleBook([])),
            node=self.settings.node,
            boot_id=boot_id,
            source=self.chips,
            driver=(self.chips.monitor, self._loop),
        )
        self._publisher = NodeFaultPublisher(self.reporter, self.conditions)
        self._kills = KillReporter(self.reporter.bindings, self.spool)
        self._threads: dict[str, SourceThread] = {}
        self._failures: dict[str, str | None] = {}  # of each source that has had its first turn
        self._blind: set[str] = set()  # the sources that can read nothing at all
        self._events: SiteEvents | None = None
        self._following: asyncio.Task[None] | None = None
        self._releases = ReleaseFollower(self.bus, self._engine, self._threads, self._note.releases)
        self._saved_at = 0.0
        self._reload_wanted = asyncio.Event()
        self._bus_seen = asyncio.Event()
        self._tasks: asyncio.TaskGroup | None = None  # set while the sources run

    @property
    def has_looked(self) -> bool:
        """Whether each source has read once, or has failed to, since it was started."""
        return self._tasks is not None and self._threads.keys() <= self._failures.keys()

    @property
    def remedies(self) -> RemedySettings:
        return self.file.remedies if self.file else RemedySettings()

    @property
    def at_most(self) -> Impact | None:
        return self.file.rules.at_most if self.file else None

    def _read_file(self) -> HealthFile:
        """On a reload, a file that has gone is refused. One that has never been there is not."""
        if self.settings.health and self.file and self.file.is_missing:
            return read_agents_file(self.settings.health, simulated=self.settings.simulated)
        return read_health_file(self.settings.health, simulated=self.settings.simulated)

    async def run(self) -> None:
        if self._note.awaits_bus:  # or faults that a person has released would be found again
            with contextlib.suppress(TimeoutError):
                # Not wait_for: before Python 3.12 it can swallow the cancellation of a stop.
                async with asyncio.timeout(_FIRST_VIEW_S):
                    await self._bus_seen.wait()
        try:
            async with asyncio.TaskGroup() as tasks:
                self._tasks = tasks
                self._start()
                tasks.create_task(self._follow_reloads())
                if self.settings.simulated:
                    serve = self.bus.serve(node.NODE_INJECT, self._inject, _FRESH_INJECTION_S)
                    tasks.create_task(serve)
                while True:
                    await asyncio.sleep(_TICK_S)
                    self._tick()
        finally:
            self._stop()

    def _start(self) -> None:
        now, changes = time.time(), []
        self._engine.rules = self._rules(needed=bool(self._engine.sources()))
        if rebooted := self._note.boot_id != self._host.boot_id:
            self._note.boot_id = self._host.boot_id
            changes += self._engine.reboot(now)
        self._put_in_force(changes)
        if rebooted and isinstance(self.settings.chips, SimulatedChips):
            machine = SimulatedHardware(self.settings.chips.folder).machine()
            stubborn, self._note.stubborn = self._note.stubborn.values(), {}
            for injection in map(node.NodeInjection.model_validate, stubborn):
                if machine.spared(injection.survives):
                    self._inject(None, injection)
        self.conditions.reconcile_soon()

    def _rules(self, needed: bool) -> RuleBook:
        """Without a file, the built-in rules are read only if there is a fault to grade."""
        if self.file:
            return self.file.rules
        if needed and not self._engine.rules.builtin:
            return read_health_file(None).rules
        return self._engine.rules

    def _stop(self) -> None:
        self._tasks = None
        threads, deadline = list(self._threads.values()), time.monotonic() + _STOP_S
        for thread in threads:
            thread.stop()
        self._host.matcher.close()
        self._save()
        for thread in threads:  # so that they can end their children
            thread.join(max(0.0, deadline - time.monotonic()))

    # The health file.

    def reload(self) -> None:
        self._reload_wanted.set()

    async def _follow_reloads(self) -> None:
        while self.settings.health:
            await self._reload_wanted.wait()
            self._reload_wanted.clear()
            with reloading(self.conditions, "health file"):
                self.file = await asyncio.to_thread(self._read_file)
                self._put_in_force([])
                self.chips.republish_inventory()  # which has the file's remedies and at_most

    def _watched(self) -> set[str]:
        """Return the sources that can have faults now."""
        names = {plan.name for plan in self.file.plans} if self.file else set()
        if self.file and any(rule.event for rule in self.file.rules.site):
            names.add(EVENTS)
        return (names | {INJECTED}) if self.settings.simulated else names

    def _put_in_force(self, changes: list[FaultChange]) -> None:
        """Start what the file asks for, stop the rest, and close what nothing watches."""
        if self._events:
            self._events.close()
        changes += self._grade_anew()
        if self.file:
            self._restart_sources(self.file)
        else:
            self._note.sources = {}
        self._restart_events()
        self._publish(changes, save=True)
        self.bindings_changed()
        self.bus_changed([])

    def _grade_anew(self) -> list[FaultChange]:
        now, rules, changes = time.time(), self._rules(needed=False), []
        for source in self._engine.sources() - self._watched():
            changes += self._engine.forget(source, now, "the health file no longer has its source")
        codes = {rule.code for rule in rules.site if rule.pattern or rule.event}
        changes += self._engine.set_rules(rules, now, set(self._note.site_codes) - codes)
        self._note.site_codes = sorted(code for code in codes if not rules.is_builtin(code))
        return changes

    def _restart_sources(self, file: HealthFile) -> None:
        """Leave the sources whose settings are the same running, and replace the others."""
        host, plans = self._host, {plan.name: plan for plan in file.plans}
        old_matcher, host.matcher = host.matcher, PatternMatcher(file.rules)
        old_matcher.close()
        host.root, host.known_chips = file.root, self.chips.health.chips
        for name in self._note.sources.keys() - plans.keys():
            del self._note.sources[name]
        for name, thread in list(self._threads.items()):
            if plans.get(name) != thread.plan:
                self._threads.pop(name).stop()
                self._failures.pop(name, None)
                self._blind.discard(name)
                self._releases.start_over()
        for name in plans.keys() - self._threads.keys():
            saved = self._note.sources.get(name, _SourceNote(None, host.boot_id))
            rebooted = saved.boot_id != host.boot_id
            thread = SourceThread(plans[name], host, saved.note, rebooted, self._hand_over)
            self._threads[name] = thread
            thread.start()
        names = ", ".join(sorted(self._watched() - {INJECTED}))
        log.info("the sources of the node's health are: %s", names or "none")

    def _restart_events(self) -> None:
        if self._following:
            self._following.cancel()
        self._events = None
        if EVENTS in self._watched():
            assert self._tasks
            rules = EventRules(self._engine.rules.site, self.settings.node)
            self._events = SiteEvents(self.bus, rules, self._note.places, self._events_read)
            self._following = self._tasks.create_task(self._follow_events(self._events))
        else:
            self._note.places = {}

    # Reports.

    def _hand_over(self, thread: SourceThread, outcome: SourceOutcome) -> None:
        """Have the event loop take an outcome, and wait for that, in a source's thread."""

        async def take() -> None:
            if not thread.stopped:
                self._take(thread.plan.name, outcome)

        if thread.stopped:
            return
        taking = asyncio.run_coroutine_threadsafe(take(), self._loop)
        while not (thread.stopped or taking.done()):
            concurrent.futures.wait([taking], 0.1)
        if taking.done() and not taking.cancelled() and (error := taking.exception()):
            log.error("cannot use the report of %s", thread.plan.name, exc_info=error)
            failure = f"its report is unusable: {error!r}"
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(
                    self._take, thread.plan.name, SourceOutcome(failure=failure)
                )

    def _take(self, name: str, outcome: SourceOutcome) -> None:
        report, changes = outcome.report, []
        if report is None:
            # A source that the host lacks is no failure, unless it is wanted or has faults.
            expected = self._threads[name].plan.required or name in self._engine.sources()
            if outcome.absent and name not in self._failures:
                log.info("this host has no source %s: %s", name, outcome.failure)
            self._set_failure(name, outcome.failure if expected or not outcome.absent else None)
            self._blind.add(name)
        else:
            changes += self._observe(name, report)
            if report.note is not None:
                self._note.sources[name] = _SourceNote(report.note, self._host.boot_id)
            parts = (f"{part}: {why}".removeprefix(": ") for part, why in report.unreadable.items())
            self._set_failure(name, "; ".join(parts) or None)
            self._blind.discard(name)
        for release in outcome.releases:
            changes += self._releases.source_has_read(release, name, report)
        symptoms = report.symptoms if report else ()
        if changes or symptoms:
            self._publish(changes, save=any(symptom.victim for symptom in symptoms))

    def _observe(self, name: str, report: HostReport) -> list[FaultChange]:
        serviced, symptoms = self.chips.lately_serviced(), []
        for symptom in report.symptoms:
            if symptom.victim:
                self._kills.tell(symptom)
            elif not self._is_excused(symptom, serviced):
                symptoms.append(symptom)
        return self._engine.observe(name, replace(report, symptoms=symptoms), time.time())

    def _is_excused(self, symptom: Symptom, serviced: Collection[int]) -> bool:
        """Whether it is the noise of a reset, or was logged before a person released the node."""
        if symptom.kind is SymptomKind.OCCURRED:
            is_old = symptom.time is not None and symptom.time < self._note.releases.latest
            return is_old or symptom.device in serviced
        is_state = symptom.kind is SymptomKind.HOLDS
        return is_state and symptom.device in serviced and not self._engine.is_open(key_of(symptom))

    def _set_failure(self, name: str, failure: str | None) -> None:
        self._failures[name] = failure
        if failure:
            self._publisher.say_failed(name, failure)

    async def _follow_events(self, events: SiteEvents) -> None:
        await self._bus_seen.wait()
        await events.run()

    def _events_read(self, report: HostReport) -> None:
        if self._tasks and ((changes := self._observe(EVENTS, report)) or report.symptoms):
            self._publish(changes)

    def _tick(self) -> None:
        if not (self.file or self._engine.sources() or self._publisher.has_deferred):
            self._publisher.say_restored(())
            return
        self._host.known_chips = self.chips.health.chips
        for name, thread in self._threads.items():
            if why := thread.why_hung():
                self._set_failure(name, why)
                self._blind.add(name)
        failing = {name for name in self._threads if self._failures.get(name, "not yet read")}
        if slow := self._host.matcher.too_slow:
            codes = ", ".join(rule.code for rule in slow)
            self._publisher.say_failed(_PATTERNS, f"too slow, and off until a reload: {codes}")
            failing.add(_PATTERNS)
        self._publisher.say_restored(failing)  # only here, which limits a source that flaps
        if self._events:
            self._events.report()  # so that a condition is seen to last
        changes = self._engine.tick(time.time(), self._failures.keys() - self._blind)
        if changes or self._publisher.has_deferred:
            self._publish(changes)
        if self._releases.needs_time():
            self._follow_releases()
        if time.monotonic() - self._saved_at > _SAVE_S:
            self._save()

    def _publish(self, changes: Iterable[FaultChange], *, save: bool = False) -> None:
        if self._publisher.publish(self._engine.faults(), changes) or save:
            self._save()

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        self._note.tracks = self._engine.save()
        self.spool.remember(_NOTE, msgspec.to_builtins(self._note))

    # What the bus and the other parts of the agent say.

    def bus_changed(self, changes: Sequence[Change]) -> None:
        if not self._bus_seen.is_set() and (state := self.bus.state()):
            self._bus_seen.set()
            if self._note.awaits_bus:  # this is the last moment at which the old inventory is there
                self._adopt_from_bus(state.inventory.boot_id if state.inventory else None)
        if self._tasks:
            self._follow_releases()
        if self._events:
            self._events.bus_changed(changes)

    def _adopt_from_bus(self, last_boot_id: str | None) -> None:
        """Take over the faults of an agent whose data folder is lost. The rest become strays."""
        self._note.awaits_bus, rebooted = False, last_boot_id not in (None, self._host.boot_id)
        for key, fault in own_faults(self.bus.watch.open.values()).items():
            rules = self._engine.rules = self._rules(needed=True)
            source = fault.code if fault.source == CheckSource.name else fault.source
            by_reboot = fault.remedy is Remedy.REBOOT or any(
                "reboot" in rule.closes_by and rule.grade is fault.impact
                for rule in rules.grading(fault.code)
            )
            is_mended = rebooted and by_reboot and fault.closes_by != "probe"
            if source in self._watched() and not (is_mended or self._engine.is_open(key)):
                self._engine.adopt(source, fault, time.time())
        self._publish([], save=True)

    def _follow_releases(self) -> None:
        if changes := self._releases.follow():
            self._publish(changes)

    def bindings_changed(self) -> None:
        if self._threads:
            self._kills.note_processes()

    def close_stray(self, event: Event) -> Draft | None:
        knows_its_faults = self._tasks and not self._note.awaits_bus
        return self._publisher.close_stray(event) if knows_its_faults else None

    def _inject(self, _: Event | None, injection: node.NodeInjection) -> None:
        self._engine.rules = rules = self._rules(needed=True)
        code, component, now = injection.code, injection.component, time.time()
        self._note.stubborn.pop(f"{component} {code}", None)
        if injection.survives and injection.action == "raise":
            self._note.stubborn[f"{component} {code}"] = injection.model_dump(mode="json")
        if injection.action == "clear":
            report = HostReport([Symptom(code, component, SymptomKind.ENDED)])
            self._publish(self._engine.observe(INJECTED, report, now))
            return
        rule = rules.grading(code)[0]
        fault = NodeFault(
            source=INJECTED,
            component=component,
            code=code,
            impact=injection.impact or (rule.grade if rules.knows(code) else Impact.DRAIN),
            remedy=injection.remedy or (Remedy.NONE if injection.impact else rule.remedy),
            description="raised by `ftbus inject`",
            device=injection.device,
            shared=injection.shared,
        )
        self._publish(self._engine.adopt(INJECTED, fault, now))
