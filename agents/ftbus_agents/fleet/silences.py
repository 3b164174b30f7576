"""What an operator's silence means for the faults that it covers.

A silence is a FAULTS_SILENCED condition on each of its nodes, and is in force while that is open.
Every silence stops pages: the repair controller asks `silence_over`. One with `actions` also
changes the problem that `Fleet.problems` and `NodeState.problems` give, so that the scheduler, the
remedies and the breaker all leave it alone without knowing of silences.

The ranks of a job read the fault's own event, so no silence can hide a fault from them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from ftbus import Event, catalog
from ftbus.health import Impact, Problem, Remedy, read_problem

if TYPE_CHECKING:
    from ftbus_agents.fleet.state import OpenCondition

OpenSilence: TypeAlias = "OpenCondition[catalog.operators.SilenceRule]"

CHIP_SOURCE = "chips"  # the source of the chips' own codes, which their events do not name
SOURCE_NAMES = (
    CHIP_SOURCE, "kernel", "sysfs", "mounts", "bmc", "links", "check", "events", "inject",
)  # fmt: skip


def silence_over(event: Event, silences: Sequence[OpenSilence]) -> "OpenSilence | None":
    """Return the widest of a node's silences that covers what the event reports.

    The event may be a fault, a failure to read, or an isolation or a stall that faults led to.
    """
    subjects = _sources_and_codes(event) if silences else ()
    found = [
        next((each for each in _widest_first(silences) if _covers(each.payload, *subject)), None)
        for subject in subjects
    ]
    return found[0] if found and all(found) else None


def as_silenced(problem: Problem, silences: Sequence[OpenSilence]) -> Problem:
    """Return the problem as automation is to see it, given the silences of its node.

    A fatal fault keeps its impact, so its job is still moved and its chips take no new work. It
    only loses its remedy.
    """
    if problem.kind != "fault" or not any(
        each.payload.actions and _covers(each.payload, _source(problem), problem.code)
        for each in silences
    ):
        return problem
    impact = Impact.ABORT if problem.impact is Impact.ABORT else Impact.NOTE
    fault = problem.fault and problem.fault.model_copy(update={"isolate": False})
    return replace(problem, impact=impact, remedy=Remedy.NONE, fault=fault)


def _widest_first(silences: Sequence[OpenSilence]) -> list[OpenSilence]:
    return sorted(
        silences,
        key=lambda each: (not each.payload.actions, -each.stored_at - each.payload.lasts_s),
    )


def _covers(rule: catalog.operators.SilenceRule, source: str, code: str) -> bool:
    """Compare as the rules of a health file do, where `a/b` also stands for `a/b/c`."""
    if rule.code is None:
        return rule.source == source
    return rule.source in (None, source) and f"{code}/".lower().startswith(f"{rule.code}/".lower())


def _source(problem: Problem) -> str:
    return problem.node_fault.source if problem.node_fault else CHIP_SOURCE


def _sources_and_codes(event: Event) -> list[tuple[str, str]]:
    if isolation := (
        catalog.resets.DEVICE_ISOLATED.read(event) or catalog.resets.ISOLATION_PLANNED.read(event)
    ):
        return [(CHIP_SOURCE, isolation.fault.code if isolation.fault else "")]
    if problem := read_problem(event):
        return [(_source(problem), problem.code)]
    if failure := catalog.node.SOURCE_FAILED.read(event):
        return [(failure.source, "")]
    if (history := catalog.resets.RESET_RECORDED.read(event)) and history.stall:
        return [(CHIP_SOURCE, each.code) for each in history.stall.faults]
    return []
