"""An action undoes only its own: holds, pauses and releases, on a virtual clock."""

import pytest

from ftbus import InvalidInput, catalog
from ftbus_agents.console.explain.report import Subject, explain
from ftbus_agents.console.operator import actions
from ftbus_agents.console.operator.drains import SchedulerMode, drain_progress
from ftbus_agents.console.operator.releases import ReleaseFlags
from ftbus_agents.fleet.closing import next_steps
from ftbus_agents.fleet.holds import hold_id
from ftbus_agents.fleet.silences import CHIP_SOURCE, SOURCE_NAMES
from ftbus_agents.host.checks import CheckSource
from ftbus_agents.host.engine import INJECTED
from ftbus_agents.host.events import EVENTS
from ftbus_agents.host.registry import SOURCES
from ftbus_agents.scheduler.core.cluster import HoldNode, Host, ManagedJob
from tests.repair.ladder_world import LadderWorld
from tests.repair.test_node_faults import DISK, report
from tests.repair.world import BOOT_S, RESTART, World
from tests.scheduler.rig import Builtin
from tests.scheduler.test_core import Managed
from tests.steering.rig import HOUR, publish

scheduling = catalog.scheduling


def hold(world, node="n1", reason="work", **fields):
    state = world.state(node) if isinstance(world, World) else world.fleet.node(node)
    wanted = scheduling.Hold(reason=reason, **fields)
    return publish(world, actions.adding_hold(state, wanted, "memory"))


def isolated(*devices, **settings):
    world = World(group_size=4, **settings)
    for device in devices:
        world.n1.raise_fault(device, RESTART, lasting=True)
    world.settle(HOUR)
    for device in devices:
        world.n1.clear_fault(device, RESTART)
    world.settle(1)
    assert len(world.open("DEVICE_ISOLATED")) == len(devices)
    return world


def test_the_command_of_a_page_returns_its_chip_and_nothing_else():
    world = isolated(1, 5)
    [dimm] = hold(world, reason="DIMM errors")
    hold(world, reason="suspect", devices=(5,))
    pages = {each.payload["devices"][0]: each for each in world.open("OPERATOR_NEEDED")}
    assert pages[5].payload["remedy"].endswith("ftbus node release n1 --chip 5")
    told = explain(Subject(event=pages[5].id), world.bus.events, world.now)
    assert "ftbus node release n1 --chip 5" in [each.command for each in told.undo]

    release = ReleaseFlags("new card", chips=(5,))
    ended = release.closed_by_command(world.state(), "ana")
    assert [(each.kind, each.devices) for each in ended] == [
        ("budget", (5,)), ("isolation", (5,)), ("operator", (5,)),
    ]  # fmt: skip
    pardon, *_ = publish(world, release.drafts(world.state(), "ana"))
    world.settle(HOUR)
    assert [each.payload["device"] for each in world.open("DEVICE_ISOLATED")] == [1]
    assert (world.open("NODE_HELD"), world.open("OPERATOR_NEEDED")) == ([dimm], [pages[1]])
    charges = [c for each in world.open("RESET_RECORDED") for c in each.payload["charges"]]
    assert {each["fault"]["device"] for each in charges} == {1}
    [ending] = world.log("INCIDENT_CLOSED")
    assert ending.payload["reason"] == f"released by {pardon.user}: new card"
    assert not world.open("FAULT_PARDONED") and not world.log("NODE_PARDONED")


def test_a_page_that_a_plain_release_ends_is_not_called_mended():
    world = isolated(1)
    world.operator(actions.releasing(world.state(), "worth a try"))
    world.settle(1)
    [ending] = world.log("INCIDENT_CLOSED")
    assert ending.payload["reason"].startswith("released by")


@pytest.mark.parametrize(("held", "resets"), [(2, 0), (6, 1)])
def test_a_held_chip_keeps_resets_off_its_own_group_only(held, resets):
    world = World(group_size=4)
    hold(world, devices=(held,))
    world.n1.raise_fault(1, RESTART)
    world.settle(BOOT_S)
    assert world.resets == resets


@pytest.mark.parametrize("act", [False, True])
def test_the_reset_controller_ends_a_hold_whose_time_is_up_and_no_other(act):
    world = World(act=act)
    lasting = hold(world)
    hold(world, lasts_s=HOUR)
    world.settle(HOUR - 1)
    assert len(world.open("NODE_HELD")) == 2
    world.settle(2)
    assert world.open("NODE_HELD") == lasting


def test_the_scheduler_ends_a_hold_whose_time_is_up_and_then_uses_the_chip():
    world = Builtin(1)
    hold(world, devices=(3,), lasts_s=HOUR)
    world.submit("whole", chips=8)
    world.settle(HOUR - 1)
    assert not world.running()
    world.settle(2)
    assert world.running() == ["whole"]


def drain(world, *nodes):
    wanted = scheduling.Hold(reason="PDU", drain=True)
    for drafts in (actions.holding_before_drain, actions.adding_hold):
        for node in nodes:
            publish(world, drafts(world.fleet.node(node), wanted, "memory"))
            world.settle()  # as if the scheduler were much quicker than the command


def test_a_job_on_a_drained_rack_moves_once_even_during_a_pause():
    world = Builtin(4)
    world.submit("train", count=2, chips=8, need={"hosts": ("n1", "n2", "n3")})
    world.submit("other", chips=1, need={"hosts": ("n4",)})
    world.settle()
    world.pause()
    drain(world, "n1", "n2", "n3")
    world.settle(HOUR)
    assert [each.job for each in world.said("JOB_RESCHEDULED")] == ["train"]
    assert len(world.open(scheduling.GROUP_DRAINED)) == 3
    assert len({hold_id(each) for each in world.open(scheduling.NODE_HELD)}) == 1


def test_a_job_is_queued_again_only_once_the_cluster_manager_holds_the_whole_rack():
    world = Managed()
    world.refuses = HoldNode
    world.run()
    drain(world, "n1", "n2")
    world.jobs["train"] = ManagedJob("train", "0", "failed", world.jobs["train"].seats)
    world.hosts["n1"] = Host(held="PDU")
    world.settle(50)
    assert "MoveJob" not in world.done
    world.settle(11)
    assert world.done.count("MoveJob") == 1


def test_a_silent_agent_cannot_vouch_for_a_drain():
    world = Builtin(1)
    drain(world, "n1")
    [id] = map(hold_id, world.open(scheduling.NODE_HELD))
    acting = SchedulerMode(runs=True, acts=True)
    assert drain_progress(world.fleet, "n1", id, acting, ()).empty
    world.lose("n1")
    progress = drain_progress(world.fleet, "n1", id, acting, ())
    assert not progress.empty and "silent" in progress.stuck


def test_the_release_of_a_failed_reboot_leaves_the_nodes_holds():
    world = World()
    [dimm] = hold(world, reason="DIMM errors")
    failed = {"remedy": "reboot", "at": world.now, "done": False, "reason": "no boot"}
    record = catalog.repairs.RepairHistory(unfinished=failed)
    world.publish(catalog.repairs.REPAIR_RECORDED.draft(record, node="n1", condition="repairs"))
    world.settle(1)
    [page] = world.open("OPERATOR_NEEDED")
    assert page.payload["remedy"].endswith("ftbus node release n1 --repair")
    release = ReleaseFlags("it is up", repair=True)
    assert [each.kind for each in release.closed_by_command(world.state(), "ana")] == ["repair"]
    publish(world, release.drafts(world.state(), "ana"))
    world.settle(1)
    assert world.log("INCIDENT_CLOSED")[0].payload["reason"].startswith("released by")
    assert world.open("NODE_HELD") == [dimm] and not world.open("OPERATOR_NEEDED")


def test_a_release_of_one_mended_disk_leaves_the_other_with_the_same_code():
    world = World()
    for disk in ("nvme0", "nvme1"):  # a job only keeps their conditions apart
        report(world, "n1", component=f"disk/{disk}", job=disk, closes_by="person")
    node = world.state()
    with pytest.raises(InvalidInput, match=r"open on disk/nvme0.*disk/nvme1.*--component"):
        ReleaseFlags("mended", fault="io-error").check([node])
    with pytest.raises(InvalidInput, match="not open on 'nvme1'"):
        ReleaseFlags("mended", fault="io-error", components=("nvme1",)).check([node])
    flags = ReleaseFlags("mended", fault="io-error", components=("disk/nvme1",))
    flags.check([node])
    assert [each.payload["component"] for each in flags.drafts(node, "ana")] == ["disk/nvme1"]


def test_a_rules_advice_names_the_narrow_release_ready_to_paste():
    world = World()
    report(world, "n1", advice="If it is meant, run: ftbus node release NODE --fault CODE")
    [problem] = world.state().problems
    assert "run: ftbus node release n1 --fault io-error;" in next_steps(problem)
    for path in {each.rules_file for each in SOURCES if each.rules_file}:
        assert "release the node" not in path.read_text()


def test_a_silence_knows_every_source():
    ours = {CHIP_SOURCE, CheckSource.name, EVENTS, INJECTED, *(each.name for each in SOURCES)}
    assert set(SOURCE_NAMES) == ours


@pytest.mark.parametrize("also", ["a fault of the node", "an incident"])
def test_explain_never_advises_a_release_that_would_end_more_than_the_hold(also):
    world = World(flag_after=3 * (also == "an incident"))
    hold(world)
    world.n1.raise_fault(3, RESTART)
    if also == "a fault of the node":
        report(world, "n1", DISK, impact="avoid", remedy="none", closes_by="person")
    world.settle(120)
    [fault] = world.open("NPU_FAULT")
    told = explain(Subject(event=fault.id), world.bus.events, world.now)
    id = hold_id(world.open("NODE_HELD")[0])
    assert [each.command for each in told.undo] == [f"ftbus node release n1 --hold {id}"]


@pytest.mark.parametrize("act", [True, False])
def test_a_release_knows_whether_it_has_ended_a_failed_burn_in(act):
    world = LadderWorld(can=("reset", "burn-in"))
    world.n1.passes_burn_in = False
    world.ask("burn-in")
    world.settle(HOUR)
    world.restart_controller(act=act)
    flags = ReleaseFlags("untested", repair=True)
    [failed] = flags.closed_by_controller(world.state())
    assert "its burn-in failed" in failed.reason
    world.operator(flags.drafts(world.state(), "ana"))
    world.settle(5)
    assert bool(flags.closed_by_controller(world.state())) == act != world.takes_work()
