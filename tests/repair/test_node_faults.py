"""Faults of nodes, with the repair controller and the built-in scheduler racing each other.

Each has its own lagging view of the log, and can be replaced between any two steps.
"""

import random

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.fleet.outages import WINDOW_S, threshold
from tests.console.rig import node_recovery
from tests.repair.test_with_scheduler import HOUR, Scheduler, Site, stir
from tests.repair.world import RESTART, World
from tests.support.seeds import seeds

node_events = catalog.node

DISK = {"source": "kernel", "component": "disk/nvme0", "code": "io-error"}
SERVER = {"source": "mounts", "component": "mount/data", "code": "hung", "shared": "nfs:files1"}
CHECK = {"source": "checks", "component": "scratch", "code": "check/scratch"}


def report(world, node, what=DISK, impact="drain", job=None, **fields):
    fields = {"remedy": "repair", "first": world.now, **what, **fields}
    fault = node_events.NodeFault(impact=impact, **fields)
    condition = f"fault/{fault.code}/{job}"
    draft = node_events.NODE_FAULT.draft(fault, node=node, job=job, condition=condition)
    return world.publish(draft, Role.AGENT)


def mend(world, node, what=DISK):
    recovery = node_events.NodeRecovery(**what)
    for event in world.open("NODE_FAULT", node=node):
        if event.payload["code"] == what["code"]:
            world.publish(node_events.NODE_RECOVERED.closing(event, recovery), Role.AGENT)


def nodes_of(events):
    return {event.node for event in events}


def working(size, **settings):
    """Each node has a job of its own."""
    site = Site(size, chips=1, group_size=1, **settings)
    for name in site.nodes:
        site.submit(f"on-{name}", 1)
    site.settle()
    return site


@pytest.mark.parametrize(
    ("closes_by", "ending"),
    [
        ("probe", "it closes by itself once its cause is gone"),
        ("quiet", "once it is mended, run: ftbus node release n1 --fault io-error"),
        ("person", "once it is mended, run: ftbus node release n1 --fault io-error"),
        ("reboot", "it closes when the node has rebooted; run: ftbus node reboot n1"),
    ],
)
def test_a_fault_pages_once_for_all_its_jobs_with_its_advice_and_the_next_step(closes_by, ending):
    world = World()
    for count, job in enumerate(["train", "other", "train"], start=1):
        fields = {"advice": "Replace the disk.", "description": "bad sector", "count": count}
        report(world, "n1", job=job, closes_by=closes_by, **fields)
        world.settle()
        world.restart_controller()
    [page] = world.log("OPERATOR_NEEDED")
    assert page.payload["reason"] == "io-error (drain) on disk/nvme0: bad sector"
    assert page.payload["remedy"].startswith("Replace the disk; ")
    assert page.payload["remedy"].endswith(ending)
    mend(world, "n1")
    world.settle()
    assert [each.payload["reason"] for each in world.log("INCIDENT_CLOSED")] == ["it is mended"]


@pytest.mark.parametrize(
    ("impact", "remedy", "at_once", "in_the_end"),
    [
        ("note", "repair", 0, 0),
        ("avoid", "none", 0, 0),
        ("avoid", "repair", 1, 1),
        ("hold", "none", 0, 1),
        ("abort", "repair", 1, 1),
    ],
)
def test_which_faults_page_and_when(impact, remedy, at_once, in_the_end):
    world = World()
    report(world, "n1", impact=impact, remedy=remedy)
    world.settle()
    assert len(world.log("OPERATOR_NEEDED")) == at_once
    world.settle(HOUR)
    assert len(world.log("OPERATOR_NEEDED")) == in_the_end


def test_two_disks_with_one_code_have_a_page_each():
    world = World()
    first = report(world, "n1")
    report(world, "n1", DISK | {"component": "disk/sda"}, job="train")
    world.settle()
    world.publish(node_recovery(first), Role.AGENT)
    world.settle()
    assert [each.payload["reason"] for each in world.log("INCIDENT_CLOSED")] == ["it is mended"]
    assert "disk/sda" in world.open("OPERATOR_NEEDED")[0].payload["reason"]


@pytest.mark.parametrize(
    ("bmc_code", "later_s", "pages"),
    [("memory", 0, 1), ("memory", 60, 1), ("memory", HOUR, 2), ("processor", 0, 2)],
)
def test_an_error_that_both_the_kernel_and_the_bmc_see_pages_once(bmc_code, later_s, pages):
    kernel = {"source": "kernel", "component": "memory", "code": "memory/uncorrected"}
    world = World()
    report(world, "n1", kernel)
    if later_s:
        world.settle(later_s)
    report(world, "n1", {"source": "bmc", "component": bmc_code, "code": f"bmc/failed/{bmc_code}"})
    world.settle(HOUR)
    world.restart_controller()
    world.settle()
    assert len(world.log("OPERATOR_NEEDED")) == pages
    mend(world, "n1", kernel)  # what is left must not go unpaged
    world.settle()
    [page] = world.open("OPERATOR_NEEDED")
    assert page.payload["reason"].startswith("bmc/failed/")


def test_without_act_nobody_is_paged():
    world = World(4, act=False)
    report(world, "n1")
    for node in world.nodes:
        report(world, node, SERVER)
    world.settle(HOUR)
    assert world.open("OUTAGE_DETECTED") and not world.log("OPERATOR_NEEDED")


def test_sources_that_cannot_read_hold_nothing_and_page_nobody():
    site = working(4)
    failure = node_events.SourceFailure(source="bmc", reason="no answer")
    for node in site.nodes:
        draft = node_events.SOURCE_FAILED.draft(failure, node=node, condition="bmc")
        site.publish(draft, Role.AGENT)
    site.settle(HOUR)
    assert not site.log("NODE_HELD") + site.log("OPERATOR_NEEDED") + site.log("AUTOMATION_PAUSED")


@pytest.mark.parametrize("device", [None, 0])
@pytest.mark.parametrize("impact", ["hold", "drain", "abort"])
def test_it_neither_causes_nor_prevents_a_chips_reset(impact, device):
    site = Site()
    report(site, "n1", impact=impact, device=device, code=f"{RESTART:08X}", remedy="reset")
    site.settle(HOUR)
    assert not site.log("RESET_REQUESTED")
    site.n1.raise_fault(0, RESTART)
    site.settle(HOUR)
    assert site.resets == 1 and len(site.open("NODE_HELD")) == 1


@pytest.mark.parametrize(("impact", "trips"), [("avoid", False), ("hold", True), ("drain", True)])
def test_eight_power_supplies_at_once_trip_the_breaker_before_any_job_is_moved(impact, trips):
    site = working(12)
    for node in list(site.nodes)[:8]:
        report(site, node, {"source": "bmc", "component": "psu/1", "code": "failed"}, impact)
        site.settle(0.1)
    site.settle(HOUR)
    assert bool(site.open("AUTOMATION_PAUSED")) == trips
    assert len(nodes_of(site.open("NODE_HELD"))) == 8 * trips
    assert len(site.log("OPERATOR_NEEDED")) == 8 + trips and not site.log("JOB_EVACUATE")


def test_the_breaker_adds_up_the_faults_of_nodes_and_of_chips():
    world = World(6)
    report(world, "n1")
    report(world, "n2", CHECK)
    world.settle()
    assert not world.open("AUTOMATION_PAUSED")
    world.nodes["n3"].raise_fault(0, RESTART)
    world.settle()
    assert world.open("AUTOMATION_PAUSED")[0].payload["nodes"] == ["n1", "n2", "n3"]


@pytest.mark.parametrize(("size", "nodes"), [(1, 2), (2, 2), (3, 3), (399, 3), (65_536, 10)])
def test_how_many_nodes_make_an_outage(size, nodes):
    assert threshold(size) == nodes


@pytest.mark.parametrize("what", [SERVER, CHECK])
@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("spread_s", [0, 1, 55])
def test_an_outage_is_one_page_and_drains_none_of_the_rest(spread_s, size, what):
    site = working(size)
    for node in site.nodes:
        report(site, node, what)
        if spread_s:
            site.settle(spread_s / size)
    site.settle(HOUR)
    first = set(list(site.nodes)[: threshold(size) - 1])
    assert nodes_of(site.log("NODE_HELD")) == (first if spread_s else set())
    assert len(site.log("JOB_EVACUATE")) == (len(first) if spread_s == 55 else 0)
    assert not site.open("NODE_HELD") and set(site.states().values()) == {"running"}
    [page] = site.log("OPERATOR_NEEDED")
    assert page.payload["reason"].startswith(f"{what.get('shared', what['code'])} fails on many")

    mended_from = len(site.bus.events)
    for node in site.nodes:
        mend(site, node, what)
        site.settle(120)
    after = {event.name for event in site.bus.events[mended_from:]}
    assert after == {"NODE_RECOVERED", "OUTAGE_DETECTED", "OUTAGE_ENDED", "INCIDENT_CLOSED"}
    assert not site.open("OUTAGE_DETECTED") + site.open("OPERATOR_NEEDED")


def test_the_scheduler_alone_spares_the_nodes():
    site = working(6)
    site.controller = None
    for node in site.nodes:
        report(site, node, CHECK)
    site.settle(HOUR)
    assert not site.log("NODE_HELD")


def test_a_server_and_the_check_that_fails_beside_it_are_one_page():
    site = working(6)
    for change in (report, mend):
        for what in (SERVER, CHECK):
            assert len(site.open("OPERATOR_NEEDED")) == (change is mend or what is CHECK)
            for node in site.nodes:
                change(site, node, what)
            site.settle(90)
    assert len(site.log("OPERATOR_NEEDED")) == len(site.log("INCIDENT_CLOSED")) == 1


def test_the_checks_that_fail_one_after_another_in_an_outage_do_not_trip_the_breaker():
    site = working(6)
    for node in site.nodes:
        report(site, node, SERVER)
    for number, node in enumerate(site.nodes):
        report(site, node, CHECK | {"code": f"check/{number}"})
        site.settle(5)
    assert not site.log("AUTOMATION_PAUSED")


def test_a_later_outage_has_its_own_page():
    site = working(4)
    for what in (SERVER, CHECK):
        for node in site.nodes:
            report(site, node, what)
        site.settle(HOUR)
    for node in site.nodes:
        mend(site, node, SERVER)
    site.settle()
    [page] = site.open("OPERATOR_NEEDED")
    assert page.payload["reason"].startswith("check/scratch") and site.log("INCIDENT_CLOSED")


def test_nodes_that_failed_long_before_or_stay_failed_long_after_are_at_fault_themselves():
    site = working(8)
    report(site, "n1", CHECK)
    site.settle(HOUR)
    for node in list(site.nodes)[1:]:
        report(site, node, CHECK)
    site.settle(HOUR)
    assert nodes_of(site.open("NODE_HELD")) == {"n1"}
    for node in list(site.nodes)[2:]:
        mend(site, node, CHECK)
    site.settle(WINDOW_S - 1)
    assert nodes_of(site.open("NODE_HELD")) == {"n1"}
    site.settle(2)
    assert (
        nodes_of(site.open("NODE_HELD")) == nodes_of(site.open("OPERATOR_NEEDED")) == {"n1", "n2"}
    )


def test_other_faults_are_handled_as_an_outage_begins_and_while_it_lasts():
    site = working(8)
    site.nodes["n8"].raise_fault(0, RESTART)
    for node in site.nodes:
        report(site, node, SERVER)
        site.settle(5)
    site.settle(HOUR)
    report(site, "n7")
    site.settle(HOUR)
    assert site.resets == 1 and not site.log("AUTOMATION_PAUSED")
    assert nodes_of(site.open("NODE_HELD")) == {"n7"}
    assert nodes_of(site.open("OPERATOR_NEEDED")) == {None, "n7"}


def test_an_outage_that_aborts_ranks_holds_its_nodes_but_is_still_one_page():
    site = working(4)
    for node in site.nodes:
        report(site, node, CHECK, "abort")
    site.settle(HOUR)
    assert set(site.states().values()) == {"waiting"} and len(site.log("OPERATOR_NEEDED")) == 1
    for node in site.nodes:
        mend(site, node, CHECK)
    site.settle(60)
    assert set(site.states().values()) == {"running"}


def race(site, dice, steps):
    """Let the actors take a few steps in any order, and sometimes replace a controller."""
    for _ in range(steps):
        dice.choice([site.scheduler, site.controller, site.ranks]).step(dice.choice([1, 2, 1000]))
        if dice.random() < 0.03:
            site.restart_controller()
        if dice.random() < 0.03:
            site.scheduler = Scheduler(site)


@pytest.mark.parametrize("seed", seeds(range(8)))
def test_an_outage_holds_through_races_and_restarts(seed):
    dice = random.Random(seed)
    site = working(dice.choice([4, 10]))
    nodes = dice.sample(list(site.nodes), k=len(site.nodes))
    for node in nodes:
        report(site, node, SERVER, remedy=dice.choice(["none", "reboot", "repair"]))
        race(site, dice, dice.randrange(20))
        site.now += dice.uniform(0, 15)
    site.settle(HOUR)
    for node in dice.sample(nodes, k=len(nodes)):
        mend(site, node, SERVER)
        race(site, dice, dice.randrange(20))
        site.now += dice.uniform(0, 60)
    site.settle(HOUR)
    assert nodes_of(site.log("NODE_HELD")) <= set(nodes[:2]) and len(site.log("JOB_EVACUATE")) <= 2
    assert [page.node for page in site.log("OPERATOR_NEEDED")] == [None]
    assert not site.log("AUTOMATION_PAUSED") + site.log("REPAIR_REQUESTED")
    assert not site.open("OUTAGE_DETECTED") + site.open("OPERATOR_NEEDED") + site.open("NODE_HELD")
    assert set(site.states().values()) == {"running"}


@pytest.mark.parametrize("seed", seeds(range(2)))
def test_among_faults_of_chips_and_crashes_no_job_is_lost_and_nothing_outlives_its_fault(seed):
    dice = random.Random(seed)
    site = Site(4, chips=4, group_size=2, cool_down_s=10, breaker_min_nodes=9)
    for _ in range(1000):
        stir(site, dice)
        node, what = dice.choice(list(site.nodes)), dice.choice([DISK, SERVER, CHECK])
        if dice.random() < 0.01:
            impact, device = dice.choice(list(node_events.Impact)), dice.choice([None, 1])
            mend(site, node, what)
            report(site, node, what, impact, device=device)
        elif dice.random() < 0.05:
            mend(site, node, what)
    site.resume()
    site.settle(HOUR)
    grave = (each for each in site.open("NODE_FAULT") if each.payload["impact"] == "abort")
    for fault in grave:
        devices = range(4) if "device" not in fault.payload else [1]
        assert not site.nodes[fault.node].jobs_on(devices), "a job runs on a fatal fault"
    for node in site.nodes:
        for what in (DISK, SERVER, CHECK):
            mend(site, node, what)
    for _ in range(8):
        for job in site.states():
            site.ranks.exit(job, 0)
        site.settle(HOUR)

    assert {each.payload["state"] for each in site.log("JOB_FINISHED")} == {"succeeded"}
    assert {each.payload["failures"] for each in site.log("JOB_STARTED")} == {0}
    assert all(each.payload.get("devices") for each in site.open("NODE_HELD"))
    assert all(each.condition.startswith("reset/") for each in site.open("OPERATOR_NEEDED"))
    assert not site.open("OUTAGE_DETECTED") + site.open("JOB_EVACUATE")
