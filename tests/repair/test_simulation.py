"""Seeded chaos: any actor may lag or crash between any two steps. A seed replays a failure.

The chips themselves object to a reset of a busy group, to a second call for one order, and to a
job that starts in mid-reset: see `Node.call_reset` and `World.start_job`.
"""

import random
from collections import Counter

import pytest

from ftbus_agents.repair.handshake import ANSWER_GRACE_S
from ftbus_agents.repair.planner import RepairPlanner
from tests.repair.world import (
    AI_CORE,
    BUSINESS,
    FREE,
    REQUEST,
    RESTART,
    RESTART_TOO,
    SEPARATE,
    World,
)
from tests.support.seeds import seeds

CODES = [RESTART, RESTART, RESTART_TOO, AI_CORE, REQUEST, BUSINESS, FREE, SEPARATE]
CHIPS = 4


class Chaos:
    steps = 2500

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.world = self.make_world(seed)
        self.world.on_decision = self.compare_with_a_new_planner
        self.jobs = 0

    def make_world(self, seed):
        return World(
            3,
            chips=CHIPS,
            group_size=self.random.choice([2, 4]),
            scheduler=seed % 3 > 0,
            keep_held=seed % 5 == 0,
            max_concurrent=2,
            cool_down_s=self.random.choice([0, 30]),
            budget_window_s=600,
            drain_timeout_s=120,
            reset_timeout_s=90,
            breaker_min_nodes=self.random.choice([3, 9]),
            flag_after=1,
            flag_window_s=600,
            flagged="avoid",
        )

    def compare_with_a_new_planner(self, controller, drafts):
        if self.random.random() < 0.3:
            fresh = RepairPlanner(self.world.settings).decide(controller.fleet, self.world.now)
            assert Counter(map(repr, drafts)) == Counter(map(repr, fresh.drafts))

    def moves(self):
        return {
            self.step: 200, self.pass_time: 20, self.fault: 5, self.heal: 2, self.start_job: 12,
            self.end_job: 8, self.crash_controller: 5, self.crash_agent: 5, self.restart_agent: 15,
            self.outage: 4, self.mishap: 2, self.mend: 4, self.operate: 3,
        }  # fmt: skip

    def run(self):
        moves = self.moves()
        for move in self.random.choices([*moves], [*moves.values()], k=self.steps):
            move(self.random.choice([*self.world.nodes.values()]), self.random.randrange(CHIPS))
            self.check_limits()

    def check_limits(self):
        assert len(self.world.open("RESET_REQUESTED")) <= 2

    def step(self, *_):
        self.random.choice(self.world.actors()).step(self.random.choice([1, 2, 1000]))

    def pass_time(self, *_):
        self.world.now += self.random.choice([0.1, 1, 3, 10, 25])

    def fault(self, node, device):
        node.raise_fault(device, self.random.choice(CODES), lasting=self.random.random() < 0.15)

    def heal(self, node, device):
        for code in list(node.codes[device]):
            node.clear_fault(device, code)

    def start_job(self, node, device):
        scheduler = self.world.scheduler
        devices = tuple(range(device, CHIPS))[: self.random.choice([1, 3])]
        allowed = all(
            scheduler.may_place(node.name, each) if scheduler else not node.is_booting(each)
            for each in devices
        )
        if allowed and not node.jobs_on(devices):
            self.jobs += 1
            self.world.start_job(f"job{self.jobs}", {node.name: devices})

    def end_job(self, node, _):
        for job in list(node.jobs):
            self.world.end_job(job)

    def crash_controller(self, *_):
        self.world.restart_controller()

    def crash_agent(self, node, _):
        if node.agent and self.random.random() < 0.2:
            node.agent.dies_before_call = True
        elif node.agent:
            node.crash(noticed=self.random.random() < 0.3)

    def outage(self, node, _):
        """An agent stays away for longer than its order may last."""
        if orders := self.world.open("RESET_ORDERED", node=node.name):
            node.crash()
            self.world.settle(self.world.settings.reset_timeout_s + 2 * ANSWER_GRACE_S + 30)
            assert orders[0] not in self.world.bus.open.values(), "an order outlived its deadline"

    def restart_agent(self, node, _):
        if not node.agent:
            node.restart()

    def mishap(self, node, device):
        self.random.choice([
            lambda: node.holders.update({device: "a daemon"}),
            lambda: node.unreadable.add(device),
            lambda: setattr(node, "driver_works", False),
            lambda: setattr(self.world, "jobs_leave", False),
            lambda: node.swap(device),
        ])()  # fmt: skip
        node.poll()

    def mend(self, node, _):
        node.holders.clear()
        node.unreadable.clear()
        node.driver_works = self.world.jobs_leave = True
        node.poll()

    def operate(self, node, _):
        world = self.world
        if world.open("AUTOMATION_PAUSED"):
            world.resume()
        elif held := world.open("NODE_HELD"):
            world.release(held[0].node)
        else:
            command = self.random.choice([world.hold, world.release, world.release, None])
            command(node.name) if command else world.pause()

    def calm_down(self):
        """Crashes end, and people undo their own holds. Nobody releases a chip."""
        world = self.world
        for node in world.nodes.values():
            self.restart_agent(node, None)
            node.agent.dies_before_call = False
            self.mend(node, None)
            self.end_job(node, None)
        for hold in world.open("NODE_HELD"):
            world.release(hold.node)
        for _ in range(3):  # the backlog of faults may trip the breaker
            world.settle(1000)
            world.resume()
            for node in world.nodes.values():
                node.poll()
        world.settle(1000)


def assert_nothing_is_in_limbo(world):
    world.assert_no_reset_is_open()
    assert not world.open("RESET_DEFERRED") + world.open("ISOLATION_DEFERRED")
    results = [world.log(name) for name in ("RESET_DONE", "RESET_FAILED", "RESET_REFUSED")]
    answered = {event.payload["order"] for events in results for event in events}
    assert answered == {order.id for order in world.log("RESET_ORDERED")}
    for name, node in world.nodes.items():
        out = {device for device, codes in enumerate(node.codes) if codes}
        out |= {each.payload["device"] for each in world.open("DEVICE_ISOLATED", node=name)}
        pages = [set(each.payload["devices"]) for each in world.open("OPERATOR_NEEDED", node=name)]
        assert out <= set().union(*pages), "a chip is out of service, and nobody knows"
        assert all(page & out for page in pages), "a page has outlived its incident"


def assert_each_order_followed_its_drain(world):
    drains = {event.id: event.payload["request"] for event in world.log("GROUP_DRAINED")}
    for order in world.log("RESET_ORDERED"):
        assert drains.get(order.cause) == order.payload["request"], "an order preceded its drain"


# These reach every branch that the first twelve seeds do.
@pytest.mark.parametrize("seed", seeds([0, 1, 2, 4, 10]))
def test_no_busy_group_is_reset_no_order_repeats_and_no_chip_is_left_in_limbo(seed):
    chaos = Chaos(seed)
    chaos.run()
    chaos.calm_down()
    assert chaos.world.resets > 0
    assert_nothing_is_in_limbo(chaos.world)
    if chaos.world.scheduler:
        assert_each_order_followed_its_drain(chaos.world)
