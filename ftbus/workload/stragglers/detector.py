"""Decides whether this rank is slow. It does no I/O.

A rank cannot tell that alone, since a job that slows as a whole looks the same to it. So the ranks
hold a *comparison*. Up to six *reference ranks*, spread over the job, publish their work in the
latest steps. Every rank sets its own work against their median, step by step, and judges itself.
A comparison thus puts at most seven events in the log, however large the job is.

There is one comparison after the warm-up. After that, a rank asks for one only when its own work
has changed for good, so a steady job says nothing more.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import NamedTuple

from ftbus.events.catalog.stragglers import Slowness, Timings

REFERENCE_RANKS = 6
ANSWER_S = 2.0  # how long a comparison waits for a reference rank
BURST = 12  # this many comparisons may follow each other at once,
REFILL_S = 120.0  # and then one in this time

_WARM_UP = 3  # samples that are dropped, at the start and after a recovery
_WINDOW = 21  # samples that are judged together
_THIRD = _WINDOW // 3
_REPEATS = 18  # in how many of them a slow rank must lag
_SLOW = 1.10
_LAGGING = 1.04  # a slow rank has caught up once it is below this
_GROSS, _GROSS_WINDOW = 3.0, 10  # so much slower in so many samples in a row needs no whole window
_CHANGED = 1.06
# A difference must be this many standard errors. So a noisy job needs a larger one.
_ERRORS_TO_NAME, _ERRORS_TO_ASK, _ERRORS_TO_DOUBT = 7.0, 5.0, 3.0
# A delay below either of these keeps nobody waiting, whatever its share of the work is.
_LEAST_SHARE_OF_STEP, _LEAST_DELAY_S = 0.03, 20e-6
_RETRIES, _RETRY_AFTER = 3, 4  # a close call is compared again this soon, and then ever later
_SWAP_AFTER_S = 5.0
_SENT = _WINDOW + _THIRD  # reports that end at different steps must still overlap by a window
_KEPT = 256


class Sample(NamedTuple):
    """The timing of one step, or the medians of several short ones that end with `step`."""

    step: int
    work_s: float
    wait_s: float


class CaughtUp(NamedTuple):
    """The rank is slow no longer."""

    step: int


class SwapWanted(NamedTuple):
    """The rank has stayed slow, and a standby may do better."""


Decision = Timings | Slowness | CaughtUp | SwapWanted


@dataclass(slots=True)
class _Comparison:
    """A comparison that has been asked for, and the reference ranks' reports so far."""

    step: int
    deadline: float
    reports: dict[int, Timings]


def reference_ranks(peers: Sequence[int]) -> tuple[int, ...]:
    """Choose among the sorted peers at even distances, so that one slow node holds few of them."""
    count = min(len(peers), REFERENCE_RANKS)
    return tuple(peers[(2 * at + 1) * len(peers) // (2 * count)] for at in range(count))


class SlowRankDetector:
    """One rank's latest samples, its part in the comparison under way, and its verdict on itself.

    `inherited` says that this process has taken its rank over as a standby. If it is slow from the
    start, the rank's work is the likelier cause, so it asks for no swap until it has once kept up.
    """

    def __init__(self, rank: int, peers: Sequence[int], *, inherited: bool = False) -> None:
        self.rank, self.references = rank, reference_ranks(peers)
        self.is_slow = False
        self._may_swap = not inherited
        self._named_at, self._named_count = 0.0, 0
        self._budget, self._budget_at = float(BURST), -math.inf
        self.restart(0)

    def restart(self, generation: int) -> None:
        """Forget the timings, as after a recovery. A slow rank stays so until it is compared."""
        self._generation = generation
        self._samples: deque[Sample] = deque(maxlen=_KEPT)
        self._count = self._seen_count = self._named_count = 0
        self._usual_s: float | None = None  # its work at the last comparison of a whole window
        self._compared_count: int | None = None
        self._comparison: _Comparison | None = None
        self._reported_at = -math.inf  # when it last published, unless that comparison is over
        self._swap_was_weighed = False
        self._doubts = 0  # the comparisons in a row that have been close calls

    def add(self, sample: Sample) -> None:
        self._count += 1
        if self._count > _WARM_UP:
            self._samples.append(sample)

    def hear(self, report: Timings, now: float) -> None:
        """Take a report from the log, which may be this rank's own."""
        is_whole = 0 < len(report.steps) == len(report.work_us)
        if report.generation != self._generation or not is_whole:
            return
        if self._comparison is None and report.asks:
            self._comparison = _Comparison(report.steps[-1], now + ANSWER_S, {})
            self._budget, self._budget_at = self._budget_left(now) - 1, now
        if self._comparison and report.rank in self.references:
            self._comparison.reports[report.rank] = report

    def decide(self, now: float) -> Iterator[Decision]:
        """Yield what is due. Call it after `hear`, after `add`, and now and then."""
        may_report = now >= self._reported_at + ANSWER_S and bool(self._samples)
        if comparison := self._comparison:
            if len(comparison.reports) == len(self.references) or now >= comparison.deadline:
                self._comparison, self._reported_at = None, -math.inf
                yield from self._judge(list(comparison.reports.values()), now)
            elif may_report and self.rank in set(self.references) - comparison.reports.keys():
                yield self._report(comparison.step, now, asks=False)
        elif may_report and self._seen_count != self._count:
            self._seen_count = self._count
            if self._budget_left(now) >= 1 and self._wants_comparison(now):
                yield self._report(self._samples[-1].step, now, asks=True)

    def _budget_left(self, now: float) -> float:
        return min(BURST, max(0, self._budget) + (now - self._budget_at) / REFILL_S)

    def _report(self, step: int, now: float, *, asks: bool) -> Timings:
        self._reported_at = now
        samples = list(self._samples)
        sent = samples[: bisect_left(samples, step, key=lambda each: each.step) + 1][-_SENT:]
        return Timings(
            rank=self.rank,
            generation=self._generation,
            asks=asks,
            steps=tuple(each.step for each in sent),
            work_us=tuple(round(each.work_s * 1e6) for each in sent),
        )

    # When to ask.

    def _wants_comparison(self, now: float) -> bool:
        if len(self._samples) < _GROSS_WINDOW:
            return False
        since = self._count - (self._compared_count or 0)
        if since < _RETRY_AFTER:
            return False
        if self._doubts and since >= _RETRY_AFTER * 4 ** max(0, self._doubts - _RETRIES):
            return True
        if self._swap_is_due(now) and not self._swap_was_weighed:
            return True
        latest = [self._samples[at] for at in range(-min(len(self._samples), _WINDOW), 0)]
        if self._usual_s is not None:
            return _has_changed(latest, self._usual_s)
        # The first comparison comes early if this rank waits as long as a grossly slow peer takes.
        waits_long = all(each.wait_s > (_GROSS - 1) * each.work_s for each in latest)
        is_due = len(latest) == _WINDOW or (waits_long and self._compared_count is None)
        return is_due and self.rank in self.references

    def _swap_is_due(self, now: float) -> bool:
        """A swap uses up a standby, so it waits for the verdict on a second window."""
        lasted = self._count >= self._named_count + _WINDOW
        return self.is_slow and self._may_swap and lasted and now >= self._named_at + _SWAP_AFTER_S

    # The verdict.

    def _judge(self, reports: list[Timings], now: float) -> Iterator[Decision]:
        pairs = _paired(self._samples, reports, quorum=len(self.references) // 2 + 1)
        self._compared_count, self._swap_was_weighed = self._count, self._swap_is_due(now)
        if len(self._samples) >= _WINDOW - _RETRY_AFTER:
            own = [sample for sample, _ in pairs] or list(self._samples)[-_WINDOW:]
            self._usual_s = median(each.work_s for each in own)
        if len(pairs) < _GROSS_WINDOW:
            self._doubts += 1
            return
        ratios = [_ratio(sample, peers_s) for sample, peers_s in pairs]
        step, is_whole = pairs[-1][0].step, len(pairs) >= _REPEATS
        if not self.is_slow and (count := _slow_samples(ratios)):
            self.is_slow, self._named_at, self._named_count = True, now, self._count
            work_s = median(sample.work_s for sample, _ in pairs[-count:])
            peers_s = median(peers_s for _, peers_s in pairs[-count:])
            self._usual_s = work_s
            yield Slowness(work_s=round(work_s, 6), peers_work_s=round(peers_s, 6), step=step)
        elif is_whole and max(median(ratios), median(ratios[-_THIRD:])) < _LAGGING:
            self._may_swap = True
            if self.is_slow:
                self.is_slow = False
                yield CaughtUp(step)
        lately = median(ratios[-_THIRD:])
        if self._swap_is_due(now) and lately >= _SLOW:
            self._may_swap = False
            yield SwapWanted()
        if self.is_slow:
            is_close = lately < _LAGGING or not is_whole
        else:
            has_begun = lately > _CHANGED and sorted(ratios[-_THIRD:])[1] > 1
            is_near = median(ratios) > _CHANGED and _stands_out(ratios, _ERRORS_TO_DOUBT)
            is_close = has_begun or is_near
        self._doubts = self._doubts + 1 if is_close else 0


def _paired(
    samples: Sequence[Sample], reports: list[Timings], quorum: int
) -> list[tuple[Sample, float]]:
    """Return the latest window of samples, each with the reference ranks' work in that step.

    That is their lower median, so that the slower of two ranks is compared with the faster.
    """
    pairs = []
    for sample in samples:
        covering = [each for each in reports if each.steps[0] <= sample.step <= each.steps[-1]]
        if len(covering) >= quorum:
            work_us = (each.work_us[bisect_left(each.steps, sample.step)] for each in covering)
            pairs.append((sample, max(1, median_low(work_us)) / 1e6))
    return pairs[-_WINDOW:]


def _least_delay_s(sample: Sample) -> float:
    return max(_LEAST_DELAY_S, _LEAST_SHARE_OF_STEP * (sample.work_s + sample.wait_s))


def _ratio(sample: Sample, other_s: float) -> float:
    """Return the sample's work over another's, kept near 1 if the difference is negligible."""
    if abs(sample.work_s - other_s) < _least_delay_s(sample):
        return min(max(sample.work_s / other_s, 1 / _LAGGING), _LAGGING) if other_s else 1.0
    return max(sample.work_s, 1e-6) / max(other_s, 1e-6)


def _stands_out(ratios: Sequence[float], errors: float) -> bool:
    """Whether the ratios' median is that many standard errors away from 1."""
    logs = [math.log(each) for each in ratios]
    middle = median(logs)
    # For normal noise, a median's standard error is 1.86 median absolute deviations over √n.
    return abs(middle) >= errors * 1.86 * median(abs(e - middle) for e in logs) / math.sqrt(
        len(logs)
    )


def _slow_samples(ratios: Sequence[float]) -> int:
    """Return how many of the latest ratios show the rank to be slow, or 0 if they do not."""
    if min(ratios[-_GROSS_WINDOW:]) >= _GROSS:
        return _GROSS_WINDOW
    repeats = sum(each > _LAGGING for each in ratios) >= _REPEATS
    still = median(ratios[-_THIRD:]) > _LAGGING
    is_slow = repeats and still and median(ratios) >= _SLOW and _stands_out(ratios, _ERRORS_TO_NAME)
    return len(ratios) if is_slow else 0


def _has_changed(latest: Sequence[Sample], usual_s: float) -> bool:
    """Whether the work has been above or below the usual throughout the window."""
    ratios = [_ratio(each, usual_s) for each in latest]
    if min(ratios[-_GROSS_WINDOW:]) >= _GROSS:
        return True
    if len(ratios) < _WINDOW:
        return False
    thirds = [median(ratios[at : at + _THIRD]) for at in range(0, _WINDOW, _THIRD)]
    has_moved = min(thirds) > _CHANGED or max(thirds) < 1 / _CHANGED
    return has_moved and _stands_out(ratios, _ERRORS_TO_ASK)
