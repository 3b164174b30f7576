"""`ftbus node`, `ftbus automation` and the controller's flags, against a real broker."""

import asyncio
import getpass
import json

import pytest
from typer.testing import CliRunner

import ftbus
from ftbus import catalog
from ftbus.cli.app import app
from ftbus_agents.fleet.holds import id_for_hold
from tests.support.cluster import history

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling


@pytest.fixture
def run(cluster):
    """In this process, which is much quicker."""

    def invoke(*arguments):
        return CliRunner().invoke(app, [*arguments, "--url", cluster.url], catch_exceptions=False)

    cluster.broker()
    return lambda *arguments: invoke(*arguments).stdout


def send(cluster, *drafts, role="operator"):
    async def main():
        async with cluster.connect(role=role) as bus:
            await asyncio.gather(*map(bus.send, drafts))

    asyncio.run(main())


def log(cluster, filter):
    async def main():
        async with cluster.connect() as bus:
            return await history(bus, filter)

    return asyncio.run(main())


def add_nodes(cluster, *names):
    chips = [
        npu.Chip(device=at, logic_id=at, card=at, family="910B", reset_group=range(8))
        for at in range(8)
    ]
    inventory = npu.Inventory(chips=chips, labels={"rack": "r7"})
    send(
        cluster, *(npu.NPU_INVENTORY.draft(inventory, node=n, condition="inventory") for n in names)
    )


def id_of(reason):
    return id_for_hold(getpass.getuser(), scheduling.Hold(reason=reason))


def fault(node, device):
    payload = npu.Fault(device=device, code="4C4BA00C", level="SeparateNPU")
    return npu.NPU_FAULT.draft(payload, node=node, condition=f"fault/{device}")


def test_the_list_shows_state_chips_jobs_labels_and_holds_as_plain_text(cluster, run):
    add_nodes(cluster, "n1", "n2", "n3")
    allocation = scheduling.Allocation(seats=[{"device": 0}, {"device": 1}])
    allocated = scheduling.CHIPS_ALLOCATED.draft(allocation, node="n1", job="llama", condition="a")
    send(cluster, allocated, role="controller")
    send(cluster, fault("n1", 7))
    assert run("node", "hold", "n2", "--reason", "[red]fan\x1b[2J") == "n2: held\n"
    id = id_of("[red]fan\x1b[2J")
    assert [" ".join(line.split()) for line in run("node", "list").splitlines()] == [
        "NODE STATE FREE USED FAULTY HELD POLICY VERSION JOBS LABELS HOLDS",
        "n1 degraded 5 2 1 0 - - llama rack=r7 fault on 7: 4C4BA00C is SeparateNPU",
        f"n2 held 0 0 0 8 - - rack=r7 operator {id} ({getpass.getuser()}): [red]fan\\x1b[2J",
        "n3 ready 8 0 0 0 - - rack=r7",
    ]
    [n1] = json.loads(run("node", "list", "n1", "--json"))
    assert (n1["chips"], n1["jobs"]) == ({"free": 5, "used": 2, "faulty": 1, "held": 0}, ["llama"])


def test_a_release_undoes_what_is_ours_and_names_what_is_not(cluster, run):
    add_nodes(cluster, "n1", "n2")
    run("node", "hold", "n[1-2]")
    drain = scheduling.Hold(reason="bad DIMM")
    send(
        cluster,
        resets.DEVICE_ISOLATED.draft(
            resets.Isolation(device=3, reason="x"), node="n1", condition="i"
        ),
        resets.RESET_RECORDED.draft(resets.ResetHistory(devices=[3]), node="n1", condition="h"),
        scheduling.NODE_HELD.draft(drain, node="n2", condition=scheduling.FOREIGN_HOLD),
        role="controller",
    )
    said = run("node", "release", "n1", "n2", "--reason", "reseated")
    hold = f"operator {id_of('no reason given')} ({getpass.getuser()}): no reason given"
    assert said == (
        f"n1: ended isolation on 3: x\nn1: ended {hold}\nn1: released\n"
        f"n2: ended {hold}\nn2: released, but still held by\n  foreign: bad DIMM\n"
    )
    closed = [each for each in log(cluster, "node=n1") if each.closes]
    assert [each.name for each in closed] == ["RESET_CLOSED", "DEVICE_RELEASED", "NODE_RELEASED"]
    assert {(e.user, e.payload["reason"]) for e in closed} == {(getpass.getuser(), "reseated")}


def test_maintenance_that_no_agent_confirms_fails_stands_and_outlasts_a_plain_hold(cluster, run):
    add_nodes(cluster, "n1")
    with pytest.raises(ftbus.BusError, match="driver may still be loaded on n1"):
        run("node", "hold", "n1", "--maintenance", "--timeout", "0.1")
    [node] = json.loads(run("node", "hold", "n1", "--reason", "still at it", "--json"))
    assert (node["state"], node["holds"][0]["reason"]) == ("maintenance", "still at it")


def test_forget_closes_every_condition_in_its_own_space_but_not_during_a_reset(cluster, run):
    add_nodes(cluster, "n1", "n2")
    order = resets.ResetOrder(devices=[0], faults=[], start_by=0, deadline=0)
    send(cluster, resets.RESET_ORDERED.draft(order, node="n2", condition="o"), role="controller")
    send(cluster, fault("n1", 7), ftbus.Draft("site.disk.smart", "DISK", node="n1", condition="d"))
    with pytest.raises(ftbus.BusError, match="a reset is under way on n2"):
        run("node", "forget", "n[1-2]")
    assert run("node", "forget", "n1") == "n1: forgotten; 3 conditions closed\n"
    assert [each["node"] for each in json.loads(run("node", "list", "--json"))] == ["n2"]
    assert log(cluster, "name=NODE_FORGOTTEN")[-1].space == "site.disk.smart"


def test_forget_spares_the_jobs_of_a_live_agent(cluster, run):
    add_nodes(cluster, "n1")
    order = scheduling.RankOrder(
        launch=scheduling.Launch(command=["train"]),
        devices={0: [0]},
        each=scheduling.Resources(chips=1),
        world_size=1,
        address="n1",
        port=20000,
    )
    draft = scheduling.RANKS_ORDERED.draft(order, node="n1", job="train", condition="order")
    send(cluster, draft, role="controller")
    with pytest.raises(ftbus.BusError, match="would end its running jobs"):
        run("node", "forget", "n1")
    assert not log(cluster, "name=NODE_FORGOTTEN")


def test_resume_ends_a_pause_and_rearms_the_breaker(cluster, run):
    assert run("automation", "resume") == "Automation was not paused.\n"
    run("automation", "pause", "--reason", "power work")
    trip = catalog.bus.AUTOMATION_PAUSED.draft(catalog.bus.Pause(), condition="pause/breaker")
    send(cluster, trip, role="controller")
    ended = json.loads(run("automation", "resume", "--json"))["ended"]
    assert ended[0] == {
        "condition": "pause/operator",
        "user": getpass.getuser(),
        "reason": "power work",
    }
    names = [each.name for each in log(cluster, "")]
    assert names[2:] == ["BREAKER_REARMED", "AUTOMATION_RESUMED", "AUTOMATION_RESUMED"]


def test_one_unknown_name_stops_the_whole_command(cluster, run):
    add_nodes(cluster, "n1")
    for command in ("list", "hold", "release", "forget"):
        with pytest.raises(ftbus.InvalidInput, match="the values of rack are r7"):
            run("node", command, "rack=r2")
        with pytest.raises(ftbus.InvalidInput, match="no node named n2"):
            run("node", command, "n[1-2]")
    assert len(log(cluster, "")) == 1


@pytest.mark.parametrize(
    "flag", ["--budget=0", "--reset-timeout=0", "--breaker-percent=nan", "--blame-chips=1"]
)
def test_a_limit_that_makes_no_sense_is_refused_by_name(flag):
    result = CliRunner().invoke(app, ["reset-controller", flag, "--url", "not a url"])
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.output
