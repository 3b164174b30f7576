"""Real ranks, agents and a broker."""

import os
import signal
import sys
from pathlib import Path

import pytest

import ftbus
from ftbus_agents.console.explain.report import Subject
from ftbus_agents.console.explain.search import fetch_report
from tests.recovery.jobs import ON_LOOPBACK, free_port
from tests.support.cluster import history
from tests.support.waiting import PATIENCE_S, until
from tests.workload.rig import RUN, environment, rig_of, statuses

WORKER = (sys.executable, Path(__file__).with_name("worker.py"))
TORCH_WORKER = Path(__file__).with_name("torch_worker.py")


@pytest.fixture
async def rig(cluster):
    async with rig_of(cluster, "n1", "n2") as made:
        yield made


def start(rig, *command, count=2, **variables):
    return [
        rig.rank(*command, rank=rank, size=2, node=f"n{rank % 2 + 1}", **variables)
        for rank in range(count)
    ]


def start_workers(rig, *wrapper):
    (rig.folder / "slow").write_text("1")
    for rank in range(2):
        os.mkfifo(rig.folder / f"pipe-{rank}")
    return start(rig, *wrapper, *WORKER, rig.folder)


async def is_slow(watch, rank):
    def found():
        return next((each for each in watch.open.values() if each.ranks == (rank,)), None)

    return await until(found, 3 * PATIENCE_S)


async def test_a_slow_rank_is_named_until_it_catches_up_or_leaves(rig):
    ranks = start_workers(rig, *RUN, "--")  # so the agent knows the guards only as listeners
    async with rig.bus.watch("name=RANK_SLOW") as slow:
        named = await is_slow(slow, 1)
        assert (named.job, named.node, named.payload["devices"]) == ("train", "n2", [1])
        assert named.payload["work_s"] >= 0.13 > named.payload["peers_work_s"]
        (rig.folder / "slow").write_text("0")
        await is_slow(slow, 0)
        await until(lambda: named.key not in slow.open)
        (rig.folder / "stop").touch()
        assert await statuses(*ranks) == [0, 0]
        await until(lambda: not slow.open)
    reasons = {e.ranks: e.payload["reason"] for e in await history(rig.bus, "name=RANK_SLOW_ENDED")}
    assert "caught up" in reasons[(1,)] and "left" in reasons[(0,)]


@pytest.mark.parametrize("wrapper", [(), (*RUN, "--")], ids=["guard", "wrapped"])
async def test_the_agent_closes_it_for_a_rank_that_is_killed(rig, wrapper):
    ranks = start_workers(rig, *wrapper)
    async with rig.bus.watch("name=RANK_SLOW") as slow:
        await is_slow(slow, 1)
        os.kill(int((rig.folder / "pid-1").read_text()), signal.SIGKILL)
        await statuses(*ranks)
        await until(lambda: not slow.open)
    [ended] = await history(rig.bus, "name=RANK_SLOW_ENDED")
    assert (ended.role, ended.payload["reason"]) == ("agent", "its process has ended")


def test_with_no_bus_steps_go_on_and_bad_peers_are_refused(tmp_path):
    with ftbus.guard(url=f"ipc://{tmp_path}/none", job="alone", rank=0) as job:
        job.compare_with(range(2))
        for _ in range(1000):
            with job.waiting():
                pass
            job.progress()
        assert job.step == 1000
        for wrong in ([], [1, 2], [0, -1], [0, "1"], 2):
            with pytest.raises(ftbus.InvalidInput, match="ranks"):
                job.compare_with(wrong)


@pytest.mark.torch
@pytest.mark.timeout(8 * PATIENCE_S)
@pytest.mark.parametrize("mode", ["plain", "recover"])
async def test_ddp_names_the_rank_and_it_is_swapped_if_the_job_asks(rig, mode):
    wrapper, count = ((*RUN, "--recover", "--"), 3) if mode == "recover" else ((), 2)
    program = (environment("torch") / "python", TORCH_WORKER, rig.folder, mode)
    ranks = start(rig, *wrapper, *program, count=count, **ON_LOOPBACK, MASTER_PORT=str(free_port()))
    async with rig.bus.watch("name=RANK_SLOW") as slow:
        assert (await is_slow(slow, 1)).node == "n2"
        if mode == "recover":
            await until(lambda: history(rig.bus, "name=JOB_RECOVERED"), 3 * PATIENCE_S)
            [recovery] = (await fetch_report(rig.bus, Subject(job="train"))).recoveries
            assert (recovery.why, recovery.standbys, recovery.steps_redone) == ("swap", {1: 2}, 0)
        (rig.folder / "stop").touch()
        assert await statuses(*ranks) == [0] * count
        await until(lambda: not slow.open)
