"""The loop of every controller: read the changes, decide, publish, and wait for the echo."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

import ftbus
from ftbus_agents.control.reconcile import Controller
from ftbus_agents.fleet.state import Fleet

log = logging.getLogger(__name__)

_ECHO_S = 10.0
_RETRY_S = 1.0
_CLOCK_CHECK_S = 1.0


class ControlLoop:
    """Runs a controller for as long as this process holds the lease.

    Another copy may act between two leases, so each lease gets a new loop, a new view of the
    fleet and a new controller.
    """

    def __init__(self, bus: ftbus.Bus, lease: ftbus.Lease, watch: ftbus.Watch) -> None:
        self.bus = bus
        self._lease = lease
        self._watch = watch
        self._log_id = bus.log_id
        self._fleet = Fleet()
        self._newest = 0  # the number of the newest event that the fleet shows
        self._newest_time = 0.0  # and when it was stored
        self._unsendable: set[tuple[str, str | None, str | None]] = set()  # logged already
        self._woken = False
        self._waiting: asyncio.Timeout | None = None

    def wake(self) -> None:
        """Ask for another pass, because the controller has news from outside the watch."""
        self._woken = True
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    async def run(
        self,
        controller: Controller,
        is_logged: Callable[[ftbus.Event], bool] = lambda _: True,
        on_stored: Callable[[ftbus.Event], None] = lambda _: None,
    ) -> None:
        """Run until cancelled, or until the lease is lost.

        `on_stored` gets each change of a condition that this copy has published.
        """
        await self._read_changes(controller, None)
        while True:
            decision = controller.decide(self._fleet, self._now())
            stored = [event for event in await self._publish(decision.drafts) if event.key]
            for event in filter(is_logged, stored):
                _log(event)
            for event in stored:
                on_stored(event)
            if stored:
                await self._await_echo(controller, stored[-1].seq)
            else:
                retry_at = self._now() + _RETRY_S
                await self._read_changes(
                    controller, retry_at if decision.drafts else decision.wake_at
                )

    def _now(self) -> float:
        """The bus's time. A step of the broker's clock shows in events sooner than in pings."""
        return max(self.bus.now(), self._newest_time)

    async def _read_changes(self, controller: Controller, until: float | None) -> bool:
        """Wait for changes, for `wake` or for that time, and bring the fleet up to date.

        It never returns while the view may be stale, so nothing is decided with the bus away.
        Returns False if the time came with no news.
        """
        changes = await self._wait(until)
        while not self._watch.current:
            changes += await self._watch.changes()
        if self.bus.log_id != self._log_id:  # the broker would not stop a back end's actions
            raise ftbus.LeaseLost("the store has been restored or wiped")
        for change in changes:
            self._fleet.apply(change.event, ended=change.ended)
            self._newest = max(self._newest, change.event.seq)
            self._newest_time = max(self._newest_time, change.event.stored.timestamp())
            controller.hear(change.event)
        self._woken = False
        return bool(changes)

    async def _wait(self, until: float | None) -> list[ftbus.Change]:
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
            if self._woken or (until is not None and until <= self._now()):
                return []

    async def _await_echo(self, controller: Controller, seq: int) -> None:
        """Wait until the fleet shows what was just stored, so that nothing is decided twice.

        A reconnect can swallow the echo. Only a new view is then known to be whole, so the
        controller stands down and starts afresh.
        """
        deadline = self._now() + _ECHO_S
        while self._newest < seq:
            if await self._read_changes(controller, deadline):
                deadline = self._now() + _ECHO_S
            elif self._now() >= deadline:
                raise ftbus.OutcomeUnknown("the bus has not shown what this controller published")

    async def _publish(self, drafts: Sequence[ftbus.Draft]) -> list[ftbus.Event]:
        """Publish in order, under the lease, and return the events that were stored.

        Each draft stands alone, so one that needs another belongs in the next pass. Whatever a
        draft conflicted with arrives as a change.
        """
        sending = (self.bus.send(draft, lease=self._lease, timeout=None) for draft in drafts)
        results = await asyncio.gather(*sending, return_exceptions=True)
        for draft, result in zip(drafts, results, strict=True):
            if isinstance(result, ftbus.InvalidInput | ftbus.NotPermitted):
                if (key := (draft.name, draft.node, draft.condition)) not in self._unsendable:
                    self._unsendable.add(key)
                    log.error("cannot publish %s: %s", draft.name, result)
            elif isinstance(result, BaseException) and not isinstance(result, ftbus.Conflict):
                raise result
        return [each for each in results if isinstance(each, ftbus.Event)]


def _log(event: ftbus.Event) -> None:
    about, reason = event.node or event.job or "fleet", event.payload.get("reason")
    log.info("%s: %s %s%s", about, event.name, event.condition, f": {reason}" if reason else "")
