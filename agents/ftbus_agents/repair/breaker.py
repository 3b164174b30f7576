"""The fleet breaker: many nodes in trouble at once have a cause that no reset will mend."""

import math
from typing import NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.repair.blame import Blames
from ftbus_agents.repair.nodeview import Level, NodeView
from ftbus_agents.repair.turn import Turn, Wait, stored

bus = catalog.bus

_PAGE = "reset/breaker"
_PLANNED = "pause/planned"
_NODES_NAMED = 64


class Trouble(NamedTuple):
    since: float
    event_id: str


class Breaker:
    """An index of the open conditions. That it has tripped is a condition too."""

    def __init__(self) -> None:
        self._fleet: set[str] = set()
        # Each node's latest trouble, and the latest that still keeps a chip out of service.
        self._hit: dict[str, Trouble] = {}
        self._held: dict[str, Trouble] = {}

    def note(self, view: NodeView, blames: Blames) -> None:
        self._fleet.discard(view.name)
        self._hit.pop(view.name, None)
        self._held.pop(view.name, None)
        if not view.chips or view.state.in_maintenance:
            return
        self._fleet.add(view.name)
        held = [
            Trouble(each.target.since, each.event.id)
            for each in view.symptoms
            if each.fault.level >= Level.FREE_RESTART_NPU
            and not (view.doubt(each.device) or blames.covers(each.target))
        ]
        for each in view.isolations.values():
            fault = each.payload.fault
            held.append(Trouble(fault.since if fault else stored(each), each.event.id))
        acted_on = [
            Trouble(target.since, event_id)
            for target, event_id in _acted_on(view)
            if not blames.covers(target)
        ]
        if held:
            self._held[view.name] = max(held)
        if held or acted_on:
            self._hit[view.name] = max(held + acted_on)

    def judge(self, fleet: Fleet, turn: Turn) -> Wait | None:
        """Trips if it must. Returns what stops automation, an operator's pause included."""
        tripped = fleet.get(bus.AUTOMATION_PAUSED, None, bus.BREAKER_PAUSE)
        planned = fleet.get(bus.PAUSE_PLANNED, None, _PLANNED)
        page = fleet.get(bus.OPERATOR_NEEDED, None, _PAGE)
        trip = None if tripped else self._overload(fleet, turn)
        if trip and turn.act:
            turn.put(bus.AUTOMATION_PAUSED, trip[0], None, bus.BREAKER_PAUSE, cause=trip[1])
        elif trip and not planned:
            turn.put(bus.PAUSE_PLANNED, trip[0], None, _PLANNED, cause=trip[1])
        if planned and (turn.act or not trip):
            turn.close(planned, "it no longer applies", bus.AUTOMATION_RESUMED)
        if tripped and turn.act and not page:
            alarm = bus.Page(
                reason=f"the breaker has tripped: {tripped.payload.reason}",
                remedy="find what these nodes share, then run: ftbus automation resume",
            )
            turn.put(bus.OPERATOR_NEEDED, alarm, None, _PAGE, cause=tripped.event.id)
        elif page and not tripped:
            turn.close(page, "automation was resumed", bus.INCIDENT_CLOSED)
        if tripped or trip:
            return Wait("breaker", "too many nodes have faults")
        if pauses := fleet.all(bus.AUTOMATION_PAUSED):
            return Wait("paused", f"automation is paused: {pauses[0].payload.reason}")
        return None

    def _overload(self, fleet: Fleet, turn: Turn) -> tuple[catalog.bus.Pause, str] | None:
        settings, size = turn.settings, len(self._fleet)
        accepted = max(map(stored, fleet.all(bus.BREAKER_REARMED)), default=-math.inf)
        window_s = settings.breaker_window_s
        for troubles, within_s, percent, what in (
            (self._hit, window_s, settings.breaker_percent, f"had faults within {window_s:g} s"),
            (self._held, math.inf, settings.breaker_held_percent, "have chips out of service"),
        ):
            limit = max(settings.breaker_min_nodes, size * percent / 100)
            if len(troubles) < limit:
                continue
            counted = {
                node: trouble
                for node, trouble in troubles.items()
                if trouble.since > accepted and trouble.since + within_s > turn.now
            }
            if len(counted) >= limit:
                turn.reached(min(counted.values()).since + within_s)  # a planned pause can lapse
                pause = bus.Pause(
                    reason=f"{len(counted)} of {size} nodes {what}",
                    nodes=tuple(sorted(counted)[:_NODES_NAMED]),
                )
                return pause, max(counted.values()).event_id
        return None


def _acted_on(view: NodeView) -> list[tuple[catalog.resets.Target, str]]:
    """The faults of resets under way or past: a quick reset must not hide its node."""
    found = []
    for group in view.groups.values():
        if request := group.request:
            found += [(target, request.event.id) for target in request.payload.faults]
        if history := group.history:
            counted = (each for each in history.payload.charges if not each.spared)
            found += [(each.fault, history.event.id) for each in counted]
    return found
