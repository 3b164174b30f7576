"""The command `ftbus node drain`."""

import asyncio
import contextlib
import math
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

import typer

from ftbus import BusError, PackedWatch, quote
from ftbus.cli.options import AsJson, CredentialsFile, Url, time_option
from ftbus.cli.output import print_json, say
from ftbus.events.catalog import scheduling
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.operator import actions
from ftbus_agents.console.operator.drains import (
    DrainProgress,
    SchedulerMode,
    drain_progress,
    scheduler_mode,
)
from ftbus_agents.console.operator.session import (
    NO_REASON,
    Nodes,
    OperatorSession,
    Reason,
    about,
    hint,
    open_session,
)
from ftbus_agents.fleet.holds import id_for_hold
from ftbus_agents.fleet.reading import snapshot
from ftbus_agents.fleet.selector import first_few

_ELSEWHERE = "name=JOB_MOVING|JOB_EVACUATE|OPERATOR_NEEDED|AUTOMATION_PAUSED|SCHEDULER_WARNING"
_LOOK_S = 0.25  # between two looks at the nodes, so that a busy bus costs little
_FIRST_ANSWERS_S = 1.0  # without --wait: for the scheduler and the agents to answer
_FAILOVER_S = 30.0  # for a standby to take over from a scheduler that dies meanwhile


def drain(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    wait: Annotated[bool, typer.Option("--wait", help="Return once every node is empty.")] = False,
    timeout: Annotated[float, time_option("How long --wait waits. The drain goes on.")] = 1800.0,
    no_scheduler: Annotated[
        bool,
        typer.Option(
            "--no-scheduler",
            help="No scheduler runs, so ask only the agents whether nodes are empty.",
        ),
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Hold nodes, and have their jobs checkpoint and run again elsewhere.

    The nodes stay held until `ftbus node release --drain`.

    Example: ftbus node drain rack=r2 --wait --reason 'PDU swap'
    """
    wanted = scheduling.Hold(reason=reason, drain=True)
    shown: dict[str, list[str]] = {}

    def show(progress: DrainProgress) -> None:
        lines = _lines(progress)
        for line in () if as_json else lines:
            if line not in shown.get(progress.node, ()):
                say(f"{progress.node}: {line}")
        shown[progress.node] = lines

    async def main() -> list[DrainProgress]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            names, user = [each.name for each in session.select(hosts)], session.user
            if len(names) > 1:
                await session.send_for(
                    names, lambda e: actions.holding_before_drain(e, wanted, user)
                )
            await session.send_for(names, lambda each: actions.adding_hold(each, wanted, user))
            follower = _DrainFollower(session, names, id_for_hold(user, wanted), no_scheduler)
            if wait:
                return await follower.follow(timeout, show)
            return await follower.follow(_FIRST_ANSWERS_S, lambda _: None)

    results = asyncio.run(main())
    if as_json:
        print_json(list(map(asdict, results)))
    else:
        for each in results:
            show(each)
        release = f"ftbus node release {shlex.join(hosts)} --hold {results[0].hold}"
        hint(f"To end only this drain: {release}")
    if wait and (left := [each for each in results if not each.empty]):
        if "no scheduler is running" in (left[0].stuck or ""):
            hint("If ftbus runs no scheduler here, give --no-scheduler.")
        why = left[0].stuck or f"the time is up, and it still waits for {left[0].waits_for[0]}"
        raise BusError(
            f"not known to be empty: {first_few([e.node for e in left])}; {left[0].node}: {why}"
        )


def _lines(progress: DrainProgress) -> list[str]:
    if progress.empty:
        return ["drained", *progress.notes]
    stuck = [f"held, but {progress.stuck}"] if progress.stuck else []
    return [*stuck, *(f"waiting for {each}" for each in progress.waits_for), *progress.notes]


class _DrainFollower:
    """Follows one drain. It remembers which jobs are the scheduler's, and when one last acted."""

    def __init__(
        self, session: OperatorSession, names: list[str], id: str, no_scheduler: bool
    ) -> None:
        self._session, self._names, self._id, self._no_scheduler = session, names, id, no_scheduler
        self._managed: set[str] = set()
        self._acted_at = -math.inf

    async def follow(
        self, timeout_s: float, show: Callable[[DrainProgress], None]
    ) -> list[DrainProgress]:
        """Return once each node is empty or stuck, or when the time is up."""
        async with self._session.bus.watch_packed(_ELSEWHERE) as elsewhere:
            return await self._follow(elsewhere, timeout_s, show)

    async def _read(self, elsewhere: PackedWatch) -> None:
        """Add to the session's fleet, which has only these nodes, what else bears on their jobs."""
        session, ours = self._session, set(self._names)
        while elsewhere.unread or (session.bus.connected and not elsewhere.current):
            with contextlib.suppress(TimeoutError):
                changes = await asyncio.wait_for(elsewhere.changes(), _LOOK_S)
                session.fleet.apply_all({k: e for k, e in changes.items() if k.node not in ours})
        # A job's ranks can outlast its allocation for a moment, or use no chip of these nodes.
        here = [each for name in ours for each in session.fleet.node(name).conditions.values()]
        allocated = scheduling.CHIPS_ALLOCATED.name
        self._managed |= {each.header.job or "" for each in here if each.kind == allocated}
        jobs = {each.header.job for each in here if each.header.job}
        for job in jobs - self._managed if session.bus.connected else ():
            if (await snapshot(session.bus, f"job={quote(job)},name={allocated}")).conditions:
                self._managed.add(job)

    async def _follow(
        self, elsewhere: PackedWatch, timeout_s: float, show: Callable[[DrainProgress], None]
    ) -> list[DrainProgress]:
        deadline, fleet = time.monotonic() + timeout_s, self._session.fleet
        while True:
            scheduler = None if self._no_scheduler else await self._scheduler_mode()
            await self._read(elsewhere)
            found = [
                drain_progress(fleet, name, self._id, scheduler, self._managed)
                for name in self._names
            ]
            for each in found:
                show(each)
            now = time.monotonic()
            may_return = scheduler and not scheduler.acts and now < self._acted_at + _FAILOVER_S
            if now >= deadline or all(e.empty or (e.stuck and not may_return) for e in found):
                return found
            await self._session.until(lambda: False, min(_LOOK_S, deadline - now))

    async def _scheduler_mode(self) -> SchedulerMode:
        mode = scheduler_mode(await ask_broker(self._session.bus))
        if mode.acts:
            self._acted_at = time.monotonic()
        return mode
