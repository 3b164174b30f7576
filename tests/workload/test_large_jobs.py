"""What a large job does costs the bus work in proportion to its nodes, whatever their ranks."""

import contextlib
import time

import pytest

from ftbus.events.catalog import npu
from ftbus.events.catalog.scheduling import JOB_EVACUATE, Evacuation
from tests.support.needs import absent
from tests.support.waiting import PATIENCE_S, until
from tests.workload import large_job
from tests.workload.large_job import JOB, BusWork, Rank
from tests.workload.rig import broker_here

LAST_REPORTS = "FTB_MPI_PROCS_ABORTED", "FTB_MPI_PROCS_CKPTED"


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    # Or on a busy machine some batches would go out before all their reports have been read.
    monkeypatch.setattr("ftbus_agents.node.ranks.batches._LINGER_S", 100)
    with large_job.patience():
        yield


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("size", "count"), [(400, 50), (4000, 250)])
async def test_the_work_of_the_bus_grows_with_the_nodes(cluster, size, count):
    if large_job.raise_file_limit() < 4 * size:
        absent(f"a process may not open {4 * size} files")
    names = [f"n{number}" for number in range(count)]

    @contextlib.asynccontextmanager
    async def attempt(name, **options):
        ranks = [
            Rank(cluster, names[n * count // size], name, n, size, **options) for n in range(size)
        ]
        work.reset()
        async with large_job.running(ranks):
            # This takes seconds of the processor, which a busy machine stretches past a minute.
            await until(lambda: large_job.sharing(nodes) == 2 * size, 5 * PATIENCE_S)
            await until(lambda: work.stored["RANK_BOUND"] == size)
            assert work.deliveries == 0, "not even of how the last attempt has ended"
            work.reset()
            yield ranks

    async def costs(*reports, events, deliveries, requests):
        """Check that each rank has made these reports, and what it all has cost for each node."""
        await until(lambda: all(work.ranks_named[name] >= size for name in reports))
        await until(lambda: not any(len(node.spool) for node in nodes))
        if reports and reports[-1] in LAST_REPORTS:
            await until(lambda: work.stored["RANK_LEFT"] == size)
        work.stored.pop("RANK_LEFT", None)  # each rank's binding is a condition of its own
        assert work.stored.total() <= events * count + 5, work.stored
        assert work.deliveries <= deliveries * count
        assert work.requests.total() <= requests * count, work.requests
        work.reset()

    async with (
        broker_here(cluster, timeout_s=600) as broker,
        large_job.nodes_without_chips(cluster, names) as nodes,
        cluster.connect() as bus,
    ):
        work = BusWork(broker)
        async with attempt("1") as ranks:
            for rank in ranks:
                rank.report_error()
            await until(lambda: work.deliveries >= 2 * count)
            await costs(events=2, deliveries=2, requests=8)

            ranks[-1].is_suspended = True
            for rank in ranks:
                rank.time_out()
            await until(lambda: all(rank.heard["ROLL_DISMISSED"] for rank in ranks))
            await costs("ROLL_ANSWERED", events=1, deliveries=7, requests=7)

            fault = npu.Fault(device=0, code="80E18005", level="RestartNPU")
            about = {"node": "n0", "job": JOB, "attempt": "1", "condition": "fault/0"}
            await bus.send(npu.NPU_FAULT.draft(fault, ranks=[0], **about))
            await until(lambda: all(rank.status == 75 for rank in ranks))
            await costs("FTB_MPI_PROCS_ABORTED", events=1, deliveries=12, requests=6)

        async with attempt("2", recovers=True) as ranks:
            for rank in ranks:
                rank.crash()
            await until(lambda: all(rank.has_recovered for rank in ranks))
            await costs("RANK_PARKED", "RANK_RESUMED", events=2, deliveries=7, requests=6)

            order = Evacuation(reason="a reset", deadline=time.time() + 500)
            await bus.send(JOB_EVACUATE.draft(order, job=JOB, attempt="2"))
            await until(lambda: all(rank.status == 76 for rank in ranks))
            await costs("STEP_OFFERED", "FTB_MPI_PROCS_CKPTED", events=2, deliveries=7, requests=6)
