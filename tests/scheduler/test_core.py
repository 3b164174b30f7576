"""Holds, moves and drains, against a cluster manager that the test plays."""

from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.scheduler.core.cluster import Cluster, HoldNode, Host, ManagedJob, MoveJob
from ftbus_agents.scheduler.core.planner import SchedulerPlanner
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from tests.scheduler.rig import World

ranks, scheduling = catalog.ranks, catalog.scheduling
GROUP = frozenset(range(4))


class Managed(World):
    def __init__(self, nodes=2, act=True, only=None):
        super().__init__()
        self.settings = SchedulerSettings(act=act, only=parse_selector(only))
        self.core = self.new_core()
        self.hosts = {f"n{number}": Host() for number in range(1, nodes + 1)}
        self.jobs, self.done, self.refuses = {}, [], ()
        for name in self.hosts:
            self.node(name, group=4)

    def new_core(self):
        return SchedulerPlanner(self.settings)

    def run(self, name="train", on=("n1",), device=0, **settings):
        seats = {node: (scheduling.Seat(device=device, rank=at),) for at, node in enumerate(on)}
        self.jobs[name] = ManagedJob(name, "0", seats=seats, owner="ann", **settings)
        self.settle()

    def step(self):
        view = Cluster(dict(self.hosts), list(self.jobs.values()))
        decision = self.core.decide(self.fleet, view, self.now)
        actions = [each for each in decision.actions if not isinstance(each, self.refuses)]
        for action in actions:
            self._perform(action)
        for action in decision.actions:
            if isinstance(action, MoveJob) and action not in actions:
                self.core.moved(action.attempt, "a budget forbids it")
        for draft in decision.drafts:
            self.publish(draft)
        return bool(actions), decision.wake_at

    def _perform(self, action):
        self.done.append(type(action).__name__)
        if isinstance(action, MoveJob):
            assert self.open(scheduling.JOB_MOVING), "intent comes first"
            self.jobs[action.job.name] = ManagedJob(action.job.name, "1", "waiting")
            self.core.moved(action.attempt)
        elif isinstance(action, HoldNode):
            assert self.fleet.nodes[action.node].all(scheduling.NODE_HELD), "intent comes first"
            held = {"held": action.reason, "held_devices": action.devices}
            self.hosts[action.node] = replace(self.hosts[action.node], **held)
        else:
            self.hosts[action.node] = replace(self.hosts[action.node], held=None, held_devices=None)

    def bind(self, attempt="0"):
        binding = ranks.Binding(devices=[0])
        return self.rank_says(ranks.RANK_BOUND, "n1", "train", attempt, binding, condition="rank")


@pytest.mark.parametrize(
    ("level", "held", "moved"),
    [
        ("NotHandleFault", None, False),
        ("SubHealthFault", None, False),
        ("RestartRequest", None, False),
        ("RestartBusiness", {0}, True),
        ("FreeRestartNPU", GROUP, False),
        ("PreSeparateNPU", {0}, False),
        ("RestartNPU", GROUP, True),
        ("SeparateNPU", {0}, True),
        ("ManuallySeparateNPU", {0}, True),
    ],
)
def test_each_level_holds_and_moves_as_documented(level, held, moved):
    world = Managed()
    world.run()
    world.run("neighbour", device=1)
    fault = world.fault("n1", level=level)
    world.settle(10)
    assert world.hosts["n1"].held_devices == held
    assert [event.job for event in world.said("JOB_RESCHEDULED")] == ["train"] * moved
    world.close(fault)
    world.settle()
    assert world.done == ["HoldNode", *["MoveJob"] * moved, "ReleaseNode"] * bool(held)


@pytest.mark.parametrize("inferred", [None, True])
def test_a_name_from_a_process_on_another_chip_moves_no_job(inferred):
    world = Managed()
    world.run()
    fault = catalog.npu.Fault(device=5, code="AA", level="SeparateNPU", inferred=inferred)
    draft = catalog.npu.NPU_FAULT.draft(fault, node="n1", job="train", condition="fault")
    world.publish(draft, Role.AGENT)
    world.settle(10)
    assert world.done == ["HoldNode"] + ["MoveJob"] * (not inferred)


@pytest.mark.parametrize("settings", [{"act": False}, {"only": "n2"}])
def test_where_it_may_not_act_it_only_plans(settings):
    world = Managed(**settings)
    world.run()
    world.run("healthy", device=1)
    opened = [world.fault("n1"), world.request_reset("n1")]
    world.settle(1000)
    ours = {event.name for event in world.bus.events if event.space == "ftb.rm_js.ftbus"}
    assert ours == {"CHIPS_ALLOCATED", "HOLD_PLANNED", "MOVE_PLANNED"}
    assert [e.payload["why"] for e in world.open(scheduling.MOVE_PLANNED)] == [
        "fault",
        "evacuation",
    ]
    assert not world.done
    for event in opened:
        world.close(event)
    world.settle()
    assert not world.open(scheduling.HOLD_PLANNED) + world.open(scheduling.MOVE_PLANNED)


def test_a_node_stays_held_until_its_last_reason_is_gone():
    world = Managed()
    one, other = world.fault("n1", 0, code="AA"), world.fault("n1", 5, "SeparateNPU", "BB")
    world.settle()
    assert len(world.open(scheduling.NODE_HELD)) == 2
    world.close(one)
    world.settle()
    assert world.hosts["n1"].held_devices == {5}
    world.close(other)
    world.settle()
    assert world.hosts["n1"] == Host()


@pytest.mark.parametrize(
    ("kind", "payload", "condition", "devices"),
    [
        (catalog.resets.DEVICE_ISOLATED, {"device": 2}, "isolated/2", {2}),
        (catalog.npu.NPU_PROBE_FAILED, {"device": 2}, "probe/2", {2}),
        (catalog.npu.NPU_PROBE_FAILED, {}, "probe/driver", None),
        (catalog.bus.OPERATOR_NEEDED, {"devices": [2]}, "unkillable/77", {2}),
        (scheduling.NODE_HELD, {}, scheduling.OPERATOR_HOLD, None),
    ],
)
def test_other_reasons_bar_new_work_and_move_nothing(kind, payload, condition, devices):
    world = Managed()
    world.run(device=2)
    draft = kind.draft(kind.payload(reason="a\nb", **payload), node="n1", condition=condition)
    world.publish(draft, Role.OPERATOR)
    world.settle(1000)
    assert world.done == ["HoldNode"]
    assert world.hosts["n1"].held_devices == devices
    assert world.hosts["n1"].held.isprintable()


@pytest.mark.parametrize(("rule", "held"), [("budget", {0}), ("repeats", {0}), ("kept", GROUP)])
def test_an_isolated_chip_holds_its_neighbours_only_if_it_is_still_to_be_reset(rule, held):
    world = Managed()
    world.fault("n1")
    isolation = catalog.resets.Isolation(device=0, reason="", rule=rule)
    draft = catalog.resets.DEVICE_ISOLATED.draft(isolation, node="n1", condition="isolated/0")
    isolated = world.publish(draft)
    world.settle()
    assert world.hosts["n1"].held_devices == held
    world.close(isolated)
    world.settle()
    assert world.hosts["n1"].held_devices == GROUP


def test_a_separated_chips_other_fault_holds_no_neighbour():
    world = Managed()
    world.fault("n1")
    world.fault("n1", level="SeparateNPU", code="BB")
    world.settle()
    assert world.hosts["n1"].held_devices == {0}


@pytest.mark.parametrize("act", [True, False])
def test_a_foreign_drain_is_reported_and_never_released(act):
    world = Managed(act=act)
    world.hosts["n1"] = Host(foreign="fan")
    world.settle()
    assert [e.condition for e in world.open(scheduling.NODE_HELD)] == [scheduling.FOREIGN_HOLD]
    world.hosts["n1"] = Host()
    world.settle()
    assert not world.open(scheduling.NODE_HELD) and not world.done


def test_a_node_that_the_bus_knows_nothing_of_is_not_released():
    world = Managed()
    world.hosts["n9"] = Host(held="from before the store was wiped")
    world.settle(1000)
    assert not world.done
    world.node("n9")
    world.settle()
    assert world.done == ["ReleaseNode"]


def test_a_job_is_not_moved_until_its_node_is_held_and_a_stuck_move_pages_once():
    world = Managed()
    world.run()
    world.refuses = HoldNode
    world.fault("n1")
    world.settle(1000)
    assert not world.done and len(world.said("OPERATOR_NEEDED")) == 1
    world.refuses = ()
    world.settle()
    assert world.done == ["HoldNode", "MoveJob"]
    assert not world.open(catalog.bus.OPERATOR_NEEDED)


def test_a_scheduler_that_finds_an_old_move_makes_it_and_pages_nobody():
    world = Managed()
    world.run()
    world.bind()
    world.fault("n1")
    world.settle(1)
    world.now += 1000
    world.restart()
    world.settle()
    assert world.said("JOB_RESCHEDULED") and not world.said("OPERATOR_NEEDED")


@pytest.mark.parametrize("leaves", [True, False])
def test_hit_ranks_get_a_moment_to_abort_by_themselves(leaves):
    world = Managed()
    world.run()
    bound = world.bind("0.3")
    world.fault("n1")
    world.settle(4)
    assert not world.said("JOB_RESCHEDULED")
    if leaves:
        world.close(bound, ranks.RANK_LEFT)
    world.settle(0 if leaves else 1)
    assert world.said("JOB_RESCHEDULED")


def test_a_fault_of_an_earlier_attempt_moves_no_later_one():
    world = Managed()
    world.run()
    world.fault("n1", job="train", attempt="0")
    world.settle()
    world.jobs["train"] = ManagedJob("train", "1", seats={"n1": (scheduling.Seat(device=7),)})
    world.restart()
    world.settle(1000)
    assert world.done.count("MoveJob") == 1


def test_an_attempt_that_the_manager_still_lists_is_not_moved_again_after_a_restart():
    world = Managed()
    world.run()
    listed = world.jobs["train"]
    world.fault("n1", job="train", attempt="0")
    world.settle()
    world.jobs["train"] = replace(listed, state="failed")
    world.restart()
    world.settle(1000)
    assert len(world.said("JOB_RESCHEDULED")) == 1


def test_a_job_that_cannot_run_again_pages_until_it_is_gone():
    world = Managed()
    world.run(immovable="it is interactive")
    world.request_reset("n1")
    world.settle(1000)
    [page] = world.said("OPERATOR_NEEDED")
    assert "it is interactive" in page.payload["reason"]
    assert not world.said("JOB_EVACUATE") + world.said("GROUP_DRAINED")
    del world.jobs["train"]
    world.settle()
    assert world.said("GROUP_DRAINED") and not world.open(catalog.bus.OPERATOR_NEEDED)


@pytest.mark.parametrize("ending", ["checkpoint", "exit", "deadline"])
def test_a_group_is_drained_once_its_healthy_job_has_left(ending):
    world = Managed()
    world.run()
    world.run("elsewhere", device=4)
    bound = world.bind()
    request = world.request_reset("n1", range(4))
    world.settle(299)
    [order] = world.said("JOB_EVACUATE")
    assert (order.job, order.owner, order.cause) == ("train", "ann", request.id)
    assert not world.said("GROUP_DRAINED")
    if ending == "checkpoint":
        world.rank_says(ranks.FTB_MPI_PROCS_CKPTED, "n1", "train", "0")
        world.close(bound, ranks.RANK_LEFT)
    elif ending == "exit":
        world.jobs["train"] = replace(world.jobs["train"], state="failed")
    world.settle(6 if ending == "deadline" else 0)
    [drained] = world.open(scheduling.GROUP_DRAINED)
    assert drained.cause == drained.payload["request"] == request.id
    assert [event.payload["why"] for event in world.said("JOB_RESCHEDULED")] == ["evacuation"]
    world.close(request)
    world.settle()
    assert not world.open(scheduling.GROUP_DRAINED) and world.hosts["n1"] == Host()


@pytest.mark.parametrize("answered", [True, False])
def test_a_job_that_may_have_finished_its_work_runs_again_only_if_it_left_as_asked(answered):
    world = Managed()
    world.run()
    world.request_reset("n1")
    world.settle(1)
    world.jobs["train"] = ManagedJob("train", "0", "failed", doubtful=True)
    if answered:
        world.rank_says(ranks.FTB_MPI_PROCS_CKPTED, "n1", "train", "0")
    world.settle(1000)
    assert len(world.said("JOB_RESCHEDULED")) == answered
    assert world.said("GROUP_DRAINED") and not world.open(scheduling.JOB_EVACUATE)


def test_a_request_without_evacuation_waits_even_for_a_job_on_unknown_chips():
    world = Managed()
    world.jobs["train"] = ManagedJob("train", "0", seats={"n1": ()})
    world.request_reset("n1", range(4), evacuate=False)
    world.settle(1000)
    assert not world.said("JOB_EVACUATE") + world.said("GROUP_DRAINED")
    del world.jobs["train"]
    world.settle()
    assert world.said("GROUP_DRAINED")


@pytest.mark.parametrize("condition", [catalog.bus.BREAKER_PAUSE, catalog.bus.OPERATOR_PAUSE])
def test_a_pause_stops_evacuations_but_not_holds_or_restarts(condition):
    world = Managed()
    world.run()
    world.run("healthy", device=1)
    pause = world.pause(condition)
    world.fault("n1")
    world.request_reset("n1")
    world.settle(1000)
    assert world.done == ["HoldNode", "MoveJob"] and not world.said("JOB_EVACUATE")
    world.close(pause, catalog.bus.AUTOMATION_RESUMED)
    world.settle()
    assert [event.job for event in world.said("JOB_EVACUATE")] == ["healthy"]


@pytest.mark.parametrize("leaves", [True, False])
def test_after_a_pause_an_evacuated_job_is_restarted_if_it_left_and_never_forced(leaves):
    world = Managed()
    world.run()
    world.request_reset("n1")
    world.settle(1)
    world.pause()
    if leaves:
        world.jobs["train"] = replace(world.jobs["train"], state="failed")
    world.settle(1000)
    assert len(world.said("JOB_RESCHEDULED")) == leaves
    assert not world.open(scheduling.JOB_EVACUATE)


@pytest.mark.parametrize(
    "witness", ["manager", "RANKS_HUNG", "FTB_MPI_PROCS_COMM_ERROR", "FTB_MPI_PROCS_ABORTED"]
)
def test_a_lost_agent_moves_a_job_only_with_a_second_witness(witness):
    world = Managed()
    world.run(on=("n1", "n2"))
    world.rank_says(ranks.FTB_MPI_PROCS_COMM_ERROR, "n1", "train", "0")
    world.settle(600)
    world.lose("n2")
    world.rank_says(ranks.FTB_MPI_PROCS_DEAD, "n1", "train", "7")
    world.settle(1000)
    assert world.done == ["HoldNode"]
    if witness == "manager":
        world.hosts["n2"] = replace(world.hosts["n2"], down=True)
    else:
        world.rank_says(catalog.KINDS[witness], "n1", "train", "0")
    world.settle()
    [report] = world.said("FTB_MPI_PROCS_UNREACHABLE")
    assert (report.node, report.ranks, report.owner) == ("n2", (1,), "ann")
    assert world.done == ["HoldNode", "MoveJob"]


def test_a_head_node_that_is_cut_off_moves_no_job_but_that_of_a_node_which_stays_away():
    world = Managed(nodes=5)
    for node in world.hosts:
        world.run(f"on-{node}", on=(node,))
    silences = {node: world.lose(node) for node in world.hosts}
    world.settle(15)
    world.hosts = {node: replace(host, down=True) for node, host in world.hosts.items()}
    world.settle(1000)
    for node in ("n1", "n2", "n3", "n4"):
        back = catalog.bus.CLIENT_BACK.closing(silences[node], catalog.Note())
        world.publish(back, Role.BROKER)
        world.settle(20)
    assert not world.said("JOB_MOVING")
    world.settle(120)
    assert [event.job for event in world.said("JOB_RESCHEDULED")] == ["on-n5"]


@pytest.mark.parametrize("end", ["paused", "given up"])
@pytest.mark.parametrize("broken", [False, True])
def test_a_refused_evacuation_ends_with_its_reset_unless_it_has_broken_the_job(end, broken):
    world = Managed()
    world.run()
    world.refuses = MoveJob
    request = world.request_reset("n1")
    world.settle(1000)
    assert world.open(scheduling.JOB_MOVING) and world.open(catalog.bus.OPERATOR_NEEDED)
    world.jobs["train"] = replace(world.jobs["train"], faltering=broken)
    world.pause() if end == "paused" else world.close(request)
    world.refuses = ()
    world.settle(1000)
    assert ("MoveJob" in world.done) == broken
    assert not world.open(scheduling.JOB_MOVING) + world.open(catalog.bus.OPERATOR_NEEDED)


def test_a_fault_that_names_no_attempt_spares_one_that_has_no_chips_yet():
    """As when a launcher's pod has been placed again, and the workers' pods have not."""
    world = Managed()
    world.run()
    world.fault("n1", job="train")
    world.settle()
    world.jobs["train"] = ManagedJob("train", "1")
    world.settle(1000)
    assert [event.attempt for event in world.said("JOB_MOVING")] == ["0"]


def test_only_the_attempt_that_follows_a_move_has_it_as_the_cause_of_its_chips():
    world = Managed()
    world.run()
    world.fault("n1", job="train", attempt="0")
    world.settle()
    for attempt in "12":
        world.jobs["train"] = ManagedJob(
            "train", attempt, seats={"n2": (scheduling.Seat(device=0),)}
        )
        world.settle()
    [moved] = world.said("JOB_RESCHEDULED")
    assert [event.cause for event in world.said("CHIPS_ALLOCATED")] == [None, moved.id, None]
