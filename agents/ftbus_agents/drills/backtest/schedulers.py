"""The two ways in which jobs are run: by the built-in scheduler, or by a cluster manager."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Protocol

from ftbus import Event, catalog
from ftbus.events.event import Role
from ftbus_agents.console.operator import actions
from ftbus_agents.drills.backtest.focus import Focus
from ftbus_agents.drills.backtest.site import Site
from ftbus_agents.drills.backtest.workload import Workload
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.scheduler.builtin.jobs import JobTable
from ftbus_agents.scheduler.builtin.layout import Layout, decode_placement, encode_placement
from ftbus_agents.scheduler.builtin.nodes import NodeTracker
from ftbus_agents.scheduler.builtin.placement import place
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

scheduling = catalog.scheduling

_ENDED_BY_FAULT = 75  # the exit status of `ftbus run`
_BY_HAND = "a person has taken it out of service"


def _concerns_schedulers(event: Event) -> bool:
    """Most of the reset controller's steps are its own business, and worth no round."""
    condition = event.condition or ""
    if event.space == catalog.resets.RESET_REQUESTED.space:
        return condition.startswith(("request/", "isolated/", "blame/"))
    return not condition.startswith("reset/")  # its pages


class Scheduler(Protocol):
    stale: bool  # something has changed since its last round

    def decide(self) -> float | None:
        """One round. Returns when the next is due, if nothing changes."""

    def set_drained(self, node: str, drained: bool) -> None:
        """A person takes the node out of service, or returns it."""

    def restart(self, job: str) -> None:
        """A person has the job run again."""


class Builtin:
    """The whole built-in scheduler. Only the agents' reports on their ranks are played."""

    def __init__(self, site: Site, settings: SchedulerSettings, workload: Workload) -> None:
        self.stale = True
        self._site, self._workload = site, workload
        self._scheduler = BuiltinScheduler(settings)
        site.on_any.append(self._hear)
        site.on(scheduling.JOB_STARTED, self._start)
        site.on(scheduling.JOB_WAITING, self._end)
        site.on(scheduling.JOB_STOPPING, self._end)
        site.on(scheduling.RANKS_ORDERED, self._obey)
        site.on(scheduling.SCHEDULING_CLOSED, self._close_report)
        for job in workload.jobs:
            self.restart(job)

    def decide(self) -> float | None:
        self.stale = False
        decision = self._scheduler.decide(self._site.fleet, self._site.now)
        self._site.publish(decision.drafts)
        return decision.wake_at

    def set_drained(self, node: str, drained: bool) -> None:
        state = self._site.fleet.nodes[node]
        if drained:
            drafts = actions.holding(state, _BY_HAND, maintenance=False)
        else:
            drafts = actions.releasing(state, "it is repaired")
        self._site.publish(drafts, Role.OPERATOR)

    def restart(self, job: str) -> None:
        if job in self._workload.attempts:
            for order in self._site.fleet.all(scheduling.RANKS_ORDERED):
                if order.event.job == job:
                    self._report_ended(order.event)
            return
        launch = scheduling.Launch(command=("train",))
        submission = scheduling.Submission(need=self._workload.need, launch=launch)
        draft = scheduling.JOB_SUBMITTED.draft(submission, job=job, condition=f"job/{job}")
        self._site.publish([draft], Role.OPERATOR)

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

    def _obey(self, order: Event) -> None:
        if order.payload["stop"]:
            self._site.after(0, partial(self._report_ended, order))

    def _report_ended(self, order: Event) -> None:
        statuses = dict.fromkeys(order.ranks, _ENDED_BY_FAULT)
        report = scheduling.RANKS_REPORTED.draft(
            scheduling.RankReport(statuses=statuses),
            node=order.node,
            job=order.job,
            attempt=order.attempt,
            condition=_report_of(order),
        )
        self._site.publish([report], Role.AGENT)

    def _close_report(self, closed: Event) -> None:
        report = self._site.fleet.get(scheduling.RANKS_REPORTED, closed.node, _report_of(closed))
        if report and closed.role == Role.CONTROLLER:
            closing = scheduling.SCHEDULING_CLOSED.closing(report.event, catalog.Note())
            self._site.after(0, partial(self._site.publish, [closing], Role.AGENT))


def _report_of(order: Event) -> str:
    return f"ranks/{order.job}/{order.attempt}"


class Managed:
    """The scheduler's core over a played Slurm or Kubernetes, which holds whole nodes, starts jobs
    first come first served with the built-in placement, and does at once what it is told."""

    def __init__(self, site: Site, settings: SchedulerSettings, workload: Workload) -> None:
        self.stale = True
        self._site, self._workload = site, workload
        self._planner, self._acts = SchedulerPlanner(settings), settings.act
        self._machines = NodeTracker(Selector()).snapshot(site.fleet, JobTable({}, {}, {}, []))
        self._hosts = dict.fromkeys(self._machines, cluster.Host())
        self._jobs = {name: cluster.ManagedJob(name, "1", "waiting") for name in workload.jobs}
        self._queue = deque(workload.jobs)
        self._may_have_room = True
        self._focus = Focus(site.fleet, workload)
        site.on_any.append(self._hear)

    def decide(self) -> float | None:
        self.stale = False
        self._start_jobs()
        focus = self._focus
        focus.refresh()
        hosts = {name: self._hosts[name] for name in focus.nodes_shown}
        view = cluster.Cluster(hosts, [self._seen(self._jobs[name]) for name in focus.jobs_shown])
        decision = self._planner.decide(focus, view, self._site.now)
        if not (decision.drafts or decision.actions or decision.wake_at):
            focus.clear()
        self._site.publish(decision.drafts)
        for action in decision.actions:
            match action:
                case cluster.HoldNode(node, reason):
                    self._change(node, replace(self._hosts[node], held=reason))
                case cluster.ReleaseNode(node):
                    self._change(node, replace(self._hosts[node], held=None))
                case cluster.MoveJob(job, attempt):
                    self.restart(job.name)
                    self._planner.moved(attempt)
        return decision.wake_at

    def set_drained(self, node: str, drained: bool) -> None:
        self._change(node, replace(self._hosts[node], foreign=_BY_HAND if drained else None))

    def restart(self, job: str) -> None:
        self._focus.show(jobs=[job])
        for node, chips in self._workload.attempts[job].chips.items():
            self._machines[node].free |= chips
        self._workload.end(job)
        self._jobs[job] = cluster.ManagedJob(job, str(int(self._jobs[job].attempt) + 1), "waiting")
        self._queue.append(job)
        self.stale = self._may_have_room = True

    def _hear(self, event: Event) -> None:
        if _concerns_schedulers(event):
            self.stale = True
            self._focus.hear(event)
            self._planner.hear(event)

    def _seen(self, job: cluster.ManagedJob) -> cluster.ManagedJob:
        """With its chips named only where that matters. Elsewhere, each would cost two events."""
        troubled = self._site.troubled
        seats = {node: each if node in troubled else () for node, each in job.seats.items()}
        attempt = self._workload.attempts.get(job.name)
        # Where nothing moves it, a dead job's chips are idle, and --no-scheduler may reset them.
        failed = attempt is not None and attempt.dead and not self._acts
        return cluster.ManagedJob(job.name, job.attempt, "failed" if failed else job.state, seats)

    def _change(self, node: str, host: cluster.Host) -> None:
        self._hosts[node] = host
        self._focus.show(nodes=[node])
        self._may_have_room |= not host.bars(None)
        self.stale = True

    def _start_jobs(self) -> None:
        while self._queue and self._may_have_room:
            machines = self._machines.values()
            usable = [
                each for each in machines if each.free and not self._hosts[each.name].bars(None)
            ]
            if shares := place(self._workload.need, usable):
                self._start(self._queue.popleft(), decode_placement(encode_placement(shares)))
            else:
                self._may_have_room = False

    def _start(self, name: str, layout: Layout) -> None:
        for node, chips in layout.chips.items():
            self._machines[node].free -= chips
        job = self._jobs[name] = replace(self._jobs[name], state="running", seats=layout.seats)
        self._workload.start(name, job.attempt, layout.chips)
        self._focus.show(jobs=[name])
