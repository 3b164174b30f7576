"""Opens and closes JOB_BLAMED, the verdict that a burst of faults is its job's doing.

fleet/blame.py has the rule. This module gathers the faults of all nodes for it.
"""

from collections.abc import Iterable

from ftbus import catalog
from ftbus_agents.fleet import names
from ftbus_agents.fleet.blame import Sighting, Verdict, find_bursts
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.reconcile import RepairPass

resets = catalog.resets


class Verdicts:
    """An index of the fleet's faults and verdicts, by code. A restart would lose nothing."""

    def __init__(self) -> None:
        self._sightings: dict[str, dict[str, list[Sighting]]] = {}  # by code, and then by node
        self._verdicts: dict[str, list[Verdict]] = {}  # by code
        self._changed: set[str] = set()  # the codes whose sightings have not been judged yet

    def job_is_to_blame(self, target: catalog.resets.Target) -> bool:
        """Whether a job is to blame for this fault, so that it does not count against the chip."""
        return any(_covers(each, target) for each in self._verdicts.get(target.code, ()))

    def update(self, view: NodeView) -> None:
        """Replace what is known of one node's faults."""
        seen: dict[str, list[Sighting]] = {}
        for sighting in _sightings_on(view):
            seen.setdefault(sighting.target.code, []).append(sighting)
        for code in seen.keys() | self._sightings.keys():
            nodes = self._sightings.setdefault(code, {})
            if nodes.pop(view.name, None) != seen.get(code):
                self._changed.add(code)
            if code in seen:
                nodes[view.name] = seen[code]
            if not nodes:
                del self._sightings[code]

    def reconcile(self, run: RepairPass) -> set[str]:
        """Open and close the verdicts, and return the nodes whose faults that may concern."""
        verdicts: dict[str, list[Verdict]] = {}
        for opened in run.fleet.all(resets.JOB_BLAMED):
            verdict = Verdict(opened.event.job, opened.payload)
            covered = (_covers(verdict, each.target) for each in self._seen(verdict.blame.code))
            if run.reached(verdict.blame.until) and not any(covered):
                run.end(opened, "its faults are over")
            else:
                verdicts.setdefault(verdict.blame.code, []).append(verdict)
        before, self._verdicts = self._verdicts, verdicts
        for code in sorted(self._changed | _differing(before, verdicts)):
            self._judge(code, run)
        self._changed.clear()
        codes = _differing(before, verdicts)
        return {node for code in codes for node in self._sightings.get(code, ())}

    def _seen(self, code: str) -> Iterable[Sighting]:
        return (each for node in self._sightings.get(code, {}).values() for each in node)

    def _judge(self, code: str, run: RepairPass) -> None:
        by_job: dict[str, list[Sighting]] = {}
        for each in self._seen(code):
            if each.target.job is not None and not self.job_is_to_blame(each.target):
                by_job.setdefault(each.target.job, []).append(each)
        chips, window_s = run.settings.blame_chips, run.settings.blame_window_s
        for job, sightings in sorted(by_job.items()):
            for verdict, first in find_bursts(job, sightings, chips, window_s):
                # It counts in this very pass, ahead of the breaker and of any isolation.
                self._verdicts.setdefault(code, []).append(verdict)
                condition = names.BLAMES.name(code, f"{verdict.blame.since:.3f}", job)
                run.put(
                    resets.JOB_BLAMED.draft(
                        verdict.blame, job=job, condition=condition, cause=first.event_id
                    )
                )


def _covers(verdict: Verdict, target: catalog.resets.Target) -> bool:
    return verdict.covers(target.job, target.code, target.since)


def _differing(one: dict[str, list[Verdict]], other: dict[str, list[Verdict]]) -> set[str]:
    return {code for code in one.keys() | other.keys() if one.get(code) != other.get(code)}


def _sightings_on(view: NodeView) -> list[Sighting]:
    """List the node's faults, with those that are over but can still cost a chip its budget."""
    if view.state.in_maintenance:
        return []
    found = [(each.target, each.event) for each in view.faults]
    for order in view.state.all(resets.RESET_ORDERED):
        found += [(target, order.event) for target in order.payload.faults]
    for history in view.state.all(resets.RESET_RECORDED):
        refundable = (each for each in history.payload.charges if each.mended and not each.spared)
        found += [(each.fault, history.event) for each in refundable]
    for kind in (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED):
        plans = view.state.all(kind)
        found += [(each.payload.fault, each.event) for each in plans if each.payload.fault]
    return [Sighting(view.name, target, event.id) for target, event in found]
