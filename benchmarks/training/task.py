"""The job of every system: a million parameters, Adam, and batches that the step and rank fix."""

import json
import os
import time
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

RANKS = int(os.environ["BENCH_RANKS"])
FOLDER = Path(os.environ["BENCH_FOLDER"])  # in shared memory
TURN_STEPS = int(os.environ.get("BENCH_TURN_STEPS", "0"))
WIDTH, BATCH = 512, 32
FOR_EVER = 10**9


def build(sharded=False):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    model = torch.nn.Sequential(*(each for layer in layers for each in (layer, torch.nn.Tanh())))
    if sharded:
        for each in (*layers, model):
            fully_shard(each)
    return model, torch.optim.Adam(model.parameters(), lr=1e-3)


def loss(model, step, rank):
    generator = torch.Generator().manual_seed(step * RANKS + rank)
    inputs = torch.randn(BATCH, WIDTH, generator=generator)
    return (model(inputs) - inputs.sin()).square().mean()


def train_step(model, optimizer, step, rank):
    """With BENCH_TURN_STEPS, it waits for a byte from the benchmark before each turn's steps."""
    if TURN_STEPS and step % TURN_STEPS == 0:
        with (FOLDER / "turns").open("rb", buffering=0) as turns:
            turns.read(1)
    optimizer.zero_grad()
    loss(model, step, rank).backward()
    optimizer.step()


def mark_ready():
    """Say that this process has done its set-up, whether it has a rank or is a spare."""
    (FOLDER / f"ready-{os.getpid()}").touch()


def mark_step(rank, joined):
    """Say that a step is finished, in the group that this rank has been in since `joined`."""
    wrapper = int(os.environ.get("BENCH_WRAPPER", "0"))
    with (FOLDER / "steps").open("a") as steps:
        steps.write(json.dumps([time.monotonic(), rank, joined, os.getpid(), wrapper]) + "\n")


def save(model, optimizer, step):
    torch.save((step, model.state_dict(), optimizer.state_dict()), FOLDER / "draft")
    (FOLDER / "draft").replace(FOLDER / "checkpoint")


def load(model, optimizer):
    if not (FOLDER / "checkpoint").exists():
        return 0
    step, weights, moments = torch.load(FOLDER / "checkpoint")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    return step
