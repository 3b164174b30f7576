"""What must hold in a large fleet. Work is counted in lines of Python, so load cannot matter."""

import asyncio
import contextlib
import gc
import sys
import threading
import weakref
from dataclasses import replace

import msgspec
import pytest

import ftbus
from ftbus import catalog
from ftbus.events.event import Role
from ftbus.wire.events import encode
from ftbus_agents.console.census import split_untroubled
from ftbus_agents.console.operator.nodes import summarize
from ftbus_agents.console.operator.session import about
from ftbus_agents.console.summary import summarize_fleet
from ftbus_agents.control.election import run_when_leader
from ftbus_agents.control.reconcile import Decision
from ftbus_agents.fleet.reading import catch_up
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.repair.planner import RepairPlanner
from ftbus_agents.repair.settings import ResetSettings
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.cluster import Cluster, Host, ManagedJob
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerPass, SchedulerSettings
from ftbus_agents.scheduler.core.recoveries import audible_ranks, recovering_ranks
from tests.console.rig import allocation, broker, fault, inventory, node_fault, send
from tests.scheduler.rig import Builtin, World, in_background
from tests.support.waiting import until

scheduling = catalog.scheduling


class Repairing(World):
    def __init__(self, nodes, **settings):
        super().__init__()
        self.core = RepairPlanner(ResetSettings(**{"act": True, "flag_after": 0, **settings}))
        draft = inventory("n1")
        for number in range(1, nodes + 1):
            self.publish(replace(draft, node=f"n{number}"), Role.AGENT)

    def decide(self):
        return self.core.decide(self.fleet, self.now)

    def step(self):
        decision = self.decide()
        for draft in decision.drafts:
            with contextlib.suppress(ftbus.NotPermitted):  # as the live loop does
                self.publish(draft)
        return len(self.bus.events) > self._told, decision.wake_at

    def break_chips(self, numbers, devices=(7,)):
        for number in numbers:
            for device in devices:
                self.fault(f"n{number}", device, "SeparateNPU")
        self.settle()

    def paged(self):
        return [each.node for each in self.said("OPERATOR_NEEDED")]


class Managed(Repairing):
    """A cluster manager with a job on each node, and whose view stays as it is."""

    def __init__(self, nodes):
        super().__init__(nodes)
        self.core = SchedulerPlanner(SchedulerSettings(act=True))
        seat = (scheduling.Seat(device=0),)
        jobs = [ManagedJob(f"on-{node}", "1", seats={node: seat}) for node in self.fleet.nodes]
        self.view = Cluster(dict.fromkeys(self.fleet.nodes, Host()), jobs)

    def decide(self):
        decision = self.core.decide(self.fleet, self.view, self.now)
        if holds := {each.node: Host(each.reason, each.devices) for each in decision.actions}:
            self.view = replace(self.view, hosts=self.view.hosts | holds)
        return decision

    def step(self):
        view, (busy, wake_at) = self.view, super().step()
        return busy or view is not self.view, wake_at


class Busy(Builtin, Repairing):
    def __init__(self, nodes):
        vars(self).update(vars(Builtin()))
        self.core = BuiltinScheduler(SchedulerSettings(log_id="log"))
        for number in range(1, nodes + 1):
            self.node(f"n{number}")
        for number in range(nodes // 4):
            self.submit(f"job{number}", 4, cores=64)


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        assert work().drafts
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("make", [Repairing, Managed, Busy])
def test_one_new_fault_costs_no_more_in_a_larger_fleet(make):
    def cost(nodes):
        world = make(nodes)
        world.settle()
        world.break_chips(range(40, nodes, 40))
        world.settle(400)
        world.fault("n1", 0)
        return lines_run(world.decide)

    cost(48)  # fills the caches. At a size that is compared, it would leave the very draft there.
    assert cost(240) <= 1.02 * cost(80)


@pytest.mark.parametrize("trouble", ["a fault", "a silent agent"])
def test_a_job_that_waits_costs_no_more_in_a_larger_fleet(trouble):
    def cost(nodes):
        world = Builtin()
        for number in range(1, nodes + 1):
            world.node(f"n{number}")
        world.submit("never", 2, chips=9)
        world.submit("first", 2, chips=8, need={"hosts": ["n1", "n2"]})
        world.settle()
        world.submit("rest", nodes - 3, chips=5, need={"avoid": ["n3"]})  # leaves 3 chips on each
        world.settle()
        world.submit("behind", 3, chips=8)
        world.settle()
        assert world.running() == ["first", "rest"]
        world.fault("n3", 0) if trouble == "a fault" else world.lose("n3")
        return lines_run(lambda: world.core.decide(world.fleet, world.now))

    cost(20)
    assert cost(80) <= 1.02 * cost(20)


@pytest.mark.parametrize("settings", [{}, {"act": False, "page": True}], ids=["act", "page"])
def test_a_storm_pages_once_and_its_nodes_page_afterwards(settings):
    world = Repairing(100, **settings)
    for number in range(1, 21):  # the breaker trips at the fifth
        world.break_chips([number], devices=range(8))
        world.settle(0.5)
    world.settle(200)
    assert world.paged() == [None]
    assert len(world.said("AUTOMATION_PAUSED" if not settings else "PAUSE_PLANNED")) == 1
    for event in world.open(catalog.npu.NPU_FAULT):
        if event.node not in ("n2", "n19"):
            world.close(event)
    for pause in world.open(catalog.bus.AUTOMATION_PAUSED):
        world.close(pause)
    world.settle(5)
    assert sorted(e.node for e in world.open(catalog.bus.OPERATOR_NEEDED)) == ["n19", "n2"]


def test_a_lone_fault_pages_after_a_lull_and_a_flapping_chip_cannot_put_that_off_for_ever():
    world = Repairing(100)
    world.break_chips([1])
    world.settle(3)
    assert world.paged() == ["n1"]
    world.break_chips([2])
    for _ in range(31):
        assert "n2" not in world.paged() or world.now >= 1_000_063
        flap = world.fault("n3", 0, "SeparateNPU")
        world.settle(2)
        world.close(flap)
    assert "n2" in world.paged()


def test_a_storm_pages_although_a_stray_event_has_the_name_of_the_trip():
    world, bus = Repairing(100), catalog.bus
    stray = ftbus.Draft(bus.AUTOMATION_PAUSED.space, "TYPO", condition=bus.BREAKER_PAUSE)
    world.publish(stray, Role.OPERATOR)
    world.break_chips(range(1, 21))
    world.settle(10)
    assert world.paged() == [None]


def fail_probe(world, node):
    failure = catalog.npu.ProbeFailure(reason="the driver hangs")
    draft = catalog.npu.NPU_PROBE_FAILED.draft(failure, node=node, condition="probe/driver")
    return world.publish(draft, Role.AGENT)


TROUBLES = {
    "a silent agent": lambda world, node: world.lose(node),
    "a failed probe": fail_probe,
    "a dead power supply": lambda world, node: world.node_fault(node, "avoid", remedy="repair"),
    "a disk that fails": lambda world, node: world.node_fault(node, remedy="repair"),
    "a link that is down": lambda world, node: world.fault(node, 0, "PreSeparateNPU", "81078603"),
    "a dropped card": lambda world, node: world.fault(node, 0, "SeparateNPU", "40F84E00"),
}


def come_back(world, lost):
    back = catalog.bus.CLIENT_BACK
    world.publish(back.closing(lost, back.payload(silent_s=1)), Role.BROKER)


@pytest.mark.parametrize("nodes", [12, 40], ids=["too few for the breaker", "enough"])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_any_trouble_of_many_nodes_pages_once(trouble, nodes):
    world = Repairing(300)
    for number in range(1, nodes + 1):
        TROUBLES[trouble](world, f"n{number}")
        world.settle(0.5)
    world.settle(2000)
    world.core = RepairPlanner(world.core._settings)
    world.settle(10)
    assert world.paged() == [None]


def test_a_shared_page_lasts_as_long_as_its_nodes_and_hides_no_other_trouble():
    world = Repairing(100)
    silences = [world.lose(f"n{number}") for number in range(1, 21)]
    world.settle(601)
    [page] = world.open(catalog.bus.OPERATOR_NEEDED)
    assert page.payload["reason"].startswith("20 nodes have the same trouble")
    assert not world.said("AUTOMATION_PAUSED")
    world.break_chips([30])
    world.settle(700)
    world.lose("n31")
    for each in silences[1:]:
        come_back(world, each)
    world.settle(601)
    assert world.paged() == [None, "n30", "n31"] and page in world.open(catalog.bus.OPERATOR_NEEDED)
    come_back(world, silences[0])
    world.settle()
    assert [each.node for each in world.open(catalog.bus.OPERATOR_NEEDED)] == ["n30", "n31"]


@pytest.mark.parametrize("trouble", ["a failed probe", "a dead power supply", "a dropped card"])
def test_a_shared_page_stays_open_while_its_nodes_are_silent(trouble):
    world, nodes = Repairing(300), [f"n{number}" for number in range(1, 13)]
    for node in nodes:
        TROUBLES[trouble](world, node)
    world.settle(700)
    silences = [world.lose(node) for node in nodes]
    world.settle(30)
    for each in silences:
        come_back(world, each)
    world.settle(700)
    assert world.paged() == [None] and not world.said("INCIDENT_CLOSED")


def test_a_shared_page_stays_open_when_its_trouble_is_reported_again():
    world = Repairing(100)
    for _ in range(3):
        for number in range(1, 13):
            fail_probe(world, f"n{number}")
        world.settle(1300)
    assert world.paged() == [None] and not world.said("INCIDENT_CLOSED")


def test_resets_that_stall_again_and_again_share_one_page():
    world = Repairing(300, max_concurrent=12)
    for number in range(1, 13):
        world.fault(f"n{number}")
    world.settle(3200)
    assert len(world.said("RESET_REQUESTED")) >= 3 * 12
    assert world.paged() == [None]


def test_many_nodes_that_the_cluster_manager_does_not_know_share_a_page():
    world = Managed(80)
    world.view = Cluster({})
    faults = [world.fault(f"n{number}") for number in range(1, 21)]
    world.settle(10)
    world.core = SchedulerPlanner(SchedulerSettings(act=True))
    world.settle(10)
    assert world.paged() == [None]
    for each in faults:
        world.close(each)
    world.settle()
    assert not world.open(catalog.bus.OPERATOR_NEEDED)


@pytest.mark.parametrize("stuck", [1, 20])
def test_many_nodes_whose_ranks_cannot_be_ended_share_a_page(stuck):
    world = Builtin(80)
    submitted = world.submit("train", 80, chips=8)
    world.settle()
    world.stuck = {f"n{number}" for number in range(1, stuck + 1)}
    world.kill(submitted)
    world.settle(100)
    world.restart()
    world.settle(100)
    assert [each.node for each in world.said("OPERATOR_NEEDED")] == [None if stuck > 1 else "n1"]
    world.exit("train", 137)
    world.settle()
    assert not world.open(catalog.bus.OPERATOR_NEEDED)


@pytest.mark.parametrize(("fleet", "silent"), [(100, 9), (60, 20)])
def test_a_few_nodes_and_those_of_a_small_fleet_page_one_by_one(fleet, silent):
    world = Repairing(fleet)
    for number in range(1, silent + 1):
        world.lose(f"n{number}")
    world.settle(601)
    assert len(set(world.paged())) == silent


@pytest.mark.parametrize("has_repair_controller", [False, True])
def test_the_jobs_of_many_silent_nodes_page_once(has_repair_controller):
    world = Busy(80)
    world.settle()
    for node in sorted({each.node for each in world.open(scheduling.RANKS_ORDERED)}):
        world.lose(node)
    world.settle(601)
    if has_repair_controller:
        for draft in RepairPlanner(ResetSettings(page=True)).decide(world.fleet, world.now).drafts:
            world.publish(draft)
    world.settle(2000)
    assert world.paged() == [None]


STRAYS = {
    "malformed": lambda draft: replace(draft, payload={"reason": 7, "cause": 7}),
    "of another kind": lambda draft: replace(draft, name="NODE_RELEASED", payload={}),
    "of no kind": lambda draft: replace(draft, name="TYPO"),
}


@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("make", [Repairing, Managed])
def test_a_name_that_was_taken_by_hand_stalls_nothing(make, stray):
    def play(taken):
        world = make(4)
        for event in taken:
            draft = ftbus.Draft(event.space, event.name, node=event.node, condition=event.condition)
            with contextlib.suppress(ftbus.NotPermitted):
                world.publish(STRAYS[stray](draft), Role.OPERATOR)
        for node in ("n1", "n2", "n3"):
            world.publish(node_fault(node, shared="server/nfs1"), Role.AGENT)
        world.fault("n4", 7)
        world.settle(100)
        opened = [each.event for each in world.fleet.conditions.values()]
        return [e for e in opened if e.role == "controller" and e.name != "OPERATOR_NEEDED"]

    usual = play([])
    assert {"OUTAGE_DETECTED"} < {each.name for each in usual}
    found = {(each.name, each.node, each.condition.removesuffix("#2")) for each in play(usual)}
    assert found == {(each.name, each.node, each.condition) for each in usual}


def packed(event):
    return msgspec.msgpack.decode(encode(event), type=ftbus.PackedEvent)


@pytest.mark.parametrize(
    "change",
    [{}, {"cores": "8"}, {"cores": 1.5}, {"state": "odd"}, {"chips": [{"device": 0}]}, {"new": 1}],
)
def test_a_packed_inventory_means_what_an_unpacked_one_does(change):
    world, draft = World(), inventory("n1")
    world.publish(allocation("n1", "train", range(3)))
    world.publish(replace(draft, payload=draft.payload | change), Role.AGENT)
    fleet = Fleet()
    fleet.apply_all({event.key: (packed(event), False) for event in world.bus.events})
    ours, theirs = fleet.node("n1"), world.fleet.node("n1")
    assert (ours.inventory, ours.outline) == (theirs.inventory, theirs.outline)
    assert summarize(ours) == summarize(theirs)


def test_a_jobs_bindings_are_found_without_unpacking_them(monkeypatch):
    world, fleet = World(), Fleet()
    for rank, (job, attempt) in enumerate([("a", "1"), ("a", "1.3"), ("a", "2"), ("b", "1")]):
        binding = catalog.ranks.Binding(devices=[rank], recovers="restart" if rank else None)
        about = {"job": job, "attempt": attempt, "ranks": [rank], "condition": f"rank/{rank}"}
        world.publish(catalog.ranks.RANK_BOUND.draft(binding, node="n1", **about), Role.AGENT)
    fleet.apply_all({event.key: (packed(event), False) for event in world.bus.events})
    monkeypatch.delattr(ftbus.PackedEvent, "unpack")
    run = SchedulerPass(fleet, world.now, Cluster({}), SchedulerSettings())
    job = ManagedJob("a", "1", seats={"n1": (), "n2": ()})
    assert [each.header.ranks for each in audible_ranks(run, job)] == [(0,), (1,)]
    assert [each.header.ranks for each in recovering_ranks(run, job)] == [(1,)]


@pytest.mark.parametrize(
    "change", [{}, {"cores": "8"}, {"state": "verifying"}, {"replaced": [1]}, {"chips": [{}]}]
)
def test_status_counts_untroubled_nodes_as_the_fleet_does_and_reads_no_more_of_them(change):
    world, odd = Builtin(6), inventory("odd")
    world.submit("train", 12)
    world.settle()
    world.publish(replace(odd, payload=odd.payload | change), Role.AGENT)
    binding = catalog.ranks.Binding(devices=(6, 7, 99))
    bound = catalog.ranks.RANK_BOUND.draft(binding, node="n3", job="other", condition="rank/0")
    world.publish(bound, Role.AGENT)
    world.publish(replace(bound, node="n4", payload={"devices": "all"}), Role.AGENT)
    world.publish(replace(bound, node="unknown"), Role.AGENT)
    world.fault("n5")
    latest = {event.key: event for event in world.bus.events if event.key}
    fleet, others = split_untroubled({k: packed(e) for k, e in latest.items() if not e.closes})
    assert fleet.nodes.keys() - {"odd"} == {"n4", "n5", "unknown"}
    status = broker()
    assert summarize_fleet(fleet, status, 0, others) == summarize_fleet(world.fleet, status, 0)


async def test_a_packed_watch_reports_what_changed_while_the_broker_was_away(cluster):
    server, fleet = cluster.broker(), Fleet()
    async with cluster.connect() as bus:
        await send(bus, *(inventory(f"n{number}") for number in range(600)))  # several batches
        async with bus.watch_packed() as watch:
            await catch_up(fleet, watch)
            assert len(fleet.nodes) == 600
            kept = fleet.node("n1").all(catalog.npu.NPU_INVENTORY)
            server.kill()
            await until(lambda: not watch.current)
            watch._connection.listeners.pop(watch._callbacks)  # so that it misses the changes
            await asyncio.to_thread(server.start().wait_for, "listening on")
            await send(bus, replace(inventory("n0"), closes=True), fault("n2"))
            watch._resume()
            await catch_up(fleet, watch)
    assert "n0" not in fleet.nodes and fleet.node("n2").problems
    assert fleet.node("n1").all(catalog.npu.NPU_INVENTORY)[0] is kept[0]


async def test_a_long_pass_keeps_the_loop_turning_and_a_lost_lease_keeps_the_view(cluster):
    seen, may_end = [], threading.Event()

    class Slow:
        def hear(self, event):
            pass

        def decide(self, fleet, now):
            seen.append((fleet, fleet.node("n1").outline, set(fleet.nodes)))
            may_end.wait(60)
            return Decision()

    async def work(loop):
        if seen:
            await loop.run(Slow())
        async with in_background(loop.run(Slow())):
            await until(lambda: seen)
            await bus.send(inventory("n2"))  # in the middle of the pass
            may_end.set()
        raise ftbus.LeaseLost("for the test")

    cluster.broker()
    async with cluster.connect() as bus, cluster.connect(role="controller") as controller:
        await bus.send(inventory("n1"))
        with contextlib.ExitStack() as stack:
            stack.callback(may_end.set)
            async with in_background(run_when_leader(controller, "slow", work, "")):
                await until(lambda: "n2" in seen[-1][2] if seen else False)
    assert seen[-1][0] is seen[0][0] and seen[-1][1] is seen[0][1]


async def test_a_lost_lease_frees_its_scheduler_although_the_collector_had_frozen_it(cluster):
    trackers = []

    async def work(loop):
        trackers.append(weakref.ref(BuiltinScheduler(SchedulerSettings())._node_tracker))
        gc.freeze()  # as after a long collection
        raise ftbus.LeaseLost("for the test")

    cluster.broker()
    async with cluster.connect(role="controller") as bus:
        try:
            async with in_background(run_when_leader(bus, "leaky", work, "")):
                await until(lambda: len(trackers) > 1)
            assert trackers[0]() is None
        finally:
            gc.unfreeze()


@pytest.mark.parametrize(
    ("nodes", "filter"),
    [
        (["n[1-2]", "a b"], 'node="n1"|"n2"|"a b"'),
        (["rack=r1"], ""),
        (["n[1-999]"], ""),
        (None, ""),
    ],
)
def test_a_command_about_a_few_nodes_reads_only_those(nodes, filter):
    assert about(nodes) == filter
