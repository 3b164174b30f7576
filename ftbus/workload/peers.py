"""What ranks settle among themselves: a common step, when to exit, and who cannot be reached.

All ranks answer, but only one reads the answers, and in a large job each agent merges those of its
node. So the bus carries a few events for each node, and none for each pair.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ftbus import limits
from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.bus import CLIENT_LOST
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.launches import is_of_same_round
from ftbus.workload.rules import concerns, covers
from ftbus.workload.session import RankSession

# A peer's socket breaks at once, but the broker calls its node lost only after a time-out.
_NODE_LOSS_S = 120.0
_ONE_REPORT_S = 5.0  # in a large job, what one rank does about an error is not repeated so soon


class AnswerCollector:
    """Collects the ranks' answers to one event, and knows whose are still missing."""

    def __init__(self, session: RankSession) -> None:
        self.by_rank: dict[int, Event] = {}
        self.count = 0
        self._session = session
        self._left: set[int] = set()

    @property
    def missing(self) -> set[int]:
        return set(range(self._session.identity.size or 0)) - self.by_rank.keys() - self._left

    async def collect(self, cause: str, *kinds: Kind[Any]) -> list[Event]:
        """Return the answers once each rank has answered or left: never, if no size is known."""
        names = [kind.name for kind in (*kinds, ranks.RANK_LEFT)]
        # The bindings are many, and they matter only once some rank has left.
        if not await self._read(cause, names):
            await self._read(cause, [*names, ranks.RANK_BOUND.name])
        return list(self.by_rank.values())

    async def _read(self, cause: str, names: list[str]) -> bool:
        """Read the answers from the start. Return False if that takes the bindings too."""
        size = self._session.identity.size
        bindings: dict[int, object] = {}  # the key of each rank's latest
        async with contextlib.aclosing(self._session.reader.events(names)) as events:
            async for event in events:
                if ranks.RANK_LEFT.matches(event):
                    if ranks.RANK_BOUND.name not in names:
                        return False
                    # A standby may have taken the rank before its last wrapper leaves.
                    gone = (r for r in event.ranks if bindings.get(r, event.key) == event.key)
                    self._left.update(gone)
                elif ranks.RANK_BOUND.matches(event):
                    self._left.difference_update(event.ranks)
                    bindings.update(dict.fromkeys(event.ranks, event.key))
                elif event.cause == cause:
                    self.count += 1
                    self.by_rank.update(dict.fromkeys(event.ranks, event))
                    own = self._session.identity.rank in self.by_rank
                    enough = size and len(self.by_rank) + len(self._left) >= size
                    if own and enough and not self.missing:
                        break
        return True


class PeerProtocol:
    """One rank's part in what the ranks settle together. Rank 0 leads, and publishes each result.

    It keeps those results as they come, since one may arrive before this rank asks for it.
    """

    def __init__(self, session: RankSession) -> None:
        self._alone = (session.identity.size or 1) == 1
        self._session = session
        # What rank 0 has published, by the event's name and cause.
        self._decisions = defaultdict[tuple[str, str | None], asyncio.Future[Event]](asyncio.Future)
        session.listeners.append(self._on_event)

    def _on_event(self, event: Event) -> None:
        if ranks.STEP_AGREED.matches(event) or ranks.EVACUATION_ANSWERED.matches(event):
            decision = self._decisions[event.name.upper(), event.cause]
            identity = self._session.identity
            ours = event.attempt == identity.attempt or is_of_same_round(event, identity.launch)
            if ours and not decision.done():
                decision.set_result(event)

    async def agree_on_step(self, cause: str, earliest: int) -> int:
        """Return the step at which all ranks act on `cause`: the latest that any offers.

        This rank offers `earliest`, and must not pass that step meanwhile.
        """
        if self._alone:
            return earliest
        offer = ranks.Step(step=earliest)
        self._session.publish_with_peers(ranks.STEP_OFFERED, offer, cause=cause)
        if self._session.identity.rank == 0:
            offers = await AnswerCollector(self._session).collect(cause, ranks.STEP_OFFERED)
            steps = filter(None, map(ranks.STEP_OFFERED.read, offers))
            latest = ranks.Step(step=max(each.step for each in steps))
            self._session.publish(ranks.STEP_AGREED, latest, cause=cause, about=())
        agreed = await asyncio.shield(self._decisions[ranks.STEP_AGREED.name, cause])
        return ranks.Step.model_validate(agreed.payload).step

    async def wait_all_answered(self, order: Event) -> None:
        """Return once all ranks have answered an order to evacuate."""
        session, identity = self._session, self._session.identity
        attempt_renamed = identity.size and not covers(order.attempt, identity.attempt)
        if self._alone and not attempt_renamed:
            return
        if identity.rank == 0:
            saved, failed = ranks.FTB_MPI_PROCS_CKPTED, ranks.FTB_MPI_PROCS_CKPT_FAIL
            answers = await AnswerCollector(session).collect(order.id, saved, failed)
            if attempt_renamed:
                # Under Kubernetes the scheduler makes up a name for the attempt that the ranks
                # never learn, so it cannot count their answers. It takes the first answer under
                # its own name as final, so rank 0 sends one for the whole job, after all others.
                kind = failed if any(map(failed.matches, answers)) else saved
                note = Note(reason="all ranks have answered")
                session.publish(kind, note, cause=order.id, about=(), attempt=order.attempt)
            session.publish(ranks.EVACUATION_ANSWERED, Note(), cause=order.id, about=())
        await asyncio.shield(self._decisions[ranks.EVACUATION_ANSWERED.name, order.id])

    async def follow_errors(self) -> None:
        """Look for lost peers whenever a rank of this node reports a communication error."""
        watching: asyncio.Task[None] | None = None
        async for error in self._session.reader.local_events(ranks.FTB_MPI_PROCS_COMM_ERROR.name):
            if watching is None or watching.done():
                watching = self._session.spawn(self._watch_for_lost_peers(error))

    async def _watch_for_lost_peers(self, error: Event) -> None:
        """After a communication error, report the peers whose node turns out to be lost."""
        session = self._session
        # An error that names no peer names the rank that has had it, to which every peer is then
        # suspect. So in a large job one such rank of the node looks, beside one of the others.
        is_own = session.batches and session.identity.rank in error.ranks
        if await session.try_node_lease("own-errors" if is_own else "errors", _ONE_REPORT_S):
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NODE_LOSS_S):
                cut_off = await self._find_cut_off(() if is_own else error.ranks, wait=True)
                # Every node of the job may have found the same, and each would be told by all.
                lost = f"lost/{min(rank for each in cut_off for rank in each.ranks or (0,))}"
                if not (session.batches and await session.try_lease(lost, _ONE_REPORT_S)):
                    await self._report_cut_off(cut_off, "a peer's error", error.id)

    async def report_unreachable(self, symptom: str, cause: str, suspects: Sequence[int]) -> None:
        """Publish which of the suspects, or of all ranks, are on a node whose agent is silent.

        A silent agent alone ends no job, since its ranks may be well. It takes a `symptom` too.
        """
        if cut_off := await self._find_cut_off(suspects, wait=False):
            await self._report_cut_off(cut_off, symptom, cause)

    async def _find_cut_off(self, suspects: Sequence[int], *, wait: bool) -> list[Event]:
        """Return the bindings of the suspects on silent nodes. With `wait`, wait for some."""
        identity = self._session.identity
        suspected = set(suspects) - {identity.rank}
        async with self._session.watch(f"name={CLIENT_LOST.name}") as lost:
            while True:
                silent = {each.node for each in lost.open.values() if each.node}
                cut_off = [
                    each
                    for each in await self._bindings_on(silent)
                    if each.job == identity.job
                    and concerns(each, identity.attempt, identity.launch)
                    and not (suspected and each.ranks and suspected.isdisjoint(each.ranks))
                ]
                if cut_off or not wait:
                    return cut_off
                await lost.changes()

    async def _bindings_on(self, nodes: set[str]) -> list[Event]:
        """Ask for these nodes' bindings, or for the job's if a filter has no room for them."""
        if not nodes:
            return []
        term = f"node={'|'.join(map(quote, nodes))}"
        if len(term) > limits.FILTER_CHARS // 2:
            term = f"job={quote(self._session.identity.job)}"
        async with self._session.watch(f"{term},name={ranks.RANK_BOUND.name}") as bound:
            return [each for each in bound.open.values() if each.node in nodes]

    async def _report_cut_off(self, bindings: list[Event], symptom: str, cause: str) -> None:
        nodes = ", ".join(sorted({str(each.node) for each in bindings}))
        await self._session.publish(
            ranks.FTB_MPI_PROCS_UNREACHABLE,
            Note(reason=f"{symptom}, and the agent of {nodes} is silent"),
            cause=cause,
            about=sorted({rank for each in bindings for rank in each.ranks}),
        )
