"""Calls a person for a repair that has gone wrong: a reboot, a drain or a burn-in.

As in `pages.py`, a page is never replaced. The page for a fault that the ladder has not mended is
that fault's own, in `pages.py` or `node_pages.py`.
"""

import shlex
from collections.abc import Iterator

from ftbus import catalog
from ftbus_agents.fleet.names import FAILED_REPAIR_PAGES
from ftbus_agents.fleet.repairs import PARTICIPLES, why_unable
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.endings import why_page_ends
from ftbus_agents.repair.node_repair import NodeRepair
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.page_details import with_details
from ftbus_agents.repair.reconcile import RepairPass

bus = catalog.bus


def reconcile_repair_pages(view: NodeView, run: RepairPass, repair: NodeRepair) -> None:
    due = {FAILED_REPAIR_PAGES.name(topic): page for topic, page in _pages(view, repair)}
    for opened in view.state.all(bus.OPERATOR_NEEDED):
        if FAILED_REPAIR_PAGES.has(opened.event) and not due.pop(
            opened.event.condition or "", None
        ):
            run.close(opened.event, bus.INCIDENT_CLOSED, _why_over(view, opened))
    if repair.will_power_cycle:
        due.pop(FAILED_REPAIR_PAGES.name("boot"), None)
    if run.pages and not view.state.in_maintenance and (record := repair.history.record):
        for name, page in due.items():
            details, cause = with_details(page, view, record.event), record.event.id
            run.put(bus.OPERATOR_NEEDED.draft(details, node=view.name, condition=name, cause=cause))


def _why_over(view: NodeView, page: OpenCondition[bus.Page]) -> str:
    is_for_burn_in = page.event.condition == FAILED_REPAIR_PAGES.name("burn-in")
    if is_for_burn_in and view.state.inventory and (why := why_unable(view.state, "burn-in")):
        return f"not mended, but returned untested: {why}"
    return why_page_ends(view, page, ())


def _pages(view: NodeView, repair: NodeRepair) -> Iterator[tuple[str, bus.Page]]:
    history, node = repair.history.current, shlex.quote(view.name)
    if unfinished := history.unfinished:
        advice = (
            "look at its console, and restart it. It stays held until it has booted anew; if you"
            f" are sure that no reboot is still to come, run: ftbus node release {node} --repair"
        )
        reason = f"the node's {unfinished.remedy} failed: {unfinished.reason}"
        yield "boot", bus.Page(reason=reason, remedy=advice)
    if stall := history.stall:
        reason = f"the node cannot be {PARTICIPLES[stall.remedy]}: {stall.reason}"
        advice = f"free the node, then run: ftbus node release {node} --repair"
        yield "stalled", bus.Page(reason=reason, remedy=advice)
    if failed := history.burn_in_failed:
        reason = f"the node's burn-in failed: {failed.reason}"
        if failed.output:
            reason += f". Its output ends:\n{failed.output}"
        advice = f"it stays held until a burn-in passes. Mend it, then run: ftbus node test {node}"
        yield "burn-in", bus.Page(reason=reason, remedy=advice)
