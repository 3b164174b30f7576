"""Recovers through NVRx's in-process restart. The arguments are as for with_torchft.py.

Spares are its inactive ranks. It hands over no state, so rank 0 saves each step in shared memory.
"""

import os
import sys
import time
from datetime import timedelta

import prefork
import task
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess import rank_assignment
from torch.nn.parallel import DistributedDataParallel

tuned, spares = sys.argv[1] == "tuned", int(sys.argv[2])
PORT = int(os.environ["MASTER_PORT"])
# Its abort frees a rank from NCCL but not from gloo, whose default would have one wait 30 minutes.
COLLECTIVE_TIMEOUT = timedelta(seconds=1 if tuned else 3)
INTERVALS = (
    "monitor_thread_interval", "monitor_process_interval", "heartbeat_interval",
    "progress_watchdog_interval", "last_call_wait", "termination_grace_time",
)  # fmt: skip


class AbortGloo(inprocess.abort.Abort):
    """What NVRx's own abort does, less its look-up of the CUDA back end."""

    def __call__(self, state):
        if dist.is_initialized():
            dist.destroy_process_group()
        return state


def train(model, optimizer, store, wrapper: inprocess.CallWrapper = None):
    rank, store = int(os.environ["RANK"]), dist.PrefixStore(str(wrapper.iteration), store)
    dist.distributed_c10d._world.group_count = 0  # a group that failed to connect has used a name
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=task.RANKS, timeout=timedelta(seconds=10)
    )
    joined, first = time.monotonic(), task.load(model, optimizer)
    ddp = DistributedDataParallel(model)
    dist.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT)
    for step in range(first, task.FOR_EVER):
        wrapper.ping()
        task.train_step(ddp, optimizer, step, rank)
        task.mark_step(rank, joined)
        if rank == 0:
            with wrapper.atomic():
                task.save(model, optimizer, step + 1)


def work(number):
    os.environ.update(RANK=str(number), WORLD_SIZE=str(task.RANKS + spares))
    model, optimizer = task.build()
    store = dist.TCPStore("127.0.0.1", PORT, task.RANKS + spares, is_master=number == 0)
    wrap = inprocess.Wrapper(
        store_kwargs={"port": PORT + 1},
        abort=AbortGloo(),
        rank_assignment=inprocess.Compose(
            rank_assignment.MaxActiveWorldSize(task.RANKS), rank_assignment.FillGaps()
        ),
        **dict.fromkeys(INTERVALS if tuned else (), timedelta(seconds=0.1)),
    )
    task.mark_ready()
    wrap(train)(model, optimizer, store)


for number in range(task.RANKS + spares):
    prefork.start(work, number)
while True:
    os.wait()  # a zombie would look alive to its monitor
