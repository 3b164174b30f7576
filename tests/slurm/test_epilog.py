"""A site's Epilog, which runs just after ftbus has held a node and ended the job on it."""

import pytest

from ftbus import catalog
from ftbus_agents.fleet.reading import snapshot
from tests.slurm.rig import running_slurm
from tests.slurm.site import IDLE, RESTART_NPU
from tests.support.cluster import first

pytestmark = pytest.mark.slurm

# n1's check fails. n2's drains the node itself and keeps the reason, as LBNL's NHC does.
EPILOG = """#!/bin/sh
case $SLURMD_NODENAME in
n1) exit 1 ;;
n2) {scontrol} update State=DRAIN NodeName=n2 Reason="$({sinfo} -h -pmain -nn2 -o%E)" ;;
esac
"""


@pytest.fixture
def slurm(cluster):
    epilog = cluster.folder / "epilog"
    epilog.touch(0o755)
    with running_slurm(f"Epilog={epilog}") as slurm:
        epilog.write_text(EPILOG.format(**slurm.programs))
        yield slurm


async def test_a_node_returns_after_a_fault_only_if_its_epilog_has_passed(
    open_site, slurm, clients
):
    site = await open_site("n1", "n2", "n3")
    site.scheduler("--act")
    jobs = {node: await site.submit(IDLE, node) for node in site.agents}
    devices = {node: await site.hit(job, node) for node, job in jobs.items()}
    for node, job in jobs.items():
        await first(site.bus, f"name=JOB_RESCHEDULED,job={job}")
        await slurm.reaches(job, "PENDING")
        site.mend(node, devices[node])

    await slurm.reaches(jobs["n3"], "RUNNING")
    await clients.polls()
    for node in ("n1", "n2"):
        assert await slurm.states(node) == {"idle", "drain"}
        assert (await slurm.reason(node)).startswith("Epilog error or failed health check, while")
        assert "80E18005" in await slurm.reason(node)
        [held] = (await snapshot(site.bus)).nodes[node].all(catalog.scheduling.NODE_HELD)
        assert held.event.condition == "hold/foreign" and "Epilog error" in held.payload.reason
        assert not [call for call in clients.changes() if f"{node} State=RESUME" in call]


async def test_a_held_node_takes_no_new_job_and_its_running_job_starts_steps(
    open_site, cluster, slurm
):
    site = await open_site("n3")
    site.scheduler("--act")
    go = cluster.folder / "go"
    running = await site.submit(f"until [ -e {go} ]; do sleep 0.1; done; srun true", "n3")
    cluster.start("node", "hold", "n3", "--reason", "fan")
    await slurm.flag_becomes("n3", "fail")
    waiting = await slurm.submit("true", "--nodelist=n3", state="PENDING")
    go.touch()
    await slurm.reaches(running, "COMPLETED")
    await site.clients.polls()
    assert await slurm.field(waiting, "State") == "PENDING"

    cluster.start("node", "release", "n3")
    await slurm.reaches(waiting, "COMPLETED")


async def test_a_hold_is_made_again_after_a_cancelled_reboot_has_erased_it(open_site, slurm):
    site = await open_site("n3")
    site.scheduler("--act")
    await site.submit(IDLE, "n3")  # a busy node's reboot stays pending
    site.cluster.hardware("n3").raise_fault(7, RESTART_NPU)
    await slurm.flag_becomes("n3", "fail")
    await slurm.run("scontrol", "reboot", "ASAP", "n3")
    await slurm.run("scontrol", "cancel_reboot", "n3")
    await slurm.reason_becomes("n3", lambda reason: reason.startswith("ftbus: 80E18005"))
    job = await slurm.submit("true", "--nodelist=n3", state="PENDING")
    await site.clients.polls(6)
    assert await slurm.field(job, "State") == "PENDING"
    assert await slurm.states("n3") & {"drain", "fail"} == {"fail"}
