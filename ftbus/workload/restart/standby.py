"""What a standby must know of its job: whether to run the program's set-up, and when to leave."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from ftbus.events.catalog import ranks
from ftbus.events.catalog.bus import CLIENT_LOST
from ftbus.events.filters import quote
from ftbus.workload import rules
from ftbus.workload.session import RankSession

_RECHECK_S = 0.2
_HANDOVER_S = 1.0  # for rank 0's next wrapper to be bound, or for the news of its death to come
_BUS_AWAY_S = 60.0


async def wait_until_needless(
    session: RankSession,
    patience_s: float,
    is_idle: Callable[[], bool],
    on_in_place: Callable[[], None],
) -> str:
    """Return why the standby is of no more use, while it `is_idle`. Its launcher waits for it.

    It follows rank 0 alone. Once any rank has finished, the job can no longer recover. Rank 0
    has `patience_s` to appear.
    """
    identity = session.identity
    wanted = f"job={quote(identity.job)},name={ranks.RANK_BOUND.name},rank=0"
    needed_at = heard_at = time.monotonic()
    begun = session.spawn(_wait_for_first_rank(session, patience_s))
    while not session.connected:
        if time.monotonic() > heard_at + _BUS_AWAY_S:
            return "the bus is away"
        await asyncio.sleep(_RECHECK_S)
    holders: set[str | None] = set()  # all that have been seen bound as rank 0
    async with session.watch(wanted) as bound, session.watch(f"name={CLIENT_LOST.name}") as lost:
        while True:
            now, open_ = time.monotonic(), bound.open.values()
            first = [e for e in open_ if rules.concerns(e, identity.attempt, identity.launch)]
            holders.update(each.condition for each in first)
            if len(holders) > 1:  # a binding on a dead node stays open after its rank has moved
                silent = {each.node for each in lost.open.values()}
                first = [each for each in first if each.node not in silent]
            if any(each.payload.get("recovers") == "in-place" for each in first):
                on_in_place()
            if first:
                begun.cancel()
            if bound.current or not is_idle():
                heard_at = now
            if first or not (begun.done() and bound.current and is_idle()):
                needed_at = now
            if now > heard_at + _BUS_AWAY_S:
                return "the bus is away"
            if now > needed_at + _HANDOVER_S:
                return "the job has ended"
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_S):
                    await bound.changes()


async def _wait_for_first_rank(session: RankSession, patience_s: float) -> None:
    """Return once rank 0 has been bound. A short job may be over before its standby has begun."""
    bindings = session.reader.events([ranks.RANK_BOUND.name], "rank=0")
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience_s), contextlib.aclosing(bindings):
            await anext(bindings, None)
