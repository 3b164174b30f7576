"""One call of the training function: its process group, its restored state, and its steps."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, SupportsIndex

from ftbus.arguments import bad_argument
from ftbus.errors import InvalidInput
from ftbus.workload.guard_runtime import GuardRuntime
from ftbus.workload.recovery import ddp, state
from ftbus.workload.recovery.devices.device import Device, Interrupted
from ftbus.workload.recovery.keeper import StateKeeper
from ftbus.workload.restart.channel import Join

Load = Callable[[], int | None]


class StateLost(BaseException):
    """No copy and no checkpoint is left, and training has changed what the set-up made."""


class TrainingProgram(NamedTuple):
    """What every generation of one `job.recover` works with."""

    train: Callable[[], object]
    load: Load | None
    take_rank: Callable[[int, int], None]
    runtime: GuardRuntime


class Generation:
    """A rank's part in one process group, and how far the training function has got in it.

    It can be interrupted from the moment it is made, by the thread that listens to the wrapper.
    Without a `keeper`, nothing will be recovered, and it only counts the steps.
    """

    def __init__(
        self,
        program: TrainingProgram,
        join: Join,
        device: Device,
        keeper: StateKeeper | None = None,
        listener: socket.socket | None = None,
        on_resumed: Callable[[int], None] | None = None,
    ) -> None:
        self.device = device
        self.step = 0  # the count of finished steps
        self._program, self._runtime, self._keeper = program, program.runtime, keeper
        self._join, self._listener = join, listener
        self._on_resumed = on_resumed
        self._restored = False  # the state has come from memory
        self._loaded = False  # or else from a checkpoint
        self._registered = False  # `steps` has been called
        self._stepping = False  # and its loop has begun
        self._ddps: list[Any] = []
        self._swap: Future[None] | None = None  # the wait for the step at which a swap happens
        self._untimed = contextlib.ExitStack()

    def run(self) -> object:
        """Join the group, restore the state, and train until every rank has finished."""
        join, keeper = self._join, self._keeper
        with self._untimed:
            # Set-up and the first step take long, as at any start. A recovery has its own deadline.
            self._untimed.enter_context(self._runtime.suspend_hang_timer())
            self._program.take_rank(join.rank, join.size)
            self._runtime.timer.restart(join.generation)
            with self._listener or contextlib.nullcontext():
                self.device.check()
                store = self.device.reconnect(join, self._listener)
            host = join.host or os.environ.get("MASTER_ADDR") if join.size > 1 else None
            node = self._runtime.session.node
            step = keeper.restore(self.device, store, host or "localhost", node) if keeper else None
            self.step, self._restored = step or 0, step is not None
            self._load(self._program.load)
            result = self._program.train()
            self._report_progress()
        if keeper:
            # A rank that has finished may still have to give its state to one that has not.
            with self._runtime.suspend_hang_timer():
                self._stop_if_wanted()
                keeper.flush()
                self._stop_if_wanted()
        return result

    def _load(self, load: Load | None) -> None:
        if load and not self._restored and (step := load()) is not None:
            if not isinstance(step, SupportsIndex) or isinstance(step, bool) or int(step) < 0:
                raise bad_argument("what load returns", "the checkpoint's step, or None", step)
            self.step, self._loaded = int(step), True

    def _stop_if_wanted(self) -> None:
        """The wrapper would replace a rank that finished now, and the job's state would be lost."""
        self.device.check()
        if self._swap and not self._swap.done():
            raise Interrupted

    # What the training function calls.

    def wrap(self, model: Any, options: dict[str, Any]) -> Any:
        if self._restored:
            # It would overwrite each rank's own buffers, and the parameters are already equal.
            options = {**options, "init_sync": False}
        self._ddps.append(
            ddp.wrap(model, options, self._runtime, self.device, self._on_last_gradient)
        )
        return self._ddps[-1]

    def _on_last_gradient(self) -> None:
        if self._keeper and self._stepping:
            self._keeper.before_last_sum(self.step + 1)

    def steps(self, count: int, objects: object, load: Load | None) -> Iterator[int]:
        """Restore at once what the training function has built, and return its steps."""
        built, keeper = state.checked_state(objects), self._keeper
        if not self._registered:
            self._registered = True
            if keeper:
                keeper.restore_rest(state.parts_of(built, "steps' state"))
            self._load(load)
            if keeper and keeper.has_trained and not (self._restored or self._loaded):
                raise StateLost
        elif built or load:
            raise InvalidInput("only the first call of job.steps can take state or load")
        if keeper and count >= self.step:  # the loops before this one were over by that step
            keeper.undo_repeated_changes()
        return self._count_to(count)

    def _count_to(self, count: int) -> Iterator[int]:
        keeper, counter = self._keeper, self._runtime.steps
        if not self._stepping:
            if keeper:
                keeper.begin_steps(self.step, self._ddps)
            # The ranks agree on a step by this count, so a replacement's must be like the others'.
            counter.count, self._stepping = self.step, True
        if keeper and count >= self.step:
            keeper.restore_generators()
        while self.step < count:
            self.device.check()
            yield self.step
            if keeper:
                keeper.end_step(self.step + 1)
            self.step += 1
            self._report_progress()
            counter.progress()
        self._report_progress()

    def _report_progress(self) -> None:
        self._untimed.close()
        on_resumed, self._on_resumed = self._on_resumed, None
        if on_resumed:
            on_resumed(self.step)

    # Stopping.

    def interrupt_at_step_end(self, cause: str) -> None:
        self._cancel_swap()
        if self._stepping:
            self._swap = self._runtime.call_at_agreed_step(cause, self._stop_for_swap)
        else:
            self.interrupt()

    def _stop_for_swap(self) -> None:
        """Stop at the agreed step, once it is safe everywhere. The program's thread runs this."""
        assert self._keeper
        with contextlib.suppress(Exception):  # a peer that is through has cut its connections
            self._keeper.flush()
        raise Interrupted

    def interrupt(self) -> None:
        self._cancel_swap()
        if self._keeper and not self.device.interrupted:
            self.device.interrupt()
            self._keeper.interrupt()

    def _cancel_swap(self) -> None:
        if swap := self._swap:
            swap.cancel()

    def clean(self) -> None:
        """Leave the group after a failure, and free the model from its DDP."""
        self._stepping = False
        self._cancel_swap()
        self.device.interrupt()
        while self._ddps:
            self._ddps.pop()._remove_autograd_hooks()
        self.device.clean()

    def close(self) -> None:
        """Leave the group to the program, which is done with `job.recover`."""
        self._stepping = False
        self._cancel_swap()
        self._ddps.clear()  # their hooks refer to this object, from where no collector looks
        self.device.close()
