"""An operator's connection to the bus, and the parameters that its commands share."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus.cli.options import duration, option
from ftbus.cli.text import escape_controls
from ftbus.client.bus import connection_of
from ftbus.hostlist import expand_all
from ftbus.limits import FILTER_CHARS
from ftbus_agents.fleet.garbage import keep_collections_short
from ftbus_agents.fleet.selector import select_nodes
from ftbus_agents.fleet.state import Fleet, NodeState

_ECHO_S = 10.0
_LONGEST_REASON = 500
_LONGEST_LIFETIME_S = 366 * 86400


def _reason(text: str) -> str:
    if not 0 < len(text.strip()) <= _LONGEST_REASON:
        raise typer.BadParameter(f"a reason has 1 to {_LONGEST_REASON} characters")
    return text.strip()


Reason = Annotated[
    str, option("TEXT", "Recorded with your user name.", parser=_reason, show_default=False)
]
NO_REASON = "no reason given"


def lifetime(text: str | float) -> float:
    """Parse the time for which a hold or a silence is to last."""
    if not 0 < (seconds := duration(text)) <= _LONGEST_LIFETIME_S:
        raise typer.BadParameter("it must be more than 0, and at most 366d")
    return seconds


def hint(text: str) -> None:
    """Suggest a next command, on standard error so that no script reads it as a result."""
    sys.stdout.flush()
    print(escape_controls(text), file=sys.stderr)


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

    def __init__(self, bus: ftbus.Bus, watch: ftbus.PackedWatch, user: str) -> None:
        self.fleet = Fleet()
        self.user = user  # as the broker knows the operator
        self.watch = watch
        self.bus = bus
        self._sent: dict[ftbus.ConditionKey | None, int] = {}  # events not yet heard back

    def now(self) -> float:
        return self.bus.now()

    def select(self, arguments: Iterable[str]) -> list[NodeState]:
        """Return the nodes that a command's `Nodes` stand for, or raise InvalidInput."""
        nodes = self.fleet.nodes
        labels = {name: node.labels for name, node in nodes.items()}
        return [nodes[name] for name in select_nodes(arguments, labels)]

    async def send(self, drafts: Iterable[ftbus.Draft]) -> None:
        """Publish events in order, and apply them to `fleet` at once."""
        results = await asyncio.gather(*map(self.bus.send, drafts), return_exceptions=True)
        for each in results:
            if isinstance(each, ftbus.Event):
                self.fleet.apply(each)
                self._sent[each.key] = each.seq
        if error := next((each for each in results if isinstance(each, BaseException)), None):
            raise error

    async def send_afresh(self, drafts: Callable[[], Iterable[ftbus.Draft]]) -> None:
        """Publish, and draft again if someone else has changed one of the conditions first."""
        while True:
            try:
                return await self.send(drafts())
            except ftbus.Conflict as conflict:
                try:
                    await asyncio.wait_for(self.catch_up(), _ECHO_S)
                except TimeoutError:  # a malformed event has the name, and will go on having it
                    raise conflict from None

    async def send_for(
        self, names: list[str], drafts: Callable[[NodeState], Iterable[ftbus.Draft]]
    ) -> None:
        """`send_afresh`, with drafts for each of these nodes."""
        await self.send_afresh(lambda: [e for name in names for e in drafts(self.fleet.node(name))])

    async def until(self, is_true: Callable[[], object], timeout_s: float) -> None:
        """Follow the bus until `is_true` holds or the time is up. The caller checks which."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not is_true():
                    await self.catch_up()

    async def catch_up(self) -> None:
        while True:
            for key, (event, ended) in (await self.watch.changes()).items():
                # The fleet is ahead of the watch for a condition that this session has changed.
                if event.seq >= self._sent.get(key, 0) or (ended and not event.closes):
                    self._sent.pop(key, None)
                    self.fleet.apply_all({key: (event, ended)})
            if self.watch.current:
                return

    def open_events(self) -> dict[ftbus.ConditionKey, ftbus.Event]:
        """Return the event of each open condition, a site's own and malformed ones too."""
        return {key: event.unpack() for key, event in self.watch.open.items()}


def about(arguments: list[str] | None) -> str:
    """Return a filter that leaves out what a command's `Nodes` cannot be about.

    Only the whole fleet tells which nodes have a label, and a filter has room for few names.
    """
    if not arguments or any("=" in each for each in arguments):
        return ""
    names = expand_all(arguments)
    filter = "node=" + "|".join(map(ftbus.quote, names))
    is_valid = all(name and name.isprintable() for name in names)
    return filter if names and is_valid and len(filter) <= FILTER_CHARS else ""


@contextlib.asynccontextmanager
async def open_session(
    url: str | None, credentials: Path | None, *, role: str | None = "operator", filter: str = ""
) -> AsyncIterator[OperatorSession]:
    """Connect, and read the open conditions that `filter` selects."""
    keep_collections_short()
    async with (
        ftbus.connect(url, credentials=credentials, name="cli", role=role) as bus,
        bus.watch_packed(filter) as watch,
    ):
        welcome = connection_of(bus).welcome
        assert welcome is not None
        session = OperatorSession(bus, watch, welcome.user)
        await session.catch_up()
        yield session
