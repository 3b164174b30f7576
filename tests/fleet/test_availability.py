"""The scheduler and the console give one answer to "may this chip take work"."""

import random

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.console.operator.nodes import summarize
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.indexes import AttemptIndex, NodeIndex
from ftbus_agents.fleet.state import Fleet
from tests.scheduler.rig import Builtin, World
from tests.support.seeds import seeds

bus, npu, resets, scheduling = catalog.bus, catalog.npu, catalog.resets, catalog.scheduling


def opener(kind, condition="c", role=Role.OPERATOR, **payload):
    def open(world, node):
        return world.publish(
            kind.draft(kind.payload(**payload), node=node, condition=condition), role
        )

    return open


TROUBLES = {
    **{str(level): lambda w, node, level=level: w.fault(node, 1, level) for level in npu.Level},
    "probe": opener(npu.NPU_PROBE_FAILED, device=2, reason="it hangs"),
    "driver": opener(npu.NPU_PROBE_FAILED, reason="it hangs"),
    "isolation": opener(resets.DEVICE_ISOLATED, device=1, reason="repeats"),
    "unkillable": opener(bus.OPERATOR_NEEDED, "unkillable/7", reason="stuck", devices=[5, 6]),
    "operator": opener(scheduling.NODE_HELD, scheduling.OPERATOR_HOLD, reason="fan"),
    "reset": lambda world, node: world.request_reset(node, range(4, 8)),
    "verifying": lambda world, node: world.node(node, group=4, state="verifying"),
    "lost": lambda world, node: world.lose(node),
}
FREE = {
    "NotHandleFault": 8, "SubHealthFault": 8, "RestartRequest": 8, "RestartBusiness": 7,
    "FreeRestartNPU": 4, "RestartNPU": 4, "PreSeparateNPU": 7, "SeparateNPU": 7,
    "ManuallySeparateNPU": 7, "probe": 7, "driver": 0, "isolation": 7, "unkillable": 6,
    "operator": 0, "reset": 4, "verifying": 0, "lost": 0,
}  # fmt: skip


@pytest.mark.parametrize("trouble", TROUBLES)
def test_the_chips_that_node_list_calls_free_are_those_that_get_jobs(trouble):
    world = Builtin(nodes=1, group=4)
    TROUBLES[trouble](world, "n1")
    world.settle()
    listed = summarize(world.fleet.nodes["n1"])
    for number in range(8):
        world.submit(f"job{number}")
    world.settle()
    assert listed.chips["free"] == len(world.running()) == FREE[trouble]
    assert (listed.state == "ready") == (not listed.holds) == (FREE[trouble] == 8)


def test_a_group_is_free_while_no_scheduler_holds_it_but_for_its_faulty_chip():
    world = World()
    world.node("n1")
    world.fault("n1", level="RestartNPU")
    assert summarize(world.fleet.nodes["n1"]).chips == {
        "free": 7,
        "used": 0,
        "faulty": 1,
        "held": 0,
    }


@pytest.mark.parametrize("seed", seeds(range(20)))
def test_indexes_that_follow_each_change_equal_those_that_are_built_afresh(seed):
    chance, world = random.Random(seed), World()
    allocations = AttemptIndex(scheduling.CHIPS_ALLOCATED)
    for _ in range(150):
        node, job, roll = f"n{chance.randrange(3)}", f"job{chance.randrange(3)}", chance.random()
        closable = [each for each in world.bus.open.values() if each.name != "CLIENT_LOST"]
        if roll < 0.4 and closable:
            world.close(chance.choice(closable))
        elif roll < 0.6:
            seats = scheduling.Allocation(seats=[{"device": chance.randrange(8)}])
            about = {"node": node, "job": job, "attempt": "1", "condition": job}
            world.publish(scheduling.CHIPS_ALLOCATED.draft(seats, **about))
        else:
            chance.choice([*TROUBLES.values()])(world, node)
        if chance.random() < 0.3:
            fresh, again = Fleet(world.bus.open.values()), AttemptIndex(scheduling.CHIPS_ALLOCATED)
            assert RESTRICTED_NODES.of(world.fleet) == RESTRICTED_NODES.of(fresh)
            allocations.update(world.fleet)
            again.update(fresh)
            assert allocations.attempts == again.attempts


def test_one_change_costs_an_index_one_node():
    world, derived = World(), []
    index = NodeIndex(lambda node: derived.append(node.name), [npu.NPU_FAULT])
    for number in range(100):
        world.fault(f"n{number}")
    index.of(world.fleet)
    derived.clear()
    world.fault("n7", device=1)
    world.node("n8")  # of a kind that it does not read
    index.of(world.fleet)
    assert derived == ["n7"]
