import pytest

from ftbus.codes import LINK_DOWN
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.observations import Assertion
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule
from tests.npu.health.rig import HARMLESS, PARITY, ROWS_SPENT, Rig, policy_with

DAY = 86_400


@pytest.fixture
def rig():
    return Rig()


def twice_in_an_hour(level, release_s):
    return Rig(policy_with(frequency={HARMLESS: FrequencyRule(2, 3600, level, release_s)}))


def test_repeats_ask_for_isolation_and_leave_the_level_alone(rig):
    faults = [rig.episode(PARITY) for _ in range(4)]
    assert [fault.repeats for fault in faults] == [1, 2, 3, 4]
    assert [fault.isolate for fault in faults] == [False, False, True, True]
    assert (faults[2].level, faults[2].isolate_for_s) == (Level.RESTART_NPU, None)
    assert "3 or more episodes in 24 h" in faults[2].rule
    assert not rig.view


@pytest.mark.parametrize(("age", "isolate"), [(DAY, True), (DAY + 1, False)])
def test_an_episode_exactly_a_window_old_still_counts(rig, age, isolate):
    rig.episode(PARITY, lasting=1, then=9)
    rig.episode(PARITY, lasting=1, then=age - 11)
    rig.poll()
    assert rig.episode(PARITY).isolate is isolate


def test_repeats_are_counted_for_each_chip_and_one_offs_count(rig):
    for device in (0, 1, 0):
        rig.wait(10)
        rig.alarm(PARITY, Assertion.ONCE, device=device)
    assert rig.fault(PARITY).repeats == 2


def test_counters_survive_restarts_and_a_restart_counts_nothing(rig):
    rig.episode(PARITY)
    rig.alarm(PARITY)
    for _ in range(3):
        rig.restart(down_s=10)
        rig.poll(PARITY)
    assert (rig.fault(PARITY).repeats, rig.fault(PARITY).isolate) == (2, False)
    rig.poll()
    rig.restart()
    assert rig.episode(PARITY).isolate


def test_a_release_starts_the_count_again_and_keeps_active_faults(rig):
    rig.episode(PARITY)
    rig.episode(PARITY)
    rig.alarm(PARITY)
    rig.call("forget")
    assert (rig.fault(PARITY).isolate, rig.fault(PARITY).repeats) == (False, 1)
    rig.recover(PARITY)
    assert rig.episode(PARITY).repeats == 1


@pytest.mark.parametrize("by_restart", [True, False])
def test_a_changed_frequency_rule_applies_to_open_faults(rig, by_restart):
    rig.episode(PARITY)
    rig.alarm(PARITY)
    for times, isolate in ((2, True), (5, False)):
        rule = FrequencyRule(times, DAY, Level.MANUALLY_SEPARATE_NPU)
        policy = policy_with(frequency={PARITY: rule})
        rig.restart(policy) if by_restart else rig.call("set_policy", policy)
        assert rig.fault(PARITY).isolate is isolate


def test_a_frequency_level_stays_until_the_code_has_been_clear_for_its_release_window():
    rig = twice_in_an_hour(Level.SEPARATE_NPU, 60)
    assert rig.episode(HARMLESS).level is Level.NOT_HANDLE
    fault = rig.episode(HARMLESS, then=60)
    assert (fault.level, fault.isolate) == (Level.SEPARATE_NPU, False)
    assert rig.level(HARMLESS) is Level.SEPARATE_NPU
    rig.wait(0.002)
    assert not rig.view


def test_with_no_release_window_a_frequency_level_ends_with_the_code():
    rig = twice_in_an_hour(Level.SEPARATE_NPU, None)
    rig.episode(HARMLESS)
    assert rig.episode(HARMLESS, then=0).level is Level.SEPARATE_NPU
    assert not rig.view


@pytest.mark.parametrize(("level", "mended"), [("RestartNPU", True), ("SeparateNPU", False)])
def test_a_reset_ends_a_raised_level_only_if_that_asked_for_a_reset(level, mended):
    rig = twice_in_an_hour(Level(level), 3600)
    rig.episode(HARMLESS)
    rig.episode(HARMLESS)
    rig.call("begin_reset", [0])
    rig.poll()
    assert rig.reasons == (["cleared", "reset"] if mended else ["cleared"])


def test_a_link_that_stays_down_is_set_aside_until_it_has_stayed_up(rig):
    rig.alarm(LINK_DOWN)
    rig.wait(20)
    rig.call("tick")
    assert (rig.level(LINK_DOWN), rig.fault(LINK_DOWN).track) == (Level.NOT_HANDLE, "network")
    rig.wait(0.002)
    assert rig.level(LINK_DOWN) is Level.PRE_SEPARATE_NPU
    rig.recover(LINK_DOWN)
    rig.wait(50)
    rig.episode(LINK_DOWN, then=60)
    rig.poll()
    assert rig.level(LINK_DOWN) is Level.PRE_SEPARATE_NPU
    rig.wait(0.002)
    assert rig.reasons == ["cleared"]


def test_short_outages_neither_add_up_nor_count(rig):
    faults = [rig.episode(LINK_DOWN, lasting=19, then=1) for _ in range(10)]
    assert {(fault.level, fault.isolate) for fault in faults} == {(Level.NOT_HANDLE, False)}


def test_the_fifth_long_outage_in_a_day_asks_for_two_days_of_isolation(rig):
    faults = [rig.episode(LINK_DOWN, lasting=21, then=61) for _ in range(5)]
    assert [fault.isolate for fault in faults] == [False] * 4 + [True]
    assert (faults[4].level, faults[4].isolate_for_s) == (Level.PRE_SEPARATE_NPU, 2 * DAY)


@pytest.mark.parametrize(("ended_ago", "level"), [(5, Level.PRE_SEPARATE_NPU), (25, None)])
def test_alarms_that_waited_in_a_queue_are_timed_by_their_own_times(rig, ended_ago, level):
    rig.alarm(LINK_DOWN, ago=30)
    rig.recover(LINK_DOWN, ago=ended_ago)
    assert rig.level(LINK_DOWN) is level


def test_a_duration_rule_never_lowers_a_level():
    rig = Rig(policy_with(duration={ROWS_SPENT: DurationRule(1, 60, Level.SUB_HEALTH)}))
    assert rig.episode(ROWS_SPENT, lasting=2).level is Level.SEPARATE_NPU
    assert rig.level(ROWS_SPENT) is Level.SUB_HEALTH


def test_a_link_that_is_down_again_after_a_restart_never_looks_healthy(rig):
    rig.episode(LINK_DOWN, lasting=21)
    rig.restart(down_s=600)
    rig.poll(LINK_DOWN)
    assert (rig.level(LINK_DOWN), rig.reasons) == (Level.PRE_SEPARATE_NPU, [])


def test_a_release_ends_a_fault_that_only_a_rule_keeps_open(rig):
    rig.episode(LINK_DOWN, lasting=21)
    rig.call("forget")
    assert rig.reasons == ["forgotten"]


def test_a_changed_duration_rule_times_an_open_fault_again_and_counts_it_once(rig):
    rig.alarm(LINK_DOWN)
    rig.wait(30)
    rule = DurationRule(40, 60, Level.SEPARATE_NPU)
    rig.call("set_policy", policy_with(duration={LINK_DOWN: rule}))
    assert rig.level(LINK_DOWN) is Level.NOT_HANDLE
    rig.wait(11)
    assert (rig.level(LINK_DOWN), rig.fault(LINK_DOWN).repeats) == (Level.SEPARATE_NPU, 1)
