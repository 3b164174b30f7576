"""The reset planner and the built-in scheduler together, on a virtual clock.

Only chips and ranks are played. A seed replays a failure.
"""

import random
from collections import Counter

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin.reports import job_reports
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from tests.repair.test_simulation import CODES, assert_nothing_is_in_limbo
from tests.repair.world import AI_CORE, BUSINESS, RESTART, Decider, Follower, World
from tests.support.seeds import seeds

scheduling = catalog.scheduling
HOUR = 3600


class Scheduler(Decider):
    def __init__(self, world):
        super().__init__(world, own_last=len(world.bus.events))
        self.core = BuiltinScheduler(SchedulerSettings(evacuation_s=30))

    def decide(self, news):
        for event in news:
            self.core.hear(event)
        decision = self.core.decide(self.fleet, self.world.now)
        return decision.drafts, decision.wake_at


class Ranks(Follower):
    """Every node's launcher. A job's ranks on a node start and end together."""

    def __init__(self, world):
        super().__init__(world)
        self.statuses, self.told = {}, {}  # by node, job and attempt

    def step(self, most=10**9):
        news = self.catch_up(most)
        orders = self.fleet.all(scheduling.RANKS_ORDERED)
        ordered = {(each.event.node, each.event.job, each.event.attempt): each for each in orders}
        for key in self.told.keys() - ordered.keys():
            self.world.publish(
                scheduling.SCHEDULING_CLOSED.closing(self.told.pop(key), catalog.Note()), Role.AGENT
            )
        reported = [self.obey(key, order) for key, order in ordered.items()]
        return any(reported) or bool(news)

    def obey(self, key, order):
        name, job, attempt = key
        if key not in self.statuses:
            self.statuses[key] = 143 if order.payload.stop else self.start(key, order.payload)
        elif order.payload.stop:
            self.end(key, 143)
        statuses = dict.fromkeys(order.payload.devices, self.statuses[key])
        draft = scheduling.RANKS_REPORTED.draft(
            scheduling.RankReport(statuses=statuses),
            node=name,
            job=job,
            attempt=attempt,
            condition=f"ranks/{job}/{attempt}",
            cause=order.event.id,
        )
        last = self.told.get(key)
        if last and (last.payload, last.cause) == (draft.payload, draft.cause):
            return False
        self.told[key] = self.world.publish(draft, Role.AGENT)
        return True

    def start(self, key, order):
        node, job, attempt = self.world.nodes[key[0]], *key[1:]
        devices = [device for chips in order.devices.values() for device in chips]
        assert not any(map(node.is_booting, devices)), "a job started in mid-reset"
        assert not node.jobs_on(devices), "a chip was given twice"
        assert all(other[2] == attempt for other in self.running(job)), "a job was doubled"
        node.jobs[job], node.attempts[job] = devices, attempt

    def running(self, job):
        return [key for key, status in self.statuses.items() if key[1] == job and status is None]

    def end(self, key, status):
        if self.statuses[key] is None:
            self.statuses[key] = status
            del self.world.nodes[key[0]].jobs[key[1]]

    def exit(self, job, status):
        for key in self.running(job):
            self.end(key, status)


class Site(World):
    def __init__(self, *arguments, **settings):
        self.ranks = None
        super().__init__(*arguments, **settings)
        self.ranks, self.scheduler = Ranks(self), Scheduler(self)

    def actors(self):
        return [*super().actors(), *filter(None, [self.ranks])]

    def alarms(self):
        return filter(None, [*super().alarms(), getattr(self.scheduler, "wake_at", None)])

    def submit(self, job, count):
        need = scheduling.Need(count=count, each=scheduling.Resources(chips=1))
        submission = scheduling.Submission(need=need, launch=scheduling.Launch(command=["train"]))
        self.operator([scheduling.JOB_SUBMITTED.draft(submission, job=job, condition=f"job/{job}")])

    def states(self):
        return {each.name: each.state for each in job_reports(Fleet(self.bus.open.values()))}


@pytest.mark.parametrize("code", [AI_CORE, BUSINESS])
def test_a_job_that_raises_one_code_on_64_chips_three_times_is_stopped_and_isolates_none(code):
    site = Site(8)
    site.submit("buggy", 64)
    for _ in range(3):
        site.settle(300)
        assert site.states() == {"buggy": "running"}
        for node in site.nodes.values():
            for device in range(8):
                node.raise_fault(device, code)
        site.ranks.exit("buggy", 75)
    site.settle(HOUR)
    [finished] = site.log("JOB_FINISHED")
    assert f"{code:X} on many chips" in finished.payload["reason"]
    assert not site.log("DEVICE_ISOLATED") + site.log("AUTOMATION_PAUSED") + site.open("NODE_HELD")


@pytest.mark.parametrize("code", [AI_CORE, BUSINESS])
@pytest.mark.parametrize("chips", [1, 2])
def test_a_small_job_whose_code_follows_it_is_stopped_and_isolates_none(chips, code):
    site = Site(4, breaker_min_nodes=9)
    site.submit("buggy", chips)
    for _ in range(12):
        site.settle(300)
        for node in site.nodes.values():
            for device in node.jobs.get("buggy", ()):
                node.raise_fault(device, code)
        site.ranks.exit("buggy", 75)
    site.settle(HOUR)
    [finished] = site.log("JOB_FINISHED")
    assert f"{code:X} on 3 nodes" in finished.payload["reason"]
    assert len(site.log("JOB_STARTED")) == 3
    assert not site.log("DEVICE_ISOLATED") + site.open("NODE_HELD")


def test_a_small_job_goes_back_to_its_only_node_and_is_not_blamed_for_that_nodes_chips():
    site = Site(1)
    site.submit("healthy", 1)
    for _ in range(5):
        site.settle(300)
        site.n1.raise_fault(*site.n1.jobs["healthy"], AI_CORE)
        site.ranks.exit("healthy", 75)
    site.settle(HOUR)
    assert site.states() == {"healthy": "running"}
    assert [each.payload["device"] for each in site.open("DEVICE_ISOLATED")] == [0]


def test_the_neighbours_of_a_chip_that_never_heals_go_back_to_work():
    site = Site()
    site.submit("healthy", 7)
    site.settle()
    site.n1.raise_fault(7, RESTART, lasting=True)
    site.settle(HOUR)
    assert (site.resets, len(site.open("DEVICE_ISOLATED"))) == (2, 1)
    assert site.states() == {"healthy": "running"}
    assert len(site.log("JOB_RESCHEDULED")) == len(site.log("OPERATOR_NEEDED")) == 1


def stir(site, dice):
    node, device = dice.choice([*site.nodes.values()]), dice.randrange(4)
    match dice.choices(["step", "time", "fault", "job", "crash", "person"], [90, 6, 1, 2, 3, 1])[0]:
        case "step":
            dice.choice(site.actors()).step(dice.choice([1, 3, 1000]))
        case "time":
            site.now += dice.choice([0.1, 1, 5, 20])
        case "fault":
            node.raise_fault(device, dice.choice(CODES), lasting=dice.random() < 0.1)
        case "job" if len(site.states()) < 4:
            site.submit(f"job{len(site.bus.events)}", dice.choice([1, 2, 5]))
        case "crash":
            dice.choice([
                site.restart_controller,
                lambda: setattr(site, "scheduler", Scheduler(site)),
                node.restart,
            ])()  # fmt: skip
        case "person" if site.open("AUTOMATION_PAUSED"):
            site.resume()
        case "person":
            dice.choice([site.pause, lambda: site.release(node.name)])()


@pytest.mark.parametrize("seed", seeds(range(6)))
def test_through_crashes_no_job_is_lost_or_doubled_and_no_sound_chip_stays_held(seed):
    dice = random.Random(seed)
    site = Site(4, chips=4, group_size=dice.choice([2, 4]), cool_down_s=10, breaker_min_nodes=9)
    for _ in range(1500):
        stir(site, dice)
    site.resume()
    site.settle(HOUR)
    for _ in range(8):  # a FreeRestartNPU waits for its group's jobs to end
        for job in site.states():
            site.ranks.exit(job, 0)
        site.settle(HOUR)

    assert site.resets and site.log("JOB_RESCHEDULED")
    assert_nothing_is_in_limbo(site)
    ends = {each.job: each.payload["state"] for each in site.log("JOB_FINISHED")}
    assert set(ends.values()) == {"succeeded"}
    assert {*ends, *site.states()} == {each.job for each in site.log("JOB_SUBMITTED")}
    assert set(site.states().values()) <= {"waiting"}
    moves = Counter((each.job, each.attempt) for each in site.log("JOB_RESCHEDULED"))
    assert set(moves.values()) == {1}
    for name in site.nodes:
        held, paged = (
            {device for each in site.open(kind, node=name) for device in each.payload["devices"]}
            for kind in ("NODE_HELD", "OPERATOR_NEEDED")
        )
        assert held <= paged, "a chip is held, and nobody knows"
