"""Simulates the jobs. Each wants its chips for the whole history, and works whenever it can."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ftbus import Event, catalog
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.accounting import Accounting, LossCause
from ftbus_agents.drills.backtest.scenario import Scenario
from ftbus_agents.drills.backtest.simulation import START, Simulation

_CKPTED = catalog.ranks.FTB_MPI_PROCS_CKPTED


@dataclass(slots=True)
class SimulatedAttempt:
    """One run of a job, from when it gets its chips until the scheduler takes them back."""

    job: str
    name: str
    chips: Mapping[str, frozenset[int]]  # by node
    placed: float  # when it got its chips
    works_from: float  # when it has restarted
    stopped: float | None = None  # when it stopped working, to die or to save
    dead: bool = False
    saved: bool = False  # it has checkpointed for an evacuation


class Workload:
    """The jobs, the attempt that each is running, and the chips that would kill one.

    A scheduler starts and ends attempts, and a node says which of its chips are fatal. When an
    attempt ends, the time that it lost is added to the replay's totals.
    """

    def __init__(
        self, sim: Simulation, scenario: Scenario, accounts: Accounting, *, guards_act: bool
    ) -> None:
        self.jobs = [f"job{number}" for number in range(1, scenario.jobs + 1)]
        self.need = catalog.scheduling.Need(count=scenario.job_chips)
        self.attempts: dict[str, SimulatedAttempt] = {}  # by job
        self.fatal_chips: dict[str, frozenset[int]] = {}  # by node: the chips that no job survives
        self.on_stop: list[Callable[[SimulatedAttempt], None]] = []
        self.on_fatal_chips: list[Callable[[str], None]] = []
        self._sim, self.assumed, self._accounts = sim, scenario.assumptions, accounts
        self._waiting_since = dict.fromkeys(self.jobs, START)
        self._has_run: set[str] = set()
        self._jobs_on: dict[str, list[str]] = {node: [] for node in scenario.inventories}
        if guards_act:
            sim.on(catalog.scheduling.JOB_EVACUATE, self._evacuate)

    def on_node(self, node: str) -> list[SimulatedAttempt]:
        return [self.attempts[job] for job in self._jobs_on[node]]

    def is_current(self, attempt: SimulatedAttempt) -> bool:
        return self.attempts.get(attempt.job) is attempt

    def set_fatal_chips(self, node: str, devices: frozenset[int]) -> None:
        """Record which chips of a node no job survives, and kill the attempts on them."""
        if devices == self.fatal_chips.get(node, frozenset()):
            return
        self.fatal_chips[node] = devices
        for attempt in self.on_node(node):
            self._die_if_hit(attempt)
        for listener in self.on_fatal_chips:
            listener(node)

    def start(self, job: str, name: str, chips: Mapping[str, frozenset[int]]) -> None:
        now, again = self._sim.now, job in self._has_run
        self._has_run.add(job)
        self._accounts.counts.job_restarts += again
        self._accounts.lose(LossCause.WAITING, self._waiting_since.pop(job), now)
        # When the history begins, the jobs are already at work.
        delay_s = self.assumed.restart_time_s if again or now > START else 0
        self.attempts[job] = SimulatedAttempt(job, name, chips, now, now + delay_s)
        for node in chips:
            self._jobs_on[node].append(job)
        self._die_if_hit(self.attempts[job])

    def end(self, job: str) -> None:
        attempt = self.attempts.pop(job)
        for node in attempt.chips:
            self._jobs_on[node].remove(job)
        self._waiting_since[job] = self._sim.now
        self._count_losses(attempt, interrupted=True)

    def finish(self) -> None:
        """Count the losses at the history's end, when a healthy job's unsaved work is not lost."""
        for attempt in self.attempts.values():
            self._count_losses(attempt, interrupted=attempt.dead)
        for since in self._waiting_since.values():
            self._accounts.lose(LossCause.WAITING, since, self._sim.now)

    def _count_losses(self, attempt: SimulatedAttempt, *, interrupted: bool) -> None:
        now, lose = self._sim.now, self._accounts.lose
        stopped = now if attempt.stopped is None else attempt.stopped
        lose(LossCause.RESTARTING, attempt.placed, min(attempt.works_from, stopped))
        lose(LossCause.STOPPED, stopped, now)
        if interrupted and not attempt.saved and stopped > attempt.works_from:
            unsaved_s = (stopped - attempt.works_from) % self.assumed.checkpoint_interval_s
            lose(LossCause.REDONE, stopped - unsaved_s, stopped)

    def _die_if_hit(self, attempt: SimulatedAttempt) -> None:
        fatal = self.fatal_chips
        if any(not chips.isdisjoint(fatal.get(node, ())) for node, chips in attempt.chips.items()):
            attempt.dead = True
            self._stop(attempt)

    def _stop(self, attempt: SimulatedAttempt) -> None:
        if attempt.stopped is None:
            attempt.stopped = self._sim.now
            for listener in self.on_stop:
                listener(attempt)

    def _evacuate(self, order: Event) -> None:
        attempt = self.attempts.get(order.job or "")
        if attempt and attempt.stopped is None:
            self._stop(attempt)
            self._sim.after(self.assumed.checkpoint_time_s, partial(self._save, attempt, order))

    def _save(self, attempt: SimulatedAttempt, order: Event) -> None:
        if self.is_current(attempt) and not attempt.dead:
            attempt.saved = True
            answer = _CKPTED.draft(
                _CKPTED.payload(),
                node=next(iter(attempt.chips)),
                job=attempt.job,
                attempt=attempt.name,
                cause=order.id,
            )
            self._sim.publish([answer], Role.AGENT)
