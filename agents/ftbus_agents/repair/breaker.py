"""The circuit breaker: pauses all repairs when many nodes have faults at once.

Such faults share a cause, such as power, cooling or a switch, that no reset will mend.

In a large fleet that is thousands of nodes, so the breaker's page stands for theirs, which wait
until it is rearmed. Nobody can tell a storm's first faults from lone ones. So there a node's page
also waits for a moment in which no node has a new fault.
"""

import math
from typing import Literal, NamedTuple

from ftbus import ConditionKey, catalog
from ftbus.health import Impact
from ftbus_agents.control.shared_pages import LONGEST_WAIT_S, LULL_S
from ftbus_agents.fleet import outages
from ftbus_agents.fleet.names import REPAIR_PAGES
from ftbus_agents.fleet.repairs import history_of
from ftbus_agents.fleet.state import NodeState, names_of
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.reconcile import Deferral, RepairPass

bus, Level = catalog.bus, catalog.npu.Level

_PAGE = REPAIR_PAGES.name("breaker")
_PLANNED = "pause/planned"
_NODES_NAMED = 64
_OF_REBOOTS = names_of(catalog.repairs.REPAIR_REQUESTED, catalog.repairs.REPAIR_RECORDED)
_OF_PAUSES = names_of(bus.AUTOMATION_PAUSED, bus.PAUSE_PLANNED, bus.OPERATOR_NEEDED)

Storm = Literal["possible", "tripped"]


class Onset(NamedTuple):
    """When a fault began, and the event that shows it."""

    since: float
    event_id: str
    shared_cause: str = ""  # of a fault that may yet turn out to be part of an outage


class Breaker:
    """Counts the nodes with faults. A restart would lose nothing: a trip is a condition too."""

    def __init__(self) -> None:
        self._nodes: set[str] = set()  # all that count towards the size of the fleet
        # Each node's latest fault, and the latest that still keeps a chip out of service.
        self._hit: dict[str, Onset] = {}
        self._held: dict[str, Onset] = {}
        self._recent: dict[str, Onset] = {}  # those of `_hit` that no lull has followed

    def update_untroubled(self, node: NodeState) -> None:
        """Replace what is known of a node that has no faults, and no record of any."""
        self._forget(node.name)
        if node.devices:
            self._nodes.add(node.name)

    def _forget(self, name: str) -> None:
        self._nodes.discard(name)
        for onsets in (self._hit, self._held, self._recent):
            onsets.pop(name, None)

    def update(self, view: NodeView, run: RepairPass) -> None:
        """Replace what is known of one node."""
        self._forget(view.name)
        if not view.chips or view.state.in_maintenance:
            return
        self._nodes.add(view.name)
        held = [
            Onset(each.target.since, each.event.id)
            for each in view.faults
            if each.report.level >= Level.FREE_RESTART_NPU
            and not (view.why_unknown(each.device) or run.job_is_to_blame(each.target))
        ]
        for each in view.isolations.values():
            fault = each.payload.fault
            held.append(Onset(fault.since if fault else each.stored_at, each.event.id))
        acted_on = [
            Onset(target.since, event_id)
            for target, event_id in _acted_on(view)
            if not run.job_is_to_blame(target)
        ]
        if view.state.has_any(_OF_REBOOTS):
            acted_on += _rebooted_for(view)
            # A broken burn-in command would else take the whole fleet out of service, one by one.
            if (record := history_of(view.state)) and (failed := record.payload.burn_in_failed):
                held.append(Onset(failed.at, record.event.id))
        if held := held + _faults_of_node(view):
            self._held[view.name] = _latest(held)
        if held or acted_on:
            self._hit[view.name] = self._recent[view.name] = _latest(held + acted_on)

    def reconcile(self, run: RepairPass) -> Deferral | None:
        """Trip if need be, and return what pauses automation, an operator's pause included."""
        fleet = run.fleet
        if not (fleet.paused or fleet.nodeless.has_any(_OF_PAUSES) or self._may_be_overloaded(run)):
            return None
        tripped = fleet.get(bus.AUTOMATION_PAUSED, None, bus.BREAKER_PAUSE)
        planned = fleet.get(bus.PAUSE_PLANNED, None, _PLANNED)
        page = fleet.get(bus.OPERATOR_NEEDED, None, _PAGE)
        trip = None if tripped else self._overload(run)
        pause, cause = trip or (bus.Pause(), None)
        if trip and run.act:
            run.put(bus.AUTOMATION_PAUSED.draft(pause, condition=bus.BREAKER_PAUSE, cause=cause))
        elif trip and not planned:
            run.put(bus.PAUSE_PLANNED.draft(pause, condition=_PLANNED, cause=cause))
        if planned and (run.act or not trip):
            run.close(planned.event, bus.AUTOMATION_RESUMED, "it no longer applies")
        # A controller that only pages trips nothing, but must not page for each node either.
        is_standing_in = run.pages and self._is_large(run) and bool(tripped or trip)
        shown = tripped or planned
        key = ConditionKey(bus.AUTOMATION_PAUSED.space, None, bus.BREAKER_PAUSE)
        # The page names the trip as its cause, unless a stray event keeps that from being stored.
        is_due = shown or key in fleet.unreadable or key in fleet.conditions
        if is_due and (is_standing_in or (tripped and run.act)) and not page:
            advice = "find what these nodes share, then run: ftbus automation resume --breaker"
            alarm = bus.Page(
                reason=f"the breaker {'has tripped' if tripped or run.act else 'would trip'}:"
                f" {shown.payload.reason if shown else pause.reason}",
                remedy=advice + "; until then no single node pages" * is_standing_in,
            )
            cause = shown.event.id if shown else cause
            run.put(bus.OPERATOR_NEEDED.draft(alarm, condition=_PAGE, cause=cause))
        elif page and not (tripped or is_standing_in):
            run.close(page.event, bus.INCIDENT_CLOSED, "automation was resumed")
        if tripped or trip:
            return Deferral("breaker", "too many nodes have faults")
        if pauses := fleet.all(bus.AUTOMATION_PAUSED):
            return Deferral("paused", f"automation is paused: {pauses[0].payload.reason}")
        return None

    def storm(self, run: RepairPass, pause: Deferral | None) -> Storm | None:
        """Say why the pages of single nodes have to wait, given what `reconcile` has returned."""
        if self._recent:
            self._recent = {n: e for n, e in self._recent.items() if e.since + LULL_S > run.now}
        if not ((self._recent or pause) and run.pages and self._is_large(run)):
            return None
        if pause and pause.obstacle == "breaker":
            return "tripped"
        latest = max((each.since for each in self._recent.values()), default=-math.inf)
        return None if run.reached(latest + LULL_S) else "possible"

    def _is_large(self, run: RepairPass) -> bool:
        """Whether it takes more than the fewest nodes to trip."""
        settings = run.settings
        return len(self._nodes) * settings.breaker_percent / 100 > settings.breaker_min_nodes

    def _may_be_overloaded(self, run: RepairPass) -> bool:
        settings = run.settings
        percent = min(settings.breaker_percent, settings.breaker_held_percent)
        # A node that is held has been hit.
        return len(self._hit) >= max(settings.breaker_min_nodes, len(self._nodes) * percent / 100)

    def _overload(self, run: RepairPass) -> tuple[catalog.bus.Pause, str] | None:
        """If either limit is reached, return the pause and the id of the latest fault's event."""
        settings, size = run.settings, len(self._nodes)
        rearmed = (each.stored_at for each in run.fleet.all(bus.BREAKER_REARMED))
        accepted = max(rearmed, default=-math.inf)  # an operator has seen the faults before this
        window_s = settings.breaker_window_s
        for onsets, within_s, percent, what in (
            (self._hit, window_s, settings.breaker_percent, f"had faults within {window_s:g} s"),
            (self._held, math.inf, settings.breaker_held_percent, "have chips out of service"),
        ):
            limit = max(settings.breaker_min_nodes, size * percent / 100)
            if len(onsets) < limit:
                continue
            counted = {
                node: onset
                for node, onset in onsets.items()
                if onset.since > accepted and onset.since + within_s > run.now
            }
            counted = _one_for_each_cause(counted, run)
            if len(counted) >= limit:
                run.reached(min(counted.values()).since + within_s)  # a planned pause can lapse
                pause = bus.Pause(
                    reason=f"{len(counted)} of {size} nodes {what}",
                    nodes=tuple(sorted(counted)[:_NODES_NAMED]),
                )
                return pause, max(counted.values()).event_id
        return None


def withholds_pages(storm: Storm | None, node: NodeState, run: RepairPass) -> bool:
    if storm != "possible":
        return storm == "tripped"
    paged = max((each.stored_at for each in node.all(bus.OPERATOR_NEEDED)), default=-math.inf)
    unpaged = [each.since for each in node.problems if each.since > paged]
    return bool(unpaged) and not run.reached(min(unpaged) + LONGEST_WAIT_S)


def _faults_of_node(view: NodeView) -> list[Onset]:
    """List the faults other than a chip's codes that keep work off the node."""
    problems = view.state.problems
    if view.state.lost or not [each for each in problems if each.node_fault]:
        return []
    # A dead server makes one check after another fail, so on its nodes they share its cause.
    outage = min((each.shared_cause or "" for each in problems if each.in_outage), default="")
    return [
        Onset(each.since, each.event.id, (outage or each.shared_cause) if each.shared_cause else "")
        for each in problems
        if each.node_fault and each.impact >= Impact.HOLD and not each.in_outage
    ]


def _latest(onsets: list[Onset]) -> Onset:
    """Return the latest of a node's faults, and one that is surely its own if it has any."""
    return max(onsets, key=lambda each: (not each.shared_cause, each))


def _one_for_each_cause(onsets: dict[str, Onset], run: RepairPass) -> dict[str, Onset]:
    """Count the nodes with one shared cause as one, for as long as they may become an outage.

    Else an outage's first nodes could trip the breaker, which would outlast the outage, and would
    stop the repair of every other fault.
    """
    counted, causes = {}, set()
    for node, onset in sorted(onsets.items()):
        if onset.shared_cause and not run.reached(onset.since + outages.WINDOW_S):
            if onset.shared_cause in causes:
                continue
            causes.add(onset.shared_cause)
        counted[node] = onset
    return counted


def _rebooted_for(view: NodeView) -> list[Onset]:
    """List the onsets behind present and past reboots, whose faults a reboot hides."""
    found = [
        (e.payload.since, e.event.id) for e in view.state.all(catalog.repairs.REPAIR_REQUESTED)
    ]
    if record := history_of(view.state):
        found += [(each.since, record.event.id) for each in record.payload.attempts]
    return [Onset(since, event_id) for since, event_id in found if since is not None]


def _acted_on(view: NodeView) -> list[tuple[catalog.resets.Target, str]]:
    """List the faults of present and past resets, since a quick reset must not hide its node."""
    found = []
    for group in view.groups.values():
        if request := group.request:
            found += [(target, request.event.id) for target in request.payload.faults]
        if history := group.history:
            counted = (each for each in history.payload.charges if not each.spared)
            found += [(each.fault, history.event.id) for each in counted]
    return found
