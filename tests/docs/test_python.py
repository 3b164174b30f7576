"""Runs each page's Python examples, in order, as one program beside a real broker."""

import asyncio
import getpass
import sys

import pytest

from ftbus_agents.scheduler import Client
from tests.docs.pages import PAGES, blocks
from tests.support.waiting import PATIENCE_S, take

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
GIVEN = {"workloads": "steps = range(3); train = print; save = lambda: None"}


def start(cluster, page):
    for block in blocks(page):
        if block.file:
            (cluster.folder / block.file).write_text(block.text)
    examples = [GIVEN.get(page, ""), *(block.text for block in blocks(page, "python"))]
    return cluster.spawn("env", "-C", cluster.folder, sys.executable, "-c", RUNNER, *examples)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != "scheduler"]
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
