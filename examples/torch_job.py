"""Trains a small model. It stops when a chip fails, and checkpoints before a planned reset.

    FTBUS_JOB=fit torchrun --nproc-per-node 2 examples/torch_job.py CHECKPOINT [STEPS]

It runs on CPUs with gloo. On Ascend, import torch_npu, use "hccl", and move the tensors.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ftbus

checkpoint = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
done = 0


def save():
    if dist.get_rank() == 0:
        draft = checkpoint.with_suffix(".new")
        torch.save({"done": done, "model": model.state_dict()}, draft)
        draft.replace(checkpoint)


def train(step):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    inputs = torch.randn(64, 8)
    model.zero_grad()
    (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean().backward()
    for weights in model.parameters():
        dist.all_reduce(weights.grad)
        weights.data -= 0.01 * weights.grad / dist.get_world_size()


with ftbus.guard(on_checkpoint=save) as job:
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        done = saved["done"]
        job.resumed(done)
    while done < steps:
        train(done)
        done += 1
        if done % 50 == 0:
            save()
        job.progress()  # before a planned reset, this calls save() and exits with 76
    save()

if dist.get_rank() == 0:
    print(f"trained for {done} steps")
dist.destroy_process_group()
