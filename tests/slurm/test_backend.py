"""The back end's own calls, against a real Slurm."""

import asyncio
import os
import signal

import pytest

from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import HoldNode, Host, ManagedJob, MoveJob, ReleaseNode
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]

IDLE = "exec sleep 600"
FORGERY = 'x\nJobId=1 JobName=y\n  Nodes=n3 GRES=npu:8(IDX:0-7)\nn3|drain|"}]\\ \udcff\x1b[2J'


@pytest.fixture
async def backend(follow, clients, monkeypatch):
    monkeypatch.setenv("PATH", clients.path)
    return await follow()


def moving(job, attempt="0"):
    return MoveJob(ManagedJob(job, attempt), (job, attempt), "a test")


async def jobs(backend, name):
    return [job for job in (await backend.look()).jobs if job.name == name]


async def test_hostile_text_and_personal_defaults_change_nothing_in_the_view(
    backend, cluster, slurm, clients, monkeypatch
):
    monkeypatch.setenv("SQUEUE_USERS", "nobody")
    options = (f"--job-name={FORGERY}", f"--comment={FORGERY}", "--partition=hidden")
    job = await slurm.submit(IDLE, "--nodelist=n1", "--gres=npu:2", *options)
    await slurm.drain("n2", FORGERY)
    async with cluster.agent_here("n1"):

        async def seats():
            return (await jobs(backend, job))[0].seats["n1"]

        assert [seat.device for seat in await until(seats)] == [0, 1]
        view = await backend.look()
    assert view.hosts["n1"] == view.hosts["n3"] == Host()
    assert view.hosts["n2"].foreign == FORGERY.replace("\udcff", "\ufffd")
    assert len([call for call in clients.calls("squeue") if "--json" in call]) == 1


async def test_the_gres_of_a_job_is_asked_for_in_the_way_that_23_02_0_needs(
    backend, cluster, slurm, clients
):
    """By its source, that version sends a job's details only if the format has a C in it."""
    stripped = r""" "$@" | sed -z 's/"gres_detail": *\[[^]]*]/"gres_detail": []/g'; exit"""
    clients.steer("squeue", f'case "$*" in *--format=*C*) ;; *) {stripped};; esac')
    job = await slurm.submit(IDLE, "--nodelist=n1", "--gres=npu:1")
    assert "n1" in (await jobs(backend, job))[0].seats


async def test_a_reason_goes_in_as_text_and_repeats_change_nothing(backend, cluster, clients):
    reason = f'"$(touch {cluster.folder}/x)"; `id` State=DOWN NodeName=n2 \'\\ %s"'
    for _ in range(2):
        await backend.hold(HoldNode("n1", reason, None))
    assert (await backend.look()).hosts == {"n1": Host(held=reason), "n2": Host(), "n3": Host()}
    for _ in range(2):
        await backend.release(ReleaseNode("n1"))
    assert (await backend.look()).hosts["n1"] == Host()
    assert len(clients.changes()) == 2
    assert not (cluster.folder / "x").exists()


async def test_a_drain_made_since_the_last_look_is_left_alone(backend, slurm, clients):
    await backend.hold(HoldNode("n1", "fault", None))
    await slurm.drain("n1", await slurm.reason("n1") + " keep it out, the fan is broken too")
    await slurm.drain("n2", "replacing the board", "DOWN")
    for node in ("n1", "n2"):
        await backend.hold(HoldNode(node, "another fault", None))
        await backend.release(ReleaseNode(node))
    assert len(clients.changes()) == 1


async def test_a_release_does_not_call_off_a_reboot(backend, slurm, clients):
    await slurm.submit(IDLE, "--nodelist=n1")  # a busy node's reboot stays pending
    await backend.hold(HoldNode("n1", "fault", None))
    await slurm.run("scontrol", "reboot", "ASAP", "n1")
    await backend.release(ReleaseNode("n1"))
    assert (await backend.look()).hosts["n1"].foreign
    assert len(clients.changes()) == 1


async def test_only_the_array_task_is_requeued_though_it_has_the_arrays_id(backend, slurm):
    array = await slurm.submit(IDLE, "--array=1-2", "--gres=npu:1")
    for _ in range(2):
        await backend.move(moving(array))
    counts = await slurm.run("squeue", "-hr", f"-j{array}", "-O", "ArrayTaskID:0=,RestartCnt:0")
    assert sorted(counts.split()) == ["1=0", "2=1"]


async def test_a_heterogeneous_job_is_one_job_and_moves_whole(backend, slurm):
    parts = "#SBATCH -w n1 --gres=npu:1\n#SBATCH hetjob\n#SBATCH -w n2 --gres=npu:1"
    leader = await slurm.submit(f"{parts}\n{IDLE}")
    [job] = [each for each in (await backend.look()).jobs if each.state == "running"]
    assert (job.name, set(job.seats)) == (leader, {"n1", "n2"})
    await backend.move(moving(leader))
    assert await slurm.restarts(leader) == await slurm.restarts(int(leader) + 1) == 1


async def test_a_job_that_its_owner_cancelled_is_never_brought_back(backend, cluster, slurm):
    ready = cluster.folder / "ready"
    job = await slurm.submit(f"trap '' TERM; touch {ready}; sleep 600")
    await until(ready.exists)
    await slurm.run("scancel", job)
    with pytest.raises(BackendError, match=r"still completing|neither running nor failed"):
        await backend.move(moving(job))
    await slurm.reaches(job, "CANCELLED")
    with pytest.raises(BackendError, match="neither running nor failed"):
        await backend.move(moving(job))
    assert await jobs(backend, job) == []
    with pytest.raises(BackendError, match="Invalid job id"):
        await backend.move(moving("9999999"))


async def test_a_command_that_hangs_is_killed_and_its_repeat_requeues_once(
    backend, cluster, slurm, clients
):
    job = await slurm.submit(IDLE)
    pid = cluster.folder / "pid"
    clients.steer("scontrol", f"kill -STOP {slurm.controller.pid}; echo $$ > {pid}")
    hanging = asyncio.create_task(backend.move(moving(job)))
    try:
        await until(lambda: pid.exists() and pid.read_text())
        sockets = (*slurm.inside, "ss", "-Htn", "state", "established", "sport = :6817")

        async def request_is_queued():
            listing = await asyncio.create_subprocess_exec(*sockets, stdout=asyncio.subprocess.PIPE)
            return any(int(row.split()[0]) for row in (await listing.communicate())[0].splitlines())

        await until(request_is_queued)
        hanging.cancel()
        await asyncio.wait([hanging])
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.read_text()), 0)
    finally:
        slurm.controller.send_signal(signal.SIGCONT)
    clients.steer("scontrol")

    async def moved():
        try:
            await backend.move(moving(job))
        except BackendError as error:  # the first request overtook this one
            assert "pending execution" in str(error)
            return False
        return True

    await until(moved)
    await slurm.reaches(job, "PENDING")
    assert await slurm.restarts(job) == 1
