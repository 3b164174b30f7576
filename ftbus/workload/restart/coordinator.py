"""The coordinator's work on the bus: it claims a generation, gathers the reports, and closes it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from ftbus.events.catalog import Kind, Note, Payload, ranks, recovery
from ftbus.events.catalog.bus import CLIENT_LOST
from ftbus.events.catalog.recovery import RecoveryEnd, RecoveryPlan, Resumption
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.workload import rules
from ftbus.workload.restart.effects import Claim
from ftbus.workload.restart.planner import BoundWrapper, RecoveryPlanner
from ftbus.workload.session import RankSession

_LEASE_S = 1.0
_LEASES = 8  # names for one launch, used in turn: a user may have only so many
_PROMPT_S = 0.25  # if all ranks report within this, their bindings need not be read
_PROMPT_IN_LARGE_JOB_S = 5.0  # there they are many, and the last rank is never as prompt
_RECHECK_S = 0.25  # how often the planner is asked while nothing happens, for its time limits
_CLOSE_S = 1.0


def condition_of(instance: str, generation: int) -> str:
    """Name a wrapper's JOB_RECOVERING. Its agent closes it by that name if the wrapper dies."""
    return f"{recovery.CONDITION_PREFIX}{instance}/{generation}"


class RecoveryCoordinator:
    """One wrapper as coordinator. It keeps the conditions that it has opened and not yet closed.

    It opens one for each claim that it publishes. All but the first in the log for a generation are
    closed again at once.
    """

    def __init__(self, session: RankSession, size: int, newest: Callable[[], int]) -> None:
        self._session, self._size = session, size
        self._newest = newest  # the latest generation that has been opened
        self._open: dict[str, int] = {}  # with their generations
        self._leading: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[Any]] = set()
        self._plan: RecoveryPlan | None = None

    async def claim(self, claim: Claim) -> None:
        """Publish JOB_RECOVERING, unless another wrapper does.

        The log's order alone decides between claims. The lease only keeps them few: when all ranks
        fail together, each would else be sent the claim of every other.
        """
        session, generation = self._session, claim.recovery.generation
        lease = f"recovery/{generation % _LEASES}"
        while self._newest() < generation and (wait_s := await session.try_lease(lease, _LEASE_S)):
            await asyncio.sleep(wait_s)
        condition = condition_of(session.instance, generation)
        if self._newest() < generation and condition not in self._open:
            self._open[condition] = generation
            session.publish(
                recovery.JOB_RECOVERING,
                claim.recovery,
                cause=claim.cause,
                about=claim.ranks[: rules.RANKS_NAMED],
                condition=condition,
            )

    def has_opened(self, event: Event) -> bool:
        return event.condition in self._open

    def on_opened(self, event: Event, generation: int) -> None:
        """Close what a new generation has outdated, or what lost the race for it."""
        for condition, own in list(self._open.items()):
            if own <= generation and condition != event.condition:
                end = RecoveryEnd(reason=f"recovery {generation} has begun", generation=own)
                self._close(condition, recovery.RECOVERY_SUPERSEDED, end, event.id)
        if self._leading:
            self._leading.cancel()
        self._plan = None

    def lead(self, opened: Event, planner: RecoveryPlanner, dead: set[int]) -> None:
        self._leading = self._session.spawn(self._lead(opened, planner, dead))

    async def _lead(self, opened: Event, planner: RecoveryPlanner, dead: set[int]) -> None:
        session, changed, began = self._session, asyncio.Event(), time.monotonic()
        stated = recovery.JOB_RECOVERING.read(opened)
        assert stated is not None and opened.condition is not None
        resumed: dict[int, Resumption] = {}
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(self._read_reports(opened, planner, resumed, changed))
            delay_s = _PROMPT_IN_LARGE_JOB_S if session.batches and not dead else _PROMPT_S
            delay_s = 0 if stated.why == "unreachable" else delay_s
            watching = tasks.create_task(self._watch_bindings(planner, changed, delay_s))
            while (decided := planner.decide(time.monotonic() - began, dead)) is None:
                await _wait(changed)
            if isinstance(decided, RecoveryPlan):
                self._plan = decided
                session.publish(recovery.RECOVERY_PLANNED, decided, cause=opened.id, about=())
                awaited, told = self._size if decided.saver is None else 1, False
                # A rank that misses the deadline ends the job itself.
                while len(resumed) < awaited and session.now() < stated.deadline + _CLOSE_S:
                    if await _wait(changed) or told or decided.saver is not None:
                        continue
                    if lost := planner.lost_since(decided, resumed, time.monotonic() - began):
                        told, note = True, Note(reason="lost during a recovery")
                        loss = ranks.FTB_MPI_PROCS_UNREACHABLE
                        session.publish(
                            loss, note, cause=opened.id, about=lost[: rules.RANKS_NAMED]
                        )
            reading.cancel()
            watching.cancel()
        kind, outcome = _outcome(decided, resumed)
        if kind is recovery.JOB_RECOVERED:
            how = "in place" if self._plan and self._plan.mode == "in-place" else "by a restart"
            session.say(f"recovered {how} in {time.monotonic() - began:.2f} s")
        self._close(opened.condition, kind, outcome, opened.id)

    async def _read_reports(
        self,
        opened: Event,
        planner: RecoveryPlanner,
        resumed: dict[int, Resumption],
        changed: asyncio.Event,
    ) -> None:
        names = recovery.RANK_PARKED.name, recovery.RANK_RESUMED.name
        async with contextlib.aclosing(self._session.reader.answers(opened, names)) as events:
            async for event in events:
                about = event.ranks or (0,)  # a program with no launcher has no rank
                if report := recovery.RANK_PARKED.read(event):
                    for rank in about:
                        planner.hear(rank, event.node, report)
                elif resumption := recovery.RANK_RESUMED.read(event):
                    resumed.update((rank, resumption) for rank in about if rank < self._size)
                changed.set()

    async def _watch_bindings(
        self, planner: RecoveryPlanner, changed: asyncio.Event, delay_s: float
    ) -> None:
        """Tell the planner which ranks exist and can be reached, so that it waits for no others."""
        await asyncio.sleep(delay_s)
        session, identity = self._session, self._session.identity
        async with (
            session.watch(f"job={quote(identity.job)},name={ranks.RANK_BOUND.name}") as bound,
            session.watch(f"name={CLIENT_LOST.name}") as lost,
        ):
            while True:
                silent = {each.node for each in lost.open.values()}
                retired = self._plan and identity.rank in self._plan.standbys
                planner.see_bindings(
                    BoundWrapper(rank, "recovers" in each.payload, each.node not in silent)
                    for each in bound.open.values()
                    if rules.concerns(each, identity.attempt, identity.launch)
                    if not (retired and str(each.condition).endswith(session.instance))
                    for rank in each.ranks or (() if identity.rank is not None else (0,))
                )
                if self._plan is None:
                    changed.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RECHECK_S):
                        await bound.changes()

    def _close(self, condition: str, kind: Kind[Any], payload: Payload, cause: str | None) -> None:
        if self._open.pop(condition, None) is not None:
            stored = self._session.publish(
                kind, payload, cause=cause, about=(), condition=condition, closes=True
            )
            self._closing.add(stored)
            stored.add_done_callback(self._closing.discard)

    async def leave(self, ending: rules.Ending, opened: str | None) -> None:
        """Close whatever is still open, now that the wrapper exits."""
        if self._leading:
            self._leading.cancel()
        for condition, generation in list(self._open.items()):
            if ending.status == 0 and self._plan and self._plan.saver is None:
                done = Resumption(reason="its coordinator has finished", generation=generation)
                self._close(condition, recovery.JOB_RECOVERED, done, opened)
            else:
                # Another wrapper can take over from a standby, or from one whose rank has moved.
                kind = (
                    recovery.RECOVERY_ABANDONED if ending.status else recovery.RECOVERY_SUPERSEDED
                )
                self._close(
                    condition,
                    kind,
                    RecoveryEnd(reason=ending.reason, generation=generation),
                    opened,
                )
        if self._closing and self._session.connected:
            await asyncio.wait(self._closing, timeout=_CLOSE_S)


async def _wait(changed: asyncio.Event) -> bool:
    """Wait for a report, but not for long, and return whether one came."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_RECHECK_S):
            await changed.wait()
    came = changed.is_set()
    changed.clear()
    return came


def _outcome(
    decided: RecoveryPlan | RecoveryEnd, resumed: dict[int, Resumption]
) -> tuple[Kind[Any], Payload]:
    """Return the event that closes a recovery, once the ranks have done as was decided."""
    if isinstance(decided, RecoveryEnd):
        return recovery.RECOVERY_ABANDONED, decided
    if decided.saver is not None:
        saved = resumed.get(decided.saver)
        result = f"could not save: {saved.reason if saved else 'the deadline has passed'}"
        result = f"has saved step {saved.step}" if saved and saved.step is not None else result
        reason = f"{decided.reason}; rank {decided.saver} {result}"
        return recovery.RECOVERY_ABANDONED, RecoveryEnd(
            reason=reason, generation=decided.generation
        )
    step = min((each.step for each in resumed.values() if each.step is not None), default=None)
    return recovery.JOB_RECOVERED, Resumption(generation=decided.generation, step=step)
