"""`ftbus node drain` under a real Slurm."""

import asyncio

import pytest

from tests.slurm.rig import NODES
from tests.slurm.site import IDLE
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]


async def test_a_drain_moves_each_job_once_and_returns_when_slurm_has_none_left(
    open_site, cluster, slurm
):
    site = await open_site(*NODES)
    site.scheduler("--act", "--evacuation-timeout", "3s")
    saved = cluster.folder / "checkpoint"
    saving = f"trap 'touch {saved}; exit 0' USR1; touch {saved}.ready; sleep 600 & wait"
    script = site.wrapped(saving, "--checkpoint-signal", "USR1")
    spanning = await site.submit(script, "n1,n2", "--nodes=2", ranks=2)
    no_chips = await slurm.submit(IDLE, "--nodelist=n2")
    await until(saved.with_suffix(".ready").exists)

    command = ("node", "drain", "rack=r1", "rack=r2", "--wait", "--reason", "PDU swap")
    done = await asyncio.to_thread(cluster.run, *command)

    assert done.returncode == 0, done.stdout + done.stderr
    assert not (await slurm.run("squeue", "--noheader", "--nodelist=n1,n2")).strip()
    assert saved.exists() and "PDU swap" in await slurm.reason("n1")
    for job in (spanning, no_chips):
        assert (await site.requeued_once(job)).payload["why"] == "evacuation"
    await asyncio.to_thread(cluster.run, "node", "release", "n[1-2]", "--drain")
    await slurm.reason_becomes("n2", lambda reason: not reason)
