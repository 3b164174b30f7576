"""The controllers and `status` with 65,536 nodes of 8 chips, beside the first release.

The broker, the reset controller and the built-in scheduler are processes of their own, and both
controllers have --act. This process stands in for the agents. Every chip has its own die id and
address, and one node in 200 has a chip that is already broken.

- Ready: from starting a controller alone until it has answered a fault. Memory is its peak by then.
- Stall: the longest that its event loop went without a turn, as timed by a ticker inside it.
- One fault: from a fault being stored until the controller's answer is, by the broker's clock.
- A storm: faults on 10,000 nodes, as fast as the broker takes them, and then the time until neither
  controller has anything more to publish. For a quarter of a core, each controller is stopped for
  75 ms in every 100.
- Commands are timed whole, with their output into a pipe. `top` runs as in `console.py`.

The first release gets a quarter of the fleet, since it needs about 20 KiB for each node, and the
same storm at full speed. FLEET_NODES=2048 makes a quick trial.
"""

import asyncio
import compileall
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import ftbus
from benchmarks.console import press_keys
from benchmarks.processes import FTBUS, ROOT, child, cpu_seconds, running, scratch
from benchmarks.report import figure, heading
from ftbus import catalog
from ftbus_agents.console.top.app import Top
from ftbus_agents.fleet.garbage import keep_collections_short
from tests.console.rig import fault
from tests.formats.released import Released

npu = catalog.npu

NODES = int(os.environ.get("FLEET_NODES", 65_536))
FEW_NODES = 1000
STORM = NODES * 10_000 // 65_536
# Each controller's command, and the event with which it answers a fault.
CONTROLLERS = {
    "reset controller": (("reset-controller", "--act"), {"RESET_DEFERRED", "RESET_REQUESTED"}),
    "scheduler": (("scheduler", "--act"), {"NODE_HELD"}),
}
# Runs `ftbus`, and prints each gap of more than 20 ms between two turns of its event loop.
_WITH_TICKER = """
import asyncio, runpy, time

async def tick():
    while True:
        before, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(0.01)
        if (gap := time.perf_counter() - before - 0.01) > 0.02:
            print("stall", gap, time.process_time() - cpu, flush=True)

async def beside_ticker(main):
    ticking = asyncio.create_task(tick())
    await main

asyncio.run = lambda main, run=asyncio.run: run(beside_ticker(main))
runpy.run_module("ftbus", run_name="__main__")
"""


def name_of(number):
    return f"n{number:05}"


def inventory(number):
    chips = [
        {
            "device": at, "logic_id": at, "card": at, "index_in_card": 0, "family": "910B",
            "model": "910B3", "die_id": os.urandom(20).hex(), "super_pod": number // 48,
            "ip": f"10.{at}.{number >> 8}.{number & 255}", "sdid": number * 8 + at,
            "reset_group": list(range(8)), "vnpus": [],
            "pci_address": f"{number:04x}:{0xC1 + at:02x}:00.0",
        }
        for at in range(8)
    ]  # fmt: skip
    payload = {
        "chips": chips, "state": "ready", "labels": {"rack": f"r{number // 16}"}, "cores": 192,
        "memory_mb": 2**21, "runs_jobs_as": "ml", "boot_id": os.urandom(16).hex(),
    }  # fmt: skip
    kind, node = npu.NPU_INVENTORY, name_of(number)
    return ftbus.Draft(kind.space, kind.name, node=node, condition="inventory", payload=payload)


def broken(number, device=0):
    """A fault that no reset mends, so that it pages."""
    return fault(name_of(number), device, "SeparateNPU", f"80E0180{device}")


async def send(bus, drafts):
    drafts = iter(drafts)
    while some := list(itertools.islice(drafts, 512)):
        await bus.send_batch(some)


class Controller:
    """A controller's process, with what it has logged since the last question."""

    def __init__(self, name, python, url, folder):
        self.name, (command, self.answer) = name, CONTROLLERS[name]
        path = Path(folder, f"{command[0]}.log")
        with path.open("w") as log:
            self.process = subprocess.Popen(
                [*python, "-c", _WITH_TICKER, *command, "--url", url], stdout=log, stderr=log
            )
        self._log = path.open()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def peak_mib(self):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

    def news(self):
        """Word its longest stall, how often it has stood down, and its cost so far."""
        lines = self._log.readlines()
        assert self.process.poll() is None, "".join(lines[-20:])
        stalls = [line.split()[1:3] for line in lines if line.startswith("stall ")]
        wall, cpu = (max((float(each[at]) for each in stalls), default=0.02) for at in (0, 1))
        return (
            f"{self.peak_mib():.0f} MiB, {cpu_seconds(self.process.pid):.1f} s of CPU so far,"
            f" longest stall {wall:.2f} s ({cpu:.2f} s of CPU),"
            f" stood down {sum('standing down' in line for line in lines)} times"
        )

    async def is_at_rest(self, for_s):
        """Whether it hardly runs, and not just because it waits for a core on a busy machine."""

        def times():
            threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
            rows = [path.read_text().split() for path in threads]
            return [sum(int(row[at]) for row in rows) / 1e9 for at in (0, 1)]

        before = times()
        await asyncio.sleep(for_s)
        ran, waited = (now - then for now, then in zip(times(), before, strict=True))
        return ran < 0.05 * for_s and waited < 0.6 * for_s


class Site:
    """A broker with a fleet, and the controllers that are running on it."""

    def __init__(self, stack, bus, folder, nodes):
        self.stack, self.bus, self.folder, self.nodes = stack, bus, folder, nodes
        self.controllers, self._first_storm = [], None
        self._unused = (number for number in range(nodes - 1, 0, -1) if number % 200)

    async def populate(self):
        await send(self.bus, map(inventory, range(self.nodes)))
        await send(self.bus, map(broken, range(0, self.nodes, 200)))

    async def start(self, name, python=(sys.executable,)):
        """Start a controller, and return how long it takes until it has answered a fault."""
        began = time.perf_counter()
        controller = Controller(name, python, self.bus.url, self.folder)
        self.controllers.append(self.stack.enter_context(contextlib.closing(controller)))
        await self.answers(controller)
        return time.perf_counter() - began

    async def answers(self, *controllers):
        """Raise a fault, and return how long each controller takes to answer."""
        node, times = name_of(next(self._unused)), {}
        async with self.bus.subscribe(f"node={node}") as events:
            raised = await self.bus.send(fault(node))
            while not all(each.answer & times.keys() for each in controllers):
                event = await anext(events)
                times.setdefault(event.name, (event.stored - raised.stored).total_seconds())
        return [min(times[name] for name in each.answer & times.keys()) for each in controllers]

    async def one_fault(self):
        await self.at_rest()
        samples = []
        for _ in range(15):
            samples.append(await self.answers(*self.controllers))
            await asyncio.sleep(0.05)
        return [statistics.median(each) for each in zip(*samples, strict=True)]

    async def at_rest(self, for_s=0.5):
        while not all(await asyncio.gather(*(each.is_at_rest(for_s) for each in self.controllers))):
            pass

    @contextlib.contextmanager
    def on_a_quarter_core(self):
        def throttle():
            while not over.is_set():
                self._signal(signal.SIGSTOP)
                time.sleep(0.075)
                self._signal(signal.SIGCONT)
                time.sleep(0.025)

        over, thread = threading.Event(), threading.Thread(target=throttle)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _signal(self, number):
        for each in self.controllers:
            each.process.send_signal(number)

    async def storm(self, label, nodes, devices, patience_s):
        if self._first_storm is None:
            await asyncio.sleep(4)  # the pages of earlier faults wait for a lull
            await self.at_rest()
            self._first_storm = (await self.bus.publish("bench.fleet.storm", "BEGUN")).seq
        for each in self.controllers:
            each.news()
        began = time.perf_counter()
        await send(self.bus, (broken(number, at) for number in nodes for at in devices))
        try:
            paused = self.bus.watch("name=AUTOMATION_PAUSED")
            async with asyncio.timeout(patience_s), paused as trip:
                while not trip.open:
                    await trip.changes()
                await self.at_rest(1.0)
            took = f"at rest after {time.perf_counter() - began - 1:.1f} s"
        except TimeoutError:
            took = f"not at rest after {patience_s} s"
        alarms = "name=AUTOMATION_PAUSED|OPERATOR_NEEDED"
        async with self.bus.subscribe(alarms, start=self._first_storm, follow=False) as events:
            said = Counter([event.name async for event in events])
        trips, pages = said["AUTOMATION_PAUSED"], said["OPERATOR_NEEDED"]
        figure(label, f"{took}; since the first storm began: {trips} trips, {pages:,} pages")
        for each in self.controllers:
            figure(f"  {each.name}", each.news())

    async def command(self, *arguments, label="", ftbus=FTBUS):
        began, before = time.perf_counter(), os.times()
        command = [*ftbus, *arguments, "--url", self.bus.url]
        await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
        took, cpu = time.perf_counter() - began, sum(os.times()[2:4]) - sum(before[2:4])
        figure(f"ftbus {' '.join(arguments)}{label}", f"{took:.2f} s, {cpu:.2f} s of CPU")

    async def start_both(self, python=(sys.executable,)):
        for name in CONTROLLERS:
            took = await self.start(name, python)
            await self.at_rest()
            figure(f"{name}: ready", f"{took:.1f} s, {self.controllers[-1].news()}")
        for each, took in zip(self.controllers, await self.one_fault(), strict=True):
            figure(f"{each.name}: one new fault, median", f"{1000 * took:.1f} ms")


@contextlib.asynccontextmanager
async def site(title, nodes):
    heading(f"{title}, {nodes:,} nodes")
    with scratch() as folder, contextlib.ExitStack() as stack:
        url = f"ipc://{folder}/broker.sock"
        stack.enter_context(running(*FTBUS, "serve", "--listen", url, "--data", folder))
        async with ftbus.connect(url, timeout=None) as bus:
            made = Site(stack, bus, folder, nodes)
            await made.populate()
            yield made


async def measure_small():
    async with site("A small fleet", FEW_NODES) as small:
        await small.start_both()


async def measure_large():
    async with site("A large fleet", NODES) as large:
        await large.start_both()
        await large.command("status")
        await large.command("node", "list", name_of(17))
        with large.on_a_quarter_core():
            label = f"a fault on each of {STORM:,} nodes, on a quarter of a core"
            await large.storm(label, range(STORM), [1], 45)
        await large.command("status", label=", in that storm")
        await large.command("status", "--json", label=", in that storm")
        with child(_watch_top, large.bus.url) as top:
            await asyncio.to_thread(top.recv)
            top.send("the storm begins")
            label = "then seven more on each, at full speed"
            await large.storm(label, range(STORM), [0, *range(2, 8)], 45)
            await asyncio.to_thread(top.recv)


def _watch_top(pipe, url):
    async def main():
        async with ftbus.connect(url) as bus:
            app, began = Top(bus), time.perf_counter()
            async with app.run_test(size=(80, 24)):
                while len(app.screen.query_one("#map").cells) < NODES:
                    await asyncio.sleep(0.01)
                figure(
                    "top: until the whole fleet is shown", f"{time.perf_counter() - began:.1f} s"
                )
                pipe.send("shown")
                await asyncio.to_thread(pipe.recv)
                await press_keys(app, "while the next storm comes in")

    keep_collections_short()  # as the command does
    asyncio.run(main())
    pipe.send("done")


async def measure_released(released):
    async with site("The first release", NODES // 4) as old:
        await old.start_both(released.python)
        await old.command("status", ftbus=released.ftbus)
        await old.storm(f"a fault on each of {STORM:,} nodes", range(STORM), [1], 15)


def run() -> None:
    with scratch() as folder:
        released = Released(Path(folder))
        (released.folder / "sitecustomize.py").unlink()  # it would slow the release down
        for source in (ROOT / "ftbus", ROOT / "agents", released.folder):
            compileall.compile_dir(source, quiet=1)  # as an installation does
        asyncio.run(measure_small())
        asyncio.run(measure_large())
        asyncio.run(measure_released(released))
