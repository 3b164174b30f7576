"""The two ways in which jobs are run: by the built-in scheduler, or by a cluster manager."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from ftbus import Event, catalog
from ftbus.events.catalog import repairs, resets, scheduling
from ftbus.events.event import Role
from ftbus.exits import HARDWARE_FAULT
from ftbus_agents.console.operator import actions
from ftbus_agents.drills.backtest.configuration import BUILTIN, Configuration
from ftbus_agents.drills.backtest.focus import JobsOfNote
from ftbus_agents.drills.backtest.room import FreeChips
from ftbus_agents.drills.backtest.simulation import Simulation
from ftbus_agents.drills.backtest.workload import SimulatedAttempt, Workload
from ftbus_agents.fleet import names
from ftbus_agents.fleet.holds import operator_holds
from ftbus_agents.fleet.repeats import flag_of
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.builtin.jobs import JobTable
from ftbus_agents.scheduler.builtin.layout import (
    Devices,
    Layout,
    decode_placement,
)
from ftbus_agents.scheduler.builtin.names import JOB
from ftbus_agents.scheduler.builtin.nodes import NodeTracker
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

_REPAIR_STEPS = names.ConditionFamily("repair/")
# The repair controller's conditions that a scheduler acts on.
_FOR_SCHEDULERS = tuple(
    each.prefix for each in (names.RESET_REQUESTS, names.ISOLATIONS, names.BLAMES, _REPAIR_STEPS)
)
_ONLY_REPORTS = {
    repairs.REPAIR_PLANNED.name, repairs.REPAIR_DEFERRED.name, scheduling.HOLD_PLANNED.name,
    scheduling.MOVE_PLANNED.name, scheduling.CHIPS_ALLOCATED.name, scheduling.CHIPS_FREED.name,
    scheduling.JOB_RESCHEDULED.name,
}  # fmt: skip
_REPEATS_HOLD = names.REPEATS_HOLD.name()
_BY_HAND = "a person has taken it out of service"


def _concerns_schedulers(event: Event, fleet: Fleet) -> bool:
    """Whether the event is worth a pass.

    Most of the repair controller's own steps are not, nor is what a scheduler only tells others.
    """
    if event.condition == names.INCIDENT_RECORD:
        return _may_change_hold(fleet.nodes[event.node or ""])
    if event.name in _ONLY_REPORTS or names.DRAINED_GROUPS.has(event):
        return False
    if event.space == resets.RESET_REQUESTED.space:
        return (event.condition or "").startswith(_FOR_SCHEDULERS)
    return not names.REPAIR_PAGES.has(event)


def _may_change_hold(node: NodeState) -> bool:
    """Whether the node's new record of incidents may begin or end a hold."""
    return bool(flag_of(node) or node.get(scheduling.NODE_HELD, node.name, _REPEATS_HOLD))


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
        self.stale = self.stale or _concerns_schedulers(event, self._sim.fleet)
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
        statuses = dict.fromkeys(order.ranks, HARDWARE_FAULT)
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


@dataclass(slots=True)
class _Allocation:
    """What the simulated manager has given one attempt, and what it last reported of that."""

    attempt: int
    ranks: Mapping[str, dict[int, Devices]] = field(default_factory=dict)  # by node
    reported: cluster.ManagedJob | None = None
    reported_for: tuple[bool, set[str]] | None = None  # had it failed, and its troubled nodes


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
        self._jobs = {name: _Allocation(1) for name in workload.jobs}
        self._queue = deque(workload.jobs)
        self._may_have_room = True
        self._free = FreeChips(machines)
        self._of_note = JobsOfNote(sim.fleet, workload, self._as_reported)
        workload.on_leave.append(self._take_back)
        sim.on_any.append(self._hear)

    def decide(self) -> float | None:
        self.stale = False
        self._start_jobs()
        if self._short:
            self._refill()
        view = cluster.Cluster(self._hosts, self._of_note.listed())
        decision = self._planner.decide(self._sim.fleet, view, self._sim.now)
        self._sim.publish(decision.drafts)
        for action in decision.actions:
            match action:
                case cluster.HoldNode(node, reason):
                    self._set_host(node, cluster.Host(reason, foreign=self._hosts[node].foreign))
                case cluster.ReleaseNode(node):
                    self._release(node)
                case cluster.MoveJob(job, attempt):
                    self.restart(job.name)
                    self._planner.moved(attempt)
        if not (self.stale or decision.wake_at):
            self._of_note.prune()
        return decision.wake_at

    def _release(self, node: str) -> None:
        """Nothing follows from a release, unless a job is waiting for chips."""
        stale = self.stale or bool(self._queue or self._short)
        self._set_host(node, cluster.Host(foreign=self._hosts[node].foreign))
        self.stale = stale

    def set_drained(self, node: str, drained: bool) -> None:
        self._set_host(node, replace(self._hosts[node], foreign=_BY_HAND if drained else None))

    def restart(self, job: str) -> None:
        attempt = self._workload.attempts[job]
        if attempt.leaves_at > self._sim.now:
            self._sim.at(attempt.leaves_at, partial(self._restart_if_current, attempt))
            return
        for node, chips in attempt.chips.items():
            self._free.give_back(node, chips)
        self._workload.end(job)
        self._of_note.ended(job)
        self._jobs[job] = _Allocation(self._jobs[job].attempt + 1)
        self._queue.append(job)
        self.stale = self._may_have_room = True

    def _restart_if_current(self, attempt: SimulatedAttempt) -> None:
        if self._workload.is_current(attempt):
            self.restart(attempt.job)

    def _take_back(self, name: str, node: str, chips: frozenset[int]) -> None:
        """Take a node out of the allocation of a job that has left it for a spare."""
        job = self._jobs[name]
        kept = {at: ranks for at, ranks in job.ranks.items() if at != node}
        self._jobs[name] = _Allocation(job.attempt, kept)
        self._free.give_back(node, chips)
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
                self._jobs[name] = _Allocation(job.attempt, {**job.ranks, **layout.nodes})
                for node, chips in layout.chips.items():
                    workload.add_spare(name, node, chips)
                self._of_note.placed(name, layout.nodes)
            del self._short[name]

    def _hear(self, event: Event) -> None:
        self.stale = self.stale or _concerns_schedulers(event, self._sim.fleet)
        self._of_note.hear(event)
        self._planner.hear(event)

    def _as_reported(self, name: str) -> cluster.ManagedJob:
        """Return the job as the manager reports it, with its chips named only on troubled nodes.

        Elsewhere they change no decision, and each node would cost two events.
        """
        job, attempt = self._jobs[name], self._workload.attempts.get(name)
        # Where nothing moves it, a dead job's chips are idle, and --no-scheduler may reset them.
        failed = attempt is not None and attempt.dead and not self._acts
        troubled = job.ranks.keys() & self._sim.troubled
        if job.reported is None or job.reported_for != (failed, troubled):
            seats = Layout({node: job.ranks[node] for node in troubled}).seats
            job.reported_for = failed, troubled
            job.reported = cluster.ManagedJob(
                name,
                str(job.attempt),
                "failed" if failed else "running" if attempt else "waiting",
                dict.fromkeys(job.ranks, ()) | seats,
            )
        return job.reported

    def _set_host(self, node: str, host: cluster.Host) -> None:
        self._hosts[node] = host
        self._planner.host_changed(node)
        self._may_have_room |= not host.bars(None)
        self.stale = True

    def _start_jobs(self) -> None:
        while self._queue and self._may_have_room:
            if layout := self._free.take(self._workload.need.count, self._is_usable):
                self._start(self._queue.popleft(), layout)
            else:
                self._may_have_room = False

    def _start(self, name: str, layout: Layout) -> None:
        job = self._jobs[name] = _Allocation(self._jobs[name].attempt, layout.nodes)
        self._workload.start(name, str(job.attempt), layout.chips)
        self._of_note.placed(name, layout.nodes)
