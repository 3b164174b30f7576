"""A job's outcome gives the first cause of its end, and not the status of a rank that followed."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus.events.catalog import Note, ranks
from ftbus.events.event import Role
from ftbus.launches import LaunchId, with_launches
from tests.scheduler.test_builtin import started
from tests.scheduler.test_jobs import ME, run, scheduler
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.rig import environment


def reports(world, kind, about, reason, round="", launch=None, cause=None):
    attempt = world.job("train").attempt + round
    draft = kind.draft(Note(reason=reason), job="train", attempt=attempt, ranks=about, cause=cause)
    world.publish(replace(draft, payload=with_launches(draft.payload, [launch])), Role.AGENT)


def outcome_after(world, first_status, second_status):
    world.exit("train", first_status, on="n1")
    world.exit("train", second_status)
    world.settle(5)
    outcome = world.outcome("train")
    return outcome.reason, outcome.rank, outcome.status


DEAD, ABORTED, HUNG = ranks.FTB_MPI_PROCS_DEAD, ranks.FTB_MPI_PROCS_ABORTED, ranks.RANKS_HUNG


@pytest.mark.parametrize(
    ("kind", "stated", "statuses", "reason"),
    [
        (HUNG, "no progress", (77, 77), "a hang in rank 1: no progress"),
        (HUNG, "no progress", (1, 137), "a hang in rank 1: no progress"),
        (DEAD, "exit status 3", (1, 3), "rank 1 exited with status 3"),
        (DEAD, "killed by signal 9", (1, 137), "rank 1 exited with status 137: killed by signal 9"),
        (ABORTED, "the loss is NaN", (1, 77), "rank 1 aborted: the loss is NaN"),
        (ABORTED, "terminated", (77, 143), "rank 1 exited with status 143: terminated"),
    ],
)
def test_the_first_report_is_the_cause(kind, stated, statuses, reason):
    world = started(2, 2, 8)
    reports(world, ranks.FTB_MPI_PROCS_COMM_ERROR, [0], "which ends nobody")
    reports(world, kind, [1], stated)
    reports(world, DEAD, [0], "exit status 1")
    world.restart()
    assert outcome_after(world, *statuses) == (reason, 1, statuses[1])


def test_a_hang_with_no_rank_to_blame_is_still_called_one():
    world = started(2, 2, 8)
    reports(world, HUNG, [], "no progress")
    assert outcome_after(world, 77, 77) == ("a hang: no progress", 0, 77)


def test_a_rank_that_the_scheduler_stopped_is_no_cause():
    world = started(2, 2, 8)
    world.stuck.add("n1")
    world.exit("train", 127, on="n2")
    world.settle(30)
    reports(world, ABORTED, [0], "terminated by SIGTERM")
    assert outcome_after(world, 143, 127) == ("rank 1 exited with status 127", 1, 127)


def test_under_a_launcher_the_cause_is_that_of_its_last_round():
    world, torchrun = started(2, 2, 8), LaunchId("torchrun")
    reports(world, DEAD, [3], "a crash that it got over", ".0", torchrun)
    reports(world, HUNG, [12], "no progress", ".1", torchrun)
    reports(world, DEAD, [4], "a follower", ".1", torchrun)
    reports(world, DEAD, [1], "exit status 1")
    reason = "rank 1 exited with status 1; under its launcher, a hang in rank 12: no progress"
    assert outcome_after(world, 77, 1) == (reason, 1, 1)


def test_a_job_that_waits_after_a_fault_is_listed_with_it():
    world = started(1, 8)
    world.fault("n1", device=3)
    world.settle(60)
    job = world.job("train")
    assert (job.state, job.last_end) == ("waiting", "80E18005 on chip 3 of n1")


@pytest.mark.parametrize(("device", "moved"), [(0, True), (5, False)])
def test_a_fault_of_ranks_that_share_the_jobs_name_moves_it_only_from_its_own_chip(device, moved):
    world = started(2, 1)
    fault = catalog.npu.Fault(device=device, code="80E18005", level="RestartBusiness")
    names = {"node": "n1", "job": "train", "attempt": world.job("train").attempt}
    draft = catalog.npu.NPU_FAULT.draft(fault, condition="fault", **names)
    payload = with_launches(draft.payload, [LaunchId("torchrun", scope="torchrun")])
    world.publish(replace(draft, payload=payload), Role.AGENT)
    world.settle(60)
    assert bool(world.said("JOB_MOVING")) is moved


TRAINER = """
import time, ftbus, torch, torch.distributed as dist

def load_batch(job, step):
    if (job.rank, step) == (1, 3):
        time.sleep(600)
    return torch.ones(1)

dist.init_process_group("gloo")
with ftbus.guard(hang_timeout=4) as job:
    dist.barrier()
    for step in range(9):
        dist.all_reduce(load_batch(job, step))
        job.progress()
"""


@pytest.mark.torch
@pytest.mark.timeout(600)
async def test_a_rank_that_sleeps_before_an_all_reduce_is_named_by_every_command(cluster):
    cluster.broker()
    (script := cluster.folder / "\x1b[2J[red].py").write_text(TRAINER)
    async with cluster.agent_here("n1", run_as=ME), scheduler(cluster):
        with private_network() as inside:
            flags = ("--name", "a job", "--ranks", 2, "--env", "GLOO_SOCKET_IFNAME=lo", "--wait")
            command = (*inside, environment("torch") / "python", script)
            waiting = cluster.start("job", "submit", *flags, "--", *command)
            await until(lambda: waiting.popen.poll() is not None, timeout=240)
        listed, told, as_json = await asyncio.gather(
            run(cluster, "list", "--all"),
            asyncio.to_thread(cluster.run, "explain", "--job", "a job"),
            asyncio.to_thread(cluster.run, "explain", "--job", "a job", "--json"),
        )
    assert "a job failed: a hang in rank 1: no progress" in waiting.output
    assert "rank 1 is in load_batch" in waiting.output
    assert "see `ftbus job logs 'a job' --rank 1`" in waiting.output
    assert "a hang in rank 1" in listed.stdout
    assert re.search(r"rank 1, to blame:\n +load_batch \(.*\[red\]\.py:6\)", told.stdout)
    assert re.search(r"rank 0:\n +all_reduce \(distributed/", told.stdout)
    assert "\x1b[2J" not in waiting.output + listed.stdout + told.stdout
    groups = json.loads(as_json.stdout)["stacks"]
    assert [(each["ranks"], each["blamed"]) for each in groups] == [([1], True), ([0], False)]
