"""Server-sent events, for programs.

Every stream reads the feed's one list of recent events, at its own pace. One that falls behind
that list is told of the gap, and holds up nobody.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ftbus.events.filters import Filter, parse_filter
from ftbus_agents.web.live import LiveFleet
from ftbus_agents.web.queries import whole_number

_TICK_S, _KEEP_ALIVE_S = 0.1, 15.0
_EVENTS_PER_WRITE = 200
_GAP = 'event: gap\ndata: {"reason":"events were skipped; `ftbus monitor` can read them"}\n\n'


async def events(live: LiveFleet, request: Request) -> Response:
    filter = parse_filter(request.query_params.get("filter", "").strip())
    last_seen = whole_number(request.headers, "Last-Event-ID")
    live.check_current()
    # Just after a start, the feed is still reading what came before, and so is behind the broker.
    kept, head = live.feed.events, live.summary().broker.head
    oldest, newest = (kept[0].seq, max(head, kept[-1].seq)) if kept else (head + 1, head)
    after = newest if last_seen is None else last_seen
    position = live.feed.events_read - sum(each.seq > after for each in kept)
    has_gap = not oldest - 1 <= after <= newest
    return StreamingResponse(
        _messages(live, filter, position, after, has_gap),
        media_type="text/event-stream",
        headers={"X-Accel-Buffering": "no"},  # or nginx would hold the events back
    )


async def _messages(
    live: LiveFleet, filter: Filter, position: int, after: int, has_gap: bool
) -> AsyncIterator[str]:
    """Yield the events from the feed's `position` on, but none up to the seq `after`."""
    feed, was_current, last_write = live.feed, None, time.monotonic()
    while not live.is_closing:
        parts = []
        if was_current != live.is_current:
            was_current = live.is_current
            parts.append(f"event: bus\ndata: {json.dumps({'connected': was_current})}\n\n")
        unread = live.events_after(position)
        has_gap |= len(unread) < feed.events_read - position
        position, taken = feed.events_read - len(unread), unread[:_EVENTS_PER_WRITE]
        has_gap |= feed.has_skipped and position <= feed.skipped_at < position + len(taken)
        if has_gap:
            parts.append(_GAP)
            after = 0  # the log may be a new one
        parts += (
            f"id: {each.seq}\ndata: {json.dumps(each.model_dump(mode='json'))}\n\n"
            for each in taken
            if each.seq > after and filter.matches(each)
        )
        position, has_gap = position + len(taken), False
        if parts or time.monotonic() - last_write > _KEEP_ALIVE_S:
            yield "".join(parts) or ":\n\n"
            last_write = time.monotonic()
        await asyncio.sleep(0 if len(unread) > len(taken) else _TICK_S)
