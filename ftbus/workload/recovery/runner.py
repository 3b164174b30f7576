"""Calls a program's training function once in each process group, as its wrapper orders."""

import contextlib
import datetime
import gc
import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, SupportsIndex

import torch.distributed as dist

from ftbus.arguments import bad_argument
from ftbus.errors import InvalidInput
from ftbus.workload import rules
from ftbus.workload.guard_runtime import GuardRuntime, describe_error
from ftbus.workload.launch import GENERATION, WRAPPER_FOLDER
from ftbus.workload.recovery import ddp, state
from ftbus.workload.recovery.devices.device import Device, Interrupted
from ftbus.workload.recovery.devices.gloo import GlooDevice
from ftbus.workload.recovery.devices.hccl import HcclDevice
from ftbus.workload.recovery.keeper import StateKeeper
from ftbus.workload.recovery.snapshots import SnapshotStore
from ftbus.workload.restart import channel

log = logging.getLogger(__name__)

Load = Callable[[], int | None]

_DEVICES: dict[str, type[Device]] = {"gloo": GlooDevice, "hccl": HcclDevice}
# What PyTorch's errors say when the fault is a peer's. It has no one class for them.
_PEER_ERRORS = ("gloo", "HCCL", "FORCE STOP", "sum of the gradients was interrupted")


class _NoState(BaseException):
    """No copy and no checkpoint is left, and this process is past its set-up."""


class _Invitation(NamedTuple):
    """A `Join`, with the device that is to carry it out and can already be interrupted."""

    join: channel.Join
    listener: socket.socket | None
    device: Device


class TrainingRunner:
    """One call of `job.recover`. It holds the step, and the group that the program trains in.

    The program's thread calls the public methods. A second thread listens to the wrapper, so that
    it can interrupt the first. With no wrapper that recovers, there is neither that thread nor a
    keeper, and the training function is simply called.
    """

    def __init__(
        self,
        runtime: GuardRuntime,
        objects: object,
        load: Load | None,
        backend: str | None,
        timeout: datetime.timedelta | None,
    ) -> None:
        if dist.is_initialized():
            raise InvalidInput("job.recover makes the process group; remove init_process_group")
        self.step = 0  # the count of finished steps
        self.saves_alone = False
        self._runtime = runtime
        self._objects = state.checked_state(objects)
        self._load = load
        self._backend = backend or ("hccl" if "torch_npu" in sys.modules else "gloo")
        self._timeout = timeout
        self._said: set[str] = set()
        self._keeper: StateKeeper | None = None
        self._wrapper: channel.RecoveryChannel[channel.FromWrapper] | None = None
        self._orders = queue.SimpleQueue[_Invitation | channel.Save | channel.GiveUp]()
        self._latest: Device | None = None  # of the last `Join`, for the listening thread
        self._swap: Future[None] | None = None  # the wait for the step at which a swap happens
        self._trained = False  # the state is no longer what the program's set-up has made
        self._stepping = False
        self._ddps: list[Any] = []

    def run(self, train: Callable[[], object], take_rank: Callable[[int, int], None]) -> object:
        self._take_rank = take_rank
        if GENERATION in os.environ and WRAPPER_FOLDER in os.environ:
            self._wrapper = channel.connect_to_wrapper(os.environ[WRAPPER_FOLDER])
        if self._wrapper is None:
            identity = self._runtime.session.identity
            join = channel.Join(0, identity.rank or 0, identity.size or 1)
            return self._train(train, _Invitation(join, None, Device(self._backend, self._timeout)))
        self._snapshots = SnapshotStore(lambda name, it: self._send(channel.KeptMemory(name), it))
        self._device_type = self._choose_device()
        if self._device_type is not Device:
            parts = state.parts_of(self._objects, "state")
            self._keeper = StateKeeper(parts, self._snapshots, self._say_once)
        listening = threading.Thread(target=self._listen, name="ftbus-recovery", daemon=True)
        listening.start()
        try:
            self._send(channel.Ready())
            invitation = self._wait_for_invitation(None)
            return (self._train_until_done if self._keeper else self._train)(train, invitation)
        finally:
            self._send(channel.Finished())
            self._wrapper.close()
            listening.join()
            self._cancel_swap()
            if self._latest:
                self._latest.close()
            with contextlib.closing(self._snapshots):
                if self._keeper:
                    self._keeper.leave()

    def _choose_device(self) -> type[Device]:
        found = _DEVICES.get(self._backend)
        unusable = found.why_unusable() if found else f"the back end is {self._backend}"
        self._unusable = unusable or ddp.why_unusable()
        if found and not self._unusable:
            return found
        self._say_once(f"{self._unusable}, so a failure restarts every rank from its checkpoint")
        return Device

    def _train_until_done(self, train: Callable[[], object], invitation: _Invitation) -> object:
        assert self._keeper
        generators = state.global_generators(invitation.device.generators()).values()
        after_set_up = [(each, each.whole()) for each in generators]
        failure = None
        while True:
            try:
                return self._train(train, invitation)
            except Interrupted:
                self._park(None)
            except _NoState:
                self._park(channel.RestartNeeded("no rank has the state, and `load` found none"))
            except InvalidInput:
                raise  # a mistake in the use of ftbus, which no recovery mends
            except Exception as error:
                self._park(self._report(failure := error))
            invitation = self._wait_for_invitation(failure)
            # An error's traceback holds all that the training function has built. A sharded model
            # is also a web of cycles, and its successor needs the room.
            failure, self._ddps = None, []
            if self._keeper.replica_step is None:
                gc.collect()
            for generator, saved in after_set_up:  # in case the job begins anew
                generator.load_whole(saved)

    def _wait_for_invitation(self, failure: Exception | None) -> _Invitation:
        with self._runtime.suspend_hang_timer():
            while not isinstance(order := self._orders.get(), _Invitation):
                if isinstance(order, channel.Save):
                    self._send(channel.Saved(self._save_alone()))
                elif failure:
                    raise failure
                else:
                    self._runtime.session.say(f"no recovery will come: {order.reason}")
                    raise SystemExit(rules.PEER_FAILED)
        return order

    def _train(self, train: Callable[[], object], invitation: _Invitation) -> object:
        """Join a group, restore the state, and train until every rank has finished."""
        join, listener, self._device = invitation
        self._registered = self._stepping = self._resumed = False
        # Set-up and the first step take long, as at any start. A recovery has its own deadline.
        with contextlib.ExitStack() as self._untimed:
            self._untimed.enter_context(self._runtime.suspend_hang_timer())
            self._take_rank(join.rank, join.size)
            with listener or contextlib.nullcontext():
                self._device.check()
                store = self._device.reconnect(join, listener)
            step = None
            if self._keeper:
                host = join.host or os.environ.get("MASTER_ADDR", "localhost")
                meeting = (host if join.size > 1 else "localhost", join.port or 1)
                step = self._keeper.restore(
                    self._device, store, meeting, self._runtime.session.node
                )
            self._restored = step is not None
            self._start = step if self._restored else _call_load(self._load)
            self.step = self._start or 0
            result = train()
            self._report_progress()
            if self._keeper:
                # A rank that has finished may still have to give its state to one that has not.
                with self._runtime.suspend_hang_timer():
                    self._stop_if_wanted()
                    self._keeper.flush()
                    self._stop_if_wanted()
        return result

    def _stop_if_wanted(self) -> None:
        """The wrapper would replace a rank that finished now, and the job's state would be lost."""
        self._device.check()
        if self._swap and not self._swap.done():
            raise Interrupted

    def wrap(self, model: Any, options: dict[str, Any]) -> Any:
        if self._restored:
            # It would overwrite each rank's own buffers, and the parameters are already equal.
            options = {**options, "init_sync": False}
        self._ddps.append(ddp.wrap(model, options, self._device, self._on_last_gradient))
        return self._ddps[-1]

    def _on_last_gradient(self) -> None:
        if self._keeper and self._stepping:
            self._keeper.before_last_sum(self.step + 1)

    def steps(self, count: int, objects: object, load: Load | None) -> Iterator[int]:
        """Restore at once what the training function has built, and return its steps."""
        built = state.checked_state(objects)
        if not self._registered:
            self._registered = True
            if self._keeper:
                self._keeper.restore_rest(state.parts_of(built, "steps' state"))
            if not self._restored and load:
                self._start = _call_load(load)
                self.step = self._start or 0
            if self._start is None and self._trained:
                raise _NoState
        elif built or load:
            raise InvalidInput("only the first call of job.steps can take state or load")
        return self._count_to(count)

    def _count_to(self, count: int) -> Iterator[int]:
        keeper, counter = self._keeper, self._runtime.steps
        if not self._stepping:
            if keeper:
                keeper.begin_steps(self.step, self._ddps)
            # The ranks agree on a step by this count, so a replacement's must be like the others'.
            counter.count, self._stepping = self.step, True
        while self.step < count:
            self._device.check()
            self._trained = True
            yield self.step
            if keeper:
                keeper.end_step(self.step + 1)
            self.step += 1
            self._report_progress()
            counter.progress()
        self._report_progress()

    def _report_progress(self) -> None:
        if not self._resumed:
            self._resumed = True
            self._untimed.close()
            self._send(channel.Resumed(self.step))

    def _report(self, error: Exception) -> channel.Parked | None:
        """Return what to tell the wrapper of an error, unless it is only the interrupt's echo."""
        if self._device.interrupted:
            return None
        text = describe_error(error)
        from_peer = isinstance(error, dist.DistError | ConnectionError)
        if not (from_peer or any(sign in text for sign in _PEER_ERRORS)):
            log.error("ftbus: the training function has raised", exc_info=error)
        return channel.Parked(error=text)

    def _park(self, why: channel.Parked | channel.RestartNeeded | None) -> None:
        """Leave the group. The wrapper is told first, so that the plan is made meanwhile."""
        self._stepping = False
        self._trained |= not self._registered and self._runtime.steps.count > 0
        keeper = self._keeper
        assert keeper
        if not isinstance(why, channel.RestartNeeded):
            save = self._runtime.callbacks.on_checkpoint
            can_save = save is not None and keeper.replica_step is not None
            why = channel.Parked(keeper.intact_step, can_save, why.error if why else None)
        self._send(why)
        self._cancel_swap()
        try:
            self._device.interrupt()
            for each in self._ddps:
                each._remove_autograd_hooks()
            self._device.clean()
        except Exception as error:
            self._send(channel.RestartNeeded(f"cannot leave the group: {describe_error(error)}"))
        keeper.leave()

    def _save_alone(self) -> str | None:
        """Call `on_checkpoint` with the state of the last finished step, and return any error."""
        save = self._runtime.callbacks.on_checkpoint
        if not (save and self._keeper) or (step := self._keeper.replica_step) is None:
            return "this rank has no intact state, or no on_checkpoint"
        self.step, self.saves_alone = step, True
        try:
            self._keeper.roll_back()
            save()
        except Exception as error:
            log.exception("ftbus: on_checkpoint failed")
            return describe_error(error)
        finally:
            self.saves_alone = False
        return None

    def _stop_for_swap(self) -> None:
        """Stop at the agreed step, once it is safe everywhere. The program's thread runs this."""
        assert self._keeper
        with contextlib.suppress(Exception):  # a peer that is through has cut its connections
            self._keeper.flush()
        raise Interrupted

    def _send(self, message: channel.FromProgram, descriptor: int | None = None) -> None:
        if self._wrapper:
            self._wrapper.send(message, descriptor)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._runtime.session.say(text)

    # The listening thread.

    def _listen(self) -> None:
        assert self._wrapper
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._obey(*self._wrapper.receive())
        self._orders.put(channel.GiveUp("the wrapper has gone"))

    def _obey(self, order: channel.FromWrapper, descriptor: int | None) -> None:
        match order:
            case channel.KeptMemory(name) if descriptor is not None:
                self._snapshots.adopt(name, descriptor)
            case channel.Interrupt() if not self._keeper:
                self._send(channel.RestartNeeded(str(self._unusable)))
            case channel.Interrupt(cause=cause, at_step_end=True) if self._stepping:
                self._cancel_swap()
                self._swap = self._runtime.call_at_agreed_step(cause, self._stop_for_swap)
            case channel.Interrupt():
                self._interrupt()
            case channel.Join():
                self._interrupt()
                self._latest = self._device_type(self._backend, self._timeout)
                listener = None if descriptor is None else socket.socket(fileno=descriptor)
                self._orders.put(_Invitation(order, listener, self._latest))
            case channel.Save() | channel.GiveUp():
                self._orders.put(order)

    def _cancel_swap(self) -> None:
        if swap := self._swap:
            swap.cancel()

    def _interrupt(self) -> None:
        self._cancel_swap()
        if self._latest and self._keeper and not self._latest.interrupted:
            try:
                self._latest.interrupt()
            except Exception as error:
                self._send(channel.RestartNeeded(f"cannot interrupt: {describe_error(error)}"))
            self._keeper.interrupt()


def _call_load(load: Load | None) -> int | None:
    step = load() if load else None
    if step is None:
        return None
    if not isinstance(step, SupportsIndex) or isinstance(step, bool) or int(step) < 0:
        raise bad_argument("what load returns", "the checkpoint's step, or None", step)
    return int(step)
