"""The seeded chaos of `test_simulation.py`, with reboots, power cycles and burn-ins.

The machines themselves object to a remedy on a busy node, to a second one for one order, to a power
cycle for mere silence, and to a job that starts before a burn-in: see `ladder_world.py`.
"""

import itertools

import pytest

from ftbus_agents.fleet import availability
from ftbus_agents.node.remedies import repair_checks
from tests.repair.ladder_world import POWER_CYCLE, REBOOT, RESET, LadderWorld
from tests.repair.test_simulation import CHIPS, Chaos
from tests.repair.world import RESTART
from tests.support.seeds import seeds

SEEDS = range(8)


class LadderChaos(Chaos):
    steps = 700

    def make_world(self, seed):
        return LadderWorld(
            3,
            chips=CHIPS,
            group_size=self.random.choice([2, 4]),
            can=("reset", "reboot", "power-cycle", *["burn-in"] * (seed % 2)),
            max_concurrent=2,
            cool_down_s=self.random.choice([0, 30]),
            budget_window_s=2000,
            drain_timeout_s=300,
            reset_timeout_s=90,
            reboot_timeout_s=400,
            start_within_s=60,
            breaker_min_nodes=9,
        )

    def moves(self):
        return super().moves() | {
            self.step: 100, self.run_on: 60, self.fault: 2, self.node_fault: 8, self.ask: 6,
            self.spoil_reboot: 4, self.wipe_record: 10, self.start_by_hand: 5, self.outage: 0,
            self.end_job: 15,
        }  # fmt: skip

    def run_on(self, node, device):
        """All take their turns for a while, and the scheduler fills every gap that it finds."""
        for _ in itertools.islice(self.world.steps(100), self.random.randrange(12)):
            self.start_job(node, device)
            for each in self.world.nodes.values():
                if each.agent and each.agent.record.calling and self.random.random() < 0.1:
                    self.wipe_record(each, None)

    def check_limits(self):
        assert len(self.world.open("RESET_REQUESTED") + self.world.open("REPAIR_REQUESTED")) <= 2

    def fault(self, node, device):
        node.raise_fault(device, RESTART, lasting=self.random.choice([0, RESET, REBOOT]))

    def node_fault(self, node, _):
        impact = self.random.choice(["avoid", "hold", "drain", "drain"])
        survives = self.random.choice([0, 0, REBOOT, POWER_CYCLE])
        if (code := self.random.choice("abcd")) not in node.faults:
            node.raise_node_fault(code, impact, survives=survives)

    def heal(self, node, device):
        super().heal(node, device)
        node.faults.clear()
        node.poll()

    def ask(self, node, device):
        remedy = self.random.choice(["reset", "reboot", "reboot", "burn-in", None])
        if remedy:
            self.world.ask(remedy, node.name, node.group(device) if remedy == "reset" else ())
        else:
            self.world.withdraw()

    def spoil_reboot(self, node, _):
        node.next_reboot = self.random.choice(["hangs", "is-ignored"])
        node.passes_burn_in = self.random.random() < 0.7

    def wipe_record(self, node, _):
        """The agent restarts, has forgotten its orders, and is sent the open ones again."""
        if node.agent and not node.spool:
            node.saved_repairs = {}
            node.restart()

    def start_job(self, node, device):
        if node.down_at is None or self.world.scheduler.may_place(node.name, device):
            super().start_job(node, device)

    def start_by_hand(self, node, _):
        """Nothing can protect a job that is started after the node has said that it is idle."""
        state = self.world.state(node.name)
        accepted = self.world.open("REPAIR_ACCEPTED", node=node.name) or node.spool
        unsafe = accepted or node.awaits_power or node.down_at or state.lost or not node.agent
        if not (unsafe or node.agent.record.calling or any(map(node.is_booting, range(CHIPS)))):
            self.jobs += 1
            self.world.start_unscheduled(node, f"job{self.jobs}")

    def operate(self, node, device):
        if not node.awaits_power:  # a release is a person's word that no reboot is still to come
            super().operate(node, device)

    def calm_down(self):
        for node in self.world.nodes.values():
            node.next_reboot, node.passes_burn_in = "works", True
            if node.down_at:
                node.up_at = self.world.now
                while node.step():
                    pass
        super().calm_down()
        self.world.settle(10_000)


def simulate(seed):
    chaos = LadderChaos(seed)
    chaos.run()
    return chaos


@pytest.mark.parametrize("seed", seeds(SEEDS))
def test_no_busy_node_is_rebooted_no_order_repeats_and_no_node_is_left_in_limbo(seed):
    chaos = simulate(seed)
    chaos.calm_down()
    world = chaos.world
    assert any("reboot" in node.history for node in world.nodes.values())
    world.assert_no_repair_is_open()
    drains = {event.id: event.payload["request"] for event in world.log("GROUP_DRAINED")}
    for order in world.log("REPAIR_ORDERED"):
        assert drains.get(order.cause) == order.payload["request"], "an order preceded its drain"
    for name in world.nodes:
        is_out = not all(world.takes_work(name, device) for device in range(CHIPS))
        assert not is_out or world.open("OPERATOR_NEEDED", node=name), "it is out, and nobody knows"


def ignore_users(patch):
    patch.setattr(repair_checks, "_unsafe", lambda *_: None)


def forget_acceptance(patch):
    patch.setattr(repair_checks, "is_under_way", lambda *_: False)
    patch.setattr(repair_checks, "why_stale", lambda *_: None)


def hold_nothing_for_burn_in(patch):
    patch.setattr(availability, "why_burn_in", lambda _: None)


@pytest.mark.parametrize(
    ("sabotage", "harm"),
    [
        (ignore_users, "a busy node had a"),
        (forget_acceptance, "one order was carried out twice"),
        (hold_nothing_for_burn_in, "between a reboot and its burn-in"),
    ],
)
def test_the_simulation_finds_the_harm_when_a_safeguard_is_taken_out(sabotage, harm, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=harm):
        for seed in SEEDS:
            simulate(seed)
