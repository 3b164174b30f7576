"""What a dispatcher needs of a place that pages are sent to."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ftbus_agents.gateways.notify.notice import Notice

_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/@]*@")


class DeliveryFailed(Exception):
    """The destination did not take what was sent. The message holds no part of its URL."""


class NoticeRefused(DeliveryFailed):
    """The destination is up, and refuses the first notice for what is in it."""


class Destination(ABC):
    """One URL that is told of pages.

    A URL is often a secret as a whole, so logs, metrics and the bus know it only by `name`, such as
    `slack-3fa9c1d2`. A new password keeps the name, and with it the place in the log.
    """

    def __init__(self, kind: str, url: str) -> None:
        without_password = _PASSWORD.sub(r"\1@", url, count=1)
        self.name = f"{kind}-{hashlib.sha256(without_password.encode()).hexdigest()[:8]}"

    def gather_s(self) -> float:
        """How long to wait for further notices before the next `send`."""
        return 0.0

    @abstractmethod
    async def send(self, notices: Sequence[Notice]) -> int:
        """Deliver one or more from the front, and return how many. Raises DeliveryFailed."""

    async def remind(self, still_open: Sequence[Notice]) -> None:  # noqa: B027
        """Hear which pages are open, twice a minute. Raises DeliveryFailed."""
