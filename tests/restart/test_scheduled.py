"""Recovery beside a real scheduler, and through the death of a whole node."""

import getpass
import sys

from tests.restart.jobs import BUSINESS, WORKER, RecoveringJob
from tests.support.cluster import first
from tests.workload.rig import Rig, rig_of, statuses


async def test_the_scheduler_moves_a_job_only_for_the_fault_that_it_cannot_recover_from(cluster):
    async with rig_of(cluster, "n1", run_as=getpass.getuser()) as rig:
        cluster.start("scheduler")
        job = RecoveringJob(rig, 2, started=False)
        flags = ("--name", "train", "--ranks", 2, "--env", "FTBUS_RECOVER=1")
        cluster.start("job", "submit", *flags, "--", sys.executable, WORKER, job.folder)
        chip = int((await job.running(0))[1]["variables"]["FTBUS_DEVICES"])
        rig.fault(chip, BUSINESS)
        await rig.events("name=NODE_HELD")
        cluster.hardware("n1").clear_fault(chip, BUSINESS)
        await job.running(1)

        rig.fault(chip)
        moving = await first(rig.bus, "name=JOB_MOVING")
        abandoned = await first(rig.bus, "name=RECOVERY_ABANDONED")
        await first(rig.bus, "name=JOB_RESCHEDULED")
        assert abandoned.seq < moving.seq
        assert moving.payload["reason"].startswith("80E18005")


async def test_a_standby_takes_rank_0_from_a_node_that_has_died(cluster):
    cluster.broker("--client-timeout", "4")
    agents = [cluster.agent(node) for node in ("n1", "n2")]
    await cluster.ready("n1", "n2")
    async with cluster.connect() as bus:
        job = RecoveringJob(rig := Rig(cluster, bus, {}), 2, standbys=4)
        await job.running(0)
        await rig.bound(6)
        agents[0].kill()
        for wrapper in job.wrappers[::2]:
            wrapper.kill()
        await job.kill(0, 1)  # as its collective with rank 0 would
        assert (await job.running(1))[0]["variables"]["FTBUS_DEVICES"] in ("3", "5")
        job.touch("finish")
        assert await statuses(*job.wrappers[1::2]) == [0, 0, 0]  # the other standby too
