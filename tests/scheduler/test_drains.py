"""Emptying chips and whole nodes, and what each impact of a node's fault does to jobs."""

from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.fleet.availability import drained
from ftbus_agents.scheduler.core.cluster import HoldNode, ManagedJob
from tests.scheduler.rig import Builtin
from tests.scheduler.test_core import Managed

scheduling = catalog.scheduling
EVERY_JOB = ["cpu", "neighbour", "train"]


def busy(**settings):
    """n1 has a job on chip 0, one on chip 1 and one that uses no chip. n2 has one too."""
    world = Managed(**settings)
    world.jobs["cpu"] = ManagedJob("cpu", "0", chipless=frozenset({"n1"}))
    world.run()
    world.run("neighbour", device=1)
    world.run("elsewhere", on=["n2"])
    return world


def jobs(world, name):
    return sorted(event.job for event in world.said(name))


def drain(world, devices=None):
    hold = scheduling.Hold(reason="new driver", devices=devices, drain=True)
    draft = scheduling.NODE_HELD.draft(hold, node="n1", condition=scheduling.OPERATOR_HOLD)
    return world.publish(draft, Role.OPERATOR)


@pytest.mark.parametrize("device", [None, 0])
@pytest.mark.parametrize("impact", ["note", "avoid", "hold", "drain", "abort"])
def test_each_impact_reaches_the_jobs_in_its_scope(impact, device):
    world = busy()
    fault = world.node_fault("n1", impact, device=device)
    world.settle(10)
    reached = EVERY_JOB if device is None else ["train"]
    assert jobs(world, "JOB_EVACUATE") == (reached if impact == "drain" else [])
    assert jobs(world, "JOB_RESCHEDULED") == (reached if impact == "abort" else [])
    assert world.hosts["n1"].bars(frozenset({0})) == (impact in ("hold", "drain", "abort"))
    assert world.hosts["n1"].bars(None) == (impact in ("hold", "drain", "abort") and device is None)
    world.settle(300)
    moves = {(e.job, e.payload["why"], e.payload["reason"]) for e in world.said("JOB_RESCHEDULED")}
    why = {"drain": "evacuation", "abort": "fault"}.get(impact)
    assert moves == {(job, why, "io-error on disk/nvme0 of n1") for job in reached if why}
    world.close(fault)
    world.settle()
    assert world.hosts["n1"].held is None


@pytest.mark.parametrize("settings", [{"act": False}, {"only": "n2"}])
@pytest.mark.parametrize("impact", ["drain", "abort"])
def test_where_it_may_not_act_it_tells_its_plan(impact, settings):
    world = busy(**settings)
    world.node_fault("n1", impact)
    world.settle(1000)
    assert jobs(world, "MOVE_PLANNED") == EVERY_JOB
    assert [event.node for event in world.said("HOLD_PLANNED")] == ["n1"]
    assert not world.done + world.said("JOB_EVACUATE")


def test_a_node_is_drained_only_once_it_is_held_and_even_its_chipless_job_has_gone():
    world = busy()
    world.refuses = (HoldNode,)
    request = drain(world)
    world.settle()
    assert jobs(world, "JOB_EVACUATE") == EVERY_JOB
    cpu = world.jobs["cpu"]
    world.jobs.clear()
    world.settle()
    assert not drained(world.fleet.node("n1"), request)
    world.refuses, world.jobs["cpu"] = (), replace(cpu, state="leaving")
    world.settle()
    assert not drained(world.fleet.node("n1"), request)
    world.jobs.clear()
    world.settle()
    answer = drained(world.fleet.node("n1"), request).payload
    assert (answer.whole_node, answer.devices) == (True, tuple(range(8)))
    world.close(request)
    world.settle()
    assert not world.open(scheduling.GROUP_DRAINED)


def test_a_drain_of_one_chip_leaves_the_other_jobs():
    world = busy()
    request = drain(world, devices=[1])
    world.settle(301)
    assert jobs(world, "JOB_RESCHEDULED") == ["neighbour"]
    assert drained(world.fleet.node("n1"), request).payload.devices == (1,)


def test_a_pause_stops_the_drain_of_a_fault_but_not_an_operators():
    world = busy()
    world.pause()
    world.node_fault("n1")
    world.settle(1000)
    assert world.done == ["HoldNode"] and not world.said("JOB_EVACUATE")
    drain(world)
    world.settle()
    assert jobs(world, "JOB_EVACUATE") == EVERY_JOB


def test_a_reset_group_is_drained_beside_a_fault_that_holds_the_node():
    world = busy()
    world.node_fault("n1", "hold")
    request = world.request_reset("n1", range(4))
    world.settle(301)
    assert jobs(world, "JOB_RESCHEDULED") == ["neighbour", "train"]
    assert drained(world.fleet.node("n1"), request).event.condition == "drained/0-3"


@pytest.mark.parametrize("chips", [0, 1])
@pytest.mark.parametrize("impact", ["drain", "abort"])
def test_faults_of_nodes_are_never_the_jobs_and_cost_it_no_retry(impact, chips):
    world = Builtin(nodes=8)
    world.submit("train", chips=chips, cores=1)
    for _ in range(7):
        world.settle(10)
        [node], attempt = world.chips("train"), world.job("train").attempt
        world.node_fault(node, impact, "train", attempt)
        world.settle(3)
        world.exit("train", 75 if impact == "abort" else 76, on=node)
    world.settle(10)
    assert world.running() == ["train"]
    started = world.said("JOB_STARTED")
    assert [event.payload["failures"] for event in started] == [0] * 8


def test_a_node_to_avoid_is_used_last():
    world = Builtin(nodes=2)
    world.node_fault("n1", "avoid")
    for name in ("first", "second"):
        world.submit(name, chips=8)
        world.settle()
    assert [list(world.chips(name)) for name in ("first", "second")] == [["n2"], ["n1"]]
