"""Imitates torch_npu on the CPU, and ends the process if a call is out of the documented order.

Its "hccl" is gloo under another name. The order is stop_device, restart_device,
reinit_process_group for each group, and only then a new group. The calls go to $NPU_CALLS.
"""

import os
import threading
import types

import torch
import torch.distributed as dist

_state = "running"
_groups = 0  # that have communicators
_queued = False  # an update has been issued, and no event has confirmed it
_generator = torch.Generator()


def _require(condition, rule):
    if not condition:
        _note(f"VIOLATION: {rule}")
        os._exit(99)


def _note(call):
    with open(os.environ["NPU_CALLS"], "a") as file:  # noqa: PTH123
        file.write(f"{os.getpid()} {call}\n")


def _create(store, rank, size, timeout):
    global _state, _groups
    _require(os.environ.get("TORCH_HCCL_ASYNC_ERROR_HANDLING") == "0", "the watchdog is on")
    _require("RANK_TABLE_FILE" not in os.environ, "the rank table may name a failed chip")
    _require(_state != "stopped", "a group is made on a stopped device")
    _require(_state == "running" or not _groups, "a group is made beside dead communicators")
    _note("connect")
    group = dist.ProcessGroupGloo(store, rank, size, timeout)
    _state, _groups = "running", _groups + 1
    return group


def _stop_device(device_id):
    global _state
    _require(device_id == 5, "it is another rank's chip")
    _require(_state != "stopped", "the device is stopped twice")
    _require(not _queued, "the device is stopped in an update")
    _state = "stopped"
    _note("stop")
    return int(os.environ.get("NPU_STOP_STATUS", 0))


def _restart_device(device_id, rebuild_all_resources=False, disable_tensor_unsafe_check=False):
    global _state
    _require(_state == "stopped" and device_id == 5, "the device is restarted, and was not stopped")
    _require(not rebuild_all_resources or disable_tensor_unsafe_check, "the state is made unsafe")
    _state = "restarted"
    _note("restart")


def _reinit_process_group(group=None, rebuild_link=True):
    global _groups
    _require(_state == "restarted", "a group is reinitialised before the device is restarted")
    _require(rebuild_link, "the links to the dead rank are resumed")
    _require(group in dist.distributed_c10d._world.pg_map, "the group is already destroyed")
    _groups -= 1
    _note("reinit")


def _current_device():
    """Like the real one, it belongs to a thread."""
    return 5 if threading.current_thread() is threading.main_thread() else 0


class _Event:
    def record(self):
        if _state == "stopped":
            raise RuntimeError("FORCE STOP")

    def synchronize(self):
        global _queued
        _queued = False


def run_update():
    """The program calls this where its update would reach the chip."""
    global _queued
    _require(_state == "running", "an update runs on a stopped device")
    _queued = True


dist.Backend.register_backend("hccl", _create, devices=["cpu"])
npu = types.SimpleNamespace(
    __name__="torch_npu.npu",
    stop_device=_stop_device,
    restart_device=_restart_device,
    current_device=_current_device,
    Event=_Event,
    get_rng_state=_generator.get_state,
    set_rng_state=_generator.set_state,
)
distributed = types.SimpleNamespace(reinit_process_group=_reinit_process_group)
