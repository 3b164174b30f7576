"""Trains with FSDP2. When a rank dies, its shard comes back from a snapshot in shared memory.

    FTBUS_JOB=fit torchrun --nproc-per-node 4 --no-python \
        ftbus run --recover -- python examples/recover_fsdp.py FOLDER [STEPS]

It runs on CPUs with gloo. On Ascend, import torch_npu and move the batches.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ftbus

folder = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000


def train(job):  # called anew after each failure
    # A sharded model belongs to its process group, so it is built here.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    for each in (model[0], model[2], model):
        fully_shard(each)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments}

    def load():
        finished = [int(each.parent.name) for each in folder.glob("*/.metadata")]
        if not finished:
            return None
        dcp.load(saved := state(), checkpoint_id=folder / str(max(finished)))
        set_state_dict(
            model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"]
        )
        return max(finished)

    for step in job.steps(steps, state=[model, optimizer], load=load):
        if step % 10 == 0:
            print(f"rank {job.rank} is at step {step}, in process {os.getpid()}", flush=True)
        if step and step % 50 == 0:
            dcp.save(state(), checkpoint_id=folder / str(step))
        generator = torch.Generator().manual_seed(step * job.size + job.rank)
        inputs = torch.randn(64, 8, generator=generator)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :4].sin()).square().mean().backward()
        optimizer.step()
    return sum(each.full_tensor().sum().item() for each in model.parameters())


with ftbus.guard(hang_timeout=60) as job:
    total = job.recover(train)

if job.rank == 0:
    print(f"the weights add up to {total!r}")
dist.destroy_process_group()
