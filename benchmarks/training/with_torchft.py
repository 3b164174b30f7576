"""Recovers through torchft. The arguments are `default` or `tuned`, and the count of spares.

Each rank is a replica group. A spare has done its set-up, and starts the moment that a rank dies.
The quorum needs all ranks, since the other systems do not shrink the job either. The gradients go
through `manager.allreduce`, because torchft 0.2.0's DDP asserts when a sum fails.
"""

import multiprocessing.connection
import os
import signal
import sys
import time
from datetime import timedelta

import prefork
import task
import torch
import torch.distributed as dist
from torchft import Manager, Optimizer, ProcessGroupGloo
from torchft._torchft import LighthouseServer
from torchft.checkpointing.pg_transport import PGTransport

tuned, spares = sys.argv[1] == "tuned", int(sys.argv[2])
LIGHTHOUSE = "127.0.0.1:29510"
# Its own default for a collective is 60 s, which a survivor would wait out.
COLLECTIVE_TIMEOUT = timedelta(seconds=1 if tuned else 3)
TIMEOUT = timedelta(seconds=10)


def serve_lighthouse():
    # The untuned values are those of the torchft_lighthouse command.
    tick_ms, join_ms, heartbeat_ms = (10, 100, 500) if tuned else (100, 60_000, 5000)
    _server = LighthouseServer(
        bind=LIGHTHOUSE,
        min_replicas=task.RANKS,
        join_timeout_ms=join_ms,
        quorum_tick_ms=tick_ms,
        heartbeat_timeout_ms=heartbeat_ms,
    )
    signal.pause()


def make_manager(model, optimizer, rank, store):
    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    group = ProcessGroupGloo(timeout=COLLECTIVE_TIMEOUT)
    return Manager(
        pg=group,
        min_replica_size=task.RANKS,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        load_state_dict=load,
        checkpoint_transport=PGTransport(group, timeout=TIMEOUT, device=torch.device("cpu")),
        use_async_quorum=False,  # so that a spare takes part in its first step
        init_sync=False,
        timeout=TIMEOUT,
        replica_id=f"rank{rank}",
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
    )


def train(vacancies):
    model, inner = task.build()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    task.mark_ready()
    rank = os.read(vacancies, 1)[0]
    manager = make_manager(model, inner, rank, store)
    optimizer, quorum, joined = Optimizer(manager, inner), None, None
    while True:
        optimizer.zero_grad()  # which waits for the quorum, and heals
        if quorum != manager._quorum_id:
            quorum, joined = manager._quorum_id, time.monotonic()
        step = manager.current_step()
        task.loss(model, step, rank).backward()
        gradients = [each.grad for each in model.parameters()]
        flat = torch.nn.utils.parameters_to_vector(gradients)
        manager.allreduce(flat).wait()
        torch.nn.utils.vector_to_parameters(flat, gradients)
        optimizer.step()
        if manager.current_step() > step:
            task.mark_step(rank, joined)


prefork.start(serve_lighthouse)
vacancies, announce = os.pipe()
alive = {prefork.start(train, vacancies).sentinel for _ in range(task.RANKS + spares)}
os.write(announce, bytes(range(task.RANKS)))
while alive:
    alive.remove(multiprocessing.connection.wait(alive)[0])
    os.write(announce, bytes([int(os.environ["BENCH_VICTIM"])]))
