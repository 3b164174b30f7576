"""Runs one source in a thread of its own, so that it can block, hang or crash and harm nothing."""

import contextlib
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ftbus.cli.text import span
from ftbus_agents.host.engine import FaultKey, Release
from ftbus_agents.host.file import SourcePlan
from ftbus_agents.host.programs import end_program_of
from ftbus_agents.host.source import CannotRead, HostReport, HostSource, HostView

log = logging.getLogger(__name__)

_ASK_AGAIN_S = 60.0  # whether an absent source has appeared
_LEAST_RETRY_S = 1.0
# A backlog is handed over in large pieces, so that what began and ended in it is never published.
# But a piece is bounded, since the event loop works through it in one go.
_SYMPTOMS_AT_ONCE = 500
_GATHER_S = 1.0


@dataclass(frozen=True, slots=True)
class SourceOutcome:
    """What one turn of a source gave: a report, or else why it has none."""

    report: HostReport | None = None
    failure: str | None = None
    absent: bool = False  # the failure is only that this host lacks the source
    releases: Sequence[Release] = ()  # the source was told of these before it read


class SourceThread:
    """Owns a source, its latest note, and the releases of which it has yet to be told.

    `deliver` is called in the thread. The next reading waits for it, so that reports never pile up.
    """

    def __init__(
        self,
        plan: SourcePlan,
        host: HostView,
        note: Any,
        rebooted: bool,
        deliver: Callable[["SourceThread", SourceOutcome], None],
    ) -> None:
        self.plan, self._host, self._deliver = plan, host, deliver
        self._note, self._rebooted = note, rebooted
        self._source: HostSource[Any] | None = None
        self._is_present = False
        self._busy_since: float | None = None
        self._last_crash = ""
        self._lock = threading.Lock()  # for the three below, which other threads use
        self._releases: list[tuple[Release, Collection[FaultKey]]] = []
        self.stopped = False
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name=plan.name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def why_hung(self) -> str | None:
        since, limit_s = self._busy_since, (self._source or self.plan.kind).timeout_s
        hung = since is not None and time.monotonic() - since > limit_s
        return f"it has not answered within {span(limit_s)}" if hung else None

    def pardon(self, release: Release, faults: Collection[FaultKey]) -> None:
        """Tell the source that these faults are mended, and have it read again at once."""
        with self._lock:
            self._releases.append((release, faults))
            self._wake_up()

    def stop(self) -> None:
        """Ask the thread to end. One that hangs is abandoned."""
        with self._lock:
            self._wake_up()
            self.stopped = True
        end_program_of(self._thread)

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _wake_up(self) -> None:
        if not self.stopped:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake, b".")

    def _run(self) -> None:
        while True:
            with self._lock:  # `stop` wakes this thread before it sets the flag
                if self.stopped:
                    break
                releases, self._releases = self._releases, []
            self._busy_since = time.monotonic()
            outcome, wait_s, stream = self._take_turn([key for _, keys in releases for key in keys])
            self._busy_since = None
            self._deliver(self, replace(outcome, releases=[release for release, _ in releases]))
            self._wait(wait_s, stream)
        self._close_source()
        os.close(self._woken)
        os.close(self._wake)

    def _take_turn(self, mended: list[FaultKey]) -> tuple[SourceOutcome, float, int | None]:
        """Return the outcome, the time until the next turn, and a stream that may end that wait."""
        plan = self.plan
        try:
            if self._source is None:
                self._source = plan.kind(self._host, plan.settings, self._note, self._rebooted)
            source = self._source
            if mended:
                source.pardon(mended)
            if not self._is_present and (why := source.why_absent()):
                wait_s = source.every_s if plan.required else _ASK_AGAIN_S
                return SourceOutcome(failure=why, absent=True), wait_s, None
            self._is_present = True
            report = self._read(source)
            if report.note is not None:
                self._note, self._rebooted = report.note, False
            return SourceOutcome(report), 0 if report.more else source.every_s, source.fileno()
        except CannotRead as error:
            return SourceOutcome(failure=str(error)), (self._source or plan.kind).every_s, None
        except Exception as error:
            failure = f"it has crashed: {error!r}"
            if failure != self._last_crash:
                log.exception("the source %s has crashed", plan.name)
            self._last_crash = failure
            wait_s = max(_LEAST_RETRY_S, (self._source or plan.kind).every_s)
            self._close_source()
            return SourceOutcome(failure=failure), wait_s, None

    def _read(self, source: HostSource[Any]) -> HostReport:
        report, deadline = source.read(), time.monotonic() + _GATHER_S
        while report.more and len(report.symptoms) < _SYMPTOMS_AT_ONCE:
            if self.stopped or time.monotonic() > deadline:
                break
            try:
                later = source.read()
            except CannotRead:
                break  # what has been read must not be lost, and the next turn fails again
            report = replace(
                later,
                symptoms=[*report.symptoms, *later.symptoms],
                unreadable={**report.unreadable, **later.unreadable},
                note=report.note if later.note is None else later.note,
            )
        return report

    def _wait(self, wait_s: float, stream: int | None) -> None:
        waiting = select.poll()
        waiting.register(self._woken, select.POLLIN)
        if stream is not None:
            waiting.register(stream, select.POLLIN)
        waiting.poll(1000 * min(wait_s, 7 * 86400))
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 4096)

    def _close_source(self) -> None:
        source, self._source = self._source, None
        try:
            if source:
                source.close()
        except Exception:
            log.exception("cannot close the source %s", self.plan.name)
