"""Decides when a fault on one chip opens, which level it has, and when it ends.

One stretch of one code on one chip is an episode, and is reported as one `Fault`. It is open while
any of these holds:

- its code is active in the driver;
- it is being shown for a moment, since it was a one-off alarm or is flapping;
- a duration or frequency rule has raised its level, and it has not been clear for long enough.

`FaultEpisode` holds an episode's state, and works out its level from the policy. `ChipHealth`
applies observations and time to a chip's episodes, and counts them for the frequency rules.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ftbus import codes
from ftbus.events.catalog.npu import Chip, Fault, Level, ProbeFailure, Recovery
from ftbus_agents.npu.health.changes import ReportedHealth
from ftbus_agents.npu.observations import Assertion, ChipAlarm, Reading
from ftbus_agents.npu.policy.rules import MOST_TIMES, DurationRule, FrequencyRule, Grade, Policy

FLOOD_REPORT_S = 5.0  # the growing count of a flood is reported this often
SHOWN_S = 5.0  # a one-off or flapping code stays open for this long
_FLAPPING_STARTS = 4  # a code that starts this often within SHOWN_S is flapping
_CRITICAL = 3  # the worst health that the driver gives
# Every reset raises these codes, so during one they are no sign of a fault.
_MASKED_IN_RESET = codes.NETWORK_CODES | {codes.CARD_DROP, codes.UB_PORT_DOWN}
_MILLISECOND = 0.001
_CLEARED_BY_RESET = frozenset(
    {Level.RESTART_REQUEST, Level.RESTART_BUSINESS, Level.FREE_RESTART_NPU, Level.RESTART_NPU}
)

EpisodeTimes = dict[int, list[float]]  # for each code, when its latest episodes were counted
RecoveryReason = Literal["cleared", "reset", "replaced", "forgotten"]


@dataclass(slots=True)
class FaultEpisode:
    """Holds the state of one open fault. Its fields are part of the saved format."""

    code: int
    first: float  # when the code was first seen
    last: float  # when it last started, or had an alarm
    since: float  # when the code last became active, or clear
    active: bool = False  # the driver has the code now
    description: str = ""
    alarms: int = 0  # how many callbacks have raised it
    severity: int | None = None  # the worst that an alarm gave
    health: int | None = None  # the chip's, at the last poll that listed the code
    shown_until: float | None = None  # a one-off or flapping code stays open until then
    one_off: bool = False
    lasted: bool = False  # its duration rule has fired
    repeats: int = 1  # how many episodes are within its frequency rule's window
    repeated: bool = False  # its frequency rule has fired
    # The chip's present state is not known. Until it is read, no time-out raises or ends the fault.
    unconfirmed: bool = False
    reset: bool = False  # the chip has been reset since the code was last seen

    def grade(self, policy: Policy) -> Grade:
        """Return the highest of the code's own level and those of the rules that have fired.

        Once the code has cleared and only a rule keeps the fault open, its own level no longer
        counts.
        """
        raised = [Grade(rule.level, str(rule)) for rule in self._escalations(policy)]
        if raised and not self.active and self.shown_until is None:
            return max(raised)
        own = policy.grade(self.code, self.health if self.severity is None else self.severity)
        return max(own, *raised, key=lambda grade: grade.level) if raised else own

    def isolation(self, policy: Policy) -> FrequencyRule | None:
        """Return the rule that asks for the chip to be isolated, if one has fired."""
        rule = policy.frequency.get(self.code) if self.repeated else None
        return rule if rule and rule.isolates else None

    def duration_rule_fires(self, policy: Policy, now: float) -> bool:
        """Say whether the code has now outlasted a duration rule that has not fired yet."""
        rule = policy.duration.get(self.code)
        is_timed = self.active and not self.lasted
        return bool(rule and is_timed and self._unchanged_for(rule.fault_s, now))

    def expire(self, policy: Policy, now: float) -> bool:
        """End each hold on the fault whose time is up, and say whether the fault is over."""
        if self.shown_until is not None and now >= self.shown_until:
            self.shown_until, self.one_off = None, False
        if self.active:
            return False
        held = False
        for rule in self._escalations(policy):
            cleared_by_reset = self.reset and rule.level in _CLEARED_BY_RESET
            if (hold_s := _hold_s(rule)) is None:
                continue
            if not cleared_by_reset and not self._unchanged_for(hold_s, now):
                held = True
            elif isinstance(rule, DurationRule):
                self.lasted = False
            else:
                self.repeated = False
        return not held and self.shown_until is None

    def deadlines(self, policy: Policy) -> list[float]:
        """Return the times at which this fault can change with no further observation."""
        if self.unconfirmed:
            return []
        if self.active:
            rule = None if self.lasted else policy.duration.get(self.code)
            waits: list[int | None] = [rule.fault_s] if rule else []
        else:
            waits = [_hold_s(rule) for rule in self._escalations(policy)]
        due = [self.since + wait + _MILLISECOND for wait in waits if wait is not None]
        return due if self.shown_until is None else [*due, self.shown_until]

    def _escalations(self, policy: Policy) -> list[DurationRule | FrequencyRule]:
        """Return the rules that have fired and raise the level. An isolating rule does not."""
        rules: list[DurationRule | FrequencyRule] = []
        if self.lasted and (duration := policy.duration.get(self.code)):
            rules.append(duration)
        frequency = policy.frequency.get(self.code) if self.repeated else None
        if frequency and not frequency.isolates:
            rules.append(frequency)
        return rules

    def _unchanged_for(self, seconds: int, now: float) -> bool:
        """Say whether the code has been active, or clear, for more than this long.

        The comparison is strict and in whole milliseconds, as MindCluster's is.
        """
        return round((now - self.since) * 1000) > seconds * 1000


def _hold_s(rule: DurationRule | FrequencyRule) -> int | None:
    """Return how long a rule keeps a fault open after its code has cleared, if it does."""
    return rule.recover_s if isinstance(rule, DurationRule) else rule.release_s


@dataclass(frozen=True, slots=True)
class SavedChip:
    """Holds what of a `ChipHealth` outlives the agent. Its fields are part of the saved format."""

    device: int
    chip: Chip | None
    missing: bool
    episodes: list[FaultEpisode]
    counters: EpisodeTimes


class _FaultReport(NamedTuple):
    """Records when an open fault was last reported, and with which grade and isolation rule."""

    at: float
    grading: tuple[Grade, FrequencyRule | None]


class ChipHealth:
    """Holds one chip's open faults, and the times of its past episodes.

    `NodeHealth` owns one for each physical id. Its methods write their changes to `reported`.
    In them `now` is the present time, and `at` is when something happened, which may be earlier.
    """

    def __init__(self, device: int, policy: Policy, reported: ReportedHealth) -> None:
        self.device = device
        self.chip: Chip | None = None  # an alarm can come before the list of chips
        self.missing = False  # the driver no longer lists the chip
        self.read = False  # it has been read, or found dropped, since the start or maintenance
        self.resetting = False
        self.episodes: dict[int, FaultEpisode] = {}  # the open faults, by code
        self.counters: EpisodeTimes = {}
        self.derived: set[int] = set()  # the active codes that come from ports.py, not the driver
        self.bonded_ports_down: int | None = None  # as of the last poll
        self._policy = policy
        self._reported = reported
        self._masked_failure: ProbeFailure | None = None  # held back until the reset ends
        self._recent_starts: dict[int, deque[float]] = {}
        self._last_reports: dict[int, _FaultReport] = {}
        self._unreported: set[int] = set()  # codes whose count or time has yet to be reported

    def save(self) -> SavedChip:
        episodes = list(self.episodes.values())
        return SavedChip(self.device, self.chip, self.missing, episodes, self.counters)

    def restore(self, saved: SavedChip) -> None:
        """Reopen the faults that an earlier agent saved. They stay open until the chip is read."""
        self.chip, self.missing = saved.chip, saved.missing
        self.counters = {code: times for code, times in saved.counters.items() if times}
        if saved.chip and saved.chip.family == "950":
            self.derived = {
                each.code for each in saved.episodes if each.active
            } & codes.DERIVED_CODES
        for episode in saved.episodes:
            self.episodes[episode.code] = episode
            episode.unconfirmed = True
            # The policy may have been edited while the agent was down.
            episode.lasted &= episode.code in self._policy.duration
            rule = self._policy.frequency.get(episode.code)
            episode.repeated &= rule is not None and not rule.isolates
            self._apply_frequency_rule(episode)
            self._report_fault(episode, episode.last)

    def found(self, chip: Chip, now: float) -> None:
        """Take in the chip's entry in a new inventory."""
        if self.chip and not chip.die_id:
            # The id could not be read this time. Keeping it lets a later swap be noticed.
            chip = chip.model_copy(update={"die_id": self.chip.die_id})
        die_id_changed = chip.die_id != (self.chip.die_id if self.chip else None)
        self.read &= not self.missing
        self.chip, self.missing = chip, False
        if die_id_changed:
            for episode in self.episodes.values():
                self._report_fault(episode, now)

    def alarm(self, alarm: ChipAlarm, now: float) -> None:
        """Take in a fault callback, which raises or clears one code."""
        code = alarm.code
        if self._ignores(code):
            return
        # Alarms may have queued. Timing goes by their own times, so that the wait for
        # a recovery that is next in the queue does not count as part of the fault.
        at = min(alarm.received, now)
        self._advance(code, at, now)
        if alarm.assertion is not Assertion.RECOVER:
            episode = self._activate(code, at, alarm.description, alarm.assertion is Assertion.ONCE)
            episode.alarms += alarm.count
            episode.last = max(episode.last, at)
            episode.severity = max(alarm.severity, episode.severity or 0)
            self._unreported.add(code)
        elif (known := self.episodes.get(code)) and self._trusts_recovery(known):
            self._deactivate(known, at)
        self._advance(code, at, now)

    def reading(self, reading: Reading, now: float) -> None:
        """Take in a poll: the codes that it lists are active, and all others have cleared."""
        if reading.health >= _CRITICAL and not reading.codes:
            # The driver gives this answer when it has lost touch with the chip, so it proves
            # neither a fault nor a recovery.
            reason = "the health is critical, yet no code is listed"
            self.probe_failed(
                ProbeFailure(device=self.device, call="dcmi_get_device_health", reason=reason)
            )
            return
        self.read, self.missing, self._masked_failure = True, False, None
        self._reported.probe_restored(self.device)
        self.bonded_ports_down = reading.bonded_ports_down
        for episode in self.episodes.values():
            if episode.code not in reading.codes and episode.code not in self.derived:
                self._deactivate(episode, now)
                episode.unconfirmed = False
        for code, description in reading.codes.items():
            if not self._ignores(code):
                self._advance(code, now, now)
                self._activate(code, now, description).health = reading.health
        self.tick(now)
        self._drop_old_history(now)

    def has(self, code: int) -> bool:
        return code in self.episodes and self.episodes[code].active

    def is_confirmed(self, *wanted: int) -> bool:
        """Say whether what is known of these codes is the chip's present state."""
        episodes = (self.episodes[code] for code in wanted if code in self.episodes)
        return self.read and not self.resetting and not any(each.unconfirmed for each in episodes)

    def set_derived(self, descriptions: Mapping[int, str], now: float) -> None:
        """Replace the derived codes. The new open before the old end, so there is never a gap."""
        ended, self.derived = self.derived - descriptions.keys(), set(descriptions)
        for code, description in descriptions.items():
            self._activate(code, now, description)
            self._advance(code, now, now)
        for code in ended & self.episodes.keys():
            self._deactivate(self.episodes[code], now)
            self.episodes[code].unconfirmed = False
            self._advance(code, now, now)

    def dropped(self, reason: str, now: float) -> None:
        """Open the card-drop fault, unless the chip is away because ftbus is resetting it."""
        if self.resetting:
            return
        self.read = True
        self._reported.probe_restored(self.device)
        self.mark_unconfirmed()
        self._activate(codes.CARD_DROP, now, reason)
        self._advance(codes.CARD_DROP, now, now)

    def probe_failed(self, failure: ProbeFailure) -> None:
        """Report that the chip cannot be read. During a reset, that waits for the reset's end."""
        if self.resetting:
            self._masked_failure = failure
            return
        self.mark_unconfirmed()
        self._reported.probe_failed(failure)

    def mark_unconfirmed(self) -> None:
        """Keep the open faults as they are until the chip is read again."""
        for episode in self.episodes.values():
            episode.unconfirmed = True

    def begin_reset(self) -> None:
        self.resetting = True
        for episode in self.episodes.values():
            episode.unconfirmed = episode.reset = True

    def end_reset(self) -> None:
        self.resetting = False
        failure, self._masked_failure = self._masked_failure, None
        if failure and not self.missing:  # the driver will not report a lasting failure again
            self.probe_failed(failure)

    def tick(self, now: float) -> None:
        for code in list(self.episodes):
            self._advance(code, now, now)

    def deadlines(self) -> list[float]:
        """Return the times at which `tick` will have something to do."""
        due = [self._last_reports[code].at + FLOOD_REPORT_S for code in self._unreported]
        for episode in self.episodes.values():
            due += episode.deadlines(self._policy)
        return due

    def set_policy(self, policy: Policy, now: float) -> None:
        """Grade the open faults by a new policy. A rule that has changed is applied afresh."""
        old, self._policy = self._policy, policy
        for code, episode in self.episodes.items():
            if policy.duration.get(code) != old.duration.get(code):
                is_timed_again = episode.active and not episode.unconfirmed
                episode.lasted &= code in policy.duration and not is_timed_again
            if policy.frequency.get(code) != old.frequency.get(code):
                episode.repeated = False
                self._apply_frequency_rule(episode)
        self.tick(now)

    def forget_counters(self, now: float) -> None:
        """Forget the past episodes, and end the faults that only a rule was keeping open."""
        self.counters.clear()
        for code, episode in list(self.episodes.items()):
            episode.repeats, episode.repeated = 1, False
            if episode.active or episode.shown_until is not None:
                self._report_fault(episode, now)
            else:
                self._close(code, "forgotten")

    def close_all(self, reason: RecoveryReason) -> None:
        for code in list(self.episodes):
            self._close(code, reason)
        self._reported.probe_restored(self.device)

    def _report_fault(self, episode: FaultEpisode, now: float) -> None:
        """Report the episode as a `Fault`, graded by the policy."""
        code = episode.code
        grade, isolation = episode.grade(self._policy), episode.isolation(self._policy)
        self._last_reports[code] = _FaultReport(now, (grade, isolation))
        self._unreported.discard(code)
        self._reported.fault(
            Fault(
                device=self.device,
                code=codes.format_code(code),
                level=grade.level,
                rule=f"{grade.rule}; {isolation}" if isolation else grade.rule,
                description=episode.description,
                track=codes.track_of(code),
                die_id=self.chip.die_id if self.chip else None,
                count=max(episode.alarms, 1),
                first=episode.first,
                last=episode.last,
                repeats=episode.repeats,
                isolate=isolation is not None,
                isolate_for_s=isolation.release_s if isolation else None,
            )
        )

    def _ignores(self, code: int) -> bool:
        """Say whether the code is never a fault, or is only a side effect of a running reset."""
        masked = self.resetting and code in _MASKED_IN_RESET and code not in self.episodes
        return masked or code in codes.NOT_FAULTS

    def _trusts_recovery(self, episode: FaultEpisode) -> bool:
        """Say whether a recovery callback is enough to clear the fault.

        Only a reading can show that a dropped chip is back, or what a reset or a failed probe has
        left.
        """
        return not (self.resetting or episode.unconfirmed or episode.code == codes.CARD_DROP)

    def _activate(self, code: int, at: float, text: str, one_off: bool = False) -> FaultEpisode:
        """Note that the code was seen at this time, and open an episode if it has none."""
        episode = self.episodes.get(code)
        if episode is None:
            episode = self.episodes[code] = FaultEpisode(code, first=at, last=at, since=at)
        if not (episode.active or episode.one_off):
            episode.last = max(episode.last, at)
            self._recent_starts.setdefault(code, deque(maxlen=_FLAPPING_STARTS)).append(at)
            self._unreported.add(code)
            if code not in self._policy.duration:
                self._count_episode(episode, at)
        if not episode.active:
            episode.active, episode.since = not one_off, at
        if one_off:
            episode.one_off, episode.shown_until = True, at + SHOWN_S
        episode.description = episode.description or text
        episode.unconfirmed = False
        episode.reset = self.resetting
        return episode

    def _deactivate(self, episode: FaultEpisode, at: float) -> None:
        """Note that the code cleared at this time. `_advance` decides whether the fault ends."""
        if not episode.active:
            return
        if not episode.unconfirmed:
            self._apply_duration_rule(episode, at)
        episode.active, episode.since = False, at
        starts = self._recent_starts.get(episode.code)
        if starts and len(starts) == _FLAPPING_STARTS and at - starts[0] < SHOWN_S:
            episode.shown_until = at + SHOWN_S

    def _advance(self, code: int, at: float, now: float) -> None:
        """Apply the time-outs up to `at`, and report what is due."""
        episode = self.episodes.get(code)
        if episode is None:
            return
        if not episode.unconfirmed:
            self._apply_duration_rule(episode, at)
            if episode.expire(self._policy, at):
                self._close(code, "reset" if episode.reset else "cleared")
                return
        self._report_if_due(episode, now)

    def _report_if_due(self, episode: FaultEpisode, now: float) -> None:
        """Report a new level at once, and a new count or time at most once in FLOOD_REPORT_S."""
        code, last = episode.code, self._last_reports.get(episode.code)
        grading = episode.grade(self._policy), episode.isolation(self._policy)
        too_soon = last and last.at <= now < last.at + FLOOD_REPORT_S
        if not last or last.grading != grading or (code in self._unreported and not too_soon):
            self._report_fault(episode, now)

    def _close(self, code: int, reason: RecoveryReason) -> None:
        episode, name = self.episodes.pop(code), codes.format_code(code)
        del self._last_reports[code]
        self._unreported.discard(code)
        shown = self._reported.faults[self.device, name]
        if episode.alarms > shown.count:  # report a flood's final count before it ends
            final = shown.model_copy(update={"count": episode.alarms, "last": episode.last})
            self._reported.fault(final)
        self._reported.recovery(Recovery(device=self.device, code=name, reason=reason))

    def _apply_duration_rule(self, episode: FaultEpisode, at: float) -> None:
        if not episode.duration_rule_fires(self._policy, at):
            return
        episode.lasted = True
        counted = self.counters.get(episode.code)
        # A change of policy can make the rule fire again for a stretch that is already counted.
        if not counted or counted[-1] < episode.since:
            self._count_episode(episode, at)

    def _count_episode(self, episode: FaultEpisode, at: float) -> None:
        """Count the episode towards its code's frequency rule."""
        times = self.counters.setdefault(episode.code, [])
        times.append(at)
        del times[:-MOST_TIMES]
        self._apply_frequency_rule(episode)

    def _apply_frequency_rule(self, episode: FaultEpisode) -> None:
        """Count the code's episodes within the rule's window, and fire it if they are enough."""
        rule = self._policy.frequency.get(episode.code)
        times = self.counters.get(episode.code)
        episode.repeats = 1
        if rule and times and times[-1] >= episode.first:
            episode.repeats = sum(times[-1] - each <= rule.window_s for each in times)
            episode.repeated |= episode.repeats >= rule.times
        self._unreported.add(episode.code)

    def _drop_old_history(self, now: float) -> None:
        """Forget the starts and episodes that are too old to matter to any rule."""
        for code, starts in list(self._recent_starts.items()):
            if now - starts[-1] > SHOWN_S:
                del self._recent_starts[code]
        for code in self.counters.keys() - self.episodes.keys():
            rule = self._policy.frequency.get(code)
            if rule is None or now - self.counters[code][-1] > rule.window_s:
                del self.counters[code]
