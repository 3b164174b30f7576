"""A node that keeps failing: what counts as an incident, and what follows from a few of them."""

import pytest

from ftbus import catalog
from ftbus_agents.console.explain.report import Subject, explain
from ftbus_agents.console.operator import actions, nodes
from ftbus_agents.console.operator.releases import ReleaseFlags
from ftbus_agents.console.summary import NODE_OVERVIEWS
from ftbus_agents.fleet.availability import availability_of
from ftbus_agents.fleet.repeats import flag_of, record_of
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.repair import planner
from tests.repair.test_node_faults import DISK, SERVER, mend, report
from tests.repair.test_with_scheduler import Site
from tests.repair.world import HARMLESS, RESTART, World

HOUR, DAY = 3600, 86400


def fleet_of(size=4, make=World, **settings):
    return make(size, chips=4, group_size=1, **{"flag_after": 3, **settings})


def fail(world, times=1, node="n1", **fields):
    for _ in range(times):
        report(world, node, **fields)
        world.settle(120)
        mend(world, node, fields.get("what", DISK))
        world.settle(DAY)


def count(world, node="n1"):
    record = record_of(world.state(node))
    return len(record.payload.node.incidents) if record else 0


def status(world, node="n1"):
    flag = flag_of(world.state(node))
    return flag and flag.status


def pages(world):
    return world.log("OPERATOR_NEEDED", condition="repeats")


def test_a_node_is_flagged_avoided_and_held_across_its_chips_and_sources():
    world, seen = fleet_of(flagged="hold"), []
    for device in range(3):
        world.n1.raise_fault(device, RESTART)
        world.settle(DAY)
        world.restart_controller()
        seen.append(status(world))
    assert availability_of(world.state()).avoided == {0, 1, 2, 3}
    assert availability_of(world.state()).takes_work(0)
    fail(world, 2)
    assert [*seen, status(world)] == [None, None, "avoided", "held"]
    assert not availability_of(world.state()).takes_work(0)
    [page] = pages(world)
    assert "5 incidents" in page.payload["reason"]
    assert "80C98001 on chip 2 at 2027-01-17" in page.payload["reason"]
    assert page.payload["remedy"].endswith("run: ftbus node release n1 --repeats")


@pytest.mark.parametrize(
    ("settings", "reached", "lacks"),
    [
        ({}, "flagged", "has no --flagged hold"),
        ({"act": False, "flagged": "hold"}, "flagged", "has no --act --flagged hold"),
        ({"flagged": "avoid"}, "avoided", "has no --flagged hold"),
    ],
)
def test_what_is_not_switched_on_is_only_planned_aloud(settings, reached, lacks):
    world = fleet_of(**settings)
    fail(world, 5)
    availability = availability_of(world.state())
    assert not availability.holds and bool(availability.avoided) == (reached == "avoided")
    assert not pages(world)
    told = nodes.summarize(world.state()).flagged
    assert told.startswith(f"{reached} for 5 incidents") and told.endswith(lacks)
    rows = NODE_OVERVIEWS.of(Fleet(world.bus.events))["n1"].items
    assert [each.text for each in rows if each.section == "flagged"] == [told]
    assert f"n1: {told}" in explain(Subject(node="n1"), world.bus.events, world.now).why_not


def test_the_faults_of_one_spell_of_trouble_count_once():
    world = fleet_of()
    for job in ("a", "b", None):
        report(world, "n1", job=job)
    world.settle(3 * DAY)
    world.n1.raise_fault(0, RESTART)  # while the disk is still broken
    world.settle(DAY)
    mend(world, "n1")
    world.settle(HOUR - 60)
    world.restart_controller()
    fail(world)  # its repair has not held
    assert count(world) == 1
    fail(world)
    assert count(world) == 2


def test_a_mild_fault_that_stays_counts_once_and_hides_no_other():
    world = fleet_of()
    report(world, "n1", {**DISK, "code": "fan"}, impact="avoid")
    world.settle(DAY)
    fail(world, 2)
    assert count(world) == 3
    world.settle(29 * DAY)
    assert not world.open("RESET_RECORDED")


def test_notes_silenced_faults_and_those_of_a_maintenance_do_not_count():
    world = fleet_of()
    world.n1.raise_fault(0, HARMLESS)
    fail(world, impact="note")
    rule = catalog.operators.SilenceRule(reason="r", lasts_s=HOUR, code="io-error", actions=True)
    world.operator(actions.silencing(["n1"], rule, "ana"))
    fail(world)
    fail(world, node="n2")
    world.hold(maintenance=True)
    report(world, "n1")
    world.settle(HOUR)
    world.operator(actions.ending_holds(world.state().all(catalog.scheduling.NODE_HELD), "done"))
    world.settle(DAY)  # the fault outlasts the maintenance
    assert (count(world), count(world, "n2")) == (0, 1)


def test_a_fault_is_taken_out_again_once_its_job_is_blamed():
    world = fleet_of()
    world.start_job("buggy", {"n1": [0], "n2": [0], "n3": [0]})
    world.jobs_leave = False
    for name in ("n1", "n2", "n3"):
        assert count(world) == (name != "n1")
        world.nodes[name].raise_fault(0, RESTART)
        world.settle(5)
    world.settle(HOUR)
    assert [count(world, name) for name in world.nodes] == [0] * 4


@pytest.mark.parametrize("what", [SERVER, DISK], ids=["outage", "breaker"])
def test_a_fault_of_many_nodes_counts_against_none(what):
    world = fleet_of()
    for name in world.nodes:
        report(world, name, what)
        world.settle(10)
    world.settle(2 * HOUR)
    world.resume()
    world.settle(HOUR)
    assert [count(world, name) for name in world.nodes] == [0] * 4


def test_a_hold_lapses_with_the_flag_and_then_so_does_the_record():
    world = fleet_of(flagged="hold")
    fail(world, 5)
    world.settle(24.5 * DAY)
    assert (count(world), status(world)) == (3, "held")
    world.settle(DAY)
    assert (count(world), status(world)) == (2, None)
    world.settle(2 * DAY)
    assert {each.name for each in world.bus.open.values()} == {"NPU_INVENTORY"}


@pytest.mark.parametrize("narrow", [True, False])
def test_a_release_gives_a_fresh_start_though_a_fault_is_still_open(narrow):
    world = fleet_of(flagged="hold")
    fail(world, 4)
    report(world, "n1", impact="avoid")
    world.hold()
    world.settle(HOUR)
    release = ReleaseFlags("new riser", repeats=narrow)
    assert "repeats" in [each.kind for each in release.closed_by_command(world.state(), "ana")]
    world.operator(release.drafts(world.state(), "ana"))
    world.settle(DAY)
    assert (count(world), bool(world.open("NODE_HELD"))) == (0, narrow)
    [ending] = world.log("INCIDENT_CLOSED", condition="repeats")
    assert ending.payload["reason"].endswith(": new riser")
    mend(world, "n1")
    fail(world)
    assert count(world) == 1


def test_a_replaced_card_takes_its_own_incidents_with_it():
    world = fleet_of(flagged="hold", budget=9)
    fail(world, 3)
    for _ in range(2):
        world.n1.raise_fault(1, RESTART)
        world.settle(DAY)
    assert status(world) == "held"
    world.n1.swap(1)
    world.settle(1)
    assert (count(world), status(world)) == (3, "avoided")


def test_the_cap_and_a_pause_put_a_hold_off_until_they_end():
    world = fleet_of(flagged="hold")
    fail(world, 5)
    fail(world, 5, node="n2")
    assert (status(world), status(world, "n2")) == ("held", "avoided")
    world.pause()
    world.release()
    world.settle(1)
    assert flag_of(world.state("n2")).obstacle == "automation is paused"
    world.resume()
    world.settle(1)
    assert status(world, "n2") == "held"


def test_the_scheduler_records_the_hold_and_places_no_job_there():
    site = fleet_of(make=Site, flagged="hold")
    fail(site, 5)
    site.submit("big", 13)
    site.settle(60)
    assert [each.condition for each in site.open("NODE_HELD")] == ["hold/repeats"]
    assert not site.log("JOB_STARTED")
    site.operator(actions.releasing_repeats(site.state(), "mended"))
    site.settle(60)
    assert site.log("JOB_STARTED")


def test_a_pass_does_not_look_at_the_nodes_that_only_have_a_record(monkeypatch):
    world, looked_at, view = fleet_of(), set(), planner.NodeView
    for name in world.nodes:
        fail(world, node=name)
    monkeypatch.setattr(
        planner, "NodeView", lambda node, **flags: looked_at.add(node.name) or view(node, **flags)
    )
    fail(world)
    assert looked_at == {"n1"}


def test_the_page_lists_the_faults_although_they_have_cleared():
    world = fleet_of(flagged="hold")
    fail(world, 5)
    [fault] = pages(world)[0].payload["faults"]
    assert (fault["code"], fault["component"]) == ("io-error", "disk/nvme0")
