"""Jobs of an unchanged program under `ftbus run --recover`, on two nodes, through the real bus."""

import asyncio
import signal
import sys

import pytest

import ftbus
from ftbus.events.catalog import Note, ranks, recovery
from tests.formats.released import Released
from tests.formats.test_mixed_versions import start_agent
from tests.restart.jobs import BUSINESS, WORKER, RecoveringJob
from tests.support.waiting import until
from tests.workload.launchers import mpiexec
from tests.workload.rig import RUN, Rig, rig_of, says, statuses


async def test_a_job_outlives_the_death_of_any_rank_and_its_launcher_sees_no_exit(rig):
    meeting = {"MASTER_ADDR": "head", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job = RecoveringJob(rig, 3, **meeting)
    ports = {"1"}
    for generation, victim in enumerate([2, 0]):
        await job.kill(generation, victim)
        told = [each["variables"] for each in await job.running(generation + 1)]
        [port] = {each["MASTER_PORT"] for each in told}
        assert port not in ports
        ports.add(port)
        assert {(e["MASTER_ADDR"], e["TORCHELASTIC_USE_AGENT_STORE"]) for e in told} == {
            ("head", "False")
        }
    job.touch("finish")
    assert await statuses(*job.wrappers) == [0, 0, 0]
    opened = await rig.events("name=JOB_RECOVERING")
    assert [(each.ranks, each.payload["generation"]) for each in opened] == [((2,), 1), ((0,), 2)]
    assert not await job.names("name=FTB_MPI_PROCS_DEAD|FTB_MPI_PROCS_ABORTED")
    await job.assert_nothing_is_left()


async def test_standbys_take_the_ranks_of_a_failed_chip_and_a_killed_wrapper(rig):
    job = RecoveringJob(rig, 2, standbys=3)
    await job.running(0)
    await rig.bound(5)
    rig.fault(0)
    first = (await job.running(1))[0]["variables"]
    assert await statuses(job.wrappers[0]) == [0]
    assert first["FTBUS_DEVICES"] != "0"
    taker = int(first["FTBUS_DEVICES"])
    bound = await rig.bound(4)
    assert (bound[0].ranks, bound[0].payload["devices"]) == ((0,), [taker])

    job.wrappers[1].kill()
    await job.running(2)
    # Neither a new wrapper for the rank, nor late news from its old node, disturbs the job.
    assert await statuses(job.start(1)) == [0]
    plans = await rig.events("name=RECOVERY_PLANNED", 2)
    old_node = "n1" if plans[1].payload["nodes"] == {"1": "n2"} else "n2"
    async with ftbus.connect(rig.cluster.node_url(old_node)) as local:
        late = ranks.FTB_MPI_PROCS_ABORTED.draft(Note(), job="train", attempt="1", ranks=[1])
        await local.send(late)
    await job.kill(2, 0)
    await job.running(3)
    job.touch("finish")
    assert await statuses(*job.wrappers[2:]) == [0, 0, 0]
    await job.assert_nothing_is_left()


async def test_a_bug_ends_the_job_as_it_would_without_recovery(rig):
    job = RecoveringJob(rig, 2, "--max-recoveries", "2")
    await job.running(0)
    job.touch("fail-1", "3")
    assert await statuses(*job.wrappers) == [77, 3]
    assert (await job.names()).count("RECOVERY_PLANNED") == 2
    [dead] = await rig.events("name=FTB_MPI_PROCS_DEAD")
    [aborted] = await rig.events("name=FTB_MPI_PROCS_ABORTED")
    assert (dead.ranks, dead.payload["reason"], aborted.cause) == ((1,), "exit status 3", dead.id)
    assert "not recovering: no progress since recovery 1" in job.wrappers[1].output
    await job.assert_nothing_is_left()


async def test_a_fault_that_clears_needs_no_standby_and_one_that_stays_ends_the_job(rig):
    job = RecoveringJob(rig, 2)
    await job.running(0)
    rig.fault(1, BUSINESS, "n2")
    await rig.events("name=JOB_RECOVERING")
    rig.cluster.hardware("n2").clear_fault(1, BUSINESS)
    await job.running(1)

    rig.fault(0)
    assert await statuses(*job.wrappers) == [75, 75]
    [fault] = await rig.events("name=NPU_FAULT,node=n1")
    assert {each.cause for each in await rig.events("name=FTB_MPI_PROCS_ABORTED", 2)} == {fault.id}
    assert "no standby is left for rank 0" in job.wrappers[0].output
    await job.assert_nothing_is_left()


async def test_hangs_are_recovered_for_as_long_as_the_steps_rise_and_then_the_deadline_ends_it(rig):
    flags = ("--hang-timeout", "1.5", "--max-recoveries", "1", "--recover-timeout", "6")
    job = RecoveringJob(rig, 2, *flags, STEPS="1000000", FIRST_STEP="10000")
    for generation in range(3):
        await job.running(generation)
        await until(lambda: len(list(rig.folder.glob("ftbus-run-*/progress"))) == 2)
        job.touch("stall-3")
        await job.kill(generation, 1, signal.SIGSTOP if generation < 2 else signal.SIGKILL)
    assert await statuses(*job.wrappers) == [77, 77]
    opened = await rig.events("name=JOB_RECOVERING")
    assert [each.payload["why"] for each in opened] == ["hang", "hang", "death"]
    assert "its deadline has passed" in job.wrappers[0].output + job.wrappers[1].output
    await job.assert_nothing_is_left()


@pytest.mark.parametrize("moment", ["restarted", "parked"])
async def test_sigterm_ends_the_job_at_any_moment(rig, moment):
    job = RecoveringJob(rig, 2, standbys=1)
    await rig.bound(3)
    if moment == "parked":
        await job.running(0)
        job.wrappers[0].send_signal(signal.SIGSTOP)  # so that no plan comes
    await job.kill(0, 1)
    await (rig.events("name=RANK_PARKED,rank=1") if moment == "parked" else job.running(1))
    job.wrappers[1].send_signal(signal.SIGTERM)
    assert await statuses(job.wrappers[1]) == [-signal.SIGTERM]
    if moment == "parked":
        job.wrappers[0].kill()
    assert (await statuses(*job.wrappers))[2] == 77
    [first, *_] = await rig.events("name=FTB_MPI_PROCS_ABORTED")
    assert (first.ranks, first.payload["reason"]) == ((1,), "terminated by SIGTERM")
    await job.assert_nothing_is_left()


async def test_another_wrapper_takes_over_from_a_coordinator_that_is_killed(rig):
    job = RecoveringJob(rig, 2, standbys=1)
    await rig.bound(3)
    await job.running(0)
    job.wrappers[1].send_signal(signal.SIGSTOP)
    await job.kill(0, 0)
    await rig.events("name=RANK_PARKED,rank=0")
    job.wrappers[0].kill()
    await rig.events("name=JOB_RECOVERING", 2)
    job.wrappers[1].send_signal(signal.SIGCONT)
    assert (await job.running(2))[0]["variables"]["FTBUS_DEVICES"] == "2"
    job.touch("finish")
    assert await statuses(*job.wrappers[1:]) == [0, 0]
    await job.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("peer", "reason", "status"),
    [("finished", "rank 0 has finished", 0), ("plain", "rank 0 does not run under", 77)],
)
async def test_a_job_cannot_recover_without_all_its_ranks(rig, peer, reason, status):
    job = RecoveringJob(rig, 2, plain=[0] if peer == "plain" else [])
    await job.running(0)
    if peer == "finished":
        job.touch("finish-0")
        await statuses(job.wrappers[0])
    job.touch("fail-1", "3")
    assert await statuses(*job.wrappers) == [status, 3]
    assert f"not recovering: {reason}" in job.wrappers[1].output
    await job.assert_nothing_is_left()


async def test_with_the_bus_away_a_fault_ends_all_the_ranks_that_hear_of_it(cluster):
    broker = cluster.broker()
    async with rig_of(cluster, "n1", broker=broker) as rig:
        job = RecoveringJob(rig, 2, nodes=1)
        await job.running(0)
        broker.kill()
        for wrapper in job.wrappers:
            await says(wrapper, "lost the bus")
        rig.fault(1)
        assert await statuses(*job.wrappers) == [75, 75]
        assert "not recovering: the bus is away" in job.wrappers[0].output


@pytest.mark.parametrize(
    "release", ["today's", pytest.param("released", marks=pytest.mark.released)]
)
async def test_a_guard_does_not_end_for_a_fault_that_its_job_has_left_behind(
    rig, release, tmp_path
):
    python = Released(tmp_path).python if release == "released" else (sys.executable,)
    guarded = "import ftbus, runpy\nwith ftbus.guard(on_fault=print): runpy.run_path(%r)"
    job = RecoveringJob(rig, 2, standbys=1, program=(*python, "-c", guarded % str(WORKER)))
    await job.running(0)
    await rig.bound(3)
    rig.fault(1, node="n2")
    await job.running(1)
    await job.kill(1, 0)
    await job.running(2)
    job.touch("finish")
    assert await statuses(*job.wrappers) == [0, 0, 0]
    assert len(await rig.events("name=JOB_RECOVERING")) == 2


@pytest.mark.mpi
async def test_the_last_ranks_of_an_mpiexec_stand_by(rig):
    job = RecoveringJob(rig, 1, started=False)
    rank = (*RUN, "--recover", "--spares", 1, "--", sys.executable, WORKER, job.folder)
    variables = {
        "FTBUS_URL": rig.cluster.node_url("n1"),
        "FTBUS_JOB": "train",
        "ASCEND_RT_VISIBLE_DEVICES": "4,5",
        "TMPDIR": str(rig.folder),
    }
    launcher = rig.cluster.spawn(*mpiexec(*rank), env=variables)
    await rig.bound(2)
    await job.running(0)
    rig.fault(4)
    [told] = (each["variables"] for each in await job.running(1))
    assert (told["PMI_RANK"], told["PMI_SIZE"], told["MPI_LOCALRANKID"]) == ("0", "1", "1")
    job.touch("finish")
    assert await statuses(launcher) == [0]
    await job.assert_nothing_is_left()


async def test_only_the_jobs_own_wrappers_can_begin_a_recovery_or_say_where_to_meet(rig):
    job = RecoveringJob(rig, 1, MASTER_ADDR="head", MASTER_PORT="1")
    await job.running(0)
    about = {"job": "train", "attempt": "1"}
    start = recovery.RecoveryStart(generation=9, deadline=2e9)
    opened = await rig.bus.send(recovery.JOB_RECOVERING.draft(start, **about))
    plan = recovery.RecoveryPlan(generation=9, mode="restart", host="elsewhere", port=2)
    await rig.bus.send(recovery.RECOVERY_PLANNED.draft(plan, cause=opened.id, **about))
    await job.kill(0, 0)
    assert (await job.running(1))[0]["variables"]["MASTER_ADDR"] == "head"
    assert not list(job.folder.glob("started-9-*"))


async def test_a_rank_that_started_before_its_slow_agent_answered_still_recovers(cluster):
    cluster.broker()
    agent = cluster.agent("n1")
    await cluster.ready("n1")
    agent.send_signal(signal.SIGSTOP)
    job = RecoveringJob(Rig(cluster, None, {}), 1)
    await job.running(0)
    agent.send_signal(signal.SIGCONT)
    await says(job.wrappers[0], "failures are recovered from now on")
    await job.kill(0, 0)
    await says(job.wrappers[0], "recovered by a restart")


async def test_a_command_that_crashes_at_once_recovers_though_the_broker_is_slow(cluster):
    broker = cluster.broker()
    async with cluster.agent_here("n1") as node:
        await cluster.ready("n1")
        broker.send_signal(signal.SIGSTOP)
        script = 'test "$FTBUS_GENERATION" = 1'
        rank = Rig(cluster, None, {}).rank(*RUN, "--recover", "--", "sh", "-c", script)
        await until(lambda: list(node.bindings))
        await asyncio.sleep(0.1)  # the broker's slowness, in which the command would have crashed
        broker.send_signal(signal.SIGCONT)
        assert await statuses(rank) == [0]


@pytest.mark.released
async def test_under_an_older_agent_it_says_so_and_runs_as_before(cluster, tmp_path):
    cluster.broker()
    start_agent(cluster, Released(tmp_path).ftbus, "n1")
    await cluster.ready("n1")
    job = RecoveringJob(Rig(cluster, None, {}), 1)
    await job.running(0)
    await says(job.wrappers[0], "--recover has no effect: this node's agent is too old")
    job.touch("fail-0", "3")
    assert await statuses(*job.wrappers) == [3]
    assert not list(job.folder.glob("started-1-*"))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--recover -- torchrun train.py", "torchrun --no-python ftbus run --recover"),
        ("--spares 1 -- true", "need --recover"),
        ("--recover --spares 1 -- true", "needs a launcher that starts more ranks"),
    ],
)
def test_flags_that_cannot_work_are_refused(cluster, arguments, error):
    done = cluster.run("run", *arguments.split())
    assert (done.returncode, error in done.stderr) == (2, True), done.stderr
