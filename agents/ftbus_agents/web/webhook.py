"""Alertmanager's webhook, which is the only route that writes to the bus."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

import ftbus
from ftbus_agents.web import alerts
from ftbus_agents.web.live import LiveFleet

log = logging.getLogger(__name__)

_MOST_BYTES = 16 * 2**20
_TIMEOUT_S = 20.0
_LONGEST_SWEEP_PAUSE_S = 60.0


class AlertWebhook:
    """Publishes each notification, and closes the alerts that expire.

    It watches the open alerts, and handles one notification at a time, so that each is judged
    against the outcome of the one before.
    """

    def __init__(self, live: LiveFleet, expiry_s: float) -> None:
        self._live, self._expiry_s = live, expiry_s
        self._watch = live.bus.watch(f"space={alerts.SPACE}")
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        """Follow the open alerts, and close those that expire, until cancelled."""
        bus, heard_since = self._live.bus, None
        pause_s = min(_LONGEST_SWEEP_PAUSE_S, alerts.REFRESH_SHARE * self._expiry_s)
        await self._live.until_loaded()
        async with self._watch:
            while True:
                await asyncio.sleep(pause_s)
                # While this server or the bus was away, Alertmanager could repeat nothing. It
                # retries by itself, so it is given some time to.
                heard_since = (heard_since or bus.now()) if self._watch.current else None
                if heard_since and bus.now() - heard_since >= alerts.REFRESH_SHARE * self._expiry_s:
                    await self._expire()

    async def _expire(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._turn:
                open, now = self._watch.open.values(), self._live.bus.now()
                await self._publish(alerts.expiries(open, now, self._expiry_s))
        except (ftbus.BusError, TimeoutError) as error:
            log.warning("an expired alert is still open: %s", str(error) or "the bus is away")

    async def receive(self, request: Request) -> Response:
        """Answer 200 once the bus has stored the changes. Alertmanager retries after a 503."""
        try:
            group = msgspec.json.decode(await _body(request), type=alerts.AlertGroup)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"this is not an Alertmanager webhook: {error}") from None
        if group.truncated_alerts > 0:
            log.warning(
                "Alertmanager left %d alerts out; set max_alerts: 0", group.truncated_alerts
            )
        live = self._live
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._turn:
                live.check_current()
                while not self._watch.current:
                    await asyncio.sleep(0.01)
                nodes, open = alerts.NodeNames(live.feed.fleet.nodes), self._watch.open.values()
                drafts = alerts.changes(group, open, nodes, live.bus.now(), self._expiry_s)
                stored = await self._publish(drafts)
        except TimeoutError:
            raise ftbus.Unreachable(f"the bus took no alert in {_TIMEOUT_S:.0f} s") from None
        except ftbus.Rejected as error:
            log.warning("the bus refused an alert: %s", error)
            raise
        dropped = sum(each.is_own for each in group.alerts)
        return JSONResponse(
            {"stored": stored, "dropped": dropped, "truncated": group.truncated_alerts}
        )

    async def _publish(self, drafts: Iterable[ftbus.Draft]) -> int:
        """Publish the drafts, and return their number once the watch shows them."""
        sending = [self._live.bus.send(each) for each in drafts]
        outcomes = await asyncio.gather(*sending, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            while not self._shows(outcome):
                await asyncio.sleep(0.002)
        return len(outcomes)

    def _shows(self, event: ftbus.Event) -> bool:
        assert event.key is not None
        standing = self._watch.open.get(event.key)
        return event.closes if standing is None else standing.seq >= event.seq


async def _body(request: Request) -> bytes:
    body = bytearray()
    with contextlib.suppress(ClientDisconnect):  # what has come is then refused as cut short
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MOST_BYTES:
                raise HTTPException(413, f"a notification may have {_MOST_BYTES // 2**20} MiB")
    return bytes(body)
