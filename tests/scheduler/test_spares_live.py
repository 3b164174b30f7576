"""`job submit --recover --spares` with a real broker, agents, wrappers and reset controller."""

import asyncio
import json
import os
import signal
import sys

import pytest

import ftbus
from ftbus_agents.scheduler import Client
from tests.restart.jobs import WORKER
from tests.scheduler.test_jobs import ME, scheduler
from tests.support.cluster import first, history
from tests.support.waiting import until

RESTART_NPU = 0x80E18005


async def test_standbys_take_ranks_and_are_refilled_and_the_job_never_starts_again(cluster):
    cluster.broker()
    agents = {node: cluster.agent(node, "--run-as", ME) for node in ("n1", "n2", "n3")}
    await cluster.ready("n1", "n2", "n3")
    cluster.start("scheduler")
    cluster.start("reset-controller", "--act")
    folder = cluster.folder / "job"
    folder.mkdir()
    flags = ("--name", "train", "--ranks", 2, "--chips", 8, "--recover", "--spares", 1, "--wait")
    script = f'echo "generation $FTBUS_GENERATION"; exec {sys.executable} {WORKER} {folder}'
    submitted = cluster.start("job", "submit", *flags, "--", "sh", "-c", script)

    async def run(*arguments):
        return (await asyncio.to_thread(cluster.run, "job", *arguments)).stdout

    async def started(generation, rank):
        await until((path := folder / f"started-{generation}-{rank}").exists)
        return json.loads(path.read_text())

    try:
        async with cluster.connect() as bus:
            await started(0, 0), await started(0, 1)
            assert (await first(bus, "name=RANK_BOUND,rank=2")).node == "n3"
            assert "standbys: 1 of 1" in await run("list")

            # Its node is reset beside the running job, and then has the next standby.
            cluster.hardware("n1").raise_fault(3, RESTART_NPU)
            assert (await started(1, 0))["variables"]["FTBUS_WORLD_SIZE"] == "2"
            await first(bus, "name=RESET_DONE,node=n1")
            standby = await first(bus, "name=RANK_BOUND,rank=3")
            assert standby.node == "n1"

            os.kill(standby.payload["pid"], signal.SIGKILL)
            await first(bus, "name=RANK_BOUND,rank=4")
            for verb in (("drain", "n1", "--wait"), ("release", "n1")):
                assert (await asyncio.to_thread(cluster.run, "node", *verb)).returncode == 0
            await first(bus, "name=RANK_BOUND,rank=5")
            assert len(await history(bus, "name=JOB_RECOVERING")) == 1

            os.kill((await first(bus, "name=RANK_BOUND,rank=1")).payload["pid"], signal.SIGKILL)
            await started(2, 1)
            await until(lambda: has_recovered(bus, 2))
            agents["n3"].kill()  # it must still know which rank its standby has taken
            (folder / "finish").touch()
            agents["n3"].start()
            assert (await first(bus, "name=JOB_FINISHED")).payload["state"] == "succeeded"
            assert len(await history(bus, "name=JOB_STARTED|JOB_MOVING|JOB_EVACUATE")) == 1
    finally:
        (folder / "finish").touch()
    assert await asyncio.to_thread(submitted.popen.wait) == 0
    lines = (await run("logs", "train")).splitlines()
    assert [each[-1] for each in lines if each.startswith("generation")] == ["0", "1", "2"]


async def has_recovered(bus, times):
    return len(await history(bus, "name=JOB_RECOVERED")) >= times


async def test_the_client_submits_a_job_that_recovers_and_refuses_one_that_cannot(cluster):
    cluster.broker()
    async with cluster.agent_here("n1", run_as=ME), scheduler(cluster), cluster.connect() as bus:
        client = Client(bus)
        for command, settings, error in (
            (["true"], {"spares": 1}, "needs --recover"),
            (["torchrun", "train.py"], {"recover": True}, "not around a launcher"),
            (["true"], {"recover": True, "spares": -1}, "spares"),
            ("true", {}, "command"),
        ):
            with pytest.raises(ftbus.InvalidInput, match=error):
                await client.submit("train", command, **settings)
        await client.submit("train", ["sh", "-c", 'test "$FTBUS_GENERATION" = 1'], recover=True)
        assert (await first(bus, "name=JOB_FINISHED")).payload["state"] == "succeeded"
