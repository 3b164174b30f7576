"""The codes that are derived from an Ascend 950's dead ports."""

import pytest

from ftbus.codes import CARD_DROP
from ftbus.events.catalog.npu import Fault, Level
from ftbus_agents.npu.health.ports import SETTLE_S
from ftbus_agents.npu.observations import ProbeFailed, Reading
from tests.npu.health.rig import Rig, chip, policy_with

UB, ONE_CHIP, EVERY_CHIP = 0x81B18603, 0x20001002, 0x20000002
UBOE, ONE_PORT, BOTH_PORTS = 0x81078607, 0x110000002, 0x110001024
CHIPS = [chip(device).model_copy(update={"family": "950"}) for device in range(3)]
SETTLED_S = SETTLE_S + 0.1


def rig_of_950s(policy=None):
    rig = Rig(policy, chips=3)
    rig.find(*CHIPS)
    return rig


@pytest.fixture
def rig():
    return rig_of_950s()


def worst_ever(rig):
    return max(change.level for change in rig.log if isinstance(change, Fault))


def test_a_dead_ub_port_separates_its_chip_until_it_is_up(rig):
    rig.alarm(UB)
    rig.wait(SETTLED_S)
    rig.poll(UB)
    assert (rig.level(UB), rig.level(ONE_CHIP)) == (Level.NOT_HANDLE, Level.SEPARATE_NPU)
    assert rig.reasons == []
    rig.recover(UB)
    assert rig.view == {}


def test_no_other_family_derives_anything():
    rig = Rig()
    rig.poll(UB, UBOE)
    rig.wait(60)
    assert worst_ever(rig) is Level.NOT_HANDLE


@pytest.mark.parametrize("policy", [None, policy_with(codes={})], ids=["built-in", "older"])
def test_a_switch_that_fails_and_returns_chip_by_chip_ends_no_job(policy):
    rig = rig_of_950s(policy)
    for device in range(3):
        rig.alarm(UB, device=device, severity=1)
        rig.wait(0.3)
    rig.wait(60)
    assert [rig.level(EVERY_CHIP, device) for device in range(3)] == [Level.SUB_HEALTH] * 3
    for device in range(3):
        rig.recover(UB, device=device)
        rig.wait(0.3)
    assert (rig.view, worst_ever(rig)) == ({}, Level.SUB_HEALTH)


def test_the_chip_whose_port_stays_dead_after_the_switch_returns_is_separated(rig):
    for device in range(3):
        rig.poll(UB, device=device)
    rig.poll(device=1)
    rig.poll(device=2)
    rig.wait(SETTLED_S)
    assert set(rig.view) == {(0, "81B18603"), (0, "20001002")}


def test_the_links_that_a_reset_takes_down_separate_no_neighbour(rig):
    rig.call("begin_reset", [2])
    rig.alarm(UB, device=0)
    rig.alarm(UB, device=2)
    rig.wait(60)
    rig.poll(device=2)
    rig.call("end_reset", [2])
    rig.wait(1)
    rig.recover(UB)
    assert (rig.view, worst_ever(rig)) == ({}, Level.NOT_HANDLE)


def test_a_derived_fault_outlives_a_restart_and_a_failed_probe_and_ends_by_a_reading(rig):
    rig.poll(UB)
    rig.wait(SETTLED_S)
    rig.restart()
    rig.find(*CHIPS)
    rig.poll(UB)
    rig.see(ProbeFailed(0, "health", "it hangs"))
    rig.recover(UB)
    rig.wait(60)
    assert (rig.level(ONE_CHIP), rig.reasons) == (Level.SEPARATE_NPU, [])
    rig.poll()
    assert rig.view == {}


def test_a_chip_that_cannot_be_read_does_not_hide_a_dead_port_of_another(rig):
    rig.restart()
    rig.find(*CHIPS)
    rig.poll(UB)
    rig.poll(device=1)
    rig.wait(60)
    assert rig.level(ONE_CHIP) is None  # the last chip may yet have it too
    rig.see(ProbeFailed(2, "health", "it hangs"))
    rig.wait(SETTLED_S)
    assert rig.level(ONE_CHIP) is Level.SEPARATE_NPU


def test_bonded_ports_are_graded_by_how_many_are_down(rig):
    def levels_with(down):
        rig.see(Reading(0, 2, {UBOE: ""}, down))
        return rig.level(ONE_PORT), rig.level(BOTH_PORTS)

    assert levels_with(None) == levels_with(1) == (Level.SUB_HEALTH, None)
    assert levels_with(2) == levels_with(None) == (None, Level.PRE_SEPARATE_NPU)
    assert levels_with(0) == (None, None)


@pytest.mark.parametrize("absence", ["missing", "dropped", "unreadable"])
def test_a_chip_that_is_away_does_not_turn_a_failed_switch_into_dead_chips(rig, absence):
    if absence == "missing":
        rig.find(*CHIPS[:2])
    elif absence == "dropped":
        rig.alarm(CARD_DROP, device=2)
    else:
        rig.see(ProbeFailed(2, "health", "it hangs"))
    for device in range(2):
        rig.alarm(UB, device=device)
    rig.wait(60)
    for device in range(2):
        assert rig.level(EVERY_CHIP, device) is Level.SUB_HEALTH
        assert rig.level(ONE_CHIP, device) is None


def test_a_dead_port_stays_serious_when_no_other_chip_can_be_read(rig):
    rig.poll(UB)
    rig.wait(SETTLED_S)
    for device in (1, 2):
        rig.see(ProbeFailed(device, "health", "it hangs"))
    rig.wait(60)
    assert rig.level(ONE_CHIP) is Level.SEPARATE_NPU
