"""Restores and wipes under the built-in scheduler, on a virtual clock."""

import pickle
import random
from dataclasses import dataclass

import pytest

from ftbus import catalog
from ftbus.broker import records
from ftbus.broker.backups import detach
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.adoption import ADOPTION_S
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from tests.scheduler.rig import Builtin
from tests.support.seeds import seeds

scheduling = catalog.scheduling


@dataclass
class Saved:
    order: scheduling.RankOrder
    log: str
    closed: bool = False


class Restorable(Builtin):
    """Its agents remember their orders, as real ones do. `starts` lists each real start."""

    def __init__(self, nodes):
        self.log, self.restored_at, self.saved, self.starts = "first", None, {}, []
        self.names = [f"n{at}" for at in range(1, nodes + 1)]
        super().__init__(nodes)
        self.settle()

    def new_core(self):
        settings = SchedulerSettings(log_id=self.log, restored_at=self.restored_at)
        return BuiltinScheduler(settings, self.queues)

    def publish(self, draft, role=Role.CONTROLLER):
        event = super().publish(draft, role)
        saved = self.saved.get((event.job, event.attempt, event.node))
        if saved and event.closes and names.ORDER.has(event) and event.node not in self.silent:
            end = scheduling.OrderClosed.model_validate(event.payload).end
            saved.order = saved.order.model_copy(update={"end": end or saved.order.end})
            saved.closed = True
        return event

    def backup(self):
        return pickle.dumps(self.bus._machine), list(self.bus.events), dict(self.bus.open)

    def restore(self, backup=None):
        """With no backup, the store is wiped."""
        numbers, self.bus = self.bus._numbers, MemoryBus()
        self.bus._numbers, self.log, self.now = numbers, f"{self.log}+", self.now + 1
        self.restored_at = self.now if backup else None
        if backup:
            self.bus._machine = pickle.loads(backup[0])
            self.bus.events, self.bus.open = list(backup[1]), dict(backup[2])
            detach(self.bus._machine.state)
            self.bus.apply(records.Begin(self.log, "", ""), self.now)
        self.fleet = Fleet(self.bus.open.values())
        for fault in self.open(catalog.npu.NPU_FAULT):
            if fault.node not in self.silent:
                self.close(fault)
        self.restart()

    def _run_agents(self):
        for order in self.fleet.all(scheduling.RANKS_ORDERED):
            if order.event.node not in self.silent:
                self._take(order.event, order.payload)
        for node in self.names:
            inventory = self.fleet.node(node).inventory
            if node not in self.silent and (not inventory or inventory.synced_log != self.log):
                self._sync(node)
        super()._run_agents()

    def _take(self, event, order):
        key = event.job, event.attempt, event.node
        if old := self.saved.get(key):
            kept = {"end": old.order.end or order.end, "job": order.job or old.order.job}
            old.order, old.log = order.model_copy(update=kept), self.log
            return
        self.saved[key] = Saved(order, self.log)
        if order.log == self.log:
            self.starts.append(key)
        else:
            self.ranks[key] = dict.fromkeys(order.devices, scheduling.LOST_STATUS)

    def _sync(self, node):
        if not self.fleet.node(node).inventory:
            self.node(node)
        jobs = self.fleet.all(scheduling.JOB_SUBMITTED)
        unfinished = {scheduling.origin_of(each.event, each.payload).id for each in jobs}
        for key, saved in self.saved.items():
            if key[2] == node and (not saved.closed or saved.order.job.origin.id in unfinished):
                self.remember(*key, saved.order, None in self.ranks.get(key, {}).values())
        synced = self.fleet.node(node).inventory.model_copy(update={"synced_log": self.log})
        draft = catalog.npu.NPU_INVENTORY.draft(synced, node=node, condition="inventory")
        self.publish(draft, Role.AGENT)

    def remember(self, job, attempt, node, order, running=True):
        payload = scheduling.RememberedOrder(order=order, running=running)
        where = {"condition": f"remembered/{job}/{attempt}", "owner": "ml"}
        self.rank_says(scheduling.ORDER_REMEMBERED, node, job, attempt, payload, **where)

    def step(self, most=None):
        self._run_agents()  # the controller loop gives them a head start
        return super().step(most)

    def alive(self):
        return {key for key, ranks in self.ranks.items() if None in ranks.values()}


@pytest.mark.parametrize("wiped", [False, True])
def test_running_jobs_are_adopted_with_their_user_and_their_retries(wiped):
    world = Restorable(3)
    world.submit("old", 2, 8, retries=2)
    world.settle()
    backup = world.backup()
    world.exit("old", 1)
    world.submit("new", priority=7)
    world.settle(10)
    alive, before = world.alive(), [world.job("old"), world.job("new")]
    world.restore(None if wiped else backup)
    world.submit("next", 8)
    world.settle(100)
    assert world.alive() == alive
    assert [world.job("old"), world.job("new")] == before
    assert world.job("next").state == "waiting"
    for _ in range(2):
        assert world.job("old").state == "running"
        world.exit("old", 1)
        world.settle(10)
    assert world.outcome("old").state == "failed"
    assert len({attempt for job, attempt, _ in world.starts if job == "old"}) == 3


@pytest.mark.parametrize("waited", [False, True])
@pytest.mark.parametrize("state", ["succeeded", "failed", "killed"])
def test_a_job_that_ended_after_the_backup_does_not_run_again(state, waited):
    world = Restorable(1)
    submitted = world.submit("train")
    if not waited:
        world.settle()
    backup = world.backup()
    world.settle()
    world.kill(submitted) if state == "killed" else world.exit("train", int(state == "failed"))
    world.settle(10)
    world.restore(backup)
    world.settle(100)
    assert (world.outcome("train").state, len(world.starts)) == (state, 1)


def test_a_job_that_was_moved_and_waits_for_room_goes_on_waiting():
    world = Restorable(1)
    world.submit("train", 8)
    world.settle()
    backup = world.backup()
    world.fault("n1")
    world.settle(10)
    world.restore(backup)
    fault = world.fault("n1")
    world.settle(100)
    assert world.job("train").state == "waiting"
    world.close(fault)
    world.settle()
    assert len({attempt for _, attempt, _ in world.starts}) == len(world.starts) == 2


def test_a_name_that_was_used_again_goes_to_the_later_job():
    world = Restorable(1)
    world.submit("train")
    world.settle()
    backup = world.backup()
    world.exit("train")
    world.settle(10)
    world.submit("train", 2)
    world.settle()
    alive = world.alive()
    world.restore(backup)
    world.settle(100)
    assert world.outcome("train").state == "succeeded"
    assert (world.alive(), world.job("train").ranks) == (alive, 2)


@pytest.mark.parametrize("wiped", [False, True])
def test_a_job_runs_on_while_one_of_its_agents_is_late(wiped):
    world = Restorable(2)
    backup = world.backup()
    world.submit("train", 2, 8)
    world.settle()
    alive = world.alive()
    world.silent.add("n2")
    world.restore(None if wiped else backup)
    world.settle(600)
    assert world.job("train").state == "running"
    world.silent.clear()
    world.settle(10)
    assert world.alive() == alive
    world.exit("train")
    world.settle()
    assert (world.outcome("train").state, len(world.starts)) == ("succeeded", 2)


def test_nothing_starts_until_each_agent_has_answered_or_is_lost():
    world = Restorable(2)
    world.submit("train")
    backup = world.backup()
    world.silent.add("n2")
    world.restore(backup)
    world.settle(30)
    assert not world.starts
    world.lose("n2")
    world.settle()
    assert world.starts


def test_a_fault_from_the_backup_does_not_move_a_job_that_came_later():
    world = Restorable(2)
    fault = world.fault("n1")
    world.settle()
    backup = world.backup()
    world.close(fault)
    world.submit("train", 2, 8)
    world.settle()
    world.silent.add("n1")  # so nobody says that the fault has cleared
    world.restore(backup)
    world.lose("n1")
    world.settle(600)
    assert world.running() == ["train"] and not world.said("JOB_MOVING")


def test_a_reset_request_from_the_backup_evacuates_nobody():
    world = Restorable(1)
    request = world.request_reset("n1")
    world.settle()
    backup = world.backup()
    world.close(request)
    world.submit("train")
    world.settle()
    world.restore(backup)
    world.settle(600)
    assert world.running() == ["train"]
    assert not world.said("JOB_EVACUATE") and not world.open(scheduling.GROUP_DRAINED)


def _with_an_orphan():
    world = Restorable(1)
    world.submit("train", 8)
    world.settle()
    world.silent.add("n1")
    world.restore()
    world.settle(ADOPTION_S + 1)
    world.silent.clear()
    return world


def test_ranks_that_are_remembered_too_late_run_on_keep_their_chips_and_page():
    world = _with_an_orphan()
    world.submit("next")
    world.settle(600)
    assert world.alive() == set(world.starts) and world.running() == []
    assert [page.job for page in world.open(catalog.bus.OPERATOR_NEEDED)] == ["train"]
    world.exit("train")
    world.settle()
    assert world.running() == ["next"] and not world.open(catalog.bus.OPERATOR_NEEDED)


def test_a_job_with_an_orphans_name_can_be_killed():
    world = _with_an_orphan()
    submitted = world.submit("train", 8)
    world.settle(10)
    world.kill(submitted)
    world.settle(10)
    assert world.outcome("train").state == "killed" and world.alive() == set(world.starts)


def _forged(world, lie):
    """Return the attempt and the order with which n2 claims to remember n1's job."""
    [((_, attempt, _), saved)] = world.saved.items()
    order = saved.order
    if lie == "outcome":
        return attempt, order.model_copy(update={"end": scheduling.Outcome(state="killed")})
    if lie == "later attempt":
        return attempt[:-1] + "7", order.model_copy(update={"end": "moved"})
    origin = order.job.origin.model_copy(update={"id": "other", "time": world.now + 1})
    job = order.job.model_copy(update={"origin": origin})
    return attempt, order.model_copy(update={"job": job, "end": "moved" if lie == "rank" else None})


@pytest.mark.parametrize("lie", ["outcome", "later attempt", "later job", "rank"])
@pytest.mark.parametrize("restored", [False, True], ids=["new job", "long after a restore"])
def test_another_nodes_word_cannot_end_a_job(lie, restored):
    world = Restorable(2)
    world.submit("train", need={"hosts": ["n1"]})
    world.settle()
    if restored:
        world.restore(world.backup())
        world.settle(ADOPTION_S + 1)
    alive, before = world.alive(), world.job("train")
    attempt, order = _forged(world, lie)
    world.remember("train", attempt, "n2", order)
    world.settle(100)
    assert world.alive() == alive and world.job("train") == before


@pytest.mark.parametrize("end", [None, "moved"])
def test_ranks_that_a_waiting_job_never_had_cannot_make_it_succeed(end):
    """After a wipe, a new job can have both the name and the place in the log of an old one."""
    world = Restorable(2)
    world.submit("old", need={"hosts": ["n1"]})
    world.settle()
    attempt = f"{world.submit('train', 99).seq}-1"
    [saved] = world.saved.values()
    world.silent.add("n2")
    world.remember("train", attempt, "n2", saved.order.model_copy(update={"job": None, "end": end}))
    world.settle(5)
    report = scheduling.RankReport(statuses={0: 0}, finished=[0])
    where = {"condition": f"ranks/train/{attempt}"}
    world.rank_says(scheduling.RANKS_REPORTED, "n2", "train", attempt, report, **where)
    world.settle(5)
    assert world.job("train").state == "waiting"


@pytest.mark.parametrize("hosts", ["n[1", "n[1-9]", "n1,n1"])
def test_a_senseless_memory_is_not_adopted_and_stops_nothing(hosts):
    world = Restorable(1)
    world.submit("train", 2)
    world.settle()
    [((_, attempt, _), saved)] = world.saved.items()
    grant = scheduling.Grant(placement=[scheduling.Block(hosts=hosts, devices=[[0]])])
    job = saved.order.job.model_copy(update={"grant": grant})
    world.remember("other", attempt, "n1", saved.order.model_copy(update={"job": job}), False)
    world.submit("next")
    world.settle(5)
    assert world.running() == ["train", "next"]


def test_an_attempt_of_the_released_scheduler_goes_on_and_gains_a_copy_of_its_job():
    world = Restorable(1)
    world.log = None
    world.restart()
    world.names, submitted = [], world.submit("train", retries=1)
    world.node("n1")  # as a released agent reports it
    world.settle()
    assert world.job("train").attempt == f"{submitted.seq}-1"
    world.log, world.names = "first", ["n1"]
    world.restart()
    world.settle(5)
    world.restore()
    world.settle(5)
    assert (world.job("train").attempt, len(world.starts)) == (f"{submitted.seq}-1", 1)
    world.exit("train", 1)
    world.settle()
    assert names.attempt_number(world.job("train").attempt) == 2


@pytest.mark.parametrize("seed", seeds(range(10)))
def test_restores_at_any_moment_end_no_rank_and_repeat_no_finished_job(seed):
    chance, world = random.Random(seed), Restorable(4)
    backups, done = [None], set()
    for turn in range(100):
        what, alive = chance.random(), sorted(world.alive())
        if what < 0.2:
            world.submit(f"job{turn}", chance.randint(1, 6), chance.choice((1, 2)), retries=99)
        elif what < 0.4 and alive:
            job, attempt, _ = chance.choice(alive)
            whole = sum(len(r) for k, r in world.ranks.items() if k[:2] == (job, attempt))
            status = chance.choice((0, 1))
            if (
                whole
                == world.saved[chance.choice([k for k in alive if k[0] == job])].order.world_size
            ):
                world.exit(job, status)
                done |= set() if status else {job}
        elif what < 0.5:
            backups.append(world.backup())
        elif what < 0.58:
            world.restore(chance.choice(backups))
            backups = [None]
        world.now += chance.random() * 3
        starts = len(world.starts)
        world.step(most=chance.randint(1, 8))
        world.restart()
        assert not {job for job, _, _ in world.starts[starts:]} & done
        _check_ranks(world)
    for _ in range(40):
        world.settle(10)
        for job in world.running():
            world.exit(job)
        _check_ranks(world)
    assert not world.alive() and not world.open(scheduling.JOB_SUBMITTED)
    assert {event.payload["state"] for event in world.said("JOB_FINISHED")} <= {"succeeded"}


def _check_ranks(world):
    """No chip has two ranks, no job two attempts, and none is ended unless it began in part."""
    chips, attempts = [], {}
    for job, attempt, node in world.alive():
        assert attempts.setdefault(job, attempt) == attempt
        chips += [
            (node, at)
            for each in world.saved[job, attempt, node].order.devices.values()
            for at in each
        ]
    assert len(chips) == len(set(chips))
    partial = {
        key[:2] for key, ranks in world.ranks.items() if scheduling.LOST_STATUS in ranks.values()
    }
    assert {key[:2] for key, ranks in world.ranks.items() if 143 in ranks.values()} <= partial
