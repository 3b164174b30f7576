"""What ranks settle among themselves: a common step, when to exit, and who cannot be reached.

All ranks answer, but only one reads the answers. So the bus carries a few events for each rank,
and not one for each pair.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.bus import CLIENT_LOST
from ftbus.events.catalog.scheduling import JOB_EVACUATE
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.workload.rules import covers
from ftbus.workload.session import Session

# A peer's socket breaks at once, but the broker calls its node lost only after a time-out.
_WITNESS_S = 120.0


class Answers:
    """The ranks' answers to one event, as far as they have come."""

    def __init__(self, session: Session, kinds: Sequence[Kind[Any]], cause: str) -> None:
        self.by_rank: dict[int, Event] = {}
        self.count = 0
        self._session = session
        self._names = [kind.name for kind in kinds]
        self._cause = cause
        self._left: set[int] = set()

    @property
    def missing(self) -> set[int]:
        return set(range(self._session.identity.size or 0)) - self.by_rank.keys() - self._left

    async def collect(self) -> None:
        """Until every rank has answered or left; for ever, if their number is unknown."""
        size = self._session.identity.size
        names = [*self._names, ranks.RANK_BOUND.name, ranks.RANK_LEFT.name]
        async with contextlib.aclosing(self._session.events(names)) as events:
            async for event in events:
                if ranks.RANK_LEFT.matches(event):
                    self._left.update(event.ranks)
                elif ranks.RANK_BOUND.matches(event):
                    self._left.difference_update(event.ranks)
                elif event.cause == self._cause:
                    self.count += 1
                    self.by_rank.update(dict.fromkeys(event.ranks, event))
                    own = self._session.identity.rank in self.by_rank
                    enough = size and len(self.by_rank) + len(self._left) >= size
                    if own and enough and not self.missing:
                        return


class Peers:
    def __init__(self, session: Session) -> None:
        self.alone = (session.identity.size or 1) == 1
        # A rank often fails because a peer was ended, just ahead of the event that says why.
        self.moment_s = 0.02 if session.identity.size == 1 else 0.25
        self._session = session
        self._leads = session.identity.rank == 0
        self._decisions: defaultdict[tuple[str, str | None], asyncio.Future[Event]]
        self._decisions = defaultdict(asyncio.get_running_loop().create_future)
        self._ordered: dict[str, str | None] = {}  # each evacuation's attempt
        self._witness: asyncio.Task[None] | None = None
        session.listeners.append(self._hear)

    def _hear(self, event: Event) -> None:
        if ranks.STEP_AGREED.matches(event) or ranks.EVACUATION_ANSWERED.matches(event):
            decision = self._decisions[event.name.upper(), event.cause]
            if event.attempt == self._session.identity.attempt and not decision.done():
                decision.set_result(event)
        elif JOB_EVACUATE.matches(event):
            self._ordered[event.id] = event.attempt
        elif event.name.upper() == ranks.FTB_MPI_PROCS_COMM_ERROR.name:
            ours = event.node == self._session.node and not self._session.identity.inherited
            if ours and (self._witness is None or self._witness.done()):
                self._witness = self._session.spawn(self._bear_witness(event))

    async def agree(self, cause: str, earliest: int) -> int:
        """The step at which all ranks act on `cause`. This rank must not pass `earliest` yet."""
        if self.alone:
            return earliest
        self._session.publish(ranks.STEP_OFFERED, ranks.Step(step=earliest), cause=cause)
        if self._leads:
            offers = Answers(self._session, [ranks.STEP_OFFERED], cause)
            await offers.collect()
            steps = filter(None, map(ranks.STEP_OFFERED.read, offers.by_rank.values()))
            latest = ranks.Step(step=max(each.step for each in steps))
            self._session.publish(ranks.STEP_AGREED, latest, cause=cause, about=())
        agreed = await asyncio.shield(self._decisions[ranks.STEP_AGREED.name, cause])
        return ranks.Step.model_validate(agreed.payload).step

    async def wait_all_answered(self, evacuation: str) -> None:
        """Launchers kill the other ranks when one exits, and those may still be saving."""
        identity, ordered = self._session.identity, self._ordered.get(evacuation)
        unheard = identity.size and not covers(ordered, identity.attempt)
        if self.alone and not unheard:
            return
        if self._leads:
            kinds = [ranks.FTB_MPI_PROCS_CKPTED, ranks.FTB_MPI_PROCS_CKPT_FAIL]
            answers = Answers(self._session, kinds, evacuation)
            await answers.collect()
            if unheard:
                self._answer_for_all(answers, evacuation, ordered)
            self._session.publish(ranks.EVACUATION_ANSWERED, Note(), cause=evacuation, about=())
        await asyncio.shield(self._decisions[ranks.EVACUATION_ANSWERED.name, evacuation])

    def _answer_for_all(self, answers: Answers, evacuation: str, attempt: str | None) -> None:
        """Under the scheduler's name for the attempt, which the ranks were not told.

        It does not know their bindings either, so it takes the first answer for the last.
        """
        failed = any(map(ranks.FTB_MPI_PROCS_CKPT_FAIL.matches, answers.by_rank.values()))
        kind = ranks.FTB_MPI_PROCS_CKPT_FAIL if failed else ranks.FTB_MPI_PROCS_CKPTED
        note = Note(reason="all ranks have answered")
        self._session.publish(kind, note, cause=evacuation, about=(), attempt=attempt)

    async def _bear_witness(self, error: Event) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WITNESS_S):
                await self.report_unreachable("a peer's error", error.id, error.ranks, wait=True)

    async def report_unreachable(
        self, witness: str, cause: str, suspects: Sequence[int], *, wait: bool = False
    ) -> None:
        """Say which of the suspects, or of all ranks, are on a node whose agent is silent."""
        identity = self._session.identity
        suspected = set(suspects) - {identity.rank}
        async with (
            self._session.watch(f"job={quote(identity.job)},name={ranks.RANK_BOUND.name}") as bound,
            self._session.watch(f"name={CLIENT_LOST.name}") as lost,
        ):
            while True:
                silent = {each.node for each in lost.open.values()}
                cut_off = [
                    each
                    for each in bound.open.values()
                    if each.node in silent
                    and each.job == identity.job
                    and covers(each.attempt, identity.attempt)
                    and not (suspected and each.ranks and suspected.isdisjoint(each.ranks))
                ]
                if cut_off or not wait:
                    break
                await lost.changes()
        if cut_off:
            nodes = ", ".join(sorted({str(each.node) for each in cut_off}))
            await self._session.publish(
                ranks.FTB_MPI_PROCS_UNREACHABLE,
                Note(reason=f"{witness}, and the agent of {nodes} is silent"),
                cause=cause,
                about=sorted({rank for each in cut_off for rank in each.ranks}),
            )
