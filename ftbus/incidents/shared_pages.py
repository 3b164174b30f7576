"""Finds the pages that cover an incident although they stand for many nodes. No I/O.

Such a page names no node, and its `cause` is only its first node's. So it is matched by the trouble
in its condition's name, and by its time. The controllers open it in `control/shared_pages.py`. The
incidents that it covers stay apart, since each node comes back in its own time.
"""

import re
from collections.abc import Iterable

from ftbus.events.catalog import bus
from ftbus.events.event import Event
from ftbus.events.raw import RawEvent
from ftbus.health import read_problem
from ftbus.incidents.cost import Standing, open_periods
from ftbus.incidents.grouping import Incident

COVERS_S = 600.0  # a page also stands for the nodes that get its trouble this long after it
# Between the family and "page" come a topic, such as "chip", and then what the trouble is.
_NAME = re.compile(r"many(?:-ranks)?/(?:[^/]+/)?(.+)/page(?:#[0-9]+)?")


def is_about_shared_page(event: Event | RawEvent) -> bool:
    """Whether the event opens or closes a shared page."""
    is_on_no_node = event.node is None and event.space == bus.OPERATOR_NEEDED.space
    return is_on_no_node and _NAME.fullmatch(event.condition or "") is not None


def onset_of_trouble(event: Event) -> float:
    stored, problem = event.stored.timestamp(), read_problem(event)
    return min(stored, problem.since) if problem else stored


def covering_pages(incident: Incident, around: Iterable[Standing], now: float) -> list[Event]:
    """Return the shared pages in `around` that stood for one of the incident's troubles."""
    found = []
    for page, (opened, closed) in around:
        if (name := _NAME.fullmatch(page.condition or "")) and bus.OPERATOR_NEEDED.matches(page):
            is_covered = (
                start < closed and end > opened and onset_of_trouble(event) <= opened + COVERS_S
                for event, (start, end) in open_periods(incident.events, now)
                if event.node and _trouble_of(event) == name[1]
            )
            found += [page] * any(is_covered)
    return found


def _trouble_of(event: Event) -> str:
    """Return what the name of a shared page says of this condition, after its topic."""
    if problem := read_problem(event):
        return problem.code if problem.node_fault else f"{problem.kind}/{problem.code}"
    return "agent" if bus.CLIENT_LOST.matches(event) else event.name.upper()
