"""Keeps a back end's view fresh, and carries out the planner's actions through it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Collection
from dataclasses import replace

import ftbus
from ftbus import catalog
from ftbus.backoff import Backoff
from ftbus.health import PROBLEM_KINDS
from ftbus_agents.control.loop import ControlLoop
from ftbus_agents.control.reconcile import Decision
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.backend import (
    Backend,
    BackendError,
    EvictingBackend,
    FleetReadingBackend,
)
from ftbus_agents.scheduler.core.cluster import (
    Action,
    Cluster,
    EvictLeftovers,
    HoldNode,
    MoveJob,
    ReleaseNode,
)
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerDecision, SchedulerSettings

log = logging.getLogger(__name__)

_CALL_S = 60.0
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
_LOOK_PAUSE_S = 0.05
_CALLS_AT_ONCE = 16
_URGENT = (
    *PROBLEM_KINDS, catalog.resets.RESET_REQUESTED, catalog.scheduling.NODE_HELD,
    catalog.bus.CLIENT_LOST, catalog.repairs.REPAIR_REQUESTED,
)  # fmt: skip


class BackendRunner:
    """The `Controller` for an external cluster manager: the planner, and its back end's calls.

    It owns the latest view of the cluster manager, and the actions that are under way. Calls run
    in tasks of their own, so a slow cluster manager never delays a decision.
    """

    def __init__(
        self,
        backend: Backend,
        settings: SchedulerSettings,
        tasks: asyncio.TaskGroup,
        loop: ControlLoop,
    ) -> None:
        self._backend = backend
        self._planner = SchedulerPlanner(settings)
        self._tasks = tasks
        self._wake, self._deciding = loop.wake, loop.deciding
        self._view: Cluster | None = None
        self._view_error = ""  # why the last reading failed
        self._outdated = asyncio.Event()
        self._due: deque[Action] = deque()  # wanted by the last pass, and not begun
        self._callers = 0  # the tasks that take from `_due`
        self._busy: set[object] = set()  # the nodes and attempts with a call under way
        # A hold that we are undoing must not vouch for a drain, so the view leaves it out.
        self._releasing: set[object] = set()
        self._tries: dict[Action, Backoff] = {}
        self._kinds_read: Collection[str] = ()  # by the back end
        self._have_changed = False  # any conditions of those kinds, as the last pass found
        if isinstance(backend, FleetReadingBackend):
            backend.read_fleet, self._kinds_read = loop.read_fleet, backend.kinds_read

    async def run(self, bus: ftbus.Bus) -> None:
        """Read the cluster manager again whenever the view may be out of date."""
        self._tasks.create_task(self._backend.follow(bus, self._outdated.set))
        while True:
            self._outdated.clear()
            self._releasing &= self._busy
            try:
                async with asyncio.timeout(_CALL_S):
                    self._view = _without_holds(await self._backend.look(), self._releasing)
            except (BackendError, TimeoutError) as error:
                log.warning("cannot read the cluster manager: %s", _text(error))
                self._view, self._view_error = None, _text(error)
                self._wake()
                await asyncio.sleep(2 * _FIRST_PAUSE_S)
                continue
            self._wake()
            await asyncio.sleep(_LOOK_PAUSE_S)
            await self._outdated.wait()

    def hear(self, event: ftbus.Event) -> None:
        self._planner.hear(event)
        if any(kind.matches(event) for kind in _URGENT):
            self._outdated.set()

    def decide(self, fleet: Fleet, now: float) -> SchedulerDecision:
        self._have_changed = bool(self._kinds_read and fleet.changes(self, self._kinds_read))
        view, error = self._view, self._view_error
        if view is not None:
            return self._planner.decide(fleet, view, now)
        return (
            self._planner.decide_without_view(fleet, error, now) if error else SchedulerDecision()
        )

    def carry_out(self, decision: Decision, now: float) -> None:
        """Queue the actions of a pass, in place of those of the last that have not begun."""
        assert isinstance(decision, SchedulerDecision)
        if self._have_changed:
            self._outdated.set()
        if self._view is None:
            self._due.clear()
            return
        wanted = set(decision.actions) if self._tries else set()
        self._tries = {
            each: tries
            for each, tries in self._tries.items()
            if each in wanted or _subject(each) in self._releasing
        }
        self._due = deque()
        for action in decision.actions:
            if _subject(action) in self._busy:
                continue
            tries = self._tries.get(action)
            if tries and (wait_s := tries.due - time.monotonic()) > 0:
                decision.wake_at = min(now + wait_s, decision.wake_at or now + wait_s)
            else:
                self._due.append(action)
        for _ in range(min(len(self._due), _CALLS_AT_ONCE - self._callers)):
            self._callers += 1
            self._tasks.create_task(self._make_calls())

    async def _make_calls(self) -> None:
        while True:
            async with self._deciding:  # a pass may be relying on the hold that this would undo
                if not self._due:
                    self._callers -= 1
                    return
                action = self._due.popleft()
                self._busy.add(_subject(action))
                if isinstance(action, ReleaseNode) and self._view:
                    self._releasing.add(action.node)
                    self._view = _without_holds(self._view, {action.node})
            await self._perform(action)

    async def _perform(self, action: Action) -> None:
        """Make one call. Only the next view shows whether it worked, so every call backs off."""
        began = time.monotonic()
        backoff = self._tries.get(action) or Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        error = await self._call(action)
        async with self._deciding:
            if isinstance(action, MoveJob):
                # A job that was ended for good must never be announced as rescheduled.
                ended = "it is being cancelled" if action.job.immovable else None
                self._planner.moved(action.attempt, error or ended)
            backoff.failed(time.monotonic(), began)
            self._tries[action] = backoff
            self._busy.discard(_subject(action))
        self._outdated.set()

    async def _call(self, action: Action) -> str | None:
        try:
            async with asyncio.timeout(_CALL_S):
                match action:
                    case HoldNode():
                        await self._backend.hold(action)
                    case ReleaseNode():
                        await self._backend.release(action)
                    case MoveJob():
                        await self._backend.move(action)
                    case EvictLeftovers() if isinstance(self._backend, EvictingBackend):
                        await self._backend.evict_leftovers(action)
        except (BackendError, TimeoutError) as error:
            log.warning("%s %s: %s", type(action).__name__, _subject(action), _text(error))
            return _text(error)
        return None


def _without_holds(view: Cluster, nodes: set[object]) -> Cluster:
    if not nodes:
        return view
    hosts = dict(view.hosts)
    for node in nodes:
        if isinstance(node, str) and node in hosts:
            hosts[node] = replace(hosts[node], held=None, held_devices=None)
    return replace(view, hosts=hosts)


def _subject(action: Action) -> object:
    return action.attempt if isinstance(action, MoveJob | EvictLeftovers) else action.node


def _text(error: Exception) -> str:
    return str(error)[:1000] or "the cluster manager did not answer in time"
