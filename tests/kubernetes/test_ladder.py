"""A reboot that ftbus orders, on a real API server. The test plays the kubelet and its monitor."""

import asyncio

import pytest
from lightkube.resources.core_v1 import Node

from tests.kubernetes.site import OUR_TAINT
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]

UNREACHABLE = "node.kubernetes.io/unreachable"


def set_ready(site, status):
    ready = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
    site.admin.patch(Node.Status, "n1", ready)


async def is_cordon_seen(site):
    return any(each.condition == "hold/foreign" for each in await site.history("name=NODE_HELD"))


async def test_a_rebooted_node_returns_and_keeps_what_others_have_put_on_it(site, cluster):
    site.rig.add_node("n1")
    cluster.agent("n1")
    cluster.start("reset-controller", "--act", "--remedies", "reset,reboot")
    await cluster.ready("n1")
    hardware = cluster.hardware("n1")
    hardware.set_next_reboot("hangs")  # until the test has had its turn
    site.add_pod("worker", "llama", "n1", [0])
    async with site.scheduler(evacuation_s=0.1):
        fault = ("nic/eth0", "nic/hung", "--impact", "drain", "--remedy", "reboot")
        await asyncio.to_thread(cluster.run, "inject", "n1", *fault)
        await site.first("name=REPAIR_REQUESTED")
        await until(site.evicted)
        assert not await site.history("name=REPAIR_ORDERED"), "its containers are still there"
        site.rig.remove_pod("worker")
        await until(lambda: hardware.machine().boots)

        set_ready(site, "Unknown")
        site.rig.kubectl("taint", "node", "n1", f"{UNREACHABLE}:NoSchedule")
        site.rig.kubectl("cordon", "n1")
        await until(lambda: is_cordon_seen(site))
        assert OUR_TAINT in site.taints("n1")
        set_ready(site, "True")
        hardware.set_reboot_time(0)
        hardware.power_cycle()
        await site.first("name=REPAIR_DONE")
        await site.released("n1")
    assert site.admin.get(Node, "n1").spec.unschedulable
    assert (UNREACHABLE, None, "NoSchedule") in site.taints("n1")
