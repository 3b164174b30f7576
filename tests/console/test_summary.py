import json
import math

from ftbus import catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.console import overview
from ftbus_agents.console.summary import summarize_fleet
from ftbus_agents.fleet.state import Fleet
from tests.console.rig import allocation, broker, fault, fault_of_no_chip, inventory, scheduling
from tests.repair.world import FREE, RESTART, World

SCREEN = overview.ScreenSize(80, 22)


def summary_of(world, **changes):
    return summarize_fleet(Fleet(world.bus.events), broker(**changes), world.now)


def published(*drafts):
    bus = MemoryBus()
    for draft in drafts:
        bus.publish(draft, 100, Role.AGENT if draft.name.startswith("NPU") else Role.CONTROLLER)
    return summarize_fleet(Fleet(bus.events), broker(), 160)


def text_of(summary, screen=None):
    return "\n".join(line.plain for line in overview.status_lines(summary, screen))


def rows_on_screen(text):
    return sum(max(1, math.ceil(len(line) / SCREEN.width)) for line in text.splitlines())


def test_the_worst_fault_comes_first():
    summary = published(
        inventory("a"), inventory("b"), fault("a", 1, "SubHealthFault"), fault("b", 2)
    )
    assert [(each.node, each.severity) for each in summary.items["faults"]] == [
        ("b", "fatal"),
        ("a", "warning"),
    ]
    assert summary.nodes == {"degraded": 1, "ready": 1}
    assert summary.chips == {"free": 15, "used": 0, "faulty": 1, "held": 0}
    assert "fatal      60 s b chip 2: 80E18005 RestartNPU" in text_of(summary)


def test_a_fault_that_names_no_chip_holds_its_whole_node():
    summary = published(inventory("a"), inventory("b"), fault_of_no_chip("b"))
    assert summary.nodes == {"held": 1, "ready": 1}
    assert summary.chips == {"free": 8, "used": 0, "faulty": 0, "held": 8}
    assert "fatal      60 s b the node: 80E18005 RestartNPU" in text_of(summary)
    (listed,) = overview.as_json(summary)["faults"]
    assert (listed["node"], listed["name"]) == ("b", "NPU_FAULT")


def test_it_says_what_act_would_do_and_what_is_in_the_way():
    world = World(2, act=False)
    world.nodes["n2"].jobs["llama"] = [5]
    world.publish(allocation("n2", "llama", [5]))
    world.n1.raise_fault(3, RESTART)
    world.nodes["n2"].raise_fault(1, FREE)
    world.settle()
    planned = {each.node: each.text for each in summary_of(world).items["planned"]}
    assert planned["n1"] == "reset chips 0-7 for 80C98001"
    assert "not now (busy)" in planned["n2"]
    assert "With --act (2)" in text_of(summary_of(world))


def test_a_silent_agent_and_a_tripped_breaker_are_shown():
    world = World()
    world.n1.crash(noticed=True)
    trip = catalog.bus.Pause(reason="9 nodes in 5 min")
    world.publish(catalog.bus.AUTOMATION_PAUSED.draft(trip, condition=catalog.bus.BREAKER_PAUSE))
    text = text_of(summary_of(world))
    assert "PAUSED, breaker tripped" in text
    assert "paused by the breaker: 9 nodes in 5 min" in text
    assert "10 s n1 the agent is silent" in text


def test_a_lease_of_another_scope_is_no_controller():
    leases = [{"name": "reset-controller", "scope": "local:eve", "holder": "eve"}]
    summary = summary_of(World(), leases=leases, disk_full=True)
    assert summary.breaker == "off"
    for warning in ("No reset-controller is running", "No scheduler is running", "disk is full"):
        assert warning in text_of(summary)
    assert "nothing for --act to do" not in text_of(summary)


def test_why_a_job_was_placed_is_not_told_as_if_it_still_held():
    grant = scheduling.Grant(reason="a is held: fan swap")
    summary = published(scheduling.JOB_STARTED.draft(grant, job="llama", condition="grant/llama"))
    assert 'started here because, at the time, "a is held: fan swap"' in text_of(summary)


def test_a_local_user_is_not_told_that_the_fleet_is_healthy():
    partial = summary_of(World(), role="local", user="ann")
    assert "ann sees neither other users' jobs nor their faults" in text_of(partial)
    assert "No open faults" not in text_of(partial)
    assert overview.as_json(partial)["partial"]
    assert "No open faults" in text_of(summary_of(World(), role="local", user="root"))


def test_a_storm_fits_the_screen_and_hides_no_other_section():
    wait = scheduling.Wait(reason="no room")
    summary = published(
        *(draft for at in range(100) for draft in (inventory(f"n{at}"), fault(f"n{at}"))),
        scheduling.JOB_WAITING.draft(wait, job="llama", condition="attempt/llama"),
    )
    lines = text_of(summary, SCREEN).splitlines()
    assert len(lines) == 22
    assert "Faults (12 of 100; see --all)" in lines
    assert lines[-1] == "  waiting    llama no room"
    assert len(json.loads(json.dumps(overview.as_json(summary)))["faults"]) == 100


def test_a_remedy_is_shown_whole_while_the_screen_has_room():
    page = catalog.bus.Page(reason="isolated " * 8, remedy="run: ftbus node release n0")
    pages = [
        catalog.bus.OPERATOR_NEEDED.draft(page, node=f"n{at}", condition="page") for at in range(30)
    ]
    assert "ftbus node release n0" in text_of(published(pages[0]), SCREEN)
    for count in (10, 30):
        text = text_of(published(*pages[:count]), SCREEN)
        assert "…" in text
        assert rows_on_screen(text) == SCREEN.height


def test_long_warnings_do_not_push_the_top_off_the_screen():
    world = World(30)
    for node in world.nodes.values():
        node.raise_fault(3, RESTART)
    world.settle()
    summary = summary_of(world, role="local", user="ann", leases=[])
    assert rows_on_screen(text_of(summary, SCREEN)) == SCREEN.height


def test_it_says_which_controller_acts_and_names_the_leaders():
    # An observer takes NAME/act for a moment, to see whether it is free.
    names = ("scheduler", "scheduler/act/5d41", "reset-controller", "reset-controller/act")
    leases = [{"name": name, "scope": "controller", "holder": f"{name}@head"} for name in names]
    summary = summary_of(World(), leases=leases)
    assert "reset-controller observes, scheduler acts" in text_of(summary)
    assert "reset-controller@head, scheduler@head" in text_of(summary)
    assert overview.as_json(summary)["acting"] == ["scheduler"]


def test_a_summary_that_is_kept_up_equals_one_made_afresh():
    world, fleet, seen = World(2), Fleet(), 0
    world.n1.raise_fault(3, RESTART)
    for _ in world.steps(60):
        for event in world.bus.events[seen:]:
            fleet.apply(event)
        seen = len(world.bus.events)
        assert summarize_fleet(fleet, broker(), world.now) == summary_of(world)
    assert any(each.name == "RESET_DONE" for each in world.bus.events)


def test_a_pipe_gets_the_words_that_a_terminal_does():
    hit = fault("n1", description="a\x1b[2Jb", job="train", ranks=[0, 1])
    summary = published(inventory("n1"), allocation("n1", "train", range(2)), hit)
    assert overview.status_text(summary) == text_of(summary) + "\n"
    assert "[train ranks 0-1] chip 0: 80E18005 RestartNPU, a\\x1b[2Jb" in text_of(summary)
