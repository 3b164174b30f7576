"""The faults and counters of one chip."""

from collections import deque
from typing import Literal

from ftbus.events.catalog.npu import Chip, Fault, ProbeFailure, Recovery
from ftbus_agents.npu.health.episode import Episode
from ftbus_agents.npu.health.report import Report
from ftbus_agents.npu.observations import Alarm, Assertion, Reading
from ftbus_agents.npu.policy.codes import CARD_DROP, NETWORK_CODES, NOT_FAULTS, format_code
from ftbus_agents.npu.policy.rules import MOST_TIMES, Policy

# A flood is reported this often, and a one-off or flapping code is shown for this long.
PACE_S = 5.0
_FLAPS = 4  # starts within PACE_S
_CRITICAL = 3
# Any reset causes these.
_MASKED_IN_RESET = NETWORK_CODES | {CARD_DROP}

Counters = dict[int, list[float]]  # for each code, when its latest episodes were counted
Reason = Literal["cleared", "reset", "replaced", "forgotten"]


class ChipHealth:
    def __init__(self, device: int, policy: Policy, report: Report) -> None:
        self.device = device
        self.chip: Chip | None = None  # an alarm can come before the list of chips
        self.missing = False  # from the driver's list
        self.read = False
        self.resetting = False
        self.episodes: dict[int, Episode] = {}
        self.counters: Counters = {}
        self._policy = policy
        self._report = report
        self._masked_failure: ProbeFailure | None = None
        self._starts: dict[int, deque[float]] = {}
        self._reported: dict[int, tuple[float, object]] = {}  # when, and with which verdict
        self._overdue: set[int] = set()  # codes whose count or time has yet to be reported

    def restore(self, episodes: list[Episode], counters: Counters) -> None:
        self.counters = {code: times for code, times in counters.items() if times}
        for episode in episodes:
            self.episodes[episode.code] = episode
            episode.unconfirmed = True
            # The policy may have been edited while the agent was down.
            episode.lasted &= episode.code in self._policy.duration
            rule = self._policy.frequency.get(episode.code)
            episode.repeated &= rule is not None and not rule.isolates
            self._apply_frequency_rule(episode)
            self._send(episode, episode.last)

    def found(self, chip: Chip, now: float) -> None:
        if self.chip and not chip.die_id:
            # The id could not be read this time. Keeping it lets a later swap be noticed.
            chip = chip.model_copy(update={"die_id": self.chip.die_id})
        named = chip.die_id != (self.chip.die_id if self.chip else None)
        self.read &= not self.missing
        self.chip, self.missing = chip, False
        if named:
            for episode in self.episodes.values():
                self._send(episode, now)

    def alarm(self, alarm: Alarm, now: float) -> None:
        code = alarm.code
        if self._ignores(code):
            return
        # Alarms may have queued. Timing goes by their own times, so that the wait for
        # a recovery that is next in the queue does not count as part of the fault.
        at = min(alarm.received, now)
        self._advance(code, at, now)
        if alarm.assertion is not Assertion.RECOVER:
            episode = self._raise(code, at, alarm.description, alarm.assertion is Assertion.ONCE)
            episode.alarms += alarm.count
            episode.last = max(episode.last, at)
            episode.severity = max(alarm.severity, episode.severity or 0)
            self._overdue.add(code)
        elif (known := self.episodes.get(code)) and self._trusts_recovery(known):
            self._clear(known, at)
        self._advance(code, at, now)

    def reading(self, reading: Reading, now: float) -> None:
        if reading.health >= _CRITICAL and not reading.codes:
            # The driver also answers so when it has lost touch with the chip.
            reason = "the health is critical, yet no code is listed"
            self.probe_failed(
                ProbeFailure(device=self.device, call="dcmi_get_device_health", reason=reason)
            )
            return
        self.read, self.missing, self._masked_failure = True, False, None
        self._report.probe_restored(self.device)
        for episode in self.episodes.values():
            if episode.code not in reading.codes:
                self._clear(episode, now)
                episode.unconfirmed = False
        for code, description in reading.codes.items():
            if not self._ignores(code):
                self._advance(code, now, now)
                self._raise(code, now, description).health = reading.health
        self.tick(now)
        self._prune(now)

    def dropped(self, reason: str, now: float) -> None:
        if self.resetting:
            return
        self.read = True
        self._report.probe_restored(self.device)
        self.doubt()
        self._raise(CARD_DROP, now, reason)
        self._advance(CARD_DROP, now, now)

    def probe_failed(self, failure: ProbeFailure) -> None:
        if self.resetting:
            self._masked_failure = failure
            return
        self.doubt()
        self._report.probe_failed(failure)

    def doubt(self) -> None:
        for episode in self.episodes.values():
            episode.unconfirmed = True

    def begin_reset(self) -> None:
        self.resetting = True
        for episode in self.episodes.values():
            episode.unconfirmed = episode.reset = True

    def end_reset(self) -> None:
        self.resetting = False
        failure, self._masked_failure = self._masked_failure, None
        if failure and not self.missing:  # a lasting failure may be told only once
            self.probe_failed(failure)

    def tick(self, now: float) -> None:
        for code in list(self.episodes):
            self._advance(code, now, now)

    def deadlines(self) -> list[float]:
        due = [self._reported[code][0] + PACE_S for code in self._overdue]
        for episode in self.episodes.values():
            due += episode.deadlines(self._policy)
        return due

    def set_policy(self, policy: Policy, now: float) -> None:
        old, self._policy = self._policy, policy
        for code, episode in self.episodes.items():
            if policy.duration.get(code) != old.duration.get(code):
                timed_again = episode.active and not episode.unconfirmed
                episode.lasted &= code in policy.duration and not timed_again
            if policy.frequency.get(code) != old.frequency.get(code):
                episode.repeated = False
                self._apply_frequency_rule(episode)
        self.tick(now)

    def forget_counters(self, now: float) -> None:
        self.counters.clear()
        for code, episode in list(self.episodes.items()):
            episode.repeats, episode.repeated = 1, False
            if episode.active or episode.shown_until is not None:
                self._send(episode, now)
            else:
                self._close(code, "forgotten")

    def close_all(self, reason: Reason) -> None:
        for code in list(self.episodes):
            self._close(code, reason)
        self._report.probe_restored(self.device)

    def _send(self, episode: Episode, now: float) -> None:
        code = episode.code
        grade, isolation = episode.grade(self._policy), episode.isolation(self._policy)
        self._reported[code] = now, (grade, isolation)
        self._overdue.discard(code)
        self._report.fault(
            Fault(
                device=self.device,
                code=format_code(code),
                level=grade.level,
                rule=f"{grade.rule}; {isolation}" if isolation else grade.rule,
                description=episode.description,
                track="network" if code in NETWORK_CODES else "chip",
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
        masked = self.resetting and code in _MASKED_IN_RESET and code not in self.episodes
        return masked or code in NOT_FAULTS

    def _trusts_recovery(self, episode: Episode) -> bool:
        """Only a reading shows that a chip is back, or what a reset or an outage has left."""
        return not (self.resetting or episode.unconfirmed or episode.code == CARD_DROP)

    def _raise(self, code: int, at: float, description: str, one_off: bool = False) -> Episode:
        episode = self.episodes.get(code)
        if episode is None:
            episode = self.episodes[code] = Episode(code, first=at, last=at, since=at)
        if not (episode.active or episode.one_off):
            episode.last = max(episode.last, at)
            self._starts.setdefault(code, deque(maxlen=_FLAPS)).append(at)
            self._overdue.add(code)
            if code not in self._policy.duration:
                self._count(episode, at)
        if not episode.active:
            episode.active, episode.since = not one_off, at
        if one_off:
            episode.one_off, episode.shown_until = True, at + PACE_S
        episode.description = episode.description or description
        episode.unconfirmed = False
        episode.reset = self.resetting
        return episode

    def _clear(self, episode: Episode, at: float) -> None:
        if not episode.active:
            return
        if not episode.unconfirmed:
            self._apply_duration_rule(episode, at)
        episode.active, episode.since = False, at
        starts = self._starts.get(episode.code)
        if starts and len(starts) == _FLAPS and at - starts[0] < PACE_S:
            episode.shown_until = at + PACE_S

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

    def _report_if_due(self, episode: Episode, now: float) -> None:
        """A new level is reported at once; a new count or time, at a steady pace."""
        when, verdict = self._reported.get(episode.code, (now, None))
        if verdict != (episode.grade(self._policy), episode.isolation(self._policy)) or (
            episode.code in self._overdue and not when <= now < when + PACE_S
        ):
            self._send(episode, now)

    def _close(self, code: int, reason: Reason) -> None:
        episode, name = self.episodes.pop(code), format_code(code)
        del self._reported[code]
        self._overdue.discard(code)
        shown = self._report.faults[self.device, name]
        if episode.alarms > shown.count:  # so that the log has the whole of a flood
            self._report.fault(
                shown.model_copy(update={"count": episode.alarms, "last": episode.last})
            )
        self._report.recovery(Recovery(device=self.device, code=name, reason=reason))

    def _apply_duration_rule(self, episode: Episode, at: float) -> None:
        if not episode.has_just_lasted(self._policy, at):
            return
        episode.lasted = True
        counted = self.counters.get(episode.code)
        if not counted or counted[-1] < episode.since:  # else, before the policy changed
            self._count(episode, at)

    def _count(self, episode: Episode, at: float) -> None:
        times = self.counters.setdefault(episode.code, [])
        times.append(at)
        del times[:-MOST_TIMES]
        self._apply_frequency_rule(episode)

    def _apply_frequency_rule(self, episode: Episode) -> None:
        rule = self._policy.frequency.get(episode.code)
        times = self.counters.get(episode.code)
        episode.repeats = 1
        if rule and times and times[-1] >= episode.first:
            episode.repeats = sum(times[-1] - each <= rule.window_s for each in times)
            episode.repeated |= episode.repeats >= rule.times
        self._overdue.add(episode.code)

    def _prune(self, now: float) -> None:
        for code, starts in list(self._starts.items()):
            if now - starts[-1] > PACE_S:
                del self._starts[code]
        for code in self.counters.keys() - self.episodes.keys():
            rule = self._policy.frequency.get(code)
            if rule is None or now - self.counters[code][-1] > rule.window_s:
                del self.counters[code]
