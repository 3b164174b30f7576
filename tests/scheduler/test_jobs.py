"""The built-in scheduler with a real broker, real agents and real ranks."""

import asyncio
import contextlib
import getpass
import json
import os
import signal
from pathlib import Path

import pytest

import ftbus
from ftbus import catalog
from ftbus_agents.scheduler import Client, submissions
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.driver import run_builtin
from tests.scheduler.rig import in_background
from tests.support.cluster import first, history
from tests.support.waiting import PATIENCE_S, until

scheduling = catalog.scheduling
ME = getpass.getuser()

# Leaves its pid, and exits with the status that the test writes into `go`.
RANK = "echo $$ > pid.$FTBUS_ATTEMPT.$RANK; until [ -s go ]; do sleep 0.05; done; exit $(cat go)"


@pytest.fixture
def folder(cluster, request):
    cluster.broker(*getattr(request, "param", ()))
    (work := cluster.folder / "work").mkdir()
    yield work
    (work / "go").write_text("0")  # ranks outlive their agents
    for pid in pids(work):
        with contextlib.suppress(ProcessLookupError):
            if Path(f"/proc/{pid}/cwd").resolve() == work:
                os.kill(pid, signal.SIGKILL)


def pids(folder, attempt="*"):
    return [int(text) for each in folder.glob(f"pid.{attempt}.*") if (text := each.read_text())]


def alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextlib.asynccontextmanager
async def scheduler(cluster, **settings):
    async with (
        cluster.connect(role="controller") as bus,
        in_background(run_builtin(bus, SchedulerSettings(**settings))),
    ):
        yield


async def submit(bus, folder, ranks, script=RANK, chips=1, **settings):
    need = scheduling.Need(count=ranks, each=scheduling.Resources(chips=chips))
    launch = scheduling.Launch(command=("sh", "-c", script), folder=str(folder))
    submission = scheduling.Submission(need=need, launch=launch, **settings)
    return await submissions.submit(bus, "train", submission)


async def run(cluster, *arguments):
    return await asyncio.to_thread(cluster.run, "job", *arguments)


async def inject(bus, node, device):
    injection = catalog.npu.Injection(device=device, code="80E18005")
    await bus.send(catalog.npu.NPU_INJECT.draft(injection, node=node))


async def test_a_fault_aborts_the_job_which_finishes_on_healthy_chips(cluster, folder):
    for node in ("n1", "n2"):
        cluster.agent(node, "--run-as", ME)
    daemons = [cluster.start("scheduler"), cluster.start("reset-controller", "--act")]
    flags = ("--name", "train", "--ranks", 2, "--chdir", folder, "--wait")
    waiting = cluster.start("job", "submit", *flags, "--", "sh", "-c", RANK)
    async with cluster.connect() as bus:
        await cluster.ready("n1", "n2")
        await until(lambda: len(pids(folder)) == 2)
        bound = await first(bus, "name=RANK_BOUND,rank=1")
        await inject(bus, bound.node, bound.payload["devices"][0])
        await until(lambda: len(pids(folder)) == 4)
        await first(bus, "name=RESET_DONE")
        (folder / "go").write_text("0")
        await first(bus, "name=JOB_FINISHED")
        events = await history(bus, "job=train")
    assert waiting.popen.wait(PATIENCE_S) == 0
    names = [event.name for event in events]
    story = ["NPU_FAULT", "FTB_MPI_PROCS_ABORTED", "JOB_RESCHEDULED", "JOB_FINISHED"]
    assert sorted(story, key=names.index) == story
    assert names.count("JOB_RESCHEDULED") == 1
    starts = [event.payload for event in events if event.name == "JOB_STARTED"]
    assert [each["placement"][0]["hosts"] == bound.node for each in starts] == [True, False]
    assert starts[1]["failures"] == 0
    by_id = {event.id: event for event in events}
    moving = by_id[events[names.index("JOB_RESCHEDULED")].cause]
    assert by_id[moving.cause].name == "NPU_FAULT"
    assert [daemon.stop() for daemon in daemons] == [0, 0]


async def test_the_cli_tells_how_a_job_failed_and_shows_its_output(cluster, folder):
    name = '[red]a/b "c"'
    variables = "$RANK/$WORLD_SIZE $FTBUS_DEVICES $ASCEND_RT_VISIBLE_DEVICES $X"
    script = rf'printf "\033[2J{variables}\n"; seq 20000; exit 3'
    async with cluster.agent_here("n1", run_as=ME), scheduler(cluster):
        flags = ("--name", name, "--chips", 2, "--env", "X=$(y)", "--retries", 1, "--wait")
        done = await run(cluster, "submit", *flags, "--", "sh", "-c", script)
        logs, listed, queues = await asyncio.gather(
            run(cluster, "logs", name),
            run(cluster, "list", "--all"),
            run(cluster, "queues", "--json"),
        )
    assert done.returncode == 1
    assert "rank 0 exited with status 3" in done.stderr
    assert done.stdout.count("JOB_STARTED") == 2
    lines = logs.stdout.splitlines()
    assert lines[:20001] == [r"\x1b[2J0/1 0,1 0,1 $(y)", *map(str, range(1, 20001))]
    assert name in listed.stdout and "failed" in listed.stdout
    assert json.loads(queues.stdout)[0]["guarantee"]["chips"] == 8


async def test_bad_requests_are_refused_with_their_cause(cluster, folder):
    async with scheduler(cluster), cluster.connect() as bus:
        await submit(bus, folder, 1)
        waiting = await first(bus, "name=JOB_WAITING")
        assert "--run-as" in waiting.payload["reason"]
        with pytest.raises(ftbus.Conflict, match="has not finished"):
            await submit(bus, folder, 1)
        with pytest.raises(ftbus.InvalidInput, match="no queue 'x'"):
            await submit(bus, folder, 1, queue="x")
        weight, unknown, killed = await asyncio.gather(
            run(cluster, "submit", "--name", "j", "--spread", "z", "--weight", "a=0", "true"),
            run(cluster, "logs", "nobody"),
            run(cluster, "kill", "train"),
        )
    assert (weight.returncode, unknown.returncode, killed.returncode) == (2, 2, 0)
    assert "weights.a" in weight.stderr
    assert "killed" in killed.stdout


async def test_ranks_outlive_their_agent_and_scheduler_which_still_learn_the_status(
    cluster, folder
):
    agent = cluster.agent("n1", "--run-as", ME)
    async with cluster.connect() as bus:
        async with scheduler(cluster):
            await submit(bus, folder, 1)
            await until(lambda: pids(folder))
        agent.kill()
        [pid] = pids(folder)
        assert alive(pid)
        (folder / "go").write_text("5")
        await until(lambda: not alive(pid))
        agent.start()
        async with scheduler(cluster):
            finished = await first(bus, "name=JOB_FINISHED")
        assert len(await history(bus, "name=JOB_STARTED")) == 1
    assert (finished.payload["state"], finished.payload["status"]) == ("failed", 5)
    assert pids(folder) == [pid]


async def test_an_agent_that_returns_ends_the_ranks_of_a_job_killed_meanwhile(cluster, folder):
    async with scheduler(cluster), cluster.connect() as bus:
        async with cluster.agent_here("n1", run_as=ME):
            submitted = await submit(bus, folder, 1)
            await until(lambda: pids(folder))
        await submissions.stop(bus, submitted, scheduling.Outcome(state="killed"))
        await until(lambda: _stop_is_ordered(bus))
        assert all(map(alive, pids(folder)))
        async with cluster.agent_here("n1", run_as=ME):
            await first(bus, "name=JOB_FINISHED")
            assert not any(map(alive, pids(folder)))
            await until(lambda: _nothing_is_open(bus))


async def _stop_is_ordered(bus):
    return any(event.payload["stop"] for event in await history(bus, "name=RANKS_ORDERED"))


async def _nothing_is_open(bus):
    async with bus.watch("job=train") as watch:
        await watch.changes()
        return not watch.open


async def test_a_client_allocates_activates_shrinks_and_hears_of_losses(cluster, folder):
    async with (
        cluster.agent_here("n1", run_as=ME, labels={"zone": "a"}),
        cluster.agent_here("n2", run_as=ME, labels={"zone": "b"}),
        scheduler(cluster),
        cluster.connect() as bus,
        asyncio.timeout(PATIENCE_S),
    ):
        await cluster.ready("n1", "n2")
        client = Client(bus)
        async with client.create_job("serve", coordinator=scheduling.Resources(cores=1)) as job:
            replicas = await job.allocate(4, spread="zone", weights={"a": 1, "b": 3})
            assert sorted(each.node for each in replicas) == ["n1", "n2", "n2", "n2"]
            assert await job.activate(replicas) == []
            surplus = await job.surplus(2, "zone")
            assert [each.node for each in surplus] == ["n2", "n2"]
            await job.release(surplus)
            await job.release(surplus)

            too_many = asyncio.create_task(job.allocate(15))
            await first(bus, "name=JOB_WAITING")
            too_many.cancel()
            await asyncio.wait([too_many])
            [worker] = await job.allocate(1, chips=2, hosts=["n1"], strict=True)
            assert await job.activate([worker], ["sh", "-c", RANK], folder=str(folder)) == []
            await until(lambda: pids(folder))
            [queue, _] = await client.queues()
            assert (queue.used.chips, queue.pending.chips, queue.coordinator.cores) == (4, 0, 1)
            assert [node.containers for node in await client.nodes()] == [2, 1]
            assert len(await client.containers("serve")) == 3

            await inject(bus, "n1", worker.devices[0])
            [lost] = await anext(job.losses())
            assert (lost.attempt, lost.state) == (worker.attempt, "lost")
            assert "80E18005" in lost.reason
            assert job.failed_containers == [lost] and job.healthy
        assert not job.healthy
        assert not any(map(alive, pids(folder)))
        assert [each.state for each in await client.jobs(finished=True)] == ["succeeded"]
        assert not await history(bus, "name=JOB_RESCHEDULED")


async def test_a_killed_clients_calls_fail_and_do_not_hang(cluster, folder):
    async with scheduler(cluster), cluster.connect() as bus, asyncio.timeout(PATIENCE_S):
        client = Client(bus)
        async with client.create_job("serve") as job:
            with pytest.raises(ftbus.InvalidInput, match="count"):
                await job.allocate(0)
            allocating = asyncio.create_task(job.allocate(1))
            await client.kill("serve")
            with pytest.raises(ftbus.BusError, match="is over: killed"):
                await allocating


async def test_a_standby_takes_over_and_evacuates_a_healthy_neighbour_for_a_reset(cluster, folder):
    leader = cluster.start("scheduler")
    leader.wait_for("holding the lease")
    async with (
        cluster.agent_here("n1", run_as=ME),
        cluster.connect(role="controller") as bus,
        scheduler(cluster, evacuation_s=1, abort_s=0.2),
    ):
        await submit(bus, folder, 1)
        await first(bus, "name=RANK_BOUND")
        await until(lambda: pids(folder))
        leader.send_signal(signal.SIGTERM)
        await until(lambda: leader.popen.poll() == 0)
        wanted = catalog.resets.ResetRequest(devices=range(8), faults=())
        request = await bus.send(
            catalog.resets.RESET_REQUESTED.draft(wanted, node="n1", condition="request/0")
        )
        await first(bus, "name=GROUP_DRAINED")
        assert not any(map(alive, pids(folder)))
        await bus.send(catalog.resets.RESET_CLOSED.closing(request, catalog.Note()))
        await until(lambda: len(pids(folder)) == 2)
        (folder / "go").write_text("0")
        assert (await first(bus, "name=JOB_FINISHED")).payload["state"] == "succeeded"
        [moved] = await history(bus, "name=JOB_RESCHEDULED")
        assert moved.payload["why"] == "evacuation"
        assert len(await history(bus, "name=JOB_STARTED")) == 2


@pytest.mark.parametrize("folder", [("--client-timeout", "5")], indirect=True, ids=["impatient"])
async def test_the_ranks_of_a_frozen_agent_are_fenced_and_ended_when_it_returns(cluster, folder):
    frozen = cluster.agent("n1", "--run-as", ME)
    async with (
        cluster.agent_here("n2", run_as=ME),
        scheduler(cluster, abort_s=0.2),
        cluster.connect() as bus,
    ):
        await cluster.ready("n1", "n2")
        await submit(bus, folder, 2, chips=8)
        await until(lambda: len(pids(folder)) == 2)
        old = await first(bus, "name=RANKS_ORDERED,node=n1")
        [cut_off] = (int((folder / f"pid.{old.attempt}.{at}").read_text()) for at in old.ranks)
        [peer] = set(pids(folder)) - {cut_off}
        async with cluster.agent_here("n3", run_as=ME):
            await cluster.ready("n3")
            frozen.send_signal(signal.SIGSTOP)
            await first(bus, "name=CLIENT_LOST,node=n1")
            assert not await history(bus, "name=JOB_MOVING")  # silence alone moves nothing
            os.kill(peer, signal.SIGKILL)
            await until(lambda: len(pids(folder)) == 4)
            assert alive(cut_off)
            frozen.send_signal(signal.SIGCONT)
            await until(lambda: not alive(cut_off))
            (folder / "go").write_text("0")
            finished = await first(bus, "name=JOB_FINISHED")
        starts = await history(bus, "name=JOB_STARTED")
    assert (finished.payload["state"], len(starts)) == ("succeeded", 2)
    assert starts[0].payload["port"] != starts[1].payload["port"]


async def test_a_job_that_keeps_raising_one_code_is_stopped_and_no_chip_is_isolated(
    cluster, folder
):
    cluster.start("reset-controller", "--act", "--cool-down", "0")
    async with cluster.agent_here("n1", run_as=ME) as node, cluster.connect() as bus:
        await submit(bus, folder, 1, chips=8)
        for attempts in (1, 2, 3):
            async with scheduler(cluster):
                await until(lambda attempts=attempts: len(pids(folder)) == attempts)
            # With the scheduler away, the job keeps its chips until every one has its fault.
            await asyncio.gather(*(inject(bus, "n1", device) for device in range(8)))
            await until(lambda: len(node.chips.health.faults) == 8)
        async with scheduler(cluster), bus.watch("name=NPU_FAULT|NODE_HELD") as troubles:
            finished = await first(bus, "name=JOB_FINISHED")
            await until(lambda: troubles.current and not troubles.open)
        assert not await history(bus, "name=DEVICE_ISOLATED|OPERATOR_NEEDED")
    assert "80E18005 on many chips" in finished.payload["reason"]
