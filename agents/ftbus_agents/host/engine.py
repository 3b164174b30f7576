"""Turns symptoms into faults by the rules, and closes those faults again. It does no I/O.

The engine has one *track* for each code and component that it has seen lately. A track gathers
*evidence*: occurrences with their times, readings in a row, and how long the trouble has lasted.
Its fault opens when the evidence satisfies a rule, and that evidence is then kept. So the impact
does not fall as a window moves on, and other rules can judge the same evidence after a reload.

A state that still holds is never closed, whatever the rule says and whoever asks. Closing it would
only let a job onto the node before the next reading opened it again.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from ftbus.cli.text import shorten, span
from ftbus.events.catalog.node import ClosesBy, Impact, NodeFault, Remedy
from ftbus_agents.host.rules import HealthRule, RuleBook
from ftbus_agents.host.source import HostReport, Symptom, SymptomKind

FaultKey = tuple[str, str]  # a code and a component
_Occurrences = list[tuple[float, int]]

INJECTED = "inject"  # the source of the faults that `ftbus inject` raises
LONGEST_CODE = 64
TRACKS_PER_SOURCE = 256
_LONGEST_COMPONENT = 200
_LONGEST_DESCRIPTION = 500
_TIMES_KEPT = 64
_MOST = 2**53  # of a count, which a broken counter could take past what an event can carry


@dataclass(frozen=True, slots=True)
class FaultChange:
    """A fault has opened or has been graded anew, or with `closed_because` it has closed."""

    time: float
    fault: NodeFault
    closed_because: str | None = None


@dataclass(frozen=True, slots=True)
class Release:
    """A person has released the node, or `only` one of its faults, or those of one chip."""

    id: str
    time: float
    only: FaultKey | None = None
    device: int | None = None


class _Evidence(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was known of a track at one moment."""

    ages: list[_Occurrences] = []  # for each source: how long ago it occurred, and how often
    readings: int = 0
    lasted_s: float = 0.0
    own: Impact | None = None  # this and `at_most` are the symptom's `impact` and `at_most`
    at_most: Impact | None = None
    proven: Impact | None = None  # it stands for lost evidence that had led to this impact

    def satisfies(self, rule: HealthRule) -> bool:
        if self.proven is not None:
            return rule.grade <= self.proven
        count = max(self.count_within(rule.window or math.inf), self.readings)
        return count >= rule.count and self.lasted_s >= (rule.lasts or 0)

    def count_within(self, window_s: float) -> int:
        """Take the highest of the sources' counts, since two may have seen the same errors."""
        counts = (sum(count for age, count in ages if age <= window_s) for ages in self.ages)
        return max(counts, default=0)


class _Track(msgspec.Struct, omit_defaults=True):
    """All that the engine remembers of one code on one component."""

    code: str
    component: str
    source: str
    last: float  # when it was last seen
    description: str = ""
    device: int | None = None
    shared: str | None = None
    own: Impact | None = None
    at_most: Impact | None = None
    times: dict[str, _Occurrences] = {}  # by source: when it occurred, and how often
    since: float | None = None  # when it began; None once it has ended
    holds: bool = False  # it is a state, and its source's last reading had it
    latched: bool = False
    part: str | None = None  # where that state was read, if that is known
    readings: int = 0
    rebooted: bool = False  # the node has booted since the state was last read
    # The rest is set only while its fault is open.
    evidence: _Evidence | None = None
    impact: Impact | None = None
    remedy: Remedy = Remedy.NONE
    at_worst: bool = False  # no more evidence could change its rule
    first: float | None = None
    count: int = 0

    @property
    def key(self) -> FaultKey:
        return self.code, self.component


class RuleEngine:
    """Holds the tracks of one node. Each method takes the time, and returns what has changed.

    With `snapshot`, a state counts as having lasted: a saved file has just one reading of it.
    """

    def __init__(self, rules: RuleBook, saved: Any = None, *, snapshot: bool = False) -> None:
        self.rules = rules
        self._snapshot = snapshot
        self._tracks = {each.key: each for each in msgspec.convert(saved or [], list[_Track])}
        self._changes: list[FaultChange] = []

    def save(self) -> Any:
        return msgspec.to_builtins(list(self._tracks.values()))

    def faults(self) -> dict[FaultKey, NodeFault]:
        """Return the open faults, in the order in which they were first seen."""
        return {key: self._fault(track) for key, track in self._tracks.items() if track.evidence}

    def sources(self) -> set[str]:
        """Return the sources of all tracks, with an open fault or not."""
        return {track.source for track in self._tracks.values()}

    def is_open(self, key: FaultKey) -> bool:
        return key in self._tracks and self._tracks[key].evidence is not None

    def covered_by(self, release: Release, source: str) -> list[FaultKey]:
        """Return what a source had seen before a release, and the person may have mended."""
        return [
            track.key
            for track in self._of(source)
            if release.only in (None, track.key)
            and release.device in (None, track.device)
            and min(track.last, track.since or math.inf) <= release.time
        ]

    # What sources report.

    def observe(self, source: str, report: HostReport, now: float) -> list[FaultChange]:
        """Take in a report. The states of that source which it leaves out have ended."""
        holding: set[FaultKey] = set()
        for symptom in report.symptoms:
            key, at = key_of(symptom), now if symptom.time is None else min(symptom.time, now)
            if symptom.victim or (symptom.kind is SymptomKind.HOLDS and key in holding):
                continue
            if track := self._tracks.get(key):
                self._advance(track, at)
            if symptom.kind is SymptomKind.ENDED:
                if (track := self._tracks.get(key)) and (track.source == source or not track.holds):
                    holding.discard(key)
                    self._end(track, at)
            elif symptom.kind is SymptomKind.HOLDS:
                holding.add(key)
                self._hold(self._track_for(source, key, symptom, at), source, symptom, at, now)
            elif symptom.count > 0:
                track = self._track_for(source, key, symptom, at)
                self._add_occurrence(track, source, min(symptom.count, _MOST), at)
                self._grade(track, at)
        unread = {*report.unreadable, *report.skipped}
        for track in self._of(source):
            unknown = bool(unread) if track.part is None else track.part in unread
            if track.holds and track.key not in holding and not unknown:
                self._end(track, now)
        return self.tick(now, [source])

    def _track_for(self, source: str, key: FaultKey, symptom: Symptom, at: float) -> _Track:
        """Return the symptom's track, with what the symptom says of it."""
        if (track := self._tracks.get(key)) is None:
            self._make_room(source, at)
            track = self._tracks[key] = _Track(*key, source, at)
        # A state belongs to the source that can tell when it ends, and a fault to its first finder.
        if not track.holds and (symptom.kind is SymptomKind.HOLDS or not track.evidence):
            track.source = source
        if track.source != source:
            return track
        if (track.own, track.at_most) != (symptom.impact, symptom.at_most):
            worst_before = self._grading(track)[0].grade
            track.own, track.at_most = symptom.impact, symptom.at_most
            if track.holds and self._grading(track)[0].grade > worst_before:
                track.readings, track.since = 0, at  # a warning's readings prove nothing worse
        track.description = shorten(symptom.description, _LONGEST_DESCRIPTION)
        track.device, track.latched = symptom.device, symptom.latched
        track.shared = symptom.shared and shorten(symptom.shared, _LONGEST_COMPONENT)
        return track

    def _hold(self, track: _Track, source: str, symptom: Symptom, began: float, now: float) -> None:
        if track.source != source:
            return
        if not track.holds:
            self._add_occurrence(track, source, 1, began)
        track.holds, track.rebooted, track.part, track.last = True, False, symptom.part, now
        track.since = began if track.since is None else track.since
        track.readings = max(1, track.readings + min(symptom.count, 1))
        self._grade(track, now)

    def _add_occurrence(self, track: _Track, source: str, count: int, at: float) -> None:
        track.last = at = max(track.last, at)
        track.since = at if track.since is None else track.since
        track.count = min(track.count + count * (source == track.source), _MOST)
        times = track.times.setdefault(source, [])
        times.append((at, count))
        if len(times) > _TIMES_KEPT:
            # Join the closest neighbours under the earlier time, which can only lower a count.
            gaps = sorted(range(len(times) - 1), key=lambda i: times[i + 1][0] - times[i][0])
            for index in sorted(gaps[: _TIMES_KEPT // 2], reverse=True):
                times[index] = times[index][0], times[index][1] + times.pop(index + 1)[1]

    def _end(self, track: _Track, at: float) -> None:
        closes_by = self._closes_by(track)
        track.holds, track.readings, track.since = False, 0, None
        if track.rebooted and "reboot" in closes_by:
            self._drop(track, at, "the node has rebooted")
        elif "probe" in closes_by:
            self._close(track, at, "it has ended")  # its occurrences still count, as for a flap
        track.rebooted = False

    # Grading.

    def _grading(self, track: _Track) -> tuple[HealthRule, ...]:
        return self.rules.grading(track.code, track.own, track.at_most)

    def _rule_for(self, track: _Track, evidence: _Evidence | None) -> HealthRule | None:
        """Return the worst rule that the evidence satisfies."""
        if evidence is None:
            return None
        rules = self.rules.grading(track.code, evidence.own, evidence.at_most)
        if track.source == INJECTED:
            reboot = ("reboot",) if track.remedy is Remedy.REBOOT else ()
            given = {"impact": evidence.proven, "remedy": track.remedy}
            return rules[0].model_copy(update=given | {"closes_by": (*reboot, "person", "probe")})
        if evidence.proven:  # of several rules with that impact, the remedy tells which it was
            rules = tuple(sorted(rules, key=lambda r: (r.grade, r.remedy is track.remedy))[::-1])
        return next(filter(evidence.satisfies, rules), rules[-1] if evidence.proven else None)

    def _evidence(self, track: _Track, at: float) -> _Evidence:
        ages = [[(at - time, count) for time, count in each] for each in track.times.values()]
        if self._snapshot and track.holds:
            return _Evidence(ages, _MOST, float(_MOST), track.own, track.at_most)
        lasted_s = 0.0 if track.since is None else at - track.since
        return _Evidence(ages, track.readings, lasted_s, track.own, track.at_most)

    def _grade(self, track: _Track, at: float) -> None:
        """Open or worsen the fault if the evidence is enough, or follow its source's grade."""
        kept = track.evidence
        same_grade = kept and (kept.own, kept.at_most) == (track.own, track.at_most)
        if (same_grade and track.at_worst) or track.source == INJECTED:
            return  # the quick way through a flood
        evidence = self._evidence(track, at)
        rule = self._rule_for(track, evidence)
        if rule is None:
            return
        if same_grade:
            rules = self._grading(track)
            replaces = rule in rules[: rules.index(self._rule_for(track, kept))]
        else:  # Only a state can get better. A milder occurrence does not undo a worse one.
            replaces = track.impact is None or rule.grade > track.impact or track.holds
        if replaces:
            track.evidence = evidence
            self._apply(track, rule, at)

    def _apply(self, track: _Track, rule: HealthRule, at: float) -> None:
        assert track.evidence
        track.at_worst = rule == self._grading(track)[0]
        if track.impact is None:
            track.count = min(max(1, track.evidence.count_within(rule.window or 0)), _MOST)
        if track.impact is None or rule.grade > track.impact:
            track.first = at  # a worse impact is a new episode for those who react
        if (track.impact, track.remedy) != (rule.grade, rule.remedy):
            track.impact, track.remedy = rule.grade, rule.remedy
            self._changes.append(FaultChange(at, self._fault(track)))

    def _fault(self, track: _Track) -> NodeFault:
        assert track.impact is not None
        rule = self._rule_for(track, track.evidence) or self._grading(track)[0]
        by_probe = track.holds and not track.latched and "probe" in rule.closes_by
        return NodeFault(
            source=track.source.partition("/")[0],
            component=track.component,
            code=track.code,
            impact=track.impact,
            remedy=track.remedy,
            description=track.description,
            advice=rule.advice,
            closes_by="probe" if by_probe else rule.closes_by[0],
            device=track.device,
            shared=track.shared or rule.shared,
            count=track.count,
            first=track.first,
        )

    # Closing.

    def _closes_by(self, track: _Track) -> tuple[ClosesBy, ...]:
        rule = self._rule_for(track, track.evidence) or self._grading(track)[0]
        return (*rule.closes_by, "reboot") if rule.remedy is Remedy.REBOOT else rule.closes_by

    def _close(self, track: _Track, at: float, reason: str) -> None:
        if track.evidence:
            self._changes.append(FaultChange(at, self._fault(track), reason))
        track.evidence = track.impact = track.first = None
        track.remedy, track.count = Remedy.NONE, 0

    def _drop(self, track: _Track, at: float, reason: str) -> None:
        """Close the fault, and forget what was counted."""
        self._close(track, at, reason)
        del self._tracks[track.key]

    def tick(self, now: float, sources: Collection[str]) -> list[FaultChange]:
        """Let time pass for these sources. One that cannot read cannot vouch for a quiet time."""
        for track in list(self._tracks.values()):
            if (ahead_s := track.last - now) > 0:  # the clock has been set back
                track.last, track.since = now, track.since and track.since - ahead_s
                for times in track.times.values():
                    times[:] = [(time - ahead_s, count) for time, count in times]
            if track.source in sources:
                self._advance(track, now)
        return self._take_changes()

    def _advance(self, track: _Track, now: float) -> None:
        if track.holds:
            return  # only a reading says that a state has lasted
        rules = self._grading(track)
        waits = (
            sorted(rule.lasts for rule in rules if rule.lasts) if track.since is not None else ()
        )
        for wait_s in waits:
            assert track.since is not None
            # The microsecond keeps rounding from making the time that it has lasted too short.
            if track.last <= (due := track.since + wait_s + 1e-6) <= now + 1e-6:
                if self._close_if_quiet(track, due):
                    break
                self._grade(track, due)
        self._close_if_quiet(track, now)
        if track.evidence is None:
            needed_s = max(*(rule.window or 0 for rule in rules), *waits, 0)
            if now - track.last > needed_s or not (needed_s or track.since):
                del self._tracks[track.key]

    def _close_if_quiet(self, track: _Track, now: float) -> bool:
        rule = self._rule_for(track, track.evidence)
        if not (rule and rule.quiet_s and now >= track.last + rule.quiet_s):
            return False
        self._close(track, track.last + rule.quiet_s, f"it was not seen for {span(rule.quiet_s)}")
        track.since = None
        return True

    def reboot(self, now: float) -> list[FaultChange]:
        """Close what a reboot ends. A state stays open until its source has read it again."""
        for track in list(self._tracks.values()):
            track.readings, track.since, track.rebooted = 0, None, track.holds
            if not track.holds and "reboot" in self._closes_by(track):
                self._drop(track, now, "the node has rebooted")
        return self._take_changes()

    def pardon(
        self, release: Release, source: str, now: float, unreadable: Collection[str] | None = ()
    ) -> list[FaultChange]:
        """Close what a person has released, once the source has read the host again.

        What has occurred since the release stays. So does a state that holds, unless its part is
        `unreadable`. None says that the whole source is.
        """
        for track in map(self._tracks.__getitem__, self.covered_by(release, source)):
            if track.holds:
                mended = unreadable is None or (
                    bool(unreadable) and track.part in (None, *unreadable)
                )
            else:
                mended = track.last <= release.time
            if mended:
                self._drop(track, now, "a person has released the node")
        return self._take_changes()

    def forget(self, source: str, now: float, reason: str) -> list[FaultChange]:
        for track in self._of(source):
            self._drop(track, now, reason)
        return self._take_changes()

    def set_rules(self, rules: RuleBook, now: float, removed: Collection[str]) -> list[FaultChange]:
        """Judge each open fault by other rules. The faults of the `removed` codes close."""
        for track in list(self._tracks.values()):
            if track.code in removed and track.source != INJECTED:
                self._drop(track, now, "its rule has been removed")
        self.rules = rules
        for track in list(self._tracks.values()):
            if rule := self._rule_for(track, track.evidence):
                self._apply(track, rule, now)
            else:
                self._close(track, now, "the new rules do not make it a fault")
        return self._take_changes()

    def adopt(self, source: str, fault: NodeFault, now: float) -> list[FaultChange]:
        """Open a fault without evidence: one that only the bus remembers, or an injected one."""
        key = shorten(fault.code, LONGEST_CODE), shorten(fault.component, _LONGEST_COMPONENT)
        if key not in self._tracks:
            self._make_room(source, now)
        # A source's own grade is not on the bus, so the impact stands in for it until a reading.
        graded = any(rule.grade is fault.impact for rule in self.rules.grading(key[0]))
        own = None if graded else fault.impact
        track = self._tracks[key] = _Track(*key, source, now, own=own, device=fault.device)
        track.description = shorten(fault.description, _LONGEST_DESCRIPTION)
        track.shared = fault.shared and shorten(fault.shared, _LONGEST_COMPONENT)
        track.holds = fault.closes_by == "probe" and source != INJECTED
        track.evidence = _Evidence(own=own, proven=fault.impact)
        track.impact, track.remedy = fault.impact, fault.remedy
        track.first, track.count = fault.first or now, fault.count
        self._changes.append(FaultChange(now, self._fault(track)))
        return self._take_changes()

    def _make_room(self, source: str, at: float) -> None:
        """Keep a source within its limit, by forgetting a quarter of its tracks, mildest first."""
        if (
            len(self._tracks) >= TRACKS_PER_SOURCE
            and len(tracks := self._of(source)) >= TRACKS_PER_SOURCE
        ):
            tracks.reverse()  # of equal faults, those that have been told of already stay
            tracks.sort(key=_importance)
            for track in tracks[: TRACKS_PER_SOURCE // 4]:
                self._drop(track, at, "its source has too many faults to follow them all")

    def _of(self, source: str) -> list[_Track]:
        return [track for track in self._tracks.values() if track.source == source]

    def _take_changes(self) -> list[FaultChange]:
        changes, self._changes = self._changes, []
        return changes


_IMPACTS = {impact: position for position, impact in enumerate(Impact)}


def _importance(track: _Track) -> tuple[float, float]:
    return (-1, track.last) if track.impact is None else (_IMPACTS[track.impact], 0)


def key_of(symptom: Symptom) -> FaultKey:
    return shorten(symptom.code, LONGEST_CODE), shorten(symptom.component, _LONGEST_COMPONENT)


def worst_first(faults: Iterable[NodeFault]) -> list[NodeFault]:
    return sorted(faults, key=lambda fault: -_IMPACTS[fault.impact])
