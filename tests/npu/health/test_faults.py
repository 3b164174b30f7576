import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftbus.codes import CARD_DROP, LINK_DOWN, RESET_FINISHED
from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.health import NodeHealth
from ftbus_agents.npu.observations import Assertion, DriverRestored, Dropped, ProbeFailed
from ftbus_agents.npu.policy import load_policy
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule, Grade
from tests.npu.health.rig import (
    HARMLESS,
    PARITY,
    ROWS_SPENT,
    START,
    UNLISTED,
    Rig,
    chip,
    policy_with,
)

SWITCH_DOWN = "[0x00f1fef5,155912,L2,na]"


@pytest.fixture
def rig():
    return Rig()


def test_an_alarm_opens_a_graded_fault_and_its_recovery_ends_it(rig):
    (fault,) = rig.alarm(PARITY, device=1).faults
    assert (fault.device, fault.code, fault.level) == (1, "80E18005", Level.RESTART_NPU)
    assert (fault.die_id, fault.first, fault.count, fault.track) == ("die-1", START, 1, "chip")
    (recovery,) = rig.recover(PARITY, device=1).faults
    assert (recovery.device, recovery.code, recovery.reason) == (1, "80E18005", "cleared")


def test_polls_that_say_nothing_new_change_nothing(rig):
    rig.poll(PARITY)
    rig.now += 60
    assert not rig.poll(PARITY)
    assert not rig.poll(device=1)
    assert rig.health.next_tick is None


def test_a_poll_and_a_callback_for_one_fault_count_once(rig):
    rig.poll(PARITY)
    rig.alarm(PARITY)
    rig.wait(10)
    assert (rig.fault(PARITY).count, rig.fault(PARITY).repeats) == (1, 1)


def test_one_poll_mends_a_lost_callback_and_a_lost_recovery(rig):
    rig.alarm(PARITY)
    rig.poll(ROWS_SPENT)
    assert list(rig.view) == [(0, "80E18402")]


def test_one_poll_mends_a_recovery_that_overtook_its_fault(rig):
    assert not rig.recover(PARITY)
    rig.alarm(PARITY)
    rig.poll()
    assert (rig.view, rig.reasons) == ({}, ["cleared"])


def test_a_recovery_ends_only_its_own_code_on_its_own_chip(rig):
    rig.alarm(PARITY)
    rig.alarm(ROWS_SPENT)
    rig.recover(PARITY)
    rig.recover(ROWS_SPENT, device=1)
    rig.poll(device=1)
    assert list(rig.view) == [(0, "80E18402")]


def test_codes_that_are_no_faults_are_not_stored(rig):
    assert not rig.alarm(RESET_FINISHED)
    assert not rig.poll(0, RESET_FINISHED, health=0)


def test_a_harmless_code_does_not_hide_an_unlisted_one(rig):
    rig.poll(HARMLESS, UNLISTED, health=3)
    assert (rig.level(HARMLESS), rig.level(UNLISTED)) == (Level.NOT_HANDLE, Level.SEPARATE_NPU)


def test_an_unlisted_code_goes_by_the_chips_health_until_an_alarm_gives_its_own_severity(rig):
    rig.poll(UNLISTED, health=1)
    assert rig.level(UNLISTED) is Level.NOT_HANDLE
    rig.poll(UNLISTED, health=2)
    assert rig.level(UNLISTED) is Level.SEPARATE_NPU
    rig.alarm(UNLISTED, severity=1)
    rig.poll(UNLISTED, PARITY, health=3)
    assert rig.level(UNLISTED) is Level.NOT_HANDLE
    rig.alarm(UNLISTED, severity=3)
    assert rig.level(UNLISTED) is Level.SEPARATE_NPU


def test_a_one_off_alarm_is_shown_for_a_while_and_then_clears(rig):
    rig.alarm(PARITY, Assertion.ONCE)
    rig.poll()
    rig.wait(4.9)
    assert rig.level(PARITY) is Level.RESTART_NPU
    rig.wait(0.2)
    assert rig.reasons == ["cleared"]


def test_a_one_off_alarm_that_a_poll_also_sees_is_one_episode(rig):
    rig.alarm(PARITY, Assertion.ONCE)
    rig.poll(PARITY)
    rig.wait(30)
    assert rig.fault(PARITY).repeats == 1


@pytest.mark.parametrize("assertion", [Assertion.OCCUR, Assertion.ONCE])
def test_a_flood_is_one_fault_for_each_code_with_a_count(rig, assertion):
    sizes = []
    for second in range(40):
        for code in range(29):
            for _ in range(5):
                rig.alarm(UNLISTED + code, assertion, count=138)
        rig.wait(1)
        if second in (20, 39):
            sizes.append(len(json.dumps(rig.health.save())))
    assert len(rig.view) == 29
    assert len(rig.log) <= 29 * (1 + 40 / 5)
    assert sizes[0] == sizes[1]
    assert rig.alarm(PARITY, device=1).faults
    rig.wait(5)
    last = [each for each in rig.log if each.code == "8FFF0001" and hasattr(each, "first")][-1]
    assert (last.count, last.first, last.last) == (40 * 5 * 138, START, START + 39)


def test_a_flood_that_ends_early_still_reports_its_count(rig):
    for _ in range(3):
        rig.alarm(PARITY)
    fault, recovery = rig.recover(PARITY).faults
    assert (fault.count, recovery.reason) == (3, "cleared")


@pytest.mark.parametrize("code", [HARMLESS, LINK_DOWN])
def test_a_flapping_code_stays_open_until_it_is_quiet(rig, code):
    for _ in range(300):
        rig.episode(code, lasting=0.05, then=0.05)
    assert len(rig.log) < 16
    assert rig.fault(code)
    rig.wait(5)
    assert not rig.view


def test_a_failed_probe_neither_opens_nor_clears(rig):
    rig.alarm(PARITY)
    rig.alarm(LINK_DOWN)
    failure = ProbeFailed(0, "dcmi_get_device_health", "no answer")
    assert [each.device for each in rig.see(failure).probes_failed] == [0]
    assert not rig.see(failure)
    rig.wait(600)
    assert (len(rig.view), rig.level(LINK_DOWN)) == (2, Level.NOT_HANDLE)
    assert rig.poll().probes_restored == (0,)
    assert not rig.view
    assert not rig.health.probe_failures


def test_a_failure_of_the_whole_driver_outlasts_readings(rig):
    rig.see(ProbeFailed(None, "dcmi_subscribe_fault_event", "-8020"))
    rig.poll()
    assert list(rig.health.probe_failures) == [None]
    assert rig.see(DriverRestored()).probes_restored == (None,)


def test_critical_health_with_no_code_is_not_taken_for_a_recovery(rig):
    rig.alarm(PARITY)
    assert rig.poll(health=3).probes_failed
    assert rig.fault(PARITY)


def test_a_dropped_chip_keeps_its_faults_until_it_is_read_again(rig):
    rig.alarm(ROWS_SPENT)
    rig.see(Dropped(0, "not ready"))
    assert not rig.see(Dropped(0, "not ready"))
    rig.recover(CARD_DROP)
    rig.see(ProbeFailed(0, "dcmi_get_device_health", "-8005"))
    assert (rig.level(CARD_DROP), len(rig.view), len(rig.health.chips)) == (Level.RESTART_NPU, 2, 2)
    rig.poll()
    assert not rig.view


def test_a_chip_missing_since_the_last_start_stays_listed_until_it_is_forgotten(rig):
    rig.restart()
    rig.find(chip(0))
    rig.poll()
    assert rig.health.all_read
    assert (list(rig.view), len(rig.health.chips)) == ([(1, "40F84E00")], 2)
    assert rig.call("forget").inventory
    assert (rig.reasons, rig.health.chips) == (["forgotten"], (chip(0),))


def test_chips_that_appear_late_become_usable_with_no_fault():
    rig = Rig(chips=0)
    assert rig.find(*map(chip, range(8))).inventory
    for device in range(8):
        assert not rig.health.all_read
        changes = rig.poll(device=device)
    assert changes.inventory
    assert (rig.health.all_read, len(rig.health.chips), rig.log) == (True, 8, [])


def test_an_alarm_that_comes_before_its_chip_is_listed_is_kept():
    rig = Rig(chips=0)
    rig.alarm(PARITY)
    rig.find(chip(0))
    assert rig.fault(PARITY).die_id == "die-0"


def test_a_swapped_card_closes_its_faults_and_takes_its_history_along(rig):
    rig.episode(PARITY)
    rig.alarm(PARITY)
    rig.restart()
    rig.find(chip(0, "new"), chip(1))
    assert rig.reasons == ["cleared", "replaced"]
    fresh = rig.episode(PARITY)
    assert (fresh.die_id, fresh.repeats) == ("new", 1)
    rig.restart()
    rig.find(chip(0, "new"), chip(1, "die-0"))
    rig.alarm(PARITY, device=1)
    assert rig.fault(PARITY, 1).isolate


def test_a_die_id_that_cannot_be_read_is_no_swap(rig):
    rig.alarm(PARITY)
    assert not rig.find(chip(0).model_copy(update={"die_id": None}), chip(1))


def test_after_a_restart_faults_stay_open_until_a_reading_clears_them(rig):
    rig.alarm(PARITY)
    rig.alarm(ROWS_SPENT, Assertion.ONCE)
    before = dict(rig.view)
    rig.restart(down_s=600)
    rig.find(chip(0), chip(1))
    rig.recover(PARITY)
    rig.poll(device=1)
    assert not rig.call("tick")
    assert (rig.view, rig.health.all_read) == (before, False)
    rig.poll(PARITY)
    assert (list(rig.view.values()), rig.health.all_read) == ([before[0, "80E18005"]], True)


@pytest.mark.parametrize("damage", [{"version": 2}, {"chips": [{"device": "x"}]}])
def test_saved_state_that_cannot_be_used_is_refused(rig, damage):
    with pytest.raises(InvalidInput, match="damaged, or from a newer ftbus"):
        NodeHealth(load_policy(None), rig.health.save() | damage)


def test_a_reset_masks_what_it_causes_on_its_own_chips_only(rig):
    rig.call("begin_reset", [0])
    assert not rig.see(Dropped(0, "not ready"))
    assert not rig.see(ProbeFailed(0, "dcmi_get_device_health", "-8005"))
    assert not rig.alarm(CARD_DROP)
    assert not rig.alarm(LINK_DOWN)
    assert rig.alarm(ROWS_SPENT)
    assert rig.see(Dropped(1, "not ready"))
    rig.call("end_reset", [0])
    assert rig.see(Dropped(0, "not ready"))


def test_a_probe_that_still_fails_when_a_reset_ends_is_reported(rig):
    rig.call("begin_reset", [0, 1])
    for device in (0, 1):
        rig.see(ProbeFailed(device, "dcmi_get_device_health", "no answer"))
    rig.poll(device=1)
    assert [each.device for each in rig.call("end_reset", [0, 1]).probes_failed] == [0]


def test_a_chip_that_a_reset_lost_drops_when_the_reset_ends(rig):
    rig.call("begin_reset", [0, 1])
    assert not rig.find()
    rig.poll(device=1)
    rig.call("end_reset", [0, 1])
    assert list(rig.view) == [(0, "40F84E00")]


@pytest.mark.parametrize("read_before_the_end", [True, False])
def test_a_fault_that_a_reset_mends_says_so(rig, read_before_the_end):
    rig.alarm(PARITY)
    rig.call("begin_reset", [0])
    if not read_before_the_end:
        rig.call("end_reset", [0])
    rig.poll()
    assert rig.reasons == ["reset"]


def test_a_fault_that_survives_a_reset_is_the_same_episode(rig):
    (before,) = rig.alarm(PARITY).faults
    rig.call("begin_reset", [0])
    rig.recover(PARITY)
    rig.call("end_reset", [0])
    rig.poll(PARITY)
    assert rig.log == [before]
    rig.poll()
    assert rig.reasons == ["cleared"]


def test_nothing_counts_in_maintenance_and_every_chip_is_read_after_it(rig):
    rig.alarm(LINK_DOWN)
    assert rig.call("set_maintenance", True).inventory
    rig.restart()
    assert rig.health.in_maintenance
    assert not any([rig.find(), rig.alarm(PARITY), rig.see(Dropped(0, "gone")), rig.poll()])
    rig.wait(3600)
    rig.call("set_maintenance", False)
    rig.find(chip(0), chip(1))
    rig.poll(LINK_DOWN)
    assert (rig.level(LINK_DOWN), rig.health.all_read) == (Level.NOT_HANDLE, False)
    rig.poll(device=1)
    assert rig.health.all_read


def test_a_switch_alarm_is_a_fault_of_every_chip_that_no_poll_clears(rig):
    rig.call("set_switch_alarms", [SWITCH_DOWN.upper()])
    rig.restart()
    rig.find(chip(0), chip(1), chip(2))
    rig.poll()
    assert [rig.level(SWITCH_DOWN, device) for device in range(3)] == [Level.SEPARATE_NPU] * 3
    assert rig.fault(SWITCH_DOWN).track == "switch"
    assert not rig.call("set_switch_alarms", [SWITCH_DOWN])
    rig.call("set_switch_alarms", [])
    assert rig.reasons == ["cleared"] * 3


def test_an_unlisted_or_malformed_switch_code_is_shown_and_stops_nothing(rig):
    rig.call("set_switch_alarms", ["[0x1,2,npu,na]", "80E18005"])
    assert rig.level("[0x1,2,npu,na]") is rig.level("[80E18005]") is Level.SUB_HEALTH


def test_a_new_policy_grades_open_faults_again(rig):
    rig.alarm(PARITY)
    rig.call("set_switch_alarms", [SWITCH_DOWN])
    assert not rig.call("set_policy", load_policy(None))
    mild = Grade(Level.NOT_HANDLE, "ours")
    rig.call("set_policy", policy_with(codes={PARITY: mild}, switch_codes={SWITCH_DOWN: mild}))
    assert {(fault.level, fault.rule) for fault in rig.view.values()} == {mild}


STRICT = policy_with(
    frequency={
        PARITY: FrequencyRule(2, 60, Level.SEPARATE_NPU, 60),
        LINK_DOWN: FrequencyRule(1, 60, Level.RESTART_NPU),
    },
    duration={PARITY: DurationRule(0, 0, Level.SUB_HEALTH)},
)
codes = st.sampled_from([PARITY, LINK_DOWN, CARD_DROP, UNLISTED])
steps = st.one_of(
    st.tuples(st.just("alarm"), codes, st.sampled_from(Assertion)),
    st.lists(codes, max_size=2).map(lambda active: ("poll", *active)),
    st.tuples(st.just("wait"), st.sampled_from([0.5, 5, 21, 61])),
    st.sampled_from(
        [
            ("restart",),
            ("restart", STRICT),
            ("find",),
            ("find", chip(0)),
            ("find", chip(0, "other")),
            ("see", Dropped(0, "gone")),
            ("see", ProbeFailed(0, "call", "hung")),
            ("call", "forget"),
            ("call", "begin_reset", [0]),
            ("call", "end_reset", [0]),
            ("call", "set_maintenance", True),
            ("call", "set_maintenance", False),
            ("call", "set_policy", STRICT),
            ("call", "set_policy", load_policy(None)),
        ]
    ),
)


@settings(max_examples=200)
@given(st.lists(steps, min_size=10, max_size=40), st.sets(codes))
def test_whatever_came_before_the_faults_converge_on_the_last_reading(history, active):
    rig = Rig(chips=1)
    for method, *arguments in history:
        getattr(rig, method)(*arguments)
    rig.call("set_maintenance", False)
    rig.call("end_reset", [0])
    rig.poll(*active)
    assert all(rig.fault(code) for code in active)
    rig.wait(61)
    assert {int(code, 16) for _, code in rig.view} == active
    assert rig.health.next_tick is None
