"""Two DDP ranks. The process that starts as rank 1 has slow input. The file `stop` ends them."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ftbus

folder, mode = Path(sys.argv[1]), sys.argv[2]
is_slow = os.environ["FTBUS_RANK"] == "1"
# Batch norm has buffers, so the peer waits in the forward pass, and not for the gradients.
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(job):
    ddp = job.ddp(model)
    for _ in job.steps(10**6) if mode == "recover" else range(10**6):
        time.sleep(0.3 if is_slow else 0.01)
        optimizer.zero_grad()
        ddp(torch.randn(8, 4)).sum().backward()
        optimizer.step()
        stop = torch.tensor(float((folder / "stop").exists()))
        dist.all_reduce(stop)
        if stop:
            return


with ftbus.guard() as job:
    if mode == "recover":
        job.recover(train, state=[model, optimizer], swap_slow=True)
    else:
        dist.init_process_group("gloo", rank=job.rank, world_size=job.size)
        train(job)
        dist.destroy_process_group()
