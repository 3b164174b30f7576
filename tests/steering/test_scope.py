"""Outside --only, and with no --act: what is planned, who is paged, and what `status` shows."""

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.control.election import CUT, scope_mark
from ftbus_agents.fleet.selector import parse_selector
from tests.repair.world import BOOT_S, BUSINESS, RESTART, SEPARATE, World
from tests.scheduler.test_core import Managed
from tests.steering.rig import Terminal
from tests.support.waiting import until_blocking

scheduling = catalog.scheduling

ELSEWHERE = {"only": parse_selector("n2")}


@pytest.mark.parametrize("code", [RESTART, SEPARATE])
@pytest.mark.parametrize(
    ("settings", "pages"),
    [(ELSEWHERE, 1), ({"act": False}, 0), ({"act": False, "page": True}, 1)],
    ids=["outside", "observing", "paging"],
)
def test_a_fatal_fault_that_nothing_will_mend_pages_once_until_it_clears(code, settings, pages):
    world = World(2, **settings)
    world.n1.raise_fault(3, code)
    world.settle(1)
    assert len(world.open("OPERATOR_NEEDED", node="n1")) == pages
    assert len(world.open("RESET_PLANNED")) == (code == RESTART)
    world.settle(3600)
    world.n1.clear_fault(3, code)
    world.settle(1)
    assert len(world.log("OPERATOR_NEEDED")) == pages and world.resets == 0
    assert [e.payload["reason"] for e in world.log("INCIDENT_CLOSED")] == ["it is mended"] * pages


def test_a_fault_that_may_clear_by_itself_pages_only_if_it_lasts():
    world = World(2, **ELSEWHERE)
    world.n1.raise_fault(3, BUSINESS)
    world.settle(599)
    assert not world.log("OPERATOR_NEEDED")
    world.settle(2)
    [page] = world.open("OPERATOR_NEEDED")
    assert "outside its --only" in page.payload["reason"]


def test_a_chip_that_would_be_isolated_and_a_silent_agent_page_outside_too():
    world = World(3, **ELSEWHERE)
    fault = catalog.npu.Fault(device=1, code="80E18005", level="ManuallySeparateNPU")
    world.publish(catalog.npu.NPU_FAULT.draft(fault, node="n1", condition="f"), Role.AGENT)
    world.nodes["n3"].crash(noticed=True)
    world.settle(700)
    pages = {each.node: each.payload["reason"] for each in world.open("OPERATOR_NEEDED")}
    assert "would isolate it" in pages["n1"] and "silent" in pages["n3"]
    assert world.open("ISOLATION_PLANNED") and not world.log("DEVICE_ISOLATED")


def test_a_wider_scope_takes_the_fault_over_and_does_not_call_it_mended():
    world = World(2, **ELSEWHERE)
    world.n1.raise_fault(3, RESTART)
    world.settle(1)
    world.restart_controller(only=parse_selector(None))
    world.settle(BOOT_S)
    [ending] = world.log("INCIDENT_CLOSED")
    assert world.resets == 1 and "still open" in ending.payload["reason"]


@pytest.mark.parametrize(("settings", "pages"), [({"only": "n2"}, 1), ({"act": False}, 0)])
def test_a_scheduler_plans_and_with_act_pages_for_a_hit_job_that_it_may_not_move(settings, pages):
    world = Managed(**settings)
    world.run()
    world.fault("n1")
    world.settle(60)
    assert world.open(scheduling.MOVE_PLANNED) and world.open(scheduling.HOLD_PLANNED)
    assert [each.job for each in world.open(catalog.bus.OPERATOR_NEEDED)] == ["train"] * pages
    assert not world.done
    del world.jobs["train"]
    world.settle()
    assert not world.open(catalog.bus.OPERATOR_NEEDED)


def test_a_scope_is_shown_as_it_can_be_read_back_unless_it_is_too_long_for_a_lease():
    only = parse_selector("n3, rack=r1,n[1-2]")
    assert scope_mark(only) == "only/rack=r1,n[1-3]"
    scattered = parse_selector(",".join(f"n{2 * each}" for each in range(500)))
    assert scope_mark(scattered).endswith(CUT) and len(scope_mark(scattered)) < 230


def test_status_shows_the_mode_and_scope_of_the_copies_that_lead(cluster):
    cluster.broker()
    terminal = Terminal(cluster)
    scheduler = cluster.start("scheduler", "--only", "rack=r1")
    cluster.start("reset-controller", "--page")
    modes = "reset-controller observes and pages, scheduler acts only on rack=r1"
    until_blocking(lambda: modes in terminal.says("status"))
    assert terminal.json("status")["only"] == {"reset-controller": None, "scheduler": "rack=r1"}
    assert scheduler.stop() == 0
    assert terminal.json("status")["only"]["scheduler"] is None
