"""Flags a node that keeps failing, has it avoided, and at last holds it.

`incidents.py` does the counting. The count and the node's status are kept in one RESET_RECORDED
condition, from which the scheduler takes both the avoiding and the hold (fleet/availability.py).
Flagging is only a report. The other two need --act and --flagged, and are planned aloud without.
"""

from collections.abc import Iterable

from ftbus import catalog
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.names import REPEATS_PAGE
from ftbus_agents.fleet.repairs import describe
from ftbus_agents.fleet.repeats import drafting, flag_of, record_of, release_command, tally
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.repair.incidents import IncidentCount
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.page_details import at_time, with_details
from ftbus_agents.repair.reconcile import Deferral, RepairPass

bus, resets = catalog.bus, catalog.resets

MORE_TO_HOLD = 2  # incidents beyond those that flag a node
_HELD_PERCENT = 2
_SMALLEST_FLEET = 4
_INCIDENTS_PAGED = 8


def most_held(nodes: int) -> int:
    """Return how many nodes of a fleet may be held for their incidents at one time."""
    return max(nodes * _HELD_PERCENT // 100, int(nodes >= _SMALLEST_FLEET))


def _is_held(node: NodeState) -> bool | None:
    flag = flag_of(node)
    return True if flag and flag.status == "held" else None


_HELD_NODES = NodeIndex(_is_held, [resets.RESET_RECORDED])


class RepeatRule:
    """Keeps each node's record of incidents, and pages for a hold.

    In memory it has only which nodes to look at again when something changes in the fleet as a
    whole. A restart would lose nothing.
    """

    def __init__(self) -> None:
        self._watched: set[str] = set()  # with a recent incident, or waiting to be held
        self._circumstances: object = None
        self._room = 0  # for more holds, in this pass

    def begin_pass(self, fleet: Fleet, pause: Deferral | None) -> Iterable[str]:
        """Return the nodes whose record may have to change although they have not."""
        self._room = most_held(len(fleet.nodes)) - len(_HELD_NODES.of(fleet))
        excuses = fleet.all(resets.JOB_BLAMED), fleet.all(catalog.outages.OUTAGE_DETECTED)
        before, self._circumstances = self._circumstances, (self._room > 0, pause, excuses)
        return sorted(self._watched) if before != self._circumstances else ()

    def reconcile(self, view: NodeView, run: RepairPass) -> None:
        opened = record_of(view.state)
        old = opened.payload.node if opened else None
        self._watched.discard(view.name)
        new, cause = None, None
        if run.settings.flag_after and view.state.outline and (opened or view.state.problems):
            count = IncidentCount(view, run)
            if count.incidents or count.counts_from:
                new, cause = self._judge(count, old, run), count.cause
                if count.may_be_excused or new.planned == "held":
                    self._watched.add(view.name)
        is_settled = new == old
        if new is None and opened:
            run.end(opened, "nothing in it counts any more")
        elif new and not is_settled:
            run.put(drafting(view.name, new, cause), replacing=opened)
        if (old and old.status == "held") or view.state.all(bus.OPERATOR_NEEDED):
            _reconcile_page(view, run, is_settled=is_settled)

    def _judge(
        self, count: IncidentCount, old: resets.IncidentRecord | None, run: RepairPass
    ) -> resets.IncidentRecord:
        settings, incidents = run.settings, len(count.incidents)
        record = resets.IncidentRecord(
            incidents=tuple(count.incidents),
            window_s=settings.flag_window_s,
            counts_from=count.counts_from,
        )
        if incidents < settings.flag_after:
            return record
        is_due = incidents >= settings.flag_after + MORE_TO_HOLD
        # A hold outlasts its oldest incidents, or it might end within the hour. It also outlasts a
        # spell in which an observing copy of the controller leads.
        was_held = old is not None and old.status == "held" and (is_due or not count.has_shrunk)
        if was_held and (settings.flagged == "hold" or not run.act):
            return record.model_copy(update={"status": "held"})
        is_avoided = run.act and settings.flagged != "report"
        changes: dict[str, object] = {"status": "avoided" if is_avoided else "flagged"}
        if is_due and (obstacle := self._why_not_hold(count, run)):
            changes |= {"planned": "held", "obstacle": obstacle}
        elif is_due:
            self._room -= 1
            changes["status"] = "held"
        elif not is_avoided:
            changes |= {"planned": "avoided", "obstacle": _why_off(run, "avoid")}
        return record.model_copy(update=changes)

    def _why_not_hold(self, count: IncidentCount, run: RepairPass) -> str | None:
        if not (run.act and run.settings.flagged == "hold"):
            return _why_off(run, "hold")
        if run.pause:
            return "automation is paused"
        if not run.reached(count.settles_at()):
            return "its last fault may yet turn out to be a job's, or an outage's"
        if self._room <= 0:
            return "the rule holds as many nodes as it may in a fleet of this size"
        return None


def _why_off(run: RepairPass, action: str) -> str:
    if run.settings.act and not run.act:
        return "the node is outside the reset controller's --only"
    return f"the reset controller has no {'--act ' * (not run.act)}--flagged {action}"


def _reconcile_page(view: NodeView, run: RepairPass, *, is_settled: bool) -> None:
    """Page for the hold that is on record, unless this pass is changing that record."""
    state = view.state
    page, opened = state.get(bus.OPERATOR_NEEDED, view.name, REPEATS_PAGE), record_of(state)
    record = opened.payload.node if opened else None
    if not (opened and record and record.status == "held"):
        if page:
            run.close(page.event, bus.INCIDENT_CLOSED, _why_over(state, page.event.seq))
    elif is_settled and run.pages and not (page or state.in_maintenance):
        history = "; ".join(map(_incident_text, record.incidents[-_INCIDENTS_PAGED:]))
        alarm = bus.Page(
            reason=f"the node keeps failing, and is held for {tally(record)}: {history}",
            remedy=f"find what these faults share, then run: {release_command(view.name)}",
        )
        details, cause = with_details(alarm, view, opened.event), opened.event.id
        run.put(
            bus.OPERATOR_NEEDED.draft(details, node=view.name, condition=REPEATS_PAGE, cause=cause)
        )


def _incident_text(incident: resets.NodeIncident) -> str:
    first = incident.faults[0]
    target = catalog.repairs.RepairTarget(
        code=first.code, device=first.device, component=first.component
    )
    return f"{describe(target)} {at_time(first.since)}"


def _why_over(node: NodeState, paged_seq: int) -> str:
    opened = record_of(node)
    if opened and opened.payload.node and (reason := opened.payload.node.released) is not None:
        return f"released by {opened.event.user}: {reason[:500]}"
    for each in node.all(resets.NODE_PARDONED):
        if each.event.seq > paged_seq:
            return f"released by {each.event.user}: {each.payload.reason[:500]}"
    return "not mended, but the node is no longer held for its incidents"
