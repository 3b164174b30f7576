"""How attempts and jobs end."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ftbus import Draft, Event, catalog
from ftbus_agents.scheduler.builtin.jobs import Books, Gang, Job, attempt_name, attempt_number
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.moves import moving_draft
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

ENDING_S = 60.0  # ranks that are told to stop are waited for this long
EXPIRY_S = 600.0  # for a silent client, and for a grant that is never activated

# The statuses that spend no retry: those of `ftbus run`, and a rank lost with its node.
_NOT_THE_JOBS_FAULT: Mapping[int, tuple[Literal["fault", "evacuation", "unreachable"], str]] = {
    75: ("fault", "a hardware fault ended it"),
    76: ("evacuation", "it was evacuated"),
    scheduling.LOST_STATUS: ("unreachable", "its node lost it"),
}
_PEER_FAILED = 77


def record(gang: Gang, kind: catalog.Kind[Any], payload: catalog.Payload) -> Draft:
    """The gang's next step. It replaces the last, and keeps the cause for which that one waited."""
    last = gang.record.event if gang.record else None
    return kind.draft(
        payload,
        job=gang.job.name,
        attempt=gang.attempt,
        owner=last.owner if last else None,
        condition=gang.condition,
        cause=last.cause if last else gang.asked.id,
        expect=last or "absent",
    )


def stopping(submitted: Event, outcome: scheduling.Outcome) -> Draft:
    return scheduling.JOB_STOPPING.draft(
        outcome,
        job=submitted.job,
        condition=f"stop/{submitted.job}",
        cause=submitted.id,
        expect="absent",
    )


def is_evacuating(run: SchedulerPass, gang: Gang) -> bool:
    """Its ranks then leave one by one, and have until the evacuation's deadline."""
    orders = (each.event for each in run.fleet.all(scheduling.JOB_EVACUATE))
    return any((order.job, order.attempt) == gang.key for order in orders)


def is_forgotten(run: SchedulerPass, node: str) -> bool:
    state = run.fleet.nodes.get(node)
    return state is None or state.inventory is None


def seen_by_core(gang: Gang) -> cluster.ManagedJob | None:
    """None for an attempt that has succeeded."""
    assert gang.record is not None
    faltering = gang.running.failure is not None
    over = not gang.job.has_client and len(gang.running.statuses) == gang.granted.count
    if over and not faltering:
        return None
    state: Literal["failed", "running"] = "failed" if over else "running"
    granted = gang.record.event
    return cluster.ManagedJob(
        *gang.key, state, gang.held.seats, granted.owner, faltering, cause=granted.id
    )


def requeue(gang: Gang, moving: Event, move: scheduling.Move) -> Draft:
    """Ends the attempt. A client is told, and asks again for itself."""
    if gang.job.has_client:
        draft = record(gang, scheduling.CONTAINERS_LOST, catalog.Note(reason=move.reason))
        return replace(draft, cause=moving.id)
    failures = gang.failures + (move.why == "failure")
    wait = scheduling.Wait(reason="its last attempt is ending", failures=failures)
    attempt = attempt_name(gang.job.submitted, attempt_number(gang.attempt) + 1)
    return replace(record(gang, scheduling.JOB_WAITING, wait), attempt=attempt, cause=moving.id)


def judge(run: SchedulerPass, gang: Gang, seen: cluster.ManagedJob | None) -> None:
    """Looks at an attempt that the core has found no reason to move."""
    assert gang.record is not None
    ordered = len(gang.running.orders) == len(gang.granted.nodes)  # forgetting closes an order
    unordered = () if ordered else gang.held.nodes
    if seen is None:
        outcome = scheduling.Outcome(state="succeeded", status=0)
        run.publish(stopping(gang.job.submitted, outcome))
    elif gone := [node for node in unordered if is_forgotten(run, node)]:
        # An operator who forgets a node is the second witness that it is gone.
        move = scheduling.Move(reason=f"{gone[0]} was forgotten", why="unreachable")
        run.publish(moving_draft(seen, move, gang.record.event))
    elif not gang.job.has_client:
        _judge_failure(run, gang, seen)


def _judge_failure(run: SchedulerPass, gang: Gang, seen: cluster.ManagedJob) -> None:
    """Waits for every node, since ranks often fail before it is known that a peer's node died."""
    failure = gang.running.failure
    if failure is None or is_evacuating(run, gang):
        return
    if seen.state != "failed" and not run.reached(failure.stored.timestamp() + ENDING_S):
        return
    failed = {rank: status for rank, status in gang.running.statuses.items() if status}
    rank = min(failed, key=lambda rank: _blame(gang, rank, failed[rank]))
    if blameless := _NOT_THE_JOBS_FAULT.get(failed[rank]):
        move = scheduling.Move(reason=f"rank {rank}: {blameless[1]}", why=blameless[0])
        run.publish(moving_draft(seen, move, failure))
        return
    reason = f"rank {rank} exited with status {failed[rank]}"
    if gang.failures < gang.job.spec.retries:
        run.publish(moving_draft(seen, scheduling.Move(reason=reason, why="failure"), failure))
    else:
        outcome = scheduling.Outcome(state="failed", reason=reason, status=failed[rank])
        run.publish(stopping(gang.job.submitted, outcome))


def _blame(gang: Gang, rank: int, status: int) -> tuple[bool, bool, bool]:
    """Lowest for the rank that best explains the end: not one that only followed the others."""
    by_signal = status in (128 + 9, 128 + 15) and any(
        order.payload.stop for order in gang.running.orders.values()
    )
    return status not in _NOT_THE_JOBS_FAULT, by_signal, status == _PEER_FAILED


def expire(run: SchedulerPass, job: Job, since: float) -> None:
    """`since` is when this scheduler began: an outage of the bus must expire nothing."""

    def is_stale(event: Event) -> bool:
        return run.reached(max(since, event.stored.timestamp()) + EXPIRY_S)

    if is_stale(job.heartbeat or job.submitted):
        run.publish(
            stopping(job.submitted, scheduling.Outcome(state="failed", reason="its client is gone"))
        )
    for gang in job.gangs:
        if gang.record and gang.grant and not gang.active and is_stale(gang.record.event):
            note = catalog.Note(reason="the grant was not activated in time")
            run.publish(record(gang, scheduling.CONTAINERS_LOST, note))


def has_stragglers(run: SchedulerPass, books: Books, job: Job) -> bool:
    """Whether ranks of an earlier attempt are worth waiting for. Their chips stay taken anyway."""
    for (name, _), running in books.bygone.items():
        for node, order in running.orders.items() if name == job.name else ():
            if run.fleet.nodes[node].lost:
                continue
            if not order.payload.stop or not run.reached(order.event.stored.timestamp() + ENDING_S):
                return True
    return False


def last_attempt_is_ending(run: SchedulerPass, books: Books, job: Job) -> bool:
    moving = (each.event.job for each in run.fleet.all(scheduling.JOB_MOVING))
    return not job.has_client and (job.name in moving or has_stragglers(run, books, job))


def finish(run: SchedulerPass, books: Books, job: Job) -> None:
    assert job.stop is not None
    if not has_stragglers(run, books, job):
        outcome, last = job.stop.payload, job.record.event if job.record else job.submitted
        draft = scheduling.JOB_FINISHED.closing(job.submitted, outcome, cause=last.id)
        severity = "error" if outcome.state == "failed" else "info"
        run.publish(replace(draft, attempt=last.attempt, owner=last.owner, severity=severity))
