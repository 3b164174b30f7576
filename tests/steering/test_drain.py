"""`node drain` between a real broker, agents, the built-in scheduler and real ranks."""

import asyncio
import getpass
import json

import pytest

from ftbus import BusError, catalog
from ftbus_agents.fleet.names import UNMOVED_PAGES
from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.scheduler import submissions
from tests.console.rig import allocation
from tests.scheduler.test_jobs import scheduler
from tests.steering.rig import Terminal
from tests.support.cluster import FTBUS, first, history
from tests.support.waiting import until

scheduling = catalog.scheduling
ME = getpass.getuser()

# It saves when it is asked to, and ends at once if it finds what it saved.
TRAINER = """
import ftbus, pathlib, time
saved = pathlib.Path("saved")
with ftbus.guard(on_checkpoint=saved.touch) as job:
    is_first_attempt = not saved.exists()
    pathlib.Path(f"began-{job.rank}").touch()
    while is_first_attempt:
        job.progress()
        time.sleep(0.02)
"""


@pytest.fixture
def terminal(cluster):
    cluster.broker()
    return Terminal(cluster)


async def test_a_job_on_a_rack_checkpoints_and_moves_once_and_the_wait_ends_then(cluster, terminal):
    def agent(node, rack):
        return cluster.agent_here(node, run_as=ME, labels={"rack": rack})

    launch = scheduling.Launch(command=(FTBUS[0], "-c", TRAINER), folder=str(cluster.folder))
    async with agent("n1", "r1"), agent("n2", "r1"), scheduler(cluster), cluster.connect() as bus:
        await cluster.ready("n1", "n2")
        need = scheduling.Need(count=2, each=scheduling.Resources(chips=8))
        await submissions.submit(bus, "train", scheduling.Submission(need=need, launch=launch))
        await until(lambda: len(list(cluster.folder.glob("began-*"))) == 2)
        await terminal.in_thread("says", "automation", "pause")
        async with agent("n3", "r2"), agent("n4", "r2"):
            said = await terminal.in_thread("says", "node", "drain", "rack=r1", "--wait")
            async with bus.watch("name=RANK_BOUND|CHIPS_ALLOCATED,node=n1|n2") as left:
                assert not left.open
            assert (await first(bus, "name=JOB_FINISHED")).payload["state"] == "succeeded"
        starts = await history(bus, "name=JOB_STARTED")
        assert [each.payload["placement"][0]["hosts"] for each in starts] == ["n[1-2]", "n[3-4]"]
        assert "n1: waiting for job train" in said and "automation is paused" in said
        assert {"n1: drained", "n2: drained"} <= set(said.splitlines())
        assert (cluster.folder / "saved").exists()

        released = await terminal.in_thread("json", "node", "release", "rack=r1", "--drain")
        assert [each["state"] for each in released] == ["ready", "ready"]
        async with bus.watch("name=HOLDERS_LISTED|GROUP_DRAINED") as answers:
            await until(lambda: not answers.open)


async def test_it_waits_for_a_process_and_a_job_that_only_the_agent_knows_of(cluster, terminal):
    async with cluster.agent_here("n1") as agent, scheduler(cluster), cluster.connect() as bus:
        await cluster.ready("n1")
        chip = cluster.hardware("n1").device_file(2)
        stray = cluster.spawn("sh", "-c", 'exec sleep 600 <"$0"', chip)
        by_hand = cluster.start(
            "run", "--job", "byhand", "--device", 5, "--", "sleep", "600",
            env={"FTBUS_URL": cluster.node_url("n1")},
        )  # fmt: skip
        await first(bus, "name=RANK_BOUND")
        await until(lambda: list(agent.holders))
        drain = cluster.start("node", "drain", "n1", "--wait")
        await asyncio.to_thread(drain.wait_for, "job byhand, which is not the scheduler's")
        await asyncio.to_thread(by_hand.stop)
        await asyncio.to_thread(drain.wait_for, rf"pid {stray.pid} \(sleep\), which has chip 2")

        late = await terminal.in_thread("type", "node", "drain", "n1", "--wait", "--timeout", "0")
        assert isinstance(late.exception, BusError) and "the time is up" in str(late.exception)
        assert drain.popen.poll() is None
        stray.stop()
        await until(lambda: drain.popen.poll() is not None)
        assert drain.popen.returncode == 0 and "n1: drained" in drain.output
        assert len(await history(bus, "name=NODE_HELD")) == 1


async def test_it_says_at_once_why_nothing_will_empty_the_node(cluster, terminal):
    async def why(*flags):
        result = await terminal.in_thread("type", "node", "drain", "n1", "--wait", "--json", *flags)
        [progress] = json.loads(result.stdout)
        assert progress["empty"] == (result.exception is None)
        return " ".join([progress["stuck"] or "", *progress["waits_for"]]).strip()

    async with cluster.agent_here("n1"), cluster.connect(role="controller") as bus:
        await cluster.ready("n1")
        assert "no scheduler is running" in await why()
        assert await why("--no-scheduler") == ""
        async with scheduler(cluster, only=parse_selector("rack=r9")):
            await first(bus, "name=QUEUES_CONFIGURED")
            assert "outside the scheduler's --only rack=r9" in await why()
        async with bus.lease("scheduler"):  # as an observing scheduler holds it
            assert "the scheduler has no --act" in await why()
            async with bus.lease("scheduler/act/scope"):
                await bus.send(allocation("n1", "train", [0]))
                page = catalog.bus.Page(reason="it was submitted with --no-requeue")
                about = {"job": "train", "condition": UNMOVED_PAGES.name("train", 1)}
                await bus.send(catalog.bus.OPERATOR_NEEDED.draft(page, **about))
                assert "cannot be moved. it was submitted" in await why("--timeout", "0")
