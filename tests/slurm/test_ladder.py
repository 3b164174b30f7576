"""A reboot that ftbus orders. Slurm sees slurmd come back with a new boot time, unannounced."""

import asyncio
import re
import time

import pytest

from tests.slurm.rig import running_slurm
from tests.slurm.site import IDLE, Site
from tests.support.cluster import first
from tests.support.waiting import until

pytestmark = pytest.mark.slurm


@pytest.fixture
def slurm():
    with running_slurm() as slurm:
        yield slurm


async def boot_time(slurm, node):
    return re.search(r"BootTime=(\S+)", await slurm.run("scontrol", "show", "node", node))[1]


async def sees_new_boot(slurm, node, before):
    async def seen():
        return await boot_time(slurm, node) not in (before, "None")

    await until(seen)


async def test_a_rebooted_node_returns_unless_an_administrator_has_drained_it(
    cluster, slurm, clients
):
    nodes = ("n1", "n2")
    cluster.broker()
    for node in nodes:
        cluster.agent(node)
    cluster.start("reset-controller", "--act", "--remedies", "reset,reboot")
    await cluster.ready(*nodes)
    for node in nodes:
        cluster.hardware(node).set_next_reboot("hangs")  # until slurmd has been restarted
    async with cluster.connect() as bus:
        Site(cluster, slurm, clients, bus, {}).scheduler("--act")
        job = await slurm.submit(IDLE, "--nodelist=n1")  # it has no chip, but a reboot would end it
        for node in nodes:
            fault = ("nic/eth0", "nic/hung", "--impact", "hold", "--remedy", "reboot")
            await asyncio.to_thread(cluster.run, "inject", node, *fault)
        await first(bus, "name=REPAIR_REQUESTED,node=n1")
        await until(lambda: cluster.hardware("n2").machine().boots)
        await clients.polls()
        assert cluster.hardware("n1").machine().boots == 0
        await slurm.run("scancel", job)
        await until(lambda: cluster.hardware("n1").machine().boots)

        await slurm.drain("n2", "bad fan")
        booted = {node: await boot_time(slurm, node) for node in nodes}
        for node in nodes:
            slurm.slurmd[node].kill()
        later = int(time.time()) + 2  # Slurm compares boot times in whole seconds
        await until(lambda: time.time() >= later)
        for node in nodes:
            slurm.start_slurmd(node, "-b")
        for node in nodes:
            # Slurm 22.05 then sets it DOWN, as "unexpectedly rebooted". 24.11 leaves it drained.
            await sees_new_boot(slurm, node, booted[node])
            cluster.hardware(node).set_reboot_time(0)
            cluster.hardware(node).power_cycle()
        for node in nodes:
            await first(bus, f"name=REPAIR_DONE,node={node}")
        await slurm.submit("true", "--nodelist=n1", state="COMPLETED")
        await first(bus, "name=NODE_RELEASED,node=n2")
        await clients.polls()
        assert await slurm.reason("n2") == "bad fan"
