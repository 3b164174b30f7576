"""An operator's connection to the bus, and the parameters that its commands share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus.cli.options import option
from ftbus.hostlist import expand_all
from ftbus_agents.fleet.selector import select_nodes
from ftbus_agents.fleet.state import Fleet, NodeState

_LONGEST_REASON = 500


def _reason(text: str) -> str:
    if not 0 < len(text.strip()) <= _LONGEST_REASON:
        raise typer.BadParameter(f"a reason has 1 to {_LONGEST_REASON} characters")
    return text.strip()


Reason = Annotated[
    str, option("TEXT", "Recorded with your user name.", parser=_reason, show_default=False)
]
NO_REASON = "no reason given"


def _well_formed(arguments: list[str] | None) -> list[str] | None:
    """Refuse a bad host list at once, without waiting for a broker."""
    expand_all(arguments or ())
    return arguments


_NODES_HELP = "Names, host lists such as 'n[001-016]', or selectors such as rack=r2."
Nodes = Annotated[
    list[str], typer.Argument(metavar="NODES...", help=_NODES_HELP, callback=_well_formed)
]
OptionalNodes = Annotated[
    list[str] | None, typer.Argument(metavar="NODES", help=_NODES_HELP, callback=_well_formed)
]


class OperatorSession:
    """A connection, with a copy of the fleet that moves on only when a method is awaited."""

    def __init__(self, bus: ftbus.Bus, watch: ftbus.Watch) -> None:
        self.fleet = Fleet()
        self.watch = watch
        self._bus = bus

    def select(self, arguments: Iterable[str]) -> list[NodeState]:
        """Return the nodes that a command's `Nodes` stand for, or raise InvalidInput."""
        nodes = self.fleet.nodes
        labels = {name: node.labels for name, node in nodes.items()}
        return [nodes[name] for name in select_nodes(arguments, labels)]

    async def send(self, drafts: Iterable[ftbus.Draft]) -> None:
        """Publish events in order, and apply them to `fleet` at once."""
        for event in await asyncio.gather(*map(self._bus.send, drafts)):
            self.fleet.apply(event)

    async def until(self, is_true: Callable[[], object], timeout_s: float) -> None:
        """Follow the bus until `is_true` holds or the time is up. The caller checks which."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not is_true():
                    await self.catch_up()

    async def catch_up(self) -> None:
        for change in await self.watch.changes():
            self.fleet.apply(change.event, ended=change.ended)


@contextlib.asynccontextmanager
async def open_session(
    url: str | None, credentials: Path | None, *, role: str | None = "operator", filter: str = ""
) -> AsyncIterator[OperatorSession]:
    """Connect, and read the open conditions that `filter` selects."""
    async with (
        ftbus.connect(url, credentials=credentials, name="cli", role=role) as bus,
        bus.watch(filter) as watch,
    ):
        session = OperatorSession(bus, watch)
        await session.catch_up()
        yield session
