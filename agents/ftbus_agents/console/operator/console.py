"""An operator's connection, with the fleet in view."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus_agents.fleet.state import Fleet

_LONGEST_REASON = 500


def _reason(text: str) -> str:
    if not 0 < len(text.strip()) <= _LONGEST_REASON:
        raise typer.BadParameter(f"a reason has 1 to {_LONGEST_REASON} characters")
    return text.strip()


Reason = Annotated[
    str,
    typer.Option(
        parser=_reason, metavar="TEXT", show_default=False, help="Recorded with your user name."
    ),
]
NO_REASON = "no reason given"


class Console:
    def __init__(self, bus: ftbus.Bus, watch: ftbus.Watch) -> None:
        self.fleet = Fleet()
        self.watch = watch
        self._bus = bus

    async def send(self, drafts: Iterable[ftbus.Draft]) -> None:
        """They are stored in order, and show in `fleet` at once."""
        for event in await asyncio.gather(*map(self._bus.send, drafts)):
            self.fleet.apply(event)

    async def until(self, is_so: Callable[[], object], timeout_s: float) -> None:
        """Follow the bus until it is so, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not is_so():
                    await self.catch_up()

    async def catch_up(self) -> None:
        for change in await self.watch.changes():
            self.fleet.apply(change.event, ended=change.ended)


@contextlib.asynccontextmanager
async def open_console(
    url: str | None, credentials: Path | None, *, role: str | None = "operator", filter: str = ""
) -> AsyncIterator[Console]:
    async with (
        ftbus.connect(url, credentials=credentials, name="cli", role=role) as bus,
        bus.watch(filter) as watch,
    ):
        console = Console(bus, watch)
        await console.catch_up()
        yield console
