"""The JSON API. Each answer is what the command of the same name prints with --json."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ftbus_agents.console import overview
from ftbus_agents.fleet.selector import select_nodes
from ftbus_agents.web import stream
from ftbus_agents.web.live import LiveFleet
from ftbus_agents.web.queries import period_of, subject_of

_JSON = "application/json"
_NODES_PER_STEP = 100


def _json(value: object) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), media_type=_JSON)


async def status(live: LiveFleet, request: Request) -> Response:
    live.check_current()
    return _json(overview.as_json(live.summary()) | {"time": live.bus.now()})


async def nodes(live: LiveFleet, request: Request) -> Response:
    live.check_current()
    views = live.feed.nodes()
    if wanted := request.query_params.getlist("select"):
        names = select_nodes(wanted, {name: view.labels for name, view in views.items()})
    else:
        names = sorted(views)
    rows = []
    for view in [views[name] for name in names]:
        rows.append(view.summary)
        if len(rows) % _NODES_PER_STEP == 0:  # a row is worded when it is first asked for
            await asyncio.sleep(0)
    # `asdict` would take most of a second for a large fleet.
    return Response(msgspec.json.encode(rows), media_type=_JSON)


async def explain(live: LiveFleet, request: Request) -> Response:
    live.check_current()
    read = await live.incident(subject_of(request.query_params), patience_s=None)
    if report := read and read.unwrap():
        return _json(asdict(report))
    return _json({"incident": None, "gaps": list(filter(None, [live.summary().broker.blind_spot]))})


async def report(live: LiveFleet, request: Request) -> Response:
    live.check_current()
    read = await live.report(period_of(request.query_params), patience_s=None)
    assert read is not None
    return _json(msgspec.to_builtins(read.unwrap()))


# By the last part of their paths.
ANSWERS: dict[str, Callable[[LiveFleet, Request], Awaitable[Response]]] = {
    "status": status,
    "nodes": nodes,
    "explain": explain,
    "report": report,
    "events": stream.events,
}
