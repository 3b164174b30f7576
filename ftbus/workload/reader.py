"""Reads a rank's job from the broker: what the rank has missed, and then what is new."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING

from ftbus.client.subscription import SharedSubscription, Subscription
from ftbus.errors import BusError, EventsMissed
from ftbus.events.catalog import ranks
from ftbus.events.catalog.recovery import RECOVERY_PLANNED
from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.wire.events import moment
from ftbus.workload import launchers, processes, rules
from ftbus.workload.identity import Identity
from ftbus.workload.launch import GENERATION

if TYPE_CHECKING:
    from ftbus.workload.session import RankSession

_LATEST_START_S = 3600.0  # how long after its attempt's abort a rank may start, and still hear
_RESTART_S = 60.0  # an order to evacuate may have come while a recovery replaced the process
_LAST_REPORTS = (ranks.FTB_MPI_PROCS_ABORTED.name, ranks.FTB_MPI_PROCS_DEAD.name)
_BETWEEN_LAST_REPORTS_S = 0.025


class JobReader:
    """Opens a rank's subscriptions, and yields only the events that the rank obeys."""

    def __init__(self, session: "RankSession") -> None:
        self._session = session
        self._lookback_s = _lookback_s(session.identity)

    async def follow(self) -> None:
        """Pass on the attempt's events, with those that a rank which starts late has missed."""
        reused: bool | None = None
        names = [*rules.FAILURES, *(kind.name for kind in self._session.followed)]
        async for event in self.events(names, shared=True):
            past = event.stored.timestamp() < self._session.began_at()
            if past and reused is None:
                reused = await self._has_run_before()
            # A plan may have given this rank away, which is why it has left before.
            outdated = past and reused and not RECOVERY_PLANNED.matches(event)
            if not outdated and not await self._is_for_namesake(event):
                for listener in self._session.listeners:
                    listener(event)
                if self._session.batches and event.name.upper() in _LAST_REPORTS:
                    # Thousands may follow. A rank that its launcher is about to end needs few.
                    await asyncio.sleep(_BETWEEN_LAST_REPORTS_S)

    async def _is_for_namesake(self, event: Event) -> bool:
        """Whether the event is for a scheduler's job of the same name, which runs elsewhere."""
        if not (
            self._session.node and rules.may_be_for_namesake(event, self._session.identity.launch)
        ):
            return False
        wanted = f"job={quote(self._session.identity.job)},name={CHIPS_ALLOCATED.name}"
        with contextlib.suppress(BusError):
            async with self._session.watch(wanted) as allocations:
                nodes = {e.node for e in allocations.open.values() if e.attempt == event.attempt}
                return bool(nodes) and self._session.node not in nodes
        return False

    async def _has_run_before(self) -> bool:
        """Whether this rank has already left this attempt, whose name is then being reused."""
        identity, began = self._session.identity, self._session.began_at()
        async with contextlib.aclosing(self._past([ranks.RANK_LEFT.name], began)) as past:
            async for left in past:
                is_this_rank = identity.rank is None or identity.rank in left.ranks
                if is_this_rank and (left.job, left.attempt) == (identity.job, identity.attempt):
                    return True
        return False

    async def events(
        self, names: Sequence[str], *terms: str, shared: bool = False
    ) -> AsyncGenerator[Event, None]:
        """Yield the events of these names that the rank obeys, from the attempt's beginning.

        `shared` is for events that all ranks read, which the agent then gets once for the node.
        """
        if not await self._session.wait_connected():
            return
        began = self._session.began_at()
        async with contextlib.aclosing(self._past(names, began, *terms)) as past:
            async for event in past:
                if self._session.obeys(event):
                    yield event
        wanted = _filter(names, f"job={quote(self._session.identity.job)}", *terms)
        kind = SharedSubscription if shared else Subscription
        async with kind(self._session.connection, wanted, moment(began), None, True) as events:
            while True:
                if obeyed := await self._next_obeyed(events):
                    yield obeyed

    async def _past(
        self, names: Sequence[str], began: float, *terms: str
    ) -> AsyncGenerator[Event, None]:
        """Yield the attempt's events from before this rank began.

        The filter names the attempt, or each rank would read how every earlier one has ended.
        """
        identity = self._session.identity
        if identity.attempt is None or not self._lookback_s:
            return
        attempts = "|".join(map(quote, rules.covering(identity.attempt)))
        wanted = _filter(names, f"job={quote(identity.job)}", f"attempt={attempts}", *terms)
        since = moment(began - self._lookback_s)
        async with SharedSubscription(
            self._session.connection, wanted, since, None, False
        ) as events:
            while True:
                with contextlib.suppress(EventsMissed):
                    event = await anext(events, None)
                    if event is None or event.stored >= moment(began):
                        return
                    yield event

    async def local_events(self, name: str) -> AsyncGenerator[Event, None]:
        """Yield the events of this name that the rank obeys, and that arise on its own node."""
        if not await self._session.wait_connected():
            return
        node = (
            f"node={quote(self._session.node)}"
            if self._session.node
            else f"job={quote(self._session.identity.job)}"
        )
        wanted, since = _filter([name], node), moment(self._session.began_at())
        async with SharedSubscription(
            self._session.connection, wanted, since, None, True
        ) as events:
            while True:
                if (event := await self._next_obeyed(events)) and event.node == self._session.node:
                    yield event

    async def _next_obeyed(self, events: Subscription) -> Event | None:
        with contextlib.suppress(EventsMissed):
            if self._session.obeys(event := await anext(events)):
                return event
        return None

    async def answers(self, cause: Event, names: Sequence[str]) -> AsyncGenerator[Event, None]:
        """Yield the events of these names in which the rank's peers answer a stored event."""
        wanted = f"cause={quote(cause.id)},name={'|'.join(names)}"
        async with Subscription(self._session.connection, wanted, cause.seq, None, True) as events:
            while True:
                if (event := await self._next_obeyed(events)) and self._session.is_from_peer(event):
                    yield event


def _filter(names: Sequence[str], *terms: str) -> str:
    return ",".join([*terms, f"name={'|'.join(names)}"])


def _lookback_s(identity: Identity) -> float:
    """Return how far back the attempt's events may lie. Older ones are another run's."""
    if identity.attempt is None:
        return 0.0
    if identity.inherited and os.environ.get(GENERATION, "0") != "0":
        return _RESTART_S
    if identity.attempt_is_unique:
        return _LATEST_START_S
    launch = processes.look_up(os.getppid() if identity.launcher_sign else os.getpid())
    if identity.launch and identity.launch.started:
        launch = launchers.torchrun_worker()  # an earlier round may have had the same count
    return min(launch.age_s, _LATEST_START_S) if launch else 0.0
