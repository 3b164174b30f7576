"""An idle agent with its worker, on 8 simulated chips, connected, with default settings.

Memory is the sum of the two processes' resident sets, so shared pages count twice.
"""

import asyncio

import ftbus
from benchmarks.processes import FTBUS, cpu_percent, family, resident_mib, running, scratch
from benchmarks.report import figure, heading

SECONDS = 30


async def _ready(url):
    async with ftbus.connect(url, timeout=60) as bus, bus.watch("name=NPU_INVENTORY") as watch:
        await anext(watch)


def run():
    heading(f"An idle agent with 8 chips, worker included, over {SECONDS} s")
    with scratch() as folder:
        url = f"ipc://{folder}/broker.sock"
        places = ("--data", f"{folder}/agent", "--socket", f"{folder}/agent.sock", "--url", url)
        with (
            running(*FTBUS, "serve", "--listen", url, "--data", folder),
            running(*FTBUS, "agent", "--simulate", "910B", *places) as agent,
        ):
            asyncio.run(_ready(url))
            pids = family(agent.pid)
            percent, memory = cpu_percent(SECONDS, *pids), resident_mib(*pids)
    figure("CPU, of a core", f"{percent:.2f}%", target="under 1", met=percent < 1)
    figure(
        f"memory of {len(pids)} processes",
        f"{memory:.0f} MiB",
        target="under 120",
        met=memory < 120,
    )
