"""The public API: `ftbus.guard()` checks its arguments, starts the guard, and yields a `Job`."""

import contextlib
import datetime
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeVar, cast

from ftbus.arguments import bad_argument, checked_flag
from ftbus.errors import InvalidInput
from ftbus.events.catalog import Note, ranks
from ftbus.events.event import Event
from ftbus.wire.addresses import check_url_type
from ftbus.workload.guard_runtime import Callbacks, GuardRuntime, describe_error
from ftbus.workload.identity import Overrides
from ftbus.workload.launch import HANG_TIMEOUT, OBSERVE, Options
from ftbus.workload.launchers import identify_this_process

if TYPE_CHECKING:
    from ftbus.workload.recovery.generation import Generation
    from ftbus.workload.recovery.runner import TrainingRunner

T = TypeVar("T")
ErrorKind = Literal["other", "resources", "unreachable", "communication", "abort"]

_ERRORS = {
    "other": ranks.FTB_MPICH_OTHER,
    "resources": ranks.FTB_MPICH_RESOURCES,
    "unreachable": ranks.FTB_MPI_PROCS_UNREACHABLE,
    "communication": ranks.FTB_MPI_PROCS_COMM_ERROR,
    "abort": ranks.FTB_MPI_PROCS_ABORTED,
}


class Job:
    """This rank of a guarded job, from `guard`. What its launchers do not tell is None."""

    def __init__(self, runtime: GuardRuntime) -> None:
        identity = runtime.session.identity
        self.name = identity.job
        self.attempt = identity.attempt
        self.rank = identity.rank  # a standby gets its real one in `recover`
        self.size = identity.size
        self._runtime = runtime
        self._runner: TrainingRunner | None = None  # while `recover` runs

    @property
    def step(self) -> int:
        """How many steps are finished. Under `recover`, it is the number for a checkpoint."""
        return self._runner.step if self._runner else self._runtime.steps.count

    @property
    def is_saver(self) -> bool:
        """Whether this rank writes a checkpoint: rank 0, or the survivor that saves for the job."""
        return not self.rank or bool(self._runner and self._runner.saves_alone)

    def recover(
        self,
        train: Callable[["Job"], T],
        *,
        state: Sequence[object] = (),
        load: Callable[[], int | None] | None = None,
        backend: str | None = None,
        timeout: datetime.timedelta | None = None,
        swap_slow: bool = False,
    ) -> T:
        """Make PyTorch's process group, call `train(job)`, and return what it returns.

        Under `ftbus run --recover`, a failure has `train` called anew, in a new group, with `state`
        as it was after the last finished step. `state` lists objects with `state_dict` and
        `load_state_dict`. When no rank has it, as at the start, `load` is called: it loads a
        checkpoint and returns its step, or returns None. `backend` and `timeout` are those of
        `init_process_group`; the default is "hccl" if torch_npu is imported, and else "gloo".
        With `swap_slow`, a rank that stays slow is moved to a standby at the end of a step.
        """
        if not _is_plain_function(train):
            raise bad_argument("train", "a function that is not async", train)
        _check_load(load)
        if not isinstance(backend, str | None):
            raise bad_argument("backend", 'a name, such as "hccl"', backend)
        if not isinstance(timeout, datetime.timedelta | None):
            raise bad_argument("timeout", "a timedelta", timeout)
        self._runtime.stragglers.swaps = checked_flag(swap_slow, "swap_slow")
        # These import PyTorch.
        from ftbus.workload.recovery.generation import TrainingProgram
        from ftbus.workload.recovery.runner import TrainingRunner

        program = TrainingProgram(lambda: train(self), load, self._take_rank, self._runtime)
        self._runner = TrainingRunner(program, state, backend, timeout)
        try:
            return cast(T, self._runner.run())
        finally:
            self._runner = None

    def _take_rank(self, rank: int, size: int) -> None:
        if self.rank not in (None, rank):
            os.environ["RANK"] = str(rank)
            self._runtime.session.take_rank(rank)
        self.rank, self.size = rank, size

    def ddp(self, model: Any, **options: Any) -> Any:
        """Return `DistributedDataParallel(model, **options)`, timed, and fit for recovery.

        A rank that keeps the others of its process group waiting is reported as RANK_SLOW. Under
        `recover`, call it in the training function, and before `steps`.
        """
        if self._runner:
            return self._runner.generation.wrap(model, options)
        from ftbus.workload.recovery import ddp  # which imports PyTorch

        return ddp.wrap(model, options, self._runtime)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Use in a `with` around each collective, to have a slow rank reported as RANK_SLOW.

        What is compared between ranks is their time outside these blocks. It does no I/O.
        """
        return self._runtime.start_timing()

    def compare_with(self, ranks: Iterable[int]) -> None:
        """Name the ranks that do the same work as this one, such as those of its pipeline stage.

        Each of them must name the same ranks, itself included. The default is the process group
        of `ddp`, or else the whole job.
        """
        peers = list(ranks) if isinstance(ranks, Iterable) else []
        is_whole = all(isinstance(each, SupportsIndex) for each in peers)
        if not (peers and is_whole and all(0 <= int(each) < 2**31 for each in peers)):
            raise bad_argument("ranks", "a list of ranks, from 0", ranks)
        if self.rank is not None and self.rank not in peers:
            raise InvalidInput(f"the ranks to compare with must include this one, {self.rank}")
        self._runtime.compare_with([int(each) for each in peers], chosen=True)

    def steps(
        self,
        count: int,
        *,
        state: Sequence[object] = (),
        load: Callable[[], int | None] | None = None,
    ) -> Iterator[int]:
        """Yield the number of each step that is not yet finished, up to `count` - 1.

        It calls `progress` after each. `state` and `load` are as for `recover`, for what needs the
        process group and is therefore built in the training function, such as a sharded model.
        """
        if not isinstance(count, SupportsIndex) or isinstance(count, bool):
            raise bad_argument("the count of steps", "a whole number", count)
        _check_load(load)
        return self._running("steps").steps(int(count), state, load)

    def _running(self, method: str) -> "Generation":
        if self._runner is None:
            raise InvalidInput(f"call job.{method} in the function that is given to job.recover")
        return self._runner.generation

    def progress(self) -> None:
        """Call after each step, equally often in all ranks. It does no I/O.

        `on_checkpoint` and `on_redo` are called from here.
        """
        self._runtime.steps.progress()

    def suspend_hang_timer(self) -> contextlib.AbstractContextManager[None]:
        """Use in a `with` around what may outlast the hang time-out, such as a checkpoint.

        No rank of the job is ended as hung meanwhile, so one rank may save while the others wait.
        """
        return self._runtime.suspend_hang_timer()

    def report(self, kind: ErrorKind, reason: str = "", *, peer: int | None = None) -> None:
        """Publish one of MVAPICH2's five errors, about a `peer` or else this rank.

        "abort" and "unreachable" end the job. It waits at most a second for the bus.
        """
        if not isinstance(kind, str) or kind not in _ERRORS:
            raise InvalidInput(f"unknown kind of error {kind!r}; use {', '.join(_ERRORS)}")
        if peer is not None and not (type(peer) is int and 0 <= peer < 2**31):
            raise InvalidInput(f"a peer is a rank, from 0, not {peer!r}")
        # Called from error handlers, so it takes any reason, such as the exception itself.
        note = Note(reason=str(reason)[:2000].encode(errors="replace").decode())
        self._runtime.publish(_ERRORS[kind], note, None if peer is None else [peer])

    def resumed(self, step: int) -> None:
        """Publish that this rank has loaded the checkpoint of a step."""
        if not (isinstance(step, SupportsIndex) and abs(int(step)) < 2**63):
            raise InvalidInput(f"a step is a whole number, not {step!r}")
        self._runtime.publish(ranks.FTB_MPI_PROCS_RESTARTED, ranks.Step(step=int(step)), None)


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
    callbacks = Callbacks(on_checkpoint, on_redo, on_fault)
    # Checked now, and not when the job is hit. A coroutine would save nothing, and count as saved.
    for name, callback in callbacks._asdict().items():
        if callback is not None and not _is_plain_function(callback):
            raise InvalidInput(f"{name} must be a function that is not async, not {callback!r}")
    if not isinstance(devices, Iterable) or isinstance(devices, bytes | Mapping):
        raise InvalidInput(f"devices is a list of physical ids, not {devices!r}")
    # A wrong type is the program's mistake. Wrong text may be the site's, and is only a warning.
    check_url_type(url)
    if not isinstance(credentials, str | os.PathLike | None):
        raise bad_argument("credentials", "a file's path", credentials)
    identity = identify_this_process(Overrides(job, attempt, rank, tuple(devices)))
    observe = checked_flag(observe, "observe") or os.environ.get(OBSERVE) == "1"
    options = Options(url, credentials, observe, _hang_timeout(hang_timeout))
    runtime = GuardRuntime(identity, options, callbacks)
    runtime.start()
    failure = None
    try:
        yield Job(runtime)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (0, None)):
            failure = describe_error(error)
        raise
    finally:
        runtime.close(failure)


def _is_plain_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


def _check_load(load: object) -> None:
    if load is not None and not _is_plain_function(load):
        raise bad_argument("load", "a function that is not async", load)


def _hang_timeout(given: float | None) -> float | None:
    value = (os.environ.get(HANG_TIMEOUT) or None) if given is None else given
    if value is None:
        return None
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise InvalidInput(f"a hang time-out is a number of seconds above 0, not {value!r}")
