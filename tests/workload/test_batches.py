"""Real ranks of a job that is large enough for its agents to merge their reports."""

import signal
import sys

import pytest

from ftbus.events.catalog import Note, ranks
from ftbus.events.event import Role
from ftbus.wire import events as wire
from ftbus.workload import rules
from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.large_job import JOB, Rank, nodes_without_chips, running
from tests.workload.rig import RUN, broker_here, statuses

SIZE = 40


async def test_a_fault_ends_a_nodes_ranks_and_each_is_reported_before_it_leaves(rig):
    guarded = (sys.executable, "-c", "import ftbus, time\nwith ftbus.guard(): time.sleep(600)")
    commands = (*RUN, "--", "sleep", "600"), (*RUN, "--", "sleep", "600"), guarded
    started = [rig.rank(*each, rank=at, size=SIZE) for at, each in enumerate(commands)]
    await rig.bound(3)
    rig.fault(1)
    assert await statuses(*started) == [75] * 3
    left = await rig.events("name=RANK_LEFT", 3)
    reports = {each.id: each for each in await history(rig.bus, "name=FTB_MPI_PROCS_ABORTED")}
    assert sorted(rank for each in reports.values() for rank in each.ranks) == [0, 1, 2]
    for each in left:
        assert each.ranks[0] in reports[each.cause].ranks and reports[each.cause].seq < each.seq


async def test_a_crash_is_told_at_once_and_a_stopped_rank_is_blamed(rig, monkeypatch):
    monkeypatch.setattr("ftbus_agents.node.ranks.batches._LINGER_S", 600)
    peer, crashing = (rig.rank(*RUN, "--", "sleep", "600", rank=at, size=SIZE) for at in (0, 1))
    await rig.bound(2)
    crashing.kill()
    assert await statuses(peer) == [77]
    [dead] = await rig.events("name=FTB_MPI_PROCS_DEAD")
    assert dead.ranks == (1,)

    monkeypatch.undo()
    script = 'touch "$FTBUS_PROGRESS_FILE"; sleep 600'
    stopped = rig.rank(*RUN, "--", "sleep", "600", rank=1, size=SIZE, job="hangs")
    await rig.bound(1, "job=hangs")
    stopped.send_signal(signal.SIGSTOP)
    flags = "--hang-timeout", "0.5", "--", "sh", "-c", script
    assert await statuses(rig.rank(*RUN, *flags, size=SIZE, job="hangs")) == [77]
    [hung] = await rig.events("name=RANKS_HUNG")
    assert hung.ranks == (1,) and "stopped by a signal" in hung.payload["reason"]


async def test_a_rank_that_is_killed_while_its_peers_report_waits_has_not_crashed(rig, monkeypatch):
    monkeypatch.setattr("ftbus_agents.node.ranks.batches._LINGER_S", 600)
    first, slow = (rig.rank(*RUN, "sleep", "600", rank=at, size=SIZE) for at in (0, 1))
    await rig.bound(2)
    slow.send_signal(signal.SIGSTOP)  # so it is the agent that kills it
    death = ranks.FTB_MPI_PROCS_DEAD.draft(Note(), job="train", attempt="1", ranks=[9])
    cause = await rig.bus.send(death)
    assert await statuses(first, slow) == [77, -signal.SIGKILL]
    await rig.events("name=RANK_LEFT", 2)
    reports = await history(rig.bus, "name=FTB_MPI_PROCS_ABORTED|FTB_MPI_PROCS_DEAD,node=n1")
    assert [(each.name, each.cause) for each in reports] == [
        ("FTB_MPI_PROCS_ABORTED", cause.id)
    ] * 2


async def test_reports_that_differ_stay_apart_and_each_ranks_stay_in_order(cluster):
    async with (
        broker_here(cluster),
        nodes_without_chips(cluster, ["n1"]),
        cluster.connect() as bus,
        running([Rank(cluster, "n1", "1", at, SIZE) for at in range(4)]) as job,
    ):
        said = [(1, 5), (0, 6), (2, 5), (3, 5), (0, 5), (1, 6)]
        for rank, step in said:
            offer = ranks.Step(step=step)
            job[rank].session.publish_with_peers(ranks.STEP_OFFERED, offer, cause="c")
        # What the agent will not merge goes to the broker as it is.
        job[2].session.publish_with_peers(ranks.FTB_MPICH_OTHER, Note(reason="x" * 5000))

        async def offers():
            events = await history(bus, "name=STEP_OFFERED")
            return sum(len(each.ranks) for each in events) == len(said) and events

        events = await until(offers)
        for rank in range(4):
            steps = [each.payload["step"] for each in events if rank in each.ranks]
            assert steps == [step for by, step in said if by == rank]
        [long] = await until(lambda: history(bus, "name=FTB_MPICH_OTHER"))
        assert long.ranks == (2,)


@pytest.mark.parametrize("reporters", [range(6), [1]], ids=["all", "one"])
async def test_errors_and_one_silent_node_give_one_report(cluster, reporters):
    cluster.broker("--client-timeout", "2")
    silent = cluster.agent("n3")
    await cluster.ready("n3")
    members = [Rank(cluster, f"n{at // 2}", "1", at, SIZE) for at in range(8)]
    async with (
        nodes_without_chips(cluster, ["n0", "n1", "n2"]),
        cluster.connect() as bus,
        running(members),
    ):
        await until(lambda: history(bus, "name=RANK_BOUND,rank=6"))
        await until(lambda: history(bus, "name=RANK_BOUND,rank=7"))
        silent.send_signal(signal.SIGSTOP)
        for at in reporters:
            members[at].report_error()
        await until(lambda: all(rank.status == rules.PEER_FAILED for rank in members[:6]))
        [lost] = await history(bus, f"job={JOB},name=FTB_MPI_PROCS_UNREACHABLE")
        assert {6, 7} <= set(lost.ranks)
        silent.send_signal(signal.SIGCONT)


async def test_a_merged_report_of_moved_ranks_and_standbys_ends_nobody(cluster):
    """A node that was cut off comes back, long after its ranks were given to standbys."""
    supervisor = Rank(cluster, "n1", "1", 0, SIZE, recovers=True).recovery
    supervisor._homes = {38: "spare", 39: "spare"}

    def is_ignored(*numbers):
        draft = ranks.FTB_MPI_PROCS_ABORTED.draft(Note(), node="back", ranks=numbers)
        event, _ = wire.from_draft(draft, "id", None, 0)
        return supervisor.is_from_former_holder(event.model_copy(update={"role": Role.LOCAL}))

    assert is_ignored(38, 39) and is_ignored(39, SIZE)
    assert not is_ignored(37, 39, SIZE)
