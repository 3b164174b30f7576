"""How quickly `top`, `status` and `explain` answer with 4,096 nodes, at rest and in a flood.

The broker is a process of its own. Each node has 8 chips and a job, and one in 20 has a fault.
`top` runs headless at 80x24. A key's time is from posting it to the first frame drawn after the
cursor has moved. In the flood, another process publishes as fast as the broker takes it: one event
in ten opens or closes a fault, and the rest are plain. `status` and `explain` are timed as whole
commands.
"""

import asyncio
import itertools
import subprocess
import time

from textual import events

import ftbus
from benchmarks.processes import FTBUS, child, running, scratch
from benchmarks.report import figure, heading, milliseconds, percentile
from ftbus import catalog
from ftbus_agents.console.top.app import Top
from tests.console.rig import allocation, fault, inventory, send

NODES = [f"n{number:04}" for number in range(4096)]
KEYS = 100
TARGET_S = 0.25


def run() -> None:
    heading(f"The console, with {len(NODES):,} nodes")
    with scratch() as folder:
        url = f"ipc://{folder}/broker.sock"
        with running(*FTBUS, "serve", "--listen", url, "--data", folder):
            asyncio.run(_populate(url))
            _time_command("status", url)
            with child(_flood, url) as flooder:
                flooder.recv()
                asyncio.run(_measure_top(url, flooder))
            _time_command(f"explain --node {NODES[0]}", url)


def _time_command(command, url):
    began = time.perf_counter()
    subprocess.run([*FTBUS, *command.split(), "--url", url], check=True, capture_output=True)
    figure(f"ftbus {command}", f"{time.perf_counter() - began:.2f} s")


async def _populate(url):
    async with (
        ftbus.connect(url, timeout=None) as bus,
        ftbus.connect(url, role="controller") as controller,
    ):
        await send(bus, *map(inventory, NODES), *map(fault, NODES[::20]))
        await send(controller, *(allocation(node, f"job-{node[:4]}", range(8)) for node in NODES))


async def _measure_top(url, flooder):
    async with ftbus.connect(url) as bus:
        app, began = Top(bus), time.perf_counter()
        async with app.run_test(size=(80, 24)):
            while len(app.screen.query_one("#map").cells) < len(NODES):
                await asyncio.sleep(0.01)
            figure("top: until the whole fleet is shown", f"{time.perf_counter() - began:.2f} s")
            report_keys(await time_keys(app), "at rest")
            flooder.send("begin")
            first, began = await bus.publish("a.b.c", "BEGUN"), time.perf_counter()
            report_keys(await time_keys(app), "in the flood")
            last = await bus.send(fault(NODES[1], 7))
            rate = (last.seq - first.seq) / (time.perf_counter() - began)
            figure("the flood", f"{rate:,.0f} events/s")
            while all(getattr(row, "seq", 0) != last.seq for row in _rows(app)):
                await asyncio.sleep(0.01)
            delay = bus.now() - last.stored.timestamp()
            figure("top: until a fault is shown, in the flood", f"{delay:.2f} s")


def _rows(app):
    return app.screen.query_one("#open").cells


async def time_keys(app):
    grid, samples = app.screen.query_one("#map"), []
    for _ in range(KEYS):
        # From when the key is due, so that a stall before it is posted counts too.
        due = time.perf_counter() + 0.05
        await asyncio.sleep(0.05)
        before, drawn = grid.selected.name, asyncio.Event()
        app.post_message(events.Key("right", None))
        while grid.selected.name == before:
            await asyncio.sleep(0.001)
        grid.call_after_refresh(drawn.set)
        await drawn.wait()
        samples.append(time.perf_counter() - due)
    return samples


def report_keys(samples, when):
    met = percentile(samples, 0.99) < TARGET_S
    figure(f"top: a key, {when}", milliseconds(samples), target="p99 under 250 ms", met=met)


def _flood(pipe, url):
    async def main():
        noise = [ftbus.Draft("site.flood.test", "NOISE")] * 450
        recovery = catalog.npu.Recovery(device=1, code="80E18005")
        async with ftbus.connect(url) as bus:
            nodes = itertools.cycle(NODES)
            while True:
                opened = await send(bus, *(fault(next(nodes), 1) for _ in range(50)), *noise)
                closing = (catalog.npu.NPU_RECOVERED.closing(e, recovery) for e in opened[:50])
                await send(bus, *closing, *noise)

    pipe.send("ready")
    pipe.recv()
    asyncio.run(main())
