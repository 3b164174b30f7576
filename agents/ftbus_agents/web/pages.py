"""Gathers the data of each page. Every list is cut to a length that a browser draws at once."""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

from markupsafe import Markup

import ftbus
from ftbus import catalog
from ftbus.events.filters import parse_filter, quote
from ftbus.events.kinds import kind_of
from ftbus.incidents.cost import open_periods
from ftbus.incidents.grouping import Incident
from ftbus.incidents.shared_pages import covering_pages
from ftbus.wire.frames import checked_name
from ftbus_agents.console.operator.nodes import describe_hold
from ftbus_agents.console.overview import TITLES, all_clear
from ftbus_agents.console.phrases import began_at, describe
from ftbus_agents.console.report import layout
from ftbus_agents.console.report import page as report_page
from ftbus_agents.console.summary import NodeOverview, SummaryRow
from ftbus_agents.fleet.conditions import ROUTINE_NAMES
from ftbus_agents.fleet.selector import select_nodes
from ftbus_agents.fleet.state import NodeState
from ftbus_agents.web.live import KEPT_EVENTS, LiveFleet
from ftbus_agents.web.queries import Query, period_of, subject_of, whole_number
from ftbus_agents.web.racks import natural_order, racks_of

T = TypeVar("T")

_MOST_NODES, _MOST_JOB_NODES = 256, 128  # that are drawn with their chips
_MOST_RACKS, _MOST_ROWS, _MOST_PAGES, _RECENT_EVENTS = 300, 200, 50, 12
_PAYLOAD_CHARS = 300
_PATIENCE_S = 0.3  # for a read of the log, before the page says that it is reading
_PERIODS = {
    "7 days": {"since": "7d"},
    "30 days": {},
    "This month": {"month": "this"},
    "Last month": {"month": "last"},
    "A year": {"since": "365d"},
}
_COMMAND = re.compile(r"(?:^|(?<=: ))(?=ftbus [a-z])")


@dataclass(frozen=True, slots=True)
class WebPage:
    """A template with the values to fill it with."""

    template: str
    title: str
    values: dict[str, Any] = field(default_factory=dict)
    status: int = 200
    reads_log: bool = False  # it may change although the fleet and the latest events have not


@dataclass(frozen=True, slots=True)
class ListPart(Generic[T]):
    """The part of a long list that the parameter `part` asks for."""

    items: Sequence[T]
    number: int  # from 1
    parts: int
    total: int


def _part(items: Sequence[T], query: Query, size: int) -> ListPart[T]:
    parts = max(1, math.ceil(len(items) / size))
    number = min(parts, whole_number(query, "part") or 1)
    return ListPart(items[(number - 1) * size : number * size], number, parts, len(items))


def notice(title: str, text: str, status: int = 200, *, reads_log: bool = False) -> WebPage:
    return WebPage("notice.html", title, {"text": text}, status, reads_log)


async def missing(live: LiveFleet, query: Query) -> WebPage:
    return notice(
        "No such page", "Nothing has this address. The link may have been cut short.", 404
    )


async def fleet(live: LiveFleet, query: Query) -> WebPage:
    summary, views = live.summary(), live.feed.nodes()
    racks, shows_chips = racks_of(views.values()), len(views) <= _MOST_NODES
    if not shows_chips:  # too many to see at once, so those with trouble come first
        racks.sort(key=lambda each: not (each.troubles() or each.faults()))
    values = {
        "racks": _part(racks, query, _MOST_RACKS),
        "shows_chips": shows_chips,
        "job_states": Counter(each.state for each in summary.jobs),
        "all_clear": all_clear(summary),
        **_recent_events(live, "severity>=warning", _RECENT_EVENTS // 2),
    }
    return WebPage("fleet.html", "Fleet", values)


async def nodes(live: LiveFleet, query: Query) -> WebPage:
    """List the nodes of a rack, those in a state, or those that a search finds."""
    views, title = list(live.feed.nodes().values()), "Nodes"
    if (name := query.get("rack")) is not None:
        rack = next((each for each in racks_of(views) if each.name == name), None)
        views, title = rack.nodes if rack else [], f"Rack {name}"
        title = name if rack and not rack.is_labelled else title
    if state := query.get("state"):
        views, title = [each for each in views if each.tally.state == state], f"{title}: {state}"
    jobs = []
    if wanted := query.get("find", "").strip():
        views, title = _found(views, wanted), f"Search: {wanted}"
        jobs = [each for each in live.summary().jobs if wanted.lower() in each.job.lower()]
    views = sorted(views, key=lambda each: natural_order(each.name))
    values = {"nodes": _part(views, query, _MOST_NODES), "jobs": jobs[:_MOST_ROWS]}
    return WebPage("nodes.html", title, values)


def _found(views: list[NodeOverview], wanted: str) -> list[NodeOverview]:
    """Find nodes by a part of their name, or else as the operator's commands select them."""
    if named := [each for each in views if wanted.lower() in each.name.lower()]:
        return named
    try:
        names = set(select_nodes([wanted], {e.name: e.labels for e in views}))
    except ftbus.InvalidInput:
        return []
    return [each for each in views if each.name in names]


async def node(live: LiveFleet, query: Query) -> WebPage:
    name = checked_name(query.get("name", ""), "the node's name")
    if (view := live.feed.nodes().get(name)) is None:
        return notice("No such node", f"The bus knows no node named {name}.", 404)
    holds, now = view.summary.holds + view.summary.silences, live.summary().time
    values = {
        "node": view.summary,
        "rows": [*_shared_pages(live, name), *view.items],
        "holds": [describe_hold(each, now) for each in holds],
        **_recent_events(live, f"node={quote(name)}", _RECENT_EVENTS),
    }
    return WebPage("node.html", name, values)


def _shared_pages(live: LiveFleet, node: str) -> list[SummaryRow]:
    """Return the rows of the open pages that stand for this node among many."""
    fleet = live.feed.fleet
    pages = (each.event for each in fleet.nodeless.all(catalog.bus.OPERATOR_NEEDED))
    troubles = Incident([each.event for each in fleet.node(node).conditions.values()])
    seqs = {each.seq for each in covering_pages(troubles, open_periods(pages, math.inf), math.inf)}
    return [row for row in live.summary().items["pages"] if row.seq in seqs]


async def jobs(live: LiveFleet, query: Query) -> WebPage:
    return WebPage("jobs.html", "Jobs", {"jobs": _part(live.summary().jobs, query, _MOST_ROWS)})


async def job(live: LiveFleet, query: Query) -> WebPage:
    name, summary = checked_name(query.get("name", ""), "the job's name"), live.summary()
    views = [each for each in live.feed.nodes().values() if name in each.tally.jobs]
    is_cut = len(views) > _MOST_JOB_NODES  # and then the nodes with trouble come first
    views.sort(key=lambda each: (is_cut and not each.items, natural_order(each.name)))
    placed, fleet = _part(views, query, _MOST_JOB_NODES), live.feed.fleet
    rows = [row for rows in summary.items.values() for row in rows if row.job == name]
    rows += (
        row
        for view in views
        for row in view.items
        if row.job is None and row.section in ("faults", "silent")
    )
    rows += _unlisted_troubles(live, name, {row.seq for row in rows})
    values = {
        "name": name,
        "job": next((each for each in summary.jobs if each.job == name), None),
        "placed": placed,
        "seats": {each.name: _seats(fleet.node(each.name), name) for each in placed.items},
        "rows": rows[:_MOST_ROWS],
        # A fault shows on its own chip, which its rank may have left.
        "troubled": {rank for row in rows if row.section != "faults" for rank in row.ranks},
        **_recent_events(live, f"job={quote(name)}", _RECENT_EVENTS),
    }
    return WebPage("job.html", name, values)


def _seats(node: NodeState, job: str) -> dict[int, set[int]]:
    """Return the job's ranks on each chip that it has of a node."""
    seats: dict[int, set[int]] = {}
    for devices, user, ranks in node.chip_users():
        for device in devices if user == job else ():
            seats.setdefault(device, set()).update(ranks)
    return seats


def _unlisted_troubles(live: LiveFleet, job: str, listed: set[int]) -> list[SummaryRow]:
    """Return the job's open warnings that no section of `status` has, with their names."""
    conditions = (e for e in live.feed.fleet.conditions.values() if e.kind not in ROUTINE_NAMES)
    events = (each.event for each in conditions if each.header.job == job)
    return [
        SummaryRow(
            "", each.seq, each.name, each.severity, each.node, job, each.ranks, began_at(each),
            f"{each.name} {describe(each)}", each.payload,
        )
        for each in events
        if each.severity >= ftbus.Severity.WARNING and each.seq not in listed
    ]  # fmt: skip


async def pages(live: LiveFleet, query: Query) -> WebPage:
    return WebPage(
        "pages.html", "Pages", {"pages": _part(live.summary().items["pages"], query, _MOST_PAGES)}
    )


def read_page(row: SummaryRow) -> catalog.bus.Page:
    return catalog.bus.Page.model_validate(row.payload)


def split_command(text: str) -> tuple[str, str | None]:
    """Part advice from the command that ends it, if there is one that is safe to paste.

    It is safe if a shell would take every word of it literally.
    """
    for match in islice(_COMMAND.finditer(text), 4):
        advice, command = text[: match.start()], text[match.start() :]
        try:
            if shlex.join(shlex.split(command)) == command and command.isprintable():
                return advice, command
        except ValueError:
            continue
    return text, None


async def section(live: LiveFleet, query: Query) -> WebPage:
    """List all the rows of one section of `ftbus status`."""
    if (name := query.get("section", "faults")) not in TITLES:
        return await missing(live, query)
    rows = _part(live.summary().items[name], query, _MOST_ROWS)
    return WebPage("section.html", TITLES[name], {"rows": rows})


async def incident(live: LiveFleet, query: Query) -> WebPage:
    subject = subject_of(query)
    if (read := await live.incident(subject, _PATIENCE_S)) is None:
        return notice("Incident", "Reading the log…", reads_log=True)
    if isinstance(read.result, ftbus.BusError):
        status = 404 if isinstance(read.result, ftbus.InvalidInput) else 503
        return notice("No incident to show", str(read.result), status, reads_log=True)
    if (report := read.result) is None:
        name = subject.node or subject.job or f"event {subject.event}"
        return notice("No incident", f"The log has no incident of {name}.", reads_log=True)
    values = {"report": report, "timeline": _part(report.timeline, query, _MOST_ROWS)}
    return WebPage("incident.html", report.incident.title, values, reads_log=True)


async def report(live: LiveFleet, query: Query) -> WebPage:
    asked, status = period_of(query), 200
    flags = [word for key, value in asked.items() for word in (f"--{key}", value)]
    values = {"asked": asked, "choices": _PERIODS, "flags": flags, "subtitle": "", "body": None}
    title, read = layout.TITLE, await live.report(asked, _PATIENCE_S)
    if read is None:
        values |= {"text": "Reading the incidents…", "is_error": False}
    elif isinstance(read.result, ftbus.BusError):
        values |= {"text": str(read.result), "is_error": True}
        status = 400 if isinstance(read.result, ftbus.InvalidInput) else 503
    else:
        nodes, title = live.feed.nodes(), layout.title(read.result)

        def link(node: str) -> str | None:
            return f"/node?{urlencode({'name': node})}" if node in nodes else None

        body = Markup(report_page.body(read.result, link))  # which escapes all that it is given
        values |= {"subtitle": layout.subtitle(read.result), "body": body}
    return WebPage("report.html", title, values, status, reads_log=True)


async def events(live: LiveFleet, query: Query) -> WebPage:
    text, values = query.get("filter", "").strip(), {"looks_back": KEPT_EVENTS}
    try:
        found = _recent_events(live, text, _MOST_ROWS, whole_number(query, "until"))
    except ftbus.InvalidInput as error:
        refusal = {"events": [], "filter": text, "error": str(error)}
        return WebPage("events.html", "Events", values | refusal, 400)
    return WebPage("events.html", "Events", values | found | {"error": None})


def _recent_events(
    live: LiveFleet, filter: str, most: int, until: int | None = None
) -> dict[str, Any]:
    wanted = parse_filter(filter)
    events = (each for each in reversed(live.feed.events) if until is None or each.seq <= until)
    matching = (each for each in events if wanted.matches(each))
    return {"events": list(islice(matching, most)), "filter": filter}


def event_text(event: ftbus.Event) -> str:
    """Say what the event reports. For a site's own event, that is its whole payload."""
    if kind_of(event) or not event.payload:
        return describe(event)
    return json.dumps(event.payload, ensure_ascii=False, default=str)[:_PAYLOAD_CHARS]


Gather = Callable[[LiveFleet, Query], Awaitable[WebPage]]

PAGES: dict[str, Gather] = {
    "/": fleet,
    "/nodes": nodes,
    "/node": node,
    "/jobs": jobs,
    "/job": job,
    "/pages": pages,
    "/open": section,
    "/incident": incident,
    "/events": events,
    "/report": report,
}
