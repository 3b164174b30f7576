"""The two ways in which jobs are run: by the built-in scheduler, or by a cluster manager."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Protocol

from ftbus import Event, catalog
from ftbus.events.catalog import repairs, resets, scheduling
from ftbus.events.event import Role
from ftbus_agents.console.operator import actions
from ftbus_agents.drills.backtest.configuration import BUILTIN, Configuration
from ftbus_agents.drills.backtest.focus import PartialFleet
from ftbus_agents.drills.backtest.room import FreeChips
from ftbus_agents.drills.backtest.simulation import Simulation
from ftbus_agents.drills.backtest.workload import SimulatedAttempt, Workload
from ftbus_agents.fleet import names
from ftbus_agents.fleet.holds import operator_holds
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.scheduler.builtin.jobs import JobTable
from ftbus_agents.scheduler.builtin.layout import (
    Layout,
    decode_placement,
)
from ftbus_agents.scheduler.builtin.names import JOB
from ftbus_agents.scheduler.builtin.nodes import NodeTracker
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

_ENDED_BY_FAULT = 75  # the exit status of `ftbus run`
_REPAIR_STEPS = names.ConditionFamily("repair/")
# The repair controller's conditions that a scheduler acts on.
_FOR_SCHEDULERS = (names.RESET_REQUESTS, names.ISOLATIONS, names.BLAMES, _REPAIR_STEPS)
_PLANS = (repairs.REPAIR_PLANNED.name, repairs.REPAIR_DEFERRED.name)
_BY_HAND = "a person has taken it out of service"


def _concerns_schedulers(event: Event) -> bool:
    """Whether the event is worth a pass. Most of the repair controller's own steps are not."""
    if event.condition == names.INCIDENT_RECORD:
        return True  # it may begin or end a hold
    if event.name in _PLANS:
        return False
    if event.space == resets.RESET_REQUESTED.space:
        return any(family.has(event) for family in _FOR_SCHEDULERS)
    return not names.REPAIR_PAGES.has(event)


class ReplayScheduler(Protocol):
    """What a replay needs of whatever places its jobs."""

    stale: bool  # something has changed since its last pass

    def decide(self) -> float | None:
        """Run one pass, and return when the next is due if nothing changes."""

    def set_drained(self, node: str, drained: bool) -> None:
        """Take the node out of service as a person would, or return it."""

    def restart(self, job: str) -> None:
        """Have the job run again, as a person would."""


def make_scheduler(sim: Simulation, settings: Configuration, jobs: Workload) -> ReplayScheduler:
    if settings.backend == BUILTIN and not jobs.assumed.recover:
        return BuiltinBackend(sim, settings.scheduler, jobs)
    # A Slurm job cannot grow, so it gets new spares only when it is next started.
    return SimulatedManager(sim, settings.scheduler, jobs, refills=settings.backend != "slurm")


class BuiltinBackend:
    """The real built-in scheduler. Only the agents' reports on their ranks are simulated."""

    def __init__(self, sim: Simulation, settings: SchedulerSettings, workload: Workload) -> None:
        self.stale = True
        self._sim, self._workload = sim, workload
        self._scheduler = BuiltinScheduler(settings)
        sim.on_any.append(self._hear)
        sim.on(scheduling.JOB_STARTED, self._start)
        sim.on(scheduling.JOB_WAITING, self._end)
        sim.on(scheduling.JOB_STOPPING, self._end)
        sim.on(scheduling.RANKS_ORDERED, self._follow_order)
        sim.on(scheduling.SCHEDULING_CLOSED, self._close_report)
        for job in workload.jobs:
            self.restart(job)

    def decide(self) -> float | None:
        self.stale = False
        decision = self._scheduler.decide(self._sim.fleet, self._sim.now)
        self._sim.publish(decision.drafts)
        return decision.wake_at

    def set_drained(self, node: str, drained: bool) -> None:
        state = self._sim.fleet.nodes[node]
        if drained:
            drafts = actions.holding(state, _BY_HAND, maintenance=False)
        else:
            drafts = actions.ending_holds(operator_holds(state), "it is repaired")
        self._sim.publish(drafts, Role.OPERATOR)

    def restart(self, job: str) -> None:
        if job in self._workload.attempts:
            for order in self._sim.fleet.all(scheduling.RANKS_ORDERED):
                if order.event.job == job:
                    self._report_ended(order.event)
            return
        launch = scheduling.Launch(command=("train",))
        submission = scheduling.Submission(need=self._workload.need, launch=launch)
        draft = scheduling.JOB_SUBMITTED.draft(submission, job=job, condition=JOB.name(job))
        self._sim.publish([draft], Role.OPERATOR)

    def _hear(self, event: Event) -> None:
        self.stale |= _concerns_schedulers(event)
        self._scheduler.hear(event)

    def _start(self, event: Event) -> None:
        grant = scheduling.JOB_STARTED.read(event)
        assert grant and event.job and event.attempt
        self._workload.start(event.job, event.attempt, decode_placement(grant.placement).chips)

    def _end(self, event: Event) -> None:
        if event.job in self._workload.attempts:
            self._workload.end(event.job)

    def _follow_order(self, order: Event) -> None:
        if (wanted := scheduling.RANKS_ORDERED.read(order)) and wanted.stop:
            self._sim.after(0, partial(self._report_ended, order))

    def _report_ended(self, order: Event) -> None:
        statuses = dict.fromkeys(order.ranks, _ENDED_BY_FAULT)
        report = scheduling.RANKS_REPORTED.draft(
            scheduling.RankReport(statuses=statuses),
            node=order.node,
            job=order.job,
            attempt=order.attempt,
            condition=_report_of(order),
        )
        self._sim.publish([report], Role.AGENT)

    def _close_report(self, closed: Event) -> None:
        report = self._sim.fleet.get(scheduling.RANKS_REPORTED, closed.node, _report_of(closed))
        if report and closed.role == Role.CONTROLLER:
            closing = scheduling.SCHEDULING_CLOSED.closing(report.event, catalog.Note())
            self._sim.after(0, partial(self._sim.publish, [closing], Role.AGENT))


def _report_of(order: Event) -> str:
    return f"ranks/{order.job}/{order.attempt}"


class SimulatedManager:
    """The scheduler's real core, over a simulated Slurm or Kubernetes.

    That manager holds whole nodes, starts jobs first come first served with the built-in placement,
    and does at once what it is told. Its state is the hosts, the jobs and the queue.
    """

    def __init__(
        self, sim: Simulation, settings: SchedulerSettings, workload: Workload, *, refills: bool
    ) -> None:
        self.stale = True
        self._sim, self._workload, self._refills = sim, workload, refills
        self._short: dict[str, None] = {}  # the jobs that have used a spare, in that order
        self._planner, self._acts = SchedulerPlanner(settings), settings.act
        machines = NodeTracker(Selector()).snapshot(sim.fleet, JobTable({}, {}, {}, []))
        self._hosts = dict.fromkeys(machines, cluster.Host())
        self._jobs = {name: cluster.ManagedJob(name, "1", "waiting") for name in workload.jobs}
        self._queue = deque(workload.jobs)
        self._may_have_room = True
        self._free = FreeChips(machines)
        self._focus = PartialFleet(sim.fleet, workload)
        workload.on_leave.append(self._take_back)
        sim.on_any.append(self._hear)

    def decide(self) -> float | None:
        self.stale = False
        self._start_jobs()
        self._refill()
        focus = self._focus
        focus.refresh()
        hosts = {name: self._hosts[name] for name in focus.nodes_shown}
        view = cluster.Cluster(
            hosts, [self._as_reported(self._jobs[name]) for name in focus.jobs_shown]
        )
        decision = self._planner.decide(focus, view, self._sim.now)
        if not (decision.drafts or decision.actions or decision.wake_at):
            focus.clear()
        self._sim.publish(decision.drafts)
        for action in decision.actions:
            match action:
                case cluster.HoldNode(node, reason):
                    self._set_host(node, replace(self._hosts[node], held=reason))
                case cluster.ReleaseNode(node):
                    self._set_host(node, replace(self._hosts[node], held=None))
                case cluster.MoveJob(job, attempt):
                    self.restart(job.name)
                    self._planner.moved(attempt)
        return decision.wake_at

    def set_drained(self, node: str, drained: bool) -> None:
        self._set_host(node, replace(self._hosts[node], foreign=_BY_HAND if drained else None))

    def restart(self, job: str) -> None:
        attempt = self._workload.attempts[job]
        if attempt.leaves_at > self._sim.now:
            self._sim.at(attempt.leaves_at, partial(self._restart_if_current, attempt))
            return
        self._focus.show(jobs=[job])
        for node, chips in attempt.chips.items():
            self._free.give_back(node, chips)
        self._workload.end(job)
        self._jobs[job] = cluster.ManagedJob(job, str(int(self._jobs[job].attempt) + 1), "waiting")
        self._queue.append(job)
        self.stale = self._may_have_room = True

    def _restart_if_current(self, attempt: SimulatedAttempt) -> None:
        if self._workload.is_current(attempt):
            self.restart(attempt.job)

    def _take_back(self, name: str, node: str, chips: frozenset[int]) -> None:
        """Take a node out of the allocation of a job that has left it for a spare."""
        seats = {at: each for at, each in self._jobs[name].seats.items() if at != node}
        self._jobs[name] = replace(self._jobs[name], seats=seats)
        self._free.give_back(node, chips)
        self._focus.show([node], [name])
        self.stale = self._may_have_room = True
        if self._refills:
            self._short[name] = None

    def _is_usable(self, node: str) -> bool:
        return not self._hosts[node].bars(None)

    def _may_be_spare(self, job: str, node: str) -> bool:
        """A node that the job has just left may not be held yet."""
        is_new = node not in self._workload.attempts[job].chips
        return is_new and node not in self._sim.troubled and self._is_usable(node)

    def _refill(self) -> None:
        """Give jobs new spares, unless a whole job is waiting for chips."""
        workload = self._workload
        for name in () if self._queue else list(self._short):
            if missing := workload.missing_chips(name):
                if not (layout := self._free.take(missing, partial(self._may_be_spare, name))):
                    return
                job = self._jobs[name]
                self._jobs[name] = replace(job, seats={**job.seats, **layout.seats})
                for node, chips in layout.chips.items():
                    workload.add_spare(name, node, chips)
                self._focus.show(layout.chips, [name])
            del self._short[name]

    def _hear(self, event: Event) -> None:
        if _concerns_schedulers(event):
            self.stale = True
            self._focus.hear(event)
            self._planner.hear(event)

    def _as_reported(self, job: cluster.ManagedJob) -> cluster.ManagedJob:
        """Return the job as the manager reports it, with its chips named only on troubled nodes.

        Elsewhere they change no decision, and each node would cost two events.
        """
        troubled = self._sim.troubled
        seats = {node: each if node in troubled else () for node, each in job.seats.items()}
        attempt = self._workload.attempts.get(job.name)
        # Where nothing moves it, a dead job's chips are idle, and --no-scheduler may reset them.
        failed = attempt is not None and attempt.dead and not self._acts
        return cluster.ManagedJob(job.name, job.attempt, "failed" if failed else job.state, seats)

    def _set_host(self, node: str, host: cluster.Host) -> None:
        self._hosts[node] = host
        self._focus.show(nodes=[node])
        self._may_have_room |= not host.bars(None)
        self.stale = True

    def _start_jobs(self) -> None:
        while self._queue and self._may_have_room:
            if layout := self._free.take(self._workload.need.count, self._is_usable):
                self._start(self._queue.popleft(), layout)
            else:
                self._may_have_room = False

    def _start(self, name: str, layout: Layout) -> None:
        job = self._jobs[name] = replace(self._jobs[name], state="running", seats=layout.seats)
        self._workload.start(name, job.attempt, layout.chips)
        self._focus.show(jobs=[name])
