"""`scontrol reboot`. The RebootProgram does nothing, so the test restarts slurmd and the agent."""

import time

import pytest

from ftbus_agents.scheduler.core.cluster import HoldNode, ReleaseNode
from ftbus_agents.scheduler.slurm.backend import SlurmBackend, SlurmSettings
from tests.slurm.rig import NODES, running_slurm
from tests.slurm.site import Site
from tests.support.cluster import first
from tests.support.waiting import until

pytestmark = pytest.mark.slurm


@pytest.fixture
def slurm(request):
    """Each test has a Slurm of its own, with the settings that its parameter gives."""
    with running_slurm(*getattr(request, "param", ())) as slurm:
        yield slurm


@pytest.fixture
def backend(clients, monkeypatch):
    monkeypatch.setenv("PATH", clients.path)
    return SlurmBackend(SlurmSettings())


async def reboot(slurm, **options_by_node):
    for node, options in options_by_node.items():
        await slurm.run("scontrol", "reboot", *options.split(), node)
    for node in options_by_node:
        await slurm.flag_becomes(node, "reboot_issued")


async def boot(slurm):
    # Slurm takes a node for rebooted only if its boot time, in whole seconds, is after the request.
    later = int(time.time()) + 2
    await until(lambda: time.time() >= later)
    for node in NODES:
        slurm.slurmd[node].kill()
        slurm.start_slurmd(node, "-b")
    for node in NODES:
        await slurm.flag_becomes(node, "reboot_issued", present=False)


async def test_no_job_starts_after_a_reboot_until_the_agent_is_back(cluster, slurm, clients):
    cluster.broker("--client-timeout", "6s")
    agents = [cluster.agent(node) for node in NODES]
    await cluster.ready(*NODES)
    async with cluster.connect() as bus:
        Site(cluster, slurm, clients, bus, {}).scheduler("--act")
        await reboot(slurm, n1="", n2="ASAP", n3="ASAP nextstate=RESUME reason=kernel")
        # The agents are still heard, as on a node that boots within the broker's time-out.
        for node in NODES:
            await slurm.reason_becomes(node, lambda reason: "since the reboot" in reason)
        for agent in agents:
            agent.kill_group()
        job = await slurm.submit("true", state="PENDING")
        await boot(slurm)
        for node in NODES:
            await first(bus, f"name=CLIENT_LOST,node={node}")
        await clients.polls()
        assert await slurm.field(job, "State") == "PENDING"

    for agent in agents:
        agent.start()
    for node in NODES:
        await slurm.reason_becomes(node, lambda reason: not reason)
    await slurm.reaches(job, "COMPLETED")


async def test_what_an_administrator_wants_after_the_reboot_stands(backend, slurm):
    await slurm.drain("n1", "bad fan")
    await backend.hold(HoldNode("n2", "fault", None))
    await reboot(slurm, n1="", n2="nextstate=DOWN", n3="nextstate=DOWN")
    for node in NODES:
        await backend.hold(HoldNode(node, "reboot", None))
    await boot(slurm)
    for node in NODES:
        await backend.release(ReleaseNode(node))
    assert (await slurm.reason("n1")).startswith("bad fan")
    assert "down" in await slurm.states("n2") & await slurm.states("n3")


@pytest.mark.parametrize("slurm", [["ResumeTimeout=8"]], indirect=True)
async def test_a_hold_is_still_ours_after_a_reboot_that_timed_out(backend, slurm):
    """This takes 30 s, because slurmctld looks for such reboots only that often."""
    for node in NODES:
        await backend.hold(HoldNode(node, "fault", None))
    await reboot(slurm, n1="", n2="ASAP", n3="nextstate=RESUME")
    await backend.hold(HoldNode("n3", "fault", None))
    for node in NODES:
        await slurm.reason_becomes(node, lambda reason: reason.endswith(" : reboot timed out"))
    await backend.hold(HoldNode("n2", "fault", None))
    assert "drain" in await slurm.states("n2"), "or ReturnToService=2 would return it"
    await boot(slurm)
    for node in NODES:
        await backend.release(ReleaseNode(node))
        assert await slurm.reason(node) == ""
