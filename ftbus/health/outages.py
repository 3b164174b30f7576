"""Says which faults may be part of an outage, and what an outage makes of them."""

from dataclasses import replace

from ftbus.events.catalog.node import Impact, Remedy
from ftbus.events.catalog.outages import Outage
from ftbus.health.problem import Problem


def counts_towards_outage(problem: Problem) -> bool:
    """Whether the fault may be shared, and would by itself cost a node or call a person."""
    if problem.shared_cause is None or problem.impact is Impact.NOTE:
        return False
    return problem.in_outage or problem.impact >= Impact.HOLD or problem.remedy is not Remedy.NONE


def explained_by(problem: Problem, outage: Outage | None) -> Problem:
    """Return the problem as automation is to see it, given the outage of its cause, if any.

    The impact `abort` stays. The node's agent ends every rank that starts there, so a node that
    took work would only use up the queue.
    """
    if outage is None or problem.since < outage.since or not counts_towards_outage(problem):
        return problem
    impact = Impact.ABORT if problem.impact is Impact.ABORT else Impact.AVOID
    return replace(problem, impact=impact, remedy=Remedy.NONE, in_outage=True)
