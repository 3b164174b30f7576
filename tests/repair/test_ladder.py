"""The ladder's rules, on the virtual clock of `ladder_world.py`."""

import pytest

from ftbus import catalog
from ftbus_agents.console.operator import actions
from tests.repair.ladder_world import (
    POWER_CYCLE,
    REBOOT,
    REBOOT_S,
    RESET,
    LadderWorld,
)
from tests.repair.world import FREE, PRE_SEPARATE, RESTART, SEPARATE

HOUR, DAY = 3600, 86400
WITH_BURN_IN = ("reset", "reboot", "power-cycle", "burn-in")
ONLY_REBOOTS = frozenset({"reset", "reboot"})


def run_until(world, name, seconds=HOUR):
    count = len(world.log(name))
    for _ in world.steps(seconds):
        if len(world.log(name)) > count:
            return
    raise AssertionError(f"no {name}")


def never_takes_work_until(world, is_over, seconds=2 * HOUR):
    for _ in world.steps(seconds):
        if is_over():
            return
        assert not world.takes_work()
    raise AssertionError("it is not over")


@pytest.mark.parametrize(
    ("survives", "climbed"),
    [(0, []), (RESET, ["reboot"]), (REBOOT, ["reboot", "power-cycle"])],
)
def test_a_chips_fault_climbs_only_as_far_as_it_must(survives, climbed):
    world = LadderWorld()
    world.start_job("llama", {"n1": (5,)})
    world.n1.raise_fault(3, RESTART, lasting=survives)
    world.settle(HOUR)
    assert (world.resets, world.n1.history) == (2 if survives else 1, climbed)
    assert world.takes_work(device=3)
    assert not world.log("OPERATOR_NEEDED") + world.log("DEVICE_ISOLATED")
    world.settle(DAY)
    assert [each.name for each in world.bus.open.values()] == ["NPU_INVENTORY"]


def test_a_fault_that_nothing_mends_is_isolated_and_its_page_says_what_was_tried():
    world = LadderWorld()
    world.n1.raise_fault(3, RESTART, lasting=POWER_CYCLE)
    world.settle(3 * DAY)
    assert world.n1.history == ["reboot", "power-cycle"]
    [page] = world.log("OPERATOR_NEEDED")
    assert "a reboot and a power cycle did not mend it" in page.payload["reason"]
    assert [each.split()[1] for each in page.payload["tried"]] == [
        "reset",
        "reset",
        "reboot",
        "power",
    ]
    assert world.takes_work(device=0) and not world.takes_work(device=3)


def test_a_nodes_fault_that_nothing_mends_pages_once_and_is_not_rebooted_again():
    world = LadderWorld()
    world.n1.raise_node_fault(survives=POWER_CYCLE)
    world.settle(3 * DAY)
    assert world.n1.history == ["reboot", "power-cycle"]
    [page] = world.log("OPERATOR_NEEDED")
    assert "which a reboot and a power cycle did not mend" in page.payload["reason"]
    assert not world.takes_work()


def test_a_fault_that_is_back_after_the_boot_gets_the_next_rung():
    world = LadderWorld()
    for _ in range(3):
        world.n1.raise_node_fault()
        world.settle(HOUR)
    assert world.n1.history == ["reboot", "power-cycle"]
    assert len(world.pages()) == 1


def test_a_node_has_a_budget_of_reboots_whatever_its_faults():
    world = LadderWorld(remedies=ONLY_REBOOTS)
    for code in "abc":
        world.n1.raise_node_fault(code)
        world.settle(HOUR)
    assert world.n1.history == ["reboot", "reboot"]
    assert len(world.pages()) == 1


def test_a_fault_that_resets_mend_is_isolated_for_its_returns_and_not_rebooted():
    world = LadderWorld()
    for _ in range(3):
        world.n1.raise_fault(3, RESTART)
        world.settle(HOUR)
    assert world.open("DEVICE_ISOLATED") and not world.n1.history


@pytest.mark.parametrize(
    ("world", "remedy", "reason"),
    [
        (lambda: LadderWorld(remedies=frozenset({"reset"})), "reboot", "does not name reboot"),
        (lambda: LadderWorld(remedies=ONLY_REBOOTS, can=("reset",)), "reboot", "no reboot command"),
        (lambda: LadderWorld(can=None), "reboot", "no reboot command"),
        (lambda: LadderWorld(remedies=ONLY_REBOOTS), "power-cycle", "does not name power-cycle"),
        (lambda: LadderWorld(nodes_with_bmc=frozenset()), "power-cycle", "--bmcs"),
    ],
)
def test_a_rung_that_is_off_is_planned_aloud_and_the_chip_is_isolated(world, remedy, reason):
    world = world()
    world.n1.raise_fault(3, RESTART, lasting=POWER_CYCLE)
    world.settle(HOUR)
    [plan] = world.open("REPAIR_PLANNED")
    assert (plan.payload["remedy"], plan.payload["obstacle"]) == (remedy, "off")
    assert reason in plan.payload["reason"]
    assert len(world.log("REPAIR_REQUESTED")) == (remedy == "power-cycle")
    assert world.open("DEVICE_ISOLATED")


def test_an_observer_only_plans():
    world = LadderWorld(act=False)
    world.n1.raise_node_fault()
    world.settle(HOUR)
    [plan] = world.open("REPAIR_PLANNED")
    assert "obstacle" not in plan.payload and not world.log("REPAIR_REQUESTED")
    world.restart_controller(act=True)
    world.settle(HOUR)
    assert world.n1.history == ["reboot"] and not world.open("REPAIR_PLANNED")


@pytest.mark.parametrize("remedies", [{"reset", "reboot"}, {"reboot"}])
def test_a_chip_that_cannot_be_reset_goes_straight_to_the_reboot(remedies):
    world = LadderWorld(remedies=frozenset(remedies))
    if "reset" in remedies:
        world.n1.cannot_reset[3] = "it is in a container"
        world.n1.restart()
    world.n1.raise_fault(3, RESTART)
    world.settle(HOUR)
    assert (world.resets, world.n1.history) == (0, ["reboot"])
    assert not world.log("OPERATOR_NEEDED")


@pytest.mark.parametrize("impact", ["avoid", "hold"])
def test_no_job_is_moved_for_a_mild_fault(impact):
    world = LadderWorld()
    world.start_job("llama", {"n1": (5,)})
    world.n1.raise_node_fault(impact=impact)
    world.settle(HOUR)
    assert world.obstacles("REPAIR_DEFERRED") == ["busy"] and not world.evacuated
    world.end_job("llama")
    world.settle(HOUR)
    assert world.n1.history == ["reboot"]


def silence(world):
    rule = catalog.operators.SilenceRule(reason="known", lasts_s=DAY, code="nic", actions=True)
    world.operator(actions.silencing(["n1"], rule, None))


@pytest.mark.parametrize(
    "obstacle",
    [
        LadderWorld.hold,
        LadderWorld.hold_as_admin,
        LadderWorld.pause,
        silence,
        lambda world: world.hold(maintenance=True),
        lambda world: world.n1.crash(noticed=True),
        lambda world: world.start_unscheduled(world.n1, "by-hand"),
    ],
)
@pytest.mark.parametrize("after", ["NODE_FAULT", "REPAIR_REQUESTED", "GROUP_DRAINED"])
def test_nothing_is_rebooted_past_an_obstacle(obstacle, after):
    world = LadderWorld()
    world.n1.raise_node_fault()
    run_until(world, after)
    obstacle(world)
    world.settle(3 * HOUR)
    assert not world.n1.history


def test_a_node_that_awaits_a_person_is_not_rebooted():
    world = LadderWorld()
    world.n1.raise_node_fault("memory/uncorrected", remedy="repair")
    world.n1.raise_node_fault()
    world.settle(HOUR)
    assert world.obstacles("REPAIR_DEFERRED") == ["held"] and len(world.pages()) == 1


def test_faults_that_are_a_jobs_or_have_a_shared_cause_reboot_nothing():
    world = LadderWorld(4, breaker_min_nodes=9)
    for node in world.nodes.values():
        node.raise_node_fault(shared="nfs/home")
        world.settle(5)
    world.start_job("buggy", {"n1": (0, 1, 2)})
    for device in range(3):
        world.n1.raise_fault(device, RESTART, lasting=RESET)
    world.settle(HOUR)
    assert world.log("JOB_BLAMED") and world.log("OUTAGE_DETECTED")
    assert not world.log("REPAIR_REQUESTED")


def test_reboots_and_resets_share_the_fleets_limit():
    world = LadderWorld(4, max_concurrent=2, breaker_min_nodes=9)
    world.n1.raise_fault(0, FREE)
    for name in ("n2", "n3", "n4"):
        world.nodes[name].raise_node_fault()
    most = 0
    for _ in world.steps(HOUR):
        most = max(most, len(world.open("RESET_REQUESTED") + world.open("REPAIR_REQUESTED")))
    assert most == 2
    assert [node.history for node in world.nodes.values()] == [[], *[["reboot"]] * 3]


def test_quick_reboots_do_not_hide_their_nodes_from_the_breaker():
    world = LadderWorld(4, breaker_window_s=HOUR)
    for name in ("n1", "n2", "n3"):
        world.nodes[name].raise_node_fault()
        world.settle(600)
    assert world.open("AUTOMATION_PAUSED") and not world.nodes["n3"].history
    world.resume()
    world.settle(HOUR)
    assert world.nodes["n3"].history == ["reboot"] and not world.open("AUTOMATION_PAUSED")


def test_a_rebooting_node_is_silent_without_a_page():
    world = LadderWorld(page_after_s=REBOOT_S / 4)
    world.n1.raise_node_fault()
    world.settle(HOUR)
    assert world.log("CLIENT_LOST") and not world.log("OPERATOR_NEEDED")


@pytest.mark.parametrize("manner", ["hangs", "is-ignored"])
def test_a_reboot_that_hangs_or_does_not_happen_gets_a_power_cycle(manner):
    world = LadderWorld()
    world.n1.next_reboot = manner
    world.n1.raise_node_fault(impact="avoid")  # which would not hold the node by itself
    run_until(world, "REPAIR_REQUESTED")
    never_takes_work_until(world, lambda: world.log("REPAIR_DONE"))
    world.settle(HOUR)
    assert world.n1.history == ["reboot", "power-cycle"]
    assert world.takes_work() and not world.log("OPERATOR_NEEDED")


@pytest.mark.parametrize("settings", [{"remedies": ONLY_REBOOTS}, {"scheduler": False}, {}])
def test_a_node_that_never_returns_is_one_page(settings):
    world = LadderWorld(**settings)
    world.n1.next_reboot, world.bmc_works = "hangs", False
    world.n1.raise_node_fault()
    world.settle(3 * DAY)
    [page] = world.log("OPERATOR_NEEDED")
    assert "has not come back" in page.payload["reason"]
    assert len(world.log("POWER_CYCLE_STARTED")) == (not settings)
    world.n1.up_at = world.now
    world.settle(HOUR)
    assert world.takes_work() and not world.pages()


def test_a_reboot_that_may_yet_happen_holds_its_node_until_a_release():
    world = LadderWorld(remedies=ONLY_REBOOTS, can=WITH_BURN_IN)
    world.n1.next_reboot = "is-ignored"
    world.ask("reboot")
    world.settle(3 * DAY)
    assert world.answers() == [("failed", "the reboot failed: the same boot id")]
    assert not world.takes_work() and len(world.pages()) == 1
    world.ask("burn-in")
    world.settle()
    assert world.answers()[-1] == ("declined", "no new boot has followed the node's last reboot")
    world.release()
    world.settle(HOUR)
    assert world.takes_work() and not world.pages()


def test_a_node_that_falls_silent_only_after_its_failed_reboot_is_not_power_cycled():
    world = LadderWorld()
    world.n1.next_reboot = "is-ignored"
    world.n1.raise_node_fault()
    run_until(world, "REPAIR_FAILED")
    world.settle(60)
    world.start_unscheduled(world.n1, "by-hand")
    world.n1.crash(noticed=True)
    world.settle(HOUR)
    assert not world.log("POWER_CYCLE_STARTED") and len(world.pages()) == 1


def test_an_agent_that_dies_before_it_accepts_gets_no_power_cycle():
    world = LadderWorld()
    world.n1.raise_node_fault()
    run_until(world, "REPAIR_ORDERED")
    world.n1.crash(noticed=True)
    world.settle(DAY)
    assert not world.log("POWER_CYCLE_STARTED")
    assert world.pages() == ["the node's agent is silent"]


@pytest.mark.parametrize("after", ["REPAIR_FAILED", "REPAIR_REQUESTED", "REPAIR_ORDERED"])
@pytest.mark.parametrize("obstacle", [LadderWorld.hold, LadderWorld.pause])
def test_a_hung_node_is_left_to_whoever_has_stepped_in(obstacle, after):
    world = LadderWorld()
    world.n1.next_reboot = "hangs"
    world.n1.raise_node_fault()
    run_until(world, "CLIENT_LOST")
    run_until(world, after)
    obstacle(world)
    world.settle(HOUR)
    assert len(world.pages()) == 1
    world.resume()  # by now, nobody knows what has happened to it
    world.settle(HOUR)
    assert not world.log("POWER_CYCLE_STARTED")


@pytest.mark.parametrize("after", ["REPAIR_ASKED", "REPAIR_REQUESTED", "REPAIR_FAILED"])
def test_what_a_backup_was_about_to_do_is_not_done(after):
    world = LadderWorld()
    world.n1.next_reboot = "hangs"
    world.ask("reboot")
    if after != "REPAIR_ASKED":
        run_until(world, after)
    before, world.now = list(world.n1.history), world.now + 60
    world.restart_controller(restored_at=world.now)
    world.settle(HOUR)
    assert world.n1.history == before


def test_a_node_that_is_never_drained_pages_and_is_rebooted_once_it_is_idle():
    world = LadderWorld()
    world.start_job("llama", {"n1": (5,)})
    world.jobs_leave = False
    world.n1.raise_node_fault()
    world.settle(HOUR)
    assert world.pages() == ["the node cannot be rebooted: the node is in use by llama"]
    assert len(world.log("REPAIR_REQUESTED")) == 1
    world.end_job("llama")
    world.settle(HOUR)
    assert world.n1.history == ["reboot"] and not world.pages()


def test_a_rebooted_node_takes_no_work_until_its_burn_in_has_passed():
    world = LadderWorld(can=WITH_BURN_IN)
    world.n1.passes_burn_in = False
    world.n1.raise_node_fault()
    run_until(world, "NODE_FAULT")
    never_takes_work_until(world, world.pages)
    [page] = world.pages()
    assert page.endswith("stress exited with 1. Its output ends:\nHBM error")

    world.release()  # which only has it tested again
    never_takes_work_until(world, lambda: len(world.log("REPAIR_FAILED")) == 2)
    world.settle(3 * DAY)
    assert world.n1.history == ["reboot", "burn-in", "burn-in"]
    assert len(world.log("OPERATOR_NEEDED")) == len(world.pages()) == 1

    world.n1.passes_burn_in = True
    world.ask("burn-in")
    world.settle(HOUR)
    assert world.answers() == [("done", "the burn-in passed")]
    assert world.takes_work() and not world.pages()


def isolate(world):
    world.n1.raise_fault(3, RESTART, lasting=RESET)
    world.settle(HOUR)
    world.n1.clear_fault(3, RESTART)


@pytest.mark.parametrize(
    ("break_it", "mend_it"),
    [
        (lambda w: w.n1.raise_fault(0, SEPARATE), lambda w: w.n1.swap(0)),
        (lambda w: w.n1.raise_node_fault(remedy="repair"), lambda w: w.n1.clear_node_fault()),
        (isolate, LadderWorld.release),
    ],
)
def test_a_repaired_node_is_held_for_its_burn_in_even_with_the_controller_away(break_it, mend_it):
    world = LadderWorld(can=WITH_BURN_IN, remedies=frozenset({"reset"}))
    break_it(world)
    world.settle(HOUR)
    assert not world.n1.history
    world.controller = None
    mend_it(world)
    world.settle(HOUR)
    assert not world.takes_work()
    world.restart_controller()
    never_takes_work_until(world, lambda: world.log("REPAIR_DONE"))
    world.settle(HOUR)
    assert world.n1.history == ["burn-in"] and world.takes_work()


def test_a_link_that_comes_back_by_itself_needs_no_burn_in():
    world = LadderWorld(can=WITH_BURN_IN)
    world.n1.raise_fault(0, PRE_SEPARATE)
    world.settle(60)
    world.n1.clear_fault(0, PRE_SEPARATE)
    world.settle(HOUR)
    assert not world.log("REPAIR_RECORDED")


def test_a_burn_in_that_fails_everywhere_trips_the_breaker():
    world = LadderWorld(6, can=WITH_BURN_IN, max_concurrent=1)
    for name, node in world.nodes.items():
        node.passes_burn_in = False
        world.ask("burn-in", name)
    world.settle(HOUR)
    assert len(world.log("REPAIR_FAILED")) == 3 and world.open("AUTOMATION_PAUSED")


@pytest.mark.parametrize(
    ("remedy", "devices", "answer"),
    [
        ("reset", (0, 1, 2, 3), "the reset is done"),
        ("reboot", (), "the reboot is done; the burn-in passed"),
        ("burn-in", (), "the burn-in passed"),
    ],
)
def test_an_operators_request_drains_and_is_carried_out_once(remedy, devices, answer):
    for crash_at in range(0, 40, 3):
        world = LadderWorld(can=WITH_BURN_IN, group_size=4)
        world.start_job("llama", {"n1": (1,)})
        world.hold()  # the operator's own hold is no obstacle
        world.ask(remedy, devices=devices)
        for step, _ in enumerate(world.steps(HOUR)):
            if step == crash_at:
                world.restart_controller()
        assert world.answers() == [("done", answer)] and world.evacuated == ["llama"]
        assert world.resets == (remedy == "reset") and world.n1.history.count("reboot") <= 1
        world.assert_no_repair_is_open()


@pytest.mark.parametrize(
    ("settings", "prepare", "reason"),
    [
        ({"act": False}, None, "without --act"),
        ({"remedies": frozenset({"reset"})}, None, "--remedies does not name reboot"),
        ({"can": ("reset",)}, None, "no reboot command"),
        ({}, LadderWorld.hold_as_admin, "someone else has drained"),
        ({}, lambda world: world.n1.crash(noticed=True), "silent"),
    ],
)
def test_a_request_that_cannot_be_carried_out_is_declined_at_once(settings, prepare, reason):
    world = LadderWorld(**settings)
    if prepare:
        prepare(world)
    world.ask("reboot")
    world.settle()
    [(outcome, said)] = world.answers()
    assert outcome == "declined" and reason in said
    assert not world.log("REPAIR_REQUESTED")


@pytest.mark.parametrize("after", ["REQUESTED", "ORDERED"])
@pytest.mark.parametrize(("remedy", "devices"), [("reboot", ()), ("reset", tuple(range(8)))])
def test_a_withdrawn_request_is_not_carried_out(remedy, devices, after):
    world = LadderWorld()
    world.ask(remedy, devices=devices)
    run_until(world, f"{'RESET' if devices else 'REPAIR'}_{after}")
    world.withdraw()
    world.settle(HOUR)
    assert not (world.n1.history or world.resets) and world.takes_work()


def test_asking_for_a_test_lets_no_reboot_past_the_operators_hold():
    world = LadderWorld(can=WITH_BURN_IN)
    world.hold()
    world.n1.raise_node_fault()
    world.ask("burn-in")
    world.settle(HOUR)
    [(outcome, reason)] = world.answers()
    assert outcome == "declined" and "a reboot is due first" in reason
    assert world.n1.history == []

    world.ask("reboot")
    world.settle(HOUR)
    assert world.n1.history == ["reboot", "burn-in"]


def test_a_fault_that_comes_during_a_test_gets_no_reboot_on_a_held_node():
    world = LadderWorld(can=WITH_BURN_IN)
    world.hold()
    world.ask("burn-in")
    run_until(world, "REPAIR_ACCEPTED")
    world.n1.raise_node_fault()
    world.settle(HOUR)
    assert world.n1.history == ["burn-in"] and len(world.answers()) == 1


def test_the_page_for_a_failed_burn_in_names_the_fault_that_led_to_it():
    world = LadderWorld(can=WITH_BURN_IN, flag_after=3)
    world.n1.passes_burn_in = False
    world.start_job("llama", {"n1": (3,)})
    world.n1.raise_fault(3, RESTART, lasting=RESET)
    world.settle(HOUR)
    [page] = [each.payload for each in world.open("OPERATOR_NEEDED")]
    [fault] = page["faults"]
    assert (fault["code"], fault["device"]) == (world.log("NPU_FAULT")[0].payload["code"], 3)
    assert fault["die_id"] == world.state().inventory.chips[3].die_id
    assert list(page["jobs"]) == ["llama"] and "a reboot" in " ".join(page["tried"])


def test_a_node_that_loses_its_burn_in_command_is_not_called_mended():
    world = LadderWorld(can=WITH_BURN_IN)
    world.n1.passes_burn_in = False
    world.ask("burn-in")
    world.settle(HOUR)
    world.n1.remedies = ("reset",)
    world.n1.crash()
    world.n1.restart()
    world.settle(HOUR)
    [end] = world.log("INCIDENT_CLOSED")
    assert end.payload["reason"].startswith("not mended, but returned untested")
