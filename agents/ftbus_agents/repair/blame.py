"""One code on many chips of one job, at about the same time, is the job's fault."""

from collections.abc import Iterable
from typing import NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.turn import Turn

resets = catalog.resets


class Sighting(NamedTuple):
    node: str
    target: catalog.resets.Target
    event_id: str


class Verdict(NamedTuple):
    job: str | None
    blame: catalog.resets.Blame

    def covers(self, target: catalog.resets.Target) -> bool:
        # A fault's condition loses its job once the attempt has left the chip.
        ours = target.code == self.blame.code and target.job in (None, self.job)
        return ours and self.blame.since <= target.since <= self.blame.until


class Blames:
    """An index of the open conditions. It holds nothing that a restart would lose."""

    def __init__(self) -> None:
        self._by_code: dict[str, dict[str, list[Sighting]]] = {}  # and then by node
        self._verdicts: dict[str, list[Verdict]] = {}  # by code
        self._changed: set[str] = set()

    def covers(self, target: catalog.resets.Target) -> bool:
        return any(each.covers(target) for each in self._verdicts.get(target.code, ()))

    def note(self, view: NodeView) -> None:
        seen: dict[str, list[Sighting]] = {}
        for sighting in _sightings(view):
            seen.setdefault(sighting.target.code, []).append(sighting)
        for code in seen.keys() | self._by_code.keys():
            nodes = self._by_code.setdefault(code, {})
            if nodes.pop(view.name, None) != seen.get(code):
                self._changed.add(code)
            if code in seen:
                nodes[view.name] = seen[code]
            if not nodes:
                del self._by_code[code]

    def judge(self, fleet: Fleet, turn: Turn) -> set[str]:
        """Opens and closes JOB_BLAMED. Returns the nodes whose faults it may have cleared."""
        verdicts: dict[str, list[Verdict]] = {}
        for opened in fleet.all(resets.JOB_BLAMED):
            verdict = Verdict(opened.event.job, opened.payload)
            seen = self._seen(verdict.blame.code)
            if turn.reached(verdict.blame.until) and not any(
                verdict.covers(s.target) for s in seen
            ):
                turn.close(opened, "its faults are over")
            else:
                verdicts.setdefault(verdict.blame.code, []).append(verdict)
        before, self._verdicts = self._verdicts, verdicts
        for code in sorted(self._changed | set(_differing(before, verdicts))):
            self._accuse(code, turn)
        self._changed.clear()
        codes = _differing(before, verdicts)
        return {node for code in codes for node in self._by_code.get(code, ())}

    def _seen(self, code: str) -> Iterable[Sighting]:
        return (each for node in self._by_code.get(code, {}).values() for each in node)

    def _accuse(self, code: str, turn: Turn) -> None:
        by_job: dict[str, list[Sighting]] = {}
        for each in self._seen(code):
            if each.target.job is not None and not self.covers(each.target):
                by_job.setdefault(each.target.job, []).append(each)
        window_s = turn.settings.blame_window_s
        for job, sightings in sorted(by_job.items()):
            sightings.sort(key=lambda each: (each.target.since, each.node))
            while burst := _first_burst(sightings, turn.settings.blame_chips, window_s):
                blame = resets.Blame(
                    code=code,
                    chips=len({(each.node, each.target.device) for each in burst}),
                    nodes=len({each.node for each in burst}),
                    since=burst[-1].target.since - window_s,
                    until=burst[-1].target.since + window_s,
                )
                # It counts in this very turn, ahead of the breaker and of any isolation.
                self._verdicts.setdefault(code, []).append(Verdict(job, blame))
                condition = f"blame/{code}/{blame.since:.3f}/{job}"
                turn.drafts.append(
                    resets.JOB_BLAMED.draft(
                        blame,
                        job=job,
                        condition=condition,
                        cause=burst[0].event_id,
                        expect="absent",
                    )
                )
                sightings = [each for each in sightings if each.target.since > blame.until]


def _differing(one: dict[str, list[Verdict]], other: dict[str, list[Verdict]]) -> list[str]:
    return [code for code in one.keys() | other.keys() if one.get(code) != other.get(code)]


def _first_burst(sightings: list[Sighting], chips: int, window_s: float) -> list[Sighting]:
    """The earliest window that has enough chips. `sightings` are in order of time."""
    for start, first in enumerate(sightings):
        burst = []
        for index in range(start, len(sightings)):
            if sightings[index].target.since > first.target.since + window_s:
                break
            burst.append(sightings[index])
        if len({(each.node, each.target.device) for each in burst}) >= chips:
            return burst
    return []


def _sightings(view: NodeView) -> list[Sighting]:
    """A fault that is over still counts while it can cost its chip a reset or an isolation."""
    if view.state.in_maintenance:
        return []
    found = [(each.target, each.event) for each in view.symptoms]
    for order in view.state.all(resets.RESET_ORDERED):
        found += [(target, order.event) for target in order.payload.faults]
    for history in view.state.all(resets.RESET_RECORDED):
        refundable = (each for each in history.payload.charges if each.mended and not each.spared)
        found += [(each.fault, history.event) for each in refundable]
    for kind in (resets.ISOLATION_PLANNED, resets.ISOLATION_DEFERRED):
        plans = view.state.all(kind)
        found += [(each.payload.fault, each.event) for each in plans if each.payload.fault]
    return [Sighting(view.name, target, event.id) for target, event in found]
