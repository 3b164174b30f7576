"""What a job of 16,384 ranks on 2,048 nodes costs the bus, and how long that takes.

The ranks and nodes are those of tests/workload/large_job.py: real sessions, agents' node sockets
and spools, with no chips and no programs. They share a few processes, and so this machine's cores,
which in a real cluster would be 2,048 machines. So the broker's CPU time says more than the wall
time does. The spools are in memory for the same reason, and the broker's store is on disk.

The floor is one event that every node is sent, and that every node answers with one event.
`BENCH_NODES` sets another number of nodes.
"""

import asyncio
import contextlib
import os
import tempfile
import time
from pathlib import Path

import ftbus
from benchmarks.processes import child, scratch
from benchmarks.report import figure, heading
from ftbus.broker.server import embedded_server
from ftbus.events.catalog import npu
from ftbus.events.catalog.scheduling import JOB_EVACUATE, Evacuation
from tests.support.cluster import Cluster
from tests.support.waiting import until
from tests.workload import large_job
from tests.workload.large_job import JOB, BusWork, Rank

CHIPS = 8
NODES_PER_PROCESS = 256
PATIENCE_S = 600


async def commands(pipe):
    while True:
        yield await asyncio.to_thread(pipe.recv)


def serve(pipe, folder, store):
    """The broker. Asked for a count of events, it gives its work once it has stored so many."""

    async def main():
        async with embedded_server(store, [Cluster(folder).url], timeout_s=PATIENCE_S) as server:
            serving, work = asyncio.create_task(server.run()), BusWork(server.broker)
            pipe.send(None)
            began = time.process_time()
            async for name, count in commands(pipe):
                await until(lambda: work.stored[name] >= count, PATIENCE_S)  # noqa: B023
                cpu_s = time.process_time() - began
                pipe.send((work.stored, work.deliveries, work.requests.total(), cpu_s))
                work.reset()
                began = time.process_time()
            await serving

    large_job.raise_file_limit()
    asyncio.run(main())


class Host:
    """Some of the nodes, with their ranks. Each method returns once its ranks are through."""

    def __init__(self, cluster, numbers, size):
        self.cluster, self.numbers, self.size = cluster, numbers, size
        self.stack, self.nodes, self.ranks, self.answered = contextlib.AsyncExitStack(), [], [], 0

    async def all(self, condition):
        for rank in self.ranks:
            await until(lambda: condition(rank), PATIENCE_S)  # noqa: B023

    async def start_nodes(self):
        def answer(node):
            node.spool.publish(ftbus.Draft("site.floor.test", "PONG"))
            self.answered += 1

        names = [f"n{number}" for number in self.numbers]
        nodes = large_job.nodes_without_chips(self.cluster, names)
        self.nodes = await self.stack.enter_async_context(nodes)
        self.floor = [
            asyncio.create_task(node.bus.follow("name=PING", lambda _, n=node: answer(n), 600, 60))
            for node in self.nodes
        ]

    async def start_ranks(self, attempt, recovers):
        self.ranks = [
            Rank(self.cluster, f"n{node}", attempt, node * CHIPS + chip, self.size, recovers)
            for node in self.numbers
            for chip in range(CHIPS)
        ]
        await self.stack.enter_async_context(large_job.running(self.ranks))
        await until(lambda: large_job.sharing(self.nodes) == 2 * len(self.ranks), PATIENCE_S)

    async def pinged(self):
        await until(lambda: self.answered == len(self.nodes), PATIENCE_S)

    async def time_out(self):
        self.ranks[-1].is_suspended = True
        for rank in self.ranks:
            rank.time_out()
        await self.all(lambda rank: rank.heard["ROLL_DISMISSED"])

    async def crash(self):
        for rank in self.ranks:
            rank.crash()
        await self.all(lambda rank: rank.has_recovered)

    async def ended(self, status):
        await self.all(lambda rank: rank.status is not None)
        assert {rank.status for rank in self.ranks} == {status}


def host(pipe, folder, numbers, size):
    async def main():
        hosted = Host(Cluster(folder), numbers, size)
        async for method, *arguments in commands(pipe):
            pipe.send(await getattr(hosted, method)(*arguments))

    large_job.raise_file_limit()
    with large_job.patience():
        asyncio.run(main())


def run() -> None:
    count = int(os.environ.get("BENCH_NODES", "2048"))
    size = count * CHIPS
    heading(f"A job of {size:,} ranks on {count:,} nodes")
    with (
        scratch() as store,
        tempfile.TemporaryDirectory(prefix="ftbus-", dir="/dev/shm") as folder,
        contextlib.ExitStack() as stack,
    ):
        cluster = Cluster(folder)
        broker = stack.enter_context(child(serve, folder, Path(store)))
        broker.recv()
        parts = [range(count)[at:][:NODES_PER_PROCESS] for at in range(0, count, NODES_PER_PROCESS)]
        hosts = [stack.enter_context(child(host, folder, part, size)) for part in parts]
        bus = stack.enter_context(ftbus.connect_blocking(cluster.url, timeout=PATIENCE_S))

        def measure(title, command, last_event, cause=None):
            began = time.monotonic()
            for each in hosts:
                each.send(command)
            if cause:
                bus.send(cause)
            for each in hosts:
                each.recv()
            broker.send(last_event)
            stored, deliveries, requests, cpu_s = broker.recv()
            took_s = time.monotonic() - began
            bindings = stored.pop("RANK_BOUND", 0) + stored.pop("RANK_LEFT", 0)
            if title:
                figure(title, f"{took_s:.1f} s; the broker's CPU {cpu_s:.2f} s")
                counts = f"{stored.total():,} events, {bindings:,} of bindings"
                figure("", f"{counts}, {deliveries:,} deliveries, {requests:,} requests")

        measure(None, ("start_nodes",), ("none", 0))
        measure("the start", ("start_ranks", "1", False), ("RANK_BOUND", size))
        measure("the floor", ("pinged",), ("PONG", count), ftbus.Draft("site.floor.test", "PING"))
        measure("a roll call, every rank timing out", ("time_out",), ("ROLL_DISMISSED", 1))
        fault = npu.Fault(device=0, code="80E18005", level="RestartNPU")
        hit = npu.NPU_FAULT.draft(fault, node="n0", job=JOB, attempt="1", condition="fault/0")
        measure("an abort", ("ended", 75), ("RANK_LEFT", size), hit)
        measure("the next attempt's start", ("start_ranks", "2", True), ("RANK_BOUND", size))
        measure("a recovery, every rank crashing", ("crash",), ("JOB_RECOVERED", 1))
        order = Evacuation(reason="a reset", deadline=time.time() + PATIENCE_S)
        evacuate = JOB_EVACUATE.draft(order, job=JOB, attempt="2")
        measure("a checkpoint, and the job's end", ("ended", 76), ("RANK_LEFT", size), evacuate)
