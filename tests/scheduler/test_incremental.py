"""A planner that skips what has not changed decides as a new one does. A seed replays a failure."""

import contextlib
import copy
import random
from collections import Counter
from dataclasses import replace

import pytest

from ftbus import Conflict, catalog
from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.scheduler.core.cluster import Cluster, HoldNode, Host, ManagedJob, MoveJob
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from tests.scheduler.rig import Builtin, World
from tests.support.seeds import seeds

scheduling = catalog.scheduling
NODES = [f"n{number}" for number in range(1, 7)]


def with_memory_of(old, new):
    """Give a new planner what the old one cannot read from the bus, and none of its indexes."""
    vars(new.history).update(copy.deepcopy(vars(old.history)))
    new._outcomes = dict(old._outcomes)
    new._partition._ends = old._partition._ends
    new._reboots._were_silent = set(old._reboots._were_silent)
    new._reboots._back_since = dict(old._reboots._back_since)
    return new


def assert_same(one, other):
    assert Counter(map(repr, one.drafts)) == Counter(map(repr, other.drafts))
    assert (Counter(one.actions), one.wake_at) == (Counter(other.actions), other.wake_at)


def disturb(world, chance, node, job=None, attempt=None):
    """Open or close one condition that a scheduler may have to act on."""
    hold = scheduling.Hold(reason="fan", drain=chance.random() < 0.7)
    holding = scheduling.NODE_HELD.draft(hold, node=node, condition="hold/operator")
    opened = [each.event for each in world.fleet.conditions.values()]
    closable = [e for e in opened if e.name != "NPU_INVENTORY" or chance.random() < 0.1]
    chance.choice([
        lambda: world.fault(node, chance.randrange(2)),
        lambda: world.fault(node, chance.randrange(2), job=job, attempt=attempt),
        lambda: world.node_fault(node, chance.choice(["drain", "hold", "abort"])),
        lambda: world.lose(node),
        lambda: world.request_reset(node, range(4)),
        lambda: world.publish(holding),
        lambda: chance.random() < 0.3 and world.pause(),
        lambda: world.node(node, group=4, state=chance.choice(["ready"] * 5 + ["verifying"])),
        *[lambda: closable and world.close(chance.choice(closable))] * 14,
    ])()  # fmt: skip


class Managed(World):
    """A cluster manager whose nodes and jobs change at random, and that obeys most actions."""

    def __init__(self, seed):
        super().__init__()
        self.chance = random.Random(seed)
        only = parse_selector("n[1-4]" if seed % 3 == 1 else None)
        self.settings = SchedulerSettings(act=seed % 4 != 3, only=only, evacuation_s=20)
        self.core = SchedulerPlanner(self.settings)
        self.hosts, self.jobs, self.attempts = dict.fromkeys(NODES[1:], Host()), {}, Counter()
        for name in NODES[:-1]:
            self.node(name, group=4)

    def change(self):
        chance = self.chance
        node, name = chance.choice(NODES), chance.choice("abc")
        host, job, what = self.hosts.get(node, Host()), self.jobs.get(name), chance.random()
        if what < 0.55:
            disturb(self, chance, node, name, job and job.attempt)
        elif what < 0.68:
            foreign, down, rebooting = (chance.random() < 0.2 for _ in range(3))
            foreign = "ticket" if foreign else None
            self.hosts[node] = replace(host, foreign=foreign, down=down, rebooting=rebooting)
        elif what < 0.7:
            self.hosts.pop(node, None)
        elif what < 0.8:
            self.attempts[name] += 1
            seat = (scheduling.Seat(device=chance.randrange(6)),)
            seats = dict.fromkeys(chance.sample(NODES, 2), seat)
            self.jobs[name] = ManagedJob(name, str(self.attempts[name]), seats=seats)
        elif what < 0.85 and job:
            state = chance.choice(["running", "leaving", "failed"])
            self.jobs[name] = replace(job, state=state, faltering=chance.random() < 0.5)
        elif what < 0.87:
            self.jobs.pop(name, None)
        else:
            self.now += chance.choice([0.5, 3, 30, 1000])

    def decide(self, view):
        fresh = with_memory_of(self.core, SchedulerPlanner(self.settings))
        decision = self.core.decide(self.fleet, view, self.now)
        assert_same(decision, fresh.decide(self.fleet, view, self.now))
        return decision

    def step(self):
        for event in self.bus.events[self._told :]:
            self.core.hear(event)
        self._told = len(self.bus.events)
        chips = frozenset(self.hosts) - {"n2"}
        decision = self.decide(Cluster(dict(self.hosts), list(self.jobs.values()), chips))
        for draft in decision.drafts:
            with contextlib.suppress(Conflict):
                if self.chance.random() < 0.8:
                    self.publish(draft)
        for action in decision.actions:
            if self.chance.random() < 0.6:
                self.obey(action)

    def obey(self, action):
        if isinstance(action, MoveJob):
            self.jobs[action.job.name] = ManagedJob(action.job.name, "next", "waiting")
            self.core.moved(action.attempt)
            return
        hold = (action.reason, action.devices) if isinstance(action, HoldNode) else (None, None)
        self.hosts[action.node] = replace(
            self.hosts[action.node], held=hold[0], held_devices=hold[1]
        )


@pytest.mark.parametrize("seed", seeds(range(4)))
def test_the_core_decides_as_a_new_planner_does(seed):
    world = Managed(seed)
    for _ in range(250):
        world.change()
        world.step()
    assert world.said("JOB_MOVING" if world.settings.act else "MOVE_PLANNED")


class Compared(Builtin):
    def step(self, most=None):
        fresh = self.new_core()
        fresh._since, fresh._adoption._noticed = self.core._since, {}
        with_memory_of(self.core._planner, fresh._planner)
        assert_same(self.core.decide(self.fleet, self.now), fresh.decide(self.fleet, self.now))
        return super().step(most)


@pytest.mark.parametrize("seed", seeds(range(2)))
def test_the_builtin_scheduler_decides_as_a_new_one_does(seed):
    chance, world = random.Random(seed), Compared(len(NODES), group=4)
    for number in range(40):
        if number % 3 == 0:
            world.submit(f"job{number}", chance.choice([1, 4, 12]))
        elif number % 7 == 0:
            world.exit(f"job{chance.randrange(0, number, 3)}")
        elif number % 2:
            world.fault(chance.choice(NODES), chance.randrange(8))
        elif faults := world.open(catalog.npu.NPU_FAULT):
            world.close(chance.choice(faults))
        world.settle(chance.choice([0, 2]))
    assert world.said("JOB_RESCHEDULED")
