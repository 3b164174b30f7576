"""`node hold`, `release`, `automation` and `silence` as they are typed, against a real broker."""

import getpass

import pytest

from ftbus import BusError, InvalidInput, catalog
from ftbus_agents.console.operator import actions
from ftbus_agents.fleet.state import NodeState
from tests.repair.test_commands import add_nodes, fault, log, send
from tests.steering.rig import Terminal
from tests.support.cluster import history
from tests.support.waiting import until

resets, scheduling = catalog.resets, catalog.scheduling
ME = getpass.getuser()


@pytest.fixture
def terminal(cluster):
    cluster.broker()
    return Terminal(cluster)


def holds(terminal, node):
    [listed] = terminal.json("node", "list", node)
    return listed["holds"]


def refused(result, error, words):
    assert isinstance(result.exception, error) and words in str(result.exception), result.output


async def test_the_end_of_a_maintenance_leaves_other_holds_isolations_and_counts(cluster, terminal):
    async def says(*arguments):
        return await terminal.in_thread("says", *arguments)

    async with cluster.agent_here("n4") as n4, cluster.agent_here("n6"), cluster.connect() as bus:
        await cluster.ready("n4", "n6")
        isolation = resets.Isolation(device=3, reason="its budget is used up")
        await bus.send(resets.DEVICE_ISOLATED.draft(isolation, node="n4", condition="isolated/3"))
        for device in (3, 5):
            cluster.hardware("n4").raise_fault(device, 0x80E18005)
        await until(lambda: len(n4.chips.health.faults) == 2)

        def counted():
            return [each["device"] for each in n4.chips.health.save()["chips"] if each["counters"]]

        await says("node", "hold", "n6", "--reason", "DIMM errors")
        await says("node", "hold", "n[4,6]", "--maintenance", "--reason", "driver")
        assert n4.chips.health.in_maintenance
        said = await says("node", "release", "n[4,6]", "--maintenance")
        assert not n4.chips.health.in_maintenance and counted() == [3, 5]
        ended = [line.split()[:3] for line in said.splitlines() if " ended " in line]
        assert ended == [["n4:", "ended", "maintenance"], ["n6:", "ended", "maintenance"]]
        assert "  isolation on 3: its budget" in said and f"({ME}): DIMM errors" in said
        assert not await history(bus, "name=NODE_PARDONED|DEVICE_RELEASED")

        assert "n4: ended isolation on 3" in await says("node", "release", "n4", "--chip", 3)
        await until(lambda: counted() == [5])
        [n6] = await terminal.in_thread("json", "node", "release", "n6")
        assert ([each["reason"] for each in n6["ended"]], n6["holds"]) == (["DIMM errors"], [])


def test_holds_stand_side_by_side_do_not_pile_up_and_end_one_by_one(cluster, terminal):
    add_nodes(cluster, "n1", "n2")
    [dimm] = terminal.json("node", "hold", "n1", "--reason", "DIMM")
    for _ in range(2):
        made = terminal.json("node", "hold", "rack=r7", "--reason", "cabling")
        terminal.says("node", "hold", "n1", "--chip", 3, "--chip", 2, "--for", "2h")
    [id] = {each["hold"] for each in made}
    assert len(log(cluster, "name=NODE_HELD")) == 5  # only the one with a time was renewed
    chips, cabling, first = holds(terminal, "n1")
    assert (first["id"], cabling["id"], cabling["by"]) == (dimm["hold"], id, ME)
    assert chips["devices"] == [2, 3] and chips["until"] and not first["until"]
    assert f"cabling ({ME}) [{id}]" in terminal.says("status", "--all")
    # n2's hold has the released name, as n1's first has, and the id still tells them apart.
    assert [e.node for e in log(cluster, "") if e.condition == "hold/operator"] == ["n1", "n2"]
    n1, n2 = terminal.json("node", "release", "rack=r7", "--hold", id)
    assert (n1["holds"], n2["holds"]) == ([chips, first], [])
    assert "nothing ended" in terminal.says("node", "release", "n1", "--drain")


def test_a_hold_that_no_controller_ends_stands_and_is_shown_as_overdue(cluster, terminal):
    add_nodes(cluster, "n1")
    terminal.says("node", "hold", "n1", "--for", "0.001ms")
    assert "overdue" in terminal.says("node", "list")


def test_a_second_persons_maintenance_is_theirs_to_end(cluster):
    broker, terminal = cluster.broker("--listen", "tcp://127.0.0.1:0"), Terminal(cluster)
    add_nodes(cluster, "n1")
    keys = cluster.folder / "keys"
    made = cluster.run("keys", "create", "ben", "--role", "operator", "--out", keys)
    assert made.returncode == 0, made.stderr
    flags = ("--maintenance", "--timeout", "0")
    url = broker.wait_for(r"tcp://127.0.0.1:[0-9]+")[0]
    ben = Terminal(cluster, "--url", url, "--credentials", keys / "ben.key")
    ben.type("node", "hold", "n1", *flags)
    terminal.type("node", "hold", "n1", *flags)
    assert [each["by"] for each in holds(terminal, "n1")] == [ME, "ben"]
    [n1] = terminal.json("node", "release", "n1", "--maintenance")
    assert (n1["state"], [each["by"] for each in n1["ended"]]) == ("maintenance", [ME])
    refused(terminal.type("node", "release", "n1", "--maintenance"), BusError, "someone else's")
    [n1] = terminal.json("node", "release", "n1", "--hold", n1["holds"][0]["id"])
    assert n1["state"] == "ready"


def test_a_sites_hold_ends_by_its_id_alone_and_the_schedulers_by_none(cluster, terminal):
    add_nodes(cluster, "n1")
    held = scheduling.Hold(reason="x")
    names = ("hold/fan", "hold/operator-bot", "hold/unready")
    send(cluster, *(scheduling.NODE_HELD.draft(held, node="n1", condition=n) for n in names))
    assert terminal.json("node", "release", "n1")[0]["ended"] == []
    for id, words in (("unready", "its cause lasts"), ("", "the ids are fan, operator-bot")):
        refused(terminal.type("node", "release", "n1", "--hold", id), InvalidInput, words)
    [n1] = terminal.json("node", "release", "n1", "--hold", "fan")
    assert [each["id"] for each in n1["holds"]] == ["operator-bot", None]
    [n1] = terminal.json("node", "forget", "n1")
    assert [each["id"] for each in n1["ended"]] == ["operator-bot"]


def test_a_command_that_makes_no_sense_changes_nothing(cluster, terminal):
    add_nodes(cluster, "n1")
    for command, words in (
        ("node hold n1 --chip 8", "no chip 8 on n1"),
        ("node hold n1 --chip 1 --maintenance", "takes no --chip"),
        ("node release n1 --chip 1 --maintenance", "only one of"),
        ("node release n1 --chip -1", "no chip -1"),
        ("node release n1 --fault 80E18005", "for a chip, give --chip"),
        ("automation resume --pause abc", "no pause has the id"),
        ("silence add n1 --for 1h --reason x", "--code or --source"),
        ("silence add n2 --for 1h --reason x --code a", "no node named n2"),
        ("silence add --for 1h --reason x --source kernal", "no source 'kernal'; they are bmc"),
        ("node release n1 --component disk/nvme0", "needs --fault"),
        ("silence remove abc", "no silence 'abc'"),
    ):
        refused(terminal.type(*command.split()), InvalidInput, words)
    for command in (
        "node hold n1 --for 0",
        "node hold n1 --for 400d",
        "silence add --code a --reason x",
        "silence add --code a --for 1h",
        "silence add --code a/* --for 1h --reason x",
    ):
        assert terminal.type(*command.split()).exit_code == 2
    assert len(log(cluster, "")) == 1


def test_pauses_stand_side_by_side_and_only_a_plain_resume_ends_them_all(cluster, terminal):
    trip = catalog.bus.AUTOMATION_PAUSED.draft(catalog.bus.Pause(), condition="pause/breaker")
    send(cluster, trip, role="controller")
    reasons = ("hall A", "hall B", "hall B")
    first, second, again = (terminal.json("automation", "pause", "--reason", e) for e in reasons)
    assert second == again and len(log(cluster, "name=AUTOMATION_PAUSED")) == 3
    said = terminal.says("automation", "resume", "--pause", first["pause"])
    assert said.startswith("Automation is still paused.") and second["pause"] in said
    assert not log(cluster, "name=BREAKER_REARMED")
    rearmed = terminal.json("automation", "resume", "--breaker")
    assert rearmed["paused"] and [each["reason"] for each in rearmed["left"]] == ["hall B"]
    assert not terminal.json("automation", "resume")["paused"]
    assert len(log(cluster, "name=BREAKER_REARMED")) == 1


def test_a_silence_is_added_renewed_listed_and_removed(cluster, terminal):
    add_nodes(cluster, "n1", "n2")
    send(cluster, fault("n1", 7))
    add = ("silence", "add", "--code", "0x4c4ba00c", "--for", "2h", "--reason", "[b]RMA\x1b")
    said = terminal.says(*add)
    assert "code 4C4BA00C on n[1-2]" in said and "It stops pages only" in said
    assert "It covers 1 open fault, 1 fatal." in said
    assert "It stops pages and actions" in terminal.says(*add, "n2", "--actions")
    id = terminal.json(*add)["id"]
    rows = {each["id"]: each for each in terminal.json("silence", "list")}
    assert len(rows) == 2 and (rows[id]["nodes"], rows[id]["faults"]) == (["n1", "n2"], 1)
    assert "[b]RMA\\x1b" in terminal.says("silence", "list")
    assert f"silence {id} ({ME}) until" in terminal.says("node", "list", "n1")
    terminal.says("node", "release", "n1")
    terminal.says("silence", "remove", id, "n2")
    left = {each["id"]: each["nodes"] for each in terminal.json("silence", "list")}
    assert left.pop(id) == ["n1"] and list(left.values()) == [["n2"]]


def test_a_hold_that_loses_the_race_for_a_name_is_drafted_again(cluster, terminal, monkeypatch):
    add_nodes(cluster, "n1")
    adding_hold, rival = actions.adding_hold, ["hold", "n1", "--reason", "first"]

    def after_a_rival(node: NodeState, *more):
        drafts = adding_hold(node, *more)
        if rival:
            assert cluster.run("node", *rival).returncode == 0
            rival.clear()
        return drafts

    monkeypatch.setattr(actions, "adding_hold", after_a_rival)
    terminal.says("node", "hold", "n1", "--reason", "second")
    assert [each["reason"] for each in holds(terminal, "n1")] == ["second", "first"]


async def test_one_fault_of_a_node_is_released_and_the_other_stays(cluster, terminal):
    async with (
        cluster.agent_here("n1"),
        cluster.connect() as bus,
        bus.watch("name=NODE_FAULT") as w,
    ):
        await cluster.ready("n1")
        for component, code in (("disk/nvme0", "site/worn"), ("fan/1", "site/slow")):
            await terminal.in_thread("says", "inject", "n1", component, code, "--impact", "hold")
        await until(lambda: len(w.open) == 2)
        [n1] = await terminal.in_thread("json", "node", "release", "n1", "--fault", "site/worn")
        assert [each["reason"] for each in n1["ended"]] == ["site/worn on disk/nvme0"]
        assert ["site/slow" in each["reason"] for each in n1["holds"]] == [True]
        [n1] = await terminal.in_thread("json", "node", "release", "n1")
        assert [each["reason"] for each in n1["ended"]] == ["site/slow on fan/1"]
