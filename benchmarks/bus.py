"""ftbus beside Redis Streams, JetStream and Mosquitto.

Publisher, server and subscribers are separate processes on loopback. Latency runs from just
before the publish call until the subscriber has decoded the event, on the shared monotonic clock.
The systems take turns at each measure, and the median round counts.
"""

import asyncio
import statistics
import time

from benchmarks.processes import child, find_program, scratch
from benchmarks.report import figure, heading, percentile
from benchmarks.systems import Ftbus, FtbusCurve, JetStream, Mosquitto, Redis

IN_FLIGHT = 256
ROUNDS = 3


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


def throughput(system, seconds=20):
    async def measure():
        async with system.publisher() as publish:
            return await flood(publish, seconds)

    with scratch() as folder, system.serve(folder):
        return asyncio.run(measure())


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
        async with system.publisher() as publish:

            async def one():
                await publish(time.monotonic())

            began, sending = time.monotonic(), []
            for number in range(events):
                await asyncio.sleep(began + number / rate - time.monotonic())
                sending.append(asyncio.create_task(one()))
            for task in sending:
                await task

    with (
        scratch() as folder,
        system.serve(folder),
        child(_subscribers, system, subscribers, events) as pipe,
    ):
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


def run():
    everyone = [Ftbus(), FtbusCurve(), Redis(), JetStream(), Mosquitto()]
    systems = [each for each in everyone if not each.needs or find_program(each.needs)]
    for each in everyone:
        if each not in systems:
            print(f"{each.needs} is not installed; run benchmarks/peers.sh")

    heading(f"Acknowledged events a second, {IN_FLIGHT} in flight, 20 s")
    rounds = [{each.name: throughput(each) for each in systems} for _ in range(ROUNDS)]
    rates = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
    for name, rate in rates.items():
        figure(name, f"{rate:,.0f}")
    for peer, times in ((Redis.name, 1.25), (JetStream.name, 5)):
        if peer in rates:
            ratio = rates["ftbus"] / rates[peer]
            figure(
                f"ftbus / {peer}", f"{ratio:.2f}", target=f"at least {times}", met=ratio >= times
            )

    heading("Publish to subscriber at 500 a second, p50 / p99")
    latency = _rounds(systems, (0.5, 0.99), subscribers=1, rate=500, events=2500)
    for name, (median, p99) in latency.items():
        figure(name, f"{median:.2f} / {p99:.2f} ms")
    if Redis.name in latency:
        ratios = [
            ours / theirs
            for ours, theirs in zip(latency["ftbus"], latency[Redis.name], strict=True)
        ]
        figure(
            "ftbus / Redis",
            "{:.2f} / {:.2f}".format(*ratios),
            target="at most 2",
            met=max(ratios) <= 2,
        )

    heading("Until the last of 256 subscribers has it, median")
    fan_out = _rounds(systems, (0.5,), subscribers=256, rate=8, events=48)
    for name, (median,) in fan_out.items():
        figure(name, f"{median:.1f} ms")
    if peers := [median for name, (median,) in fan_out.items() if not name.startswith("ftbus")]:
        ratio = min(peers) / fan_out["ftbus"][0]
        figure("best peer / ftbus", f"{ratio:.2f}", target="at least 2", met=ratio >= 2)
