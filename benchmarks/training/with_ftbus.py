"""Recovers in place through `job.recover`. The arguments are `ddp` or `fsdp`, and a time-out."""

import signal
import sys
import time

import task

import ftbus

kind, hang_timeout = sys.argv[1], float(sys.argv[2])
state = task.build() if kind == "ddp" else ()


def train(job):
    joined = time.monotonic()
    if kind == "ddp":
        model, optimizer, steps = job.ddp(state[0]), state[1], job.steps(task.FOR_EVER)
    else:
        model, optimizer = task.build(sharded=True)
        steps = job.steps(task.FOR_EVER, state=[model, optimizer])
    for step in steps:
        task.train_step(model, optimizer, step, job.rank)
        task.mark_step(job.rank, joined)


signal.signal(signal.SIGUSR2, lambda *_: time.sleep(task.FOR_EVER))  # a hang in the program's code
with ftbus.guard(hang_timeout=hang_timeout) as job:
    task.mark_ready()
    job.recover(train, state=state)
