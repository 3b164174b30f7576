"""Frees a rank from HCCL, through torch_npu. No NPU has run this; see docs/reference/recovery.md.

The order is Huawei's for a replaced rank: `stop_device`, `restart_device`, and then
`reinit_process_group` on each group. Huawei goes on with those groups. Here they are destroyed and
made anew, so that survivors and replacements run the same set-up.
"""

import datetime
import importlib
import operator
import os
import socket
import threading
from typing import Any

import torch
import torch.distributed as dist

from ftbus.workload.recovery.devices.device import Device
from ftbus.workload.recovery.devices.gloo import GlooDevice
from ftbus.workload.restart.channel import Join

# HCCL's watchdog ends the process at a failed collective. Older releases read the second name.
_WATCHDOG = ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "HCCL_ASYNC_ERROR_HANDLING")
_CALLS = ("npu.stop_device", "npu.restart_device", "distributed.reinit_process_group")
# An update that takes longer than this waits for a collective, and will never end.
_UPDATE_S = 5.0


class HcclDevice(GlooDevice):
    """One generation's HCCL groups. Its store, and any gloo groups beside them, are as for gloo."""

    def __init__(self, backend: str, timeout: datetime.timedelta | None) -> None:
        super().__init__(backend, timeout)
        self._torch_npu = importlib.import_module("torch_npu")
        self._npu = self._torch_npu.npu
        self._index: int | None = None  # of the chip, which only the program's thread can tell
        self._updater: int | None = None  # the thread that is in an update
        self._stop_status: int | None = None
        self._changed = threading.Condition()

    @classmethod
    def why_unusable(cls) -> str | None:
        torch_npu = importlib.import_module("torch_npu")
        for name in _CALLS:
            try:
                operator.attrgetter(name)(torch_npu)
            except AttributeError:
                return f"this torch_npu has no {name}"
        for name in _WATCHDOG:
            if os.environ.get(name, "0") != "0":
                return f"{name} is not 0, so HCCL's watchdog would end the survivors"
        return super().why_unusable()

    def interrupt(self) -> None:
        self.interrupted = True
        with self._changed:
            # Stopping the chip in an update would tear the state of every survivor at once.
            if self._updater == threading.get_ident():
                self._updater = None
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._updater is None, _UPDATE_S)
            if self._index is not None and self._stop_status is None:
                self._stop_status = 1  # unless the call returns
                self._stop_status = self._npu.stop_device(self._index) or 0
        super().interrupt()

    def clean(self) -> None:
        if self._index is not None:
            if self._stop_status:
                raise RuntimeError(f"stop_device({self._index}) has failed")
            # The chip is healthy, so its tensors stay. A rebuild would mark them all as unsafe.
            self._npu.restart_device(self._index)
            for group, (backend, _) in list(dist.distributed_c10d._world.pg_map.items()):
                if "hccl" in backend:
                    self._torch_npu.distributed.reinit_process_group(group, rebuild_link=True)
        super().clean()

    def reconnect(self, join: Join, listener: socket.socket | None) -> Any:
        os.environ.update(dict.fromkeys(_WATCHDOG, "0"))
        # A rank table would go on naming a chip that has failed. HCCL can meet at the store alone.
        os.environ.pop("RANK_TABLE_FILE", None)
        with self._changed:
            self.check()
            self._index = self._npu.current_device()
        return super().reconnect(join, listener)

    def _hand_over_waits(self) -> None:
        """On a chip, `Work.wait` orders the calling thread's stream, so no other may call it."""

    def all_reduce(self, gradients: torch.Tensor, group: Any) -> Any:
        return Device.all_reduce(self, gradients, group)

    def begin_update(self) -> None:
        # The host runs ahead of the chip, which may yet get stuck in the sum of the gradients.
        self._synchronize()
        with self._changed:
            self.check()
            self._updater = threading.get_ident()

    def end_update(self) -> None:
        self._synchronize()
        with self._changed:
            if self._stop_status is not None:  # the update was not waited for, and may be torn
                self.check()
            self._updater = None
            self._changed.notify_all()

    def _synchronize(self) -> None:
        event = self._npu.Event()
        event.record()
        event.synchronize()

    def generators(self) -> list[Any]:
        return [self._npu]
