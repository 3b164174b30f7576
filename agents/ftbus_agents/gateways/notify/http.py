"""The destinations that are programs: a site's webhook, and Prometheus's Alertmanager."""

import asyncio
import os
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Any

import httpx2

from ftbus import InvalidInput
from ftbus.errors import first_cause
from ftbus_agents.gateways.notify.destination import DeliveryFailed, Destination, NoticeRefused
from ftbus_agents.gateways.notify.notice import Notice

_TIMEOUT_S = 10.0
_REFUSALS = (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_ALERTS_PATH = "/api/v2/alerts"
_ALERTS_PER_POST = 200
# Alertmanager ends an alert that is not repeated. A notifier that dies must not end every page.
_ALERT_LASTS = timedelta(days=1)


class HttpDestination(Destination):
    """Takes JSON by POST. A user and password in the URL are sent as basic authentication."""

    def __init__(self, kind: str, url: str) -> None:
        super().__init__(kind, url)
        try:
            self._url = httpx2.URL(url)
        except (httpx2.InvalidURL, UnicodeError):
            self._url = httpx2.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InvalidInput(f"--{kind} takes a URL such as https://HOST:PORT/PATH")
        if not 0 <= (self._url.port or 0) <= 65535:
            raise InvalidInput(f"--{kind} has a port that is not from 0 to 65535")
        self._client = httpx2.AsyncClient(timeout=None)

    async def post(self, body: object) -> None:
        """Send the body. The reply's own is never read: it may be endless, or echo the URL."""
        try:
            request = self._client.stream("POST", self._url, json=body)
            async with asyncio.timeout(_TIMEOUT_S), request as reply:
                status = reply.status_code
        except TimeoutError:
            raise DeliveryFailed(f"no answer in {_TIMEOUT_S:.0f} s") from None
        except httpx2.HTTPError as error:
            raise DeliveryFailed(_why(error)) from None
        if not reply.is_success:
            failure = NoticeRefused if status in _REFUSALS else DeliveryFailed
            raise failure(f"HTTP status {status} {httpx2.codes.get_reason_phrase(status)}".strip())


def _why(error: httpx2.HTTPError) -> str:
    """Name the cause of a failed request. That of a failed connection is the last in a chain."""
    cause: BaseException = error
    while deeper := cause.__cause__ or cause.__context__:
        cause = first_cause(deeper)
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return str(cause) if isinstance(cause, OSError) else type(error).__name__


class Webhook(HttpDestination):
    """Gets one POST for each notice, in order. A storm is not grouped: programs want each page."""

    def __init__(self, url: str) -> None:
        super().__init__("webhook", url)

    async def send(self, notices: Sequence[Notice]) -> int:
        notice = notices[0]
        body = {
            "status": notice.status,
            "key": notice.key,
            "event": notice.event.model_dump(mode="json"),
            "page": notice.page.model_dump(mode="json", exclude_none=True),
            "title": notice.title,
            "text": notice.text,
        }
        await self.post(body)
        return 1


class Alertmanager(HttpDestination):
    """Gets each page as an alert, and does its own grouping.

    Alertmanager forgets its alerts when it restarts, so the open ones are repeated. This keeps
    those that it has called firing, to end any whose end was delivered by another copy.
    """

    def __init__(self, url: str) -> None:
        super().__init__("alertmanager", url)
        base = self._url.path.rstrip("/").removesuffix(_ALERTS_PATH)
        self._url = self._url.copy_with(path=base + _ALERTS_PATH)
        self._firing: dict[str, Notice] = {}

    def gather_s(self) -> float:
        return 0.05

    async def send(self, notices: Sequence[Notice]) -> int:
        batch = notices[:_ALERTS_PER_POST]
        latest = {notice.key: notice for notice in batch}.values()
        await self._put([(notice, notice.event.closes) for notice in latest])
        return len(batch)

    async def remind(self, still_open: Sequence[Notice]) -> None:
        keys = {notice.key for notice in still_open}
        ended = [each for key, each in self._firing.items() if key not in keys]
        news = [(each, False) for each in still_open] + [(each, True) for each in ended]
        for start in range(0, len(news), _ALERTS_PER_POST):
            await self._put(news[start : start + _ALERTS_PER_POST])

    async def _put(self, news: list[tuple[Notice, bool]]) -> None:
        await self.post([_alert(notice, has_ended) for notice, has_ended in news])
        for notice, has_ended in news:
            if has_ended:
                self._firing.pop(notice.key, None)
            elif notice.event.condition:
                self._firing[notice.key] = notice


def _alert(notice: Notice, has_ended: bool) -> dict[str, Any]:
    """Labels are an alert's identity, so they hold only what a page's end has too.

    Alertmanager judges the times by its own clock, which the broker's may be ahead of.
    """
    now = datetime.now(UTC)
    labels = {"alertname": "FtbusOperatorNeeded", "severity": "critical", "key": notice.key}
    return {
        "labels": labels | ({"node": notice.event.node} if notice.event.node else {}),
        "annotations": {"summary": notice.title, "description": notice.text},
        "startsAt": min((notice.opened or notice.event).stored, now).isoformat(),
        "endsAt": (now if has_ended else now + _ALERT_LASTS).isoformat(),
    }
