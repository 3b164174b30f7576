"""Trains with DDP. When a rank dies, the others keep their memory and give it the state.

    FTBUS_JOB=fit torchrun --nproc-per-node 4 --no-python \
        ftbus run --recover -- python examples/recover_ddp.py CHECKPOINT [STEPS]

It runs on CPUs with gloo. On Ascend, import torch_npu and move the model and the batches.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ftbus

checkpoint = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000

# A standby runs this set-up too, so it must need neither a rank nor a process group.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
state = [model, optimizer, schedule]


def save():
    if job.is_saver:  # rank 0, or one survivor if the job cannot go on
        draft = checkpoint.with_suffix(".new")
        torch.save((job.step, [each.state_dict() for each in state]), draft)
        draft.replace(checkpoint)


def load():
    if not checkpoint.exists():
        return None
    step, saved = torch.load(checkpoint)
    for each, its_state in zip(state, saved, strict=True):
        each.load_state_dict(its_state)
    return step


def train(job):  # called anew after each failure
    ddp = job.ddp(model)
    for step in job.steps(steps):
        if step % 100 == 0:
            print(f"rank {job.rank} is at step {step}, in process {os.getpid()}", flush=True)
            save()
        generator = torch.Generator().manual_seed(step * job.size + job.rank)
        inputs = torch.randn(64, 8, generator=generator)
        optimizer.zero_grad()
        (ddp(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        schedule.step()
    save()


with ftbus.guard(hang_timeout=60, on_checkpoint=save) as job:
    job.recover(train, state=state, load=load)

if job.rank == 0:
    print(f"the weights add up to {sum(each.sum().item() for each in model.parameters())!r}")
dist.destroy_process_group()
