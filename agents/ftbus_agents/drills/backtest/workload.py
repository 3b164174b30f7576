"""Simulates the jobs. Each wants its chips for the whole history, and works whenever it can."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from ftbus import Event, catalog
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.accounting import Accounting, LossCause
from ftbus_agents.drills.backtest.scenario import Scenario
from ftbus_agents.drills.backtest.simulation import START, Simulation
from ftbus_agents.fleet.availability import availability_of

_CKPTED = catalog.ranks.FTB_MPI_PROCS_CKPTED


@dataclass(slots=True)
class SimulatedAttempt:
    """One run of a job, from when it gets its chips until the scheduler takes them back."""

    job: str
    name: str
    chips: dict[str, frozenset[int]]  # by node; any spares come last
    placed: float  # when it got its chips
    works_from: float  # when it has restarted
    stopped: float | None = None  # when it stopped working, to die or to save
    dead: bool = False
    saved: bool = False  # it has checkpointed for an evacuation
    paused_until: float = 0.0  # the end of its latest recovery in place
    leaves_at: float = 0.0  # when its survivors have saved, if it had no spare to recover on


def _nodes_hit(attempt: SimulatedAttempt, bad: Mapping[str, frozenset[int]]) -> list[str]:
    return [
        node for node, chips in attempt.chips.items() if not chips.isdisjoint(bad.get(node, ()))
    ]


class Workload:
    """The jobs, the attempt that each is running, and the chips that would kill one.

    A scheduler starts and ends attempts, and a node says which of its chips are fatal. When an
    attempt ends, the time that it lost is added to the replay's totals.

    With --recover, a job leaves a faulty node for a spare before the scheduler has to move it.
    """

    def __init__(
        self, sim: Simulation, scenario: Scenario, accounts: Accounting, *, guards_act: bool
    ) -> None:
        self.jobs = [f"job{number}" for number in range(1, scenario.jobs + 1)]
        self.need = catalog.scheduling.Need(count=scenario.job_chips + scenario.spare_chips)
        self.attempts: dict[str, SimulatedAttempt] = {}  # by job
        self.fatal_chips: dict[str, frozenset[int]] = {}  # by node: the chips that no job survives
        self.announced: dict[str, frozenset[int]] = {}  # those of them that the job is told of
        self.on_leave: list[Callable[[str, str, frozenset[int]], None]] = []  # job, node, chips
        self.on_stop: list[Callable[[SimulatedAttempt], None]] = []
        self.on_fatal_chips: list[Callable[[str], None]] = []
        self._sim, self.assumed, self._accounts = sim, scenario.assumptions, accounts
        self._job_chips, self._end = scenario.job_chips, START + scenario.duration_s
        self._waiting_since = dict.fromkeys(self.jobs, START)
        self._has_run: set[str] = set()
        self._jobs_on: dict[str, list[str]] = {node: [] for node in scenario.inventories}
        if guards_act:
            sim.on(catalog.scheduling.JOB_EVACUATE, self._evacuate)

    def on_node(self, node: str) -> list[SimulatedAttempt]:
        return [self.attempts[job] for job in self._jobs_on[node]]

    def is_current(self, attempt: SimulatedAttempt) -> bool:
        return self.attempts.get(attempt.job) is attempt

    def set_fatal_chips(
        self, node: str, devices: frozenset[int], *, announced: frozenset[int]
    ) -> None:
        """Record which chips of a node no job survives, and kill the attempts on them."""
        has_changed = devices != self.fatal_chips.get(node, frozenset())
        if not has_changed and announced == self.announced.get(node, frozenset()):
            return
        self.fatal_chips[node], self.announced[node] = devices, announced
        for attempt in self.on_node(node):
            self._die_if_hit(attempt)
        for listener in self.on_fatal_chips if has_changed else ():
            listener(node)

    def start(self, job: str, name: str, chips: Mapping[str, frozenset[int]]) -> None:
        now, again = self._sim.now, job in self._has_run
        self._has_run.add(job)
        self._accounts.counts.job_restarts += again
        self._accounts.lose(LossCause.WAITING, self._waiting_since.pop(job), now)
        # When the history begins, the jobs are already at work.
        delay_s = self.assumed.restart_time_s if again or now > START else 0
        self.attempts[job] = SimulatedAttempt(job, name, dict(chips), now, now + delay_s)
        for node in chips:
            self._jobs_on[node].append(job)
        self._die_if_hit(self.attempts[job])

    def missing_chips(self, job: str) -> int:
        """Return how many chips a job that is at work lacks of its spares."""
        attempt = self.attempts.get(job)
        if attempt is None or attempt.stopped is not None:
            return 0
        return self.need.count - sum(map(len, attempt.chips.values()))

    def add_spare(self, job: str, node: str, chips: frozenset[int]) -> None:
        self.attempts[job].chips[node] = chips
        self._jobs_on[node].append(job)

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
        for _ in self.jobs if self.assumed.recover else ():
            self._accounts.lose(LossCause.SPARE, START, self._sim.now)

    def _count_losses(self, attempt: SimulatedAttempt, *, interrupted: bool) -> None:
        now, lose = self._sim.now, self._accounts.lose
        stopped = now if attempt.stopped is None else attempt.stopped
        lose(LossCause.RESTARTING, attempt.placed, min(attempt.works_from, stopped))
        lose(LossCause.STOPPED, stopped, now)
        if interrupted and not attempt.saved and stopped > attempt.works_from:
            unsaved_s = (stopped - attempt.works_from) % self.assumed.checkpoint_interval_s
            lose(LossCause.REDONE, stopped - unsaved_s, stopped)
        if attempt.paused_until > stopped:  # the rest of that recovery is counted above
            lose(LossCause.RECOVERING, stopped, attempt.paused_until, refund=True)

    def _die_if_hit(self, attempt: SimulatedAttempt) -> None:
        if self.assumed.recover and attempt.stopped is None:
            self._recover(attempt, _nodes_hit(attempt, self.announced), redone_steps=1)
        hit = _nodes_hit(attempt, self.fatal_chips)
        if hit and not set(hit).isdisjoint(self._working_nodes(attempt)):
            attempt.dead = True
            self._stop(attempt)

    def _working_nodes(self, attempt: SimulatedAttempt) -> Iterator[str]:
        wanted = self._job_chips
        for node, chips in attempt.chips.items():
            if wanted > 0:
                yield node
            wanted -= len(chips)

    def _recover(self, attempt: SimulatedAttempt, nodes: list[str], *, redone_steps: int) -> bool:
        """Leave these nodes for spares, if there are enough. Return whether the job runs on."""
        left = sum(len(chips) for node, chips in attempt.chips.items() if node not in nodes)
        now, assumed = self._sim.now, self.assumed
        is_working = now >= attempt.works_from and not set(nodes).isdisjoint(
            self._working_nodes(attempt)
        )
        if not nodes or (left < self._job_chips and not redone_steps):
            return False
        if left < self._job_chips:
            # The survivors save what they have, if there are any, and the job is moved.
            if left and is_working:
                attempt.dead = attempt.saved = True
                attempt.leaves_at = now + assumed.checkpoint_time_s
                self._stop(attempt)
            return False
        for node in nodes:
            chips = attempt.chips.pop(node)
            self._jobs_on[node].remove(attempt.job)
            for listener in self.on_leave:
                listener(attempt.job, node, chips)
        if is_working:
            self._accounts.counts.recoveries += 1
            pause_s = assumed.recover_time_s + redone_steps * assumed.step_time_s
            until = max(attempt.paused_until, min(now + pause_s, self._end))
            self._accounts.lose(LossCause.RECOVERING, max(now, attempt.paused_until), until)
            attempt.paused_until = until
        return True

    def _stop(self, attempt: SimulatedAttempt) -> None:
        if attempt.stopped is None:
            attempt.stopped = self._sim.now
            for listener in self.on_stop:
                listener(attempt)

    def _evacuate(self, order: Event) -> None:
        attempt = self.attempts.get(order.job or "")
        if attempt and self.assumed.recover:
            self._sim.after(0, partial(self._swap_or_save, attempt, order))
        elif attempt:
            self._begin_saving(attempt, order)

    def _swap_or_save(self, attempt: SimulatedAttempt, order: Event) -> None:
        """Move only the ranks that are in the way, at a step's end, if there are spares for it."""
        if not self.is_current(attempt) or attempt.stopped is not None:
            return
        if self._recover(attempt, self._nodes_to_leave(attempt), redone_steps=0):
            self._die_if_hit(attempt)  # a spare may have a fault that nobody has seen
            done = catalog.scheduling.SCHEDULING_CLOSED.closing(order, catalog.Note())
            self._sim.publish([done])
        else:
            self._begin_saving(attempt, order)

    def _nodes_to_leave(self, attempt: SimulatedAttempt) -> list[str]:
        return [
            node
            for node, chips in attempt.chips.items()
            if any(
                hold.drain and hold.drain.evacuate and chips & set(hold.devices or chips)
                for hold in availability_of(self._sim.fleet.nodes[node]).holds
            )
        ]

    def _begin_saving(self, attempt: SimulatedAttempt, order: Event) -> None:
        if attempt.stopped is None:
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
