"""Reads from the log for all browsers at once, so that the broker's load does not grow."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import ftbus

T = TypeVar("T")

_READS_AT_ONCE, _MOST_WAITING, _MOST_KEPT = 2, 16, 32
_TIMEOUT_S = 120.0
# After a read, the same is not read again for a multiple of the time that it took.
_PAUSE_PER_READ, _SHORTEST_PAUSE_S = 4, 0.25


@dataclass(frozen=True, slots=True)
class HistoryRead(Generic[T]):
    """The outcome of one read: its result, or the error that it ended with."""

    result: T | ftbus.BusError
    position: int  # how many events the feed had read when it began
    ended: float  # on the monotonic clock
    took_s: float

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.ended

    def unwrap(self) -> T:
        if isinstance(self.result, ftbus.BusError):
            raise self.result.with_traceback(None)
        return self.result


class SharedReads(Generic[T]):
    """Holds the latest outcome for each question, and the reads that are under way.

    All who ask the same question share one read, which goes on even if they leave.
    """

    def __init__(self, position: Callable[[], int]) -> None:
        self._position = position
        self._latest: dict[Hashable, HistoryRead[T]] = {}  # the least recently used first
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)

    async def read(
        self,
        key: Hashable,
        fetch: Callable[[], Awaitable[T]],
        is_stale: Callable[[HistoryRead[T]], bool],
        patience_s: float | None,
    ) -> HistoryRead[T] | None:
        """Return the latest outcome, after waiting up to `patience_s` for a new one if it is stale.

        It is None if the first read is still under way. With no limit on the patience, the caller
        also waits out the pause between two reads, and so never gets a stale outcome.
        """
        if last := self._latest.pop(key, None):
            self._latest[key] = last
        if key not in self._running and (last is None or is_stale(last)):
            if len(self._running) < _MOST_WAITING:
                self._running[key] = asyncio.create_task(self._read(key, fetch, last))
            elif last is None or patience_s is None:
                raise ftbus.BusError("too many reads of the log are waiting; try again soon")
        if task := self._running.get(key):
            await asyncio.wait([task], timeout=patience_s)
            if task.done():
                task.result()  # raises whatever was not a BusError
        return self._latest.get(key)

    async def _read(
        self, key: Hashable, fetch: Callable[[], Awaitable[T]], last: HistoryRead[T] | None
    ) -> None:
        result: T | ftbus.BusError
        try:
            if last:
                pause_s = max(_SHORTEST_PAUSE_S, _PAUSE_PER_READ * last.took_s)
                await asyncio.sleep(pause_s - last.age_s)
            async with self._turns:
                began, position = time.monotonic(), self._position()
                try:
                    result = await asyncio.wait_for(fetch(), _TIMEOUT_S)
                except TimeoutError:
                    result = ftbus.BusError(f"the log could not be read in {_TIMEOUT_S:.0f} s")
                except ftbus.BusError as error:
                    result = error
        finally:
            del self._running[key]
        ended = time.monotonic()
        # Time spent waiting for a bus that was away is no reason to pause.
        was_away = isinstance(result, ftbus.Unreachable | ftbus.OutcomeUnknown)
        self._latest[key] = HistoryRead(result, position, ended, 0 if was_away else ended - began)
        if len(self._latest) > _MOST_KEPT:
            del self._latest[next(iter(self._latest))]
