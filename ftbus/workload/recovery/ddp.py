"""DistributedDataParallel whose sums do not depend on when it was made, and can be interrupted."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ftbus.workload.guard_runtime import GuardRuntime
from ftbus.workload.recovery.devices.device import Device
from ftbus.workload.stragglers.timer import StepTimer

_PRIVATE_CALLS = (
    (DistributedDataParallel, "_build_params_for_reducer"),
    (DistributedDataParallel, "_remove_autograd_hooks"),
    (torch.distributed.Reducer, "_push_all_rebuilt_params"),
    (torch.distributed.Reducer, "_rebuild_buckets"),
)


def why_unusable() -> str | None:
    """Return which private call is missing, if one is."""
    missing = [f"{owner.__name__}.{it}" for owner, it in _PRIVATE_CALLS if not hasattr(owner, it)]
    return f"this PyTorch has no {missing[0]}" if missing else None


class FixedBucketDDP(DistributedDataParallel):  # type: ignore[misc]
    """This DDP has its final buckets from its first step on.

    Plain DDP lays its buckets out anew after its first backward pass. That changes the order of
    the sums, so the first step after a recovery would round otherwise than in an undisturbed run.
    Here the layout is made at once, from the last parameter to the first, which is about the order
    in which gradients come.
    """

    timer: StepTimer | None = None

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        self.reducer._push_all_rebuilt_params()
        self.reducer._rebuild_buckets()

    def _sync_buffers(self) -> None:
        """Time the broadcast before a forward pass, where ranks wait for a peer's slow input."""
        if self.timer is None:
            return super()._sync_buffers()  # type: ignore[no-any-return]
        self.timer.__enter__()
        try:
            super()._sync_buffers()
        finally:
            self.timer.leave(ends_step=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the timer and the hook, which belong to this group and cannot be pickled."""
        return {**super().__getstate__(), "timer": None, "_comm_hooks": []}

    def _build_params_for_reducer(self) -> tuple[list[Any], list[bool]]:
        parameters, sparse = super()._build_params_for_reducer()
        if self.find_unused_parameters:  # DDP then reverses them itself, and keeps its buckets
            return parameters, sparse
        return parameters[::-1], sparse[::-1]


def wrap(
    model: torch.nn.Module,
    options: dict[str, Any],
    runtime: GuardRuntime,
    device: Device | None = None,
    on_last_gradient: Callable[[], None] = lambda: None,
) -> DistributedDataParallel:
    """Wrap a model. `on_last_gradient` is called before any peer can have the step's last sum."""
    # These pay for the hook. One saves the copy back from the buckets. The other is DDP's default
    # size, but naming it saves the extra bucket of 1 MiB that would come first.
    options = {"gradient_as_bucket_view": True, "bucket_cap_mb": 25, **options}
    ddp = (DistributedDataParallel if why_unusable() else FixedBucketDDP)(model, **options)
    share = 1 / ddp.process_group.size()
    all_reduce = (device or Device(torch.distributed.get_backend(), None)).all_reduce
    runtime.compare_with(torch.distributed.get_process_group_ranks(ddp.process_group), chosen=False)
    timer = runtime.start_timing()
    if isinstance(ddp, FixedBucketDDP):
        ddp.timer = timer

    def on_summed(summed: Any) -> Any:
        # On a chip this runs at once, but on a stream that follows the sum, as the timer needs.
        timer.leave()
        return summed.value()

    def average_gradients(group: Any, bucket: torch.distributed.GradBucket) -> Any:
        if not bucket.is_last():
            return all_reduce(bucket.buffer().mul_(share), group)
        # The rank's own work on this step ends here. From now on it waits for its peers.
        timer.__enter__()
        on_last_gradient()
        return all_reduce(bucket.buffer().mul_(share), group).then(on_summed)

    # DDP takes no return annotation but its own, which mypy cannot check without PyTorch.
    del average_gradients.__annotations__["return"]
    ddp.register_comm_hook(ddp.process_group, average_gradients)
    return ddp
