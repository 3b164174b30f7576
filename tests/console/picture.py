"""Writes docs/top.svg: `python -m tests.console.picture`.

The broker and the reset controller are real. The nodes, jobs and faults are made up.
"""

import asyncio
import re

import ftbus
from ftbus.testing import local_bus
from ftbus_agents.console.top.app import Top
from ftbus_agents.repair.commands import run_controller
from ftbus_agents.repair.settings import ResetSettings
from tests.console.rig import allocation, fault, inventory, scheduling, screen_text, send
from tests.support.needs import ROOT
from tests.support.waiting import until


async def populate(bus, controller):
    nodes = [f"n{number:03}" for number in range(1, 25)]
    await send(bus, *map(inventory, nodes))
    llama = (allocation(n, "llama", range(8), first_rank=8 * at) for at, n in enumerate(nodes[:16]))
    hold = scheduling.Hold(reason="fan swap")
    await send(controller, *llama, allocation("n018", "eval", range(4)))
    await send(
        bus,
        scheduling.NODE_HELD.draft(hold, node="n021", condition=scheduling.OPERATOR_HOLD),
        fault("n004", 6, "SubHealthFault", "80E18405", job="llama", attempt="1", ranks=[30]),
        fault("n017", 2),
    )


async def picture():
    async with (
        local_bus() as bus,
        ftbus.connect(bus.url, name="reset-controller", role="controller") as controller,
        controller.lease("scheduler"),
        controller.lease("scheduler/act/everywhere"),
    ):
        await populate(bus, controller)
        acting = asyncio.create_task(run_controller(controller, ResetSettings(act=True), 10))
        app = Top(bus)
        async with app.run_test(size=(100, 26)):
            await until(lambda: all(x in screen_text(app) for x in ("1 resetting", "armed")))
            await until(lambda: "RESET_REQUESTED" in screen_text(app))
            svg = app.export_screenshot(simplify=True)
        acting.cancel()
        await asyncio.wait([acting])
    return self_contained(svg)


def self_contained(svg):
    svg = re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code, monospace", "DejaVu Sans Mono, Menlo, Consolas, monospace")
    return re.sub(r"\n\s+", "\n", svg)


if __name__ == "__main__":
    (ROOT / "docs/top.svg").write_text(asyncio.run(picture()))
