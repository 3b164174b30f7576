"""Moves attempts, once each.

    healthy, on a group to reset ──► JOB_EVACUATE ──┐ it has left, or the deadline has come
    hit by a fault, or on a dead node ──────────────┴► JOB_MOVING ──► MoveJob ──► JOB_RESCHEDULED

There is one JOB_MOVING for an attempt, however many of its nodes fail.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ftbus import Draft, Event, catalog
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.scheduler.core.cluster import Attempt, Job, MoveJob
from ftbus_agents.scheduler.core.evidence import Evidence, Heard, managers_attempt
from ftbus_agents.scheduler.core.round import Round
from ftbus_agents.scheduler.core.troubles import Trouble, Troubles

scheduling = catalog.scheduling
P = TypeVar("P", bound=catalog.Payload)

_PAGE = "unmoved/"
_QUIET_S = 1.0
_MOST_NODES = 64
_MOST_RANKS = 4096


class Moves:
    """The moves of one round. `outcomes` has None for a move that the back end has made, and
    otherwise its last error. `unheld` are the nodes whose hold is not yet in force."""

    def __init__(
        self,
        round: Round,
        troubles: Troubles,
        evidence: Evidence,
        outcomes: Mapping[Attempt, str | None],
        unheld: set[str],
    ) -> None:
        self._round = round
        self._evidence = evidence
        self._outcomes = outcomes
        self._unheld = unheld
        self._troubles = troubles
        self._moving = self._by_attempt(scheduling.JOB_MOVING)
        self._evacuating = self._by_attempt(scheduling.JOB_EVACUATE)
        self._plans: list[Draft] = []
        self._pages: list[Draft] = []

    def _by_attempt(self, kind: catalog.Kind[P]) -> dict[Attempt, OpenCondition[P]]:
        opened = self._round.fleet.all(kind)
        return {(each.event.job or "", each.event.attempt or ""): each for each in opened}

    def plan(self) -> None:
        round, fleet = self._round, self._round.fleet
        movable = {
            job.key: job
            for job in round.cluster.jobs
            if job.state in ("running", "failed") and not job.unmanaged
        }
        self._close_bygones(movable)
        under_way = {name for name, _ in (*self._moving, *self._evacuating)}
        of_note = under_way | self._evidence.hit_jobs()
        for job in movable.values():
            if job.name not in of_note and not self._troubles.may_concern(job):
                continue
            if guilt := self._evidence.guilt(job):
                job = replace(job, immovable=guilt)
            self._plan(job, self._evidence.of(job))
        plans = (each.event for each in fleet.all(scheduling.MOVE_PLANNED))
        round.keep_open(plans, self._plans, scheduling.SCHEDULING_CLOSED)
        pages = (each.event for each in fleet.all(catalog.bus.OPERATOR_NEEDED))
        ours = (page for page in pages if (page.condition or "").startswith(_PAGE))
        round.keep_open(ours, self._pages, catalog.bus.INCIDENT_CLOSED)

    def _close_bygones(self, movable: Mapping[Attempt, Job]) -> None:
        for key, moving in self._moving.items():
            if key in movable:
                continue
            jobs = self._round.cluster.jobs
            again = any(job.name == key[0] and job.attempt != key[1] for job in jobs)
            if again or self._was_made(key):
                self._round.publish(
                    scheduling.JOB_RESCHEDULED.closing(moving.event, moving.payload)
                )
            else:
                self._drop(moving.event, "the attempt has ended, and is not to run again")
        for key, evacuating in self._evacuating.items():
            if key not in movable or key in self._moving:
                self._drop(evacuating.event, "the evacuation is over")

    def _was_made(self, key: Attempt) -> bool:
        return key in self._outcomes and self._outcomes[key] is None

    def _drop(self, opened: Event, reason: str) -> None:
        self._round.close(opened, scheduling.SCHEDULING_CLOSED, reason)

    def _plan(self, job: Job, heard: Heard) -> None:
        if moving := self._moving.get(job.key):
            self._carry_out(job, heard, moving)
            return
        if heard.moved or self._was_made(job.key):
            return
        troubles = self._troubles.of(job, heard)
        ours = [trouble for trouble in troubles if self._round.acts_on(trouble.node)]
        if troubles and not ours:
            plan = _about(job, scheduling.MOVE_PLANNED, _move(troubles), "plan/move/")
            self._plans.append(replace(plan, cause=troubles[0].cause.id))
        if ours and job.immovable:
            self._page(job, f"{ours[0].reason}, but {job.immovable}", ours[0].cause)
            if not job.cancel:
                return
        if ours and ours[0].why != "evacuation":
            self._report_unreachable(job, ours)
            self._begin(job, _move(ours), ours[0].cause)
        elif evacuating := self._evacuating.get(job.key):
            self._follow_evacuation(job, heard, evacuating, ours)
        elif ours:
            deadline = self._round.now + self._round.settings.evacuation_s
            evacuation = scheduling.Evacuation(reason=ours[0].reason, deadline=deadline)
            draft = _about(job, scheduling.JOB_EVACUATE, evacuation, "evacuate/")
            self._round.publish(replace(draft, cause=ours[0].cause.id, expect="absent"))

    def _report_unreachable(self, job: Job, troubles: list[Trouble]) -> None:
        losses = [trouble for trouble in troubles if trouble.why == "unreachable"]
        if not losses:
            return
        seats = (seat for loss in losses for seat in job.seats[loss.node])
        ranks = sorted({seat.rank for seat in seats if seat.rank is not None})
        kind = catalog.ranks.FTB_MPI_PROCS_UNREACHABLE
        self._round.publish(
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

    def _begin(self, job: Job, move: scheduling.Move, cause: Event) -> None:
        self._round.publish(moving_draft(job, move, cause))

    def _follow_evacuation(
        self,
        job: Job,
        heard: Heard,
        order: OpenCondition[scheduling.Evacuation],
        wanted: list[Trouble],
    ) -> None:
        """Ranks that were asked to leave are always restarted, even after a pause. Only while
        the reset is still wanted are they made to."""
        round, deadline = self._round, order.payload.deadline
        answered = heard.answered >= order.event.stored.timestamp()
        failed = job.state == "failed" and (answered or not job.doubtful)
        left = failed or (answered and not self._has_ranks(job))
        if round.settings.act and (left or (wanted and round.has_come(deadline))):
            nodes = tuple(dict.fromkeys(trouble.node for trouble in wanted))[:_MOST_NODES]
            move = scheduling.Move(reason=order.payload.reason, why="evacuation", nodes=nodes)
            self._begin(job, move, order.event)
        elif not wanted and round.has_come(deadline + round.settings.abort_s):
            self._drop(order.event, "the evacuation is no longer wanted")

    def _carry_out(self, job: Job, heard: Heard, moving: OpenCondition[scheduling.Move]) -> None:
        round, move, began = self._round, moving.payload, moving.event.stored.timestamp()
        if job.immovable:
            self._page(job, f"{move.reason}, but {job.immovable}", moving.event)
        if not round.settings.act or not all(map(round.acts_on, move.nodes)):
            self._drop(moving.event, "this scheduler may not act there")
        elif job.immovable and (not job.cancel or self._was_made(job.key)):
            self._drop(moving.event, "the job cannot run again")
        elif self._was_made(job.key):
            round.publish(scheduling.JOB_RESCHEDULED.closing(moving.event, move))
        elif move.why == "evacuation" and self._can_stay(job, heard):
            if round.has_come(began + round.settings.abort_s):
                self._drop(moving.event, "the evacuation is no longer wanted")
        else:
            # Hold first, or the job could start again on the chips that it is leaving.
            held = self._unheld.isdisjoint((*move.nodes, *job.seats))
            due = self._has_settled(job, heard) or round.has_come(began + round.settings.abort_s)
            if held and due:
                round.decision.actions.append(MoveJob(job, job.key, move.reason))
            if not job.immovable and round.has_come(began + round.settings.stuck_s):
                error = self._outcomes.get(job.key) if held else "its node cannot be held"
                # A new scheduler finds an old move, and tries it before it wakes anyone.
                if error or self._paged(job):
                    self._page(job, f"{move.reason}, but {error}", moving.event)

    def _can_stay(self, job: Job, heard: Heard) -> bool:
        """A move can be refused for hours, and its reset be paused or given up meanwhile."""
        whole = job.state == "running" and not job.faltering and not heard.answered
        return whole and not self._troubles.of(job, heard)

    def _has_settled(self, job: Job, heard: Heard) -> bool:
        """Its ranks have had their say, and no more of its nodes are failing.

        Nodes that fail together do so over a moment. A next attempt that began within it would
        land on those still to fail.
        """
        if job.state == "running" and self._has_ranks(job):
            return False
        failures = (each for each in self._troubles.of(job, heard) if each.why != "evacuation")
        latest = max((each.cause.stored.timestamp() for each in failures), default=None)
        return len(job.seats) < 2 or latest is None or self._round.has_come(latest + _QUIET_S)

    def _has_ranks(self, job: Job) -> bool:
        """Whether any rank that can still be heard is bound."""
        nodes = (self._round.fleet.nodes.get(node) for node in job.seats)
        return any(
            bound.event.job == job.name
            and managers_attempt(bound.event.attempt or job.attempt)
            == managers_attempt(job.attempt)
            for node in nodes
            if node is not None and not node.lost
            for bound in node.all(catalog.ranks.RANK_BOUND)
        )

    def _paged(self, job: Job) -> OpenCondition[catalog.bus.Page] | None:
        return self._round.fleet.get(catalog.bus.OPERATOR_NEEDED, None, _condition(_PAGE, job))

    def _page(self, job: Job, reason: str, cause: Event) -> None:
        remedy = "End the job, or have it run again, with the cluster manager's own commands."
        page = catalog.bus.Page(reason=f"The job must move: {reason}", remedy=remedy)
        draft = _about(job, catalog.bus.OPERATOR_NEEDED, page, _PAGE)
        # One page for an incident: a changed wording must not wake anyone again.
        paged = self._paged(job)
        payload = paged.event.payload if paged else draft.payload
        self._pages.append(replace(draft, cause=cause.id, payload=payload))


def moving_draft(job: Job, move: scheduling.Move, cause: Event) -> Draft:
    draft = _about(job, scheduling.JOB_MOVING, move, "move/")
    return replace(draft, cause=cause.id, expect="absent")


def _move(troubles: list[Trouble]) -> scheduling.Move:
    gravest = troubles[0]
    nodes = tuple(dict.fromkeys(each.node for each in troubles if each.why == gravest.why))
    return scheduling.Move(reason=gravest.reason, why=gravest.why, nodes=nodes[:_MOST_NODES])


def _about(job: Job, kind: catalog.Kind[Any], payload: catalog.Payload, prefix: str) -> Draft:
    return kind.draft(
        payload,
        job=job.name,
        attempt=job.attempt,
        owner=job.owner,
        condition=_condition(prefix, job),
    )


def _condition(prefix: str, job: Job) -> str:
    return f"{prefix}{job.name}/{job.attempt}"
