"""`guard`, and the job that it gives."""

import asyncio
import contextlib
import inspect
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Literal, SupportsIndex

from ftbus.errors import InvalidInput
from ftbus.events.catalog import Note, ranks
from ftbus.events.event import Event
from ftbus.workload.identity import Given, Identity
from ftbus.workload.launch import HANG_TIMEOUT, OBSERVE, Options, identify_this_process
from ftbus.workload.sentry import Callbacks, Sentry, describe_error
from ftbus.workload.steps import Steps

ErrorKind = Literal["other", "resources", "unreachable", "communication", "abort"]

_ERRORS = {
    "other": ranks.FTB_MPICH_OTHER,
    "resources": ranks.FTB_MPICH_RESOURCES,
    "unreachable": ranks.FTB_MPI_PROCS_UNREACHABLE,
    "communication": ranks.FTB_MPI_PROCS_COMM_ERROR,
    "abort": ranks.FTB_MPI_PROCS_ABORTED,
}
_STORED_S = 1.0


class Job:
    """This rank of a guarded job, from `guard`. What could not be told is None."""

    def __init__(self, identity: Identity, steps: Steps, thread: "_Thread") -> None:
        self.name = identity.job
        self.attempt = identity.attempt
        self.rank = identity.rank
        self.size = identity.size
        self._steps = steps
        self._thread = thread

    def progress(self) -> None:
        """Call after each step, equally often in all ranks. It does no I/O.

        `on_checkpoint` and `on_redo` are called from here.
        """
        self._steps.progress()

    def report(self, kind: ErrorKind, reason: str = "", *, peer: int | None = None) -> None:
        """Publish one of MVAPICH2's five errors, about a `peer` or else this rank.

        "abort" and "unreachable" end the job. It waits at most a second for the bus.
        """
        if kind not in _ERRORS:
            raise InvalidInput(f"unknown kind of error {kind!r}; use {', '.join(_ERRORS)}")
        if peer is not None and not (type(peer) is int and 0 <= peer < 2**31):
            raise InvalidInput(f"a peer is a rank, from 0, not {peer!r}")
        # Called from error handlers, so it takes any reason, such as the exception itself.
        note = Note(reason=str(reason)[:2000].encode(errors="replace").decode())
        about = None if peer is None else [peer]
        self._thread.say(lambda sentry: sentry.session.publish(_ERRORS[kind], note, about=about))

    def resumed(self, step: int) -> None:
        """Publish that this rank has loaded the checkpoint of a step."""
        if not isinstance(step, SupportsIndex):
            raise InvalidInput(f"a step is a whole number, not {step!r}")
        kind, payload = ranks.FTB_MPI_PROCS_RESTARTED, ranks.Step(step=int(step))
        self._thread.say(lambda sentry: sentry.session.publish(kind, payload))


class _Thread:
    def __init__(self, make: Callable[[], Sentry]) -> None:
        self._pid = os.getpid()
        self._opened: Future[tuple[asyncio.AbstractEventLoop, Sentry]] = Future()
        self._failure: Future[str | None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._main(make)), name="ftbus-guard", daemon=True
        )
        # Signals are the program's: one that woke this thread would not interrupt its calls.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._loop, self._sentry = self._opened.result()

    async def _main(self, make: Callable[[], Sentry]) -> None:
        try:
            sentry = make()
            await sentry.open()
        except BaseException as error:
            self._opened.set_exception(error)
            return
        self._opened.set_result((asyncio.get_running_loop(), sentry))
        await sentry.close(await asyncio.wrap_future(self._failure))

    def say(self, publish: Callable[[Sentry], asyncio.Task[Event | None]]) -> None:
        async def send() -> None:
            stored = publish(self._sentry)
            if self._sentry.session.connected:
                await asyncio.wait([stored], timeout=_STORED_S)

        if os.getpid() == self._pid and not self._failure.done():
            asyncio.run_coroutine_threadsafe(send(), self._loop).result()

    def close(self, failure: str | None) -> None:
        if os.getpid() == self._pid:  # a forked child has no such thread, and is not the rank
            self._failure.set_result(failure)
            self._thread.join()


@contextlib.contextmanager
def guard(
    *,
    on_checkpoint: Callable[[], object] | None = None,
    on_redo: Callable[[Event], object] | None = None,
    on_fault: Callable[[Event], object] | None = None,
    hang_timeout: float | None = None,
    observe: bool = False,
    job: str | None = None,
    attempt: str | None = None,
    rank: int | None = None,
    devices: Sequence[int] = (),
    url: str | None = None,
    credentials: str | Path | None = None,
) -> Iterator[Job]:
    """Bind this process to its job and chip, and end it when the job is hit.

    `on_checkpoint` is called when the job must evacuate, and `on_redo` on a RestartRequest: both
    from `Job.progress`, at one step in all ranks. `on_fault` is called at once, in another thread,
    for a fault or a peer's failure; if it returns True, the rank runs on. With no bus, the guard
    warns once and the job runs on.
    """
    _check_callbacks(on_checkpoint=on_checkpoint, on_redo=on_redo, on_fault=on_fault)
    if not isinstance(devices, Iterable):
        raise InvalidInput(f"devices is a list of physical ids, not {devices!r}")
    identity = identify_this_process(Given(job, attempt, rank, tuple(devices)))
    observe = observe or os.environ.get(OBSERVE) == "1"
    options = Options(url, credentials, observe, _hang_timeout(hang_timeout))
    steps = Steps()
    callbacks = Callbacks(on_checkpoint, on_redo, on_fault)
    thread = _Thread(partial(Sentry, identity, options, callbacks, steps))
    failure = None
    try:
        yield Job(identity, steps, thread)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (0, None)):
            failure = describe_error(error)
        raise
    finally:
        thread.close(failure)


def _check_callbacks(**callbacks: object) -> None:
    """Now, and not when the job is hit. A coroutine would save nothing, and count as saved."""
    for name, callback in callbacks.items():
        plain = callable(callback) and not inspect.iscoroutinefunction(callback)
        if callback is not None and not plain:
            raise InvalidInput(f"{name} must be a function that is not async, not {callback!r}")


def _hang_timeout(given: float | None) -> float | None:
    value = (os.environ.get(HANG_TIMEOUT) or None) if given is None else given
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise InvalidInput(f"a hang time-out is a number of seconds above 0, not {value!r}")
