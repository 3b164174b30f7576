"""The guard's background thread: it hears the bus, runs the callbacks, and ends the rank."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.npu import Level
from ftbus.events.event import Event, Severity
from ftbus.workload import processes, rules
from ftbus.workload.evacuation import Evacuation
from ftbus.workload.hangs import HangWatch
from ftbus.workload.identity import Identity
from ftbus.workload.launch import PROGRESS_FILE, Options
from ftbus.workload.nesting import CALLBACK_S, WrapperLine
from ftbus.workload.peers import Peers
from ftbus.workload.rules import EVACUATED, Ending
from ftbus.workload.session import Session
from ftbus.workload.steps import Steps

log = logging.getLogger(__name__)

_TOUCH_S = 0.1
_AGREEMENT_S = 60.0
_FLUSH_S = 0.2


@dataclass(frozen=True, slots=True)
class Callbacks:
    on_checkpoint: Callable[[], object] | None = None
    on_redo: Callable[[Event], object] | None = None
    on_fault: Callable[[Event], object] | None = None


class Sentry:
    def __init__(
        self, identity: Identity, options: Options, callbacks: Callbacks, steps: Steps
    ) -> None:
        self.session = Session(identity, options)
        self._loop = asyncio.get_running_loop()
        self._hang_timeout = options.hang_timeout
        self._callbacks = callbacks
        self._steps = steps
        self._peers = Peers(self.session)
        self._hangs = HangWatch(self.session, self._peers, self, self._end)
        self._wrapper = WrapperLine(identity)
        self._wrapped = self._wrapper.same_rank
        self._heard: set[str] = set()
        self._redone: set[str] = set()
        self._one_at_a_time = asyncio.Lock()
        self._evacuation = Evacuation(self.session, self._evacuate, self._end)
        self._evacuated = False
        self._dying: asyncio.Task[None] | None = None
        self.session.listeners.append(self._hear)

    async def open(self) -> None:
        self._wrapper.tell("attach", self._callbacks.on_fault is not None, self._wrapped)
        await self.session.open()
        if self._hang_timeout:
            self.session.spawn(self._hangs.run(self._hang_timeout))
        if self._wrapped:
            self.session.spawn(self._pass_progress_on(Path(os.environ[PROGRESS_FILE])))
        await self.session.settle()

    async def close(self, failure: str | None) -> None:
        """The program has left the guarded block, cleanly or with this failure."""
        self._steps.holding = True  # so that the wait below is no hang
        crashed = failure is not None and not self._evacuated and not self._wrapped
        if crashed:
            await asyncio.sleep(self._peers.moment_s)
        if self._dying:
            await self._dying
        self.session.listeners.clear()
        if crashed:
            await self.session.report(ranks.FTB_MPI_PROCS_DEAD, str(failure))
        await self.session.leave("evacuated" if self._evacuated else failure or "finished")
        await self.session.close()
        self._wrapper.close()

    async def _pass_progress_on(self, path: Path) -> None:
        """The wrapper can see a hang that stops this thread too."""
        told = 0
        try:
            while True:
                await asyncio.sleep(_TOUCH_S)
                if self._steps.count != told or self._steps.holding:
                    told = self._steps.count
                    with contextlib.suppress(OSError):
                        path.write_text(str(told))
        finally:
            path.unlink(missing_ok=True)  # no more steps will come, and that is no hang

    def mark(self) -> object:
        return object() if self._steps.holding else self._steps.count or None

    def pulse(self, idle_s: float | None) -> ranks.Pulse:
        return ranks.Pulse(idle_s=idle_s, step=self._steps.count)

    def _hear(self, event: Event) -> None:
        incident, level = rules.incident(event), rules.fault_level(event)
        # Ranks take their turns in the log's order, which the agent's short cut is not part of.
        in_order = event.seq or self._peers.alone
        if level is Level.RESTART_REQUEST and in_order and incident not in self._redone:
            self._redone.add(incident)
            self._redo(event)
        if incident in self._heard or self._dying:
            return
        self._heard.add(incident)
        ending = rules.ending_for(event)
        if ending or (level and level.severity >= Severity.WARNING):
            if self._callbacks.on_fault:
                self.session.spawn(self._consult(event, ending))
            else:
                self._react(event, ending)

    def _react(self, event: Event, ending: Ending | None) -> None:
        if ending:
            self._end(ending)
        else:
            self.session.note(rules.describe_fault(event))

    async def _consult(self, event: Event, ending: Ending | None) -> None:
        on_fault = self._callbacks.on_fault
        assert on_fault is not None
        try:
            async with asyncio.timeout(CALLBACK_S):
                handled = await _in_thread(lambda: on_fault(event)) is True
        except Exception:
            log.exception("ftbus: on_fault failed, or took over %.0f s", CALLBACK_S)
            handled = False
        if handled:
            self._wrapper.tell("spare", rules.incident(event))
        else:
            self._react(event, ending)

    def _redo(self, event: Event) -> None:
        if (on_redo := self._callbacks.on_redo) and not self.session.observing:
            self.session.spawn(self._at_agreed_step(event.id, lambda: on_redo(event)))

    async def _at_agreed_step(self, cause: str, action: Callable[[], object]) -> None:
        done = asyncio.Event()

        def act() -> None:
            try:
                action()
            finally:
                self._loop.call_soon_threadsafe(done.set)

        async with self._one_at_a_time:
            try:
                async with asyncio.timeout(_AGREEMENT_S):
                    step = await self._peers.agree(cause, self._steps.promise())
                if self._steps.schedule(step, act):
                    await done.wait()
                    return
            except TimeoutError:
                self._steps.release()
            self.session.say("the ranks did not agree on a step in time")

    def _evacuate(self, order: str) -> None:
        if self._callbacks.on_checkpoint:
            self.session.spawn(self._at_agreed_step(order, lambda: self._checkpoint(order)))

    def _checkpoint(self, evacuation: str) -> NoReturn:
        """In the program's own thread."""
        assert self._callbacks.on_checkpoint is not None
        kind, reason = ranks.FTB_MPI_PROCS_CKPTED, f"after {self._steps.count} steps"
        try:
            self._callbacks.on_checkpoint()
        except Exception as error:
            log.exception("ftbus: on_checkpoint failed")
            kind, reason = ranks.FTB_MPI_PROCS_CKPT_FAIL, describe_error(error)
        answering = self._answer(kind, Ending(EVACUATED, reason, evacuation))
        asyncio.run_coroutine_threadsafe(answering, self._loop).result()
        raise SystemExit(EVACUATED)

    async def _answer(self, kind: Kind[Note], ending: Ending) -> None:
        self._evacuation.answered = True
        await self.session.report(kind, ending.reason, ending.cause)
        # Without the bus no word comes, and the deadline may have passed during the checkpoint.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if self._evacuation.order else 0):
                await self._peers.wait_all_answered(str(ending.cause))
        self._evacuated = True
        self._wrapper.tell("end", *ending)

    def _end(self, ending: Ending) -> None:
        if self.session.observing:
            self.session.note(f"only observing: {ending.reason}")
        elif self._dying is None and not self._evacuated:
            self._dying = asyncio.create_task(self._die(ending))

    async def _die(self, ending: Ending) -> None:
        try:
            answered = self._evacuation.answered
            await self._wrapper.report_ending(self.session, ending, answered=answered)
            if not self.session.watched:
                await self.session.leave(ending.reason, in_haste=True)
            # The program may be holding a stream's lock, or its pipe may be full.
            await asyncio.wait([_in_thread(_flush_streams)], timeout=_FLUSH_S)
        finally:
            _exit(ending.status, wrapped=self._wrapped)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()


def _in_thread(call: Callable[[], object]) -> asyncio.Future[object]:
    """Not an executor's thread, which the interpreter would wait for at exit."""
    outcome: Future[object] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(RuntimeError(describe_error(error)))

    threading.Thread(target=work, name="ftbus-callback", daemon=True).start()
    return asyncio.wrap_future(outcome)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _exit(status: int, wrapped: bool) -> NoReturn:
    try:
        if not wrapped:
            for child in processes.descendants(os.getpid()):
                processes.send(child, signal.SIGKILL)
            # Only an abort carries the status through every MPI launcher.
            mpi = sys.modules.get("mpi4py.MPI")
            if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
                mpi.COMM_WORLD.Abort(status)
    finally:
        os._exit(status)
