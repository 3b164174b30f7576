"""How long the built-in scheduler takes to place a large job again after a fault.

The real scheduler core runs on the broker's real rules, in memory, with 4,096 simulated 8-chip
nodes in super-pods of 48. Other jobs of 1 to 512 ranks fill about 85% of the chips. One node under
a 1,024-rank job fails, and the job's ranks exit. The figure is the whole round of deciding that
yields the new placement: reading every job, holds, moves, queue limits and packing. No socket or
disk is timed. The same is then measured with 1,000 more jobs waiting behind it.
"""

import random
import time

from benchmarks.report import figure, heading, milliseconds, percentile
from ftbus import catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

npu, scheduling = catalog.npu, catalog.scheduling

NODES = 4096
RANKS = 1024
FAULTS = 10
TARGET_S = 0.01


class Site:
    def __init__(self):
        self.bus, self.fleet, self.now = MemoryBus(), Fleet(), 1e9
        self.scheduler = BuiltinScheduler(SchedulerSettings(log_id="bench"))
        self.placements = []  # how long each round took that placed the large job
        for number in range(NODES):
            chip = {"family": "910B", "super_pod": number // 48, "reset_group": range(8)}
            chips = [npu.Chip(device=at, logic_id=at, card=at, **chip) for at in range(8)]
            inventory = npu.Inventory(chips=chips, cores=192, memory_mb=2**20, runs_jobs_as="ml")
            draft = npu.NPU_INVENTORY.draft(inventory, node=f"n{number:04}", condition="inventory")
            self.publish(draft, Role.AGENT)

    def publish(self, draft, role=Role.CONTROLLER):
        event = self.bus.publish(draft, self.now, role)
        self.fleet.apply(event)
        self.scheduler.hear(event)
        if order := scheduling.RANKS_ORDERED.read(event):
            statuses = {rank: 75 if rank in order.stop else None for rank in order.devices}
            report = scheduling.RANKS_REPORTED.draft(
                scheduling.RankReport(statuses=statuses),
                node=event.node,
                job=event.job,
                attempt=event.attempt,
                condition=f"ranks/{event.job}/{event.attempt}",
            )
            self.publish(report, Role.AGENT)

    def submit(self, name, ranks):
        submission = scheduling.Submission(
            need=scheduling.Need(count=ranks), launch=scheduling.Launch(command=["train"])
        )
        self.publish(scheduling.JOB_SUBMITTED.draft(submission, job=name, condition=f"job/{name}"))

    def settle(self):
        while True:
            began = time.perf_counter()
            decision = self.scheduler.decide(self.fleet, self.now)
            took = time.perf_counter() - began
            if any((each.name, each.job) == ("JOB_STARTED", "large") for each in decision.drafts):
                self.placements.append(took)
            for draft in decision.drafts:
                self.publish(draft)
            if not decision.drafts:
                if decision.wake_at is None:
                    return
                self.now = decision.wake_at

    def fail(self, count):
        orders = (each.event for each in self.fleet.all(scheduling.RANKS_ORDERED))
        for order in [each for each in orders if each.job == "large"][:count]:
            fault = npu.Fault(device=0, code="80E18005", level=npu.Level.RESTART_NPU)
            where = {"node": order.node, "job": order.job, "attempt": order.attempt}
            self.publish(npu.NPU_FAULT.draft(fault, condition="fault", **where), Role.AGENT)
        self.settle()


def measure(site, name):
    site.placements.clear()
    for _ in range(FAULTS):
        site.fail(1)
    assert len(site.placements) == FAULTS
    met = percentile(site.placements, 0.5) <= TARGET_S
    figure(name, milliseconds(site.placements), target="10 ms", met=met)


def run() -> None:
    heading(f"Placement on {NODES:,} simulated nodes")
    site, chance, chips = Site(), random.Random(1), RANKS
    site.submit("large", RANKS)
    while chips < 0.85 * 8 * NODES:
        ranks = 2 ** chance.randrange(10)
        site.submit(f"job{chips}", ranks)
        chips += ranks
    site.settle()
    measure(site, f"new placement of a {RANKS:,}-rank job")
    site.placements.clear()
    site.fail(16)
    count = len(site.placements)
    figure("reschedules after 16 nodes fail together", count, target="1", met=count == 1)
    for number in range(1000):
        site.submit(f"waiting{number}", 8192 + number)
    site.settle()
    measure(site, "the same placement, with 1,000 jobs waiting")
