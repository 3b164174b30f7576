"""The job of `ftbus demo --recover`: DDP and Adam on CPUs, under `job.recover`.

    python -m ftbus_agents.drills.training --dir DIR [--steps N]

It trains for N steps, or else until DIR/finish exists, and never saves a checkpoint. Each process
leaves a file in DIR/ready after its set-up. Rank 0 writes DIR/started once the job is under way,
and at the end DIR/result.json, with the count of steps and a digest of the weights.
"""

import argparse
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ftbus

_WIDTH, _BATCH = 128, 32
_UNDER_WAY_STEP = 20
_PAUSE_S = 0.05  # in each step of a job with no end, so that it leaves the cores to the demo


def all_agree(vote: bool) -> bool:
    votes = torch.tensor(int(vote))
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return bool(votes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dir", type=Path, required=True, help="a folder that all ranks share")
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    folder: Path = arguments.dir

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh(), torch.nn.Linear(_WIDTH, _WIDTH)
    )
    optimizer = torch.optim.Adam(model.parameters())

    def train(job: ftbus.Job) -> int:
        ddp = job.ddp(model)
        for step in job.steps(arguments.steps or sys.maxsize):
            if not arguments.steps:
                time.sleep(_PAUSE_S)
                if all_agree((folder / "finish").exists()):
                    break
            if step == _UNDER_WAY_STEP and job.is_saver:
                (folder / "started").touch()
            seed = step * dist.get_world_size() + dist.get_rank()
            inputs = torch.randn(_BATCH, _WIDTH, generator=torch.Generator().manual_seed(seed))
            optimizer.zero_grad()
            (ddp(inputs) - inputs.sin()).square().mean().backward()
            optimizer.step()
        return job.step

    with ftbus.guard() as job:
        (folder / "ready").mkdir(parents=True, exist_ok=True)
        (folder / "ready" / str(os.getpid())).touch()
        steps = job.recover(train, state=[model, optimizer])
    if job.is_saver:
        weights = repr([each.tolist() for each in model.parameters()])
        result = {"steps": steps, "weights": hashlib.sha256(weights.encode()).hexdigest()}
        (folder / "result.json").write_text(json.dumps(result) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
