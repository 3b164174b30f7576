"""The world of `world.py`, with machines that reboot, BMCs, burn-ins and faults of a node.

The planner, the availability that the scheduler obeys, the node's record of its orders and its
checks are the real ones. The machines themselves object to every harm: see `Machine.lose_power`
and `LadderWorld.start_job`.
"""

import contextlib
from collections import Counter

from ftbus import Conflict, catalog
from ftbus.broker import records
from ftbus.events.event import Role
from ftbus_agents.fleet.availability import availability_of
from ftbus_agents.fleet.repairs import boot_id_of
from ftbus_agents.node.remedies import repair_checks as checks
from ftbus_agents.node.remedies.record import OrderRecord
from tests.repair.world import Agent, Controller, Node, Note, Scheduler, World

repairs, scheduling, host = catalog.repairs, catalog.scheduling, catalog.node

LADDER = frozenset({"reset", "reboot", "power-cycle"})
REBOOT_S, SETTLE_S, BURN_IN_S, SILENCE_S = 200, 60, 100, 10
# How much a fault survives. Each is mended by the remedies above it.
RESET, REBOOT, POWER_CYCLE = 1, 2, 3


class Machine(Node):
    """Also holds the power, the faults that are no chip's, and how its next reboot will go."""

    def __init__(self, world, name, *sizes):
        self.boots, self.up_at, self.down_at = 0, None, None
        self.next_reboot, self.passes_burn_in, self.untested = "works", True, False
        self.remedies = world.node_remedies
        self.faults, self.said = {}, set()  # by code: the report, and what it survives
        self.carried_out, self.history = Counter(), []
        self.saved_repairs = {}
        super().__init__(world, name, *sizes)

    @property
    def boot_id(self):
        return f"{self.name}-boot-{self.boots}"

    def raise_node_fault(
        self, code="nic/hung", impact="drain", remedy="reboot", survives=0, **more
    ):
        report = {"source": "kernel", "component": "nic/eth0", "code": code, **more}
        self.faults[code] = host.NodeFault(impact=impact, remedy=remedy, **report), survives
        self.poll()

    def clear_node_fault(self, code="nic/hung"):
        self.faults.pop(code, None)
        self.poll()

    def begin(self, remedy, order_id):
        assert not self.jobs, f"a busy node had a {remedy}"
        self.carried_out[order_id] += 1
        assert self.carried_out[order_id] == 1, "one order was carried out twice"
        self.history.append(remedy)

    def reboot(self, order_id):
        self.begin("reboot", order_id)
        manner, self.next_reboot = self.next_reboot, "works"
        if manner != "is-ignored":
            self.lose_power(REBOOT, hangs=manner == "hangs")

    def power_cycle(self, order_id):
        self.begin("power-cycle", order_id)
        assert self.agent or self.down_at or self.awaits_power, "a node was cycled for its silence"
        self.lose_power(POWER_CYCLE)

    @property
    def awaits_power(self):
        """Whether it has said that it is idle, for a reboot or a power cycle of this very boot."""
        orders = self.world.log("REPAIR_ORDERED", node=self.name)
        ours = {each.id for each in orders if each.payload["boot_id"] == self.boot_id}
        accepted = self.world.log("REPAIR_ACCEPTED", node=self.name)
        return any(e.cause in ours and e.payload["remedy"] != "burn-in" for e in accepted)

    def lose_power(self, strength, hangs=False):
        self.agent, self.boots, self.down_at = None, self.boots + 1, self.world.now
        self.up_at = None if hangs else self.world.now + REBOOT_S
        self.untested = "burn-in" in (self.remedies or ())
        self.codes = [{c: s for c, s in codes.items() if s >= strength} for codes in self.codes]
        self.faults = {code: each for code, each in self.faults.items() if each[1] >= strength}

    def restart(self):
        if self.down_at is None:
            super().restart()

    def step(self, *_):
        """The broker notices its silence, and then it comes back."""
        now, bus = self.world.now, self.world.bus
        if self.down_at is None:
            return False
        if now >= self.down_at + SILENCE_S and not self.world.open("CLIENT_LOST", node=self.name):
            bus.apply(records.AgentHeard(self.name, "memory"), now)
            bus.apply(records.AgentSilent(self.name, "memory", SILENCE_S), now)
            return True
        if self.up_at is None or now < self.up_at:
            return False
        self.down_at = None
        self.restart()
        return True


class RepairAgent(Agent):
    """Follows `RepairHandler`, one step at a time."""

    def __init__(self, node):
        self.record = OrderRecord[repairs.RepairOrder].model_validate(node.saved_repairs)
        self.accepting = False  # in this run: it waits to see its acceptance on the bus
        self.burn_in_ends = None
        self.settles_at = node.world.now + SETTLE_S
        super().__init__(node)

    def inventory_fields(self):
        node = self.node
        return {"boot_id": node.boot_id, "remedies": node.remedies, "burn_in_s": BURN_IN_S}

    def poll(self):
        node = self.node
        for code in sorted(node.faults.keys() - node.said):
            self.say(host.NODE_FAULT, node.faults[code][0], condition=f"fault/{code}")
        for code in sorted(node.said - node.faults.keys()):
            gone = host.NodeRecovery(source="kernel", component="nic/eth0", code=code)
            self.say(host.NODE_RECOVERED, gone, condition=f"fault/{code}", closes=True)
        node.said = set(node.faults)
        super().poll()

    def step(self, most=float("inf")):
        if super().step(most):
            return True
        if self.book.calling:
            return False
        view = self.fleet.node(self.node.name)
        if taken := self.record.calling:
            return self.follow(taken, view)
        if taken := self.record.next_order(checks.REPAIR_KINDS, view):
            self.take(taken, view)
        return bool(taken)

    def open_faults(self):
        chips = (repairs.RepairTarget(code=code, device=at) for at, code in self.health.faults)
        others = (
            repairs.RepairTarget(code=code, component="nic/eth0") for code in self.node.faults
        )
        return {*chips, *others}

    def refusal(self, taken, view):
        node = self.node
        facts = checks.RepairFacts(
            now=self.world.now,
            bus=view,
            boot_id=node.boot_id,
            remedies=node.remedies,
            faults=self.open_faults(),
            users=[*node.holders.values(), *node.unscheduled],
        )
        return checks.refusal(taken, facts)

    def take(self, taken, view):
        if checks.is_under_way(taken, view):
            self.record.calling = taken
        elif reason := self.refusal(taken, view):
            self.conclude(taken, repairs.REPAIR_REFUSED, reason)
        else:
            self.record.calling = taken
            self.save()
            self.node.spool.append(checks.acceptance(taken, self.node.name))
            self.accepting = taken.order.remedy != "power-cycle"

    def follow(self, taken, view):
        node, order, now = self.node, taken.order, self.world.now
        is_under_way, booted = checks.is_under_way(taken, view), node.boot_id != order.boot_id
        if self.seen < len(self.world.bus.events) and not (self.accepting and is_under_way):
            return False
        if self.accepting:
            self.accepting = False
            if reason := self.refusal(taken, view):
                self.conclude(taken, repairs.REPAIR_REFUSED, reason)
            elif self.dies_before_call:
                node.crash()
            elif order.remedy == "reboot":
                node.reboot(taken.order_id)
            else:
                node.begin("burn-in", taken.order_id)
                self.burn_in_ends = now + BURN_IN_S
        elif not checks.is_open(taken, view):
            self.conclude(taken, None, "")
        elif self.burn_in_ends:
            if now < self.burn_in_ends:
                return False
            node.untested &= not node.passes_burn_in
            kind = repairs.REPAIR_DONE if node.passes_burn_in else repairs.REPAIR_FAILED
            self.conclude(taken, kind, "" if node.passes_burn_in else "stress exited with 1")
        elif order.remedy == "burn-in" or not (booted or is_under_way):
            self.conclude(taken, repairs.REPAIR_REFUSED, "the agent was restarted")
        elif now < (self.settles_at if booted else order.deadline):
            return False
        else:
            left = checks.unmended(order, self.open_faults()) if booted else "the same boot id"
            self.conclude(taken, repairs.REPAIR_FAILED if left else repairs.REPAIR_DONE, left or "")
        return True

    def conclude(self, taken, kind, reason):
        node, self.burn_in_ends = self.node, None
        if kind:
            output = "HBM error" if reason.startswith("stress") else ""
            draft = checks.result(
                taken, kind, node.name, reason, boot_id=node.boot_id, output=output
            )
            node.spool.append(self.record.answer(taken, draft))
        else:
            self.record.finish(taken)
        self.save()

    def save(self):
        self.node.saved_repairs = self.record.model_dump(mode="json")

    def alarms(self):
        taken = self.record.calling
        return [self.burn_in_ends, self.settles_at, taken.order.deadline] if taken else []


class PowerController(Controller):
    """Like `PowerCycler`, it calls a BMC only for the event that it has just stored itself."""

    to_cycle = None

    def step(self, most=float("inf")):
        world = self.world
        if event := self.to_cycle:
            self.to_cycle = None
            if world.bmc_works and world.now <= event.stored.timestamp() + 30:
                world.nodes[event.node].power_cycle(event.cause)
            return True
        count, moved = len(world.bus.events), super().step(most)
        started = (each for each in world.bus.events[count:] if each.name == "POWER_CYCLE_STARTED")
        self.to_cycle = next(started, None)
        return moved


class NodeScheduler(Scheduler):
    """Also empties whole nodes, and places no job where the real availability forbids it."""

    def requests(self):
        whole = self.fleet.all(repairs.REPAIR_REQUESTED)
        return super().requests() | {each.event.id: each for each in whole}

    def in_the_way(self, node, request):
        if hasattr(request.payload, "devices"):
            return super().in_the_way(node, request)
        return (), [job for job in node.jobs if job not in node.unscheduled]

    def may_place(self, node, device):
        return availability_of(self.fleet.node(node)).takes_work(device)


class LadderWorld(World):
    node_class, agent_class = Machine, RepairAgent
    controller_class, scheduler_class = PowerController, NodeScheduler

    def __init__(self, nodes=1, *, can=("reset", "reboot", "power-cycle"), **settings):
        self.node_remedies, self.bmc_works = can, True
        with_bmc = frozenset(f"n{number}" for number in range(1, nodes + 1))
        super().__init__(nodes, **{"remedies": LADDER, "nodes_with_bmc": with_bmc, **settings})

    def actors(self):
        return [*super().actors(), *(each for each in self.nodes.values() if each.down_at)]

    def alarms(self):
        due = [*super().alarms()]
        for node in self.nodes.values():
            due += [node.up_at, node.down_at and node.down_at + SILENCE_S]
            due += node.agent.alarms() if node.agent else []
        return filter(None, due)

    def start_job(self, job, seats):
        for node in map(self.nodes.get, seats):
            assert node.down_at is None, "a job was placed on a node in mid-reboot"
            assert not node.untested, "a job was placed between a reboot and its burn-in"
        super().start_job(job, seats)

    def start_unscheduled(self, node, job):
        """Someone has started it by hand, so only the node itself can see it."""
        node.jobs[job] = (0,)
        node.unscheduled.add(job)

    def end_job(self, job):
        super().end_job(job)
        for node in self.nodes.values():
            node.unscheduled.discard(job)

    def ask(self, remedy, node="n1", devices=()):
        state = self.state(node)
        ask = repairs.RepairAsk(remedy=remedy, devices=devices, boot_id=boot_id_of(state))
        condition = f"asked/{min(devices, default='node')}"
        draft = repairs.REPAIR_ASKED.draft(ask, node=node, condition=condition, expect="absent")
        with contextlib.suppress(Conflict):
            self.publish(draft, Role.OPERATOR)

    def withdraw(self):
        answer = repairs.RepairAnswer(outcome="withdrawn")
        self.operator(
            [repairs.REPAIR_ANSWERED.closing(e, answer) for e in self.open("REPAIR_ASKED")]
        )

    def hold_as_admin(self, node="n1"):
        hold = scheduling.Hold(reason="bad fan")
        self.publish(scheduling.NODE_HELD.draft(hold, node=node, condition=scheduling.FOREIGN_HOLD))

    def release_as_admin(self):
        for each in self.open("NODE_HELD", condition=scheduling.FOREIGN_HOLD):
            self.publish(scheduling.NODE_RELEASED.closing(each, Note()))

    def takes_work(self, node="n1", device=0):
        return availability_of(self.state(node)).takes_work(device)

    def answers(self):
        return [(e.payload["outcome"], e.payload["reason"]) for e in self.log("REPAIR_ANSWERED")]

    def pages(self):
        return [each.payload["reason"] for each in self.open("OPERATOR_NEEDED")]

    def assert_no_repair_is_open(self):
        steps = ("ASKED", "REQUESTED", "ORDERED", "ACCEPTED", "DONE", "FAILED", "REFUSED")
        for name in (*(f"REPAIR_{step}" for step in steps), "POWER_CYCLE_STARTED", "GROUP_DRAINED"):
            assert not self.open(name)
