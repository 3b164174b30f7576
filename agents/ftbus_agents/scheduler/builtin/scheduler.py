"""The built-in scheduler as one pure function of the bus: it is its own cluster manager."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ftbus import Event, catalog
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin import lifecycle
from ftbus_agents.scheduler.builtin.jobs import (
    Bookkeeper,
    Books,
    Gang,
    Job,
    attempt_name,
    attempt_number,
)
from ftbus_agents.scheduler.builtin.ledger import ONE_QUEUE, refusal
from ftbus_agents.scheduler.builtin.machines import Surveyor
from ftbus_agents.scheduler.builtin.orders import plan_orders
from ftbus_agents.scheduler.builtin.queueing import Queueing
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.holds import RECORDED_HOLDS
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import (
    SchedulerDecision,
    SchedulerPass,
    SchedulerSettings,
)

scheduling = catalog.scheduling

_OPEN = cluster.Host()


class _Roster(NamedTuple):
    """The attempts in these books, as the core is to see them."""

    books: Books
    live: dict[cluster.Attempt, cluster.ManagedJob | None]  # None: it has succeeded
    others: list[cluster.ManagedJob]  # waiting or leaving


class BuiltinScheduler:
    """Decide, publish the drafts, bring the fleet up to date, and decide again."""

    def __init__(
        self, settings: SchedulerSettings, queues: Mapping[str, scheduling.Queue] = ONE_QUEUE
    ) -> None:
        self._settings = replace(settings, act=True)
        self._queues = queues
        self._planner = SchedulerPlanner(self._settings)
        self._bookkeeper = Bookkeeper()
        self._surveyor = Surveyor(settings.only)
        self._roster: _Roster | None = None
        self._since: float | None = None

    def hear(self, event: Event) -> None:
        self._planner.hear(event)

    def decide(self, fleet: Fleet, now: float) -> SchedulerDecision:
        self._since = now if self._since is None else self._since
        books = self._bookkeeper.read(fleet)
        if self._roster is None or self._roster.books is not books:
            self._roster = _roster(books)
        seen = self._roster.live
        guilty = self._guilty(books, seen)
        # The core would page for a guilty job, which can simply be failed here.
        live = [
            replace(job, unmanaged=True) if key in guilty else job
            for key, job in seen.items()
            if job
        ]
        view = cluster.Cluster(_hosts(fleet), live + self._roster.others)
        decision = self._planner.decide(fleet, view, now)
        run = SchedulerPass(fleet, now, view, self._settings, decision=decision)
        moving = _carry_out_moves(run, books)
        for (name, _), why in guilty.items():
            outcome = scheduling.Outcome(state="failed", reason=why)
            run.publish(lifecycle.stopping(books.jobs[name].submitted, outcome))
        for key, gang in books.unsteady.items():
            if key not in guilty and (key not in moving or seen[key] is None):
                lifecycle.judge(run, gang, seen[key])
        plan_orders(run, books)
        for event in books.leftovers:
            run.close(event, scheduling.SCHEDULING_CLOSED, "its job or request is over")
        self._announce_queues(run)
        going_on = [job for job in books.jobs.values() if self._goes_on(run, books, job)]
        self._start(run, books, going_on)
        return run.decision

    def _guilty(
        self, books: Books, seen: Mapping[cluster.Attempt, cluster.ManagedJob | None]
    ) -> dict[cluster.Attempt, str]:
        history, guilty = self._planner.history, {}
        for name in sorted(history.hit_jobs() & books.jobs.keys()):
            for gang in () if books.jobs[name].stop else books.jobs[name].gangs:
                live = seen.get(gang.key)
                if why := self._last_guilt(gang) or (live and history.blamed_for(live)):
                    guilty[gang.key] = why
        return guilty

    def _last_guilt(self, gang: Gang) -> str:
        """The verdict on an attempt can come just after it was moved."""
        if gang.job.has_client or (number := attempt_number(gang.attempt)) == 1:
            return ""
        last = attempt_name(gang.job.submitted, number - 1)
        return self._planner.history.blamed_for(cluster.ManagedJob(gang.job.name, last))

    def _announce_queues(self, run: SchedulerPass) -> None:
        kind = scheduling.QUEUES_CONFIGURED
        wanted = kind.draft(scheduling.Queues(queues=dict(self._queues)), condition="queues")
        run.keep_open(run.fleet.all(kind), [wanted], scheduling.SCHEDULING_CLOSED)

    def _goes_on(self, run: SchedulerPass, books: Books, job: Job) -> bool:
        assert self._since is not None
        if job.stop:
            lifecycle.finish(run, books, job)
            return False
        if job.record is None and (reason := refusal(self._queues, job.spec.queue)):
            outcome = scheduling.Outcome(state="failed", reason=reason)
            run.publish(lifecycle.stopping(job.submitted, outcome))
            return False
        if job.has_client:
            lifecycle.expire(run, job, self._since)
        return True

    def _start(self, run: SchedulerPass, books: Books, jobs: list[Job]) -> None:
        # A new job's record would meet that of the last job of its name.
        untidy = {each.job for each in books.leftovers if each.condition == f"attempt/{each.job}"}
        ready = {job.name: job for job in jobs if job.name not in untidy}
        unadmitted = [job for job in ready.values() if job.has_client and not job.started]
        waiting = [
            gang
            for gang in books.waiting
            if gang.job.name in ready and (gang.job.started or not gang.job.has_client)
        ]
        # Queueing reads every node, which is wasted while none of them could start.
        ending = (lifecycle.last_attempt_is_ending(run, books, gang.job) for gang in waiting)
        if unadmitted or not all(ending):
            machines = self._surveyor.survey(run.fleet, books)
            queueing = Queueing(run, books, self._queues, machines, self._planner.history)
            queueing.admit(unadmitted)
            queueing.serve(waiting)


def _hosts(fleet: Fleet) -> dict[str, cluster.Host]:
    """Placement obeys the holds on the bus, so each is in force as soon as it is there."""
    hosts = dict.fromkeys(fleet.nodes, _OPEN)
    for node, hold in RECORDED_HOLDS.of(fleet).items():
        hosts[node] = cluster.Host(held=hold.reason, held_devices=hold.devices)
    return hosts


def _roster(books: Books) -> _Roster:
    live = {key: lifecycle.seen_by_core(gang) for key, gang in books.live.items()}
    waiting = (cluster.ManagedJob(*gang.key, "waiting") for gang in books.waiting)
    leaving = (
        cluster.ManagedJob(
            *key, "leaving", each.unended.seats, next(iter(each.orders.values())).event.owner
        )
        for key, each in books.bygone.items()
    )
    return _Roster(books, live, [*waiting, *leaving])


def _carry_out_moves(run: SchedulerPass, books: Books) -> set[tuple[str | None, str | None]]:
    """Returns the attempts that are on the move, or about to be."""
    decision = run.decision
    intents = {
        (each.event.job, each.event.attempt): each for each in run.fleet.all(scheduling.JOB_MOVING)
    }
    moving = set(intents)
    for at, draft in enumerate(decision.drafts):
        job = books.jobs.get(draft.job or "")
        if draft.name == scheduling.JOB_MOVING.name:
            moving.add((draft.job, draft.attempt))
        elif draft.name == scheduling.JOB_RESCHEDULED.name and job and job.has_client:
            # A client's other grants are not this one's next attempt.
            note = catalog.Note(reason="the grant is taken back")
            intent = intents[draft.job, draft.attempt].event
            decision.drafts[at] = scheduling.SCHEDULING_CLOSED.closing(intent, note)
    for action in decision.actions:
        if isinstance(action, cluster.MoveJob):
            opened, gang = intents[action.attempt], books.live[action.attempt]
            run.publish(lifecycle.requeue(gang, opened.event, opened.payload))
    decision.actions = []
    return moving
