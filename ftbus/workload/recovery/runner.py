"""Calls a program's training function once in each process group, as its wrapper orders."""

import contextlib
import datetime
import functools
import gc
import logging
import os
import queue
import socket
import sys
import threading

import torch.distributed as dist

from ftbus.errors import InvalidInput
from ftbus.workload import rules
from ftbus.workload.guard_runtime import describe_error
from ftbus.workload.identity import place_in_group
from ftbus.workload.launch import GENERATION, WRAPPER_FOLDER
from ftbus.workload.recovery import ddp, state
from ftbus.workload.recovery.devices.device import Device, Interrupted
from ftbus.workload.recovery.devices.gloo import GlooDevice
from ftbus.workload.recovery.devices.hccl import HcclDevice
from ftbus.workload.recovery.generation import Generation, StateLost, TrainingProgram
from ftbus.workload.recovery.keeper import StateKeeper
from ftbus.workload.recovery.snapshots import SnapshotSlots
from ftbus.workload.restart import channel

log = logging.getLogger(__name__)

_DEVICES: dict[str, type[Device]] = {"gloo": GlooDevice, "hccl": HcclDevice}
# What PyTorch's errors say when the fault is a peer's. It has no one class for them.
_PEER_ERRORS = ("gloo", "HCCL", "FORCE STOP", "sum of the gradients was interrupted")


class TrainingRunner:
    """One call of `job.recover`: its link to the wrapper, and the generation that it is in.

    The program's thread calls `run`. A second thread listens to the wrapper, so that it can
    interrupt the first. With no wrapper that recovers, there is only one generation.
    """

    generation: Generation  # the one that the program's thread is in, or has last been in

    def __init__(
        self,
        program: TrainingProgram,
        objects: object,
        backend: str | None,
        timeout: datetime.timedelta | None,
    ) -> None:
        if dist.is_initialized():
            raise InvalidInput("job.recover makes the process group; remove init_process_group")
        self.saves_alone = False
        self._program, self._runtime = program, program.runtime
        self._objects = state.checked_state(objects)
        self._backend = backend or ("hccl" if "torch_npu" in sys.modules else "gloo")
        self._timeout = timeout
        self._wrapper: channel.RecoveryChannel[channel.FromWrapper] | None = None
        self._snapshots = SnapshotSlots(lambda name, it: self._send(channel.KeptMemory(name), it))
        self._keeper: StateKeeper | None = None
        self._unusable: str | None = None  # why this process cannot recover in place
        self._orders = queue.SimpleQueue[Generation | channel.Save | channel.GiveUp]()
        self._latest: Generation | None = None  # of the last `Join`, which may still be queued

    @property
    def step(self) -> int:
        """A signal handler or `on_fault` may ask while a standby still waits."""
        return self.generation.step if hasattr(self, "generation") else 0

    def run(self) -> object:
        if GENERATION in os.environ and WRAPPER_FOLDER in os.environ:
            self._wrapper = channel.connect_to_wrapper(os.environ[WRAPPER_FOLDER])
        if self._wrapper is None:
            join = channel.Join(0, *place_in_group(self._runtime.session.identity, os.environ))
            self.generation = Generation(self._program, join, Device(self._backend, self._timeout))
            with contextlib.closing(self.generation):
                return self.generation.run()
        self._make_keeper()
        listening = threading.Thread(target=self._listen, name="ftbus-recovery", daemon=True)
        listening.start()
        try:
            self._send(channel.Ready())
            self._wait_for_generation(None)
            return self._train_until_done(self._keeper) if self._keeper else self.generation.run()
        finally:
            self._send(channel.Finished())
            self._wrapper.close()
            listening.join()
            with contextlib.closing(self._snapshots):
                if self._latest:
                    self._latest.close()
                if self._keeper:
                    self._keeper.leave()

    def _make_keeper(self) -> None:
        say, device = self._runtime.session.say, _DEVICES.get(self._backend)
        unusable = device.why_unusable() if device else f"the back end is {self._backend}"
        self._unusable = unusable or ddp.why_unusable()
        if self._unusable:
            say(f"{self._unusable}, so a failure restarts every rank from its checkpoint")
        else:
            parts, say_once = state.parts_of(self._objects, "state"), functools.cache(say)
            self._keeper = StateKeeper(parts, self._snapshots, say_once)

    def _train_until_done(self, keeper: StateKeeper) -> object:
        generators = state.global_generators(self.generation.device.generators()).values()
        after_set_up = [(each, each.whole()) for each in generators]
        failure = None
        while True:
            try:
                return self.generation.run()
            except Interrupted:
                self._park(keeper, None)
            except StateLost:
                self._send(channel.RestartNeeded("no rank has the state, and `load` found none"))
            except InvalidInput:
                raise  # a mistake in the use of ftbus, which no recovery mends
            except Exception as error:
                self._park(keeper, failure := error)
            self._leave_group(keeper)
            self._wait_for_generation(failure)
            # An error's traceback holds all that the training function has built. A sharded model
            # is also a web of cycles, and its successor needs the room.
            failure = None
            if keeper.replica_step is None:
                gc.collect()
            for generator, saved in after_set_up:  # in case the job begins anew
                generator.load_whole(saved)

    def _park(self, keeper: StateKeeper, error: Exception | None) -> None:
        """Tell the wrapper before leaving the group, so that the plan is made meanwhile."""
        if self._runtime.steps.count and not keeper.has_trained:
            self._send(channel.RestartNeeded("the program's loop does not use job.steps"))
            return
        text = None
        if error and not self.generation.device.interrupted:
            text = describe_error(error)
            from_peer = isinstance(error, dist.DistError | ConnectionError)
            if not (from_peer or any(sign in text for sign in _PEER_ERRORS)):
                log.error("ftbus: the training function has raised", exc_info=error)
        save = self._runtime.callbacks.on_checkpoint
        can_save = save is not None and keeper.replica_step is not None
        self._send(channel.Parked(keeper.intact_step, can_save, text))

    def _leave_group(self, keeper: StateKeeper) -> None:
        try:
            self.generation.clean()
        except Exception as error:
            self._send(channel.RestartNeeded(f"cannot leave the group: {describe_error(error)}"))
        keeper.leave()

    def _wait_for_generation(self, failure: Exception | None) -> None:
        with self._runtime.suspend_hang_timer():
            while not isinstance(order := self._orders.get(), Generation):
                if isinstance(order, channel.Save):
                    self._send(channel.Saved(self._save_alone()))
                elif failure:
                    raise failure
                else:
                    self._runtime.session.say(f"no recovery will come: {order.reason}")
                    raise SystemExit(rules.PEER_FAILED)
        self.generation = order

    def _save_alone(self) -> str | None:
        """Call `on_checkpoint` with the state of the last finished step, and return any error."""
        save = self._runtime.callbacks.on_checkpoint
        if not (save and self._keeper) or (step := self._keeper.replica_step) is None:
            return "this rank has no intact state, or no on_checkpoint"
        self.generation.step, self.saves_alone = step, True
        try:
            self._keeper.roll_back()
            save()
        except Exception as error:
            log.exception("ftbus: on_checkpoint failed")
            return describe_error(error)
        finally:
            self.saves_alone = False
        return None

    def _send(self, message: channel.FromProgram, descriptor: int | None = None) -> None:
        if self._wrapper:
            self._wrapper.send(message, descriptor)

    # The listening thread.

    def _listen(self) -> None:
        assert self._wrapper
        with contextlib.suppress(EOFError, OSError):
            while True:
                order, descriptor = self._wrapper.receive()
                try:
                    self._obey(order, descriptor)
                except Exception as error:
                    self._send(channel.RestartNeeded(describe_error(error)))
        self._orders.put(channel.GiveUp("the wrapper has gone"))

    def _obey(self, order: channel.FromWrapper, descriptor: int | None) -> None:
        match order:
            case channel.KeptMemory(name) if descriptor is not None:
                self._snapshots.adopt(name, descriptor)
            case channel.Interrupt() if self._unusable:
                self._send(channel.RestartNeeded(self._unusable))
            case channel.Interrupt(cause=cause, at_step_end=True) if self._latest:
                self._latest.interrupt_at_step_end(cause)
            case channel.Interrupt() if self._latest:
                self._latest.interrupt()
            case channel.Join():
                if self._latest:
                    self._latest.interrupt()
                self._latest = self._new_generation(order, descriptor)
                self._orders.put(self._latest)
            case channel.Save() | channel.GiveUp():
                self._orders.put(order)

    def _new_generation(self, join: channel.Join, listener: int | None) -> Generation:
        device = Device if self._unusable else _DEVICES[self._backend]
        return Generation(
            self._program,
            join,
            device(self._backend, self._timeout),
            self._keeper,
            None if listener is None else socket.socket(fileno=listener),
            on_resumed=lambda step: self._send(channel.Resumed(step)),
        )
