"""One reader turns events into problems, and every consumer acts on the same ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus import Draft, catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus.health import PROBLEM_KINDS, Impact, Problem, Remedy, Scope, read_problem, reader
from ftbus_agents.fleet.availability import availability_of
from tests.repair import world as repair
from tests.scheduler.rig import Builtin

npu = catalog.npu


def stored(kind, payload, **fields):
    draft = Draft(kind.space, kind.name, node="n1", condition="c", payload=payload, **fields)
    return MemoryBus().publish(draft, 0, Role.OPERATOR)


@pytest.mark.parametrize("level", npu.Level)
def test_a_level_aborts_jobs_as_the_catalog_says(level):
    problem = read_problem(stored(npu.NPU_FAULT, {"device": 3, "code": "A", "level": level}))
    assert (problem.impact is Impact.ABORT) == level.aborts_job
    assert problem.summary == f"A ({level}) on chip 3"


@pytest.mark.parametrize(
    ("payload", "scope", "summary"),
    [
        ({}, Scope.NODE, "unknown (RestartNPU) on an unknown chip"),
        ({"code": "A", "device": "all"}, Scope.NODE, "A (RestartNPU) on an unknown chip"),
        ({"device": 3}, Scope.CHIP, "unknown (RestartNPU) on chip 3"),
        ({"device": 3, "code": "A", "count": "many"}, Scope.CHIP, "A (RestartNPU) on chip 3"),
    ],
)
def test_an_incomplete_fault_aborts_its_job_and_calls_for_no_reset(payload, scope, summary):
    problem = read_problem(stored(npu.NPU_FAULT, {"level": "RestartNPU", **payload}))
    assert (problem.scope, problem.impact, problem.remedy) == (scope, Impact.ABORT, Remedy.REPAIR)
    assert (problem.summary, problem.fault) == (summary, None)


@pytest.mark.parametrize("payload", [{}, {"level": "Bad"}, {"level": ["RestartNPU"]}])
def test_a_fault_with_no_known_level_is_no_problem(payload):
    assert read_problem(stored(npu.NPU_FAULT, {"device": 3, "code": "A", **payload})) is None


FAN = {"source": "bmc", "component": "fan/2", "code": "fan-failed", "impact": "drain"}


def test_a_node_fault_is_a_problem_of_the_whole_node_unless_it_names_a_chip():
    problem = read_problem(stored(catalog.node.NODE_FAULT, FAN))
    assert (problem.scope, problem.impact) == (Scope.NODE, Impact.DRAIN)
    assert problem.summary == "fan-failed (drain) on fan/2"
    problem = read_problem(stored(catalog.node.NODE_FAULT, {**FAN, "device": 3}))
    assert (problem.scope, problem.device) == (Scope.CHIP, 3)


@pytest.mark.parametrize("odd", [{"count": "many"}, {"remedy": "pray"}, {"source": 7}])
def test_a_senseless_field_does_not_hide_a_node_fault(odd):
    problem = read_problem(stored(catalog.node.NODE_FAULT, FAN | odd))
    assert (problem.code, problem.impact) == ("fan-failed", Impact.DRAIN)


def test_a_node_fault_never_calls_for_a_reset():
    fault = stored(catalog.node.NODE_FAULT, FAN | {"device": 3, "remedy": "reset"})
    assert read_problem(fault).remedy is Remedy.REPAIR


_VALUES = st.none() | st.integers(-9, 9) | st.text(max_size=3) | st.sampled_from([*npu.Level, []])
_FIELDS = st.sampled_from(["device", "code", "level", "first", "reason", "rule"])


@given(st.sampled_from(PROBLEM_KINDS), st.dictionaries(_FIELDS, _VALUES))
def test_any_payload_gives_a_problem_that_can_be_described_or_none(kind, payload):
    if problem := read_problem(stored(kind, payload)):
        assert problem.summary and problem.since <= 0 and hash(problem.episode) is not None


def no_device(**fields):
    kind, payload = npu.NPU_FAULT, {"code": "80E18005", "level": "RestartNPU"}
    return Draft(kind.space, kind.name, node="n1", condition="typed", payload=payload, **fields)


def test_a_fault_with_no_device_holds_the_node_and_moves_only_the_job_that_it_names():
    world = Builtin(nodes=1)
    world.submit("named")
    world.submit("neighbour")
    world.settle()
    world.node("n2")
    fault = world.publish(no_device(job="named", attempt=world.job("named").attempt), Role.OPERATOR)
    world.settle(10)
    assert [event.job for event in world.said("JOB_RESCHEDULED")] == ["named"]
    assert ([*world.chips("named")], [*world.chips("neighbour")]) == (["n2"], ["n1"])
    [hold] = world.open(catalog.scheduling.NODE_HELD)
    assert (hold.node, hold.payload.get("devices")) == ("n1", None)
    world.close(fault)
    world.settle()
    assert not world.open(catalog.scheduling.NODE_HELD)


def test_a_fault_with_no_device_pages_and_resets_nothing():
    world = repair.World()
    world.operator([no_device()])
    world.settle(3600)
    [page] = world.open("OPERATOR_NEEDED")
    assert "80E18005 (RestartNPU) on an unknown chip is incomplete" in page.payload["reason"]
    assert not world.log("RESET_REQUESTED")
    world.operator([no_device(closes=True)])
    world.settle()
    assert not world.open("OPERATOR_NEEDED")


@pytest.mark.parametrize("level", ["RestartNPU", "SeparateNPU"])
def test_an_incomplete_report_takes_nothing_away_from_a_complete_one(level):
    world, kind = repair.World(), npu.NPU_FAULT
    payload = {"device": 3, "code": f"{repair.RESTART:08X}", "level": level, "count": "?"}
    world.operator([Draft(kind.space, kind.name, node="n1", condition="typed", payload=payload)])
    world.n1.raise_fault(3, repair.RESTART)
    while world.n1.agent.step():
        pass
    assert [hold.devices for hold in availability_of(world.state()).found] == [tuple(range(8))]
    world.settle(60)
    assert world.resets == 1


def test_a_new_kind_of_problem_needs_only_its_reader(monkeypatch):
    kind = catalog.Kind("site.toy.disk", "DISK_FAILING", "error", catalog.Note, frozenset(), "")

    def read(event):
        return Problem(
            event, "fault", Scope.NODE, Impact.HOLD, Remedy.REPAIR, None, "smart", "swap"
        )

    monkeypatch.setitem(reader._READERS, kind.name, (kind, read))
    world = repair.World()
    world.operator([kind.draft(catalog.Note(), node="n1", condition="nvme0")])
    world.settle()
    [hold], [page] = availability_of(world.state()).found, world.open("OPERATOR_NEEDED")
    assert (hold.reason, hold.devices) == ("smart (hold) on the node", None)
    assert page.payload["reason"] == "smart (hold) on the node needs a repair"
