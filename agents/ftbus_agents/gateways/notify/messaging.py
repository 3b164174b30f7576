"""The destinations that are people: chat, mail and PagerDuty, all through Apprise.

A few pages get a message each. More than that in a minute are a storm, which gets one digest at
once, and then at most one in each half minute for as long as it lasts.
"""

import asyncio
import hashlib
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from urllib.parse import unquote

import apprise
from apprise.plugins.pagerduty import NotifyPagerDuty, PagerDutyAction

from ftbus import InvalidInput
from ftbus_agents.gateways.notify.destination import DeliveryFailed, Destination
from ftbus_agents.gateways.notify.notice import Notice, digest

_MOST_IN_A_MINUTE = 5
_GATHER_S = 1.0
_BETWEEN_DIGESTS_S = 30.0
_TIMEOUT_S = 60.0
_STORM = "storm"
# Chat services read these as links and mentions. A zero-width space keeps them text.
_MARKUP = re.compile(r"<(?=\S)|@(?=everyone|here|channel|all\b)")
_URL_PART = re.compile(r"[^/:@?&=#]{4,}")


def messaging_service(url: str) -> Destination:
    """Return the destination for one of Apprise's URLs."""
    # Apprise's own log quotes the tokens that it finds fault with.
    logging.getLogger("apprise").propagate = False
    if (service := apprise.Apprise.instantiate(url)) is None:
        scheme = re.match(r"[a-z0-9]{2,32}://", url.lower())
        which = f"the {scheme[0]} URL" if scheme else "a URL"
        raise InvalidInput(f"Apprise cannot read {which} of --apprise; try it with `apprise -v`")
    if isinstance(service, NotifyPagerDuty):
        return PagerDuty(url, service)
    return MessagingService(url, service)


class MessagingService(Destination):
    """One service of Apprise's. It keeps the times of its last messages, to tell a storm."""

    def __init__(
        self, url: str, service: apprise.NotifyBase, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(url.partition(":")[0].lower(), url)
        self._apprise = apprise.Apprise(service)
        self._secrets = _URL_PART.findall(unquote(url.partition("://")[2]))
        self._clock = clock
        self._sent_at: deque[float] = deque(maxlen=_MOST_IN_A_MINUTE)
        self._storm_until = 0.0

    def gather_s(self) -> float:
        return max(
            _GATHER_S * (not self._sent_within(_GATHER_S)), self._storm_until - self._clock()
        )

    def _sent_within(self, seconds: float) -> int:
        return sum(self._clock() - at < seconds for at in self._sent_at)

    async def send(self, notices: Sequence[Notice]) -> int:
        is_storm = self._sent_within(60) + len(notices) > _MOST_IN_A_MINUTE
        if is_storm and len(notices) > 1:
            await self._send_digest(notices)
        else:
            await self._send_single(notices[0])
        self._sent_at.append(self._clock())
        if is_storm:
            self._storm_until = self._clock() + _BETWEEN_DIGESTS_S
        return len(notices) if is_storm else 1

    async def _send_single(self, notice: Notice) -> None:
        await self._notify(notice.title, notice.text, has_ended=notice.event.closes)

    async def _send_digest(self, notices: Sequence[Notice]) -> None:
        latest = {notice.key: notice.event for notice in notices}.values()
        await self._notify(*digest(notices), has_ended=all(event.closes for event in latest))

    async def _notify(self, title: str, text: str, *, has_ended: bool) -> None:
        title, text = (_MARKUP.sub("\\g<0>\u200b", each) for each in (title, text))
        kind = apprise.NotifyType.SUCCESS if has_ended else apprise.NotifyType.FAILURE
        result = await asyncio.to_thread(
            self._apprise.notify, text, title, kind, apprise.NotifyFormat.TEXT,
            timeout=_TIMEOUT_S, log_level=logging.WARNING,
        )  # fmt: skip
        with result:
            if not result:
                why = " ".join(entry.message for entry in result.logs()) or "Apprise gave no reason"
                for secret in sorted(self._secrets, key=len, reverse=True):
                    why = why.replace(secret, "…")
                raise DeliveryFailed(why)


class PagerDuty(MessagingService):
    """Opens an incident for each page, and resolves it by its key when the page ends.

    A storm's pages share one incident. This keeps their keys, and resolves that incident with the
    last of them. After a restart it takes every open page for one of them.
    """

    def __init__(
        self, url: str, service: NotifyPagerDuty, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(url, service, clock)
        self._service = service
        service.action = PagerDutyAction.MAP
        self._in_storm: set[str] | None = None  # None until the first `remind`

    async def send(self, notices: Sequence[Notice]) -> int:
        """An end wakes nobody, so it is never held back or counted toward a storm."""
        if not notices[0].event.closes:
            ends = (at for at, notice in enumerate(notices) if notice.event.closes)
            return await super().send(notices[: next(ends, None)])
        await self._send_single(notices[0])
        await self._leave_storm({notices[0].key})
        return 1

    async def remind(self, still_open: Sequence[Notice]) -> None:
        keys = {notice.key for notice in still_open}
        if self._in_storm is None:
            self._in_storm = keys | {_STORM}
        await self._leave_storm(self._in_storm - keys)

    async def _send_single(self, notice: Notice) -> None:
        self._use_key(notice.key)
        await super()._send_single(notice)

    async def _send_digest(self, notices: Sequence[Notice]) -> None:
        self._use_key(_STORM)
        await super()._send_digest(notices)
        self._in_storm = (self._in_storm or set()) | {notice.key for notice in notices}

    async def _leave_storm(self, ended: set[str]) -> None:
        if not self._in_storm:
            return
        if self._in_storm <= ended:
            self._use_key(_STORM)
            await self._notify("ftbus pages", "The storm is over.", has_ended=True)
        self._in_storm -= ended

    def _use_key(self, key: str) -> None:
        """PagerDuty takes a key of up to 255 characters."""
        self._service.dedup = f"ftbus-{hashlib.sha256(key.encode()).hexdigest()}"
