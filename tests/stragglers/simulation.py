"""A job of real timers and detectors, with made-up timings and a log that delivers a step late."""

import random
from types import SimpleNamespace

from ftbus.events.catalog.stragglers import Timings
from ftbus.workload.stragglers.detector import SlowRankDetector
from ftbus.workload.stragglers.timer import StepTimer


class SimulatedJob:
    """Each rank's work has log-normal noise, and one step in a hundred has a hiccup."""

    def __init__(self, size, seed=0, work_s=0.1, noise=0.03, wire_s=None, groups=None, silent=()):
        self.size, self.work_s, self.noise, self.silent = size, work_s, noise, silent
        self.wire_s = work_s / 5 if wire_s is None else wire_s
        self.chance = random.Random(seed)
        self.peers = {rank: group for group in groups or [range(size)] for rank in group}
        self.detectors = [SlowRankDetector(rank, self.peers[rank]) for rank in range(size)]
        self.timers = [StepTimer(SimpleNamespace(count=0)) for _ in range(size)]
        self.step, self.now = 0, 0.0
        self.reports, self.decisions, self._in_flight = [], [], []

    def recover(self, generation):
        for timer in self.timers:
            timer.restart(generation)

    def run(self, steps, factor=lambda rank, step: 1):
        for _ in range(steps):
            self.step += 1
            works = [self._work_s() * factor(rank, self.step) for rank in range(self.size)]
            took_s = max(works) + self.wire_s
            self.now += took_s
            heard, self._in_flight = self._in_flight, []
            for timer, detector, work_s in zip(self.timers, self.detectors, works, strict=True):
                timer._add(self.step, True, work_s, took_s - work_s)
                if detector.rank not in self.silent and (timer.samples or heard):
                    self._feed(timer, detector, heard)
        return self

    def _work_s(self):
        hiccup = 1 + 2 * self.chance.random() if self.chance.random() < 0.01 else 1
        return self.work_s * self.chance.lognormvariate(0, self.noise) * hiccup

    def _feed(self, timer, detector, heard):
        while timer.samples:
            sample = timer.samples.popleft()
            (detector.restart if isinstance(sample, int) else detector.add)(sample)
        for report in heard:
            if report.rank in self.peers[detector.rank]:
                detector.hear(report, self.now)
        for decision in detector.decide(self.now):
            if not isinstance(decision, Timings):
                self.decisions.append((type(decision).__name__, detector.rank, self.step))
            elif detector.rank in detector.references or not self._in_flight:  # the lease
                self.reports.append(decision)
                self._in_flight.append(decision)

    def steps_of(self, name):
        """The step at which each rank first made such a decision."""
        return {rank: step for each, rank, step in reversed(self.decisions) if each == name}
