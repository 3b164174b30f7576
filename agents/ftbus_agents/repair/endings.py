"""Says why a page is closed. The reason reaches the pager, so "mended" must mean just that."""

from collections.abc import Iterable
from typing import Any

from ftbus import Event, catalog
from ftbus.health import Problem
from ftbus_agents.fleet.names import FAILED_REPAIR_PAGES
from ftbus_agents.fleet.silences import silence_over
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.nodeview import NodeView

_LONGEST_REASON = 500


def why_page_ends(
    view: NodeView, page: OpenCondition[catalog.bus.Page], causes: Iterable[Event]
) -> str:
    """`causes` are the events that would keep the page open, had they not been silenced."""
    state = view.state
    for cause in causes:
        if silence := silence_over(cause, state.silences):
            return _by("not mended, but silenced", silence)
    # A fault whose actions are silenced no longer calls for any page, so it is not among `causes`.
    paged = [each for each in state.problems if _is_about(page, each)]
    for problem in paged:
        if silence := silence_over(problem.event, state.silences):
            return _by("not mended, but silenced", silence)
    for pardon in state.all(catalog.operators.FAULT_PARDONED):
        device, code = pardon.payload.device, pardon.payload.code
        is_its_fault = code is not None and code in page.payload.reason
        is_its_repair = pardon.payload.repair and FAILED_REPAIR_PAGES.has(page.event)
        is_covered = is_its_fault or is_its_repair or device in page.payload.devices
        if is_covered and pardon.event.seq > page.event.seq:
            return _by("released", pardon)
    for release in state.all(catalog.resets.NODE_PARDONED):
        if release.event.seq > page.event.seq:
            return _by("released", release)
    if state.in_maintenance:
        return "the node is in maintenance"
    return "the fault is still open, but no longer needs a person" if paged else "it is mended"


def _is_about(page: OpenCondition[catalog.bus.Page], problem: Problem) -> bool:
    """Whether the page is for this fault, which the agent may have reported anew since."""
    same_chip = problem.device is None or problem.device in page.payload.devices
    is_named = problem.code in page.payload.reason and problem.component in page.payload.reason
    return same_chip and bool(problem.code) and is_named


def _by(what: str, order: OpenCondition[Any]) -> str:
    return f"{what} by {order.event.user}: {order.payload.reason[:_LONGEST_REASON]}"
