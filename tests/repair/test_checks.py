"""The node's last checks, one by one."""

from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus_agents.node.remedies.record import OrderRecord
from ftbus_agents.node.remedies.reset_checks import RESET_KINDS, ResetFacts, refusal, result
from tests.repair.world import RESTART, World

resets, scheduling = catalog.resets, catalog.scheduling


@pytest.fixture
def world():
    """Stopped with an order open that the agent has not seen."""
    world = World(group_size=4)
    world.n1.raise_fault(3, RESTART)
    next(_ for _ in world.steps() if world.open("RESET_ORDERED"))
    return world


def verdict(world, before=None, **changes):
    order = OrderRecord().next_order(RESET_KINDS, world.state())
    if before:
        before(world)
    health = world.n1.agent.health
    facts = ResetFacts(world.now, world.state(), health.chips, list(health.faults.values()))
    return refusal(order, replace(facts, **changes))


def close(name):
    return lambda w: w.publish(resets.RESET_CLOSED.closing(w.open(name)[0], catalog.Note()))


def bind(world):
    binding = catalog.ranks.Binding(devices=(2,))
    world.operator([catalog.ranks.RANK_BOUND.draft(binding, node="n1", job="j", condition="rank")])


def cordon(world):
    hold = scheduling.Hold(reason="cordoned")
    world.publish(scheduling.NODE_HELD.draft(hold, node="n1", condition=scheduling.FOREIGN_HOLD))


def test_nothing_outside_the_group_forbids_a_reset(world):
    world.start_job("far", {"n1": (4,)})
    assert verdict(world, jobs=[(5, "far")], maybe_booting=[6], unreadable=[7]) is None


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (lambda w: setattr(w, "now", w.now + 31), "too old"),
        (close("RESET_ORDERED"), "order is no longer open"),
        (close("RESET_REQUESTED"), "request is no longer open"),
        (lambda w: w.n1.clear_fault(3, RESTART), "fault is no longer open"),
        (lambda w: (w.n1.swap(3), w.n1.raise_fault(3, RESTART)), "not the chip that had the fault"),
        (lambda w: w.start_job("llama", {"n1": (0,)}), "in use by llama"),
        (bind, "in use by j"),
        (World.hold, "an operator holds"),
        (cordon, "cordoned"),
        (lambda w: w.hold(maintenance=True), "maintenance"),
    ],
)
def test_what_has_changed_since_the_order_forbids_it(world, before, reason):
    assert reason in verdict(world, before)


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"bus": None}, "cut off"),
        ({"jobs": [(1, "llama")]}, "in use by llama"),
        ({"maybe_booting": [0]}, "may be booting"),
        ({"unreadable": [3]}, "cannot be read"),
        ({"unreadable": [None]}, "cannot be read"),
        ({"in_maintenance": True}, "maintenance"),
        ({"chips": ()}, "not the chip"),
    ],
)
def test_what_only_the_node_knows_forbids_it(world, facts, reason):
    assert reason in verdict(world, **facts)


def test_an_order_for_a_smaller_group_than_would_go_down_is_refused(world):
    whole = {"reset_group": tuple(range(8))}
    chips = [chip.model_copy(update=whole) for chip in world.n1.agent.health.chips]
    assert "resets with devices 0-7" in verdict(world, chips=chips)


def test_an_answered_order_is_not_new_to_the_record_nor_to_a_wiped_one(world):
    record = OrderRecord()
    order = record.next_order(RESET_KINDS, world.state())
    answer = record.answer(order, result(order, resets.RESET_DONE, "n1"))
    stored = OrderRecord.model_validate(record.model_dump(mode="json"))
    assert stored.next_order(RESET_KINDS, world.state()) is None
    world.operator([answer])
    assert OrderRecord().next_order(RESET_KINDS, world.state()) is None


def test_a_released_controllers_order_for_a_chip_that_cannot_be_reset_is_refused(world):
    why = {"cannot_reset": "the agent is not root"}
    chips = [chip.model_copy(update=why) for chip in world.n1.agent.health.chips]
    assert verdict(world, chips=chips) == "device 3 cannot be reset: the agent is not root"
