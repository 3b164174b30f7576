"""No built-in event, however odd its payload, stops a controller or the console.

A seed replays a failure. The bus here checks each draft as the real one does.
"""

import contextlib
import random

import pytest

from ftbus import Conflict, NotPermitted, Rejected, catalog
from ftbus_agents.console.operator.nodes import summarize
from ftbus_agents.repair.planner import RepairPlanner
from ftbus_agents.repair.settings import ResetSettings
from ftbus_agents.scheduler.builtin import reports
from ftbus_agents.scheduler.core.cluster import Cluster, Host, ManagedJob
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from tests.scheduler.rig import Builtin
from tests.support.odd import KINDS, odd_draft
from tests.support.seeds import seeds

SEEDS = (*range(14), 78, 106)  # the last two have found faults


class Managed:
    """The scheduler's core, over a cluster manager that runs one job and obeys nothing."""

    def __init__(self):
        self.planner = SchedulerPlanner(SchedulerSettings(act=True))
        self.hear = self.planner.hear

    def decide(self, fleet, now):
        seats = {"n1": (catalog.scheduling.Seat(device=3, rank=0),)}
        view = Cluster({"n1": Host(), "n2": Host()}, [ManagedJob("train", "1", seats=seats)])
        return self.planner.decide(fleet, view, now)


def settle(world, controllers, told, tolerated):
    for _ in range(30):
        drafted = []
        for controller in controllers:
            for event in world.bus.events[told.get(controller, 0) :]:
                controller.hear(event)
            told[controller] = len(world.bus.events)
            for draft in controller.decide(world.fleet, world.now).drafts:
                with contextlib.suppress(tolerated):
                    drafted.append(world.publish(draft))
        if not drafted:
            return
    raise AssertionError(f"they never come to rest: {[each.name for each in drafted]}")


# A controller's answer to what comes from nodes and people must itself be within the bus's limits.
# Its answer to another controller's nonsense may be refused, which the live loop only logs.
FROM_OUTSIDE = [kind for kind in KINDS if "controller" not in kind.roles or "local" in kind.roles]
CASES = {"from outside": (FROM_OUTSIDE, (Conflict, NotPermitted)), "from anyone": (KINDS, Rejected)}


@pytest.mark.parametrize("backend", ["builtin", "managed"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", seeds(SEEDS))
def test_the_controllers_carry_on_and_come_to_rest(seed, case, backend):
    chance, world, told = random.Random(seed), Builtin(nodes=2), {}
    world.submit("train", count=4)
    world.settle()
    attempts, (kinds, tolerated) = [world.job("train").attempt], CASES[case]
    scheduler = world.core if backend == "builtin" else Managed()
    controllers = scheduler, RepairPlanner(ResetSettings(act=True, blame_chips=2))
    kinds = [*kinds, *[catalog.npu.NPU_FAULT] * 15]
    for kind in chance.sample(kinds, k=len(kinds)):
        draft = odd_draft(chance, kind, world.now, attempts=attempts)
        with contextlib.suppress(Rejected):
            world.publish(draft, chance.choice(sorted(kind.roles)))
        settle(world, controllers, told, tolerated)
        world.now += chance.choice([0, 0, 1, 40, 1000])
    assert len([summarize(node) for node in world.fleet.nodes.values()]) == len(world.fleet.nodes)
    for report in (reports.job_reports, reports.node_reports, reports.queue_reports):
        assert isinstance(report(world.fleet), list)
