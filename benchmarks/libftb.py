"""The cost of FTB_Publish to its caller, with a real agent and broker.

A C program times each call, with MVAPICH2's payload. In a burst the calls follow each other at
once, and fit the library's queue. A lone call also has to wake the library's thread. A flood
outruns the agent and is slowed to its pace. Every event must then be found in the log.
"""

import asyncio
import statistics
import subprocess
from pathlib import Path

import ftbus
from benchmarks.processes import FTBUS, running, scratch
from benchmarks.report import figure, heading, percentile
from ftbus.libftb.install import install

TARGET_US = 10
BURST, LONE, FLOOD = 5_000, 1_000, 50_000
LONE_PAUSE_US = 5_000


def _build(folder):
    lib = install(folder).library.parent
    source, program = Path(__file__).with_suffix(".c"), folder / "publisher"
    linking = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lftb"]
    subprocess.run(
        ["cc", "-O2", f"-I{folder}/include", source, "-o", program, *linking], check=True
    )
    return program


async def _measure(program, url, count, pause_us):
    """The microseconds of each call, and the seconds until the agent had all events."""
    async with (
        asyncio.timeout(300),
        ftbus.connect(url, timeout=None) as bus,
        bus.subscribe("space=ftb.mpi.bench") as events,
    ):
        command = [program, str(count), str(pause_us)]
        output = await asyncio.to_thread(subprocess.check_output, command, env={"FTBUS_URL": url})
        for _ in range(count):
            await anext(events)
    *calls, whole = map(int, output.split())
    return [each / 1e3 for each in calls], whole / 1e9


def _cost(name, calls_us):
    mean = statistics.fmean(calls_us)
    median, p99 = (percentile(calls_us, share) for share in (0.5, 0.99))
    value = f"mean {mean:.1f} µs, median {median:.1f}, p99 {p99:.1f}, n={len(calls_us)}"
    figure(name, value, target=f"under {TARGET_US} µs", met=mean < TARGET_US)


def run() -> None:
    heading("libftb")
    with scratch() as name:
        folder = Path(name)
        program = _build(folder)
        broker_url, socket = f"ipc://{folder}/broker.sock", folder / "agent.sock"
        agent = ["agent", "--node", "n1", "--simulate", "910B", "--url", broker_url]
        with (
            running(*FTBUS, "serve", "--listen", broker_url, "--data", folder / "broker"),
            running(*FTBUS, *agent, "--socket", socket, "--data", folder / "agent"),
        ):

            def measure(count, pause_us=0):
                return asyncio.run(_measure(program, f"ipc://{socket}", count, pause_us))

            _cost("FTB_Publish, in a burst", measure(BURST)[0])
            _cost("FTB_Publish, a lone call", measure(LONE, LONE_PAUSE_US)[0])
            figure("A flood, onto the agent's disk", f"{FLOOD / measure(FLOOD)[1]:,.0f} events/s")
