"""Ranks and their agents: ownership, restarts and silence."""

import contextlib
import signal
import sys

import pytest

import ftbus
from ftbus.client.connection import Connection
from ftbus.events.catalog import Note, ranks
from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED, Allocation
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus_agents.node.bindings import ChipBinding
from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.rig import RUN, Rig, says, statuses

# Runs until its file appears, and then finishes; or, for a file named "error", reports one.
GUARDED = """
import ftbus, os, sys, time
with ftbus.guard() as job:
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
    if sys.argv[1].endswith("/error"):
        job.report("communication", peer=1)
        time.sleep(600)
"""


def guarded(trigger):
    return sys.executable, "-c", GUARDED, trigger


@contextlib.asynccontextmanager
async def local(rig):
    connection = Connection(rig.cluster.node_url("n1"))
    async with connection.running():
        await until(lambda: connection.node)
        yield connection


async def test_a_job_that_belongs_to_another_user_cannot_be_bound(rig):
    node, refusals = rig.nodes["n1"], []
    node.bindings.set("scheduler", [ChipBinding(0, "here", owner="someone")])
    elsewhere = CHIPS_ALLOCATED.draft(
        Allocation(seats=()), node="n2", job="there", owner="someone", condition="chips"
    )
    async with rig.cluster.connect(role="controller") as controller, local(rig) as client:
        await controller.send(elsewhere)
        with pytest.raises(ftbus.NotPermitted, match="another user"):
            await client.ask_node(messages.BindRequest(job="here"))
        client.by_type[messages.Unbound] = refusals.append
        await client.ask_node(messages.BindRequest(job="there", devices=[1]))
        await until(lambda: refusals)
        assert "another user" in refusals[0].reason and node.bindings.on(1) == []
    assert not await history(rig.bus, "name=RANK_BOUND")


async def test_bad_requests_are_refused_and_bind_nothing(rig):
    async with local(rig) as client:
        for request in (
            messages.BindRequest(job=None),
            messages.BindRequest(job="j", devices=["0"]),
            messages.BindRequest(job="j", rank=2**40),
            messages.BindRequest(job="j", attempt="\n"),
            messages.ReportRequest(name="FTB_MPI_PROCS_DEAD"),
            messages.LeaveRequest(),
        ):
            with pytest.raises(ftbus.InvalidInput):
                await client.ask_node(request)
        assert not list(rig.nodes["n1"].bindings)
        reply = await client.ask_node(messages.BindRequest(job="j", devices=[9]))
        assert reply.read(messages.BindReply).doubt == "n1 has no device 9"
        with pytest.raises(ftbus.InvalidInput, match="last report"):
            await client.ask_node(messages.ReportRequest(name="NPU_FAULT"))


async def test_a_rank_takes_its_chip_from_a_rank_table_and_hears_of_its_open_fault(rig):
    node, hits = rig.nodes["n1"], []
    node.bindings.set("table", [ChipBinding(6, "train", rank=3)])
    rig.fault(6)
    await rig.events("name=NPU_FAULT")
    async with local(rig) as client:
        client.by_type[messages.RankHit] = lambda message: hits.append(wire.decode(message.event))
        await client.ask_node(messages.BindRequest(job="train", attempt="1", rank=3))
        assert {(hit.attempt, hit.ranks, hit.payload["device"]) for hit in hits} == {("1", (3,), 6)}


async def test_what_a_ranks_library_posts_is_about_its_binding_and_stops_its_peers(rig):
    peer = rig.rank(*RUN, "--", "sleep", "600", rank=1, size=2)
    draft = ftbus.Draft("FTB.MPI.MVAPICH2", "FTB_MPI_PROCS_ABORTED", "fatal", job="kvs_123_0")
    _, body = wire.from_draft(draft, "posted", "mvapich2", 1.0)
    async with local(rig) as rank, local(rig) as library:
        await rank.ask_node(messages.BindRequest(job="train", attempt="1", rank=0))
        await library.ask_node(messages.PostRequest(producer="p", n=0, events=[body]))
        assert await statuses(peer) == [77]
    [posted] = await rig.events("id=posted")
    assert (posted.job, posted.attempt, posted.ranks) == ("train", "1", (0,))


@pytest.fixture
async def two_nodes(cluster):
    cluster.broker("--client-timeout", "2")
    agents = {name: cluster.agent(name) for name in ("n1", "n2")}
    await cluster.ready(*agents)
    async with cluster.connect() as bus:
        yield Rig(cluster, bus, agents)


async def test_ranks_outlive_their_agent_and_ignore_an_earlier_attempts_abort(two_nodes):
    rig, never, done = two_nodes, two_nodes.folder / "never", two_nodes.folder / "done"
    job = {"size": 3, "attempt": "2"}
    first = rig.rank(*guarded(never), rank=0, **job)
    second = rig.rank(*RUN, "--", *guarded(never), rank=1, node="n2", **job)
    third = rig.rank(*guarded(done), rank=2, node="n2", **job)
    before = await rig.bound(3)

    rig.nodes["n2"].kill()
    await says(second, "the job runs on")
    done.touch()
    assert await statuses(third) == [0]
    rig.nodes["n2"].start()
    assert await rig.bound(2) == before[:2]
    for kind in (ranks.FTB_MPI_PROCS_ABORTED, ranks.FTB_MPI_PROCS_DEAD):
        await rig.bus.send(kind.draft(Note(), job="train", attempt="1", ranks=[0]))

    rig.fault(1, node="n2")
    assert await statuses(first, second) == [75, 75]
    assert second.output.count("the job runs on") == 1
    assert not await history(rig.bus, "name=FTB_MPI_PROCS_DEAD,attempt=2")


async def test_a_silent_agent_ends_a_job_only_with_a_second_witness(two_nodes):
    rig, done, error = two_nodes, two_nodes.folder / "done", two_nodes.folder / "error"
    nodes = list(enumerate(("n1", "n2")))
    healthy = [rig.rank(*guarded(done), rank=at, size=2, node=node) for at, node in nodes]
    broken = [
        rig.rank(*guarded(trigger), job="broken", rank=at, size=2, node=node)
        for (at, node), trigger in zip(nodes, (error, rig.folder / "never"), strict=True)
    ]
    await rig.bound(2), await rig.bound(2, "job=broken")

    rig.nodes["n2"].send_signal(signal.SIGSTOP)
    await rig.events("name=CLIENT_LOST,node=n2")
    error.touch()
    assert await statuses(broken[0]) == [77]
    [unreachable] = await rig.events("name=FTB_MPI_PROCS_UNREACHABLE")
    assert (unreachable.job, unreachable.ranks) == ("broken", (1,))

    done.touch()
    assert await statuses(healthy[0]) == [0]
    rig.nodes["n2"].send_signal(signal.SIGCONT)
    assert await statuses(broken[1]) == [77]
    assert await statuses(*healthy) == [0, 0]
    await rig.bound(0)
    assert not await history(rig.bus, "job=train,severity>=warning")


async def test_a_hang_is_a_second_witness_against_a_silent_node(two_nodes):
    rig, go = two_nodes, two_nodes.folder / "go"
    script = f'until [ -e {go} ]; do sleep 0.05; done; touch "$FTBUS_PROGRESS_FILE"; sleep 600'
    waiting = rig.rank(*RUN, "--hang-timeout", "0.5", "--", "sh", "-c", script, size=2)
    cut_off = rig.rank(*RUN, "--", "sleep", "600", rank=1, size=2, node="n2")
    await rig.bound(2)
    rig.nodes["n2"].send_signal(signal.SIGSTOP)
    await rig.events("name=CLIENT_LOST,node=n2")
    go.touch()
    assert await statuses(waiting) == [77]
    [unreachable] = await rig.events("name=FTB_MPI_PROCS_UNREACHABLE")
    assert unreachable.ranks == (1,)
    assert unreachable.payload["reason"] == "a hang, and the agent of n2 is silent"
    rig.nodes["n2"].send_signal(signal.SIGCONT)
    assert await statuses(cut_off) == [77]
