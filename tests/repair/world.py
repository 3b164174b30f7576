"""A fleet on a virtual clock: the real broker rules, planner, health core and node checks.

Only the chips, the scheduler and the agent's wiring are played. Each actor has its own lagging
view of the log and moves one `step` at a time, so a test can stop or crash it between any two.
"""

import contextlib
import dataclasses
import functools
import math
from collections import Counter, deque

from ftbus import Conflict, catalog
from ftbus.broker import records
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.console.operator import actions
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.node.remedies import reset_checks as checks
from ftbus_agents.node.remedies.record import OrderRecord
from ftbus_agents.npu.health import NodeHealth
from ftbus_agents.npu.observations import ChipsFound, ProbeFailed, Reading
from ftbus_agents.npu.policy import load_policy
from ftbus_agents.repair.planner import RepairPlanner
from ftbus_agents.repair.settings import ResetSettings

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling
Note = catalog.Note

# Codes of the built-in policy, by level. Only AI_CORE has a frequency rule: 3 in 24 h.
HARMLESS, REQUEST, BUSINESS, FREE = 0x4C1F8608, 0x80BB8003, 0x81B38002, 0x41AE4E01
RESTART, RESTART_TOO, PRE_SEPARATE, SEPARATE = 0x80C98001, 0x80CB8001, 0x8118043C, 0x4C4BA00C
AI_CORE = 0x80E18005

BOOT_S = 20
START = 1_800_000_000.0
policy = functools.cache(lambda: load_policy(None))


class Follower:
    def __init__(self, world):
        self.world, self.fleet, self.seen = world, Fleet(), 0

    def catch_up(self, most=math.inf):
        events = self.world.bus.events
        news = events[self.seen : min(len(events), self.seen + most)]
        self.seen += len(news)
        for event in news:
            self.fleet.apply(event)
        return news


class Decider(Follower):
    """Publishes one draft a step, and decides again only once it has seen its own."""

    def __init__(self, world, own_last=0):
        super().__init__(world)
        self.outbox, self.wake_at, self.own_last = deque(), world.now, own_last

    def step(self, most=math.inf):
        world = self.world
        if self.outbox:
            with contextlib.suppress(Conflict):
                world.publish(self.outbox.popleft())
            self.own_last = len(world.bus.events)
            return True
        news = self.catch_up(max(most, self.own_last - self.seen))
        if not news and (self.wake_at is None or world.now < self.wake_at):
            return False
        drafts, self.wake_at = self.decide(news)
        self.outbox.extend(drafts)
        return True


class Controller(Decider):
    def __init__(self, world):
        super().__init__(world)
        self.catch_up()
        self.planner = RepairPlanner(world.settings)

    def decide(self, news):
        world = self.world
        for event in news:
            self.planner.hear(event)
        decision = self.planner.decide(self.fleet, world.now)
        drafts, wake_at = decision.drafts, decision.wake_at
        assert wake_at is None or wake_at > world.now, "it would spin"
        world.on_decision(self, drafts)
        return drafts, wake_at


class Scheduler(Follower):
    """Keeps the contract: it holds a requested group, moves its jobs, and says when it is idle."""

    def step(self, most=math.inf):
        news, world = self.catch_up(most), self.world
        requests = self.requests()
        drained = {each.payload["request"]: each for each in world.open("GROUP_DRAINED")}
        for request_id, event in drained.items():
            if request_id not in requests:
                world.publish(scheduling.NODE_RELEASED.closing(event, Note()))
                return True
        for request_id, request in requests.items():
            node = world.nodes[request.event.node]
            devices, jobs = self.in_the_way(node, request)
            if jobs and request.payload.evacuate and world.jobs_leave:
                world.evacuated.append(jobs[0])
                world.end_job(jobs[0])
                return True
            if not jobs and request_id not in drained:
                answer = scheduling.Drained(devices=devices, request=request_id)
                about = {"node": node.name, "condition": f"drained/{request_id}"}
                world.publish(scheduling.GROUP_DRAINED.draft(answer, cause=request_id, **about))
                return True
        return bool(news)

    def requests(self):
        return {each.event.id: each for each in self.fleet.all(resets.RESET_REQUESTED)}

    def in_the_way(self, node, request):
        return request.payload.devices, node.jobs_on(request.payload.devices)

    def may_place(self, node, device):
        requests = self.fleet.all(resets.RESET_REQUESTED)
        return not any(r.event.node == node and device in r.payload.devices for r in requests)


class Node:
    """The chips, and the agent's disk. Both outlive the agent."""

    def __init__(self, world, name, chips, group_size):
        self.world, self.name, self.group_size = world, name, group_size
        self.dies = [f"{name}-{device}" for device in range(chips)]
        self.codes = [{} for _ in range(chips)]  # each with whether it survives a reset
        self.boot_ends = [0.0] * chips
        self.unreadable, self.holders, self.jobs = set(), {}, {}
        self.attempts = {}  # by job, where it has any
        self.driver_works = True
        self.cannot_reset = {}  # why, by device
        self.calls = Counter()  # by order
        self.saved_health, self.saved_book, self.spool, self.reported = None, {}, deque(), {}
        self.failing = set()  # probes, as reported
        self.unscheduled = set()  # the jobs that neither the scheduler nor the bus knows of
        self.agent = world.agent_class(self)

    def group(self, device):
        first = device // self.group_size * self.group_size
        return tuple(range(first, first + self.group_size))

    def jobs_on(self, devices):
        return [job for job, used in self.jobs.items() if set(used) & set(devices)]

    def is_booting(self, device):
        return self.boot_ends[device] > self.world.now

    def call_reset(self, call):
        faults = call.order.faults
        devices = self.group(faults[0].device if faults else call.order.devices[0])
        assert not self.jobs_on(devices), "a busy group was reset"
        assert self.world.now <= call.order.start_by, "a stale order was carried out"
        self.calls[call.order_id] += 1
        assert self.calls[call.order_id] == 1, "one order was carried out twice"
        for device in devices if self.driver_works else ():
            self.codes[device] = {
                code: lasts for code, lasts in self.codes[device].items() if lasts
            }
            self.boot_ends[device] = self.world.now + BOOT_S

    def raise_fault(self, device, code, *, lasting=False):
        self.codes[device][code] = lasting
        self.poll()

    def clear_fault(self, device, code):
        self.codes[device].pop(code, None)
        self.poll()

    def swap(self, device, die=None):
        self.dies[device], self.codes[device] = die or self.dies[device] + "'", {}
        self.poll()

    def poll(self):
        if self.agent:
            self.agent.poll()

    def crash(self, *, noticed=False):
        self.agent = None
        if noticed:
            self.world.bus.apply(records.AgentHeard(self.name, "memory"), self.world.now)
            self.world.bus.apply(records.AgentSilent(self.name, "memory", 10), self.world.now)

    def restart(self):
        self.world.bus.apply(records.AgentHeard(self.name, "memory"), self.world.now)
        self.agent = self.world.agent_class(self)


class Agent(Follower):
    def __init__(self, node):
        super().__init__(node.world)
        self.node, self.inventory = node, None
        self.health = NodeHealth(policy(), node.saved_health)
        self.book = OrderRecord[resets.ResetOrder].model_validate(node.saved_book)
        self.dies_before_call = False
        self.catch_up()
        if self.book.calling:
            self.apply(self.health.begin_reset(self.book.calling.order.devices, self.world.now))
        self.poll()

    def catch_up(self, most=math.inf):
        events = self.world.bus.events
        news = events[self.seen : min(len(events), self.seen + most)]
        self.seen += len(news)
        ours = [event for event in news if event.node == self.node.name]
        for event in ours:
            self.fleet.apply(event)
        return ours

    def poll(self):
        node, now = self.node, self.world.now
        if node.dies != [chip.die_id for chip in self.health.chips] or not self.health.all_read:
            chips = tuple(
                npu.Chip(
                    device=at, logic_id=at, card=at, family="910", die_id=die,
                    reset_group=node.group(at), cannot_reset=node.cannot_reset.get(at),
                )
                for at, die in enumerate(node.dies)
            )  # fmt: skip
            self.apply(self.health.observe(ChipsFound(chips), now))
        for device, codes in enumerate(node.codes):
            if device in node.unreadable:
                self.apply(self.health.observe(ProbeFailed(device, "health", "it hangs"), now))
            elif not node.is_booting(device):
                reading = Reading(device, 2 if codes else 0, dict.fromkeys(codes, ""))
                self.apply(self.health.observe(reading, now))
        if self.inventory != self.health.chips:
            self.inventory = self.health.chips
            labels = {"name": node.name}
            fields = {"labels": labels, "runs_jobs_as": "ml", **self.inventory_fields()}
            inventory = npu.Inventory(chips=self.inventory, **fields)
            self.say(npu.NPU_INVENTORY, inventory, condition="inventory")

    def inventory_fields(self):
        return {}

    def say(self, kind, payload, **fields):
        self.node.spool.append(kind.draft(payload, node=self.node.name, **fields))

    def apply(self, changes):
        node = self.node
        for change in changes.faults:
            condition = f"fault/{change.device}/{change.code}"
            if isinstance(change, npu.Fault):
                job = node.reported.setdefault(condition, [*node.jobs_on([change.device]), None][0])
                hit = {"job": job, "attempt": node.attempts.get(job)}
                self.say(npu.NPU_FAULT, change, condition=condition, **hit)
            else:
                del node.reported[condition]
                self.say(npu.NPU_RECOVERED, change, condition=condition, closes=True)
        for failure in changes.probes_failed:
            node.failing.add(failure.device)
            self.say(npu.NPU_PROBE_FAILED, failure, condition=f"probe/{failure.device}")
        for device in node.failing - node.unreadable - self.health.probe_failures.keys():
            node.failing.remove(device)
            self.say(npu.NPU_PROBE_RESTORED, Note(), condition=f"probe/{device}", closes=True)
        if changes.faults or changes.inventory:
            node.saved_health = self.health.save()

    def step(self, most=math.inf):
        node, now = self.node, self.world.now
        if node.spool:
            self.world.publish(node.spool.popleft(), Role.AGENT)
            return True
        news = self.catch_up(most)
        if any(map(resets.NODE_PARDONED.matches, news)):
            self.apply(self.health.forget(now))
        if self.health.next_tick is not None and self.health.next_tick <= now:
            self.apply(self.health.tick(now))
        if call := self.book.calling:
            return self.verify(call) or bool(news or node.spool)
        view = self.fleet.nodes.get(node.name) or NodeState(node.name)
        if order := self.book.next_order(checks.RESET_KINDS, view):
            self.carry_out(order, view)
        return bool(order or news or node.spool)

    def carry_out(self, call, view):
        node, health = self.node, self.health
        # A scheduler's job may not have opened its chips yet, so the node itself cannot see it.
        seen = node.unscheduled if self.world.settings.scheduler else node.jobs
        local = {job: node.jobs[job] for job in seen}
        facts = checks.ResetFacts(
            now=self.world.now,
            bus=view,
            chips=health.chips,
            faults=list(health.faults.values()),
            unreadable=list(health.probe_failures),
            jobs=[(device, job) for job, devices in local.items() for device in devices],
        )
        held = [node.holders[at] for at in call.order.devices if at in node.holders]
        if reason := checks.refusal(call, facts) or (held and f"held by {held[0]}"):
            self.answer(call, resets.RESET_REFUSED, reason)
            return
        self.book.calling = call
        node.saved_book = self.book.model_dump(mode="json")
        self.apply(health.begin_reset(call.order.devices, self.world.now))
        if self.dies_before_call:
            node.crash()
        else:
            node.call_reset(call)

    def verify(self, call):
        node, devices = self.node, call.order.devices
        if any(map(node.is_booting, devices)):
            return False
        self.poll()
        self.apply(self.health.end_reset(devices, self.world.now))
        left = checks.unmended(
            call.order, {at: [f"{c:X}" for c in node.codes[at]] for at in devices}
        )
        self.answer(call, resets.RESET_FAILED if left else resets.RESET_DONE, left or "")
        return True

    def answer(self, call, kind, reason):
        result = checks.result(call, kind, self.node.name, reason=reason)
        self.node.spool.append(self.book.answer(call, result))
        self.node.saved_book = self.book.model_dump(mode="json")


class World:
    node_class, agent_class = Node, Agent
    controller_class, scheduler_class = Controller, Scheduler

    def __init__(self, nodes=1, *, chips=8, group_size=8, **settings):
        self.now, self.bus = START, MemoryBus()
        # A node's incidents stay on record for weeks, so only the tests about them count any.
        self.settings = ResetSettings(**{"act": True, "flag_after": 0, **settings})
        self.jobs_leave, self.evacuated = True, []
        self.on_decision = lambda controller, drafts: None
        names = (f"n{number}" for number in range(1, nodes + 1))
        self.nodes = {name: self.node_class(self, name, chips, group_size) for name in names}
        self.n1 = self.nodes["n1"]
        self.scheduler = self.scheduler_class(self) if self.settings.scheduler else None
        self.controller = self.controller_class(self)
        self.settle()

    def publish(self, draft, role=Role.CONTROLLER):
        return self.bus.publish(draft, self.now, role)

    def restart_controller(self, **changes):
        self.settings = dataclasses.replace(self.settings, **changes)
        self.controller = self.controller_class(self)

    def actors(self):
        agents = (node.agent for node in self.nodes.values())
        return [each for each in (*agents, self.scheduler, self.controller) if each]

    def steps(self, seconds=0):
        """Yields after each step of any actor. Time passes only when all of them are idle."""
        end = self.now + seconds
        while True:
            moved = False
            for actor in self.actors():
                if actor in self.actors() and actor.step():
                    moved = True
                    yield
            if not moved:
                if self.now >= end:
                    return
                self.now = min([end, *(each for each in self.alarms() if each > self.now)])

    def alarms(self):
        due = [self.controller and self.controller.wake_at]
        for node in self.nodes.values():
            due += [*node.boot_ends, node.agent and node.agent.health.next_tick]
        return filter(None, due)

    def settle(self, seconds=0):
        for count, _ in enumerate(self.steps(seconds)):
            assert count < 200_000, "it never comes to rest"

    def start_job(self, job, seats):
        for name, devices in seats.items():
            node = self.nodes[name]
            node.jobs[job] = devices
            if self.settings.scheduler:
                assert not any(map(node.is_booting, devices)), "a group was released in mid-reset"
                allocation = scheduling.Allocation(seats=[{"device": each} for each in devices])
                kind, payload, role = scheduling.CHIPS_ALLOCATED, allocation, Role.CONTROLLER
            else:
                binding = catalog.ranks.Binding(devices=devices)
                kind, payload, role = catalog.ranks.RANK_BOUND, binding, Role.AGENT
            self.publish(kind.draft(payload, node=name, job=job, condition=f"job/{job}"), role)

    def end_job(self, job):
        for node in self.nodes.values():
            node.jobs.pop(job, None)
        for event in self.open("CHIPS_ALLOCATED", job=job):
            self.publish(scheduling.CHIPS_FREED.closing(event, Note()))
        for event in self.open("RANK_BOUND", job=job):
            self.publish(catalog.ranks.RANK_LEFT.closing(event, Note()), Role.AGENT)

    def operator(self, drafts):
        for draft in drafts:
            self.publish(draft, Role.OPERATOR)

    def state(self, node="n1"):
        return Fleet(self.bus.open.values()).nodes.get(node) or NodeState(node)

    def hold(self, node="n1", *, maintenance=False):
        self.operator(actions.holding(self.state(node), "work", maintenance=maintenance))

    def release(self, node="n1"):
        self.operator(actions.releasing(self.state(node), "mended"))

    def pause(self):
        self.operator(actions.pausing("power work"))

    def resume(self):
        self.operator(actions.resuming(self.open("AUTOMATION_PAUSED"), "all is well"))

    def log(self, name, **fields):
        return _matching(self.bus.events, name, fields)

    def open(self, name, **fields):
        return _matching(self.bus.open.values(), name, fields)

    def obstacles(self, name="RESET_DEFERRED"):
        return [event.payload.get("obstacle") for event in self.open(name)]

    @property
    def resets(self):
        return sum(node.calls.total() for node in self.nodes.values())

    def assert_no_reset_is_open(self):
        names = ("RESET_REQUESTED", "GROUP_DRAINED", "RESET_ORDERED")
        for name in (*names, "RESET_DONE", "RESET_FAILED", "RESET_REFUSED"):
            assert not self.open(name)


def _matching(events, name, fields):
    named = (event for event in events if event.name == name)
    return [each for each in named if all(getattr(each, k) == v for k, v in fields.items())]
