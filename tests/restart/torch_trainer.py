"""A PyTorch program that knows nothing of ftbus. Rank 1 kills itself once, at step 5."""

import os
import signal
import sys
from pathlib import Path

preloaded = "torch._dynamo" in sys.modules

import numpy  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
seeds = f"{torch.initial_seed()} {numpy.random.randint(2**31)}"
os.write(1, f"started {rank} {preloaded} {seeds}\n".encode())  # one write, or the ranks' lines mix
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
batches = torch.utils.data.DataLoader(torch.rand(40, 4), batch_size=4, num_workers=1)
for step, batch in enumerate(batches):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
    if (rank, step) == (1, 5) and (kills := len(list(folder.glob("killed-*")))) < 2:
        (folder / f"killed-{kills}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
os.write(1, f"finished {rank}\n".encode())
dist.destroy_process_group()
