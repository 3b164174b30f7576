import shlex
from dataclasses import replace

import pytest

import ftbus
from ftbus import catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus.testing import local_bus
from ftbus_agents.console.explain.report import Subject, explain
from ftbus_agents.console.explain.search import fetch_report
from ftbus_agents.console.explain.text import report_lines
from ftbus_agents.console.operator import actions
from ftbus_agents.fleet.state import Fleet
from tests.console.rig import allocation, fault, fault_of_no_chip, inventory, npu, scheduling, send
from tests.repair.world import BUSINESS, REQUEST, RESTART, RESTART_TOO, SEPARATE, World
from tests.support.cluster import history
from tests.support.waiting import until

N1 = Subject(node="n1")
HANDSHAKE = ["NPU_FAULT", "RESET_REQUESTED", "GROUP_DRAINED", "RESET_ORDERED", "RESET_DONE"]
HOUR = 3600


def explained(world, subject=N1):
    return explain(subject, world.bus.events, world.now)


def names(explanation):
    return [step.name for step in explanation.timeline]


def run(world, seconds):
    for _ in world.steps(seconds):
        pass


def test_a_reset_is_told_from_fault_to_cure():
    world = World()
    world.n1.raise_fault(3, RESTART)
    run(world, 100)
    told = explained(world)
    assert [name for name in names(told) if name in HANDSHAKE] == HANDSHAKE
    assert (told.faults[0].code, told.faults[0].level) == ("80C98001", "RestartNPU")
    assert "built-in policy" in told.faults[0].rule
    done = told.timeline[names(told).index("RESET_DONE")]
    assert (done.by, done.took_s) == ("agent", 20)
    assert told.chip_hours.out_of_service == pytest.approx(8 * 20 / HOUR)
    assert (told.incident.open, told.duration_s, told.why_not, told.undo) == (False, 20, [], [])


@pytest.mark.parametrize("lost", HANDSHAKE[:-1])
def test_a_gap_is_named_and_splits_nothing(lost):
    world = World()
    world.n1.raise_fault(3, RESTART)
    run(world, 100)
    log = [event for event in world.bus.events if event.name != lost]
    told = explain(N1, log, world.now)
    assert set(HANDSHAKE) - set(names(told)) == {lost}
    assert "not found in the log" in told.gaps[0]


def test_a_plan_that_becomes_a_request_is_not_told_as_the_end_of_the_reset():
    world = World(act=False)
    world.n1.raise_fault(3, RESTART)
    run(world, 10)
    world.restart_controller(act=True)
    run(world, 100)
    assert [step.text for step in explained(world).timeline if step.name == "RESET_CLOSED"] == [
        "only the plan has ended: the reset was requested",
        "the reset is done",
    ]


def test_incidents_are_kept_apart_and_faults_of_one_reset_together():
    world = World()
    world.n1.raise_fault(3, RESTART)
    run(world, 2 * HOUR)
    world.n1.raise_fault(3, RESTART)
    world.n1.raise_fault(4, RESTART_TOO)
    run(world, 100)
    latest = explained(world)
    assert [each.device for each in latest.faults] == [3, 4]
    assert names(latest).count("RESET_DONE") == 1
    (earlier,) = latest.others
    assert [each.device for each in explained(world, Subject(event=str(earlier.seq))).faults] == [3]


def test_an_open_incident_outranks_a_later_one_and_a_chip_has_its_own():
    world = World(group_size=4)
    world.n1.raise_fault(0, SEPARATE)
    run(world, 10)
    world.n1.raise_fault(5, RESTART)
    run(world, 100)
    assert explained(world).faults[0].device == 0
    assert explained(world, Subject(node="n1", device=6)).faults[0].device == 5


def observing():
    return World(act=False)


def paused():
    world = World()
    world.publish(*actions.pausing("hall B"), Role.OPERATOR)
    return world


def held_by_a_process():
    world = World()
    world.n1.holders[2] = "pid 77"
    return world


def held(condition):
    world, hold = World(), scheduling.Hold(reason="fan swap")
    world.publish(scheduling.NODE_HELD.draft(hold, node="n1", condition=condition))
    return world


def spent():
    world = World()
    world.n1.driver_works = False
    return world


def without(actor):
    world = World()
    setattr(world, actor, None)
    return world


@pytest.mark.parametrize(
    ("make", "seconds", "why", "undo"),
    [
        (observing, 60, "observe mode: the reset controller has no --act", None),
        (paused, 60, "not now (paused): automation is paused: hall B", "ftbus automation resume"),
        (held_by_a_process, 5, "refused to reset chips 0-7: held by pid 77", "ftbus node hold n1"),
        (lambda: held(scheduling.OPERATOR_HOLD), 5, "an operator holds", "ftbus node release n1"),
        (lambda: held(scheduling.FOREIGN_HOLD), 5, "someone else has drained", None),
        (held_by_a_process, 3 * HOUR, "given up", "ftbus node release n1"),
        (spent, 3 * HOUR, "no more resets: chip 3 is isolated", "ftbus node release n1"),
        (lambda: without("scheduler"), 5, "no scheduler has drained", "ftbus node hold n1"),
        (lambda: without("controller"), 5, "no reset controller has answered", None),
    ],
)
def test_it_says_why_nothing_was_done_and_what_undoes_it(make, seconds, why, undo):
    world = make()
    world.n1.raise_fault(3, RESTART)
    run(world, seconds)
    told = explained(world)
    assert any(why in each for each in told.why_not), told.why_not
    assert [each.command for each in told.undo] == ([undo] if undo else [])


def test_the_reasons_are_not_headed_as_if_nothing_was_done_when_something_was():
    for world, heading in [(observing(), "has not acted"), (spent(), "has not done more")]:
        world.n1.raise_fault(3, RESTART)
        run(world, 3 * HOUR)
        assert f"Why ftbus {heading}" in [line.plain for line in report_lines(explained(world), 99)]


def test_the_command_that_undoes_a_request_withdraws_it():
    world = without("scheduler")
    world.n1.raise_fault(3, RESTART)
    run(world, 5)
    assert [each.command for each in explained(world).undo] == ["ftbus node hold n1"]
    node = Fleet(world.bus.events).nodes["n1"]
    world.publish(*actions.holding(node, "not now", maintenance=False), Role.OPERATOR)
    run(world, 5)
    assert not world.open("RESET_REQUESTED")


@pytest.mark.parametrize("code", [REQUEST, BUSINESS])
def test_no_reset_is_promised_while_no_controller_runs(code):
    world = without("controller")
    world.n1.raise_fault(3, code)
    run(world, HOUR)
    (why,) = explained(world).why_not
    assert "no reset controller has answered" in why


def test_a_new_fault_of_an_isolated_chip_is_not_put_down_to_a_missing_controller():
    world = spent()
    world.n1.raise_fault(3, RESTART)
    run(world, 3 * HOUR)
    world.n1.raise_fault(3, RESTART_TOO)
    run(world, 5)
    told = explained(world)
    assert told.why_not == ["n1: chip 3 is isolated, or has SeparateNPU, so it gets no reset"]
    assert [each.command for each in told.undo] == ["ftbus node release n1"]


def test_a_fault_that_comes_during_another_ones_reset_points_to_it():
    world = without("scheduler")
    world.n1.raise_fault(3, RESTART)
    run(world, 5)
    world.n1.raise_fault(4, RESTART_TOO)
    run(world, 5)
    (request,), (why,) = world.open("RESET_REQUESTED"), explained(world).why_not
    assert why.endswith(f"another incident; see --event {request.seq}")


def test_a_fault_that_waited_for_the_bus_says_that_it_began_earlier():
    bus, draft = MemoryBus(), fault("n1")
    bus.publish(replace(draft, payload={**draft.payload, "first": HOUR}), 4 * HOUR, Role.AGENT)
    (gap,) = explain(N1, bus.events, 5 * HOUR).gaps
    assert "began 3.0 h earlier" in gap


def test_a_fault_that_names_no_chip_stops_its_job_and_costs_the_whole_node():
    bus = MemoryBus()
    bus.publish(inventory("n1"), 1, Role.AGENT)
    seats = bus.publish(allocation("n1", "llama", [0, 1]), 1)
    bus.publish(fault_of_no_chip("n1", job="llama", attempt="1"), HOUR, Role.AGENT)
    bus.publish(scheduling.CHIPS_FREED.closing(seats, catalog.Note()), HOUR)
    bus.publish(allocation("n2", "llama", [0, 1], attempt="2"), 1.5 * HOUR)
    told = explain(Subject(node="n1", device=5), bus.events, 2 * HOUR)
    assert [(each.device, each.level) for each in told.faults] == [(None, "RestartNPU")]
    assert (told.chip_hours.out_of_service, told.chip_hours.jobs_stopped) == (8, 1)
    text = "\n".join(line.plain for line in report_lines(told, 200))
    assert "80E18005 on n1 is RestartNPU. It hit job llama (attempt 1)." in text
    assert "on an unknown chip gets no reset, and is left to a person" in text


def test_an_incident_lasts_until_the_last_of_the_events_in_one_step():
    bus = MemoryBus()
    for at in (10, 40):
        about = {"job": "llama", "attempt": "1", "ranks": [at]}
        bus.publish(catalog.ranks.FTB_MPI_PROCS_ABORTED.draft(catalog.Note(), **about), at)
    assert explain(Subject(job="llama"), bus.events, HOUR).duration_s == 30


def test_the_breaker_is_named():
    world = World(30)
    for node in world.nodes.values():
        node.raise_fault(3, RESTART)
    run(world, 5)
    told = explained(world, Subject(node="n30"))
    assert any("not now (breaker)" in each for each in told.why_not), told.why_not
    assert "ftbus automation resume" in [each.command for each in told.undo]


def test_a_stopped_job_costs_its_chips_until_it_runs_again_without_any_link():
    bus, about = MemoryBus(), {"job": "llama", "attempt": "1"}
    bus.publish(inventory("n1"), 1, Role.AGENT)
    first = bus.publish(allocation("n1", "llama", range(8)), 1)
    bus.publish(allocation("n2", "llama", range(8)), 1)
    hit = bus.publish(fault("n1", ranks=[0], **about), HOUR, Role.AGENT)
    for rank in range(16):
        aborted = catalog.ranks.FTB_MPI_PROCS_ABORTED.draft(catalog.Note(), ranks=[rank], **about)
        bus.publish(aborted, HOUR)
    bus.publish(scheduling.CHIPS_FREED.closing(first, catalog.Note()), 1.25 * HOUR)
    bus.publish(allocation("n3", "llama", range(8), attempt="2"), 1.5 * HOUR)
    recovery = npu.NPU_RECOVERED.closing(hit, npu.Recovery(device=0, code="80E18005"))
    bus.publish(recovery, 3 * HOUR, Role.AGENT)
    told = explain(Subject(job="llama"), bus.events, 9 * HOUR)
    assert names(told) == ["NPU_FAULT", "FTB_MPI_PROCS_ABORTED", "CHIPS_ALLOCATED", "NPU_RECOVERED"]
    assert (told.timeline[1].ranks, told.timeline[1].count) == (tuple(range(16)), 16)
    assert (told.chip_hours.jobs_stopped, told.chip_hours.out_of_service) == (8, 1.75)


def test_pods_whose_ranks_know_no_attempt_are_counted_once_and_a_later_run_stays_out():
    bus, ranks, about = MemoryBus(), catalog.ranks, {"job": "llama", "attempt": "a"}
    for node, time in (("n9", 1), ("n1", HOUR)):
        binding = ranks.Binding(devices=[0])
        draft = ranks.RANK_BOUND.draft(binding, node=node, job="llama", condition="rank")
        bound = bus.publish(draft, time, Role.AGENT)
        if node == "n9":
            bus.publish(ranks.RANK_LEFT.closing(bound, catalog.Note()), 2, Role.AGENT)
    bus.publish(allocation("n1", "llama", [0], attempt="a"), HOUR)
    hit = bus.publish(fault("n1", **about), 2 * HOUR, Role.AGENT)
    aborted = ranks.FTB_MPI_PROCS_ABORTED.draft(catalog.Note(), job="llama", cause=hit.id)
    bus.publish(aborted, 2 * HOUR)
    assert "no next attempt of job llama" in explain(N1, bus.events, 3 * HOUR).gaps[0]

    move = scheduling.Move(reason="a fault", why="fault")
    moving = scheduling.JOB_MOVING.draft(move, condition="move", cause=hit.id, **about)
    moving = bus.publish(moving, 2 * HOUR)
    bus.publish(allocation("n2", "llama", [0], attempt="b"), 3 * HOUR)
    bus.publish(scheduling.JOB_RESCHEDULED.closing(moving, move), 3 * HOUR + 1)
    bus.publish(ranks.FTB_MPI_PROCS_RESTARTED.draft(ranks.Step(step=7), job="llama"), 3 * HOUR + 9)
    bus.publish(allocation("n3", "llama", [0], attempt="c"), 50 * HOUR)
    told = explain(N1, bus.events, 51 * HOUR)
    assert (told.chip_hours.jobs_stopped, told.gaps) == (1, [])
    assert (told.timeline[-1].name, told.timeline[-1].took_s) == ("FTB_MPI_PROCS_RESTARTED", 9)


def test_a_killed_job_is_no_incident():
    bus, about = MemoryBus(), {"job": "llama", "attempt": "1"}
    bus.publish(catalog.ranks.FTB_MPI_PROCS_ABORTED.draft(catalog.Note(), **about), 1)
    assert explain(Subject(job="llama"), bus.events, 2)
    bus.publish(scheduling.JOB_FINISHED.draft(scheduling.Outcome(state="killed"), **about), 2)
    assert explain(Subject(job="llama"), bus.events, 2) is None


async def test_the_incident_that_caused_a_shared_page_ends_with_that_page():
    page, note = catalog.bus.Page(reason="many nodes"), catalog.Note()
    async with local_bus() as bus:
        hit = await bus.send(fault("n1", 3))
        name = "many/chip/fault/80E18005/page"
        opened = await bus.send(
            catalog.bus.OPERATOR_NEEDED.draft(page, condition=name, cause=hit.id)
        )
        await bus.send(catalog.npu.NPU_RECOVERED.closing(hit, catalog.npu.Recovery(**hit.payload)))
        assert (await fetch_report(bus, N1)).incident.open
        await bus.send(catalog.bus.INCIDENT_CLOSED.closing(opened, note))
        assert not (await fetch_report(bus, N1)).incident.open


async def test_an_evacuated_job_and_its_fault_find_each_other_by_index(monkeypatch):
    async with local_bus() as bus, ftbus.connect(bus.url, role="controller") as controller:
        await send(controller, allocation("n1", "bystander", [5]))
        _, hit, _ = await send(bus, inventory("n1"), fault("n1"), fault("n2"))
        move = scheduling.Move(reason="a reset", why="evacuation", nodes=("n1",))
        about = {"job": "bystander", "attempt": "1", "condition": "move/bystander"}
        await controller.send(scheduling.JOB_MOVING.draft(move, cause=hit.id, **about))
        filters, subscribe = [], bus.subscribe
        monkeypatch.setattr(
            bus, "subscribe", lambda text, **more: filters.append(text) or subscribe(text, **more)
        )
        for subject in (N1, Subject(job="Bystander")):
            told = await fetch_report(bus, subject)
            assert (names(told), told.gaps) == (["NPU_FAULT", "JOB_MOVING"], [])
        assert {each.partition(",")[0].lower() for each in filters} == {
            "name=operator_needed|incident_closed",  # the shared pages, from its own time on
            'node="n1"',
            'job="bystander"',
        }


async def test_a_sites_own_events_are_followed_both_ways_by_seq_or_id():
    async with local_bus() as bus:
        cause = None
        for name in ("DISK_FAILING", "TICKET_OPENED", "TICKET_CLOSED"):
            cause = await bus.publish("site.disk.smart", name, cause=cause and cause.id)
        for event in ("2", cause.id):
            told = await fetch_report(bus, Subject(event=event))
            assert names(told) == ["DISK_FAILING", "TICKET_OPENED", "TICKET_CLOSED"]
        for unknown in (Subject(event="0"), Subject(event="9"), Subject(event="x"), N1):
            with pytest.raises(ftbus.InvalidInput, match="the log has no"):
                await fetch_report(bus, unknown)


async def test_an_open_fault_is_explained_after_retention_has_taken_it(cluster):
    cluster.broker("--retain-age", "1s")
    async with cluster.connect() as bus:
        _, hit = await send(bus, inventory("n1"), fault("n1"))

        async def is_trimmed():
            return not await history(bus)

        await until(is_trimmed)
        for subject in (N1, Subject(event=str(hit.seq))):
            told = await fetch_report(bus, subject)
            assert names(told) == ["NPU_FAULT"]
            assert "are gone" in told.gaps[0]


def test_names_stay_text_in_the_lines_and_in_the_command():
    bus, node = MemoryBus(), "n1; rm [bold]x"
    hold = scheduling.Hold(reason="\x1b[2J")
    draft = scheduling.NODE_HELD.draft(hold, node=node, condition=scheduling.OPERATOR_HOLD)
    bus.publish(draft, 1, Role.OPERATOR)
    told = explain(Subject(node=node), bus.events, 2)
    assert shlex.split(told.undo[0].command) == ["ftbus", "node", "release", node]
    text = "".join(line.plain for line in report_lines(told, 80))
    assert r"\x1b[2J" in text and "\x1b" not in text


def test_an_old_incident_of_another_node_comes_with_a_note():
    world = World(nodes=2)
    world.start_job("llama", {"n1": [3], "n2": [0]})
    world.n1.raise_fault(3, RESTART)
    run(world, 100)
    aborted = catalog.ranks.FTB_MPI_PROCS_ABORTED.draft(
        catalog.Note(), node="n2", job="llama", cause=world.log("NPU_FAULT")[0].id
    )
    world.publish(aborted, Role.AGENT)
    world.now += 3 * HOUR
    told = explained(world, Subject(node="n2"))
    assert told.note == (
        "n2 has no open incident. This one ended 3.0 h ago. "
        "It began on n1, and reached n2 only through job llama."
    )
    assert told.note in [line.plain for line in report_lines(told, 200)]
    assert explained(world).note == "n1 has no open incident. This one ended 3.0 h ago."


def test_two_roll_calls_for_one_hang_are_one_incident():
    world, ranks, about = World(), catalog.ranks, {"job": "llama", "attempt": "1"}
    call = ranks.ROLL_CALLED.draft(ranks.Pulse(), **about)
    answered, _ = world.publish(call), world.publish(call)
    world.publish(ranks.RANKS_HUNG.draft(catalog.Note(), cause=answered.id, **about))
    told = explained(world, Subject(job="llama"))
    assert ("RANKS_HUNG" in names(told), told.others) == (True, [])
