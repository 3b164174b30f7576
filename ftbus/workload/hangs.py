"""Hang detection. Each rank times its own steps, so a healthy job puts nothing on the bus.

A rank that times out calls the roll, and every rank answers once. The caller that is first in the
log reads the answers, and publishes RANKS_HUNG. If a rank has suspended its timer, as for a long
checkpoint, the others may only be waiting for it, so the caller publishes ROLL_DISMISSED instead.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Protocol

from ftbus.events.catalog import Note, ranks
from ftbus.events.event import Event
from ftbus.workload.peers import AnswerCollector, PeerProtocol
from ftbus.workload.rules import PEER_FAILED, RANKS_NAMED, Ending, first_to_stop, group_stacks
from ftbus.workload.session import RankSession

_POLL_S = 0.02
# All ranks of a hung job time out together. Higher ranks wait a little, so that few call.
_STAGGER_S = 0.05
_QUIET_S = 1.0  # the roll is closed once no answer has come for this long
_VERDICT_S = 10.0
_SUSPENDED_S = 1.0


class StepSource(Protocol):
    """How a driver shows the program's progress."""

    def step_mark(self) -> object:
        """Return a value that changes with each step, or None while no step is being timed."""

    def suspended_at(self) -> float:
        """Return the last moment at which the hang timer was suspended, by `time.monotonic`."""

    def pulse(self, idle_s: float | None) -> ranks.Pulse | None:
        """Return this rank's answer to a roll call, or None if another process gives it."""


class HangDetector:
    """Times one rank's steps, and calls, answers and judges roll calls.

    It keeps the time of the last step, and the roll call in progress. A verdict ends the ranks as
    any other failure does, through the bus. A rank with no time-out of its own still answers.
    """

    def __init__(self, session: RankSession, peers: PeerProtocol, progress: StepSource) -> None:
        self._session = session
        self._peers = peers
        self._progress = progress
        self._mark: object = None
        self._marked_at = time.monotonic()
        self._roll: Event | None = None  # the first call since the last step
        self._rolled_at = -math.inf
        self._last_call_seq = 0
        self._hung = False  # that call has ended in RANKS_HUNG
        self._verdict_heard = asyncio.Event()
        session.listeners.append(self._on_event)

    def _idle_s(self) -> float | None:
        if (mark := self._progress.step_mark()) != self._mark:
            self._mark, self._marked_at = mark, time.monotonic()
            if mark is not None and self._hung:  # the job has recovered, and may hang again
                self._hung, self._rolled_at = False, -math.inf
        return None if mark is None else time.monotonic() - self._marked_at

    def _roll_is_open(self) -> bool:
        return time.monotonic() < self._rolled_at + _VERDICT_S

    async def run(self, timeout_s: float, end: Callable[[Ending], None]) -> None:
        """Time the steps for ever, and call `end` for a hang on which no verdict comes."""
        limit_s = timeout_s + _STAGGER_S * math.log2(1 + (self._session.identity.rank or 0))
        stalled = None  # when the step that last timed out began, so that each hang counts once
        poll_s = min(max(timeout_s / 100, _POLL_S), 1.0)
        while True:
            polled = time.monotonic()
            await asyncio.sleep(poll_s)
            if (late_s := time.monotonic() - polled - poll_s) > min(timeout_s, _SUSPENDED_S):
                # The whole job was suspended, this too, and that time is no part of the step.
                self._marked_at = min(self._marked_at + late_s, time.monotonic())
            if (idle_s := self._idle_s() or 0) > limit_s and stalled != self._marked_at:
                stalled = self._marked_at
                # With no word from the bus, this rank's own clock is evidence enough.
                if not await self._get_verdict(idle_s) and (self._idle_s() or 0) >= idle_s:
                    end(Ending(PEER_FAILED, f"no progress for {idle_s:.1f} s"))

    async def _get_verdict(self, idle_s: float) -> bool:
        """Call the roll, unless a peer just has, and return whether a verdict came in time."""
        if self._session.connected:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_VERDICT_S):
                    if not self._roll_is_open():
                        self._verdict_heard.clear()
                        await self._call_roll(idle_s)
                    return await self._verdict_heard.wait()
        return False

    async def _call_roll(self, idle_s: float) -> None:
        """Publish ROLL_CALLED, and judge the answers if this call is the first in the log."""
        # Each call goes to every node, so the many callers of a large job take turns.
        while self._session.batches and (wait_s := await self._session.try_lease("roll", _QUIET_S)):
            await asyncio.sleep(wait_s)
            if self._roll_is_open() or self._verdict_heard.is_set():
                return
        call = await self._session.publish(ranks.ROLL_CALLED, ranks.Pulse(idle_s=round(idle_s, 3)))
        while call and self._last_call_seq < call.seq:
            await asyncio.sleep(_POLL_S)
        if call and self._roll and self._roll.id == call.id:
            await self._publish_verdict(call, idle_s)

    def _on_event(self, event: Event) -> None:
        if ranks.RANKS_HUNG.matches(event):
            self._hung = True
            self._verdict_heard.set()
        elif ranks.ROLL_DISMISSED.matches(event):
            self._marked_at, self._rolled_at = time.monotonic(), -math.inf
            self._verdict_heard.set()
        elif ranks.ROLL_CALLED.matches(event):
            self._last_call_seq = event.seq
            self._idle_s()  # which closes the last roll, if steps have been made since
            recent = self._session.now() - event.stored.timestamp() < _VERDICT_S
            if recent and not self._roll_is_open():
                self._roll, self._rolled_at = event, time.monotonic()
                self._answer(event)

    def _answer(self, call: Event) -> None:
        if not self._session.identity.is_standby and (
            pulse := self._progress.pulse(self._idle_s())
        ):
            # A suspension that has just ended has still used up some of the caller's time.
            waited_s = (ranks.ROLL_CALLED.read(call) or pulse).idle_s or 0
            if self._progress.suspended_at() >= self._rolled_at - waited_s:
                pulse = pulse.model_copy(update={"suspended": True})
            if self._session.batches and pulse.idle_s:  # so that a node's answers are alike
                pulse = pulse.model_copy(update={"idle_s": float(round(pulse.idle_s))})
            self._session.publish_with_peers(ranks.ROLL_ANSWERED, pulse, cause=call.id)

    async def _publish_verdict(self, call: Event, idle_s: float) -> None:
        answers = AnswerCollector(self._session)
        collecting = self._session.spawn(answers.collect(call.id, ranks.ROLL_ANSWERED))
        heard = -1
        # Silence means nothing until the bus has shown that it carries answers.
        while not collecting.done() and (answers.count > heard or not heard):
            heard = answers.count
            await asyncio.wait([collecting], timeout=_QUIET_S)
        collecting.cancel()
        read = {rank: ranks.ROLL_ANSWERED.read(event) for rank, event in answers.by_rank.items()}
        pulses = {rank: pulse for rank, pulse in read.items() if pulse}
        if suspended := sorted(rank for rank, pulse in pulses.items() if pulse.suspended):
            about = suspended[:RANKS_NAMED]
            self._session.publish(ranks.ROLL_DISMISSED, Note(), cause=call.id, about=about)
            return
        culprits, evidence = first_to_stop(pulses, answers.missing)
        if answers.missing:
            await self._peers.report_unreachable("a hang", call.id, sorted(answers.missing))
        reason = f"no progress for {idle_s:.1f} s; {evidence}"
        hang = ranks.Hang(reason=reason, stacks=tuple(group_stacks(pulses, culprits)) or None)
        self._session.publish(ranks.RANKS_HUNG, hang, cause=call.id, about=culprits[:RANKS_NAMED])
