"""What an operator is told when the scheduler cannot see a node, or cannot see Slurm."""

import asyncio
import json

import pytest

from tests.slurm.rig import TIMED_OUT
from tests.slurm.site import RESTART_NPU
from tests.support.cluster import first

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]


async def doctor(cluster, node):
    done = await asyncio.to_thread(
        cluster.run, "doctor", "--json", "--socket", cluster.socket(node)
    )
    checks = json.loads(done.stdout)["checks"]
    return [(each["result"], each["detail"]) for each in checks if each["check"] == "scheduler"]


async def test_an_agent_under_another_name_than_slurms_is_named_everywhere(open_site, cluster):
    site = await open_site("n1", "n2", "worker3")
    scheduler = site.scheduler("--act")
    cluster.start("reset-controller", "--act")
    cluster.hardware("worker3").raise_fault(0, RESTART_NPU)
    await first(site.bus, "name=RESET_REQUESTED")
    page = await first(site.bus, "name=OPERATOR_NEEDED,node=worker3")

    unknown, no_agent = page.payload["reason"], "1 of the cluster manager's nodes: n3"
    assert unknown.startswith("the cluster manager has no node worker3")
    listed = (await asyncio.to_thread(cluster.run, "node", "list", "worker3")).stdout
    assert "unmanaged" in listed and unknown in listed and "resetting" not in listed
    status = (await asyncio.to_thread(cluster.run, "status")).stdout
    assert all(text in told for text in (unknown, no_agent) for told in (status, scheduler.output))
    here, elsewhere = await doctor(cluster, "worker3")
    assert here == ("failed", unknown)
    assert elsewhere[0] == "warning" and no_agent in elsewhere[1]


async def test_a_slurm_that_cannot_be_read_is_reported_until_it_can(open_site, cluster, clients):
    site = await open_site("n1", "n2", "n3")
    clients.steer("squeue", TIMED_OUT)
    site.scheduler()
    warning = await first(site.bus, "name=SCHEDULER_WARNING")
    assert "squeue failed: Socket timed out" in warning.payload["reason"]
    assert await doctor(cluster, "n1") == [("failed", warning.payload["reason"])]
    clients.steer("squeue")
    assert (await first(site.bus, "name=SCHEDULING_CLOSED")).key == warning.key
