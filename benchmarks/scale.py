"""The broker with 10,000 clients, and with 5 million stored events.

The clients are real SDK connections over TCP, in a few processes, each with a filter for its own
job or node. The large store is filled through the SDK, with 4,096 nodes and a new job every 1,000
events. The two stores are measured in turns, as are brokers with and without the clients, and the
median round counts.
"""

import asyncio
import contextlib
import itertools
import resource
import statistics
import time

from benchmarks.bus import flood
from benchmarks.processes import child, cpu_percent, cpu_seconds, resident_mib, scratch
from benchmarks.report import figure, heading
from benchmarks.systems import PAYLOAD, Ftbus

CLIENTS = 10_000
CLIENT_PROCESSES = 8
STORES = (500_000, 5_000_000)
ROUNDS = 5


def _idle_clients(pipe, system, numbers):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            for number in numbers:
                bus = await stack.enter_async_context(system.connect())
                wanted = f"job=job-{number}" if number % 2 else f"node=n{number}"
                await stack.enter_async_context(bus.subscribe(wanted))
            pipe.send("ready")
            await asyncio.Event().wait()

    asyncio.run(main())


def _cost_of_an_event_us(system, broker, idle_percent):
    async def measure():
        async with system.publisher() as publish:
            before, began = cpu_seconds(broker.pid), time.monotonic()
            rate = await flood(publish, 5)
            busy = (cpu_seconds(broker.pid) - before) / (time.monotonic() - began)
            return 1e6 * (busy - idle_percent / 100) / rate

    return asyncio.run(measure())


def many_clients():
    heading(f"{CLIENTS:,} connected clients, each with its own filter")
    system = Ftbus()
    with scratch() as folder, system.serve(folder) as broker, contextlib.ExitStack() as stack:
        shares = [range(first, CLIENTS, CLIENT_PROCESSES) for first in range(CLIENT_PROCESSES)]
        for share in shares:
            stack.enter_context(child(_idle_clients, system, share)).recv()
        percent, memory = cpu_percent(15, broker.pid), resident_mib(broker.pid)
        figure("broker's memory", f"{memory:.0f} MiB", target="under 400", met=memory < 400)
        figure("broker's CPU, of a core", f"{percent:.1f}%", target="under 25", met=percent < 25)
        lone_broker = stack.enter_context((lone := Ftbus()).serve(stack.enter_context(scratch())))
        rounds = [
            (
                _cost_of_an_event_us(lone, lone_broker, 0),
                _cost_of_an_event_us(system, broker, percent),
            )
            for _ in range(ROUNDS)
        ]
        alone, crowded = map(statistics.median, zip(*rounds, strict=True))
        figure(
            "broker's CPU for an event that none matches, alone / now",
            f"{alone:.1f} / {crowded:.1f} µs",
            target="no growth, within 20%",
            met=crowded < 1.2 * alone,
        )


def _fleet_publisher(bus, numbers):
    def publish(_):
        number = next(numbers)
        place = {"node": f"n{number * 7919 % 4096}", "job": f"job-{number // 1000}"}
        return bus.publish("site.bench.load", "BENCH_FAULT", "error", payload=PAYLOAD, **place)

    return publish


async def _fill(system, count):
    async with system.connect() as bus:
        publish = _fleet_publisher(bus, itertools.count())

        async def worker():
            for _ in range(count // 1000):
                await publish(None)

        await asyncio.gather(*(worker() for _ in range(1000)))


async def _history_s(system):
    async with system.connect() as bus:
        began = time.monotonic()
        for job in range(0, 400, 20):
            async with bus.subscribe(f"job=job-{job}", start="first", follow=False) as events:
                assert len([event async for event in events]) == 1000
        return (time.monotonic() - began) / 20


async def _rate(system):
    async with system.connect() as bus:
        return await flood(_fleet_publisher(bus, itertools.count(10**9)), 2)


def _measure_store(folder):
    system, began = Ftbus(), time.monotonic()
    with system.serve(folder) as broker:
        return {
            "restart, ms": 1000 * (time.monotonic() - began),
            "one job's 1,000 events, ms": 1000 * asyncio.run(_history_s(system)),
            "events a second": asyncio.run(_rate(system)),
            "memory, MiB": resident_mib(broker.pid),
        }


def long_history():
    heading("{1:,} stored events against {0:,}".format(*STORES))
    with scratch() as small, scratch() as large:
        for folder, count in zip((small, large), STORES, strict=True):
            with (system := Ftbus()).serve(folder):
                asyncio.run(_fill(system, count))
        rounds = [(_measure_store(small), _measure_store(large)) for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        few, many = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        worse = few / many if name == "events a second" else many / few
        figure(name, f"{many:,.1f} against {few:,.1f}", target="within 20%", met=worse <= 1.2)


def run():
    many_clients()
    long_history()
