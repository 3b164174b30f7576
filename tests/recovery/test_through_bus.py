"""Real PyTorch under real wrappers, agents and a broker. Each job goes through several things."""

import asyncio
import os
import random
import re
import signal

import pytest

from ftbus.events.catalog import Note
from ftbus.events.catalog.recovery import SWAP_REQUESTED
from tests.recovery.jobs import ON_LOOPBACK, TRAINER, TrainingLog, free_port
from tests.support.cluster import history
from tests.support.needs import ROOT
from tests.support.netns import private_network
from tests.support.waiting import PATIENCE_S, until
from tests.workload.launchers import torchrun
from tests.workload.rig import RUN, environment, rig_of, statuses

KILLS = int(os.environ.get("FTBUS_TEST_KILLS", 8))
SEED = int(os.environ.get("FTBUS_TEST_SEED", 1))
KIND = os.environ.get("FTBUS_TEST_KIND", "ddp")
LIMIT_S = 4 * PATIENCE_S + 10 * KILLS

pytestmark = [pytest.mark.torch, pytest.mark.timeout(2 * LIMIT_S)]


@pytest.fixture
async def rig(cluster):
    async with rig_of(cluster, "n1", "n2") as made:
        yield made


def start(rig, size, *program, standbys=0):
    """Even ranks run on n1 and odd ones on n2, each on the chip of its own number."""
    command = (*RUN, "--recover", "--", environment("torch") / "python", *program)
    variables = {**ON_LOOPBACK, "MASTER_PORT": str(free_port())}
    return [
        rig.rank(*command, rank=rank, size=size, node=f"n{rank % 2 + 1}", **variables)
        for rank in range(size + standbys)
    ]


async def ended(wrappers):
    await until(lambda: all(each.popen.poll() is not None for each in wrappers), LIMIT_S)
    return await statuses(*wrappers)


async def modes(rig):
    return {each.payload["mode"] for each in await history(rig.bus, "name=RECOVERY_PLANNED")}


def random_kills(count, seed):
    """Every fourth is in an update, and every fourth in a recovery. Rank 3 is never killed."""
    chance, traps = random.Random(seed), []
    for number in range(count):
        trap = {"rank": chance.randrange(3), "step": 4 + 4 * number}
        if number % 4 == 1:
            traps.append(trap | {"point": "update"})
        elif number % 4 == 2:
            point = chance.choice(["connect", "restore", "set-up"])
            traps.append({"rank": trap["rank"], "point": point, "after": number - 1})
        else:
            traps.append(
                trap | {"point": "start", "action": "kill later", "steps": chance.random()}
            )
    return traps


async def test_kills_at_random_moments_change_no_bit_and_leak_nothing(rig, forker):
    settings = {"kind": KIND, "steps": 4 * KILLS + 12, "width": 256, "timeout": 10, "watched": 3}
    log = TrainingLog(rig.folder, traps=random_kills(KILLS, SEED), **settings)
    assert await ended(start(rig, 4, TRAINER, log.folder)) == [0] * 4

    assert log.sprung == KILLS
    assert await modes(rig) == {"in-place"}
    assert log.results == (await asyncio.to_thread(forker.undisturbed, 4, **settings)).results
    assert log.most_steps_redone() <= 1
    assert len({each["pid"] for each in log.entries("step", rank=3)}) == 1
    [usage] = log.entries("usage")
    print(usage)
    growth = {name: usage["after"][name] - usage["before"][name] for name in usage["before"]}
    assert growth["fd"] <= 0 and growth["task"] <= 0
    assert growth["resident"] < 10 * 2**20


async def test_a_swap_loses_nothing_a_fault_takes_a_standby_and_then_a_survivor_saves(rig, forker):
    settings = {"kind": "ddp", "steps": 10**6, "digests": True, "pause": 0.02}
    log = TrainingLog(rig.folder, **settings)
    wrappers = start(rig, 2, TRAINER, log.folder, standbys=2)

    async def trains_on():
        done = len(log.entries("step"))
        await until(lambda: len(log.entries("step")) > done + 4, LIMIT_S)

    await trains_on()
    await until(lambda: len(list(log.folder.glob("ready-*"))) == 4, LIMIT_S)
    await rig.bus.send(SWAP_REQUESTED.draft(Note(), job="train", attempt="1", ranks=[0]))
    await rig.events("name=JOB_RECOVERED")
    assert await statuses(wrappers[0]) == [0]
    begun = [(each["rank"], each["step"]) for each in log.entries("digest")]
    assert len(begun) == len(set(begun))

    await trains_on()
    rig.fault(1, node="n2")
    await rig.events("name=JOB_RECOVERED", 2)
    await trains_on()
    plans = await history(rig.bus, "name=RECOVERY_PLANNED")
    standby = plans[0].payload["standbys"]["0"]
    rig.fault(standby, node=f"n{standby % 2 + 1}")
    assert await ended(wrappers[2:]) == [75, 75]

    [saved] = log.entries("saved")
    last = max(each["step"] for each in log.entries("step", rank=1))
    assert (saved["rank"], saved["step"]) == (1, last + 1)
    assert await modes(rig) == {"in-place", "checkpoint"}
    settings |= {"steps": saved["step"] + 1, "pause": 0}
    undisturbed = await asyncio.to_thread(forker.undisturbed, 2, **settings)
    assert saved["digest"] == undisturbed.entries("digest", rank=1)[-1]["digest"]


@pytest.mark.parametrize(("name", "steps", "kill_at"), [("ddp", 250, 100), ("fsdp", 56, 10)])
async def test_the_examples_survive_a_kill_and_train_alike_with_no_bus(
    rig, forker, name, steps, kill_at
):
    example = ROOT / "examples" / f"recover_{name}.py"
    program = (environment("torch") / "python", example, rig.folder / "checkpoint", steps)
    variables = {"FTBUS_URL": rig.cluster.node_url("n1"), "FTBUS_JOB": "fit", **ON_LOOPBACK}
    with private_network() as inside:
        command = (*inside, *torchrun("--no-python", *RUN, "--recover", "--", *program))
        job = rig.cluster.spawn(*command, env=variables | {"TMPDIR": str(rig.folder)})
        pattern = rf"rank 0 is at step {kill_at}, in process (\d+)"
        found = await until(lambda: re.search(pattern, job.output), LIMIT_S)
        os.kill(int(found[1]), signal.SIGKILL)
        assert await ended([job]) == [0]
    assert await modes(rig) == {"in-place"}
    [result] = re.findall(r"the weights add up to \S+", job.output)

    # The first run is cut short, so the second shows that the example's `load` works.
    output, checkpoint = rig.folder / "plain", rig.folder / "plain-checkpoint"
    for count in (steps - 5, steps):
        await asyncio.to_thread(forker.run_plainly, [example, checkpoint, count], output, 2)
    assert result in output.read_text()
    assert output.read_text().count("rank 0 is at step 0,") == 1
