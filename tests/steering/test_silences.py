"""What the controllers make of a silence, on a virtual clock."""

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.console import overview
from ftbus_agents.console.explain.report import Subject, explain
from ftbus_agents.console.operator import actions, nodes
from ftbus_agents.console.summary import NODE_OVERVIEWS, summarize_fleet
from ftbus_agents.console.top.cells import chip_views
from ftbus_agents.fleet.state import Fleet
from tests.console.rig import broker
from tests.repair.world import AI_CORE, BOOT_S, PRE_SEPARATE, RESTART, SEPARATE, World
from tests.scheduler.rig import Builtin
from tests.steering.rig import HOUR, publish, silence

scheduling = catalog.scheduling


def code(number):
    return f"{number:08X}"


def node_fault(world, node="n1", **fields):
    usual = {"source": "bmc", "component": "fan/1", "code": "fan/failed", "impact": "hold"}
    fault = catalog.node.NodeFault(**{**usual, "remedy": "repair", **fields})
    draft = catalog.node.NODE_FAULT.draft(fault, node=node, condition=f"fault/{fault.code}")
    return world.publish(draft, Role.AGENT)


def endings(world):
    return [each.payload["reason"] for each in world.log("INCIDENT_CLOSED")]


@pytest.mark.parametrize("stops_actions", [False, True])
def test_an_open_page_ends_as_silenced_and_comes_again_when_the_time_is_up(stops_actions):
    world = World()
    world.n1.raise_fault(3, SEPARATE)
    world.settle(1)
    [made] = silence(world, code=code(SEPARATE), actions=stops_actions)
    world.settle(HOUR - 1)
    assert not world.open("OPERATOR_NEEDED") and world.open("NPU_FAULT")
    assert endings(world) == [f"not mended, but silenced by {made.user}: known"]
    world.settle(2)
    assert not world.open("FAULTS_SILENCED")
    assert len(world.open("OPERATOR_NEEDED")) == 1 and len(world.log("OPERATOR_NEEDED")) == 2


def test_other_codes_and_other_nodes_still_page():
    world = World(2)
    silence(world, code=code(SEPARATE))
    world.n1.raise_fault(3, SEPARATE)
    world.n1.raise_fault(4, PRE_SEPARATE)
    world.nodes["n2"].raise_fault(3, SEPARATE)
    world.settle(700)
    paged = [(each.node, each.payload["devices"]) for each in world.open("OPERATOR_NEEDED")]
    assert sorted(paged) == [("n1", [4]), ("n2", [3])]


def test_without_actions_a_chip_is_still_reset_and_isolated_but_nobody_is_paged():
    world = World()
    silence(world, code=code(RESTART))
    world.n1.raise_fault(3, RESTART, lasting=True)
    world.settle(HOUR / 2)
    assert (world.resets, len(world.open("DEVICE_ISOLATED"))) == (2, 1)
    assert not world.log("OPERATOR_NEEDED")


def test_with_actions_nothing_is_reset_isolated_or_tripped_until_it_ends():
    world = World(4)
    made = silence(world, *world.nodes, source="chips", actions=True)
    for _ in range(3):
        world.n1.raise_fault(1, AI_CORE)
        world.settle(100)
        world.n1.clear_fault(1, AI_CORE)
        world.settle(100)
    for node in world.nodes.values():
        node.raise_fault(3, RESTART)
    world.settle(700)
    for name in ("RESET_REQUESTED", "DEVICE_ISOLATED", "AUTOMATION_PAUSED", "OPERATOR_NEEDED"):
        assert not world.log(name)
    publish(world, actions.ending_silences(made[1:2], "over"))
    world.settle(BOOT_S)
    assert [each.node for each in world.log("RESET_DONE")] == ["n2"]


def test_a_reset_that_waits_for_its_drain_is_withdrawn():
    world = World()
    world.start_job("train", {"n1": [0]})
    world.jobs_leave = False
    world.n1.raise_fault(3, RESTART)
    world.settle(5)
    assert world.open("RESET_REQUESTED")
    silence(world, code=code(RESTART), actions=True)
    world.settle(5)
    world.assert_no_reset_is_open()


@pytest.mark.parametrize(
    ("fields", "pages"),
    [
        ({"source": "bmc"}, 0),
        ({"code": "fan"}, 0),
        ({"code": "fan/failed", "source": "bmc"}, 0),
        ({"code": "fan/failed", "source": "kernel"}, 1),
        ({"code": "fan/fail"}, 1),
        ({"source": "chips"}, 1),
        ({}, 1),
    ],
)
def test_which_faults_of_a_node_a_silence_covers(fields, pages):
    world = World()
    silence(world, **fields)
    node_fault(world)
    world.settle(700)
    assert len(world.log("OPERATOR_NEEDED")) == pages


def test_an_outage_pages_unless_it_is_silenced_on_all_its_nodes():
    world = World(3)
    silence(world, "n1", "n2", code="check/scratch")
    for node in world.nodes:
        node_fault(world, node, source="check", code="check/scratch", remedy="none")
    world.settle(700)
    assert [each.node for each in world.open("OPERATOR_NEEDED")] == [None]
    silence(world, "n3", code="check/scratch")
    world.settle(1)
    assert endings(world) == ["not mended, but silenced"] and not world.open("OPERATOR_NEEDED")


@pytest.mark.parametrize("of_node", [False, True])
def test_a_fatal_fault_still_moves_its_job_which_never_returns_to_the_broken_chip(of_node):
    world = Builtin(2)
    silence(world, "n1", "n2", source="kernel" if of_node else "chips", actions=True)
    world.submit("train", chips=8)
    world.settle()
    [hit] = world.chips("train")
    world.node_fault(hit, "abort") if of_node else world.fault(hit)
    world.submit("next", chips=8)
    world.settle(60)
    assert len(world.said("JOB_RESCHEDULED")) == 1 and len(world.running()) == 1
    assert hit not in world.chips(*world.running())


def test_a_silenced_drain_moves_nothing_until_the_scheduler_ends_the_silence():
    world = Builtin(1)
    world.submit("train")
    silence(world, code="io-error", actions=True)
    world.node_fault("n1", "drain")
    world.settle(HOUR - 1)
    assert world.running() == ["train"] and not world.said("NODE_HELD")
    world.settle(60)
    assert world.said("SILENCE_ENDED") and world.said("NODE_HELD") and world.said("JOB_EVACUATE")


def test_status_top_explain_and_the_list_all_show_the_fault_as_silenced():
    world = World()
    world.n1.raise_fault(3, SEPARATE)
    [made] = silence(world, code=code(SEPARATE))
    world.settle(1)
    id, fleet = made.condition.removeprefix("silence/"), Fleet(world.bus.events)
    summary = summarize_fleet(fleet, broker(), world.now)
    status = overview.as_json(summary)
    assert [each["silenced_by"] for each in status["faults"]] == [id]
    assert [each["id"] for each in status["silences"]] == [id]
    text = "\n".join(map(str, overview.status_lines(summary, None)))
    assert "SILENCED chip 3: 4C4BA00C" in text and "no pages for code 4C4BA00C: known" in text
    chips = chip_views(fleet.node("n1"), NODE_OVERVIEWS.of(fleet)["n1"])
    assert chips[3].notes == ["4C4BA00C SeparateNPU (silenced)"]
    [hold] = nodes.summarize(fleet.node("n1")).holds
    assert nodes.describe_hold(hold) == "fault on 3: 4C4BA00C is SeparateNPU (silenced)"
    told = explain(Subject(node="n1"), world.bus.events, world.now)
    assert told.why_not[0].startswith(f"n1: silenced by {made.user} until")
    assert [each.command for each in told.undo] == [f"ftbus silence remove {id}"]
