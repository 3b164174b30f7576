"""How soon a slow rank is named, how often a healthy one is, and what the timing costs a step.

Each rank is a guarded process on its own node, behind a real agent and broker. Its work is a sleep
with 3% of noise, and its collective is a barrier of named pipes. A rank is named once a watcher of
the bus has its RANK_SLOW. The healthy steps are those of eight jobs that run side by side, since
shorter steps would be taken together, and so be fewer chances for a false alarm.
"""

import asyncio
import bisect
import json
import os
import sys
import time
import timeit

import ftbus
from benchmarks.reaction import cluster_of
from benchmarks.report import figure, heading
from tests.support.cluster import history
from tests.support.waiting import until

NODES = ("n0", "n1", "n2", "n3")
WORK_S = 0.03
ONSET = 40  # the healthy steps before a rank slows
SLOW_STEPS = 45
RANK = f"""
import json, os, random, sys, time
import ftbus

folder, steps, factor = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
with ftbus.guard() as job:
    pipes = [os.open(f"{{folder}}/{{rank}}", os.O_RDWR) for rank in range(job.size)]
    ends = []
    for step in range(steps):
        slowed = factor if job.rank == 1 and step >= {ONSET} else 1
        time.sleep({WORK_S} * random.gauss(1, 0.03) * slowed)
        with job.waiting():
            if job.rank:
                os.write(pipes[0], b".")
                os.read(pipes[job.rank], 1)
            else:
                for pipe in pipes[1:]:
                    os.read(pipes[0], 1)
                for pipe in pipes[1:]:
                    os.write(pipe, b".")
        job.progress()
        ends.append(time.monotonic())
    with open(f"{{folder}}/ends-{{job.rank}}", "w") as file:
        json.dump(ends, file)
"""


def start(cluster, job, size, steps, factor):
    (folder := cluster.folder / job).mkdir()
    for rank in range(size):
        os.mkfifo(folder / str(rank))
    variables = {"FTBUS_JOB": job, "FTBUS_WORLD_SIZE": str(size)}
    return [
        cluster.spawn(
            *(sys.executable, "-c", RANK, folder, str(steps), str(factor)),
            env=variables | {"FTBUS_URL": cluster.node_url(node), "FTBUS_RANK": str(rank)},
        )
        for rank, node in enumerate(NODES[:size])
    ]


async def finished(ranks):
    await until(lambda: all(rank.popen.poll() is not None for rank in ranks), timeout=300)
    assert not any(rank.popen.returncode for rank in ranks), ranks[0].output


async def steps_until_named(cluster, bus, job, size, factor):
    """Count the slow steps that had begun when the rank was named, or return None if it was not."""

    async def named_at(events):
        await anext(events)
        return time.monotonic()

    async with bus.subscribe(f"job={job},name=RANK_SLOW,rank=1") as events:
        naming = asyncio.create_task(named_at(events))
        await finished(start(cluster, job, size, ONSET + SLOW_STEPS, factor))
        if naming.cancel():
            return None
    ends = json.loads((cluster.folder / job / "ends-1").read_text())
    return bisect.bisect(ends, naming.result()) + 1 - ONSET


async def measure(cluster, trials, jobs, steps):
    async with cluster.connect() as bus:
        for name, size, factor, count in (("15% slow", 4, 1.15, trials), ("13 times", 2, 13, 1)):
            taken = [
                await steps_until_named(cluster, bus, f"slow-{size}-{at}", size, factor)
                for at in range(count)
            ]
            figure(
                f"Steps until named: one of {size} ranks, {name}",
                ", ".join("never" if each is None else str(each) for each in taken),
                target="within 30",
                met=all(each is not None and 0 < each <= 30 for each in taken),
            )
        names = [f"healthy-{at}" for at in range(jobs)]
        await finished([rank for job in names for rank in start(cluster, job, 2, steps, 1)])
        alarms = await history(bus, f"job={'|'.join(names)},name=RANK_SLOW")
        timings = await history(bus, f"job={'|'.join(names)},name=RANK_TIMED")
    total = f"{jobs * steps:,} healthy steps"
    figure(f"False alarms in {total}", len(alarms), target="none", met=not alarms)
    figure(f"RANK_TIMED events in {total}, of {jobs} jobs", len(timings))


def cost_of_timing(cluster):
    def step():
        with job.waiting():
            pass
        job.progress()

    with ftbus.guard(url=cluster.node_url("n0"), job="cost", rank=0) as job:
        seconds = min(timeit.repeat(step, number=100_000, repeat=3)) / 100_000
    figure("A step's job.waiting() and job.progress()", f"{seconds * 1e6:.2f} µs")


def run(trials=5, jobs=8, steps=1250):
    heading("Slow ranks")
    with cluster_of(*NODES) as cluster:
        asyncio.run(measure(cluster, trials, jobs, steps))
        cost_of_timing(cluster)
