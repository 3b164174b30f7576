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


_Fault = resets.Target | resets.IncidentFault
_Suspect = tuple[str, str | None]  # a code, and the job that its faults name


class Verdicts:
    """An index of the fleet's faults and verdicts, by code and job. A restart loses nothing."""

    def __init__(self) -> None:
        self._sightings: dict[_Suspect, dict[str, list[Sighting]]] = {}  # and then by node
        self._on_node: dict[str, list[_Suspect]] = {}
        # Each verdict is also listed with None for its job, since it covers the faults of no job.
        self._verdicts: dict[_Suspect, list[Verdict]] = {}
        self._changed: set[_Suspect] = set()  # those whose sightings have not been judged yet

    def job_is_to_blame(self, target: _Fault) -> bool:
        """Whether a job is to blame for this fault, so that it does not count against the chip."""
        if not self._verdicts:
            return False
        verdicts = self._verdicts.get((target.code, target.job), ())
        return any(_covers(each, target) for each in verdicts)

    def update(self, view: NodeView) -> None:
        """Replace what is known of one node's faults."""
        seen: dict[_Suspect, list[Sighting]] = {}
        for sighting in _sightings_on(view):
            seen.setdefault((sighting.target.code, sighting.target.job), []).append(sighting)
        for suspect in {*seen, *self._on_node.pop(view.name, ())}:
            nodes = self._sightings.setdefault(suspect, {})
            if nodes.pop(view.name, None) != seen.get(suspect):
                self._changed.add(suspect)
            if suspect in seen:
                nodes[view.name] = seen[suspect]
            if not nodes:
                del self._sightings[suspect]
        if seen:
            self._on_node[view.name] = list(seen)

    def reconcile(self, run: RepairPass) -> set[str]:
        """Open and close the verdicts, and return the nodes whose faults that may concern."""
        if not (self._verdicts or self._changed or run.fleet.all(resets.JOB_BLAMED)):
            return set()
        before, self._verdicts = self._verdicts, {}
        for opened in run.fleet.all(resets.JOB_BLAMED):
            verdict = Verdict(opened.event.job, opened.payload)
            seen = (each for suspect in _suspects(verdict) for each in self._seen(suspect))
            covered = (_covers(verdict, each.target) for each in seen)
            if run.reached(verdict.blame.until) and not any(covered):
                run.end(opened, "its faults are over")
            else:
                self._add(verdict)
        changed, self._changed = self._changed | _differing(before, self._verdicts), set()
        for code, job in sorted((code, job) for code, job in changed if job is not None):
            self._judge(code, job, run)
        suspects = _differing(before, self._verdicts)
        return {node for each in suspects for node in self._sightings.get(each, ())}

    def _add(self, verdict: Verdict) -> None:
        for suspect in _suspects(verdict):
            self._verdicts.setdefault(suspect, []).append(verdict)

    def _seen(self, suspect: _Suspect) -> Iterable[Sighting]:
        return (each for node in self._sightings.get(suspect, {}).values() for each in node)

    def _judge(self, code: str, job: str, run: RepairPass) -> None:
        sightings = [e for e in self._seen((code, job)) if not self.job_is_to_blame(e.target)]
        chips, window_s = run.settings.blame_chips, run.settings.blame_window_s
        for verdict, first in find_bursts(job, sightings, chips, window_s):
            # It counts in this very pass, ahead of the breaker and any isolation.
            self._add(verdict)
            name, cause = names.BLAMES.name(code, f"{verdict.blame.since:.3f}", job), first.event_id
            run.put(resets.JOB_BLAMED.draft(verdict.blame, job=job, condition=name, cause=cause))


def _suspects(verdict: Verdict) -> Iterable[_Suspect]:
    return dict.fromkeys([(verdict.blame.code, verdict.job), (verdict.blame.code, None)])


def _covers(verdict: Verdict, target: _Fault) -> bool:
    return verdict.covers(target.job, target.code, target.since)


def _differing(
    one: dict[_Suspect, list[Verdict]], other: dict[_Suspect, list[Verdict]]
) -> set[_Suspect]:
    return {each for each in one.keys() | other.keys() if one.get(each) != other.get(each)}


def _sightings_on(view: NodeView) -> list[Sighting]:
    """List the node's faults, with those that are over but can still cost a chip its budget."""
    if view.state.in_maintenance:
        return []
    found = [(each.target, each.event) for each in view.faults]
    for order in view.state.all(resets.RESET_ORDERED):
        found += [(target, order.event) for target in order.payload.faults]
    for history in view.state.all(resets.RESET_RECORDED):
        for charge in history.payload.charges:
            if charge.mended and not charge.spared:  # it may yet be refunded
                found.append((charge.fault, history.event))
    for kind in (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED):
        for plan in view.state.all(kind):
            if plan.payload.fault:
                found.append((plan.payload.fault, plan.event))
    return [Sighting(view.name, target, event.id) for target, event in found]
