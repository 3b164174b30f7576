"""Times how long a rank works and how long it waits in each step, in the program's own thread."""

import sys
from collections import deque
from time import perf_counter
from typing import Any

from ftbus.workload.steps import StepCounter
from ftbus.workload.stragglers.detector import Sample

SAMPLE_S = 0.025  # shorter steps are taken together, so the work that follows is bounded by time
_MOST_UNREAD = 4096


class StepTimer:
    """Is entered around each collective, and leaves its `samples` for the guard's thread.

    A step ends with each `job.progress()`. In a program that never calls that, it ends with each
    collective. Nothing here takes a lock, does I/O, waits for a chip or raises.
    """

    def __init__(self, steps: StepCounter) -> None:
        # An int among them says that the timing begins anew, in that generation.
        self.samples: deque[Sample | int] = deque(maxlen=_MOST_UNREAD)
        self._steps = steps
        self.restart(0)

    def restart(self, generation: int) -> None:
        self._generation = generation
        self._npu = _npu_in_use()
        self._depth = 0  # blocks may nest, as when `job.waiting` is around DDP's backward pass
        # Readings of the host's clock, or else events on the chip's stream.
        self._arrived: Any = None
        self._left: Any = None
        self._unfinished: deque[tuple[int, bool, Any, Any, Any]] = deque(maxlen=_MOST_UNREAD)
        self._read_at = 0.0
        self._start_counting(0)

    def _start_counting(self, count: int) -> None:
        self._count, self._collectives = count, 0
        self._work_s = self._wait_s = self._sampled_s = 0.0
        self._works: list[float] = []
        self._waits: list[float] = []
        self.samples.append(self._generation)

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._arrived = perf_counter() if self._npu is None else self._record_event()

    def __exit__(self, *error: object) -> None:
        self.leave()

    def leave(self, *, ends_step: bool = True) -> None:
        """Note that the collective is over. DDP's back end calls it while the program waits."""
        self._depth = max(depth := self._depth - 1, 0)
        if depth:
            return
        began, arrived = self._left, self._arrived
        if self._npu is None:
            self._left = left = perf_counter()
            if began is not None:
                self._add(self._steps.count, ends_step, arrived - began, left - arrived)
            return
        self._left = left = self._record_event()
        if None not in (began, arrived, left):
            self._unfinished.append((self._steps.count, ends_step, began, arrived, left))
            # Reading a time empties torch_npu's queue of launches, so it is not done too often.
            if (now := perf_counter()) >= self._read_at + SAMPLE_S:
                self._read_at = now
                self._read_events()

    def _record_event(self) -> Any:
        """Mark this point in the chip's stream. The host runs ahead, so its clock says nothing."""
        try:
            if self._npu.is_current_stream_capturing():
                return None
            event = self._npu.Event(enable_timing=True)
            event.record()
        except Exception:  # the program will meet the chip's trouble itself
            return None
        return event

    def _read_events(self) -> None:
        """Take the timings that the chip has got past."""
        try:
            while self._unfinished and self._unfinished[0][-1].query():
                count, ends_step, began, arrived, left = self._unfinished.popleft()
                work_ms, wait_ms = began.elapsed_time(arrived), arrived.elapsed_time(left)
                self._add(count, ends_step, max(work_ms, 0) / 1000, max(wait_ms, 0) / 1000)
        except Exception:
            self._unfinished.clear()

    def _add(self, count: int, ends_step: bool, work_s: float, wait_s: float) -> None:
        if count != self._count:
            if 0 < self._count < count:
                self._end_step(self._count)
            else:  # the program has turned out to count its steps, or has gone back
                self._start_counting(count)
            self._count = count
        self._work_s += work_s
        self._wait_s += wait_s
        if ends_step and not count:
            self._collectives += 1
            self._end_step(self._collectives)

    def _end_step(self, step: int) -> None:
        works, waits = self._works, self._waits
        works.append(self._work_s)
        waits.append(self._wait_s)
        self._sampled_s += self._work_s + self._wait_s
        self._work_s = self._wait_s = 0.0
        if self._sampled_s >= SAMPLE_S:
            # Medians, so that a rank which logs in one of these steps does not look slow in all.
            middle = (len(works) - 1) // 2
            self.samples.append(Sample(step, sorted(works)[middle], sorted(waits)[middle]))
            self._works, self._waits, self._sampled_s = [], [], 0.0
            if self._npu is None and (npu := _npu_in_use()):
                self._npu, self._left = npu, None


def _npu_in_use() -> Any:
    """Return `torch_npu.npu` if the program has begun to use a chip. This never begins to."""
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    needed = ("is_initialized", "is_current_stream_capturing", "Event")
    return npu if npu and all(hasattr(npu, it) for it in needed) and npu.is_initialized() else None
