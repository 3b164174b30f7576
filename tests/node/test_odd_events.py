"""No built-in event, however odd its payload, ends a real agent or controller."""

import asyncio
import contextlib
import getpass
import random

import pytest

import ftbus
from ftbus import catalog
from tests.support.cluster import first
from tests.support.odd import KINDS, odd_draft
from tests.support.waiting import until

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling

# What the agent reads, and so gets many more of.
FOR_THE_AGENT = (
    npu.SWITCH_FAULT, npu.NPU_INJECT, npu.NPU_FAULT, npu.NPU_PROBE_FAILED, npu.NPU_INVENTORY,
    resets.RESET_ORDERED, scheduling.CHIPS_ALLOCATED, scheduling.RANKS_ORDERED,
    scheduling.RANKS_REPORTED, scheduling.LOG_REQUESTED, catalog.ranks.RANK_BOUND,
    catalog.node.NODE_INJECT,
)  # fmt: skip
SEPARATE = "4C4BA00C"


def harmless(draft):
    """The agent runs what it is ordered to, and odd text could be the name of a program."""
    if launch := draft.payload.get("launch"):
        launch["command"] = ["true", *launch["command"]]
    return draft


async def test_a_switch_fault_with_a_line_break_is_reported_for_the_job_on_the_chip(cluster):
    cluster.broker()
    agent = cluster.agent("n1")
    await cluster.ready("n1")
    async with cluster.connect(role="controller") as bus:
        seats = scheduling.Allocation(seats=[{"device": 3}])
        await bus.send(scheduling.CHIPS_ALLOCATED.draft(seats, node="n1", job="a", condition="a"))
        alarm = npu.SwitchAlarm(code="port 3 down\nCRC errors")
        await bus.send(npu.SWITCH_FAULT.draft(alarm, node="n1", condition="port3"))
        fault = await first(bus, "name=NPU_FAULT,job=a")
    assert (fault.payload["code"], agent.popen.poll()) == (r"[port 3 down\nCRC errors]", None)


@pytest.mark.parametrize("seed", range(2))
async def test_the_daemons_still_do_their_work_after_each_kind_of_odd_event(cluster, seed):
    cluster.broker()
    daemons = [
        cluster.agent("n1", "--run-as", getpass.getuser()),
        cluster.agent("witness"),
        cluster.start("scheduler"),
        cluster.start("reset-controller", "--act", "--breaker-min-nodes", "9"),
    ]
    await cluster.ready("n1", "witness")
    chance, kinds = random.Random(seed), [*KINDS * 2, *FOR_THE_AGENT * 15]
    async with cluster.connect(role="controller") as controller, cluster.connect() as operator:
        for kind in chance.sample(kinds, k=len(kinds)):
            bus = operator if "operator" in kind.roles else controller
            with contextlib.suppress(ftbus.Rejected):
                await bus.send(harmless(odd_draft(chance, kind, bus.now())))

        # The agent is past all of that once it answers an order that came last.
        order = resets.ResetOrder(devices=[0], faults=[], start_by=0, deadline=0)
        last = await controller.send(resets.RESET_ORDERED.draft(order, node="n1", condition="last"))
        cluster.hardware("witness").raise_fault(0, int(SEPARATE, 16))
        answers = (
            f"cause={last.id}",
            "name=NODE_HELD,node=witness",
            "name=OPERATOR_NEEDED,node=witness",
        )
        for wanted in answers:
            async with operator.subscribe(wanted, start="first") as events:
                answer = asyncio.ensure_future(anext(events))
                await until(lambda a=answer: a.done() or any(d.popen.poll() for d in daemons))
                answer.cancel()
    for daemon in daemons:
        assert daemon.popen.poll() is None, daemon.output[-3000:]
        assert "Traceback" not in daemon.output
