"""Many wrappers' recovery machines around one log, with simulated time, programs and delays."""

import heapq
import itertools
import random
from collections import Counter

from ftbus.events.catalog.recovery import RecoveryEnd
from ftbus.workload.machine import ProgramExited
from ftbus.workload.restart import channel, effects, inputs, machine
from ftbus.workload.restart.planner import BoundWrapper, RecoveryPlanner
from ftbus.workload.rules import Ending

TIMEOUT_S = 300


class World:
    """The log, the clock, and the job. `slowness` is the longest that one thing takes."""

    def __init__(self, seed, size, standbys, in_place, slowness=0.05, most_stalls=100):
        self.random, self.size, self.in_place = random.Random(seed), size, in_place
        self.slowness, self.most_stalls = slowness, most_stalls
        self.now, self._queue, self._order = 0.0, [], itertools.count()
        self.log, self.leases, self.deliveries = [], {}, 0
        self.meetings = {}  # by generation: the wrapper that has come as each rank
        self.step, self.buggy, self.planned_at = 0, False, 0.0
        self.wrappers = [Wrapper(self, rank) for rank in range(size + standbys)]
        for wrapper in self.wrappers:
            wrapper.begin()
        self.run(1)

    def later(self, delay_s, action, *arguments):
        heapq.heappush(
            self._queue, (self.now + max(0, delay_s), next(self._order), action, arguments)
        )

    def delay(self):
        return self.slowness * self.random.random() ** 3

    def run(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
        self.now = end

    def store(self, name, author, *fields):
        """Reports go to the coordinator that asked for them, and all else to every wrapper."""
        self.log.append(entry := (name, author, *fields))
        self.planned_at = self.now if name == "planned" else self.planned_at
        for wrapper in [fields[0].wrapper] if name in ("parked", "resumed") else self.wrappers:
            self.deliveries += 1
            wrapper.inbound.send(wrapper.hear, entry)

    def count(self, name):
        return Counter(entry[0] for entry in self.log)[name]

    @property
    def members(self):
        return [each for each in self.wrappers if each.alive and not each.machine.is_standby]

    def meet(self, wrapper, generation):
        """Once all ranks have come to one generation's rendezvous, they make steps."""
        ranks = self.meetings.setdefault(generation, {})
        assert ranks.setdefault(wrapper.machine.rank, wrapper) is wrapper, "two have one rank"
        assert not wrapper.faulty, "a rank runs on a faulty chip"
        wrapper.group = generation
        if len(ranks) == self.size and all(each.group == generation for each in ranks.values()):
            self.step += not self.buggy
            for each in ranks.values():
                each.step = self.step
                each.from_program(channel.Resumed(self.step))
            if self.buggy:
                self.later(1, ranks[0].crash, 3)

    def leave_group(self, wrapper, by_failure):
        """A rank's peers may notice that it has gone, and fail too."""
        group, wrapper.group = wrapper.group, None
        peers = list(self.meetings.get(group, {}).values()) if by_failure else []
        for peer in self.random.sample(peers, min(len(peers), 3)):
            self.later(self.delay() + 0.02, peer.lose_peer, group)


class Link:
    """One direction of a connection: it keeps the order, and may be held up."""

    def __init__(self, world):
        self.world, self.free_at = world, 0.0

    def send(self, action, *arguments):
        self.free_at = max(self.free_at + 1e-9, self.world.now + self.world.delay())
        self.world.later(self.free_at - self.world.now, action, *arguments)


class Coordination:
    """What coordinator.py does around the planner. It is also the id of its JOB_RECOVERING."""

    def __init__(self, wrapper):
        self.wrapper, self.planner, self.plan, self.resumed = wrapper, None, None, set()
        self.open, self.told = True, []

    def lead(self, order):
        world, opened = self.wrapper.world, order.opened
        self.began, self.deadline = world.now, opened.recovery.deadline
        self.planner = RecoveryPlanner(
            opened.recovery,
            opened.ranks,
            world.size,
            order.last_plan,
            order.settled,
            world.most_stalls,
        )
        world.later(0.25, self.tick)

    def tick(self):
        world = self.wrapper.world
        if self.open and self.wrapper.alive:
            bound = (each for each in world.wrappers if each.alive or each.node_lost_at)
            if (
                getattr(self.plan, "standbys", None)
                and self.wrapper.machine.rank in self.plan.standbys
            ):
                bound = (
                    each
                    for each in bound
                    if each is not self.wrapper or each.machine.state is not machine.RETIRING
                )
            self.planner.see_bindings(
                BoundWrapper(each.machine.rank, True, each.alive or world.now < each.node_lost_at)
                for each in bound
            )
            self.check()
            world.later(1, self.tick)

    def check(self):
        wrapper, world = self.wrapper, self.wrapper.world
        if self.open and self.plan is None:
            self.plan = self.planner.decide(world.now - self.began, wrapper.machine.dead)
            if isinstance(self.plan, RecoveryEnd):
                self.close("abandoned")
            elif self.plan:
                wrapper.publish("planned", self, self.plan)
        elif self.open:
            saving = self.plan.saver is not None
            if len(self.resumed) >= (1 if saving else world.size) or world.now > self.deadline + 1:
                self.close("abandoned" if saving else "recovered")
            elif not (saving or self.told):
                self.told = self.planner.lost_since(self.plan, self.resumed, world.now - self.began)
                for rank in self.told[:1]:
                    wrapper.publish("failure", "unreachable", rank)

    def close(self, outcome):
        if self.open:
            self.open = False
            self.wrapper.publish(outcome, self)


class Wrapper:
    """What supervisor.py does around the machine, and the program below it."""

    def __init__(self, world, rank):
        self.world = world
        self.machine = machine.RecoveryMachine(rank, world.size, TIMEOUT_S, world.most_stalls)
        self.inbound, self.outbound, self.pipe = Link(world), Link(world), Link(world)
        self.alive, self.status, self.node_lost_at = True, None, None
        self.process = None if self.machine.is_standby else object()
        self.group = self.step = None
        self.faulty = self.deaf = self.saved = False
        self.claims = []

    def begin(self):
        if self.process and self.world.in_place:
            self.from_program(channel.Ready())
        elif self.process:
            self.world.meet(self, 0)
        elif self.world.in_place:
            self.feed(inputs.JobRecoversInPlace())

    # Mishaps.

    def crash(self, status=-9, by_failure=True):
        if self.alive and self.process:
            self.world.leave_group(self, by_failure)
            self.from_program(ProgramExited(status, f"status {status}"))

    def lose_peer(self, group):
        if self.group == group and self.world.in_place and not self.deaf:
            self.park("connection reset")
        elif self.group == group:
            self.crash(1, by_failure=False)

    def hit(self, clears_after_s=None):
        self.faulty, key = True, str(self.world.now)
        failure = inputs.JobFailure("fault", Ending(75, "a fault"), (self.machine.rank,), False)
        self.feed(inputs.ChipHit(key, failure, may_clear=clears_after_s is not None))
        if clears_after_s is not None:
            self.world.later(clears_after_s, self.clear, key)

    def clear(self, key):
        self.faulty = False
        self.feed(inputs.ChipCleared(key))

    def hang(self):
        self.deaf = True
        self.world.store("failure", None, "hang", self.machine.rank)

    def die(self, with_node):
        """With its node, nobody says so until the scheduler finds the node gone."""
        world, rank = self.world, self.machine.rank
        if not self.alive:
            return
        self.alive = False
        world.leave_group(self, by_failure=True)
        self.node_lost_at = world.now + 10 if with_node else None
        if rank < world.size:
            world.later(12 * with_node, self.tell_of_loss)
        for claim in () if with_node else self.claims:
            world.later(0.2, world.store, "superseded", None, claim)

    def tell_of_loss(self):
        """The scheduler says nothing of a node that a plan has already done without."""
        if not (self.node_lost_at and self.world.planned_at > self.node_lost_at):
            self.world.store("failure", None, "unreachable", self.machine.rank)

    def cut_off(self, seconds):
        for link in (self.inbound, self.outbound):
            link.free_at = max(link.free_at, self.world.now + seconds)

    # The program.

    def from_program(self, message):
        process = self.process
        self.pipe.send(lambda: self.process is process and self.feed(message))

    def park(self, error=None):
        self.world.leave_group(self, by_failure=False)
        self.from_program(channel.Parked(self.step, True, error))

    # The bus.

    def publish(self, name, *fields):
        self.outbound.send(self.world.store, name, self, *fields)

    def claim(self, claim):
        world, generation = self.world, claim.recovery.generation
        if not self.alive or self.machine.generation >= generation:
            return
        if world.leases.get(generation, 0) > world.now:
            world.later(1, self.outbound.send, self.claim, claim)
        else:
            world.leases[generation] = world.now + 1
            self.claims.append(Coordination(self))
            self.publish("opened", self.claims[-1], claim)

    def hear(self, entry):
        if not self.alive:
            return
        match entry:
            case "opened", author, id, claim if claim.recovery.generation > self.machine.generation:
                for each in self.claims:
                    if each is not id and (each.planner or author is not self):
                        each.close("superseded")
                self.feed(inputs.Opened(id, claim.recovery, claim.ranks, None, author is self))
            case "parked", _, id, rank, report if id.planner:
                id.planner.hear(rank, str(rank), report)
                id.check()
            case "resumed", _, id, rank if id.planner:
                id.resumed.add(rank)
                id.check()
            case "planned", _, id, plan:
                self.feed(inputs.Planned(id, plan))
            case ("recovered" | "abandoned" | "superseded") as outcome, _, id:
                self.feed(inputs.Closed(id, outcome))
            case "failure", _, why, rank:
                ending = Ending(77, why)
                off = self.machine.state is machine.OFF and why != "swap"
                self.end(ending) if off else self.feed(
                    inputs.JobFailure(why, ending, (rank,), why == "hang")
                )
            case "aborted", _:
                self.end(Ending(77, "a peer has aborted"))

    def end(self, ending):
        if self.alive:
            self.alive, self.status = False, ending.status
            self.world.leave_group(self, by_failure=False)
            for each in self.claims:
                each.close("abandoned" if ending.status else "superseded")
            if ending.status and not self.machine.is_standby:
                crashed = isinstance(ending, ProgramExited)
                self.publish(
                    *(("failure", "unreachable", self.machine.rank) if crashed else ("aborted",))
                )

    # The machine.

    def feed(self, given):
        if not self.alive:
            return
        if isinstance(given, ProgramExited) and self.machine.state is machine.OFF:
            self.end(given)
        for effect in self.machine.receive(given, inputs.RecoveryFacts(self.world.now)):
            self._carry_out(effect)

    def _carry_out(self, effect):
        world, rank = self.world, self.machine.rank
        match effect:
            case effects.SetTimer(delay_s, then):
                world.later(delay_s, self.feed, then)
            case effects.Claim():
                self.outbound.send(self.claim, effect)
            case effects.Coordinate(opened):
                opened.id.lead(effect)
            case effects.Report(id, report):
                reached = None if world.in_place else self.step
                self.publish("parked", id, rank, report.model_copy(update={"reached": reached}))
            case effects.ReportResumed(id):
                self.publish("resumed", id, rank)
            case effects.EndProcess():
                world.leave_group(self, by_failure=True)
                self.process, self.deaf = None, False
                self.step = None if world.in_place else self.step
                self.pipe.send(self.feed, inputs.ProcessEnded())
            case effects.StartProcess(generation):
                assert self.process is None, "two processes at once"
                self.process = object()
                self.from_program(channel.Ready()) if world.in_place else world.meet(
                    self, generation
                )
            case channel.Join(generation):
                world.meet(self, generation)
            case channel.Interrupt() if not self.deaf:
                self.park()
            case channel.Save():
                self.saved = True
                self.from_program(channel.Saved())
            case channel.GiveUp():
                self.crash(1)
            case effects.EndRank(ending, delay_s):
                world.later(delay_s, self.end, ending)
