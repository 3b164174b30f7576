"""Keeps what `top` and the web view show up to date, in steps so short that nobody waits long."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Mapping
from datetime import datetime

import ftbus
from ftbus_agents.console.broker import BrokerStatus, ask_broker
from ftbus_agents.console.summary import NODE_OVERVIEWS, NodeOverview
from ftbus_agents.console.top.cells import ChipView, chip_views
from ftbus_agents.fleet.state import Fleet

_CHANGES_PER_STEP = 200
_BATCH_S = 0.25  # what opens and closes within this costs one change
_ASK_EVERY_S = 2.0
_KEPT_EVENTS = 200
_FILTERED_LOOK_BACK = 5_000
_EVENTS_PER_STEP, _PAUSE_S = 100, 0.05
_MOST_DELAY_S = 2.0


class Feed:
    """What the screens draw from: the fleet, the broker's status and the latest events.

    `run` keeps them up to date. The screens only read them, and poll `version` to see a change.
    """

    def __init__(self, bus: ftbus.Bus, kept_events: int = _KEPT_EVENTS) -> None:
        self.bus = bus
        self.fleet = Fleet()
        self.broker: BrokerStatus | None = None  # None until the fleet has been read once
        self.version = 0  # grows with each change to the fleet or to the broker's status
        self.events: deque[ftbus.Event] = deque(maxlen=kept_events)
        self.events_read = 0  # how many have ever been added to `events`
        self.has_skipped = False
        self.skipped_at = 0  # `events_read` when events were last skipped
        self._kept_events = kept_events
        self._watch = bus.watch_packed()
        self._filters: asyncio.Queue[str] = asyncio.Queue()
        self._chips: dict[str, tuple[NodeOverview, list[ChipView]]] = {}
        self._stale_since: datetime | None = None

    def stale_since(self) -> datetime | None:
        """Return when a caller first found the view out of date, or None if it is current."""
        if self.bus.connected and (self._watch.has_snapshot or self.broker is None):
            self._stale_since = None
        elif self._stale_since is None:
            self._stale_since = datetime.now().astimezone()
        return self._stale_since

    def nodes(self) -> Mapping[str, NodeOverview]:
        return NODE_OVERVIEWS.of(self.fleet)

    def chips(self, node: str) -> list[ChipView]:
        """Return a node's chips, which are worked out on demand and once for each change."""
        if (view := self.nodes().get(node)) is None:
            return []
        if node not in self._chips or self._chips[node][0] is not view:
            self._chips[node] = view, chip_views(self.fleet.nodes[node], view)
        return self._chips[node][1]

    def set_filter(self, filter: str) -> None:
        self._filters.put_nowait(filter)

    async def run(self) -> None:
        """Follow the bus until cancelled. Each new filter starts the list of events afresh."""
        async with self._watch, asyncio.TaskGroup() as tasks:
            while not await self._apply_changes():
                pass
            tasks.create_task(self._follow_fleet())
            tasks.create_task(self._follow_broker())
            filter = ""
            while True:
                following = tasks.create_task(self._follow_events(filter))
                filter = await self._filters.get()
                following.cancel()

    async def _follow_fleet(self) -> None:
        while True:
            if await self._apply_changes():
                await asyncio.sleep(_BATCH_S)

    async def _apply_changes(self) -> bool:
        """Wait for changes, apply them a few at a time, and return whether the view is whole."""
        latest = await self._watch.changes()
        changes, is_whole = iter(latest.items()), self._watch.current
        while step := dict(itertools.islice(changes, _CHANGES_PER_STEP)):
            self.fleet.apply_all(step)
            self.nodes()  # sums up the changed nodes now, so that no draw has to do them all
            self.version += 1
            # A key takes many turns of the loop, which must not each carry a step.
            await asyncio.sleep(0 if self.broker is None else _PAUSE_S / 2)
        return is_whole

    async def _follow_broker(self) -> None:
        while True:
            self.broker = await self._broker_status()
            self.version += 1
            await asyncio.sleep(_ASK_EVERY_S)

    async def _broker_status(self) -> BrokerStatus:
        """Ask the broker for its status, again and again while it is away."""
        while True:
            with contextlib.suppress(ftbus.Unreachable, ftbus.OutcomeUnknown):
                return await ask_broker(self.bus)

    async def _follow_events(self, filter: str) -> None:
        """Keep the latest events. In a flood, skip to the present: nobody could read them all."""
        self.events.clear()
        self.has_skipped = False
        broker = await self._broker_status()
        look_back = _FILTERED_LOOK_BACK if filter else self._kept_events
        start = max(broker.first, broker.head - look_back + 1)
        while True:
            with contextlib.suppress(ftbus.EventsMissed):
                await self._read_until_behind(filter, start, broker.head)
            self.has_skipped, self.skipped_at = True, self.events_read
            broker = await self._broker_status()
            last = self.events[-1].seq if self.events and self.events[-1].seq <= broker.head else 0
            start = max(broker.first, broker.head - _KEPT_EVENTS + 1, last + 1)

    async def _read_until_behind(self, filter: str, start: int, head: int) -> None:
        """Read events from `start`, and return once those after `head` arrive too late."""
        async with self.bus.subscribe(filter, start=start) as events:
            while True:
                for _ in range(_EVENTS_PER_STEP):
                    self.events.append(event := await anext(events))
                    self.events_read += 1
                if event.seq > head and self.bus.now() - event.stored.timestamp() > _MOST_DELAY_S:
                    return
                await asyncio.sleep(_PAUSE_S)
