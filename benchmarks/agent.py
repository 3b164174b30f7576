"""An idle agent with its worker, on 8 simulated chips, connected, with default settings.

A process holds each chip: four under `ftbus run`, and four that the agent names by itself. The
simulator finds them by searching /proc, so its share grows with the host's open files.
Memory is the sum of the two processes' resident sets, so shared pages count twice.
"""

import asyncio
import contextlib

import ftbus
from benchmarks.processes import FTBUS, cpu_percent, family, resident_mib, running, scratch
from benchmarks.report import figure, heading

SECONDS = 30
CHIPS, WRAPPED = 8, 4


async def _ready(url):
    async with ftbus.connect(url, timeout=60) as bus, bus.watch("name=NPU_INVENTORY") as watch:
        await anext(watch)


async def _wait_until_held(url):
    async with ftbus.connect(url) as bus, bus.watch("name=RANK_BOUND") as bound:
        async with asyncio.timeout(60):
            while sum(len(each.payload["devices"]) for each in bound.open.values()) < WRAPPED:
                await anext(bound)


def _holder(folder, chip):
    wrapper = (*FTBUS, "run", "--url", f"ipc://{folder}/agent.sock", "--") if chip < WRAPPED else ()
    variables = f"FTBUS_JOB=job{chip // WRAPPED}", f"FTBUS_RANK={chip % WRAPPED}"
    hold = f"exec sleep 600 < {folder}/agent/chips/davinci{chip}"
    return running("env", *variables, *wrapper, "sh", "-c", hold)


def run():
    heading(f"An idle agent with a process on each of 8 chips, worker included, over {SECONDS} s")
    with scratch() as folder:
        url = f"ipc://{folder}/broker.sock"
        places = ("--data", f"{folder}/agent", "--socket", f"{folder}/agent.sock", "--url", url)
        with (
            running(*FTBUS, "serve", "--listen", url, "--data", folder),
            running(*FTBUS, "agent", "--simulate", "910B", *places) as agent,
            contextlib.ExitStack() as holders,
        ):
            asyncio.run(_ready(url))
            for chip in reversed(range(CHIPS)):  # the wrapped ones, which are awaited, come last
                holders.enter_context(_holder(folder, chip))
            asyncio.run(_wait_until_held(url))
            pids = family(agent.pid)
            percent, memory = cpu_percent(SECONDS, *pids), resident_mib(*pids)
    figure("CPU, of a core", f"{percent:.2f}%", target="under 1", met=percent < 1)
    figure(
        f"memory of {len(pids)} processes",
        f"{memory:.0f} MiB",
        target="under 120",
        met=memory < 120,
    )
