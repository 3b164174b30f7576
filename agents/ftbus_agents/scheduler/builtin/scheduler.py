"""One pass of the built-in scheduler, which plays the cluster manager for the scheduler's core."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ftbus import Event, catalog
from ftbus_agents.control.outages import detect_outages
from ftbus_agents.control.shared_pages import SharedPages
from ftbus_agents.fleet.names import SHARED_RANK_PAGES
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin import lifecycle, names, spares
from ftbus_agents.scheduler.builtin.accounting import ONE_QUEUE, ChargeTotals, rejection_reason
from ftbus_agents.scheduler.builtin.adoption import Adoption
from ftbus_agents.scheduler.builtin.allocator import Allocator
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, JobTableReader, SubmittedJob
from ftbus_agents.scheduler.builtin.nodes import NodeTracker
from ftbus_agents.scheduler.builtin.orders import plan_orders
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.holds import RECORDED_HOLDS
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import (
    SchedulerDecision,
    SchedulerPass,
    SchedulerSettings,
)

scheduling = catalog.scheduling

_NOT_HELD = cluster.Host()


class _CoreView(NamedTuple):
    """The attempts of one `JobTable` as the core sees them, kept until the table changes."""

    table: JobTable
    live: dict[cluster.Attempt, cluster.ManagedJob | None]  # None: it has succeeded
    jobs: list[cluster.ManagedJob]  # with those that are waiting or leaving


class BuiltinScheduler:
    """The built-in scheduler's decisions, as a `Controller` with no I/O.

    All job state is on the bus. This object holds only caches, the core's history of attempts, and
    the time of its first pass.
    """

    def __init__(
        self, settings: SchedulerSettings, queues: Mapping[str, scheduling.Queue] = ONE_QUEUE
    ) -> None:
        self._settings = replace(settings, act=True)
        self._queues = queues
        self._planner = SchedulerPlanner(self._settings)
        self._table_reader = JobTableReader(settings.log_id)
        self._adoption = Adoption(settings.log_id)
        self._node_tracker = NodeTracker(settings.only)
        self._charges = ChargeTotals()
        self._hosts: dict[str, cluster.Host] = {}
        self._refills = spares.Refills()
        self._rank_pages = SharedPages(SHARED_RANK_PAGES)
        self._core_view: _CoreView | None = None
        self._since: float | None = None  # the time of the first pass

    def hear(self, event: Event) -> None:
        self._planner.hear(event)

    def decide(self, fleet: Fleet, now: float) -> SchedulerDecision:
        self._since = now if self._since is None else self._since
        table = self._table_reader.read(fleet)
        early = SchedulerPass(fleet, now, cluster.Cluster({}), self._settings)
        if detect_outages(early):
            return early.decision
        if not self._adoption.catch_up(early, table, self._in_log_since(fleet, now)):
            return early.decision
        if self._core_view is None or self._core_view.table is not table:
            self._core_view = _core_view(table, self._core_view)
        managed = self._core_view.live
        blamed = self._blamed_attempts(table, managed)
        # The core would page an operator about a job that causes its own faults. Here the job
        # can simply be failed, so the core is told to leave it alone.
        jobs = self._core_view.jobs
        if blamed:
            jobs = [replace(job, unmanaged=True) if job.key in blamed else job for job in jobs]
        view = cluster.Cluster(self._current_hosts(fleet), jobs)
        decision = self._planner.decide(fleet, view, now)
        run = SchedulerPass(fleet, now, view, self._settings, decision=decision)
        moving = _carry_out_moves(run, table)
        for (name, _), why in blamed.items():
            run.publish(lifecycle.fail_draft(table.jobs[name], why))
        for key, gang in table.in_transition.items():
            if key not in blamed and (key not in moving or managed[key] is None):
                lifecycle.check_attempt(run, gang, managed[key], self._planner.history)
        lifecycle.accept_late_successes(run, table)
        plan_orders(run, table, self._rank_pages)
        for event in table.orphans:
            run.close(event, scheduling.SCHEDULING_CLOSED, "its job or request is over")
        self._announce_queues(run)
        continuing = [job for job in table.not_just_running if self._advance(run, table, job)]
        self._start(run, table, continuing)
        return run.decision

    def _current_hosts(self, fleet: Fleet) -> Mapping[str, cluster.Host]:
        """Describe the nodes to the core. A hold is in force as soon as the bus has it."""
        holds = RECORDED_HOLDS.of(fleet)
        for name in fleet.changed_nodes(self):
            if hold := holds.get(name):
                self._hosts[name] = cluster.Host(held=hold.reason, held_devices=hold.devices)
            elif name in fleet.nodes:
                self._hosts[name] = _NOT_HELD
            else:
                self._hosts.pop(name, None)
        return self._hosts

    def _blamed_attempts(
        self, table: JobTable, managed: Mapping[cluster.Attempt, cluster.ManagedJob | None]
    ) -> dict[cluster.Attempt, str]:
        """Find the attempts whose job is judged to cause its own faults, each with the reason."""
        history, blamed = self._planner.history, {}
        for name in sorted(filter(table.jobs.__contains__, history.hit_jobs())):
            for gang in () if table.jobs[name].stop else table.jobs[name].gangs:
                live = managed.get(gang.key)
                if why := self._blame_for_previous(gang) or (live and history.blamed_for(live)):
                    blamed[gang.key] = why
        return blamed

    def _blame_for_previous(self, gang: Gang) -> str:
        """Return any blame on the previous attempt, which can come just after it was moved."""
        if gang.job.has_client or (number := names.attempt_number(gang.attempt)) == 1:
            return ""
        last = gang.job.attempt_name(number - 1)
        return self._planner.history.blamed_for(cluster.ManagedJob(gang.job.name, last))

    def _announce_queues(self, run: SchedulerPass) -> None:
        kind, log_id = scheduling.QUEUES_CONFIGURED, self._settings.log_id
        since = self._in_log_since(run.fleet, run.now) if log_id else None
        queues = scheduling.Queues(queues=dict(self._queues), log=log_id, since=since)
        wanted = kind.draft(queues, condition=names.QUEUES)
        run.keep_open(run.fleet.all(kind), [wanted], scheduling.SCHEDULING_CLOSED)

    def _in_log_since(self, fleet: Fleet, now: float) -> float:
        """Return when a scheduler first worked in this log, which it has noted with the queues."""
        noted = fleet.get(scheduling.QUEUES_CONFIGURED, None, names.QUEUES)
        return (noted and noted.payload.log == self._settings.log_id and noted.payload.since) or now

    def _advance(self, run: SchedulerPass, table: JobTable, job: SubmittedJob) -> bool:
        """Finish, reject or expire the job if that is due. Return whether it may get resources."""
        assert self._since is not None
        if job.stop:
            lifecycle.finish(run, table, job)
            return False
        is_new = job.record is None and job.spec.origin is None
        if is_new and (reason := rejection_reason(self._queues, job.spec.queue)):
            run.publish(lifecycle.fail_draft(job, reason))
            return False
        if job.has_client:
            lifecycle.expire_client(run, job, self._since)
        return True

    def _start(self, run: SchedulerPass, table: JobTable, jobs: list[SubmittedJob]) -> None:
        """Admit these jobs, and allocate to their waiting gangs."""
        # A new job waits until the `attempt/NAME` of an earlier job of its name is closed.
        blocked = {e.job for e in table.orphans if e.condition == names.ATTEMPT.name(e.job)}
        ready = {job.name: job for job in jobs if job.name not in blocked}
        unadmitted = [job for job in ready.values() if job.has_client and not job.started]
        waiting = [
            gang
            for gang in table.waiting
            if gang.job.name in ready and (gang.job.started or not gang.job.has_client)
            if not lifecycle.is_backing_off(run, gang)
        ]
        # The allocator reads every node, which is wasted while no gang could start.
        ending = (lifecycle.last_attempt_is_ending(run, table, gang.job) for gang in waiting)
        short = self._refills.due(run, table)
        if unadmitted or short or not all(ending):
            tracker, history = self._node_tracker, self._planner.history
            allocator = Allocator(run, table, self._queues, tracker, self._charges, history)
            allocator.admit(unadmitted)
            allocator.allocate(waiting + short)


def _core_view(table: JobTable, last: _CoreView | None) -> _CoreView:
    live = {
        key: last.live[key]
        if last and last.table.live.get(key) is gang
        else lifecycle.as_managed_job(gang)
        for key, gang in table.live.items()
    }
    others = [cluster.ManagedJob(*gang.key, "waiting") for gang in table.waiting]
    for key, ranks in table.ending.items():
        owner = next(iter(ranks.orders.values())).event.owner
        others.append(cluster.ManagedJob(*key, "leaving", ranks.outstanding.seats, owner))
    return _CoreView(table, live, [*filter(None, live.values()), *others])


def _carry_out_moves(run: SchedulerPass, table: JobTable) -> set[tuple[str | None, str | None]]:
    """Turn the core's moves into events, and return the attempts that are or will be moving.

    The core's other actions, holds and releases, need no work: placement reads them from the bus.
    """
    decision = run.decision
    intents = {
        (each.event.job, each.event.attempt): each for each in run.fleet.all(scheduling.JOB_MOVING)
    }
    moving = set(intents)
    for at, draft in enumerate(decision.drafts):
        job = table.jobs.get(draft.job or "")
        if draft.name == scheduling.JOB_MOVING.name:
            moving.add((draft.job, draft.attempt))
        elif draft.name == scheduling.JOB_RESCHEDULED.name and job and job.has_client:
            # JOB_RESCHEDULED would say that the job runs again, but a client asks for itself.
            note = catalog.Note(reason="the grant is taken back")
            intent = intents[draft.job, draft.attempt].event
            decision.drafts[at] = scheduling.SCHEDULING_CLOSED.closing(intent, note)
    for action in decision.actions:
        if isinstance(action, cluster.MoveJob):
            opened, gang = intents[action.attempt], table.live[action.attempt]
            run.publish(lifecycle.requeue_draft(run, gang, opened.event, opened.payload))
    decision.actions = []
    return moving
