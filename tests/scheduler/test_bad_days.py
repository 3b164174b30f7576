"""Jobs through restores, full disks and absent agents, with real brokers, agents and ranks."""

import asyncio
import json
import os
import shutil
import signal

import pytest

import ftbus
from ftbus import catalog
from ftbus_agents.scheduler import Client, submissions
from tests.formats.released import Released
from tests.formats.test_mixed_versions import start_agent
from tests.scheduler.test_jobs import ME, alive, inject, scheduler
from tests.support.cluster import first, history
from tests.support.nats import LoneNats
from tests.support.smalldisk import SmallDisk
from tests.support.waiting import PATIENCE_S, until

scheduling = catalog.scheduling

# Adds a line to `runs`, and exits with the status that the test writes into `go.JOB`.
RANK = (
    "echo $FTBUS_JOB $FTBUS_ATTEMPT $$ >> runs; "
    "until [ -s go.$FTBUS_JOB ]; do sleep 0.05; done; "
    "status=$(cat go.$FTBUS_JOB); rm go.$FTBUS_JOB; exit $status"
)


class Site:
    """A broker that can be restored, and a folder in which one-rank jobs leave their traces."""

    def __init__(self, cluster, *flags):
        self.cluster, self.broker = cluster, cluster.broker(*flags)
        self.work, self.copy = cluster.folder / "work", cluster.folder / "backup.db"
        self.work.mkdir()
        (self.work / "runs").touch()

    async def submit(self, bus, name, script=RANK, hosts=(), **settings):
        need = scheduling.Need(count=1, hosts=hosts)
        launch = scheduling.Launch(command=("sh", "-c", script), folder=str(self.work))
        submission = scheduling.Submission(need=need, launch=launch, **settings)
        return await submissions.submit(bus, name, submission)

    def runs(self, job=None):
        """The attempt and the pid of each start."""
        lines = (line.split() for line in (self.work / "runs").read_text().splitlines())
        return [(attempt, int(pid)) for name, attempt, pid in lines if job in (None, name)]

    async def started(self, job, times=1):
        await until(lambda: len(self.runs(job)) >= times)
        return self.runs(job)[times - 1][1]

    def end(self, job, status=0):
        (self.work / f"go.{job}").write_text(str(status))

    async def run(self, *arguments):
        return await asyncio.to_thread(self.cluster.run, *arguments)

    async def back_up(self):
        done = await self.run("backup", "--data", self.cluster.folder / "broker", self.copy)
        assert done.returncode == 0

    async def restore(self, *, wiped=False):
        self.broker.kill()
        shutil.rmtree(data := self.cluster.folder / "broker")
        data.mkdir(0o700)
        if not wiped:
            shutil.copy(self.copy, data / "store.db")
        await asyncio.to_thread(self.broker.start().wait_for, "listening on")


@pytest.fixture
def site(cluster, request):
    site = Site(cluster, *getattr(request, "param", ()))
    yield site
    for _, pid in site.runs():  # ranks outlive their agents
        if alive(pid):
            os.kill(pid, signal.SIGKILL)


async def outcome(bus, job):
    return (await first(bus, f"name=JOB_FINISHED,job={job}")).payload["state"]


async def are_running(bus, *jobs):
    async def listed():
        return {each.name: each.state for each in await Client(bus).jobs()}

    async with asyncio.timeout(PATIENCE_S):
        while await listed() != dict.fromkeys(jobs, "running"):
            await asyncio.sleep(0.2)


@pytest.mark.parametrize("wiped", [False, True], ids=["restore", "wipe"])
async def test_running_jobs_are_adopted_and_ended_ones_stay_ended(cluster, site, wiped):
    agent = cluster.agent("n1", "--run-as", ME)
    cluster.start("scheduler")
    async with cluster.connect() as bus:
        for job in ("restarted", "finished", "killed"):
            await site.submit(bus, job, retries=2)
        await until(lambda: len(site.runs()) == 3)
        await site.back_up()
        site.end("restarted", 1)
        site.end("finished")
        await Client(bus).kill("killed")
        await outcome(bus, "finished")
        flags = ("--name", "later", "--chdir", site.work, "--wait")
        waiting = cluster.start("job", "submit", *flags, "--", "sh", "-c", RANK)
        running = [await site.started("restarted", 2), await site.started("later")]
        await are_running(bus, "restarted", "later")
        before = await Client(bus).jobs()

        if wiped:  # the agent's memory of its orders must be on its disk
            agent.kill()
        await site.restore(wiped=wiped)
        if wiped:
            agent.start()
        await first(bus, "name=SCHEDULING_CLOSED,job=later,node=n1")
        await are_running(bus, "restarted", "later")
        assert await Client(bus).jobs() == before and all(map(alive, running))
        if not wiped:
            ends = [await outcome(bus, job) for job in ("finished", "killed")]
            assert ends == ["succeeded", "killed"]

        site.end("restarted", 1)
        await site.started("restarted", 3)
        site.end("restarted")
        site.end("later")
        assert [await outcome(bus, job) for job in ("restarted", "later")] == ["succeeded"] * 2
    assert await asyncio.to_thread(waiting.popen.wait, PATIENCE_S) == 0
    attempts = [attempt for attempt, _ in site.runs()]
    assert len(attempts) == len(set(attempts)) == 6


@pytest.mark.nats
async def test_an_import_into_a_cluster_ends_no_job(cluster, site):
    flags = ("--jetstream", LoneNats(cluster).url, "--jetstream-replicas", 1)
    async with cluster.agent_here("n1", run_as=ME), scheduler(cluster), cluster.connect() as bus:
        await cluster.ready("n1")
        await site.back_up()
        await site.submit(bus, "train")
        await site.started("train")
        site.broker.kill()
        assert (await site.run("import", site.copy, *flags)).returncode == 0
        member = cluster.start(
            "serve", "--listen", cluster.url, "--data", cluster.folder / "a", *flags
        )
        await asyncio.to_thread(member.wait_for, "listening on")
        await first(bus, "name=JOB_STARTED")
        site.end("train")
        assert await outcome(bus, "train") == "succeeded"
    assert len(site.runs()) == 1


@pytest.mark.released
async def test_a_released_agent_that_is_stopped_for_a_restore_keeps_its_ranks(
    cluster, site, tmp_path
):
    old = start_agent(cluster, Released(tmp_path).ftbus, "n1")
    async with cluster.agent_here("n2", run_as=ME), scheduler(cluster), cluster.connect() as bus:
        await cluster.ready("n1", "n2")
        await site.back_up()
        need = scheduling.Need(count=2, each=scheduling.Resources(chips=8))
        script = RANK.replace("rm go.$FTBUS_JOB; ", "")
        launch = scheduling.Launch(command=("sh", "-c", script), folder=str(site.work))
        await submissions.submit(bus, "train", scheduling.Submission(need=need, launch=launch))
        await site.started("train", 2)
        await asyncio.to_thread(old.stop)
        await site.restore()
        await first(bus, "name=JOB_STARTED")
        old.start()
        await first(bus, "name=RANKS_REPORTED,node=n1")
        site.end("train")
        assert await outcome(bus, "train") == "succeeded"
    assert len(site.runs()) == 2


async def test_the_same_job_at_the_same_place_of_a_wiped_log_really_runs(cluster, site):
    places = set()
    for times in (1, 2):
        async with cluster.connect() as bus:
            places.add((await site.submit(bus, "train")).seq)
            site.end("train")
            async with cluster.agent_here("n1", run_as=ME), scheduler(cluster):
                assert await outcome(bus, "train") == "succeeded"
        assert len({attempt for attempt, _ in site.runs()}) == times
        await site.restore(wiped=True)
    assert len(places) == 1


@pytest.mark.parametrize("wiped", [False, True], ids=["restore", "wipe"])
async def test_a_client_keeps_its_containers(cluster, site, wiped):
    async with (
        cluster.agent_here("n1", run_as=ME),
        scheduler(cluster),
        cluster.connect() as bus,
        asyncio.timeout(2 * PATIENCE_S),
        Client(bus).create_job("serve") as job,
    ):
        given_back = await job.allocate(1, chips=4)
        await site.back_up()
        await job.release(given_back)
        kept, busy = await job.allocate(1, chips=3), await job.allocate(1, chips=2)
        await job.activate(kept)
        await job.activate(busy, ["sh", "-c", RANK], folder=str(site.work))
        pid, before = await site.started("serve"), job.containers
        await site.restore(wiped=wiped)
        [rest] = await job.allocate(1, chips=3)
        assert job.containers == [*before, rest] and job.healthy and alive(pid)
        assert sorted(at for each in job.containers for at in each.devices) == [*range(8)]
        assert len(await Client(bus).containers("serve")) == 3
    assert not alive(pid) and len(site.runs()) == 1


async def test_a_wait_for_a_job_that_no_node_knows_ends_with_an_error(cluster, site, monkeypatch):
    monkeypatch.setattr(submissions, "_ADOPTED_S", 0.1)
    async with cluster.connect() as bus, scheduler(cluster):
        steps = submissions.follow(bus, await site.submit(bus, "train"))
        await anext(steps)
        await site.restore(wiped=True)
        with pytest.raises(ftbus.BusError, match="train is not in it"):
            await asyncio.wait_for(anext(steps), PATIENCE_S)


@pytest.mark.parametrize("site", [("--client-timeout", "3")], indirect=True, ids=["impatient"])
async def test_a_restore_does_not_revive_a_job_that_ended_while_its_node_was_forgotten(
    cluster, site
):
    agent = cluster.agent("n1", "--run-as", ME)
    async with cluster.connect() as bus, scheduler(cluster):
        await site.submit(bus, "train")
        pid = await site.started("train")
        await first(bus, "name=RANKS_REPORTED")
        agent.kill()
        await first(bus, "name=CLIENT_LOST")
        assert (await site.run("node", "forget", "n1")).returncode == 0
        await Client(bus).kill("train")
        await site.back_up()
        await site.restore()
        agent.start()
        await until(lambda: not alive(pid))
        assert not await history(bus, "name=ORDER_REMEMBERED")


async def test_a_node_with_a_full_disk_finishes_its_job_takes_no_other_and_returns(cluster, site):
    data = cluster.folder / "n1"
    places = ("--data", data / "data", "--socket", cluster.socket("n1"))
    disk = SmallDisk(
        cluster, data, "agent", "--node", "n1", "--simulate", "910B", *places, "--run-as", ME
    )
    async with cluster.connect() as bus, scheduler(cluster):
        await site.submit(bus, "before")
        await site.started("before")
        disk.fill()
        site.end("before")
        site.end("after")
        await site.submit(bus, "after")  # as a rule, before the agent has noticed
        page = await first(bus, "name=OPERATOR_NEEDED,node=n1")
        assert "No space left" in page.payload["reason"]
        await first(bus, "name=NODE_HELD")
        assert await outcome(bus, "before") == "succeeded"
        await first(bus, "name=JOB_WAITING,job=after")
        assert not site.runs("after")
        disk.free()
        assert await outcome(bus, "after") == "succeeded"
        await first(bus, "name=INCIDENT_CLOSED")
        assert len(await history(bus, "name=OPERATOR_NEEDED")) == 1
    assert len(site.runs()) == 2


async def test_a_command_that_always_exits_75_fails_in_the_end(cluster, site):
    async with (
        cluster.agent_here("n1", run_as=ME),
        scheduler(cluster, backoff_s=0.05),
        cluster.connect() as bus,
    ):
        await site.submit(bus, "train", "echo $FTBUS_JOB $FTBUS_ATTEMPT $$ >> runs; exit 75")
        await site.started("train", 3)
        assert await outcome(bus, "train") == "failed"
    assert len(site.runs()) == 6


@pytest.mark.parametrize("heard_first", [False, True], ids=["with its agent", "before its agent"])
async def test_a_fault_does_not_repeat_work_that_ended_while_the_agent_was_away(
    cluster, site, heard_first
):
    agent = cluster.agent("n1", "--run-as", ME)
    async with (
        cluster.agent_here("n2", run_as=ME),
        scheduler(cluster, abort_s=0.1),
        cluster.connect() as bus,
    ):
        await cluster.ready("n1", "n2")
        await site.submit(bus, "train", hosts=["n1"])
        pid = await site.started("train")
        bound = await first(bus, "name=RANK_BOUND")
        agent.kill()
        site.end("train")
        [status] = (cluster.folder / "n1" / "ranks").glob("*/0.status")
        await until(lambda: not alive(pid) and len(status.read_text().split()) == 2)
        device = bound.payload["devices"][0]
        if heard_first:
            fault = catalog.npu.Fault(device=device, code="80E18005", level="RestartNPU")
            await bus.send(catalog.npu.NPU_FAULT.draft(fault, node="n1", condition="by hand"))
            await first(bus, "name=JOB_RESCHEDULED")
        else:
            cluster.hardware("n1").raise_fault(device, 0x80E18005)
        agent.start()
        await first(bus, "name=NPU_FAULT")
        assert await outcome(bus, "train") == "succeeded"
        assert len(await history(bus, "name=JOB_STARTED")) == 1


async def test_a_rank_that_exits_0_because_it_is_stopped_has_not_finished(cluster, site):
    script = f"trap 'exit 0' TERM; {RANK}"
    async with (
        cluster.agent_here("n1", run_as=ME, observe=True),
        cluster.agent_here("n2", run_as=ME),
        scheduler(cluster, abort_s=0.1),
        cluster.connect() as bus,
    ):
        await cluster.ready("n1", "n2")
        await site.submit(bus, "train", script, hosts=["n1"])
        await site.started("train")
        await inject(bus, "n1", 0)
        await site.started("train", 2)
        reports = await history(bus, "name=RANKS_REPORTED,node=n1")
    assert reports[-1].payload == {"statuses": {"0": 0}, "finished": []}


@pytest.mark.parametrize("site", [("--client-timeout", "3")], indirect=True, ids=["impatient"])
async def test_a_job_that_died_with_its_agent_is_named_everywhere(cluster, site):
    agent = cluster.agent("n1", "--run-as", ME)
    cluster.start("reset-controller", "--act", "--page-after", "0.1")
    async with cluster.connect() as bus, scheduler(cluster):
        await site.submit(bus, "train")
        pid = await site.started("train")
        await first(bus, "name=RANK_BOUND")
        agent.kill()
        [status] = (cluster.folder / "n1" / "ranks").glob("*/0.status")
        os.killpg(int(status.read_text()), signal.SIGKILL)
        if alive(pid):
            os.kill(pid, signal.SIGKILL)
        page = await first(bus, "name=OPERATOR_NEEDED")
        assert "the state of job train is unknown" in page.payload["reason"]
        await first(bus, "name=JOB_STATE_UNKNOWN")
        listed, explained, status = await asyncio.gather(
            site.run("job", "list", "--json"),
            site.run("explain", "--job", "train"),
            site.run("status", "--json"),
        )
        [job] = json.loads(listed.stdout)
        assert job["state"] == "unknown" and "the agent of n1 is silent" in job["reason"]
        assert "CLIENT_LOST" in explained.stdout and "ftbus node forget n1" in explained.stdout
        assert [each["state"] for each in json.loads(status.stdout)["jobs"]] == ["unknown"]
        agent.start()
        await site.started("train", 2)
        await are_running(bus, "train")
