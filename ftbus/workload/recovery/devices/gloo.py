"""Frees a rank from gloo, which has no working abort.

Cutting the group's connections fails most of its work. But gloo does not wake a transfer that is
half done, nor a rank that waits to be dialled, and those sleep on until the group's time-out. So
the program's thread never waits inside gloo where that can be helped. DDP waits for a future that
`interrupt` can complete. These are handed to other threads for as long as `job.recover` runs:
connecting; `Work.wait`, through which FSDP, ZeRO and the program's own collectives wait; and DDP's
check and broadcast of a model, which wait in C++.
"""

import contextlib
import datetime
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ftbus.workload.recovery.devices.device import Device
from ftbus.workload.recovery.devices.sockets import GroupSockets, is_gloo_connection
from ftbus.workload.recovery.devices.waits import InterruptibleCalls
from ftbus.workload.restart.channel import Join

T = TypeVar("T")


class GlooDevice(Device):
    """One generation's gloo groups and store, their sockets, and the waits for them."""

    def __init__(self, backend: str, timeout: datetime.timedelta | None) -> None:
        super().__init__(backend, timeout)
        self._calls = InterruptibleCalls()
        self._sockets = GroupSockets()
        self._groups: list[Any] = []  # each ProcessGroupGloo, with those that the program makes
        self._sums: dict[Any, Any] = {}  # the work behind each future that DDP waits for
        self._left_behind: list[Any] = []  # the work that DDP has stopped waiting for
        self._undo = contextlib.ExitStack()

    @classmethod
    def why_unusable(cls) -> str | None:
        if not hasattr(getattr(dist.distributed_c10d, "_world", None), "group_count"):
            return "this PyTorch has no distributed_c10d._world.group_count"
        for name in ("_verify_params_across_processes", "_broadcast_coalesced"):
            if not hasattr(dist, name):
                return f"this PyTorch has no distributed.{name}"
        return None

    def interrupt(self) -> None:
        super().interrupt()
        self._sockets.cut()
        self._calls.interrupt()
        for future in list(self._sums):
            self._left_behind.append(self._settle(future))

    def clean(self) -> None:
        self._undo.close()
        self._sockets.cut()  # again, for those that were still connecting
        if dist.is_initialized():
            dist.destroy_process_group()
        # Groups are named by this counter. One that failed to connect has used up a name, and
        # this rank would never meet a replacement, which counts from 0.
        dist.distributed_c10d._world.group_count = 0
        threading.Thread(target=self._outlive_work, name="ftbus-old-group", daemon=True).start()

    def _outlive_work(self) -> None:
        """Hold the old groups until their work has ended, since a destructor would wait for it."""
        self._calls.join()
        for work in filter(None, self._left_behind):
            with contextlib.suppress(RuntimeError):
                work.wait()
        for group in self._groups:
            # A barrier first waits for the work before it, even for work that nobody waits for.
            # It gives up at one that fails, which is gone by the second.
            for _ in range(2):
                with contextlib.suppress(RuntimeError):
                    group.barrier().wait()
        self._left_behind.clear()
        self._groups.clear()

    def reconnect(self, join: Join, listener: socket.socket | None) -> Any:
        connect = dist.ProcessGroupGloo.__init__

        def connect_interruptibly(group: Any, *arguments: Any, **options: Any) -> None:
            with self._sockets.opened_in_block(is_gloo_connection):
                self._calls.call(lambda: connect(group, *arguments, **options))
            self._groups.append(group)

        self._replace(dist.ProcessGroupGloo, "__init__", connect_interruptibly)
        self._hand_over_waits()
        self._hand_over_model_sync()
        # Each new default group wraps this hook once more, to prefix a traceback with the rank.
        hook = sys.excepthook
        store = super().reconnect(join, listener)
        self._undo.callback(_restore_excepthook, hook, sys.excepthook)
        return store

    def _hand_over_waits(self) -> None:
        wait = dist.Work.wait

        def wait_interruptibly(work: Any, *arguments: Any, **options: Any) -> Any:
            if work.is_completed():
                return wait(work, *arguments, **options)
            return self._calls.call(lambda: wait(work, *arguments, **options))

        self._replace(dist.Work, "wait", wait_interruptibly)

    def _hand_over_model_sync(self) -> None:
        verify, broadcast = dist._verify_params_across_processes, dist._broadcast_coalesced

        def verify_interruptibly(*arguments: Any, **options: Any) -> Any:
            return self._calls.call(lambda: verify(*arguments, **options))

        def broadcast_interruptibly(
            process_group: Any, tensors: list[Any], *arguments: Any, **options: Any
        ) -> None:
            # A thread that is left behind must not write into a model that has been restored.
            with torch.inference_mode(False):  # that thread is not in the program's mode
                copies = [each.detach().clone() for each in tensors]
            self._calls.call(lambda: broadcast(process_group, copies, *arguments, **options))
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.detach().copy_(copy)

        self._replace(dist, "_verify_params_across_processes", verify_interruptibly)
        self._replace(dist, "_broadcast_coalesced", broadcast_interruptibly)

    def _replace(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        self._undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, method)

    def _open_store(self, join: Join, listener: socket.socket | None) -> Any:
        port = str(join.port or os.environ.get("MASTER_PORT"))
        open_store = super()._open_store
        with self._sockets.opened_in_block(lambda each: str(each.getpeername()[1]) == port):
            return self._calls.call(lambda: open_store(join, listener))

    def close(self) -> None:
        self._undo.close()
        threading.Thread(target=self._calls.join, name="ftbus-old-group", daemon=True).start()

    def wait_on_host(self, call: Callable[[], T]) -> T:
        return self._calls.call(call)

    def all_reduce(self, gradients: torch.Tensor, group: Any) -> Any:
        work = group.allreduce([gradients])
        summed, settled = work.get_future(), torch.futures.Future()

        def result(_: object) -> torch.Tensor:
            if not summed.done():
                raise RuntimeError("the sum of the gradients was interrupted")
            return summed.value()[0]

        outcome = settled.then(result)
        self._sums[settled] = work
        summed.add_done_callback(lambda _: self._settle(settled))
        self.check()
        return outcome

    def _settle(self, future: Any) -> Any:
        """Complete a future, unless another thread just has, and return its work if so."""
        if (work := self._sums.pop(future, None)) is not None:
            future.set_result(None)
        return work


def _restore_excepthook(original: Any, wrapped: Any) -> None:
    if sys.excepthook is wrapped:
        sys.excepthook = original
