"""MindCluster's ConfigMaps on a real API server, with and without a device plugin."""

import hashlib
import json

import pytest
from lightkube.resources.core_v1 import ConfigMap

from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import device_info_cfg
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version
from tests.kubernetes.site import RBAC, RESTART_NPU
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]

VOLCANO = {"labels": {"volcano.sh/job-name": "train"}, "annotations": {"hccl/rankIndex": "1"}}
INITIALIZING = {"reset.json": '{"status":"initializing"}', "checkCode": ""}


@pytest.fixture
def rights(rig):
    rig.kubectl("apply", "-f", RBAC / "rbac-mindcluster.yaml")
    yield
    rig.kubectl("delete", "-f", RBAC / "rbac-mindcluster.yaml", "--wait=false")


def device_maps(site):
    maps = site.admin.list(ConfigMap, namespace="kube-system", labels={"mx-consumer-cim": "true"})
    return {each.metadata.name.removeprefix("mindx-dl-deviceinfo-"): each for each in maps}


def listed(site, node, suffix):
    if config := device_maps(site).get(node):
        lists = json.loads(config.data["DeviceInfoCfg"])["DeviceInfo"]["DeviceList"]
        return lists.get(f"huawei.com/Ascend910{suffix}")
    return None


def checked(site, name, key):
    data = site.admin.get(ConfigMap, name).data
    if data["checkCode"]:
        assert data["checkCode"] == hashlib.sha256(data[key].encode()).hexdigest()
    return json.loads(data[key])


def as_the_plugin(site, node, recovering=""):
    """It keeps any annotation that is there, as a patch does."""
    data = {"DeviceInfoCfg": device_info_cfg({"huawei.com/Ascend910-Recovering": recovering}, 1)}
    name = f"mindx-dl-deviceinfo-{node}"
    if node in device_maps(site):
        return site.admin.patch(ConfigMap, name, {"data": data}, namespace="kube-system")
    return site.add_map(name, data, "kube-system", {"mx-consumer-cim": "true"})


@pytest.mark.parametrize(
    ("version", "fields"), [(Version.V6_RC3, 3), (Version.V6, 5), (Version.MASTER, 6)]
)
async def test_the_config_maps_follow_a_fault(site, rights, version, fields):
    await site.add_nodes("n1")
    site.rig.add_node("n2")  # with no agent, so the job leaves the nodes that ftbus writes for
    site.add_map("reset-config-train", INITIALIZING, labels={"reset": "true"})
    site.add_map("fault-config-train", {"fault-npus": "{}", "checkCode": ""})
    site.add_pod("hit", None, "n1", [2, 3], **VOLCANO)
    budget = ("train", "--selector=volcano.sh/job-name=train", "--min-available=1")
    site.rig.kubectl("create", "poddisruptionbudget", *budget)  # so that the pod stays a while

    def reset():
        return checked(site, "reset-config-train", "reset.json")

    async with site.scheduler(version):
        free = await until(lambda: listed(site, "n1", ""))
        assert free == ",".join(f"Ascend910-{chip}" for chip in (0, 1, 4, 5, 6, 7))
        await site.seated("n1", 3)
        await site.inject("n1", 3)
        assert await until(lambda: listed(site, "n1", "-Unhealthy")) == "Ascend910-3"
        ranks = await until(lambda: reset().get("RankList"))
        assert [(r["RankId"], r["Status"], r["Policy"], r["ErrorCodeHex"]) for r in ranks] == [
            (2, "unrecovered", "reset", ""),
            (3, "unrecovered", "reset", RESTART_NPU),
        ]
        assert (len(reset()), reset()["RetryTime"]) == (fields, 1)
        assert checked(site, "fault-config-train", "fault-npus")["FaultRank"] == [2, 3]

        site.rig.remove_pod("hit")
        site.add_pod("replacement", None, "n2", [2, 3], **VOLCANO)
        await until(lambda: reset()["RankList"] == [])
        assert checked(site, "fault-config-train", "fault-npus")["FaultRank"] == []


async def test_config_maps_are_written_only_with_act_and_within_only(site, rights):
    await site.add_nodes("n1", "n2")
    async with site.scheduler(Version.V6, act=False):
        await site.inject("n1", 3)
        await site.first("name=HOLD_PLANNED")
        await site.clear("n1", 3)
        await site.first("name=SCHEDULING_CLOSED")
    async with site.scheduler(Version.V6, only=parse_selector("n2")):
        await site.inject("n2", 3)
        await until(lambda: listed(site, "n2", "-Unhealthy"))
    assert list(device_maps(site)) == ["n2"]


async def test_the_config_maps_of_a_plugin_are_left_alone_even_if_it_starts_later(site, rights):
    await site.add_nodes("early", "late", "none")
    theirs = {"early": as_the_plugin(site, "early")}
    reset = site.add_map("reset-config-train", INITIALIZING, labels={"reset": "true"})
    site.add_pod("hit", None, "early", [3], **VOLCANO)
    async with site.scheduler(Version.V6):
        await until(lambda: "late" in device_maps(site))
        theirs["late"] = as_the_plugin(site, "late")
        await site.seated("early", 3)
        for node in theirs:
            await site.inject(node, 3)
            await site.held(node)
        for chip in (1, 2):  # two whole rounds of writing
            await site.inject("none", chip)
            await until(lambda n=chip: f"-{n}" in (listed(site, "none", "-Unhealthy") or ""))
    assert {node: device_maps(site)[node] for node in theirs} == theirs
    assert site.admin.get(ConfigMap, "reset-config-train") == reset


async def test_a_job_that_fault_scheduling_moves_is_only_waited_for(site):
    await site.add_nodes("n1")
    site.add_pod("huaweis", "theirs", "n1", [3], labels={"fault-scheduling": "grace"})
    site.add_pod("ours", "ours", "n1", [4])
    async with site.scheduler(evacuation_s=0):
        await site.seated("n1", 3)
        await site.inject("n1", 3)
        await site.held("n1")
        await site.request_reset("n1")
        await site.first("name=JOB_RESCHEDULED,job=ours")
        assert site.evicted() == {"ours"}
        site.rig.remove_pod("ours")
        site.rig.remove_pod("huaweis")
        await site.first("name=GROUP_DRAINED")
    assert not await site.history("name=JOB_MOVING|JOB_EVACUATE,job=theirs")


async def test_chips_that_the_plugin_is_resetting_are_neither_cleared_nor_drained(site):
    await site.add_nodes("idle", "busy", "witness")
    for node in ("idle", "busy"):
        as_the_plugin(site, node, recovering="Ascend910-2,Ascend910-3")
    site.add_pod("hit", "train", "busy", [3])
    async with site.scheduler():
        await site.seated("busy", 3)
        await site.inject("busy", 3)
        await site.request_reset("idle")
        await site.held("busy")
        await site.held("idle")
        await site.request_reset("witness")
        assert (await site.first("name=GROUP_DRAINED")).node == "witness"
        assert not await site.history("name=JOB_MOVING")

        for node in ("idle", "busy"):
            as_the_plugin(site, node)
        await site.first("name=GROUP_DRAINED,node=idle")
        await site.first("name=JOB_RESCHEDULED")
