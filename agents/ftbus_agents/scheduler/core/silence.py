"""Says which running attempts have a silent node. This is only a report, so it needs no --act.

Silence alone moves no job, so nothing else on the bus would connect the two.
"""

from collections.abc import Iterable

from ftbus import catalog
from ftbus_agents.fleet.indexes import attempt_of
from ftbus_agents.fleet.state import names_of
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.scope import PassScope

scheduling = catalog.scheduling

_OF_SILENCE = names_of(catalog.bus.CLIENT_LOST, scheduling.JOB_STATE_UNKNOWN)


def report_unknown_states(run: SchedulerPass, scope: PassScope, nodes: Iterable[str]) -> None:
    """Keep one JOB_STATE_UNKNOWN open for each silent node of each attempt that stays put.

    `nodes` has at least every silent node that has a job.
    """
    if not run.fleet.has_any(_OF_SILENCE):
        return
    losses = (each for name in nodes for each in run.fleet.node(name).all(catalog.bus.CLIENT_LOST))
    silent = {each.event.node or "": each.event for each in losses}
    moving = set(map(attempt_of, run.fleet.all(scheduling.JOB_MOVING)))
    wanted = [
        scheduling.JOB_STATE_UNKNOWN.draft(
            catalog.Note(reason=f"the agent of {node} is silent, so its ranks may have ended"),
            node=node,
            job=job.name,
            attempt=job.attempt,
            owner=job.owner,
            condition=f"unknown/{job.name}/{job.attempt}",
            cause=silent[node].id,
        )
        for job in scope.in_order(key for node in silent for key in scope.attempts_on(node))
        if job.state == "running" and job.key not in moving
        for node in job.seats
        if node in silent and not job.has_no_rank_on(node)
    ]
    run.keep_open(run.fleet.all(scheduling.JOB_STATE_UNKNOWN), wanted, scheduling.SCHEDULING_CLOSED)
