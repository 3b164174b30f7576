import time

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.npu.driver.outcomes import Holder, ResetDone
from ftbus_agents.npu.driver.silicon import Silicon
from ftbus_agents.npu.driver.simulator import Simulator
from ftbus_agents.npu.driver.sources import SimulatedChips
from ftbus_agents.npu.observations import (
    Alarm,
    Assertion,
    ChipsFound,
    Dropped,
    ProbeFailed,
    Reading,
)
from tests.support.waiting import PATIENCE_S, until

CODE = 0x80E18005


@pytest.fixture
def source(tmp_path):
    return SimulatedChips("910B", tmp_path / "chips", "node-1", boot_s=0.05)


@pytest.mark.parametrize(
    ("model", "group"),
    [
        ("910", (4, 5, 6, 7)),
        ("910B", tuple(range(8))),
        ("910A3", (4, 5, 12, 13)),
        ("310", (5,)),
        ("310P", (4, 5)),
    ],
)
async def test_each_model_resets_its_real_group(tmp_path, watch, model, group):
    watching = await watch(SimulatedChips(model, tmp_path, "node-1", boot_s=0.05), poll_s=3600)
    await watching.next(Reading, device=7)
    watching.monitor.inject(5, CODE)
    await watching.next(Reading if model == "310" else Alarm, device=5)
    Silicon(tmp_path).raise_fault(5, CODE + 1, survives_reset=True)
    assert watching.chips[5].reset_group == group
    assert await watching.reset(5) == ResetDone(group, {5: (CODE + 1,)})
    assert tuple(d for d, chip in enumerate(Silicon(tmp_path).chips) if chip.resets) == group
    assert not watching.all((Dropped, ProbeFailed))


async def test_clearing_a_fault_calls_back_too(source, watch):
    watching = await watch(source, poll_s=3600)
    watching.monitor.inject(1, CODE)
    watching.monitor.inject(1, CODE, clear=True)
    await watching.next(Alarm, assertion=Assertion.RECOVER)
    assert [alarm.assertion for alarm in watching.all(Alarm)] == [
        Assertion.OCCUR,
        Assertion.RECOVER,
    ]


async def test_faults_and_boots_outlive_the_agent(source, watch):
    first = await watch(source)
    silicon = Silicon(source.folder)
    silicon.set_boot_time(0.5)
    silicon.raise_fault(2, CODE, survives_reset=True)
    reset = first.reset(2)
    await until(lambda: silicon.chip(2).resets)
    reset.cancel()
    await first.monitor.close()
    second = await watch(source, resetting=range(8))
    done = await second.monitor.verify(range(8), time.time() + PATIENCE_S)
    assert done.remaining == {2: (CODE,)}
    assert time.time() >= silicon.chip(2).boot_ends
    assert silicon.chip(2).resets == 1
    assert not second.all(Dropped)


def test_a_boot_passes_through_the_real_states(tmp_path, monkeypatch):
    silicon = Silicon.create(tmp_path, "910B", "node-1")
    simulator = Simulator(tmp_path)
    silicon.reset(0)
    began, states = silicon.chip(0).boot_began, []
    for elapsed_s in (0.1, 0.9, 1.1):
        monkeypatch.setattr(time, "time", lambda now=began + elapsed_s: now)
        states.append(simulator.boot_status(silicon.slot(7)))
    assert states == [0, 3, 16]


async def test_a_process_holds_a_chip_only_while_it_lives(source, watch, sleeper):
    watching = await watch(source)
    watching.monitor.note_holder(sleeper.pid, [3])
    (source.folder / "holders" / f"4-{sleeper.pid}-1").touch()  # an older process with that pid
    assert await watching.holders(0) == (Holder(3, sleeper.pid, "sleep"),)
    sleeper.kill()  # and not reaped: a zombie holds nothing

    async def is_idle():
        return not await watching.holders(0)

    await until(is_idle)


async def test_a_chip_can_be_swapped(source, watch):
    watching = await watch(source)
    before, silicon = await watching.next(ChipsFound, since=0), Silicon(source.folder)
    silicon.swap(6)
    after = await watching.next(ChipsFound)
    assert [old.device for old in before.chips if old not in after.chips] == [6]


def test_identities_follow_from_the_node_name(tmp_path):
    def identities(folder, node):
        silicon = Silicon.create(tmp_path / folder, "910A3", node)
        return {silicon.facts(d)[key] for d in range(16) for key in ("die_id", "ip")}

    assert identities("a", "node-1") == identities("b", "node-1")
    assert len(identities("a", "node-1") | identities("c", "node-2")) == 64


def test_bad_input_is_named(tmp_path):
    silicon = Silicon.create(tmp_path, "910B", "node-1")
    with pytest.raises(InvalidInput, match="choose one of 910, 910B"):
        Silicon.create(tmp_path, "950", "node-1")
    with pytest.raises(InvalidInput, match="holds simulated 910B chips, not 310"):
        Silicon.create(tmp_path, "310", "node-1")
    with pytest.raises(InvalidInput, match="no device -1: its devices are 0 to 7"):
        silicon.raise_fault(-1, CODE)
    with pytest.raises(InvalidInput, match="8 hex digits"):
        silicon.raise_fault(0, 0x200001002)
    (tmp_path / "chips.json").write_text("{")
    with pytest.raises(InvalidInput, match=r"cannot read .*chips\.json"):
        Silicon.create(tmp_path, "910B", "node-1")
