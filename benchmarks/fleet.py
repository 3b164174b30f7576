"""The controllers and `status` with 65,536 nodes of 8 chips, beside the first release.

The broker, the reset controller and the built-in scheduler are processes of their own, and both
controllers have --act. This process stands in for the agents. Every chip has its own die id and
address, and one node in 200 has a chip that is already broken.

FLEET_PARTS names the parts to run, with commas. By default it is all of them:

- calm. Ready: from starting a controller alone until it has answered a fault. Memory is its peak.
  A stall is the longest that its event loop went without a turn, as timed by a ticker inside it.
  One fault: from a fault being stored until the controller's answer is, by the broker's clock,
  beside the same on 1,000 nodes. Commands are timed whole.
- storm. A fault on each of 10,000 nodes, as fast as the broker takes them, and the time until
  neither controller has anything more to publish. Each controller gets a quarter of a core: it is
  stopped for 75 ms in every 100. Meanwhile `top` runs as in `console.py`.
- flood. Eight faults on each of those nodes, with the controllers at full speed.
- busy. A rank is bound to nearly every chip, in jobs of 1,024 ranks. The new faults hit such jobs.
- released. The first release gets a quarter of the fleet, since it needs about 20 KiB for each
  node, and the storm at full speed.

FLEET_NODES=2048 makes a quick trial.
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
from benchmarks.console import report_keys, time_keys
from benchmarks.processes import FTBUS, ROOT, child, cpu_seconds, running, scratch
from benchmarks.report import figure, heading
from ftbus import catalog
from ftbus_agents.console.top.app import Top
from ftbus_agents.fleet.garbage import keep_collections_short
from tests.console.rig import fault
from tests.formats.released import python_for

npu, scheduling = catalog.npu, catalog.scheduling

NODES = int(os.environ.get("FLEET_NODES", 65_536))
EVERY_PART = ("calm", "storm", "flood", "busy", "released")
PARTS = os.environ.get("FLEET_PARTS", ",".join(EVERY_PART)).split(",")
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
            print("stall", min(gap, time.process_time() - cpu), gap, flush=True)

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
    """Keep two batches under way, so that this process and the broker work side by side."""
    drafts = iter(drafts)

    async def send_some():
        while some := list(itertools.islice(drafts, 512)):
            await bus.send_batch(some)

    await asyncio.gather(send_some(), send_some())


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

    def read_log(self):
        """Return, since the last call: its longest stall by CPU and by clock, and leases lost."""
        lines = self._log.readlines()
        assert self.process.poll() is None, "".join(lines[-20:])
        stalls = [line.split()[1:3] for line in lines if line.startswith("stall ")]
        longest = [max((float(each[at]) for each in stalls), default=0.02) for at in (0, 1)]
        return *longest, sum("standing down" in line for line in lines)

    def report(self):
        (stall_s, wall_s, lost), mib = self.read_log(), self.peak_mib()
        memory = f"{mib:.0f} MiB, after {cpu_seconds(self.process.pid):.1f} s of CPU"
        figure(f"  {self.name}: memory", memory, target="600 MiB", met=mib <= 600)
        stall = f"{stall_s:.2f} s of CPU, {wall_s:.2f} s by the clock"
        figure("    longest without yielding", stall, target="0.25 s", met=stall_s <= 0.25)
        figure("    leases lost", lost, target="none", met=not lost)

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

    async def one_fault(self, times=15):
        await self.at_rest()
        samples = []
        for _ in range(times):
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

    async def storm(self, label, devices, patience_s):
        if self._first_storm is None:
            await asyncio.sleep(4)  # the pages of earlier faults wait for a lull
            await self.at_rest()
            self._first_storm = (await self.bus.publish("bench.fleet.storm", "BEGUN")).seq
        for each in self.controllers:
            each.read_log()
        began = time.perf_counter()
        await send(self.bus, (broken(number, at) for number in range(STORM) for at in devices))
        try:
            paused = self.bus.watch("name=AUTOMATION_PAUSED")
            async with asyncio.timeout(patience_s), paused as trip:
                while not trip.open:
                    await trip.changes()
                await self.at_rest(1.0)
            figure(label, f"at rest after {time.perf_counter() - began - 1:.1f} s")
        except TimeoutError:
            figure(label, f"not at rest after {patience_s} s")
        alarms = "name=AUTOMATION_PAUSED|OPERATOR_NEEDED"
        async with self.bus.subscribe(alarms, start=self._first_storm, follow=False) as events:
            said = Counter([event.name async for event in events])
        trips, pages = said["AUTOMATION_PAUSED"], said["OPERATOR_NEEDED"]
        counts, met = f"{trips}; {pages:,}", trips == pages == 1
        figure("  breaker trips; pages, since the first storm", counts, target="1; 1", met=met)
        for each in self.controllers:
            each.report()

    async def command(self, *arguments, label="", ftbus=FTBUS, on_terminal=False):
        """Time a command whose output goes into a pipe, or to a terminal of 24 rows."""
        began, before = time.perf_counter(), os.times()
        command = [*ftbus, *arguments, "--url", self.bus.url]
        terminal = {"TTY_COMPATIBLE": "1", "LINES": "24", "COLUMNS": "80"} if on_terminal else {}
        await asyncio.to_thread(
            subprocess.run, command, check=True, capture_output=True, env=os.environ | terminal
        )
        took, cpu = time.perf_counter() - began, sum(os.times()[2:4]) - sum(before[2:4])
        name, value = f"ftbus {' '.join(arguments)}{label}", f"{took:.2f} s, {cpu:.2f} s of CPU"
        figure(name, value, target="2 s", met=took <= 2)

    async def start_both(self, python=(sys.executable,)):
        for name in CONTROLLERS:
            took = await self.start(name, python)
            await self.at_rest()
            figure(f"{name}: ready", f"{took:.1f} s", target="15 s", met=took <= 15)
            self.controllers[-1].report()

    def stop_both(self):
        """End them in good order, so that the next two need not wait for a lease to run out."""
        while self.controllers:
            (process := self.controllers.pop().process).terminate()
            process.wait()

    async def fill_with_jobs(self):
        """Submit jobs for nearly every chip, and answer each order as an agent and its ranks do."""
        need, launch = scheduling.Need(count=1024), scheduling.Launch(command=["train"])
        job = scheduling.Submission(need=need, launch=launch)
        names = [f"train-{number}" for number in range(self.nodes * 99 // 100 // 128)]
        async with self.bus.subscribe("name=RANKS_ORDERED") as events:
            kind = scheduling.JOB_SUBMITTED
            await send(self.bus, (kind.draft(job, job=e, condition=f"job/{e}") for e in names))
            for _ in names:
                orders = [await anext(events) for _ in range(128)]
                await send(self.bus, (draft for order in orders for draft in running_ranks(order)))
        await self.at_rest()
        return len(names) * need.count


def running_ranks(order):
    about = {"node": order.node, "job": order.job, "attempt": order.attempt, "owner": order.owner}
    devices, attempt = scheduling.RANKS_ORDERED.read(order).devices, f"{order.job}/{order.attempt}"
    report = scheduling.RankReport(statuses=dict.fromkeys(devices))
    yield scheduling.RANKS_REPORTED.draft(
        report, condition=f"ranks/{attempt}", cause=order.id, **about
    )
    for rank, chips in devices.items():
        binding = catalog.ranks.Binding(devices=chips, pid=100_000 + rank)
        yield catalog.ranks.RANK_BOUND.draft(
            binding, ranks=[rank], condition=f"rank/{attempt}/{rank}", **about
        )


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
        for name in CONTROLLERS:
            await small.start(name)
        times = await small.one_fault()
        for name, took in zip(CONTROLLERS, times, strict=True):
            figure(f"{name}: one new fault, median", f"{1000 * took:.1f} ms")
        return times


async def measure_large():
    in_small = await measure_small() if "calm" in PARTS else None
    async with site("A large fleet", NODES) as large:
        await large.start_both()
        if in_small:
            times = zip(CONTROLLERS, await large.one_fault(), in_small, strict=True)
            for name, took, few in times:
                value = f"{1000 * took:.1f} ms, {took / few:.1f} times that of the small fleet"
                figure(f"{name}: one new fault, median", value, target="2", met=took <= 2 * few)
            await large.command("status", on_terminal=True)
            await large.command("node", "list", name_of(17))
        if "storm" in PARTS:
            with child(_watch_top, large.bus.url) as top:
                await asyncio.to_thread(top.recv)
                with large.on_a_quarter_core():
                    label = f"a fault on each of {STORM:,} nodes, on a quarter of a core"
                    await large.storm(label, [1], 90)
                top.send("the storm is over")
                await asyncio.to_thread(top.recv)
            await large.command("status", label=", in that storm", on_terminal=True)
            await large.command("status", label=", in that storm, every row into a pipe")
        if "flood" in PARTS:
            devices = [at for at in range(8) if at != 1 or "storm" not in PARTS]
            await large.storm("eight faults on each of those nodes, at full speed", devices, 90)


def _watch_top(pipe, url):
    """Press keys from the storm's first fault on, and see how soon `top` shows its last."""

    async def main():
        last = f"node={name_of(STORM - 1)},name=NPU_FAULT"
        async with (
            ftbus.connect(url) as bus,
            bus.subscribe(f"node={name_of(0)},name=NPU_FAULT") as firsts,
            bus.subscribe(last) as lasts,
        ):
            app, began = Top(bus), time.perf_counter()
            async with app.run_test(size=(80, 24)):
                nodes, rows = (app.screen.query_one(each) for each in ("#map", "#open"))
                while len(nodes.cells) < NODES:
                    await asyncio.sleep(0.01)
                took = time.perf_counter() - began
                pipe.send("shown")
                await anext(firsts)
                pressing = asyncio.create_task(time_keys(app))
                event = await anext(lasts)
                while all(getattr(row, "seq", 0) != event.seq for row in rows.cells):
                    await asyncio.sleep(0.1)
                delay, samples = bus.now() - event.stored.timestamp(), await pressing
        await asyncio.to_thread(pipe.recv)
        figure("top: until the whole fleet is shown", f"{took:.1f} s")
        report_keys(samples, "while the storm comes in")
        figure("top: until the storm's last fault is shown", f"{delay:.1f} s")

    keep_collections_short()  # as the command does
    asyncio.run(main())
    pipe.send("done")


async def measure_busy():
    async with site("A busy fleet", max(256, NODES)) as busy:
        for name in CONTROLLERS:
            await busy.start(name)
        idle = [each.peak_mib() for each in busy.controllers]
        figure("ranks bound", f"{(ranks := await busy.fill_with_jobs()):,}")
        busy.stop_both()
        await busy.start_both()
        for each, mib, took in zip(busy.controllers, idle, await busy.one_fault(), strict=True):
            grown = 1024 * (each.peak_mib() - mib) / ranks
            figure(f"{each.name}: memory for each rank", f"{grown:.2f} KiB")
            figure(f"{each.name}: one new fault, median", f"{1000 * took:.1f} ms")
        await busy.command("status", on_terminal=True)


async def measure_released(python):
    async with site("The first release", NODES // 4) as old:
        try:
            async with asyncio.timeout(60):  # one that has lost its lease may never catch up
                await old.start_both(python)
                times = await old.one_fault(5)
        except TimeoutError:
            figure("its controllers", "have not answered after 60 s")
            return
        for name, took in zip(CONTROLLERS, times, strict=True):
            figure(f"{name}: one new fault, median", f"{1000 * took:.1f} ms")
        await old.command("status", ftbus=(*python, "-m", "ftbus"), on_terminal=True)
        await old.storm(f"a fault on each of {STORM:,} nodes", [1], 15)


def run() -> None:
    if unknown := set(PARTS) - set(EVERY_PART):
        sys.exit(f"FLEET_PARTS: no part is named {min(unknown)}; there are {', '.join(EVERY_PART)}")
    for source in (ROOT / "ftbus", ROOT / "agents"):
        compileall.compile_dir(source, quiet=1)  # as an installation does
    if {"calm", "storm", "flood"} & set(PARTS):
        asyncio.run(measure_large())
    if "busy" in PARTS:
        asyncio.run(measure_busy())
    if "released" in PARTS:
        asyncio.run(measure_released(python_for()))
