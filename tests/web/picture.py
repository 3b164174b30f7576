"""Writes docs/web.png: `python -m tests.web.picture`.

The broker, the reset controller and the web view are real. The nodes, jobs and faults are made up.
"""

import asyncio
import threading

from ftbus import catalog
from tests.console.rig import allocation, fault, node_fault, scheduling
from tests.support.needs import ROOT
from tests.web.rig import chromium, racked, running_web

NODES = [f"n{number:03}" for number in range(1, 33)]


def populate(web):
    web.send(*(racked(node, f"r{at // 8 + 1}") for at, node in enumerate(NODES)))
    for job, nodes in {"llama-70b": NODES[:16], "qwen-sft": NODES[17:20] + NODES[21:27]}.items():
        web.send(*(allocation(n, job, range(8), first_rank=8 * at) for at, n in enumerate(nodes)))
    hold = scheduling.Hold(reason="fan swap")
    web.send(
        allocation("n028", "eval", range(4)),
        scheduling.NODE_HELD.draft(hold, node="n031", condition=scheduling.OPERATOR_HOLD),
        fault("n004", 6, "SubHealthFault", "80E18405", job="llama-70b", attempt="1", ranks=[30]),
        fault("n017", 2, description="HBM parity error"),
        node_fault(
            "n021", code="disk/io-error", remedy="repair", closes_by="person",
            description="3 errors in 10 min", advice="Replace the disk",
        ),
    )  # fmt: skip


async def stand_in_for_the_scheduler(web):
    async with (
        web.cluster.connect(role="controller") as bus,
        bus.lease("scheduler"),
        bus.lease("scheduler/act/everywhere"),
    ):
        await asyncio.Event().wait()


def main():
    with running_web() as web, chromium() as browser:
        leading = stand_in_for_the_scheduler(web)
        threading.Thread(target=asyncio.run, args=[leading], daemon=True).start()
        web.cluster.start("reset-controller", "--act")
        populate(web)
        tab = browser.new_page(viewport={"width": 1280, "height": 778})
        tab.goto(web.link)
        for text in ("1 resetting", "armed", catalog.bus.OPERATOR_NEEDED.name):
            tab.get_by_text(text).first.wait_for()
        tab.screenshot(path=ROOT / "docs/web.png")


if __name__ == "__main__":
    main()
