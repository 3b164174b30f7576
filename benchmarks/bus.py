"""ftbus beside Redis Streams, JetStream and Mosquitto.

Publisher, server and subscribers are separate processes on loopback. Latency runs from just
before the publish call until the subscriber has decoded the event, on the shared monotonic clock.
The systems take turns at each measure, and the median round counts.

"Redis at its best" is whole pipelines over a Unix socket, with no subscriber. There each system
awaits one group of events before it makes the next, and making them is part of the time.
"""

import asyncio
import contextlib
import statistics
import time
from functools import partial

from benchmarks.processes import child, find_program, scratch
from benchmarks.report import figure, heading, percentile
from benchmarks.systems import Ftbus, FtbusCurve, FtbusUnix, JetStream, Mosquitto, Redis, RedisUnix

IN_FLIGHT = 256
LARGE_BATCH = 4096
ROUNDS = 3
FLOOD_S = 2.5
GROUPS_S = 1.5
PACED_EVENTS = 800
FANNED_EVENTS = 20


async def flood(publish, seconds, in_flight=IN_FLIGHT):
    """Acknowledged events a second."""
    began, count = time.monotonic(), 0

    async def worker():
        nonlocal count
        while (now := time.monotonic()) < began + seconds:
            await publish(now)
            count += 1

    await asyncio.gather(*(worker() for _ in range(in_flight)))
    return count / (time.monotonic() - began)


async def _throughput(system):
    async with system.publisher() as publish:
        return await flood(publish, FLOOD_S)


async def _rate_in_groups(writer, size):
    async with writer() as write:
        await write(size)
        return size * await flood(lambda _: write(size), GROUPS_S, in_flight=1)


def _in_turns(measures):
    """Run each coroutine function in turn, for some rounds, and give each one's median."""
    rounds = [{name: asyncio.run(each()) for name, each in measures.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(one[name] for one in rounds) for name in measures}
    for name, rate in rates.items():
        figure(name, f"{rate:,.0f}")
    return rates


def _compare(figures, ours, theirs, *, at_least):
    if theirs in figures:
        ratio = figures[ours] / figures[theirs]
        target = f"at least {at_least}"
        figure(f"{ours} / {theirs}", f"{ratio:.2f}", target=target, met=ratio >= at_least)


def _subscribers(pipe, system, count, events):
    """Sends "ready", and then for each event how long the last subscriber waited for it."""

    async def main():
        delays, arrivals, ready, done = {}, 0, asyncio.Semaphore(0), asyncio.Event()

        def received(sent):
            nonlocal arrivals
            delays[sent] = time.monotonic() - sent
            arrivals += 1
            if arrivals == count * events:
                done.set()

        tasks = []
        for _ in range(count):
            tasks.append(asyncio.create_task(system.subscribe(ready.release, received)))
            await ready.acquire()
        pipe.send("ready")
        await done.wait()
        pipe.send(list(delays.values()))
        await asyncio.gather(*tasks)

    asyncio.run(main())


def delays(system, subscribers, rate, events):
    async def paced():
        async with getattr(system, "lone_publisher", system.publisher)() as publish:

            async def one():
                await publish(time.monotonic())

            began, sending = time.monotonic(), []
            for number in range(events):
                await asyncio.sleep(began + number / rate - time.monotonic())
                sending.append(asyncio.create_task(one()))
            for task in sending:
                await task

    with child(_subscribers, system, subscribers, events) as pipe:
        pipe.recv()
        asyncio.run(paced())
        return pipe.recv()[events // 10 :]  # the first tenth warms up


def _rounds(systems, shares, **load):
    rounds = [{each.name: delays(each, **load) for each in systems} for _ in range(ROUNDS)]
    return {
        each.name: [
            1000 * statistics.median(percentile(one[each.name], share) for one in rounds)
            for share in shares
        ]
        for each in systems
    }


def rates(systems):
    heading(f"Acknowledged events a second, {IN_FLIGHT} in flight")
    found = _in_turns({each.name: partial(_throughput, each) for each in systems})
    _compare(found, Ftbus.name, Redis.name, at_least=2)
    _compare(found, Ftbus.name, JetStream.name, at_least=5)


def redis_at_its_best(ours, redis):
    for size in (IN_FLIGHT, LARGE_BATCH):
        heading(f"Redis at its best: events a second, in groups of {size:,} over a Unix socket")
        writers = {
            "gathered publish": ours.gathering,
            "send_batch": ours.batching,
            "Redis": redis.pipelining,
            "Redis without asyncio": redis.pipelining_without_asyncio,
        }
        if size == LARGE_BATCH:
            del writers["gathered publish"]
        found = _in_turns(
            {name: partial(_rate_in_groups, each, size) for name, each in writers.items()}
        )
        for peer in ("Redis", "Redis without asyncio"):
            for name, times in (("gathered publish", 1), ("send_batch", 2)):
                if name in found:
                    _compare(found, name, peer, at_least=times)


def latencies(systems):
    heading("Publish to subscriber at 500 a second, p50 / p99")
    found = _rounds(systems, (0.5, 0.99), subscribers=1, rate=500, events=PACED_EVENTS)
    for name, (median, p99) in found.items():
        figure(name, f"{median:.2f} / {p99:.2f} ms")
    for ours, theirs in ((Ftbus.name, Redis.name), (FtbusUnix.name, RedisUnix.name)):
        if theirs in found:
            median, p99 = (a / b for a, b in zip(found[ours], found[theirs], strict=True))
            ratios = f"{median:.2f} / {p99:.2f}"
            figure(f"{ours} / {theirs}", ratios, target="p50 at most 1", met=median <= 1)


def fan_out(systems):
    heading("Until the last of 256 subscribers has it, median")
    found = _rounds(systems, (0.5,), subscribers=256, rate=10, events=FANNED_EVENTS)
    for name, (median,) in found.items():
        figure(name, f"{median:.1f} ms")
    if peers := [median for name, (median,) in found.items() if not name.startswith("ftbus")]:
        ratio = min(peers) / found["ftbus"][0]
        figure("best peer / ftbus", f"{ratio:.2f}", target="at least 2", met=ratio >= 2)


@contextlib.contextmanager
def _serving(*kinds):
    """Start the server of each system that is installed, on an empty store."""
    with contextlib.ExitStack() as stack:
        systems = [kind() for kind in kinds if not kind.needs or find_program(kind.needs)]
        for each in systems:
            stack.enter_context(each.serve(stack.enter_context(scratch())))
        yield systems


def run():
    over_tcp, over_unix = (Ftbus, FtbusCurve, Redis, JetStream, Mosquitto), (FtbusUnix, RedisUnix)
    for kind in over_tcp:
        if kind.needs and not find_program(kind.needs):
            print(f"{kind.needs} is not installed; run benchmarks/peers.sh")
    with _serving(*over_tcp) as systems:
        rates(systems)
    if find_program(Redis.needs):
        with _serving(*over_unix) as systems:
            redis_at_its_best(*systems)
    with _serving(*over_tcp) as systems, _serving(*over_unix) as local_systems:
        latencies(systems + local_systems)
        fan_out(systems)
