"""Turns a page's data into HTML, once for all the browsers that show that page."""

import hashlib
import shlex
import time
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

import ftbus
from ftbus.cli.text import escape_controls, span
from ftbus.hostlist import ranges
from ftbus_agents.console import overview, phrases
from ftbus_agents.console.explain import text as explain_text
from ftbus_agents.console.explain.recoveries import recovery_sentences
from ftbus_agents.console.top.cells import SIGNS
from ftbus_agents.web import pages
from ftbus_agents.web.live import LiveFleet
from ftbus_agents.web.queries import Query

_MOST_KEPT = 128
# After a page is drawn, it is not drawn again for a multiple of the time that it took.
_PAUSE_PER_DRAW, _SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 3, 0.1, 2.0


@dataclass(frozen=True, slots=True)
class RenderedPage:
    """A page's HTML, with what is needed to tell whether it is still good."""

    html: bytes
    status: int
    etag: str
    drawn_from: Hashable  # the state of the feed; None if more than that can change it
    pause_ends: float


class Renderer:
    """Holds the pages that were asked for last. Each is drawn again only if it may have changed."""

    def __init__(self, live: LiveFleet) -> None:
        self._live = live
        self._templates = _environment()
        self._kept: dict[Hashable, RenderedPage] = {}  # the least recently drawn first
        for name in self._templates.list_templates():  # so that no visitor waits for it
            self._templates.get_template(name)
        self.shell = self._templates.get_template("shell.html").render(title="")

    async def render(self, gather: pages.Gather, query: Query) -> RenderedPage:
        feed, key = self._live.feed, (gather, tuple(query.items()))
        state = (feed.version, feed.events_read, feed.stale_since())
        kept = self._kept.get(key)
        if kept and (kept.drawn_from == state or time.monotonic() < kept.pause_ends):
            return kept
        began = time.process_time()
        page = await self._gather(gather, query)
        html = self._html(page, query)
        pause_s = max(_SHORTEST_PAUSE_S, _PAUSE_PER_DRAW * (time.process_time() - began))
        self._kept.pop(key, None)
        self._kept[key] = rendered = RenderedPage(
            html,
            page.status,
            f'"{hashlib.blake2b(html, digest_size=12).hexdigest()}"',
            None if page.reads_log else state,
            time.monotonic() + min(_LONGEST_PAUSE_S, pause_s),
        )
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return rendered

    async def _gather(self, gather: pages.Gather, query: Query) -> pages.WebPage:
        live = self._live
        if not live.is_loaded:
            if live.bus.connected:
                return pages.notice("Reading the fleet", "This page appears in a moment.", 503)
            advice = f"No broker answers at {live.bus.url}. Start one with `ftbus serve`."
            return pages.notice("Waiting for the bus", advice, 503)
        try:
            return await gather(live, query)
        except ftbus.BusError as error:
            status = 400 if isinstance(error, ftbus.InvalidInput) else 503
            return pages.notice("This cannot be shown", str(error), status, reads_log=True)

    def _html(self, page: pages.WebPage, query: Query) -> bytes:
        live = self._live
        common = {
            "title": page.title,
            "query": dict(query),
            "feed": live.feed,
            "summary": live.summary() if live.is_loaded else None,
            "stale_since": live.feed.stale_since(),
        }
        return self._templates.get_template(page.template).render(common | page.values).encode()


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.globals |= {
        "link": _link,
        "command": lambda *words: shlex.join(["ftbus", *map(str, words)]),
        "signs": {state: sign for state, (sign, _) in SIGNS.items()},
        "titles": overview.TITLES,
        "counted": phrases.counted,
        "numbered": phrases.numbered,
        "read_page": pages.read_page,
        "split_command": pages.split_command,
        "explain": explain_text,
    }
    environment.filters |= {
        "age": overview.age,
        "span": span,
        "ranges": ranges,
        "number": "{:,}".format,
        "local": datetime.astimezone,
        "fault_line": explain_text.fault_line,
        "recovery_sentences": recovery_sentences,
        "event_text": pages.event_text,
    }
    return environment


def _as_text(value: object) -> object:
    """Spell out control characters as the console does, such as those that reverse the text."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return escape_controls(value) if is_text else value


def _link(path: str, query: Query | None = None, /, **more: object) -> str:
    given = {key: value for key, value in {**(query or {}), **more}.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path
