"""The jobs: each wants its chips for the whole history, and works whenever it can."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ftbus import Event, catalog
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.scenario import Scenario
from ftbus_agents.drills.backtest.site import START, Site
from ftbus_agents.drills.backtest.tally import Loss, Tally

_CKPTED = catalog.ranks.FTB_MPI_PROCS_CKPTED


@dataclass(slots=True)
class Attempt:
    job: str
    name: str
    chips: Mapping[str, frozenset[int]]  # by node
    placed: float
    works_from: float
    stopped: float | None = None
    dead: bool = False
    saved: bool = False


class Workload:
    def __init__(self, site: Site, scenario: Scenario, tally: Tally, *, guards_act: bool) -> None:
        self.jobs = [f"job{number}" for number in range(1, scenario.jobs + 1)]
        self.need = catalog.scheduling.Need(count=scenario.job_chips)
        self.attempts: dict[str, Attempt] = {}  # by job
        self.deadly: dict[str, frozenset[int]] = {}  # by node: the chips that no job survives
        self.on_stop: list[Callable[[Attempt], None]] = []
        self.on_deadly: list[Callable[[str], None]] = []
        self._site, self._assumed, self._tally = site, scenario.assumptions, tally
        self._waiting_since = dict.fromkeys(self.jobs, START)
        self._has_run: set[str] = set()
        self._jobs_on: dict[str, list[str]] = {node: [] for node in scenario.inventories}
        if guards_act:
            site.on(catalog.scheduling.JOB_EVACUATE, self._evacuate)

    def on_node(self, node: str) -> list[Attempt]:
        return [self.attempts[job] for job in self._jobs_on[node]]

    def is_current(self, attempt: Attempt) -> bool:
        return self.attempts.get(attempt.job) is attempt

    def set_deadly(self, node: str, devices: frozenset[int]) -> None:
        if devices == self.deadly.get(node, frozenset()):
            return
        self.deadly[node] = devices
        for attempt in self.on_node(node):
            self._die_if_hit(attempt)
        for tell in self.on_deadly:
            tell(node)

    def start(self, job: str, name: str, chips: Mapping[str, frozenset[int]]) -> None:
        now, again = self._site.now, job in self._has_run
        self._has_run.add(job)
        self._tally.counts.job_restarts += again
        self._tally.lose(Loss.WAITING, self._waiting_since.pop(job), now)
        # When the history begins, the jobs are already at work.
        delay_s = self._assumed.restart_time_s if again or now > START else 0
        self.attempts[job] = Attempt(job, name, chips, now, now + delay_s)
        for node in chips:
            self._jobs_on[node].append(job)
        self._die_if_hit(self.attempts[job])

    def end(self, job: str) -> None:
        attempt = self.attempts.pop(job)
        for node in attempt.chips:
            self._jobs_on[node].remove(job)
        self._waiting_since[job] = self._site.now
        self._charge(attempt, interrupted=True)

    def finish(self) -> None:
        """The history is over. What a healthy job has done since its checkpoint is not lost."""
        for attempt in self.attempts.values():
            self._charge(attempt, interrupted=attempt.dead)
        for since in self._waiting_since.values():
            self._tally.lose(Loss.WAITING, since, self._site.now)

    def _charge(self, attempt: Attempt, *, interrupted: bool) -> None:
        now, lose = self._site.now, self._tally.lose
        stopped = now if attempt.stopped is None else attempt.stopped
        lose(Loss.RESTARTING, attempt.placed, min(attempt.works_from, stopped))
        lose(Loss.STOPPED, stopped, now)
        if interrupted and not attempt.saved and stopped > attempt.works_from:
            unsaved_s = (stopped - attempt.works_from) % self._assumed.checkpoint_interval_s
            lose(Loss.REDONE, stopped - unsaved_s, stopped)

    def _die_if_hit(self, attempt: Attempt) -> None:
        if any(
            not chips.isdisjoint(self.deadly.get(at, ())) for at, chips in attempt.chips.items()
        ):
            attempt.dead = True
            self._stop(attempt)

    def _stop(self, attempt: Attempt) -> None:
        if attempt.stopped is None:
            attempt.stopped = self._site.now
            for tell in self.on_stop:
                tell(attempt)

    def _evacuate(self, order: Event) -> None:
        attempt = self.attempts.get(order.job or "")
        if attempt and attempt.stopped is None:
            self._stop(attempt)
            self._site.after(self._assumed.checkpoint_time_s, partial(self._save, attempt, order))

    def _save(self, attempt: Attempt, order: Event) -> None:
        if self.is_current(attempt) and not attempt.dead:
            attempt.saved = True
            answer = _CKPTED.draft(
                _CKPTED.payload(),
                node=next(iter(attempt.chips)),
                job=attempt.job,
                attempt=attempt.name,
                cause=order.id,
            )
            self._site.publish([answer], Role.AGENT)
