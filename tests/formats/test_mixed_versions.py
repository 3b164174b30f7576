"""Released processes work with today's, since sites upgrade the broker first and nodes later.

These tests use only commands and the public API, so they hold however the source is arranged.
"""

import getpass
import signal
import sys
import time

import pytest

from ftbus import catalog
from tests.console.rig import node_fault
from tests.formats.released import Released
from tests.support.cluster import FTBUS, first, history
from tests.support.waiting import until

pytestmark = pytest.mark.released

FATAL = "80E18005"
# A rank that says where it runs, and then waits for the test to write its exit status.
RANK = 'echo "started $FTBUS_ATTEMPT"; until [ -s "$0" ]; do sleep 0.05; done; exit $(cat "$0")'
GUARDED_RANK = """
import ftbus, pathlib, sys, time
status = pathlib.Path(sys.argv[1])
with ftbus.guard() as job:
    print("guarded")
    while not (status.exists() and status.read_text()):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


def start_agent(cluster, ftbus, node):
    places = ("--data", cluster.folder / node, "--socket", cluster.socket(node))
    flags = ("--simulate", "910B", "--poll", "0.2", "--run-as", getpass.getuser())
    return cluster.spawn(*ftbus, "agent", "--node", node, *places, *flags)


def start_rank(cluster, *command, job, device, rank=0):
    place = {"JOB": job, "ATTEMPT": "1", "RANK": str(rank), "DEVICES": str(device)}
    variables = {f"FTBUS_{name}": value for name, value in place.items()}
    return cluster.spawn(*command, env={**variables, "FTBUS_URL": cluster.node_url("n1")})


def succeed(cluster, *arguments):
    done = cluster.run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def submit(cluster, job, *flags):
    """Returns the file into which the test writes the ranks' exit status."""
    status = cluster.folder / f"{job}.status"
    succeed(cluster, "job", "submit", "--name", job, *flags, "--", "sh", "-c", RANK, status)
    return status


async def bindings(bus, count, filter="job=train"):
    async with bus.watch(f"name=RANK_BOUND,{filter}") as bound:
        await until(lambda: len(bound.open) == count)
        return sorted(bound.open.values(), key=lambda event: event.ranks)


async def exit_status(process):
    await until(lambda: process.popen.poll() is not None)
    return process.popen.returncode


async def names(bus, filter):
    return [event.name for event in await history(bus, filter)]


async def test_released_nodes_go_through_the_whole_loop_under_todays_controllers(cluster, released):
    cluster.broker()
    cluster.start("scheduler")
    cluster.start("reset-controller", "--act")
    agents = [start_agent(cluster, released.ftbus, node) for node in ("n1", "n2")]
    await cluster.ready("n1", "n2")
    status = submit(cluster, "train", "--ranks", 2)
    async with cluster.connect() as bus:
        victim, peer = await bindings(bus, 2)
        succeed(cluster, "inject", victim.node, victim.payload["devices"][0], FATAL)
        fault = await first(bus, "name=NPU_FAULT,job=train")
        moved = await first(bus, "name=JOB_RESCHEDULED")
        done = await first(bus, "name=RESET_DONE")
        recovered = await first(bus, "name=NPU_RECOVERED")
        restarted = await bindings(bus, 2)
        status.write_text("0")
        finished = await first(bus, "name=JOB_FINISHED")
        reports = await history(bus, f"name=RANKS_REPORTED,node={victim.node}")
        assert await names(bus, "name=RESET_ORDERED|OPERATOR_NEEDED") == ["RESET_ORDERED"]

    assert (fault.ranks, fault.attempt) == ((0,), victim.attempt)
    assert any(each.payload["statuses"] == {"0": 75, "1": 75} for each in reports)
    assert (moved.attempt, moved.payload["why"]) == (victim.attempt, "fault")
    assert all(each.attempt != victim.attempt for each in restarted)
    assert (done.node, recovered.payload["reason"]) == (victim.node, "reset")
    assert finished.payload["state"] == "succeeded"
    wrappers = [each.payload["pid"] for each in (victim, peer, *restarted)]
    assert all(map(released.ran_in, [*wrappers, *(agent.pid for agent in agents)]))


async def test_released_wrappers_and_guards_end_as_they_should_under_todays_agent(
    cluster, released
):
    cluster.broker()
    start_agent(cluster, FTBUS, "n1")
    await cluster.ready("n1")
    wrapper = (*released.ftbus, "run", "--")
    guard = (*released.python, "-c", GUARDED_RANK)
    todays_guard = ("env", "-u", "PYTHONPATH", sys.executable, "-c", GUARDED_RANK)
    shell = (*wrapper, "sh", "-c", RANK)
    # Each job has its own chip, and a rank for each command.
    jobs = {
        "healthy": [shell, guard],
        "hit": [shell, guard, (*wrapper, *guard), (*wrapper, *todays_guard)],
        "crashed": [shell, shell, guard],
        "evacuated": [shell],
    }
    ranks = {
        job: [
            start_rank(
                cluster, *command, cluster.folder / f"{job}-{n}", job=job, device=device, rank=n
            )
            for n, command in enumerate(commands)
        ]
        for device, (job, commands) in enumerate(jobs.items())
    }
    everyone = [rank for job in ranks.values() for rank in job]
    async with cluster.connect() as bus:
        await bindings(bus, len(everyone), "node=n1")
        for rank in everyone:
            rank.wait_for("started|guarded")
        succeed(cluster, "inject", "n1", 1, FATAL)
        (cluster.folder / "crashed-0").write_text("3")
        order = catalog.scheduling.Evacuation(reason="a reset", deadline=time.time() + 1)
        await bus.send(catalog.scheduling.JOB_EVACUATE.draft(order, job="evacuated", attempt="1"))
        assert [await exit_status(rank) for rank in ranks["hit"]] == [75] * 4
        assert [await exit_status(rank) for rank in ranks["crashed"]] == [3, 77, 77]
        assert [await exit_status(rank) for rank in ranks["evacuated"]] == [76]
        for n in range(2):
            (cluster.folder / f"healthy-{n}").write_text("0")
        assert [await exit_status(rank) for rank in ranks["healthy"]] == [0, 0]
        await bindings(bus, 0, "node=n1")
        assert sorted(await names(bus, "job=healthy")) == ["RANK_BOUND"] * 2 + ["RANK_LEFT"] * 2
        fault = await first(bus, "name=NPU_FAULT,job=hit")
        aborts = await history(bus, "name=FTB_MPI_PROCS_ABORTED,job=hit")
        assert aborts and {each.cause for each in aborts} == {fault.id}
    assert all(released.ran_in(rank.pid) for rank in everyone)


async def test_todays_wrapper_ends_its_command_itself_under_a_released_agent(cluster, released):
    cluster.broker()
    start_agent(cluster, released.ftbus, "n1")
    await cluster.ready("n1")
    script = 'trap "echo terminated; exit" TERM; echo started; sleep 600 & wait'
    rank = start_rank(cluster, *FTBUS, "run", "sh", "-c", script, job="train", device=0)
    rank.wait_for("started")
    succeed(cluster, "inject", "n1", 0, FATAL)
    assert await exit_status(rank) == 75 and rank.output.count("terminated") == 1


async def test_todays_agent_adopts_the_data_folder_and_the_ranks_of_a_released_one(
    cluster, released
):
    cluster.broker()
    cluster.start("scheduler")
    old = start_agent(cluster, released.ftbus, "n1")
    await cluster.ready("n1")
    status = submit(cluster, "train")
    command = (*released.ftbus, "run", "--", "sh", "-c", RANK, cluster.folder / "never")
    by_hand = start_rank(cluster, *command, job="by-hand", device=5)
    async with cluster.connect() as bus:
        before = await bindings(bus, 2, "node=n1")
        succeed(cluster, "inject", "n1", 7, FATAL)
        fault = await first(bus, "name=NPU_FAULT")
        assert old.stop(signal.SIGTERM) == 0

        new = start_agent(cluster, FTBUS, "n1")
        new.wait_for("has 8 chips")
        succeed(cluster, "inject", "n1", 5, FATAL)
        assert await exit_status(by_hand) == 75
        assert (await first(bus, "name=NPU_FAULT,job=by-hand")).payload["device"] == 5

        # The scheduler's rank ran through the upgrade, once, and its own exit status is reported.
        assert succeed(cluster, "job", "logs", "train").count("started") == 1
        status.write_text("9")
        finished = await first(bus, "name=JOB_FINISHED")
        assert (finished.payload["state"], finished.payload["status"]) == ("failed", 9)
        assert await names(bus, "name=JOB_STARTED|JOB_RESCHEDULED") == ["JOB_STARTED"]
        assert len(await history(bus, "name=RANK_BOUND")) == len(before)

        # The open fault is the same episode, and today's agent can close it.
        succeed(cluster, "inject", "n1", 7, FATAL, "--clear")
        assert (await first(bus, "name=NPU_RECOVERED")).key == fault.key
        restated = [e for e in await history(bus, "name=NPU_FAULT") if e.key == fault.key]
        assert {each.payload["first"] for each in restated} == {fault.payload["first"]}
    assert all(map(released.ran_in, [old.pid, *(each.payload["pid"] for each in before)]))
    assert not released.ran_in(new.pid)


async def test_a_fault_of_the_node_ends_a_released_wrapper_only_by_the_move(cluster, released):
    cluster.broker()
    cluster.start("scheduler")
    start_agent(cluster, released.ftbus, "n1")
    await cluster.ready("n1")
    held = submit(cluster, "held")
    submit(cluster, "train")
    async with cluster.connect() as bus:
        [spared], [victim] = await bindings(bus, 1, "job=held"), await bindings(bus, 1)
        assert released.ran_in(victim.payload["pid"]) and released.ran_in(spared.payload["pid"])
        await bus.send(node_fault("n1", "hold", "held", spared.attempt))
        [device] = victim.payload["devices"]
        await bus.send(node_fault("n1", "abort", "train", victim.attempt, code="x", device=device))
        assert (await first(bus, "name=JOB_RESCHEDULED")).job == "train"
        await bindings(bus, 0)
        held.write_text("0")
        assert (await first(bus, "name=JOB_FINISHED")).payload["state"] == "succeeded"
        assert await names(bus, "name=JOB_STARTED,job=held") == ["JOB_STARTED"]
