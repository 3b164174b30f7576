"""Feeds the detector with samples and the peers' reports, and publishes what it decides."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from ftbus.errors import BusError
from ftbus.events.catalog import Note, ranks
from ftbus.events.catalog.recovery import SWAP_REQUESTED
from ftbus.events.catalog.stragglers import (
    CONDITION_PREFIX,
    RANK_SLOW,
    RANK_SLOW_ENDED,
    RANK_TIMED,
    Slowness,
    Timings,
)
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.workload import rules
from ftbus.workload.session import RankSession
from ftbus.workload.stragglers.detector import CaughtUp, SlowRankDetector, SwapWanted
from ftbus.workload.stragglers.timer import StepTimer

_POLL_S = 0.05
_ASKING_LEASE_S = 1.0
_RESTATE_S = 15.0
_CLOSE_S = 1.0
# A user may hold only so many conditions open, and a recovery needs one. So in a larger job than
# this, a slow rank needs one of a few leases to be named. The prime spreads ranks of any stride.
_ALL_NAMED_UP_TO, _NAMING_LEASES = 1024, 61


class SlowRankReporter:
    """Runs a rank's detector in the guard's thread, and owns the rank's RANK_SLOW.

    The program's thread sets `peers` and `swaps`. Nothing here is ever waited for by a step.
    """

    def __init__(self, session: RankSession, timer: StepTimer) -> None:
        self.peers: Sequence[int] | None = None  # in order; None means the whole job
        self.swaps = False  # a slow rank asks for a standby
        self._session, self._timer = session, timer
        self._began_as_standby = session.identity.is_standby
        self._generation = 0
        self._compared: tuple[int | None, Sequence[int]] = (None, ())  # the rank and its peers
        self._detector: SlowRankDetector | None = None
        self._listening: asyncio.Task[None] | None = None
        self._holding: asyncio.Task[None] | None = None
        self._opened: Event | None = None
        self._is_open = False  # RANK_SLOW has been sent, though maybe not yet stored

    async def run(self) -> None:
        while True:
            self._decide()
            await asyncio.sleep(_POLL_S)

    def _decide(self, report: Timings | None = None) -> None:
        detector, samples, now = self._current_detector(), self._timer.samples, time.monotonic()
        while samples:
            if isinstance(sample := samples.popleft(), int):
                self._generation = sample
                if detector:
                    detector.restart(sample)
            elif detector:
                detector.add(sample)
        # Without an agent, nobody would close the condition of a rank that is killed.
        if not (detector and self._session.connected and self._session.node):
            return
        if report:
            detector.hear(report, now)
        for decision in detector.decide(now):
            match decision:
                case Timings():
                    self._session.spawn(self._publish_timings(decision, detector))
                case Slowness():
                    self._holding = self._session.spawn(self._hold_open(decision, detector.rank))
                case CaughtUp(step):
                    self._close(f"it has caught up by step {step}")
                case SwapWanted() if self.swaps and not self._session.observing:
                    cause = self._opened.id if self._opened else None
                    self._session.publish(SWAP_REQUESTED, Note(reason="it is slow"), cause=cause)

    def _current_detector(self) -> SlowRankDetector | None:
        """Return the detector for this rank and its peers, which may both have changed."""
        rank, peers = self._session.identity.rank, self.peers
        peers = range(self._session.identity.size or 0) if peers is None else peers
        if (rank, peers) != self._compared:
            self._compared, self._detector = (rank, peers), None
            self._close("it is compared with other ranks now")
            if self._listening:
                self._listening.cancel()
            if rank is not None and len(peers) > 1 and rank in peers:
                self._detector = SlowRankDetector(rank, peers, inherited=self._began_as_standby)
                self._detector.restart(self._generation)
                self._listening = self._session.spawn(self._listen(self._detector.references))
        return self._detector

    async def _listen(self, references: tuple[int, ...]) -> None:
        session = self._session
        reports = session.reader.events([RANK_TIMED.name], f"rank={references[0]}", shared=True)
        async with contextlib.aclosing(reports):
            async for event in reports:
                if event.ranks == references and not session.is_past(event):
                    self._decide(RANK_TIMED.read(event))

    async def _publish_timings(self, timings: Timings, detector: SlowRankDetector) -> None:
        # When a whole job slows, every rank asks. One is enough.
        is_reference = detector.rank in detector.references
        if is_reference or await self._takes_lease("ask", _ASKING_LEASE_S):
            self._session.publish(RANK_TIMED, timings, about=detector.references)

    async def _takes_lease(self, purpose: str, ttl_s: float) -> bool:
        return not await self._session.try_lease(f"slow/{purpose}", ttl_s)

    @property
    def _condition(self) -> str:
        return CONDITION_PREFIX + self._session.instance

    async def _hold_open(self, slowness: Slowness, rank: int) -> None:
        """Open RANK_SLOW, and open it again if it is lost, as in a restart of the agent."""
        session, ratio = self._session, slowness.work_s / slowness.peers_work_s
        how = f"{ratio:.1f} times as long as" if ratio >= 2 else f"{ratio - 1:.0%} longer than"
        reason = (
            f"it works {how} its peers, {_in_words(slowness.work_s)} a step"
            f" against {_in_words(slowness.peers_work_s)}"
        )
        needs_lease = (session.identity.size or 0) > _ALL_NAMED_UP_TO
        while True:
            lease = str(rank % _NAMING_LEASES)
            if not needs_lease or await self._takes_lease(lease, 3 * _RESTATE_S):
                await self._open_if_missing(slowness.model_copy(update={"reason": reason}), rank)
            await asyncio.sleep(_RESTATE_S)

    async def _open_if_missing(self, slowness: Slowness, rank: int) -> None:
        session, identity = self._session, self._session.identity
        if not session.connected:
            return
        names = f"name={ranks.RANK_BOUND.name}|{RANK_SLOW.name}"
        wanted = f"job={quote(identity.job)},node={quote(str(session.node))},rank={rank},{names}"
        devices = tuple(identity.devices)
        with contextlib.suppress(BusError):
            async with session.watch(wanted) as conditions:
                held = list(conditions.open.values())
            if any(each.condition == self._condition for each in held):
                return
            for event in held:  # the agent knows which chips the rank has really opened
                binding = ranks.RANK_BOUND.read(event)
                if binding and rules.concerns(event, identity.attempt, identity.launch):
                    devices = binding.devices
            slowness, self._is_open = slowness.model_copy(update={"devices": devices}), True
            stored = session.publish(RANK_SLOW, slowness, condition=self._condition)
            self._opened = await asyncio.shield(stored)

    def _close(self, reason: str) -> asyncio.Task[Event | None] | None:
        if self._holding:
            self._holding.cancel()
        was_open, opened = self._is_open, self._opened
        self._is_open, self._opened = False, None
        if not was_open:
            return None
        note, cause = Note(reason=reason), opened.id if opened else None
        return self._session.publish(
            RANK_SLOW_ENDED, note, cause=cause, condition=self._condition, closes=True
        )

    async def leave(self) -> None:
        """Close the condition, now that the program has left its guard."""
        self._compared, self.peers, self._detector = (self._session.identity.rank, ()), (), None
        if (stored := self._close("it has left its job")) and self._session.connected:
            await asyncio.wait([stored], timeout=_CLOSE_S)


def _in_words(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
