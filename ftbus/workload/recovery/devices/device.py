"""The operations that recovery needs of a back end."""

import datetime
import itertools
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ftbus.workload.restart.channel import Join

T = TypeVar("T")

_groups_made = itertools.count()


class Interrupted(BaseException):
    """Unwinds the training function. It is no `Exception`, so that the program lets it pass."""


class Device:
    """A rank's device and process groups, for the length of one generation.

    This class only connects, as a program would without ftbus. A subclass can be interrupted.
    """

    def __init__(self, backend: str, timeout: datetime.timedelta | None) -> None:
        self.interrupted = False
        self._backend = backend
        self._timeout = timeout or dist.default_pg_timeout

    @classmethod
    def why_unusable(cls) -> str | None:
        """Return what keeps this class from working in this process, if anything does."""
        return None

    @property
    def tensor_device(self) -> torch.device:
        """Where a tensor must be for the group to send it."""
        return torch.device(dist.Backend.backend_capability[self._backend][0])

    def interrupt(self) -> None:
        """Free the program's thread from its peers, and make it raise. Any thread may call it."""
        self.interrupted = True

    def clean(self) -> None:
        """Drop the groups and their pending work, once the interrupted program has stopped."""

    def reconnect(self, join: Join, listener: socket.socket | None) -> Any:
        """Make the default process group, and return its store."""
        store = self._open_store(join, listener)
        # A launcher's store outlives a group, and its old keys would lead to dead addresses.
        repeats = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        turn = next(_groups_made) if join.port is None else 0
        store = dist.PrefixStore(f"ftbus/{repeats}/{join.generation}/{turn}", store)
        dist.init_process_group(
            self._backend, store=store, rank=join.rank, world_size=join.size, timeout=self._timeout
        )
        return store

    def _open_store(self, join: Join, listener: socket.socket | None) -> Any:
        if join.size == 1:
            return dist.HashStore()
        if join.port is None:
            return next(dist.rendezvous("env://", join.rank, join.size, timeout=self._timeout))[0]
        return dist.TCPStore(
            join.host,
            join.port,
            is_master=join.rank == 0,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener and listener.detach(),
        )

    def close(self) -> None:
        """Leave the groups to the program, which has finished."""

    def check(self) -> None:
        if self.interrupted:
            raise Interrupted

    def wait_on_host(self, call: Callable[[], T]) -> T:
        """Make a blocking call that does not use the chip, such as one to the store."""
        return call()

    def all_reduce(self, gradients: torch.Tensor, group: Any) -> Any:
        """Start to sum a DDP bucket, and return the future of the sum."""
        work = dist.all_reduce(gradients, group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def begin_update(self) -> None:
        """Raise, or else let the update of the weights that now begins run to its end."""
        self.check()

    def end_update(self) -> None:
        """Return once the device has finished the update."""

    def count_collectives(self) -> int | None:
        """Return how many the default group has begun, or None if the back end does not tell."""
        try:
            backend = dist.group.WORLD._get_backend(self.tensor_device)
            return int(backend._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return None

    def generators(self) -> list[Any]:
        """Return the modules whose `get_rng_state` is state, besides `torch` itself."""
        return []
