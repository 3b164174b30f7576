"""The parts that need no process."""

import pytest

from ftbus.backoff import Backoff
from ftbus_agents.npu.driver.families import family_of, reset_group, vnpu_resource
from ftbus_agents.npu.driver.interface import ChipAddress
from ftbus_agents.npu.driver.reporter import CALLBACK_GRACE_S, CrossCheck
from ftbus_agents.npu.observations import Assertion, ChipAlarm, Reading


@pytest.mark.parametrize(
    ("model", "board", "family"),
    [
        ("Ascend910", 0xB4, "910A3"),
        ("910B3", 0xD1, "910A3"),
        ("310P3", 0, "310P"),
        ("I2", 0, "310P"),
        ("310B1", 0, "310B"),
        ("310B1", 0x81, "310B"),  # also the id of an A3 board
        ("310", None, "310"),
        ("910B4-1", 0x30, "910B"),
        ("A2G3", 0x30, "910B"),
        ("910B", 0, "910"),
        ("910ProB", 0, "910"),
        ("Ascend950PR", 0x28, "950"),
        ("610", 0, None),
        ("", 0, None),
    ],
)
def test_family_detection(model, board, family):
    assert family_of(model, board) == family


@pytest.mark.parametrize(
    ("family", "template", "resource"),
    [
        ("910", "vir02", "Ascend910-2c"),
        ("910", "vir16", "Ascend910-16c"),
        ("910B", "vir05_1c_16g", "Ascend910-5c.1cpu.16g"),
        ("910B", "vir10_3c_16g_nm", "Ascend910-10c.3cpu.16g.ndvpp"),
        ("910B", "vir10_4c_16g_m", "Ascend910-10c.4cpu.16g.dvpp"),
        ("910A3", "vir12_3c_32g", "Ascend910-12c.3cpu.32g"),
        ("310P", "vir01", "Ascend310P-1c"),
        ("310P", "vir02_1c", "Ascend310P-2c.1cpu"),
        ("310P", "vir04_3c_ndvpp", "Ascend310P-4c.3cpu.ndvpp"),
        ("310P", "vir04_4c_dvpp", "Ascend310P-4c.4cpu.dvpp"),
        ("310P", "novel", "Ascend310P-novel"),
    ],
)
def test_vnpus_have_huaweis_resource_names(family, template, resource):
    assert vnpu_resource(family, template) == resource


@pytest.mark.parametrize(
    ("partners", "cards"),
    [({0: 4, 4: 0}, {0, 4}), ({4: 0}, {0, 4}), ({0: None}, {0}), ({1: 5}, set(range(8)))],
)
def test_an_a3_resets_with_its_partner_card_or_in_doubt_with_the_node(partners, cards):
    chips = {ChipAddress(i // 2, i % 2, i): {"family": "910A3"} for i in range(16)}
    for slot, facts in chips.items():
        if slot.card in partners:
            facts["partner_card"] = partners[slot.card]
    assert reset_group(ChipAddress(0, 1, 1), chips) == [
        slot for slot in chips if slot.card in cards
    ]


def test_backoff_doubles_to_its_limit_and_starts_over_after_calm():
    backoff, now = Backoff(1, 8), 0
    for wait in (1, 2, 4, 8, 8):
        backoff.failed(now)
        now += wait
        assert not backoff.is_due(now - 0.01)
        assert backoff.is_due(now)
    backoff.failed(now + 100)
    assert backoff.is_due(now + 101)


def alarm(code, assertion=Assertion.OCCUR, device=0):
    return ChipAlarm(device, code, assertion, 3, "told", 0.0)


def poll(check, codes, *during):
    check.begin_poll(0)
    for each in during:
        check.note_alarm(each)
    return check.end_poll(Reading(0, 1 if codes else 0, dict.fromkeys(codes, "polled")), now=0)


def test_a_poll_never_contradicts_an_alarm_that_came_while_it_ran():
    check = CrossCheck()
    assert poll(check, [], alarm(1)) == Reading(0, 3, {1: "told"})
    assert poll(check, [1], alarm(1, Assertion.RECOVER)) == Reading(0, 0, {})
    assert poll(check, [], alarm(1, Assertion.ONCE), alarm(2, device=5)) == Reading(0, 0, {})


def test_a_poll_overrules_an_alarm_that_came_before_it():
    check = CrossCheck()
    check.note_alarm(alarm(1))
    assert poll(check, []).codes == {}


def test_only_a_change_with_no_callback_around_it_means_that_callbacks_have_stopped():
    check = CrossCheck()
    poll(check, [])
    check.note_alarm(alarm(1))
    poll(check, [1, 0xA8028802])  # older drivers list a black-box code beside the real one
    check.forget(0)
    poll(check, [])
    assert check.device_with_missed_callback(now=100) is None
    poll(check, [2])
    assert check.device_with_missed_callback(now=CALLBACK_GRACE_S / 2) is None
    assert check.device_with_missed_callback(now=CALLBACK_GRACE_S) == 0
    check.note_alarm(alarm(2))
    assert check.device_with_missed_callback(now=100) is None


def test_backoff_goes_on_doubling_when_each_try_hangs_for_longer_than_a_calm():
    backoff, now, waits = Backoff(1, 8), 0, []
    for _ in range(5):
        waits.append(backoff.failed(now + 60, began=now))
        now = backoff.due
    assert waits == [1, 2, 4, 8, 8]
