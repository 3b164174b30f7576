"""Jobs of an unchanged program under `ftbus run --recover`, on two nodes, through the real bus."""

from tests.restart.jobs import RecoveringJob
from tests.workload.rig import statuses

BUSINESS = 0x80E01801


async def test_a_job_outlives_the_death_of_any_rank_and_its_launcher_sees_no_exit(rig):
    meeting = {"MASTER_ADDR": "head", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job = RecoveringJob(rig, 3, **meeting)
    ports = {"1"}
    for generation, victim in enumerate([2, 0]):
        await job.kill(generation, victim)
        ranks = [each["variables"] for each in await job.running(generation + 1)]
        [port] = {each["MASTER_PORT"] for each in ranks}
        assert port not in ports
        ports.add(port)
        assert {(e["MASTER_ADDR"], e["TORCHELASTIC_USE_AGENT_STORE"]) for e in ranks} == {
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
    assert "2 recoveries in a row have made no progress" in job.wrappers[1].output
    await job.assert_nothing_is_left()
