"""Ends the attempts that must move, once each, and has their jobs run again.

    healthy, on chips to drain ────► JOB_EVACUATE ──┐ it has left, or the deadline has come
    hit by a fault, or on a dead node ──────────────┴► JOB_MOVING ──► MoveJob ──► JOB_RESCHEDULED

There is one JOB_MOVING for an attempt, however many of its nodes fail.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.indexes import FamilyIndex, attempt_of
from ftbus_agents.fleet.names import UNMOVED_PAGES
from ftbus_agents.fleet.state import OpenCondition, names_of
from ftbus_agents.scheduler.core import recoveries, swaps
from ftbus_agents.scheduler.core.cluster import Attempt, ManagedJob, MoveJob
from ftbus_agents.scheduler.core.history import AttemptHistory, AttemptRecord
from ftbus_agents.scheduler.core.reasons import MoveReason, MoveReasons
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.scope import PassScope

scheduling = catalog.scheduling
P = TypeVar("P", bound=catalog.Payload)

_PAGES = FamilyIndex(catalog.bus.OPERATOR_NEEDED, UNMOVED_PAGES)
_OF_MOVES = names_of(scheduling.JOB_MOVING, scheduling.JOB_EVACUATE, scheduling.MOVE_PLANNED)
_QUIET_S = 1.0
_MOST_NODES = 64
_MOST_RANKS = 4096


def concerns_moves(run: SchedulerPass, scope: PassScope, history: AttemptHistory) -> bool:
    """Whether a `JobMover` has anything to follow up, while no attempt is threatened."""
    hit = any(map(scope.attempts_of, history.hit_jobs()))
    return hit or run.fleet.has_any(_OF_MOVES) or bool(_PAGES.of(run.fleet))


class JobMover:
    """Decides the moves of one pass.

    `outcomes` has None for each move that the back end has made, and otherwise its last error.
    `unheld` are the nodes whose hold is not yet in force.
    """

    def __init__(
        self,
        run: SchedulerPass,
        reasons: MoveReasons,
        history: AttemptHistory,
        outcomes: Mapping[Attempt, str | None],
        unheld: set[str],
    ) -> None:
        self._run = run
        self._history = history
        self._outcomes = outcomes
        self._unheld = unheld
        self._reasons = reasons
        self._moving = self._by_attempt(scheduling.JOB_MOVING)
        self._evacuating = self._by_attempt(scheduling.JOB_EVACUATE)
        self._plans: list[Draft] = []
        self._pages: list[Draft] = []

    def _by_attempt(self, kind: catalog.Kind[P]) -> dict[Attempt, OpenCondition[P]]:
        return {attempt_of(each): each for each in self._run.fleet.all(kind)}

    def reconcile(self, scope: PassScope, threatened: Iterable[Attempt]) -> None:
        """Plan for the attempts that are near trouble, have been hit, or are under way."""
        run, fleet = self._run, self._run.fleet
        names = {name for name, _ in (*self._moving, *self._evacuating)} | self._history.hit_jobs()
        of_note = (key for name in names for key in scope.attempts_of(name))
        movable = {
            job.key: job
            for job in scope.in_order((*threatened, *of_note))
            if job.state in ("running", "failed") and not job.unmanaged
        }
        self._close_finished(movable, scope)
        for job in movable.values():
            if why := self._history.blamed_for(job):
                job = replace(job, immovable=why)
            self._plan(job, self._history.of(job))
        plans = fleet.all(scheduling.MOVE_PLANNED)
        run.keep_open(plans, self._plans, scheduling.SCHEDULING_CLOSED)
        run.keep_open(_PAGES.of(fleet), self._pages, catalog.bus.INCIDENT_CLOSED)

    def _close_finished(self, movable: Mapping[Attempt, ManagedJob], scope: PassScope) -> None:
        """Close the moves and evacuations of attempts that the cluster manager no longer has."""
        for key, moving in self._moving.items():
            if key in movable:
                continue
            again = any(each != key for each in scope.attempts_of(key[0]))
            if again or self._was_made(key):
                self._run.publish(scheduling.JOB_RESCHEDULED.closing(moving.event, moving.payload))
            else:
                self._drop(moving.event, "the attempt has ended, and is not to run again")
        for key, evacuating in self._evacuating.items():
            if key not in movable or key in self._moving:
                self._drop(evacuating.event, "the evacuation is over")

    def _was_made(self, key: Attempt) -> bool:
        return key in self._outcomes and self._outcomes[key] is None

    def _drop(self, opened: Event, reason: str) -> None:
        self._run.close(opened, scheduling.SCHEDULING_CLOSED, reason)

    def _plan(self, job: ManagedJob, record: AttemptRecord) -> None:
        """Take the next step for one attempt: see the diagram above."""
        if moving := self._moving.get(job.key):
            self._carry_out(job, record, moving)
            return
        if record.moved or self._was_made(job.key):
            return
        reasons = self._due_reasons(job, record)
        ours = [each for each in reasons if self._run.acts_on(each.node)]
        if reasons and not ours:
            plan = _about(job, scheduling.MOVE_PLANNED, _move(reasons), "plan/move/")
            self._plans.append(replace(plan, cause=reasons[0].cause.id))
            if self._run.settings.act and reasons[0].why != "evacuation":
                outside = f"{reasons[0].reason}, but that node is outside the scheduler's --only"
                self._page(job, outside, reasons[0].cause)
        if ours and ours[0].why == "evacuation" and job.key not in self._evacuating:
            job = replace(job, immovable=job.immovable or job.no_evacuation)
        if ours and job.immovable:
            self._page(job, f"{ours[0].reason}, but {job.immovable}", ours[0].cause)
            if not job.cancel:
                return
        if ours and ours[0].why != "evacuation":
            self._report_unreachable(job, ours)
            self._begin(job, _move(ours), ours[0].cause)
        elif evacuating := self._evacuating.get(job.key):
            self._follow_evacuation(job, record, evacuating, ours)
        elif ours:
            deadline = self._run.now + self._run.settings.evacuation_s
            evacuation = scheduling.Evacuation(reason=ours[0].reason, deadline=deadline)
            draft = _about(job, scheduling.JOB_EVACUATE, evacuation, "evacuate/")
            self._run.publish(replace(draft, cause=ours[0].cause.id, expect="absent"))

    def _due_reasons(self, job: ManagedJob, record: AttemptRecord) -> list[MoveReason]:
        """List the job's reasons to move, but for those that it recovers from by itself."""
        run, reasons = self._run, self._reasons.of(job, record)
        if not (reasons and (bound := recoveries.recovering_ranks(run, job))):
            return reasons
        reasons = [each for each in reasons if not swaps.is_loss_of_no_rank(run, job, record, each)]
        for loss in reasons:
            news = loss.cause.stored.timestamp() >= record.planned_at
            if loss.why == "unreachable" and news and loss.cause.id not in record.told_of:
                record.told_of[loss.cause.id] = run.now
                self._report_unreachable(job, [loss] if run.acts_on(loss.node) else [])
        reasons = recoveries.still_due(run, reasons, record, bound)
        if job.key not in self._evacuating and all(each.why == "evacuation" for each in reasons):
            reasons = swaps.make_way(run, job, record, reasons)
        self._history.keep(job, record)
        return reasons

    def _report_unreachable(self, job: ManagedJob, reasons: list[MoveReason]) -> None:
        """Tell the job's other ranks, which would else wait for the dead node until time-out."""
        losses = [each for each in reasons if each.why == "unreachable"]
        if not losses:
            return
        seats = (seat for loss in losses for seat in job.seats[loss.node])
        ranks = sorted({seat.rank for seat in seats if seat.rank is not None})
        kind = catalog.ranks.FTB_MPI_PROCS_UNREACHABLE
        self._run.publish(
            kind.draft(
                kind.payload(reason=losses[0].reason),
                node=losses[0].node,
                job=job.name,
                attempt=job.attempt,
                ranks=ranks[:_MOST_RANKS],
                owner=job.owner,
                cause=losses[0].cause.id,
            )
        )

    def _begin(self, job: ManagedJob, move: scheduling.Move, cause: Event) -> None:
        self._run.publish(moving_draft(job, move, cause))

    def _follow_evacuation(
        self,
        job: ManagedJob,
        record: AttemptRecord,
        order: OpenCondition[scheduling.Evacuation],
        wanted: list[MoveReason],
    ) -> None:
        """Begin the move once the ranks have left, or at the deadline.

        Ranks that have left are always restarted, even if the drain has been called off. But they
        are forced out at the deadline only if the drain is still wanted.
        """
        run, deadline = self._run, order.payload.deadline
        answered = record.answered >= order.stored_at
        failed = job.state == "failed" and (answered or not job.doubtful)
        left = failed or (answered and not self._has_ranks(job))
        if run.settings.act and (left or (wanted and run.reached(deadline))):
            nodes = tuple(dict.fromkeys(each.node for each in wanted))[:_MOST_NODES]
            move = scheduling.Move(reason=order.payload.reason, why="evacuation", nodes=nodes)
            self._begin(job, move, order.event)
        elif not wanted and run.reached(deadline + run.settings.abort_s):
            self._drop(order.event, "the evacuation is no longer wanted")

    def _carry_out(
        self, job: ManagedJob, record: AttemptRecord, moving: OpenCondition[scheduling.Move]
    ) -> None:
        """Have the back end make a move that is on record, and announce it once it is made."""
        run, move, began = self._run, moving.payload, moving.stored_at
        if job.immovable:
            self._page(job, f"{move.reason}, but {job.immovable}", moving.event)
        if not run.settings.act or not all(map(run.acts_on, move.nodes)):
            self._drop(moving.event, "this scheduler may not act there")
        elif job.immovable and (not job.cancel or self._was_made(job.key)):
            self._drop(moving.event, "the job cannot run again")
        elif self._was_made(job.key):
            run.publish(scheduling.JOB_RESCHEDULED.closing(moving.event, move))
        elif move.why == "evacuation" and self._can_stay(job, record):
            if run.reached(began + run.settings.abort_s):
                self._drop(moving.event, "the evacuation is no longer wanted")
        else:
            # Hold first, or the job could start again on the chips that it is leaving.
            held = self._unheld.isdisjoint((*move.nodes, *job.nodes))
            due = self._has_settled(job, record) or run.reached(began + run.settings.abort_s)
            if held and due:
                run.decision.actions.append(MoveJob(job, job.key, move.reason))
            if not job.immovable and run.reached(began + run.settings.stuck_s):
                error = self._outcomes.get(job.key) if held else "its node cannot be held"
                # A new scheduler finds an old move, and tries it before it wakes anyone.
                if error or self._paged(job):
                    self._page(job, f"{move.reason}, but {error}", moving.event)

    def _can_stay(self, job: ManagedJob, record: AttemptRecord) -> bool:
        """Whether an evacuation is no longer needed, and has not yet disturbed the job.

        A move can be refused for hours, and its drain be paused or given up meanwhile.
        """
        whole = job.state == "running" and not job.faltering and not record.answered
        return whole and not self._reasons.of(job, record)

    def _has_settled(self, job: ManagedJob, record: AttemptRecord) -> bool:
        """Whether the job's ranks have reported and left, and no more of its nodes are failing.

        Nodes that fail together do so over a moment. A next attempt that began within it would
        land on those still to fail.
        """
        if job.state == "running" and self._has_ranks(job):
            return False
        failures = (each for each in self._reasons.of(job, record) if each.why != "evacuation")
        latest = max((each.cause.stored.timestamp() for each in failures), default=None)
        return len(job.nodes) < 2 or latest is None or self._run.reached(latest + _QUIET_S)

    def _has_ranks(self, job: ManagedJob) -> bool:
        """Whether any rank that can still be heard is bound."""
        return any(recoveries.audible_ranks(self._run, job))

    def _paged(self, job: ManagedJob) -> OpenCondition[catalog.bus.Page] | None:
        return self._run.fleet.get(
            catalog.bus.OPERATOR_NEEDED, None, _condition(UNMOVED_PAGES.prefix, job)
        )

    def _page(self, job: ManagedJob, reason: str, cause: Event) -> None:
        remedy = "End the job, or have it run again, with the cluster manager's own commands."
        page = catalog.bus.Page(reason=f"The job must move: {reason}", remedy=remedy)
        draft = _about(job, catalog.bus.OPERATOR_NEEDED, page, UNMOVED_PAGES.prefix)
        # One page for an incident: a changed wording must not wake anyone again.
        paged = self._paged(job)
        payload = paged.event.payload if paged else draft.payload
        self._pages.append(replace(draft, cause=cause.id, payload=payload))


def moving_draft(job: ManagedJob, move: scheduling.Move, cause: Event) -> Draft:
    """Draft the JOB_MOVING that begins a move. The broker takes only one for an attempt."""
    draft = _about(job, scheduling.JOB_MOVING, move, "move/")
    return replace(draft, cause=cause.id, expect="absent")


def _move(reasons: list[MoveReason]) -> scheduling.Move:
    gravest = reasons[0]
    nodes = tuple(dict.fromkeys(each.node for each in reasons if each.why == gravest.why))
    return scheduling.Move(reason=gravest.reason, why=gravest.why, nodes=nodes[:_MOST_NODES])


def _about(
    job: ManagedJob, kind: catalog.Kind[Any], payload: catalog.Payload, prefix: str
) -> Draft:
    return kind.draft(
        payload,
        job=job.name,
        attempt=job.attempt,
        owner=job.owner,
        condition=_condition(prefix, job),
    )


def _condition(prefix: str, job: ManagedJob) -> str:
    return f"{prefix}{job.name}/{job.attempt}"
