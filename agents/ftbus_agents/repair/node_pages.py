"""Calls a person for the faults of a node that are not a chip's codes, and for outages.

As in `pages.py`, a page is never replaced. There is one for each fault, however many jobs it hits,
and one for an outage, however many nodes it takes in.
"""

from ftbus import Draft, catalog
from ftbus.health import Impact, Problem, Remedy
from ftbus_agents.control.shared_pages import WantedPage
from ftbus_agents.fleet import outages
from ftbus_agents.fleet.closing import next_steps
from ftbus_agents.fleet.indexes import FamilyIndex
from ftbus_agents.fleet.names import NODE_FAULT_PAGES, OUTAGE_PAGES
from ftbus_agents.fleet.repairs import target_of, what_was_tried
from ftbus_agents.fleet.selector import first_few
from ftbus_agents.fleet.silences import silence_over
from ftbus_agents.fleet.state import Fleet, OpenCondition
from ftbus_agents.repair.endings import why_page_ends
from ftbus_agents.repair.ladder import IsClimbing
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.page_details import with_details
from ftbus_agents.repair.reconcile import RepairPass

bus = catalog.bus

_CAUSES_NAMED = 8
# The codes by which the kernel and then the BMC tell of one error of the hardware.
_SAME_ERROR = {
    ("memory/uncorrected", "bmc/failed/memory"),
    ("cpu/uncorrected", "bmc/failed/processor"),
    ("pcie/fatal", "bmc/failed/bus"),
}
_SAME_ERROR_S = 600.0  # a BMC is read once a minute, and a slow one's memory far less often
_OUTAGE_PAGES = FamilyIndex(bus.OPERATOR_NEEDED, OUTAGE_PAGES)


def reconcile_fault_pages(view: NodeView, run: RepairPass, is_climbing: IsClimbing) -> None:
    """Close the pages of the node's faults that no longer need a person, and say which it wants."""
    state = view.state
    reported = [each for each in state.problems if each.node_fault]
    if not (reported or state.all(bus.OPERATOR_NEEDED)):
        return
    faults: dict[str, Problem] = {}  # by the name of the page; the gravest report of each
    for each in sorted(reported, key=lambda each: (each.impact, each.job is not None)):
        faults[_page_name(each)] = each
    pages = {
        page.event.condition or "": page
        for page in state.all(bus.OPERATOR_NEEDED)
        if NODE_FAULT_PAGES.has(page.event)
    }
    wanted = {
        name: fault
        for name, fault in faults.items()
        if _may_need_person(fault) and not silence_over(fault.event, state.silences)
    }
    for name, page in pages.items():
        if name not in wanted:
            run.close(page.event, bus.INCIDENT_CLOSED, _why_over(view, page, faults.get(name)))
    if state.in_maintenance:
        return
    paged = [fault for name, fault in wanted.items() if name in pages]
    for name, fault in wanted.items():
        if name in pages or is_climbing(target_of(fault)):
            continue
        if any(_are_one_error(fault, each) for each in paged):
            continue
        is_due = run.pages and not state.lost and _is_due(fault, view, run)
        draft = _page(fault, view) if is_due else None
        since = min(fault.since, fault.event.stored.timestamp())
        run.wanted_pages.append(WantedPage(f"node/{fault.code}", since, draft))
        if draft:
            paged.append(fault)


def _are_one_error(one: Problem, other: Problem) -> bool:
    """The two stay apart as faults, since each closes in its own way. They share a page."""
    alike = not _SAME_ERROR.isdisjoint([(one.code, other.code), (other.code, one.code)])
    return alike and abs(one.since - other.since) <= _SAME_ERROR_S


def _page(fault: Problem, view: NodeView) -> Draft:
    tried = what_was_tried(view.state, target_of(fault))
    summary = fault.summary + f", which {tried} did not mend" * bool(tried)
    page = bus.Page(
        reason=": ".join(filter(None, [summary, fault.reason])),
        remedy=next_steps(fault),
        devices=() if fault.device is None else (fault.device,),
    )
    node, name, page = fault.event.node, _page_name(fault), with_details(page, view, fault.event)
    return bus.OPERATOR_NEEDED.draft(page, node=node, condition=name, cause=fault.event.id)


def _page_name(fault: Problem) -> str:
    where = "node" if fault.device is None else fault.device
    return NODE_FAULT_PAGES.name(where, fault.component, fault.code)


def _may_need_person(fault: Problem) -> bool:
    """Whether the fault keeps work off the node, or asks for a remedy, as a dead fan does."""
    if fault.in_outage or fault.impact is Impact.NOTE:
        return False
    return fault.impact >= Impact.HOLD or fault.remedy is not Remedy.NONE


def _is_due(fault: Problem, view: NodeView, run: RepairPass) -> bool:
    """Page soon if only a person can end the fault, and else only once it has lasted."""
    assert fault.node_fault is not None
    patient = fault.since + run.settings.page_after_s
    if what_was_tried(view.state, target_of(fault)):
        return True
    if fault.remedy is Remedy.REPAIR or fault.node_fault.closes_by in ("person", "reboot"):
        return run.reached(min(patient, outages.settles_at(fault)))
    return run.reached(patient)


def _why_over(view: NodeView, page: OpenCondition[catalog.bus.Page], fault: Problem | None) -> str:
    if fault and fault.in_outage:
        return f"not mended, but part of the outage of {fault.shared_cause}"
    return why_page_ends(view, page, [fault.event] if fault else [])


def reconcile_outage_pages(run: RepairPass) -> None:
    """Keep one page open for all the outages that began together.

    One dead file server can be several: the mounts name the server, and a check fails beside them.
    """
    pages = _OUTAGE_PAGES.of(run.fleet)
    detected = run.fleet.all(catalog.outages.OUTAGE_DETECTED)
    if not (pages or detected):
        return
    unpaged = [each for each in detected if not _is_silenced(run.fleet, each.payload.cause)]
    ending = "the outage is over" if len(unpaged) == len(detected) else "not mended, but silenced"
    for page in sorted(pages, key=lambda each: each.event.seq):
        later = [
            each for each in unpaged if each.payload.detected > page.stored_at + outages.WINDOW_S
        ]
        if len(later) == len(unpaged):
            run.close(page.event, bus.INCIDENT_CLOSED, ending)
        unpaged = later
    unpaged = [each for each in unpaged if run.reached(each.payload.detected)]
    if not (unpaged and run.pages):
        return
    unpaged.sort(key=lambda each: each.event.seq)
    first, causes = unpaged[0], [each.payload.cause for each in unpaged[:_CAUSES_NAMED]]
    alarm = bus.Page(
        reason=f"{' and '.join(causes)} {'fail' if causes[1:] else 'fails'} on many nodes at once"
        f" (first on {first_few(first.payload.nodes)}), so no more are drained for it",
        remedy="mend what these nodes share, or the check itself; it closes by itself, and"
        " to see the nodes, run: ftbus status --all",
    )
    name = OUTAGE_PAGES.name(first.event.seq)
    run.put(bus.OPERATOR_NEEDED.draft(alarm, condition=name, cause=first.event.id))


def _is_silenced(fleet: Fleet, cause: str) -> bool:
    """Whether the outage's fault is silenced on every node that has it, as for planned work."""
    if not fleet.all(catalog.operators.FAULTS_SILENCED):
        return False
    events = [each.event for each in fleet.problems if each.shared_cause == cause]
    return bool(events) and all(silence_over(e, fleet.node(e.node or "").silences) for e in events)
