"""Runs each page's Python examples, in order, as one program beside a real broker."""

import asyncio
import getpass
import re
import sys

import pytest

from ftbus_agents.scheduler import Client
from tests.docs import not_run
from tests.docs.pages import PAGES, blocks
from tests.support.waiting import PATIENCE_S, take, until

SEPARATE_NPU = 0xDEAD  # it is in no list
# As `python -m asyncio` does, it allows `await` at the top level.
RUNNER = """
import ast, asyncio, inspect, sys
names = {}
for example in sys.argv[1:]:
    running = eval(compile(example, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(running):
        asyncio.run(running)
"""
# What a page leaves to the reader's own program.
GIVEN = {
    "workloads": "steps = range(3); train = print; save = lambda: None",
    "slow-ranks": "import ftbus; batches = range(3); compute = all_reduce = print\n"
    "ranks_of_my_stage = [0, 1]",
}


def start(cluster, page):
    for block in blocks(page):
        if block.file:
            (cluster.folder / block.file).write_text(block.text)
    examples = [GIVEN.get(page, ""), *(block.text for block in blocks(page, "python"))]
    return cluster.spawn("env", "-C", cluster.folder, sys.executable, "-c", RUNNER, *examples)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if blocks(page, "python") and page not in ("scheduler", *not_run.PAGES)
    ],
)
def test_the_examples_run(cluster, page):
    cluster.broker()
    assert start(cluster, page).popen.wait(PATIENCE_S) == 0


async def test_the_allocation_client_replaces_what_a_fault_takes(cluster):
    cluster.broker()
    cluster.start("scheduler")
    node = cluster.agent_here("n1", run_as=getpass.getuser(), labels={"zone": "a"})
    async with node, cluster.connect() as bus, bus.subscribe("name=RANK_BOUND") as bound:
        example = start(cluster, "scheduler")
        try:
            hit, _ = await take(bound, 2)
            cluster.hardware("n1").raise_fault(hit.payload["devices"][0], SEPARATE_NPU)
            assert hit.attempt not in {each.attempt for each in await take(bound, 2)}
        finally:
            await Client(bus).kill("serve")
        assert await asyncio.to_thread(example.popen.wait, PATIENCE_S) == 0


async def test_the_fan_controller_ends_its_own_hold_and_so_can_a_person(cluster):
    [example] = [each.text for each in blocks("sdk", "python") if "fan-police" in each.text]
    [by_hand] = re.findall(r"`ftbus (node release \S+ --hold .*?)`", PAGES["sdk"].read_text())

    async def one_pass():
        program = cluster.spawn(sys.executable, "-c", RUNNER, "import ftbus", example)
        assert await asyncio.to_thread(program.popen.wait, PATIENCE_S) == 0

    cluster.broker()
    async with cluster.connect() as bus, bus.watch("name=NODE_HELD") as holds:
        for node in ("n4", "n5"):
            await bus.publish("site.bmc.fan", "FAN_STOPPED", node=node, condition="fan")
        await one_pass()
        await bus.publish("site.bmc.fan", "FAN_TURNS", node="n4", condition="fan", closes=True)
        await one_pass()
        await until(lambda: [key.node for key in holds.open] == ["n5"])
        await asyncio.to_thread(cluster.run, *by_hand.split())
        await until(lambda: not holds.open)
