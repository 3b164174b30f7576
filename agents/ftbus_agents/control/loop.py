"""The loop of every controller: read the changes, decide, publish, and wait for the echo."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

import ftbus
from ftbus_agents.control.follower import Changes, FleetFollower
from ftbus_agents.control.reconcile import Controller, Decision
from ftbus_agents.fleet.conditions import ROUTINE_NAMES
from ftbus_agents.fleet.state import Fleet

log = logging.getLogger(__name__)

T = TypeVar("T")

_ECHO_S = 10.0
_RETRY_S = 1.0
_CLOCK_CHECK_S = 1.0
_AT_ONCE = 256  # events to publish or to hear, between two turns of the event loop


class ControlLoop:
    """Runs a controller for as long as this process holds the lease.

    Another copy may act between two leases, so each lease gets a new loop and a new controller.
    Only `Controller.decide` runs in the fleet's thread, with `deciding` held. Whoever else changes
    what a pass reads takes that lock first.
    """

    def __init__(self, bus: ftbus.Bus, lease: ftbus.Lease, follower: FleetFollower) -> None:
        self.bus = bus
        self.deciding = asyncio.Lock()
        self._lease = lease
        self._follower = follower
        self._watch = follower.watch
        self._log_id = bus.log_id
        self._newest = 0  # the place in the log that the fleet shows
        self._newest_time = 0.0  # when its newest event was stored
        self._unheard: deque[ftbus.Event] = deque()
        self._unsendable: set[tuple[str, str | None, str | None]] = set()  # logged already
        self._has_fleet = asyncio.Event()
        self._woken = False
        self._waiting: asyncio.Timeout | None = None

    def tell(self, event: ftbus.Event) -> None:
        """Have the controller hear an event from outside the watch, and then make a pass."""
        self._unheard.append(event)
        self.wake()

    def wake(self) -> None:
        """Ask for another pass, because the controller has news from outside the watch."""
        self._woken = True
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    async def read_fleet(self, read: Callable[[Fleet], T]) -> T:
        """Call `read` in the fleet's thread, between two passes, once the fleet has been read."""
        await self._has_fleet.wait()
        return await self._follower.compute(lambda: read(self._follower.fleet))

    async def run(
        self,
        controller: Controller,
        is_logged: Callable[[ftbus.Event], bool] = lambda _: True,
        on_stored: Callable[[ftbus.Event], None] = lambda _: None,
        on_decided: Callable[[Decision, float], None] = lambda *_: None,
    ) -> None:
        """Run until cancelled, or until the lease is lost.

        `on_stored` gets each change of a condition that this copy has published. `on_decided` gets
        each decision and its time, on the event loop and before `deciding` is released.
        """
        await self._follower.compute(self._recall_conditions)
        self.wake()
        await self._read_changes(None)
        self._has_fleet.set()
        log.info("deciding for %d nodes", len(self._follower.fleet.nodes))
        while True:
            decision, newest = await self._decide(controller, on_decided), 0
            async for event in self._publish(decision.drafts):
                newest = event.seq
                if is_logged(event):
                    _log(event)
                on_stored(event)
            if newest:
                await self._await_echo(newest)
            elif decision.drafts:
                retry_at = self._now() + _RETRY_S
                await self._read_changes(min(retry_at, decision.wake_at or retry_at))
            else:
                await self._read_changes(decision.wake_at)

    def _recall_conditions(self) -> None:
        """Queue for the new controller what the fleet has taken in before this lease."""
        conditions = self._follower.fleet.conditions.values()
        self._unheard.extend([each.event for each in conditions if each.kind not in ROUTINE_NAMES])
        self._newest_time = max((each.stored_at for each in conditions), default=0.0)

    async def _decide(
        self, controller: Controller, on_decided: Callable[[Decision, float], None]
    ) -> Decision:
        for count in range(1, len(self._unheard) + 1):
            controller.hear(self._unheard.popleft())
            if not count % _AT_ONCE:
                await asyncio.sleep(0)
        async with self.deciding:
            fleet, now = self._follower.fleet, self._now()
            decision = await self._follower.compute(lambda: controller.decide(fleet, now))
            on_decided(decision, now)
        return decision

    def _now(self) -> float:
        """The bus's time. A step of the broker's clock shows in events sooner than in pings."""
        return max(self.bus.now(), self._newest_time)

    async def _read_changes(self, until: float | None) -> bool:
        """Wait for changes, for `wake` or for that time, and bring the fleet up to date.

        It never returns while the view may be stale, so nothing is decided with the bus away.
        Returns False if the time came with no news.
        """
        changes = await self._wait(until)
        has_news = bool(changes)
        while True:
            # Changes go on arriving while these are applied, so the question is asked before.
            is_whole, seq = self._watch.current, self._watch.seq
            self._woken = False
            if changes:
                await self._apply(changes)
            if is_whole:
                break
            changes, has_news = await self._watch.changes(), True
        if self.bus.log_id != self._log_id:  # the broker would not stop a back end's actions
            raise ftbus.LeaseLost("the store has been restored or wiped")
        self._newest = seq
        return has_news

    async def _apply(self, changes: Changes) -> None:
        def apply() -> None:
            fleet = self._follower.fleet
            fleet.apply_all(changes)
            for key, (event, _) in changes.items():
                self._newest_time = max(self._newest_time, event.stored)
                if event.name.upper() not in ROUTINE_NAMES:
                    opened = fleet.conditions.get(key)
                    self._unheard.append(opened.event if opened else event.unpack())

        await self._follower.compute(apply)

    async def _wait(self, until: float | None) -> Changes:
        """Return the next changes, or none after a `wake` or once that time has come.

        It looks at the bus's clock each second, since that can step forward past `until`.
        """
        while True:
            left_s = 0 if self._woken else None if until is None else until - self._now()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left_s and min(left_s, _CLOCK_CHECK_S)) as self._waiting:
                    try:
                        return await self._watch.changes()
                    finally:
                        self._waiting = None
            is_due = self._woken or (until is not None and until <= self._now())
            if is_due and not self._watch.unread:
                return {}

    async def _await_echo(self, seq: int) -> None:
        """Wait until the fleet shows what was just stored, so that nothing is decided twice.

        If it never does, the view cannot be trusted, and the controller stands down.
        """
        deadline = self._now() + _ECHO_S
        while self._newest < seq:
            if await self._read_changes(deadline):
                deadline = self._now() + _ECHO_S
            elif self._now() >= deadline:
                raise ftbus.OutcomeUnknown("the bus has not shown what this controller published")

    async def _publish(self, drafts: Sequence[ftbus.Draft]) -> AsyncIterator[ftbus.Event]:
        """Publish in order, under the lease, and yield the changes to conditions that were stored.

        Each draft stands alone, so one that needs another belongs in the next pass. Whatever a
        draft conflicted with arrives as a change. Few are sent at a time, since the renewal of the
        lease has to wait behind them.
        """
        for start in range(0, len(drafts), _AT_ONCE):
            some = drafts[start : start + _AT_ONCE]
            results: Sequence[ftbus.Event | BaseException]
            try:
                results = await self.bus.send_batch(some, lease=self._lease, timeout=None)
            except ftbus.BatchFailed as failed:
                results = failed.outcomes
            for draft, result in zip(some, results, strict=True):
                if isinstance(result, ftbus.Event):
                    if result.key:
                        yield result
                elif isinstance(result, ftbus.InvalidInput | ftbus.NotPermitted):
                    if (key := (draft.name, draft.node, draft.condition)) not in self._unsendable:
                        self._unsendable.add(key)
                        log.error("cannot publish %s: %s", draft.name, result)
                elif not isinstance(result, ftbus.Conflict):
                    raise result


def _log(event: ftbus.Event) -> None:
    about, reason = event.node or event.job or "fleet", event.payload.get("reason")
    log.info("%s: %s %s%s", about, event.name, event.condition, f": {reason}" if reason else "")
