"""Has a job that recovers in place leave drained chips, and run on.

    standbys there ──► ranks there ──► nothing of the job is bound there
      SWAP_REQUESTED     SWAP_REQUESTED    its manager's chips are freed

The standbys go first, so that no rank is moved to one of them. If the job cannot swap, has too few
standbys elsewhere, or does not do as it is asked, it is evacuated like any other.

All of this goes by RANK_BOUND, since no cluster manager knows which process has which rank.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ftbus import catalog
from ftbus.limits import RANKS_PER_NODE
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.scheduler.core.cluster import Attempt, EvictLeftovers, ManagedJob
from ftbus_agents.scheduler.core.drains import Drains
from ftbus_agents.scheduler.core.history import AttemptRecord
from ftbus_agents.scheduler.core.reasons import MoveReason
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.recoveries import Bindings, audible_ranks, is_standby
from ftbus_agents.scheduler.core.scope import PassScope

Bound = OpenCondition[catalog.ranks.Binding]

_ANSWER_S = 10.0
_MOST_ASKS = 3  # a wrapper ignores a request that meets a recovery
_EXIT_WAITS = 6  # times `abort_s`, for a pod to end by itself once its wrappers have


def make_way(
    run: SchedulerPass, job: ManagedJob, record: AttemptRecord, drains: list[MoveReason]
) -> list[MoveReason]:
    """Take the next step of the diagram. Return the drains if the whole job must leave instead."""
    ours = [each for each in drains if run.acts_on(each.node)]
    bound = list(audible_ranks(run, job))
    if not ours or job.faltering or not all(each.payload.recovers for each in bound):
        return drains
    if any(each.node in job.chipless for each in ours):
        return drains  # what runs there is no rank, so no standby can take its place
    holders = _holders(bound)
    standbys = [each for each in bound if is_standby(each)]
    leaving = [each for each in holders if _is_under(each, drains)]
    dismissed = [each for each in standbys if _is_under(each, drains)]
    in_place = any(each.payload.recovers == "in-place" for each in holders)
    enough = len(leaving) <= len(standbys) - len(dismissed)
    # Some rank must stay, to give the state.
    if leaving and not (in_place and enough and len(leaving) < len(holders)):
        return drains
    if asked := [each for each in dismissed or leaving if _is_under(each, ours)]:
        return [] if _ask(run, job, record, asked, ours[0]) else drains
    causes = {each.cause.id for each in ours}
    record.swaps = {id: at for id, at in record.swaps.items() if id in causes}
    for drain in ours if job.frees_chips == "evict" else ():
        _evict_leftovers(run, job, record, drain, bound)
    return [each for each in drains if any(_is_under(rank, [each]) for rank in leaving)]


def _holders(bound: Bindings) -> Bindings:
    """Return each rank's wrapper. One that has been replaced is bound for a moment longer."""
    by_age = sorted((each for each in bound if not is_standby(each)), key=lambda b: b.event.seq)
    return list({each.event.ranks: each for each in by_age}.values())


def _is_under(bound: Bound, drains: Iterable[MoveReason]) -> bool:
    return any(each.node == bound.event.node and _may_use(bound, each.devices) for each in drains)


def _may_use(bound: Bound, devices: Sequence[int] | None) -> bool:
    own = bound.payload.devices
    return devices is None or not own or not set(own).isdisjoint(devices)


def _ask(
    run: SchedulerPass, job: ManagedJob, record: AttemptRecord, asked: Bindings, drain: MoveReason
) -> bool:
    """Ask these wrappers to leave, unless that is pending. Return False once it is of no use."""
    times = [record.swaps.setdefault(each.event.id, []) for each in asked]
    if not run.reached(max((each[-1] for each in times if each), default=0.0) + _ANSWER_S):
        return True
    if max(map(len, times)) == _MOST_ASKS:
        return False
    for each in times:
        each.append(run.now)
    run.publish(
        catalog.recovery.SWAP_REQUESTED.draft(
            catalog.Note(reason=drain.reason),
            job=job.name,
            attempt=asked[0].event.attempt,
            ranks=sorted(rank for each in asked for rank in each.event.ranks)[:RANKS_PER_NODE],
            owner=asked[0].event.owner,
            cause=drain.cause.id,
        )
    )
    return not run.reached(run.now + _ANSWER_S)


def _evict_leftovers(
    run: SchedulerPass, job: ManagedJob, record: AttemptRecord, drain: MoveReason, bound: Bindings
) -> None:
    """Evict the pods that stay on drained chips with no wrapper, as those with a sidecar do."""
    here = [each for each in bound if each.event.node == drain.node]
    if any(_may_use(each, drain.devices) for each in here):
        return
    [since] = record.swaps.setdefault(drain.cause.id, [run.now])
    if run.reached(since + _EXIT_WAITS * run.settings.abort_s):
        devices = None if drain.devices is None else frozenset(drain.devices)
        in_use = frozenset(device for each in here for device in each.payload.devices)
        run.decision.actions.append(
            EvictLeftovers(job.key, drain.node, devices, in_use, drain.reason)
        )


def is_loss_of_no_rank(
    run: SchedulerPass, job: ManagedJob, record: AttemptRecord, reason: MoveReason
) -> bool:
    """Whether a dead node had only the job's standbys, or nothing of it any more."""
    if reason.why != "unreachable":
        return False
    there = run.fleet.node(reason.node).all(catalog.ranks.RANK_BOUND)
    own = [each for each in there if each.event.job == job.name]
    # With no binding there, and no recovery yet, a rank may have been about to start.
    return all(map(is_standby, own)) and bool(own or record.planned_at)


class ChipLender:
    """Hides from each pass the chips that a job has left, and its manager cannot take back.

    Their group then counts as drained, and is reset while the allocation lasts. That holds only
    while the job's ranks run elsewhere, since its script may start others anywhere once they end.
    The job stays on the node, so a reboot waits for its end.

    It keeps each attempt that it has changed, as the manager has it and as the pass sees it.
    """

    def __init__(self) -> None:
        self._changed: dict[Attempt, tuple[ManagedJob, ManagedJob]] = {}

    def update(self, run: SchedulerPass, scope: PassScope, drains: Drains) -> None:
        if not (drains or self._changed):
            return
        last, self._changed = self._changed, {}
        drained = (key for node in drains for key in scope.attempts_on(node))
        for seen in scope.in_order((*last, *drained)):
            real, shown = last.get(seen.key, (seen, seen))
            real = real if shown is seen else seen
            if (job := _without_left_chips(run, real, drains)) != seen:
                scope.substitute(job)
            if job is not real:
                self._changed[job.key] = real, scope.jobs[job.key]


def _without_left_chips(run: SchedulerPass, job: ManagedJob, drains: Drains) -> ManagedJob:
    if (job.frees_chips, job.state) != ("lend", "running"):
        return job
    bound = list(audible_ranks(run, job))
    if not (all(each.payload.recovers for each in bound) and _holders(bound)):
        return job
    seats, chipless = dict(job.seats), set(job.chipless)
    for name in filter(run.acts_on, drains.keys() & job.seats.keys()):
        node, groups = run.fleet.node(name), [hold.devices for hold in drains[name]]
        if node.lost or None in groups:
            continue
        here = [each for each in bound if each.event.node == name]
        idle = (each for each in groups if not any(_may_use(one, each) for one in here))
        if left := {device for each in idle for device in each or ()}:
            every = (catalog.scheduling.Seat(device=device) for device in node.devices)
            seats[name] = tuple(seat for seat in seats[name] or every if seat.device not in left)
            if not seats[name]:
                del seats[name]
                chipless.add(name)
    return replace(job, seats=seats, chipless=frozenset(chipless))
