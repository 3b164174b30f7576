"""The built-in scheduler on a virtual clock."""

import itertools
import random

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.scheduler.builtin import lifecycle, reports
from tests.scheduler.rig import Builtin
from tests.support.seeds import seeds

scheduling = catalog.scheduling
Queue = scheduling.Queue


def started(nodes, *job, **settings):
    world = Builtin(nodes)
    world.submit("train", *job, **settings)
    world.settle()
    return world


def test_a_job_gets_all_its_chips_or_none():
    world = started(1, 9)
    assert not world.said("RANKS_ORDERED")
    assert world.job("train").reason == "too few healthy nodes suit it"
    world.node("n2")
    world.settle()
    assert world.chips("train") == {"n1": [*range(8)], "n2": [0]}
    assert {event.owner for event in world.said("CHIPS_ALLOCATED")} == {"ml"}


def test_a_finished_job_leaves_nothing_open_and_its_name_can_be_used_again():
    world = started(1, 2)
    world.fault("n1", 7, "NotHandleFault")
    world.exit("train")
    world.settle()
    assert world.outcome("train").state == "succeeded"
    assert {e.name for e in world.bus.open.values() if e.job} <= {"RANKS_REPORTED"}
    world.submit("train")
    world.settle()
    assert len({event.attempt for event in world.said("JOB_STARTED")}) == 2


def test_only_the_jobs_own_failures_spend_retries():
    world = started(1, 2, retries=1)
    for status in (75, 1, 76, scheduling.LOST_STATUS, 3):
        assert world.running() == ["train"]
        world.exit("train", status)
        world.settle()
    whys = [event.payload["why"] for event in world.said("JOB_RESCHEDULED")]
    assert whys == ["fault", "failure", "evacuation", "unreachable"]
    assert (world.outcome("train").state, world.outcome("train").status) == ("failed", 3)


@pytest.mark.parametrize("peers_abort", [True, False])
def test_the_outcome_names_the_rank_that_failed_and_not_its_peers(peers_abort):
    world = started(2, 2, 8)
    world.exit("train", 9, on="n2")
    if peers_abort:
        world.exit("train", 77)
    world.settle(5)
    assert world.outcome("train").reason == "rank 1 exited with status 9"


def test_a_slow_checkpoint_is_not_cut_short_by_a_peer_that_has_left():
    world = started(3, 2, 8)
    world.request_reset("n1")
    world.settle()
    world.exit("train", 76, on="n1")
    world.settle(200)
    assert not any(event.payload["stop"] for event in world.said("RANKS_ORDERED"))
    world.exit("train", 76)
    world.settle()
    assert list(world.chips("train")) == ["n2", "n3"] and world.said("GROUP_DRAINED")


@pytest.mark.parametrize("failing", [1, 16])
def test_nodes_that_fail_within_a_second_cause_one_reschedule(failing):
    world = started(48, 32 * 8)
    began, attempt = world.now, world.job("train").attempt
    for node in list(world.chips("train"))[:failing]:
        world.fault(node, job="train", attempt=attempt)
        world.exit("train", 75)
        world.settle(1 / 16)
    world.settle(600)
    assert len(world.said("JOB_RESCHEDULED")) == 1
    assert world.said("JOB_STARTED")[1].stored.timestamp() - began <= 2


def test_a_cut_off_nodes_ranks_are_fenced_and_keep_their_chips_until_they_are_ended():
    world = started(3, 2, 8)
    world.silent.add("n2")
    world.exit("train", 1)  # its peer notices first
    world.settle(20)
    lost = world.lose("n2")
    world.settle(1)
    before, after = (scheduling.JOB_STARTED.read(each) for each in world.said("JOB_STARTED"))
    assert list(world.chips("train")) == ["n1", "n3"]
    assert before.port != after.port and after.failures == 0
    world.submit("next", 8)
    world.close(lost)
    world.settle(1)
    assert world.running() == ["train"]
    world.silent.clear()
    world.settle()
    assert list(world.chips("next")) == ["n2"]


def test_a_job_on_a_silent_node_runs_on_until_the_node_is_forgotten():
    world = started(2)
    world.silent.add("n1")
    world.lose("n1")
    world.settle(86400)
    assert not world.said("JOB_MOVING")
    for event in [each for each in world.bus.open.values() if each.node == "n1"]:
        world.close(event, catalog.bus.NODE_FORGOTTEN)
    world.settle()
    assert list(world.chips("train")) == ["n2"] and "n1" not in world.fleet.nodes


def test_ranks_that_cannot_be_ended_page_and_hold_up_nothing_else_for_long():
    world = started(2, 8)
    world.stuck.add("n1")
    world.fault("n1")
    world.request_reset("n1")
    world.settle(59)
    assert world.job("train").reason == "its last attempt is ending"
    world.settle(1)
    assert list(world.chips("train")) == ["n2"]
    assert world.open(catalog.bus.OPERATOR_NEEDED) and not world.said("GROUP_DRAINED")
    world.stuck.clear()
    world.settle()
    assert world.said("GROUP_DRAINED") and not world.open(catalog.bus.OPERATOR_NEEDED)


@pytest.mark.parametrize("blamed", [True, False])
def test_a_job_that_is_blamed_for_three_attempts_faults_is_stopped(blamed):
    world = started(2, 16)
    for _ in range(3):
        hit = {"level": "RestartBusiness", "job": "train", "attempt": world.job("train").attempt}
        faults = [world.fault(node, **hit) for node in ("n1", "n2")]
        if blamed:
            window = {"since": world.now - 30, "until": world.now + 30}
            blame = catalog.resets.Blame(code="80E18005", chips=2, nodes=2, **window)
            world.publish(catalog.resets.JOB_BLAMED.draft(blame, job="train"))
        world.settle(5)
        for fault in faults:
            world.close(fault)
        world.settle(100)
    assert len(world.said("JOB_RESCHEDULED")) == 3 - blamed
    assert ["80E18005" in e.payload["reason"] for e in world.said("JOB_FINISHED")] == [
        True
    ] * blamed


def test_a_job_is_stopped_though_each_blame_comes_after_its_move():
    world = started(1, 8)
    for _ in range(3):
        fault = world.fault("n1", job="train", attempt=world.job("train").attempt)
        window = {"since": world.now - 30, "until": world.now + 30}
        world.settle(10)
        blame = catalog.resets.Blame(code="80E18005", chips=3, nodes=1, **window)
        world.publish(catalog.resets.JOB_BLAMED.draft(blame, job="train"))
        world.settle()
        world.close(fault)
        world.settle(100)
    assert (world.outcome("train").state, len(world.said("JOB_STARTED"))) == ("failed", 3)


@pytest.mark.parametrize("level", ["RestartRequest", "RestartBusiness"])
def test_a_group_that_may_soon_be_reset_is_used_last(level):
    world = Builtin(2)
    world.fault("n1", level=level)
    world.submit("first", 2)
    world.submit("second", 7)
    world.settle()
    assert list(world.chips("first")) == ["n2"]
    assert world.running() == ["first", "second"]


def test_a_moved_job_keeps_its_turn():
    world = started(2, 8)
    world.fault("n1")
    world.submit("later", 8)
    world.settle(10)
    assert world.running() == ["later"]  # it came while the other still held its own chips
    world.submit("latest", 8)
    world.exit("later")
    world.settle()
    assert world.running() == ["train"]


def test_higher_priority_goes_first_and_then_the_older():
    world = started(1, 8)
    for name, priority in (("old", 0), ("young", 0), ("urgent", 5)):
        world.submit(name, 8, priority=priority)
    for _ in range(3):
        world.exit(world.running()[0])
        world.settle()
    assert [e.job for e in world.said("JOB_STARTED")] == ["train", "urgent", "old", "young"]


@pytest.mark.parametrize("ceiling", ["100%", 16])
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(ceiling):
    world = Builtin(3, {"default": Queue(ceiling=ceiling)})
    for number in range(24):
        world.submit(f"small{number}")
    world.settle()
    world.submit("large", 2, 8)
    for number in range(24, 60):
        world.submit(f"small{number}")
        world.exit(world.running()[0])
        world.settle()
        if "large" in world.running():
            return
    raise AssertionError(world.job("large"))


def test_small_jobs_use_the_nodes_that_a_waiting_job_does_not_need():
    world = Builtin(2)
    world.submit("a", 5)
    world.submit("b", 6)
    world.submit("large", 1, 8)
    world.submit("impossible", 1, 9)
    world.submit("small", 2)
    world.settle()
    assert world.running() == ["a", "b", "small"]
    assert world.chips("small").keys() == world.chips("b").keys()
    row = reports.queue_reports(world.fleet)[0]
    assert (row.used.chips, row.pending.chips, row.reserved.chips) == (13, 17, 3)


def test_a_queue_under_its_guarantee_goes_ahead_of_any_priority():
    world = Builtin(2, {"a": Queue(guarantee="50%"), "b": Queue(guarantee="50%")})
    for name in ("a1", "a2", "a3"):
        world.submit(name, 8, queue="a", priority=9)
    world.settle()
    world.submit("b1", 8, queue="b")
    world.exit("a1")
    world.settle()
    assert world.running() == ["a2", "b1"]


def test_a_parents_ceiling_binds_its_children_and_follows_healthy_capacity():
    world = Builtin(4, {"lab": Queue(ceiling="50%"), "lab/a": Queue(), "lab/b": Queue()})
    fault = world.fault("n4")
    world.submit("a", 8, queue="lab/a")
    world.submit("b", 8, queue="lab/b")
    world.settle()
    assert world.job("b").reason == "the queue 'lab' is at its ceiling"
    world.close(fault)
    world.settle()
    assert world.running() == ["a", "b"]


def test_a_stopped_queue_refuses_new_jobs_and_lets_its_own_finish():
    world = started(2)
    world.queues = {"default": Queue(stopped=True)}
    world.restart()
    world.submit("late")
    world.fault("n1")
    world.settle()
    assert world.outcome("late").reason == "the queue 'default' is stopped"
    assert list(world.chips("train")) == ["n2"]


def test_partitions_cores_and_unix_users_confine_a_job():
    world = Builtin(1)
    world.node("big", partition="big")
    world.node("other", run_as="bob")
    world.node("closed", run_as=None)
    world.submit("two users", 16)
    world.submit("cores", 2, cores=40)
    world.submit("big", 8, partition="big")
    world.settle()
    assert world.running() == ["big"] and list(world.chips("big")) == ["big"]


def test_coordinators_wait_for_their_limit_without_holding_up_smaller_ones():
    world = Builtin(1)  # a tenth of 64 cores, rounded up
    jobs = {
        name: world.create(name, coordinator=scheduling.Resources(cores=cores))
        for name, cores in (("first", 4), ("large", 50), ("small", 3))
    }
    world.settle()
    assert world.running() == ["first", "small"]
    world.kill(jobs["first"])
    world.kill(jobs["small"])
    world.settle()
    assert world.running() == ["large"]


def test_an_idle_grant_and_then_a_silent_client_expire():
    world = Builtin(1)
    submitted = world.create("serve")
    attempt = f"{submitted.seq}-1"
    request = scheduling.ContainerRequest(need=scheduling.Need(count=2))
    where = {"job": "serve", "attempt": attempt, "condition": f"request/serve/{attempt}"}
    world.publish(scheduling.CONTAINERS_REQUESTED.draft(request, **where), Role.OPERATOR)
    world.settle(500)
    beat = {"job": "serve", "condition": "heartbeat/serve", "cause": submitted.id}
    world.publish(scheduling.JOB_HEARTBEAT.draft(catalog.Note(), **beat), Role.OPERATOR)
    world.settle(599)
    assert world.said("CONTAINERS_LOST") and world.said("CHIPS_FREED")
    assert world.running() == ["serve"]
    world.settle(1)
    assert world.outcome("serve").reason == "its client is gone"


# These reach every branch that the first fifteen seeds do.
@pytest.mark.parametrize("seed", seeds([0, 1, 2, 5, 13]))
def test_crashes_in_mid_round_lose_no_job_and_double_none(seed):
    chance, world, faults = random.Random(seed), Builtin(4, group=4), []
    for turn in range(120):
        what = chance.random()
        if what < 0.15:
            world.submit(f"job{turn}", chance.randint(1, 6), chance.choice((1, 2)))
        elif what < 0.25:
            faults.append(
                world.fault(f"n{chance.randint(1, 4)}", chance.randrange(8), code=str(turn))
            )
        elif what < 0.35 and faults:
            world.close(faults.pop(0))
        elif what < 0.45 and world.running():
            world.exit(chance.choice(world.running()))
        world.now += chance.random()
        world.step(most=chance.randint(0, 4))
        world.restart()
        _check_no_chip_or_job_is_doubled(world)
    for fault in faults:
        world.close(fault)
    for _ in world.said("JOB_SUBMITTED"):
        world.settle(10)
        for name in world.running():
            world.exit(name)
    world.settle(10)
    ends = sorted((event.job, event.payload["state"]) for event in world.said("JOB_FINISHED"))
    assert ends == sorted((event.job, "succeeded") for event in world.said("JOB_SUBMITTED"))
    assert len(world.said("JOB_STARTED")) == len(ends) + len(world.said("JOB_RESCHEDULED"))


def _check_no_chip_or_job_is_doubled(world):
    chips, attempts = [], {}
    for order in world.fleet.all(scheduling.RANKS_ORDERED):
        event = order.event
        for rank, devices in order.payload.devices.items():
            if world.ranks[event.job, event.attempt, event.node][rank] is None:
                chips += [(event.node, device) for device in devices]
                assert attempts.setdefault(event.job, event.attempt) == event.attempt
    assert len(chips) == len(set(chips))


@pytest.mark.parametrize("status", [75, 76, scheduling.LOST_STATUS])
def test_restarts_that_no_fault_explains_back_off_and_come_to_an_end(status):
    world = started(1, retries=1)
    for _ in range(300):
        world.exit("train", status)
        world.settle(1)
        world.restart()
    starts = [event.stored.timestamp() for event in world.said("JOB_STARTED")]
    waits = [round(later - earlier) for earlier, later in itertools.pairwise(starts)]
    assert waits == pytest.approx([0, 0, 5, 10, 20, 0, 0, 0, 5, 10, 20], abs=1)
    assert "after 5 restarts with no fault on record" in world.outcome("train").reason


def test_real_faults_move_a_job_at_once_however_often():
    world = started(1, 4)
    for _ in range(3):
        world.exit("train", 75)
        world.settle(60)
    for number in range(20):
        fault = world.fault("n1", world.chips("train")["n1"][0], "RestartBusiness", str(number))
        world.exit("train", 75)
        world.settle()
        assert world.running() == ["train"]
        world.close(fault)


def test_a_long_job_may_lose_its_node_any_number_of_times():
    world = started(1)
    for _ in range(10):
        world.settle(86400)
        world.exit("train", scheduling.LOST_STATUS)
        world.settle()
        assert world.running() == ["train"]


def test_a_fault_on_a_node_whose_ranks_have_succeeded_moves_nothing():
    world = started(3, 2, 8)
    world.silent.add("n2")
    world.exit("train")
    world.settle()
    world.fault("n1", job="train", attempt=world.job("train").attempt)
    world.settle(600)
    world.silent.clear()
    world.exit("train")
    world.settle()
    assert world.outcome("train").state == "succeeded" and not world.said("JOB_MOVING")


@pytest.mark.parametrize("status", [0, 1])
def test_a_moved_attempt_that_had_finished_is_not_run_again(status):
    world = started(4, 2, 8)
    world.exit("train", on="n1")
    world.exit("train", status)
    world.silent |= {"n1", "n2"}  # with the exit statuses
    world.fault("n1")
    world.settle(10)
    assert world.said("JOB_RESCHEDULED")
    world.silent.remove("n1")
    lost = world.lose("n2")
    world.settle(600)
    assert "the agent of n2 is silent" in world.job("train").reason
    world.silent.clear()
    world.close(lost)
    world.settle()
    assert len(world.said("JOB_STARTED")) == 1 + status
    assert [event.payload["state"] for event in world.said("JOB_FINISHED")] == ["succeeded"][
        status:
    ]
    assert len(world.open(scheduling.RANKS_ORDERED)) == 2 * status


def test_a_job_with_only_silent_nodes_is_unknown_and_pages_in_the_end():
    world = started(2, 2, 8)
    first = world.lose("n1")
    world.settle(3600)
    assert world.job("train").state == "running" and "n1 is silent" in world.job("train").reason
    assert not world.said("OPERATOR_NEEDED")
    world.lose("n2")
    world.settle(3600)
    assert world.job("train").state == "unknown"
    assert [page.job for page in world.said("OPERATOR_NEEDED")] == ["train"]
    world.close(first)
    world.settle()
    assert [each.node for each in world.open(scheduling.JOB_STATE_UNKNOWN)] == ["n2"]
    assert not world.open(catalog.bus.OPERATOR_NEEDED)


AT_START = 'started here because, at the time, "'


def test_a_preferred_host_decides_the_unix_user_of_a_job_that_has_none_yet():
    world = Builtin(2)
    world.node("n7", run_as="bob")
    world.submit("small", need={"hosts": ["n7"]})
    world.submit("large", 9, need={"hosts": ["n7"]})
    world.settle()
    assert (world.job("small").nodes, world.job("small").reason) == (("n7",), "")
    assert world.job("large").reason == f'{AT_START}n7 runs jobs as bob, and this job runs as ml"'


@pytest.mark.parametrize(
    ("need", "reason"),
    [
        ({"hosts": ["n9", "n8"]}, "n[9,8] is not a known node"),
        ({"hosts": ["closed"]}, "closed has an agent with no --run-as"),
        ({"hosts": ["big"]}, "big is in the partition 'big', not 'default'"),
        ({"hosts": ["lost"]}, "lost is held: its agent is silent"),
        ({"hosts": ["busy"]}, "busy has no room"),
        ({"hosts": ["busy"], "avoid": ["r1"]}, "busy does not suit the job's labels"),
        ({"hosts": ["weak"]}, "weak has only chips free that have a fault"),
        ({"racks": ["r1", "r2"]}, "busy has no room; no node is in the rack r2"),
        ({"hosts": ["big"], "strict": True}, "too few healthy nodes suit it: big is in the"),
    ],
)
def test_a_job_says_why_it_is_not_where_it_prefers(need, reason):
    world = Builtin(1)
    world.node("closed", run_as=None)
    world.node("big", partition="big")
    world.node("busy", rack="r1")
    world.node("weak")
    world.fault("weak", level="RestartRequest")
    world.node("lost")
    world.lose("lost")
    world.submit("first", 8, need={"hosts": ["busy"]})
    world.submit("train", need=need)
    world.settle()
    assert world.job("train").reason.startswith(reason if need.get("strict") else AT_START + reason)


def test_a_job_with_a_long_command_is_ended_whatever_the_length_of_the_reason():
    world = Builtin(1)
    launch = scheduling.Launch(command=["train", "x" * 30_000])
    submitted = world.create("train", need=scheduling.Need(count=1), launch=launch)
    world.settle()
    outcome = scheduling.Outcome(state="killed", reason="\N{SNOWMAN}" * 15_000)
    world.publish(lifecycle.stop_draft(submitted, outcome))
    world.settle(5)
    assert world.outcome("train") == outcome
