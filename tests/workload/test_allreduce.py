import json
import os
import signal

from ftbus_agents.drills.allreduce import gradient
from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.rig import ALLREDUCE, RUN, rig_of, saved_steps, statuses


def undisturbed(steps, size):
    weights = [0.0] * 4
    for step in range(steps):
        total = gradient(weights, step, 0)
        for rank in range(1, size):
            total = [a + b for a, b in zip(total, gradient(weights, step, rank), strict=True)]
        weights = [w - 0.05 * g / size for w, g in zip(weights, total, strict=True)]
    return {"steps": steps, "weights": weights}


async def test_a_job_that_is_hit_evacuated_and_killed_ends_with_the_undisturbed_result(cluster):
    """Rank 0 is wrapped and guarded, and rank 1, on another node, only guarded."""
    folder = cluster.folder / "job"

    def launch(attempt, steps=10**6, device="0"):
        job = (*ALLREDUCE, "--dir", folder, "--steps", steps, "--step-time", 0.01)
        return [
            rig.rank(*RUN, "--", *job, size=2, attempt=attempt, FTBUS_DEVICES=device),
            rig.rank(*job, rank=1, size=2, attempt=attempt, node="n2"),
        ]

    async def running(attempt, **more):
        before, ranks = saved_steps(folder), launch(attempt, **more)
        await until(lambda: saved_steps(folder) > before)
        await rig.bound(2)
        return ranks

    async def last_reports(attempt):
        await rig.bound(0)
        names = "|".join(f"FTB_MPI_PROCS_{each}" for each in ("ABORTED", "DEAD", "CKPTED"))
        found = await history(rig.bus, f"attempt={attempt},name={names}")
        return sorted((each.ranks, each.name.split("_")[-1], each.cause) for each in found)

    async with rig_of(cluster, "n1", "n2") as rig:
        ranks = await running("1")
        rig.fault(0)
        assert await statuses(*ranks) == [75, 75]
        [fault] = await rig.events("name=NPU_FAULT,job=train")
        assert (fault.attempt, fault.ranks) == ("1", (0,))
        assert await last_reports("1") == [((0,), "ABORTED", fault.id), ((1,), "ABORTED", fault.id)]
        assert len(await rig.events("name=RANK_BOUND")) == 2

        ranks = await running("2", device="5")
        before = (await rig.events("name=FTB_MPI_PROCS_RESTARTED"))[0].payload["step"]
        order = await rig.evacuate(attempt="2")
        assert await statuses(*ranks) == [76, 76]
        assert await last_reports("2") == [((0,), "CKPTED", order.id), ((1,), "CKPTED", order.id)]
        [agreed] = await rig.events("name=STEP_AGREED")
        assert saved_steps(folder) == before + agreed.payload["step"]

        ranks = await running("3", device="5")
        os.kill(ranks[1].pid, signal.SIGKILL)
        assert await statuses(*ranks) == [77, -9]
        [dead] = await rig.events("name=FTB_MPI_PROCS_DEAD")
        assert await last_reports("3") == [((0,), "ABORTED", dead.id), ((1,), "DEAD", None)]

        steps = saved_steps(folder) + 7
        assert await statuses(*launch("4", steps, device="5")) == [0, 0]
        assert await last_reports("4") == []
    assert json.loads((folder / "result.json").read_text()) == undisturbed(steps, 2)
