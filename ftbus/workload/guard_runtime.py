"""The guard's background thread, which drives the rank's machine from inside the program."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ftbus.events.catalog import Kind, Payload, ranks
from ftbus.events.event import Event
from ftbus.workload import machine, processes, rules, stacks
from ftbus.workload.driver import RankDriver
from ftbus.workload.identity import Identity
from ftbus.workload.launch import PROGRESS_FILE, Options
from ftbus.workload.nesting import CALLBACK_S
from ftbus.workload.steps import StepCounter
from ftbus.workload.stragglers.reporter import SlowRankReporter
from ftbus.workload.stragglers.timer import StepTimer

log = logging.getLogger(__name__)

_TOUCH_S = 0.1
_AGREEMENT_S = 60.0
_FLUSH_S = 0.2
_STORED_S = 1.0
_ABORTING_SWITCH_S = 1e-5  # in place of the interpreter's 5 ms


class Callbacks(NamedTuple):
    """The program's callbacks, as `guard` describes them."""

    on_checkpoint: Callable[[], object] | None
    on_redo: Callable[[Event], object] | None
    on_fault: Callable[[Event], object] | None


class GuardRuntime(RankDriver):
    """Runs the program's callbacks, and ends the process when the machine says so.

    It has a thread and an event loop of its own, so it works while the program is stuck in a
    collective. The program's thread calls `start`, `publish` and `close`, and counts its `steps`.
    """

    def __init__(self, identity: Identity, options: Options, callbacks: Callbacks) -> None:
        super().__init__(identity, options, callbacks.on_checkpoint is not None)
        self.steps = StepCounter()
        self.timer = StepTimer(self.steps)
        self.stragglers = SlowRankReporter(self.session, self.timer)
        self.callbacks = callbacks
        self._is_timing = False
        self._peers_are_chosen = False  # by the program itself
        self._progress_file = Path(os.environ[PROGRESS_FILE]) if self._above.same_rank else None
        self._pid = os.getpid()  # a forked child has no such thread, and is not the rank
        self._one_at_a_time = asyncio.Lock()
        self._opened: Future[asyncio.AbstractEventLoop] = Future()
        self._exited: Future[machine.ProgramExited] = Future()  # it has left the guarded block
        self._may_leave = threading.Event()  # set once a checkpointed program may exit
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="ftbus-guard", daemon=True
        )

    def start(self) -> None:
        """Start the thread, and wait until the rank is bound or plainly will not be."""
        # Signals are the program's: one that woke this thread would not interrupt its calls.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._loop = self._opened.result()

    def publish(self, kind: Kind[Any], payload: Payload, about: Sequence[int] | None) -> None:
        """Publish for the program, and wait briefly for the event to be stored."""

        async def send() -> None:
            stored = self.session.publish_with_peers(kind, payload, about=about)
            if self.session.connected:
                await asyncio.wait([stored], timeout=_STORED_S)

        if os.getpid() == self._pid and not self._exited.done():
            asyncio.run_coroutine_threadsafe(send(), self._loop).result()

    @contextlib.contextmanager
    def suspend_hang_timer(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            yield
            return
        with self.steps.untimed():
            # Done from here, since the block may hold the interpreter's lock from its first line.
            self._tell_wrapper(None)
            yield

    def start_timing(self) -> StepTimer:
        """Return the timer for the program's collectives. Until now, it has cost nothing."""
        if not self._is_timing:
            self._is_timing = True
            if os.getpid() == self._pid and not self._exited.done():
                self._loop.call_soon_threadsafe(lambda: self.session.spawn(self.stragglers.run()))
        return self.timer

    def compare_with(self, peers: Sequence[int], *, chosen: bool) -> None:
        """Say which ranks do the same work as this one. The program's choice outranks DDP's."""
        if chosen or not self._peers_are_chosen:
            self.stragglers.peers, self._peers_are_chosen = _compact(peers), chosen

    def call_at_agreed_step(self, cause: str, action: Callable[[], object]) -> Future[None]:
        """Have the program call `action` at one step in all ranks. Any thread may ask or cancel."""
        return asyncio.run_coroutine_threadsafe(self._at_agreed_step(cause, action), self._loop)

    def close(self, failure: str | None) -> None:
        """Say that the program has left the guarded block, cleanly or with this failure."""
        if os.getpid() == self._pid:
            exited = machine.ProgramExited(1 if failure else 0, failure or "finished")
            with self.steps.untimed():
                self._exited.set_result(exited)
                self._thread.join()

    async def _run(self) -> None:
        """Bind, wait for the machine to end the rank, and then abort or leave the bus."""
        try:
            await self._open()
            if self._progress_file:
                self.session.spawn(self._pass_progress_on())
            await self.session.wait_bound()
        except BaseException as error:
            self._opened.set_exception(error)
            return
        self._opened.set_result(asyncio.get_running_loop())
        exited = asyncio.wrap_future(self._exited)
        exited.add_done_callback(lambda _: self._feed(exited.result()))
        ending = await self._wait_for_end()
        if self._machine.state is machine.ABORTED:
            await self._abort(ending)
        self._may_leave.set()
        await exited
        self.session.listeners.clear()
        await self.stragglers.leave()
        evacuated = self._machine.state is machine.EVACUATED
        await self.session.leave("evacuated" if evacuated else ending.reason)
        await self.session.close()
        self._above.close()

    async def _abort(self, ending: rules.Ending) -> NoReturn:
        """End this process and its children at once. No `finally` block of the program runs."""
        try:
            if not self.session.watched:
                await self.session.leave(ending.reason, hurry=True)
            # The program may be holding a stream's lock, or its pipe may be full.
            await asyncio.wait([_in_thread(_flush_streams)], timeout=_FLUSH_S)
        finally:
            _exit(ending.status, wrapped=self._above.same_rank)

    async def _pass_progress_on(self) -> None:
        """Copy the step count to the wrapper, which can see a hang that stops this thread too."""
        told: object = None
        try:
            while True:
                await asyncio.sleep(_TOUCH_S)
                if (mark := self.step_mark()) != told:
                    self._tell_wrapper(self.steps.count if mark else None)
                    told = mark
        finally:
            self._tell_wrapper(None)  # no more steps will come, and that is no hang

    def _tell_wrapper(self, step: int | None) -> None:
        """Write the step into the wrapper's progress file, or remove it to suspend its timer."""
        with contextlib.suppress(OSError):
            if self._progress_file and step is None:
                self._progress_file.unlink()
            elif self._progress_file:
                self._progress_file.write_text(str(step))

    def step_mark(self) -> object:
        steps = self.steps
        return (steps.count, steps.resumed_at) if steps.count and not steps.suspensions else None

    def suspended_at(self) -> float:
        return time.monotonic() if self.steps.suspensions else self.steps.resumed_at

    def pulse(self, idle_s: float | None) -> ranks.Pulse:
        stack, waiting = stacks.main_thread_stack()
        return ranks.Pulse(idle_s=idle_s, step=self.steps.count, stack=stack, waiting=waiting)

    def _can_consult(self) -> bool:
        return self.callbacks.on_fault is not None

    async def _is_handled(self, alarm: rules.Alarm) -> bool:
        try:
            async with asyncio.timeout(CALLBACK_S):
                return await _in_thread(self.callbacks.on_fault, alarm.event) is True
        except Exception:
            log.exception("ftbus: on_fault failed, or took over %.0f s", CALLBACK_S)
            return False

    def _act_on_program(self, effect: machine.RankEffect) -> None:
        match effect:
            case machine.KillCommand():
                # After each system call, this thread waits that long for a program that computes.
                sys.setswitchinterval(_ABORTING_SWITCH_S)
            case machine.RequestRedo(event) if on_redo := self.callbacks.on_redo:
                self.session.spawn(self._at_agreed_step(event.id, lambda: on_redo(event)))
            case machine.RequestCheckpoint(order):
                self.session.spawn(self._at_agreed_step(order.id, lambda: self._checkpoint(order)))

    async def _at_agreed_step(self, cause: str, action: Callable[[], object]) -> None:
        """Have the program's thread call `action`, at the same step as all its peers."""
        done = asyncio.Event()

        def act() -> None:
            try:
                action()
            finally:
                self._loop.call_soon_threadsafe(done.set)

        async with self._one_at_a_time:
            try:
                async with asyncio.timeout(_AGREEMENT_S):
                    step = await self._peers.agree_on_step(cause, self.steps.promise())
                if self.steps.schedule(step, act):
                    await done.wait()
                    return
            except TimeoutError:
                self.steps.release()
            except asyncio.CancelledError:
                self.steps.release()
                raise
            self.session.say("the ranks did not agree on a step in time")

    def _checkpoint(self, order: Event) -> NoReturn:
        """Save, wait for the peers, and leave the guarded block. The program's thread runs this."""
        assert self.callbacks.on_checkpoint is not None
        answer = machine.Checkpointed(order, True, f"after {self.steps.count} steps")
        try:
            self.callbacks.on_checkpoint()
        except Exception as error:
            log.exception("ftbus: on_checkpoint failed")
            answer = machine.Checkpointed(order, False, describe_error(error))
        self._loop.call_soon_threadsafe(self._feed, answer)
        self._may_leave.wait()
        raise SystemExit(rules.EVACUATED)


def _compact(peers: Sequence[int]) -> Sequence[int]:
    """Sort ranks, and return a range if they are one, since that is compared in no time."""
    ordered = sorted(set(peers))
    stride = ordered[1] - ordered[0] if len(ordered) > 1 else 1
    evenly = range(ordered[0], ordered[-1] + 1, stride)
    return evenly if len(evenly) == len(ordered) and list(evenly) == ordered else tuple(ordered)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()


def _in_thread(call: Any, *arguments: object) -> asyncio.Future[object]:
    """Call a function in a daemon thread. The interpreter would wait for an executor's at exit."""
    outcome: Future[object] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call(*arguments))
            except BaseException as error:
                outcome.set_exception(RuntimeError(describe_error(error)))

    threading.Thread(target=work, name="ftbus-callback", daemon=True).start()
    return asyncio.wrap_future(outcome)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _exit(status: int, wrapped: bool) -> NoReturn:
    """Exit at once. Children and the MPI job are ended too, unless a wrapper will see to them."""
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
