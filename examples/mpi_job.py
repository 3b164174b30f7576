"""Estimates pi with MPI. It stops when a chip fails, and checkpoints before a planned reset.

FTBUS_JOB=pi mpiexec -n 4 python examples/mpi_job.py CHECKPOINT [STEPS]
"""

import json
import random
import sys
from pathlib import Path

from mpi4py import MPI

import ftbus

DARTS = 20_000
world = MPI.COMM_WORLD
checkpoint = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"steps": 0, "hits": 0}


def save():
    if world.rank == 0:
        draft = checkpoint.with_suffix(".new")
        draft.write_text(json.dumps(state))
        draft.replace(checkpoint)


with ftbus.guard(on_checkpoint=save) as job:
    for step in range(state["steps"], steps):
        throw = random.Random(step * world.size + world.rank).random
        hits = sum(throw() ** 2 + throw() ** 2 < 1 for _ in range(DARTS))
        state = {"steps": step + 1, "hits": state["hits"] + world.allreduce(hits)}
        if step % 10 == 9:
            save()
        job.progress()  # before a planned reset, this calls save() and exits with 76
    save()

if world.rank == 0:
    print("pi is about", 4 * state["hits"] / (DARTS * world.size * state["steps"]))
