"""Answers what sources ask about the host on which they run."""

import asyncio
import concurrent.futures
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ftbus.events.catalog.npu import Chip
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.source import CannotRead, PatternMatch
from ftbus_agents.npu.driver.monitor import ChipMonitor

T = TypeVar("T")


@dataclass(eq=False)
class LocalHost:
    """A `HostView`. It can ask the chips' driver once it has been given a `driver`."""

    matcher: PatternMatcher
    root: Path = Path("/")
    boot_id: str = ""
    known_chips: Sequence[Chip] = ()
    out_of_service: Collection[int] = ()
    node: str = field(default=socket.gethostname().partition(".")[0], kw_only=True)
    driver: tuple[ChipMonitor, asyncio.AbstractEventLoop] | None = None  # with the monitor's loop

    def chips(self) -> Sequence[Chip]:
        return self.known_chips

    def resetting(self) -> Collection[int]:
        return self.out_of_service

    def ask_driver(self, call: Callable[[ChipMonitor], Awaitable[T]], timeout_s: float) -> T:
        if self.driver is None:
            raise CannotRead("the chips' driver is not loaded")
        monitor, loop = self.driver

        async def ask() -> T:
            return await call(monitor)

        try:
            return asyncio.run_coroutine_threadsafe(ask(), loop).result(timeout_s)
        except (TimeoutError, concurrent.futures.CancelledError):
            raise CannotRead("the chips' driver has not answered") from None

    def match(self, lines: Sequence[str]) -> list[PatternMatch | None]:
        return self.matcher.match(lines)
