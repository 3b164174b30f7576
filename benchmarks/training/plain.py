"""An ordinary program, which knows of no recovery. Its argument says how it trains.

`checkpointed` is DDP that saves each step and resumes from there. `ddp` and `fsdp` save nothing,
and nor does `tuned-ddp`, which has the options that `job.ddp` gives by default.
"""

import sys
import time

import task
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

kind = sys.argv[1]
dist.init_process_group("gloo")
rank, joined = dist.get_rank(), time.monotonic()
model, optimizer = task.build(sharded=kind == "fsdp")
first = task.load(model, optimizer)
options = {"gradient_as_bucket_view": True, "bucket_cap_mb": 25} if kind == "tuned-ddp" else {}
wrapped = model if kind == "fsdp" else DistributedDataParallel(model, **options)
task.mark_ready()
for step in range(first, task.FOR_EVER):
    task.train_step(wrapped, optimizer, step, rank)
    task.mark_step(rank, joined)
    if kind == "checkpointed" and rank == 0:
        task.save(model, optimizer, step + 1)
